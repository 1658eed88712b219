package snapd_test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// together runs do for each of n contenders, all at one moment.
func together(n int, do func(i int)) {
	var ready, done sync.WaitGroup
	ready.Add(n)
	for i := range n {
		done.Go(func() {
			ready.Done()
			ready.Wait()
			do(i)
		})
	}
	done.Wait()
}

// mountRaces has hosts, each on a node of its own, race for one workspace again and
// again. The winner of each race adds its number to a file, as the only one that can.
type mountRaces struct {
	workspace string
	hosts     []*shell
	dirs      []string
	ledger    string // what the file must hold
}

func newMountRaces(t *testing.T, workspace string, hosts []*shell) *mountRaces {
	r := &mountRaces{workspace: workspace, hosts: hosts}
	for range hosts {
		dir := t.TempDir()
		t.Cleanup(func() { _ = syscall.Unmount(dir, syscall.MNT_FORCE|syscall.MNT_DETACH) }) // after a failure
		r.dirs = append(r.dirs, dir)
	}
	return r
}

func (r *mountRaces) race() (err error) {
	tries, winners := make([]outcome, len(r.hosts)), 0
	together(len(r.hosts), func(i int) { tries[i] = r.hosts[i].try(nil, "wsfs", "mount", "--json", r.workspace, r.dirs[i]) })
	for i, try := range tries {
		if try.status != 0 {
			if !strings.Contains(try.stdout, `"workspace_busy"`) {
				err = errors.Join(err, fmt.Errorf("a loser was not told that it is busy: %v", try))
			}
			continue
		}
		winners++
		path := filepath.Join(r.dirs[i], "ledger")
		if found, _ := os.ReadFile(path); string(found) != r.ledger {
			err = errors.Join(err, fmt.Errorf("the winner found %q, want %q", found, r.ledger))
		}
		r.ledger += fmt.Sprint(i)
		err = errors.Join(err, os.WriteFile(path, []byte(r.ledger), 0o644))
		if o := r.hosts[i].try(nil, "wsfs", "unmount", r.dirs[i]); o.status != 0 {
			err = errors.Join(err, errors.New(o.stderr))
		}
	}
	if winners != 1 {
		err = errors.Join(err, fmt.Errorf("a race for %s had %d winners: %v", r.workspace, winners, tries))
	}
	return err
}

// fleet is daemons on one store.
type fleet []*daemon

// owner returns the one daemon that has a VM, which all must name as its host.
func (f fleet) owner(name string) *daemon {
	t := f[0].t
	t.Helper()
	hosts := slices.DeleteFunc(slices.Clone(f), func(d *daemon) bool { return len(d.monitors()) == 0 })
	equal(t, "hosts with a VM", len(hosts), 1)
	equal(t, "VMs", len(hosts[0].monitors()), 1)
	for _, d := range f {
		list := must(d.api.Sandboxes(t.Context()))
		equal(t, "the listing", fmt.Sprint(len(list), list[0].Name, list[0].State, list[0].Host),
			fmt.Sprint(1, name, client.Running, must(hosts[0].api.Health(t.Context())).Host))
	}
	return hosts[0]
}

func (f fleet) but(d *daemon) fleet {
	return slices.DeleteFunc(slices.Clone(f), func(other *daemon) bool { return other == d })
}

// recordOf reads a sandbox's record behind the daemons' backs.
func (d *daemon) recordOf(name string) string {
	data, _, err := d.env.Open(d.t).Get(d.t.Context(), "ns/default/sandboxes/"+name, objstore.Range{})
	return string(must(data, err))
}

func TestAFleetOutlivesANodeAndAHost(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	// Half of the races come before the node's death, and half during and after it.
	const tracks, mountsInAHalf, resumesInAHalf = 6, 16, 4
	ctx, cluster := t.Context(), testenv.NewCluster(t, 4)
	var f fleet
	var hosts []*shell
	for i, node := range cluster.Nodes[:3] {
		f = append(f, newDaemon(t, node, "--host-name", fmt.Sprint("host", i), "--lease", "12s"))
		hosts = append(hosts, newShell(t, node))
	}
	var races []*mountRaces
	for i := range tracks {
		races = append(races, newMountRaces(t, fmt.Sprint("track", i), hosts))
	}
	var racing sync.WaitGroup
	t.Cleanup(racing.Wait)
	f[0].plantTemplate()
	raceMounts := func() {
		for _, r := range races {
			racing.Go(func() {
				for range mountsInAHalf {
					if ctx.Err() != nil {
						return // the test has failed
					}
					if err := r.race(); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
	}
	began := time.Now()
	lap := func(what string) { t.Logf("%s after %v", what, time.Since(began).Round(100*time.Millisecond)) }
	raceMounts()

	// Each acknowledged line is numbered by a process that only lives on in memory.
	f[0].create("box", "--workspace", "work")
	scribe := must(f[1].api.Detach(ctx, "box", client.Command{Stdin: true, Argv: []string{
		"sh", "-c", `n=0; while read word; do n=$((n+1)); echo "$n $word" >> ledger; sync ledger; echo $n > /tmp/synced; done`,
	}}))
	ledger, lines := "", 0
	write := func(through *daemon, word string) {
		t.Helper()
		must(0, through.api.WriteStdin(ctx, "box", scribe.ID, strings.NewReader(word+"\n"), false))
		lines++
		ledger += fmt.Sprintln(lines, word)
		through.await("box", fmt.Sprintf(`[ "$(cat /tmp/synced)" = %d ]`, lines))
	}
	raceResumes := func() {
		t.Helper()
		for i := range resumesInAHalf {
			must(f[i%3].api.Pause(ctx, "box"))
			found, errs := make([]client.Sandbox, len(f)), make([]error, len(f))
			together(len(f), func(i int) { found[i], errs[i] = f[i].api.Resume(ctx, "box") })
			must(0, errors.Join(errs...))
			winner := f.owner("box")
			for _, s := range found {
				equal(t, "the VM that a contender got", fmt.Sprint(s.Host, s.Changed), fmt.Sprint(must(winner.api.Health(ctx)).Host, found[0].Changed))
			}
			write(f.but(winner)[0], "raced")
		}
	}
	raceResumes()
	racing.Wait()
	lap("raced on four nodes")

	// The node dies with writes under way.
	raceMounts()
	write(f[2], "before")
	cluster.Kill(3)
	write(f[2], "degraded")
	raceResumes()
	lap("raced on three nodes")

	drained := f.owner("box")
	contains(t, drained.snapd("drain"), "paused box", "is drained")
	testenv.Eventually(t, "another daemon has resumed it unasked", func() bool { return must(drained.api.Sandboxes(ctx))[0].State == client.Running })
	doomed := f.owner("box")
	equal(t, "it is back on the drained host", doomed == drained, false)
	write(drained, "moved")
	lap("drained")

	vms, heir := doomed.monitors(), f.but(doomed).but(drained)[0]
	doomed.signal(syscall.SIGKILL)
	for _, pid := range vms {
		_ = syscall.Kill(pid, syscall.SIGKILL) // it may have ended
	}
	contains(t, heir.fails(1, "start", "box"), "cannot be reached", "its lease ends at")
	equal(t, "the state while the lease stands", must(heir.api.Sandbox(ctx, "box")).State, client.Running)
	testenv.Eventually(t, "it is lost", func() bool { return must(heir.api.Sandboxes(ctx))[0].State == client.Lost })
	contains(t, heir.recordOf("box"), `"state":"running"`) // its own daemon could still adopt it
	contains(t, drained.fails(1, "start", "box"), "drained")
	heir.snapd("start", "box")
	equal(t, "the one VM is the heir's", f.but(doomed).owner("box") == heir, true)
	equal(t, "the acknowledged lines", drained.sh("box", "cat ledger"), ledger)
	lap("started elsewhere")

	racing.Wait()
	total := 2 * resumesInAHalf
	for _, r := range races {
		equal(t, "the winners of "+r.workspace, heir.wsfs("cat", r.workspace, "ledger"), r.ledger)
		total += len(r.ledger)
	}
	equal(t, "races", total, 200)
}

func TestADrainThatFailsStrandsNothing(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	ctx, proxy := t.Context(), testenv.S3(t).Proxy(t)
	d, other := newDaemon(t, proxy.Env), newDaemon(t, proxy.Env)
	other.snapd("drain") // so that it resumes nothing
	d.create("fine")
	d.create("stuck", "--mount", proxy.Env.URL("data")+":/data")
	d.detach("stuck", "{ echo half; sleep 1000; } | tee /data/file")
	d.await("stuck", "[ -s /data/file ]")
	moving := func(name string) bool {
		notes := fmt.Sprint(must(proxy.Env.Open(t).List(ctx, "ns/default/due/")))
		return must(other.api.Sandbox(ctx, name)).Moving && strings.Contains(notes, "."+name)
	}

	// The last step before the record fails: the note by which others would find it.
	proxy.Set(testenv.Fault{Method: "PUT", Path: ".stuck", Status: http.StatusForbidden})
	contains(t, d.fails(1, "drain"), "has paused 1 ", "sandbox stuck was not paused, and runs on")
	equal(t, "the other one is moving", moving("fine"), true)
	equal(t, "the file that is open", other.sh("stuck", "cat /data/file"), "half\n")
	contains(t, d.probe("/readyz"), "503 ", "drained")

	proxy.Set()
	equal(t, "the exit status", d.signal(syscall.SIGTERM), 0)
	equal(t, "it is moving after the shutdown", moving("stuck"), true)

	// Only a kill gives up the memory while the bucket refuses what it was writing.
	proxy.Set(testenv.Fault{Method: "PUT", Path: "data/file", Status: http.StatusForbidden})
	contains(t, other.fails(1, "stop", "stuck"), "stays paused", "snapd kill stuck")
	equal(t, "it is moving after a stop that failed", moving("stuck"), true)
	other.snapd("kill", "stuck")
	equal(t, "state, and moving", fmt.Sprint(other.state("stuck"), " ", moving("stuck")), "stopped false")
	var kept string
	for _, path := range must(filepath.Glob(other.stateDir + "/unpublished/stuck-*/*")) {
		kept += string(must(os.ReadFile(path)))
	}
	contains(t, kept, "half\n", proxy.Env.URL("data/file"))
	testenv.Eventually(t, "the log names it", func() bool { return strings.Contains(other.log.String(), "/unpublished/stuck-") })
}

func TestNotesAreActedOnAsTheirRecordsWereRead(t *testing.T) {
	t.Parallel()
	ctx, proxy, now := t.Context(), testenv.S3(t).Proxy(t), time.Now()
	objects := proxy.Env.Open(t)
	for name, rest := range map[string]string{
		"pausing": fmt.Sprintf(`"state":"running","lease":{"home":"far","expires":%q}`, now.Add(time.Hour).Format(time.RFC3339)),
		"moving":  `"state":"paused","moving":true,"secrets":["which-no-daemon-has"]`,
		"held":    `"state":"paused"`,
	} {
		must(objects.Put(ctx, "ns/default/sandboxes/"+name, fmt.Appendf(nil, `{"format":1,"name":%q,%s}`, name, rest), objstore.Condition{}))
		must(objects.Put(ctx, fmt.Sprint("ns/default/due/", now.Unix(), ".", name), nil, objstore.Condition{}))
	}
	d := newDaemon(t, proxy.Env, "--lease", "1h")
	d.snapd("drain", "--undo") // which asks for another look
	testenv.Eventually(t, "the first look has ended", func() bool {
		return proxy.Count("GET", "sandboxes/pausing") > 1 || proxy.Count("DELETE", ".pausing") > 0
	})
	notes := fmt.Sprint(must(objects.List(ctx, "ns/default/due/")))
	contains(t, notes, ".pausing", ".moving")
	equal(t, "a note that is not needed is left", strings.Contains(notes, ".held"), false)
	// After a second read, a pause that came in between would count for nothing.
	equal(t, "reads to try a resume", proxy.Count("GET", "sandboxes/moving"), 1)
}
