package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

const fuseConnections = "/sys/fs/fuse/connections"

// mount is a FUSE mount whose server is on the host.
type mount struct {
	path   string
	device int // /dev/fuse, shared with the relay
	dev    uint64

	// givenUp is set while a job has unmounted or covered it, which is that job's
	// business and must not keep the sandbox from resuming.
	givenUp atomic.Bool

	moving sync.Mutex // guards home
	home   string     // where it belongs while it is parked
}

type mountTable struct {
	reaper *reaper

	mu     sync.Mutex
	mounts map[int]*mount // by stream
}

func (t *mountTable) all() []*mount {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.mounts))
}

// on returns the mount of a stream, or nil.
func (t *mountTable) on(stream int) *mount {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.mounts[stream]
}

func hasFUSE() bool { return unix.Access("/dev/fuse", unix.F_OK) == nil }

func (t *mountTable) mount(spec proto.Mount) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.mounts[spec.Stream] != nil {
		return nil
	}
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open /dev/fuse", err)
	}
	defer func() {
		if err != nil {
			_ = unix.Close(device)
		}
	}()
	flags := uintptr(unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME)
	if spec.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,default_permissions,allow_other", device)
	if err := mountAll(mountSpec{"fuse.wsfs", "wsfs", spec.Path, flags, options}); err != nil {
		return err
	}
	m := &mount{path: spec.Path, device: device}
	if err := t.startRelay(m, spec.Stream); err != nil {
		return err
	}
	// This waits for the answer to INIT, which would undo the tuning.
	var stat unix.Stat_t
	if err := unix.Stat(m.path, &stat); err != nil {
		return fmt.Errorf("stat %s: %w", m.path, err)
	}
	m.dev = stat.Dev
	bdi := fmt.Sprintf("/sys/class/bdi/%d:%d/", unix.Major(m.dev), unix.Minor(m.dev))
	if err := errors.Join(writeSetting(bdi+"max_ratio", "50"), writeSetting(bdi+"read_ahead_kb", "1024")); err != nil {
		return err
	}
	if t.mounts == nil {
		t.mounts = map[int]*mount{}
	}
	t.mounts[spec.Stream] = m
	return nil
}

// startRelay gives the mount a process of its own. Within the agent, a fork
// whose directory is on the mount could stop the Go runtime that must serve it.
func (t *mountTable) startRelay(m *mount, stream int) error {
	port, err := openStream(stream)
	if err != nil {
		return err
	}
	defer port.Close()
	pid, exit, err := t.reaper.spawn("/proc/self/exe", []string{RelayName}, &syscall.ProcAttr{
		Dir:   "/",
		Env:   []string{"GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1"},
		Files: []uintptr{0, 1, 2, relayDevice: uintptr(m.device), relayPort: port.Fd()},
	})
	if err != nil {
		return fmt.Errorf("start the relay: %w", err)
	}
	go func() {
		// Without its relay the mount would hang its users, where an error helps.
		log.Printf("the relay of %s ended with status %#x", m.path, <-exit)
		for _, other := range t.all() {
			if other == m {
				_ = writeSetting(m.control("abort"), "1")
			}
		}
	}()
	return writeSetting(fmt.Sprintf("/proc/%d/oom_score_adj", pid), "-1000")
}

// control returns the path of one of the connection's files in fusectl.
func (m *mount) control(name string) string {
	return fmt.Sprintf("%s/%d/%s", fuseConnections, unix.Minor(m.dev), name)
}

// notify may block until requests in flight are answered.
func (t *mountTable) notify(stream int, messages []byte) error {
	m := t.on(stream)
	if m == nil {
		return nil // nothing is cached yet
	}
	for len(messages) > 0 {
		if len(messages) < fusemsg.LengthSize || fusemsg.Length(messages) == 0 || fusemsg.Length(messages) > len(messages) {
			return errors.New("a notification is cut short")
		}
		size := fusemsg.Length(messages)
		_, _ = unix.Write(m.device, messages[:size]) // fails for what is not cached
		messages = messages[size:]
	}
	return nil
}

// flush pushes dirty pages out. The kernel counts a page as written once it is
// in a request, so only an idle connection shows that the host has them all. A
// request counts as waiting from when it is queued, before there is room for it.
func (t *mountTable) flush() error {
	mounts := t.all()
	if len(mounts) == 0 {
		return nil
	}
	// Unlike syncfs, sync also reaches a mount that a job has covered or detached.
	unix.Sync()
	for _, m := range mounts {
		if err := awaitLine(m.control("waiting"), "0", settleWait); err != nil && !errors.Is(err, os.ErrNotExist) {
			return fmt.Errorf("drain %s: %w", m.path, err)
		}
	}
	var lost []string
	for _, m := range mounts {
		if err := m.refusedPages(); err != nil {
			lost = append(lost, fmt.Sprintf("pages written to %s through mmap were not stored: %v", m.path, err))
		}
	}
	if len(lost) > 0 {
		return failure(proto.CodePagesLost, "%s", strings.Join(lost, "; "))
	}
	return nil
}

// refusedPages reports, once, that the host has refused to write a page back, as
// it does past the quota. The kernel takes such a page for clean, and sync is
// silent about it. A mount that a job has given up cannot be asked.
func (m *mount) refusedPages() error {
	fd, err := unix.Open(m.path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Dev != m.dev {
		return nil
	}
	return unix.Syncfs(fd)
}

// check asks the mount's server through the mount's path.
func (m *mount) check() error {
	stat, err := statFresh(m.path)
	if err != nil {
		return fmt.Errorf("the mount at %s does not answer: %w", m.path, err)
	}
	if unix.Mkdev(stat.Dev_major, stat.Dev_minor) != m.dev {
		return fmt.Errorf("%s is no longer mounted in the guest", m.path)
	}
	return nil
}

// survey notes which mounts are in place.
func (t *mountTable) survey() {
	for _, m := range t.all() {
		m.givenUp.Store(m.check() != nil)
	}
}

// refresh checks the mounts that survey found, and fetches the attributes of the
// files open in them: the kernel takes the offset of an O_APPEND write from the
// size that it last saw, even when that is invalidated.
func (t *mountTable) refresh() error {
	mounts := t.all()
	for _, m := range mounts {
		if err := m.check(); err != nil && !m.givenUp.Load() {
			return err
		}
	}
	for _, descriptor := range jobDescriptors() {
		target, _ := os.Readlink(descriptor)
		if slices.ContainsFunc(mounts, func(m *mount) bool { return strings.HasPrefix(target, m.path+"/") }) {
			_, _ = statFresh(descriptor) // its owner meets any error at the next use
		}
	}
	return nil
}

// jobDescriptors returns the paths in /proc of all that jobs have open. Going by
// their cgroups spares a look at each of the kernel's threads.
func jobDescriptors() (paths []string) {
	_ = filepath.WalkDir(jobsCgroup, func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return nil // a cgroup that has gone has no processes
		}
		pids, _ := os.ReadFile(dir + "/cgroup.procs")
		for pid := range strings.FieldsSeq(string(pids)) {
			open, _ := filepath.Glob("/proc/" + pid + "/fd/*")
			paths = append(paths, open...)
		}
		return nil
	})
	return paths
}

func statFresh(path string) (stat unix.Statx_t, err error) {
	err = unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, &stat)
	return stat, err
}
