package sandbox

import (
	"context"
	"errors"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// This file turns the names that users give into trees in the store, and those back into names.

// A point in a sandbox's history is the name of a snapshot, or one of these prefixes and then a name or an ID.
// No snapshot's name has a colon.
const (
	InCheckpoint = "checkpoint:" // and a name: the workspace in that checkpoint
	BeforeJob    = "before-job:" // and the ID of a tracked job
	AfterJob     = "after-job:"  // and the ID of a tracked job that has ended
)

// validatePoint fails if text cannot be a point.
func validatePoint(text string) error {
	kind, name, found := strings.Cut(text, ":")
	switch kind += ":"; {
	case !found:
		return volume.CheckName("snapshot", text)
	case kind == InCheckpoint:
		return volume.CheckName("checkpoint", name)
	case isJobPoint(text) && name != "" && len(name) <= maxJobID:
		return nil
	}
	return errcode.Errorf(errcode.Invalid, "%.120q is not a snapshot's name, %sNAME, %sID or %sID", text, InCheckpoint, BeforeJob, AfterJob)
}

// maxJobID is more than the length of any job's ID.
const maxJobID = 64

func isJobPoint(point string) bool {
	return strings.HasPrefix(point, BeforeJob) || strings.HasPrefix(point, AfterJob)
}

// sandboxTree is a point in a sandbox's history, or without one its files as they are now.
type sandboxTree struct {
	of    record.Record
	point string
}

// needsHolder reports whether the store alone cannot say what the tree is while its sandbox runs.
func (t sandboxTree) needsHolder() bool { return t.point == "" || isJobPoint(t.point) }

func (t sandboxTree) String() string { return strings.TrimSuffix(t.of.Name+"@"+t.point, "@") }

// storedTree is where the store has a sandboxTree.
type storedTree struct {
	volume.Spec
	checkpoint *record.Record // set if it is the workspace of one
}

// find returns the record of a sandbox that has a history, wherever the sandbox is.
func (h History) find(ctx context.Context, name string) (record.Record, error) {
	if v := h.registry.vm(name); v != nil {
		r := v.claim.Record()
		return r, h.checkHasHistory(r)
	}
	r, err := h.records.Existing(ctx, name)
	if err != nil {
		return r, err
	}
	return r, h.checkHasHistory(r)
}

func (h History) checkHasHistory(r record.Record) error {
	switch {
	case !r.HasWorkspace():
		return errcode.Errorf(errcode.Invalid, "the workspace of sandbox %s is a bucket mount, which has no history; "+
			"`wsfs import` copies objects into a workspace", r.Name)
	case r.State == model.Starting && (r.Copying || r.NeverRan()):
		return errcode.Errorf(errcode.Busy, "sandbox %s is still being made; try again", r.Name)
	case r.State == model.Removing || r.NeverRan() && !r.Copying:
		return &model.StateError{Sandbox: r.Name, State: r.State, Labels: r.Labels}
	}
	return checkComplete(r)
}

// findTree reads SANDBOX or SANDBOX@POINT.
func (h History) findTree(ctx context.Context, text string) (t sandboxTree, err error) {
	name, point, found := strings.Cut(text, "@")
	if found {
		if err := validatePoint(point); err != nil {
			return t, err
		}
	}
	r, err := h.find(ctx, name)
	return sandboxTree{r, point}, err
}

// locate returns where the store has a tree. Without a point, it syncs a sandbox that another daemon
// holds, and the caller must sync one that runs here. For a job's point, the caller must not have the
// sandbox's lock.
func (h History) locate(ctx context.Context, t sandboxTree) (found storedTree, err error) {
	if found.Workspace = t.of.WorkspaceName(); t.point == "" {
		return found, h.reach(ctx, t.of)
	} else if err := validatePoint(t.point); err != nil {
		return found, err
	}
	switch checkpoint, inCheckpoint := strings.CutPrefix(t.point, InCheckpoint); {
	case inCheckpoint:
		return h.locateCheckpoint(ctx, checkpoint)
	case t.point == Created:
		found.Spec, err = h.workspaces.Initial(ctx, t.of)
	default:
		found.Snapshot, err = h.snapshotAt(ctx, t.of.Name, t.point)
	}
	return found, err
}

func (h History) locateCheckpoint(ctx context.Context, name string) (storedTree, error) {
	checkpoint, err := h.checkpoints.whole(ctx, name)
	switch {
	case err != nil:
	case !checkpoint.HasWorkspace():
		err = errcode.Errorf(errcode.Invalid, "the workspace of checkpoint %s is a bucket mount, whose files it does not keep", name)
	case checkPersisted(checkpoint) != nil:
		err = errcode.Errorf(errcode.WrongState, "the disk of checkpoint %s may have writes that its workspace lacks; "+
			"roll back to it, or run `snapd create --from %[1]s`", name)
	}
	return storedTree{volume.Spec{Workspace: checkpoint.WorkspaceName()}, &checkpoint}, err
}

// confirm fails if the checkpoint was replaced while its tree was being opened or borrowed.
func (h History) confirm(ctx context.Context, t storedTree) error {
	if t.checkpoint == nil {
		return nil
	}
	return h.checkpoints.confirm(ctx, *t.checkpoint)
}

// reach fails unless this daemon can see all that a sandbox's jobs have written.
func (h History) reach(ctx context.Context, r record.Record) error {
	if err := checkPersisted(r); err != nil {
		return err
	}
	err := h.records.HeldElsewhere(r)
	if holder, ok := errors.AsType[*model.HeldElsewhereError](err); ok && h.peer != nil && r.Name != h.name {
		return h.peer(ctx, holder)
	}
	return err
}

func checkPersisted(r record.Record) error {
	if !r.DiskAhead || r.ReadOnly {
		return nil
	}
	return errcode.Errorf(errcode.WrongState, "the disk of sandbox %s may have writes that its workspace lacks; `snapd start %[1]s` persists them", r.Name)
}

// read opens a tree, which the caller closes.
func (h History) read(ctx context.Context, t sandboxTree) (*volume.Reader, error) {
	stored, err := h.locate(ctx, t)
	if err != nil {
		return nil, inTermsOf(err, t.of)
	}
	reader, err := control.Read(ctx, h.store, stored.Spec)
	if err != nil {
		return nil, stored.reword(inTermsOf(err, t.of))
	} else if err := h.confirm(ctx, stored); err != nil {
		reader.Close()
		return nil, err
	}
	return reader, nil
}

// reword makes an error about the workspace of a checkpoint speak of the checkpoint.
func (t storedTree) reword(err error) error {
	if err == nil || t.checkpoint == nil {
		return err
	}
	name := "checkpoint " + t.checkpoint.Name
	return &rewordedError{err, strings.NewReplacer("workspace "+t.Workspace, name, t.Workspace, name).Replace(err.Error())}
}

// rewordedError is an error with another message.
type rewordedError struct {
	error
	message string
}

func (e *rewordedError) Error() string { return e.message }
func (e *rewordedError) Unwrap() error { return e.error }

// inTermsOf makes an error about workspaces speak of their sandboxes, which callers can name.
func inTermsOf(err error, sandboxes ...record.Record) error {
	if err == nil {
		return nil
	}
	var pairs []string
	for _, r := range sandboxes {
		workspace := r.WorkspaceName()
		pairs = append(pairs, "`wsfs log "+workspace+"`", "`snapd log "+r.Name+"`", "snapshot "+workspace+"@", "snapshot "+r.Name+"@")
		if r.HasPrivateWorkspace() {
			pairs = append(pairs, "`wsfs status "+workspace, "`snapd status "+r.Name, "workspace "+workspace, "the workspace of sandbox "+r.Name, workspace, r.Name)
		}
	}
	return &rewordedError{err, strings.NewReplacer(pairs...).Replace(err.Error())}
}
