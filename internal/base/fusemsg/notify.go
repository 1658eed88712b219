package fusemsg

import "math"

// A notification is a message to the kernel that no request asked for. It has the header
// of a reply, with one of these codes as its status and with the ID 0.
const (
	notifyInvalidateInode = 2
	notifyInvalidateEntry = 3
)

func notification(code uint32, body []byte) []byte {
	header := appendHeader(make([]byte, 0, ReplyHeaderSize+len(body)), len(body), code, 0)
	return append(header, body...)
}

// InvalidateInode returns a notification that makes the kernel drop a node's cached
// attributes. With content it also drops the node's pages, which for a directory are
// its listing.
func InvalidateInode(node uint64, content bool) []byte {
	offset := uint64(math.MaxUint64) // -1 leaves the pages alone
	if content {
		offset = 0
	}
	body := order.AppendUint64(nil, node)
	body = order.AppendUint64(body, offset)
	body = order.AppendUint64(body, 0) // the length: to the end of the file
	return notification(notifyInvalidateInode, body)
}

// InvalidateEntry returns a notification that makes the kernel drop a cached name. The
// kernel also detaches whatever is mounted beneath that name.
func InvalidateEntry(dir uint64, name string) []byte {
	body := order.AppendUint64(nil, dir)
	body = order.AppendUint32(body, uint32(len(name)))
	body = order.AppendUint32(body, 0) // flags
	body = append(body, name...)
	return notification(notifyInvalidateEntry, append(body, 0))
}
