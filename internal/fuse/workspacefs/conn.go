// Package workspacefs serves a workspace to one kernel over FUSE, whatever carries the
// messages: this host's /dev/fuse, or a stream from a guest. It trusts nothing that it is
// sent.
//
// Open files have no state here, so a connection remembers only its INIT request and which
// nodes the kernel knows. Save and Resume move that state to another host. It is also kept
// in a ledger, from which a successor on this host can adopt the connection if the server
// dies.
package workspacefs

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/workspace/vfs"
)

// Options configures a connection.
type Options struct {
	// Notify writes notifications to the kernel's /dev/fuse, one write each, and returns
	// when all are written. It ignores the error of a single write, which only means that
	// the kernel had nothing cached. A write can block until some request is answered, so
	// Notify must not block calls of Handle or their replies.
	Notify func(ctx context.Context, messages [][]byte) error
	// Helper, if set, raises inotify events for changes from outside the mount.
	Helper Helper
	// Owner, if set, is shown in place of the owner of the workspace's root, and the other
	// way round. The same swap applies to the owners that are stored.
	Owner *vfs.Owner
	// Rules, if set, restrict what the kernel's requests can change.
	Rules *vfs.Rules
	// Killed is as in dispatch.Service.
	Killed func(thread uint32) bool
	// OverflowDir, if set, takes the waiting writes that do not fit in memory, which would
	// otherwise block Handle. It can grow to 1 GiB, so do not set it for a guest.
	OverflowDir string
	// Ledger, if set, receives the connection's state. It must be empty, except for Adopt.
	// The caller closes it.
	Ledger *ledger.Ledger
}

// Conn serves one kernel.
type Conn struct {
	// Control is the path of the server's control socket, which programs on the mount read
	// from dispatch.ControlXattr. Set it before the first call of Handle.
	Control string

	dispatcher  *dispatch.Dispatcher
	fs          *vfs.FS
	restricted  *vfs.FS // fs with Options.Rules applied
	opts        Options
	ledger      *ledger.Ledger
	nodes       nodeTable
	staged      stagedInodes
	oldNames    outdatedNames
	owners      atomic.Pointer[vfs.OwnerMap]
	script      script
	unsettled   atomic.Int32 // see unsettle
	hasACLs     bool         // see aclCapabilities
	warnedOfACL atomic.Bool
	growing     atomic.Pointer[growth] // set during Show

	// Resume sets these for Invalidate.
	outdated *replacement
	unpin    func() // of the later tree

	mu        sync.Mutex      // guards the fields below; no other lock is taken under it
	reclaims  []uint64        // inodes whose removal has to wait; the first is under way
	stale     map[uint64]bool // nodes that the kernel must be told to invalidate
	notifying bool            // a goroutine is running sendInvalidations
	logBudget logBudget
}

// New returns a connection whose first request will be INIT. Until Close, it watches fs
// for a replacement of the tree.
func New(ctx context.Context, fs *vfs.FS, opts Options) (*Conn, error) {
	c := newConn(fs, opts, true)
	if _, err := c.mapOwners(ctx); err != nil {
		return nil, err
	}
	return c, fs.Watch(ctx, c, nil)
}

func newConn(fs *vfs.FS, opts Options, hasACLs bool) *Conn {
	l := opts.Ledger
	if l == nil {
		l = ledger.Create(nil)
	}
	c := &Conn{fs: fs, opts: opts, ledger: l, nodes: nodeTable{ledger: l, ids: map[uint64]uint64{}}, stale: map[uint64]bool{}, unpin: func() {}}
	capabilities := uint64(fuse.CAP_NO_OPENDIR_SUPPORT | fuse.CAP_EXPORT_SUPPORT)
	if c.hasACLs = hasACLs; hasACLs {
		capabilities |= aclCapabilities
		l.Set(spaceConn, keyHasACLs, 1)
	}
	var lastChange uint64
	if w := fs.Writer(); w != nil {
		lastChange = w.LastRecord()
	}
	if opts.Rules != nil {
		fs = fs.WithRules(*opts.Rules)
	}
	c.restricted = fs
	requests, follows := served, fs.Shown() != nil
	if follows {
		requests = servedFollowing()
	}
	c.dispatcher = dispatch.New(dispatch.Service{
		Served: requests, Capabilities: capabilities, Killed: opts.Killed, OverflowDir: opts.OverflowDir,
		Ledger: l, LastChange: lastChange,
		NewAdapter: func(contextOf dispatch.ContextFunc) fuse.RawFileSystem {
			a := eventAdapter{&adapter{fuse.NewDefaultRawFileSystem(), c, fs, contextOf}}
			if follows {
				return followAdapter{a}
			}
			return a
		},
		// A transaction that does not finish changes nothing, so going on is safe.
		Failed: func(err error) fuse.Status { return c.status(0, err) },
	})
	return c
}

// Handle serves one request, as dispatch.Dispatcher.Handle does.
func (c *Conn) Handle(request []byte, reply func([]byte)) { c.dispatcher.Handle(request, reply) }

// Drain returns once every request so far has been answered. The caller has stopped
// calling Handle.
func (c *Conn) Drain(ctx context.Context) error { return c.dispatcher.Drain(ctx) }

// Forgotten records the ID of a FORGET request that was served before Resume, so that a
// successor ignores it if it comes again.
func (c *Conn) Forgotten(request uint64) { c.dispatcher.Forgotten(request) }

// Close cancels the requests that are waiting, and returns once none is left.
// Handle must not be called again. Unlinked files stay in the workspace, for
// Resume or Adopt; if the kernel is gone for good, the next vfs.Open sweeps them.
func (c *Conn) Close() {
	c.dispatcher.Close()
	c.fs.Unwatch(c)
	c.unpin()
}
