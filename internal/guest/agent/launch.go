package agent

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// launch starts a job's command. The caller holds starting.
func (t *jobTable) launch(s proto.Start) (_ *job, err error) {
	user, err := lookupUser(s.User)
	if err != nil {
		return nil, err
	}
	makeWorkDir(s.WorkDir)
	if s.Process != nil {
		s.Dir = proto.FromHome(user.home, s.Dir)
	}
	path, err := findLogin(&s, user)
	if err != nil {
		return nil, err
	}
	j := &job{id: s.ID, cgroup: filepath.Join(jobsCgroup, s.ID), login: s.Login, lossless: s.Lossless, changed: make(chan struct{})}
	if s.Process != nil {
		j.process, j.note = true, s.Process.Note
	}
	if err := t.limits.makeCgroup(j.cgroup); err != nil {
		return nil, err
	}
	var io stdio
	defer func() {
		closeAll(io.theirs[:])
		if err != nil {
			closeAll(append(io.output, io.input, io.terminal))
			_ = os.Remove(j.cgroup)
		}
	}()
	if s.Terminal != nil {
		err = io.openTerminal(*s.Terminal, user)
	} else {
		err = io.openPipes(s, user)
	}
	if err != nil {
		return nil, err
	}
	cgroup, err := os.Open(j.cgroup)
	if err != nil {
		return nil, err
	}
	defer cgroup.Close()

	j.stdin, j.terminal = io.input, io.terminal
	attr := &syscall.ProcAttr{Dir: s.Dir, Env: withAccount(s.Env, user), Sys: &syscall.SysProcAttr{
		Setsid: true, Setctty: j.terminal != nil, Credential: &user.Credential, UseCgroupFD: true, CgroupFD: int(cgroup.Fd()),
	}}
	for _, file := range io.theirs {
		attr.Files = append(attr.Files, cmp.Or(file, io.terminal).Fd())
	}
	var pid int
	var exit <-chan syscall.WaitStatus
	t.freezer.whileThawed(func() { pid, exit, err = t.reaper.spawn(path, s.Argv, attr) })
	if errors.Is(err, unix.EAGAIN) {
		return nil, proto.Errorf(proto.CodeTooManyJobs, "the sandbox has as many processes as its memory allows; kill a job")
	} else if err != nil {
		return nil, proto.Errorf(proto.CodeCannotRun, "cannot run %q as user %d in %q: %v", s.Argv[0], user.Uid, s.Dir, err)
	}
	j.state = proto.Job{ID: s.ID, Command: s.Summary, PID: pid, Started: time.Now(), Service: s.Service, Terminal: j.terminal != nil}
	go j.run(exit, io.output)
	if s.Timeout > 0 {
		go j.enforceTimeout(s.Timeout, t.freezer)
	}
	return j, nil
}

// stdio is the pipes or the terminal between the agent and a command.
type stdio struct {
	input    *os.File
	output   []*os.File
	theirs   [3]*os.File // the command's ends; nil if it gets the terminal instead
	terminal *os.File
}

func (io *stdio) openPipes(s proto.Start, user account) (err error) {
	// A process can open /dev/stdout only if its user owns the pipe.
	pipe := func() (r, w *os.File, err error) {
		if r, w, err = os.Pipe(); err == nil && user.Uid != 0 {
			err = r.Chown(int(user.Uid), int(user.Gid))
		}
		return r, w, err
	}
	for stream := 1; stream < len(io.theirs); stream++ {
		var ours *os.File
		ours, io.theirs[stream], err = pipe()
		io.output = append(io.output, ours)
		if err != nil {
			return err
		}
	}
	if !s.Stdin && len(s.Input) == 0 {
		io.theirs[0], err = os.Open(os.DevNull)
		return err
	}
	if io.theirs[0], io.input, err = pipe(); err != nil || len(s.Input) == 0 {
		return err
	}
	// Make the pipe large enough for the whole input, so that none is lost if the caller goes away.
	const usual = 64 << 10
	if _, err := unix.FcntlInt(io.theirs[0].Fd(), unix.F_SETPIPE_SZ, max(usual, len(s.Input))); err != nil {
		return os.NewSyscallError("make room for the input", err)
	}
	if _, err := io.input.Write(s.Input); err != nil || s.Stdin {
		return err
	}
	return io.input.Close()
}

// withAccount adds the variables that describe a user, unless they are set.
func withAccount(env []string, user account) []string {
	name := cmp.Or(user.name, strconv.Itoa(int(user.Uid)))
	for _, setting := range [][2]string{{"HOME=", cmp.Or(user.home, "/")}, {"SHELL=", user.shell}, {"USER=", name}, {"LOGNAME=", name}} {
		if !slices.ContainsFunc(env, func(entry string) bool { return strings.HasPrefix(entry, setting[0]) }) {
			env = append(env, setting[0]+setting[1])
		}
	}
	return env
}

// makeWorkDir creates dir if it is missing. findCommand reports any failure.
func makeWorkDir(dir *proto.WorkDir) {
	if dir == nil {
		return
	}
	if _, err := os.Lstat(dir.Path); errors.Is(err, fs.ErrNotExist) && os.MkdirAll(dir.Path, 0o755) == nil {
		_ = os.Lchown(dir.Path, int(dir.Owner.UID), int(dir.Owner.GID))
	}
}

// findCommand resolves a job's command as a shell in its directory would.
func findCommand(s proto.Start) (string, error) {
	if len(s.Argv) == 0 {
		return "", proto.Errorf(proto.CodeNoCommand, "no command was given")
	}
	if info, err := os.Stat(s.Dir); err != nil || !info.IsDir() {
		return "", proto.Errorf(proto.CodeCannotRun, "%q is not a directory in the sandbox", s.Dir)
	}
	resolve := func(path string) string {
		if filepath.IsAbs(path) {
			return path
		}
		return s.Dir + "/" + path
	}
	name := s.Argv[0]
	if strings.Contains(name, "/") {
		if _, err := os.Stat(resolve(name)); !errors.Is(err, fs.ErrNotExist) {
			return name, nil
		}
		return "", proto.Errorf(proto.CodeNoCommand, "%q does not exist in the sandbox", name)
	}
	var search string
	for _, entry := range s.Env {
		if value, ok := strings.CutPrefix(entry, "PATH="); ok {
			search = value
		}
	}
	for _, dir := range filepath.SplitList(search) {
		path := resolve(filepath.Join(dir, name))
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return path, nil
		}
	}
	return "", proto.Errorf(proto.CodeNoCommand, "%q is not on the sandbox's PATH", name)
}
