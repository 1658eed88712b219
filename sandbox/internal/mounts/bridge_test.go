package mounts

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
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
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// unruly is an agent that copies whole trees. Its disk has always changed, and its archive is
// whatever a test says.
type unruly struct {
	mu      sync.Mutex
	archive []byte
	last    func() (proto.Message, []byte) // answers a read past the archive; nil ends it
	moves   []string
	answers map[proto.Op]proto.Message // in place of the usual one
}

func answer(body any) proto.Message { return proto.Message{Body: must(json.Marshal(body))} }

func (u *unruly) call(m proto.Message) (proto.Message, []byte) {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch m.Op {
	case proto.OpPark, proto.OpUnpark, proto.OpShed:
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
	if reply, ok := u.answers[m.Op]; ok {
		return reply, nil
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
func bridgeTo(t *testing.T, agent *unruly) (*bridge, func() string) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	store := must(volume.OpenStore(ctx, volume.Config{Store: testenv.Dir(t).Config, StateDir: t.TempDir()}))
	t.Cleanup(store.Close)
	fs := must(vfs.Open(ctx, store, "work", vfs.Options{Options: volume.Options{Create: true}}))
	t.Cleanup(func() { must(0, fs.Close(ctx)) })
	claim := must(record.NewStore(store, record.Daemon{Lease: time.Minute}).Claim(ctx, record.Record{Name: "box", State: model.Running}, nil))
	t.Cleanup(claim.End)
	g := guest.New(guest.Config{Daemon: ctx, Timeout: time.Minute})
	g.Agent = link.NewClient(agent.dial)
	t.Cleanup(g.Agent.Close)
	provider := &Provider{volumes: store, workspaces: &workspaces.Store{Volumes: store}}
	set := &Set{provider: provider, guest: g, claim: claim, Workspace: &Workspace{fs: fs}}
	b := newBridge(set, site{path: "/workspace", stream: 1})
	b.fs = fs.Unwatched()
	set.mounts = []mount{b, newBridge(set, site{path: "/workspace/a", stream: 2}), newBridge(set, site{path: "/workspace/a/b", stream: 3})}
	return b, func() string {
		must(0, claim.Update(ctx, nil))
		return fmt.Sprint(claim.Record().Notices)
	}
}

func TestABadArchiveFromAGuestChangesNothing(t *testing.T) {
	agent := &unruly{archive: archives.Tar(archives.File("good", "data"))}
	b, notices := bridgeTo(t, agent)
	ctx := b.set.guest.Daemon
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
		agent.mu.Lock()
		agent.archive, agent.last = archive, last
		agent.mu.Unlock()
		if err := b.collect(ctx); err == nil || !strings.Contains(err.Error(), reason) || root() != before {
			t.Fatalf("%s: got %v, want %q and the same root", name, err, reason)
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
	b.set.guest.Timeout = 2 * time.Second
	refuse("no progress", whole, func() (proto.Message, []byte) {
		return answer(proto.PipeState{Work: 1}), nil
	}, link.ErrStalled.Error())
}

func TestWhatADiskCannotTakeIsKeptInOneSnapshot(t *testing.T) {
	agent := new(unruly)
	b, notices := bridgeTo(t, agent)
	ctx := b.set.guest.Daemon
	must(b.fs.Create(ctx, vfs.RootIno, "listener", vfs.Inode{Mode: syscall.S_IFSOCK | 0o600}))
	root, release, err := committed(ctx, b.fs)
	defer release()
	must(0, errors.Join(err, b.hydrateRoot(ctx, root, nil), b.hydrateRoot(ctx, root, nil)))
	all := must(b.fs.Writer().Snapshots(ctx))
	if len(all) != 1 || all[0].Root != root || !strings.Contains(notices(), all[0].Name) || !strings.Contains(notices(), "listener") {
		t.Errorf("got the snapshots %+v and the notices %s", all, notices())
	}
	want := []string{`mount.park{"stream":3}`, `mount.park{"stream":2}`, `mount.unpark{"stream":2}`, `mount.unpark{"stream":3}`}
	if !slices.Equal(agent.moves, slices.Repeat(want, 2)) {
		t.Errorf("the mounts moved as %q", agent.moves)
	}
}
