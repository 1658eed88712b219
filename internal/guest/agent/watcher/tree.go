package watcher

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
	"wsfs/internal/guest/agent/fileworker"
	"wsfs/internal/guest/proto"
)

const (
	// maxDirs bounds the directories of all watches together. Each keeps an inode in memory.
	maxDirs = 1 << 16

	// maxUploads bounds the renames from a temporary name whose second event is awaited.
	maxUploads = 64

	eventMask = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVE |
		unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK
)

var errTooManyDirs = proto.Errorf(proto.CodeWatchLimit, "a sandbox's watches cover at most %d directories", maxDirs)

// tree turns the inotify events of a directory into changes. Its names start at that directory.
type tree struct {
	table *Table
	spec  proto.Watch
	put   func(line []byte) error
	file  *os.File
	raw   syscall.RawConn

	mu      sync.Mutex // guards the fields below, and is held across calls to the filesystem
	dirs    map[int32]string
	leaving event           // the rename of a directory, if that was the last event
	uploads map[uint32]bool // by the cookie of its rename, whether an upload replaces a file
	names   *fileworker.Names
}

type event struct {
	mask, cookie uint32
	name         string
}

func (e event) has(bits uint32) bool { return e.mask&bits != 0 }

func newTree(table *Table, spec proto.Watch, put func([]byte) error) (*tree, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("start a watch", err)
	}
	t := &tree{table: table, spec: spec, put: put, file: os.NewFile(uintptr(fd), "inotify"), dirs: map[int32]string{}, uploads: map[uint32]bool{}}
	t.raw, _ = t.file.SyscallConn() // it fails only for a nil file
	return t, nil
}

func (t *tree) start() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.addDir(".", false)
}

// close does not wait for a call that hangs on a mount.
func (t *tree) close() {
	go func() { _ = t.file.Close() }() // it may be closed already
}

// follow drains the events as they come, until that fails or the tree is closed.
func (t *tree) follow() (err error) {
	for err == nil {
		if err = t.raw.Read(func(fd uintptr) bool { return pending(fd) > 0 }); err == nil {
			err = t.drain()
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.table.dirsLeft.Add(int64(len(t.dirs)))
	t.dirs = nil
	return err
}

// pending returns the bytes of the events that wait.
func pending(fd uintptr) int {
	n, _ := unix.IoctlGetInt(int(fd), unix.TIOCINQ) // it cannot fail on an inotify descriptor
	return n
}

// drain passes on the events that wait. The kernel bounds their number.
func (t *tree) drain() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var events []byte
	closed := t.raw.Control(func(fd uintptr) {
		if events = make([]byte, pending(fd)); len(events) > 0 {
			var n int
			n, err = unix.Read(int(fd), events)
			events = events[:max(0, n)]
		}
	})
	if closed != nil || t.dirs == nil {
		return nil // whoever has ended it knows why
	}
	for t.names = nil; err == nil && len(events) > 0; {
		var head unix.InotifyEvent
		_, _ = binary.Decode(events, binary.NativeEndian, &head) // the kernel gives whole events
		name := bytes.TrimRight(events[unix.SizeofInotifyEvent:][:head.Len], "\x00")
		events = events[unix.SizeofInotifyEvent+head.Len:]
		err = t.handle(head.Wd, event{head.Mask, head.Cookie, string(name)})
	}
	return err
}

func (t *tree) handle(wd int32, e event) error {
	if from := t.leaving; from.name != "" {
		if to, ok := t.dirs[wd]; ok && e.has(unix.IN_MOVED_TO) && e.cookie == from.cookie {
			t.moveDirs(from.name, path.Join(to, e.name))
		} else {
			t.dropDirs(from.name)
		}
		t.leaving = event{}
	}
	dir, known := t.dirs[wd]
	temp, replaces := atomicfile.IsTemp(e.name)
	switch {
	case e.has(unix.IN_Q_OVERFLOW):
		return errOverflow
	case !known:
		return nil
	case e.has(unix.IN_IGNORED):
		t.forget(wd)
		return nil
	case e.name == "" && dir != ".": // its parent tells of it
		return nil
	case e.name == "/": // what FUSE calls a file from O_TMPFILE
		return nil
	case temp:
		if e.has(unix.IN_MOVED_FROM) && !e.has(unix.IN_ISDIR) {
			if len(t.uploads) >= maxUploads {
				clear(t.uploads)
			}
			t.uploads[e.cookie] = replaces
		}
		return nil
	}
	e.name = path.Join(dir, e.name)
	return t.report(e)
}

func (t *tree) report(e event) error {
	isDir := e.has(unix.IN_ISDIR) && t.spec.Recursive
	switch replaces, isUpload := t.uploads[e.cookie]; {
	case e.has(unix.IN_MOVED_TO) && isUpload:
		// An upload gets its name when it is complete. It shows as a write in place would.
		if delete(t.uploads, e.cookie); replaces {
			return t.emit(e.name, proto.Written)
		}
		return t.emit(e.name, proto.Created, proto.Modified, proto.Written)
	case e.has(unix.IN_CREATE | unix.IN_MOVED_TO):
		if err := t.emit(e.name, proto.Created); err != nil || !isDir {
			return err
		}
		return t.addDir(e.name, e.has(unix.IN_CREATE))
	case e.has(unix.IN_MOVED_FROM):
		if isDir {
			t.leaving = e
		}
		return t.emit(e.name, proto.Renamed)
	case e.has(unix.IN_MOVE_SELF):
		t.dropDirs(".")
		return t.emit(e.name, proto.Renamed)
	case e.has(unix.IN_DELETE | unix.IN_DELETE_SELF | unix.IN_UNMOUNT):
		return t.emit(e.name, proto.Removed)
	case t.isUnnamed(e.name):
		return nil
	case e.has(unix.IN_MODIFY):
		return t.emit(e.name, proto.Written)
	}
	return t.emit(e.name, proto.Modified)
}

// isUnnamed reports whether a name is the one that most filesystems make up for a file from O_TMPFILE.
func (t *tree) isUnnamed(name string) bool {
	inode, marked := strings.CutPrefix(path.Base(name), "#")
	if _, err := strconv.ParseUint(inode, 10, 64); !marked || err != nil {
		return false
	}
	_, err := os.Lstat(t.reach(name))
	return err != nil
}

// reach returns the absolute path of a name, once the filesystem may be used.
func (t *tree) reach(name string) string {
	t.table.awaitThawed()
	return path.Join(string(t.spec.Path), name)
}

func (t *tree) emit(name string, kinds ...proto.ChangeKind) error {
	change := proto.Change{Name: []byte(name)}
	if t.spec.Entries && kinds[0] != proto.Removed && kinds[0] != proto.Renamed {
		if t.names == nil {
			t.names = new(t.table.names())
		}
		if entry, err := t.names.Entry(t.reach(name)); err == nil {
			change.Entry = &entry
		}
	}
	for _, change.Kind = range kinds {
		line, err := json.Marshal(change)
		if err := cmp.Or(err, t.put(append(line, '\n'))); err != nil {
			return err
		}
	}
	return nil
}

// addDir watches a directory and, for a recursive watch, all beneath it. What is in a new one was made
// before it was watched, and so is reported now.
func (t *tree) addDir(name string, isNew bool) error {
	err := t.watchDir(name)
	var subdirs []string
	if err == nil && t.spec.Recursive {
		subdirs, err = t.scan(name, isNew)
	}
	if name != "." && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ESRCH)) {
		return nil // it has gone again
	}
	for i := 0; i < len(subdirs) && err == nil; i++ {
		err = t.addDir(subdirs[i], isNew)
	}
	return err
}

func (t *tree) watchDir(name string) (err error) {
	dir, mask, wd := t.reach(name), uint32(eventMask), 0
	if name != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	if err := cmp.Or(t.raw.Control(func(fd uintptr) { wd, err = unix.InotifyAddWatch(int(fd), dir, mask) }), err); err != nil {
		return err
	}
	old, had := t.dirs[int32(wd)]
	if old != "." { // a bind mount can show the root again
		t.dirs[int32(wd)] = name
	}
	if !had && t.table.dirsLeft.Add(-1) < 0 {
		return errTooManyDirs
	}
	return nil
}

// scan returns the directories in a directory, and reports all that a new one has.
func (t *tree) scan(name string, isNew bool) (subdirs []string, _ error) {
	dir, err := os.OpenFile(t.reach(name), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	for {
		entries, err := dir.ReadDir(proto.MaxListing)
		if errors.Is(err, io.EOF) {
			return subdirs, nil
		}
		for i := 0; i < len(entries) && err == nil; i++ {
			if temp, _ := atomicfile.IsTemp(entries[i].Name()); temp {
				continue
			}
			child := path.Join(name, entries[i].Name())
			if entries[i].IsDir() {
				subdirs = append(subdirs, child)
			}
			if isNew {
				err = t.emitFound(child, entries[i])
			}
		}
		if err != nil {
			return nil, err
		} else if len(subdirs) > maxDirs {
			return nil, errTooManyDirs
		}
	}
}

func (t *tree) emitFound(name string, entry fs.DirEntry) error {
	if entry.Type().IsRegular() {
		if info, err := os.Lstat(t.reach(name)); err == nil && info.Size() > 0 {
			return t.emit(name, proto.Created, proto.Written)
		}
	}
	return t.emit(name, proto.Created)
}

func isWithin(name, dir string) bool { return dir == "." || strings.HasPrefix(name+"/", dir+"/") }

func (t *tree) moveDirs(from, to string) {
	for wd, name := range t.dirs {
		if isWithin(name, from) {
			t.dirs[wd] = to + name[len(from):]
		}
	}
}

func (t *tree) dropDirs(dir string) {
	for wd, name := range t.dirs {
		if isWithin(name, dir) {
			_ = t.raw.Control(func(fd uintptr) { _, _ = unix.InotifyRmWatch(int(fd), uint32(wd)) }) // it may be gone already
			t.forget(wd)
		}
	}
}

func (t *tree) forget(wd int32) {
	delete(t.dirs, wd)
	t.table.dirsLeft.Add(1)
}
