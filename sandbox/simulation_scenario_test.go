package sandbox

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"wsfs/fs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// simImage is built in. Any other image, and so the default, would be pulled from a registry.
const simImage = "busybox:host"

// simVerb is something that a user does.
type simVerb string

const (
	simCreate     simVerb = "create"
	simWriteLine  simVerb = "write"
	simPause      simVerb = "pause"
	simResume     simVerb = "resume"
	simResumeCold simVerb = "resume --cold"
	simStop       simVerb = "stop"
	simKill       simVerb = "kill"
	simStart      simVerb = "start"
	simFork       simVerb = "fork"
	simRemove     simVerb = "remove"
	simDrain      simVerb = "drain"

	simTakeCheckpoint   simVerb = "checkpoint"
	simRemoveCheckpoint simVerb = "checkpoint rm"
	simRollBack         simVerb = "rollback"
	simCreateFrom       simVerb = "create --from"
	simCollect          simVerb = "gc"
)

// simMadeBy is a label that tells which call has made a copy.
const simMadeBy = "made-by"

// simVerbs has what users mostly do to a sandbox in each state. Repeats add weight.
var simVerbs = map[model.State][]simVerb{
	record.Removed: {simCreate},
	model.Starting: {simStart, simStart, simStop, simRemove},
	model.Running:  {simPause, simPause, simPause, simPause, simStop, simStop, simKill, simFork, simRemove, simDrain, simWriteLine, simWriteLine},
	model.Paused:   {simResume, simResume, simResume, simResume, simResume, simResume, simResumeCold, simStop, simFork, simRemove},
	model.Resuming: {simResume, simResume, simStop, simKill},
	model.Stopped:  {simStart, simStart, simStart, simStart, simStart, simRemove},
	model.Lost:     {simStart, simStart, simStart, simStart, simStart, simStart, simStart, simRemove},
	model.Removing: {simRemove, simCreate},
}

// simCheckpointVerbs are mixed into those of every state, in the seeds that use checkpoints.
var simCheckpointVerbs = []simVerb{simTakeCheckpoint, simTakeCheckpoint, simRollBack, simRollBack, simRollBack, simCreateFrom, simRemoveCheckpoint, simCollect}

var simAnyVerb = []simVerb{simCreate, simWriteLine, simPause, simResume, simStop, simKill, simStart, simFork, simRemove}

func simPick[T any](dice *rand.Rand, choices ...T) T { return choices[dice.IntN(len(choices))] }
func simChance(dice *rand.Rand, percent int) bool    { return dice.IntN(100) < percent }

func (s *simulation) runScenario() {
	for _, name := range []string{"A", "B", "C"}[:simPick(s.dice, 2, 2, 3)] {
		s.addHost(name, simChance(s.dice, 25))
	}
	time.Sleep(time.Millisecond)
	s.usesCheckpoints = simChance(s.dice, 40)
	if simChance(s.dice, 85) { // otherwise the creation meets faults too
		_ = s.call(s.dice, s.hosts[0], simCreate, "one") // the history has its outcome
		if s.usesCheckpoints && simChance(s.dice, 70) {
			_, _ = s.call(s.dice, s.hosts[0], simWriteLine, "one"), s.call(s.dice, s.hosts[0], simTakeCheckpoint, "one")
		}
	}
	for range simPick(s.dice, 1, 2, 2, 3) {
		s.runEpisode()
	}
}

// runEpisode makes a call on the host that has a sandbox. A fault strikes there before or
// during the call, while other users try other hosts.
func (s *simulation) runEpisode() {
	dice, name := s.dice, simPick(s.dice, "one", "one", "one", "one", "two")
	state, host := s.look(name)
	if state == record.Removed && simChance(dice, 70) {
		name = "one"
		state, host = s.look(name)
	}
	if host == nil || state != model.Running && simChance(dice, 50) {
		host = simPick(dice, s.hosts...)
	}
	if state == model.Running && simChance(dice, 85) {
		s.launch(0, host, simWriteLine, name)
		time.Sleep(simPick(dice, time.Millisecond, 20*time.Millisecond, simLease/4))
	}

	// A call takes about this long, if all goes well.
	callTime := 150 * time.Millisecond
	if s.usesCheckpoints {
		callTime *= simPick[time.Duration](dice, 1, 2, 4) // a rollback is a pause, a checkpoint and a resume
	}
	verb, callAt, faultAt := simVerb(""), time.Duration(0), simBetween(dice, 0, callTime)
	strike := s.strike
	if simChance(dice, 35) {
		callAt, faultAt = simPick(dice, time.Millisecond, simLease/8, simLease*3/4), 0
		if simChance(dice, 15) {
			// A removal is the one call that waits long for a write of the record while jobs run.
			// Chance alone would seldom bring it together with a partition and a takeover.
			verb, strike = simRemove, func(h *simHost) { h.beginOutage(3*simLease/2, 100, simPick(dice, simRefused, simHung)) }
			s.launch(simLease*5/4, simPick(dice, s.hosts...), simStart, name)
		}
	} else if simChance(dice, 5) {
		// Chance alone would also seldom end a host between the save of a pause and its record.
		verb, faultAt = simPause, simBetween(dice, 30*time.Millisecond, 90*time.Millisecond)
		strike = func(h *simHost) { h.crash(simWithVMs, time.Millisecond) }
	}
	s.launch(callAt, host, verb, name)
	length := simPick(dice, 3*callTime, simLease*3/2, simLease*3/2)
	for range simPick(dice, 1, 2, 2, 3) {
		at := simPick(dice, simBetween(dice, 0, 3*callTime), simBetween(dice, length*2/3, length), simBetween(dice, length*2/3, length))
		s.launch(at, simPick(dice, s.hosts...), "", name)
	}

	if simChance(dice, 20) {
		s.launch(simBetween(dice, 0, simPick(dice, callTime, length)), simPick(dice, s.hosts...), simCollect, name)
	}

	time.Sleep(faultAt)
	strike(host)
	if simChance(dice, 35) { // a second fault, while the first is being dealt with
		time.Sleep(simBetween(dice, 0, simPick(dice, callTime, length)))
		s.strike(simPick(dice, host, simPick(dice, s.hosts...)))
	}
	time.Sleep(length)
}

// strike begins one fault, or none.
func (s *simulation) strike(h *simHost) {
	dice := s.dice
	restart := simPick(dice, time.Millisecond, time.Millisecond, simBetween(dice, 0, 2*simLease), simWhenHealed)
	switch roll := dice.IntN(100); {
	case roll < 20:
		all := []simFault{simRefused, simDenied, simHung, simReplyLost, simReplySlow, simLate}
		h.beginOutage(simBetween(dice, 0, simLease), 10+dice.IntN(60), simPick(dice, all, []simFault{simPick(dice, all...)})...)
	case roll < 48:
		h.beginOutage(simBetween(dice, simLease/2, 3*simLease), 100, simPick(dice, simRefused, simHung, simHung, simReplyLost, simLate, simDenied))
	case roll < 52:
		length := simBetween(dice, simLease/2, 2*simLease)
		for _, h := range s.hosts {
			h.beginOutage(length, 100, simRefused)
		}
	case roll < 64:
		h.crash(simDaemonOnly, restart)
	case roll < 74:
		h.crash(simWithVMs, restart)
	case roll < 82:
		if h != s.hosts[1] && simChance(dice, 30) { // one host always stays
			restart = simNever
		}
		h.crash(simPowerCut, restart)
	case roll < 87:
		h.shutDown(simPick(dice, 50*time.Millisecond, 2*simLease), restart)
	case roll < 95:
		if running := h.vms.Machines(); len(running) > 0 {
			s.tracef("FAULT: a VM on host %s dies", h.name)
			s.killVM(h, simPick(dice, running...))
		}
	}
}

func (h *simHost) beginOutage(length time.Duration, percent int, faults ...simFault) {
	h.sim.tracef("FAULT: for %.3f s, %d%% of the requests of host %s are %v", length.Seconds(), percent, h.name, faults)
	h.troubled = true
	h.outage.Store(&simOutage{time.Now().Add(length), percent, faults})
}

// look returns a sandbox's state as a listing would show it, and the last host to write it.
func (s *simulation) look(name string) (model.State, *simHost) {
	s.mu.Lock()
	defer s.mu.Unlock()
	o := s.object(simRecords + name)
	if o.last == nil {
		return record.Removed, nil
	}
	r := o.record
	if r.Lease != nil && !time.Now().Before(r.Lease.Expires) {
		r.Lapse()
	}
	return r.State, o.last.by.host
}

// launch makes a call in the background, after a delay. Without a verb, it chooses one then.
// A sandbox that comes up is given something to lose.
func (s *simulation) launch(delay time.Duration, h *simHost, verb simVerb, name string) {
	dice := rand.New(rand.NewPCG(s.seed, s.dice.Uint64()))
	s.calls.Go(func() {
		time.Sleep(delay)
		if state, _ := s.look(name); verb == "" {
			verb = simPick(dice, simPick(dice, simAnyVerb, simVerbs[state], simVerbs[state], simVerbs[state], simVerbs[state])...)
			if s.usesCheckpoints && simChance(dice, 55) {
				verb = simPick(dice, simCheckpointVerbs...)
			}
		}
		err := s.call(dice, h, verb, name)
		if err == nil && slices.Contains([]simVerb{simCreate, simStart, simResume, simRollBack, simTakeCheckpoint}, verb) && simChance(dice, 60) {
			_ = s.call(dice, h, simWriteLine, name) // the trace has the result
		}
	})
}

var errSimNoDaemon = errors.New("no daemon answers")

// call makes one call through a host's daemon, and notes what its result promises.
func (s *simulation) call(dice *rand.Rand, h *simHost, verb simVerb, name string) (err error) {
	d := h.daemon.Load()
	m := d.manager.Load()
	if m == nil {
		return errSimNoDaemon
	}
	s.tracef("CALL: %s %s through %s", verb, name, d)
	ctx := context.Background()
	switch verb {
	case simCreate:
		spec := model.Spec{Name: name, Image: simImage, MemoryMiB: 192, Workspace: simPick(dice, "", "of-"+name), Cold: simChance(dice, 85)}
		if s.usesCheckpoints && simChance(dice, 35) {
			spec.CheckpointEvery, spec.Recover = simPick(dice, simLease/4, simLease, 5*simLease), true
		}
		_, err = m.Create(ctx, spec)
	case simTakeCheckpoint:
		if simChance(dice, 40) {
			_ = s.writeSoon(ctx, m, name) // the checkpoint does not depend on it
		}
		_, err = m.Checkpoints().Create(ctx, name, model.CheckpointSpec{Name: simPick(dice, "c1", "c2", "c3", "c4"), Cold: simChance(dice, 25)})
	case simRemoveCheckpoint:
		err = m.Checkpoints().Remove(ctx, s.pickCheckpoint(dice))
	case simRollBack:
		_, err = m.Rollback(ctx, name, s.pickCheckpoint(dice), model.RollbackOptions{Cold: simChance(dice, 15)})
	case simCreateFrom:
		labels := map[string]string{simMadeBy: string(verb)}
		_, err = m.Create(ctx, model.Spec{Name: simOther[name], From: s.pickCheckpoint(dice), Cold: simChance(dice, 25), Labels: labels})
	case simCollect:
		s.tracef("%s has cleaned: %v", d, cleaner{parts: m.parts}.run(ctx)) // with no grace
		var result snapshot.Collected
		if result, err = snapshot.GC(ctx, (*fs.Store)(m.store), snapshot.GCOptions{}); result.FreedBytes > 0 {
			s.reach(reachedCollection)
		}
	case simWriteLine:
		err = s.write(ctx, dice, m, name)
	case simPause:
		_, err = m.Pause(ctx, name)
	case simResume:
		_, err = m.Resume(ctx, name)
	case simResumeCold:
		_, err = m.ResumeCold(ctx, name)
		s.withHistory(name, func(h *simHistory) { h.heartbeat = "" })
	case simStop:
		err = s.stop(ctx, d, name)
	case simKill:
		s.withHistory(name, (*simHistory).markUnclean)
		_, err = m.Kill(ctx, name)
		s.withHistory(name, (*simHistory).markUnclean) // it may have come up meanwhile
	case simStart:
		_, err = m.Start(ctx, name)
	case simFork:
		err = s.fork(ctx, dice, d, name)
	case simRemove:
		err = s.remove(ctx, m, name)
	case simDrain:
		_, err = m.Drain()
		time.AfterFunc(simLease, m.Undrain)
	}
	if d.crashed() {
		return errSimCrashed
	}
	s.tracef("RESULT: %s %s through %s: %v", verb, name, d, err)
	if _, ok := errors.AsType[*model.HeldElsewhereError](err); ok {
		s.reach(reachedRefusal)
	} else if err != nil && strings.Contains(err.Error(), "and runs on") {
		s.reach(reachedUndonePause)
	}
	return err
}

var simOther = map[string]string{"one": "two", "two": "one"}

// pickCheckpoint returns the name of any that has been begun.
func (s *simulation) pickCheckpoint(dice *rand.Rand) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.checkpoints) == 0 {
		return "none"
	}
	return simPick(dice, s.checkpoints...).record.Name
}

// withHistory runs do under s.mu, if a sandbox has the name.
func (s *simulation) withHistory(name string, do func(*simHistory)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.historyOf(name); h != nil {
		do(h)
	}
}

func (h *simHistory) markUnclean() {
	if h.vm != nil {
		h.vm.unclean = true
	}
}

// write starts a job that adds lines to the workspace and the root disk, and a heartbeat if
// the sandbox has none.
func (s *simulation) write(ctx context.Context, dice *rand.Rand, m *Manager, name string) error {
	s.mu.Lock()
	s.writers++
	h, id := s.historyOf(name), s.writers
	needsHeartbeat := h == nil || h.heartbeat == ""
	s.mu.Unlock()
	if needsHeartbeat {
		if err := simRunJob(ctx, m, name, fmt.Sprintf("loop; tick beat,%d; sleep 0.3", id)); err != nil {
			return err
		}
	}
	var steps []string
	for round := range simPick(dice, 1, 2) {
		for _, path := range []string{simDiskFile, simWorkspaceFile} {
			steps = append(steps, simAppend(path, fmt.Sprint(id, ".", round), simChance(dice, 50)))
		}
		steps = append(steps, "sleep "+simPick(dice, "0.05", "0.3", "2"))
	}
	return simRunJob(ctx, m, name, strings.Join(steps, "; "))
}

// writeSoon starts a job whose writes come just after a checkpoint that begins now has let it run on.
func (s *simulation) writeSoon(ctx context.Context, m *Manager, name string) error {
	s.mu.Lock()
	s.writers++
	line := fmt.Sprint(s.writers, ".0")
	s.mu.Unlock()
	return simRunJob(ctx, m, name, "sleep 0.03; "+simAppend(simDiskFile, line, true)+"; "+simAppend(simWorkspaceFile, line, true))
}

// simAppend returns the script that adds a line to a file.
func simAppend(path, line string, fsync bool) string {
	script := "tick writes,%[1]s,%[2]s; append %[1]s %[2]s; tick wrote,%[1]s,%[2]s"
	if fsync {
		script += "; sync %[1]s; tick synced,%[1]s,%[2]s"
	}
	return fmt.Sprintf(script, path, line)
}

func simRunJob(ctx context.Context, m *Manager, name, script string) error {
	_, err := m.Jobs(name).Detach(ctx, model.Command{Argv: []string{"sh", "-c", script}})
	return err
}

// stop promises even the writes to the root disk that were never synced, if it succeeds.
func (s *simulation) stop(ctx context.Context, d *simDaemon, name string) error {
	var v *simVM
	s.withHistory(name, func(h *simHistory) { v = h.vm })
	_, err := d.manager.Load().Stop(ctx, name)
	s.withHistory(name, func(h *simHistory) {
		if err != nil || d.crashed() {
			h.markUnclean()
		} else if v != nil && v.daemon == d && v.stopped && !v.unclean {
			simPromise(h.writes, v, simDiskFile)
		}
	})
	return err
}

// remove gives the sandbox's ID, so that it cannot hit a successor with the same name.
func (s *simulation) remove(ctx context.Context, m *Manager, name string) error {
	opts := model.DeleteOptions{ID: "none"}
	s.withHistory(name, func(h *simHistory) { h.deleted, opts.ID = true, h.record.ID })
	_, err := m.Delete(ctx, name, opts)
	return err
}

// fork promises that the copy has all that its source had when the call began.
func (s *simulation) fork(ctx context.Context, dice *rand.Rand, d *simDaemon, name string) error {
	var source *simHistory
	var v *simVM
	var had []simWrite
	var rollbacks int
	s.withHistory(name, func(h *simHistory) { source, v, had, rollbacks = h, h.vm, s.instantOf(h).writes, h.rollbacks })
	labels := map[string]string{simMadeBy: fmt.Sprint(dice.Uint64())}
	result, err := d.manager.Load().Fork(ctx, name, model.Spec{Name: simOther[name], Labels: labels, Cold: simChance(dice, 20)})

	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil || d.crashed() || source == nil || source.erased || source.rollbacks != rollbacks {
		return err
	}
	copied, ranThroughout := s.histories[result.ID], v != nil && source.vm == v && result.State == model.Running
	if result.Labels[simMadeBy] != labels[simMadeBy] || copied.rollbacks > 0 {
		return nil // the copy was removed or rolled back during the call
	}
	for _, w := range had {
		if w.vm == v && ranThroughout || source.mustHave(&w) {
			copied.writes = append(copied.writes, &simWrite{path: w.path, line: w.line, durable: true})
			s.reach(reachedFork)
		}
	}
	return nil
}
