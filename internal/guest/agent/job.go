package agent

import (
	"errors"
	"io/fs"
	"log"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// job is a command with its descendants, and the tail of its output.
type job struct {
	id, cgroup string
	stdin      *os.File // nil unless the job takes input
	terminal   *os.File // the job's end of its terminal, if any; kept open so that our end does not read EOF
	number     int64    // counts the jobs of this boot, from 1
	login      bool     // see proto.Start
	process    bool     // see proto.Process

	writing   sync.Mutex // orders writes to stdin, and guards lastToken
	lastToken uint64

	mu         sync.Mutex // guards the fields below
	state      proto.Job
	output     [2]tail
	exited     bool                // the command has exited, though some output may not be collected yet
	lossless   bool                // the job waits for its primary reader rather than drop output
	pacedUntil time.Time           // until then, the job also waits for a reader that is not the primary one
	taken      [2]int64            // for each stream, how much the reader that the job waits for has received
	joined     map[uint64][2]int64 // the same for each reader that has joined it
	note       []byte
	changed    chan struct{} // closed and replaced whenever the fields above change
}

// broadcast wakes every call of await. The caller holds mu.
func (j *job) broadcast() {
	close(j.changed)
	j.changed = make(chan struct{})
}

// await returns when ready is true or expired fires. The caller holds mu, which is released while
// waiting.
func (j *job) await(expired <-chan time.Time, ready func() bool) {
	for !ready() {
		changed := j.changed
		j.mu.Unlock()
		select {
		case <-changed:
			j.mu.Lock()
		case <-expired:
			j.mu.Lock()
			return
		}
	}
}

// run collects the job's output and exit status. The job is done once its command has exited and
// everything written up to then is collected. It does not wait for the pipes to close, because a
// background process may keep them open for ever.
func (j *job) run(exit <-chan syscall.WaitStatus, pipes []*os.File) {
	var caughtUp sync.WaitGroup
	for stream, pipe := range pipes {
		caughtUp.Add(1)
		go j.collect(stream, pipe, sync.OnceFunc(caughtUp.Done))
	}
	status := <-exit
	// The kernel may have killed a child rather than the command, so ask the cgroup.
	outOfMemory := kernelNumber(j.cgroup+"/memory.events", "oom_kill ") > 0
	j.mu.Lock()
	j.exited = true
	j.mu.Unlock()
	for _, pipe := range pipes {
		_ = pipe.SetReadDeadline(time.Unix(1, 0)) // fails if collect has finished
	}
	caughtUp.Wait()
	closeAll([]*os.File{j.stdin, j.terminal})

	j.mu.Lock()
	defer j.mu.Unlock()
	j.state.Done, j.state.ExitCode, j.state.OutOfMemory = true, status.ExitStatus(), outOfMemory
	if j.state.Signaled, j.note = status.Signaled(), nil; j.state.Signaled {
		j.state.ExitCode = 128 + int(status.Signal())
	}
	j.broadcast()
}

// collect copies a pipe into the job's output. An expired deadline on the pipe
// tells it that the command has exited.
func (j *job) collect(stream int, pipe *os.File, caughtUp func()) {
	defer pipe.Close()
	defer caughtUp()
	buf := make([]byte, 32<<10)
	exited, owed := false, 0
	for {
		n, err := pipe.Read(buf)
		j.add(stream, buf[:n])
		owed -= n
		if errors.Is(err, os.ErrDeadlineExceeded) && j.terminal != nil {
			drainTerminal(pipe, buf, func(data []byte) { j.add(stream, data) })
		} else if errors.Is(err, os.ErrDeadlineExceeded) {
			exited, owed = true, unread(pipe)
			err = pipe.SetReadDeadline(time.Time{})
		}
		if err != nil {
			return
		}
		if exited && owed <= 0 {
			caughtUp()
		}
	}
}

// unread returns the number of bytes that wait in a pipe.
func unread(pipe *os.File) (n int) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ) })
	}
	return n
}

func (j *job) add(stream int, data []byte) {
	if len(data) == 0 {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	out := &j.output[stream]
	fits := func() bool { return out.end+int64(len(data))-j.taken[stream] <= proto.OutputBuffer }
	j.await(nil, func() bool {
		return (!j.lossless || fits()) && j.joinedHave(stream, out.end+int64(len(data))-proto.OutputBuffer)
	})
	if !fits() && time.Now().Before(j.pacedUntil) {
		j.await(time.After(time.Until(j.pacedUntil)), fits)
	}
	if j.login && !j.lossless {
		out.end += int64(len(data)) // its only reader has gone
	} else {
		out.write(data)
	}
	j.state.StdoutBytes, j.state.StderrBytes = j.output[0].end, j.output[1].end
	j.broadcast()
}

// enforceTimeout kills the job once it has run for limit, not counting frozen time.
func (j *job) enforceTimeout(limit time.Duration, f *freezer) {
	start := f.runningTime()
	for left := limit; left > 0; left = limit - (f.runningTime() - start) {
		if j.wait(left).Done {
			return
		}
	}
	j.mu.Lock()
	j.state.TimedOut = !j.exited
	expired := j.state.TimedOut
	j.mu.Unlock()
	if expired {
		if err := j.signal(unix.SIGKILL); err != nil {
			log.Print("kill a job that timed out: ", err)
		}
	}
}

func (j *job) wait(maxWait time.Duration) proto.Job {
	j.mu.Lock()
	defer j.mu.Unlock()
	if maxWait > 0 {
		j.await(time.After(maxWait), func() bool { return j.state.Done })
	}
	return j.state
}

func (j *job) read(r proto.Read) (proto.Output, []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if r.Primary || r.Pace > 0 && !j.lossless {
		j.taken, j.pacedUntil = r.Offsets, time.Now().Add(r.Pace)
		j.broadcast()
	} else if _, joined := j.joined[r.Reader]; joined {
		j.joined[r.Reader] = r.Offsets
		j.broadcast()
	}
	j.await(time.After(r.MaxWait), func() bool {
		return j.state.Done || j.output[0].end > r.Offsets[0] || j.output[1].end > r.Offsets[1]
	})
	out := proto.Output{Job: j.state, End: j.state.Done}
	var data []byte
	for stream := range j.output {
		before := len(data)
		data, out.Offsets[stream] = j.output[stream].appendFrom(data, r.Offsets[stream], proto.MaxChunk)
		out.Sizes[stream] = len(data) - before
		out.End = out.End && out.Offsets[stream]+int64(out.Sizes[stream]) >= j.output[stream].end
	}
	return out, data
}

func (j *job) write(w proto.Write, data []byte) error {
	j.writing.Lock()
	defer j.writing.Unlock()
	if w.Token == j.lastToken {
		return nil
	}
	if w.Close && j.terminal != nil {
		const ctrlD = 4
		data, w.Close = append(data, ctrlD), false
	}
	if len(data) > 0 {
		if _, err := j.stdin.Write(data); err != nil {
			return proto.Errorf(proto.CodeStdinClosed, "the stdin of job %s is closed", j.id)
		}
	}
	j.lastToken = w.Token
	if w.Close {
		j.closeStdin()
	}
	return nil
}

func (j *job) closeStdin() { closeAll([]*os.File{j.stdin}) }

func (j *job) signal(signal unix.Signal) error {
	var err error
	if signal == unix.SIGKILL {
		err = writeSetting(j.cgroup+"/cgroup.kill", "1")
	} else if state := j.wait(0); !state.Done {
		err = unix.Kill(-state.PID, signal)
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return nil
	}
	return err
}

func (j *job) release() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.lossless {
		j.lossless = false
		if j.terminal == nil && !j.process || j.login {
			j.closeStdin()
		}
		if j.login {
			j.output[0].ring, j.output[1].ring = nil, nil
		}
		j.broadcast()
	}
}

// forgettable reports whether the job may be forgotten, and how much memory that would free.
func (j *job) forgettable() (size int, finished bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.state.Done || j.lossless || len(j.joined) > 0 {
		return 0, false
	}
	return len(j.output[0].ring) + len(j.output[1].ring), true
}
