package snapd_test

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/client"
)

// stuckDaemon answers only as far as a command needs to get under way. A job
// writes a little, and then ignores every signal.
type stuckDaemon struct {
	calls chan string // each request's method and last path element, as it arrives
	end   chan struct{}
}

func (d stuckDaemon) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	call := r.Method + " " + filepath.Base(r.URL.Path)
	reply := func(body any) {
		_, _ = json.NewEncoder(w).Encode(body), http.NewResponseController(w).Flush() // the caller may have gone
	}
	defer func() { _, _ = io.Copy(io.Discard, r.Body) }()
	switch {
	case r.Method == http.MethodDelete:
		d.calls <- r.Method
		reply(client.Removal{})
		return
	case call == "POST sandboxes" || call == "GET stat" || call == "POST signal":
		d.calls <- call
		reply(map[string]string{"type": "missing"})
		return
	case call == "POST stream" || call == "GET output":
		reply(client.Event{Job: &client.Job{ID: "job"}})
		fallthrough
	case call == "GET logs":
		reply(client.Event{Stream: "stdout", Data: make([]byte, 1<<20)})
	}
	d.calls <- call
	<-d.end
}

// fullPipe returns a pipe that takes no more.
func fullPipe(t *testing.T) (r, w *os.File) {
	r, w, err := os.Pipe()
	must(0, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	must(w.Write(make([]byte, must(unix.FcntlInt(w.Fd(), unix.F_GETPIPE_SZ, 0)))))
	return r, w
}

func TestClientCommandsEndOnSIGTERM(t *testing.T) {
	t.Parallel()
	var all sync.WaitGroup
	defer all.Wait()
	for _, c := range []struct{ command, underWay, then string }{
		{"exec box -i -- cat", "POST stream", "POST signal"},
		{"run -- true", "POST stream", "DELETE"},
		{"attach box job -i", "GET output", ""},
		{"logs box --follow", "GET logs", ""},
		{"logs box --follow --json", "GET logs", ""},
		{"wait box job", "GET job", ""},
		{"cp - box:file", "PUT files", ""},
		{"cp box:file -", "GET files", ""},
		{"image pull alpine", "POST pull", ""},
		{"image load -", "POST load", ""},
		{"persist box -", "GET archive", ""},
		{"hydrate box -", "PUT archive", ""},
		{"pause box", "POST pause", ""},
	} {
		// Not as parallel subtests, of which only a few would run at a time.
		all.Go(func() {
			t.Run(c.command, func(t *testing.T) {
				d := stuckDaemon{make(chan string, 100), make(chan struct{})}
				cmd := fakeDaemon(t, d.ServeHTTP).command("snapd", strings.Fields(c.command)...)
				defer close(d.end)
				await := func(want string) {
					for got := ""; got != want; {
						select {
						case got = <-d.calls:
						case <-time.After(patience):
							t.Fatal("there was no call ", want)
						}
					}
				}
				// Its input stalls after a few bytes, and nobody reads its output, or at first its errors.
				input := must(cmd.StdinPipe())
				must(input.Write(make([]byte, 8192)))
				var messages *os.File
				_, cmd.Stdout = fullPipe(t)
				messages, cmd.Stderr = fullPipe(t)
				must(0, cmd.Start())
				defer time.AfterFunc(patience, func() { _ = cmd.Process.Kill() }).Stop()
				await(c.underWay)
				must(0, cmd.Process.Signal(syscall.SIGTERM))
				await(c.then)
				must(messages.Read(make([]byte, 8192)))
				_ = cmd.Wait() // its status is checked below
				equal(t, "status", cmd.ProcessState.ExitCode(), 1)
			})
		})
	}
}
