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

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
)

// partialNames is how many names are tried for one partial copy.
const partialNames = 8

// Kept says where a file went that could not take the place of its object. Both
// fields are s3:// URLs.
type Kept struct {
	Object string `json:"object"`
	As     string `json:"as"`
}

// String is a sentence for the user.
func (k Kept) String() string {
	what, cause := "what was written", "was still being written, so it is unchanged"
	suffix := k.As[max(strings.LastIndexByte(k.As, '.'), 0):]
	if strings.HasPrefix(suffix, conflictMark) {
		what, cause = "what was written here", "was changed by someone else"
	}
	if _, base, found := strings.Cut(suffix, fromMark); found {
		what += " from byte " + base + " on"
	}
	return fmt.Sprintf("%q %s; %s is kept as %q", k.Object, cause, what, k.As)
}

func sortKept(all []Kept) []Kept {
	slices.SortFunc(all, func(a, b Kept) int { return cmp.Or(cmp.Compare(a.Object, b.Object), cmp.Compare(a.As, b.As)) })
	return all
}

// Interrupt says that the programs which use the mount are about to be killed. The
// kernel closes a killed program's files, which looks like any other close. So closing
// a file that is open for writing stores it beside its object as a partial copy. An fsync
// still replaces the object, since only a living program sends one.
//
// A file that is opened later, as by a handler of SIGTERM, is stored as usual, unless it
// is only truncated or its close is marked as that of a killed process.
func (c *Conn) Interrupt() { c.update(c.handles.interrupt) }

// CancelInterrupt ends the effect of Interrupt on files that are opened from here on.
func (c *Conn) CancelInterrupt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handles.interrupted = false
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
	c.uploader.listConflicts.Store(true)
	drainErr := c.drainRequests(ctx)
	err := drainErr
	if err == nil {
		c.Interrupt()
		err = c.closeAndUploadAll(ctx) // its error counts only if a file is left, not for a conflict
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var left []string
	for n := range c.spool.nodes {
		if key, err := c.nodes.keyOf(n); err == nil && n.dirty() {
			left = append(left, c.bucket.url(key))
		}
	}
	return sortKept(slices.Clone(c.reports.copies)), cmp.Or(notStored(left, err), drainErr)
}

func notStored(urls []string, cause error) error {
	if len(urls) == 0 {
		return nil
	}
	slices.Sort(urls)
	return fmt.Errorf("what was written to %q is not stored: %w", urls, cmp.Or(cause, errors.New("it is still being written")))
}

// putBeside stores data, the bytes of a file from base on, as a copy beside the object at key.
// It replaces nothing. The name and the token are derived from the data, so a repeat finds
// the first copy.
func (b *bucket) putBeside(ctx context.Context, key, mark string, data *io.SectionReader, base int64, a s3io.Attributes) (entry, error) {
	size := data.Size()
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
		w := b.newWrite(dir+nameOfCopy(name, mark, token, base, len(dir)), "", token)
		there, err := b.stat(ctx, w.Key)
		if err != nil || there.token() == token {
			return there.entry, err
		}
		if there.exists() {
			continue
		}
		if err := w.describeNewContent(ctx, like, a); err != nil {
			return entry{}, err
		}
		if etag, err := w.upload(ctx, data, size); !errors.Is(err, objstore.ErrConflict) {
			return entry{Key: w.Key, ETag: etag}, err
		}
	}
	return entry{}, errors.New("every name for a copy is taken")
}

// RescueSpool is Rescue for the Options.Dir of a connection whose server and kernel have
// both died. The recovery log may be damaged, so nothing tells which files were complete.
// Each spool file therefore becomes a partial copy, and no object is replaced. Empty files
// are dropped. The files that were stored are removed from the directory, and Leftovers
// finds the rest.
func RescueSpool(ctx context.Context, opts Options) ([]Kept, error) {
	files, err := os.ReadDir(opts.Dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	b, err := newBucket(opts.Config, cmp.Or(opts.Budget, defaultBudget()), opts.Notes)
	if err != nil {
		return nil, err
	}
	b.notes.SweepLocal(ctx)
	var kept []Kept
	var done []string
	var failures []error
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	for _, e := range files {
		spooled, isURLFile := strings.CutSuffix(filepath.Join(opts.Dir, e.Name()), urlSuffix)
		if !isURLFile {
			continue
		}
		k, err := b.rescueFile(ctx, spooled)
		if objstore.Transient(err) {
			cancel(err) // each of the rest would retry for as long
		}
		if err != nil {
			failures = append(failures, err)
			continue
		}
		if k.As != "" {
			kept = append(kept, k)
		}
		done = append(done, spooled)
	}
	// They are removed last, so that a repeat after a crash lists them too.
	for _, spooled := range done {
		_, _ = os.Remove(spooled), os.Remove(spooled+urlSuffix) // if one stays, a repeat finds its copy
	}
	return sortKept(kept), errors.Join(failures...)
}

// rescueFile returns the zero Kept for a spool file that is empty or gone.
func (b *bucket) rescueFile(ctx context.Context, spooled string) (Kept, error) {
	file, err := os.Open(spooled)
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
	u, err := readURLFile(spooled)
	if err != nil {
		return Kept{}, err
	}
	name, ours := strings.CutPrefix(u.url, b.url(b.prefix))
	if !ours || slices.ContainsFunc(strings.Split(name, "/"), func(part string) bool { return checkName(part) != nil }) {
		return Kept{}, fmt.Errorf("%s is not stored: its URL file says %q, which is no file in %s", spooled, u.url, b.url(b.prefix))
	}
	copied, err := b.putBeside(ctx, b.prefix+name, partialMark, io.NewSectionReader(file, 0, info.Size()), u.base, s3io.Attributes{Mtime: info.ModTime()})
	if err != nil {
		return Kept{}, notStored([]string{u.url}, err)
	}
	return Kept{u.url, b.url(copied.Key)}, nil
}
