package snapd_test

import (
	"bytes"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// metric sums the series of a daemon whose lines begin with prefix.
func (d *daemon) metric(key, prefix string) (sum int) {
	d.t.Helper()
	status, text := d.request("GET", "/v1/metrics", "", "Authorization", "Bearer "+key)
	equal(d.t, "the status of the metrics", status, http.StatusOK)
	contains(d.t, text, "\n"+prefix)
	for line := range strings.Lines(text) {
		if fields := strings.Fields(line); strings.HasPrefix(line, prefix) {
			sum += int(must(strconv.ParseFloat(fields[len(fields)-1], 64)))
		}
	}
	return sum
}

const storeGets, storeRequests = `wsfs_store_requests_total{operation="get"`, "wsfs_store_requests_total"

func (d *daemon) probe(path string) string {
	status, text := d.request("GET", path, "")
	return fmt.Sprint(status, " ", text)
}

func TestCallsFollowTheirSandbox(t *testing.T) {
	t.Parallel()
	const root, ours, theirs = "key-of-the-operator", "key-of-default", "key-of-rivals"
	env, ctx := testenv.Dir(t), t.Context()
	start := func(name string) (*daemon, policed) {
		p := newPolicy(t, `namespaces:
  default: {keys: [{name: us, env: OURS}]}
  rivals: {keys: [{name: them, env: THEIRS}, {name: root, env: ROOT, operator: true}]}`)
		// With so long a lease, no daemon looks for moving sandboxes by itself.
		return newShell(t, env, "OURS="+ours, "THEIRS="+theirs, "ROOT="+root).
			serve("--config", p.path("config.yaml"), "--host-name", name, "--lease", "1h").as(ours), p
	}
	front, frontLog := start("front")
	back, backLog := start("back")
	back.create("box", "--workspace", "work", "--label", "run=7")

	// Streams and uploads, of which these are too large for any buffer.
	data := bytes.Repeat([]byte(rand.Text()), 50_000)
	must(front.api.Files("box", "").Write(ctx, "big", bytes.NewReader(data), client.WriteFileOptions{}))
	var echoed bytes.Buffer
	must(0, front.api.Files("box", "").Read(ctx, "big", &echoed, client.FileRange{}))
	equal(t, "a file came back", bytes.Equal(echoed.Bytes(), data), true)
	equal(t, "stdin", front.run([]byte("shout"), "snapd", "exec", "-i", "box", "--", "tr", "a-z", "A-Z"), "SHOUT")
	front.run(tarOf(map[string]string{"given": "by hydrate"}), "snapd", "hydrate", "box", "-", "--merge")
	equal(t, "an archive", filesOf(front.snapd("persist", "box", "-", "--compression", "none", "--exclude", "big"))["given"], "by hydrate")
	_, err := front.api.Files("box", "").Write(ctx, "/proc/no/file", bytes.NewReader(data), client.WriteFileOptions{})
	equal(t, "an upload that the owner refuses", client.CodeOf(err), client.CodeNoFile)
	contains(t, front.refuses("404 file_not_found", "GET", "/v1/sandboxes/box/files?path=a;b", "", "Authorization", "Bearer "+ours), "a;b")

	var screen bytes.Buffer
	shell := must(front.api.Detach(ctx, "box", client.Command{Argv: []string{"sh", "-c", "read word; echo got-$word"}, Terminal: &client.TerminalSize{Rows: 24, Cols: 80}}))
	must(front.api.AttachTerminal(ctx, "box", shell.ID, client.Streams{Stdin: strings.NewReader("keys\n"), Stdout: &screen}, nil))
	contains(t, screen.String(), "got-keys")
	port := must(front.api.Expose(ctx, "box", 80, client.PortSpec{}))
	contains(t, visit(port.URL), "nothing listens on port 80")
	contains(t, front.rpc(ours, "command.run", `"namespace":"default","sandbox":"box","command":"cat","args":["given"]`), "200 ", "by hydrate")
	contains(t, front.foreign(ctx, ours, "POST", "/a2a/v1/sandboxes/box/exec", `{"script":"cat given"}`), "200 ", "by hydrate")
	must(front.api.Snapshot(ctx, "work", "v1", nil))
	equal(t, "a snapshot of a workspace that is held elsewhere", front.wsfs("cat", "work@v1", "given"), "by hydrate")
	contains(t, front.as(theirs).fails(1, "exec", "box", "--", "true"), "there is no sandbox")

	// The owner keeps the record of a call, and each side pays no more than it must.
	// A daemon also reads when it stores the last second's events, so a count may need another try.
	testenv.Eventually(t, "a call is forwarded once, and read only by the front", func() bool {
		frontGets, backGets, forwarded := front.metric(root, storeGets), back.metric(root, storeGets), front.metric(root, "snapd_forwarded_calls_total")
		must(front.api.Jobs(ctx, "box"))
		return front.metric(root, storeGets) == frontGets+1 && back.metric(root, storeGets) == backGets &&
			front.metric(root, "snapd_forwarded_calls_total") == forwarded+1
	})
	e := backLog.last()
	equal(t, "the audit entry", fmt.Sprint(e.Actor, " ", e.Action, e.Labels, strings.Contains(e.Remote, " via ")), "us list-jobsmap[run:7] true")
	equal(t, "entries of the front", strings.Count(frontLog.log(), `"actor":"us"`), 0)
	equal(t, "running", fmt.Sprint(front.metric(root, "snapd_running_sandboxes"), back.metric(root, "snapd_running_sandboxes")), "0 1")

	for _, args := range [][]string{{"drain"}, {"drain", "--undo"}} {
		contains(t, back.fails(1, args...), "operator")
	}
	back.refuses("403 forbidden", "GET", "/v1/metrics", "", "Authorization", "Bearer "+ours)
	equal(t, "ready", back.probe("/readyz"), "200 ok\n")

	// An upload that comes during the drain's pause waits, and brings the sandbox over.
	job := back.detach("box", "until [ -e late ]; do sleep 0.1; done")
	vm := back.monitors()[0]
	must(0, syscall.Kill(vm, syscall.SIGSTOP))
	var drained outcome
	var calls sync.WaitGroup
	calls.Go(func() { drained = back.as(root).try(nil, "snapd", "drain", "--json") })
	testenv.Eventually(t, "it is not ready", func() bool { return strings.HasPrefix(back.probe("/readyz"), "503 this daemon is drained") })
	frontGets := front.metric(root, storeGets)
	calls.Go(func() {
		_, err = front.api.Files("box", "").Write(ctx, "late", bytes.NewReader(data), client.WriteFileOptions{})
	})
	testenv.Eventually(t, "the call has found the owner", func() bool { return front.metric(root, storeGets) > frontGets })
	must(0, syscall.Kill(vm, syscall.SIGCONT))
	calls.Wait()
	equal(t, "the upload", err, nil)
	equal(t, "the drain", fmt.Sprint(decode[client.Drained](drained.stdout)), "{back [{default box}]}")
	back.snapd("wait", "box", job)
	equal(t, "host and size", must(back.api.Sandbox(ctx, "box")).Host+back.sh("box", "stat -c %s late"), fmt.Sprintln("front"+strconv.Itoa(len(data))))
	equal(t, "alive and draining", fmt.Sprint(back.probe("/healthz"), back.metric(root, "snapd_draining"), must(back.api.Health(ctx)).Draining), "200 ok\n1 true")
	back.refuses("503 unavailable", "POST", "/v1/sandboxes", `{"name":"more"}`, "Authorization", "Bearer "+ours)

	// With nobody to take it, it waits for a daemon that starts or is undrained.
	front.as(root).snapd("drain")
	contains(t, back.snapd("status", "box"), "paused", "resume automatically")
	contains(t, front.fails(1, "resume", "box"), "drained")
	runsOn := func(host string) {
		t.Helper()
		testenv.Eventually(t, "it runs on "+host, func() bool {
			s := must(back.api.Sandboxes(ctx))[0]
			return s.State == client.Running && s.Host == host && !s.Moving
		})
	}
	third, thirdLog := start("third")
	runsOn("third")
	third.as(root).snapd("drain")
	contains(t, thirdLog.log(), `"actor":"daemon","action":"pick-up","sandbox":"box"`, `"actor":"daemon","action":"drain","sandbox":"box"`)
	front.as(root).snapd("drain", "--undo")
	runsOn("front")
	equal(t, "ready again", front.probe("/readyz"), "200 ok\n")

	// A user's pause calls the move off, and the notes go.
	front.as(root).snapd("drain")
	equal(t, "moving after a pause", must(back.api.Pause(ctx, "box")).Moving, false)
	front.as(root).snapd("drain", "--undo")
	testenv.Eventually(t, "no note is left", func() bool { return len(must(env.Open(t).List(ctx, "ns/default/due/"))) == 0 })
	equal(t, "state", front.state("box"), client.Paused)
	testenv.Eventually(t, "a call for a paused sandbox takes one read", func() bool {
		backGets := back.metric(root, storeGets)
		contains(t, back.fails(1, "exec", "box", "--", "true"), "snapd resume box")
		return back.metric(root, storeGets) == backGets+1
	})
	equal(t, "its labels", fmt.Sprint(backLog.last().Labels), "map[run:7]")
}

// plantRecord writes a sandbox's record into a directory store.
func plantRecord(env *testenv.Env, name string, state client.State, lease map[string]any) {
	dir := filepath.Join(env.Config.URL, "ns/default/sandboxes")
	must(0, os.MkdirAll(dir, 0o700))
	record := map[string]any{"format": 1, "name": name, "id": name, "state": state, "writer": "planted", "lease": lease}
	padded := fmt.Appendf(nil, "%-300s", must(json.Marshal(record))) // no real record is as short as a tombstone
	must(0, os.WriteFile(filepath.Join(dir, name), padded, 0o600))
}

func TestKeysGoOnlyToTheOwner(t *testing.T) {
	t.Parallel()
	const key = "key-of-the-fleet"
	env := testenv.Dir(t)
	var greetings, keys atomic.Int32
	count := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if greetings.Add(1); r.Header.Get("Authorization") != "" {
			keys.Add(1)
		}
	})
	stranger, secureStranger := httptest.NewServer(count), httptest.NewTLSServer(count)
	defer stranger.Close()
	defer secureStranger.Close()
	mute := must(net.Listen("tcp", "127.0.0.1:0"))
	defer mute.Close()

	p := newPolicy(t, "tls: {cert: cert, key: key}\n")
	p.put("cert", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secureStranger.Certificate().Raw})))
	p.put("key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(secureStranger.TLS.Certificates[0].PrivateKey))})))
	trusting := func() *shell { return newShell(t, env, "SNAPD_API_KEY="+key, "SSL_CERT_FILE="+p.path("cert")) }
	plain, wary := trusting().serve("--host-name", "plain"), newShell(t, env, "SNAPD_API_KEY="+key).serve()
	secure := trusting().serve("--config", p.path("config.yaml"), "--host-name", "secure")

	here := strings.TrimSpace(string(must(os.ReadFile("/proc/sys/kernel/random/boot_id")))) + " " + must(os.Readlink("/proc/self/ns/net"))
	ends := time.Now().Add(time.Hour).UTC()
	homeOf := func(d *daemon, name string) string {
		return string(must(os.ReadFile(must(filepath.Glob(d.stateDir + "/vms/*/default/daemon"))[0]))) + "@" + name
	}
	hold := func(url, network, home string) {
		plantRecord(env, "box", client.Running, map[string]any{"host": "far", "home": home, "url": url, "network": network, "expires": ends})
	}
	refused := func(d *daemon, code client.Code, why string) {
		t.Helper()
		failure := decode[map[string]client.Error](d.try(nil, "snapd", "pause", "box", "--json").stdout)["error"]
		contains(t, failure.Message, `on host "far"`, why, ends.Format(time.RFC3339))
		equal(t, "the code", failure.Code, code)
	}
	hold("", here, "gone")
	refused(plain, client.CodeBusy, "advertises no address")
	for _, url := range []string{stranger.URL, strings.Replace(stranger.URL, "127.0.0.1", "localhost", 1)} {
		hold(url, "another boot", "gone")
		refused(plain, client.CodeBusy, "loopback address of another machine")
	}
	hold(stranger.URL, here, "gone")
	refused(secure, client.CodeBusy, "plain HTTP")
	equal(t, "requests so far", greetings.Load(), 0)
	refused(plain, client.CodeUnavailable, "something else now answers")
	contains(t, plain.snapd("status", "box"), "running", "far")
	contains(t, plain.rpc(key, "command.run", `"namespace":"default","sandbox":"box","command":"true"`), "503 ", `"jsonrpc":"2.0"`, "something else")
	equal(t, "greetings and keys", fmt.Sprint(greetings.Load(), keys.Load()), "3 0")
	hold(wary.url, here, "gone")
	refused(plain, client.CodeUnavailable, "something else now answers")
	hold("http://"+mute.Addr().String(), here, "gone")
	refused(plain, client.CodeUnavailable, "no answer within")

	// Only the daemon of a lease can tell that its VM is gone before the lease is.
	hold(secure.url, here, homeOf(secure, "secure"))
	refused(wary, client.CodeUnavailable, "certificate")
	contains(t, plain.fails(1, "pause", "box"), "sandbox box is lost")
	contains(t, p.last().Remote, " via ")

	for _, flags := range [][]string{
		{"--advertise", "host:5555"}, {"--advertise", "http://user:hush@host"}, {"--advertise", "http://0.0.0.0:5555"},
		{"--advertise", "http://host/path"}, {"--advertise", "http://host", "--config", p.path("config.yaml")}, {"--host-name", "two words"},
	} {
		text := plain.fails(2, append([]string{"serve", "--listen", "127.0.0.1:0"}, flags...)...)
		equal(t, "names the flag, and no password: "+text, strings.Contains(text, flags[0]) && !strings.Contains(text, "hush"), true)
	}
}

func TestRecordsCostNothingUntilListedAndThenOnce(t *testing.T) {
	testenv.RequireVM(t)
	t.Parallel()
	records := testenv.Scale(300, 10_000)
	env := testenv.Dir(t)
	env.Open(t)
	for i := range records {
		plantRecord(env, fmt.Sprint("box", i), client.Paused, nil)
	}
	d := newDaemon(t, env, "--lease", "1h")
	testenv.Eventually(t, "it has looked for notes", func() bool { return d.metric("", `wsfs_store_requests_total{operation="list"`) > 0 })
	cost := func(do func()) int {
		before := d.metric("", storeRequests)
		do()
		return d.metric("", storeRequests) - before
	}
	equal(t, "requests to start", d.metric("", storeRequests), 2) // the marker and the notes
	equal(t, "requests of the probes", cost(func() { equal(t, "probes", d.probe("/healthz")+d.probe("/readyz"), "200 ok\n200 ok\n") }), 0)
	var first client.State
	list := func() {
		began, all := time.Now(), must(d.api.Sandboxes(t.Context()))
		t.Log("a listing took", time.Since(began))
		equal(t, "listed", len(all), records)
		first = all[0].State
	}
	equal(t, "requests of the first listing", cost(list), 1+records)
	equal(t, "requests of the second", cost(list), 1)

	// A lease ends with no write, and so with no new ETag.
	ends := time.Now().Add(2 * time.Second)
	plantRecord(env, "box0", client.Running, map[string]any{"host": "far", "home": "gone", "expires": ends})
	equal(t, "requests after one change", cost(list), 2)
	equal(t, "running within its lease", first == client.Running || time.Now().After(ends), true)
	time.Sleep(time.Until(ends))
	list()
	equal(t, "the state after its lease", first, client.Lost)
}

func TestReadinessFollowsTheStore(t *testing.T) {
	t.Parallel()
	proxy := testenv.S3(t).Proxy(t)
	free := must(net.Listen("tcp", "127.0.0.5:0"))
	must(0, free.Close())
	d := newShell(t, proxy.Env, "SNAPD_API_KEY=hush").serve("--lease", "2s", "--metrics-listen", free.Addr().String())
	apart := *d
	apart.url = "http://" + free.Addr().String()
	becomes := func(want string) {
		t.Helper()
		testenv.Eventually(t, "both listeners say "+want, func() bool { return d.probe("/readyz") == want && apart.probe("/readyz") == want })
	}
	becomes("200 ok\n")
	equal(t, "metrics with no key", regexp.MustCompile(`(?s)^200 .*\nsnapd_draining 0\n`).MatchString(apart.probe("/metrics")), true)
	contains(t, apart.probe("/v1/sandboxes"), "404")
	d.refuses("401 unauthorized", "GET", "/v1/metrics", "")
	d.refuses("401 unauthorized", "POST", "/v1/drain", "")
	contains(t, newShell(t, proxy.Env).fails(1, "serve", "--listen", "127.0.0.1:0", "--metrics-listen", free.Addr().String()), "--metrics-listen")

	proxy.Set(testenv.Fault{Down: true})
	becomes("503 the store does not answer\n")
	equal(t, "alive", d.probe("/healthz")+apart.probe("/healthz"), "200 ok\n200 ok\n")
	proxy.Set()
	becomes("200 ok\n")
	equal(t, "a drain with SNAPD_API_KEY", len(decode[client.Drained](d.snapd("drain", "--json")).Paused), 0)
	contains(t, apart.probe("/readyz"), "503 ", "drained")
}
