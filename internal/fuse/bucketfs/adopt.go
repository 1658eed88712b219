package bucketfs

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/storage/wire"
)

// Adopt returns a connection for a kernel whose server died or was closed, from
// what New, Resume or an earlier Adopt kept in Options.Dir. Pass Handle the
// requests that the kernel has no reply to before any other, and then call
// Invalidate.
//
// It does not wait for the bucket. Uploads and changes of names that were under
// way go on in the background. If it fails, Leftovers still finds every spool file.
//
// A lookup that both servers answer is counted twice, which only keeps its node in memory.
func Adopt(_ context.Context, opts Options) (*Conn, error) {
	c, err := newConn(opts)
	if err != nil {
		return nil, err
	}
	if err := c.adopt(); err != nil {
		c.Close()
		return nil, fmt.Errorf("the state that the last server of %s left in %s: %w", opts.Config.URL, opts.Dir, err)
	}
	return c, nil
}

func (c *Conn) adopt() error {
	past, err := readLog(filepath.Join(c.opts.Dir, logName))
	if err != nil {
		return err
	}
	if err := c.log.openLedger(); err != nil {
		return err
	}
	c.log.number, c.adopted = past.number, time.Now()
	c.startDispatcher()
	saved := past.toSavedState(c.opts.Dir)
	if err := c.tryUpdate(func() error { return c.restore(saved) }); err != nil {
		return err
	}
	if err := c.tryUpdate(c.nodes.addMountPoints); err != nil {
		return err
	}
	var finishers []func()
	for _, in := range past.intents {
		finish, err := c.changer.inherit(in)
		if err != nil {
			return err
		}
		finishers = append(finishers, finish)
	}
	c.update(func() {
		for id, h := range c.handles.byID {
			c.handles.inherited[h.Request] = id
		}
		c.rewriteLog()
		c.spool.removeUnknown()
		c.uploader.retriesPaused.Store(false)
		for _, finish := range finishers {
			c.tasks.start(finish)
		}
		for n := range c.spool.nodes {
			if !n.Resizing {
				c.uploader.uploadSoon(n)
			}
		}
	})
	return nil
}

// history is the sum of a recovery log's steps.
type history struct {
	url            string
	number, lastID uint64
	nodes          map[uint64]*savedNode
	handles        map[uint64]savedHandle
	intents        map[uint64]*intent
	problems       problemList
	copies         []Kept
}

func readLog(path string) (*history, error) {
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, errors.New("there is none: the mount had ended, or its disk was full")
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	lines := bufio.NewReaderSize(file, 64<<10)
	line, err := lines.ReadBytes('\n')
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	var head logHeader
	if err := decode(line, logFormat, &head); err != nil {
		return nil, err
	}
	h := &history{url: head.URL, nodes: map[uint64]*savedNode{}, handles: map[uint64]savedHandle{}, intents: map[uint64]*intent{}}
	for {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return h, nil
		}
		if err != nil {
			return nil, err
		}
		var s step
		if json.Unmarshal(line, &s) != nil || s.Number < h.number || s.Number > maxID || slices.Contains(s.Intents, nil) {
			return nil, wire.ErrMalformed
		}
		h.add(s)
	}
}

func (h *history) add(s step) {
	h.number, h.lastID = s.Number, s.LastID
	for _, n := range s.Nodes {
		h.nodes[n.ID] = &n
	}
	for _, saved := range s.Handles {
		h.handles[saved.ID] = saved
	}
	for _, id := range s.Gone {
		delete(h.nodes, id)
		delete(h.handles, id)
	}
	for _, in := range s.Intents {
		h.intents[in.Request] = in
	}
	for _, request := range s.Ended {
		delete(h.intents, request)
	}
	for _, p := range s.Problems.Latest {
		h.problems.set(p)
	}
	h.problems.More = h.problems.More || s.Problems.More
	h.copies = latestCopies(append(h.copies, s.Copies...))
}

// toSavedState returns the state that the log describes, with each node after its parent.
// It empties h.nodes. A node's size is taken from its spool file, since writes change that
// without a step in the log.
func (h *history) toSavedState(dir string) savedState {
	s := savedState{URL: h.url, LastID: h.lastID, Handles: slices.Collect(maps.Values(h.handles)), Problems: h.problems, Copies: h.copies, Nodes: make([]savedNode, 0, len(h.nodes))}
	var add func(id uint64)
	add = func(id uint64) {
		n := h.nodes[id]
		if n == nil {
			return
		}
		delete(h.nodes, id)
		add(n.Parent)
		if n.Spool != nil && randomText.MatchString(n.Spool.File) {
			if info, err := os.Stat(filepath.Join(dir, n.Spool.File)); err == nil {
				n.Size = n.Spool.Base + info.Size()
			}
		}
		s.Nodes = append(s.Nodes, *n)
	}
	add(fuse.FUSE_ROOT_ID)
	for id := range h.nodes {
		add(id)
	}
	return s
}
