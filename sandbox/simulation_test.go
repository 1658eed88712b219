package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

// The simulation runs two or three real Managers on one store in memory, with fake VMs and
// a fake clock. A seed chooses overlapping calls and faults. Afterwards everything heals, and
// every sandbox is started. It checks three promises:
//
//   - A sandbox and a workspace each have one holder at a time, and a holder that has lost
//     its lease never overwrites its successor.
//   - Nothing that can be kept is dropped, and nothing goes back in time, unless the user is told.
//   - The memory, disk and workspace of a pause or checkpoint are of one instant.
//
// Its files are:
//
//	scenario     chooses the calls and the faults
//	hosts        starts, crashes and reboots daemons
//	link         carries a daemon's requests to the store, with their faults
//	store        checks each write of a record or a head
//	history      follows what each sandbox's jobs have done
//	checkpoints  follows checkpoints, and the sandboxes that go on from them
//	settle       heals the faults, and makes the last checks
//	cases        has fixed scenarios for the faults that seeds have found
//	mutants      checks that the seeds find faults that are put into the engine
//
// WSFS_RUNS sets how many seeds run, and WSFS_SEED the first. A seed fixes the scenario, and
// the delay and fault of each request. It does not fix the order of goroutines that are ready
// at the same instant, nor random IDs. So a seed may need a few tries to fail again.
//
// It leaves out bridges, bucket mounts, ports, lifetimes, full disks,
// damaged data, and clocks that differ between hosts.

// simLease is short, so that there are few timers to run while one lapses.
const simLease = 4 * time.Second

// simBreach is a kind of failure.
type simBreach string

const (
	brokeLease     simBreach = "a live lease was displaced"
	brokeOverwrite simBreach = "a successor was overwritten"
	brokeProgress  simBreach = "jobs ran without the claim"
	brokeStates    simBreach = "the table of states was broken"
	brokeLoss      simBreach = "a write was lost"
	brokeSilence   simBreach = "nobody was told"
	brokeMemory    simBreach = "memory was lost"
	brokeInstant   simBreach = "two instants were mixed"
	brokeSettling  simBreach = "it did not settle"
	brokeCleanUp   simBreach = "something was left"
	brokeItself    simBreach = "the simulation failed"
)

// simSituation is something that a run of many seeds must reach.
type simSituation string

const (
	reachedTakenFromDead     simSituation = "a claim on the record of a dead daemon"
	reachedTakenFromLiving   simSituation = "a claim on the record of a living daemon"
	reachedRefusal           simSituation = "a call refused because of another daemon's lease"
	reachedFreeze            simSituation = "jobs frozen for a lease in doubt"
	reachedThaw              simSituation = "jobs thawed after a late renewal"
	reachedAdoption          simSituation = "an adoption"
	reachedFinishedPause     simSituation = "a pause finished by the next daemon"
	reachedUndonePause       simSituation = "a pause or fork undone"
	reachedAbandoned         simSituation = "a VM left running by a shutdown"
	reachedLateWrite         simSituation = "a write that arrived after its caller gave up"
	reachedMove              simSituation = "memory resumed on another host"
	reachedFork              simSituation = "a fork that inherited writes"
	reachedRemoval           simSituation = "a removal"
	reachedLostDiskStored    simSituation = "the disk of a lost sandbox stored"
	reachedRecoveredDisk     simSituation = "a write found in a recovered sandbox"
	reachedRecoveredJournal  simSituation = "a write found in a recovery workspace"
	reachedWriteGoneWithHost simSituation = "a write gone with its host"
	reachedCheckpoint        simSituation = "a checkpoint of a running sandbox"
	reachedRollback          simSituation = "a rollback"
	reachedRecovery          simSituation = "a recovery from a checkpoint"
	reachedCreateFrom        simSituation = "a sandbox made from a checkpoint"
	reachedSpareID           simSituation = "a periodic checkpoint in the place of an earlier one"
	reachedCollection        simSituation = "garbage freed"
)

var simSituations = []simSituation{
	reachedTakenFromDead, reachedTakenFromLiving, reachedRefusal, reachedFreeze, reachedThaw, reachedAdoption,
	reachedFinishedPause, reachedUndonePause, reachedAbandoned, reachedLateWrite, reachedMove, reachedFork, reachedRemoval,
	reachedLostDiskStored, reachedRecoveredDisk, reachedRecoveredJournal, reachedWriteGoneWithHost,
	reachedCheckpoint, reachedRollback, reachedRecovery, reachedCreateFrom, reachedSpareID, reachedCollection,
}

// simFullRun is the number of seeds that must reach every situation.
const simFullRun = 1000

func TestSimulation(t *testing.T) {
	first, _ := strconv.ParseUint(os.Getenv("WSFS_SEED"), 10, 64)
	runs, _ := strconv.ParseUint(os.Getenv("WSFS_RUNS"), 10, 64)
	switch {
	case runs > 0:
	case simUnderRace():
		runs = testenv.Scale[uint64](simFullRun/50, simFullRun/5)
	case testing.Short():
		runs = simFullRun / 20
	default:
		runs = simFullRun
	}
	if !simUnderRace() {
		// On one thread, goroutines run in nearly the same order each time, and at less cost.
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	}
	defer debug.SetGCPercent(debug.SetGCPercent(800))
	root := simTempDir(t)
	simWarmUp(t, root)

	seeds := map[simSituation]int{}
	for seed := first; seed < first+runs && !t.Failed(); seed++ {
		synctest.Test(t, func(t *testing.T) {
			for situation := range simulate(t, seed, root, (*simulation).runScenario) {
				seeds[situation]++
			}
		})
	}
	if t.Failed() {
		return
	}
	for _, situation := range simSituations {
		t.Logf("%6d of %d seeds reached %s", seeds[situation], runs, situation)
		if seeds[situation] == 0 && runs >= simFullRun {
			t.Errorf("no seed reached %s", situation)
		}
	}
}

func simUnderRace() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// simTempDir prefers memory, where the many fsyncs cost nothing.
func simTempDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "wsfs-simulation-")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// simWarmUp writes and reads compressed data. That makes the process's one zstd encoder and
// decoder, whose channels must not belong to a bubble.
func simWarmUp(t *testing.T, root string) {
	store, err := volume.NewStore(testenv.NewMemory(), "warm-up", volume.Config{StateDir: root + "/warm-up"})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	files, err := vfs.Open(t.Context(), store, "w", vfs.Options{Options: volume.Options{Create: true}})
	if err != nil {
		t.Fatal(err)
	}
	text := vfs.NewContent("text", strings.NewReader(strings.Repeat("text", 1000)), 4000)
	err = files.Writer().Commit(t.Context())
	base, _ := files.Writer().Pin()
	err = cmp.Or(err, files.EditFiles(t.Context(), base, vfs.FilesEdit{Changes: []vfs.FileChange{text}}),
		files.LoadFile(t.Context(), "text", root+"/text"), files.Close(t.Context()))
	if err != nil {
		t.Fatal(err)
	}
}

// simulation is one seed's world.
type simulation struct {
	t       *testing.T
	seed    uint64
	dir     string
	began   time.Time
	objects *testenv.Memory
	hosts   []*simHost

	usesCheckpoints bool // set before the first call

	dice *rand.Rand // belongs to the goroutine that runs the scenario

	calls     sync.WaitGroup // of users
	processes sync.WaitGroup // one for each daemon, until its goroutines have ended
	returning chan struct{}  // closed when the hosts that have stayed away come back

	mu        sync.Mutex            // guards the fields below; taken after a fakevm.Machine's lock
	leased    map[string]*simLeased // by key
	histories map[string]*simHistory
	vms       map[simPID]*simVM
	writers   int // how many jobs have been started to write

	checkpoints []*simCheckpoint // oldest first
	begun       []simWrite       // every write that a job was about to make, in order

	reporting sync.Mutex // guards the fields below; taken last
	trace     []simEvent
	failures  []string
	reached   map[simSituation]bool
}

// simulate runs a scenario and the checks after it, and returns the situations that it has reached.
func simulate(t *testing.T, seed uint64, root string, scenario func(*simulation)) map[simSituation]bool {
	s := &simulation{
		t: t, seed: seed, dir: fmt.Sprint(root, "/", seed), began: time.Now(), objects: testenv.NewMemory(),
		dice: rand.New(rand.NewPCG(seed, 0)), returning: make(chan struct{}),
		leased: map[string]*simLeased{}, histories: map[string]*simHistory{}, vms: map[simPID]*simVM{}, reached: map[simSituation]bool{},
	}
	scenario(s)
	s.settle()
	s.report()

	for _, h := range s.hosts {
		h.daemon.Load().die()
		h.vms.PowerOff()
	}
	s.processes.Wait()
	s.calls.Wait()
	s.must(os.RemoveAll(s.dir))
	time.Sleep(simLease) // for the goroutines that sleep before they notice the end
	s.reporting.Lock()
	defer s.reporting.Unlock()
	return maps.Clone(s.reached)
}

// simEvent is a line of the trace. It is formatted only after a failure.
type simEvent struct {
	at     time.Time
	format string
	args   []any
}

func (s *simulation) tracef(format string, args ...any) {
	s.reporting.Lock()
	defer s.reporting.Unlock()
	s.trace = append(s.trace, simEvent{time.Now(), format, args})
}

func (s *simulation) failf(breach simBreach, format string, args ...any) {
	text := string(breach) + ": " + fmt.Sprintf(format, args...)
	s.tracef("FAILURE: %s", text)
	s.reporting.Lock()
	defer s.reporting.Unlock()
	if !slices.Contains(s.failures, text) {
		s.failures = append(s.failures, text)
	}
}

func (s *simulation) must(err error) {
	if err != nil {
		s.failf(brokeItself, "%v", err)
	}
}

func (s *simulation) reach(situation simSituation) {
	s.reporting.Lock()
	defer s.reporting.Unlock()
	s.reached[situation] = true
}

func (s *simulation) hasReached(situation simSituation) bool {
	s.reporting.Lock()
	defer s.reporting.Unlock()
	return s.reached[situation]
}

func (s *simulation) report() {
	s.reporting.Lock()
	defer s.reporting.Unlock()
	if len(s.failures) == 0 {
		return
	}
	var trace strings.Builder
	previous := ""
	for _, e := range s.trace {
		line := strings.NewReplacer("\n", "; ", s.dir+"/", "").Replace(fmt.Sprintf(e.format, e.args...))
		if line != previous {
			fmt.Fprintf(&trace, "%8.3f %s\n", e.at.Sub(s.began).Seconds(), line)
		}
		previous = line
	}
	s.t.Errorf("seed %d: %s\n\n%s\nTo run it again: WSFS_SEED=%[1]d WSFS_RUNS=1 go test ./sandbox -run '^%[4]s$' -count 10 -failfast",
		s.seed, strings.Join(s.failures, "\n"), &trace, s.t.Name())
}

// simLog puts a daemon's log into the trace.
type simLog struct {
	*simDaemon
	attrs []slog.Attr
}

var simLoggedSituations = map[string]simSituation{
	"freezing a sandbox until its lease is renewed": reachedFreeze,
	"thawing a sandbox whose lease is renewed":      reachedThaw,
	"adopted a sandbox":                             reachedAdoption,
}

func (l simLog) Enabled(context.Context, slog.Level) bool { return !l.crashed() }
func (l simLog) WithGroup(string) slog.Handler            { return l }

func (l simLog) WithAttrs(attrs []slog.Attr) slog.Handler {
	return simLog{l.simDaemon, slices.Concat(l.attrs, attrs)}
}

func (l simLog) Handle(_ context.Context, r slog.Record) error {
	attrs := slices.Clone(l.attrs)
	for attr := range r.Attrs {
		attrs = append(attrs, attr)
	}
	l.sim.tracef("%s logs: %s %v", l.simDaemon, r.Message, attrs)
	if situation, ok := simLoggedSituations[r.Message]; ok {
		l.sim.reach(situation)
	}
	return nil
}
