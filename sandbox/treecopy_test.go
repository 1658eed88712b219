package sandbox_test

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/tarutil"
)

func TestATreeDoesNotCrossTheGuest(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		a.Host.SetHook(func(op string, _ *fakevm.Machine) error {
			if op == string(proto.OpPipeRead) || op == string(proto.OpPipeWrite) {
				return fleet.ErrInjected
			}
			return nil
		})
		box, tree := a.Files("box", ""), files{"dir/a": "1", "b": "2"}
		must(box.Unpack(ctx, f.Tar(tree), ".", "."))
		f.Equal(f.Start("b").Workspace("work"), tree)
		var archive bytes.Buffer
		must(box.Pack(ctx, &archive, ".", "."))
		f.Equal(f.Untar(&archive), tree)

		errBroken := errors.New("broken")
		f.Equal(errorOf(box.Unpack(ctx, iotest.ErrReader(errBroken), ".", ".")), errBroken)
		wantError(f, errorOf(box.Unpack(ctx, strings.NewReader("no archive"), ".", ".")), errcode.BadArchive)
	})
}

func TestACopyOfATreeOutlastsAForkButNotAPause(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		begin := func(name string) (finish func() error) {
			archive := f.Tar(files{name: strings.Repeat("x", 4096)})
			src, feed := io.Pipe()
			unpack := async(func() error {
				defer src.Close()
				return errorOf(a.Files("box", "").Unpack(ctx, src, ".", "."))
			})
			must(feed.Write(archive.Next(4096)))
			f.Pass(0)
			return func() error {
				_, _ = archive.WriteTo(feed) // the call may have ended
				f.Check(feed.Close())
				return unpack()
			}
		}
		finish := begin("first")
		must(a.Fork(ctx, "box", model.Spec{Name: "copy"}))
		f.Check(finish())
		finish = begin("second")
		must(a.Pause(ctx, "box"))
		wantError(f, finish(), errcode.WrongState, "is paused")
		must(a.Resume(ctx, "box"))
		f.Equal(sh(a, "ls"), "first\n")
		f.Equal([]int64{must(a.Stats(ctx, "box")).WorkspaceBytes, must(a.Stats(ctx, "copy")).WorkspaceBytes}, []int64{4096, 0})
	})
}

func TestWhatACopyOfATreeIsRefusedIsAudited(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a").WithAudit()
		a.Options.WorkspaceQuota = 1 << 20
		a.Serve()
		hydrate(f, a, "work", files{"docs/file": "old"})
		create(a, model.Spec{Workspace: "work", ReadOnlyPaths: []string{"/workspace/docs"}})
		box, large := a.Files("box", ""), strings.Repeat("x", 2<<20)
		summary := must(box.Unpack(ctx, f.Tar(files{"docs/file": large, "other": "new"}), ".", "."))
		f.Equal(summary.LeftOut.First, []tarutil.Note{{Path: "docs/file", Reason: "read-only file system"}})
		wantError(f, errorOf(box.Unpack(ctx, f.Tar(files{"large": large}), ".", ".")), errcode.GuestNoSpace)
		f.Equal(a.Workspace("work"), files{"docs/file": "old", "other": "new"})
		var reasons []string
		for _, entry := range a.Audited("write") {
			reasons = append(reasons, entry.Outcome+": "+entry.Reason)
		}
		f.Equal(len(reasons), 2)
		wantNotice(f, reasons, "denied: --read-only-path", "quota")
	})
}
