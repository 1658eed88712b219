package fuseconn

import (
	"sync"
	"syscall"

	"wsfs/internal/vfs"
)

// A node ID is an inode number with an incarnation above it. When an inode is
// replaced or comes back, it gets the next free incarnation, so that the kernel
// takes it for a new file; st_ino stays the stored number.
const (
	incarnation = 1 << 48
	rootAlias   = 0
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
}

// nodeTable holds the nodes that the kernel knows.
type nodeTable struct {
	mu         sync.Mutex
	lookups    map[uint64]uint64 // by node ID
	exceptions map[uint64]exception
	ids        map[uint64]uint64 // by inode, where the node ID is not the inode's number
}

func newNodeTable() nodeTable {
	return nodeTable{lookups: map[uint64]uint64{}, exceptions: map[uint64]exception{}, ids: map[uint64]uint64{}}
}

// resolve returns the inode behind a node ID from the kernel.
func (t *nodeTable) resolve(id uint64) (ino uint64, e exception, err error) {
	if id == rootAlias || id == vfs.RootIno {
		return vfs.RootIno, e, nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lookups[id] == 0 {
		return 0, e, syscall.ESTALE
	}
	e = t.exceptions[id]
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
	return ino, ino == vfs.RootIno || t.lookups[ino] > 0 && t.exceptions[ino].ino == 0
}

// remember counts an entry that is handed to the kernel, and returns its node ID.
func (t *nodeTable) remember(ino uint64) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	id, ok := t.findLocked(ino)
	if !ok {
		for t.lookups[id] > 0 {
			id += incarnation
		}
		if id != ino {
			t.ids[ino] = id
		}
	}
	t.lookups[id]++
	return id
}

// forget returns the inode to reclaim, if any.
func (t *nodeTable) forget(id, count uint64) (reclaim uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if have := t.lookups[id]; count < have {
		t.lookups[id] = have - count
		return 0
	}
	e := t.exceptions[id]
	ino := inoOf(id, e)
	delete(t.lookups, id)
	delete(t.exceptions, id)
	if t.ids[ino] == id {
		delete(t.ids, ino)
	}
	if e.unlinked {
		return ino
	}
	return 0
}

// amend changes the exception of an inode's node, and reports whether it has a node.
func (t *nodeTable) amend(ino uint64, change func(*exception)) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	id, ok := t.findLocked(ino)
	if !ok {
		return false
	}
	e := t.exceptions[id]
	change(&e)
	t.exceptions[id] = e
	if e.ino != 0 && e.ino != ino {
		delete(t.ids, ino)
		t.ids[e.ino] = id
	}
	return true
}

func (t *nodeTable) all() []uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	ids := append(make([]uint64, 0, len(t.lookups)+1), vfs.RootIno)
	for id := range t.lookups {
		ids = append(ids, id)
	}
	return ids
}
