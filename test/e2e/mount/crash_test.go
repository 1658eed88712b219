package mount_test

import (
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
)

// files is the content of a flat directory.
type files map[string][]byte

func (f files) String() string {
	sums := map[string]string{}
	for name, data := range f {
		sums[name] = fmt.Sprintf("%d/%x", len(data), crc32.ChecksumIEEE(data))
	}
	return fmt.Sprint(sums)
}

func readFiles(t *testing.T, dir string) files {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	found := files{}
	for _, e := range entries {
		found[e.Name()], err = os.ReadFile(filepath.Join(dir, e.Name()))
		must(t, err)
	}
	return found
}

// history is a run of calls, each of which is one request to the server.
type history struct {
	now files
	// states has the directory before the first call, and after each. Once a call
	// has failed, the last is that of a call that was never acknowledged.
	states  []string
	fsynced int // index of the last state that an fsync covered
}

func resized(data []byte, size int) []byte {
	grown := make([]byte, size)
	copy(grown, data)
	return grown
}

func (h *history) step(r *rand.Rand, dir string) (err error) {
	name, other := fmt.Sprint("f", r.IntN(8)), fmt.Sprint("f", r.IntN(8))
	path, next := filepath.Join(dir, name), maps.Clone(h.now)
	data, exists := next[name]
	switch choice := r.IntN(40); {
	case !exists:
		next[name], err = nil, unix.Mknod(path, unix.S_IFREG|0o644, 0)
	case choice == 0:
		if err = fsync(path); err == nil {
			h.fsynced = len(h.states)
		}
	case choice < 3:
		delete(next, name)
		err = os.Remove(path)
	case choice < 7:
		delete(next, name)
		next[other], err = data, os.Rename(path, filepath.Join(dir, other))
	case choice < 10:
		next[name] = resized(data, r.IntN(300*kib))
		err = os.Truncate(path, int64(len(next[name])))
	default:
		offset, written := r.IntN(300*kib), noise(r.Uint64(), 1+r.IntN(pick(r, 100, 300*kib)))
		next[name] = resized(data, max(len(data), offset+len(written)))
		copy(next[name][offset:], written)
		err = writeDirect(path, offset, written)
	}
	h.now, h.states = next, append(h.states, next.String())
	return err
}

// writeDirect keeps the kernel from cutting a write in two at a page's edge.
func writeDirect(path string, offset int, data []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(data, int64(offset))
	return errors.Join(err, f.Close())
}

// TestKill9 kills a busy mount again and again. WSFS_KILL_SEED and
// WSFS_KILL_RUNS change the calls and the number of kills.
func TestKill9(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	r := rand.New(rand.NewPCG(uint64(testenv.Setting(t, "WSFS_KILL_SEED", 1)), 0))
	const small = "--cache-size=16M" // so that a commit is mostly under way
	m, h := s.Mount(workspace, small), &history{now: files{}, states: []string{files{}.String()}}
	for run := range testenv.Setting(t, "WSFS_KILL_RUNS", testenv.Scale(6, 20)) {
		s.proxy.Set(pick(r, testenv.Fault{}, testenv.Fault{Latency: 20 * time.Millisecond},
			testenv.Fault{Method: "PUT", Skip: r.IntN(5), Times: 2, LoseReply: true}))
		for range r.IntN(300) {
			must(t, h.step(r, m.Dir))
		}
		victim, delay := m, time.Duration(r.IntN(30_000))*time.Microsecond
		var killed atomic.Bool
		time.AfterFunc(delay, func() {
			killed.Store(true)
			victim.Kill()
		})
		var err error
		for err == nil {
			err = h.step(r, m.Dir)
		}
		// The kernel says EIO for a request that it was copying to the dying process.
		if !killed.Load() || !errors.Is(err, unix.ENOTCONN) && !errors.Is(err, unix.ECONNABORTED) && !errors.Is(err, unix.EIO) {
			t.Fatalf("run %d: %v", run, err)
		}
		m.Wait()

		other := s.elsewhere()
		view := other.Mount(workspace, "--read-only")
		if stored := readFiles(t, view.Dir).String(); !slices.Contains(h.states[h.fsynced:], stored) {
			t.Fatalf("run %d: the store holds state %d of %d, but state %d was fsynced", run, slices.Index(h.states, stored), len(h.states), h.fsynced)
		}
		view.Unmount()
		other.Run("fsck", "--data")

		if run%2 == 1 {
			replay := s.Command("list")
			done := start(t, replay)
			time.Sleep(time.Duration(r.IntN(150)) * time.Millisecond)
			_ = replay.Process.Kill() // it may have finished
			<-done
		}
		m = s.MountOn(m.Dir, workspace, small)
		h.now = readFiles(t, m.Dir)
		if got, last := h.now.String(), len(h.states)-1; got == h.states[last-1] {
			h.states = h.states[:last] // the call that the kill cut short did not happen
		} else if got != h.states[last] {
			t.Fatalf("run %d: the journal gave state %d, but state %d was acknowledged", run, slices.Index(h.states, got), last-1)
		}
	}
	s.moveIntact(m)
	var list []struct{ Name string }
	if s.JSON(&list, "list"); len(list) != 1 {
		t.Errorf("restarts on one host left the workspaces %v", list)
	}
}
