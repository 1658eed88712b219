package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

// stub is a daemon that gives every request the same reply.
type stub struct {
	status   int
	reply    string
	requests []string // each as its method, target and body
}

func (s *stub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	s.requests = append(s.requests, r.Method+" "+r.RequestURI+" "+string(body))
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(s.status)
	_, _ = io.WriteString(w, s.reply)
}

func runOnStub(t *testing.T, status int, reply string, args ...string) (string, error) {
	return (&stub{status: status, reply: reply}).run(t, args...)
}

// run runs a client command in this process.
func (s *stub) run(t *testing.T, args ...string) (string, error) {
	server := httptest.NewServer(s)
	defer server.Close()
	t.Setenv("SNAPD_API_KEY", "test")
	t.Setenv("SNAPD_URL", server.URL)
	a := &app{root: &cobra.Command{SilenceErrors: true, SilenceUsage: true}}
	a.root.AddCommand(a.jobsCommand(), a.createCommand(), a.runCommand(), a.forkCommand(), a.secretCommand(), a.statusCommand())
	a.root.AddCommand(append(a.fileCommands(), a.checkpointCommands()...)...)
	a.root.AddCommand(append(a.historyCommands(), a.rmCommand())...)
	var out strings.Builder
	a.root.SetOut(&out)
	a.root.SetArgs(args)
	err := a.root.ExecuteContext(t.Context())
	return out.String(), err
}

func TestCopyChecksItsPaths(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	t.Chdir(t.TempDir())
	key := filepath.Join(home, "key")
	if err := os.WriteFile(key, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	const accepted = "the daemon was called"
	for _, c := range []struct{ from, to, want string }{
		{key, "box:~/.ssh/key", "starts with ~"},
		{"box:~root/key", "out", "starts with ~"},
		{"box:key", "$HOME/key", "no shell has expanded"},
		{"~/key", "box:key", accepted},
		{key, "box:./~", accepted},
	} {
		_, err := runOnStub(t, http.StatusConflict, `{"code":"busy","message":"`+accepted+`"}`, "cp", c.from, c.to)
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("cp %s %s: got %v, want %q", c.from, c.to, err, c.want)
		}
	}
}

func TestJobsShowsTheExitCodeAfterOutOfMemory(t *testing.T) {
	out, err := runOnStub(t, http.StatusOK, `[{"id":"a","done":true,"out_of_memory":true,"exit_code":3}]`, "jobs", "box")
	if err != nil || !strings.Contains(out, "exit 3, out of memory") {
		t.Errorf("got %q, error %v", out, err)
	}
}
