// Package testenv provides what tests and benchmarks run against: a real MinIO,
// a proxy and hooks that inject faults, a store in memory, and our own binaries.
// It also decides which tests run at each level; see levels.go.
//
// A package that uses MinIO, S3 or Binary should clean up after them with
//
//	func TestMain(m *testing.M) { testenv.Main(m) }
package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"
)

// No test, and no program that one starts, may ask a cloud for this machine's login.
func init() {
	_ = os.Setenv("AWS_EC2_METADATA_DISABLED", "true") // these fail only for a malformed name
	for _, name := range []string{"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"} {
		_ = os.Unsetenv(name)
	}
}

// Main runs the tests, calls Cleanup and exits.
func Main(m *testing.M) {
	code := m.Run()
	if err := Cleanup(); err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		code = max(code, 1)
	}
	os.Exit(code)
}

var cleanups struct {
	sync.Mutex
	funcs []func() error
}

func onCleanup(f func() error) {
	cleanups.Lock()
	defer cleanups.Unlock()
	cleanups.funcs = append(cleanups.funcs, f)
}

// Cleanup stops the shared MinIO and removes the binaries that were built.
// Neither can be used again in this process.
func Cleanup() error {
	cleanups.Lock()
	defer cleanups.Unlock()
	var err error
	for _, f := range cleanups.funcs {
		err = errors.Join(err, f())
	}
	cleanups.funcs = nil
	return err
}

// startDir is read early, because tests may change directory.
var startDir, _ = os.Getwd()

// Root returns the root of the repository that the process was started in.
func Root() (string, error) {
	for dir := startDir; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no go.mod at or above %q", startDir)
}

// LookTool finds a program on PATH, or else in the repository's .tools/bin.
func LookTool(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err == nil {
		return path, nil
	}
	if root, rootErr := Root(); rootErr == nil {
		if path, err := exec.LookPath(filepath.Join(root, ".tools", "bin", name)); err == nil {
			return path, nil
		}
	}
	return "", err
}

// Tool returns the path of a program that the test needs. Without it the test
// is skipped, or in CI failed.
func Tool(t testing.TB, name string) string {
	t.Helper()
	path, err := LookTool(name)
	if err != nil {
		Require(t, fmt.Errorf("%s is not installed; make test installs it: %w", name, err))
	}
	return path
}

// Eventually polls until done reports true, and fails the test after two minutes.
// It polls less often as time passes, because done often starts a process.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	start := time.Now()
	for !done() {
		waited := time.Since(start)
		if waited > 2*time.Minute {
			t.Fatal("gave up waiting: " + what)
		}
		time.Sleep(min(time.Millisecond+waited/8, 250*time.Millisecond))
	}
}
