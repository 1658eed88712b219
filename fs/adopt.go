package fs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/fuse/keeper"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/fuse/workspacefs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// A mount that the wsfs command makes has a keeper, whose Handover it finds in the context.
// If that has files, Mount and MountBucket do not mount anything. They adopt the mount of a
// server that died.

// mountState is what the successor of a workspace's server must know.
type mountState struct {
	Session volume.Token
	Point   *volume.Point // of a read-only mount that does not follow
}

// handOver gives the mount to its keeper, if it has one.
func (m *Mount) handOver(ctx context.Context, saved mountState) error {
	handover := keeper.From(ctx)
	if handover == nil {
		return nil
	}
	files := []*os.File{m.ledgerFile}
	if m.follower != nil {
		file, err := device.MemoryFile("wsfs-point")
		if err != nil {
			return err
		}
		m.follower.saved, files = &pointFile{file: file}, append(files, file)
		if err := m.follower.saved.save(m.fs.Shown().Point(), time.Now()); err != nil {
			return err
		}
	}
	return m.device.HandOver(handover, m.dir, m.fs.Store().Config().StateDir, dispatch.MaxMessage, saved, files...)
}

// newLedger keeps the connection's state in a file only if there is a keeper.
func (m *Mount) newLedger(ctx context.Context) (err error) {
	if keeper.From(ctx) != nil {
		m.ledgerFile, err = device.MemoryFile("wsfs-ledger")
	}
	m.ledger = ledger.Create(m.ledgerFile)
	return err
}

// adopt fills m from the keeper's Handover. After a failure the process must exit.
func (s *Store) adopt(ctx context.Context, m *Mount, spec volume.Spec, opts MountOptions) (err error) {
	var saved mountState
	handover := keeper.From(ctx)
	files, shown := []**os.File{&m.ledgerFile}, new(pointFile)
	if opts.Follow {
		files = append(files, &shown.file)
	}
	if m.device, m.dir, err = device.Adopt(handover, &saved, files...); err == nil {
		m.ledger, err = ledger.Open(m.ledgerFile)
	}
	if err == nil && opts.Follow {
		err = s.followAgain(ctx, m, spec.Workspace, shown)
	} else if err == nil && saved.Point != nil {
		var r *volume.Reader
		r, err = s.inner().ReadAgain(ctx, *saved.Point)
		m.fs = vfs.New(r)
	} else if err == nil {
		open := m.writerOptions(opts, saved.Session)
		// Another process may hold the lease for this session, but only briefly, to
		// replay the journal or take a snapshot.
		open.Rejoin, open.TakeOver, open.Wait = true, false, volume.DefaultLease
		m.fs, err = vfs.Open(ctx, s.inner(), spec.Workspace, open)
	}
	if err == nil {
		err = m.connect(ctx, spec, opts.Owner, workspacefs.Adopt)
	}
	if errors.Is(err, volume.ErrSessionEnded) || errors.Is(err, workspacefs.ErrAmidReplace) || errors.Is(err, ledger.ErrUnusable) {
		handover.Clear()
	}
	return cannotAdopt(m.dir, err)
}

// followAgain goes on from the point that a dead server showed.
func (s *Store) followAgain(ctx context.Context, m *Mount, workspace string, shown *pointFile) error {
	point, currentAt, err := shown.load()
	if err != nil {
		return err
	}
	r, err := s.inner().ReadAgain(ctx, point)
	if err != nil {
		return err
	}
	m.fs, m.follower = vfs.Following(r), newFollower(workspace, currentAt)
	m.follower.saved = shown
	return nil
}

func cannotAdopt(dir string, err error) error {
	if err != nil {
		return fmt.Errorf("cannot go on with the mount on %s, whose server died: %w", dir, err)
	}
	return nil
}

// bucketState is mountState for a bucket mount.
type bucketState struct{ Spool string }

// adopt fills m from the keeper's Handover. After a failure the process must exit.
func (m *BucketMount) adopt(ctx context.Context, stateDir string, opts bucketfs.Options) (err error) {
	var saved bucketState
	var spool *os.File
	handover := keeper.From(ctx)
	if m.device, m.dir, err = device.Adopt(handover, &saved, &spool); err == nil {
		m.spool, m.spoolDir = spool, saved.Spool
		err = m.connect(ctx, stateDir, opts, bucketfs.Adopt)
	}
	if err != nil {
		handover.Clear() // nothing here depends on the bucket, so another try would fail too
	}
	return cannotAdopt(m.dir, err)
}
