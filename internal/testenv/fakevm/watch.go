package fakevm

import (
	"cmp"
	"maps"
	"path"
	"syscall"

	"wsfs/internal/guest/proto"
)

// watch sees only the writes of the guest itself.
type watch struct {
	proto.Watch
	Lines []byte
}

// Watches takes mu, and returns how many are open.
func (m *Machine) Watches() (n int) {
	m.update(func() { n = len(m.DirWatches) })
	return n
}

// callWatch serves the calls whose names start with "watch.".
func (m *Machine) callWatch(c *call) error {
	if c.Op == proto.OpWatchOpen {
		return m.openWatch(argsOf[proto.Watch](c.Body))
	}
	r := argsOf[proto.WatchRead](c.Body)
	w := m.DirWatches[r.ID]
	if w == nil {
		return proto.Errorf(proto.CodeNoWatch, "there is no watch %q", r.ID)
	} else if c.Op == proto.OpWatchClose {
		delete(m.DirWatches, r.ID)
		return nil
	}
	_ = m.await(max(0, r.MaxWait), func() bool { return len(w.Lines) > 0 })
	c.result, c.out, w.Lines = proto.WatchState{}, w.Lines, nil
	return nil
}

func (m *Machine) openWatch(w proto.Watch) error {
	w.Path = []byte(proto.FromHome(m.homeOf(w.User), string(w.Path)))
	if dir, err := m.stat(string(w.Path)); err != nil || !isDir(dir.Mode) {
		return proto.FileCall{Op: "watch", Path: w.Path}.Failure(cmp.Or(err, error(syscall.ENOTDIR)))
	}
	if m.DirWatches == nil {
		m.DirWatches = map[string]*watch{}
	}
	m.DirWatches[w.ID] = &watch{Watch: w}
	return nil
}

func (m *Machine) closeAttachedWatches() {
	maps.DeleteFunc(m.DirWatches, func(_ string, w *watch) bool { return w.Attached })
}

func (m *Machine) noteWrite(name string) {
	for _, w := range m.DirWatches {
		if rest, ok := beneath(name, string(w.Path)); ok && (w.Recursive || path.Dir(rest) == "/") {
			change := proto.Change{Name: []byte(rest[1:]), Kind: proto.Written}
			if w.Entries {
				entry, _ := m.entry(name) // a job may have removed it
				change.Entry = &entry
			}
			w.Lines = append(append(w.Lines, encode(change)...), '\n')
			m.changed.Broadcast()
		}
	}
}
