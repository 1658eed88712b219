package snapd_test

import (
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
)

// visitsModule serves a count that lives only in its memory.
const visitsModule = `import socket
server = socket.create_server(("127.0.0.1", 8000))
for visit in range(1, 100):
    with server.accept()[0] as conn, conn.makefile("rb") as request:
        while request.readline().strip():
            pass
        conn.sendall(f"HTTP/1.0 200 OK\r\n\r\nvisit {visit} of {__file__}".encode())
`

func visitsWheel() []byte {
	var wheel bytes.Buffer
	w := zip.NewWriter(&wheel)
	for name, text := range map[string]string{
		"visits.py":                     visitsModule,
		"visits-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: visits\nVersion: 1.0\n",
		"visits-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"visits-1.0.dist-info/RECORD":   "",
	} {
		must(io.WriteString(must(w.Create(name)), text))
	}
	must(0, w.Close())
	return wheel.Bytes()
}

func TestAPythonAppIsInstalledServedAndWoken(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	wheel := visitsWheel()
	index := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(wheel) }))
	t.Cleanup(index.Close)
	allowed := fmt.Sprint("files.test:", index.Listener.Addr().(*net.TCPAddr).Port)
	second, reached := tcpServer(t, "127.0.0.1", func(*net.TCPConn) {})
	config := newPolicy(t, loopbackOnly)
	d := newDaemon(t, testenv.Dir(t), "--config", config.path("config.yaml"))
	d.snapd("create", "box", "--image", registry.Python(t), "--memory", "256", "--egress", allowed, "--cold")

	d.sh("box", `python -m venv --without-pip --system-site-packages venv
		venv/bin/python -m pip install -q --no-index --no-cache-dir --no-compile --disable-pip-version-check http://`+allowed+`/visits-1.0-py3-none-any.whl
		venv/bin/python -m visits >/dev/null 2>&1 &`)
	page := d.expose("box", 8000)
	var first string
	testenv.Eventually(t, "the app listens", func() bool {
		first = visit(page.URL)
		return !strings.HasPrefix(first, "502")
	})
	contains(t, first, "200 visit 1 of /workspace/venv/")
	d.snapd("pause", "box")
	contains(t, visit(page.URL), "200 visit 2 of")
	equal(t, "state", d.state("box"), client.Running)

	const noHost, noConnection = 6, 7 // curl's statuses
	for host, status := range map[string]int{"other.test": noHost, "files.test": noConnection} {
		d.fails(status, "exec", "box", "--", "curl", "-sS", fmt.Sprintf("http://%s:%d/", host, second))
	}
	config.expect(t, "box", "connect", fmt.Sprint("files.test:", second), audit.Denied)
	equal(t, "connections to the second server", reached.Load(), 0)

	t.Run("an interpreter outlasts its daemon", func(t *testing.T) { testAnInterpreterOutlastsItsDaemon(t, d.in(t)) })
}
