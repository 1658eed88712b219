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
	savedFormat = 2
	maxID       = math.MaxInt64

	// expirySlack covers the time that a reply took to reach the kernel.
	expirySlack = 2 * time.Second
	// recheckLimit bounds how long Invalidate waits for the bucket.
	recheckLimit = 10 * time.Second
)

type savedState struct {
	Format   int           `json:"format"`
	URL      string        `json:"url"`
	Init     []byte        `json:"greeting"`
	LastID   uint64        `json:"last_id"`
	Nodes    []savedNode   `json:"nodes"` // the root first, and each after its parent
	Handles  []savedHandle `json:"handles"`
	Problems problemList   `json:"problems"`
	Copies   []Kept        `json:"copies,omitempty"`
}

type savedNode struct {
	nodeRecord
	Parent uint64       `json:"parent,omitempty"`
	Spool  *spoolRecord `json:"draft,omitempty"`
	Cached bool         `json:"cached,omitempty"` // the kernel may still trust its name
}

type savedHandle struct {
	handleRecord
	ID   uint64 `json:"id"`
	Node uint64 `json:"node"`
}

func (n *node) saved() savedNode {
	s := savedNode{nodeRecord: n.nodeRecord}
	if n.parent != nil {
		s.Parent = n.parent.ID
	}
	if n.spool != nil {
		s.Spool = &n.spool.spoolRecord
	}
	return s
}

func (h *handle) saved() savedHandle { return savedHandle{h.handleRecord, h.id, h.node.ID} }

// Save returns all that Resume needs: a state, and the names of files in
// Options.Dir. Call it after Drain. The files stay as they are until the next
// call of Handle, Sync or Publish.
func (c *Conn) Save() (state []byte, files []string, err error) {
	c.update(func() { state, files, err = c.save() })
	return state, files, err
}

// save is Save inside update.
func (c *Conn) save() (state []byte, files []string, err error) {
	if len(c.uploader.running) > 0 || len(c.intents.byRequest) > 0 {
		return nil, nil, errors.New("a bucket mount cannot be saved before it is drained")
	}
	s := savedState{Format: savedFormat, URL: c.bucket.url(c.bucket.prefix), Init: c.dispatcher.InitRequest(), LastID: c.nodes.lastID, Problems: c.reports.problems, Copies: c.reports.copies}
	var add func(n *node)
	add = func(n *node) {
		saved := n.saved()
		saved.Cached = time.Since(n.expires) < expirySlack || time.Since(c.adopted) < c.opts.Refresh+expirySlack
		if n.dirty() {
			c.nodes.uploadToken(n) // so that mounts which resume this state recognize each other's uploads
		} else if n.parent != nil {
			saved.Spool = nil // it is in the bucket
		}
		if saved.Spool != nil {
			files = append(files, n.spool.File)
		}
		s.Nodes = append(s.Nodes, saved)
		for _, name := range slices.Sorted(maps.Keys(n.children)) {
			add(n.children[name])
		}
	}
	add(c.nodes.root)
	for _, n := range c.nodes.byID {
		if !n.named() {
			add(n)
		}
	}
	for _, h := range c.handles.byID {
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
	}
	if !c.dispatcher.ReplayInit(s.Init) {
		return wire.ErrMalformed
	}
	return c.tryUpdate(func() error { return c.restore(s) })
}

// restore fills the empty tables from a saved state, which it does not trust. Call it
// inside update.
func (c *Conn) restore(s savedState) error {
	switch {
	case len(s.Nodes) == 0 || len(s.Nodes) > maxNodes || len(s.Handles) > maxHandles || s.LastID > maxID || len(s.Problems.Latest) > maxProblems:
		return wire.ErrMalformed
	case s.URL != c.bucket.url(c.bucket.prefix):
		return fmt.Errorf("%w: it is that of %q", volume.ErrInvalid, s.URL)
	}
	c.uploader.retriesPaused.Store(true)
	c.nodes.lastID, c.reports.problems, c.reports.copies = s.LastID, s.Problems, s.Copies
	root := s.Nodes[0]
	if root.ID != c.nodes.root.ID || root.ID > s.LastID || !root.Dir {
		return wire.ErrMalformed
	}
	root.Perm &= 0o777
	c.nodes.root.attrs = root.attrs
	for _, n := range s.Nodes[1:] {
		if err := c.nodes.load(n); err != nil {
			return err
		}
	}
	for _, h := range s.Handles {
		n := c.nodes.byID[h.Node]
		if n == nil || c.handles.byID[h.ID] != nil || h.ID > s.LastID || n.Dir != (h.Listing != nil) ||
			n.Dir && slices.ContainsFunc(h.Listing.Entries, func(e entry) bool { return checkName(e.name()) != nil }) {
			return wire.ErrMalformed
		}
		c.handles.add(h.ID, n, h.handleRecord)
	}
	for _, n := range c.nodes.byID {
		if n.Lookups == 0 && n.spool == nil { // it was looked up ahead
			c.nodes.freeUnused(n)
		}
	}
	if len(c.spool.nodes) > 0 {
		c.uploader.retryLater()
	}
	return nil
}

// randomText matches the names of spool files, and tokens.
var randomText = regexp.MustCompile(`^[A-Z2-7]{26,64}$`)

func (r *spoolRecord) valid(size int64) bool {
	token := func(s string) bool { return s == "" || randomText.MatchString(s) }
	return 0 <= r.Base && r.Base <= r.Stored && r.Stored <= size &&
		randomText.MatchString(r.File) && token(r.Token) && token(r.ConflictToken) && !slices.Contains(r.Unconfirmed, "")
}

// load adds a saved node. Its parent has been loaded.
func (t *nodeTable) load(s savedNode) error {
	n, p := newNode(s.nodeRecord), place{t.byID[s.Parent], s.Name}
	if s.ID == 0 || s.ID > t.lastID || t.byID[s.ID] != nil || s.Size < 0 || s.Perm > 0o777 || s.Emptied && !s.Dir ||
		s.Grown < 0 || s.Grown > s.Size || s.Link && s.Dir ||
		s.Parent != 0 && (p.node == nil || s.Unlinked || t.checkPlace(p) != nil || p.child() != nil) {
		return wire.ErrMalformed
	}
	t.byID[n.ID] = n
	if s.Parent != 0 {
		t.link(n, p)
	}
	if n.Retained {
		t.retained++
	}
	if n.Emptied {
		t.local[n] = true
	}
	if s.Cached {
		n.expires = time.Now().Add(t.opts.Refresh)
	}
	if s.Spool == nil {
		return nil
	}
	if s.Dir || s.Link || !s.Spool.valid(s.Size) || s.Spool.Dirty && s.Parent == 0 {
		return wire.ErrMalformed
	}
	if t.opts.ReadOnly {
		return fmt.Errorf("%w: it has files being written, so it cannot become read-only", volume.ErrInvalid)
	}
	if err := t.spool.load(n, *s.Spool); err != nil {
		return err
	}
	if n.dirty() {
		t.local[n] = true
		t.writeURLFile(n)
	}
	return nil
}

// load opens the spool file of a saved node. It does not enforce the limit, since the file
// exists already.
func (s *spool) load(n *node, r spoolRecord) error {
	file, err := os.OpenFile(filepath.Join(s.dir, r.File), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	size := n.Size - r.Base
	s.attach(n, &spoolFile{spoolRecord: r, file: file, reserved: size})
	s.used += size
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.Size() != size {
		return fmt.Errorf("%w: %s has %d bytes, not %d", wire.ErrMalformed, file.Name(), info.Size(), size)
	}
	return nil
}

// Invalidate makes a resumed kernel see what has changed since Save. That kernel's clock
// stood still, so it still trusts the names that it got last. An adopted kernel's clock
// ran on, so its names expire in time by themselves.
//
// The name of a directory or of an open file is invalidated only if it did change, since
// that takes the path away from the programs that use it. If the bucket does not answer,
// the name is left to expire.
func (c *Conn) Invalidate(ctx context.Context) error {
	var messages [][]byte
	var inUse []*node
	var places []place
	c.uploader.retriesPaused.Store(false) // a log's writer may send no further request
	c.mu.Lock()
	for _, n := range c.nodes.byID {
		switch {
		case n.parent == nil || n.permanent || n.dirty() || n.expires.IsZero():
		case n.Dir || n.handles > 0:
			inUse, places = append(inUse, n), append(places, place{n.parent, n.Name})
		default:
			messages = append(messages, fusemsg.InvalidateEntry(n.parent.ID, n.Name))
		}
	}
	c.mu.Unlock()
	limited, cancel := context.WithTimeout(ctx, recheckLimit)
	defer cancel()
	_ = inParallel(limited, len(places), func(i int) error {
		var current *node
		err := c.resolver.lookup(limited, places[i], func(n *node) { current = n })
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
