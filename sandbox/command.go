package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

const (
	defaultJobTimeout = 300 * time.Second
	maxJobTimeout     = 365 * 24 * time.Hour

	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

func (run jobRunner) start(ctx context.Context, cmd model.Command, attached bool) (proto.Job, error) {
	r := run.vm.claim.Record()
	env, err := run.vm.jobEnv(ctx, r, cmd.Env)
	if err != nil {
		return proto.Job{}, err
	}
	start, err := newStart(cmd, r, env.variables, attached)
	if err != nil {
		return proto.Job{}, err
	}
	start.ID, start.Login = run.newID(), run.login
	if run.process != nil {
		asProcess(&start, run.process, cmp.Or(cmd.Dir, r.OwnWorkDir))
	}
	start.Summary = summarize(run.vm.jobs.conceal(strings.Join(start.Argv, " "), env.values()...))
	run.guest.NewCalls.Lock()
	defer run.guest.NewCalls.Unlock()
	if len(env.bound) > 0 || len(r.Headers) > 0 {
		if err := run.vm.bound.prepareJob(ctx, &start, env.bound); err != nil {
			return proto.Job{}, err
		}
	}
	job, err := run.vm.jobs.start(ctx, start, env.given)
	if refused, ok := errors.AsType[*proto.Error](err); ok {
		refused.Message = run.vm.jobs.conceal(refused.Message, env.values()...)
	}
	return job, err
}

// newID returns an ID that no job in the list has, of this boot or of an earlier one.
func (run jobRunner) newID() string {
	for {
		id := record.NewID()[:8]
		if _, taken := run.vm.jobs.list.Find(id); !taken {
			return id
		}
	}
}

func summarize(text string) string {
	if len(text) > proto.MaxSummary {
		return strings.ToValidUTF8(text[:proto.MaxSummary-3], "") + "..."
	}
	return text
}

// newStart checks a command, and turns it into the call that starts it.
func newStart(cmd model.Command, r record.Record, variables map[string]string, attached bool) (start proto.Start, err error) {
	start = proto.Start{
		Argv: cmd.Argv, Dir: cmd.Dir, User: cmp.Or(cmd.User, r.JobUser()),
		Stdin: cmd.Stdin, Lossless: attached, Service: cmd.Service,
	}
	if cmd.Script != "" {
		start.Argv = []string{"/bin/sh", "-c", cmd.Script}
	}
	if !path.IsAbs(start.Dir) {
		start.Dir = path.Join(r.WorkDir(), start.Dir)
	}
	if r.WorkDir() != r.WorkspaceDir() {
		start.WorkDir = &proto.WorkDir{Path: r.WorkDir(), Owner: proto.Account(r.Account)}
	}
	switch {
	case (len(cmd.Argv) == 0) == (cmd.Script == ""):
		return start, errcode.Errorf(errcode.Invalid, "a command needs either argv or a script")
	case strings.Contains(strings.Join(start.Argv, "")+cmd.Dir+cmd.User, "\x00"):
		return start, errcode.Errorf(errcode.Invalid, "a command holds no NUL; pass such bytes on stdin")
	case len(cmd.Input) > proto.MaxInput:
		return start, errcode.Errorf(errcode.Invalid, "a command's input may have %d bytes; keep stdin open, and write more to that", proto.MaxInput)
	case len(cmd.Input) > 0 && cmd.Terminal != nil:
		return start, errcode.Errorf(errcode.Invalid, "a terminal takes no input with its command; write to its stdin once it runs")
	}
	if start.Timeout, err = jobTimeout(cmd.Timeout, attached); err != nil {
		return start, err
	}
	if err := record.CheckEnv(cmd.Env); err != nil {
		return start, err
	}
	env := map[string]string{"PATH": defaultPath}
	if cmd.Terminal != nil {
		env["TERM"] = "xterm-256color"
		if start.Terminal, err = terminalSize(*cmd.Terminal); err != nil {
			return start, err
		}
	}
	for _, setting := range r.Root.Env {
		if name, value, ok := strings.Cut(setting, "="); ok && name != "" {
			env[name] = value
		}
	}
	maps.Copy(env, variables)
	maps.Copy(env, cmd.Env)
	start.Env = environ(env)
	if encoded, err := json.Marshal(start); err != nil || len(encoded) > proto.MaxCommand {
		return start, errcode.Errorf(errcode.Invalid,
			"a command and its environment may have %d bytes; pass more on stdin", proto.MaxCommand)
	}
	start.Input = cmd.Input
	return start, nil
}

// environ returns variables as NAME=VALUE, in the order of their names.
func environ(env map[string]string) (settings []string) {
	for _, name := range slices.Sorted(maps.Keys(env)) {
		settings = append(settings, name+"="+env[name])
	}
	return settings
}

// jobTimeout returns zero for none.
func jobTimeout(given time.Duration, attached bool) (time.Duration, error) {
	switch {
	case given == model.NoTimeout || given == 0 && !attached:
		return 0, nil
	case given == 0:
		return defaultJobTimeout, nil
	case given < 0 || given > maxJobTimeout:
		return 0, errcode.Errorf(errcode.Invalid, "a time-out is at most a year, or -1 for none")
	}
	return max(given, time.Millisecond), nil
}

func terminalSize(size model.TerminalSize) (*proto.TerminalSize, error) {
	if min(size.Rows, size.Cols) < 0 || max(size.Rows, size.Cols) > math.MaxUint16 {
		return nil, errcode.Errorf(errcode.Invalid, "a terminal has at most %d rows and columns; 0 stands for 24 and 80", math.MaxUint16)
	}
	return &proto.TerminalSize{Rows: uint16(cmp.Or(size.Rows, 24)), Cols: uint16(cmp.Or(size.Cols, 80))}, nil
}
