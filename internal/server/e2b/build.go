package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/build"
	"wsfs/sandbox/model"
)

// A build is registered, gets its archives, and is started, each at any daemon. The last one runs it,
// and keeps its status and its log in the store.

const (
	// maxBuilds bounds those of a namespace that run or wait for their turn on one daemon.
	maxBuilds = 64

	// A daemon stores the log of a build every logInterval if it has grown, and otherwise every
	// buildRenewal. A build whose log is older than buildLease has failed.
	logInterval, buildRenewal, buildLease = time.Second, 10 * time.Second, 2 * time.Minute

	// reportTimeout bounds the storing of a build's result.
	reportTimeout = time.Minute
)

var buildRoutes = []route{
	{pattern: "POST /v3/templates", action: "register-build", serve: registerBuild},
	{pattern: "GET /templates/{template}/files/{hash}", action: "offer-build-files", serve: offerBuildFiles},
	{pattern: "PUT /templates/{template}/files/{hash}", action: "upload-build-files", body: upload, token: uploadToken, serve: uploadBuildFiles},
	{pattern: "POST /v2/templates/{template}/builds/{build}", action: "start-build", serve: startBuild},
	{pattern: "GET /templates/{template}/builds/{build}/status", action: "get-build", serve: getBuildStatus},
}

func registerBuild(c *call) error {
	var in struct {
		Name     string   `json:"name"`
		Alias    string   `json:"alias"` // in older releases
		Tags     []string `json:"tags"`
		CPUCount int      `json:"cpuCount"`
		MemoryMB int      `json:"memoryMB"`
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	reference := cmp.Or(in.Name, in.Alias)
	name, tag := splitTag(reference)
	if name != reference || len(in.Tags) == 0 {
		in.Tags = append(in.Tags, tag)
	}
	tags := slices.Compact(slices.Sorted(slices.Values(in.Tags)))
	if err := checkTemplateName(name); err != nil {
		return err
	}
	now := time.Now().UTC()
	b := &templateBuild{ID: newBuildID(), Status: waiting, Created: now, Updated: now, CPUs: in.CPUCount, MemoryMiB: in.MemoryMB, Wanted: tags}
	c.entry.Target = name + " " + b.ID
	_, err := c.templates.update(c.ctx, name, func(t *template) error {
		if unfinished := slices.DeleteFunc(slices.Clone(t.Builds), (*templateBuild).finished); len(unfinished) >= maxUnfinished {
			// One that was never started gives way.
			i := slices.IndexFunc(t.Builds, func(b *templateBuild) bool { return b.Status == waiting })
			if i < 0 {
				return errcode.Errorf(errcode.Limit, "template %s has %d builds under way", name, maxUnfinished)
			}
			t.Builds = slices.Delete(t.Builds, i, i+1)
		}
		if t.build(b.ID) == nil {
			t.Builds = append(t.Builds, b)
		}
		return t.fits(tags)
	})
	if err != nil {
		return err
	}
	return c.send(http.StatusAccepted, map[string]any{
		"templateID": name, "buildID": b.ID, "public": false, "names": []string{name}, "aliases": []string{name}, "tags": tags,
	})
}

func newBuildID() string {
	random := make([]byte, 16)
	_, _ = rand.Read(random) // never fails
	return uuidOf(random)
}

func errNoBuild(name, id string) error {
	return errcode.Errorf(errcode.NotFound, "template %.100q has no build %.40q", name, id)
}

func startBuild(c *call) error {
	var in buildRequest
	if err := c.decode(&in); err != nil {
		return err
	}
	r := &buildRun{Namespace: c.Namespace, template: c.r.PathValue("template"), id: c.r.PathValue("build"), record: c.host.Recorder(c.ctx)}
	var err error
	if r.spec, err = c.templates.buildSpec(c.ctx, r.template, in); err != nil {
		return err
	} else if c.manager.Draining() {
		return sandbox.ErrDraining
	} else if !c.builds.TryAcquire(1) {
		return errcode.Errorf(errcode.Limit, "this daemon has %d builds under way; try again later", maxBuilds)
	}
	_, err = c.templates.update(c.ctx, r.template, func(t *template) error {
		b := t.build(r.id)
		if b == nil {
			return errNoBuild(r.template, r.id)
		} else if b.Status != waiting {
			return errcode.Errorf(errcode.WrongState, "the build's status is %q; register another", b.Status)
		}
		b.Status, b.Updated, b.Checkpoint = building, time.Now().UTC(), checkpointOfBuild(r.template, r.id)
		r.spec.Name, r.spec.CPUs, r.spec.MemoryMiB = b.Checkpoint, b.CPUs, b.MemoryMiB
		return nil
	})
	if err != nil {
		c.builds.Release(1)
		return err
	}
	c.entry.Target = r.template + " " + r.id
	if r.entry = *c.entry; !c.manager.Go(r.run) {
		ended, cancel := context.WithCancel(c.ctx)
		cancel()
		r.run(ended) // which only reports that
	}
	return c.send(http.StatusAccepted, struct{}{})
}

// buildRun is a build on the daemon that runs it.
type buildRun struct {
	*Namespace
	template, id string
	spec         build.Spec
	log          logWriter

	entry  audit.Entry // of the request that started it
	record func(audit.Entry)

	finalizing bool // the start or ready command has begun
}

var (
	errBuildDisowned = errcode.New(errcode.Interrupted, "the build was given up, or its template was deleted")
	errDaemonStopped = errcode.New(errcode.Interrupted, "the daemon that ran the build has stopped; build again")
)

func (r *buildRun) run(daemon context.Context) {
	defer r.builds.Release(1)
	ctx, cancel := context.WithCancelCause(daemon)
	var renewing sync.WaitGroup
	ended := make(chan struct{})
	renewing.Go(func() { cancel(r.keepAlive(ctx, ended)) })
	made, err := r.builder.Build(ctx, r.spec, nil, r.note)
	close(ended)
	renewing.Wait()
	if err != nil && daemon.Err() != nil {
		err = errDaemonStopped
	}

	ctx, stop := context.WithTimeout(context.WithoutCancel(daemon), reportTimeout)
	defer stop()
	if failure := r.report(ctx, made, err); failure != nil {
		r.store.Log().Warn("cannot store the result of a build", "template", r.template, "build", r.id, "error", failure)
		err = cmp.Or(err, failure)
	}
	r.audit("e2b-build-end", "", "", err)
	r.templates.tidyLater(r.template)
}

// audit keeps no text of a step or an error, which may hold a secret.
func (r *buildRun) audit(action, sandbox, step string, err error) {
	e := r.entry
	e.Action, e.Sandbox, e.Target, e.Outcome = action, sandbox, strings.TrimSpace(e.Target+" "+step), audit.OK
	if err != nil {
		e.Code, e.Outcome = string(errcode.Of(err)), audit.OutcomeOf(errcode.Of(err))
	}
	r.record(e)
}

// note takes the builder's events.
func (r *buildRun) note(e build.Event) error {
	if e.Step == "" {
		r.log.addOutput(e.Stream, e.Data)
		if e.Note != "" {
			r.log.add("warn", e.Note)
		}
		return nil
	}
	step, text := strconv.Itoa(e.Line), e.Step
	if e.Line > 0 {
		text = fmt.Sprintf("[%d] %s", e.Line, e.Step)
	} else if e.Sandbox != "" {
		step, text, r.finalizing = e.Step, "[finalize] the "+strings.TrimPrefix(e.Step, "--")+" command", true
	}
	if e.Cached {
		text = "CACHED " + text
	}
	if r.log.beginStep(text); e.Sandbox != "" {
		r.audit("e2b-build-step", e.Sandbox, step, nil)
	}
	return nil
}

// keepAlive stores the log until the build has ended. It returns an error if the build is to end.
func (r *buildRun) keepAlive(ctx context.Context, ended <-chan struct{}) error {
	renewed, stored := time.Now(), 0
	for ticks := time.Tick(logInterval); ; {
		select {
		case <-ended:
			return nil
		case <-ticks:
		}
		log := r.log.contents()
		due := time.Since(renewed) >= buildRenewal
		if due {
			renewed = time.Now()
			if t, err := r.templates.read(ctx, r.template); err == nil && !t.isBuilding(r.id) {
				return errBuildDisowned
			}
		}
		if (due || len(log.Entries) > stored) && r.templates.writeLog(ctx, r.id, log) == nil { // or else the next tick tries again
			stored = len(log.Entries)
		}
	}
}

func (t *template) isBuilding(id string) bool {
	b := t.build(id)
	return b != nil && b.Status == building
}

// report stores the whole log, and then the result. Only now do the tags move.
func (r *buildRun) report(ctx context.Context, made model.Checkpoint, buildErr error) error {
	var failure buildFailure
	if buildErr != nil {
		failure = r.explain(buildErr)
		r.log.add("error", failure.Message)
	} else {
		r.log.add("info", "the template is ready, as the checkpoint "+made.Name)
	}
	logErr := r.templates.writeLog(ctx, r.id, r.log.contents())
	t, err := r.templates.update(ctx, r.template, func(t *template) error {
		b := t.build(r.id)
		switch {
		case b != nil && b.Status == ready: // by a PUT of this call's whose reply was lost
		case !t.isBuilding(r.id):
			return errBuildDisowned
		case buildErr != nil:
			b.fail(failure)
		case t.fits(b.Wanted) != nil:
			b.fail(buildFailure{t.fits(b.Wanted).Error(), "finalize"})
		default:
			t.tag(b.ID, b.Wanted)
			b.Status, b.Updated, b.Wanted = ready, time.Now().UTC(), nil
			b.CPUs, b.MemoryMiB, b.DiskBytes = made.CPUs, made.MemoryMiB, made.DiskBytes
			if recipe := r.spec.Recipe; r.spec.Start+r.spec.Ready != "" {
				b.Start = startCommand{r.spec.Start, r.spec.Ready, cmp.Or(recipe.StartUser, made.Config.User), cmp.Or(recipe.StartDir, made.Config.WorkDir)}
			}
		}
		return nil
	})
	if !errors.Is(err, errBuildDisowned) {
		return errors.Join(err, logErr)
	} else if t.build(r.id) == nil {
		logErr = r.templates.removeLog(ctx, r.id)
	}
	return errors.Join(logErr, r.templates.removeCheckpoint(ctx, r.spec.Name))
}

func (r *buildRun) explain(err error) buildFailure {
	failure := buildFailure{Message: fmt.Sprintf("%.2000s", err.Error()), Step: "base"}
	if step, ok := errors.AsType[*build.StepError](err); ok {
		failure.Step = strconv.Itoa(step.Number)
		if output := r.log.lastOutput(); output != "" && errcode.Of(err) == errcode.CannotRun {
			failure.Message += fmt.Sprintf(", after printing %q", output)
		}
	} else if r.finalizing {
		failure.Step = "finalize"
	}
	return failure
}

func getBuildStatus(c *call) error {
	name, id := c.r.PathValue("template"), c.r.PathValue("build")
	query, err := c.queryWith("logsOffset", "limit")
	if err != nil {
		return err
	}
	offset, offsetErr := strconv.ParseUint(cmp.Or(query.Get("logsOffset"), "0"), 10, 31)
	limit, limitErr := strconv.ParseUint(cmp.Or(query.Get("limit"), strconv.Itoa(maxLogBytes)), 10, 31)
	if offsetErr != nil || limitErr != nil {
		return errcode.Errorf(errcode.Invalid, "logsOffset and limit are numbers from 0 on")
	}
	t, err := c.templates.current(c.ctx, name)
	if err != nil {
		return err
	}
	b := t.build(id)
	if b == nil {
		return errNoBuild(name, id)
	}
	log, err := c.templates.readLog(c.ctx, id) // after the status, so a finished build has all of it
	if err != nil {
		return err
	}
	entries := log.Entries[min(int(offset), len(log.Entries)):]
	entries = append([]logEntry{}, entries[:min(int(limit), len(entries))]...)
	lines := make([]string, len(entries))
	for i, entry := range entries {
		lines[i] = entry.Message
	}
	return c.send(http.StatusOK, struct {
		TemplateID string        `json:"templateID"`
		BuildID    string        `json:"buildID"`
		Status     string        `json:"status"`
		Reason     *buildFailure `json:"reason,omitempty"`
		Entries    []logEntry    `json:"logEntries"`
		Lines      []string      `json:"logs"`
	}{name, id, b.Status, b.Failure, entries, lines})
}
