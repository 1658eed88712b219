package sandbox

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// A checkpoint is read from the store when it becomes whole. Its files are checked against what
// the jobs had done when the VM was saved. That its memory fits its disk is checked by each fake
// VM that restores it. All in this file needs simulation.mu, unless it says otherwise.

// simContent has the lines of the two files, by their paths.
type simContent map[string][]string

func (c simContent) has(w *simWrite) bool { return slices.Contains(c[w.path], w.line) }

// job returns the number of the job that has made a write.
func (w *simWrite) job() int {
	digits, _, _ := strings.Cut(w.line, ".")
	number, _ := strconv.Atoi(digits) // or else a test has chosen the line
	return number
}

// simInstant is what the jobs of a sandbox had done at one time.
type simInstant struct {
	writes    []simWrite
	begun     int // the length of simulation.begun
	writers   int // how many jobs had been started
	beats     map[string]int
	heartbeat string
}

func (s *simulation) instantOf(h *simHistory) simInstant {
	now := simInstant{begun: len(s.begun), writers: s.writers, beats: maps.Clone(h.beats), heartbeat: h.heartbeat}
	for _, w := range h.writes {
		now.writes = append(now.writes, *w)
	}
	return now
}

// simCheckpoint is the checkpoint with one name and ID.
type simCheckpoint struct {
	simInstant
	record  record.Record
	vm      *simVM     // nil if its sandbox did not run
	content simContent // nil until it is whole
	erased  bool
}

// noteSave takes s.mu.
func (s *simulation) noteSave(host *simHost, m *fakevm.Machine) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if v := s.vms[simPID{host, m.PID()}]; v != nil { // a template is saved before its VM is known
		v.saved = s.instantOf(s.histories[v.sandboxID])
	}
}

// followCheckpoint is follow for the record of a checkpoint.
func (s *simulation) followCheckpoint(by *simDaemon, before, r record.Record) {
	if c := s.checkpointWith(before.ID); c != nil && r.ID != before.ID {
		c.erased = true
	}
	if r.ID == "" {
		return
	}
	c, h := s.checkpointWith(r.ID), s.histories[r.Checkpoint.SandboxID]
	if c != nil && c.erased {
		s.reach(reachedSpareID)
	}
	if c == nil || c.erased {
		c = &simCheckpoint{simInstant: s.instantOf(h)}
		if h.record.State == model.Running && h.holder == by {
			c.vm = h.vm
		}
		s.checkpoints = append(s.checkpoints, c)
	}
	c.record = r
	if !r.IsWhole() || c.content != nil {
		return
	}
	if c.content = s.readContent(r); c.vm != nil {
		c.simInstant = c.vm.saved
		s.reach(reachedCheckpoint)
	}
	for _, w := range c.writes {
		if !c.content.has(&w) && (c.vm != nil && w.vm == c.vm || h.mustHave(&w)) {
			s.failf(brokeLoss, "checkpoint %s lacks line %s of %s", r.Name, w.line, w.path)
		}
	}
	for _, w := range s.begun[c.begun:] {
		if c.vm != nil && w.vm == c.vm && c.content.has(&w) {
			s.failf(brokeInstant, "checkpoint %s has line %s of %s, which was written after its VM was saved", r.Name, w.line, w.path)
		}
	}
}

// checkpointWith returns the last with an ID, which periodic checkpoints pass on.
func (s *simulation) checkpointWith(id string) *simCheckpoint {
	for _, c := range slices.Backward(s.checkpoints) {
		if c.record.ID == id {
			return c
		}
	}
	return nil
}

// checkpointOf returns the one that a sandbox was created from.
func (s *simulation) checkpointOf(r record.Record) *simCheckpoint {
	return s.checkpoints[slices.IndexFunc(s.checkpoints, func(c *simCheckpoint) bool { return c.record.Ref() == r.From })]
}

// checkpointsCalled returns the checkpoints of a name that have ever been whole.
func (s *simulation) checkpointsCalled(name string) []*simCheckpoint {
	return slices.DeleteFunc(slices.Clone(s.checkpoints), func(c *simCheckpoint) bool { return c.record.Name != name || c.content == nil })
}

var simRollbackNotice = regexp.MustCompile(`(?:go back to|goes on from) checkpoint ([^ ;]+).*is the checkpoint (\S+)$`)

// noteNotice lets the writes so far be missing from a sandbox, if a notice says where they are kept.
func (s *simulation) noteNotice(h *simHistory, text string) {
	names := simRollbackNotice.FindStringSubmatch(text)
	if names == nil {
		return
	}
	replaced := s.checkpointsCalled(names[2])
	if len(replaced) != 1 {
		s.failf(brokeLoss, "a notice names the checkpoint %s, which was never whole", names[2])
		return
	}
	h.target, h.unwanted = names[1], nil
	h.rollbacks++
	for _, w := range h.writes {
		w.replaced = w.replaced || replaced[0].content.has(w)
	}
}

// noteRollback sees whether a write of a record has completed the rollback that a notice has announced.
func (s *simulation) noteRollback(h *simHistory, before record.Record) {
	r := h.record
	for _, c := range s.checkpointsCalled(h.target) {
		if r.Saved != c.record.Saved || !r.IsWhole() || r.Writer != before.Writer || r.Changed.Equal(before.Changed) {
			continue
		}
		h.target, h.vm = "", nil
		for _, w := range h.writes {
			if !c.content.has(w) && (!r.HasMemory() || w.job() > c.writers) { // an earlier job may write it again
				h.unwanted = append(h.unwanted, w)
			}
		}
		h.inherit(c, r.HasMemory())
		s.reach(map[bool]simSituation{false: reachedRollback, true: reachedRecovery}[r.Moving])
	}
}

// inherit makes a sandbox go on from a checkpoint.
func (h *simHistory) inherit(c *simCheckpoint, warm bool) {
	for path, lines := range c.content {
		for _, line := range lines {
			h.writes = append(h.writes, &simWrite{path: path, line: line, durable: true})
		}
	}
	if h.beats, h.heartbeat = map[string]int{}, ""; warm {
		h.beats, h.heartbeat = maps.Clone(c.beats), c.heartbeat
	}
}

// checkCheckpoints takes s.mu, and checks that those which remain have not changed.
func (s *simulation) checkCheckpoints() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.checkpoints {
		if c.erased || !c.record.IsWhole() {
			continue
		}
		if now := s.readContent(c.record); !maps.EqualFunc(now, c.content, slices.Equal) {
			s.failf(brokeLoss, "checkpoint %s had %v, and now has %v", c.record.Name, c.content, now)
		}
		if c.record.Checkpoint.Kind == model.KindPeriodic && s.histories[c.record.Checkpoint.SandboxID].erased {
			s.failf(brokeCleanUp, "the periodic checkpoint %s has outlived its sandbox", c.record.Name)
		}
	}
}

func (s *simulation) readContent(checkpoint record.Record) simContent {
	store := s.uncachedStore()
	defer store.Close()
	return simContent{simWorkspaceFile: s.readWorkspace(store, checkpoint.WorkspaceName()), simDiskFile: s.readStoredDisk(store, checkpoint.VMWorkspace())}
}

// uncachedStore returns a store that no fault strikes, and that makes nobody wait for the clock.
func (s *simulation) uncachedStore() *volume.Store {
	store, err := volume.NewStore(s.objects, simStoreID, volume.Config{StateDir: s.dir})
	s.must(err)
	defer store.Close()
	return store.Uncached()
}

func (s *simulation) openStored(store *volume.Store, name string) *vfs.FS {
	point, err := store.Resolve(context.Background(), volume.Spec{Workspace: name})
	var reader *volume.Reader
	if err == nil {
		reader, err = store.At(point)
	}
	if err != nil {
		s.failf(brokeLoss, "%v", err)
		return nil
	}
	return vfs.New(reader)
}

func (s *simulation) readWorkspace(store *volume.Store, name string) []string {
	files := s.openStored(store, name)
	if files == nil {
		return nil
	}
	text, _, err := saved.ReadFile(context.Background(), files, filepath.Base(simWorkspaceFile))
	if !errors.Is(err, fs.ErrNotExist) {
		s.must(err)
	}
	return strings.Fields(string(text))
}

func (s *simulation) readStoredDisk(store *volume.Store, name string) []string {
	ctx, files := context.Background(), s.openStored(store, name)
	if files == nil {
		return nil
	}
	disk, err := files.Resolve(ctx, vmm.DiskFile)
	s.must(err)
	text, err := fakevm.ReadDisk(simDiskFile, func(offset int64, dst []byte) error {
		_, err := files.Read(ctx, disk.Ino, uint64(offset), dst)
		return err
	})
	s.must(err)
	return strings.Fields(string(text))
}
