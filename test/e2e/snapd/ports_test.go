package snapd_test

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// visit returns the status and the body of a page, as one text.
func visit(url string, headers ...string) string {
	request := must(http.NewRequest(http.MethodGet, url, nil))
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	reply, err := (&http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}).Do(request)
	if err != nil {
		return err.Error()
	}
	defer reply.Body.Close()
	return fmt.Sprint(reply.StatusCode, " ", strings.TrimSpace(string(must(io.ReadAll(reply.Body)))))
}

func (d *daemon) expose(name string, port int, flags ...string) client.Port {
	d.t.Helper()
	return decode[client.Port](d.snapd(append([]string{"expose", name, strconv.Itoa(port), "--json"}, flags...)...))
}

func addressOf(p client.Port) string { return net.JoinHostPort(p.Host, strconv.Itoa(p.Port)) }

// isFree finds out by listening, which sends nothing to whoever has the port now.
func isFree(p client.Port) bool {
	listener, err := net.Listen("tcp", addressOf(p))
	return err == nil && listener.Close() == nil
}

// site serves a page on port 80 of the IPv4 loopback and on 86 of the IPv6 one,
// and an echo behind an upgrade on 81.
const site = `mkdir -p /www/cgi-bin; cd /www; echo page > index.html
printf '#!/bin/sh\necho; echo "$QUERY_STRING|$HTTP_COOKIE|$HTTP_SNAPD_TOKEN"' > cgi-bin/seen
cat > echo <<'END'
#!/bin/sh
while read -r line && [ ${#line} -gt 1 ]; do :; done
printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'
exec cat
END
chmod +x echo cgi-bin/seen
httpd -p 127.0.0.1:80; httpd -p '[::1]:86'; nc -ll -p 81 -e ./echo >/dev/null 2>&1 &
until netstat -ltn | grep -q ':81 '; do sleep 0.1; done`

// upgrade returns a check that a new connection to the echo is still open.
func upgrade(t *testing.T, p client.Port) (echoes func() bool) {
	r := must(p.NewRequest(t.Context(), http.MethodGet, "/", nil))
	conn := must(net.Dial("tcp", r.URL.Host))
	t.Cleanup(func() { _ = conn.Close() })
	must(0, conn.SetDeadline(time.Now().Add(patience)))
	fmt.Fprintf(conn, "GET /?%s HTTP/1.1\r\nHost: %s\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n", p.Query, r.Host)
	from := bufio.NewReader(conn)
	reply := must(http.ReadResponse(from, nil))
	defer reply.Body.Close()
	equal(t, "status of the upgrade", reply.StatusCode, http.StatusSwitchingProtocols)
	return func() bool {
		fmt.Fprintln(conn, "ping")
		line, _ := from.ReadString('\n')
		return line == "ping\n"
	}
}

func TestExposedPorts(t *testing.T) {
	t.Parallel()
	// Each daemon has an address to itself, so that no other test takes a port that it has freed.
	env, config := testenv.Dir(t), newPolicy(t, "ports: {listen: 127.0.0.5}")
	flags := []string{"--config", config.path("config.yaml"), "--lease", "5s"}
	d := newDaemon(t, env, flags...)
	d.create("box")
	d.sh("box", site)
	web := d.expose("box", 80)
	bare := "http://" + addressOf(web) + "/"

	equal(t, "URL", web.URL, bare+"?"+web.Query)
	equal(t, "the token's life in minutes", time.Until(web.Expires).Round(10*time.Minute), time.Hour)
	equal(t, "by the query", visit(web.URL), "200 page")
	equal(t, "what the guest sees", visit(bare+"cgi-bin/seen?a=1&"+web.Query+"&b=2", client.PortTokenHeader, web.Token,
		"Cookie", fmt.Sprintf("snapd_token_%d=%s; own=1", web.Port, web.Token)), "200 a=1&b=2|own=1|")
	again := d.expose("box", 80, "--ttl", "1s")
	equal(t, "a new token for the same address", again.Port == web.Port && again.Token != web.Token, true)

	public := d.expose("box", 86, "--public")
	equal(t, "a public port on IPv6's loopback", visit(public.URL), "200 page")
	d.expose("box", 86)
	contains(t, visit(public.URL), "401")
	unused := d.expose("box", 99)
	contains(t, visit(unused.URL), "502", "nothing listens on port 99")

	echo := d.expose("box", 81)
	echoes := upgrade(t, echo)
	equal(t, "an upgraded connection works", echoes(), true)
	d.snapd("unexpose", "box", "81")
	equal(t, "it works after unexpose", echoes(), false)
	equal(t, "its port is free", isFree(echo), true)
	contains(t, visit("http://"+addressOf(d.expose("box", 81))+"/?"+echo.Query), "401")

	for _, args := range []string{"expose box 0", "expose box http", "unexpose box 65536", "expose box 80 --public --ttl 1h", "expose box 80 --ttl 0", "expose box", "unexpose box 80 --all"} {
		d.fails(2, strings.Fields(args)...)
	}
	contains(t, d.fails(2, "expose", "box", "80", "--ttl", "9999h"), "720h")
	contains(t, d.fails(1, "expose", "nobody", "80"), "no sandbox")

	// The daemon's end pauses the sandbox, and only a good token wakes it.
	equal(t, "the daemon's status", d.signal(syscall.SIGTERM), 0)
	d = d.serve(flags...)
	contains(t, visit(bare), "401", "needs a token")
	contains(t, visit(bare+"?"+unused.Query), "401", "not one for this port")
	time.Sleep(time.Until(again.Expires))
	contains(t, visit(again.URL), "401", "expired")
	config.expect(t, "box", "port-request", "80", audit.Denied, "expired")
	equal(t, "state after bad tokens", d.state("box"), client.Paused)

	d.snapd("fork", "box", "copy")
	equal(t, "the fork's ports", strings.TrimSpace(d.snapd("ports", "copy", "--json")), "[]")
	answers := make(chan string)
	for range 4 {
		go func() { answers <- visit(web.URL) }()
	}
	for range 4 {
		equal(t, "a request that wakes it", <-answers, "200 page")
	}
	config.expect(t, "box", "wake", "80", audit.OK)

	record, _, err := env.Open(t).Get(t.Context(), "ns/default/sandboxes/box", objstore.Range{})
	kept := string(must(record, err)) + d.snapd("ports", "box") + d.snapd("ports", "box", "--json") + config.log()
	contains(t, kept, bare)
	equal(t, "a token is in a record, listing or log", strings.Contains(kept, web.Token), false)

	// A port stays with its daemon until another is asked to expose it, and its requests follow the sandbox.
	d.snapd("pause", "box")
	other := newDaemon(t, env, "--config", newPolicy(t, "ports: {listen: 127.0.0.6}").path("config.yaml"))
	other.snapd("resume", "box")
	equal(t, "at its first address", visit(web.URL), "200 page")
	equal(t, "exposed through the first daemon", visit(d.expose("box", 80).URL), "200 page")
	moved := other.expose("box", 80)
	equal(t, "on the other daemon", visit(moved.URL), "200 page")
	d.snapd("unexpose", "copy", "80") // it has none, which is no error
	other.snapd("rm", "box")
	equal(t, "rm frees the port", isFree(moved), true)
	testenv.Eventually(t, "the first daemon has freed its ports", func() bool { return isFree(web) && isFree(unused) })
}

func TestAPreviewURLOutlastsADrain(t *testing.T) {
	t.Parallel()
	const key = "key-of-both"
	env := testenv.Dir(t)
	start := func(name, howTheKeyIsKnown string) *daemon {
		p := newPolicy(t, "ports: {domain: localhost}\nnamespaces: {default: {keys: [{name: us, operator: true, "+howTheKeyIsKnown+"}]}}")
		return newShell(t, env, "KEY="+key).serve("--config", p.path("config.yaml"), "--host-name", name, "--lease", "5s").as(key)
	}
	first, second := start("first", "env: KEY"), start("second", fmt.Sprintf("sha256: '%x'", sha256.Sum256([]byte(key))))
	first.create("box")
	first.sh("box", site+`; printf '#!/bin/sh\necho; echo begun; exec sleep 1000' > cgi-bin/stream; chmod +x cgi-bin/stream`)
	open := func(p client.Port, path string) *bufio.Reader {
		t.Helper()
		reply := must((&http.Client{Timeout: patience}).Do(must(p.NewRequest(t.Context(), http.MethodGet, path, nil))))
		t.Cleanup(func() { _ = reply.Body.Close() })
		equal(t, "the status of "+path, reply.StatusCode, http.StatusOK)
		return bufio.NewReader(reply.Body)
	}
	web := first.expose("box", 80)
	equal(t, "URL", web.URL, fmt.Sprintf("http://80-%s.localhost:%s/?%s", must(first.api.Sandbox(t.Context(), "box")).ID, must(url.Parse(first.url)).Port(), web.Query))
	equal(t, "before the drain", must(open(web, "/").ReadString('\n')), "page\n")
	own := first.expose("box", 86, "--own-port", "--token-header", "Own-Token")
	equal(t, "the host of a port of its own", own.Host, "127.0.0.1")
	equal(t, "with the token in its header", visit("http://"+addressOf(own), "Own-Token", own.Token), "200 page")
	contains(t, visit("http://"+addressOf(own), "Other-Token", own.Token), "401")
	first.snapd("unexpose", "box", "86")
	first.snapd("drain")
	equal(t, "after the drain", must(open(web, "/").ReadString('\n')), "page\n")
	equal(t, "its host", must(first.api.Sandbox(t.Context(), "box")).Host, "second")
	equal(t, "a stream through the drained daemon", must(open(web, "/cgi-bin/stream").ReadString('\n')), "begun\n")

	// The second daemon signs this token, and the first takes it.
	all := decode[client.Port](first.snapd("expose", "box", "--all", "--json"))
	contains(t, second.snapd("ports", "box"), "all", "http://PORT-")
	echo := all.At(81)
	echo.URL, echo.Port = strings.Replace(web.URL, "//80-", "//81-", 1), web.Port
	echoes := upgrade(t, echo)
	equal(t, "an upgraded connection works", echoes(), true)
	second.snapd("unexpose", "box", "--all")
	equal(t, "it works after unexpose", echoes(), false)
}

func TestPortsUnderThePolicyAndIdlePause(t *testing.T) {
	t.Parallel()
	probe := must(net.Listen("tcp", "127.0.0.4:0"))
	only := probe.Addr().(*net.TCPAddr).Port
	must(0, probe.Close())
	config := newPolicy(t, fmt.Sprintf("ports: {listen: 127.0.0.4, range: %d-%[1]d}\nnamespaces: {default: {}}", only))
	d := newDaemon(t, testenv.Dir(t), "--config", config.path("config.yaml"))
	d.create("box", "--idle-pause", "2s")
	d.sh("box", site)
	contains(t, d.fails(1, "expose", "box", "81", "--public"), "public_ports")
	config.expect(t, "box", "publish-port", "81", audit.Denied)
	echo := d.expose("box", 81)
	equal(t, "address", addressOf(echo), fmt.Sprint("127.0.0.4:", only))
	contains(t, d.fails(1, "expose", "box", "80"), "ports.range")

	// A pause would cut this connection.
	echoes := upgrade(t, echo)
	for start := time.Now(); time.Since(start) < 4*time.Second; time.Sleep(200 * time.Millisecond) {
		equal(t, "the connection is open", echoes(), true)
	}
	d.snapd("unexpose", "box", "81")
	testenv.Eventually(t, "it is paused", func() bool { return d.state("box") == client.Paused })
	web := d.expose("box", 80)
	equal(t, "state after expose", d.state("box"), client.Paused)
	equal(t, "a request that wakes it", visit(web.URL), "200 page")
	d.snapd("kill", "box")
	contains(t, visit(web.URL), "503", "snapd start")
}
