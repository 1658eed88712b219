package registry

import (
	"errors"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/testenv"
)

// WebClients returns the reference of an image that is Python with Node, httpx and requests, and
// whose only root certificates are these, in PEM.
func WebClients(t testing.TB, roots []byte) string {
	t.Helper()
	for _, tool := range []string{debianPython, "curl", "git", "node", "busybox", "ldd"} {
		testenv.Tool(t, tool)
	}
	root, err := testenv.Root()
	if err != nil {
		t.Fatal(err)
	}
	found, _ := filepath.Glob(filepath.Join(root, ".tools/python-env/lib/*/site-packages/httpx"))
	if len(found) == 0 {
		testenv.Require(t, errors.New("httpx is missing; scripts/python-env.sh installs it"))
	}
	clients := func() ([]byte, error) { return clientsLayer(filepath.Dir(found[0]), t.TempDir(), roots) }
	ref, err := pushOnce("clients:test", v1.Config{Env: []string{searchPath, "LANG=C.UTF-8"}}, pythonLayer, pipLayer, nodeLayer, clients)()
	if err != nil {
		t.Fatal(err)
	}
	return ref
}

// clientsLayer copies packages from a venv, and compiles them in the directory scratch.
func clientsLayer(venvSite, scratch string, roots []byte) ([]byte, error) {
	python, err := filepath.EvalSymlinks(debianPython)
	if err != nil {
		return nil, err
	}
	l, site := &layer{has: map[string]bool{}}, "/usr/local/lib/"+path.Base(python)+"/dist-packages"
	for _, name := range []string{"httpx", "httpcore", "h11", "certifi", "idna", "requests", "urllib3"} {
		l.fail(os.CopyFS(filepath.Join(scratch, name), os.DirFS(filepath.Join(venvSite, name))))
	}
	l.fail(exec.Command(debianPython, "-Im", "compileall", "-qf", "--invalidation-mode", "unchecked-hash", "-d", site, scratch).Run())
	l.copyDirTo(scratch, site)
	l.file("/etc/ssl/certs/ca-certificates.crt", 0o644, string(roots))
	return l.close()
}
