package sandbox

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/journal"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// simPatience is how long anything may take once the faults have ended. Some of the storage
// layer's leases and time-outs do not shrink with simLease.
const simPatience = 3 * time.Minute

// settle ends the faults, starts every sandbox, and checks what they and the hosts have.
func (s *simulation) settle() {
	s.tracef("HEAL")
	for _, h := range s.hosts {
		h.outage.Store(nil)
	}
	if simChance(s.dice, 50) && len(s.managers()) > 0 {
		s.bringUp() // before the hosts that have stayed away are back
	}
	close(s.returning)
	if !s.awaitCalls() || !s.awaitAllRunning() {
		return
	}
	settled := time.Now()
	s.checkMemory()
	s.checkDisks()
	if s.troubled() { // otherwise there must be nothing to clean
		s.must(cleaner{parts: s.managers()[0].parts}.run(context.Background()))
	}
	for _, m := range s.managers() {
		if err := m.Close(context.Background()); err != nil {
			s.failf(brokeSettling, "close the daemon of host %s: %v", m.opts.HostName, err)
		}
	}
	s.checkWorkspaces()
	s.checkCheckpoints()
	s.checkVMWorkspaces()
	s.checkNothingLeft(settled)
}

// managers returns those of the daemons that are up.
func (s *simulation) managers() (all []*Manager) {
	for _, h := range s.hosts {
		if m := h.daemon.Load().manager.Load(); m != nil {
			all = append(all, m)
		}
	}
	return all
}

// runner returns the Manager that runs a sandbox, or nil.
func (s *simulation) runner(name string) *Manager {
	for _, m := range s.managers() {
		if _, ok := m.RunsHere(name); ok {
			return m
		}
	}
	return nil
}

func (s *simulation) awaitCalls() bool {
	returned := make(chan struct{})
	go func() {
		s.calls.Wait()
		close(returned)
	}()
	select {
	case <-returned:
		return true
	case <-time.After(simPatience):
		s.failf(brokeSettling, "a call has not returned")
		return false
	}
}

// living returns the sandboxes that exist, by name.
func (s *simulation) living() (all []*simHistory) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(s.leased)) {
		h := s.histories[s.leased[key].record.ID]
		// A sandbox that was to keep a disk stays empty if the host with that disk is gone.
		if h != nil && (!h.record.Recovering || !h.holder.host.gone) {
			all = append(all, h)
		}
	}
	return all
}

func (s *simulation) recordOf(h *simHistory) record.Record {
	s.mu.Lock()
	defer s.mu.Unlock()
	return h.record
}

// bringUp tries once to get each sandbox running, or removed if that has begun.
func (s *simulation) bringUp() {
	verbs := map[model.State]simVerb{model.Paused: simResume, model.Stopped: simStart, model.Lost: simStart, model.Removing: simRemove}
	for _, h := range s.living() {
		name := s.recordOf(h).Name
		state, host := s.look(name)
		if s.recordOf(h).Copying && state == model.Lost {
			state = model.Removing // a copy that was cut short cannot be started
		}
		if verbs[state] != "" {
			_ = s.call(s.dice, simPick(s.dice, s.hosts...), verbs[state], name) // the trace has the result
		} else if s.hasLostWorkspace(h) {
			_ = s.call(s.dice, host, simStop, name)
		}
	}
}

// hasLostWorkspace reports whether a sandbox runs, although the lease of its workspace has
// lapsed and been taken. Its guest's writes then fail, until a user stops and starts it.
func (s *simulation) hasLostWorkspace(h *simHistory) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	m := h.holder.manager.Load()
	if m == nil || h.holder.crashed() || h.record.State != model.Running {
		return false
	}
	_, runs := m.RunsHere(h.record.Name)
	head := s.object(simHeads + h.record.WorkspaceName())
	return runs && (head.last.by != h.holder || head.purpose != workspaces.Purpose(h.record.Name))
}

func (s *simulation) awaitAllRunning() bool {
	deadline := time.Now().Add(simPatience)
	for wait := simLease / 16; ; wait = min(2*wait, simLease) {
		time.Sleep(wait)
		s.bringUp()
		problem := s.unsettled()
		if problem == "" {
			return true
		} else if time.Now().After(deadline) {
			s.failf(brokeSettling, "%s", problem)
			return false
		}
	}
}

// unsettled says what is still to happen, or returns "".
func (s *simulation) unsettled() string {
	running := map[string]bool{} // the directories of those that run
	for _, h := range s.living() {
		r := s.recordOf(h)
		m := s.runner(r.Name)
		if m == nil || r.State != model.Running || r.RunHome != m.ID() || !time.Now().Before(r.Lease.Expires.Add(-simLease/2)) {
			return fmt.Sprintf("sandbox %s does not run; its record says %s", r.Name, r.State)
		}
		if !s.holdsWorkspace(h) {
			return fmt.Sprintf("sandbox %s runs without the lease of its workspace", r.Name)
		}
		running[m.dir.VM(r.ID)] = true
	}
	for _, h := range s.hosts {
		d := h.daemon.Load()
		if h.gone {
			continue
		} else if d.manager.Load() == nil {
			return fmt.Sprintf("%s has not started", d)
		}
		for _, dir := range d.listVMDirs() {
			if !running[dir] {
				return "the directory " + dir + " is still there"
			}
		}
		if d.hasJournalToStore() {
			return fmt.Sprintf("%s has not stored all its journals", d)
		}
	}
	return ""
}

func (s *simulation) holdsWorkspace(h *simHistory) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	head := s.object(simHeads + h.record.WorkspaceName())
	return time.Until(head.expires) > simLease/2 && head.last.by == h.holder
}

// hasJournalToStore reports whether a journal has files, and no running sandbox.
func (d *simDaemon) hasJournalToStore() bool {
	inUse := map[string]bool{}
	for _, v := range d.manager.Load().registry.all() {
		r := v.claim.Record()
		inUse[r.WorkspaceName()], inUse[r.VMWorkspace()] = true, true
	}
	return slices.ContainsFunc(d.journalFiles(), func(file string) bool {
		name := filepath.Base(filepath.Dir(filepath.Dir(file)))
		return !inUse[name] && !strings.Contains(file, journal.StrandedPrefix)
	})
}

func (d *simDaemon) journalFiles() []string {
	files, _ := filepath.Glob(filepath.Join(d.stateDir, "workspaces", simStoreID, volume.DefaultNamespace, "*", "*", "*")) // fails only on a bad pattern
	return files
}

func (d *simDaemon) listVMDirs() (dirs []string) {
	entries, err := os.ReadDir(d.vmDirs())
	d.sim.must(err)
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(d.vmDirs(), entry.Name()))
		}
	}
	return dirs
}

// checkMemory checks that each sandbox's jobs run, unless a user has had it stopped or booted.
func (s *simulation) checkMemory() {
	before := map[*simHistory]map[string]int{}
	s.mu.Lock()
	for _, h := range s.histories {
		if h.heartbeat != "" && !h.erased {
			before[h] = maps.Clone(h.beats)
		}
	}
	s.mu.Unlock()
	// A periodic checkpoint may have them frozen, and be waiting for a request from before the healing.
	for deadline := time.Now().Add(2 * simLease); len(before) > 0 && time.Now().Before(deadline); {
		time.Sleep(simLease / 8)
		s.mu.Lock()
		maps.DeleteFunc(before, func(h *simHistory, beats map[string]int) bool { return !maps.Equal(h.beats, beats) })
		s.mu.Unlock()
	}
	for h := range before {
		s.failf(brokeMemory, "the jobs of %s do not run, and nobody has ended them", s.recordOf(h).Name)
	}
}

// writesTo returns copies of a sandbox's writes to one file.
func (h *simHistory) writesTo(path string) (writes []simWrite) {
	for _, w := range h.writes {
		if w.path == path && !w.replaced {
			writes = append(writes, *w)
		}
	}
	return writes
}

// checkDisks checks that each durable write to a root disk is still there. If not, a notice
// must have named a recovered sandbox, and that must have the write.
func (s *simulation) checkDisks() {
	for _, h := range s.living() {
		s.mu.Lock()
		name, writes := h.record.Name, slices.DeleteFunc(h.writesTo(simDiskFile), func(w simWrite) bool { return !w.durable })
		unwanted := slices.Clone(h.unwanted)
		s.mu.Unlock()
		if len(writes)+len(unwanted) == 0 {
			continue
		}
		lines := s.readDisk(name)
		s.checkUndone(name, unwanted, simDiskFile, lines)
		for _, w := range writes {
			s.mu.Lock()
			told := h.leftBehind(&w)
			s.mu.Unlock()
			switch {
			case slices.Contains(lines, w.line):
			case !told:
				s.failf(brokeLoss, "the disk of %s lacks line %s, and no notice says so", name, w.line)
			case w.vm.host.gone:
				s.reach(reachedWriteGoneWithHost)
			case slices.Contains(s.readDisk(record.RecoveredName(name, w.vm.run)), w.line):
				s.reach(reachedRecoveredDisk)
			default:
				s.failf(brokeLoss, "line %s is neither on the disk of %s nor in a recovered sandbox", w.line, name)
			}
		}
	}
}

// checkUndone checks that a file has none of the lines that the last rollback has undone.
func (s *simulation) checkUndone(name string, unwanted []*simWrite, path string, lines []string) {
	for _, w := range unwanted {
		if (simContent{path: lines}).has(w) {
			s.failf(brokeInstant, "%s of %s has line %s, although it was rolled back", path, name, w.line)
		}
	}
}

func (s *simulation) readDisk(name string) []string {
	m := s.runner(name)
	if m == nil {
		return nil
	}
	var text strings.Builder
	if err := m.Files(name, "").Read(context.Background(), simDiskFile, &text, model.FileRange{}); model.CodeOf(err) != model.CodeNoFile {
		s.must(err)
	}
	return strings.Fields(text.String())
}

// checkWorkspaces checks that the store has each write to a workspace that still exists. One
// that was not durable may instead be in a recovery workspace, if a notice has said so. Only a
// loss of power may take it altogether.
func (s *simulation) checkWorkspaces() {
	store := s.uncachedStore()
	defer store.Close()

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, h := range s.histories {
		r, writes := h.record, h.writesTo(simWorkspaceFile)
		if len(writes) == 0 || h.erased && r.HasPrivateWorkspace() {
			continue
		}
		lines := s.readWorkspace(store, r.WorkspaceName())
		if !h.erased {
			s.checkUndone(r.Name, h.unwanted, simWorkspaceFile, lines)
		}
		for _, w := range writes {
			switch {
			case slices.Contains(lines, w.line):
			case w.durable:
				s.failf(brokeLoss, "the workspace of %s lacks line %s, which was durable", r.Name, w.line)
			case w.powerCut:
				s.reach(reachedWriteGoneWithHost)
			default:
				s.checkRecovered(store, h, w)
			}
		}
	}
}

func (s *simulation) checkRecovered(store *volume.Store, h *simHistory, w simWrite) {
	heads, err := store.Heads(context.Background(), nil)
	s.must(err)
	for _, head := range heads {
		if head.Recovered && volume.HasUsersFiles(head.Name) && slices.Contains(s.readWorkspace(store, head.Name), w.line) {
			s.reach(reachedRecoveredJournal)
			if !h.erased && !h.leftBehind(&w) && !h.wasTold(head.Name) {
				s.failf(brokeSilence, "line %s of %s is only in workspace %s", w.line, h.record.Name, head.Name)
			}
			return
		}
	}
	s.failf(brokeLoss, "line %s is neither in the workspace of %s nor in a recovery workspace", w.line, h.record.Name)
}

// checkVMWorkspaces checks, once all are paused, that no workspace of the engine's is without an
// owner, that a sandbox keeps no earlier VM but those that wait for a host, and that the collector
// has freed nothing that is still referred to.
func (s *simulation) checkVMWorkspaces() {
	ctx, store := context.Background(), s.uncachedStore()
	defer store.Close()
	heads, err := store.Heads(ctx, nil)
	s.must(err)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, head := range heads {
		id, isVM := record.IDOfVMWorkspace(head.Name)
		isPrivate := volume.IsInternal(head.Name) && volume.HasUsersFiles(head.Name)
		if isPrivate {
			_, id, _ = strings.Cut(head.Name, ".")
		}
		id, _, _ = strings.Cut(id, "-")
		if !isVM && !isPrivate || head.State != volume.Live {
			continue
		}
		h, c := s.histories[id], s.checkpointWith(id)
		if (h == nil || h.erased) && (c == nil || c.erased) {
			s.failf(brokeCleanUp, "the workspace %s has no owner", head.Name)
		} else if isVM && h != nil && len(h.record.LeftBehind) == 0 && h.record.HasMemory() {
			all, err := store.Snapshots(ctx, head.Snapshots)
			if s.must(err); len(all) > 1 || head.Recovered {
				s.failf(brokeCleanUp, "%s has the workspace %s, with %d snapshots", h.record.Name, head.Name, len(all))
			}
		}
	}
	if s.hasReached(reachedCollection) {
		result, err := snapshot.Check(ctx, (*fs.Store)(store), snapshot.CheckOptions{})
		if s.must(err); result.Damaged > 0 {
			s.failf(brokeLoss, "the store is damaged: %v", result.Problems)
		}
	}
}

// checkNothingLeft checks the hosts and the leases once every daemon has closed. A lease from
// before the sandboxes had settled is left to run out.
func (s *simulation) checkNothingLeft(settled time.Time) {
	for _, h := range s.hosts {
		if h.gone {
			continue
		}
		d := h.daemon.Load()
		if dirs, monitors := d.listVMDirs(), h.vms.Machines(); len(dirs)+len(monitors) > 0 {
			s.failf(brokeCleanUp, "host %s has %d monitors, and the directories %v", h.name, len(monitors), dirs)
		}
		// After a fault, a journal that was set aside may stay.
		// checkWorkspaces has shown that no guest's write is only there.
		if files := d.journalFiles(); len(files) > 0 && !h.troubled || d.hasJournalToStore() {
			s.failf(brokeCleanUp, "host %s has the journal files %v", h.name, files)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for key, o := range s.leased {
		if time.Now().Before(o.expires) && o.last.sent.After(settled) {
			s.failf(brokeCleanUp, "%s still has a lease on %s", o.last.by, key)
		}
	}
}
