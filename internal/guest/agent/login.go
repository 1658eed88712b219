package agent

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// findLogin is findCommand for any job. It gives a login its directory and its program.
func findLogin(s *proto.Start, user account) (path string, err error) {
	if !s.Login || len(s.Argv) == 0 {
		return findCommand(*s)
	}
	if home, err := os.Stat(user.home); err == nil && home.IsDir() {
		s.Dir = user.home
	}
	switch s.Argv[0] {
	case proto.SFTPServer:
		return "/proc/self/exe", nil
	case proto.LoginShell:
		if _, err := os.Stat(user.shell); err == nil {
			s.Argv = slices.Concat([]string{user.shell}, s.Argv[1:])
		}
	}
	return findCommand(*s)
}

// abandon drops the readers that a pause or a dead daemon has cut off before they could hang up.
func (j *job) abandon() {
	j.mu.Lock()
	attached := j.lossless
	j.mu.Unlock()
	if j.login && attached {
		_ = j.signal(unix.SIGHUP) // root may signal any process
	}
	j.releaseAll()
}
