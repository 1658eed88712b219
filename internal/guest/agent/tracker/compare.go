package tracker

import (
	"context"
	"errors"
	"io"
	"path"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/changes"
)

// Compare reads the host's listing of a tree, and writes the paths at which the directory differs
// from it. It reads every file whose attributes agree. Nothing may write meanwhile. It leaves the
// Tracker without an index.
func (t *Tracker) Compare(ctx context.Context, listing io.Reader, dst io.Writer) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forget()
	x, err := readIndex(listing)
	if err != nil {
		return err
	}
	c := &comparison{ctx: ctx, index: x, out: changes.NewWriter(dst), buf: t.buf}
	if err := c.compare(x.root, int(t.dir.Fd()), "", ".", 0); err != nil {
		return err
	}
	return c.out.Close()
}

type comparison struct {
	index
	ctx context.Context
	out *changes.Writer
	buf []byte
}

var errDiffers = errors.New("the data differs")

func (c *comparison) report(name string) {
	c.out.Add(changes.Record{Op: changes.Path, Data: []byte(name)})
}

// reportAll reports a path and all that the listing has beneath it. listed may be nil.
func (c *comparison) reportAll(listed *node, name string) {
	c.report(name)
	if listed != nil && listed.dir != nil {
		for childName, child := range listed.dir.entries {
			c.reportAll(child, path.Join(name, childName))
		}
	}
}

// compare compares a name in an open directory with listed, which may be nil.
func (c *comparison) compare(listed *node, fd int, name, whole string, depth int) error {
	if err := errors.Join(c.ctx.Err(), c.out.Err()); err != nil {
		return err
	} else if depth > maxDepth {
		return errTooDeep
	}
	st, err := statAt(fd, name)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	var n *node
	if err == nil && st.isMirrored() {
		n, _ = c.identify(listed, &st)
	}
	if n == nil || n != listed {
		c.reportAll(listed, whole)
		return nil
	}
	f, err := open(fd, name, &st)
	if err != nil {
		return err
	}
	defer f.close()
	if err := c.compareFile(n, &f); errors.Is(err, errDiffers) {
		c.report(whole)
	} else if err != nil {
		return err
	}
	if n.dir == nil {
		return nil
	}
	names, err := f.allNames(n, c.buf)
	for i := 0; err == nil && i < len(names); i++ {
		err = at(n, names[i], c.compare(n.dir.entries[names[i]], f.fd, names[i], path.Join(whole, names[i]), depth+1))
	}
	return err
}

func (c *comparison) compareFile(n *node, f *file) error {
	attrs, err := f.allAttrs(c.buf)
	if err != nil {
		return err
	} else if hashAttrs(&attrs) != n.attrs || n.dir == nil && int(f.Nlink) != len(n.links) {
		return errDiffers
	} else if n.kind != unix.S_IFREG {
		return nil
	}
	left := n.sums
	err = f.eachChunk(c.buf, func(index uint64, data []byte) error {
		if len(left) == 0 || left[0] != (sum{index, changes.HashOf(data)}) {
			return errDiffers
		}
		left = left[1:]
		return c.ctx.Err()
	})
	if err == nil && len(left) > 0 {
		return errDiffers
	}
	return err
}
