package guestagent

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guestproto"
)

const (
	// keptOutput bounds the output that is remembered of finished jobs.
	keptOutput = 16 << 20

	// termGrace is the time between SIGTERM and SIGKILL when a sandbox stops.
	termGrace = 2 * time.Second
)

type jobTable struct {
	reaper  *reaper
	freezer *freezer

	starting sync.Mutex // makes a repeated start find the first

	mu   sync.Mutex
	jobs []*job // oldest first
}

func (t *jobTable) all() []*job {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.jobs)
}

func (t *jobTable) find(id string) *job {
	for _, j := range t.all() {
		if j.id == id {
			return j
		}
	}
	return nil
}

func (t *jobTable) list() []guestproto.Job {
	var list []guestproto.Job
	for _, j := range t.all() {
		list = append(list, j.wait(0))
	}
	return list
}

func (t *jobTable) start(s guestproto.Start) (guestproto.Job, error) {
	t.starting.Lock()
	defer t.starting.Unlock()
	if j := t.find(s.ID); j != nil {
		return j.wait(0), nil
	}
	if !t.makeRoom() {
		return guestproto.Job{}, failure(guestproto.CodeTooManyJobs,
			"%d jobs are running; wait for one or kill it", guestproto.MaxJobs)
	}
	j, err := t.launch(s)
	if err != nil {
		return guestproto.Job{}, err
	}
	t.mu.Lock()
	t.jobs = append(t.jobs, j)
	t.mu.Unlock()
	return j.wait(0), nil
}

// makeRoom forgets the oldest finished jobs that no reader holds, as far as
// the bounds demand, and reports whether another job fits.
func (t *jobTable) makeRoom() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	count, size := len(t.jobs), 0
	for _, j := range t.jobs {
		n, _ := j.remains()
		size += n
	}
	t.jobs = slices.DeleteFunc(t.jobs, func(j *job) bool {
		n, finished := j.remains()
		if !finished || count < guestproto.MaxJobs && size <= keptOutput {
			return false
		}
		count, size = count-1, size-n
		_ = os.Remove(j.cgroup) // stays while a descendant lives
		return true
	})
	return count < guestproto.MaxJobs
}

func (t *jobTable) launch(s guestproto.Start) (_ *job, err error) {
	path, err := findCommand(s)
	if err != nil {
		return nil, err
	}
	j := &job{id: s.ID, cgroup: filepath.Join(jobsCgroup, s.ID), held: s.Hold, changed: make(chan struct{})}
	if err := os.Mkdir(j.cgroup, 0o755); err != nil {
		return nil, err
	}
	var ours, theirs [3]*os.File // the ends of stdin, stdout and stderr
	defer func() {
		closeAll(theirs[:])
		if err != nil {
			closeAll(ours[:])
			_ = os.Remove(j.cgroup)
		}
	}()
	if s.Stdin {
		theirs[0], ours[0], err = os.Pipe()
	} else {
		theirs[0], err = os.Open(os.DevNull)
	}
	for i := 1; i < 3 && err == nil; i++ {
		ours[i], theirs[i], err = os.Pipe()
	}
	if err != nil {
		return nil, err
	}
	cgroup, err := os.Open(j.cgroup)
	if err != nil {
		return nil, err
	}
	defer cgroup.Close()

	var pid int
	var exit <-chan syscall.WaitStatus
	t.freezer.whileThawed(func() {
		pid, exit, err = t.reaper.spawn(path, s.Argv, &syscall.ProcAttr{
			Dir:   s.Dir,
			Env:   s.Env,
			Files: []uintptr{theirs[0].Fd(), theirs[1].Fd(), theirs[2].Fd()},
			Sys:   &syscall.SysProcAttr{Setsid: true, UseCgroupFD: true, CgroupFD: int(cgroup.Fd())},
		})
	})
	if err != nil {
		return nil, failure(guestproto.CodeCannotRun, "cannot run %q: %v", s.Argv[0], err)
	}
	j.stdin = ours[0]
	j.state = guestproto.Job{ID: s.ID, Command: summarize(s.Argv), PID: pid, Started: time.Now(), Service: s.Service}
	go j.run(exit, [2]*os.File{ours[1], ours[2]})
	if s.Timeout > 0 {
		go j.enforce(s.Timeout, t.freezer)
	}
	return j, nil
}

// endAll asks the jobs to end, and then ends whatever remains of them.
func (t *jobTable) endAll() error {
	for _, j := range t.all() {
		j.release()
		_ = j.signal(unix.SIGTERM) // SIGKILL follows
	}
	const events, empty = jobsCgroup + "/cgroup.events", "populated 0"
	if awaitLine(events, empty, termGrace) == nil {
		return nil
	}
	if err := writeSetting(jobsCgroup+"/cgroup.kill", "1"); err != nil {
		return err
	}
	return awaitLine(events, empty, settleWait)
}

// findCommand resolves a job's command as a shell in its directory would.
func findCommand(s guestproto.Start) (string, error) {
	if len(s.Argv) == 0 {
		return "", failure(guestproto.CodeNoCommand, "no command was given")
	}
	if info, err := os.Stat(s.Dir); err != nil || !info.IsDir() {
		return "", failure(guestproto.CodeCannotRun, "%q is not a directory in the sandbox", s.Dir)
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
		return "", failure(guestproto.CodeNoCommand, "%q does not exist in the sandbox", name)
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
	return "", failure(guestproto.CodeNoCommand, "%q is not on the sandbox's PATH", name)
}

func summarize(argv []string) string {
	text := strings.Join(argv, " ")
	if len(text) > guestproto.MaxSummary {
		text = strings.ToValidUTF8(text[:guestproto.MaxSummary-3], "") + "..."
	}
	return text
}

func closeAll(files []*os.File) {
	for _, f := range files {
		if f != nil {
			_ = f.Close()
		}
	}
}
