package sshserver

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

const (
	// maxEnv bounds the bytes of the variables that a caller sets in one session.
	maxEnv = 64 << 10

	// maxSignals bounds the signals that wait for a guest.
	maxSignals = 16

	// statusFailed is the exit status that ssh has for its own failures.
	statusFailed = 255
)

// session joins one channel to a job.
type session struct {
	*connection
	channel ssh.Channel
	jobs    sandbox.Jobs
	helpers sync.WaitGroup

	// The requests before the start fill these in.
	login    model.Login
	envSize  int
	refusals []string // to be shown on stderr, once each
	begun    bool

	err error // why the job could not be run to its end; set by run

	stdoutClosed atomic.Bool // by the caller

	// These wait for the job. Only the newest size matters.
	sizes   chan model.TerminalSize
	signals chan syscall.Signal
}

// serveSession returns why its job failed to run, once the channel is closed.
func (c *connection) serveSession(ctx context.Context, offer ssh.NewChannel) error {
	channel, requests, err := offer.Accept()
	if err != nil {
		return nil
	}
	s := &session{
		connection: c, channel: channel, jobs: c.manager.Jobs(c.Sandbox),
		sizes: make(chan model.TerminalSize, 1), signals: make(chan syscall.Signal, maxSignals),
		login: model.Login{User: c.user(), Env: map[string]string{}},
	}
	ctx, hangUp := context.WithCancel(ctx)
	// No request waits for the guest, because that would hold up all the connection's channels.
	for r := range requests {
		begun := s.begun
		_ = r.Reply(s.handle(r), nil)
		if s.begun && !begun {
			s.helpers.Go(func() { s.run(ctx) })
		}
	}
	hangUp()
	s.helpers.Wait()
	return s.err
}

// handle reports whether a request is granted.
func (s *session) handle(r *ssh.Request) bool {
	var text struct{ Value string }
	switch r.Type {
	case "window-change":
		var w struct{ Cols, Rows, Width, Height uint32 }
		if ssh.Unmarshal(r.Payload, &w) != nil || s.login.Terminal == nil {
			return false
		}
		select {
		case <-s.sizes:
		default:
		}
		s.sizes <- *terminalSize(w.Rows, w.Cols)
		return true
	case "signal":
		return ssh.Unmarshal(r.Payload, &text) == nil && s.signal(unix.SignalNum("SIG"+text.Value))
	case "eow@openssh.com":
		s.stdoutClosed.Store(true)
		return true
	}
	if s.begun {
		return false
	}
	switch r.Type {
	case "env":
		var v struct{ Name, Value string }
		return ssh.Unmarshal(r.Payload, &v) == nil && s.setEnv(v.Name, v.Value)
	case "pty-req":
		var p struct {
			Term                      string
			Cols, Rows, Width, Height uint32
			Modes                     string
		}
		if ssh.Unmarshal(r.Payload, &p) != nil || p.Term != "" && !s.setEnv("TERM", p.Term) {
			return false
		}
		s.login.Terminal = terminalSize(p.Rows, p.Cols)
		return true
	case "shell":
		s.begun = true
	case "exec":
		s.begun = ssh.Unmarshal(r.Payload, &text) == nil
		s.login.Command = text.Value
	case "subsystem":
		if s.begun = ssh.Unmarshal(r.Payload, &text) == nil && text.Value == "sftp"; s.begun {
			s.login.SFTP, s.login.Terminal = true, nil
		} else {
			_ = s.refuse(fmt.Sprintf("the subsystem %.64q", text.Value)) // the caller names it
		}
	default:
		if feature := unsupported[r.Type]; feature != "" {
			if refusal := s.refuse(feature).Error(); !slices.Contains(s.refusals, refusal) {
				s.refusals = append(s.refusals, refusal)
			}
		}
	}
	return s.begun
}

func terminalSize(rows, cols uint32) *model.TerminalSize {
	return &model.TerminalSize{Rows: int(min(rows, math.MaxUint16)), Cols: int(min(cols, math.MaxUint16))}
}

func (s *session) setEnv(name, value string) bool {
	size := s.envSize + len(name) + len(value)
	if size > maxEnv || name == "" || strings.Contains(name, "=") || strings.Contains(name+value, "\x00") {
		return false
	}
	s.login.Env[name], s.envSize = value, size
	return true
}

// run runs the job, reports how it ended, and closes the channel.
func (s *session) run(ctx context.Context) {
	defer s.channel.Close()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	for _, refusal := range s.refusals {
		s.say(refusal)
	}
	var job *model.Job
	s.err = s.jobs.Login(ctx, s.login, func(e model.Event) error {
		if e.Job == nil {
			return s.write(e)
		}
		if job == nil {
			s.audit(e.Job.ID, nil)
			s.helpers.Go(func() {
				if err := s.passInput(ctx, e.Job.ID); err != nil {
					end(err) // the job must not go on with a part of its input
				}
			})
			s.helpers.Go(func() { s.passControls(ctx, e.Job.ID) })
		}
		job = e.Job
		return nil
	})
	if s.err != nil {
		s.err = cmp.Or(context.Cause(ctx), s.err)
	}
	if job == nil {
		s.audit("", s.err)
	}
	status := statusFailed
	if s.err != nil {
		s.say(s.err.Error())
	} else if status = job.ExitCode; job.OutOfMemory {
		s.say("the sandbox ran out of memory, and a process of this session was killed")
	}
	// These fail if the caller has gone.
	_ = s.channel.CloseWrite()
	_, _ = s.channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{uint32(status)}))
}

func (s *session) audit(job string, err error) {
	use := Use{Action: "ssh-shell", Script: s.login.Command, Job: job, Err: err}
	if s.login.SFTP {
		use.Action = "ssh-sftp"
	} else if use.Script != "" {
		use.Action = "ssh-exec"
	}
	s.Audit(use)
}

// say writes a line of the daemon's own to the caller's stderr.
func (s *session) say(message string) {
	end := "\n"
	if s.login.Terminal != nil {
		end = "\r\n"
	}
	_, _ = io.WriteString(s.channel.Stderr(), "snapd: "+message+end)
}

// write passes on a piece of output, as fast as the caller reads.
func (s *session) write(e model.Event) (err error) {
	switch {
	case e.Stream == "stderr":
		_, err = s.channel.Stderr().Write(e.Data)
	case s.stdoutClosed.Load():
		s.signal(syscall.SIGPIPE)
	default:
		_, err = s.channel.Write(e.Data)
	}
	return err
}

// passInput copies the channel to the job's stdin, as fast as the job reads. A terminal's input has no end.
func (s *session) passInput(ctx context.Context, job string) error {
	for buf := make([]byte, proto.MaxChunk); ; {
		n, err := s.channel.Read(buf)
		end := err != nil
		if end && s.login.Terminal != nil || ctx.Err() != nil {
			return nil
		}
		err = s.jobs.WriteStdin(ctx, job, bytes.NewReader(buf[:n]), end)
		if errcode.Of(err) == errcode.StdinClosed {
			_, _ = io.Copy(io.Discard, s.channel)
			return nil
		} else if err != nil || end {
			return err
		}
	}
}

// signal queues a signal for the job, if it is one and there is room.
func (s *session) signal(signal syscall.Signal) bool {
	if signal == 0 {
		return false
	}
	select {
	case s.signals <- signal:
		return true
	default:
		return false
	}
}

// passControls gives the job its sizes and signals. SSH has no way to report that one has failed.
func (s *session) passControls(ctx context.Context, job string) {
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case size := <-s.sizes:
			_ = s.jobs.Resize(ctx, job, size)
		case signal := <-s.signals:
			_ = s.jobs.Signal(ctx, job, int(signal))
		}
	}
}
