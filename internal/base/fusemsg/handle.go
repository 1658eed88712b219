package fusemsg

// NodeOfHandle returns the node of a FUSE file, given its handle from name_to_handle_at(2). That
// begins with the high and the low half of the node.
func NodeOfHandle(handle []byte) (node uint64, ok bool) {
	if len(handle) < 8 {
		return 0, false
	}
	return uint64(order.Uint32(handle))<<32 | uint64(order.Uint32(handle[4:])), true
}
