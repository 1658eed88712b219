package sandbox_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/model"
)

var oldKey, newKey = strings.Repeat("old", 11), strings.Repeat("new", 11)

func startWithKeys(f *fleet.Fleet, host string, keys ...string) *fleet.Daemon {
	d := f.NewDaemon(host)
	d.Options.SecretKeys = keys
	return d.Serve()
}

func setSecret(d *fleet.Daemon, name, value string, hosts ...string) model.Secret {
	return must(d.Secrets().Set(ctx, model.SecretSpec{Name: name, Value: value, Hosts: hosts}))
}

func jobError(d *fleet.Daemon, box string) error {
	return errorOf(execute(d.Jobs(box), model.Command{Script: ":"}))
}

// storedUnder returns the objects in some of the namespace's folders, joined.
func storedUnder(f *fleet.Fleet, d *fleet.Daemon, folders ...string) (all string) {
	for _, folder := range folders {
		for _, object := range must(f.Objects.List(ctx, d.Store.Key(folder))) {
			data, _, err := f.Objects.Get(ctx, object.Key, objstore.Range{})
			all += string(must(data, err))
		}
	}
	return all
}

func TestASecretOfTheNamespaceReachesJobsOnEveryDaemon(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := startWithKeys(f, "a", oldKey), startWithKeys(f, "b", oldKey)
		wantError(f, errorOf(tryCreate(a, model.Spec{Secrets: []string{"TOKEN"}})), errcode.Forbidden, "snapd secret set")
		f.Equal(setSecret(b, "TOKEN", "first-value").Notices, []string(nil))
		setSecret(b, "BOUND", "bound-value", "a.test")
		create(a, model.Spec{Secrets: []string{"TOKEN"}})
		f.Equal(sh(a, "echo $TOKEN"), "first-value\n")
		setSecret(b, "TOKEN", "second-value")
		f.Equal(sh(a, "echo $TOKEN"), "second-value\n")

		create(a, model.Spec{Name: "bound", Secrets: []string{"BOUND"}})
		f.Equal(strings.Contains(shIn(a.Jobs("bound"), "echo $BOUND"), "-value"), false)
		f.Pass(eventDelay)
		f.Equal(strings.Contains(storedUnder(f, a, "secrets/", "sandboxes/", "events/"), "-value"), false)

		wantNotice(f, must(b.Secrets().Remove(ctx, "TOKEN")), "start no job", ": box")
		wantError(f, jobError(a, "box"), errcode.Forbidden, "TOKEN was removed")
		must(a.Pause(ctx, "box"))
		must(b.Resume(ctx, "box"))
		setSecret(a, "TOKEN", "third-value")
		f.Equal(sh(b, "echo $TOKEN"), "third-value\n")
	})
}

func TestALostKeyStrandsNoSandbox(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := startWithKeys(f, "a", oldKey), f.Start("b")
		id := setSecret(a, "TOKEN", "secret-value").KeyID
		spec := model.Spec{Secrets: []string{"TOKEN"}, Env: map[string]string{"VAR": "env-value"}}
		create(a, spec)
		checkpoint(a, model.CheckpointSpec{Name: "warm"})
		must(a.Pause(ctx, "box"))
		f.Equal(strings.Contains(storedUnder(f, a, "sandboxes/", "checkpoints/"), "-value"), false)

		f.Contains(must(b.Secrets().List(ctx))[0].Problem, id)
		wantError(f, errorOf(tryCreate(b, model.Spec{Name: "new", Secrets: spec.Secrets})), errcode.Unavailable, "secret TOKEN", id)
		f.Equal(must(b.Resume(ctx, "box")).EnvNames, []string{"VAR"})
		wantError(f, jobError(b, "box"), errcode.Unavailable, "secret TOKEN", id)
		replaced := model.Command{Script: "echo $TOKEN $VAR", Env: map[string]string{"TOKEN": "1", "VAR": "2"}}
		f.Equal(must(execute(b.Jobs("box"), replaced)).stdout, "1 2\n")
		must(b.Rollback(ctx, "box", "warm", model.RollbackOptions{}))
		must(b.Fork(ctx, "box", model.Spec{Name: "fork"}))
		spec.Name, spec.From = "from", "warm"
		create(b, spec)
		must(b.Stop(ctx, "box"))
		must(b.Start(ctx, "box"))

		// A daemon with the key finds the values as they were.
		must(b.Pause(ctx, "fork"))
		must(a.Resume(ctx, "fork"))
		f.Equal(shIn(a.Jobs("fork"), "echo $TOKEN $VAR"), "secret-value env-value\n")

		wantNotice(f, setSecret(b, "TOKEN", "again").Notices, filepath.Join(b.StateDir, "secret-key"), "host b")
		f.Equal(shIn(b.Jobs("from"), "echo $TOKEN $VAR"), "again env-value\n")
		wantError(f, jobError(b, "box"), errcode.Unavailable, `variable "VAR"`, id)
		must(b.Fork(ctx, "box", model.Spec{Name: "reset", Env: map[string]string{"VAR": "reset"}}))
		f.Equal(shIn(b.Jobs("reset"), "echo $VAR"), "reset\n")

		// An update keeps what it cannot read, and can drop it.
		update(b, model.Update{Labels: model.MapChange{Set: map[string]string{"new": "1"}}, Env: model.MapChange{Set: map[string]string{"NEW": "1"}}})
		wantError(f, jobError(b, "box"), errcode.Unavailable, `variable "VAR"`, id)
		must(b.Pause(ctx, "box"))
		update(b, model.Update{Secrets: model.ListChange{Remove: []string{"TOKEN"}}})
		must(a.Resume(ctx, "box"))
		f.Equal(sh(a, "echo $TOKEN$VAR$NEW"), "env-value1\n")
		must(a.Pause(ctx, "box"))
		must(b.Resume(ctx, "box"))
		update(b, model.Update{Env: model.MapChange{Remove: []string{"VAR", "NEW"}}})
		f.Check(jobError(b, "box"))
		must(a.Update(ctx, "fork", model.Update{Secrets: model.ListChange{Remove: []string{"TOKEN"}}})) // b's key has it now
		f.Check(jobError(a, "fork"))
		f.Check(errorOf(b.Delete(ctx, "box", model.DeleteOptions{})))
	})
}

func TestWithdrawnSecretsAreDroppedOneByOneAndNoneStandsIn(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, file := f.NewDaemon("a"), f.File("operator's")
		a.Options.Policy = f.Policy(fmt.Sprintf("secrets: {A: {file: %s}, B: {file: %[1]s}, C: {file: %[1]s}}", file)).Namespace("default")
		create(a.Serve(), model.Spec{Secrets: []string{"A", "B", "C"}})
		a.SetPolicy(f.Policy("audit_log: none").Namespace("default"))
		setSecret(a, "C", "own")
		for _, name := range []string{"A", "B"} {
			update(a, model.Update{Secrets: model.ListChange{Remove: []string{name}}})
		}
		wantError(f, jobError(a, "box"), errcode.Forbidden, `"C"`)
		wantError(f, errorOf(a.Fork(ctx, "box", model.Spec{Name: "fork"})), errcode.Forbidden, `"C"`)
		update(a, model.Update{Secrets: model.ListChange{Remove: []string{"C"}}})
		update(a, model.Update{Secrets: model.ListChange{Add: []string{"C"}}})
		f.Equal(sh(a, "echo $C"), "own\n")
	})
}

func TestVariablesMoveToTheFirstSecretKeyWhenTheirSandboxComesUp(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		plain := f.Start("plain")
		create(plain, model.Spec{Env: map[string]string{"VAR": "env-value", "EMPTY": ""}})
		must(plain.Pause(ctx, "box"))
		f.Contains(storedUnder(f, plain, recordKey), "env-value")
		f.Equal(os.IsNotExist(errorOf(os.Stat(filepath.Join(plain.StateDir, "secret-key")))), true)
		for i, keys := range []string{oldKey, newKey + "\r\n" + oldKey, newKey} {
			d := f.NewDaemon(fmt.Sprint("host", i))
			d.Options.Policy = f.Policy(fmt.Sprintf("secret_keys: {file: %q}", f.File(keys))).Namespace("default")
			must(d.Serve().Resume(ctx, "box"))
			f.Equal(sh(d, "echo $VAR"), "env-value\n")
			must(d.Pause(ctx, "box"))
			f.Equal(strings.Contains(storedUnder(f, d, recordKey), "env-value"), false)
		}
	})
}

func TestARotatedSecretStaysHiddenUnderAnotherDaemon(t *testing.T) {
	for name, move := range map[string]func(*fleet.Fleet, *fleet.Daemon) *fleet.Daemon{
		"after a restart": func(_ *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon { return a.Die().Serve() },
		"on a host without the key": func(f *fleet.Fleet, a *fleet.Daemon) *fleet.Daemon {
			b := f.NewDaemon("b").WithAudit()
			b.Options.Policy = a.Options.Policy
			must(a.Pause(ctx, "box"))
			must(b.Serve().Resume(ctx, "box"))
			return b
		},
	} {
		t.Run(name, func(t *testing.T) {
			fleet.Run(t, func(f *fleet.Fleet) {
				a, file := f.NewDaemon("a").WithAudit(), f.File("Hunter1")
				a.Options.Policy = f.Policy("secrets: {GRANTED: {file: " + file + "}}").Namespace("default")
				hydrate(f, a.Serve(), "work", files{"kept/file": ""})
				setSecret(a, "OWN", "Hunter2")
				create(a, model.Spec{Workspace: "work", Secrets: []string{"GRANTED", "OWN"}, ReadOnlyPaths: []string{"kept"}})
				detach(f, a, "sleep 100; echo $GRANTED $OWN; write kept/Hunter1-Hunter2 1")
				detach(f, a, "sleep 100; connect Hunter2.test 80")
				f.Check(os.WriteFile(file, []byte("rotated"), 0o600))
				setSecret(a, "OWN", "rotated")

				d := move(f, a)
				f.Pass(lease*4 + eventDelay)
				must(d.Pause(ctx, "box"))
				told := fmt.Sprint(storedUnder(f, d, "events/"), d.Audited(""), logOf(d.Jobs("box"), model.LogOptions{}))
				f.Contains(told, "***.test", "kept/***-***", "******* *******")
				f.Equal(strings.Contains(strings.ToLower(told), "hunter"), false)
			})
		})
	}
}

func TestThePrintsOfSecretsAreStoredOnlyBesideMemory(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a := startWithKeys(f, "a", oldKey)
		setSecret(a, "TOKEN", "weak")
		box := create(a, model.Spec{Secrets: []string{"TOKEN"}})
		hasPrints := func() bool {
			tree := must(a.Store.Read(ctx, volume.Spec{Workspace: volume.InternalName("vm", box.ID)}))
			defer tree.Close()
			list, _, err := saved.ReadFile(ctx, vfs.New(tree), "jobs")
			return bytes.Contains(must(list, err), []byte(`"salt"`))
		}
		sh(a, ":")
		must(a.Pause(ctx, "box"))
		f.Equal(hasPrints(), true)
		for _, end := range []func(){
			func() { must(a.Stop(ctx, "box")) }, // while it is paused
			func() { must(a.Stop(ctx, "box")) },
			func() { a = a.LosePower().Serve(); f.Pass(lease) },
		} {
			end()
			f.Equal(hasPrints(), false)
			must(a.Start(ctx, "box"))
			sh(a, ":")
		}
	})
}
