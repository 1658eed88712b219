package bucketfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
)

// Defaults of Options.
const (
	DefaultRefresh    = 5 * time.Second
	DefaultSpoolLimit = 16 << 30
)

// Options configures a connection.
type Options struct {
	// Config has the URL s3://BUCKET/PREFIX.
	Config   objstore.Config
	ReadOnly bool
	// Dir is a private directory for the spool files and the recovery log. It is made if
	// it is missing. A read-only mount can do without one, but then cannot be adopted.
	Dir string
	// SpoolLimit bounds the total size of the spool files, and so the size of a file
	// that is being written.
	SpoolLimit int64
	// Notes is where multipart uploads are noted. A writable mount starts by aborting those
	// that dead processes have left.
	Notes s3io.Notes
	// Budget is shared by the mounts of a process. Nil means a default one.
	Budget *Budget
	// Owner is shown for every file. With KeepOwners it is shown only for those whose
	// metadata names none, and chown changes that metadata.
	Owner      vfs.Owner
	KeepOwners bool
	// MountPoints are relative paths that exist as directories whatever the bucket
	// has. They and their ancestors keep their nodes, and cannot be renamed or removed.
	MountPoints []string
	// Refresh is how soon the changes of others show.
	Refresh time.Duration
	// Notify writes notifications to the kernel, and returns when they are written.
	Notify func(ctx context.Context, messages [][]byte) error
	// Control is the path of the server's control socket, for dispatch.ControlXattr.
	Control string
	// Killed is as in dispatch.Service.
	Killed func(thread uint32) bool
	// Process returns the process of a thread, or 0. It is nil for a guest, whose agent puts
	// the process into the requests.
	Process func(thread uint32) uint32
	Log     *slog.Logger
}

// Conn serves one kernel.
type Conn struct {
	*state
	resolver *resolver
	lister   *lister
	opener   *opener
	reader   *reader
	editor   *editor
	uploader *uploader
	changer  *nameChanger
}

// Check returns an error if the bucket cannot be listed.
func Check(ctx context.Context, cfg objstore.Config) error {
	b, err := newBucket(cfg, defaultBudget(), s3io.Notes{})
	if err != nil {
		return err
	}
	b.backoff = b.backoff.FirstContact()
	if _, err := b.list(ctx, query{prefix: b.prefix, limit: 2}); err != nil {
		return fmt.Errorf("list %s: %w", cfg.URL, err)
	}
	return nil
}

// New returns a connection whose first request will be INIT. It does not wait
// for the bucket.
func New(_ context.Context, opts Options) (*Conn, error) {
	return start(opts, func(*Conn) error { return nil })
}

// start returns a connection whose tables load has filled, with a new recovery log.
func start(opts Options, load func(*Conn) error) (*Conn, error) {
	c, err := newConn(opts)
	if err != nil {
		return nil, err
	}
	ledgerErr := c.log.createLedger()
	c.startDispatcher()
	if err = load(c); err == nil {
		err = c.tryUpdate(c.nodes.addMountPoints)
	}
	if err != nil {
		c.Close()
		c.log.remove()
		return nil, err
	}
	c.update(func() {
		if ledgerErr != nil {
			c.abandonLog(ledgerErr)
		} else if opts.Dir != "" {
			c.rewriteLog()
		}
	})
	return c, nil
}

func newConn(opts Options) (*Conn, error) {
	opts.SpoolLimit, opts.Refresh = cmp.Or(opts.SpoolLimit, DefaultSpoolLimit), cmp.Or(opts.Refresh, DefaultRefresh)
	opts.Budget, opts.Log = cmp.Or(opts.Budget, defaultBudget()), cmp.Or(opts.Log, slog.Default())
	if opts.SpoolLimit < 0 || opts.Refresh < 0 {
		return nil, fmt.Errorf("%w: a bucket mount's spool limit and refresh time cannot be negative", objstore.ErrConfig)
	}
	b, err := newBucket(opts.Config, opts.Budget, opts.Notes)
	if err != nil {
		return nil, err
	}
	if opts.Dir != "" || !opts.ReadOnly {
		if err := os.MkdirAll(opts.Dir, 0o700); err != nil {
			return nil, fmt.Errorf("make the directory for files being written: %w", err)
		}
	}
	s := newState(opts, b)
	follower := &follower{s}
	c := &Conn{state: s, lister: &lister{state: s}, reader: &reader{s, follower}, editor: &editor{s}}
	c.uploader = &uploader{state: s, editor: c.editor, retryAfter: retryAfter, running: map[*node]chan struct{}{}}
	c.resolver = &resolver{state: s, lister: c.lister, follower: follower, ahead: map[place]chan struct{}{}}
	c.opener = &opener{s, c.reader, c.editor, c.uploader}
	c.changer = &nameChanger{s, c.editor, c.uploader, map[uint64]*outcome{}}
	if !opts.ReadOnly {
		s.tasks.start(func() { b.notes.SweepLocal(s.tasks.ctx) })
	}
	return c, nil
}

// startDispatcher makes the dispatcher. The recovery log must have its ledger.
func (c *Conn) startDispatcher() {
	c.dispatcher = dispatch.New(dispatch.Service{
		Served: served, Capabilities: fuse.CAP_ATOMIC_O_TRUNC, Killed: c.opts.Killed, Failed: c.fuseStatus,
		Ledger: c.log.ledger, LastChange: c.log.number,
		NewAdapter: func(contextOf dispatch.ContextFunc) fuse.RawFileSystem {
			return &adapter{fuse.NewDefaultRawFileSystem(), c, contextOf}
		},
	})
}

// fuseStatus returns the answer to a request, and reports an unexpected failure.
func (c *Conn) fuseStatus(err error) fuse.Status {
	status, report := dispatch.Status(dispatch.Bucket, err)
	if !report {
		return status
	}
	if _, reported := errors.AsType[uploadError](err); !reported {
		c.update(func() { c.reports.problem(topicFailure, "a request failed: %v", err) })
	}
	return status
}

// Handle serves one request, as dispatch.Dispatcher.Handle does. It never waits for the
// bucket.
func (c *Conn) Handle(request []byte, reply func([]byte)) {
	c.uploader.retriesPaused.Store(false)
	c.dispatcher.Handle(request, reply)
}

// Drain returns once every request so far has been answered, and the uploads in
// the background have ended. The caller has stopped calling Handle.
func (c *Conn) Drain(ctx context.Context) error {
	if err := c.drainRequests(ctx); err != nil {
		return err
	}
	return c.uploader.awaitRunning(ctx)
}

func (c *Conn) drainRequests(ctx context.Context) error {
	c.uploader.retriesPaused.Store(true)
	if err := c.dispatcher.Drain(ctx); err != nil {
		return err
	}
	return c.changer.awaitInherited(ctx)
}

// Sync uploads every dirty file, open or not. A file that someone else has
// changed is stored as a conflict copy, and gives objstore.ErrConflict.
func (c *Conn) Sync(ctx context.Context) error {
	return c.uploader.uploadAll(ctx, func(*node) bool { return true })
}

// SyncClosed is Sync for the files that nobody has open for writing.
func (c *Conn) SyncClosed(ctx context.Context) error { return c.uploader.uploadAll(ctx, isClosed) }

// UploadLogs uploads now what was appended to open logs, which would otherwise wait out a
// pause. Call it between Drain and Save. A log that fails stays dirty, and Status says why.
func (c *Conn) UploadLogs(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, logsLimit)
	defer cancel()
	_ = c.uploader.uploadAll(ctx, isLog)
}

// Publish is Sync for when the kernel is gone for good. It empties Options.Dir
// unless a file cannot be uploaded, and may be repeated. Its error also says where
// the partial copies are.
func (c *Conn) Publish(ctx context.Context) error {
	if err := c.drainRequests(ctx); err != nil {
		return err
	}
	err := c.closeAndUploadAll(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, k := range c.reports.copies {
		err = errors.Join(err, errors.New(k.String()))
	}
	return err
}

// closeAndUploadAll closes every handle and uploads every file. The caller has drained
// the requests.
func (c *Conn) closeAndUploadAll(ctx context.Context) error {
	c.update(c.handles.closeAll)
	err := c.Sync(ctx)
	if c.Status().PendingFiles == 0 {
		c.update(c.log.remove)
	}
	return err
}

// Close cancels whatever waits, and uploads nothing. The files in Options.Dir stay, and
// Adopt can continue from them. It may be repeated.
func (c *Conn) Close() {
	c.mu.Lock()
	c.tasks.cancel()
	c.uploader.stopRetrying()
	c.mu.Unlock()
	if c.dispatcher != nil {
		c.dispatcher.Close()
	}
	c.tasks.running.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spool.close()
	c.log.close()
}
