package fusemsg

import (
	"bytes"
	"encoding/binary"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// encode lays out go-fuse's structs, which are the reference for ours.
func encode(t *testing.T, parts ...any) (b []byte) {
	t.Helper()
	for _, part := range parts {
		var err error
		if b, err = binary.Append(b, order, part); err != nil {
			t.Fatal(err)
		}
	}
	return b
}

func FuzzRequest(f *testing.F) {
	f.Add([]byte{})
	f.Add(append(order.AppendUint32(nil, 44), "0123456789abcdefghijklmnopqrstuvwxyzBODY"...))
	f.Add(append(order.AppendUint32(nil, 45), "0123456789abcdefghijklmnopqrstuvwxyzBODY"...))
	f.Fuzz(func(t *testing.T, b []byte) {
		var want fuse.InHeader
		size, err := binary.Decode(b, order, &want)
		r := Request(bytes.Clone(b))
		if valid := err == nil && int(want.Length) == len(b); r.Valid() != valid {
			t.Fatalf("%x is valid: %v", b, r.Valid())
		}
		if err != nil {
			return
		}
		if uint32(r.Opcode()) != want.Opcode || r.ID() != want.Unique || r.Node() != want.NodeId || r.Thread() != want.Pid || !bytes.Equal(r.Body(), b[size:]) {
			t.Fatalf("%x is not read as %+v", b, want)
		}
		want.NodeId++
		r.SetNode(want.NodeId)
		if !bytes.Equal(r, encode(t, want, b[size:])) {
			t.Fatalf("SetNode made %x of %x", r, b)
		}
	})
}

func TestMessagesToTheKernel(t *testing.T) {
	reply := AppendReply(nil, 7, syscall.EROFS)
	if reply.ID() != 7 || reply.Errno() != syscall.EROFS {
		t.Errorf("the reply has the ID %d and the errno %d", reply.ID(), reply.Errno())
	}
	for name, c := range map[string]struct{ got, want []byte }{
		"reply":      {reply, encode(t, fuse.OutHeader{Length: 16, Status: -int32(syscall.EROFS), Unique: 7})},
		"attributes": {InvalidateInode(5, false), encode(t, fuse.OutHeader{Length: 40, Status: 2}, fuse.NotifyInvalInodeOut{Ino: 5, Off: -1})},
		"content":    {InvalidateInode(5, true), encode(t, fuse.OutHeader{Length: 40, Status: 2}, fuse.NotifyInvalInodeOut{Ino: 5})},
		"entry":      {InvalidateEntry(5, "ab"), encode(t, fuse.OutHeader{Length: 35, Status: 3}, fuse.NotifyInvalEntryOut{Parent: 5, NameLen: 2}, []byte("ab\x00"))},
	} {
		if !bytes.Equal(c.got, c.want) {
			t.Errorf("%s: got %x, want %x", name, c.got, c.want)
		}
	}
}
