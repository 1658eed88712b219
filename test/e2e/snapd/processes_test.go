package snapd_test

import (
	"bufio"
	"fmt"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

func TestWatchingASandbox(t *testing.T) {
	t.Parallel()
	shared := newDaemon(t, testenv.Dir(t))
	shared.create("box")
	run := shared.subtest

	run("logs", func(t *testing.T, d *daemon) {
		logs := func(args ...string) outcome { return d.try(nil, "snapd", append([]string{"logs", "box"}, args...)...) }
		equal(t, "before any job", logs(), outcome{})
		first := d.detach("box", "echo a; echo b; echo warning >&2")
		d.snapd("wait", "box", first)
		d.sh("box", `printf 'c\n\nd'`)
		equal(t, "all", logs(), outcome{"a\nb\nc\n\nd", "warning\n", 0})
		equal(t, "one job", logs(first, "--follow"), outcome{"a\nb\n", "warning\n", 0})
		for lines, want := range []string{"", "d", "\nd", "c\n\nd", "c\n\ndwarning\n", "b\nc\n\ndwarning\n"} {
			got := logs("--tail", fmt.Sprint(lines))
			equal(t, fmt.Sprint("the last ", lines), got.stdout+got.stderr, want)
		}
		d.sh("box", "echo x; head -c 300000 /dev/zero; echo; echo y")
		equal(t, "a line longer than a read", len(logs("--tail", "2").stdout), 300003)
		contains(t, d.fails(1, "logs", "box", "nojob"), "nojob")

		cmd := d.command("snapd", "logs", "box", "--follow", "--tail", "1")
		lines := bufio.NewReader(must(cmd.StdoutPipe()))
		must(0, cmd.Start())
		defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
		equal(t, "followed", must(lines.ReadString('\n')), "y\n")
		d.sh("box", "echo later")
		equal(t, "followed into a new job", must(lines.ReadString('\n')), "later\n")
	})

	run("dropped output", func(t *testing.T, d *daemon) {
		job := d.detach("box", "echo first; head -c 1100000 /dev/zero; echo; echo last")
		d.snapd("wait", "box", job)
		const dropped = 6 + 1100000 + 6 - 1<<20
		told := fmt.Sprintf("snapd: %d bytes of stdout of job %s were dropped while nobody read them\n", dropped, job)
		logs := func(args ...string) string {
			return d.try(nil, "snapd", append([]string{"logs", "box", job}, args...)...).stderr
		}
		equal(t, "all", logs(), told)
		equal(t, "a tail that reaches what was dropped", logs("--tail", "3"), told)
		equal(t, "a tail that does not", logs("--tail", "1"), "")
		first, _, _ := strings.Cut(d.snapd("logs", "box", job, "--json"), "\n")
		contains(t, first, fmt.Sprintf(`"dropped":%d`, dropped))
	})

	run("out of memory in a script", func(t *testing.T, d *daemon) {
		bystander := d.detach("box", "until [ -e /tmp/done ]; do sleep 0.1; done; kill -9 $$")
		got := must(d.api.Run(t.Context(), "box", client.Command{Script: "dd if=/dev/zero of=/dev/null bs=210M count=1; s=$?; touch /tmp/done; exit $s"}))
		equal(t, "the script", fmt.Sprint(got.ExitCode, got.OutOfMemory), "137 true")
		other := must(d.api.Wait(t.Context(), "box", bystander))
		equal(t, "a job that something else killed", fmt.Sprint(other.ExitCode, other.OutOfMemory), "137 false")
	})

	run("exec -e", func(t *testing.T, d *daemon) {
		equal(t, "the variable", d.snapd("exec", "box", "-e", "A=1", "-c", "echo $A"), "1\n")
	})

	run("the console", func(t *testing.T, d *daemon) {
		d.sh("box", `printf 'first\nan\033[2Jescape\n' > /dev/console`)
		testenv.Eventually(t, "it shows the line", func() bool { return d.snapd("logs", "box", "--console", "--tail", "1") == "an [2Jescape\n" })
	})

	run("stats", func(t *testing.T, d *daemon) {
		before := must(d.api.Stats(t.Context(), "box"))
		d.sh("box", "dd if=/dev/zero of=/dev/shm/m bs=1M count=24; dd if=/dev/zero of=/root/d bs=1M count=2 conv=fsync; head -c 8192 /dev/zero > w")
		spinner := d.detach("box", "while :; do :; done")
		var after client.Stats
		testenv.Eventually(t, "the CPU is busy", func() bool {
			after = decode[[]client.Stats](d.snapd("stats", "--json"))[0]
			return after.CPUPercent > 50
		})
		d.snapd("signal", "box", spinner)
		if after.MemoryBytes-before.MemoryBytes < 12<<20 || after.DiskBytes-before.DiskBytes < 2<<20 || after.WorkspaceBytes-before.WorkspaceBytes != 8192 || after.Tasks != 1 {
			t.Fatalf("before: %+v\nafter: %+v", before, after)
		}
		testenv.Eventually(t, "the CPU is idle", func() bool { return must(d.api.Stats(t.Context(), "box")).CPUPercent < 50 })
		contains(t, d.snapd("stats", "box"), "running", "/ 256 MiB")
	})

	run("health", func(t *testing.T, d *daemon) {
		equal(t, "at first", d.snapd("health", "box"), "box is healthy\n")
		d.sh("box", "cd /; umount -l /workspace")
		o := d.try(nil, "snapd", "health", "box")
		equal(t, "status", o.status, 1)
		contains(t, o.stdout, "not healthy: mounts:", "/workspace")
		d.createSilent("silent")
		contains(t, d.try(nil, "snapd", "health", "silent", "--timeout", "200ms").stdout, "not healthy: agent:", "did not answer")
	})

	run("looking neither keeps awake nor wakes", func(t *testing.T, d *daemon) {
		testenv.Long(t) // package sandbox checks this on fake VMs
		d.create("dozy", "--idle-pause", "1s")
		testenv.Eventually(t, "it is paused", func() bool { return must(d.api.Stats(t.Context(), "dozy")).State == client.Paused })
		equal(t, "health", strings.TrimSpace(d.try(nil, "snapd", "health", "dozy").stdout), "dozy is not healthy: it is paused")
		contains(t, d.fails(1, "logs", "dozy", "--console"), "paused")
		equal(t, "state", d.state("dozy"), client.Paused)
	})
}
