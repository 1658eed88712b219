package testenv

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// builds maps a command's name to the func() (string, error) that builds it once.
var builds sync.Map

// binDir is readable by all users, because some tests run a binary as another user.
var binDir = sync.OnceValues(func() (string, error) {
	dir, err := newScratch()
	if err != nil {
		return "", err
	}
	onCleanup(dir.remove)
	onCleanup(forbidCaching)
	return dir.path, os.Chmod(dir.path, 0o755)
})

// forbidCaching keeps go test from caching this run's result. The cache knows the
// files that the test process itself read, but not the sources of the programs
// that it built, so it would report a pass after they had changed. The process
// lists the files that it read in a log. This function removes that log, and go
// test caches no result without it.
func forbidCaching() error {
	log := flag.Lookup("test.testlogfile")
	if log == nil || log.Value.String() == "" {
		return nil
	}
	return os.RemoveAll(log.Value.String())
}

// startEnv is read early: a test that sets HOME or XDG_CACHE_HOME would
// otherwise build with empty Go caches.
var startEnv = os.Environ()

// Binary returns the path of ./cmd/NAME, built without cgo, once per process.
// NAME may be a path that leads out of cmd. All binaries share one directory, as they do in
// bin/. The result of a test run that calls it is never cached.
func Binary(t testing.TB, name string) string {
	t.Helper()
	path, err := Build(name)
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// Build is Binary for programs that are not tests. They call Cleanup at the end.
func Build(name string) (string, error) {
	once, _ := builds.LoadOrStore(name, sync.OnceValues(func() (string, error) { return build(name) }))
	return once.(func() (string, error))()
}

func build(name string) (string, error) {
	root, err := Root()
	if err != nil {
		return "", err
	}
	dir, err := binDir()
	if err != nil {
		return "", err
	}
	return filepath.Join(dir, filepath.Base(name)), goBuild(root, "./"+filepath.Join("cmd", name), dir)
}

// goBuild puts the program of a module's main package into dir. Go caches the
// programs that `go run` links, but not those of `go build`. So this is a `go run`
// that copies the program instead of running it, and the test processes of all
// packages share one link.
func goBuild(module, pkg, dir string) error {
	return runIn(module, "go", "run", "-buildvcs=false", "-ldflags=-s", "-exec=cp", pkg, dir)
}

// runIn runs a program in dir, with the environment that this process started with.
func runIn(dir, program string, args ...string) error {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env = dir, append(append([]string{}, startEnv...), "CGO_ENABLED=0", "PWD="+dir)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s %q: %w\n%s", program, args, err, out)
	}
	return nil
}
