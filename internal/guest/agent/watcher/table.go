// Package watcher keeps the watches that package proto describes, on inotify.
package watcher

import (
	"bytes"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/guest/agent/fileworker"
	"wsfs/internal/guest/proto"
)

var errOverflow = proto.Errorf(proto.CodeWatchLimit, "the watch has ended, since changes came faster than they were read")

// Table holds the open watches.
type Table struct {
	names       func() fileworker.Names
	awaitThawed func()
	lifetime    time.Duration
	dirsLeft    atomic.Int64

	mu      sync.Mutex // guards watches
	watches map[string]*watch
}

// NewTable returns an empty one. Its watches call awaitThawed before they touch a filesystem, as a job
// would wait.
func NewTable(names func() fileworker.Names, awaitThawed func()) *Table {
	t := &Table{names: names, awaitThawed: awaitThawed, lifetime: proto.WatchLifetime, watches: map[string]*watch{}}
	t.dirsLeft.Store(maxDirs)
	return t
}

// watch is the changes that a tree has found, until they are read.
type watch struct {
	proto.Watch
	tree   *tree
	opened func() error // adds the directories, once
	expiry *time.Timer

	mu         sync.Mutex // guards the fields below
	changed    sync.Cond
	queue      []byte // lines of JSON
	err        error  // follows the queue
	latestRead uint64 // the arrival number
	token      uint64 // of the read that took batch
	batch      []byte
}

// Open starts a watch, whose Path is absolute.
func (t *Table) Open(spec proto.Watch) error {
	w, err := t.add(spec)
	if err != nil {
		return err
	}
	if err = w.opened(); err != nil {
		_ = t.Close(spec.ID) // a retry may have been first
		return proto.FileCall{Op: "watch", Path: spec.Path}.Failure(err)
	}
	return nil
}

func (t *Table) add(spec proto.Watch) (_ *watch, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if w := t.watches[spec.ID]; w != nil {
		return w, nil
	} else if len(t.watches) >= proto.MaxWatches {
		return nil, proto.Errorf(proto.CodeWatchLimit, "the sandbox has %d watches, which is the limit; stop one", proto.MaxWatches)
	}
	w := &watch{Watch: spec}
	if w.tree, err = newTree(t, spec, w.put); err != nil {
		return nil, err
	}
	w.changed.L = &w.mu
	w.opened = sync.OnceValue(func() error {
		err := w.tree.start()
		go func() { w.fail(w.tree.follow()) }() // it ends when the tree is closed
		return err
	})
	w.expiry = time.AfterFunc(t.lifetime, func() { _ = t.Close(spec.ID) })
	t.watches[spec.ID] = w
	return w, nil
}

func (t *Table) find(id string, remove bool) (*watch, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	w := t.watches[id]
	if w == nil {
		return nil, proto.Errorf(proto.CodeNoWatch, "there is no watch %.100q; one ends with a restart, or an hour after it was last read", id)
	} else if remove {
		delete(t.watches, id)
		w.expiry.Stop()
	} else {
		w.expiry.Reset(t.lifetime)
	}
	return w, nil
}

// Close ends a watch.
func (t *Table) Close(id string) error {
	w, err := t.find(id, true)
	if err == nil {
		w.fail(proto.Errorf(proto.CodeNoWatch, "the watch was stopped"))
	}
	return err
}

func (t *Table) all() []*watch {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.watches))
}

// Any reports whether a watch is open.
func (t *Table) Any() bool { return len(t.all()) > 0 }

// CloseAttached ends the watches that do not outlive their readers.
func (t *Table) CloseAttached() {
	for _, w := range t.all() {
		if w.Attached {
			_ = t.Close(w.ID) // another call may have been first
		}
	}
}

// Read serves proto.OpWatchRead. What happened before the call is not left for a later one, unless More is
// set. A read takes nothing once another has arrived, since its caller may have gone.
func (t *Table) Read(arrival uint64, r proto.WatchRead) (state proto.WatchState, lines []byte, _ error) {
	w, err := t.find(r.ID, false)
	if err != nil {
		return state, nil, err
	}
	if err := w.tree.drain(); err != nil {
		w.fail(err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.latestRead = max(w.latestRead, arrival)
	w.changed.Broadcast()
	limit := time.Now().Add(r.MaxWait)
	defer time.AfterFunc(r.MaxWait, func() { w.update(func() {}) }).Stop()
	for w.batch == nil || w.token != r.Token {
		switch {
		case arrival < w.latestRead:
			return state, nil, nil
		case len(w.queue) > 0:
			w.take(r.Token)
		case w.err != nil || !time.Now().Before(limit):
			return state, nil, w.err
		default:
			w.changed.Wait()
		}
	}
	return proto.WatchState{More: len(w.queue) > 0}, w.batch, nil
}

// take makes whole lines of the queue the batch. The caller holds mu.
func (w *watch) take(token uint64) {
	end := bytes.LastIndexByte(w.queue[:min(len(w.queue), proto.PipeChunk)], '\n') + 1
	w.token, w.batch, w.queue = token, bytes.Clone(w.queue[:end]), w.queue[end:]
	if len(w.queue) == 0 {
		w.queue = nil
	}
}

func (w *watch) update(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
	w.changed.Broadcast()
}

// put adds a line to the queue, unless the watch has failed.
func (w *watch) put(line []byte) (err error) {
	w.update(func() {
		if w.err == nil && (len(w.queue)+len(line) > proto.WatchBuffer || len(line) > proto.MaxEntry) {
			w.err = errOverflow
		}
		if err = w.err; err == nil {
			w.queue = append(w.queue, line...)
		}
	})
	return err
}

// fail ends the watching. The first cause is the one that readers get.
func (w *watch) fail(cause error) {
	w.update(func() {
		if w.err == nil {
			w.err = cause
		}
	})
	w.tree.close()
}
