// Package dispatch is what the FUSE servers of workspaces, buckets and VMs share. It
// checks the form of each request, decides where the request runs, and maps errors to
// errno values. It trusts nothing that it is sent, since the kernel may be a guest's.
//
// Each request is first tried in place: on the caller's goroutine, under pack.NoWait. Most
// finish there. One that needs the store changes nothing, and runs again on a goroutine
// of its own, so that it does not delay the requests behind it.
package dispatch

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"runtime/debug"
	"slices"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
)

const (
	// MaxMessage bounds the size of a request and of a reply.
	MaxMessage = vfs.MaxWrite + 4096

	// ControlXattr is a hidden attribute of a mount's root. It holds the path of the
	// server's control socket.
	ControlXattr = "system.wsfs.control"

	// RootAlias is the node ID of the root in the header that an adapter sees. go-fuse
	// reserves one file name in node 1 for itself, and the alias keeps that name usable.
	RootAlias = 0

	usualBackground = 64
)

// The spaces of a connection's ledger.
const (
	spaceInit ledger.Space = 1 + iota
	spaceMarks

	// FirstFreeSpace is the first space that a Service may use for its own state.
	FirstFreeSpace
)

// ContextFunc returns the context under which an adapter serves a request.
type ContextFunc func(*fuse.InHeader) context.Context

// Service is the filesystem behind a Dispatcher.
type Service struct {
	// Served comes from Opcodes. Any other request gets ENOSYS.
	Served map[fusemsg.Opcode]int
	// Capabilities are asked of the kernel in addition to the usual ones.
	Capabilities uint64
	// MaxBackground, if set, replaces the usual bound on the kernel's read-ahead and write-back requests.
	MaxBackground int
	// NewAdapter is called twice: for the requests that are tried in place, and for
	// those that may wait. Under pack.NoWait, an adapter that would have to wait must
	// change nothing and answer MustWait. Packages workspacefs and bucketfs each have one.
	NewAdapter func(ContextFunc) fuse.RawFileSystem
	// Failed gives the answer to a request that panicked, or whose bytes were lost.
	Failed func(error) fuse.Status
	// Killed, if set, reports whether a thread has been sent a fatal signal. Its
	// request is then cancelled instead of waiting for the store.
	Killed func(thread uint32) bool
	// OverflowDir, if set, takes the waiting writes that do not fit in memory.
	OverflowDir string
	// Ledger, if set, records the INIT request and the marks for a successor.
	Ledger *ledger.Ledger
	// LastChange is the number of the last change that was made, if Ledger is from a
	// server that died. See Mark.
	LastChange uint64
}

// Dispatcher serves one kernel's connection.
type Dispatcher struct {
	// Barrier admits each request. Close it to have no request running.
	Barrier Barrier

	service          Service
	marks            marks
	inPlace, mayWait *fuse.ProtocolServer
	budget           *semaphore.Weighted // the memory of waiting requests
	overflow         *overflow           // nil without Service.OverflowDir

	// Only Handle changes these.
	initRequest, initReply []byte // nil until INIT has come
	out                    []byte // the buffer for replies that are made in place

	ctx     context.Context // ends at Close
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex         // guards waiters; taken after marks.mu
	waiters map[uint64]*waiter // by request ID
}

// New returns a Dispatcher whose first request will be INIT, unless its ledger already
// has one.
func New(s Service) *Dispatcher {
	if s.Ledger == nil {
		s.Ledger = ledger.Create(nil)
	}
	d := &Dispatcher{service: s, out: make([]byte, MaxMessage), budget: semaphore.NewWeighted(maxWaitingBytes), waiters: map[uint64]*waiter{}}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	if s.OverflowDir != "" {
		d.overflow = newOverflow(s.OverflowDir)
	}
	settings := &fuse.MountOptions{
		MaxWrite:      vfs.MaxWrite,
		MaxBackground: cmp.Or(s.MaxBackground, usualBackground),
		// The kernel may trust its cache of a node until we invalidate it.
		ExplicitDataCacheControl: true,
		EnableSymlinkCaching:     true,
		ExtraCapabilities:        fuse.CAP_HANDLE_KILLPRIV_V2 | s.Capabilities,
		DisabledCapabilities:     fuse.CAP_PASSTHROUGH,
		Logger:                   log.New(io.Discard, "", 0), // a guest could fill a log
		PanicHandler: func(cause any) fuse.Status {
			return s.Failed(fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
		},
	}
	noWait := func(*fuse.InHeader) context.Context { return pack.NoWait }
	d.inPlace = fuse.NewProtocolServer(s.NewAdapter(noWait), settings)
	d.mayWait = fuse.NewProtocolServer(s.NewAdapter(d.waiterContext), settings)
	d.marks.ledger, d.marks.idle = s.Ledger, d.idle
	d.marks.inherit(s.LastChange)
	d.ReplayInit(s.Ledger.Bytes(spaceInit))
	return d
}

// InitRequest returns the kernel's INIT request, or nil if it has not come.
func (d *Dispatcher) InitRequest() []byte { return d.initRequest }

// ReplayInit takes the InitRequest of an earlier Dispatcher of the same kernel, which
// may be empty. It reports false if that is not a valid INIT request.
func (d *Dispatcher) ReplayInit(request []byte) bool {
	d.Handle(slices.Clone(request), func([]byte) {})
	return len(request) == 0 || d.initRequest != nil
}

// Context returns a context that Close cancels.
func (d *Dispatcher) Context() context.Context { return d.ctx }

// Go runs a background task of the Service. Close waits for it.
func (d *Dispatcher) Go(task func()) { d.running.Go(task) }

// Drain returns once every request so far has been answered. The caller has
// stopped calling Handle.
func (d *Dispatcher) Drain(ctx context.Context) error {
	if err := d.budget.Acquire(ctx, maxWaitingBytes); err != nil {
		return err
	}
	d.budget.Release(maxWaitingBytes)
	return nil
}

// Close cancels the requests that are waiting, and returns once none is left.
func (d *Dispatcher) Close() {
	d.cancel()
	d.running.Wait()
}
