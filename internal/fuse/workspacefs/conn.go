// Package workspacefs is the server's side of one kernel's FUSE connection to a
// workspace, whatever carries the messages: this host's /dev/fuse, or a stream
// from a guest. It trusts nothing that it is sent.
//
// Handles are stateless, so all that a connection remembers is its INIT message
// and which nodes the kernel knows. That can be saved, and resumed on another host.
// It is kept in a ledger, from which a successor on this host can adopt it.
//
// Its Dispatcher and its notifications also serve bucket mounts.
package workspacefs

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/ledger"
	"wsfs/internal/workspace/vfs"
)

// MaxMessage bounds a request and a reply.
const MaxMessage = vfs.MaxWrite + 4096

// ControlXattr is a hidden attribute of the root that holds Conn.Control.
const ControlXattr = "system.wsfs.control"

// Options configures a connection.
type Options struct {
	// Notify writes messages to the kernel's /dev/fuse, one write each, and
	// returns when they are done. Errors from single writes only mean that the
	// kernel had nothing cached. A write can wait for a request to be answered,
	// so it must not hold up calls to Handle or their replies.
	Notify func(ctx context.Context, messages [][]byte) error
	// Owner, if set, swaps places with the owner of the workspace's root: each
	// is shown for the other and stored for the other.
	Owner *vfs.Owner
	// Guard, if set, restricts what the kernel's requests can change.
	Guard *vfs.Guard
	// Killed, if set, reports whether a thread has been sent a fatal signal. Its
	// request is then given up instead of waiting for the store.
	Killed func(thread uint32) bool
	// OverflowDir, if set, holds the writes that wait and do not fit in memory,
	// which otherwise make Handle wait. It can take 1 GiB, so it is not for a guest.
	OverflowDir string
	// Ledger, if set, is empty, unless it is for Adopt. The caller closes it.
	Ledger *ledger.Ledger
}

// Conn serves one kernel.
type Conn struct {
	*Dispatcher
	// Control tells programs on the mount where its server listens. Set it before Handle.
	Control string

	fs     *vfs.FS
	opts   Options
	ledger *ledger.Ledger
	nodes  nodeTable
	owners atomic.Pointer[vfs.OwnerMap]

	mu        sync.Mutex
	reclaims  []uint64        // inodes whose removal has to wait; the first is under way
	notices   map[uint64]bool // nodes to invalidate
	outdated  [][]byte        // what Resume found, for Invalidate to send
	notifying bool            // a goroutine is sending notices
	logBudget logBudget
}

// New returns a connection whose first request will be INIT. It is told when
// the tree is replaced, until it is closed.
func New(ctx context.Context, fs *vfs.FS, opts Options) (*Conn, error) {
	c := newConn(fs, opts)
	if _, err := c.mapOwners(ctx); err != nil {
		return nil, err
	}
	return c, fs.Watch(ctx, c, nil)
}

func newConn(fs *vfs.FS, opts Options) *Conn {
	l := ledgerOf(opts.Ledger)
	c := &Conn{fs: fs, opts: opts, ledger: l, nodes: nodeTable{ledger: l, ids: map[uint64]uint64{}}, notices: map[uint64]bool{}}
	var lastChange uint64
	if w := fs.Writer(); w != nil {
		lastChange = w.LastRecord()
	}
	if opts.Guard != nil {
		fs = fs.Guarded(*opts.Guard)
	}
	c.Dispatcher = NewDispatcher(Service{
		Served: served, Capabilities: fuse.CAP_NO_OPENDIR_SUPPORT, Killed: opts.Killed, OverflowDir: opts.OverflowDir,
		Ledger: l, LastChange: lastChange,
		Adapter: func(fixed context.Context) fuse.RawFileSystem {
			return &adapter{fuse.NewDefaultRawFileSystem(), c, fs, fixed}
		},
		// A transaction that does not finish changes nothing, so going on is safe.
		Failed: func(err error) fuse.Status { return c.status(0, err) },
	})
	return c
}

// Close gives up the requests that are waiting, and returns once none is left.
// Handle must not be called again. Unlinked files stay in the workspace, for
// Resume or Adopt; if the kernel is gone for good, the next vfs.Open sweeps them.
func (c *Conn) Close() {
	c.Dispatcher.Close()
	c.fs.Unwatch(c)
}
