// Package bucketfs shows the ordinary objects under a prefix as files, path for
// key, to one kernel: this host's, or an untrusted guest's.
//
// A node is a directory, or one version of an object. Reads name the version's
// ETag, and when someone else replaces the object, its name leads to a new node.
// A draft is the whole content of a file that is being written, on the local
// disk. It is dirty until it is uploaded, which is conditional on the version
// that it started from. If someone else has changed the object, the draft is stored
// beside it as a conflict copy; if its writer was killed by us, as a partial copy.
//
// The trail is a local log of nodes, drafts, handles and intents, from which a
// successor goes on if this process dies. An intent is a change of names that is
// under way in the bucket. A token, in an object's metadata, says which write made it.
//
// Conn.mu guards all nodes, drafts and handles, and is never held while waiting
// for the bucket. Work on the bucket holds a claim on its path instead. Methods
// that neither take a context nor lock expect Conn.mu to be held.
package bucketfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/storage/objstore"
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
	// Dir is a private directory for drafts and the trail. It is made if it is
	// missing. A read-only mount can do without, but then cannot be adopted.
	Dir string
	// SpoolLimit bounds the bytes of the drafts, and so the size of a file being written.
	SpoolLimit int64
	// Budget is shared by the mounts of a process. Nil means a default one.
	Budget *Budget
	// Owner is shown for every file.
	Owner vfs.Owner
	// MountPoints are relative paths that exist as directories whatever the bucket
	// holds. They and their ancestors keep their nodes, and cannot be renamed or removed.
	MountPoints []string
	// Refresh is how soon the changes of others show.
	Refresh time.Duration
	// Notify and Killed are as in workspacefs.Options, and Control as in workspacefs.Conn.
	Notify  func(ctx context.Context, messages [][]byte) error
	Control string
	Killed  func(thread uint32) bool
	Log     *slog.Logger
}

// Conn serves one kernel.
type Conn struct {
	opts       Options
	bucket     *bucket
	dispatcher *dispatch.Dispatcher
	ctx        context.Context
	cancel     context.CancelFunc
	running    sync.WaitGroup
	retryAfter time.Duration
	drained    atomic.Bool // no upload starts by itself until the next request
	rescuing   atomic.Bool // Rescue has been called

	// Fixed once Adopt has returned, and by request: what earlier processes began.
	adopted  time.Time
	outcomes map[uint64]*outcome
	opened   map[uint64]uint64 // handles

	mu          guard
	trail       trail
	intents     map[uint64]*intent // by request
	root        *node
	nodes       map[uint64]*node
	handles     map[uint64]*handle
	lastID      uint64              // of nodes and handles
	local       map[*node]bool      // those that exist whatever the bucket says
	absent      map[place]time.Time // names that the bucket did not have
	claims      map[*claim]bool
	drafts      map[*node]bool
	discarded   []*draft                // to be removed once the trail no longer names them
	spooled     int64                   // bytes reserved for drafts
	kept        int                     // nodes with Kept set
	listings    int                     // handles of directories
	listed      int                     // entries that they hold
	uploads     map[*node]chan struct{} // in the background; closed at their end
	retry       *time.Timer             // armed while a failed upload waits
	notices     [][]byte
	notifying   bool
	pruned      time.Time
	problems    problems
	interrupted bool   // Interrupt is in effect
	copies      []Kept // for Rescue to return
}

// Check returns why the bucket cannot be listed, if it cannot.
func Check(ctx context.Context, cfg objstore.Config) error {
	b, err := newBucket(cfg, defaultBudget())
	if err != nil {
		return err
	}
	b.backoff = b.backoff.FirstContact()
	if _, err := b.list(ctx, query{prefix: b.prefix, limit: 2}); err != nil {
		return fmt.Errorf("list %s: %w", cfg.URL, err)
	}
	return nil
}

// New returns a connection whose first request will be INIT. It sends no request
// to the bucket.
func New(_ context.Context, opts Options) (*Conn, error) {
	return start(opts, func(*Conn) error { return nil })
}

// start returns a connection with a new trail, which begins at what load leaves.
func start(opts Options, load func(*Conn) error) (*Conn, error) {
	c, err := newConn(opts)
	if err != nil {
		return nil, err
	}
	trailErr := c.newLedger()
	c.dispatch()
	if err = load(c); err == nil {
		err = c.pinMountPoints()
	}
	if err != nil {
		c.Close()
		c.removeTrail()
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if trailErr == nil && opts.Dir != "" {
		trailErr = c.rewriteTrail()
	}
	c.keepTrail(trailErr)
	return c, nil
}

func newConn(opts Options) (*Conn, error) {
	opts.SpoolLimit, opts.Refresh = cmp.Or(opts.SpoolLimit, DefaultSpoolLimit), cmp.Or(opts.Refresh, DefaultRefresh)
	opts.Budget, opts.Log = cmp.Or(opts.Budget, defaultBudget()), cmp.Or(opts.Log, slog.Default())
	if opts.SpoolLimit < 0 || opts.Refresh < 0 {
		return nil, fmt.Errorf("%w: a bucket mount's spool limit and refresh time cannot be negative", objstore.ErrConfig)
	}
	b, err := newBucket(opts.Config, opts.Budget)
	if err != nil {
		return nil, err
	}
	if opts.Dir != "" || !opts.ReadOnly {
		if err := os.MkdirAll(opts.Dir, 0o700); err != nil {
			return nil, fmt.Errorf("make the directory for files being written: %w", err)
		}
	}
	c := &Conn{
		opts: opts, bucket: b, retryAfter: retryAfter, root: newNode(facts{ID: fuse.FUSE_ROOT_ID, Dir: true, Perm: dirPerm, Mtime: now()}), lastID: fuse.FUSE_ROOT_ID,
		handles: map[uint64]*handle{}, local: map[*node]bool{}, absent: map[place]time.Time{}, claims: map[*claim]bool{},
		drafts: map[*node]bool{}, uploads: map[*node]chan struct{}{},
		intents: map[uint64]*intent{}, outcomes: map[uint64]*outcome{}, opened: map[uint64]uint64{},
	}
	c.mu.leaving = c.leave
	c.root.pinned, c.nodes = true, map[uint64]*node{c.root.ID: c.root}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c, nil
}

// dispatch makes the Dispatcher, once the trail has its ledger.
func (c *Conn) dispatch() {
	c.dispatcher = dispatch.New(dispatch.Service{
		Served: served, Capabilities: fuse.CAP_ATOMIC_O_TRUNC, Killed: c.opts.Killed, Failed: c.status,
		Ledger: c.trail.ledger, LastChange: c.trail.number,
		NewAdapter: func(contextOf dispatch.ContextFunc) fuse.RawFileSystem {
			return &adapter{fuse.NewDefaultRawFileSystem(), c, contextOf}
		},
	})
}

func (c *Conn) pinMountPoints() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, path := range c.opts.MountPoints {
		dir := c.root
		for name := range strings.SplitSeq(path, "/") {
			err := c.checkPlace(place{dir, name})
			n := dir.children[name]
			if err == nil && n == nil {
				n, err = c.add(place{dir, name}, entry{Dir: true})
			}
			if err == nil && !n.Dir {
				err = errors.New("a file is in its way")
			}
			if err != nil {
				return fmt.Errorf("%w: the mount point %q in %s: %w", objstore.ErrConfig, path, c.opts.Config.URL, err)
			}
			n.pinned, c.local[n], dir = true, true, n
		}
		dir.covered = true
	}
	return nil
}

// Handle serves one request, as dispatch.Dispatcher.Handle does. It never waits
// for the bucket.
func (c *Conn) Handle(request []byte, reply func([]byte)) {
	c.drained.Store(false)
	c.dispatcher.Handle(request, reply)
}

// Drain returns once every request so far has been answered, and the uploads in
// the background have ended. The caller has stopped calling Handle.
func (c *Conn) Drain(ctx context.Context) error {
	if err := c.drainRequests(ctx); err != nil {
		return err
	}
	for {
		var done chan struct{}
		c.mu.Lock()
		for _, done = range c.uploads {
			break
		}
		c.mu.Unlock()
		if done == nil {
			return nil
		} else if err := await(ctx, done); err != nil {
			return err
		}
	}
}

func (c *Conn) drainRequests(ctx context.Context) error {
	c.drained.Store(true)
	if err := c.dispatcher.Drain(ctx); err != nil {
		return err
	}
	return c.awaitInherited(ctx)
}

// Close gives up whatever waits, and publishes nothing. The files in Options.Dir
// stay, and Adopt can go on from them. It may be repeated.
func (c *Conn) Close() {
	c.mu.Lock()
	c.cancel()
	if c.retry != nil {
		c.retry.Stop()
	}
	c.mu.Unlock()
	if c.dispatcher != nil {
		c.dispatcher.Close()
	}
	c.running.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	for n := range c.drafts {
		_ = n.draft.file.Close() // each write was checked
	}
	c.trail.close()
}

// spawn runs fn in the background, unless the Conn is closed.
func (c *Conn) spawn(fn func()) bool {
	if c.ctx.Err() != nil {
		return false
	}
	c.running.Go(fn)
	return true
}

// locked runs fn under Conn.mu.
func (c *Conn) locked(fn func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return fn()
}

// dropName has the kernel forget a name soon. Should that fail, the name expires
// by itself.
func (c *Conn) dropName(p place) {
	if c.opts.Notify == nil || len(c.notices) >= maxNodes {
		return
	}
	if c.notices = append(c.notices, fusemsg.InvalidateEntry(p.node.ID, p.name)); !c.notifying {
		c.notifying = c.spawn(c.sendNotices)
	}
}

func (c *Conn) sendNotices() {
	for {
		c.mu.Lock()
		messages := c.notices
		c.notices, c.notifying = nil, len(messages) > 0
		c.mu.Unlock()
		if len(messages) == 0 {
			return
		}
		_ = c.opts.Notify(c.ctx, messages)
	}
}
