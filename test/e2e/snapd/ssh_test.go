package snapd_test

import (
	"context"
	"encoding/json"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
)

// openSSH runs stock programs in a directory that has the config from `snapd ssh-config`.
type openSSH struct {
	*daemon
	dir string
}

func (o openSSH) prepare(program string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), 4*patience)
	o.t.Cleanup(cancel)
	options := []string{"-F", "config"}
	if program == "rsync" {
		options = []string{"-e", "ssh -F config"}
	}
	cmd := exec.CommandContext(ctx, testenv.Tool(o.t, program), append(options, args...)...)
	cmd.Dir, cmd.Env = o.dir, append(o.vars[:len(o.vars):len(o.vars)], "SNAPD_URL=none", "SSH_AUTH_SOCK=")
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func (o openSSH) attempt(stdin, program string, args ...string) outcome {
	var stdout, stderr strings.Builder
	cmd := o.prepare(program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	_ = cmd.Run()
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// succeeds also checks that there is no warning.
func (o openSSH) succeeds(stdin, program string, args ...string) string {
	o.t.Helper()
	got := o.attempt(stdin, program, args...)
	equal(o.t, program+"'s complaint and status", outcome{"", got.stderr, got.status}, outcome{})
	return got.stdout
}

// background starts a program, and returns its stdout.
func background(t *testing.T, cmd *exec.Cmd) io.ReadCloser {
	stdout := must(cmd.StdoutPipe())
	must(0, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return stdout
}

// exchange sends text and its end, and returns the reply.
func exchange(conn net.Conn, text string) string {
	defer conn.Close()
	must(0, conn.SetDeadline(time.Now().Add(patience)))
	must(io.WriteString(conn, text))
	must(0, conn.(interface{ CloseWrite() error }).CloseWrite())
	return string(must(io.ReadAll(conn)))
}

func TestSSHThroughAnotherDaemon(t *testing.T) {
	t.Parallel()
	const key = "key-of-the-ssh-test"
	env, dir := testenv.Dir(t), t.TempDir()
	start := func(name string) *daemon {
		return newShell(t, env, "SNAPD_API_KEY="+key, "TOKEN=hidden").
			serve("--config", newPolicy(t, "secrets: {TOKEN: {env: TOKEN}}").path("config.yaml"), "--host-name", name).as(key)
	}
	front, back := start("front"), start("back")
	back.snapd("create", "Box", "--memory", "256", "--image", registry.Rsync(t), "--secret", "TOKEN")
	config := front.snapd("ssh-config")
	equal(t, "the config has the key", strings.Contains(config, key), false)
	must(0, os.WriteFile(filepath.Join(dir, "config"), []byte(config), 0o600))
	const host = "Box.snapd"
	run := func(name string, test func(*testing.T, openSSH)) {
		front.subtest(name, func(t *testing.T, d *daemon) { test(t, openSSH{d, dir}) })
	}

	run("commands", func(t *testing.T, o openSSH) {
		equal(t, "a command", o.attempt("in", "ssh", host, "echo $0 $USER $PWD $TOKEN; cat >&2; exit 3"), outcome{"/bin/ash app /home/app hidden\n", "in", 3})
		equal(t, "another user, and a signal", o.attempt("", "ssh", "root@"+host, "id -u; kill $$"), outcome{"0\n", "", 143})
		equal(t, "snapd ssh", o.try([]byte("in"), "snapd", "ssh", "nobody@Box", "--", "id", "-u;", "cat; exit 4"), outcome{"65534\nin", "", 4})
		result := decode[client.Result](o.try(nil, "snapd", "ssh", "Box", "--json", "--", "echo out; echo err >&2; exit 5").stdout)
		equal(t, "snapd ssh --json", outcome{string(result.Stdout), string(result.Stderr), result.ExitCode}, outcome{"out\n", "err\n", 5})
		equal(t, "the log of sessions", o.snapd("logs", "Box"), "")
		for _, command := range []string{"ssh", "forward", "update"} {
			contains(t, o.snapd("__complete", command, ""), "Box\trunning")
		}
		contains(t, o.snapd("__complete", "update", "Box", "--remove-secret", ""), "TOKEN")
		contains(t, o.attempt("", "ssh", "none.snapd").stderr, "there is no sandbox")
		contains(t, o.attempt("", "ssh", "-R", "1:127.0.0.1:1", host, ":").stderr, "remote port forwarding failed")

		endless := o.prepare("ssh", host, "yes")
		must(0, background(t, endless).Close())
		_ = endless.Wait()
		equal(t, "the status after stdout was closed", endless.ProcessState.ExitCode(), 141)
	})

	run("files", func(t *testing.T, o openSSH) {
		data, then := make([]byte, testenv.Scale(1<<20+1, 64<<20)), time.Unix(1_500_000_000, 0)
		must(rand.NewChaCha8([32]byte{}).Read(data))
		must(0, os.MkdirAll(dir+"/tree/a dir", 0o755))
		must(0, os.WriteFile(dir+"/tree/a dir/big", data, 0o440))
		must(0, os.Chtimes(dir+"/tree/a dir/big", then, then))
		same := func(name string) {
			t.Helper()
			info := must(os.Stat(dir + name))
			equal(t, name, [3]any{string(must(os.ReadFile(dir+name))) == string(data), info.Mode(), info.ModTime().Unix()}, [3]any{true, fs.FileMode(0o440), then.Unix()})
		}
		o.succeeds("", "scp", "-rp", "tree", host+":/workspace/")
		o.succeeds("", "scp", "-rp", host+":/workspace/tree", "by-scp")
		same("/by-scp/a dir/big")

		must(0, os.WriteFile(dir+"/tree/new", []byte("first half, second half"), 0o644))
		o.succeeds("", "rsync", "-rtp", "tree/", host+":/workspace/tree/")
		o.succeeds("", "rsync", "-a", host+":/workspace/tree/", "by-rsync/")
		same("/by-rsync/a dir/big")
		equal(t, "a file that rsync sent", string(must(os.ReadFile(dir+"/by-rsync/new"))), "first half, second half")

		must(0, os.WriteFile(dir+"/half", []byte("FIRST HALF"), 0o644))
		const batch = "put half file\nreput -f tree/new file\nrename file moved\nchmod 600 moved\nln -s moved link\nls -l\ndf\nget link got\n-put half /etc/x\n"
		got := o.attempt(batch, "sftp", "-b", "-", host)
		contains(t, got.stdout+got.stderr, "-rw-------", " 1000 ", "lrwxrwxrwx", "Avail", `"/etc/x": Permission denied`)
		equal(t, "a resumed upload", string(must(os.ReadFile(dir+"/got"))), "FIRST HALF, second half")
	})

	front.snapd("exec", "Box", "--service", "--", "nc", "-ll", "-p", "7000", "-e", "wc", "-c")
	front.await("Box", "netstat -ltn | grep -q :7000")

	run("one connection for many uses", func(t *testing.T, o openSSH) {
		master := o.prepare("ssh", "-MS", "master", "-L", "./local:localhost:7000", "-tt", host, "trap 'echo > hung-up; exit' HUP; echo; sleep 999 & wait")
		must(background(t, master).Read(make([]byte, 1)))
		equal(t, "a shared connection", o.succeeds("", "ssh", "-S", "master", "-o", "ProxyCommand=false", host, "echo shared"), "shared\n")
		equal(t, "-L", exchange(must(net.Dial("unix", dir+"/local")), "12345"), "5\n")
		must(0, master.Process.Kill())
		o.await("Box", "test -e ~/hung-up")
	})

	run("a terminal, a forwarded port and a pause", func(t *testing.T, o openSSH) {
		forward := o.command("snapd", "forward", "Box", "0:7000", "--bind", "127.0.0.5", "--json")
		var listening struct{ Address string }
		must(0, json.NewDecoder(background(t, forward)).Decode(&listening))
		contains(t, listening.Address, "127.0.0.5:")
		equal(t, "a forwarded port", exchange(must(net.Dial("tcp", listening.Address)), strings.Repeat("x", 500_000)), "500000\n")

		var usual struct{ Address string }
		must(0, json.NewDecoder(background(t, o.command("snapd", "forward", "Box", "0:7000", "--json"))).Decode(&usual))
		contains(t, usual.Address, "127.0.0.1:")

		s := o.sit("ssh", "Box")
		s.sees(`\$ `)
		s.types("echo $TERM $(stty size)\r")
		s.sees("vt220 30 100")
		s.resize(41, 120)
		s.types(`until stty size | grep "41 "; do sleep 0.1; done` + "\r")
		s.sees("41 120")
		command := o.prepare("ssh", host, "trap 'echo > paused; exit' HUP; echo; sleep 999 & wait")
		must(background(t, command).Read(make([]byte, 1)))
		o.snapd("pause", "Box")
		s.sees("is paused")
		s.exits(255)
		equal(t, "its state", o.state("Box"), client.Paused)

		equal(t, "a port of a paused sandbox", exchange(must(net.Dial("tcp", listening.Address)), "woken"), "5\n")
		o.await("Box", "test -e ~/paused && ! pidof ash")
		must(0, forward.Process.Signal(syscall.SIGINT))
		must(0, forward.Wait())
	})
}
