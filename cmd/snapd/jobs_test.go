package main

import (
	"bufio"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

func TestJobs(t *testing.T) {
	shared := newDaemon(t, testenv.MinIO(t))
	shared.create("box", "--env", "FROM=sandbox", "--env", "KEPT=a,b=c", "--cpus", "2")
	run := func(name string, test func(*testing.T, *daemon)) {
		t.Run(name, func(t *testing.T) { test(t, shared.in(t)) })
	}

	run("streams and status", func(t *testing.T, d *daemon) {
		got := d.try([]byte("unread"), "snapd", "exec", "box", "--", "sh", "-c", "cat; echo out; echo err >&2; exit 3")
		equal(t, "outcome", got, outcome{"out\n", "err\n", 3})
		d.fails(128+15, "exec", "box", "--", "sh", "-c", "kill $$")
		contains(t, d.fails(127, "exec", "box", "--", "no-such-program"), "no-such-program")
		d.fails(126, "exec", "box", "--", "/etc/passwd")
		contains(t, d.fails(126, "exec", "box", "--dir", "/absent", "--", "true"), "/absent")
	})

	run("environment and directory", func(t *testing.T, d *daemon) {
		equal(t, "defaults", d.sh("box", `echo $PWD $FROM $KEPT $(hostname) $(nproc)`), "/workspace sandbox a,b=c box 2\n")
		equal(t, "overridden", d.snapd("exec", "box", "--env", "FROM=job", "--dir", "/tmp", "--", "sh", "-c", "echo $PWD $FROM"), "/tmp job\n")
		equal(t, "arguments", d.snapd("exec", "box", "--", "printf", "[%s]", "$HOME; *", "", "--json"), "[$HOME; *][][--json]")
		equal(t, "credentials", d.sh("box", "cat /proc/1/environ /proc/cmdline /proc/self/environ | grep -c AWS || true"), "0\n")
		equal(t, "network cards", d.sh("box", "ls /sys/class/net"), "lo\n")
	})

	run("binary input and output beyond every buffer", func(t *testing.T, d *daemon) {
		data := make([]byte, 3<<20)
		must(rand.NewChaCha8([32]byte{}).Read(data))
		got := d.run(data, "snapd", "exec", "box", "-i", "--", "tee", "copy")
		equal(t, "stdout", sha256.Sum256([]byte(got)), sha256.Sum256(data))
		got = d.sh("box", "echo 3 > /proc/sys/vm/drop_caches; cat copy; rm copy")
		equal(t, "the file", sha256.Sum256([]byte(got)), sha256.Sum256(data))
		equal(t, "a job that stops reading", d.run(data, "snapd", "exec", "box", "-i", "--", "head", "-c", "4"), string(data[:4]))
	})

	run("collected output", func(t *testing.T, d *daemon) {
		o := d.try(nil, "snapd", "exec", "box", "--json", "--", "sh", "-c", `printf '\377\0'; head -c 9000000 /dev/zero >&2; exit 4`)
		got := decode[client.Result](o.stdout)
		equal(t, "result", fmt.Sprintf("%d %d %x %d %t", o.status, got.ExitCode, got.Stdout, len(got.Stderr), got.Truncated), "4 4 ff00 8388608 true")
	})

	run("a time-out ends the whole tree", func(t *testing.T, d *daemon) {
		o := d.try(nil, "snapd", "exec", "box", "--timeout", "3s", "--", "sh", "-c", "echo so far; setsid sleep 1001 & sleep 1001")
		equal(t, "status and output", fmt.Sprint(o.status, " ", o.stdout), "124 so far\n")
		contains(t, o.stderr, "timed out")
		d.await("box", "! ps | grep -q 'sleep 100[1]'")
	})

	run("a daemon left behind does not hold up its job", func(t *testing.T, d *daemon) {
		equal(t, "output", d.sh("box", "sleep 1002 & echo done"), "done\n")
	})

	run("detach, jobs, wait and attach", func(t *testing.T, d *daemon) {
		job := d.detach("box", "seq 300000; until [ -e /tmp/end ]; do sleep 0.1; done; exit 5")
		contains(t, d.snapd("jobs", "box"), job, "running", "seq 300000")
		d.sh("box", "touch /tmp/end")
		d.fails(5, "wait", "box", job)
		o := d.try(nil, "snapd", "attach", "box", job)
		equal(t, "what is kept", fmt.Sprint(o.status, len(o.stdout), strings.HasSuffix(o.stdout, "\n300000\n")), "5 1048576 true")
		contains(t, o.stderr, "dropped")
		contains(t, d.fails(1, "wait", "box", "nojob"), "nojob")
	})

	run("a job outlives its caller", func(t *testing.T, d *daemon) {
		ctx, hangUp := context.WithCancel(t.Context())
		command := client.Command{Argv: []string{"sh", "-c", "head -c 3000000 /dev/zero; until [ -e /tmp/gone ]; do sleep 0.1; done; head -c 3000000 /dev/zero"}}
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
}
