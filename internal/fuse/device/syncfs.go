package device

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/base/mountpoint"

	"golang.org/x/sys/unix"
)

// SyncFunc returns once a mount's changes so far are stored. named is true if the caller
// named this mount, by syncfs(2). It is false for sync(2), which any user may call for the
// whole machine and which reports no error, and for umount.
type SyncFunc func(ctx context.Context, named bool) error

// systemCallOf returns the number of the system call that a thread waits in, or -1 if that
// cannot be seen.
func systemCallOf(thread uint32) int {
	var text []byte
	// A caller may not be asleep yet when its request arrives.
	for range 1000 {
		text, _ = os.ReadFile(fmt.Sprintf("/proc/%d/syscall", thread))
		if string(text) != "running\n" {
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
	sync    SyncFunc
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newSyncer(sync SyncFunc) *syncer {
	s := &syncer{sync: sync}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// close fails the calls that still wait, and returns once each has its reply.
func (s *syncer) close() {
	s.cancel()
	s.running.Wait()
}

func (s *syncer) handle(request fusemsg.Request, reply func([]byte)) {
	id, thread := request.ID(), request.Thread()
	s.running.Go(func() {
		var status unix.Errno
		if !mountpoint.IsFlush(thread) && s.syncFor(thread) != nil {
			status = unix.EIO
		}
		reply(fusemsg.AppendReply(nil, id, status))
	})
}

// syncFor calls the SyncFunc on behalf of a thread. It cancels the call if the thread is
// killed, because the thread cannot exit before it has a reply.
func (s *syncer) syncFor(thread uint32) error {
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
	return s.sync(ctx, systemCallOf(thread) == unix.SYS_SYNCFS)
}
