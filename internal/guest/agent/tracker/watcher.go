package tracker

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// gatherTime is how long events are left in the kernel, which merges them, after some were read.
	// Waking for each would cost the jobs more than all else.
	gatherTime = 50 * time.Millisecond

	// maxGathered bounds the names and files that wait for the Tracker. More count as an overflow.
	maxGathered = 128 << 10

	nameEvents = unix.FAN_CREATE | unix.FAN_DELETE | unix.FAN_MOVED_FROM | unix.FAN_MOVED_TO
	fileEvents = unix.FAN_MODIFY | unix.FAN_ATTRIB | unix.FAN_CLOSE_WRITE
)

// events is what has happened anywhere on the filesystem, by inode number.
type events struct {
	names      map[entry]bool  // that have come or gone; true if one was a directory's
	files      map[uint64]bool // that may have changed; true if one was written to
	overflowed bool
}

type entry struct {
	dir  uint64
	name string
}

// watcher gathers fanotify's events. A nil one reports an overflow each time.
type watcher struct {
	dir      *os.File
	fd, stop int
	news     chan struct{} // signalled when it has read events
	ended    chan struct{}

	mu      sync.Mutex // guards the fields below, and is held while events are read
	events  events
	forOpen bool // it is waiting for any file to be opened
	buf     []byte
}

func newWatcher(dir *os.File) (_ *watcher, err error) {
	var info unix.Statfs_t
	if err := unix.Fstatfs(int(dir.Fd()), &info); err != nil || info.Type != unix.EXT4_SUPER_MAGIC {
		return nil, errors.Join(errors.New("the disk is not ext4"), err)
	}
	w := &watcher{dir: dir, news: make(chan struct{}, 1), ended: make(chan struct{}), buf: make([]byte, 64<<10)}
	w.fd, err = unix.FanotifyInit(unix.FAN_CLOEXEC|unix.FAN_NONBLOCK|unix.FAN_REPORT_FID|unix.FAN_REPORT_DFID_NAME, unix.O_RDONLY)
	if err != nil {
		return nil, fmt.Errorf("the guest's kernel lacks the fanotify of Linux 5.9: %w", err)
	}
	if err = w.setMark(unix.FAN_MARK_ADD, nameEvents|fileEvents|unix.FAN_ONDIR); err == nil {
		w.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	if err != nil {
		_ = unix.Close(w.fd)
		return nil, fmt.Errorf("watch the disk: %w", err)
	}
	go w.run()
	return w, nil
}

func (w *watcher) setMark(action uint, mask uint64) error {
	return unix.FanotifyMark(w.fd, action|unix.FAN_MARK_FILESYSTEM, mask, int(w.dir.Fd()), "")
}

// run does not use Go's poller, which the kernel would wake for each event.
func (w *watcher) run() {
	defer close(w.ended)
	for {
		fds := []unix.PollFd{{Fd: int32(w.fd), Events: unix.POLLIN}, {Fd: int32(w.stop), Events: unix.POLLIN}}
		_, _ = unix.Poll(fds, -1) // after a failure it only reads for nothing
		if fds[1].Revents != 0 {
			return
		}
		w.mu.Lock()
		w.read()
		w.mu.Unlock()
		select {
		case w.news <- struct{}{}:
		default:
		}
		time.Sleep(gatherTime)
	}
}

func (w *watcher) close() {
	if w == nil {
		return
	}
	_, _ = unix.Write(w.stop, binary.NativeEndian.AppendUint64(nil, 1)) // it cannot fail
	<-w.ended
	_, _ = unix.Close(w.fd), unix.Close(w.stop)
}

// take returns all that has happened since the last call.
func (w *watcher) take() events {
	if w == nil {
		return events{overflowed: true}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.read()
	taken := w.events
	w.events = events{}
	return taken
}

// expectOpen asks for news of the next file that is opened, and reports whether any may have been
// since the last call. To hear of every one would slow down jobs that only read.
func (w *watcher) expectOpen() (opened bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.read()
	if opened = !w.forOpen; opened {
		w.forOpen = w.setMark(unix.FAN_MARK_ADD, unix.FAN_OPEN) == nil // or else the Tracker goes on polling
	}
	return opened
}

func (w *watcher) expectsOpen() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.forOpen
}

// read takes the events that are queued now. It does not wait for a busy job's later ones.
func (w *watcher) read() {
	const (
		fionread = unix.TIOCINQ // counts this much for each event, whatever its size
		perEvent = unix.FAN_EVENT_METADATA_LEN
	)
	queued, err := unix.IoctlGetInt(w.fd, fionread)
	for err == nil && queued > 0 {
		var n int
		n, err = unix.Read(w.fd, w.buf)
		for rest := w.buf[:max(n, 0)]; len(rest) > 0; queued -= perEvent {
			size := binary.NativeEndian.Uint32(rest)
			w.note(rest[:size])
			rest = rest[size:]
		}
	}
	if err != nil && !errors.Is(err, unix.EAGAIN) || len(w.events.names)+len(w.events.files) > maxGathered {
		w.events = events{overflowed: true}
	}
}

// note takes one struct fanotify_event_metadata, with the records that follow it.
func (w *watcher) note(event []byte) {
	const (
		// A record has a header, the filesystem's ID, and a struct file_handle. On ext4 the handle
		// begins with the inode number. A name may follow it.
		handleSizeAt, handleAt = 12, 20
	)
	order := binary.NativeEndian
	mask := order.Uint64(event[8:])
	if mask&(unix.FAN_OPEN|unix.FAN_Q_OVERFLOW) != 0 && w.forOpen {
		w.forOpen = false
		_ = w.setMark(unix.FAN_MARK_REMOVE, unix.FAN_OPEN) // a failure only costs time
	}
	if mask&unix.FAN_Q_OVERFLOW != 0 {
		w.events.overflowed = true
	}
	if w.events.names == nil {
		w.events.names, w.events.files = map[entry]bool{}, map[uint64]bool{}
	}
	for rest := event[order.Uint16(event[6:]):]; len(rest) > 0; {
		record := rest[:order.Uint16(rest[2:])]
		rest = rest[len(record):]
		ino := uint64(order.Uint32(record[handleAt:]))
		name, _, _ := bytes.Cut(record[handleAt+order.Uint32(record[handleSizeAt:]):], []byte{0})
		isEntry := record[0] == unix.FAN_EVENT_INFO_TYPE_DFID_NAME && string(name) != "."
		if isEntry && mask&nameEvents != 0 {
			at := entry{ino, string(name)}
			w.events.names[at] = w.events.names[at] || mask&unix.FAN_ONDIR != 0
		} else if !isEntry && mask&fileEvents != 0 {
			w.events.files[ino] = w.events.files[ino] || mask&unix.FAN_MODIFY != 0
		}
	}
}
