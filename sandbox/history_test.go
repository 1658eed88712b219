package sandbox_test

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// tryDiff returns the changes, as in "added a, removed b", apart from the times of directories.
func tryDiff(d *fleet.Daemon, name string, opts sandbox.DiffOptions) (string, error) {
	var changes []string
	err := d.History(name).Diff(ctx, opts, func(c snapshot.Change) error {
		if c.Type != "directory" || c.Kind != "modified" {
			changes = append(changes, c.Kind+" "+c.Path)
		}
		return nil
	})
	return strings.Join(changes, ", "), err
}

func changesOf(d *fleet.Daemon, name string) string {
	return must(tryDiff(d, name, sandbox.DiffOptions{}))
}

// historyOf returns the names of a sandbox's snapshots, or their kinds if the names were generated.
func historyOf(d *fleet.Daemon, name string, paths ...string) string {
	var names []string
	for _, s := range must(d.History(name).Log(ctx, paths...)) {
		if strings.Contains(s.Name, "-") {
			s.Name = s.Kind
		}
		names = append(names, s.Name)
	}
	return strings.Join(names, " ")
}

func restore(d *fleet.Daemon, name, snapshot string, paths ...string) (kept string, err error) {
	restored, err := d.History(name).Restore(ctx, sandbox.RestoreOptions{Snapshot: snapshot, Paths: paths})
	return restored.Kept, err
}

func TestAPrivateWorkspaceHasAHistoryInEveryState(t *testing.T) {
	inBothModes(t, func(f *fleet.Fleet, mode model.WorkspaceMode) {
		a, b := f.Start("a"), f.Start("b")
		id := create(a, model.Spec{WorkspaceMode: mode}).ID
		f.Equal(changesOf(a, "box"), "")
		// An empty beginning needs nothing stored.
		f.Equal(must(a.Store.LiveHead(ctx, volume.InternalName(volume.PrivatePurpose, id))).Snapshots.IsZero(), true)
		sh(a, "write one 1")
		taken := must(a.History("box").Snapshot(ctx, "running", map[string]string{"k": "v"}))
		f.Equal([]any{taken.Workspace, taken.Name, taken.Labels["k"]}, []any{"", "running", "v"})
		f.Pass(time.Second)
		sh(a, "write two 2")
		f.Equal(changesOf(a, "box"), "added one, added two")
		f.Equal(must(tryDiff(a, "box", sandbox.DiffOptions{From: "running"})), "added two")
		f.Equal(historyOf(a, "box", "/workspace/one"), "running")
		f.Equal(historyOf(b, "box"), "created running")
		for _, err := range []error{errorOf(tryDiff(b, "box", sandbox.DiffOptions{})), errorOf(restore(b, "box", "running")), b.History("box").Sync(ctx)} {
			_, forwardable := errors.AsType[*model.HeldElsewhereError](err)
			f.Equal(forwardable, true)
		}
		kept := must(restore(a, "box", sandbox.Created))
		f.Equal(sh(a, "ls"), "")

		must(a.Pause(ctx, "box"))
		must(restore(b, "box", kept))
		must(b.History("box").Snapshot(ctx, "paused", nil))
		f.Equal(changesOf(a, "box"), "added one, added two")
		wantState(f, a, model.Paused)
		must(b.Resume(ctx, "box"))
		f.Equal(sh(b, "cat one two"), "1\n2\n")

		must(b.Stop(ctx, "box"))
		must(restore(a, "box", "running"))
		f.Check(a.History("box").RemoveSnapshot(ctx, "paused"))
		f.Equal(historyOf(b, "box"), "created running replaced replaced replaced")
		wantState(f, a, model.Stopped)
		must(a.Start(ctx, "box"))
		f.Equal([]string{sh(a, "ls"), changesOf(a, "box")}, []string{"one\n", "added one"})

		must(a.Delete(ctx, "box", model.DeleteOptions{}))
		f.Equal([]int{countInternal(a, "private"), len(workspaceNames(a))}, []int{0, 0})
	})
}

func TestMergeAForkIntoItsSource(t *testing.T) {
	inBothModes(t, func(f *fleet.Fleet, mode model.WorkspaceMode) {
		a, b := f.Start("a"), f.Start("b")
		merge := func(d *fleet.Daemon, opts snapshot.MergeOptions) (snapshot.Merged, error) {
			return d.History("box").Merge(ctx, "fork", opts)
		}
		create(a, model.Spec{WorkspaceMode: mode})
		sh(a, "write shared 0")
		must(a.Fork(ctx, "box", model.Spec{Name: "fork"}))
		must(restore(a, "fork", sandbox.Created)) // which must keep its ancestor
		shIn(a.Jobs("fork"), "write shared fork; write theirs 1")
		sh(a, "write shared box; write ours 1")
		conflicted, err := merge(a, snapshot.MergeOptions{})
		f.Equal([]any{errors.Is(err, snapshot.ErrMergeConflict), conflicted.Conflicts.First[0].Path}, []any{true, "shared"})
		f.Equal(must(merge(a, snapshot.MergeOptions{Paths: []string{"/workspace/theirs"}, DryRun: true})).Added.Count, int64(1))
		f.Equal(sh(a, "ls"), "ours\nshared\n")
		kept := must(merge(a, snapshot.MergeOptions{Prefer: "from"})).Kept
		f.Equal(sh(a, "cat ours shared theirs"), "1\nfork\n1\n")
		must(restore(a, "box", kept))
		f.Equal(sh(a, "ls; cat shared"), "ours\nshared\nbox\n")

		// Without WithPeers, a fork that runs elsewhere is not read from the store.
		must(a.Pause(ctx, "box"))
		wantError(f, errorOf(merge(b, snapshot.MergeOptions{})), errcode.Busy, "sandbox fork is running")
		must(a.Stop(ctx, "fork"))
		must(merge(b, snapshot.MergeOptions{Prefer: "into", Base: "fork@created"}))
		must(restore(b, "box", sandbox.Created, "/workspace/ours"))
		must(a.Delete(ctx, "fork", model.DeleteOptions{}))
		collect(f, a)
		wantState(f, a, model.Paused)
		must(b.Resume(ctx, "box"))
		f.Equal(sh(b, "ls; cat shared theirs"), "shared\ntheirs\nbox\n1\n")
	})
}

func TestAnEmptyBeginningCanBeTheBaseOfAMerge(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		for _, name := range []string{"box", "unrelated"} {
			create(a, model.Spec{Name: name})
			shIn(a.Jobs(name), "mkdir dir; write dir/"+name+" 1")
		}
		for _, dryRun := range []bool{true, false} {
			must(a.History("box").Merge(ctx, "unrelated", snapshot.MergeOptions{Base: "box@created", DryRun: dryRun}))
		}
		f.Equal(sh(a, "ls dir"), "box\nunrelated\n")
		f.Equal(must(tryDiff(a, "box", sandbox.DiffOptions{To: "box@created"})), "removed dir, removed dir/box, removed dir/unrelated")
	})
}

func TestAMergeIntoASandboxKeepsToTheQuota(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.WorkspaceQuota = 1 << 20
		create(a.Serve(), model.Spec{})
		must(a.Fork(ctx, "box", model.Spec{Name: "fork"}))
		for _, name := range []string{"box", "fork"} {
			must(a.Files(name, "").Write(ctx, name, strings.NewReader(strings.Repeat("x", 600<<10)), model.WriteFileOptions{}))
		}
		for range 2 { // running, and then paused
			wantError(f, errorOf(a.History("box").Merge(ctx, "fork", snapshot.MergeOptions{})), errcode.NoSpace, "quota")
			must(a.Pause(ctx, "box"))
		}
		f.Equal(changesOf(a, "box"), "added box")
	})
}

func TestASandboxRemembersWhatItBeganWith(t *testing.T) {
	fork := func(d *fleet.Daemon, spec model.Spec) { must(d.Fork(ctx, "source", spec)) }
	for name, makeBox := range map[string]func(*fleet.Daemon){
		"a named workspace": func(d *fleet.Daemon) {
			must(d.Stop(ctx, "source"))
			create(d, model.Spec{Workspace: "work"})
		},
		"a snapshot": func(d *fleet.Daemon) {
			must(d.History("source").Snapshot(ctx, "s", nil))
			create(d, model.Spec{Workspace: "work@s"})
			must(0, d.History("source").RemoveSnapshot(ctx, "s"))
		},
		"a fork":      func(d *fleet.Daemon) { fork(d, model.Spec{Name: "box"}) },
		"a cold fork": func(d *fleet.Daemon) { fork(d, model.Spec{Name: "box", Cold: true, Workspace: "branch"}) },
		"a fork that has yet to boot": func(d *fleet.Daemon) {
			must(d.Pause(ctx, "source"))
			fork(d, model.Spec{Name: "box", Cold: true})
			must(restore(d, "box", sandbox.Created))
			must(d.Start(ctx, "box"))
		},
		"a checkpoint": func(d *fleet.Daemon) {
			must(d.Checkpoints().Create(ctx, "source", model.CheckpointSpec{Name: "base"}))
			create(d, model.Spec{From: "base"})
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a := f.Start("a")
				create(a, model.Spec{Name: "source", Workspace: "work"})
				shIn(a.Jobs("source"), "write old 1; write gone 1")
				makeBox(a)
				f.Equal(changesOf(a, "box"), "")
				sh(a, "write old 2; rm gone")
				must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "middle"}))
				sh(a, "write new 3")
				must(a.Stop(ctx, "box"))
				must(a.Start(ctx, "box"))
				f.Equal(changesOf(a, "box"), "removed gone, added new, modified old")
				must(a.Rollback(ctx, "box", "middle", model.RollbackOptions{}))
				collect(f, a)
				f.Equal(changesOf(a, "box"), "removed gone, modified old")
				must(restore(a, "box", sandbox.Created))
				f.Equal(sh(a, "cat old gone"), "1\n1\n")

				must(a.Delete(ctx, "box", model.DeleteOptions{}))
				for _, workspace := range workspaceNames(a) {
					for _, s := range snapshotsOf(a, workspace) {
						f.Equal(s.Kind == "created", false)
					}
				}
			})
		})
	}
}

func TestScheduledSnapshotsOfAPrivateWorkspaceSpareItsFirst(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.SnapshotEvery, a.Options.SnapshotKeep = time.Minute, 1
		a.Serve()
		create(a, model.Spec{Name: "source"})
		must(a.Fork(ctx, "source", model.Spec{Name: "box"}))
		for _, script := range []string{"write file 1", "write file 2"} {
			sh(a, script)
			f.Pass(time.Minute + time.Second)
		}
		f.Equal(historyOf(a, "box"), "created scheduled")
		got := followEvents(f, a, model.EventOptions{Sandbox: "box"})
		f.Check(got.stop())
		f.Equal(strings.Count(strings.Join(got.lines, "; "), "a box snapshot auto-"), 2)
	})
}

func TestHistoryLeavesAWorkspaceToItsNextHolder(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.GCGrace = time.Minute
		b := f.Start("b")
		hydrate(f, a.Serve(), "work", files{"file": "1"})
		create(a, model.Spec{Workspace: "work"})
		must(a.Stop(ctx, "box"))
		create(b, model.Spec{Name: "next", Workspace: "work"})
		shIn(b.Jobs("next"), "write mine 1")
		for _, d := range []*fleet.Daemon{a, b} {
			wantError(f, errorOf(restore(d, "box", sandbox.Created)), errcode.Busy, "sandbox next")
			wantError(f, errorOf(d.History("box").Snapshot(ctx, "s", nil)), errcode.Busy, "sandbox next")
		}
		f.Equal(changesOf(b, "next"), "added mine")

		// The snapshot of a removed sandbox goes once the workspace is free.
		must(a.Delete(ctx, "box", model.DeleteOptions{}))
		f.Equal(len(snapshotsOf(a, "work")), 2)
		must(b.Stop(ctx, "next"))
		f.Pass(5 * time.Minute)
		f.Equal(historyOf(a, "next"), "created")
	})
}

func TestHistoryErrorsNameSandboxes(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		hydrate(f, a, "work", files{"file": "1"})
		must(snapshot.Create(ctx, a.FS(), "work", "s", nil))
		create(a, model.Spec{})
		create(a, model.Spec{Name: "reader", Workspace: "work@s", ReadOnly: true})
		create(a, model.Spec{Name: "bucket", Workspace: "s3://bucket/data"})
		create(a, model.Spec{Name: "killed", WorkspaceMode: model.Bridge})
		must(a.Kill(ctx, "killed"))
		box := a.History("box")
		must(box.Snapshot(ctx, "s", nil))
		f.Equal([]string{changesOf(a, "reader"), historyOf(a, "reader")}, []string{"", "created"})
		for _, c := range []struct {
			err  error
			code errcode.Code
			text string
		}{
			{errorOf(box.Snapshot(ctx, "s", nil)), errcode.Exists, "snapshot box@s "},
			{errorOf(box.Snapshot(ctx, sandbox.Created, nil)), errcode.Invalid, "began with"},
			{errorOf(box.Snapshot(ctx, "s2", map[string]string{"k": "\xff"})), errcode.Invalid, "UTF-8"},
			{box.RemoveSnapshot(ctx, sandbox.Created), errcode.Invalid, "began with"},
			{box.RemoveSnapshot(ctx, "typo"), errcode.NotFound, "`snapd log box`"},
			{errorOf(restore(a, "box", "typo")), errcode.NotFound, "snapshot box@typo"},
			{errorOf(restore(a, "box", volume.EmptySnapshot)), errcode.Invalid, "snapshot name"},
			{errorOf(box.Log(ctx, "/etc/passwd")), errcode.Invalid, "outside /workspace"},
			{errorOf(tryDiff(a, "reader", sandbox.DiffOptions{To: "box@typo"})), errcode.NotFound, "snapshot box@typo"},
			{errorOf(tryDiff(a, "box", sandbox.DiffOptions{To: "nobody"})), errcode.NotFound, "no sandbox nobody"},
			{errorOf(tryDiff(a, "box", sandbox.DiffOptions{To: "killed"})), errcode.WrongState, "`snapd start killed`"},
			{errorOf(restore(a, "killed", sandbox.Created, ".")), errcode.WrongState, "`snapd start killed`"},
			{errorOf(restore(a, "reader", sandbox.Created)), errcode.Forbidden, "read-only"},
			{errorOf(a.History("reader").Merge(ctx, "box", snapshot.MergeOptions{})), errcode.Forbidden, "read-only"},
			{errorOf(box.Merge(ctx, "box", snapshot.MergeOptions{})), errcode.Invalid, "itself"},
			{errorOf(box.Merge(ctx, "killed@typo", snapshot.MergeOptions{})), errcode.NotFound, "snapshot killed@typo"},
			{errorOf(box.Merge(ctx, "reader", snapshot.MergeOptions{})), errcode.Invalid, "--base"},
			{errorOf(a.History("bucket").Log(ctx)), errcode.Invalid, "bucket mount"},
		} {
			wantError(f, c.err, c.code, c.text)
			f.Equal(strings.Contains(c.err.Error(), "_private"), false)
		}
	})
}

func TestWhatASandboxOfFormat1BeganWithIsNeverGuessed(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		hydrate(f, a, "work", files{"old": "1"})
		must(snapshot.Create(ctx, a.FS(), "work", "s", nil))
		f.Pass(time.Second)
		for name, workspace := range map[string]string{"private": "", "new": "new", "snapshot": "work@s", "existing": "work", "fork": ""} {
			create(a, model.Spec{Name: name, Workspace: workspace})
			shIn(a.Jobs(name), "write file 1")
			must(a.Stop(ctx, name))

			key, members := a.Store.Key("sandboxes/"+name), map[string]any{}
			data, _, err := f.Objects.Get(ctx, key, objstore.Range{})
			f.Check(errors.Join(err, json.Unmarshal(data, &members)))
			if delete(members, "initial"); name == "fork" {
				members["pinned_by"] = "0123456789abcdef"
			}
			must(f.Objects.Put(ctx, key, must(json.Marshal(members)), objstore.Condition{}))
		}
		for _, name := range []string{"private", "new", "snapshot"} {
			f.Equal(changesOf(a, name), "added file")
			kept := must(a.History(name).Restore(ctx, sandbox.RestoreOptions{Snapshot: sandbox.Created})).Kept
			f.Equal(changesOf(a, name), "")
			must(a.History(name).Restore(ctx, sandbox.RestoreOptions{Snapshot: kept}))
			f.Equal(changesOf(a, name), "added file")
		}
		f.Check(snapshot.Remove(ctx, a.FS(), "work@s"))
		for _, name := range []string{"snapshot", "existing", "fork"} {
			wantError(f, errorOf(tryDiff(a, name, sandbox.DiffOptions{})), errcode.NotFound, "an earlier release made sandbox "+name)
		}
		f.Equal(historyOf(a, "fork"), "")
	})
}
