package workspacefs

import (
	"sync"
	"syscall"

	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/workspace/vfs"
)

// A node ID is an inode number, with an incarnation number in the bits above it. When an
// inode is replaced or comes back, its node gets the next free incarnation, so that the
// kernel takes it for a new file. st_ino stays the stored inode number. So a workspace can
// use 2^48 inode numbers in its life; links and renames use them up too.
const (
	incarnation = 1 << 48
	noInode     = incarnation - 1 // a node that stands for it answers ESTALE
)

func shownIno(id uint64) uint64 { return id % incarnation }

// exception is what is unusual about a node. Few nodes have one.
type exception struct {
	// ino is the unlinked copy that the node stands for, since its own inode was
	// replaced or removed from outside.
	ino uint64
	// unlinked asks for the inode to be reclaimed when the kernel forgets it.
	unlinked bool
	// staleSize says that the file was changed from outside, so that the kernel
	// may be wrong about where an append goes.
	staleSize bool
	// mayLink says that the inode already had no name when it was copied. The kernel knows that, and
	// lets a program give it one only if it is from O_TMPFILE.
	mayLink bool
}

const (
	flagUnlinked  = 1
	flagStaleSize = 2
	flagMayLink   = 4
)

func exceptionOf(ino, flags uint64) exception {
	return exception{ino, flags&flagUnlinked != 0, flags&flagStaleSize != 0, flags&flagMayLink != 0}
}

func (e exception) flags() (flags uint64) {
	if e.unlinked {
		flags |= flagUnlinked
	}
	if e.staleSize {
		flags |= flagStaleSize
	}
	if e.mayLink {
		flags |= flagMayLink
	}
	return flags
}

// nodeTable holds the nodes that the kernel knows. Their lookup counts and exceptions are
// in the ledger. mu guards those entries and ids.
type nodeTable struct {
	mu     sync.Mutex
	ledger *ledger.Ledger
	ids    map[uint64]uint64 // by inode, where the node ID is not the inode's number
}

func (t *nodeTable) lookups(id uint64) uint64 { return t.ledger.Get(spaceLookups, id) }

func (t *nodeTable) exception(id uint64) exception {
	word := t.ledger.Get(spaceExceptions, id)
	return exceptionOf(word%incarnation, word/incarnation)
}

func (t *nodeTable) setException(id uint64, e exception) {
	t.ledger.Set(spaceExceptions, id, e.flags()*incarnation+e.ino)
}

// index rebuilds ids from a ledger that Adopt or Resume provided. It returns the nodes for
// which the kernel may have a wrong size.
func (t *nodeTable) index() (stale []uint64) {
	for _, id := range t.ledger.Keys(spaceExceptions) {
		if t.lookups(id) == 0 {
			t.setException(id, exception{})
		}
	}
	for _, id := range t.ledger.Keys(spaceLookups) {
		e := t.exception(id)
		if ino := inoOf(id, e); ino != id {
			t.ids[ino] = id
		}
		if e.staleSize {
			stale = append(stale, id)
		}
	}
	return stale
}

// resolve returns the inode behind a node ID from the kernel.
func (t *nodeTable) resolve(id uint64) (ino uint64, e exception, err error) {
	if id == dispatch.RootAlias || id == vfs.RootIno {
		return vfs.RootIno, e, nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lookups(id) == 0 {
		return 0, e, syscall.ESTALE
	}
	e = t.exception(id)
	return inoOf(id, e), e, nil
}

func inoOf(id uint64, e exception) uint64 {
	if e.ino != 0 {
		return e.ino
	}
	return shownIno(id)
}

// find returns the node that stands for an inode now, if the kernel has one.
func (t *nodeTable) find(ino uint64) (id uint64, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.findLocked(ino)
}

func (t *nodeTable) findLocked(ino uint64) (id uint64, ok bool) {
	if id, ok := t.ids[ino]; ok {
		return id, true
	}
	return ino, ino == vfs.RootIno || t.lookups(ino) > 0 && t.exception(ino).ino == 0
}

// remember counts a lookup of an inode by the kernel, and returns its node ID.
func (t *nodeTable) remember(ino uint64) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	id, ok := t.findLocked(ino)
	if !ok {
		for t.lookups(id) > 0 {
			id += incarnation
		}
		if id != ino {
			t.ids[ino] = id
		}
	}
	t.ledger.Set(spaceLookups, id, t.lookups(id)+1)
	return id
}

// rememberAgain counts a lookup of a node, which fails if the kernel has forgotten it.
func (t *nodeTable) rememberAgain(id uint64) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lookups(id) == 0 {
		return syscall.ESTALE
	}
	t.ledger.Set(spaceLookups, id, t.lookups(id)+1)
	return nil
}

// forget subtracts from the lookups of a node. It returns the inode to reclaim, or 0.
func (t *nodeTable) forget(id, count uint64) (reclaim uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if have := t.lookups(id); count < have {
		t.ledger.Set(spaceLookups, id, have-count)
		return 0
	}
	e := t.exception(id)
	ino := inoOf(id, e)
	t.ledger.Set(spaceLookups, id, 0)
	t.setException(id, exception{})
	if t.ids[ino] == id {
		delete(t.ids, ino)
	}
	if e.unlinked {
		return ino
	}
	return 0
}

// changeException changes the exception of an inode's node, and reports whether it has a node.
func (t *nodeTable) changeException(ino uint64, change func(*exception)) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	id, ok := t.findLocked(ino)
	if !ok {
		return false
	}
	e := t.exception(id)
	change(&e)
	t.setException(id, e)
	if e.ino != 0 && e.ino != ino {
		delete(t.ids, ino)
		t.ids[e.ino] = id
	}
	return true
}

func (t *nodeTable) all() []uint64 { return append(t.ledger.Keys(spaceLookups), vfs.RootIno) }
