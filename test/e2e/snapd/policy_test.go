package snapd_test

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

// policed is a directory with a config file, and the audit log that this names.
type policed struct {
	t   *testing.T
	dir string
}

func newPolicy(t *testing.T, settings string) policed {
	p := policed{t, t.TempDir()}
	p.set(settings)
	return p
}

func (p policed) set(settings string) { p.put("config.yaml", "audit_log: audit\n"+settings) }

func (p policed) put(name, text string) { must(0, os.WriteFile(p.path(name), []byte(text), 0o600)) }

func (p policed) path(name string) string { return filepath.Join(p.dir, name) }

func (p policed) log() string { return string(must(os.ReadFile(p.path("audit")))) }

func (p policed) last() audit.Entry {
	lines := slices.Collect(strings.Lines(p.log()))
	lines = slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, `"action":"job-end"`) }) // these come at any time
	return decode[audit.Entry](lines[len(lines)-1])
}

// as returns the daemon as the holder of a key sees it.
func (d *daemon) as(key string) *daemon {
	caller := *d
	caller.shell = &shell{d.t, d.env, d.stateDir, append(slices.Clone(d.vars), "SNAPD_API_KEY="+key)}
	caller.api = must(client.New(d.url, client.Options{APIKey: key}))
	return &caller
}

func TestEachRuleHoldsAndIsAudited(t *testing.T) {
	t.Parallel()
	const ourKey, theirKey, token = "key-of-default", "key-of-rivals", "hush-hush-token"
	env := testenv.S3(t)
	settings := fmt.Sprintf(`
image_aliases: {small: "busybox:host"}
secrets:
  TOKEN: {env: DAEMONS_TOKEN}
  rotated: {file: rotated, as: ROTATED}
  theirs: {env: DAEMONS_TOKEN}
namespaces:
  default:
    keys: [{name: us, file: key}]
    buckets: [{url: %q, read_only: true}, {url: %q}, {url: %q}]
    secrets: [rotated]
    egress: ["*.example.com"]
    defaults: {image: small, secrets: [TOKEN], egress: [example.org]}
    caps: {memory: 256M, cpus: 1, disk: 10G, workspace: 1M, lifetime: 1h, sandboxes: 2}
  rivals:
    keys: [{name: them, sha256: "%x"}]
    secrets: [theirs]
`, env.URL("in"), env.URL("out"), env.Config.URL, sha256.Sum256([]byte(theirKey)))
	p := newPolicy(t, settings)
	p.put("key", ourKey+"\n")
	p.put("rotated", "first-value\r\n")
	putObject(t, env, "in/note", "note\n")
	host := newShell(t, env, "DAEMONS_TOKEN="+token)
	us := host.serve("--config", p.path("config.yaml")).as(ourKey)
	them, ctx := us.as(theirKey), t.Context()
	denied := func(d *daemon, setting string, args ...string) {
		t.Helper()
		contains(t, d.fails(1, args...), setting)
		e := p.last()
		equal(t, "the outcome of "+strings.Join(args, " "), e.Outcome, audit.Denied)
		contains(t, e.Reason, setting)
	}

	us.plantTemplate()
	us.snapd("create", "box", "--workspace", "work", "--label", "run=7", "--secret", "TOKEN,rotated", "--mount", env.URL("in")+":/in:ro")
	box := must(us.api.Sandbox(ctx, "box"))
	equal(t, "defaults", fmt.Sprint(box.Image, box.Egress, box.MemoryMiB, box.TTLSeconds), "small[example.org] 256 3600")
	equal(t, "secrets", us.sh("box", "echo $TOKEN $ROTATED; cat /in/note"), token+" first-value\nnote\n")
	p.put("rotated", "second-value")
	equal(t, "a rotated secret", us.sh("box", "echo $ROTATED"), "second-value\n")
	contains(t, p.log(), `"actor":"us"`, `"action":"exec-stream","sandbox":"box"`, `"labels":{"run":"7"},"outcome":"ok"`)

	for setting, flags := range map[string][]string{
		"caps.memory": {"--memory", "512"}, "caps.cpus": {"--cpus", "2"}, "caps.disk": {"--disk", "11G"}, "caps.lifetime": {"--ttl", "2h"},
		"images": {"--image", "127.0.0.1:1/other"}, "secrets": {"--secret", "theirs"}, "egress": {"--egress", "example.com.evil.example"},
		"buckets": {"--mount", env.URL("in") + ":/in"},
	} {
		denied(us, "namespaces.default."+setting, append([]string{"create", "more"}, flags...)...)
	}
	denied(us, "namespaces.default.buckets", "create", "more", "--workspace", env.URL("input"), "--read-only")
	denied(us, "namespaces.default.buckets", "persist", "box", env.URL("in/a.tar"))
	denied(us, "namespaces.default.buckets", "hydrate", "box", env.URL("elsewhere/a.tar"))
	_, err := us.api.Export(ctx, "work", env.URL("in"), client.TransferOptions{})
	equal(t, "an export to what may only be read", client.CodeOf(err), client.CodeForbidden)
	us.snapd("persist", "box", env.URL("out/a.tar"))
	// Not even the operator's list opens the store.
	denied(us, "the store", "create", "more", "--mount", env.Config.URL+"/ns/rivals:/in:ro")
	denied(us, "the store", "hydrate", "box", env.Config.URL+"/wsfs.json")

	contains(t, us.fails(1, "exec", "box", "--", "sh", "-c", "mount -o remount,rw /in; touch /in/new"), "Read-only")
	contains(t, p.log(), `"actor":"guest","action":"write","sandbox":"box","target":"/in","labels":{"run":"7"},"outcome":"denied"`)
	us.try(nil, "snapd", "create", "more", "--workspace", "s3://id:"+token+"@bucket/x")
	us.try(nil, "snapd", "create", "more", "--image", "user:"+token+"@127.0.0.1:1/x")

	large := tarOf(map[string]string{"large": strings.Repeat("x", 2<<20)})
	for _, target := range [][]string{{"box"}, {"--workspace", "apart"}} {
		contains(t, us.try(large, "snapd", slices.Concat([]string{"hydrate"}, target, []string{"-"})...).stderr, "caps.workspace")
		equal(t, "a hydrate past the cap", p.last().Outcome, audit.Denied)
	}

	us.snapd("create", "bare", "--egress", "", "--secret", "")
	equal(t, "with empty lists", fmt.Sprint(must(us.api.Sandbox(ctx, "bare")).Egress, us.sh("bare", `echo "$TOKEN"`)), "[]\n")
	denied(us, "caps.sandboxes", "create", "third")
	denied(us, "caps.sandboxes", "fork", "bare", "third")
	equal(t, "create-if-absent", decode[client.Sandbox](us.snapd("create", "box", "--if-absent", "--json")).ID, box.ID)
	for label, want := range map[string]int{"run": 1, "run=7": 1, "run=8": 0, "other": 0} {
		equal(t, "listed with "+label, len(decode[[]client.Sandbox](us.snapd("list", "--json", "--label", label))), want)
	}
	us.snapd("rm", "bare")

	equal(t, "what another namespace lists", them.snapd("list", "--json")+fmt.Sprint(must(them.api.Workspaces(ctx))), "[]\n[]")
	for _, args := range [][]string{
		{"exec", "box", "--", "true"}, {"pause", "box"}, {"rm", "box"}, {"fork", "box", "stolen"}, {"persist", "box", "-"},
		{"persist", "--workspace", "work", "-"}, {"create", "mine", "--workspace", "../default/work"},
		{"persist", "--workspace", volume.InternalName("vm", box.ID), "-"},
	} {
		equal(t, fmt.Sprint(args, " succeeds for another namespace"), them.try(nil, "snapd", args...).status == 0, false)
		e := p.last()
		equal(t, fmt.Sprint(args, " is audited"), e.Actor == "them" && e.Namespace == "rivals" && e.Outcome != audit.OK && e.Labels == nil, true)
	}
	denied(them, "namespaces.rivals.secrets", "create", "mine", "--secret", "TOKEN")
	denied(them, "namespaces.rivals.buckets", "create", "mine", "--mount", env.URL("out")+":/out")
	denied(us.as("a-guess"), "API key", "list")

	us.snapd("pause", "box")
	memory := us.storedFile(volume.InternalName("vm", box.ID), "memory")
	equal(t, "the guest's memory has the secret that it was given", strings.Contains(memory, token), true)
	record, _, err := env.Open(t).Get(ctx, "ns/default/sandboxes/box", objstore.Range{})
	told := p.log() + string(must(record, err)) + us.snapd("list", "--json") + us.snapd("status", "box")
	us.signal(syscall.SIGTERM)
	told += us.log.String()
	for _, key := range []string{env.Config.Keys.SecretKey, ourKey, theirKey} {
		equal(t, "a key is in the guest's memory, a record or a log", strings.Contains(memory+told, key), false)
	}
	equal(t, "a secret is in a record, a listing or a log", strings.Contains(told, token) || strings.Contains(told, "-value"), false)

	p.set(strings.Replace(settings, "secrets: [rotated]", "secrets: []", 1))
	us = host.serve("--config", p.path("config.yaml")).as(ourKey)
	denied(us, "namespaces.default.secrets", "resume", "box")
}

func TestTheAPIServesTLSAndBoundsItsCallers(t *testing.T) {
	t.Parallel()
	p := newPolicy(t, "tls: {cert: cert, key: key}\n")
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	p.put("cert", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: lender.Certificate().Raw})))
	p.put("key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(lender.TLS.Certificates[0].PrivateKey))})))
	d := newShell(t, testenv.Dir(t), "SSL_CERT_FILE="+p.path("cert")).serve("--config", p.path("config.yaml"))
	contains(t, d.url, "https://")
	equal(t, "over TLS", d.snapd("list", "--json"), "[]\n")

	// One caller never begins its handshake, and two never end their bodies.
	silent := must(net.Dial("tcp", strings.TrimPrefix(d.url, "https://")))
	defer silent.Close()
	post := func(body io.Reader) int {
		reply := must(lender.Client().Post(d.url+"/v1/sandboxes", "application/json", body))
		defer reply.Body.Close()
		return reply.StatusCode
	}
	bodiless := must(tls.Dial("tcp", silent.RemoteAddr().String(), lender.Client().Transport.(*http.Transport).TLSClientConfig))
	defer bodiless.Close()
	must(io.WriteString(bodiless, "POST /v1/gc HTTP/1.1\r\nHost: foreign.example\r\nContent-Length: 10\r\n\r\n"))
	stalled, never := io.Pipe()
	defer never.Close()
	equal(t, "a body that stalls", post(io.MultiReader(strings.NewReader("{"), stalled)), http.StatusRequestTimeout)
	equal(t, "a body past the limit", post(strings.NewReader(strings.Repeat(" ", 1<<20+1))), http.StatusRequestEntityTooLarge)
	must(0, silent.SetDeadline(time.Now().Add(patience)))
	must(io.ReadAll(silent))
	must(0, bodiless.SetDeadline(time.Now().Add(patience)))
	contains(t, string(must(io.ReadAll(bodiless))), "403 Forbidden")

	p.set("namespaces:\n  default:\n    egres: []\n")
	contains(t, d.fails(2, "serve", "--listen", "127.0.0.1:0", "--config", p.path("config.yaml")), "config.yaml: line 4", "egres")
}
