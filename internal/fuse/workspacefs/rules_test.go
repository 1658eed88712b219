package workspacefs

import (
	"math/rand/v2"
	"testing"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/workspace/vfs"
)

// A guest's root need not go through a kernel, and can send any request.
func TestForgedRequestsChangeNothingProtected(t *testing.T) {
	k, ctx, refusals := newKernel(t), t.Context(), 0
	k.check(k.fs.SetXattr(ctx, 3, "user.a", "value", 0))
	opts := quiet
	opts.Rules = &vfs.Rules{ReadOnly: []string{"dir"}, Refused: func(vfs.Refusal) { refusals++ }}
	saved := k.Save()
	k.Close()
	k.Conn = newConn(k.fs, opts, true)
	k.check(k.load(saved))
	protected := func() (both [2]vfs.Inode) {
		for i, path := range []string{"dir", "dir/file"} {
			var err error
			both[i], err = k.fs.Resolve(ctx, path)
			k.check(err)
		}
		return both
	}
	before, random := protected(), rand.New(rand.NewPCG(1, 2))
	tails := []string{"", "x", "dir\x00", "file\x00", "new\x00", "user.a\x00", "dir\x00new\x00", "new\x00dir\x00", "file\x00new\x00", "new\x00file\x00"}
	for range 30_000 {
		opcode := random.Uint32N(52)
		if !fusemsg.Opcode(opcode).WantsReply() {
			continue
		}
		body := make([]byte, served[fusemsg.Opcode(opcode)])
		for i := 0; i < len(body); i += 8 {
			body[i] = byte(random.UintN(4))
		}
		k.send(opcode, random.Uint64N(5), body, []byte(tails[random.IntN(len(tails))]))
	}
	if after := protected(); after != before || refusals < 100 {
		t.Errorf("after %d refusals, %+v became %+v", refusals, before, after)
	}
}
