package bucketfs

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

const (
	maxDrafts    = 4096
	maxFileSize  = 5 << 40 // S3's limit
	downloadPart = 8 << 20
	// maxPreserved is the largest open file that is downloaded before it loses its name.
	maxPreserved = 256 << 20
	// mtimeGrain is as fine as a disk's, and spares a run of small writes a step of the trail each.
	mtimeGrain = time.Millisecond

	// noteSuffix ends the name of a file that holds the URL of a dirty draft, for
	// whoever finds the two after a crash.
	noteSuffix = ".url"
)

// draftFacts is what a pause and the trail keep of a draft.
type draftFacts struct {
	File  string `json:"file"`
	Dirty bool   `json:"dirty,omitempty"`
	// Written is set once a dirty draft is more than an open has left it. Until
	// then a close does not upload it: a shell closes a duplicate before it writes.
	Written bool `json:"written,omitempty"`
	// Token is that of every upload of the present content, once there may be one.
	Token string `json:"token,omitempty"`
	// Unsure holds the tokens of uploads that may have landed, unknown to us.
	Unsure []string `json:"unsure,omitempty"`
	// Aside is the token after which a conflict copy that may have landed is named.
	Aside string `json:"aside,omitempty"`
}

type draft struct {
	draftFacts
	file     *os.File
	reserved int64
}

// reserve sets the room that a draft has in the spool.
func (c *Conn) reserve(d *draft, size int64) error {
	if size > d.reserved && size-d.reserved > c.opts.SpoolLimit-c.spooled {
		c.report("spool", "files being written need more than the spool's limit of %d bytes", c.opts.SpoolLimit)
		return syscall.ENOSPC
	}
	c.spooled += size - d.reserved
	d.reserved = size
	return nil
}

// newDraft returns an empty draft with room for size bytes, to install or discard.
func (c *Conn) newDraft(size int64) (*draft, error) {
	if len(c.drafts) >= maxDrafts {
		return nil, syscall.ENFILE
	}
	d := &draft{draftFacts: draftFacts{File: rand.Text()}}
	err := c.reserve(d, size)
	if err != nil {
		return nil, err
	}
	if d.file, err = os.OpenFile(filepath.Join(c.opts.Dir, d.File), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		c.spooled -= size
		return nil, err
	}
	return d, nil
}

func (c *Conn) discard(d *draft) {
	c.spooled -= d.reserved
	d.reserved = 0
	c.discarded = append(c.discarded, d)
}

func (c *Conn) removeDiscarded() {
	for _, d := range c.discarded {
		// What stays goes with the directory. Closing frees the blocks, which takes time.
		_, _ = os.Remove(d.file.Name()), os.Remove(d.file.Name()+noteSuffix)
		if closeFile := func() { _ = d.file.Close() }; !c.spawn(closeFile) {
			closeFile()
		}
	}
	c.discarded = nil
}

func (c *Conn) dropDraft(n *node) {
	c.discard(n.draft)
	n.draft = nil
	delete(c.drafts, n)
	c.touch(n)
}

// soil marks a draft as having something new to upload, before its file changes.
func (c *Conn) soil(n *node, written bool) {
	d := n.draft
	if !d.Dirty && n.parent != nil {
		d.Dirty, c.local[n], n.content = true, true, contents.Add(1)
		c.writeNote(n)
		c.touch(n)
	}
	if written = d.Dirty && (written || d.Written); written != d.Written || d.Token != "" {
		d.Written, d.Token = written, ""
		c.touch(n)
	}
}

// token returns the token for an upload of a dirty draft.
func (c *Conn) token(n *node) string {
	d := n.draft
	if d.Token == "" {
		d.Token = rand.Text()
		d.Unsure = append(d.Unsure[max(len(d.Unsure)-maxUnsure+1, 0):], d.Token)
		c.touch(n)
	}
	return d.Token
}

// clean marks a draft as having nothing to upload.
func (c *Conn) clean(n *node) {
	n.draft.draftFacts = draftFacts{File: n.draft.File}
	c.touch(n)
	delete(c.local, n)
	c.solve(n.draft.File)
	_ = os.Remove(n.draft.file.Name() + noteSuffix) // goes with the draft at the latest
}

func (c *Conn) writeNote(n *node) {
	if key, err := c.key(place{node: n}); err == nil {
		_ = os.WriteFile(n.draft.file.Name()+noteSuffix, []byte(c.bucket.url(key)), 0o600) // serving does not need it
	}
}

// prepare gives a file a draft with at most its first keep bytes, and room for
// room bytes, and then calls ready under Conn.mu. The caller has an exclusive claim.
func (c *Conn) prepare(ctx context.Context, n *node, keep, room int64, ready func()) error {
	var d *draft
	var key, etag string
	if err := c.locked(func() (err error) {
		switch {
		case n.draft != nil && (n.parent != nil || n.Unlinked):
			if err = c.reserve(n.draft, max(n.draft.reserved, room)); err == nil {
				ready()
			}
			return err
		case min(keep, n.Size) > 0 && pack.IsNoWait(ctx):
			return pack.ErrWouldWait
		}
		keep, etag = min(keep, n.Size), n.ETag
		if key, err = c.key(place{node: n}); err == nil || n.Unlinked && keep == 0 {
			d, err = c.newDraft(max(keep, room))
		}
		return err
	}); err != nil || d == nil {
		return err
	}
	err := c.download(ctx, key, etag, d.file, keep)
	return c.locked(func() error {
		if err == nil && n.parent == nil && !n.Unlinked {
			err = syscall.ESTALE
		}
		if err != nil {
			if c.discard(d); errors.Is(err, objstore.ErrConflict) {
				c.outdate(n)
			}
			return err
		}
		n.draft, n.Size, c.drafts[n] = d, keep, true
		c.touch(n)
		ready()
		return nil
	})
}

func (c *Conn) download(ctx context.Context, key, etag string, to *os.File, size int64) error {
	if size == 0 {
		return nil
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(partsAtOnce)
	for offset := int64(0); offset < size && ctx.Err() == nil; offset += downloadPart {
		length := min(downloadPart, size-offset)
		group.Go(func() error {
			var diskErr error
			err := c.bucket.retry(ctx, func(ctx context.Context) error {
				return c.bucket.get(ctx, key, etag, offset, length, func(r io.Reader) error {
					_, err := io.CopyN(io.NewOffsetWriter(to, offset), r, length)
					if _, ours := errors.AsType[*os.PathError](err); ours {
						diskErr, err = err, nil
					}
					return err
				})
			})
			return errors.Join(err, diskErr)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	} else if info, err := to.Stat(); err != nil || info.Size() != size {
		return errors.Join(err, context.Canceled) // the loop ended early
	}
	return nil
}

// preserve lets programs go on using a file that is about to lose its name. If
// it cannot, they get ESTALE. The caller has an exclusive claim.
func (c *Conn) preserve(ctx context.Context, n *node) {
	c.mu.Lock()
	wanted := n.handles > 0 && n.Size <= maxPreserved
	c.mu.Unlock()
	if wanted {
		_ = c.prepare(ctx, n, math.MaxInt64, 0, func() { c.tidy(n) })
	}
}

// edit changes the draft of a file, which apply leaves with size bytes. The
// caller has an exclusive claim.
func (c *Conn) edit(ctx context.Context, n *node, keep, room int64, written bool, apply func(f *os.File, old int64) (size int64, err error)) error {
	if c.opts.ReadOnly {
		return syscall.EROFS
	}
	var d *draft
	var old int64
	if err := c.prepare(ctx, n, keep, room, func() {
		c.soil(n, written)
		d, old = n.draft, n.Size
	}); err != nil {
		return err
	}
	size, err := apply(d.file, old)
	if err != nil {
		size = old
		_ = d.file.Truncate(old) // of a write that went part of the way
	}
	return c.locked(func() error {
		if n.draft == d {
			n.Size = size // which a successor takes from the file
			if age := time.Since(time.Unix(n.Mtime.Sec, int64(n.Mtime.Nsec))); age < 0 || age >= mtimeGrain {
				n.Mtime = now()
				c.touch(n)
			}
			_ = c.reserve(d, size) // no more than it had
			c.tidy(n)
		}
		return err
	})
}

func (c *Conn) write(ctx context.Context, n *node, offset uint64, data []byte) error {
	if offset > maxFileSize-uint64(len(data)) {
		return syscall.EFBIG
	} else if len(data) == 0 {
		return nil
	}
	end := int64(offset) + int64(len(data))
	return c.claimed(ctx, exclusive, place{node: n}, func() error {
		return c.edit(ctx, n, math.MaxInt64, end, true, func(f *os.File, old int64) (int64, error) {
			_, err := f.WriteAt(data, int64(offset))
			return max(old, end), err
		})
	})
}

// truncate is edit for a new size. Doing it twice could undo a write, or repeat an upload.
func (c *Conn) truncate(ctx context.Context, request uint64, n *node, size uint64, written bool) error {
	if size > maxFileSize {
		return syscall.EFBIG
	} else if c.marked(request) {
		return nil
	}
	if err := c.edit(ctx, n, int64(size), int64(size), written, func(f *os.File, _ int64) (int64, error) {
		return int64(size), f.Truncate(int64(size))
	}); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.mark(request)
	return nil
}
