package bucketfs

import (
	"container/list"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	blockSize    = 1 << 20
	minBlockCost = 4 << 10
	defaultBytes = 128 << 20

	// Uploads stream from the disk, so their number bounds their memory.
	maxSenders = 32
	maxListers = 128

	// unreadGrace is how long a block that was read ahead cannot be evicted by other
	// read-ahead.
	unreadGrace = 2 * time.Second
)

// Budget bounds the memory of the transfers of any number of mounts. A read that
// finds it used up does not wait, but goes without reading ahead.
type Budget struct {
	limit            int64
	senders, listers *semaphore.Weighted
	buffers          sync.Pool // of *[blockSize]byte

	mu     sync.Mutex // guards the fields below
	used   int64
	blocks map[blockID]*block
	idle   list.List // the blocks that nobody uses, oldest first
}

// NewBudget returns a Budget that buffers at most so many bytes of objects.
func NewBudget(bytes int64) *Budget {
	return &Budget{
		limit: bytes, blocks: map[blockID]*block{},
		senders: semaphore.NewWeighted(maxSenders), listers: semaphore.NewWeighted(maxListers),
		buffers: sync.Pool{New: func() any { return new([blockSize]byte) }},
	}
}

var defaultBudget = sync.OnceValue(func() *Budget { return NewBudget(defaultBytes) })

type blockID struct {
	content uint64
	index   int64
}

// block is a piece of an object. Once ready is closed, data and err do not change.
type block struct {
	id    blockID
	data  []byte
	err   error
	ready chan struct{}

	// Guarded by Budget.mu.
	users   int
	served  int       // bytes that reads have taken from it
	since   time.Time // when it became idle
	element *list.Element
}

func cost(size int) int64 { return int64(max(size, minBlockCost)) }

// acquire returns a block, or nil if there is no room. If the block is new, the caller
// fills it. In any case the caller releases it.
func (b *Budget) acquire(id blockID, size int, ahead bool) (_ *block, isNew bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if k := b.blocks[id]; k != nil {
		k.users++
		if k.element != nil {
			b.idle.Remove(k.element)
			k.element = nil
		}
		return k, false
	}
	for b.used+cost(size) > b.limit {
		if b.idle.Len() == 0 {
			return nil, false
		}
		oldest := b.idle.Front().Value.(*block)
		if ahead && oldest.served == 0 && time.Since(oldest.since) < unreadGrace {
			return nil, false
		}
		b.idle.Remove(oldest.element)
		b.free(oldest)
	}
	k := &block{id: id, ready: make(chan struct{}), users: 1}
	if size == blockSize {
		k.data = b.buffers.Get().(*[blockSize]byte)[:]
	} else {
		k.data = make([]byte, size)
	}
	b.blocks[id] = k
	b.used += cost(size)
	return k, true
}

// share adds a user to a block that already has one.
func (b *Budget) share(k *block) {
	b.mu.Lock()
	defer b.mu.Unlock()
	k.users++
}

// release ends one use of a block. A block that has been served whole is freed at once,
// since the kernel caches it from then on.
func (b *Budget) release(k *block, served int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	k.served += served
	k.users--
	if k.users > 0 {
		return
	}
	if k.err != nil || k.served >= len(k.data) {
		b.free(k)
		return
	}
	k.since, k.element = time.Now(), b.idle.PushBack(k)
}

func (b *Budget) free(k *block) {
	delete(b.blocks, k.id)
	b.used -= cost(len(k.data))
	if len(k.data) == blockSize {
		b.buffers.Put((*[blockSize]byte)(k.data))
	}
}
