package mounts

import (
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/tarutil"
)

// FillHome copies an image's files into a new workspace that is about to hide them, if that is the
// home of the sandbox's added user. The guest has just booted, and r has its account. It returns
// what the record's Initial is to be.
func (set *Set) FillHome(ctx context.Context, r record.Record) (record.Initial, error) {
	w := set.Workspace
	if r.AddUser == "" || r.WorkspaceDir() != "/home/"+r.AddUser || w.writer() == nil || !w.writer().Created() {
		return r.Initial, nil
	}
	call := func(c link.FileCall) error {
		c.Path, c.User = []byte(r.WorkspaceDir()+"/"), "0:0"
		c.Stall, c.Frozen, c.StartLock = set.guest.Timeout, set.guest.Frozen, set.guest.NewCalls
		return set.guest.Agent.CallFile(ctx, c)
	}
	var dir proto.FileInfo
	if err := call(link.FileCall{FileCall: proto.FileCall{Op: proto.FileStat, MissingOK: true}, Result: &dir}); err != nil || dir.Mode == 0 {
		return r.Initial, err
	}
	owners, err := w.fs.MapOwner(ctx, vfs.Owner(r.Account))
	if err != nil {
		return r.Initial, err
	}
	archive, pipe := io.Pipe()
	var packing errgroup.Group
	packing.Go(func() error {
		err := call(link.FileCall{FileCall: proto.FileCall{Op: proto.FilePack, Name: []byte(".")}, Output: pipe, Result: new(tarutil.Summary)})
		pipe.CloseWithError(err)
		return nil // the reader reports it
	})
	err = ops.Overwrite(ctx, w.fs, archive, ops.HydrateOptions{Merge: true, Swap: owners})
	if err = errors.Join(err, archive.Close(), packing.Wait()); err == nil {
		// The other owners were stored for this one.
		_, err = w.fs.SetAttr(ctx, vfs.RootIno, vfs.SetUID|vfs.SetGID, vfs.Inode{Owner: owners.Stored})
	}
	if err != nil {
		return r.Initial, fmt.Errorf("copy the image's %s into the workspace: %w", r.WorkspaceDir(), err)
	} else if w.fs.Usage().Inodes <= 1 {
		return r.Initial, nil
	}
	return workspaces.KeepFilled(ctx, w.writer(), r)
}
