package testenv

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
)

const childVar = "TESTENV_CHILD"

func TestMain(m *testing.M) { Main(m) }

// TestChild is the test of another test binary, run by the tests below.
func TestChild(t *testing.T) {
	if os.Getenv(childVar) == "" {
		t.Skip("runs only as a child")
	}
	env := MinIO(t)
	env.Open(t)
	fmt.Printf("endpoint=%s\n", env.Config.Endpoint)
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		t.Fatal(err)
	}
}

func child(t *testing.T, vars ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestChild$")
	cmd.Env = append(append(os.Environ(), childVar+"=1", "TMPDIR="+t.TempDir()), vars...)
	return cmd
}

func TestMissingMinIO(t *testing.T) {
	for ci, wantFailure := range map[string]bool{"": false, "true": true} {
		cmd := child(t, "PATH=", "CI="+ci)
		cmd.Dir = t.TempDir() // away from .tools
		out, err := cmd.CombinedOutput()
		if (err != nil) != wantFailure || !strings.Contains(string(out), ErrNoMinIO.Error()) {
			t.Errorf("CI=%q: %v\n%s", ci, err, out)
		}
	}
}

func TestMinIODiesWithItsProcess(t *testing.T) {
	skipIfShort(t, "MinIO")
	Tool(t, "minio")
	cmd := child(t)
	if _, err := cmd.StdinPipe(); err != nil {
		t.Fatal(err)
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	address, ok := strings.CutPrefix(strings.TrimSpace(line), "endpoint=http://")
	if !ok {
		t.Fatalf("the child said %q", line)
	}
	conn, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if err := cmd.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	_ = cmd.Wait() // reports the kill
	if err := conn.SetReadDeadline(time.Now().Add(10 * time.Second)); err != nil {
		t.Fatal(err)
	}
	if _, err := conn.Read(make([]byte, 1)); os.IsTimeout(err) {
		t.Error("minio outlived the test binary")
	}
}

func TestBinaryIsBuiltOnce(t *testing.T) {
	root := t.TempDir()
	source := filepath.Join(root, "cmd", "hello", "main.go")
	if err := os.MkdirAll(filepath.Dir(source), 0o700); err != nil {
		t.Fatal(err)
	}
	for path, text := range map[string]string{
		filepath.Join(root, "go.mod"): "module hello\n",
		source:                        `package main; func main() { print("hello") }`,
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	defer func(dir string) { startDir = dir }(startDir)
	startDir = root

	first := Binary(t, "hello")
	if err := os.Remove(source); err != nil {
		t.Fatal(err)
	}
	if out, err := exec.Command(Binary(t, "hello")).CombinedOutput(); err != nil || string(out) != "hello" {
		t.Errorf("%s: %q, %v", first, out, err)
	}
	if _, err := Build("absent"); err == nil {
		t.Error("built a command that does not exist")
	}
}

func TestMemoryCloneIsIndependent(t *testing.T) {
	m := NewMemory()
	if _, err := m.Put(t.Context(), "k", []byte("kept"), objstore.Condition{}); err != nil {
		t.Fatal(err)
	}
	clone := m.Clone()
	if err := m.Delete(t.Context(), "k"); err != nil {
		t.Fatal(err)
	}
	if data, _, err := clone.Get(t.Context(), "k", objstore.Range{}); err != nil || string(data) != "kept" {
		t.Errorf("got %q, %v", data, err)
	}
}

func TestOnlyTheMonitorsOfADirectoryAreEnded(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "a state")
	workIn := func(path string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), "sleep", "120")
		cmd.Dir = path
		if err := errors.Join(os.MkdirAll(path, 0o700), cmd.Start()); err != nil {
			t.Fatal(err)
		}
		return cmd
	}
	monitor, neighbour := workIn(dir+"/vms"), workIn(dir+"2/vms")
	end, err := WatchMonitors(dir)
	if err != nil {
		t.Fatal(err)
	}
	end()
	_ = neighbour.Process.Signal(os.Interrupt)
	if got := fmt.Sprint(monitor.Wait(), ", ", neighbour.Wait()); got != "signal: killed, signal: interrupt" {
		t.Errorf("the monitor and its neighbour ended by %s", got)
	}
}
