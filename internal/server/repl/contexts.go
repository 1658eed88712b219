package repl

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"syscall"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

// A context is known only by the commands of its jobs, of which the newest counts. One that names
// just the ID records its removal. So a context outlives its interpreter, for as long as the job is listed.

const (
	contextSignature = ": snapd-context-1 "
	defaultPrefix    = "default-"

	// maxDir lets a signature fit into the summary of a command.
	maxDir = 190
)

// Context is an interpreter with an ID.
type Context struct {
	ID       string
	Language Language
	Dir      string

	job model.Job // the zero value if it has never started
}

// DefaultContext returns the ID of a language's context that needs no creating.
func DefaultContext(l Language) string { return defaultPrefix + l.Name }

func escapeDir(dir string) string { return strings.ReplaceAll(url.QueryEscape(dir), "%2F", "/") }

func (c Context) signature() string {
	return contextSignature + c.ID + " " + c.Language.Name + " " + escapeDir(c.Dir) + ";"
}

// contextOf is the reverse of signature. Of a removal it returns only the ID, and of any other job nothing.
func contextOf(job model.Job) Context {
	rest, ours := strings.CutPrefix(job.Command, shell+contextSignature)
	signature, _, whole := strings.Cut(rest, ";")
	words := strings.Split(signature, " ")
	if !ours || !whole || !job.Service {
		return Context{}
	} else if len(words) != 3 {
		return Context{ID: words[0]}
	}
	language, unknown := LanguageNamed(words[1])
	dir, err := url.QueryUnescape(words[2])
	if unknown != nil || err != nil {
		return Context{}
	}
	return Context{words[0], language, dir, job}
}

// Contexts are those of one sandbox.
type Contexts struct {
	in        *Interpreters
	jobs      sandbox.Jobs
	sandbox   string
	user, dir string
}

// Contexts returns a sandbox's contexts. They run as user, and the default ones in dir.
func (in *Interpreters) Contexts(name, user, dir string) Contexts {
	return Contexts{in, in.Manager.Jobs(name), name, user, dir}
}

func (cs Contexts) defaultFor(l Language) Context {
	return Context{ID: DefaultContext(l), Language: l, Dir: cs.dir}
}

// List returns the contexts, oldest first. The defaults of Python and Node are there before they have started.
func (cs Contexts) List(ctx context.Context) ([]Context, error) {
	jobs, err := cs.jobs.List(ctx)
	list := []Context{cs.defaultFor(Python), cs.defaultFor(Node)}
	for _, job := range jobs {
		c := contextOf(job)
		i := slices.IndexFunc(list, func(other Context) bool { return other.ID == c.ID })
		switch removed := c.Language.Name == ""; {
		case removed && i >= 0:
			list = slices.Delete(list, i, i+1)
		case i >= 0:
			list[i] = c
		case !removed:
			list = append(list, c)
		}
	}
	return list, err
}

// with finds a context, and runs do while no other call starts or ends one. It does not wait for cells.
func (cs Contexts) with(ctx context.Context, id string, do func(Context) error) error {
	done, err := cs.in.queues.Take(ctx, "the contexts of sandbox "+cs.sandbox)
	if err != nil {
		return err
	}
	defer done()
	list, err := cs.List(ctx)
	if err != nil {
		return err
	}
	for _, l := range languages {
		list = append(list, cs.defaultFor(l))
	}
	if i := slices.IndexFunc(list, func(c Context) bool { return c.ID == id }); i >= 0 {
		return do(list[i])
	}
	return errcode.Errorf(errcode.NotFound, "there is no context %.100q", id)
}

func (c Context) runs() bool { return c.job.ID != "" && !c.job.Done }

func (cs Contexts) start(ctx context.Context, c Context) (model.Job, error) {
	if len(escapeDir(c.Dir)) > maxDir {
		return model.Job{}, errcode.Errorf(errcode.Invalid, "the directory of a context is at most %d bytes, when percent-encoded", maxDir)
	}
	return cs.jobs.Detach(ctx, model.Command{
		Argv: c.Language.argv(c.signature()), Dir: c.Dir, User: cs.user, Input: c.Language.preamble(), Stdin: true, Service: true,
	})
}

func (cs Contexts) kill(ctx context.Context, c Context) error {
	if !c.runs() {
		return nil
	}
	return cs.jobs.Signal(ctx, c.job.ID, int(syscall.SIGKILL))
}

// Create starts a context in an absolute directory, and returns once it has answered.
func (cs Contexts) Create(ctx context.Context, l Language, dir string) (c Context, err error) {
	c = Context{ID: strings.ToLower(rand.Text()[:16]), Language: l, Dir: dir}
	if c.job, err = cs.start(ctx, c); err != nil {
		return Context{}, err
	}
	var failure *Exception
	err = newRun(cs.jobs, l, c.job).execute(ctx, Cell{}, "", func(e Event) { failure = e.Error })
	if err == nil && failure != nil {
		err = errcode.Errorf(errcode.CannotRun, "the context for %s did not start: %.500q", l.Name, failure.Value)
	}
	if err != nil {
		_ = cs.Remove(context.WithoutCancel(ctx), c.ID) // the first error says more
	}
	return c, err
}

// Restart gives a context a new interpreter. A cell that is running ends.
func (cs Contexts) Restart(ctx context.Context, id string) error {
	return cs.with(ctx, id, func(c Context) (err error) {
		if err = cs.kill(ctx, c); err == nil {
			_, err = cs.start(ctx, c)
		}
		return err
	})
}

// Remove ends a context. A default one comes back with its next cell.
func (cs Contexts) Remove(ctx context.Context, id string) error {
	return cs.with(ctx, id, func(c Context) (err error) {
		if err = cs.kill(ctx, c); err == nil {
			_, err = cs.jobs.Detach(ctx, model.Command{Script: contextSignature + c.ID + ";", Dir: "/", Service: true})
		}
		return err
	})
}

// Execute waits for its turn at a context, and runs a cell. If ctx ends, the cell is interrupted, and if
// that does not help the interpreter is killed. An interpreter that has ended is replaced, with a note.
func (cs Contexts) Execute(ctx context.Context, id string, cell Cell, emit func(Event)) error {
	for name, value := range cell.Env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return errcode.Errorf(errcode.Invalid, "the variable %.100q needs a name without \"=\", and may have no NUL", name)
		}
	}
	done, err := cs.in.queues.Take(ctx, fmt.Sprintf("context %.100q in sandbox %s", id, cs.sandbox))
	if err != nil {
		return err
	}
	defer done()
	var r *run
	var note string
	err = cs.with(ctx, id, func(c Context) (err error) {
		// One that has printed nothing, not even a mark, had no state to lose.
		if c.job.Done && c.job.StdoutBytes > 0 {
			note = fmt.Sprintf("this context has lost its state, since its last interpreter ended with status %d", c.job.ExitCode)
		}
		if !c.runs() {
			c.job, err = cs.start(ctx, c)
		}
		r = newRun(cs.jobs, c.Language, c.job)
		return err
	})
	if err != nil {
		return err
	}
	return r.execute(ctx, cell, note, emit)
}
