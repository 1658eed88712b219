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

// sandboxTree is a snapshot of a sandbox, or without one its files as they are now.
type sandboxTree struct {
	of       record.Record
	snapshot string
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

// findTree reads SANDBOX or SANDBOX@SNAPSHOT.
func (h History) findTree(ctx context.Context, text string) (t sandboxTree, err error) {
	name, snapshot, found := strings.Cut(text, "@")
	if found {
		if err := volume.CheckName("snapshot", snapshot); err != nil {
			return t, err
		}
	}
	r, err := h.find(ctx, name)
	return sandboxTree{r, snapshot}, err
}

// locate returns where the store has a snapshot, or without one the workspace. In that case it
// syncs a sandbox that another daemon holds. The caller must sync one that runs here.
func (h History) locate(ctx context.Context, r record.Record, snapshot string) (volume.Spec, error) {
	spec := volume.Spec{Workspace: r.WorkspaceName(), Snapshot: snapshot}
	switch snapshot {
	case Created:
		return h.workspaces.Initial(ctx, r)
	case "":
		return spec, h.reach(ctx, r)
	}
	return spec, volume.CheckName("snapshot", snapshot)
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
	spec, err := h.locate(ctx, t.of, t.snapshot)
	if err != nil {
		return nil, inTermsOf(err, t.of)
	}
	reader, err := control.Read(ctx, h.store, spec)
	return reader, inTermsOf(err, t.of)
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
