package wsfs_test

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/hosts"
)

// interrupt starts cmd, signals it once ready returns, and expects a clean failure.
func interrupt(t *testing.T, cmd *exec.Cmd, sig syscall.Signal, ready func()) {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	check(t, cmd.Start())
	ready()
	check(t, cmd.Process.Signal(sig))
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 1 || stderr.String() != "wsfs: interrupted\n" {
		t.Errorf("%s after %v: %v: %q", cmd, sig, err, &stderr)
	}
}

func expectNoPins(t *testing.T, env *testenv.Env) {
	t.Helper()
	pins, _ := objects(t, env, "store/ns/default/pins/")
	expect(t, "pins", len(pins), 0)
}

func TestInterruptedPersistLeavesNothing(t *testing.T) {
	env := testenv.S3(t)
	proxy, dir := env.Proxy(t), t.TempDir()
	hosts.New(t, env).Run("hydrate", "ws", tarOf(t, "f", noise(1, 40<<20)))
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		proxy.Set(thirdPackHangs)
		cmd := hosts.New(t, proxy.Env).Command("persist", "ws", filepath.Join(dir, "a.tar"))
		interrupt(t, cmd, sig, func() { awaitFileIn(t, cmd, dir) })
		left, err := os.ReadDir(dir)
		check(t, err)
		expect(t, "files left", len(left), 0)
	}

	proxy.Set(testenv.Fault{Method: "POST", Path: "uploadId", Down: true})
	interrupt(t, hosts.New(t, proxy.Env).Command("persist", "ws", env.URL("a.tar")), syscall.SIGINT, func() {
		testenv.Eventually(t, "the last step of the upload", func() bool { return proxy.Count("POST", "uploadId") > 0 })
	})
	stored, _ := objects(t, env, "a.tar")
	expect(t, "objects left", len(stored), 0)
	for upload := range env.Client.ListIncompleteUploads(t.Context(), env.Bucket, "a.tar", true) {
		t.Errorf("an upload is left: %+v", upload)
	}
	expectNoPins(t, env)
}

func TestReaderThatStopsEarlyLeavesNoPin(t *testing.T) {
	env := testenv.S3(t)
	h := hosts.New(t, env)
	h.Run("hydrate", "ws", tarOf(t, "f", noise(1, 4<<20)))
	for _, command := range []string{"cat ws f", "persist ws -"} {
		out := h.Shell(".", "exec 3>&1; wsfs "+command+" 2>&3 | head -c 1 > /dev/null || echo $?")
		expect(t, command, out, "141\n")
		expectNoPins(t, env)
	}
}

func TestInterruptWhileThePipeIsFull(t *testing.T) {
	env := testenv.S3(t)
	h := hosts.New(t, env)
	h.Run("hydrate", "ws", tarOf(t, "f", noise(1, 4<<20)))
	for _, cmd := range []*exec.Cmd{h.Command("cat", "ws", "f"), h.Command("persist", "ws", "-")} {
		out, err := cmd.StdoutPipe()
		check(t, err)
		interrupt(t, cmd, syscall.SIGINT, func() {
			_, err := out.Read(make([]byte, 1))
			check(t, err)
		})
		expectNoPins(t, env)
	}
}

func TestInterruptedHydrateChangesNothing(t *testing.T) {
	// The archive is whole, but its pipe stays open.
	data := archives.Tar(archives.File("new", noise(1, 12<<20)))
	eachHolder(t, func(t *testing.T, _ *testenv.Env, h *hosts.Host, _ *hosts.Mount) {
		dir := t.TempDir()
		for _, target := range [][]string{{"ws"}, {"new"}, {"--dir", dir}} {
			cmd := h.Command(append(append([]string{"hydrate"}, target...), "-")...)
			pipe, err := cmd.StdinPipe()
			check(t, err)
			interrupt(t, cmd, syscall.SIGINT, func() {
				_, err := pipe.Write(data)
				check(t, err)
			})
		}
		expect(t, "snapshots", len(history(h, "ws")), 0)
		expect(t, "workspace", names(h, "ws"), "old")
		expect(t, "directory", h.Shell(dir, "ls -A"), "")
		fails(t, h, 1, "not_found", "ls", "new")
	})
}

func TestKilledHydrateChangesNothing(t *testing.T) {
	data := archives.Tar(archives.File("new", noise(1, 40<<20)))
	eachHolder(t, func(t *testing.T, env *testenv.Env, h *hosts.Host, m *hosts.Mount) {
		cmd := h.Command("hydrate", "ws", "-")
		pipe, err := cmd.StdinPipe()
		check(t, err)
		check(t, cmd.Start())
		_, err = pipe.Write(data[:len(data)-2048])
		check(t, err)
		testenv.Eventually(t, "an upload", func() bool { return packBytes(t, env) > 1<<20 })
		check(t, cmd.Process.Kill())
		expectIn(t, fmt.Sprint(cmd.Wait()), "killed")
		h.Run("snapshot", "ws", "after")
		expect(t, "workspace", names(h, "ws"), "old")
		if m != nil {
			m.Unmount()
		}
		h.Run("gc", "--grace", "0")
		expect(t, "the abandoned upload is freed", packBytes(t, env) < 1<<20, true)
	})
}

func openTerminal(t *testing.T) (screen, tty *os.File) {
	t.Helper()
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { check(t, screen.Close()) })
	fd := int(screen.Fd())
	check(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	check(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 24, Col: 80}))
	number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	check(t, err)
	tty, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	return screen, tty
}

func TestProgressShowsOnATerminalOnly(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	data := archives.Tar(archives.File("f", noise(1, 8<<20)))
	for _, command := range []string{"hydrate", "persist"} {
		screen, tty := openTerminal(t)
		cmd := h.Command(command, "ws", "-")
		in, err := cmd.StdinPipe()
		check(t, err)
		out, err := cmd.StdoutPipe()
		check(t, err)
		cmd.Stderr = tty
		check(t, cmd.Start())
		check(t, tty.Close())
		if command == "hydrate" {
			_, err = in.Write(data)
			check(t, err)
		}
		// The pipes hold the command up until its bar has been seen.
		bar := map[string]*regexp.Regexp{
			"hydrate": regexp.MustCompile(`hydrate \[.*\] 8\.0 MiB`), "persist": regexp.MustCompile(`persist \[.*\] [0-9.]+ [KM]iB`),
		}[command]
		for shown, buf := "", make([]byte, 4096); !bar.MatchString(shown); {
			n, err := screen.Read(buf)
			check(t, err)
			shown += string(buf[:n])
		}
		go io.Copy(io.Discard, screen) //nolint:errcheck // ends with EIO when the command does
		check(t, in.Close())
		_, err = io.Copy(io.Discard, out)
		check(t, err)
		check(t, cmd.Wait())
	}
	expect(t, "stderr that is no terminal", h.Try("hydrate", "ws", tempFile(t, data)).Stderr, "")

	_, tty := openTerminal(t)
	defer tty.Close()
	for _, command := range []string{"hydrate", "persist"} {
		cmd := h.Command(command, "ws", "-")
		cmd.Stdin, cmd.Stdout = tty, tty
		expectIn(t, fmt.Sprint(cmd.Run()), "exit status 2")
	}
}
