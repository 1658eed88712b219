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

// runOnStub runs a client command in this process, against a daemon that gives
// every request the same reply.
func runOnStub(t *testing.T, status int, reply string, args ...string) (string, error) {
	t.Setenv("SNAPD_API_KEY", "test")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_, _ = io.WriteString(w, reply)
	}))
	defer server.Close()
	a := &app{root: &cobra.Command{SilenceErrors: true, SilenceUsage: true}}
	a.root.AddCommand(append(a.fileCommands(), a.jobsCommand())...)
	var out strings.Builder
	a.root.SetOut(&out)
	a.root.SetArgs(append(args, "--url", server.URL))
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
