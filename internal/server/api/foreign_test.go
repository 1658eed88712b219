package api

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv/fakevm"
)

// rpc makes a call of the microsandbox protocol. params is the members of a JSON object.
func (n *node) rpc(method, params string, header ...string) answer {
	return n.call("POST /api/v1/rpc", rpcBody(method, params), header...)
}

func rpcBody(method, params string) string {
	return `{"jsonrpc": "2.0", "id": 7, "method": "sandbox.` + method + `", "params": {` + params + `}}`
}

// hangUp makes a request, and hangs up after a second.
func (n *node) hangUp(request, body string) {
	brief, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_, err := n.send(brief, request, strings.NewReader(body))
	n.cluster.Equal(errors.Is(err, context.DeadlineExceeded), true)
	n.cluster.Pass(10 * time.Second)
}

func (n *node) a2a(request, body string) (result a2aResult) {
	n.cluster.Helper()
	got := n.call(request, body)
	n.cluster.want(got, 200)
	n.cluster.Check(json.Unmarshal([]byte(got.body), &result))
	return result
}

func TestA2ASandboxes(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		const exec = "POST /a2a/v1/sandboxes/box/exec"
		c.want(a.call("POST /a2a/v1/sandboxes", `{"name": "box", "bucket": "work", "labels": {"team": "red"}}`), 200, `"name":"box"`)
		c.want(b.call("GET /a2a/v1/sandboxes", ""), 200, `["box"]`)

		got := b.a2a(exec, `{"script": "write file 1; echo out; warn err; exit 3"}`)
		c.Equal([]any{got.Stdout, got.Stderr, got.ExitCode}, []any{"out\n", "err\n", 3})
		c.Equal(b.daemon.Workspace("work"), files{"file": "1\n"}) // the reply vouches for the writes
		a.wantAudited("a2a.exec", "ok", labels)
		for body, want := range map[string]int{`{"cmd": "missing"}`: 127, `{"cmd": "sleep", "args": ["9"], "timeout_seconds": 1}`: 124} {
			got := b.a2a(exec, body)
			c.Equal([]any{got.ExitCode, strings.HasPrefix(got.Stderr, "snapd: ")}, []any{want, true})
		}
		for body, message := range map[string]string{`{}`: "either cmd or script", `{"cmd": "id", "network": "none"}`: "unknown field", `{`: "not JSON"} {
			c.want(b.call(exec, body), 400, message)
		}

		must(a.Pause(ctx, "box"))
		c.Equal(b.a2a(exec, `{"cmd": "cat", "args": ["file"]}`).Stdout, "1\n")
		for range 2 {
			c.want(a.call("DELETE /a2a/v1/sandboxes/box", ""), 200, `"removed":"box"`)
		}
		b.wantAudited("a2a.delete", "ok", labels)
		c.want(a.call(exec, `{"cmd": "id"}`), 404)
	})
}

func TestA2AOneShotsTakeTurnsOnAWorkspaceAndLeaveNothing(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		var waits []func() error
		for range 3 {
			waits = append(waits, async(func() error {
				return a.call("POST /a2a/v1/run_shell", `{"bucket": "work", "script": "append log in; sleep 1; append log out"}`).err()
			}))
		}
		for _, wait := range waits {
			c.Check(wait())
		}
		c.Equal(a.daemon.Workspace("work"), files{"log": strings.Repeat("in\nout\n", 3)})
		got := a.a2a("POST /a2a/v1/run_python", `{"code": "print(1)"}`)
		c.Equal(got.ExitCode, 127) // the fake has no such program
		c.Contains(got.Stderr, `"python"`)
		a.hangUp("POST /a2a/v1/run_shell", `{"script": "sleep 100"}`)
		c.Equal([]int{len(must(a.Sandboxes(ctx))), len(a.daemon.Host.Machines())}, []int{0, 0})
	})
}

func TestMicrosandboxSessions(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		const box = `"namespace": "team", "sandbox": "box"`
		code := func(text string) answer {
			return b.rpc("repl.run", box+`, "language": "python", "timeout": 5, "code": "`+text+`"`)
		}
		c.want(a.rpc("start", box+`, "config": {"envs": ["X=1"]}`), 200, `"id":7`, "started successfully")
		c.want(b.rpc("start", box), 200)
		c.want(b.rpc("start", box+`, "config": {"image": "other"}`), 409, "was made from the image")
		c.want(code("set kept 2; write file 3"), 200, `"status":"success"`)

		c.Pass(idlePause + idlePause/2)
		c.Equal(must(b.Sandbox(ctx, "team.box")).State, client.Paused)
		c.want(b.rpc("metrics.get", `"namespace": "*"`), 200, `"namespace":"team","name":"box","running":true,"cpu_usage":null`)
		c.want(code("echo $X $kept"), 200, `"text":"1 2"`)
		c.want(a.rpc("metrics.get", box), 200, `"memory_usage":1`)
		c.want(code("sleep 9"), 200, `"status":"error"`, "timed out after 5s")

		c.want(a.rpc("command.run", box+`, "command": "exit", "args": ["4"]`), 200, `"exit_code":4,"success":false`)
		c.want(a.rpc("command.run", box+`, "command": "sleep", "args": ["9"], "timeout": 1`), 500, "timed out")
		c.want(a.rpc("command.run", box+`, "command": "missing"`), 422, `"code":-32000`, "command_not_found")
		b.wantAudited("sandbox.command.run", "failed command_not_found", map[string]string{madeLabel: "team.box"})

		c.want(a.rpc("stop", box), 200, "stopped successfully")
		c.want(a.rpc("start", box), 200)
		c.want(code("cat file"), 200, `"text":"3"`)
		c.want(a.rpc("explode", box), 404, "-32601")
		c.want(a.rpc("start", box+`, "config": {"volumes": ["/:/host"]}`), 403, "volumes are refused")
		c.want(a.rpc("metrics.get", `"sandbox": "missing"`), 200, `"sandboxes":[]`)
	})
}

func TestMicrosandboxStopsOnlyWhatIsItsOwn(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		const unnamed = `"sandbox": "sandbox-deadbeef"`
		for range 2 {
			c.want(a.rpc("start", unnamed), 200)
		}
		must(a.ForkSandbox(ctx, "sandbox-deadbeef", client.ForkSpec{Name: "copy"}))
		c.want(a.rpc("stop", `"sandbox": "copy"`), 200, "left as it is")
		c.want(a.rpc("stop", unnamed), 200, "started by another client too")
		c.want(a.rpc("stop", unnamed), 200, "its files are removed")
		c.want(a.rpc("stop", unnamed), 200)
		left := must(a.Sandboxes(ctx))
		c.Equal([]any{len(left), left[0].Name, left[0].State}, []any{1, "copy", client.Running})
	})
}

func TestForeignWorkEndsWithItsCaller(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		b.hangUp("POST /a2a/v1/sandboxes/box/exec", `{"script": "sleep 100"}`)
		b.hangUp("POST /api/v1/rpc", rpcBody("command.run", `"sandbox": "box", "command": "sleep", "args": ["100"]`))
		jobs := must(a.Jobs(ctx, "box"))
		c.Equal([]int{len(jobs), jobs[0].ExitCode, jobs[1].ExitCode}, []int{2, 137, 137})

		// Nobody would ever remove a sandbox that came up after its caller had gone.
		b.daemon.Host.SetHook(func(op string, _ *fakevm.Machine) error {
			if op == fakevm.Restore {
				time.Sleep(2 * time.Second)
			}
			return nil
		})
		b.hangUp("POST /a2a/v1/sandboxes", `{"name": "late"}`)
		b.hangUp("POST /api/v1/rpc", rpcBody("start", `"sandbox": "sandbox-deadbeef"`))
		c.Equal(len(must(b.Sandboxes(ctx))), 1)
	})
}

func TestForeignCallsKeepToThePolicy(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "caps: {memory: 256M, lifetime: 1h}")
		red, blue := []string{"Authorization", "Bearer red"}, []string{"Authorization", "Bearer blue"}
		c.want(a.rpc("start", `"sandbox": "big", "config": {"memory": 1024}`, red...), 403, "caps.memory")
		c.want(a.call("POST /a2a/v1/run_shell", `{"script": ":", "secrets": ["token"]}`, red...), 403, "namespaces.red.secrets")
		a.wantAudited("a2a.run_shell", "denied forbidden", nil)

		// The clients send 512 when their user has named no size.
		c.want(a.rpc("start", `"sandbox": "one", "config": {"memory": 512}`, red...), 200)
		c.want(a.call("POST /a2a/v1/sandboxes", `{"name": "two", "memory_mib": 512}`, red...), 200)
		for _, name := range []string{"one", "two"} {
			box := must(a.withKey("red").Sandbox(ctx, name))
			c.Equal([]any{box.MemoryMiB, box.TTLSeconds, box.Image}, []any{256, 3600.0, "busybox:host"})
		}

		c.want(a.call("GET /a2a/v1/sandboxes", "", blue...), 200, "[]")
		c.want(a.rpc("metrics.get", `"namespace": "*"`, blue...), 200, `"sandboxes":[]`)
		c.want(a.rpc("command.run", `"namespace": "red", "sandbox": "one", "command": "id"`, blue...), 404)
	})
}
