package fileworker

import (
	"errors"
	"fmt"
	"math"
	"unsafe"

	"golang.org/x/sys/unix"
)

// User is who a call runs as.
type User struct {
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups,omitempty"`
}

// become gives the calling thread the rights of u and no others, until restore is called. With
// mayChown it can also reach any file, and change its owner.
//
// Between calls the worker is root's, so tools such as usermod find no process of the user. Root
// stays the thread's saved user, which keeps the user's jobs from tracing it.
//
// Go's own functions for this would interrupt every thread.
func (u User) become(mayChown bool) (restore func() error, err error) {
	_, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(u.Groups)), uintptr(unsafe.Pointer(unsafe.SliceData(u.Groups))), 0)
	err = errors.Join(errorOf(errno), setIDs(unix.SYS_SETRESGID, u.GID, u.GID), setIDs(unix.SYS_SETRESUID, u.UID, 0))
	if err == nil && mayChown && u.UID != 0 {
		err = useCapabilities(1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_READ_SEARCH)
	}
	if err != nil {
		return nil, fmt.Errorf("become user %d: %w", u.UID, err)
	}
	return func() error { return setIDs(unix.SYS_SETRESUID, 0, 0) }, nil
}

// createAs leaves the calling thread root's rights, but makes u the owner of the files that it creates,
// until restore is called.
func (u User) createAs() (restore func() error, err error) {
	asRoot, err := User{GID: u.GID}.become(false)
	if err != nil {
		return nil, err
	}
	// The first call takes away the rights over files.
	if err := errors.Join(unix.Setfsuid(int(u.UID)), useCapabilities(math.MaxUint64)); err != nil {
		return nil, fmt.Errorf("act for user %d: %w", u.UID, err)
	}
	return func() error { return errors.Join(unix.Setfsuid(0), asRoot()) }, nil
}

// useCapabilities makes those effective that are in a mask, and that the thread may have.
func useCapabilities(mask uint64) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	sets[0].Effective, sets[1].Effective = sets[0].Permitted&uint32(mask), sets[1].Permitted&uint32(mask>>32)
	return unix.Capset(&header, &sets[0])
}

// setIDs sets the thread's real and effective ID to id.
func setIDs(call uintptr, id, saved uint32) error {
	_, _, errno := unix.RawSyscall(call, uintptr(id), uintptr(id), uintptr(saved))
	return errorOf(errno)
}

func errorOf(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
