package workspacefs

import (
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

const opForget, opRead, opInit = 2, 15, 26

var order = binary.NativeEndian

var quiet = Options{Notify: func(context.Context, [][]byte) error { return nil }}

// kernel sends requests by hand. Node 2 is a directory and node 3 a file.
type kernel struct {
	*Conn
	t   testing.TB
	log *lockedLog

	last   uint64 // the ID of a request
	caller fuse.Caller
}

type lockedLog struct {
	sync.Mutex
	text strings.Builder
}

func (l *lockedLog) Write(b []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.text.Write(b)
}

func newKernel(t testing.TB) *kernel { return newKernelWith(t, volume.Options{Create: true}, quiet) }

func newKernelWith(t testing.TB, open volume.Options, opts Options) *kernel {
	k := &kernel{t: t, log: &lockedLog{}}
	s, err := volume.NewStore(testenv.NewMemory(), "id", volume.Config{StateDir: t.TempDir(), Log: slog.New(slog.NewTextHandler(k.log, nil))})
	k.check(err)
	fs, err := vfs.Open(t.Context(), s, "w", vfs.Options{Options: open})
	k.check(err)
	k.Conn, err = New(t.Context(), fs, opts)
	k.check(err)
	t.Cleanup(func() {
		k.Close()
		fs.Writer().Abandon()
		s.Close()
	})
	const mkdir, mknod = 9, 8
	k.send(opInit, 0, words(7, 38, 1<<17, 0))
	k.send(mkdir, 1, words(0o755, 0), []byte("dir\x00"))
	k.send(mknod, 2, words(syscall.S_IFREG|0o644, 0, 0, 0), []byte("file\x00"))
	return k
}

func (k *kernel) check(err error) {
	k.t.Helper()
	if err != nil {
		k.t.Fatal(err)
	}
}

func words(values ...uint32) (b []byte) {
	for _, v := range values {
		b = order.AppendUint32(b, v)
	}
	return b
}

func (k *kernel) send(opcode uint32, node uint64, body ...[]byte) fuse.Status {
	k.last += 2
	request := slices.Concat(words(0, opcode, uint32(k.last), 0, uint32(node), uint32(node>>32), k.caller.Uid, k.caller.Gid, k.caller.Pid, 0), slices.Concat(body...))
	order.PutUint32(request, uint32(len(request)))
	var replies [][]byte
	k.Handle(request, func(reply []byte) { replies = append(replies, slices.Clone(reply)) })
	k.check(k.Drain(context.Background()))
	if !fusemsg.Opcode(opcode).WantsReply() && len(replies) == 0 {
		return fuse.OK
	}
	if len(replies) != 1 || int(order.Uint32(replies[0])) != len(replies[0]) || order.Uint64(replies[0][8:]) != k.last {
		k.t.Fatalf("opcode %d got the replies %x", opcode, replies)
	}
	return fuse.Status(fusemsg.Reply(replies[0]).Errno())
}

func TestHostileRequestsAreRefused(t *testing.T) {
	k := newKernel(t)
	const getattr, mkdir, rename, link, write = 3, 9, 12, 13, 16
	for name, c := range map[string]struct {
		got  fuse.Status
		want syscall.Errno
	}{
		"a name with a slash":      {k.send(mkdir, 1, words(0, 0), []byte("a/b\x00")), syscall.EINVAL},
		"the name ..":              {k.send(mkdir, 1, words(0, 0), []byte("..\x00")), syscall.EINVAL},
		"no name":                  {k.send(mkdir, 1, words(0, 0)), syscall.EINVAL},
		"a node never handed out":  {k.send(getattr, 99, words(0, 0, 0, 0)), syscall.ESTALE},
		"a body cut short":         {k.send(write, 3, words(0)), syscall.EINVAL},
		"a false length":           {k.send(write, 3, words(0, 0, 0, 0, 9, 0, 0, 0, 0, 0), []byte("x")), syscall.EINVAL},
		"a read of 4 GiB":          {k.send(opRead, 3, words(0, 0, 0, 0, 1<<32-1, 0, 0, 0, 0, 0)), syscall.EIO},
		"a second INIT":            {k.send(opInit, 0, words(7, 38, 0, 0)), syscall.EINVAL},
		"a directory into itself":  {k.send(rename, 1, words(2, 0), []byte("dir\x00inner\x00")), syscall.EINVAL},
		"a link to a directory":    {k.send(link, 1, words(2, 0), []byte("twin\x00")), syscall.EPERM},
		"an entry made in a file":  {k.send(mkdir, 3, words(0, 0), []byte("x\x00")), syscall.ENOTDIR},
		"an opcode of no protocol": {k.send(5000, 1), syscall.ENOSYS},
	} {
		if c.got != fuse.Status(c.want) {
			t.Errorf("%s: %v, want %v", name, c.got, c.want)
		}
	}
}

// Whatever a guest sends gets one well-formed reply, and leaves a sound tree.
func FuzzRequests(f *testing.F) {
	for opcode, fixed := range served {
		body := append(make([]byte, fixed), "file\x00other\x00"...)
		f.Add(wire.AppendBytes([]byte{byte(opcode), 2}, body))
		f.Add(wire.AppendBytes([]byte{byte(opcode), 3}, body))
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		k := newKernel(t)
		for in := wire.NewReader(script); in.Len() > 0; {
			k.send(uint32(in.Fixed(1)%64), in.Fixed(1)%8, in.Bytes())
		}
		k.check(k.fs.Check(t.Context(), func(ino uint64, problem string) { t.Errorf("inode %d: %s", ino, problem) }, func(uint64, pack.Ref) error { return nil }))
		k.log.Lock()
		defer k.log.Unlock()
		if strings.Contains(k.log.text.String(), "panic") {
			t.Error(k.log.text.String())
		}
	})
}

func FuzzSavedState(f *testing.F) {
	k := newKernel(f)
	f.Add(k.Save())
	f.Fuzz(func(t *testing.T, saved []byte) {
		first, second := newConn(k.fs, quiet, true), newConn(k.fs, quiet, true)
		if first.load(saved) != nil {
			return
		}
		if err := second.load(first.Save()); err != nil || !slices.Equal(first.Save(), second.Save()) {
			t.Fatalf("the state does not survive a second pause: %v", err)
		}
	})
}

func TestNewerSavedStateIsRefused(t *testing.T) {
	k := newKernel(t)
	saved := k.Save()
	saved[0]++
	if _, err := Resume(t.Context(), k.fs, saved, volume.Root{}, quiet); !errors.Is(err, volume.ErrVersion) {
		t.Fatal(err)
	}
}
