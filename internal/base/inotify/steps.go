// Package inotify makes a kernel raise inotify events for files that changed behind its back.
//
// No FUSE notification raises the events that programs act on. Only system calls do. So a helper
// makes those calls on the mount, and the server answers them without changing anything. The helper
// asks the server for one Step at a time.
package inotify

import (
	"errors"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// NextStep is a hidden attribute of a mount's root. For the helper, it is a new Step at each
	// read, and empty after the last.
	NextStep = "system.wsfs.event"

	// HelperGroup marks a request as a helper's. It grants nothing: it only makes a change have no
	// effect. No system hands out this number.
	HelperGroup = 0xffff7773

	// MaxPath bounds the paths of a Step.
	MaxPath = unix.PathMax - 1
)

// Thread says who has an ID that a helper once had.
type Thread int

// The holders of such an ID.
const (
	HelperThread Thread = iota
	NoThread
	OtherThread
)

// Action is a kind of Step.
type Action byte

// The actions, with their events.
const (
	Write      Action = 'w' // IN_MODIFY and IN_CLOSE_WRITE
	Touch      Action = 't' // IN_ATTRIB
	CreateFile Action = 'c' // IN_CREATE
	CreateDir  Action = 'C'
	RemoveFile Action = 'r' // IN_DELETE
	RemoveDir  Action = 'R'
	Move       Action = 'm' // IN_MOVED_FROM and IN_MOVED_TO
	Look       Action = 'l' // IN_DELETE_SELF, if the kernel had the name for a file that is gone
)

// Step is what the helper is to do with a path, which starts at the mount's root.
type Step struct {
	Action Action
	Path   string
	To     string // for Move
}

// Encode returns the value of NextStep.
func (s Step) Encode() string { return string([]byte{byte(s.Action)}) + s.Path + "\x00" + s.To }

// Decode is the reverse of Encode. It reports false for a value that is no Step.
func Decode(value string) (s Step, ok bool) {
	if value == "" {
		return s, false
	}
	s.Action = Action(value[0])
	s.Path, s.To, ok = strings.Cut(value[1:], "\x00")
	return s, ok
}

// Raise is the helper. It takes the steps that the server of a mount gives it, and root is open on
// that mount. A server gives none to a thread that it does not know for its helper.
func Raise(root int) error {
	value := make([]byte, 2*MaxPath+2)
	for {
		size, err := unix.Getxattr(pathOf(root), NextStep, value)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return err
		}
		step, ok := Decode(string(value[:size]))
		if !ok {
			return nil
		}
		_ = step.take(root) // it fails if a program has changed the path again, which raised events too
	}
}

func pathOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// within calls use with a file that is surely on root's mount. Anywhere else, a step would be real.
func within(root int, name string, use func(fd int) error) error {
	fd, err := unix.Openat2(root, name, &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	if err != nil {
		return err
	}
	return errors.Join(use(fd), unix.Close(fd))
}

func (s Step) take(root int) error {
	now, omit := unix.Timespec{Nsec: unix.UTIME_NOW}, unix.Timespec{Nsec: unix.UTIME_OMIT}
	switch s.Action {
	case Look:
		return within(root, s.Path, func(int) error { return nil })
	case Touch:
		return within(root, s.Path, func(fd int) error {
			return unix.UtimesNanoAt(fd, "", []unix.Timespec{now, now}, unix.AT_EMPTY_PATH)
		})
	case Write:
		return within(root, s.Path, func(fd int) error {
			// Setting only the modification time counts as a write.
			return errors.Join(unix.UtimesNanoAt(fd, "", []unix.Timespec{omit, now}, unix.AT_EMPTY_PATH), closeAfterWriting(fd))
		})
	}
	return within(root, path.Dir(s.Path), func(dir int) error {
		switch name := path.Base(s.Path); s.Action {
		case CreateFile:
			return unix.Mknodat(dir, name, unix.S_IFREG, 0)
		case CreateDir:
			return unix.Mkdirat(dir, name, 0)
		case RemoveFile:
			return unix.Unlinkat(dir, name, 0)
		case RemoveDir:
			return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR)
		case Move:
			return within(root, path.Dir(s.To), func(to int) error { return unix.Renameat(dir, name, to, path.Base(s.To)) })
		}
		return errors.ErrUnsupported
	})
}

func closeAfterWriting(file int) error {
	var st unix.Statx_t
	if err := unix.Statx(file, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &st); err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return err
	}
	fd, err := unix.Open(pathOf(file), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return unix.Close(fd)
}
