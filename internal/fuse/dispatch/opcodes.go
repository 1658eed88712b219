package dispatch

import (
	"encoding/binary"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/workspace/vfs"
)

var order = binary.NativeEndian

// fixedSizes gives the size of the struct with which a request's body starts. A request
// that is not listed has none.
var fixedSizes = map[fusemsg.Opcode]int{
	fusemsg.Init: 16, fusemsg.Interrupt: 8, fusemsg.Forget: 8, fusemsg.BatchForget: 8,
	fusemsg.GetAttr: 16, fusemsg.SetAttr: 88, fusemsg.SetXattr: 8, fusemsg.GetXattr: 8, fusemsg.ListXattr: 8,
	fusemsg.Mknod: 16, fusemsg.Mkdir: 8, fusemsg.Link: 8, fusemsg.Rename: 8, fusemsg.Rename2: 16,
	fusemsg.Create: 16, fusemsg.Tmpfile: 16, fusemsg.Open: 8, fusemsg.Flush: 24, fusemsg.Fsync: 16, fusemsg.Release: 24,
	fusemsg.Read: 40, fusemsg.Write: 40, fusemsg.Fallocate: 32, fusemsg.Lseek: 24, fusemsg.CopyFileRange: 56,
	fusemsg.OpenDir: 8, fusemsg.ReadDir: 40, fusemsg.ReadDirPlus: 40, fusemsg.FsyncDir: 16, fusemsg.ReleaseDir: 24,
}

// Opcodes returns a value for Service.Served: the least size of a body, for each of the
// given requests and for those that every connection needs.
func Opcodes(served ...fusemsg.Opcode) map[fusemsg.Opcode]int {
	sizes := map[fusemsg.Opcode]int{}
	for _, op := range append(served, fusemsg.Init, fusemsg.Destroy, fusemsg.Interrupt, fusemsg.Forget, fusemsg.BatchForget) {
		sizes[op] = fixedSizes[op]
	}
	return sizes
}

// replySize returns the size of the buffer that the reply to a request needs.
func replySize(request fusemsg.Request) int {
	const usual = fusemsg.ReplyHeaderSize + vfs.MaxTarget + 1
	switch request.Opcode() {
	case fusemsg.Read, fusemsg.ReadDir, fusemsg.ReadDirPlus:
		wanted := order.Uint32(request.Body()[16:]) // fuse_read_in.size
		return fusemsg.ReplyHeaderSize + int(min(wanted, vfs.MaxWrite))
	case fusemsg.GetXattr, fusemsg.ListXattr:
		wanted := order.Uint32(request.Body()) // fuse_getxattr_in.size
		return usual + int(min(wanted, vfs.MaxXattrValue))
	default:
		return usual
	}
}
