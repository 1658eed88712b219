package snapd_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// The published clients drive these protocols in sdk/python/tests. Here is what
// needs a daemon of its own.

// foreign makes a request, and returns the status and the body.
func (d *daemon) foreign(ctx context.Context, key, method, path, body string) string {
	request := must(http.NewRequestWithContext(ctx, method, d.url+path, strings.NewReader(body)))
	request.Header.Set("Authorization", "Bearer "+key)
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return err.Error()
	}
	defer reply.Body.Close()
	return fmt.Sprint(reply.StatusCode, " ", string(must(io.ReadAll(reply.Body))))
}

func (d *daemon) rpc(key, method, params string) string {
	return d.foreign(d.t.Context(), key, "POST", "/api/v1/rpc", `{"jsonrpc":"2.0","id":7,"method":"sandbox.`+method+`","params":{`+params+`}}`)
}

func TestForeignCallsKeepToThePolicy(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	const ours, theirs = "key-of-default", "key-of-rivals"
	p := newPolicy(t, `
secrets: {TOKEN: {file: token}}
namespaces:
  default:
    keys: [{name: us, file: ours}]
    defaults: {secrets: [TOKEN], egress: [mirror.test]}
    caps: {memory: 256M}
  rivals:
    keys: [{name: them, file: theirs}]
`)
	p.put("ours", ours)
	p.put("theirs", theirs)
	p.put("token", "hush-hush")
	d, ctx := newDaemon(t, testenv.Dir(t), "--config", p.path("config.yaml")).as(ours), t.Context()
	audited := func(want string) {
		t.Helper()
		e := p.last()
		equal(t, "the audit entry", strings.Join([]string{e.Actor, e.Action, e.Sandbox, e.Outcome, e.Code}, " "), want)
	}
	slow := must(net.Dial("tcp", strings.TrimPrefix(d.url, "http://")))
	defer slow.Close()
	must(0, slow.SetDeadline(time.Now().Add(patience)))
	must(fmt.Fprintf(slow, "POST /api/v1/rpc HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer %s\r\nContent-Length: 9\r\n\r\n{", ours))
	d.plantTemplate()
	contains(t, must(bufio.NewReader(slow).ReadString('\n')), " 408 ")
	for _, path := range []string{"/api/v1/rpc", "/a2a/v1/run_shell"} {
		contains(t, d.foreign(ctx, ours, "POST", path, strings.Repeat(" ", 1<<20+1)), "413 ", "1 MiB")
		contains(t, d.foreign(ctx, "wrong", "POST", path, "{}"), "401 ")
	}
	contains(t, d.foreign(ctx, "", "GET", "/api/v1/health", ""), "200 ", "Service is healthy")

	equal(t, "a start", d.rpc(ours, "start", `"sandbox":"box","config":{"memory":512,"cpus":0,"envs":["A=b"]}`),
		`200 {"jsonrpc":"2.0","id":7,"result":"Sandbox box started successfully"}`+"\n")
	audited("us sandbox.start box ok ")
	box := must(d.api.Sandbox(ctx, "box"))
	equal(t, "defaults", fmt.Sprint(box.Image, box.Egress, box.MemoryMiB), "busybox:host[mirror.test] 256")
	contains(t, d.rpc(ours, "command.run", `"sandbox":"box","command":"sh","args":["-c","echo $A $TOKEN"]`), "b hush-hush")
	audited("us sandbox.command.run box ok ")
	for _, config := range []string{`"volumes":["data:/data"]`, `"memory":1024`} {
		contains(t, d.rpc(ours, "start", `"sandbox":"no","config":{`+config+`}`), "403 ", `"error":{`)
		audited("us sandbox.start no denied forbidden")
	}
	contains(t, d.foreign(ctx, ours, "POST", "/a2a/v1/sandboxes", `{"name":"no","egress":["other.test"]}`), "403 ")
	audited("us a2a.create no denied forbidden")
	contains(t, d.foreign(ctx, ours, "POST", "/a2a/v1/run_shell", `{"script":"echo $TOKEN"}`), "hush-hush")
	contains(t, d.foreign(ctx, ours, "POST", "/a2a/v1/sandboxes", `{"name":"closed","egress":[],"secrets":[]}`), "200 ")
	box = must(d.api.Sandbox(ctx, "closed"))
	equal(t, "what empty lists leave of the defaults", len(box.Egress)+len(box.Secrets), 0)

	// For another key, "default" is its own namespace.
	contains(t, d.rpc(theirs, "command.run", `"namespace":"default","sandbox":"box","command":"true"`), "404 ")
	audited("them sandbox.command.run box failed not_found")
	contains(t, d.rpc(theirs, "metrics.get", `"namespace":"*"`), `"sandboxes":[]`)
	contains(t, d.rpc(theirs, "stop", `"namespace":"default","sandbox":"box"`), "200 ")
	contains(t, d.foreign(ctx, theirs, "DELETE", "/a2a/v1/sandboxes/box", ""), "200 ")
	contains(t, d.rpc(ours, "metrics.get", `"namespace":"*"`), `"name":"box","running":true`)

	call, hangUp := context.WithCancel(ctx)
	running := func() bool {
		return slices.ContainsFunc(must(d.api.Jobs(ctx, "box")), func(j client.Job) bool { return !j.Done })
	}
	go d.foreign(call, ours, "POST", "/a2a/v1/sandboxes/box/exec", `{"script":"sleep 600"}`)
	testenv.Eventually(t, "the job runs", running)
	hangUp()
	testenv.Eventually(t, "the job has ended with its caller", func() bool { return !running() })

	// A fork has its source's labels, but was not made by a start.
	d.snapd("fork", "box", "sandbox-0123abcd")
	contains(t, d.rpc(ours, "stop", `"sandbox":"sandbox-0123abcd"`), "left as it is")
	equal(t, "the fork", d.state("sandbox-0123abcd"), client.Running)
}

// testAnInterpreterOutlastsItsDaemon needs a sandbox "box" with Python, and ends the daemon.
func testAnInterpreterOutlastsItsDaemon(t *testing.T, d *daemon) {
	run := func(code string) string {
		return d.rpc("", "repl.run", `"sandbox":"box","language":"python","code":"`+code+`"`)
	}
	contains(t, run("import os, time; x = 6"), `"output":[]`)

	// The daemon leaves in the middle of a run, whose output must not pass for the next one's.
	cut := make(chan string)
	go func() {
		cut <- run(`open('begun', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.1)\nprint('late')`)
	}()
	d.await("box", "test -e begun")
	equal(t, "the daemon's status", d.signal(syscall.SIGTERM), 0)
	<-cut
	d = d.serve()
	contains(t, d.rpc("", "command.run", `"sandbox":"box","command":"touch","args":["go"]`), `"success":true`)
	contains(t, run("x * 7"), `"output":[{"stream":"stdout","text":"42"}]`)
}
