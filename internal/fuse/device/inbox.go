package device

import (
	"bytes"
	"encoding/binary"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// A request starts with its length, its opcode and its ID, and a reply with its
	// length, its status and that ID.
	inHeaderSize, outHeaderSize = 40, 16
	opcodeOffset, idOffset      = 4, 8

	// slots is more than the requests that a server lets wait. One that does not
	// fit its slot has only its header there.
	slots, slotSize = 8192, 512
)

var order = binary.NativeEndian

func idOf(message []byte) uint64 { return order.Uint64(message[idOffset:]) }

// wantsReply is false for FORGET, INTERRUPT and BATCH_FORGET.
func wantsReply(request []byte) bool {
	opcode := order.Uint32(request[opcodeOffset:])
	return opcode != 2 && opcode != 36 && opcode != 42
}

// inbox has every request that the kernel has handed over and is still waiting
// on, in memory that outlives this process. The kernel writes each straight into
// it, so only one that has to wait is copied.
type inbox struct {
	shared, large *os.File // large has a place for the whole of each slot's request
	mapping       []byte
	current       []byte // the last request that was read

	mu       sync.Mutex
	serving  uint64         // the ID of current, until it has its reply
	held     map[uint64]int // slots by ID
	free     []int
	neverHad int // slots from this one on are free too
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
	b := &inbox{shared: shared, large: large, mapping: mapping, current: mapping[slots*slotSize:], held: map[uint64]int{}}
	// The kernel does not fault a page in for a dying process: it fails the
	// request with EIO instead. So they are all here, and if allowed stay.
	for i := 0; i < len(b.current); i += os.Getpagesize() {
		atomic.AddUint32(wordAt(b.current[i:]), 0)
	}
	_ = unix.Mlock(b.current)
	return b, nil
}

func wordAt(b []byte) *uint32 { return (*uint32)(unsafe.Pointer(&b[0])) }

func (b *inbox) slot(i int) []byte { return b.mapping[i*slotSize:][:slotSize] }

func (b *inbox) largeAt(i int) int64 { return int64(i) * int64(len(b.current)) }

// begin precedes the handling of the current request, and end follows it.
func (b *inbox) begin() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.serving = idOf(b.current)
}

func (b *inbox) end() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.serving != 0 && wantsReply(b.current) {
		b.hold(b.current[:order.Uint32(b.current)])
	}
	b.serving = 0
}

func (b *inbox) hold(request []byte) {
	i := b.neverHad
	if last := len(b.free) - 1; last >= 0 {
		i, b.free = b.free[last], b.free[:last]
	} else if b.neverHad == slots {
		return
	} else {
		b.neverHad++
	}
	if len(request) > slotSize {
		// The start goes last, and is how a successor tells that the rest is there.
		if _, err := b.large.WriteAt(request[inHeaderSize:], b.largeAt(i)+inHeaderSize); err == nil {
			_, _ = b.large.WriteAt(request[:inHeaderSize], b.largeAt(i))
		}
	}
	copy(b.slot(i)[4:], request[4:])
	atomic.StoreUint32(wordAt(b.slot(i)), uint32(len(request)))
	b.held[idOf(request)] = i
}

// answered follows the write of a reply.
func (b *inbox) answered(id uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if id == b.serving {
		b.serving = 0
	} else if i, ok := b.held[id]; ok {
		delete(b.held, id)
		b.release(i)
	}
}

func (b *inbox) release(i int) {
	if atomic.SwapUint32(wordAt(b.slot(i)), 0) > slotSize {
		// What is not given back only takes space.
		_ = unix.Fallocate(int(b.large.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, b.largeAt(i), int64(len(b.current)))
	}
	b.free = append(b.free, i)
}

// takeOver keeps those of a dead server's requests that are pending, and returns
// their IDs in the kernel's order.
func (b *inbox) takeOver(pending func(id uint64) bool) []uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	// Slots are used from the first on, and reading one makes it take memory.
	for ; b.neverHad < slots && idOf(b.slot(b.neverHad)) != 0; b.neverHad++ {
		if i, request := b.neverHad, b.slot(b.neverHad); order.Uint32(request) != 0 && pending(idOf(request)) {
			b.held[idOf(request)] = i
		} else {
			b.release(i)
		}
	}
	size := int(order.Uint32(b.current))
	if _, held := b.held[idOf(b.current)]; !held && size >= inHeaderSize && wantsReply(b.current) && pending(idOf(b.current)) {
		b.hold(b.current[:size])
	}
	return slices.Sorted(maps.Keys(b.held))
}

// request returns a copy of one that is held, or nil if the disk had no room for it.
func (b *inbox) request(id uint64) []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := b.held[id]
	size := order.Uint32(b.slot(i))
	if size <= slotSize {
		return bytes.Clone(b.slot(i)[:size])
	}
	request := make([]byte, size)
	if _, err := b.large.ReadAt(request, b.largeAt(i)); err != nil || idOf(request) != id {
		return nil
	}
	return request
}

func (b *inbox) close() error {
	return errors.Join(unix.Munmap(b.mapping), b.shared.Close(), b.large.Close())
}
