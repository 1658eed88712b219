package fakevm

import (
	"errors"
	"slices"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/guest/proto"
)

// termGrace is the time between SIGTERM and SIGKILL when a sandbox stops.
const termGrace = 2 * time.Second

// callJob serves the calls whose names start with "job.".
func (m *Machine) callJob(c *call) error {
	if c.Op == proto.OpList {
		var list []proto.ListedJob
		for _, j := range m.Jobs {
			list = append(list, j.ListedJob)
		}
		c.result = list
		return nil
	}
	id := argsOf[struct{ ID string }](c.Body).ID
	known := func(j *job) bool { return j.ID == id }
	if (c.Op == proto.OpStart || c.Op == proto.OpSpawn) && !slices.ContainsFunc(m.Jobs, known) {
		if err := m.step(func() error { return m.startJob(argsOf[proto.Start](c.Body)) }); err != nil {
			return err
		}
	}
	i := slices.IndexFunc(m.Jobs, known)
	if i < 0 {
		return proto.Errorf(proto.CodeNoJob, "there is no job %q", id)
	}
	j := m.Jobs[i]
	switch c.Op {
	case proto.OpStart, proto.OpSpawn:
		c.result = j.Job
	case proto.OpNote:
		if c.result = j.Job; j.Process != nil {
			c.out = j.Process.Note
		}
	case proto.OpJoin:
		if j.Joined == nil {
			j.Joined = map[uint64][2]int64{}
		}
		c.result, j.Joined[argsOf[proto.Reader](c.Body).Reader] = j.Job, [2]int64{j.StdoutBytes, j.StderrBytes}
	case proto.OpLeave:
		delete(j.Joined, argsOf[proto.Reader](c.Body).Reader)
	case proto.OpWait:
		_ = m.await(max(0, argsOf[proto.Wait](c.Body).MaxWait), func() bool { return j.Done })
		c.result = j.Job
	case proto.OpRead:
		c.result, c.out = m.readOutput(j, argsOf[proto.Read](c.Body))
	case proto.OpWrite:
		return j.writeStdin(argsOf[proto.Write](c.Body), c.data)
	case proto.OpSignal:
		j.signal(syscall.Signal(argsOf[proto.Signal](c.Body).Signal))
	case proto.OpRelease:
		j.release()
	case proto.OpResize:
		if !j.Terminal {
			return proto.Errorf(proto.CodeNoTerminal, "job %s has no terminal; start it with one", id)
		}
		j.Size = argsOf[proto.Resize](c.Body).Size
	default:
		return proto.UnknownCall(string(c.Op))
	}
	return nil
}

func (m *Machine) startJob(s proto.Start) (err error) {
	if s.Process != nil {
		s.Dir = proto.FromHome(m.homeOf(s.User), s.Dir)
	}
	j := &job{Process: s.Process, Dir: s.Dir, Vars: map[string]string{}, Stdin: s.Input, StdinOpen: s.Stdin || s.Terminal != nil, Lossless: s.Lossless}
	if j.User, err = m.lookupUser(s.User); err != nil {
		return err
	}
	if s.WorkDir != nil {
		_ = m.mkdirAll(s.WorkDir.Path, 0o755) // the next check reports a failure
	}
	if dir, err := m.stat(s.Dir); err != nil || !isDir(dir.Mode) {
		return proto.Errorf(proto.CodeCannotRun, "%q is not a directory in the sandbox", s.Dir)
	}
	if j.Todo, err = parseArgv(s.Argv); err != nil {
		return err
	}
	// A repeat of this call may have overtaken it while it waited for a mount.
	if slices.ContainsFunc(m.Jobs, func(other *job) bool { return other.ID == s.ID }) {
		return nil
	}
	if len(m.Jobs) == proto.MaxJobs {
		i := slices.IndexFunc(m.Jobs, func(j *job) bool { return j.Done && !j.Lossless })
		if i < 0 {
			return proto.Errorf(proto.CodeTooManyJobs, "%d jobs are running; wait for one or kill it", proto.MaxJobs)
		}
		m.Jobs = slices.Delete(m.Jobs, i, i+1)
	}
	for _, setting := range s.Env {
		name, value, _ := strings.Cut(setting, "=")
		j.Vars[name] = value
	}
	if s.Timeout > 0 {
		j.Deadline = m.runningTime() + s.Timeout
	}
	if s.Terminal != nil {
		j.Size = *s.Terminal
	}
	m.Started++
	j.Number = m.Started
	j.Job = proto.Job{ID: s.ID, Command: s.Summary, PID: 100 + int(j.Number), Started: time.Now(), Service: s.Service, Terminal: s.Terminal != nil}
	m.Jobs = append(m.Jobs, j)
	go m.run(j)
	return nil
}

func (m *Machine) readOutput(j *job, r proto.Read) (out proto.Output, data []byte) {
	if r.Primary || r.Pace > 0 && !j.Lossless {
		j.Taken, j.pacedUntil = r.Offsets, time.Now().Add(r.Pace)
		m.changed.Broadcast()
	} else if _, joined := j.Joined[r.Reader]; joined {
		j.Joined[r.Reader] = r.Offsets
		m.changed.Broadcast()
	}
	_ = m.await(max(0, r.MaxWait), func() bool { return j.Done || j.StdoutBytes > r.Offsets[stdout] || j.StderrBytes > r.Offsets[stderr] })
	out.Job, out.End = j.Job, j.Done
	for stream, t := range j.Output {
		offset := max(r.Offsets[stream], t.Start)
		rest := t.Data[min(offset, t.end())-t.Start:]
		size := min(len(rest), proto.MaxChunk)
		data = append(data, rest[:size]...)
		out.Offsets[stream], out.Sizes[stream], out.End = offset, size, out.End && size == len(rest)
	}
	return out, data
}

// writeStdin treats a terminal's input as a pipe's: it is not echoed, and Close ends it.
func (j *job) writeStdin(w proto.Write, data []byte) error {
	if w.Token == j.LastToken {
		return nil
	}
	if len(data) > 0 && !j.StdinOpen {
		return proto.Errorf(proto.CodeStdinClosed, "the stdin of job %s is closed", j.ID)
	}
	j.Stdin, j.StdinOpen, j.LastToken = append(j.Stdin, data...), j.StdinOpen && !w.Close, w.Token
	return nil
}

func (m *Machine) runningJobs() (n int) {
	for _, j := range m.Jobs {
		if !j.Done {
			n++
		}
	}
	return n
}

func (m *Machine) endJobs() error {
	end := func(signal syscall.Signal, limit time.Duration) error {
		for _, j := range m.Jobs {
			j.release()
			j.Joined = nil
			j.signal(signal)
		}
		m.changed.Broadcast()
		return m.await(limit, func() bool { return m.runningJobs() == 0 })
	}
	if err := end(syscall.SIGTERM, termGrace); !errors.Is(err, errTimedOut) {
		return err
	}
	return end(syscall.SIGKILL, settleWait)
}
