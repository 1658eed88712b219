package hostmount

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// The kernel sends these only for a mount on a block device.
const (
	opDestroy = 38
	opSyncfs  = 50
)

// syncer answers syncfs, each call on a goroutine of its own.
type syncer struct {
	store   func(context.Context) error
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newSyncer(store func(context.Context) error) *syncer {
	s := &syncer{store: store}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// close fails the calls that still wait, and returns once each has its reply.
func (s *syncer) close() {
	s.cancel()
	s.running.Wait()
}

func (s *syncer) handle(request []byte, reply func([]byte)) {
	id, thread := idOf(request), order.Uint32(request[callerOffset:])
	s.running.Go(func() {
		var status unix.Errno
		if !isFlush(thread) && s.storeFor(thread) != nil {
			status = unix.EIO
		}
		reply(bareReply(id, status))
	})
}

// storeFor gives up if the calling thread is killed, which cannot end before it
// has a reply.
func (s *syncer) storeFor(thread uint32) error {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	s.running.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(100 * time.Millisecond):
				if Killed(thread) {
					cancel()
				}
			}
		}
	})
	return s.store(ctx)
}
