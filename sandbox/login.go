package sandbox

import (
	"context"
	"syscall"
	"unicode/utf8"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/model"
)

// Login is Exec for a session, and wakes a paused sandbox. The job starts in its user's home directory,
// with stdin open and no time-out. It gets SIGHUP if Login returns before it ends. Only emit gets
// its output.
func (j Jobs) Login(ctx context.Context, login model.Login, emit func(model.Event) error) error {
	cmd := model.Command{User: login.User, Env: login.Env, Terminal: login.Terminal, Stdin: true, Timeout: model.NoTimeout}
	switch {
	case !utf8.ValidString(login.Command):
		return errcode.Errorf(errcode.Invalid, "a command must be UTF-8; pass other bytes on stdin")
	case login.SFTP:
		cmd.Argv, cmd.Terminal = []string{proto.SFTPServer}, nil
	case login.Command != "":
		cmd.Argv = []string{proto.LoginShell, "-c", login.Command}
	default:
		cmd.Argv = []string{proto.LoginShell, "-l"}
	}
	if err := j.lifecycle.wake(ctx, j.sandbox); err != nil {
		return err
	}
	return j.with(ctx, func(run jobRunner) error {
		run.login = true
		job, err := run.start(ctx, cmd, true)
		if login.SFTP && errcode.Of(guest.WithCode(err)) == errcode.NoCommand {
			return proto.UnknownCall("sftp")
		} else if err != nil {
			return err
		}
		defer run.release(job.ID)
		if err = (jobReader{run}).follow(ctx, job, proto.Read{Primary: true}, emit); err != nil {
			run.hangUp(job.ID)
		}
		return err
	})
}

// hangUp tells a login's job that its user has gone. If the VM is out of reach, the agent does that by
// itself when the next daemon thaws it.
func (run jobRunner) hangUp(id string) {
	_ = run.guest.CallAcrossSaves(context.Background(), 0, func(ctx context.Context) error {
		return run.guest.Agent.Signal(ctx, id, int(syscall.SIGHUP))
	})
}
