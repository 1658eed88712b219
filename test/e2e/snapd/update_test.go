package snapd_test

import (
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// holdConnections greets each connection to a port of loopback, and keeps it open.
func holdConnections(t *testing.T) (port int) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				fmt.Fprintln(conn, "hello")
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func (d *daemon) diskKiB(name string) int {
	return must(strconv.Atoi(strings.TrimSpace(d.sh(name, "df -k / | awk 'NR == 2 {print $2}'"))))
}

func TestSettingsChangeInPlace(t *testing.T) {
	t.Parallel()
	port, p := holdConnections(t), newPolicy(t, "")
	p.put("config.yaml", "private_networks: [127.0.0.1]\nhosts: {held.test: 127.0.0.1}\n")
	d := newDaemon(t, testenv.Dir(t), "--config", p.path("config.yaml"))
	d.create("box", "--env", "OLD=1")
	contains(t, d.fails(2, "update", "box"), "give a setting")

	d.snapd("update", "box", "--add-egress", "held.test:*", "--env", "PORT="+strconv.Itoa(port), "--remove-env", "OLD", "--ttl", "1h", "--on-ttl", "pause")
	extended := decode[client.Sandbox](d.snapd("update", "box", "--ttl", "1s", "--extend-only", "--json"))
	equal(t, "its time to live, which was longer", extended.TTLSeconds, 3600.0)
	job := d.detach("box", `mkfifo /tmp/in; exec nc held.test $PORT <> /tmp/in > /tmp/got$OLD`)
	d.await("box", "grep -q hello /tmp/got")
	said := d.snapd("update", "box", "--egress", "", "--memory", "320", "--cpus", "2", "--disk", "40G")
	contains(t, said, "from its next boot: memory 320M, cpus 2, disk 40G (a start or `resume --cold`)")
	equal(t, "the connection has ended", decode[client.Job](d.try(nil, "snapd", "wait", "box", job, "--json").stdout).Done, true)
	contains(t, d.sh("box", "nc held.test $PORT < /dev/null 2>&1 || :"), "refused") // although the guest knows the name
	contains(t, d.snapd("status", "box"), "next boot", "ttl left", "on-ttl")

	d.sh("box", "echo kept > /kept")
	d.snapd("stop", "box")
	equal(t, "the start", d.snapd("start", "box"), "box is running\n")
	equal(t, "CPUs and files", d.sh("box", "grep -c ^processor /proc/cpuinfo; cat /kept"), "2\nkept\n")
	equal(t, "the disk has grown", d.diskKiB("box") > 38<<20, true)
	equal(t, "the memory has", d.sh("box", "awk '/MemTotal/ {print ($2 > 256 * 1024)}' /proc/meminfo"), "1\n")
}

func TestAFullDiskGrowsOnWholeFiles(t *testing.T) {
	testenv.Long(t)
	d := newDaemon(t, testenv.Dir(t), "--whole-files")
	d.snapd("create", "box", "--memory", "256", "--disk", "64M", "--cold")
	d.sh("box", "echo kept > /kept; dd if=/dev/zero of=/full bs=1M 2> /dev/null || :")
	d.snapd("pause", "box")
	d.snapd("update", "box", "--disk", "1T")
	equal(t, "the boot", d.snapd("resume", "box", "--cold"), "box is running\n")
	equal(t, "the disk has grown", d.diskKiB("box") > 900<<20, true)
	equal(t, "it takes more", d.sh("box", "cp /full /second; sync; cat /kept"), "kept\n")
}

func TestOnlyTheBackgroundOfAJobKeepsASandboxAwake(t *testing.T) {
	testenv.Long(t)
	d := newDaemon(t, testenv.Dir(t))
	const writer = "for i in $(seq 40); do echo $i >> log; sleep 0.3; done; touch done"
	for _, c := range []struct{ name, mode, script string }{
		{"cpu", "fuse", "timeout 12 sh -c 'while :; do :; done' || touch done"}, {"fuse", "fuse", writer}, {"bridge", "bridge", writer},
	} {
		d.create(c.name, "--workspace", c.name, "--workspace-mode", c.mode)
		d.snapd("exec", c.name, "--service", "--", "sh", "-c", "while :; do for i in $(seq 2000); do :; done; date >> service; sleep 0.2; done")
		d.sh(c.name, "sleep 1000 & ("+c.script+") > /dev/null 2>&1 &")
		d.snapd("update", c.name, "--idle-pause", "5s")
		d.reaches(c.name, client.Paused)
		d.wsfs("ls", c.name, "done")
	}
}

// certify writes a new certificate for 127.0.0.1, and returns it.
func (p policed) certify() *x509.Certificate {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der := must(x509.CreateCertificate(strings.NewReader(string(public)), template, template, public, private))
	p.put("cert", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})))
	p.put("cert-key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(private))})))
	return must(x509.ParseCertificate(der))
}

func TestTheConfigFileIsReadAgain(t *testing.T) {
	t.Parallel()
	const (
		secure = "tls: {cert: cert, key: cert-key}\n"
		ours   = secure + "namespaces:\n  default: {keys: [{name: us, file: key, operator: true}]}\n"
		theirs = "  rivals: {keys: [{name: them, file: their-key}]}\n"
	)
	p := newPolicy(t, ours)
	p.certify()
	p.put("key", "first")
	p.put("their-key", "theirs")
	d := newDaemon(t, testenv.Dir(t), "--config", p.path("config.yaml"))
	unverified := &tls.Config{InsecureSkipVerify: true} //nolint:gosec // the test compares the certificate itself
	web := &http.Client{Transport: &http.Transport{TLSClientConfig: unverified}}
	defer web.CloseIdleConnections()
	health := func(key string) (client.Health, error) {
		return must(client.New(d.url, client.Options{APIKey: key, HTTPClient: web})).Health(t.Context())
	}
	works := func(key string) bool { _, err := health(key); return err == nil }
	reported := func(problem string) {
		t.Helper()
		must(0, d.process.Process.Signal(syscall.SIGHUP))
		testenv.Eventually(t, "the daemon reports "+problem, func() bool { return strings.Contains(must(health("second")).ConfigProblem, problem) })
	}
	request := must(http.NewRequestWithContext(t.Context(), http.MethodGet, d.url+"/v1/events?follow=true", nil))
	request.Header.Set("Authorization", "Bearer first")
	stream := must(web.Do(request))
	defer stream.Body.Close()

	p.put("key", "second")
	renewed := p.certify()
	p.set(ours + theirs)
	testenv.Eventually(t, "the new keys work", func() bool { return works("theirs") })
	equal(t, "the old key and the new one", fmt.Sprint(works("first"), works("second")), "false true")
	conn := must(tls.Dial("tcp", strings.TrimPrefix(d.url, "https://"), unverified))
	equal(t, "the certificate is the new one", conn.ConnectionState().PeerCertificates[0].Equal(renewed), true)
	must(0, conn.Close())

	for text, problem := range map[string]string{
		ours + "  rivals: {keys: [": "line", secure: "lists no namespaces", secure + "namespaces: {default: {}}": "has no keys",
	} {
		p.set(text)
		reported(problem)
		equal(t, "the earlier keys are in force", fmt.Sprint(works(""), works("theirs")), "false true")
	}
	equal(t, "what others are told", must(health("theirs")).ConfigProblem, "")

	writer := must(os.OpenFile(p.path("config.yaml"), os.O_WRONLY|os.O_TRUNC, 0))
	must(writer.WriteString("audit_log: other\n" + ours))
	reported("is still being written")
	must(0, writer.Close())
	reported("need a restart: audit_log")
	equal(t, "the dropped namespace's key works", works("theirs"), false)
	contains(t, p.log(), `"action":"reload"`, `"outcome":"failed"`)

	// The call that began under the first key has lasted, and ends only with the daemon.
	equal(t, "the exit status", d.signal(syscall.SIGTERM), 0)
	contains(t, string(must(io.ReadAll(stream.Body))), "shutting down")
}
