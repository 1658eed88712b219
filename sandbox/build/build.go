// Package build makes a checkpoint from a Dockerfile, by running its steps in a sandbox.
//
// A build is planned in full before anything runs: dockerfile.go parses, context.go takes in the
// files, and plan.go turns both into steps. Each step is named by a hash of all that its result
// depends on, and that result is kept as a cold checkpoint of the name. A later build starts from
// the last of its steps that exists. workshop.go runs the steps, and start.go the server.
// recipe.go takes steps that are values, in place of a Dockerfile.
package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

const (
	// Label is on the temporary sandboxes of builds. Its value is the checkpoint's name.
	Label = record.BuildLabel

	// DefaultTTL bounds a build whose spec and policy set no time to live.
	DefaultTTL = 6 * time.Hour
	// DefaultReadyTimeout is the default of Spec.ReadyTimeout.
	DefaultReadyTimeout = 5 * time.Minute

	// buildsAtOnce bounds the builds of a Builder, and so their contexts. Others wait.
	buildsAtOnce = 8
	// attempts bounds the tries of something that another build can get in the way of.
	attempts = 4
	// cleanUpTimeout bounds the removal of what a build has left.
	cleanUpTimeout = 2 * time.Minute
)

// Spec describes a build. Name is required, and one of Dockerfile and Recipe.
type Spec struct {
	// Spec describes the sandbox in which the steps run, and so the checkpoint's machine. Name and
	// Labels are the checkpoint's, User replaces the last USER, and TTL bounds the build. Cold
	// leaves the memory out. Env, Secrets and Egress are for the steps and for Start.
	//
	// The image comes from FROM, and the workspace is always private. The other lifetimes are
	// refused, since a checkpoint has none.
	model.Spec

	Dockerfile string            // its text
	Ignore     string            // the text of an ignore file, in place of the context's .dockerignore
	Args       map[string]string // the values for ARG

	Recipe *Recipe

	// Start is a shell command that is running in the checkpoint. Its memory then holds Env and
	// Secrets, so a warm start needs them again.
	Start string
	// Ready is a shell command that is repeated until it succeeds, before the checkpoint is taken.
	Ready        string
	ReadyTimeout time.Duration

	NoCache bool // run every step, and replace what earlier builds have kept
	Replace bool // replace a checkpoint of this name, once all else has succeeded
}

// Event is news of a build. It has one of Step, Note and Data.
type Event struct {
	Line int // in the Dockerfile, if it is about one

	Step    string // an instruction as it is written, or "--start" or "--ready"; it begins now
	Cached  bool   // the step is reused, and does not run
	Sandbox string // where the step runs

	Note string

	Stream string // "stdout" or "stderr"
	Data   []byte
}

// Builder runs the builds of one Manager. It is safe for concurrent use.
type Builder struct {
	manager *sandbox.Manager
	tempDir string
	slots   *semaphore.Weighted
}

// New returns a Builder that keeps the contexts of running builds in tempDir, or else in the
// system's directory for temporary files.
func New(manager *sandbox.Manager, tempDir string) *Builder {
	return &Builder{manager, tempDir, semaphore.NewWeighted(buildsAtOnce)}
}

// Build makes a checkpoint. archive is a tar archive of the files that COPY can read, or nil.
//
// Whatever can be refused without running a step is refused before the first event, and archive has
// been read to its end by then. An error from emit, or the end of ctx, ends the build. Only the
// finished steps of a build that fails remain.
func (b *Builder) Build(ctx context.Context, spec Spec, archive io.Reader, emit func(Event) error) (made model.Checkpoint, err error) {
	if err := b.check(ctx, spec); err != nil {
		return made, err
	}
	var file dockerfile
	if spec.Recipe != nil {
		file, err = spec.Recipe.instructions(cmp.Or(spec.From, spec.Image))
	} else {
		file, err = parse(spec.Dockerfile)
	}
	if err != nil {
		return made, err
	}
	planner, image, err := newPlanner(spec, file)
	if err != nil {
		return made, err
	}
	if err := b.slots.Acquire(ctx, 1); err != nil {
		return made, err
	}
	defer b.slots.Release(1)
	r := &run{manager: b.manager, checkpoints: b.manager.Checkpoints(), spec: spec, emit: emit}
	if err := r.preview(ctx, image); err != nil {
		return made, err
	}
	if r.files, err = readContext(ctx, archive, spec.Ignore, b.tempDir); err != nil {
		return made, err
	}
	defer r.files.close()
	if err := r.files.addArchives(ctx, file.body); err != nil {
		return made, err
	}
	if r.plan, err = planner.finish(r.base, r.files); err != nil {
		return made, err
	}
	for _, note := range append(r.notes, Event{Line: file.from.line, Step: file.from.text}) {
		if err := emit(note); err != nil {
			return made, err
		}
	}
	b.removeAbandoned(ctx)
	for attempt := 1; ; attempt++ {
		if made, err = r.attempt(ctx); !errors.Is(err, errStepGone) || attempt == attempts {
			return made, err
		}
	}
}

func (b *Builder) check(ctx context.Context, spec Spec) error {
	switch {
	case spec.Recipe != nil && (spec.Dockerfile != "" || (spec.Image == "") == (spec.From == "") || len(spec.Recipe.Shell) == 0):
		return invalid("a recipe takes no Dockerfile, and needs a shell and either an image or a checkpoint")
	case spec.Recipe == nil && (spec.Image != "" || spec.From != ""):
		return invalid("a build takes its image from FROM; leave out --image and --from")
	case spec.Workspace != "" || spec.ReadOnly:
		return invalid("a build has a private workspace, which COPY can fill; give --workspace to `snapd create --from`")
	case spec.Lifetime != model.Lifetime{TTL: spec.TTL} || spec.IfAbsent:
		return invalid("of the lifetimes a build takes only --ttl, and it takes no --if-absent; give those to `snapd create --from`")
	case !spec.ShareMounts && slices.ContainsFunc(spec.Mounts, func(m model.Mount) bool { return !m.ReadOnly }):
		return invalid("the steps, and each sandbox from the checkpoint, would write to the same bucket mount; add :ro, or --share-mounts")
	case spec.Start == "" && spec.Ready != "" && spec.Recipe == nil:
		return invalid("--ready waits for the command of --start, so it needs that")
	case spec.Start != "" && spec.Cold:
		return invalid("a cold checkpoint has no processes; leave out --start or --cold")
	case spec.ReadyTimeout < 0:
		return invalid("--ready-timeout cannot be negative")
	case isStepName(spec.Name):
		return invalid("names like %s are those of steps; choose another", spec.Name)
	}
	existing, err := b.manager.Checkpoints().Get(ctx, spec.Name)
	if err == nil && !spec.Replace && existing.Problem == "" {
		return errcode.Errorf(errcode.Exists, "checkpoint %s exists; choose another name, or add --replace", spec.Name)
	}
	return unlessGone(err)
}

func unlessGone(err error) error {
	if errcode.Of(err) == errcode.NotFound {
		return nil
	}
	return err
}

// removeAbandoned removes the sandboxes of builds whose hosts died.
func (b *Builder) removeAbandoned(ctx context.Context) {
	all, _ := b.manager.List(ctx, Label) // the next build tries again
	for _, s := range all {
		if record.IsAbandonedBuild(s) {
			_, _ = b.manager.Delete(ctx, s.Name, model.DeleteOptions{ID: s.ID, Force: true})
		}
	}
}

// run is one build.
type run struct {
	plan
	manager     *sandbox.Manager
	checkpoints sandbox.Checkpoints
	spec        Spec
	emit        func(Event) error

	machine model.Spec // what its sandboxes have in common
	base    sandbox.Preview
	files   *contextFiles
}

// preview checks the sandbox against the policy, and settles its defaults. Otherwise a step that
// is reused would bring those of the build that made it.
func (r *run) preview(ctx context.Context, image string) (err error) {
	m := r.spec.Spec
	m.Name, m.Image, m.User, m.Cold, m.Labels = record.NewBuildName(), image, "", false, map[string]string{}
	maps.Copy(m.Labels, r.spec.Labels)
	m.Labels[Label] = r.spec.Name
	if r.base, err = r.manager.Preview(ctx, m); err != nil {
		return err
	}
	s := r.base.Sandbox
	if s.Workspace != "" {
		return invalid("a build has a private workspace; mount the bucket at another path")
	}
	m.MemoryMiB, m.CPUs, m.DiskBytes = s.MemoryMiB, s.CPUs, s.DiskBytes
	m.TTL, m.ExpirePaused = cmp.Or(s.TTL, DefaultTTL), time.Minute // a daemon that stops pauses it
	m.ReadOnlyPaths = nil                                          // the steps may write there
	r.machine = m
	return nil
}

var errStepGone = errcode.New(errcode.Busy, "a step of the build was removed while it was in use; try again")

// attempt runs the steps that no earlier build has kept, and makes the checkpoint.
func (r *run) attempt(ctx context.Context) (model.Checkpoint, error) {
	from, done, err := r.lastKept(ctx)
	if err != nil {
		return model.Checkpoint{}, err
	}
	for _, s := range r.steps[:done] {
		if err := r.emit(Event{Line: s.line, Step: s.text, Cached: true}); err != nil {
			return model.Checkpoint{}, err
		}
	}
	if from.Name != r.configured {
		if from, err = r.runSteps(ctx, from, r.steps[done:]); from.Name != "" && from.Name != r.configured {
			defer r.discard(ctx, from.Name)
		}
		if err != nil {
			return model.Checkpoint{}, err
		}
	}
	return r.finish(ctx, from)
}

// lastKept returns the furthest checkpoint of this build that exists, and how many steps it has.
func (r *run) lastKept(ctx context.Context) (kept model.Checkpoint, steps int, err error) {
	for i := len(r.steps); i >= 0; i-- {
		name, fresh := r.configured, r.fresh
		if i < len(r.steps) {
			name, fresh = r.steps[i].checkpoint, r.steps[i].fresh
		}
		if fresh {
			continue
		}
		if kept, err = r.checkpoints.Get(ctx, name); unlessGone(err) != nil {
			return kept, 0, err
		} else if err == nil && kept.Problem == "" && kept.Kind == model.KindStep {
			return kept, min(i+1, len(r.steps)), nil
		}
	}
	return model.Checkpoint{}, 0, nil
}

// ownerLabel says to whom the workspace's directory belongs in the checkpoint of a step.
//
// A guest sees the owner of that directory swapped with the sandbox's user. A build's sandbox
// therefore has that owner as its user, so that each file keeps the owner which a step gave it.
const ownerLabel = "snapd.build.owner"

// runSteps returns the checkpoint that has all steps and the configuration.
func (r *run) runSteps(ctx context.Context, from model.Checkpoint, steps []step) (configured model.Checkpoint, err error) {
	spec := r.machine
	spec.User = cmp.Or(from.Labels[ownerLabel], fmt.Sprintf("%d:%d", os.Geteuid(), os.Getegid())) // a new workspace is the daemon's
	if from.Name == "" && spec.From != "" {
		spec.User, spec.Cold, spec.StoreOwners = cmp.Or(r.base.Config.User, root), true, true
	}
	err = r.inSandbox(ctx, spec, from, func(w *workshop) error {
		if from.Name == "" {
			if err := w.begin(ctx); err != nil {
				return err
			}
		}
		for _, s := range steps {
			if err := w.do(ctx, s); err != nil {
				return s.at(err)
			}
		}
		configured, err = w.configure(ctx)
		return err
	})
	return configured, err
}

// finish makes the result. Only a sandbox that is created from the configured checkpoint has the
// configuration, and memory that no step has used.
func (r *run) finish(ctx context.Context, configured model.Checkpoint) (made model.Checkpoint, err error) {
	spec := r.machine
	if spec.ReadOnlyPaths = r.spec.ReadOnlyPaths; r.spec.Start == "" {
		spec.Env, spec.Secrets = nil, []string{} // so a warm start needs none
	}
	if r.spec.Recipe != nil {
		spec.WorkDir = r.dir
	}
	err = r.inSandbox(ctx, spec, configured, func(w *workshop) error {
		if r.spec.Start != "" || r.spec.Ready != "" {
			if err := w.start(ctx); err != nil {
				return err
			}
		}
		made, err = w.checkpoint(ctx, model.CheckpointSpec{Name: r.spec.Name, Cold: r.spec.Cold, Labels: r.spec.Labels}, r.spec.Replace)
		return err
	})
	return made, err
}

// inSandbox runs use on a temporary sandbox, which starts from a checkpoint if that has a name.
func (r *run) inSandbox(ctx context.Context, spec model.Spec, from model.Checkpoint, use func(*workshop) error) (err error) {
	spec.Name, spec.From = record.NewBuildName(), cmp.Or(from.Name, spec.From)
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
		defer cancel()
		if _, failed := r.manager.Delete(ctx, spec.Name, model.DeleteOptions{Force: true}); unlessGone(failed) != nil {
			_ = r.emit(Event{Note: fmt.Sprintf("cannot remove the sandbox %s: %v", spec.Name, failed)}) // the result stands
		}
	}()
	if _, err = r.manager.Create(ctx, spec); err == nil {
		return use(&workshop{r, spec.Name})
	} else if from.Name == "" {
		return err
	}
	if now, failed := r.checkpoints.Get(ctx, from.Name); unlessGone(failed) == nil && (now.ID != from.ID || now.Problem != "") {
		return errStepGone
	}
	return err
}

// discard removes a step that only this build knows. If that fails, it expires.
func (r *run) discard(ctx context.Context, name string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	_ = r.checkpoints.Remove(ctx, name)
}
