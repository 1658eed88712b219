package machinefs

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"sync"

	"wsfs/internal/storage/pack"
)

// File is a file that can be offered. Under pack.NoWait, a call that would have to wait returns
// pack.ErrWouldWait. Any call may be repeated.
type File interface {
	Size() int64
	// Read fills dst, which lies within the file.
	Read(ctx context.Context, offset int64, dst []byte) error
}

// Disk is a File that can be written, within its size.
type Disk interface {
	File
	Write(ctx context.Context, offset int64, data []byte) error
	// Discard makes a range read as zeros.
	Discard(ctx context.Context, offset, length int64) error
	Flush(ctx context.Context) error
}

// nodeOf returns the node ID of a name, which is also its inode number. Every release must give
// the same, because a successor gets requests for the nodes that its predecessor has named.
func nodeOf(name string) uint64 {
	sum := sha256.Sum256([]byte(name))
	return binary.BigEndian.Uint64(sum[:])>>2 | 1<<62 // never one of the reserved IDs
}

type offer struct {
	file      File
	withdrawn context.Context
	calls     sync.WaitGroup // added to under offers.mu, while the offer is listed
}

// offers is the files that are being offered.
type offers struct {
	mu     sync.Mutex // guards the fields below
	byNode map[uint64][]*offer
	added  chan struct{} // closed and replaced at each new offer
}

func newOffers() *offers { return &offers{byNode: map[uint64][]*offer{}, added: make(chan struct{})} }

func (t *offers) add(name string, file File) (withdraw func()) {
	ctx, cancel := context.WithCancel(context.Background())
	node, o := nodeOf(name), &offer{file: file, withdrawn: ctx}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byNode[node] = append(t.byNode[node], o)
	close(t.added)
	t.added = make(chan struct{})
	return func() {
		t.remove(node, o)
		cancel()
		o.calls.Wait()
	}
}

func (t *offers) remove(node uint64, o *offer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byNode[node] = slices.DeleteFunc(t.byNode[node], func(other *offer) bool { return other == o }); len(t.byNode[node]) == 0 {
		delete(t.byNode, node)
	}
}

// take returns an offer, whose calls.Done must follow. If there is none, it returns a channel
// that is closed when there may be one.
func (t *offers) take(node uint64) (*offer, <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if list := t.byNode[node]; len(list) > 0 {
		list[0].calls.Add(1)
		return list[0], nil
	}
	return nil, t.added
}

// use runs call on a node's file. It waits until somebody offers that, and starts again if the
// offer is withdrawn meanwhile.
func (t *offers) use(ctx context.Context, node uint64, call func(context.Context, File) error) error {
	for {
		o, added := t.take(node)
		switch {
		case o != nil:
			if err := o.run(ctx, call); err == nil || o.withdrawn.Err() == nil {
				return err
			}
			continue
		case pack.IsNoWait(ctx):
			return pack.ErrWouldWait
		}
		select {
		case <-added:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (o *offer) run(ctx context.Context, call func(context.Context, File) error) error {
	defer o.calls.Done()
	if pack.IsNoWait(ctx) {
		return call(ctx, o.file)
	}
	ctx, release := until(ctx, o.withdrawn)
	defer release()
	return call(ctx, o.file)
}

// until returns a context that also ends when end does.
func until(ctx, end context.Context) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(end, cancel)
	return ctx, func() { stop(); cancel() }
}
