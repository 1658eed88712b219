package mcp

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"wsfs/client"
)

const (
	// idlePause pauses a sandbox that a model has forgotten, and runLimit one in which it has left
	// something busy. Neither loses anything.
	idlePause = 10 * time.Minute
	runLimit  = 4 * time.Hour

	// maxListed bounds a list of sandboxes or of paths, and maxRecent one of jobs or of snapshots.
	maxListed = 200
	maxRecent = 30
)

func (box toolbox) addSandboxTools() {
	add(box, tool{"create", "Create a sandbox", reachesOut,
		"Create a sandbox: a Linux virtual machine in which to run commands and keep files, apart from the user's computer. " +
			"It can reach only the hosts in egress, so name now all that you will download from. " +
			"It pauses after 10 idle minutes, or 4 hours of running, and the next call wakes it with nothing lost.",
	}, Caller.create)
	listing := tool{"list", "List sandboxes, jobs and snapshots", readsOnly,
		"List the sandboxes. With sandbox, describe that one, with its latest jobs and snapshots."}
	if box.confined {
		listing.title, listing.description = "Describe the sandbox", "Describe the sandbox, with its latest jobs and snapshots."
	}
	add(box, listing, Caller.list)
	add(box, tool{"expose", "Expose a port", repeatable | reachesOut,
		"Get a URL at which the user can open a web server (HTTP or WebSocket) that runs in the sandbox. " +
			"Start the server first, with run and server=true; it may listen on localhost. " +
			"The URL has a token that lets anyone in for an hour. Call this again for a new one.",
	}, Caller.expose)
	add(box, tool{"fork", "Fork a sandbox", 0,
		"Copy a sandbox, with its files, installed packages and running processes, to try something without risk to the original. " +
			"merge brings the changes of the copy's workspace back. The copy has none of the original's snapshots or exposed ports.",
	}, Caller.fork)
	add(box, tool{"pause", "Pause a sandbox", repeatable,
		"Pause a sandbox that you are done with for now, so that it takes no memory or CPU. Its files and processes are kept, " +
			"but its network connections are cut. The next call that needs it wakes it.",
	}, Caller.pause)
	add(box, tool{"remove", "Remove a sandbox", destroys | repeatable,
		"Delete a sandbox for good, with its processes, files and snapshots. This cannot be undone, so use pause if the work may be needed. " +
			"Only a workspace that was named at its creation is kept. Remove only sandboxes that you made, unless the user asks.",
	}, Caller.remove)
}

type sandboxInfo struct {
	Name          string   `json:"name"`
	State         string   `json:"state"`
	Image         string   `json:"image"`
	WorkspacePath string   `json:"workspace_path" jsonschema:"The directory that has snapshots, diffs and undo"`
	Egress        []string `json:"egress" jsonschema:"The only hosts that it can reach"`
	Notices       []string `json:"notices,omitempty" jsonschema:"What went wrong or was lost; tell the user"`
}

func describe(box client.Sandbox) sandboxInfo {
	return sandboxInfo{box.Name, string(box.State), box.Image, box.WorkspacePath, append([]string{}, box.Egress...), slices.Concat(box.Problems, box.Notices)}
}

type createInput struct {
	Name       string            `json:"name" jsonschema:"A new name, of letters, digits, '.', '_' and '-'"`
	Image      string            `json:"image,omitempty" jsonschema:"A container image, such as node:22-slim. The usual default is python:3.11-slim."`
	Egress     []string          `json:"egress,omitempty" jsonschema:"The hosts that it may reach on ports 80 and 443, such as pypi.org, files.pythonhosted.org or *.github.com; HOST:PORT for another port. The usual default is none."`
	MemoryMiB  int               `json:"memory_mib,omitempty" jsonschema:"512 by default"`
	CPUs       int               `json:"cpus,omitempty" jsonschema:"1 by default"`
	Env        map[string]string `json:"env,omitempty" jsonschema:"Variables for every command"`
	Secrets    []string          `json:"secrets,omitempty" jsonschema:"Secrets that the user has named to you. Commands get a placeholder in a variable, which becomes the value in HTTPS headers to the secret's hosts; egress must have those."`
	Workspace  string            `json:"workspace,omitempty" jsonschema:"The name of a stored workspace to work in, which outlives the sandbox and is made if new, or WORKSPACE@SNAPSHOT for a copy. By default it is empty, and is removed with the sandbox."`
	Checkpoint string            `json:"checkpoint,omitempty" jsonschema:"In place of an image, a prepared sandbox that the user has named to you"`
}

// mayPause is the part of a new sandbox's lifetime that any policy allows.
var mayPause = client.Lifetime{IdlePauseSeconds: idlePause.Seconds(), OnTTL: client.TTLPause}

func (c Caller) create(ctx context.Context, in createInput) (sandboxInfo, error) {
	if err := c.checkSecrets(ctx, in.Secrets); err != nil {
		return sandboxInfo{}, err
	}
	return c.makeSandbox(ctx, func(ctx context.Context) (client.Sandbox, error) {
		return c.Client.Create(ctx, client.Spec{
			Name: in.Name, Image: in.Image, From: in.Checkpoint, Workspace: in.Workspace, Egress: in.Egress, Secrets: in.Secrets,
			MemoryMiB: in.MemoryMiB, CPUs: in.CPUs, Env: in.Env, Labels: madeHere(), Lifetime: mayPause,
			TrackJobs: !strings.HasPrefix(in.Workspace, "s3://"),
		})
	})
}

func madeHere() map[string]string { return map[string]string{"made-by": "mcp"} }

// checkSecrets refuses a secret whose value would enter the guest, from where any command could print it.
func (c Caller) checkSecrets(ctx context.Context, names []string) error {
	if len(names) == 0 {
		return nil
	}
	secrets, err := c.Client.Secrets(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		if !slices.ContainsFunc(secrets, func(s client.Secret) bool { return s.Name == name && len(s.Hosts) > 0 }) {
			return advise("There is no secret %q that is bound to hosts, and no other kind can be asked for here. Leave it out, or ask the user to bind it.", name)
		}
	}
	return nil
}

// makeSandbox gives a new sandbox runLimit, unless it has a time to live from its source or from the
// policy, which would refuse a longer one. That takes two calls, so it outlasts a cancellation for a while.
func (c Caller) makeSandbox(ctx context.Context, start func(context.Context) (client.Sandbox, error)) (sandboxInfo, error) {
	ctx, stop := outlast(ctx)
	defer stop()
	box, err := start(ctx)
	if err == nil && box.TTLSeconds == 0 {
		_, err = c.Client.Update(ctx, box.Name, client.Update{ID: box.ID, TTLSeconds: new(runLimit.Seconds())})
	}
	return describe(box), err
}

type forkInput struct {
	Sandbox string `json:"sandbox" jsonschema:"The sandbox to copy"`
	Name    string `json:"name" jsonschema:"A new name, for the copy"`
}

func (c Caller) fork(ctx context.Context, in forkInput) (sandboxInfo, error) {
	return c.makeSandbox(ctx, func(ctx context.Context) (client.Sandbox, error) {
		return c.Client.ForkSandbox(ctx, in.Sandbox, client.ForkSpec{Name: in.Name, Labels: madeHere(), Lifetime: mayPause})
	})
}

type listInput struct {
	Sandbox string `json:"sandbox,omitempty" jsonschema:"Describe only this one"`
}

func (in *listInput) confine(sandbox string) { in.Sandbox = sandbox }

type listResult struct {
	Sandboxes []sandboxInfo  `json:"sandboxes" jsonschema:"The newest first"`
	Jobs      []listedJob    `json:"jobs,omitempty" jsonschema:"The latest last"`
	Snapshots []snapshotInfo `json:"snapshots,omitempty" jsonschema:"The latest last"`
	Notes     []string       `json:"notes,omitempty" jsonschema:"What was left out"`
}

type listedJob struct {
	Command string `json:"command"`
	jobInfo
}

func (c Caller) list(ctx context.Context, in listInput) (listResult, error) {
	if in.Sandbox != "" {
		return c.listOne(ctx, in.Sandbox)
	}
	all, err := c.Client.Sandboxes(ctx)
	slices.SortStableFunc(all, func(a, b client.Sandbox) int { return b.Created.Compare(a.Created) })
	result := listResult{Sandboxes: []sandboxInfo{}}
	for _, box := range all[:min(len(all), maxListed)] {
		box.Notices = nil
		result.Sandboxes = append(result.Sandboxes, describe(box))
	}
	result.leftOut(len(all)-maxListed, "sandboxes")
	return result, err
}

func (c Caller) listOne(ctx context.Context, name string) (listResult, error) {
	box, err := c.Client.Sandbox(ctx, name)
	if err != nil {
		return listResult{}, err
	}
	result := listResult{Sandboxes: []sandboxInfo{describe(box)}}
	jobs, err := c.Client.Jobs(ctx, name)
	if err != nil {
		result.Notes = append(result.Notes, "Its jobs are not listed: "+cause(err))
	}
	for i, job := range jobs {
		if i >= len(jobs)-maxRecent || !job.Done {
			result.Jobs = append(result.Jobs, listedJob{job.Command, describeJob(job)})
		}
	}
	result.leftOut(len(jobs)-len(result.Jobs), "jobs")
	snapshots, err := c.Client.History(name).Log(ctx)
	if err != nil {
		result.Notes = append(result.Notes, "Its snapshots are not listed: "+cause(err))
	}
	for _, snapshot := range snapshots[max(0, len(snapshots)-maxRecent):] {
		result.Snapshots = append(result.Snapshots, describeSnapshot(snapshot))
	}
	result.leftOut(len(snapshots)-maxRecent, "snapshots")
	return result, nil
}

func (r *listResult) leftOut(count int, what string) {
	if count > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("%d older %s are left out.", count, what))
	}
}

type exposeInput struct {
	named
	Port uint16 `json:"port" jsonschema:"The port on which the server listens"`
}

type exposeResult struct {
	URL     string    `json:"url"`
	Expires time.Time `json:"expires,omitzero"`
}

func (c Caller) expose(ctx context.Context, in exposeInput) (exposeResult, error) {
	ports, err := c.Client.Ports(ctx, in.Sandbox)
	if err != nil {
		return exposeResult{}, err
	}
	for _, port := range ports {
		if port.Public && port.GuestPort == int(in.Port) && in.Port != 0 { // exposing it again would make it private
			return exposeResult{URL: port.URL}, nil
		}
	}
	port, err := c.Client.Expose(ctx, in.Sandbox, int(in.Port), client.PortSpec{})
	return exposeResult{port.URL, port.Expires}, err
}

func (c Caller) pause(ctx context.Context, in named) (sandboxInfo, error) {
	box, err := c.Client.Sandbox(ctx, in.Sandbox)
	if err == nil && box.AutoResume == client.ResumeNever && box.State == client.Running {
		return sandboxInfo{}, advise("Sandbox %s was not paused, because it is set so that no tool could wake it. Leave it running, or ask the user.", box.Name)
	} else if err == nil {
		box, err = c.Client.Pause(ctx, in.Sandbox)
	}
	return describe(box), err
}

type removeInput struct {
	Sandbox string `json:"sandbox" jsonschema:"The sandbox's name"`
}

func (c Caller) remove(ctx context.Context, in removeInput) (client.Removal, error) {
	return c.Client.Delete(ctx, in.Sandbox, client.DeleteOptions{})
}

// wake sees to it that a sandbox takes commands. One that somebody has stopped stays so.
func (c Caller) wake(ctx context.Context, name string) error {
	box, err := c.Client.Sandbox(ctx, name)
	switch {
	case err != nil || box.Moving: // any call wakes a moving one
	case box.State == client.Stopped || box.State == client.Paused && box.AutoResume == client.ResumeNever:
		return advise("Sandbox %s is %s, and only the user can make it run again, so ask them. diff still shows its changes.", name, box.State)
	case box.State == client.Paused:
		_, err = c.Client.Resume(ctx, name)
	case box.State == client.Lost:
		if box, err = c.Client.Start(ctx, name); err == nil {
			return advise("Sandbox %s had crashed, and has now been booted again. Its processes are gone, and its last writes may be. "+
				"This call did nothing else, so make it again.\n%s", name, strings.Join(box.Notices, "\n"))
		}
	}
	return err
}
