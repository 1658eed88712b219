package workspacefs

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/base/inotify"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

const helperThread = 4242

// fakeHelper reads the steps, and calls onStep in place of taking each.
type fakeHelper struct {
	k       *kernel
	watches inotify.Watches
	holder  inotify.Thread // of helperThread
	onStep  func()
	runs    int
	steps   []string
}

func (k *kernel) watch(inodes ...uint64) *fakeHelper {
	h := &fakeHelper{k: k, watches: inotify.Watches{Inodes: inodes}, onStep: func() {}}
	k.opts.Helper = h
	return h
}

func (h *fakeHelper) Watches(context.Context) (inotify.Watches, error) { return h.watches, nil }
func (h *fakeHelper) Identify(uint32) inotify.Thread                   { return h.holder }

func (h *fakeHelper) Raise(_ context.Context, started func(uint32)) error {
	started(helperThread)
	for h.runs++; ; h.onStep() {
		step, ok := inotify.Decode(h.k.script.next())
		if !ok {
			return nil
		}
		h.steps = append(h.steps, fmt.Sprintf("%c %s", step.Action, step.Path))
	}
}

// tryChanges sends each request that a helper can make, and returns those that succeeded. None may have an effect.
func (k *kernel) tryChanges(caller fuse.Caller) (succeeded []fusemsg.Opcode) {
	k.caller = caller
	defer func() { k.caller = fuse.Caller{} }()
	last := k.fs.Writer().LastRecord()
	for _, r := range []struct {
		op   fusemsg.Opcode
		body []byte
	}{
		{fusemsg.SetAttr, append(words(fuse.FATTR_MTIME|fuse.FATTR_MODE), make([]byte, 84)...)},
		{fusemsg.Mknod, append(words(syscall.S_IFREG, 0, 0, 0), "new\x00"...)},
		{fusemsg.Mkdir, append(words(0, 0), "new\x00"...)},
		{fusemsg.Rename, append(words(2, 0), "file\x00new\x00"...)},
		{fusemsg.Unlink, []byte("file\x00")},
		{fusemsg.Rmdir, []byte("file\x00")},
	} {
		if k.send(uint32(r.op), 2, r.body).Ok() {
			succeeded = append(succeeded, r.op)
		}
	}
	if k.fs.Writer().LastRecord() != last {
		k.t.Errorf("the requests of %+v changed the workspace", caller)
	}
	return succeeded
}

func TestAHelperChangesNothing(t *testing.T) {
	for _, caller := range []fuse.Caller{{Pid: helperThread}, {Owner: fuse.Owner{Gid: inotify.HelperGroup}}} {
		m := newMortal(t)
		var got [][]fusemsg.Opcode
		m.watch(2).onStep = func() { got = append(got, m.tryChanges(caller)) }
		m.merge("dir/new")
		got = append(got, m.tryChanges(caller))
		m.check(m.die(nothing))
		got = append(got, m.tryChanges(caller))
		// The steps are a creation and a write. Then the script has ended, and then the server.
		if want := [][]fusemsg.Opcode{{fusemsg.SetAttr, fusemsg.Mknod}, {fusemsg.SetAttr}, nil, nil}; !slices.EqualFunc(got, want, slices.Equal) {
			t.Errorf("%+v succeeded with %v, want %v", caller, got, want)
		}
	}
}

func TestARequestThatOutlastsItsHelperChangesNothing(t *testing.T) {
	k := newKernel(t)
	h := k.watch(2)
	k.merge("dir/new")
	h.holder = inotify.NoThread
	if got := k.tryChanges(fuse.Caller{Pid: helperThread}); got != nil {
		t.Errorf("it succeeded with %v", got)
	}
	h.holder, k.caller = inotify.OtherThread, fuse.Caller{Pid: helperThread}
	if status := k.send(uint32(fusemsg.Unlink), 2, []byte("new\x00")); !status.Ok() {
		t.Errorf("the next holder of its ID got %v", status)
	}
}

func TestANameThatAProgramHasChangedAgainRaisesNoEvent(t *testing.T) {
	k := newKernel(t)
	var got []fusemsg.Opcode
	k.watch(2).onStep = func() {
		k.send(uint32(fusemsg.Unlink), 2, []byte("new\x00"))
		got = append(got, k.tryChanges(fuse.Caller{Pid: helperThread})...)
	}
	k.merge("dir/new")
	if len(got) == 0 || slices.Contains(got, fusemsg.Mknod) {
		t.Errorf("the helper succeeded with %v", got)
	}
}

func TestOnlyWatchedChangesCostAHelper(t *testing.T) {
	k := newKernel(t)
	for i, watched := range [][]uint64{nil, {vfs.RootIno}} {
		h := k.watch(watched...)
		if k.merge(fmt.Sprint("dir/", i)); h.runs > 0 {
			t.Errorf("with watches on %v, the helper took the steps %q", watched, h.steps)
		}
	}
}

func TestACopyRaisesNoEventForItsTemporaryNames(t *testing.T) {
	k := newKernel(t)
	h := k.watch(2)
	_, err := k.unpack(k.archive(1, "file", "new/inner"))
	if want := []string{"w dir/file", "C dir/new", "l dir/new"}; err != nil || !slices.Equal(h.steps, want) {
		t.Errorf("got %q and %v, want %q", h.steps, err, want)
	}
}

func TestManyNewNamesAreHandledInBoundedParts(t *testing.T) {
	k := newKernel(t)
	var names []string
	for i := range maxChanges + 1 {
		names = append(names, fmt.Sprint("dir/", i))
	}
	told, largest := map[string]bool{}, 0
	k.opts.Notify = func(_ context.Context, messages [][]byte) error {
		largest = max(largest, len(messages))
		for _, m := range messages {
			told[string(m)] = true
		}
		return nil
	}
	h := k.watch(2)
	k.merge(names...)
	for _, name := range names {
		if !told[string(fusemsg.InvalidateEntry(2, name[len("dir/"):]))] {
			t.Fatalf("the kernel may still take %s for absent", name)
		}
	}
	if largest > maxNewNames+2 || len(h.steps) != 2*maxChanges {
		t.Errorf("%d notifications were held at once, and there were %d steps", largest, len(h.steps))
	}
}

func TestAFollowerStartsOverIfItsPointIsGone(t *testing.T) {
	k := newKernel(t)
	ctx, store := t.Context(), k.fs.Store()
	k.check(k.fs.Writer().Commit(ctx))
	next, err := store.Read(ctx, volume.Spec{Workspace: "w"})
	k.check(err)
	collected := next.Point().Root
	collected.Ref.Hash, collected.Ref.Pack.Seq = pack.Hash{1}, 99
	tree := vfs.Following(store.AtRoot(collected))
	defer tree.Close(ctx)
	c, err := New(ctx, tree, quiet)
	k.check(err)
	defer c.Close()
	old, switched := c.nodes.remember(2), false
	k.check(c.Show(ctx, next, func() { switched = true }))
	ino, _, err := c.nodes.resolve(old)
	k.check(err)
	if _, err := tree.Stat(ctx, ino); err != syscall.ESTALE || !switched || tree.Shown() != next || c.nodes.remember(2) == old { //nolint:errorlint // it must be bare
		t.Errorf("the old node gives %v; switched: %v", err, switched)
	}
}
