package fs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/base/mountpoint"
	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/fuse/keeper"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
)

// BucketOptions configures MountBucket. The zero value is ready to use.
type BucketOptions struct {
	// Endpoint, Profile and Region default to the AWS environment variables and shared files.
	Endpoint, Profile, Region string
	// Anonymous sends no keys, for a public bucket.
	Anonymous bool
	// SSE is as in Config.
	SSE      string
	ReadOnly bool
	// Owner is shown for every file. By default it is this process's user, except that root
	// sees and can change the owners in the objects' metadata.
	Owner *Owner
	// Refresh is how soon the changes of others show: 5 s by default.
	Refresh time.Duration
	// SpoolSize bounds the local disk for files being written: 16 GiB by default.
	SpoolSize int64
	// SyncTimeout is how long a request that fails is repeated: a minute by default.
	SyncTimeout time.Duration
	// Store names a store that a writable mount must not overlap. It is not opened.
	Store string
	// StateDir is as in Config.
	StateDir string
	Log      *slog.Logger
}

// BucketMount is a bucket's objects that this process serves on a directory. As
// with a Mount, other processes should use it.
type BucketMount struct {
	dir       string
	readOnly  bool
	abandoned []string // describes the files that earlier mounts did not upload
	spool     *os.File // holds the lock of spoolDir
	spoolDir  string
	server    *control.Server
	conn      *bucketfs.Conn
	device    *device.Device

	unmounting sync.Mutex    // held while detach runs; taken before handling
	handling   sync.Mutex    // held by each call of conn.Handle; guards ended
	ended      bool          // conn gets no more requests
	detached   chan struct{} // closed when ended is set
	ready      chan struct{} // closed once the fields above are set
	done       chan struct{} // closed once err is set
	err        error
}

// MountBucket shows the objects under s3://BUCKET/PREFIX as files in dir, and
// returns once that is usable. A file is uploaded by the time that its opener's
// close or an fsync returns. ctx bounds only the mounting.
//
// Inode numbers last only while the kernel caches a file. A seekdir to an earlier page of a
// listing is exact only if the directory has not changed.
func MountBucket(ctx context.Context, url, dir string, opts BucketOptions) (*BucketMount, error) {
	cfg, err := volume.Config{Store: objstore.Config{URL: opts.Store}, StateDir: opts.StateDir, Log: opts.Log}.Resolve()
	if err != nil {
		return nil, err
	}
	bucket := objstore.Config{
		URL: url, Endpoint: opts.Endpoint, Profile: opts.Profile, Region: opts.Region, Anonymous: opts.Anonymous,
		SSE: opts.SSE, RetryFor: opts.SyncTimeout,
	}
	if !opts.ReadOnly && (s3io.InsideStore(url, cfg.Store) || s3io.InsideStore(cfg.Store.URL, bucket)) {
		return nil, fmt.Errorf("%w: %s overlaps the store %s, which a write could damage: choose another prefix, or --read-only", ErrInvalid, url, cfg.Store.URL)
	}
	m := &BucketMount{readOnly: opts.ReadOnly, detached: make(chan struct{}), ready: make(chan struct{}), done: make(chan struct{})}
	defer close(m.ready)
	served := bucketfs.Options{
		Config: bucket, ReadOnly: opts.ReadOnly, SpoolLimit: opts.SpoolSize, Refresh: opts.Refresh, Notes: s3io.LocalNotes(cfg.StateDir),
		Owner: *cmp.Or(opts.Owner, &Owner{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}), KeepOwners: opts.Owner == nil && os.Geteuid() == 0,
		Killed: device.Killed, Process: fusemsg.Process, Log: cfg.Log,
	}
	adopting := keeper.From(ctx).HasFiles()
	if adopting {
		m.err = m.adopt(ctx, cfg.StateDir, served)
	} else {
		m.err = m.mount(ctx, cfg, dir, served)
	}
	if m.err != nil {
		close(m.done)
		return nil, m.err
	}
	go m.serve(adopting)
	return m, nil
}

func (m *BucketMount) mount(ctx context.Context, cfg volume.Config, dir string, opts bucketfs.Options) (err error) {
	if err := bucketfs.Check(ctx, opts.Config); err != nil {
		return err
	}
	if m.dir, err = prepare(dir, cfg); err != nil {
		return err
	}
	m.abandoned = bucketfs.Abandoned(cfg.StateDir, m.dir)
	if m.spool, err = bucketfs.NewSpool(cfg.StateDir, m.dir); err != nil {
		return err
	}
	m.spoolDir = m.spool.Name()
	source := strings.NewReplacer(",", "%2C", `\`, "%5C").Replace(opts.Config.URL)
	if m.device, err = device.Attach(m.dir, source, device.AccessOf(m.readOnly)); err != nil {
		return errors.Join(err, m.release())
	}
	err = m.connect(ctx, cfg.StateDir, opts, bucketfs.New)
	if handover := keeper.From(ctx); handover != nil && err == nil {
		if err = m.device.HandOver(handover, m.dir, cfg.StateDir, dispatch.MaxMessage, bucketState{m.spoolDir}, m.spool); err != nil {
			m.conn.Close()
			m.conn = nil
		}
	}
	if err != nil {
		return errors.Join(err, device.Unmount(m.dir, true), m.release())
	}
	return nil
}

func (m *BucketMount) connect(ctx context.Context, stateDir string, opts bucketfs.Options, open func(context.Context, bucketfs.Options) (*bucketfs.Conn, error)) (err error) {
	m.server, err = control.ServeBucket(stateDir, control.Hooks{Mountpoint: m.dir, Unmount: m.unmount}, func() Status {
		status := Status{Bucket: opts.Config.URL, ReadOnly: m.readOnly}
		<-m.ready
		if m.conn != nil {
			s := m.conn.Status()
			status.UncommittedBytes, status.UncommittedChanges = s.PendingBytes, uint64(s.PendingFiles)
			status.Problems = append(s.Problems, m.abandoned...)
			if s.Overdue != "" {
				status.Requests.Overdue = s.Overdue
				status.Problems = append(status.Problems, s.Overdue)
			}
		}
		return status
	}, func(ctx context.Context) error { return m.conn.Sync(ctx) })
	if err == nil {
		opts.Dir, opts.Notify, opts.Control = m.spoolDir, m.device.Notify, m.server.Socket()
		m.conn, err = open(ctx, opts)
	}
	return err
}

// serve runs the mount until it is unmounted, and then uploads the last files. During that
// upload it still answers requests, with errors, because a notification may be blocked
// until one of them is answered.
func (m *BucketMount) serve(adopted bool) {
	served := make(chan error)
	go func() {
		err := m.device.Serve(dispatch.MaxMessage, func(request []byte, reply func([]byte)) {
			m.handling.Lock()
			defer m.handling.Unlock()
			if m.ended {
				device.Refuse(request, reply)
			} else {
				m.conn.Handle(request, reply)
			}
		}, m.syncfs)
		m.end()
		served <- err
	}()
	if adopted {
		_ = m.conn.Invalidate(context.Background()) // a name that it misses expires by itself
	}
	<-m.detached
	m.server.Stop()
	// After an aborted connection, as by umount -f, programs still have files open. One
	// that was opened with O_TRUNC must not replace its object.
	m.conn.Interrupt()
	err := m.conn.Publish(context.Background())
	m.conn.Close()
	m.device.Stop()
	m.err = errors.Join(err, <-served, m.release())
	close(m.done)
}

// syncfs uploads open files only for syncfs(2) on this mount. A sync(1) of the whole
// machine must not replace a good object by a half-written file.
func (m *BucketMount) syncfs(ctx context.Context, named bool) error {
	if named {
		return m.conn.Sync(ctx)
	}
	return m.conn.SyncClosed(ctx)
}

// end stops passing requests to conn.
func (m *BucketMount) end() {
	m.handling.Lock()
	defer m.handling.Unlock()
	if !m.ended {
		m.ended = true
		close(m.detached)
	}
}

// release undoes whatever part of mount has been done.
func (m *BucketMount) release() (err error) {
	if m.server != nil {
		m.server.Stop()
	}
	if m.device != nil {
		err = m.device.Close()
	}
	for _, left := range bucketfs.Leftovers(m.spoolDir) {
		err = errors.Join(err, errors.New(left))
	}
	return errors.Join(err, m.spool.Close())
}

// Status describes the mount.
func (m *BucketMount) Status() Status { return m.server.Status() }

// WhyUmountDoesNotWait is like Mount.WhyUmountDoesNotWait.
func (m *BucketMount) WhyUmountDoesNotWait() error { return m.device.NoBlockDevice() }

// Wait returns once the directory has been unmounted, by whatever means, and
// every file uploaded. Its error says where the files are that could not be uploaded.
func (m *BucketMount) Wait() error {
	<-m.done
	m.server.Close()
	return m.err
}

// Unmount returns once every file is uploaded. If one cannot be, or programs
// still use the directory (ErrMountBusy), it fails and the mount stays.
//
// With force the mount goes in any case. Programs that use it get errors, and
// the files that they were writing are stored beside their objects, as
// NAME.partial-XXXXXXXX. The error names those.
func (m *BucketMount) Unmount(ctx context.Context, force bool) error {
	if !m.readOnly {
		if err := mountpoint.Flush(ctx, m.dir, func(context.Context) error { return nil }); err != nil && !force {
			return fmt.Errorf("%s stays mounted: %w", m.dir, err)
		}
	}
	return m.unmount(ctx, force)
}

func (m *BucketMount) unmount(ctx context.Context, force bool) error {
	<-m.ready
	if m.conn == nil {
		return m.err
	}
	if !force && m.device.MountedOn(m.dir) {
		if err := m.conn.SyncClosed(ctx); err != nil {
			return fmt.Errorf("%s stays mounted: %w", m.dir, err)
		}
	}
	if force {
		m.conn.Interrupt()
	}
	if err := m.detach(force); err != nil {
		if force {
			m.conn.CancelInterrupt() // the mount stays in use
		}
		return err
	}
	<-m.done
	return m.err
}

func (m *BucketMount) detach(force bool) error {
	m.unmounting.Lock()
	defer m.unmounting.Unlock()
	if err := m.device.Unmount(m.dir, force); err != nil {
		return err
	}
	m.end()
	return nil
}
