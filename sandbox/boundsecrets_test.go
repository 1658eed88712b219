package sandbox_test

import (
	"strings"
	"testing"

	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/internal/inject"
	"wsfs/sandbox/model"
)

// withBoundSecret starts a daemon whose operator has bound the secret TOKEN to a host.
func withBoundSecret(f *fleet.Fleet, host string, keys ...string) *fleet.Daemon {
	d := f.NewDaemon(host)
	d.Options.Policy = f.Policy("secrets: {TOKEN: {file: " + f.File("hush-hush") + ", hosts: [api.test]}}").Namespace("default")
	for _, key := range keys {
		d.Options.SecretKeys = append(d.Options.SecretKeys, strings.Repeat(key, 32))
	}
	return d.Serve()
}

// authorityOf tells apart the authorities that the jobs of sandboxes are given.
func authorityOf(d *fleet.Daemon, name string) string {
	return strings.TrimSpace(shIn(d.Jobs(name), "echo $SSL_CERT_FILE"))
}

func TestAnAuthorityGoesWithTheMemory(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b, token := withBoundSecret(f, "a", "k"), withBoundSecret(f, "b", "k"), []string{"TOKEN"}
		create(a, model.Spec{Secrets: token})
		f.Equal(sh(a, "echo $TOKEN"), inject.Placeholder("TOKEN")+"\n")
		first := authorityOf(a, "box")
		f.Contains(first, "bundle")
		record, _, err := f.Objects.Get(ctx, a.Store.Key("sandboxes/box"), objstore.Range{})
		f.Contains(string(must(record, err)), `"authority"`)
		f.Equal(strings.Contains(string(record), "PRIVATE") || strings.Contains(string(record), "LS0tLS1CRUdJTi"), false) // PEM in base64

		must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "warm"}))
		must(a.Checkpoints().Create(ctx, "box", model.CheckpointSpec{Name: "cold", Cold: true}))
		must(a.Fork(ctx, "box", model.Spec{Name: "warm-fork"}))
		must(a.Fork(ctx, "box", model.Spec{Name: "cold-fork", Cold: true}))
		create(a, model.Spec{Name: "from-warm", From: "warm", Secrets: token})
		create(a, model.Spec{Name: "from-cold", From: "cold", Secrets: token})
		create(a, model.Spec{Name: "other", Secrets: token})
		for name, shares := range map[string]bool{"warm-fork": true, "from-warm": true, "cold-fork": false, "from-cold": false, "other": false} {
			f.Equal([]any{name, authorityOf(a, name) == first}, []any{name, shares})
		}
		create(a, model.Spec{Name: "plain", From: "cold"})
		f.Equal(authorityOf(a, "plain"), "")

		must(a.Pause(ctx, "box"))
		must(b.Resume(ctx, "box"))
		f.Equal(authorityOf(b, "box"), first)
		b = b.Die().Serve()
		f.Equal(authorityOf(b, "box"), first)
		must(b.Stop(ctx, "box"))
		must(b.Start(ctx, "box"))
		f.Equal(authorityOf(b, "box"), first)

		// A copy gets its own at a boot, and the shared one again with the checkpoint's memory.
		must(a.Stop(ctx, "from-warm"))
		must(a.Start(ctx, "from-warm"))
		f.Equal(authorityOf(a, "from-warm") == first, false)
		must(a.Rollback(ctx, "from-warm", "warm", model.RollbackOptions{}))
		f.Equal(authorityOf(a, "from-warm"), first)
	})
}

func TestAnAuthorityFollowsTheKeysAndStrandsNothing(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		d := withBoundSecret(f, "old", "o")
		create(d, model.Spec{Secrets: []string{"TOKEN"}})
		first := authorityOf(d, "box")
		moveTo := func(next *fleet.Daemon) model.Sandbox {
			must(d.Pause(ctx, "box"))
			d = next
			return must(d.Resume(ctx, "box"))
		}
		moveTo(withBoundSecret(f, "both", "n", "o"))
		f.Equal(authorityOf(d, "box"), first)
		moveTo(withBoundSecret(f, "new", "n"))
		f.Equal(authorityOf(d, "box"), first)

		wantNotice(f, moveTo(withBoundSecret(f, "none")).Notices, "certificate authority", "which this daemon lacks", "restart")
		second := authorityOf(d, "box")
		f.Equal([]bool{second == first, second == authorityOf(d, "box")}, []bool{false, true})
	})
}

func TestASecretThatGetsHostsLater(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		must(a.Secrets().Set(ctx, model.SecretSpec{Name: "TOKEN", Value: "first"}))
		create(a, model.Spec{Secrets: []string{"TOKEN"}})
		a.Host.Refuse(string(proto.OpTrust), proto.UnknownCall(string(proto.OpTrust))) // as the released agent does
		f.Equal(sh(a, "echo $TOKEN$SSL_CERT_FILE"), "first\n")
		detach(f, a, "sleep 1000")

		must(a.Secrets().Set(ctx, model.SecretSpec{Name: "TOKEN", Value: "second", Hosts: []string{"api.test"}}))
		_, err := execute(a.Jobs("box"), model.Command{Script: ":"})
		f.Contains(err.Error(), "stop and start")
		a.Host.SetHook(nil)
		f.Equal(sh(a, "echo $TOKEN"), inject.Placeholder("TOKEN")+"\n")
		wantNotice(f, must(a.Get(ctx, "box")).Notices, "jobs that began before")
	})
}
