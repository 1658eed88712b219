package build

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

// workshop is a temporary sandbox of a build.
type workshop struct {
	*run
	name string
}

func (w *workshop) as(user string) sandbox.Files { return w.manager.Files(w.name, user) }

// begin prepares a sandbox that was created from the image, or from the checkpoint of a Recipe.
func (w *workshop) begin(ctx context.Context) error {
	// Otherwise steps on one image could be kept under the names for another.
	if now, err := w.manager.Preview(ctx, w.machine); err != nil {
		return err
	} else if now.ImageID != w.base.ImageID {
		return errcode.Errorf(errcode.Busy, "the image changed as the build began; try again")
	}
	if recipe := w.spec.Recipe; recipe != nil {
		return w.giveWorkspace(ctx, cmp.Or(recipe.User, w.base.Config.User, root))
	}
	return w.makeDir(ctx, path.Join("/", w.base.Config.WorkDir), cmp.Or(w.base.Config.User, root))
}

// do runs a step, and keeps its result.
func (w *workshop) do(ctx context.Context, s step) error {
	err := w.emit(Event{Line: s.line, Step: s.text, Sandbox: w.name})
	if err == nil && s.NewUser {
		err = w.giveWorkspace(ctx, s.User)
	}
	switch {
	case err != nil:
	case s.Run != nil:
		err = w.command(ctx, s)
	case s.Copy != nil:
		err = w.copy(ctx, s.Copy, s.line)
	default:
		err = w.makeDir(ctx, s.Dir, s.User)
	}
	if err != nil {
		return err
	}
	workspace, err := w.as(root).Stat(ctx, w.base.Sandbox.WorkspacePath, model.StatOptions{})
	if err != nil {
		return err
	}
	labels := map[string]string{ownerLabel: fmt.Sprintf("%d:%d", workspace.UID, workspace.GID)}
	if _, err = w.keep(ctx, model.CheckpointSpec{Name: s.checkpoint, Labels: labels}, s.fresh); isTaken(err) {
		return nil // another build has done the same
	}
	return err
}

// giveWorkspace gives the workspace's directory to a user, as any sandbox of that user has it.
func (w *workshop) giveWorkspace(ctx context.Context, user string) error {
	return w.as(user).Own(ctx, w.base.Sandbox.WorkspacePath, ".")
}

// makeDir makes a directory and its parents. Those that were missing belong to owner.
func (w *workshop) makeDir(ctx context.Context, dir, owner string) error {
	var missing []string
	for at := dir; at != "/"; at = path.Dir(at) {
		if info, err := w.as(root).Stat(ctx, at, model.StatOptions{MissingOK: true}); err != nil {
			return err
		} else if info.Type == model.TypeDirectory {
			break
		}
		missing = append(missing, at[1:])
	}
	if len(missing) == 0 {
		return nil
	}
	if err := w.as(root).Mkdir(ctx, dir, model.MkdirOptions{Parents: true}); err != nil {
		return err
	}
	return w.as(owner).Own(ctx, "/", missing...)
}

// command carries out a RUN.
func (w *workshop) command(ctx context.Context, s step) error {
	if s.Run.Script != "" {
		if _, err := w.as(root).Write(ctx, scriptPath, strings.NewReader(s.Run.Script), model.WriteFileOptions{}); err != nil {
			return err
		}
	}
	var job model.Job
	jobs := w.manager.Jobs(w.name)
	cmd := model.Command{Argv: s.Run.Argv, Env: s.Run.Env, Dir: s.Dir, User: cmp.Or(s.Run.User, s.User), Timeout: model.NoTimeout}
	err := jobs.Exec(ctx, cmd, func(e model.Event) error {
		if e.Job != nil {
			job = *e.Job
			return nil
		}
		return w.emit(Event{Line: s.line, Stream: e.Stream, Data: e.Data})
	})
	if err != nil {
		return err
	} else if job.ExitCode != 0 {
		return errcode.Errorf(errcode.CannotRun, "the command %s", ending(job))
	}
	// A build that reuses this step would not have the processes that it left.
	return jobs.Signal(ctx, job.ID, int(syscall.SIGKILL))
}

func ending(job model.Job) string {
	text := fmt.Sprintf("ended with exit status %d", job.ExitCode)
	if job.OutOfMemory {
		text += ", out of memory; raise --memory"
	}
	return text
}

// configure keeps the files with the result's configuration. If another build has the name for
// that, the checkpoint gets one that the caller must remove.
func (w *workshop) configure(ctx context.Context) (model.Checkpoint, error) {
	if err := w.giveWorkspace(ctx, cmp.Or(w.config.User, "0")); err != nil {
		return model.Checkpoint{}, fmt.Errorf("give the workspace to the last USER, or to --user: %w", err)
	}
	kept, err := w.keep(ctx, model.CheckpointSpec{Name: w.configured, Config: &w.config}, w.fresh)
	if isTaken(err) {
		return w.keep(ctx, model.CheckpointSpec{Name: stepName(w.name), Config: &w.config}, false)
	}
	return kept, err
}

func (w *workshop) keep(ctx context.Context, spec model.CheckpointSpec, replace bool) (model.Checkpoint, error) {
	spec.Cold, spec.Kind = true, model.KindStep
	return w.checkpoint(ctx, spec, replace)
}

func isTaken(err error) bool {
	return errcode.Of(err) == errcode.Exists || errcode.Of(err) == errcode.Busy
}

// checkpoint takes a checkpoint. With replace, it removes one of that name first.
func (w *workshop) checkpoint(ctx context.Context, spec model.CheckpointSpec, replace bool) (made model.Checkpoint, err error) {
	if err := context.Cause(ctx); err != nil {
		return made, err
	} else if !replace {
		return w.checkpoints.Create(ctx, w.name, spec)
	}
	ctx = context.WithoutCancel(ctx) // a caller that hangs up now must not be left with neither
	for attempt := 1; ; attempt++ {
		removal := w.checkpoints.Remove(ctx, spec.Name)
		if err = unlessGone(removal); err == nil {
			if made, err = w.checkpoints.Create(ctx, w.name, spec); err != nil && removal == nil {
				err = fmt.Errorf("the old checkpoint %s is removed, but the new one failed; build again: %w", spec.Name, err)
			}
		}
		if !isTaken(err) || attempt == attempts {
			return made, err
		}
		time.Sleep(time.Duration(attempt) * time.Second) // another build is at the same name
	}
}
