package bucketfs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/workspace/vfs"
)

const (
	partialMark = ".partial-"
	// partialNames is how many names are tried for one partial copy.
	partialNames = 8
)

// Kept says where a file went that could not take the place of its object. Both
// fields are s3:// URLs.
type Kept struct {
	Object string `json:"object"`
	As     string `json:"as"`
}

// String is a sentence for the user.
func (k Kept) String() string {
	if i := strings.LastIndexByte(k.As, '.'); i >= 0 && strings.HasPrefix(k.As[i:], conflictMark) {
		return fmt.Sprintf("%q was changed by someone else; what was written here is kept as %q", k.Object, k.As)
	}
	return fmt.Sprintf("%q was still being written, so it is unchanged; what was written is kept as %q", k.Object, k.As)
}

func sortKept(all []Kept) []Kept {
	slices.SortFunc(all, func(a, b Kept) int { return cmp.Or(cmp.Compare(a.Object, b.Object), cmp.Compare(a.As, b.As)) })
	return all
}

// Interrupt says that the programs which use the mount are about to be killed. The
// kernel closes a killed program's files, which looks like any other close. So closing
// a file that is open for writing, or is opened for writing later, stores it beside its
// object as a partial copy. An fsync still replaces the object, since only a living
// program sends one.
func (c *Conn) Interrupt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.interrupted = true
	for _, h := range c.handles {
		if h.Write {
			h.node.Interrupted = true
			c.touch(h.node)
		}
	}
}

// CancelInterrupt ends the effect of Interrupt on files that are opened from here on.
func (c *Conn) CancelInterrupt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.interrupted = false
}

// setKilled notes whether a close is that of a killed process. Such a close uploads
// nothing. Unless a living process closes the same handle later, as a parent does
// whose child had inherited it, the file becomes a partial copy at its release.
func (c *Conn) setKilled(h *handle, killed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if h.Write && h.Killed != killed {
		h.Killed = killed
		c.touchHandle(h)
	}
}

// setAside stores what a killed writer has left of a file before anybody opens it
// again, so that the name leads to the object and not to half a file.
func (c *Conn) setAside(ctx context.Context, n *node) error {
	c.mu.Lock()
	left := n.Interrupted && n.writers == 0
	c.mu.Unlock()
	if !left {
		return nil
	}
	return c.claimed(ctx, exclusive, place{node: n}, func() error { return c.publish(ctx, n) })
}

// Rescue is Publish for a connection whose programs were ended without closing their
// files. A file that is still open becomes a partial copy, NAME.partial-XXXXXXXX, and
// its object stays as it is. A file that was closed goes to its own name.
//
// It returns every partial copy that the mount has made, and the conflict copies that it
// made itself, even with an error. The error names each file that is not stored.
// Repeating it, also on another Conn from the same saved state, makes no second copy
// and gives the same list.
func (c *Conn) Rescue(ctx context.Context) ([]Kept, error) {
	c.rescuing.Store(true)
	drainErr := c.drainRequests(ctx)
	err := drainErr
	if err == nil {
		c.Interrupt()
		err = c.publishAll(ctx) // a conflict copy is an error to it, and none here
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var left []string
	for n := range c.drafts {
		if key, err := c.key(place{node: n}); err == nil && n.dirty() {
			left = append(left, c.bucket.url(key))
		}
	}
	return sortKept(slices.Clone(c.copies)), cmp.Or(notStored(left, err), drainErr)
}

func notStored(urls []string, cause error) error {
	if len(urls) == 0 {
		return nil
	}
	slices.Sort(urls)
	return fmt.Errorf("what was written to %q is not stored: %w", urls, cmp.Or(cause, errors.New("it is still being written")))
}

// noteCopy adds to the list that Rescue returns.
func (c *Conn) noteCopy(k Kept) {
	if c.copies = latestCopies(append(c.copies, k)); c.trail.changing() {
		c.trail.next.Copies = append(c.trail.next.Copies, k)
	}
}

// latestCopies bounds that list. It has room for all that one Rescue can make.
func latestCopies(all []Kept) []Kept { return all[max(len(all)-maxDrafts, 0):] }

// publishPartial is publish for an interrupted file, which becomes its own partial
// copy. The caller has an exclusive claim.
func (c *Conn) publishPartial(ctx context.Context, n *node, key string) error {
	c.mu.Lock()
	d, size, mtime, written := n.draft, n.Size, n.Mtime, n.draft.Written
	if !written && n.writers == 0 { // it was only opened, so the name shows the object again
		c.clean(n)
		c.dropName(place{n.parent, n.Name})
		c.doubt(place{n.parent, n.Name})
		c.detach(n, time.Now())
	}
	c.mu.Unlock()
	if !written {
		return nil
	}
	copied, err := c.bucket.putPartial(ctx, key, d.file, size, mtime)

	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		return c.uploadFailed(n, key, err)
	}
	n.ETag, n.checked, n.Interrupted = copied.ETag, time.Now(), false
	c.clean(n)
	c.divert(n, path.Base(copied.Key))
	kept := Kept{c.bucket.url(key), c.bucket.url(copied.Key)}
	c.noteCopy(kept)
	c.report("/"+copied.Key, "%v", kept)
	c.tidy(n)
	return nil
}

// putPartial stores data beside the object at key, and replaces nothing. The name
// and the token follow from the data, so whoever repeats this finds the first copy.
func (b *bucket) putPartial(ctx context.Context, key string, data io.ReaderAt, size int64, mtime vfs.Time) (entry, error) {
	like, err := b.stat(ctx, key)
	if err != nil {
		return entry{}, err
	}
	sum := sha256.New()
	if _, err := io.CopyN(sum, io.NewSectionReader(data, 0, size), size); err != nil {
		return entry{}, err
	}
	dir, name := path.Split(key)
	for range partialNames {
		sum.Write([]byte{0}) // each try has another token
		token := base32.StdEncoding.EncodeToString(sum.Sum(nil)[:20])
		w := b.newWrite(dir+nameBeside(name, partialMark, token, len(dir)), "", token)
		there, err := b.stat(ctx, w.key)
		if err != nil || there.token() == token {
			return there.entry, err
		} else if there.exists() {
			continue
		} else if err := w.describeNewContent(ctx, like, mtime); err != nil {
			return entry{}, err
		}
		if etag, err := w.upload(ctx, data, size); !errors.Is(err, objstore.ErrConflict) {
			return entry{Key: w.key, ETag: etag}, err
		}
	}
	return entry{}, errors.New("every name for a partial copy is taken")
}

// RescueSpool is Rescue for the Options.Dir of a connection whose server and kernel
// have both died. The trail may be torn, so nothing tells which files were complete:
// each becomes a partial copy, and no object is replaced. An empty file holds nothing
// to keep. What is stored leaves the directory, and Leftovers finds the rest.
func RescueSpool(ctx context.Context, opts Options) ([]Kept, error) {
	files, err := os.ReadDir(opts.Dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	b, err := newBucket(opts.Config, cmp.Or(opts.Budget, defaultBudget()))
	if err != nil {
		return nil, err
	}
	var kept []Kept
	var done []string
	var failures []error
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	for _, e := range files {
		draft, isNote := strings.CutSuffix(filepath.Join(opts.Dir, e.Name()), noteSuffix)
		if !isNote {
			continue
		}
		k, err := b.rescueDraft(ctx, draft)
		if objstore.Transient(err) {
			cancel(err) // the rest would each wait as long
		}
		if err != nil {
			failures = append(failures, err)
			continue
		} else if k.As != "" {
			kept = append(kept, k)
		}
		done = append(done, draft)
	}
	for _, draft := range done { // only now, so that a repeat after a crash lists them too
		_, _ = os.Remove(draft), os.Remove(draft+noteSuffix) // a repeat finds the copy of what stays
	}
	return sortKept(kept), errors.Join(failures...)
}

// rescueDraft returns the zero Kept for a draft that is empty or gone.
func (b *bucket) rescueDraft(ctx context.Context, draft string) (Kept, error) {
	file, err := os.Open(draft)
	if errors.Is(err, os.ErrNotExist) {
		return Kept{}, nil
	} else if err != nil {
		return Kept{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || info.Size() == 0 {
		return Kept{}, err
	}
	note, err := os.ReadFile(draft + noteSuffix)
	if err != nil {
		return Kept{}, err
	}
	name, ours := strings.CutPrefix(string(note), b.url(b.prefix))
	if !ours || slices.ContainsFunc(strings.Split(name, "/"), func(part string) bool { return checkName(part) != nil }) {
		return Kept{}, fmt.Errorf("%s is not stored: its note says %q, which is no file in %s", draft, note, b.url(b.prefix))
	}
	copied, err := b.putPartial(ctx, b.prefix+name, file, info.Size(), vfs.Time{Sec: info.ModTime().Unix()})
	if err != nil {
		return Kept{}, notStored([]string{string(note)}, err)
	}
	return Kept{string(note), b.url(copied.Key)}, nil
}
