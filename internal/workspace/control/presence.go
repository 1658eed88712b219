package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// presence is a file that says that a workspace has a holder on this host, whether or not
// the holder's socket works. The holder keeps it locked. It is in the state directory, but
// not beside the sockets, so that it is still there if someone deletes those.
type presence struct {
	Socket string `json:"socket"` // its name within socketDir
	PID    int    `json:"pid"`
	// Survivor is Hooks.Survivor. While that process lives, a dead holder will have a successor.
	Survivor     int    `json:"survivor,omitempty"`
	SurvivorMark string `json:"survivor_mark,omitempty"` // its processMark
}

func presencePath(stateDir, socketPrefix string) string {
	return filepath.Join(stateDir, "holders", strings.TrimSuffix(socketPrefix, "-"))
}

// processMark returns a string that differs between any two processes with the same ID.
// It is empty if the process has ended.
func processMark(pid int) string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// These are counted from the end of the process's name, which may contain spaces.
	const state, startTime = 0, 19
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= startTime || fields[state] == "Z" {
		return ""
	}
	return strings.TrimSpace(string(boot)) + " " + fields[startTime]
}

// writePresence replaces the presence of any earlier holder, and returns the locked file.
func writePresence(path, socket string, survivor int) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	f, err := os.CreateTemp(filepath.Dir(path), "new")
	if err != nil {
		return nil, err
	}
	// On a full disk the file stays empty, and its lock alone shows that there is a holder.
	_ = json.NewEncoder(f).Encode(presence{filepath.Base(socket), os.Getpid(), survivor, processMark(survivor)})
	err = unix.Flock(int(f.Fd()), unix.LOCK_EX)
	if err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close(), os.Remove(f.Name()))
	}
	return f, nil
}

// removePresence removes the file at path. It does nothing if ours has been closed, or if
// a writer that took over has replaced the file.
func removePresence(path string, ours *os.File) {
	mine, _ := ours.Stat()
	if there, _ := os.Stat(path); os.SameFile(mine, there) {
		_ = os.Remove(path) // one that stays counts only while its survivor lives
	}
}

// readPresence returns nil if there is no holder, or if it has gone for good.
// Otherwise running says whether its own process is still there.
func readPresence(path string) (p *presence, running bool, err error) {
	f, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	defer f.Close()
	text, err := io.ReadAll(f)
	if err != nil {
		return nil, false, err
	}
	p = &presence{}
	_ = json.Unmarshal(text, p) // a full disk or a loss of power may have left it empty
	err = unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB)
	switch {
	case errors.Is(err, unix.EWOULDBLOCK):
		return p, true, nil
	case err != nil:
		return nil, false, err
	case p.SurvivorMark != "" && p.SurvivorMark == processMark(p.Survivor):
		return p, false, nil
	}
	return nil, false, nil
}
