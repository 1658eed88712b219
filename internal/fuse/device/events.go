package device

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/inotify"
)

// The helper that raises inotify events is a process of its own, since a server that waits on its
// own mount can hang for ever. It is this program again, so that any program that mounts has one.
const (
	helperName  = "wsfs-events"
	helperMount = "_WSFS_EVENTS_MOUNT"

	// firstPIDNamespace is the one from which every process can be seen.
	firstPIDNamespace = "pid:[4026531836]"

	// stopPoll is how often a wait for the helper looks whether the mount has ended.
	stopPoll = 100 * time.Millisecond
)

func init() {
	if dir := os.Getenv(helperMount); dir != "" && os.Args[0] == helperName {
		if err := runEventHelper(dir); err != nil {
			os.Exit(1)
		}
		os.Exit(0)
	}
}

// runEventHelper runs on the main thread, whose ID is the one that the server knows.
func runEventHelper(dir string) error {
	runtime.LockOSThread()
	if err := os.WriteFile("/proc/self/comm", []byte(helperName), 0); err != nil {
		return err
	}
	if _, err := os.Stdin.Read(make([]byte, 1)); err != nil { // the server has noted the ID
		return err
	}
	root, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	var info unix.Statfs_t
	if unix.Fstatfs(root, &info) == nil && info.Flags&unix.ST_RDONLY != 0 {
		// The kernel would refuse the steps. Only this process gets the writable copy.
		if root, err = unix.OpenTree(root, "", unix.OPEN_TREE_CLONE|unix.AT_EMPTY_PATH); err == nil {
			err = unix.MountSetattr(root, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
		}
	}
	if err != nil {
		return err
	}
	return inotify.Raise(root)
}

// Events implements workspacefs.Helper for a mount on this host.
type Events struct {
	Device *Device
	Dir    string
}

// Watches returns what this host's programs watch on the mount.
func (e Events) Watches(context.Context) (inotify.Watches, error) {
	if namespace, _ := os.Readlink("/proc/self/ns/pid"); namespace != firstPIDNamespace {
		return inotify.Watches{All: true, Guess: true}, nil
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(e.Device.number, "%d:%d", &major, &minor); err != nil {
		return inotify.Watches{}, err
	}
	processes, err := filepath.Glob("/proc/[0-9]*")
	return inotify.FindWatches(processes, unix.Mkdev(major, minor)), err
}

// Raise runs the helper, and returns once that has ended or been killed.
func (e Events) Raise(ctx context.Context, started func(thread uint32)) error {
	if !e.Device.MountedOn(e.Dir) {
		return nil
	}
	cmd := &exec.Cmd{Path: "/proc/self/exe", Args: []string{helperName}, Dir: "/"}
	cmd.Env = append(os.Environ(), helperMount+"="+e.Dir, "GODEBUG=asyncpreemptoff=1")
	start, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	started(uint32(cmd.Process.Pid))
	_, _ = start.Write([]byte{0}) // Wait reports a helper that has failed
	// A helper cannot end before its last request is answered, so this may outlive the call.
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	for ctx.Err() == nil && !e.Device.stopped.Load() {
		select {
		case err := <-ended:
			return err
		case <-time.After(stopPoll):
		}
	}
	_ = cmd.Process.Kill() // it may have ended
	return context.Cause(ctx)
}

// Identify takes a thread for a helper if it cannot tell.
func (Events) Identify(thread uint32) inotify.Thread {
	switch name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", thread)); {
	case errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESRCH):
		return inotify.NoThread
	case err == nil && string(name) != helperName+"\n":
		return inotify.OtherThread
	}
	return inotify.HelperThread
}
