package fs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/fuse/keeper"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/fuse/workspacefs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
)

// MountOptions configures Mount. The zero value is ready to use.
type MountOptions struct {
	// ReadOnly takes no lease, and shows the workspace as it was when mounted.
	// A snapshot is always read-only.
	ReadOnly bool
	// Follow makes a read-only mount show the changes that reach the store, about a second later. It
	// moves from one point in time to the next in one step. A file that is open stays as it was,
	// unless it only grows.
	Follow bool
	// FsyncLocal makes fsync wait for the local disk, and not for the store.
	FsyncLocal bool
	// Quota bounds the bytes of file data. Zero means no bound.
	Quota int64
	// Owner is shown in place of the owner of the workspace's root, and the other
	// way round. For a user other than root, the default is that user.
	Owner *Owner
	// Wait is how long to wait for another writer to release the lease.
	Wait time.Duration
	// TakeOver replaces another writer, once Wait has passed.
	TakeOver bool
	// Lease is how long others wait for a writer that has gone silent: 30 s by default.
	Lease time.Duration
	// SyncTimeout is how long fsync, syncfs, umount, Sync and Unmount wait for a
	// store that accepts nothing: a minute by default. It does not bound a wait for room
	// in the journal, nor sync(2) while the serving process is stopped.
	SyncTimeout time.Duration
}

// Mount is a workspace that this process serves on a directory. Only other
// processes should use the directory. A process that waits on its own mount can hang
// for ever if it is killed, forks or faults at that moment.
type Mount struct {
	dir    string
	fs     *vfs.FS
	server *control.Server   // takes commands, such as `wsfs snapshot`
	conn   *workspacefs.Conn // turns FUSE requests into calls of fs
	device *device.Device    // /dev/fuse

	follower *follower // nil without MountOptions.Follow

	ledger     *ledger.Ledger
	ledgerFile *os.File // nil without a keeper

	unmounting sync.Mutex // guards detached
	detached   bool
	ready      chan struct{} // closed once the fields above are set
	done       chan struct{} // closed once err is set
	err        error
	// awaited is set while an unmount is under way whose caller will get err.
	awaited atomic.Bool
}

// Mount mounts WORKSPACE or WORKSPACE@SNAPSHOT on dir, and returns once that is
// usable. It makes a workspace or a directory that is missing, and replaces a
// dead mount of ours. ctx bounds only the mounting.
func (s *Store) Mount(ctx context.Context, name, dir string, opts MountOptions) (*Mount, error) {
	spec, err := volume.ParseSpec(name)
	if err != nil {
		return nil, err
	}
	if opts.Follow && (!opts.ReadOnly || spec.Snapshot != "") {
		return nil, fmt.Errorf("%w: only a read-only mount of a workspace can follow, and a snapshot never changes", ErrInvalid)
	}
	m := &Mount{ready: make(chan struct{}), done: make(chan struct{})}
	if keeper.From(ctx).HasFiles() {
		err = s.adopt(ctx, m, spec, opts)
		close(m.ready)
	} else {
		err = s.mount(ctx, m, spec, dir, opts)
	}
	if err != nil {
		return nil, err
	}
	go m.serve()
	return m, nil
}

func (s *Store) mount(ctx context.Context, m *Mount, spec volume.Spec, dir string, opts MountOptions) (err error) {
	if m.dir, err = prepare(dir, s.inner().Config()); err != nil {
		return err
	}
	var saved mountState
	if spec.Snapshot != "" || opts.ReadOnly {
		r, err := control.Read(ctx, s.inner(), spec)
		if err != nil {
			return err
		}
		if opts.Follow {
			m.fs, m.follower = vfs.Following(r), newFollower(spec.Workspace, time.Now())
		} else {
			m.fs, saved.Point = vfs.New(r), new(r.Point())
		}
	} else {
		if keeper.From(ctx) != nil {
			saved.Session = volume.NewToken()
		}
		if m.fs, err = vfs.Open(ctx, s.inner(), spec.Workspace, m.writerOptions(opts, saved.Session)); err != nil {
			return err
		}
	}
	err = m.attach(ctx, spec, opts.Owner, saved)
	close(m.ready)
	if err != nil {
		return errors.Join(err, m.release())
	}
	return nil
}

// prepare returns the canonical path of a mount point, which it makes ready for a mount.
func prepare(dir string, cfg volume.Config) (string, error) {
	dir, err := device.Canonical(dir)
	if err == nil {
		err = device.Prepare(dir)
	}
	if err == nil {
		dir, err = device.Canonical(dir) // it may not have existed before
	}
	if err != nil {
		return "", err
	}
	for _, needed := range []string{cfg.StateDir, cfg.Store.URL} {
		if path, _ := device.Canonical(needed); strings.HasPrefix(needed, "/") && strings.HasPrefix(path+"/", strings.TrimSuffix(dir, "/")+"/") {
			return "", fmt.Errorf("%w: a mount on %s would hide %s, which wsfs needs: choose another directory", ErrInvalid, dir, needed)
		}
	}
	return dir, nil
}

func (m *Mount) writerOptions(opts MountOptions, session volume.Token) vfs.Options {
	return vfs.Options{
		Quota: opts.Quota, FsyncLocal: opts.FsyncLocal,
		Options: volume.Options{
			Create: true, Purpose: "mount " + m.dir, Session: session,
			Wait: opts.Wait, TakeOver: opts.TakeOver, Lease: opts.Lease, SyncTimeout: opts.SyncTimeout,
		},
	}
}

// attach makes the kernel's mount. Its requests go unanswered until serve runs.
func (m *Mount) attach(ctx context.Context, spec volume.Spec, shown *Owner, saved mountState) (err error) {
	access := device.AccessOf(m.fs.Writer() == nil)
	if m.follower != nil {
		access = device.Following
	}
	if m.device, err = device.Attach(m.dir, spec.String(), access); err != nil {
		return err
	}
	if err = m.newLedger(ctx); err == nil {
		err = m.connect(ctx, spec, shown, workspacefs.New)
	}
	if err == nil {
		err = m.handOver(ctx, saved)
	}
	if err != nil {
		return errors.Join(err, device.Unmount(m.dir, true))
	}
	return nil
}

// connect sets m.conn and m.server. open is workspacefs.New, or workspacefs.Adopt in a
// successor.
func (m *Mount) connect(ctx context.Context, spec volume.Spec, shown *Owner, open func(context.Context, *vfs.FS, workspacefs.Options) (*workspacefs.Conn, error)) (err error) {
	if shown == nil && os.Geteuid() != 0 {
		shown = &Owner{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
	}
	if m.conn, err = open(ctx, m.fs, workspacefs.Options{
		Notify: m.device.Notify, Helper: device.Events{Device: m.device, Dir: m.dir}, Owner: shown, Killed: device.Killed,
		OverflowDir: m.fs.Store().Config().StateDir, Ledger: m.ledger,
	}); err != nil {
		return err
	}
	hooks := control.Hooks{Mountpoint: m.dir, Unmount: m.unmount}
	if keeper.From(ctx) != nil {
		hooks.Survivor = os.Getppid()
	}
	if m.follower != nil {
		hooks.Describe = m.follower.describe
	}
	// The control socket opens last. Otherwise a restore could replace the tree before the
	// connection watches it, and an adopted kernel would not be told.
	if m.server, err = control.Serve(m.fs, spec, hooks); err == nil {
		m.conn.Control = m.server.Socket()
	}
	return err
}

// serve is the mount's goroutine. It passes each FUSE request to m.conn until the mount is
// gone, and then releases the workspace.
func (m *Mount) serve() {
	if m.follower != nil {
		go m.follower.run(m)
	}
	m.err = errors.Join(m.device.Serve(dispatch.MaxMessage, m.conn.Handle, m.syncfs), m.release())
	close(m.done)
}

// syncfs waits for the store even with FsyncLocal. Like fsync it reports a lost
// write once, but not to sync(2), where nobody would see that.
func (m *Mount) syncfs(ctx context.Context, named bool) error {
	switch w := m.fs.Writer(); {
	case w == nil:
		return nil
	case named:
		return w.Fsync(ctx, false)
	default:
		return w.AwaitStored(ctx)
	}
}

// commit waits for the store, and leaves the report of a lost write to Close.
func (m *Mount) commit(ctx context.Context) error {
	if w := m.fs.Writer(); w != nil {
		return w.Commit(ctx)
	}
	return nil
}

// release undoes whatever part of attach has been done, and commits.
func (m *Mount) release() (err error) {
	m.follower.stop()
	if m.server != nil {
		m.server.Stop()
	}
	if m.conn != nil {
		m.conn.Close()
	}
	if m.device != nil && m.device.UmountWaits() {
		defer func() { err = errors.Join(err, m.device.Close()) }()
	} else if m.device != nil {
		err = m.device.Close() // programs that still use the mount get their errors now
	}
	if m.ledger != nil {
		m.ledger.Close()
		_ = m.ledgerFile.Close() // it is a file in memory, or nil
	}
	if m.follower != nil && m.follower.saved != nil {
		_ = m.follower.saved.file.Close() // it is a file in memory
	}
	if m.fs.Writer() != nil {
		// The kernel sends no FORGET at an unmount, so unlinked files are swept here. What
		// cannot be swept soon is left to the next writer.
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = m.fs.Sweep(ctx)
		if !m.awaited.Load() {
			return errors.Join(err, m.fs.Writer().CloseUnattended(context.Background()))
		}
	}
	return errors.Join(err, m.fs.Close(context.Background()))
}

// Created reports whether Mount made the workspace.
func (m *Mount) Created() bool { return m.fs.Writer() != nil && m.fs.Writer().Created() }

// Status describes the mount.
func (m *Mount) Status() Status { return m.server.Status() }

// WhyUmountDoesNotWait returns why umount and syncfs will not wait for the store, although root
// made this writable mount. It is nil for any other mount.
func (m *Mount) WhyUmountDoesNotWait() error { return m.device.NoBlockDevice() }

// Wait returns once the directory has been unmounted, by whatever means, and
// the workspace committed and released. If that failed, the journal is kept.
func (m *Mount) Wait() error {
	<-m.done
	m.server.Close()
	return m.err
}

// Unmount returns once everything is in the store and the lease is released.
// If the store cannot take the changes, or programs still use the directory
// (ErrMountBusy), it fails and the mount stays.
//
// With force the mount goes in any case. Programs that use it get errors, and
// what the store did not take stays in the journal.
func (m *Mount) Unmount(ctx context.Context, force bool) error {
	if m.fs.Writer() != nil {
		if err := control.Flush(ctx, m.dir, m.commit); err != nil && !force {
			return fmt.Errorf("%s stays mounted: %w", m.dir, err)
		}
	}
	return m.unmount(ctx, force)
}

// Shutdown is Unmount with force, for a program that was told to end and can only
// log the result. If a write was lost, the next command on the workspace reports
// that again, as it does after a plain umount.
func (m *Mount) Shutdown(ctx context.Context) error {
	if m.fs.Writer() != nil {
		_ = control.Flush(ctx, m.dir, m.commit) // the mount goes in any case
	}
	if err := m.detach(true); err != nil {
		return err
	}
	<-m.done
	return m.err
}

func (m *Mount) unmount(ctx context.Context, force bool) error {
	<-m.ready
	if !force {
		if err := m.commit(ctx); err != nil && !errors.Is(err, ErrLeaseLost) && !errors.Is(err, volume.ErrClosed) {
			return fmt.Errorf("%s stays mounted: %w", m.dir, err)
		}
	}
	m.awaited.Store(true)
	defer m.awaited.Store(false)
	if err := m.detach(force); err != nil {
		return err
	}
	<-m.done
	return m.err
}

func (m *Mount) detach(force bool) error {
	m.unmounting.Lock()
	defer m.unmounting.Unlock()
	if m.detached || m.conn == nil {
		return nil
	}
	if err := m.device.Unmount(m.dir, force); err != nil {
		return err
	}
	m.detached = true
	// A restore or a follower under way needs the kernel to be served until it has ended.
	m.server.Stop()
	m.follower.stop()
	m.device.Stop()
	return nil
}
