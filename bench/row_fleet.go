package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sync/errgroup"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

const (
	fleetHosts = 1000

	smallestGuestMiB = 192
	// spareMemory is what the row leaves to the rest of the machine.
	spareMemory = 2 << 30

	// keysPerPage is how many keys one request of a listing returns.
	keysPerPage = 1000
)

// fleetRow runs once, because starting the VMs takes minutes.
func fleetRow(s *scope) {
	s.who = "snapd"
	env := s.newBucket()
	check(s.try(func(s *scope) { s.makePaused(env) }))
	check(s.try(measureRecords))

	d := s.serveSnapd()
	s.measureWorkspaces(d)
	puts, lists, gets := s.measureIdle(d)
	all := s.pausedRecords + s.mounted
	coldGets, warmGets := s.timeListing(d, "beside the VMs, cold", s.mounted), s.timeListing(d, "beside the VMs, warm", s.mounted)
	s.time("wsfs list, beside the VMs", func() {
		expect("the lines of wsfs list", strings.Count(s.run("wsfs", "list"), "\n"), 1+s.mounted)
	})
	s.record("daemon's peak resident memory", inBytes, d.peakResident())

	// Resuming a copy shows that the copied records are valid.
	last := pausedName(s.pausedRecords - 1)
	must(d.api.Resume(s.ctx, last))
	expect("what the last paused sandbox holds", string(must(d.sh(s, last, "cat /dev/shm/note note"))), "memory\nworkspace\n")
	for _, i := range []int{0, s.mounted - 1} {
		expect("a stored file", s.run("wsfs", "cat", runningName(i), "name", "--state-dir", s.mkdir("s")), runningName(i)+"\n")
	}

	s.result.notef("One daemon (%s, %s) runs %d VMs of %d MiB from one template, each with a workspace of its own to which it has written and synced a file.",
		d.health.Driver, d.health.Accelerator, s.mounted, smallestGuestMiB)
	s.result.notef("The %d paused sandboxes are copies of one that was really paused: a record and two heads each. One was resumed.", s.pausedRecords)
	s.result.notef("Memory is resident memory, so it includes garbage. Idle is %v with all of them held and the default lease.", s.fleetIdle)
	s.result.notef("\nWorked out for %d hosts like this one:\n", fleetHosts)
	pages := func(keys int) float64 { return float64((keys + keysPerPage - 1) / keysPerPage) }
	line := func(what string, one float64) []string { return []string{what, digits(one), digits(one * fleetHosts)} }
	s.result.notef("%s", strings.TrimSpace(table([][]string{
		{"", "One host", fmt.Sprint(fleetHosts, " hosts")},
		line("idle PUTs a second", puts),
		line("idle KiB a second sent", s.result.series[key{s.who, "idle upload a second"}].median()/1024),
		line("idle GETs a second", gets),
		line("idle listings a second", lists),
		line("sandboxes", float64(all)),
		{"pages of a listing, in one namespace", digits(pages(all)), digits(pages(all * fleetHosts))},
		line("GETs of a daemon's first listing", coldGets),
		line("GETs of a later listing", warmGets),
	})))
}

func pausedName(i int) string { return fmt.Sprintf("paused-%05d", i) }

func runningName(i int) string { return fmt.Sprintf("running-%03d", i) }

func smallest(name, workspace string) client.Spec {
	return client.Spec{Name: name, Workspace: workspace, MemoryMiB: smallestGuestMiB, DiskBytes: 64 << 20}
}

// makePaused pauses one sandbox, and then copies it in the store as a fork would: the record, and
// the heads of its two internal workspaces.
func (s *scope) makePaused(env *testenv.Env) {
	d := s.serveSnapd()
	first := must(d.api.Create(s.ctx, smallest(pausedName(0), "")))
	must(d.sh(s, first.Name, "echo memory >/dev/shm/note; echo workspace >note"))
	must(d.api.Pause(s.ctx, first.Name))

	const records, heads = "ns/default/sandboxes/", "ns/default/heads/"
	objects := must(objstore.Open(s.ctx, env.Config))
	read := func(key string) []byte {
		data, _, err := objects.Get(s.ctx, key, objstore.Range{})
		return must(data, err)
	}
	var record map[string]json.RawMessage
	check(json.Unmarshal(read(records+first.Name), &record))
	workspaces := map[string][]byte{}
	for _, purpose := range []string{"vm", "private"} {
		workspaces[purpose] = read(heads + volume.InternalName(purpose, first.ID))
	}
	_, prefix, err := objstore.ParseS3URL(env.Config.URL)
	check(err)
	s.populate(env, s.pausedRecords-1, func(i int, add func(key string, data []byte)) {
		name, id, copied := pausedName(i+1), fmt.Sprintf("%016x", i), maps.Clone(record)
		for member, value := range map[string]string{"name": name, "id": id, "pinned_by": first.ID} {
			copied[member] = must(json.Marshal(value))
		}
		add(filepath.Join(prefix, records, name), must(json.Marshal(copied)))
		for purpose, head := range workspaces {
			add(filepath.Join(prefix, heads, volume.InternalName(purpose, id)), head)
		}
	})
}

// measureRecords uses a daemon with no VMs, so that its growth is due to the records alone.
func measureRecords(s *scope) {
	var d *snapd
	s.time("daemon's start", func() { d = s.serveSnapd() })
	before := d.resident()
	s.record("daemon's memory at its start", inBytes, before)
	s.timeListing(d, "no VMs, cold", 0)
	s.record("daemon's memory per paused record, once listed", inKiB, (d.resident()-before)/float64(s.pausedRecords))
	s.timeListing(d, "no VMs, warm", 0)
}

// measureWorkspaces does not count the first tenth of the workspaces, which fill the shared caches.
func (s *scope) measureWorkspaces(d *snapd) {
	warmUp := max(1, s.mounted/10)
	s.startGuests(d, 0, warmUp)
	before := d.resident()
	s.startGuests(d, warmUp, s.mounted)
	after := d.resident()
	expect("the open workspaces", d.scrape(s).Sum("wsfs_open_workspaces"), float64(s.mounted))
	s.record("daemon's memory with all mounted", inBytes, after)
	s.record("daemon's memory per mounted workspace", inKiB, (after-before)/float64(s.mounted-warmUp))

	monitors := d.monitors()
	expect("the monitors", len(monitors), s.mounted)
	var own, mapped float64
	for _, pid := range monitors {
		rollup := fmt.Sprintf("/proc/%d/smaps_rollup", pid)
		own, mapped = own+procBytes(rollup, "Pss_Anon"), mapped+procBytes(rollup, "Pss_File")
	}
	s.record("a monitor's own memory", inBytes, own/float64(s.mounted))
	s.record("a monitor's mapped files, with its guest's memory", inBytes, mapped/float64(s.mounted))
}

func (s *scope) startGuests(d *snapd, from, to int) {
	const batch = 10
	for ; from < to; from += batch {
		if free := procBytes("/proc/meminfo", "MemAvailable"); free < spareMemory {
			failf("only %s of memory is left after %d of %d VMs", inBytes.format(free), from, s.mounted)
		}
		progress("%s: %d of %d VMs run", s.result.name, from, s.mounted)
		var group errgroup.Group
		group.SetLimit(runtime.NumCPU())
		for i := from; i < min(from+batch, to); i++ {
			group.Go(func() error {
				name := runningName(i)
				_, err := d.api.Create(s.ctx, smallest(name, name))
				if err == nil {
					_, err = d.sh(s, name, "echo "+name+" >name; sync name")
				}
				return err
			})
		}
		check(group.Wait())
	}
}

// measureIdle returns the idle daemon's requests per second.
func (s *scope) measureIdle(d *snapd) (puts, lists, gets float64) {
	s.sleep(2 * volume.DefaultCommitInterval) // let the last files be committed
	monitors := d.monitors()
	before, cpu, theirs := d.scrape(s), d.cpuTime(), cpuTime(monitors)
	took := timed(func() { s.sleep(s.fleetIdle) })
	s.record("daemon's idle share of a core", percent, 100*(d.cpuTime()-cpu).Seconds()/took)
	s.record("a monitor's idle share of a core", percent, 100*(cpuTime(monitors)-theirs).Seconds()/took/float64(len(monitors)))
	after := d.scrape(s)
	rate := func(label string, u unit, name, operation string) float64 {
		rate := (after.Sum(name, "operation", operation) - before.Sum(name, "operation", operation)) / took
		s.record(label, u, rate)
		return rate
	}
	const requests = "wsfs_store_requests_total"
	puts = rate("idle PUTs a second", count, requests, "put")
	rate("idle upload a second", inKiB, "wsfs_store_bytes_total", "put")
	return puts, rate("idle listings a second", count, requests, "list"), rate("idle GETs a second", count, requests, "get")
}

// timeListing returns how many GETs the listing took.
func (s *scope) timeListing(d *snapd, which string, running int) float64 {
	gets := func() float64 { return d.scrape(s).Sum("wsfs_store_requests_total", "operation", "get") }
	before := gets()
	var out string
	s.time("snapd list, "+which, func() { out = s.run(d.program, "list", "--json") })
	var all []client.Sandbox
	check(json.Unmarshal([]byte(out), &all))
	states := map[client.State]int{}
	for _, sandbox := range all {
		states[sandbox.State]++
	}
	expect("listed, paused and running", [3]int{len(all), states[client.Paused], states[client.Running]},
		[3]int{s.pausedRecords + running, s.pausedRecords, running})
	return gets() - before
}

// monitors returns the processes whose working directory is in the daemon's state directory.
func (d *snapd) monitors() (pids []int) {
	for _, link := range must(filepath.Glob("/proc/[0-9]*/cwd")) {
		if dir, _ := os.Readlink(link); strings.HasPrefix(dir, d.stateDir+"/") {
			var pid int
			must(fmt.Sscanf(link, "/proc/%d/", &pid))
			pids = append(pids, pid)
		}
	}
	return pids
}
