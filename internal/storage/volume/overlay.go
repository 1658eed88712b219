package volume

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/pack"
)

// Volume is an ordered map with transactions: a Writer, a Reader or a Draft.
//
// A transaction's function runs under a lock and never waits for the store. If
// it reads something that this host lacks, its result is thrown away, the data
// is fetched, and it runs again; so it must be safe to repeat. Under
// pack.NoWait the call fails with pack.ErrWouldWait instead.
type Volume interface {
	// View runs fn, which only reads, on one consistent state.
	View(ctx context.Context, fn func(*Tx) error) error
	// Update runs fn and, if that returns nil, applies all its writes at once.
	Update(ctx context.Context, fn func(*Tx) error) error
	// Store returns the store that holds the volume's blobs.
	Store() *Store
}

// overlay is a stored tree under the layers that have yet to be merged into it.
type overlay struct {
	store   *Store
	nextIno *atomic.Uint64

	mu     sync.RWMutex
	base   Root
	frozen *layer // being merged into base, or nil
	active *layer
	// unpublished is the first pack that base may refer to and no stored head does.
	unpublished pack.ID
}

// Store implements Volume.
func (o *overlay) Store() *Store { return o.store }

// View implements Volume.
func (o *overlay) View(ctx context.Context, fn func(*Tx) error) error {
	return o.transact(ctx, o.mu.RLocker(), fn, nil)
}

var txPool = sync.Pool{New: func() any { return new(Tx) }}

// transact runs fn until all that it reads is on this host, and then runs finish. Both
// run under lock.
func (o *overlay) transact(ctx context.Context, lock sync.Locker, fn, finish func(*Tx) error) error {
	tx := txPool.Get().(*Tx)
	defer tx.release()
	tx.o, tx.nodes.shared = o, o.store.nodes
	for ahead := 1; ; ahead *= 4 {
		err := tx.attempt(lock, fn, finish)
		if !errors.Is(tx.err, pack.ErrWouldWait) || pack.IsNoWait(ctx) {
			return err
		}
		if err := tx.fetch(ctx, ahead); err != nil {
			return err
		}
	}
}

func (tx *Tx) attempt(lock sync.Locker, fn, finish func(*Tx) error) error {
	lock.Lock()
	defer lock.Unlock()
	tx.Usage, tx.ops, tx.data, tx.err = tx.o.active.usage, tx.ops[:0], nil, nil
	err := fn(tx)
	switch {
	case tx.err != nil:
		return tx.err
	case err != nil || finish == nil || len(tx.ops) == 0:
		return err
	}
	tx.header = appendRecordHeader(tx.header[:0], tx.o.nextIno.Load(), tx.Usage, tx.ops)
	return finish(tx)
}

// fetch loads the nodes that the failed read wanted, with no lock held. A scan
// that keeps missing gets more entries each time, to keep its cost linear.
func (tx *Tx) fetch(ctx context.Context, entries int) error {
	if tx.nodes.retained == nil {
		tx.nodes.retained = map[pack.Hash]*btree.Node{}
	}
	tx.nodes.shared.ReadAhead(tx.missed.root, tx.missed.from)
	c := btree.Seek(ctx, &tx.nodes, tx.missed.root, tx.missed.from, tx.missed.to)
	for n := 0; n < min(entries, 1<<20) && c.Valid(); n++ {
		c.Next()
	}
	return c.Err()
}

func (tx *Tx) release() {
	const keptBuffer = 64 << 10
	if cap(tx.ops) <= keptBuffer {
		*tx = Tx{ops: tx.ops, header: tx.header}
		txPool.Put(tx)
	}
}

// retainedNodes is a transaction's btree.Source. Once the transaction has had to wait for
// the store, it keeps every node that it loads. Otherwise the cache could evict them, and
// the transaction would never finish.
type retainedNodes struct {
	shared   *btree.Nodes
	retained map[pack.Hash]*btree.Node
}

func (p *retainedNodes) Node(ctx context.Context, ref pack.Ref) (*btree.Node, error) {
	if n, ok := p.retained[ref.Hash]; ok {
		return n, nil
	}
	n, err := p.shared.Node(ctx, ref)
	if err == nil && p.retained != nil {
		p.retained[ref.Hash] = n
	}
	return n, err
}
