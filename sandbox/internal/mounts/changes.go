package mounts

import (
	"sync/atomic"
	"time"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/link"
)

// changeClock knows when a guest last wrote to any of its mounts.
type changeClock struct {
	last      atomic.Int64 // in Unix nanoseconds
	mirroring atomic.Bool  // a bridge has changes that are not persisted yet
}

// LastChange returns when the guest last changed a mount, or tried to. It needs no lock.
func (set *Set) LastChange() time.Time {
	if set.changes.mirroring.Load() {
		return time.Now()
	}
	return time.Unix(0, set.changes.last.Load())
}

func (c *changeClock) note() { c.last.Store(time.Now().UnixNano()) }

func (c *changeClock) watch(handle link.Handler) link.Handler {
	return func(request []byte, reply func([]byte)) {
		if r := fusemsg.Request(request); r.Valid() && isChange(r.Opcode()) {
			c.note()
		}
		handle(request, reply)
	}
}

func isChange(op fusemsg.Opcode) bool {
	switch op {
	case fusemsg.Write, fusemsg.Create, fusemsg.SetAttr, fusemsg.Fallocate, fusemsg.CopyFileRange, fusemsg.Tmpfile,
		fusemsg.Mkdir, fusemsg.Mknod, fusemsg.Symlink, fusemsg.Link, fusemsg.Unlink, fusemsg.Rmdir, fusemsg.Rename, fusemsg.Rename2,
		fusemsg.SetXattr, fusemsg.RemoveXattr:
		return true
	default:
		return false
	}
}
