package sandbox

import (
	"path/filepath"
	"slices"
	"strings"

	"wsfs/internal/testenv/fakevm"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// Jobs add lines to these two files. They report each step by a tick, so the simulation knows
// exactly what a guest was promised, whether or not a daemon lived to see it.
const (
	simWorkspaceFile = "/workspace/log"
	simDiskFile      = "/root/log"
)

// simHistory is what has happened to the sandbox with one ID.
type simHistory struct {
	record  record.Record // the last that had this ID
	holder  *simDaemon    // that wrote it
	erased  bool          // its record is a tombstone, or another sandbox's
	deleted bool          // a user has asked for its removal
	notices []string

	vm     *simVM // the last that was recorded as running
	writes []*simWrite

	// A heartbeat is a job that counts in memory. beats has the last count of each.
	beats     map[string]int
	heartbeat string // one that must still be running, if any

	rollbacks int         // how many notices have announced one
	target    string      // the checkpoint of the last, until that is complete
	unwanted  []*simWrite // those that it has undone
}

// simWrite is a line that a guest has written.
type simWrite struct {
	path, line string
	vm         *simVM // nil if it comes from a fork or a checkpoint
	durable    bool   // an fsync or a command has acknowledged it
	powerCut   bool   // its host has lost power since
	replaced   bool   // a notice has named a checkpoint that has it, so the sandbox need not
}

type simPID struct {
	host *simHost
	pid  int
}

// simVM is one monitor.
type simVM struct {
	simPID
	sandboxID string
	daemon    *simDaemon // the last that was connected to it
	run       string
	saved     simInstant // at its last save

	jobsEnded bool // a stop or removal has begun
	unclean   bool // it was killed, or a stop has said that it did not shut down
	stopped   bool // its record went straight from running to stopped
}

func (h *simHistory) removed() bool { return h.erased || h.record.State == model.Removing }

// wasTold reports whether a notice has said something.
func (h *simHistory) wasTold(text string) bool {
	return slices.ContainsFunc(h.notices, func(notice string) bool { return strings.Contains(notice, text) })
}

// leftBehind reports whether a notice has said that the sandbox goes on without a write's run.
func (h *simHistory) leftBehind(w *simWrite) bool {
	return w.vm != nil && h.wasTold(record.RecoveredName(h.record.Name, w.vm.run))
}

// mustHave reports whether a write must be in a sandbox, and so in every copy of it.
func (h *simHistory) mustHave(w *simWrite) bool {
	return w.durable && !w.replaced && (w.path == simWorkspaceFile || !h.leftBehind(w))
}

// simPromise makes those writes durable that one VM has made to a file.
func simPromise(writes []*simWrite, v *simVM, path string) {
	for _, w := range writes {
		w.durable = w.durable || w.vm == v && w.path == path
	}
}

// historyOf returns nil if no sandbox has the name. It needs s.mu.
func (s *simulation) historyOf(name string) *simHistory {
	return s.histories[s.object(simRecords+name).record.ID]
}

// follow updates a history with a write of its record. It needs s.mu.
func (s *simulation) follow(by *simDaemon, before, r record.Record) {
	if h := s.histories[before.ID]; h != nil && r.ID != before.ID {
		h.erased = true
		s.reach(reachedRemoval)
		if !h.deleted && slices.ContainsFunc(h.writes, func(w *simWrite) bool { return w.vm != nil }) {
			s.failf(brokeLoss, "%s has removed %s, which nobody asked for", by, r.Name)
		}
	}
	if r.ID == "" {
		return
	}
	if s.histories[r.ID] == nil {
		s.histories[r.ID] = &simHistory{beats: map[string]int{}}
	}
	h := s.histories[r.ID]
	h.record, h.holder, h.erased = r, by, false
	for _, notice := range r.Notices {
		if !slices.Contains(h.notices, notice.Text) {
			h.notices = append(h.notices, notice.Text)
			s.noteNotice(h, notice.Text)
		}
	}
	s.noteRollback(h, before)

	stored := before.Run != "" && r.Run == "" && h.vm != nil && !r.HasLeftBehind(before.Run)
	switch {
	case before.Copying && !r.Copying && r.Labels[simMadeBy] == string(simCreateFrom):
		h.inherit(s.checkpointOf(r), false)
		s.reach(reachedCreateFrom)
	case r.State == model.Starting:
		h.heartbeat = "" // a user has asked for a boot
	case r.State == model.Running && before.State != model.Running:
		s.noteRunning(h, by.host, before.State == model.Resuming)
	case stored && r.State == model.Paused:
		simPromise(h.writes, h.vm, simWorkspaceFile)
		simPromise(h.writes, h.vm, simDiskFile)
		if before.State == model.Lost {
			s.reach(reachedFinishedPause)
		}
	case stored && r.State == model.Stopped:
		simPromise(h.writes, h.vm, simWorkspaceFile)
		h.vm.stopped = true
	case stored && r.State == model.Lost:
		s.reach(reachedLostDiskStored)
	}
}

// noteRunning gives a sandbox the last VM that a host has started for it. It needs s.mu.
func (s *simulation) noteRunning(h *simHistory, host *simHost, resumed bool) {
	var last *simVM
	for _, v := range s.vms {
		if v.host == host && v.sandboxID == h.record.ID && (last == nil || v.pid > last.pid) {
			last = v
		}
	}
	if resumed && h.heartbeat != "" && h.vm != nil && h.vm.host != host {
		s.reach(reachedMove)
	}
	h.vm, last.run = last, h.record.Run
}

// noteConnected is called when a daemon has booted, restored or adopted a VM.
func (s *simulation) noteConnected(host *simHost, m *fakevm.Machine) {
	id, sandboxID := simPID{host, m.PID()}, filepath.Base(m.Dir())
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.vms[id] == nil {
		s.vms[id] = &simVM{simPID: id, sandboxID: sandboxID}
	}
	s.vms[id].daemon = host.daemon.Load()
}

func (s *simulation) noteJobsEnded(host *simHost, m *fakevm.Machine) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.vms[simPID{host, m.PID()}]
	v.jobsEnded = true
	if h := s.histories[v.sandboxID]; h.vm == v {
		h.heartbeat = ""
	}
}

func (s *simulation) killVM(host *simHost, m *fakevm.Machine) {
	m.Kill()
	s.mu.Lock()
	defer s.mu.Unlock()
	if v := s.vms[simPID{host, m.PID()}]; v != nil {
		v.unclean = true
	}
}

func (s *simulation) notePowerCut(host *simHost) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, h := range s.histories {
		for _, w := range h.writes {
			w.powerCut = w.powerCut || w.vm != nil && w.vm.host == host
		}
	}
}

// noteTick takes a job's report. Its label is "beat,NAME", or STEP,PATH,LINE with the step "writes",
// "wrote" or "synced".
func (s *simulation) noteTick(host *simHost, tick fakevm.Tick) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.vms[simPID{host, tick.PID}]
	h := s.histories[v.sandboxID]
	s.checkProgress(h, v)

	fields := strings.Split(tick.Label, ",")
	switch fields[0] {
	case "beat":
		name := fields[1]
		if v != h.vm {
			return // it has outlived its daemon, and its sandbox has gone on without it
		}
		if last := h.beats[name]; last > 0 && tick.Count != last+1 {
			s.failf(brokeMemory, "a job of %s had counted to %d, and is at %d on host %s", h.record.Name, last, tick.Count, host.name)
		}
		h.beats[name] = tick.Count
		if h.record.State == model.Running && !v.jobsEnded {
			h.heartbeat = name
		}
		return
	case "writes":
		s.begun = append(s.begun, simWrite{path: fields[1], line: fields[2], vm: v})
		return
	case "wrote":
		h.writes = append(h.writes, &simWrite{path: fields[1], line: fields[2], vm: v})
	case "synced":
		// The fsync covers what was written up to its own line. Other jobs may have written since.
		own := slices.IndexFunc(h.writes, func(w *simWrite) bool { return w.vm == v && w.path == fields[1] && w.line == fields[2] })
		simPromise(h.writes[:own+1], v, fields[1])
	}
	s.tracef("a job of %s on host %s: %s", h.record.Name, host.name, tick.Label)
}

// checkProgress checks that jobs run only on the host that was the last to claim their sandbox.
// That also keeps two VMs of one sandbox from making progress together.
//
// It leaves out a VM that no daemon is connected to, since nothing can freeze that one. Its
// workspace does not answer, and what it writes to its disk must be kept like any other write.
func (s *simulation) checkProgress(h *simHistory, v *simVM) {
	if h.holder.host == v.host || v.daemon.crashed() {
		return
	}
	if m := v.daemon.manager.Load(); m != nil && slices.Contains(m.registry.abandonedNames(), h.record.Name) {
		return
	}
	s.failf(brokeProgress, "the jobs of %s run under %s, although %s has taken the sandbox over", h.record.Name, v.daemon, h.holder)
}
