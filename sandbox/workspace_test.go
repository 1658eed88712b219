package sandbox_test

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

func persisted(f *fleet.Fleet, d *fleet.Daemon) files {
	var archive bytes.Buffer
	must(d.Persist(ctx, "box", &archive, snapshot.PersistOptions{WriteOptions: tarutil.WriteOptions{Compression: tarutil.Plain}}))
	return f.Untar(&archive)
}

func hydrateBox(f *fleet.Fleet, d *fleet.Daemon, content files) error {
	return errorOf(d.Hydrate(ctx, "box", f.Tar(content), snapshot.HydrateOptions{}))
}

// wantFailure checks that a script fails, and why.
func wantFailure(f *fleet.Fleet, d *fleet.Daemon, script, why string) {
	f.Helper()
	f.Contains(must(execute(d.Jobs("box"), model.Command{Script: script})).stderr, why)
}

func inBothModes(t *testing.T, test func(*fleet.Fleet, model.WorkspaceMode)) {
	for _, mode := range []model.WorkspaceMode{model.FUSE, model.Bridge} {
		t.Run(string(mode), func(t *testing.T) { fleet.Run(t, func(f *fleet.Fleet) { test(f, mode) }) })
	}
}

func TestPersistHydrateAndRestoreReachTheGuest(t *testing.T) {
	inBothModes(t, func(f *fleet.Fleet, mode model.WorkspaceMode) {
		a, b := f.Start("a"), f.Start("b")
		f.Bucket.Put("data/object", "beneath\n")
		create(a, model.Spec{Workspace: "work", WorkspaceMode: mode, Mounts: []model.Mount{{Source: "s3://bucket/data", Path: "/workspace/dir/data"}}})
		detach(f, a, "write file guest; "+ticker)
		f.Equal(persisted(f, a), files{"file": "guest\n"})
		wantError(f, hydrateBox(f, b, files{"file": ""}), errcode.Busy, `on host "a"`)

		sh(a, "write file later")
		kept := must(a.Hydrate(ctx, "box", f.Tar(files{"file": "archive\n"}), snapshot.HydrateOptions{})).Kept
		f.Equal(sh(a, "cat file dir/data/object"), "archive\nbeneath\n")
		wantError(f, hydrateBox(f, a, files{"../out": ""}), errcode.BadArchive)
		must(snapshot.Restore(ctx, a.FS(), "work@"+kept))
		f.Equal(sh(a, "cat file; write file committed"), "later\n")
		f.Check(a.Commit(ctx, "box"))
		f.Equal(b.Workspace("work"), files{"file": "committed\n"})
		wantTicking(f, "a")

		must(a.Pause(ctx, "box"))
		f.Check(hydrateBox(f, b, files{"file": "while paused\n"}))
		must(b.Resume(ctx, "box"))
		f.Equal(sh(b, "cat file dir/data/object"), "while paused\nbeneath\n")
	})
}

func TestSandboxesOnASnapshot(t *testing.T) {
	inBothModes(t, func(f *fleet.Fleet, mode model.WorkspaceMode) {
		a := f.Start("a")
		hydrate(f, a, "work", files{"file": "then\n"})
		must(snapshot.Create(ctx, a.FS(), "work", "s", nil))
		hydrate(f, a, "work", files{"file": "now\n"})
		create(a, model.Spec{Name: "writer", Workspace: "work@s", WorkspaceMode: mode})
		create(a, model.Spec{Workspace: "work@s", WorkspaceMode: mode, ReadOnly: true, Mounts: []model.Mount{{Source: "s3://bucket/a", Path: "/workspace/x/y"}}})
		f.Check(snapshot.Remove(ctx, a.FS(), "work@s"))

		shIn(a.Jobs("writer"), "append file mine")
		wantFailure(f, a, "write file x", "read-only file system")
		wantError(f, hydrateBox(f, a, files{"file": ""}), errcode.Forbidden, "read-only")
		for name, want := range map[string]string{"writer": "then\nmine\n", "box": "then\n"} {
			must(a.Pause(ctx, name))
			must(a.Resume(ctx, name))
			f.Equal(shIn(a.Jobs(name), "cat file"), want)
			must(a.Delete(ctx, name, model.DeleteOptions{}))
		}
		f.Equal(a.Workspace("work"), files{"file": "now\n"})
		f.Equal(countInternal(a, "private"), 0)
	})
}

func TestHydrateKeepsWhatItReplacesInAPrivateWorkspace(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		for _, name := range []string{"box", strings.Repeat("n", 100)} {
			create(a, model.Spec{Name: name})
			f.Equal(must(a.Hydrate(ctx, name, f.Tar(files{"first": "1"}), snapshot.HydrateOptions{})).Kept, "")
			result := must(a.Hydrate(ctx, name, f.Tar(files{"second": "2"}), snapshot.HydrateOptions{}))
			f.Equal(result.KeptIsWorkspace, true)
			must(a.Delete(ctx, name, model.DeleteOptions{}))
			f.Equal(a.Workspace(result.Kept), files{"first": "1"})
		}
		f.Equal(len(workspaceNames(a)), 2)
	})
}

func TestReadOnlyPathsAndTheQuotaAreEnforcedAndAudited(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := withPolicy(f, f.NewDaemon("a"), "read_only_paths: [vendor]").WithAudit()
		a.Options.WorkspaceQuota = 1 << 20
		a.Serve()
		hydrate(f, a, "work", files{"vendor/file": "1", "docs/file": "2"})
		create(a, model.Spec{Workspace: "work", ReadOnlyPaths: []string{"/workspace/docs"}})
		wantFailure(f, a, "write vendor/file x", "read-only")
		wantFailure(f, a, "rm docs/file", "read-only")
		_, err := a.Files("box", "").Write(ctx, "large", bytes.NewReader(make([]byte, 2<<20)), model.WriteFileOptions{})
		wantError(f, err, errcode.GuestNoSpace)
		var reasons []string
		for _, entry := range a.Audited("write") {
			reasons = append(reasons, entry.Outcome+": "+entry.Reason)
		}
		wantNotice(f, reasons, "denied: namespaces.default.read_only_paths", "denied: --read-only-path", "denied: ", "quota")
	})
}

func TestAKernelWithoutFUSEGetsTheBridge(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.NewDaemon("a"), f.Start("b")
		a.Host.NoFUSE = true
		a.Serve()
		wantError(f, errorOf(tryCreate(a, model.Spec{WorkspaceMode: model.FUSE})), errcode.Incompatible, "has no FUSE")
		wantError(f, errorOf(tryCreate(a, model.Spec{Workspace: "s3://bucket/data"})), errcode.Incompatible, "has no FUSE")
		f.Equal(create(a, model.Spec{Workspace: "work"}).WorkspaceMode, model.Bridge)
		sh(a, "write file 1")
		f.Equal(b.Workspace("work"), files{})
		must(a.Stop(ctx, "box"))
		f.Equal(b.Workspace("work"), files{"file": "1\n"})
		f.Equal(must(b.Start(ctx, "box")).WorkspaceMode, model.Bridge)
	})
}

var bridged = model.Spec{Workspace: "work", WorkspaceMode: model.Bridge}

func TestABridgesUnpersistedWritesAreNeverDroppedSilently(t *testing.T) {
	killAfterAWrite := func(f *fleet.Fleet) *fleet.Daemon {
		a := f.Start("a")
		create(a, bridged)
		sh(a, "write file disk; sync")
		must(a.Kill(ctx, "box"))
		wantError(f, errorOf(a.Delete(ctx, "box", model.DeleteOptions{})), errcode.WrongState, "writes that its workspace lacks")
		return a
	}
	for name, test := range map[string]func(*fleet.Fleet){
		"a start persists them": func(f *fleet.Fleet) {
			a := killAfterAWrite(f)
			must(a.Start(ctx, "box"))
			f.Equal(f.Start("b").Workspace("work"), files{"file": "disk\n"})
		},
		"force gives them up": func(f *fleet.Fleet) {
			a := killAfterAWrite(f)
			must(a.Delete(ctx, "box", model.DeleteOptions{Force: true}))
			f.Equal(a.Workspace("work"), files{})
		},
		"if both have changed, both are kept": func(f *fleet.Fleet) {
			a := killAfterAWrite(f)
			hydrate(f, a, "work", files{"file": "store\n"})
			notices := must(a.Start(ctx, "box")).Notices
			kept := workspaceNames(a)[0]
			wantNotice(f, notices, "had both changed", kept)
			f.Equal(sh(a, "cat file"), "store\n")
			f.Equal(a.Workspace(kept), files{"file": "disk\n"})
		},
		"a removal that cannot persist only stops": func(f *fleet.Fleet) {
			a := f.Start("a")
			create(a, bridged)
			sh(a, "write file disk")
			a.Host.Refuse(string(proto.OpPipeOpen), fleet.ErrInjected)
			f.Contains(errorOf(a.Delete(ctx, "box", model.DeleteOptions{})).Error(), "is stopped, but", "only on its disk")
			a.Heal()
			must(a.Start(ctx, "box"))
			f.Equal(a.Workspace("work"), files{"file": "disk\n"})
		},
		"over the quota, it starts with a notice": func(f *fleet.Fleet) {
			a := f.NewDaemon("a")
			a.Options.WorkspaceQuota = 1 << 16
			create(a.Serve(), bridged)
			must(a.Files("box", "").Write(ctx, "large", strings.NewReader(strings.Repeat("x", 1<<17)), model.WriteFileOptions{}))
			wantError(f, errorOf(a.Stop(ctx, "box")), errcode.Limit, "only on its disk", "quota")
			wantNotice(f, must(a.Start(ctx, "box")).Notices, "only on the sandbox's disk")
			f.Equal(sh(a, "ls"), "large\n")
		},
	} {
		t.Run(name, func(t *testing.T) { fleet.Run(t, test) })
	}
}

func TestAReadOnlyBridgeNeverPersists(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		hydrate(f, a, "work", files{"file": "stored\n"})
		must(snapshot.Create(ctx, a.FS(), "work", "s", nil))
		create(a, model.Spec{Workspace: "work@s", WorkspaceMode: model.Bridge, ReadOnly: true})
		// The guest's root can reach the directory beneath the read-only mount.
		f.Equal(sh(a, "write /.bridge/file changed; cat file"), "changed\n")
		must(a.Stop(ctx, "box"))
		f.Equal(persisted(f, a), files{"file": "stored\n"})
		must(a.Start(ctx, "box"))
		f.Equal(sh(a, "cat file"), "stored\n")
	})
}

func TestAnOlderDiskDoesNotWinOverTheStoredWorkspace(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		create(a, bridged)
		sh(a, "write file old")
		must(a.Stop(ctx, "box"))
		must(a.Start(ctx, "box"))
		sh(a, "write file new")
		f.Check(a.Commit(ctx, "box"))
		a.LosePower()
		f.Pass(lease + time.Second)
		must(b.Start(ctx, "box"))
		f.Equal(sh(b, "cat file"), "new\n")
		f.Equal(workspaceNames(b), []string{"work"})
	})
}

func TestABridgeThatDoesNotFit(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, bridged)
		sh(a, "write file small; fill /ballast")
		f.Contains(must(a.CheckHealth(ctx, "box", time.Second)).Problem, "root disk: it is full")
		larger := files{"file": "much larger\n"}
		wantError(f, hydrateBox(f, a, larger), errcode.Limit, "so the workspace is as it was", "does not fit")
		f.Equal(persisted(f, a), files{"file": "small\n"})

		must(a.Stop(ctx, "box"))
		f.Check(hydrateBox(f, a, larger))
		box := must(a.Start(ctx, "box"))
		f.Equal(box.WorkspaceMode, model.FUSE)
		wantNotice(f, box.Notices, "so it is served by FUSE")
		f.Equal(sh(a, "cat file"), "much larger\n")
	})
}

func TestABucketCanStandInForTheWorkspace(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		f.Bucket.Put("data/old", "1\n")
		wantError(f, errorOf(tryCreate(a, model.Spec{Workspace: "s3://bucket/store/packs"})), errcode.Forbidden, "holds the store")
		wantError(f, errorOf(tryCreate(a, model.Spec{Workspace: "s3://missing/data"})), errcode.NoBucket)
		create(a, model.Spec{Workspace: "s3://bucket/data", Mounts: []model.Mount{{Source: "s3://bucket/data", Path: "/view", ReadOnly: true}}})
		f.Equal(sh(a, "cat /view/old; write new 2; rm old; ls"), "1\nnew\n")
		f.Equal(f.Bucket.Objects(""), files{"data/new": "2\n"})
		wantFailure(f, a, "write /view/file x", "read-only")
		wantError(f, hydrateBox(f, a, files{"file": ""}), errcode.Invalid, "is a bucket mount")

		f.Bucket.RefuseWrites.Store(true)
		wantFailure(f, a, "write refused 3", "permission denied")
		wantNotice(f, wantState(f, a, model.Running).Problems, "/workspace: ", "refused")
	})
}

// wantUnpublished checks that a host keeps a file that could not be uploaded.
func wantUnpublished(f *fleet.Fleet, d *fleet.Daemon, content string) {
	f.Helper()
	paths := must(filepath.Glob(d.StateDir + "/unpublished/*/*"))
	if !slices.ContainsFunc(paths, func(path string) bool { return string(must(os.ReadFile(path))) == content }) {
		f.Fatalf("none of %q holds %q", paths, content)
	}
}

func TestAHalfWrittenFileNeverReplacesItsObject(t *testing.T) {
	for name, end := range map[string]func(*fleet.Fleet, *fleet.Daemon) (notices []string){
		"stop": func(_ *fleet.Fleet, a *fleet.Daemon) []string { return must(a.Stop(ctx, "box")).Notices },
		"kill": func(_ *fleet.Fleet, a *fleet.Daemon) []string { return must(a.Kill(ctx, "box")).Notices },
		"delete": func(_ *fleet.Fleet, a *fleet.Daemon) []string {
			return must(a.Delete(ctx, "box", model.DeleteOptions{})).Notices
		},
		"stop while paused": func(f *fleet.Fleet, a *fleet.Daemon) []string {
			must(a.Pause(ctx, "box"))
			return must(f.Start("b").Stop(ctx, "box")).Notices
		},
		"cold resume": func(f *fleet.Fleet, a *fleet.Daemon) []string {
			must(a.Pause(ctx, "box"))
			return must(f.Start("b").ResumeCold(ctx, "box")).Notices
		},
		"power cut": func(f *fleet.Fleet, a *fleet.Daemon) []string {
			return must(a.LosePower().Serve().Start(ctx, "box")).Notices
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				f.Bucket.Put("data/file", "whole\n")
				create(a, model.Spec{Workspace: "s3://bucket/data"})
				detach(f, a, "open file; put half; sleep 1000")
				notices := end(f, a)
				objects := f.Bucket.Objects("")
				partial := slices.Max(slices.Collect(maps.Keys(objects)))
				f.Equal(objects, files{"data/file": "whole\n", partial: "whole\nhalf\n"})
				wantNotice(f, notices, partial)
			})
		})
	}
}

func TestAHalfWrittenFileThatCannotBeUploadedStaysOnTheHost(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Workspace: "s3://bucket/data"})
		detach(f, a, "open file; put half; sleep 1000")
		f.Bucket.RefuseWrites.Store(true)
		f.Contains(errorOf(a.Stop(ctx, "box")).Error(), "is stopped, but", "open in /workspace", `on host "a"`, "unpublished/box-")
		wantUnpublished(f, a, "half\n")
	})
}
