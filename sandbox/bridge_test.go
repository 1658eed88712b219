package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/workspace/vfs"
)

// unruly is an agent whose disk has always changed, and whose archive is
// whatever a test says.
type unruly struct {
	mu      sync.Mutex
	archive []byte
	last    func() (proto.Message, []byte) // answers a read past the archive; nil ends it
	moves   []string
}

func answer(body any) proto.Message { return proto.Message{Body: must(json.Marshal(body))} }

func (u *unruly) call(m proto.Message) (proto.Message, []byte) {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch m.Op {
	case proto.OpPark, proto.OpUnpark:
		u.moves = append(u.moves, string(m.Op)+string(m.Body))
	case proto.OpPipeWait:
		return answer(proto.PipeState{Ready: true, Result: []byte(`{"base":"x","changed":true,"first":["a\nsocket"]}`)}), nil
	case proto.OpPipeRead:
		var c proto.PipeCall
		must(0, json.Unmarshal(m.Body, &c))
		rest := u.archive[min(len(u.archive), int(c.Offset)*proto.PipeChunk):]
		if len(rest) == 0 && u.last != nil {
			return u.last()
		}
		return answer(proto.PipeState{Ready: true}), rest[:min(len(rest), proto.PipeChunk)]
	}
	return answer(proto.PipeState{Ready: true}), nil
}

func (u *unruly) dial(context.Context) (net.Conn, error) {
	host, guest := net.Pipe()
	go func() {
		var dec proto.Decoder
		var tag uint64
		for failed := error(nil); failed == nil; {
			switch frame, ok, _ := dec.Next(); {
			case !ok:
				var n int
				n, failed = guest.Read(dec.Space())
				dec.Filled(n)
			case frame.Hello != nil:
				tag = frame.Hello.Tag
				_, failed = guest.Write(frame.Hello.Append(nil))
			default:
				m, _, _ := proto.DecodeMessage(frame.Payload)
				reply, data := u.call(m)
				_, failed = guest.Write(proto.AppendFrame(nil, tag, frame.ID, must(reply.Encode(data))))
			}
		}
	}()
	return host, nil
}

// bridgeTo returns a bridge with two mounts beneath it, and what returns its notices.
func bridgeTo(t *testing.T, guest *unruly) (*bridge, func() string) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	store := must(volume.OpenStore(ctx, volume.Config{Store: testenv.Dir(t).Config, StateDir: t.TempDir()}))
	t.Cleanup(store.Close)
	fs := must(vfs.Open(ctx, store, "work", vfs.Options{Options: volume.Options{Create: true}}))
	t.Cleanup(func() { must(0, fs.Close(ctx)) })
	m := &Manager{store: store, ctx: ctx, log: slog.New(slog.DiscardHandler), opts: Options{GuestTimeout: time.Minute}}
	v := &vm{m: m, claim: &claim{m: m}, log: m.log, guest: link.NewClient(guest.dial), workspace: &workspace{fs: fs}}
	t.Cleanup(v.guest.Close)
	b := newBridge(v, site{path: defaultRoot, stream: 1})
	b.fs = fs.Unwatched()
	v.mounts = []mount{b, newBridge(v, site{path: "/workspace/a", stream: 2}), newBridge(v, site{path: "/workspace/a/b", stream: 3})}
	return b, func() string { return fmt.Sprint(v.claim.unwritten) }
}

func TestABadArchiveFromAGuestChangesNothing(t *testing.T) {
	guest := &unruly{archive: archives.Tar(archives.File("good", "data"))}
	b, notices := bridgeTo(t, guest)
	ctx := b.v.m.ctx
	root := func() volume.Root {
		root, release, err := committed(ctx, b.fs)
		release()
		return must(root, err)
	}
	must(0, b.collect(ctx))
	must(b.fs.Resolve(ctx, "good"))
	if !strings.Contains(notices(), "a socket") {
		t.Errorf("what the guest left out is not in a notice: %s", notices())
	}
	before := root()
	refuse := func(name string, archive []byte, last func() (proto.Message, []byte), reason string) {
		guest.mu.Lock()
		guest.archive, guest.last, guest.moves = archive, last, nil
		guest.mu.Unlock()
		if err := b.collect(ctx); err == nil || !strings.Contains(err.Error(), reason) || root() != before {
			t.Fatalf("%s: got %v, want %q and the same root", name, err, reason)
		}
		want := []string{`mount.park{"stream":3}`, `mount.park{"stream":2}`, `mount.unpark{"stream":2}`, `mount.unpark{"stream":3}`}
		if !slices.Equal(guest.moves, want) {
			t.Fatalf("%s: the mounts moved as %q", name, guest.moves)
		}
	}
	for _, bad := range archives.Hostile(t, t.TempDir()) {
		if !bad.Strict {
			refuse(bad.Name, bad.Data, nil, bad.Reason)
		}
	}
	whole := archives.Tar(archives.File("other", "data"))
	refuse("a cut stream", whole[:1024], nil, "truncated")
	refuse("a failure after a whole archive", whole, func() (proto.Message, []byte) {
		return proto.Message{Error: &proto.Error{Message: "it broke"}}, nil
	}, "it broke")
	refuse("an oversized chunk", whole, func() (proto.Message, []byte) {
		return answer(proto.PipeState{Ready: true}), make([]byte, proto.PipeChunk+1)
	}, "malformed")
	b.v.m.opts.GuestTimeout = 2 * time.Second
	refuse("no progress", whole, func() (proto.Message, []byte) {
		return answer(proto.PipeState{Work: 1}), nil
	}, link.ErrStalled.Error())
}

func TestWhatADiskCannotTakeIsKeptInOneSnapshot(t *testing.T) {
	b, notices := bridgeTo(t, &unruly{})
	ctx := b.v.m.ctx
	must(b.fs.Create(ctx, vfs.RootIno, "listener", vfs.Inode{Mode: syscall.S_IFSOCK | 0o600}))
	root, release, err := committed(ctx, b.fs)
	defer release()
	must(0, errors.Join(err, b.hydrateRoot(ctx, root), b.hydrateRoot(ctx, root)))
	all := must(b.fs.Writer().Snapshots(ctx))
	if len(all) != 1 || all[0].Root != root || !strings.Contains(notices(), all[0].Name) || !strings.Contains(notices(), "listener") {
		t.Errorf("got the snapshots %+v and the notices %s", all, notices())
	}
}
