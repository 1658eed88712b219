package api

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/internal/base/lru"
	"wsfs/internal/server/microsandbox"
	"wsfs/internal/server/repl"
	"wsfs/sandbox/model"
)

const (
	microsandboxHealth = "/api/v1/health"

	// madeLabel marks the sandboxes that a start has made. Its value is their name,
	// which tells them from their forks.
	madeLabel = "microsandbox"

	// These clear up after a client that never calls stop.
	idlePause     = 10 * time.Minute
	expireUnnamed = 7 * 24 * time.Hour

	// measuredAtOnce is how many guests one call asks for their figures at a time.
	measuredAtOnce = 16

	// maxShared bounds the unnamed sandboxes whose clients are counted.
	maxShared = 10_000
)

// microsandboxAPI serves the protocol of package microsandbox.
type microsandboxAPI struct {
	*server
	interpreters repl.Interpreters
	changes      keylock.Queues // a start or stop looks at a sandbox before it acts
	// otherClients counts, by an unnamed sandbox's ID, the starts that found it and
	// that no stop has followed. Only the last stop removes it.
	otherClients *lru.Cache[string, int]
}

func (s *server) microsandboxRoutes() {
	s.mux.Handle("POST /api/v1/rpc", &microsandboxAPI{
		server: s, interpreters: repl.Interpreters{Manager: s.Manager}, otherClients: lru.New[string, int](maxShared, nil),
	})
}

func (s *microsandboxAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := readBody(w, r)
	if err != nil {
		s.reply(w, r, microsandbox.Reply{}, err)
		return
	}
	call, refusal := microsandbox.Parse(body)
	if e := entryOf(r.Context()); call.Method != "" {
		e.Action, e.Sandbox = call.Method, call.Name()
	}
	if refusal != nil {
		s.reply(w, r, microsandbox.Reply{ID: call.ID, Error: refusal}, nil)
		return
	}
	result, err := s.answer(r, body, &call)
	s.reply(w, r, microsandbox.Reply{ID: call.ID, Result: result}, err)
}

// answer has a call about one sandbox answered by the daemon that holds it.
func (s *microsandboxAPI) answer(r *http.Request, body []byte, call *microsandbox.Request) (result any, err error) {
	ctx, name := r.Context(), call.Name()
	if !call.Exact() {
		return s.dispatch(ctx, call)
	}
	s.keepForForwarding(forwardable{sandbox: name, r: r, body: body})
	if call.Method == microsandbox.GetMetrics {
		if err := s.preferHolder(ctx, func() error { return s.Manager.Locate(ctx, name) }); err != nil {
			return nil, err
		}
		return s.metrics(ctx, call)
	}
	err = s.stepsAtHolder(ctx, name, func() (err error) {
		result, err = s.dispatch(ctx, call)
		return err
	})
	return result, err
}

// reply sends err in place of the result, if there is one.
func (s *microsandboxAPI) reply(w http.ResponseWriter, r *http.Request, reply microsandbox.Reply, err error) {
	status := http.StatusOK
	if err != nil {
		p := s.foreignProblem(r.Context(), err)
		status, reply.Result, reply.Error = p.Status, nil, &microsandbox.Error{Code: microsandbox.CodeServer, Kind: p.Code, Message: p.Message}
	} else if reply.Error != nil {
		status = statuses[reply.Error.Kind]
	}
	if e := entryOf(r.Context()); reply.Error != nil {
		e.Code, e.Reason = string(reply.Error.Kind), reply.Error.Message
	}
	reply.Version = "2.0"
	sendJSON(w, status, reply)
}

func (s *microsandboxAPI) dispatch(ctx context.Context, call *microsandbox.Request) (any, error) {
	switch call.Method {
	case microsandbox.GetMetrics:
		return s.metrics(ctx, call)
	case microsandbox.RunCode:
		return s.runCode(ctx, call)
	case microsandbox.RunCommand:
		return s.runCommand(ctx, call)
	}
	done, err := s.changes.Take(ctx, "sandbox "+call.Name())
	if err != nil {
		return nil, err
	}
	defer done()
	if call.Method == microsandbox.Start {
		return fmt.Sprintf("Sandbox %s started successfully", call.Sandbox), s.start(ctx, call)
	}
	return s.stop(ctx, call)
}

func madeByStart(box model.Sandbox) bool { return box.Labels[madeLabel] == box.Name }

// start creates a sandbox, or brings an existing one up. That keeps the size and variables
// that it had, whatever the call says.
func (s *microsandboxAPI) start(ctx context.Context, call *microsandbox.Request) error {
	name, config, e := call.Name(), call.Config, entryOf(ctx)
	box, err := s.Manager.Get(ctx, name)
	e.Target, e.Labels = config.Image, box.Labels
	switch {
	case errcode.Of(err) == errcode.NotFound:
		spec := model.Spec{
			Name: name, Image: config.Image, MemoryMiB: statedMemory(config.Memory), CPUs: config.CPUs, Env: config.Env(),
			Labels: map[string]string{madeLabel: name}, Lifetime: model.Lifetime{IdlePause: idlePause},
		}
		e.Labels = spec.Labels
		if call.Unnamed() {
			spec.ExpirePaused = expireUnnamed
		}
		box, err = s.Manager.Create(context.WithoutCancel(ctx), spec)
		if errcode.Of(err) == errcode.Exists {
			return s.start(ctx, call) // another daemon has just made it
		}
		if err == nil && ctx.Err() != nil && call.Unnamed() {
			// A client does not stop what it has not seen start.
			if _, err = s.Manager.Delete(context.WithoutCancel(ctx), name, model.DeleteOptions{ID: box.ID}); err == nil {
				err = ctx.Err()
			}
		}
		return err
	case err != nil:
	case madeByStart(box) && config.Image != "" && config.Image != box.Image:
		err = newProblem(client.CodeExists, "sandbox %s was made from the image %s; choose another name, or run `snapd rm %[1]s`", name, box.Image)
	case box.State == model.Paused:
		_, err = s.Manager.Resume(ctx, name)
	default:
		_, err = s.Manager.Start(ctx, name)
	}
	if err == nil && call.Unnamed() {
		others, _ := s.otherClients.Get(box.ID)
		s.otherClients.Add(box.ID, others+1, 1)
	}
	return err
}

// stop keeps the files of a sandbox that can be asked for again by its name.
func (s *microsandboxAPI) stop(ctx context.Context, call *microsandbox.Request) (string, error) {
	box, err := s.Manager.Get(ctx, call.Name())
	entryOf(ctx).Labels = box.Labels
	others, _ := s.otherClients.Get(box.ID)
	var notices []string
	switch {
	case err != nil:
	case !madeByStart(box):
		return fmt.Sprintf("Sandbox %s was not made by sandbox.start, and is left as it is", call.Sandbox), nil
	case others > 0:
		s.otherClients.Add(box.ID, others-1, 1)
		return fmt.Sprintf("Sandbox %s was started by another client too, and is left as it is", call.Sandbox), nil
	case call.Unnamed():
		var removal model.Removal
		removal, err = s.Manager.Delete(ctx, box.Name, model.DeleteOptions{ID: box.ID})
		notices = append(removal.Notices, "it had no name of its own, so its files are removed")
	case box.State != model.Lost:
		box, err = s.Manager.Stop(ctx, box.Name)
		notices = box.Notices
	}
	stopped := fmt.Sprintf("Sandbox %s stopped successfully", call.Sandbox)
	return strings.Join(append([]string{stopped}, notices...), "; "), ignoreMissing(err)
}

func (s *microsandboxAPI) runCode(ctx context.Context, call *microsandbox.Request) (any, error) {
	language := repl.Node
	if call.Language == "python" {
		language = repl.Python
	}
	entryOf(ctx).Target = language.Program
	if err := s.wake(ctx, call.Name()); err != nil {
		return nil, err
	}
	result, err := s.interpreters.Run(ctx, call.Name(), language, call.Code, seconds(call.Timeout))
	status, notes := "success", []string{}
	if result.Truncated {
		notes = append(notes, truncatedNote)
	}
	if result.Trouble != "" {
		status, notes = "error", append(notes, "snapd: "+result.Trouble)
	}
	return microsandbox.Execution{Status: status, Language: call.Language, Output: microsandbox.Lines(result.Stdout, result.Stderr, notes...)}, err
}

func (s *microsandboxAPI) runCommand(ctx context.Context, call *microsandbox.Request) (any, error) {
	if err := s.wake(ctx, call.Name()); err != nil {
		return nil, err
	}
	argv := append([]string{call.Command}, call.Args...)
	result, err := s.runForeign(ctx, call.Name(), client.Command{Argv: argv, TimeoutSeconds: call.Timeout})
	if err != nil {
		return nil, err
	} else if result.TimedOut {
		return nil, newProblem(client.CodeFailed, "the command timed out after %v, and was killed", seconds(call.Timeout))
	}
	var notes []string
	if result.Truncated {
		notes = append(notes, truncatedNote)
	}
	return microsandbox.CommandExecution{
		Command: call.Command, Args: argv[1:], ExitCode: result.ExitCode, Success: result.ExitCode == 0,
		Output: microsandbox.Lines(result.Stdout, result.Stderr, notes...),
	}, nil
}

// metrics wakes nothing. A paused sandbox counts as running, since it takes calls.
func (s *microsandboxAPI) metrics(ctx context.Context, call *microsandbox.Request) (any, error) {
	boxes, err := s.candidates(ctx, call)
	list := []*microsandbox.Metrics{}
	var measuring errgroup.Group
	measuring.SetLimit(measuredAtOnce)
	for _, box := range boxes {
		namespace, name, ok := call.Selects(box.Name)
		if !ok {
			continue
		}
		m := &microsandbox.Metrics{Namespace: namespace, Name: name, Running: box.State == model.Running || box.State == model.Paused}
		list = append(list, m)
		if box.State != model.Running {
			continue
		}
		measuring.Go(func() error {
			// One that runs elsewhere, or has just ended, has no figures.
			if stats, err := s.Manager.Stats(ctx, box.Name); err == nil && stats.State == model.Running {
				m.CPUPercent, m.MemoryMiB, m.DiskBytes = &stats.CPUPercent, new(stats.MemoryBytes>>20), new(stats.DiskBytes+stats.WorkspaceBytes)
			}
			return nil
		})
	}
	_ = measuring.Wait() // none fails
	return map[string]any{"sandboxes": list}, err
}

func (s *microsandboxAPI) candidates(ctx context.Context, call *microsandbox.Request) ([]model.Sandbox, error) {
	if !call.Exact() {
		return s.Manager.List(ctx)
	}
	box, err := s.Manager.Get(ctx, call.Name())
	if err != nil {
		return nil, ignoreMissing(err)
	}
	entryOf(ctx).Labels = box.Labels
	return []model.Sandbox{box}, nil
}
