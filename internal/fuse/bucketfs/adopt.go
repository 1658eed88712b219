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
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/ledger"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
)

// Adopt returns a connection for a kernel whose server died or was closed, from
// what New, Resume or an earlier Adopt kept in Options.Dir. Pass Handle the
// requests that the kernel has no reply to before any other, and then call
// Invalidate.
//
// It does not wait for the bucket. Uploads and changes of names that were under
// way go on in the background. If it fails, Leftovers still finds every draft.
//
// A lookup that is answered twice is counted twice, which only keeps its node.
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
	past, err := readTrail(filepath.Join(c.opts.Dir, trailName))
	if err != nil {
		return err
	}
	t := &c.trail
	if t.ledgerFile, err = os.OpenFile(filepath.Join(c.opts.Dir, ledgerName), os.O_RDWR, 0); err != nil {
		return err
	} else if t.ledger, err = ledger.Open(t.ledgerFile); err != nil {
		return err
	}
	t.number, c.adopted = past.number, time.Now()
	c.dispatch()
	if err := c.restore(past.state(c.opts.Dir)); err != nil {
		return err
	} else if err := c.pinMountPoints(); err != nil {
		return err
	}
	var finishers []func()
	for _, in := range past.intents {
		finish, err := c.inherit(in)
		if err != nil {
			return err
		}
		finishers = append(finishers, finish)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	for id, h := range c.handles {
		c.opened[h.Request] = id
	}
	c.keepTrail(c.rewriteTrail())
	c.removeStrays()
	c.drained.Store(false)
	for _, finish := range finishers {
		c.spawn(finish)
	}
	for n := range c.drafts {
		if !n.Resizing {
			c.publishSoon(n)
		}
	}
	return nil
}

// inherit takes an intent's claim, and returns what finishes it.
func (c *Conn) inherit(in *intent) (finish func(), err error) {
	count := map[string]int{doMkdir: 1, doUnlink: 1, doRmdir: 1, doRename: 2}[in.Kind]
	if count == 0 || len(in.Names) != count || !randomText.MatchString(in.Token) {
		return nil, wire.ErrMalformed
	}
	var places []place
	for _, at := range in.Names {
		p := place{c.nodes[at.Dir], at.Name}
		if p.node == nil || c.checkChange(p) != nil {
			return nil, wire.ErrMalformed
		}
		places = append(places, p)
	}
	release, err := c.claim(pack.NoWait, exclusive, places...)
	if err != nil {
		return nil, wire.ErrMalformed // they had their claims all at once
	}
	o := &outcome{done: make(chan struct{})}
	in.inherited, c.intents[in.Request], c.outcomes[in.Request] = true, in, o
	return func() {
		defer close(o.done)
		defer release()
		o.err = c.carryOut(c.ctx, in, places)
	}, nil
}

// removeStrays removes the drafts that the trail does not know. Each was given
// up, or is from a request that will come again.
func (c *Conn) removeStrays() {
	known := map[string]bool{}
	for n := range c.drafts {
		known[n.draft.File], known[n.draft.File+noteSuffix] = true, n.dirty()
	}
	files, _ := os.ReadDir(c.opts.Dir)
	for _, e := range files {
		if !known[e.Name()] && randomText.MatchString(strings.TrimSuffix(e.Name(), noteSuffix)) {
			_ = os.Remove(filepath.Join(c.opts.Dir, e.Name())) // what stays only takes space
		}
	}
}

// history is the sum of a trail's steps.
type history struct {
	url            string
	number, lastID uint64
	nodes          map[uint64]*savedNode
	handles        map[uint64]savedHandle
	intents        map[uint64]*intent
	problems       problems
	copies         []Kept
}

func readTrail(path string) (*history, error) {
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
	var head trailHead
	if err := decode(line, trailFormat, &head); err != nil {
		return nil, err
	}
	h := &history{url: head.URL, nodes: map[uint64]*savedNode{}, handles: map[uint64]savedHandle{}, intents: map[uint64]*intent{}}
	for {
		var s step
		if line, err = lines.ReadBytes('\n'); errors.Is(err, io.EOF) {
			return h, nil
		} else if err != nil {
			return nil, err
		} else if json.Unmarshal(line, &s) != nil || s.Number < h.number || s.Number > maxID || slices.Contains(s.Intents, nil) {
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
	for _, news := range s.Problems.Latest {
		h.problems.note(news)
	}
	h.problems.More = h.problems.More || s.Problems.More
	h.copies = latestCopies(append(h.copies, s.Copies...))
}

// state uses the history up. A draft's file has the last word on its size, since
// it changes before the trail says so.
func (h *history) state(dir string) savedState {
	s := savedState{URL: h.url, LastID: h.lastID, Handles: slices.Collect(maps.Values(h.handles)), Problems: h.problems, Copies: h.copies, Nodes: make([]savedNode, 0, len(h.nodes))}
	var add func(id uint64)
	add = func(id uint64) {
		n := h.nodes[id]
		if n == nil {
			return
		}
		delete(h.nodes, id)
		add(n.Parent)
		if n.Draft != nil && randomText.MatchString(n.Draft.File) {
			if info, err := os.Stat(filepath.Join(dir, n.Draft.File)); err == nil {
				n.Size = info.Size()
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
