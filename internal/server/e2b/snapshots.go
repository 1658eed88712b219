package e2b

import (
	"context"
	"net/http"
	"strings"
	"sync"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

const maxForks, forkTimeout = 20, 15 * time.Second

// snapshotLabel marks the checkpoints that are E2B's snapshots. Its value is the name that was asked for, if any.
const snapshotLabel = "e2b-snapshot"

var snapshotRoutes = []route{
	{pattern: "POST /sandboxes/{id}/fork", action: "fork-sandbox", scope: atHolder, serve: forkSandbox},
	{pattern: "POST /sandboxes/{id}/snapshots", action: "create-snapshot", scope: atHolder, serve: createSnapshot},
	{pattern: "GET /snapshots", action: "list-snapshots", serve: listSnapshots},
}

type forkResult struct {
	Sandbox *connection `json:"sandbox,omitempty"`
	Error   *plainError `json:"error,omitempty"`
}

// forkSandbox makes one paused copy of the sandbox, and the others of that, so that all are of one instant.
func forkSandbox(c *call) error {
	in := struct {
		Count   int    `json:"count"`
		Timeout *int32 `json:"timeout"`
	}{Count: 1}
	if err := c.decode(&in); err != nil {
		return err
	} else if in.Count < 1 || in.Count > maxForks {
		return errcode.Errorf(errcode.Invalid, "count is between 1 and %d", maxForks)
	}
	ttl, err := c.timeout(in.Timeout, forkTimeout)
	if err != nil {
		return err
	}
	copies, failures := make([]model.Sandbox, in.Count), make([]error, in.Count)
	c.ctx = context.WithoutCancel(c.ctx) // no time-out would end a copy that stays paused
	for i, source := 0, c.box.Name; i < in.Count; i, source = i+1, copies[0].Name {
		spec := model.Spec{NameByID: true, Stored: true, Lifetime: model.Lifetime{TTL: ttl}}
		if spec.RepeatKey, failures[i] = c.repeatKey(c.box.ID, in, i); failures[i] == nil {
			copies[i], failures[i] = c.manager.Fork(c.ctx, source, spec)
		}
		if failures[0] != nil {
			return failures[0]
		}
	}
	results := make([]forkResult, in.Count)
	var starting sync.WaitGroup
	for i := range copies {
		if failures[i] == nil {
			starting.Go(func() { results[i].Sandbox, failures[i] = c.startFork(copies[i]) })
		}
	}
	starting.Wait()
	for i, err := range failures {
		if err != nil {
			problem := c.host.Explain(c.ctx, err)
			results[i].Error = &plainError{problem.Status, problem.Message}
		}
	}
	c.entry.Target = copies[0].Name
	return c.send(http.StatusCreated, results)
}

// startFork brings a new copy up, or else removes it. One that has run is from an earlier request, and stays as it is.
func (c *call) startFork(box model.Sandbox) (*connection, error) {
	to, err := c.connectionTo(box)
	if err == nil && box.State == model.Paused && box.Ran == 0 {
		if err = c.exposePorts(box, c.box.PublicPorts && c.manager.Policy().MayPublishPorts() == nil); err == nil {
			_, err = c.manager.Resume(c.ctx, box.Name)
		}
		if err != nil {
			c.discard(box)
		}
	}
	if err != nil {
		return nil, err
	}
	return &to, nil
}

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`

	created time.Time
}

func snapshotOf(checkpoint model.Checkpoint) snapshotInfo {
	if name := checkpoint.Labels[snapshotLabel]; name != "" {
		return snapshotInfo{name, []string{name}, checkpoint.Created}
	}
	return snapshotInfo{checkpoint.Name, []string{}, checkpoint.Created}
}

func withoutDefaultTag(reference string) string { return strings.TrimSuffix(reference, ":"+defaultTag) }

func createSnapshot(c *call) error {
	var in struct {
		Name   string `json:"name"`
		Memory *bool  `json:"memory"`
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	take := func(name string) (model.Checkpoint, error) {
		return c.manager.Checkpoints().Create(c.ctx, c.box.Name, model.CheckpointSpec{
			Name: name, Cold: isOff(in.Memory), KeepEnv: true, Labels: map[string]string{snapshotLabel: withoutDefaultTag(in.Name)},
		})
	}
	var made model.Checkpoint
	var err error
	if in.Name == "" {
		made, err = take(volume.GeneratedName("snapshot"))
	} else {
		made, err = c.templates.addSnapshot(c.ctx, in.Name, take)
	}
	if err != nil {
		return err
	}
	c.entry.Target = made.Name
	return c.send(http.StatusCreated, snapshotOf(made))
}

func listSnapshots(c *call) error {
	query, err := c.queryWith("sandboxID", "name", "limit", "nextToken")
	if err != nil {
		return err
	}
	all, err := c.manager.Checkpoints().List(c.ctx, snapshotLabel)
	if err != nil {
		return err
	}
	newest := map[string]model.Checkpoint{} // one that was replaced stays for a moment
	for _, checkpoint := range all {
		if id := snapshotOf(checkpoint).SnapshotID; checkpoint.Problem == "" && !checkpoint.Created.Before(newest[id].Created) {
			newest[id] = checkpoint
		}
	}
	var found []snapshotInfo
	source, wanted := query.Get("sandboxID"), query.Get("name")
	for id, checkpoint := range newest {
		name, _ := splitTag(id)
		if (source == "" || source == checkpoint.SandboxID) && (wanted == "" || wanted == name || withoutDefaultTag(wanted) == id) {
			found = append(found, snapshotOf(checkpoint))
		}
	}
	return sendPage(c, found, func(info snapshotInfo) string { return byTime(info.created, info.SnapshotID) }, true)
}
