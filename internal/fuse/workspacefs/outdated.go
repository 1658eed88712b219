package workspacefs

import (
	"sync"

	"wsfs/internal/workspace/vfs"
)

// outdatedNames has the names that lead elsewhere since the tree was replaced, for as long as the
// kernel may have them cached. The zero value is ready to use.
//
// A rename would move the cached inode to a name that no notification mentions, and programs would
// then read and write a file that the tree has lost. So it fails with ESTALE, on which the kernel
// looks up both names and tries again.
type outdatedNames struct {
	mu    sync.Mutex // guards names
	names map[vfs.Link]bool
}

func (o *outdatedNames) add(name vfs.Link) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.names == nil {
		o.names = map[vfs.Link]bool{}
	}
	o.names[name] = true
}

func (o *outdatedNames) has(name vfs.Link) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.names[name]
}

func (o *outdatedNames) remove(name vfs.Link) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.names, name)
}

func (o *outdatedNames) clear() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.names = nil
}
