package workspacefs

import (
	"context"
	"fmt"
	"io"
	"log"
	"runtime/debug"
	"slices"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sync/semaphore"

	"wsfs/internal/fuse/ledger"
	"wsfs/internal/storage/pack"
	"wsfs/internal/workspace/vfs"
)

// Service is the filesystem behind a Dispatcher.
type Service struct {
	// Served gives the size of the fixed part of each request that is served, by
	// opcode. Any other gets ENOSYS.
	Served map[uint32]int
	// Capabilities are asked for in addition to the usual ones.
	Capabilities uint64
	// Adapter is called twice. The adapter for pack.NoWait gets each request
	// first, and answers MustWait, having changed nothing, if it would have to
	// wait. The one for nil then gets it, and takes its context from
	// Dispatcher.Context. Both see the root as node 0 in a request's header.
	Adapter func(fixed context.Context) fuse.RawFileSystem
	// Failed gives the answer to a request that panicked or was lost.
	Failed func(error) fuse.Status
	// Killed and OverflowDir are as in Options.
	Killed      func(thread uint32) bool
	OverflowDir string
	// Ledger, if set, keeps the INIT request and the marks. If it is from a server
	// that died, LastChange is the last of its changes that was made; see Mark.
	Ledger     *ledger.Ledger
	LastChange uint64
}

// Dispatcher checks the form of a kernel's requests, and runs each in place or
// on a goroutine of its own.
type Dispatcher struct {
	service Service
	gate    gate
	marks   marks

	inPlace, mayWait *fuse.ProtocolServer
	init, welcome    []byte // the INIT request and its reply, once it has come
	out              []byte // for replies made in place
	budget           *semaphore.Weighted
	overflow         *overflow // nil without Service.OverflowDir

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	waiters map[uint64]*waiter // by request ID
}

// NewDispatcher returns a Dispatcher whose first request will be INIT, unless its
// ledger has that.
func NewDispatcher(s Service) *Dispatcher {
	d := &Dispatcher{service: s, out: make([]byte, MaxMessage), budget: semaphore.NewWeighted(maxWaitingBytes), waiters: map[uint64]*waiter{}}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	if s.OverflowDir != "" {
		d.overflow = newOverflow(s.OverflowDir)
	}
	settings := &fuse.MountOptions{
		MaxWrite:      vfs.MaxWrite,
		MaxBackground: 64,
		// The kernel's cache of a node is right until we say otherwise.
		ExplicitDataCacheControl: true,
		EnableSymlinkCaching:     true,
		ExtraCapabilities:        fuse.CAP_HANDLE_KILLPRIV_V2 | s.Capabilities,
		DisabledCapabilities:     fuse.CAP_PASSTHROUGH,
		Logger:                   log.New(io.Discard, "", 0), // a guest could fill a log
		PanicHandler: func(cause any) fuse.Status {
			return s.Failed(fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
		},
	}
	d.inPlace = fuse.NewProtocolServer(s.Adapter(pack.NoWait), settings)
	d.mayWait = fuse.NewProtocolServer(s.Adapter(nil), settings)
	d.marks.ledger = ledgerOf(s.Ledger)
	d.marks.inherit(s.LastChange)
	d.Replay(d.marks.ledger.Bytes(spaceGreeting))
	return d
}

// Context returns the context of a request that may wait.
func (d *Dispatcher) Context(h *fuse.InHeader) context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	if w := d.waiters[h.Unique]; w != nil {
		return w.ctx
	}
	return d.ctx
}

// Greeting returns the kernel's INIT request, or nothing if it has not come.
func (d *Dispatcher) Greeting() []byte { return d.init }

// Replay takes the Greeting of an earlier Dispatcher of the same kernel, and
// reports whether it is one.
func (d *Dispatcher) Replay(greeting []byte) bool {
	d.Handle(slices.Clone(greeting), func([]byte) {})
	return len(greeting) == 0 || d.init != nil
}

// Drain returns once every request so far has been answered. The caller has
// stopped calling Handle.
func (d *Dispatcher) Drain(ctx context.Context) error {
	if err := d.budget.Acquire(ctx, maxWaitingBytes); err != nil {
		return err
	}
	d.budget.Release(maxWaitingBytes)
	return nil
}

// Close gives up the requests that are waiting, and returns once none is left.
func (d *Dispatcher) Close() {
	d.cancel()
	d.running.Wait()
}
