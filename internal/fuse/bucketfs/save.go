package bucketfs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
)

const (
	savedFormat = 1
	maxID       = math.MaxInt64

	// expirySlack covers the time that a reply took to reach the kernel.
	expirySlack = 2 * time.Second
	// recheckLimit bounds how long Invalidate waits for the bucket.
	recheckLimit = 10 * time.Second
)

type savedState struct {
	Format   int           `json:"format"`
	URL      string        `json:"url"`
	Greeting []byte        `json:"greeting"`
	LastID   uint64        `json:"last_id"`
	Nodes    []savedNode   `json:"nodes"` // the root first, and each after its parent
	Handles  []savedHandle `json:"handles"`
	Problems problems      `json:"problems"`
	Copies   []Kept        `json:"copies,omitempty"`
}

type savedNode struct {
	facts
	Parent uint64      `json:"parent,omitempty"`
	Draft  *draftFacts `json:"draft,omitempty"`
	Cached bool        `json:"cached,omitempty"` // the kernel may still trust its name
}

type savedHandle struct {
	handleFacts
	ID   uint64 `json:"id"`
	Node uint64 `json:"node"`
}

func (n *node) saved() savedNode {
	s := savedNode{facts: n.facts}
	if n.parent != nil {
		s.Parent = n.parent.ID
	}
	if n.draft != nil {
		s.Draft = &n.draft.draftFacts
	}
	return s
}

func (h *handle) saved() savedHandle { return savedHandle{h.handleFacts, h.id, h.node.ID} }

// Save returns all that Resume needs: a state, and the names of files in
// Options.Dir. Call it after Drain. The files stay as they are until the next
// call of Handle, Sync or Publish.
func (c *Conn) Save() (state []byte, files []string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.uploads) > 0 || len(c.intents) > 0 {
		return nil, nil, errors.New("a bucket mount cannot be saved before it is drained")
	}
	s := savedState{Format: savedFormat, URL: c.bucket.url(c.bucket.prefix), Greeting: c.dispatcher.InitRequest(), LastID: c.lastID, Problems: c.problems, Copies: c.copies}
	var add func(n *node)
	add = func(n *node) {
		saved := n.saved()
		saved.Cached = time.Since(n.expires) < expirySlack || time.Since(c.adopted) < c.opts.Refresh+expirySlack
		if n.dirty() {
			c.token(n) // so that all who resume this state know each other's upload of it
		} else if n.parent != nil {
			saved.Draft = nil // it is in the bucket
		}
		if saved.Draft != nil {
			files = append(files, n.draft.File)
		}
		s.Nodes = append(s.Nodes, saved)
		for _, name := range slices.Sorted(maps.Keys(n.children)) {
			add(n.children[name])
		}
	}
	add(c.root)
	for _, n := range c.nodes {
		if !n.named() {
			add(n)
		}
	}
	for _, h := range c.handles {
		s.Handles = append(s.Handles, h.saved())
	}
	state, err = json.Marshal(s)
	return state, files, err
}

// Resume returns a connection for a kernel that was served until Save. Options.Dir
// holds the files that Save named. Start passing requests to Handle, then call
// Invalidate, and only then let programs run.
//
// A file that someone else has changed meanwhile is treated as if that had
// happened while it was served.
func Resume(_ context.Context, opts Options, saved []byte) (*Conn, error) {
	return start(opts, func(c *Conn) error {
		if err := c.load(saved); err != nil {
			return fmt.Errorf("the saved state of the mount of %s: %w", opts.Config.URL, err)
		}
		return nil
	})
}

// decode reads the format first, since a newer one may give any field another shape.
func decode(data []byte, format int, into any) error {
	var version struct{ Format int }
	switch {
	case json.Unmarshal(data, &version) != nil || version.Format < 1:
		return wire.ErrMalformed
	case version.Format > format:
		return fmt.Errorf("%w (version %d): upgrade this one", volume.ErrVersion, version.Format)
	case json.Unmarshal(data, into) != nil:
		return wire.ErrMalformed
	}
	return nil
}

func (c *Conn) load(saved []byte) error {
	var s savedState
	if err := decode(saved, savedFormat, &s); err != nil {
		return err
	} else if !c.dispatcher.ReplayInit(s.Greeting) {
		return wire.ErrMalformed
	}
	return c.restore(s)
}

func (c *Conn) restore(s savedState) error {
	switch {
	case len(s.Nodes) == 0 || len(s.Nodes) > maxNodes || len(s.Handles) > maxHandles || s.LastID > maxID || len(s.Problems.Latest) > maxProblems:
		return wire.ErrMalformed
	case s.URL != c.bucket.url(c.bucket.prefix):
		return fmt.Errorf("%w: it is that of %q", volume.ErrInvalid, s.URL)
	}
	c.drained.Store(true)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastID, c.problems, c.copies = s.LastID, s.Problems, s.Copies
	root := s.Nodes[0]
	if root.ID != c.root.ID || root.ID > s.LastID || !root.Dir {
		return wire.ErrMalformed
	}
	c.root.Perm, c.root.Mtime = root.Perm&0o777, root.Mtime
	for _, n := range s.Nodes[1:] {
		if err := c.loadNode(n); err != nil {
			return err
		}
	}
	for _, h := range s.Handles {
		n := c.nodes[h.Node]
		if n == nil || c.handles[h.ID] != nil || h.ID > s.LastID || n.Dir != (h.Listing != nil) ||
			n.Dir && slices.ContainsFunc(h.Listing.Entries, func(e entry) bool { return checkName(e.name()) != nil }) {
			return wire.ErrMalformed
		}
		c.addHandle(h.ID, n, h.handleFacts)
	}
	if len(c.drafts) > 0 {
		c.retryLater()
	}
	return nil
}

// randomText matches the names of drafts, and tokens.
var randomText = regexp.MustCompile(`^[A-Z2-7]{26,64}$`)

func (d *draftFacts) valid() bool {
	token := func(s string) bool { return s == "" || randomText.MatchString(s) }
	return randomText.MatchString(d.File) && token(d.Token) && token(d.Aside) && !slices.Contains(d.Unsure, "")
}

func (c *Conn) loadNode(s savedNode) error {
	n, p := newNode(s.facts), place{c.nodes[s.Parent], s.Name}
	if s.ID == 0 || s.ID > c.lastID || c.nodes[s.ID] != nil || s.Size < 0 || s.Perm > 0o777 || s.Emptied && !s.Dir ||
		s.Parent != 0 && (p.node == nil || s.Unlinked || c.checkPlace(p) != nil || p.child() != nil) {
		return wire.ErrMalformed
	}
	if c.nodes[n.ID] = n; s.Parent != 0 {
		c.attach(n, p)
	}
	if n.Kept {
		c.kept++
	}
	if n.Emptied {
		c.local[n] = true
	}
	if s.Cached {
		n.expires = time.Now().Add(c.opts.Refresh)
	}
	if s.Draft == nil {
		return nil
	} else if s.Dir || !s.Draft.valid() || s.Draft.Dirty && s.Parent == 0 {
		return wire.ErrMalformed
	} else if c.opts.ReadOnly {
		return fmt.Errorf("%w: it has files being written, so it cannot become read-only", volume.ErrInvalid)
	}
	file, err := os.OpenFile(filepath.Join(c.opts.Dir, s.Draft.File), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	n.draft, c.drafts[n] = &draft{draftFacts: *s.Draft, file: file, reserved: n.Size}, true
	c.spooled += n.Size
	if info, err := file.Stat(); err != nil {
		return err
	} else if info.Size() != n.Size {
		return fmt.Errorf("%w: %s has %d bytes, not %d", wire.ErrMalformed, file.Name(), info.Size(), n.Size)
	}
	if n.draft.Dirty {
		c.local[n] = true
		c.writeNote(n)
	}
	return nil
}

// Invalidate makes a resumed kernel see what has changed since Save. Its clock
// stood still, so it trusts the names that it got last. An adopted kernel's clock
// ran on, so its names expire in time by themselves.
//
// A directory or an open file is only dropped if it did change, since that takes
// its path from the programs that use it. If the bucket does not say, the name
// expires by itself.
func (c *Conn) Invalidate(ctx context.Context) error {
	var messages [][]byte
	var inUse []*node
	var places []place
	c.mu.Lock()
	for _, n := range c.nodes {
		switch {
		case n.parent == nil || n.pinned || n.dirty() || n.expires.IsZero():
		case n.Dir || n.handles > 0:
			inUse, places = append(inUse, n), append(places, place{n.parent, n.Name})
		default:
			messages = append(messages, fusemsg.InvalidateEntry(n.parent.ID, n.Name))
		}
	}
	c.mu.Unlock()
	limited, cancel := context.WithTimeout(ctx, recheckLimit)
	defer cancel()
	_ = each(limited, len(places), func(i int) error {
		var current *node
		err := c.lookup(limited, places[i], func(n *node) { current = n })
		if err == nil && current != inUse[i] || errors.Is(err, syscall.ENOENT) {
			c.mu.Lock()
			defer c.mu.Unlock()
			messages = append(messages, fusemsg.InvalidateEntry(places[i].node.ID, places[i].name))
		}
		return nil
	})
	if len(messages) == 0 || c.opts.Notify == nil {
		return ctx.Err()
	}
	return c.opts.Notify(ctx, messages)
}
