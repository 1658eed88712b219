package snapd_test

import (
	"bufio"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// counter appends numbers through one descriptor until /tmp/stop appears, and
// then prints a file that it unlinked at the start.
const counter = `
echo unlinked-but-open > secret; exec 4< secret; rm secret
exec 3>> count; i=0
until [ -e /tmp/stop ]; do i=$((i+1)); echo $i >&3; done
echo $i; cat <&4`

// countsOn waits until the counter has written more.
func (d *daemon) countsOn(sandbox string) {
	d.t.Helper()
	d.await(sandbox, `[ -s count ] && now=$(stat -c %s count) && [ $now -gt ${first:=$now} ]`)
}

// finishCounter stops the counter, and checks all that it did.
func (d *daemon) finishCounter(sandbox, job string) {
	d.t.Helper()
	d.sh(sandbox, "touch /tmp/stop")
	last, unlinked, _ := strings.Cut(d.snapd("attach", sandbox, job), "\n")
	equal(d.t, "the unlinked file", unlinked, "unlinked-but-open\n")
	var want strings.Builder
	for i := range must(strconv.Atoi(last)) {
		fmt.Fprintln(&want, i+1)
	}
	equal(d.t, "the numbers in the store", filesOf(d.snapd("persist", sandbox, "-", "--compression", "none"))["count"], want.String())
}

func TestAJobLivesThroughThreeDaemons(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	env := testenv.MinIO(t)
	d := newDaemon(t, env)
	d.create("box", "--workspace", "work")
	d.sh("box", "echo on-the-root-disk > /root/note")
	job := d.detach("box", counter)
	for range 3 {
		d.countsOn("box")
		equal(t, "monitors before the pause", len(d.monitors()), 1)
		d.snapd("pause", "box")
		d.nothingRemains()
		equal(t, "the daemon's exit status", d.signal(syscall.SIGTERM), 0)
		must(0, os.RemoveAll(d.stateDir))

		d = newDaemon(t, env)
		equal(t, "state", d.state("box"), client.Paused)
		d.snapd("resume", "box")
	}
	d.countsOn("box")
	// Without its caches, the guest must read both files from what was stored.
	equal(t, "/root/note", d.sh("box", "echo 3 > /proc/sys/vm/drop_caches; cat /root/note"), "on-the-root-disk\n")
	d.finishCounter("box", job)
}

func TestPauseAndResumeUnderTrouble(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	proxy := testenv.S3(t).Proxy(t)
	d := newDaemon(t, proxy.Env)
	d.create("box", "--workspace", "work")
	job := d.detach("box", counter)
	d.countsOn("box")

	t.Run("a pause that cannot be stored is undone", func(t *testing.T) {
		d := d.in(t)
		proxy.Set(testenv.Fault{Path: "heads/_vm.", Status: http.StatusForbidden})
		contains(t, d.fails(1, "pause", "box"), "runs on")
		proxy.Set()
		equal(t, "state", d.state("box"), client.Running)
		d.countsOn("box")
		equal(t, "snapshots left", len(must(d.api.Snapshots(t.Context(), "work"))), 0)
	})

	t.Run("a pause whose record's reply is lost names the job it caught", func(t *testing.T) {
		d := d.in(t)
		caught := d.command("snapd", "exec", "box", "--", "sh", "-c", "echo begun; until [ -e /tmp/go ]; do sleep 0.1; done; exit 7")
		var stderr strings.Builder
		caught.Stderr = &stderr
		stdout := must(caught.StdoutPipe())
		must(0, caught.Start())
		equal(t, "output", must(bufio.NewReader(stdout).ReadString('\n')), "begun\n")
		jobs := must(d.api.Jobs(t.Context(), "box"))
		id := jobs[len(jobs)-1].ID

		proxy.Set(testenv.Fault{Method: http.MethodPut, Path: "sandboxes/box", Times: 1, LoseReply: true})
		d.snapd("pause", "box")
		proxy.Set()
		d.nothingRemains()
		_ = caught.Wait()
		equal(t, "exit status", caught.ProcessState.ExitCode(), 1)
		contains(t, stderr.String(), "paused", id)
		contains(t, d.fails(1, "exec", "box", "--", "true"), "snapd resume box")

		d.snapd("resume", "box")
		d.sh("box", "touch /tmp/go")
		d.fails(7, "wait", "box", id)
	})

	t.Run("a failed resume can be repeated, and sets the clock", func(t *testing.T) {
		d := d.in(t)
		d.sh("box", "date -s 2001-01-01")
		d.snapd("pause", "box")
		proxy.Set(testenv.Fault{Path: "heads/_vm.", Status: http.StatusForbidden})
		contains(t, d.fails(1, "resume", "box"), "stays paused")
		proxy.Set()
		d.nothingRemains()
		d.snapd("resume", "box")
		if off := time.Since(time.Unix(decode[int64](d.sh("box", "date +%s")), 0)).Abs(); off > patience {
			t.Errorf("the guest's clock is off by %v", off)
		}
	})

	equal(t, "exit status on SIGTERM", d.signal(syscall.SIGTERM), 0)
	d.nothingRemains()

	// Of two daemons that resume it at once, one wins, and the other passes its call on.
	rivals := []*daemon{newDaemon(t, proxy.Env), newDaemon(t, proxy.Env)}
	var errs [2]error
	var race sync.WaitGroup
	for i, rival := range rivals {
		race.Go(func() { _, errs[i] = rival.api.Resume(t.Context(), "box") })
	}
	race.Wait()
	winner := 0
	if len(rivals[0].monitors()) == 0 {
		winner = 1
	}
	if errs[0] != nil || errs[1] != nil {
		t.Fatalf("the race ended with %v", errs)
	}
	equal(t, "the loser's monitors", len(rivals[1-winner].monitors()), 0)
	rivals[winner].countsOn("box")
	rivals[winner].finishCounter("box", job)
}

func TestASandboxIsFrozenWhileItsLeaseIsInDoubt(t *testing.T) {
	env := testenv.S3(t)
	proxy := env.Proxy(t)
	d := newDaemon(t, proxy.Env, "--lease", "3s")
	d.create("box")
	ticker := d.detach("box", "while true; do echo tick; sleep 0.1; done")
	var lastTick atomic.Int64
	ticks := writerFunc(func([]byte) { lastTick.Store(time.Now().UnixNano()) })
	quiet := func() time.Duration { return time.Since(time.Unix(0, lastTick.Load())) }
	ended := make(chan error, 1)
	go func() {
		_, err := d.api.Attach(t.Context(), "box", ticker, client.Streams{Stdout: ticks})
		ended <- err
	}()
	testenv.Eventually(t, "it ticks", func() bool { return quiet() < time.Second })

	outage := testenv.Fault{Method: http.MethodPut, Path: "sandboxes/box", Status: http.StatusForbidden}
	proxy.Set(outage)
	testenv.Eventually(t, "it is frozen", func() bool { return quiet() > 2*time.Second })
	proxy.Set()
	testenv.Eventually(t, "it is thawed", func() bool { return quiet() < time.Second })

	// A call that hangs in a write to the record keeps every renewal waiting.
	proxy.Set(testenv.Fault{Method: http.MethodPut, Path: "sandboxes/box", Down: true})
	removed := make(chan error, 1)
	go func() { removed <- d.api.Remove(t.Context(), "box") }()
	testenv.Eventually(t, "it is frozen again", func() bool { return quiet() > 2*time.Second })
	equal(t, "calls that gave up before the freeze", len(removed), 0)

	// Once its record has another writer, it ends here.
	must(env.Open(t).Put(t.Context(), boxRecord, []byte(`{"format":1,"writer":"other","name":"box","state":"removed"}`), objstore.Condition{}))
	proxy.Set()
	testenv.Eventually(t, "its VM has ended", func() bool { return len(d.monitors()) == 0 })
	equal(t, "what its reader is told", client.CodeOf(<-ended), client.CodeBusy)
}

type writerFunc func([]byte)

func (f writerFunc) Write(b []byte) (int, error) {
	f(b)
	return len(b), nil
}
