// Package churn does seeded, random work in a directory, of every kind that a mirror of it must follow.
package churn

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	chunk   = 128 << 10
	maxSize = 3*chunk + 5000
	maxHeld = 4 // of open files, and of mappings
)

// Worker keeps some files open and some mapped between its steps, whatever becomes of their names.
// Most of its steps may fail, as when a path does not exist, and it ignores that.
type Worker struct {
	dir      string
	rand     *rand.Rand
	bytes    *rand.ChaCha8
	files    []*os.File
	mappings [][]byte
}

// New returns a Worker, which must be closed.
func New(dir string, seed uint64) *Worker {
	return &Worker{dir: dir, rand: rand.New(rand.NewPCG(seed, 0)), bytes: rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)})}
}

// Close lets go of all files.
func (w *Worker) Close() {
	for len(w.files)+len(w.mappings) > 0 {
		w.release()
	}
}

// path returns one of so few paths that they often collide. No symlink that a Worker makes leads anywhere.
func (w *Worker) path() string {
	path := w.dir
	for range 1 + w.rand.IntN(3) {
		path += "/" + []string{"a", "b", "c", "d\xff e"}[w.rand.IntN(4)]
	}
	return path
}

func (w *Worker) size() int {
	return []int{0, w.rand.IntN(5000), w.rand.IntN(5000), chunk * w.rand.IntN(3), w.rand.IntN(maxSize)}[w.rand.IntN(5)]
}

func (w *Worker) data(size int) []byte {
	data := make([]byte, size)
	if w.rand.IntN(8) > 0 {
		_, _ = w.bytes.Read(data)
	}
	return data
}

// Work takes that many steps.
func (w *Worker) Work(steps int) {
	for range steps {
		w.step()
	}
}

func (w *Worker) step() {
	switch path := w.path(); w.rand.IntN(24) {
	case 0, 1, 2:
		_ = os.MkdirAll(path, 0o755)
	case 3, 4, 5, 6, 7, 8:
		if file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NONBLOCK, 0o644); err == nil {
			w.edit(file)
			w.hold(file)
		}
	case 9, 10, 11:
		_ = unix.Rename(path, w.path())
	case 12:
		_ = unix.Renameat2(unix.AT_FDCWD, path, unix.AT_FDCWD, w.path(), unix.RENAME_EXCHANGE)
	case 13, 14:
		_ = os.Link(path, w.path())
	case 15:
		_ = os.Remove(path)
	case 16:
		if _, err := os.Lstat(path); err == nil && w.rand.IntN(3) == 0 { // or it could wait on a FIFO in the path
			_ = os.RemoveAll(path)
		}
	case 17:
		w.makeOddFile(path)
	case 18, 19:
		w.setAttribute(path)
	case 20:
		if len(w.files) > 0 {
			w.edit(w.files[w.rand.IntN(len(w.files))])
		}
	case 21, 22:
		w.WriteMapped()
	case 23:
		w.release()
	}
}

func (w *Worker) edit(file *os.File) {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return
	}
	switch w.rand.IntN(6) {
	case 0:
		_ = file.Truncate(int64(w.size()))
	case 1:
		_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(w.size()), int64(w.size()))
	case 2: // only its data and its change time tell
		_, _ = file.WriteAt(w.data(min(100, int(info.Size()))), 0)
		times := unix.NsecToTimeval(info.ModTime().UnixNano())
		_ = unix.Futimes(int(file.Fd()), []unix.Timeval{times, times})
	case 3:
		_, _ = file.WriteAt(w.data(w.rand.IntN(5000)), int64(w.size()))
	default:
		_, _ = file.WriteAt(w.data(w.size()), 0)
	}
}

// hold keeps a file open, or maps it, or neither.
func (w *Worker) hold(file *os.File) {
	switch w.rand.IntN(4) {
	case 0:
		if len(w.files) < maxHeld {
			w.files = append(w.files, file)
			return
		}
	case 1:
		if len(w.mappings) < maxHeld {
			w.mapFile(file)
		}
	}
	_ = file.Close()
}

func (w *Worker) mapFile(file *os.File) {
	if mapping, err := unix.Mmap(int(file.Fd()), 0, maxSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err == nil {
		w.mappings = append(w.mappings, mapping)
	}
}

// Map makes a file that no step touches, and maps it.
func (w *Worker) Map(name string) error {
	file, err := os.Create(filepath.Join(w.dir, name))
	if err != nil {
		return err
	}
	defer file.Close()
	w.mapFile(file)
	return file.Truncate(maxSize)
}

// WriteMapped writes through every mapping, and does nothing else.
func (w *Worker) WriteMapped() {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	for _, mapping := range w.mappings {
		func() {
			defer func() { _ = recover() }() // the file ends before that
			mapping[w.rand.IntN(100)]++
			mapping[w.rand.IntN(maxSize)]++
		}()
	}
}

func (w *Worker) release() {
	if len(w.files) > 0 && w.rand.IntN(2) == 0 {
		_, w.files = w.files[0].Close(), w.files[1:]
	} else if len(w.mappings) > 0 {
		_, w.mappings = unix.Munmap(w.mappings[0]), w.mappings[1:]
	}
}

func (w *Worker) makeOddFile(path string) {
	switch w.rand.IntN(3) {
	case 0:
		_ = os.Symlink(fmt.Sprint("nowhere/", w.rand.IntN(3)), path)
	case 1:
		_ = unix.Mkfifo(path, 0o600)
	default: // a file that gets its name last
		if file, err := os.OpenFile(w.dir, os.O_RDWR|unix.O_TMPFILE, 0o600); err == nil {
			w.edit(file)
			_ = unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", file.Fd()), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
			w.hold(file)
		}
	}
}

func (w *Worker) setAttribute(path string) {
	name := []string{"user.a", "trusted.b"}[w.rand.IntN(2)]
	switch w.rand.IntN(5) {
	case 0:
		_ = unix.Chmod(path, w.rand.Uint32N(0o10000))
	case 1:
		_ = os.Lchown(path, w.rand.IntN(3), w.rand.IntN(3))
	case 2:
		at := unix.NsecToTimespec(w.rand.Int64N(2e18))
		_ = unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
	case 3:
		_ = unix.Lsetxattr(path, name, w.data(w.rand.IntN(20)), 0)
	default:
		_ = unix.Lremovexattr(path, name)
	}
}

// Flood raises more events than fanotify queues, and leaves the tree as it was. While nobody reads
// that queue, the events of later steps are lost.
func (w *Worker) Flood() error {
	text, err := os.ReadFile("/proc/sys/fs/fanotify/max_queued_events")
	if err != nil {
		return err
	}
	queued, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return err
	}
	file, err := os.Create(w.dir + "/flood")
	if err != nil {
		return err
	}
	defer file.Close()
	name := file.Name()
	for n := 0; err == nil && n <= queued/2; n++ { // the kernel merges all but two events for each name
		next := fmt.Sprint(file.Name(), n)
		_, err = file.WriteAt([]byte{1}, 0)
		err, name = errors.Join(err, unix.Rename(name, next)), next
	}
	return errors.Join(err, os.Remove(name))
}
