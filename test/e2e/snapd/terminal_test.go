package snapd_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/coder/websocket"
	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// seat is a real terminal with one of our commands on it.
type seat struct {
	t             *testing.T
	cmd           *exec.Cmd
	master, slave *os.File
	modes         unix.Termios // before the command

	mu     sync.Mutex
	screen []byte // what no call of sees has passed yet
}

func (d *daemon) sit(args ...string) *seat {
	s := &seat{t: d.t, cmd: d.command("snapd", args...)}
	var err error
	s.master, s.slave, err = pty.Open()
	must(0, err)
	s.resize(30, 100)
	s.modes = s.currentModes()
	s.cmd.Env = append(s.cmd.Env, "TERM=vt220")
	s.cmd.Stdin, s.cmd.Stdout, s.cmd.Stderr = s.slave, s.slave, s.slave
	s.cmd.SysProcAttr.Setsid, s.cmd.SysProcAttr.Setctty = true, true
	must(0, s.cmd.Start())
	go func() {
		_, _ = io.Copy(writerFunc(func(b []byte) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.screen = append(s.screen, b...)
		}), s.master)
	}()
	d.t.Cleanup(func() {
		_ = s.cmd.Process.Kill()
		_, _ = s.slave.Close(), s.master.Close()
		s.mu.Lock()
		defer s.mu.Unlock()
		if d.t.Failed() {
			d.t.Logf("on the screen: %.2000q", s.screen)
		}
	})
	return s
}

func (s *seat) currentModes() unix.Termios {
	return *must(unix.IoctlGetTermios(int(s.slave.Fd()), unix.TCGETS))
}

func (s *seat) resize(rows, cols uint16) {
	must(0, pty.Setsize(s.master, &pty.Winsize{Rows: rows, Cols: cols}))
}

func (s *seat) types(keys string) { must(s.master.WriteString(keys)) }

// sees waits for a pattern, and returns its last group.
func (s *seat) sees(pattern string) (found string) {
	s.t.Helper()
	want := regexp.MustCompile(pattern)
	testenv.Eventually(s.t, "the terminal shows "+pattern, func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		at := want.FindSubmatchIndex(s.screen)
		if at != nil {
			found, s.screen = string(s.screen[at[len(at)-2]:at[len(at)-1]]), s.screen[at[1]:]
		}
		return at != nil
	})
	return found
}

// exits also checks that the terminal is as it was.
func (s *seat) exits(status int) {
	s.t.Helper()
	_ = s.cmd.Wait()
	equal(s.t, "status", s.cmd.ProcessState.ExitCode(), status)
	equal(s.t, "the terminal's modes", s.currentModes(), s.modes)
}

func TestTerminals(t *testing.T) {
	t.Parallel()
	shared := newDaemon(t, testenv.Dir(t))
	shared.create("box")
	run := shared.subtest

	run("a shell outlives a detach, a signal and a pause", func(t *testing.T, d *daemon) {
		s := d.sit("exec", "box", "-it", "--user", "nobody", "--", "sh")
		s.sees(`\$ `)
		s.types("kept=$((6*7)); echo $TERM $(stty size) > $(tty)\r")
		s.sees("vt220 30 100")
		s.types(`sh -c 'trap "stty size" WINCH; echo wait$((1))ng; while :; do sleep 0.1; done'` + "\r")
		s.sees("wait1ng")
		s.resize(41, 120)
		s.sees("41 120")
		s.types("\x03")
		s.sees(`\$ `)
		s.types("echo status $?\r")
		s.sees("status 130")
		s.types("~.")
		job := s.sees("detached.*snapd attach box ([0-9a-z]+)")
		s.exits(0)

		s = d.sit("attach", "box", job)
		s.sees("vt220 30 100")
		must(0, s.cmd.Process.Signal(syscall.SIGHUP))
		s.exits(1)

		s = d.sit("attach", "box", job)
		s.sees("status 130")
		d.snapd("pause", "box")
		s.sees("is paused.*snapd attach box " + job)
		s.exits(1)
		d.snapd("resume", "box")

		s = d.sit("attach", "box", job)
		s.sees("status 130")
		s.types("echo $kept $(stty size); exit 6\r")
		s.sees("42 30 100")
		s.exits(6)
	})

	run("run", func(t *testing.T, d *daemon) {
		s := d.sit("run", "--memory", "256", "-it", "-c", "echo ready; read line; echo got $line; exit 3")
		s.sees("ready")
		s.types("~~x\r")
		s.sees("got ~x")
		s.exits(3)
		equal(t, "sandboxes", len(must(d.api.Sandboxes(t.Context()))), 1)
	})

	run("without a terminal here, and to the last byte", func(t *testing.T, d *daemon) {
		contains(t, d.run([]byte("line\n"), "snapd", "exec", "box", "-it", "-c", "test -t 0 && wc -c >&2"), "5\r\n")
		equal(t, "bytes", len(d.snapd("exec", "box", "-t", "--", "head", "-c", "200000", "/dev/zero")), 200000)
	})

	run("over plain HTTP", func(t *testing.T, d *daemon) {
		_, text := d.request("POST", "/v1/sandboxes/box/jobs", `{"script":"read line; stty size; exec sleep 1000","terminal":{}}`)
		job := "/v1/sandboxes/box/jobs/" + decode[client.Job](text).ID
		d.request("POST", job+"/resize?rows=5&cols=6", "")
		d.request("POST", job+"/stdin", "go\r")
		var read client.Output
		var screen string
		readUntil := func(enough func() bool) {
			testenv.Eventually(t, "the output has come", func() bool {
				_, text := d.request("GET", fmt.Sprint(job, "/read?wait_seconds=5&stdout_offset=", read.StdoutOffset), "")
				read = decode[client.Output](text)
				screen += string(read.Stdout)
				return enough()
			})
		}
		readUntil(func() bool { return screen == "go\r\n5 6\r\n" })
		d.request("POST", job+"/stdin", "\x03")
		readUntil(func() bool { return read.End })
		equal(t, "status", read.Job.ExitCode, 130)
	})

	run("the WebSocket's guards", func(t *testing.T, d *daemon) {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		job := must(d.api.Detach(ctx, "box", client.Command{Script: "sleep 1000", Terminal: &client.TerminalSize{}}))
		path := "/v1/sandboxes/box/jobs/" + job.ID + "/terminal"
		d.refuses("400 invalid_argument", "GET", path, "")
		d.refuses("403 forbidden", "GET", path, "", "Upgrade", "websocket", "Connection", "Upgrade", "Origin", d.url)
		plain := d.detach("box", "true")
		_, err := d.api.AttachTerminal(ctx, "box", plain, client.Streams{}, nil)
		equal(t, "a job without a terminal", client.CodeOf(err), client.CodeInvalid)
		equal(t, "resizing that", client.CodeOf(d.api.Resize(ctx, "box", plain, client.TerminalSize{})), client.CodeInvalid)

		// answer returns the last message that follows one of ours, and how the socket closed.
		answer := func(kind websocket.MessageType, message string) (last string, status websocket.StatusCode) {
			conn, _, err := websocket.Dial(ctx, d.url+path, nil) //nolint:bodyclose // the socket has it
			must(0, err)
			defer func() { _ = conn.CloseNow() }()
			_ = conn.Write(ctx, kind, []byte(message)) // may be cut short
			for {
				_, data, err := conn.Read(ctx)
				if err != nil {
					return last, websocket.CloseStatus(err)
				}
				last = string(data)
			}
		}
		last, _ := answer(websocket.MessageText, "keys")
		contains(t, last, "invalid_argument")
		_, status := answer(websocket.MessageBinary, strings.Repeat("x", client.MaxTerminalMessage+1))
		equal(t, "after too long a message", status, websocket.StatusMessageTooBig)
		last, status = answer(websocket.MessageText, `{"signal":15}`)
		equal(t, "after a signal", fmt.Sprint(decode[client.Event](last).Job.ExitCode, status), "143 StatusNormalClosure")
	})
}
