package api

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/tunnel"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

const (
	withDomain = "ports: {domain: 'https://preview.test'}\n"
	cleanEvery = 10 * time.Minute
)

// startPreviewing starts a daemon with a domain. Its client has the key "ours", and "theirs" leads to another namespace.
func (c *cluster) startPreviewing(host string, moreKeys ...string) *node {
	keys := strings.Join(append(moreKeys, fmt.Sprintf("{name: ours, sha256: '%x', operator: true}", sha256.Sum256([]byte("ours")))), ", ")
	n := c.startWith(host, withDomain+"namespaces: {default: {public_ports: true, keys: ["+keys+"]}, rivals: {keys: ["+c.keyFor("theirs", false)+"]}}", "default rivals",
		func(d *fleet.Daemon) { d.Options.GCEvery = cleanEvery })
	n.Client = n.withKey("ours")
	return n
}

// serveWeb makes box, with servers on the ports 80 and 81.
func (n *node) serveWeb() client.Sandbox {
	box := n.create()
	for _, port := range []string{"80", "81"} {
		must(n.Detach(ctx, "box", client.Command{Script: "httpd " + port}))
	}
	return box
}

func (n *node) expose(spec client.PortSpec) client.Port { return must(n.Expose(ctx, "box", 80, spec)) }

func (n *node) visit(p client.Port) answer { return n.call("GET /?"+p.Query, "", "Host", p.Host) }

func (c *cluster) wantPage(p client.Port, at ...*node) {
	c.Helper()
	for _, n := range at {
		c.want(n.visit(p), http.StatusOK, "box GET /")
	}
}

func (c *cluster) wantStatus(status int, p client.Port, at ...*node) {
	c.Helper()
	for _, n := range at {
		c.want(n.visit(p), status, "snapd: ")
	}
}

func TestAPortKeepsItsNameAndTokensOnEveryDaemon(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.startPreviewing("a"), c.startPreviewing("b")
		box := a.serveWeb()
		port := b.expose(client.PortSpec{})
		c.Equal(port.URL, "https://80-"+box.ID+".preview.test/?"+port.Query)
		c.Equal(must(b.Ports(ctx, "box"))[0].URL+"?"+port.Query, port.URL)
		c.wantPage(port, a, b)
		c.want(b.call("POST /form", "text", "Host", port.Host, client.PortTokenHeader, port.Token), http.StatusOK, "box POST /form")
		move(a, b)
		c.wantPage(port, a, b)

		// Each daemon wakes it, and leaves it with the one that had it if it still remembers that.
		must(a.Pause(ctx, "box"))
		c.wantPage(port, a)
		c.Equal(must(a.Sandbox(ctx, "box")).Host, "b")
		must(a.Pause(ctx, "box"))
		c.Pass(time.Minute)
		c.wantPage(port, a, b)
		c.Equal(must(a.Sandbox(ctx, "box")).Host, "a")

		c.wantPage(client.Port{Host: b.expose(client.PortSpec{Public: true}).Host}, a, b)
		b.expose(client.PortSpec{})
		c.wantStatus(http.StatusUnauthorized, client.Port{Host: port.Host}, a, b)
		c.wantPage(port, a, b)
		b.wantAudited("port-request", "denied unauthorized", labels)
		port = b.expose(client.PortSpec{TTLSeconds: 1})
		c.Pass(2 * time.Second)
		c.wantStatus(http.StatusUnauthorized, port, a, b)

		port = b.expose(client.PortSpec{})
		must(a.Update(ctx, "box", client.Update{AutoResume: "never"}))
		must(a.Pause(ctx, "box"))
		c.want(b.visit(port), http.StatusServiceUnavailable, "snapd resume")
		must(a.Stop(ctx, "box"))
		c.wantStatus(http.StatusServiceUnavailable, port, a, b)
	})
}

func TestARequestWaitsOutADrain(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.startPreviewing("a"), c.startPreviewing("b")
		a.serveWeb()
		port := a.expose(client.PortSpec{})
		a.daemon.SetStoreDelay("packs/", 2*time.Second)
		drained := async(func() error { return errorOf(a.Drain(ctx)) })
		c.Pass(time.Second)
		atDrained := async(func() error { return a.visit(port).err() })
		c.wantPage(port, b)
		c.Check(drained())
		c.Check(atDrained())

		// With no request to another daemon, the drained one has to wait for that to look.
		must(b.Pause(ctx, "box"))
		c.Pass(time.Minute)
		c.wantPage(port, a)
		c.Equal(must(a.Sandbox(ctx, "box")).Host, "b")

		must(b.Drain(ctx))
		c.want(a.visit(port), http.StatusServiceUnavailable, "no daemon has taken it")
		c.Check(b.Undrain(ctx))
		c.wantPage(port, a)
		c.Check(b.server.Close())
		c.want(a.visit(port), http.StatusServiceUnavailable, "cannot be reached")
	})
}

func TestWhatEndsTheTokensOfAPort(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b, lacking := c.startPreviewing("a", c.keyFor("new", false)), c.startPreviewing("b", c.keyFor("new", false)), c.startPreviewing("lacking")
		box := a.serveWeb()
		port, ofNewKey := a.expose(client.PortSpec{}), must(a.withKey("new").Expose(ctx, "box", 80, client.PortSpec{}))
		c.wantPage(port, a, b, lacking)
		c.wantPage(ofNewKey, a, b)
		c.wantStatus(http.StatusUnauthorized, ofNewKey, lacking)
		move(a, lacking)
		c.wantStatus(http.StatusUnauthorized, ofNewKey, b) // the holder checks too
		move(lacking, a)
		c.wantPage(port, b)

		must(a.CreateCheckpoint(ctx, "box", client.CheckpointSpec{Name: "saved"}))
		for _, copied := range []client.Sandbox{must(a.ForkSandbox(ctx, "box", client.ForkSpec{Name: "fork"})), must(a.Create(ctx, client.Spec{Name: "from", From: "saved"}))} {
			moved := client.Port{Host: strings.Replace(port.Host, box.ID, copied.ID, 1), Query: port.Query}
			c.wantStatus(http.StatusGone, moved, a, b)
			must(a.Expose(ctx, copied.Name, 80, client.PortSpec{}))
			c.wantStatus(http.StatusUnauthorized, moved, a, b)
		}

		c.Check(b.Unexpose(ctx, "box", 80))
		c.wantStatus(http.StatusGone, port, b, a)
		again := a.expose(client.PortSpec{})
		c.wantPage(again, b, a)
		c.wantStatus(http.StatusUnauthorized, port, a, b)

		index := func() int { return len(must(c.Objects.List(ctx, a.daemon.Store.Key("ids/")))) }
		must(a.daemon.Delete(ctx, "box", model.DeleteOptions{}))
		c.Equal(index(), 2)
		a.serveWeb()
		port = a.expose(client.PortSpec{})
		c.wantStatus(http.StatusGone, again, b, a)
		c.wantStatus(http.StatusUnauthorized, client.Port{Host: port.Host, Query: again.Query}, a, b)

		// The cleaner removes the entry that a crash has left.
		must(c.Objects.Put(ctx, a.daemon.Store.Key("ids/"+box.ID+".box"), nil, objstore.Condition{}))
		for _, name := range []string{"box", "from"} {
			must(a.Pause(ctx, name))
		}
		c.Pass(2 * cleanEvery)
		c.Equal(index(), 3)
	})
}

func TestAllPortsUnderOneLastingToken(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.startPreviewing("a"), c.startPreviewing("b")
		a.serveWeb()
		for _, spec := range []client.PortSpec{{TokenHeader: "Cookie"}, {TokenHeader: "a b-Token"}, {OwnPort: true}} {
			c.wantError(errorOf(a.ExposeAll(ctx, "box", spec)), http.StatusBadRequest, client.CodeInvalid)
		}
		all := must(b.ExposeAll(ctx, "box", client.PortSpec{TokenHeader: "Traffic-Token"}))
		c.Equal([]any{all.Expires.IsZero(), strings.HasPrefix(all.At(81).URL, "https://81-")}, []any{true, true})
		must(a.Pause(ctx, "box"))
		c.Equal(must(b.ExposeAll(ctx, "box", client.PortSpec{})), all)
		c.want(b.call("GET /", "", "Host", all.At(81).Host, "Traffic-Token", all.Token), http.StatusOK, "box GET /")
		c.want(a.visit(all.At(82)), http.StatusBadGateway, "nothing listens on port 82")
		c.wantError(a.Unexpose(ctx, "box", 81), http.StatusBadRequest, client.CodeInvalid, "--all")

		one := a.expose(client.PortSpec{})
		c.wantStatus(http.StatusUnauthorized, client.Port{Host: all.At(81).Host, Query: one.Query}, a, b)
		public := must(a.ExposeAll(ctx, "box", client.PortSpec{Public: true}))
		c.wantPage(public.At(81), a, b)
		c.wantStatus(http.StatusUnauthorized, public.At(80), a, b)
		c.wantPage(all.At(80), a, b)
		c.Check(a.UnexposeAll(ctx, "box"))
		c.wantStatus(http.StatusGone, all.At(80), a, b)

		c.wantError(errorOf(a.withKey("theirs").ExposeAll(ctx, "box", client.PortSpec{Public: true})), http.StatusForbidden, client.CodeForbidden, "public_ports")
		c.wantError(errorOf(c.start("plain").ExposeAll(ctx, "box", client.PortSpec{})), http.StatusForbidden, client.CodeForbidden, "ports.domain")
	})
}

func countStoreRequests(n *node, keyPart string) *atomic.Int64 {
	var count atomic.Int64
	n.daemon.Objects.Before(func(_ context.Context, c testenv.Call) error {
		if strings.Contains(c.Key, keyPart) {
			count.Add(1)
		}
		return nil
	})
	return &count
}

func TestStrangersCostLittleAndWakeNothing(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.startPreviewing("a"), c.startPreviewing("b")
		a.serveWeb()
		port := a.expose(client.PortSpec{})
		flood := func(keyPart string, status int, host func(int) string) {
			c.Helper()
			requests, began := countStoreRequests(b, keyPart), time.Now()
			var strangers sync.WaitGroup
			for i := range 200 {
				strangers.Go(func() {
					time.Sleep(time.Duration(i) * 25 * time.Millisecond)
					if got := b.visit(client.Port{Host: host(i)}); got.status != status || slices.Contains(strings.Fields(got.body), "box") {
						c.Errorf("got %v", got)
					}
				})
			}
			strangers.Wait()
			if took := time.Since(began); requests.Load() > 16 || took > 7*time.Second {
				c.Fatalf("strangers caused %d requests in %v", requests.Load(), took)
			}
		}
		flood("ids/", http.StatusGone, func(i int) string { return fmt.Sprintf("80-%016x.preview.test", i) })
		must(a.Pause(ctx, "box"))
		flood("sandboxes/", http.StatusUnauthorized, func(int) string { return port.Host })
		c.Equal(must(a.Sandbox(ctx, "box")).State, client.Paused)
		a.expose(client.PortSpec{Public: true})
		must(a.Resume(ctx, "box"))
		c.Pass(time.Minute)
		c.wantPage(port, b)
		reads := countStoreRequests(b, "sandboxes/")
		c.wantPage(client.Port{Host: port.Host}, b, b, b)
		c.Equal(reads.Load(), int64(0))
		must(a.Stop(ctx, "box"))
		flood("sandboxes/", http.StatusServiceUnavailable, func(int) string { return port.Host })
	})
}

func TestAGuestsOriginNeverReachesTheAPI(t *testing.T) {
	inCluster(t, func(c *cluster) {
		const config = "ports: {domain: localhost}"
		a, b := c.startWith("a", config, "default"), c.startWith("b", config, "default")
		box := a.serveWeb()
		port := a.expose(client.PortSpec{})
		c.wantStatus(http.StatusUnauthorized, port, b) // without keys, a token is good at the daemon that made it
		move(a, b)
		for _, path := range []string{"/v1/sandboxes", livePath, microsandboxHealth, tunnelPath, "/openapi.json"} {
			c.want(a.call("GET "+path, "", "Host", port.Host, client.PortTokenHeader, port.Token), http.StatusOK, "box GET "+path)
			c.want(b.call("GET "+path, "", "Host", port.Host), http.StatusUnauthorized, "needs a token")
			c.want(b.call("GET "+path, "", "Host", "0"+port.Host), http.StatusGone)
		}
		c.want(a.call("GET /v1/sandboxes", "", "Host", "other.localhost"), http.StatusForbidden)
		c.want(a.call("GET /v1/sandboxes", "", "Origin", "http://"+port.Host), http.StatusForbidden)
		c.want(b.call("GET "+tunnelPath, "", visitHeader, "box "+box.ID+" 80 x"), http.StatusNotFound)
	})
}

func TestAReplyThatIsCutShortStaysSoInATunnel(t *testing.T) {
	for _, end := range []error{nil, tunnel.ErrReset} {
		inCluster(t, func(c *cluster) {
			a, b := c.startPreviewing("a"), c.startPreviewing("b")
			a.serveWeb()
			port := a.expose(client.PortSpec{})
			a.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
				if r.URL.Path != tunnelPath {
					daemon.ServeHTTP(w, r)
					return
				}
				requests, toGuest := io.Pipe()
				fromGuest, replies := io.Pipe()
				go func() {
					defer requests.Close()
					must(http.ReadRequest(bufio.NewReader(requests)))
					must(io.WriteString(replies, "HTTP/1.0 200 OK\r\n\r\nno length"))
					replies.CloseWithError(end)
				}()
				w.Header().Set(daemonHeader, countersign(a.daemon.ID()))
				carry(w, r, struct {
					io.ReadCloser
					io.Writer
				}{fromGuest, toGuest})
			})
			got, err := b.send(ctx, "GET /?"+port.Query, nil, "Host", port.Host)
			c.Equal(err == nil && got.body == "no length", end == nil)
		})
	}
}

func TestReadersOfTheBucketGetNoTunnel(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startPreviewing("a")
		box := a.serveWeb()
		port := a.expose(client.PortSpec{})
		var stored struct{ Ports []struct{ ID string } }
		data, _, err := c.Objects.Get(ctx, a.daemon.Store.Key("sandboxes/box"), objstore.Range{})
		c.Check(json.Unmarshal(must(data, err), &stored))
		for _, token := range []string{"", port.Token[1:]} {
			c.want(a.call("GET "+tunnelPath, "", daemonHeader, sign(a.daemon.ID()), "Authorization", "Bearer theirs",
				visitHeader, "box "+box.ID+" 80 "+stored.Ports[0].ID, client.PortTokenHeader, token), http.StatusUnauthorized, "token")
		}
	})
}

func TestASandboxIsFoundByItsIDAndHasLastingTokens(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.startPreviewing("a"), c.startPreviewing("b")
		box, plain := a.create(), must(a.Create(ctx, client.Spec{Name: "plain"}))
		a.expose(client.PortSpec{})
		reads := countStoreRequests(b, "sandboxes/")
		c.Equal([]any{must(a.daemon.Find(ctx, box.ID)).Name, must(b.daemon.Find(ctx, box.ID)).Name, reads.Load()}, []any{"box", "box", int64(1)})
		c.Equal(must(b.daemon.Find(ctx, plain.ID)).Name, "plain")

		key := policy.TokenKey(sha256.Sum256([]byte("ours")))
		token := must(a.daemon.LastingToken(key, box.ID, "files"))
		c.Equal(must(b.daemon.LastingToken(key, box.ID, "files")), token)
		c.Equal(slices.Contains([]string{
			must(b.daemon.LastingToken(key, box.ID, "jobs")), must(b.daemon.LastingToken(key, plain.ID, "files")),
			must(b.daemon.LastingToken(sha256.Sum256([]byte("other")), box.ID, "files")),
		}, token), false)

		must(a.daemon.Delete(ctx, "box", model.DeleteOptions{}))
		a.create()
		for _, id := range []string{box.ID, "0123456789abcdef", "", "../x"} {
			c.Equal(errcode.Of(errorOf(b.daemon.Find(ctx, id))), errcode.NotFound)
		}
	})
}

// The certificate of package httptest is for *.example.com. Only its loopback server is dialled.
func TestNamesShareTheAPIsListenerAndCertificate(t *testing.T) {
	c := newCluster(fleet.New(t))
	a := c.startWith("a", "ports: {domain: 'https://example.com'}", "default")
	a.serveWeb()
	server := httptest.NewTLSServer(a)
	defer server.Close()
	browser := server.Client()
	browser.Transport.(*http.Transport).DialContext = func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("tcp", server.Listener.Addr().String())
	}
	named, own := a.expose(client.PortSpec{}), a.expose(client.PortSpec{OwnPort: true})
	reply := must(browser.Get(named.URL))
	defer reply.Body.Close()
	c.Equal([]any{string(must(io.ReadAll(reply.Body))), reply.Cookies()[0].Secure, reply.Cookies()[0].Domain}, []any{"box GET /", true, ""})

	own.Token = named.Token
	direct := must(http.DefaultClient.Do(must(own.NewRequest(ctx, http.MethodGet, "/page", nil))))
	defer direct.Body.Close()
	c.Equal([]any{own.Host, string(must(io.ReadAll(direct.Body)))}, []any{"127.0.0.1", "box GET /page"})
}
