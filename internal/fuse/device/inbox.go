package device

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
)

const (
	// There are more slots than a server lets requests wait. A request that is larger than
	// a slot has only its start there.
	slots, slotSize = 8192, 512
)

// inbox has every request that the kernel has handed over and is still waiting on, in
// memory that outlives this process. The kernel writes each request straight into it, so
// only a request that has to wait is copied.
type inbox struct {
	shared  *os.File // in memory: the slots, and then current
	large   *os.File // on disk: the whole of each request that does not fit its slot
	mapping []byte
	current fusemsg.Request // the last request that was read

	mu          sync.Mutex     // guards the fields below, and the slots
	serving     uint64         // the ID of current, until it has its reply
	slotOf      map[uint64]int // by request ID
	free        []int
	firstUnused int // slots from this one on are free too
}

func newInbox(maxMessage int, dir string) (*inbox, error) {
	shared, err := MemoryFile("wsfs-inbox")
	if err != nil {
		return nil, err
	}
	large, err := os.CreateTemp(dir, "inbox")
	if err == nil {
		err = errors.Join(os.Remove(large.Name()), shared.Truncate(int64(slots*slotSize+maxMessage)))
	}
	if err != nil {
		return nil, errors.Join(err, shared.Close(), large.Close())
	}
	return openInbox(shared, large, maxMessage)
}

// MemoryFile returns an empty file that has no name and takes no disk.
func MemoryFile(purpose string) (*os.File, error) {
	fd, err := unix.MemfdCreate(purpose, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return os.NewFile(uintptr(fd), purpose), nil
}

func openInbox(shared, large *os.File, maxMessage int) (*inbox, error) {
	mapping, err := unix.Mmap(int(shared.Fd()), 0, slots*slotSize+maxMessage, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("mmap", err), shared.Close(), large.Close())
	}
	b := &inbox{shared: shared, large: large, mapping: mapping, current: mapping[slots*slotSize:], slotOf: map[uint64]int{}}
	// The kernel does not fault a page in for a dying process: it fails the
	// request with EIO instead. So touch every page, and lock them if we may.
	for i := 0; i < len(b.current); i += os.Getpagesize() {
		atomic.AddUint32(wordAt(b.current[i:]), 0)
	}
	_ = unix.Mlock(b.current)
	return b, nil
}

func wordAt(b []byte) *uint32 { return (*uint32)(unsafe.Pointer(&b[0])) }

func (b *inbox) slot(i int) fusemsg.Request { return b.mapping[i*slotSize:][:slotSize] }

func (b *inbox) largeAt(i int) int64 { return int64(i) * int64(len(b.current)) }

// recording returns a Handler for the current request. If handle returns without a reply,
// the request is copied to a slot.
func (b *inbox) recording(handle Handler) Handler {
	return func(request []byte, reply func([]byte)) {
		b.begin()
		handle(request, reply)
		b.end()
	}
}

func (b *inbox) begin() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.serving = b.current.ID()
}

func (b *inbox) end() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.serving != 0 && b.current.Opcode().WantsReply() {
		b.save(b.current[:fusemsg.Length(b.current)])
	}
	b.serving = 0
}

// save copies a request to a free slot. The length is written last, and marks the slot as
// used.
func (b *inbox) save(request fusemsg.Request) {
	i := b.firstUnused
	if last := len(b.free) - 1; last >= 0 {
		i, b.free = b.free[last], b.free[:last]
	} else if b.firstUnused == slots {
		return
	} else {
		b.firstUnused++
	}
	if len(request) > slotSize {
		// The header is written last. It tells a successor that the body is there.
		if _, err := b.large.WriteAt(request[fusemsg.RequestHeaderSize:], b.largeAt(i)+fusemsg.RequestHeaderSize); err == nil {
			_, _ = b.large.WriteAt(request[:fusemsg.RequestHeaderSize], b.largeAt(i))
		}
	}
	copy(b.slot(i)[fusemsg.LengthSize:], request[fusemsg.LengthSize:])
	atomic.StoreUint32(wordAt(b.slot(i)), uint32(len(request)))
	b.slotOf[request.ID()] = i
}

// answered frees the slot of a request, after its reply has been written.
func (b *inbox) answered(id uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if id == b.serving {
		b.serving = 0
	} else if i, ok := b.slotOf[id]; ok {
		delete(b.slotOf, id)
		b.release(i)
	}
}

func (b *inbox) release(i int) {
	if atomic.SwapUint32(wordAt(b.slot(i)), 0) > slotSize {
		// A failure only wastes disk space.
		_ = unix.Fallocate(int(b.large.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, b.largeAt(i), int64(len(b.current)))
	}
	b.free = append(b.free, i)
}

// takeOver keeps those of a dead server's requests that the kernel still waits for, and
// returns their IDs in the order in which the kernel sent them.
func (b *inbox) takeOver(pending func(id uint64) bool) []uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	// Slots are used in order. Stop at the first unused one, since reading a slot makes
	// it take memory.
	for ; b.firstUnused < slots && b.slot(b.firstUnused).ID() != 0; b.firstUnused++ {
		i, request := b.firstUnused, b.slot(b.firstUnused)
		if fusemsg.Length(request) != 0 && pending(request.ID()) {
			b.slotOf[request.ID()] = i
		} else {
			b.release(i)
		}
	}
	size := fusemsg.Length(b.current)
	if _, saved := b.slotOf[b.current.ID()]; !saved && size >= fusemsg.RequestHeaderSize && b.current.Opcode().WantsReply() && pending(b.current.ID()) {
		b.save(b.current[:size])
	}
	return slices.Sorted(maps.Keys(b.slotOf))
}

// all yields the start of each request that may be unanswered. Nothing may be using the inbox.
func (b *inbox) all(yield func(fusemsg.Request) bool) {
	for i := 0; i < slots && b.slot(i).ID() != 0; i++ {
		if fusemsg.Length(b.slot(i)) != 0 && !yield(b.slot(i)) {
			return
		}
	}
	yield(b.current)
}

// request returns a copy of a saved request, or nil if the disk had no room for it.
func (b *inbox) request(id uint64) []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := b.slotOf[id]
	size := fusemsg.Length(b.slot(i))
	if size <= slotSize {
		return bytes.Clone(b.slot(i)[:size])
	}
	request := make(fusemsg.Request, size)
	if _, err := b.large.ReadAt(request, b.largeAt(i)); err != nil || request.ID() != id {
		return nil
	}
	return request
}

func (b *inbox) close() error {
	return errors.Join(unix.Munmap(b.mapping), b.shared.Close(), b.large.Close())
}
