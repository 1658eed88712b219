package api

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"wsfs/client"
)

// useCheckpoints is the part of TestEveryRoute for these routes.
func useCheckpoints(c *cluster, n *node) {
	n.sh("write note before")
	made := must(n.CreateCheckpoint(ctx, "box", client.CheckpointSpec{Name: "ready"}))
	c.Equal([]any{made.Kind, made.Cold, made.Sandbox}, []any{client.KindUser, false, "box"})
	c.Equal(must(n.Checkpoint(ctx, "ready")), made)

	n.sh("write note after")
	box := must(n.Rollback(ctx, "box", client.RollbackSpec{Checkpoint: "ready"}))
	c.Equal([]any{box.State, box.Host, box.LastCheckpoint, n.sh("cat note")}, []any{client.Running, "a", "ready", "before\n"})
	c.Check(n.RemoveCheckpoint(ctx, "ready"))
	left := must(n.Checkpoints(ctx, client.CheckpointFilter{Sandbox: "box"}))
	c.Equal([]any{len(left), left[0].Kind}, []any{1, client.KindReplaced})
	c.Contains(fmt.Sprint(box.Notices), left[0].Name)
}

func (n *node) checkpoint(sandbox, name string) client.Checkpoint {
	return must(n.CreateCheckpoint(ctx, sandbox, client.CheckpointSpec{Name: name}))
}

func TestCheckpointsAreListedByLabelAndSandbox(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		must(a.Create(ctx, client.Spec{Name: "other"}))
		c.Equal(must(a.CreateCheckpoint(ctx, "box", client.CheckpointSpec{Name: "a", Cold: true, Labels: labels})).Cold, true)
		a.checkpoint("box", "b")
		must(a.CreateCheckpoint(ctx, "other", client.CheckpointSpec{Name: "c", Labels: labels}))
		names := func(sandbox string, labels ...string) []string {
			list := must(a.Checkpoints(ctx, client.CheckpointFilter{Sandbox: sandbox, Labels: labels}))
			return convert(list, func(c client.Checkpoint) string { return c.Name })
		}
		c.Equal(names("box"), []string{"a", "b"})
		c.Equal(names("", "team"), []string{"a", "c"})
		c.Equal(names("other", "team=red"), []string{"c"})
		c.Equal(a.call("GET /v1/checkpoints?sandbox=none", ""), answer{http.StatusOK, "[]\n"})

		c.Pass(time.Minute)
		template := names("")[3]
		c.Equal(must(a.Checkpoint(ctx, template)).Kind, client.KindTemplate)
		c.Check(a.RemoveCheckpoint(ctx, template))
		c.Equal(names(""), []string{"a", "b", "c"})
	})
}

func TestACopyInheritsWhatIsNotGiven(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		source := must(a.Create(ctx, client.Spec{
			Name: "box", MemoryMiB: 256, CPUs: 2, DiskBytes: 1 << 30, Egress: []string{"a.test"}, Labels: labels,
			Mounts:   []client.Mount{{Source: "s3://bucket/data", Path: "/data", ReadOnly: true}},
			Lifetime: client.Lifetime{TTLSeconds: 7200, CheckpointEverySeconds: 3600, Recover: true},
		}))
		machine := func(s client.Sandbox) []any { return []any{s.Image, s.MemoryMiB, s.CPUs, s.DiskBytes, s.Mounts} }
		settings := func(s client.Sandbox) []any { return []any{s.Egress, s.Labels, s.Lifetime} }
		a.checkpoint("box", "ready")

		made := must(a.Create(ctx, client.Spec{Name: "new", From: "ready"}))
		c.Equal([]any{made.From, machine(made), settings(made)}, []any{"ready", machine(source), settings(client.Sandbox{})})
		fork := must(a.ForkSandbox(ctx, "box", client.ForkSpec{Name: "same"}))
		c.Equal([]any{machine(fork), settings(fork)}, []any{machine(source), settings(source)})

		other := client.ForkSpec{Name: "other", CPUs: 1, Egress: []string{}, Mounts: []client.Mount{}, LocalDisk: true}
		c.wantError(errorOf(a.ForkSandbox(ctx, "box", other)), 400, client.CodeInvalid, "--cold")
		other.Cold = true
		fork = must(a.ForkSandbox(ctx, "box", other))
		c.Equal([]any{fork.MemoryMiB, fork.CPUs, len(fork.Egress), len(fork.Mounts), fork.LocalDisk}, []any{256, 1, 0, 0, true})
	})
}

func TestCheckpointCallsAreAuditedAtTheHolderAndShowNoValues(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		must(a.Create(ctx, client.Spec{Name: "box", Labels: labels, Env: map[string]string{"KEY": "hunter2"}}))
		var said []string
		for _, step := range []struct {
			request, body           string
			status                  int
			at                      *node
			action, outcome, target string
			labels                  map[string]string
		}{
			{"POST /v1/sandboxes/box/checkpoints", `{"name": "ready"}`, 201, a, "create-checkpoint", "ok", "ready", labels},
			{"POST /v1/sandboxes/box/rollback", `{"checkpoint": "ready"}`, 200, a, "rollback-sandbox", "ok", "ready", labels},
			{"GET /v1/checkpoints", "", 200, b, "list-checkpoints", "ok", "", nil},
			{"GET /v1/checkpoints/ready", "", 200, b, "get-checkpoint", "ok", "ready", nil},
			{"POST /v1/sandboxes", `{"name": "new", "from": "ready"}`, 400, b, "create-sandbox", "failed invalid_argument", "checkpoint ready", nil},
			{"POST /v1/sandboxes", `{"name": "new", "from": "ready", "env": {"KEY": "hunter2"}}`, 201, b, "create-sandbox", "ok", "checkpoint ready", nil},
			{"DELETE /v1/checkpoints/ready", "", 204, b, "remove-checkpoint", "ok", "ready", nil},
		} {
			reply := b.call(step.request, step.body)
			c.want(reply, step.status)
			entry := step.at.wantAudited(step.action, step.outcome, step.labels)
			c.Equal([]string{entry.Target, entry.Workspace}, []string{step.target, ""})
			said = append(said, reply.body, fmt.Sprint(entry))
		}
		c.Equal(len(b.daemon.Audited("")), 5)
		c.Contains(said[0], `"env_names":["KEY"]`)
		c.Equal(slices.DeleteFunc(said, func(text string) bool { return !strings.Contains(text, "hunter2") }), []string{})
	})
}

func TestCheckpointErrors(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		must(a.Create(ctx, client.Spec{Name: "other"}))
		a.checkpoint("box", "ready")
		for _, bad := range []struct {
			request, body string
			status        int
			says          string
		}{
			{"POST /v1/sandboxes/box/checkpoints", `{"name": "ready"}`, 409, "checkpoint ready exists"},
			{"POST /v1/sandboxes/box/checkpoints", `{"name": "a/b"}`, 400, "checkpoint"},
			{"POST /v1/sandboxes/box/checkpoints", `{}`, 400, "name"},
			{"POST /v1/sandboxes/box/checkpoints", `{"name": "new", "kind": "step"}`, 400, "body.kind: unexpected property"},
			{"POST /v1/sandboxes/box/checkpoints", `{"name": "new", "cold": true, "config": {}}`, 400, "config"},
			{"POST /v1/sandboxes/none/checkpoints", `{"name": "new"}`, 404, "no sandbox none"},
			{"GET /v1/checkpoints/none", "", 404, "no checkpoint none"},
			{"GET /v1/checkpoints/a%2Fb", "", 400, "checkpoint"},
			{"DELETE /v1/checkpoints/none", "", 404, "no checkpoint none"},
			{"POST /v1/sandboxes/box/rollback", `{"checkpoint": "none"}`, 404, "no checkpoint none"},
			{"POST /v1/sandboxes/box/rollback", `{"checkpoint": ""}`, 400, "checkpoint"},
			{"POST /v1/sandboxes/other/rollback", `{"checkpoint": "ready"}`, 400, "another sandbox"},
			{"POST /v1/sandboxes", `{"name": "new", "from": "none"}`, 404, "no checkpoint none"},
			{"POST /v1/sandboxes", `{"name": "new", "from": "ready", "memory_mib": 256}`, 400, "--cold"},
			{"POST /v1/sandboxes", `{"name": "new", "recover": true}`, 400, "--checkpoint-every"},
			{"POST /v1/sandboxes/box/fork", `{"name": "new", "from": "ready"}`, 400, "create --from"},
		} {
			c.want(a.call(bad.request, bad.body), bad.status, bad.says)
		}
		c.Equal([]int{len(must(a.Sandboxes(ctx))), len(must(a.Checkpoints(ctx, client.CheckpointFilter{Sandbox: "box"})))}, []int{2, 1})
	})
}

func TestCheckpointsStayInTheirNamespace(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "")
		red, blue := a.withKey("red"), a.withKey("blue")
		must(red.Create(ctx, client.Spec{Name: "box"}))
		must(red.CreateCheckpoint(ctx, "box", client.CheckpointSpec{Name: "ready"}))
		c.wantError(errorOf(a.Checkpoint(ctx, "ready")), 401, client.CodeUnauthorized)
		c.wantError(errorOf(blue.Create(ctx, client.Spec{Name: "new", From: "ready"})), 404, client.CodeNotFound)
		c.wantError(blue.RemoveCheckpoint(ctx, "ready"), 404, client.CodeNotFound)
		c.Equal(len(must(blue.Checkpoints(ctx, client.CheckpointFilter{}))), 0)
	})
}

func TestADrainedDaemonStartsNothingFromACheckpoint(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		a.sh("write note before")
		a.checkpoint("box", "ready")
		a.sh("write note after")

		must(b.Drain(ctx))
		c.wantError(errorOf(b.Create(ctx, client.Spec{Name: "new", From: "ready"})), 503, client.CodeUnavailable, "drained")
		c.Equal(must(b.Rollback(ctx, "box", client.RollbackSpec{Checkpoint: "ready"})).Host, "a")
		c.Check(b.Undrain(ctx))

		// The holder is drained while the call is on its way. The sandbox must still go on elsewhere.
		a.sh("write note after")
		a.beforeNextCall(func() { must(a.daemon.Drain()) })
		must(b.Rollback(ctx, "box", client.RollbackSpec{Checkpoint: "ready"}))
		c.Equal([]string{b.sh("cat note"), must(b.Sandbox(ctx, "box")).Host}, []string{"before\n", "b"})
	})
}

func TestAOneShotStoresNoDisk(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		oneShot := async(func() error { return a.call("POST /a2a/v1/run_shell", `{"script": "sleep 60"}`).err() })
		c.Pass(30 * time.Second)
		c.Equal(must(a.Sandboxes(ctx))[0].LocalDisk, true)
		c.Check(oneShot())
	})
}
