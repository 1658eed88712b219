package snapd_test

import (
	"archive/zip"
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
)

// httpsServer serves a name of loopbackOnly, under a certificate that is its own root. It returns
// NAME:PORT, and that root.
func httpsServer(t *testing.T, name string, handler http.Handler) (address string, root []byte) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		Subject: pkix.Name{Organization: []string{name}}, DNSNames: []string{name}, IsCA: true, BasicConstraintsValid: true,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2, server.TLS = true, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
	server.StartTLS()
	t.Cleanup(server.Close)
	return nameAndPort(name, server), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func nameAndPort(name string, server *httptest.Server) string {
	return fmt.Sprint(name, ":", server.Listener.Addr().(*net.TCPAddr).Port)
}

// tokenOf returns the bearer token or the password of a request.
func tokenOf(r *http.Request) string {
	if _, password, ok := r.BasicAuth(); ok {
		return password
	}
	return strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
}

func TestASecretBoundToAHost(t *testing.T) {
	t.Parallel()
	const value = "hush-hush-bound"
	var held atomic.Int32 // requests that last until their connection ends
	echo := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, tokenOf(r) == value, " ", tokenOf(r))
		if r.URL.Path == "/held" {
			_ = http.NewResponseController(w).Flush()
			held.Add(1)
			<-r.Context().Done()
			held.Add(-1)
		}
	})
	bound, boundRoot := httpsServer(t, "files.test", echo)
	other, otherRoot := httpsServer(t, "other.test", echo)
	plain := httptest.NewServer(echo)
	t.Cleanup(plain.Close)
	config := newPolicy(t, loopbackOnly)
	config.put("roots.pem", string(boundRoot)+string(otherRoot))
	d := newShell(t, testenv.Dir(t), "SSL_CERT_FILE="+config.path("roots.pem")).serve("--config", config.path("config.yaml"))
	d.run([]byte(value), "snapd", "secret", "set", "TOKEN", "--host", "files.test:*")
	d.run(tarOf(map[string]string{"fetch": guestProgram(t, "fetch")}), "snapd", "hydrate", "--workspace", "work", "-")
	d.create("box", "--workspace", "work", "--secret", "TOKEN", "--egress", "files.test:*,"+other)

	// The image has no roots, so it trusts the other host only if it gets the daemon's.
	placeholder := strings.TrimSpace(d.sh("box", "echo $TOKEN"))
	contains(t, placeholder, "snapd_placeholder_")
	equal(t, "what the servers got and sent",
		d.snapd("exec", "box", "--user", "nobody", "--", "./fetch", "https://"+bound, "https://"+other, "http://"+nameAndPort("files.test", plain)),
		fmt.Sprintf("200 [snapd] true %s\n200 [other.test] false %[1]s\n200 [] false %[1]s\n", placeholder))
	config.expect(t, "box", "secret", "TOKEN "+bound, audit.OK)

	asBefore := fmt.Sprintf("TOKEN=%s SSL_CERT_FILE=%s ./fetch https://%s", placeholder, strings.TrimSpace(d.sh("box", "echo $SSL_CERT_FILE")), bound)
	d.snapd("update", "box", "--remove-secret", "TOKEN")
	equal(t, "without the secret", d.sh("box", asBefore), "200 [files.test] false "+placeholder+"\n")
	d.snapd("update", "box", "--add-secret", "TOKEN")
	equal(t, "with it again", d.sh("box", asBefore), "200 [snapd] true "+placeholder+"\n")

	job := d.detach("box", "./fetch https://"+bound+"/held")
	testenv.Eventually(t, "the server has the request", func() bool { return held.Load() == 1 })
	d.snapd("update", "box", "--egress", other)
	equal(t, "the status of a job whose host is removed", d.try(nil, "snapd", "wait", "box", job).status, 1)
	testenv.Eventually(t, "the server's connection has ended", func() bool { return held.Load() == 0 })
	equal(t, "a log has the value", strings.Contains(config.log()+d.log.String(), value), false)
}

// vault is a git server, a package index and an echo, for those who have its present token.
type vault struct {
	git http.Handler

	mu    sync.Mutex
	token string
	calls map[string]bool // the paths that were asked for with it
}

func (v *vault) accept(token string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.token, v.calls = token, map[string]bool{}
}

func (v *vault) awaitCall(t *testing.T, path string) {
	t.Helper()
	testenv.Eventually(t, "the server has accepted a request for "+path, func() bool {
		v.mu.Lock()
		defer v.mu.Unlock()
		return v.calls[path]
	})
}

func (v *vault) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	const wheel = "tiny-1.0-py3-none-any.whl"
	v.mu.Lock()
	accepted := tokenOf(r) == v.token
	v.calls[r.URL.Path] = v.calls[r.URL.Path] || accepted
	v.mu.Unlock()
	w.Header().Set("Echo", r.Header.Get("Authorization"))
	switch {
	case !accepted:
		w.Header().Set("WWW-Authenticate", `Basic realm="vault"`)
		http.Error(w, "wrong: "+tokenOf(r), http.StatusUnauthorized)
	case strings.HasPrefix(r.URL.Path, "/repo/"):
		body := must(io.ReadAll(r.Body)) // CGI needs its length
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		v.git.ServeHTTP(w, r)
	case r.URL.Path == "/simple/tiny/":
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprintf(w, `<!DOCTYPE html><a href="/%s">%[1]s</a>`, wheel)
	case r.URL.Path == "/"+wheel:
		archive := zip.NewWriter(w)
		fmt.Fprint(must(archive.Create("tiny-1.0.dist-info/METADATA")), "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
		fmt.Fprint(must(archive.Create("tiny-1.0.dist-info/WHEEL")), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
		_ = archive.Close()
	default:
		fmt.Fprintln(w, "welcome", tokenOf(r))
	}
}

func TestUsualClientsUseASecretThatTheGuestNeverHas(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	first, rotated, ordinary := "first-"+rand.Text(), "rotated-"+rand.Text(), "ordinary-"+rand.Text()
	env, repos := testenv.S3(t), t.TempDir()
	must(exec.Command(testenv.Tool(t, "git"), "init", "--bare", "-b", "main", repos+"/repo").Output())
	server := &vault{git: &cgi.Handler{
		Path: testenv.Tool(t, "git"), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + repos, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=me"},
	}}
	server.accept(first)
	bound, boundRoot := httpsServer(t, "files.test", server)
	other, otherRoot := httpsServer(t, "other.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprintln(w, "other", tokenOf(r)) }))

	config := newPolicy(t, loopbackOnly+"secret_keys: {file: key}\n")
	config.put("key", rand.Text()+rand.Text())
	config.put("roots.pem", string(boundRoot))
	serve := func() *daemon {
		return newShell(t, env, "SSL_CERT_FILE="+config.path("roots.pem")).serve("--config", config.path("config.yaml"))
	}
	a := serve()
	a.run([]byte(first), "snapd", "secret", "set", "TOKEN", "--host", bound)
	a.run([]byte(ordinary), "snapd", "secret", "set", "ORDINARY")
	box := decode[client.Sandbox](a.snapd("create", "box", "--json", "--image", registry.WebClients(t, otherRoot), "--memory", "512", "--disk", "128M",
		"--workspace", "work", "--secret", "TOKEN", "--secret", "ORDINARY", "--egress", bound+","+other, "--env", "BOUND="+bound, "--env", "OTHER="+other))
	placeholder := strings.TrimSpace(a.sh("box", "echo $TOKEN"))
	welcome := "welcome " + placeholder + "\n"

	for _, c := range []struct{ name, script, want string }{
		{"curl", `curl -sSf -u "me:$TOKEN" -D /root/headers https://$BOUND/ https://$OTHER/ | tee reply`, welcome + "other " + placeholder + "\n"},
		{"git", `cd /root; git init -qb main first; cd first; head -c 1500000 /dev/urandom > large; git add large
			git -c user.name=me -c user.email=me@example.com commit -qm large; git push -q https://me:$TOKEN@$BOUND/repo main
			git clone -q https://me:$TOKEN@$BOUND/repo ../second; cmp large ../second/large`, ""},
		{"pip", `pip download -q --disable-pip-version-check --no-deps --index-url https://me:$TOKEN@$BOUND/simple tiny; ls *.whl`, "tiny-1.0-py3-none-any.whl\n"},
		{"httpx and requests", `python -W ignore -c "import httpx, requests
for client in httpx, requests: print(client.get('https://$BOUND/', headers={'Authorization': 'Bearer $TOKEN'}, timeout=None).text, end='')"`, welcome + welcome},
	} {
		a.subtest(c.name, func(t *testing.T, a *daemon) { equal(t, "its output", a.sh("box", c.script), c.want) })
	}

	// Node reads its roots once, when it starts.
	a.snapd("exec", "box", "--detach", "--", "node", "-e", `(async () => { for (;;) {
		await fetch('https://' + process.env.BOUND + '/node/' + os.hostname(), {headers: {Authorization: 'Bearer ' + process.env.TOKEN}})
			.then(reply => reply.text()).then(console.log, console.log)
		await new Promise(done => setTimeout(done, 500))
	}})()`)
	server.awaitCall(t, "/node/box")
	server.accept(rotated)
	a.run([]byte(rotated), "snapd", "secret", "set", "TOKEN")
	server.awaitCall(t, "/node/box")
	a.snapd("pause", "box")

	vm := volume.InternalName("vm", box.ID)
	memory := a.storedFile(vm, "memory")
	equal(t, "the memory has the ordinary secret, and what was echoed", strings.Contains(memory, ordinary) && strings.Contains(memory, welcome), true)
	search := func(place, text string) {
		t.Helper()
		for _, value := range []string{first, rotated} {
			equal(t, place+" has the value", strings.Contains(text, value), false)
			equal(t, place+" has the login", strings.Contains(text, base64.RawStdEncoding.EncodeToString([]byte("me:"+value))), false)
		}
	}
	search("the memory", memory)
	disk := a.storedFile(vm, "disk.ext4")
	equal(t, "the disk has the echoed header", strings.Contains(disk, base64.StdEncoding.EncodeToString([]byte("me:"+placeholder))), true)
	search("the disk", disk)
	for _, name := range []string{"image.ext4", "devices", "jobs"} {
		search(name, a.storedFile(vm, name))
	}
	equal(t, "the stored reply", a.storedFile("work", "reply"), welcome+"other "+placeholder+"\n")

	b := serve()
	server.accept(rotated)
	b.snapd("resume", "box")
	server.awaitCall(t, "/node/box")
	b.snapd("fork", "box", "copy")
	server.awaitCall(t, "/node/copy")
	b.snapd("rm", "copy")
	b.snapd("stop", "box")

	a.signal(syscall.SIGTERM)
	b.signal(syscall.SIGTERM)
	config.expect(t, "copy", "secret", "TOKEN "+bound, audit.OK)
	search("a log", config.log()+a.log.String()+b.log.String())
	objects := env.Open(t)
	for _, object := range must(objects.List(t.Context(), "ns/")) {
		data, _, err := objects.Get(t.Context(), object.Key, objstore.Range{})
		search(object.Key, string(must(data, err)))
	}
}
