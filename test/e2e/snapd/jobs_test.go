package snapd_test

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

func TestJobs(t *testing.T) {
	t.Parallel()
	const secret = `hush"hush`
	rules := newPolicy(t, "secrets: {TOKEN: {env: DAEMONS_TOKEN}}")
	shared := newShell(t, testenv.Dir(t), "DAEMONS_TOKEN="+secret).serve("--config", rules.path("config.yaml"))
	shared.create("box", "--secret", "TOKEN", "--env", "FROM=sandbox", "--env", "KEPT=a,b=c")
	run := shared.subtest

	run("streams and status", func(t *testing.T, d *daemon) {
		got := d.try([]byte("unread"), "snapd", "exec", "box", "--", "sh", "-c", "cat; echo out; echo err >&2; exit 3")
		equal(t, "outcome", got, outcome{"out\n", "err\n", 3})
		d.fails(128+15, "exec", "box", "--", "sh", "-c", "kill $$")
		contains(t, d.fails(127, "exec", "box", "--", "no-such-program"), "no-such-program")
		d.fails(126, "exec", "box", "--", "/etc/passwd")
		contains(t, d.fails(126, "exec", "box", "--dir", "/absent", "--", "true"), "/absent")
	})

	run("environment and directory", func(t *testing.T, d *daemon) {
		equal(t, "defaults", d.sh("box", `echo $PWD $FROM $KEPT $(hostname)`), "/workspace sandbox a,b=c box\n")
		equal(t, "overridden", d.snapd("exec", "box", "--env", "FROM=job", "--dir", "/tmp", "--", "sh", "-c", "echo $PWD $FROM"), "/tmp job\n")
		equal(t, "arguments", d.snapd("exec", "box", "--", "printf", "[%s]", "$HOME; *", "", "--json"), "[$HOME; *][][--json]")
		equal(t, "credentials", d.sh("box", "cat /proc/1/environ /proc/cmdline /proc/self/environ | grep -c AWS || true"), "0\n")
		equal(t, "network cards", d.sh("box", "ls /sys/class/net/*/device 2>/dev/null || echo none"), "none\n")
	})

	run("binary input and output beyond every buffer", func(t *testing.T, d *daemon) {
		data := make([]byte, 3<<19)
		must(rand.NewChaCha8([32]byte{}).Read(data))
		got := d.run(data, "snapd", "exec", "box", "-i", "--", "cat")
		equal(t, "stdout", sha256.Sum256([]byte(got)), sha256.Sum256(data))
		inline := must(d.api.Run(t.Context(), "box", client.Command{Script: "cat; echo end", Input: data[:200_000]}))
		equal(t, "inline", sha256.Sum256(inline.Stdout), sha256.Sum256([]byte(string(data[:200_000])+"end\n")))
		equal(t, "a job that stops reading", d.run(data, "snapd", "exec", "box", "-i", "--", "head", "-c", "4"), string(data[:4]))
	})

	run("collected output", func(t *testing.T, d *daemon) {
		o := d.try(nil, "snapd", "exec", "box", "--json", "-c", `printf '\377\0'; exit 4`)
		got := decode[client.Result](o.stdout)
		equal(t, "result", fmt.Sprintf("%d %d %x %t", o.status, got.ExitCode, got.Stdout, got.Truncated), "4 4 ff00 false")
		got = must(d.api.Run(t.Context(), "box", client.Command{Script: "printf abc; printf 12345 >&2", MaxOutputBytes: 4}))
		equal(t, "capped", fmt.Sprintf("%s %s %d %t", got.Stdout, got.Stderr, got.StderrBytes, got.Truncated), "abc 1234 5 true")
		got = must(d.api.Run(t.Context(), "box", client.Command{Script: "sleep 1000", TimeoutSeconds: 0.1}))
		equal(t, "timed out", fmt.Sprint(got.TimedOut, got.ExitCode, got.OutOfMemory), "true 137 false")
	})

	run("a time-out ends the whole tree", func(t *testing.T, d *daemon) {
		o := d.try(nil, "snapd", "exec", "box", "--timeout", "6s", "--", "sh", "-c", "echo so far; setsid sleep 1001 & sleep 1001")
		equal(t, "status and output", fmt.Sprint(o.status, " ", o.stdout), "124 so far\n")
		contains(t, o.stderr, "timed out")
		d.await("box", "! ps | grep -q 'sleep 100[1]'")
	})

	run("a daemon left behind does not hold up its job", func(t *testing.T, d *daemon) {
		equal(t, "output", d.sh("box", "sleep 1002 & echo done"), "done\n")
	})

	run("detach, jobs, wait and attach", func(t *testing.T, d *daemon) {
		job := d.detach("box", "dd bs=110000 count=10 if=/dev/zero status=none; echo last; until [ -e /tmp/end ]; do sleep 0.1; done; exit 5")
		contains(t, d.snapd("jobs", "box"), job, "running", "dd bs=110000")
		contains(t, d.fails(123, "wait", "box", job, "--timeout", "100ms"), "still runs")
		d.sh("box", "touch /tmp/end")
		d.fails(5, "wait", "box", job)
		o := d.try(nil, "snapd", "attach", "box", job)
		equal(t, "what is kept", fmt.Sprint(o.status, len(o.stdout), strings.HasSuffix(o.stdout, "last\n")), "5 1048576 true")
		contains(t, o.stderr, "dropped")
		read := must(d.api.ReadOutput(t.Context(), "box", job, 0, 0, 0))
		equal(t, "a read", fmt.Sprint(string(read.Stdout) == o.stdout, read.Dropped, read.StdoutOffset, read.End), "true 51429 1100005 true")
		contains(t, d.fails(1, "wait", "box", "nojob"), "nojob")
	})

	run("a job outlives its caller", func(t *testing.T, d *daemon) {
		ctx, hangUp := context.WithCancel(t.Context())
		command := client.Command{Argv: []string{"sh", "-c", "until [ -e /tmp/gone ]; do sleep 0.1; done; dd bs=150000 count=10 if=/dev/zero status=none"}}
		job, err := d.api.Exec(ctx, "box", command, client.Streams{Started: func(client.Job) { hangUp() }, Stdout: io.Discard})
		equal(t, "error", err, context.Canceled)
		d.sh("box", "touch /tmp/gone")
		d.snapd("wait", "box", job.ID)
	})

	run("an interrupt reaches the job", func(t *testing.T, d *daemon) {
		cmd := d.command("snapd", "exec", "box", "--", "sh", "-c", "trap 'exit 9' INT; echo ready; while true; do sleep 0.1; done")
		stdout := must(cmd.StdoutPipe())
		must(0, cmd.Start())
		must(bufio.NewReader(stdout).ReadString('\n'))
		must(0, cmd.Process.Signal(os.Interrupt))
		_ = cmd.Wait()
		equal(t, "status", cmd.ProcessState.ExitCode(), 9)
	})

	run("users", func(t *testing.T, d *daemon) {
		const who = "echo $(id -u):$(id -g) $USER $HOME > /dev/stdout; cat /dev/stdin > /dev/stderr"
		equal(t, "by default", d.snapd("exec", "box", "-c", who), "0:0 root /root\n")
		equal(t, "by name", d.try([]byte("in"), "snapd", "exec", "box", "-iu", "nobody", "-c", who), outcome{"65534:65534 nobody /\n", "in", 0})
		equal(t, "by number", d.snapd("exec", "box", "--user", "7:8", "--env", "HOME=/tmp", "-c", who), "7:8 7 /tmp\n")
		contains(t, d.fails(2, "exec", "box", "--user", "stranger", "--", "true"), "stranger")
		contains(t, d.fails(126, "exec", "box", "--user", "nobody", "--dir", "/root", "--", "true"), "permission denied")
		equal(t, "the sandbox's", d.snapd("run", "--memory", "256", "--user", "nobody", "-c", who), "65534:65534 nobody /\n")
	})

	run("no message, listing or audit entry shows a secret", func(t *testing.T, d *daemon) {
		d.snapd("exec", "box", "--", "sh", "-c", `test "$0" = "$TOKEN"`, secret)
		equal(t, "the audit entry's target", rules.last().Target, "sh")
		listing := d.snapd("jobs", "box")
		contains(t, listing, `"$TOKEN" ***`)
		shown := listing + d.fails(127, "exec", "box", "--", "login "+secret) + d.fails(126, "exec", "box", "--dir", secret, "--", "true")
		equal(t, "a secret is shown", strings.Contains(shown+rules.log(), "hush"), false)
	})

	run("a secret of the namespace's own", func(t *testing.T, d *daemon) {
		contains(t, d.run([]byte("first\n"), "snapd", "secret", "set", "own", "--as", "OWN"), "version 1", "$OWN", d.stateDir+"/secret-key")
		contains(t, d.snapd("secret", "list"), "TOKEN", "operator's", "OWN")
		equal(t, "its value", d.snapd("run", "--memory", "256", "--secret", "own", "-c", "echo [$OWN]"), "[first]\n")
		contains(t, d.snapd("secret", "rm", "own"), "own is removed")
		contains(t, d.fails(1, "secret", "rm", "TOKEN"), "operator's")
	})

	run("bad commands", func(t *testing.T, d *daemon) {
		for _, body := range []string{
			`{}`, `{"argv":["true"],"script":"true"}`, `{"script":"a\u0000"}`, `{"script":"true","max_output_bytes":9000000}`,
			`{"script":"true","terminal":{"rows":70000}}`, `{"script":"true","terminal":{},"input":"YQ=="}`,
			`{"script":"true","input":"` + strings.Repeat("YWFh", 180_000) + `"}`,
		} {
			d.refuses("400 invalid_argument", "POST", "/v1/sandboxes/box/exec", body)
		}
		d.fails(2, "exec", "box", "-c", "echo", "two")
		d.fails(2, "signal", "box", "job", "NOSUCH")
	})

	run("a background job is fed, read and signalled", func(t *testing.T, d *daemon) {
		ctx := t.Context()
		job := must(d.api.Detach(ctx, "box", client.Command{Script: "echo $$; exec cat >&2", Input: []byte("one "), Stdin: true}))
		must(0, d.api.WriteStdin(ctx, "box", job.ID, strings.NewReader("two"), false))
		var read client.Output
		var stdout, stderr string
		for stderr != "one two" {
			read = must(d.api.ReadOutput(ctx, "box", job.ID, read.StdoutOffset, read.StderrOffset, patience))
			stdout, stderr = stdout+string(read.Stdout), stderr+string(read.Stderr)
			equal(t, "output before the wait ran out", len(read.Stdout)+len(read.Stderr) > 0, true)
		}
		equal(t, "pid", stdout, fmt.Sprintln(job.PID))
		read = must(d.api.ReadOutput(ctx, "box", job.ID, read.StdoutOffset, read.StderrOffset, patience/1000))
		equal(t, "a read with nothing new", fmt.Sprint(len(read.Stdout)+len(read.Stderr), read.StderrOffset, read.End), "0 7 false")
		d.snapd("signal", "box", job.ID, "term")
		d.fails(128+15, "wait", "box", job.ID)
		equal(t, "input after its end", client.CodeOf(d.api.WriteStdin(ctx, "box", job.ID, strings.NewReader("x"), false)), client.CodeStdinClosed)

		id := strings.TrimSpace(d.snapd("exec", "box", "--open-stdin", "--", "wc", "-c"))
		equal(t, "attach -i", d.run([]byte("four"), "snapd", "attach", "-i", "box", id), "4\n")
	})

	// This ends the daemon.
	run("a lost daemon is no failure of the job", func(t *testing.T, d *daemon) {
		cmd := d.command("snapd", "exec", "box", "-c", "echo ready; sleep 1000")
		var stderr strings.Builder
		stdout := must(cmd.StdoutPipe())
		cmd.Stderr = &stderr
		must(0, cmd.Start())
		must(bufio.NewReader(stdout).ReadString('\n'))
		_, err := d.api.Exec(t.Context(), "box", client.Command{Script: "sleep 1000"}, client.Streams{Started: func(client.Job) { d.signal(syscall.SIGKILL) }})
		equal(t, "the client's error", errors.Is(err, client.ErrDisconnected), true)
		_ = cmd.Wait()
		equal(t, "status", cmd.ProcessState.ExitCode(), 125)
		contains(t, stderr.String(), "lost the connection", "snapd attach box")
	})
}
