// Package tracker finds what has changed in a directory on ext4, and writes that as a stream of
// package changes. It needs root, and nothing else of a guest.
//
// A Tracker keeps an index of the tree as the host has it. The kernel's events only mark names as
// worth a look, and a look compares the disk with the index. So an event may be repeated or late,
// and after an overflow every name gets a look.
//
// A write through a mapping raises no event. It needs the file to be open for writing, so such
// files get a look too, and the kernel does report when the last mapping has gone. While an
// overlay may write to the directory, every file counts as open.
package tracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/changes"
)

// pollInterval is how often Wait looks for writes through mappings, while there can be any.
const pollInterval = 2 * time.Second

var errNoIndex = errors.New("the agent has not been told what the workspace holds")

// Tracker follows one directory. It is safe for concurrent use, and its calls take turns.
type Tracker struct {
	dir       *os.File
	processes func() []string

	mu sync.Mutex // guards the fields below
	index
	trusted  int64    // files that were last changed before this time are as listed; see Learn
	watcher  *watcher // nil until Learn, and without fanotify
	noEvents error    // why there is no watcher
	mappable []*node  // the files that a process could write through a mapping, at the last scan
	overlays overlays

	unconfirmed sendState
	freezeLimit time.Duration // see Jobs
	buf         []byte
}

// sendState is the outcome of the last Send, until Confirm or the next Send.
type sendState byte

const (
	confirmed sendState = iota
	failed
	sent
)

// New returns a Tracker that has no index yet. processes returns the directories in /proc of all
// that may write to dir.
func New(dir *os.File, processes func() []string) *Tracker {
	return &Tracker{dir: dir, processes: processes, freezeLimit: leastFreezeLimit, buf: make([]byte, changes.ChunkSize)}
}

// Close stops the watching. It does not close the directory.
func (t *Tracker) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.watcher.close()
}

// State reports whether there is an index, and whether a complete Send is waiting for Confirm.
func (t *Tracker) State() (indexed, pending bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.root != nil, t.unconfirmed == sent
}

// Learn replaces the index by the host's listing of a tree. The next Send compares all the
// directory with it. If trusted is set, that Send takes a file with the listed attributes for the
// listed file, and does not read it, unless it has been changed since this call.
func (t *Tracker) Learn(listing io.Reader, trusted bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forget()
	if t.watcher == nil {
		t.watcher, t.noEvents = newWatcher(t.dir)
	}
	st, err := statAt(int(t.dir.Fd()), "")
	if err != nil {
		return err
	}
	if t.index, err = readIndex(listing); err != nil {
		return fmt.Errorf("read the workspace's listing: %w", err)
	}
	t.pair(t.root, &st)
	if trusted {
		t.trusted = coarseNow()
	}
	return nil
}

func (t *Tracker) forget() {
	t.index, t.mappable, t.trusted, t.unconfirmed = index{}, nil, 0, confirmed
}

// Confirm says that the host has applied the last Send. Without it, the next one starts from the
// same tree again.
func (t *Tracker) Confirm() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.unconfirmed == sent {
		t.commit()
		t.unconfirmed = confirmed
	}
}

// Wait returns once the directory may have changed since the last Send that was confirmed. It uses no
// timer unless a file there is open for both reading and writing.
func (t *Tracker) Wait(ctx context.Context) error {
	for scan := false; ; {
		changed, poll, news, err := t.peek(scan)
		if changed || err != nil {
			return err
		}
		var timer <-chan time.Time
		if poll {
			timer, news = time.After(pollInterval), nil
		}
		select {
		case <-news:
			scan = false
		case <-timer:
			scan = true
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// peek reports whether anything has changed, and else whether a write may come without news.
func (t *Tracker) peek(scan bool) (changed, poll bool, news <-chan struct{}, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.root == nil || t.unconfirmed != confirmed {
		return true, false, nil, nil
	} else if t.watcher == nil {
		return false, false, nil, fmt.Errorf("%w: %w", errors.ErrUnsupported, t.noEvents)
	}
	if scan && t.watcher.expectOpen() {
		t.scanProcesses()
	}
	t.takeEvents()
	for _, n := range t.mappable {
		// If the path is out of date, an event says so.
		if st, err := statAt(int(t.dir.Fd()), n.path()); err == nil && !n.hasStamp(&st) {
			n.mark()
		}
	}
	changed = len(t.root.dir.marked) > 0 || t.root.dir.listed != t.epoch
	return changed, len(t.mappable) > 0 || !t.watcher.expectsOpen(), t.watcher.news, nil
}

// takeEvents marks what the kernel has reported, and reports whether some of that is lost.
func (t *Tracker) takeEvents() (overflowed bool) {
	e := t.watcher.take()
	if e.overflowed {
		t.epoch++
	}
	for at, isDir := range e.names {
		d := t.nodes[at.dir]
		indexed := d != nil && d.dir != nil
		if indexed {
			d.markName(at.name)
		}
		if isDir {
			t.overlays.sawDirEvent(at.name, indexed)
		}
	}
	for ino, written := range e.files {
		if n := t.nodes[ino]; n != nil {
			if written {
				n.stamp = noStamp
			}
			n.mark()
		}
	}
	return e.overflowed
}

// scanProcesses returns the files that are open for writing, and renews t.mappable.
func (t *Tracker) scanProcesses() (open []*node) {
	t.mappable = t.mappable[:0]
	processes := t.processes()
	written := openForWriting(t.dir, processes)
	if t.overlays.mayHaveWritten(processes) {
		for ino := range t.nodes {
			written[ino] = true
		}
	}
	for ino, mappable := range written {
		if n := t.nodes[ino]; n != nil && n.kind == unix.S_IFREG {
			if open = append(open, n); mappable {
				t.mappable = append(t.mappable, n)
			}
		}
	}
	return open
}

func (t *Tracker) sync() error {
	return os.NewSyscallError("sync the disk", unix.Syncfs(int(t.dir.Fd())))
}
