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

	// detached is set while a job has unmounted this mount or mounted over it. Jobs may do that,
	// and it must not keep the sandbox from resuming.
	detached atomic.Bool

	raising sync.Mutex // keeps a call that is repeated from being a second helper

	moving     sync.Mutex // guards parkedFrom
	parkedFrom string     // the path to return to while the mount is parked; otherwise empty
}

type mountTable struct {
	reaper *reaper

	mu     sync.Mutex     // guards mounts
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
	if err := t.startRelay(m, spec); err != nil {
		return err
	}
	// The stat waits for the reply to INIT, which would otherwise overwrite the settings below.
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

// startRelay runs the mount's relay as a separate process. Inside the agent it could deadlock: a
// fork whose working directory is on the mount would block the Go runtime that has to serve it.
func (t *mountTable) startRelay(m *mount, spec proto.Mount) error {
	port, err := openStream(spec.Stream)
	if err != nil {
		return err
	}
	defer port.Close()
	args := []string{RelayName}
	if spec.Bucket {
		args = append(args, bucketArg)
	}
	pid, exit, err := t.reaper.spawn("/proc/self/exe", args, &syscall.ProcAttr{
		Dir:   "/",
		Env:   []string{"GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1"},
		Files: []uintptr{0, 1, 2, relayDevice: uintptr(m.device), relayPort: port.Fd()},
	})
	if err != nil {
		return fmt.Errorf("start the relay: %w", err)
	}
	go func() {
		// Without its relay the mount would hang. Abort it, so that its users get an error.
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

// notify passes FUSE notifications to the kernel. It may block until the requests in flight are
// answered.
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
		_, _ = unix.Write(m.device, messages[:size]) // fails if the kernel has not cached the node
		messages = messages[size:]
	}
	return nil
}

// flush sends all dirty pages to the host.
//
// The kernel considers a page written as soon as it is in a request, so only an idle connection
// proves that the host has every page. The connection's "waiting" count includes requests that are
// still queued, so zero does mean idle.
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
		if err := m.writebackError(); err != nil {
			lost = append(lost, fmt.Sprintf("pages written to %s through mmap were not stored: %v", m.path, err))
		}
	}
	if len(lost) > 0 {
		return proto.Errorf(proto.CodePagesLost, "%s", strings.Join(lost, "; "))
	}
	return nil
}

// writebackError reports, once, that the host refused to write a page back, as it does over the
// quota. The kernel marks such a page clean, and sync does not report it, but syncfs does. A mount
// that a job has detached cannot be checked.
func (m *mount) writebackError() error {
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

// check verifies that the mount is at its path and that its server answers.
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

// noteDetached records which mounts are not in place, before the VM is saved.
func (t *mountTable) noteDetached() {
	for _, m := range t.all() {
		m.detached.Store(m.check() != nil)
	}
}

// refresh checks the mounts that were in place when the VM was saved, and fetches fresh attributes
// for the files open in them. Invalidating is not enough: the kernel takes the offset of an
// O_APPEND write from the last size that it saw.
func (t *mountTable) refresh() error {
	mounts := t.all()
	for _, m := range mounts {
		if err := m.check(); err != nil && !m.detached.Load() {
			return err
		}
	}
	for _, descriptor := range jobDescriptors() {
		target, _ := os.Readlink(descriptor)
		if slices.ContainsFunc(mounts, func(m *mount) bool { return strings.HasPrefix(target, m.path+"/") }) {
			_, _ = statFresh(descriptor) // the process that has it open sees any error on its next use
		}
	}
	return nil
}

// jobDescriptors returns the /proc path of every descriptor that a job has open.
func jobDescriptors() (paths []string) {
	for _, process := range jobProcesses() {
		open, _ := filepath.Glob(process + "/fd/*")
		paths = append(paths, open...)
	}
	return paths
}

// jobProcesses returns the /proc directory of every process of a job. It finds them through their
// cgroups, which avoids looking at every kernel thread.
func jobProcesses() []string { return processesIn(jobsCgroup) }

// processesIn is jobProcesses for any cgroup, with those beneath it.
func processesIn(cgroup string) (dirs []string) {
	_ = filepath.WalkDir(cgroup, func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return nil // a removed cgroup has no processes
		}
		pids, _ := os.ReadFile(dir + "/cgroup.procs")
		for pid := range strings.FieldsSeq(string(pids)) {
			dirs = append(dirs, "/proc/"+pid)
		}
		return nil
	})
	return dirs
}

func statFresh(path string) (stat unix.Statx_t, err error) {
	err = unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, &stat)
	return stat, err
}
