// Package fs mounts workspaces: named, writable POSIX trees that live in a store.
//
// A store is a bucket and prefix, or a local directory. A workspace has one
// writer at a time, which holds its lease. A change is in that writer's local
// journal when its call returns, and in the store within seconds, or when
// fsync, Sync or Unmount returns.
//
// MountBucket shows the ordinary objects of a bucket instead, and needs no store.
package fs

import (
	"context"
	"log/slog"
	"time"

	"wsfs/internal/base/mountpoint"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
)

// Causes of failure in this package and in package snapshot, for errors.Is.
var (
	ErrInvalid    = volume.ErrInvalid
	ErrNotFound   = volume.ErrNotFound
	ErrExists     = volume.ErrExists
	ErrInUse      = volume.ErrInUse
	ErrLeaseLost  = volume.ErrLeaseLost
	ErrDamaged    = pack.ErrDamaged
	ErrMountBusy  = mountpoint.ErrBusy
	ErrConflict   = objstore.ErrConflict
	ErrEncryption = objstore.ErrEncryption
)

type (
	// BusyError reports that another writer holds a workspace: its Holder, Until
	// its lease ends.
	BusyError = volume.BusyError
	// Holder is the Host, PID and Purpose of the process that has a lease.
	Holder = volume.Holder
	// Owner is a UID and a GID.
	Owner = vfs.Owner
	// Status describes a workspace and its holder, or a bucket mount, as `wsfs status --json` does.
	Status = control.Status
)

// Config names a store. The zero value is the default local directory. The login
// comes from the AWS environment variables and shared files.
type Config struct {
	Store     string // s3://BUCKET/PREFIX or a directory
	Endpoint  string // of an S3 server other than AWS
	Region    string // of the bucket, if the server does not name it
	SSE       string // server-side encryption: "s3", "kms" or "kms:KEY-ID"
	Namespace string
	StateDir  string // for journals, the cache and sockets
	CacheSize int64  // bytes of local disk for the cache and a journal
	Log       *slog.Logger
}

// Store is one namespace of a store. It is safe for concurrent use.
type Store volume.Store

// Open opens a store, and makes it at first use.
func Open(ctx context.Context, cfg Config) (*Store, error) {
	s, err := volume.OpenStore(ctx, volume.Config{
		Store:     objstore.Config{URL: cfg.Store, Endpoint: cfg.Endpoint, Region: cfg.Region, SSE: cfg.SSE},
		Namespace: cfg.Namespace, StateDir: cfg.StateDir, CacheSize: cfg.CacheSize, Log: cfg.Log,
	})
	return (*Store)(s), err
}

// inner converts the pointer back. A Store is a volume.Store without its methods, which
// are not public.
func (s *Store) inner() *volume.Store { return (*volume.Store)(s) }

// Close frees the Store's caches. Unmount its mounts first.
func (s *Store) Close() { s.inner().Close() }

// Workspace is an entry of List, as of its last commit.
type Workspace struct {
	Name       string    `json:"name"`
	Bytes      int64     `json:"bytes"`
	Inodes     int64     `json:"inodes"`
	Created    time.Time `json:"created"`
	LastCommit time.Time `json:"last_commit,omitzero"`
	// Holder is nil unless a lease is running.
	Holder *Holder `json:"holder,omitempty"`
	// Origin is what the workspace was forked or recovered from.
	Origin string `json:"origin,omitempty"`
	// Recovered marks a workspace that holds what a replaced writer of Origin had
	// not committed.
	Recovered bool `json:"recovered,omitempty"`
}

// List returns the workspaces by name. It first stores what dead writers on
// this host left in their journals.
func (s *Store) List(ctx context.Context) ([]Workspace, error) {
	if err := s.inner().ReplayAll(ctx); err != nil {
		s.inner().Log().Warn("cannot replay a journal, so its changes are not listed", "error", err)
	}
	heads, err := s.inner().Heads(ctx, nil)
	if err != nil {
		return nil, err
	}
	control.ClearRemoved(ctx, s.inner(), heads...)
	list := []Workspace{}
	for _, h := range heads {
		if h.State != volume.Live || volume.IsInternal(h.Name) {
			continue
		}
		w := Workspace{
			Name: h.Name, Bytes: h.Root.Bytes, Inodes: h.Root.Inodes, Created: h.Created, LastCommit: h.Committed,
			Origin: h.Origin, Recovered: h.Recovered,
		}
		if h.Lease != nil && time.Now().Before(h.Lease.Expires) {
			w.Holder = &h.Lease.Holder
		}
		list = append(list, w)
	}
	return list, nil
}

// Status describes one workspace.
func (s *Store) Status(ctx context.Context, name string) (Status, error) {
	if err := volume.CheckName("workspace", name); err != nil {
		return Status{}, err
	}
	return control.Stat(ctx, s.inner(), name)
}
