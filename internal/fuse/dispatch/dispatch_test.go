package dispatch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/storage/journal"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

func request(op fusemsg.Opcode, id uint32, body ...uint32) (b []byte) {
	header := []uint32{uint32(fusemsg.RequestHeaderSize + 4*len(body)), uint32(op), id, 0, 99, 0, 0, 0, 0, 0}
	for _, word := range slices.Concat(header, body) {
		b = order.AppendUint32(b, word)
	}
	return b
}

func TestMarksAreBounded(t *testing.T) {
	l, id := ledger.Create(nil), uint32(0)
	for range 3 { // each server is the successor of the one before
		d := New(Service{Served: Opcodes(), Ledger: l, NewAdapter: func(ContextFunc) fuse.RawFileSystem { return fuse.NewDefaultRawFileSystem() }})
		if !d.ReplayInit(request(fusemsg.Init, 1, 7, 38, 1<<17, 0)) {
			t.Fatal("INIT was refused")
		}
		for range maxUnanswered + 1 {
			id += 2
			d.Handle(request(fusemsg.Forget, id, 1, 0), func([]byte) { t.Error("FORGET got a reply") })
		}
		d.Close()
		if n := len(l.Keys(spaceMarks)); n != keptMarks {
			t.Fatalf("%d marks", n)
		}
	}
}

func TestErrnos(t *testing.T) {
	type answer struct {
		errno  syscall.Errno
		report bool
	}
	failure := answer{syscall.EIO, true}
	wrap := func(err error) error { return fmt.Errorf("work: %w", err) }
	for _, c := range []struct {
		err               error
		workspace, bucket answer
	}{
		{nil, answer{}, answer{}},
		{syscall.ENOENT, answer{errno: syscall.ENOENT}, answer{errno: syscall.ENOENT}},
		{wrap(syscall.ENOENT), failure, failure},
		{wrap(pack.ErrWouldWait), answer{errno: syscall.EINPROGRESS}, answer{errno: syscall.EINPROGRESS}},
		{wrap(context.Canceled), answer{errno: syscall.EIO}, answer{errno: syscall.EIO}},
		{wrap(volume.ErrReadOnly), answer{errno: syscall.EROFS}, failure},
		{errcode.Errorf(errcode.NotDurable, "commit: %w", volume.ErrLeaseLost), answer{errno: syscall.EROFS}, failure},
		{errors.Join(objstore.ErrUnavailable, objstore.ErrConflict), failure, answer{errno: syscall.ESTALE}},
		{wrap(objstore.ErrDenied), failure, answer{syscall.EACCES, true}},
		{wrap(objstore.ErrBadKeys), failure, answer{syscall.EACCES, true}},
		{wrap(journal.ErrDiskFull), answer{syscall.ENOSPC, true}, answer{syscall.ENOSPC, true}},
		{wrap(syscall.ENOSPC), failure, answer{syscall.ENOSPC, true}},
		{wrap(pack.ErrDamaged), failure, failure},
	} {
		for kind, want := range map[Kind]answer{Workspace: c.workspace, Bucket: c.bucket} {
			if status, report := Status(kind, c.err); (answer{syscall.Errno(status), report}) != want {
				t.Errorf("%v on mount kind %d: %v, reported: %v; want %+v", c.err, kind, status, report, want)
			}
		}
	}
}
