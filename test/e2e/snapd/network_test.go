package snapd_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"wsfs/internal/base/audit"
	"wsfs/internal/testenv"
)

// loopbackOnly are settings under which guests reach only servers of the test.
// Every name that a test lists has its address here, so no resolver is asked.
const loopbackOnly = `private_networks: [127.0.0.1, 127.0.0.2]
hosts: {files.test: 127.0.0.1, a.wild.test: 127.0.0.1, other.test: 127.0.0.1, inside.test: 127.0.0.3}
`

// expect waits for an entry whose reason has all the parts.
func (p policed) expect(t *testing.T, sandbox, action, target, outcome string, parts ...string) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("the audit log has %s %s %s %s %q", sandbox, action, target, outcome, parts), func() bool {
		for line := range strings.Lines(p.log()) {
			if !strings.HasSuffix(line, "\n") {
				break
			}
			e := decode[audit.Entry](line)
			if e.Sandbox == sandbox && e.Action == action && e.Target == target && e.Outcome == outcome &&
				!slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(e.Reason, part) }) {
				return true
			}
		}
		return false
	})
}

// tcpServer serves on a loopback address, and counts its connections.
func tcpServer(t *testing.T, addr string, serve func(*net.TCPConn)) (port int, connections *atomic.Int32) {
	listener := must(net.Listen("tcp", addr+":0"))
	t.Cleanup(func() { _ = listener.Close() })
	connections = new(atomic.Int32)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			connections.Add(1)
			go func() {
				defer conn.Close()
				serve(conn.(*net.TCPConn))
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port, connections
}

func TestEgress(t *testing.T) {
	t.Parallel()
	blob := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(blob)
	digest := fmt.Sprintf("%x", sha256.Sum256(blob))
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/blob" {
			_, _ = w.Write(blob)
		} else {
			fmt.Fprint(w, "hello")
		}
	}))
	t.Cleanup(web.Close)
	webPort := web.Listener.Addr().(*net.TCPAddr).Port
	greet := func(c *net.TCPConn) { fmt.Fprint(c, "reached") }
	summer, _ := tcpServer(t, "127.0.0.1", func(c *net.TCPConn) {
		data, _ := io.ReadAll(c)
		fmt.Fprintf(c, "%x", sha256.Sum256(data))
	})
	endless, streams := tcpServer(t, "127.0.0.1", func(c *net.TCPConn) {
		for err := error(nil); err == nil; {
			_, err = io.Copy(c, bytes.NewReader(blob))
		}
	})
	silent, held := tcpServer(t, "127.0.0.1", func(c *net.TCPConn) { _, _ = io.Copy(io.Discard, c) })
	literal, _ := tcpServer(t, "127.0.0.2", greet)
	second, reachedSecond := tcpServer(t, "127.0.0.1", greet)
	unlisted, reachedUnlisted := tcpServer(t, "127.0.0.2", greet)
	inside, reachedInside := tcpServer(t, "127.0.0.3", greet)

	config := newPolicy(t, loopbackOnly)
	d := newDaemon(t, testenv.Dir(t), "--config", config.path("config.yaml"))
	d.create("box", "--egress", fmt.Sprintf("files.test:%d,files.test:%d,files.test:%d,files.test:%d,*.wild.test:%[1]d,127.0.0.2:%[5]d,inside.test:*",
		webPort, summer, endless, silent, literal))
	d.create("closed")
	fetch := fmt.Sprintf("wget -qO- http://files.test:%d/", webPort)
	refused := func(d *daemon, host string, port int) {
		d.t.Helper()
		contains(d.t, d.fails(1, "exec", "box", "--", "nc", host, fmt.Sprint(port)), "refused")
	}
	standIns := strings.Fields(d.sh("box", `nslookup files.test | sed -n '/^Name/{n;s/Address: //p}' | sort`))
	equal(t, "stand-in addresses", len(standIns), 2)

	t.Run("listed hosts work for any program", func(t *testing.T) {
		d := d.in(t)
		equal(t, "by name", d.sh("box", fmt.Sprintf("%s; wget -qO- http://A.Wild.test.:%d/", fetch, webPort)), "hellohello")
		config.expect(t, "box", "connect", fmt.Sprint("files.test:", webPort), audit.OK)
		// The server answers only once the guest has closed its half.
		equal(t, "a download, sent back", d.sh("box", fmt.Sprintf("%sblob > /tmp/blob; nc files.test %d < /tmp/blob", fetch, summer)), digest)
		// The test's servers are all on loopback, which in a guest is its own unless routed out.
		d.sh("box", "sysctl -w net.ipv4.conf.snap0.route_localnet=1; ip route add 127.0.0.2 dev snap0 table local")
		equal(t, "by address", d.sh("box", fmt.Sprint("nc 127.0.0.2 ", literal)), "reached")
	})
	t.Run("the rest is refused and audited", func(t *testing.T) {
		d := d.in(t)
		contains(t, d.fails(1, "exec", "box", "--", "nc", "other.test", fmt.Sprint(second)), "bad address")
		config.expect(t, "box", "lookup", "other.test", audit.Denied, "other.test", "--egress", "defaults.egress")
		refused(d, "files.test", second)
		config.expect(t, "box", "connect", fmt.Sprint("files.test:", second), audit.Denied, "files.test", "defaults.egress")
		refused(d, standIns[1], second)
		refused(d, "127.0.0.2", unlisted)
		config.expect(t, "box", "connect", fmt.Sprint("127.0.0.2:", unlisted), audit.Denied)
		refused(d, "inside.test", inside)
		config.expect(t, "box", "connect", fmt.Sprint("inside.test:", inside), audit.Denied, "127.0.0.3", "private_networks")
		contains(t, d.sh("box", "traceroute -n -m 1 -q 1 "+standIns[0]), "!A")

		contains(t, d.fails(1, "exec", "closed", "--", "sh", "-c", fetch), "bad address")
		config.expect(t, "closed", "lookup", "files.test", audit.Denied)
		equal(t, "connections that got out", reachedSecond.Load()+reachedUnlisted.Load()+reachedInside.Load(), 0)
	})
	t.Run("a pause resets connections and keeps stand-ins", func(t *testing.T) {
		d := d.in(t)
		job := d.detach("box", fmt.Sprintf("nc files.test %d -e sh -c 'cat >/dev/null 2>/tmp/why'", endless))
		testenv.Eventually(t, "the download has begun", func() bool { return streams.Load() == 1 })
		d.snapd("pause", "box")
		d.snapd("resume", "box")
		d.fails(1, "wait", "box", job)
		contains(t, d.sh("box", "cat /tmp/why"), "reset")
		equal(t, "by cached addresses", d.sh("box", fmt.Sprintf("wget -qO- http://%s:%d/ http://[%s]:%[2]d/", standIns[0], webPort, standIns[1])), "hellohello")
		if testenv.IsLong() {
			d.snapd("fork", "box", "copy")
			equal(t, "after a fork", d.sh("box", fetch)+d.sh("copy", fetch), "hellohello")
		}
	})
	t.Run("a flood harms only its sandbox", func(t *testing.T) {
		testenv.Long(t)
		const maxConnections = 256 // as the manual says
		d := d.in(t)
		job := d.detach("box", fmt.Sprintf("mkfifo /tmp/never; exec 3<>/tmp/never; for i in $(seq %d); do nc %s %d <&3 & done; wait",
			maxConnections+4, standIns[0], silent))
		config.expect(t, "box", "connect", fmt.Sprint("files.test:", silent), audit.Denied, "connections open")
		testenv.Eventually(t, "the server has them all", func() bool { return held.Load() == maxConnections })
		equal(t, "another sandbox", d.sh("copy", fetch), "hello")
		must(0, d.api.Signal(t.Context(), "box", job, 9))
		d.await("box", fetch)
	})
}
