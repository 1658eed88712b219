package device

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"wsfs/internal/base/mountpoint"

	"golang.org/x/sys/unix"
)

// The kernel sends these only for a mount on a block device.
const (
	opDestroy = 38
	opSyncfs  = 50
)

// StoreFunc returns once a mount's changes so far are stored. With named, somebody
// has asked that of this very mount, by syncfs. Otherwise it is for sync(2), which any
// user may call for the whole machine, and which reports no error.
type StoreFunc func(ctx context.Context, named bool) error

// systemCallOf returns the number of the call that a thread waits in, or else -1.
func systemCallOf(thread uint32) int {
	var text []byte
	// A caller may not be asleep yet when its request arrives.
	for range 1000 {
		if text, _ = os.ReadFile(fmt.Sprintf("/proc/%d/syscall", thread)); string(text) != "running\n" {
			break
		}
		time.Sleep(time.Millisecond)
	}
	first, _, _ := strings.Cut(string(text), " ")
	if number, err := strconv.Atoi(first); err == nil {
		return number
	}
	return -1
}

// syncer answers syncfs, each call on a goroutine of its own.
type syncer struct {
	store   StoreFunc
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newSyncer(store StoreFunc) *syncer {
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
		if !mountpoint.IsFlush(thread) && s.storeFor(thread) != nil {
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
	// The kernel sends the same request for sync, syncfs and umount. A caller that we
	// cannot inspect, such as one outside our PID namespace, counts as sync: that is the
	// choice which neither uploads a half-written file nor uses up a report of a loss.
	return s.store(ctx, systemCallOf(thread) == unix.SYS_SYNCFS)
}
