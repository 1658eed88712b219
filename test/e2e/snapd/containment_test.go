package snapd_test

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// figure returns a number from one of the daemon's files in /proc.
func (d *daemon) figure(file, label string) int {
	text := must(os.ReadFile(fmt.Sprintf("/proc/%d/%s", d.process.Process.Pid, file)))
	return must(strconv.Atoi(string(regexp.MustCompile(label + `:\s*(\d+)`).FindSubmatch(text)[1])))
}

func TestAGuestHarmsOnlyItself(t *testing.T) {
	t.Parallel()
	shared := newShell(t, testenv.Dir(t), "GOGC=100").serve() // the default, since its size is checked
	shared.run(tarOf(map[string]string{"guestcheck": guestcheck(t)}), "snapd", "hydrate", "--workspace", "work", "-")
	shared.create("bad", "--workspace", "work")
	shared.create("good")
	shared.sh("bad", "cp guestcheck /bin/")
	resident := shared.figure("status", "RssAnon")
	othersGoOn := func(d *daemon) {
		d.t.Helper()
		equal(d.t, "the other sandbox", d.sh("good", "echo fine > file; sync; cat file"), "fine\n")
		if grown := d.figure("status", "RssAnon") - resident; grown > 128<<10 {
			d.t.Fatalf("the daemon has grown by %d KiB", grown)
		}
	}
	run := shared.subtest

	run("a flood of output", func(t *testing.T, d *daemon) {
		testenv.Long(t) // the Python tests of a2a also send more than is kept
		job := d.detach("bad", "cat /dev/zero >&2 & exec cat /dev/zero")
		testenv.Eventually(t, "it floods", func() bool { return must(d.api.WaitFor(t.Context(), "bad", job, 0)).StdoutBytes > 8<<20 })
		othersGoOn(d)
		d.snapd("signal", "bad", job)
		d.fails(137, "wait", "bad", job)
		got := must(d.api.Run(t.Context(), "bad", client.Command{Script: "dd if=/dev/zero bs=1M count=9"}))
		equal(t, "collected", fmt.Sprint(len(got.Stdout), got.Truncated), "8388608 true")
	})

	run("all the memory", func(t *testing.T, d *daemon) {
		contains(t, d.fails(137, "exec", "bad", "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=180M", "count=1"), "out of memory")
		equal(t, "afterwards", d.snapd("health", "bad"), "bad is healthy\n")
	})

	run("forks without end", func(t *testing.T, d *daemon) {
		job := d.detach("bad", "b() { b & b & wait; }; while :; do (b) || :; done 2> /dev/null")
		testenv.Eventually(t, "a limit stops it", func() bool {
			time.Sleep(time.Second / 2) // each look takes the guest's time from the bomb
			return d.sh("bad", "cat /sys/fs/cgroup/"+job+"/pids.events") != "max 0\n"
		})
		othersGoOn(d)
		d.snapd("signal", "bad", job)
		d.fails(137, "wait", "bad", job)
		testenv.Eventually(t, "nothing of it is left", func() bool { return must(d.api.Stats(t.Context(), "bad")).Tasks == 0 })
		equal(t, "afterwards", d.sh("bad", "echo usable > file; cat file"), "usable\n")
	})

	run("garbage on the streams", func(t *testing.T, d *daemon) {
		if must(d.api.Health(t.Context())).Driver != "qemu" {
			t.Skip("the streams of this driver are no serial ports")
		}
		const relay = "$(ps | awk '/snapd-[r]elay/ && !/awk/ {print $1}')"
		job := d.snapd("exec", "bad", "--dir", "/", "--detach", "-c", "guestcheck garbage "+relay+" & sleep 1; kill $!; guestcheck false-relay "+relay)
		othersGoOn(d)
		equal(t, "the false relay", d.snapd("attach", "bad", strings.TrimSpace(job)), "answered\n")
		othersGoOn(d)

		d.snapd("exec", "bad", "--dir", "/", "--detach", "-c", "sleep 1; exec guestcheck garbage 1")
		testenv.Eventually(t, "its agent is drowned out", func() bool {
			return strings.HasPrefix(must(d.api.CheckHealth(t.Context(), "bad", time.Second)).Problem, "agent")
		})
		othersGoOn(d)
		d.snapd("kill", "bad")
		equal(t, "its workspace", d.wsfs("cat", "work", "file"), "usable\n")
	})

	shared.crashHost()
	if log := fmt.Sprint(shared.process.Stderr); len(log) > 16<<10 {
		t.Errorf("the daemon has logged %d bytes", len(log))
	}
}
