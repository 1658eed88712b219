package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"wsfs/internal/base/metrics"
	"wsfs/internal/storage/journal"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// Defaults of Options.
const (
	DefaultLease          = 30 * time.Second
	DefaultCommitInterval = 3 * time.Second
	DefaultSyncTimeout    = time.Minute
)

// FirstIno is the first number that Tx.NewIno gives. Lower ones are fixed.
const FirstIno = 2

// Options says how to open a workspace for writing. The zero value is ready to use.
type Options struct {
	Create   bool          // make the workspace if there is none
	Purpose  string        // shown to those who find it busy
	Wait     time.Duration // how long to wait for another writer
	TakeOver bool          // replace another writer, once Wait has passed

	// Rank, if set, replaces another writer at once, unless that has a higher rank or still runs
	// on this state directory. It is for callers that have settled elsewhere whose turn it is.
	// One that has stalled meanwhile then cannot replace its successor, even if that one's lease has expired.
	Rank uint64

	// Session, if set, lets a successor take over if this writer dies. The successor
	// gives the same Session, and sets Rejoin. It fails with ErrSessionEnded unless every
	// writer in between set KeepsTree, which promises to change no file. With KeepsTree,
	// Close also leaves the report of a lost write to the next writer.
	Session           Token
	Rejoin, KeepsTree bool

	// Pageable, if set, chooses the chunks that commits may store as paged ones.
	Pageable Pageable

	Lease time.Duration
	// CommitInterval is the time between commits. Changes go to the store sooner
	// if a sixth of it passes without another.
	CommitInterval time.Duration
	// HoldBack keeps changes in the journal until a caller asks for them to be stored, or there is
	// no room for more. It is for data that is likely to be thrown away.
	HoldBack bool
	// CacheAll puts all that is committed into the disk cache. Otherwise a long stream to a fast store is left out.
	CacheAll bool
	// SyncTimeout is how long Sync, Commit and Close wait for a store that
	// accepts nothing.
	SyncTimeout time.Duration
}

// Open takes the lease of a workspace, or fails with a *BusyError. It replays
// what dead local writers left: into the workspace if nobody else has written
// since, and otherwise into a recovery workspace.
func (s *Store) Open(ctx context.Context, name string, opts Options) (*Writer, error) {
	if err := checkStoredName("workspace", name); err != nil {
		return nil, err
	}
	opts.Lease = cmp.Or(opts.Lease, DefaultLease)
	opts.CommitInterval = cmp.Or(opts.CommitInterval, DefaultCommitInterval)
	opts.SyncTimeout = cmp.Or(opts.SyncTimeout, DefaultSyncTimeout)
	w, err := s.acquire(ctx, name, opts)
	if err != nil {
		return nil, err
	}
	err = w.replay(ctx)
	if err == nil {
		tookOver := len(w.head.Takeovers) > 0
		w.start()
		if err = w.commitAncestors(ctx); err == nil && tookOver {
			err = w.keepTakeovers(ctx)
		}
	}
	if err == nil {
		w.recovered, err = s.recoverOthers(ctx, name, opts)
	}
	if err != nil {
		w.Abandon()
		return nil, err
	}
	return w, nil
}

// acquire takes the lease. It retries for Options.Wait, and after each conflict.
func (s *Store) acquire(ctx context.Context, name string, opts Options) (*Writer, error) {
	// A local holder that has just been killed needs a moment to exit.
	const dyingHolder = time.Second
	me := thisProcess(opts.Purpose)
	me.Rank = opts.Rank
	for start, pause := time.Now(), 10*time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		waited := time.Since(start)
		w, err := s.tryAcquire(ctx, name, opts, me, opts.TakeOver && waited >= opts.Wait)
		var busy *BusyError
		if errors.As(err, &busy) {
			if waited >= opts.Wait && (waited >= dyingHolder || busy.Holder.Kernel != me.Kernel || busy.Holder.PID == me.PID) {
				return nil, err
			}
		} else if !errors.Is(err, objstore.ErrConflict) {
			return w, err
		} else if opts.TakeOver || opts.Rank > 0 {
			pause = time.Millisecond // a busy writer changes the head often
		}
		if err := sleep(ctx, pause); err != nil {
			return nil, err
		}
	}
}

func (s *Store) tryAcquire(ctx context.Context, name string, opts Options, me Holder, force bool) (*Writer, error) {
	done, err := s.lockJournalList(ctx, name)
	if err != nil {
		return nil, err
	}
	defer done()
	journals, err := s.findJournals(name)
	if err != nil {
		return nil, err
	}
	defer journals.unlock()
	h, err := s.ReadHead(ctx, name)
	if err != nil {
		return nil, err
	}
	created := h.State != Live
	if opts.Rejoin && (created || h.Session != opts.Session) {
		return nil, ErrSessionEnded
	}
	if created && !opts.Create {
		return nil, notFound(name)
	}
	if created {
		h = h.successor(Live)
		h.NextIno = FirstIno
	}

	// If the head names a journal whose writer died on this host, we continue that
	// journal. Any other writer that did not release its lease may have changes
	// elsewhere. It gets a takeover snapshot to replay them on.
	local := journals.dead[h.Journal]
	journalLost := h.Lease != nil && local == nil
	if lease := h.Lease; lease != nil {
		gone := local != nil && lease.Holder.Host == me.Host || !journals.alive[h.Journal] && lease.Holder.goneFrom(me)
		outranked := me.Rank > 0 && me.Rank >= lease.Holder.Rank && !journals.alive[h.Journal]
		superseded := me.Rank > 0 && me.Rank < lease.Holder.Rank
		if !force && (superseded || !gone && !outranked && time.Now().Before(lease.Expires)) {
			return nil, &BusyError{name, lease.Holder, lease.Expires, journals.alive[h.Journal]}
		}
	}
	if journalLost && opts.Rejoin {
		return nil, ErrSessionEnded
	}
	if journalLost {
		h.Takeovers = append(h.Takeovers, Takeover{h.Journal, h.Applied, h.Lease.Holder.String()})
	}
	sessionGoesOn := h.passSession(opts, journalLost)
	if local == nil {
		if local, err = s.newJournal(name); err != nil {
			return nil, err
		}
		journals.dead[local.id] = local
	}
	h.Epoch, h.Seq, h.Journal = NewToken(), h.Seq+1, local.id
	h.Lease = &Lease{Holder: me, Expires: time.Now().Add(opts.Lease).UTC()}
	if _, err := s.putHead(ctx, h); err != nil {
		return nil, err
	}
	delete(journals.dead, local.id)

	w := &Writer{
		overlay: overlay{store: s, nextIno: new(atomic.Uint64), base: h.Root, unpublished: pack.ID{Epoch: uint64(h.Epoch)}},
		name:    name, opts: opts, holder: me, epoch: h.Epoch, local: local, created: created, sessionGoesOn: sessionGoesOn,
		commitNow: make(signal, 1), publishNow: make(signal, 1), moveLogNow: make(signal, 1), written: make(signal, 1),
		commitSlot: make(chan struct{}, 1), recoveryTried: make(chan struct{}), changed: make(chan struct{}),
		head: *h, published: progress{applied: h.Applied},
		uploading: map[*pack.Writer]uint32{}, pinned: map[*pack.Ref]struct{}{},
	}
	w.nextIno.Store(h.NextIno)
	w.ctx, w.cancel = context.WithCancel(context.Background())
	return w, nil
}

// replay rebuilds the active layer from the head's log and the local journal.
func (w *Writer) replay(ctx context.Context) error {
	p, err := w.store.pointOf(ctx, &w.head)
	if err != nil {
		return err
	}
	if w.active, err = layerOfLog(p.Log, p.Root.Usage, p.Applied); err != nil {
		return err
	}
	w.active.log.blobs, w.active.log.inBlobs = w.head.LogBlobs, len(p.Log)-len(w.head.Log)
	if w.active.empty() {
		w.merged, w.trimmed = w.head.Applied, w.head.Applied
	}
	var stranded []string
	w.journal, stranded, err = journal.Open(w.local.dir, uint64(w.local.id), w.head.Applied,
		func(payload []byte, at journal.Position) error { return w.apply(payload, nil, at) })
	if len(stranded) > 0 {
		w.store.Log().Error("the journal has a gap; the files after it were set aside", "workspace", w.name, "files", stranded)
		w.lastFailure = lastFailure{err: fmt.Errorf("the journal has a gap; the changes after it could not be replayed, and are kept in %q", stranded), at: time.Now()}
	}
	return err
}

func (w *Writer) start() {
	if !w.active.empty() && !w.opts.HoldBack {
		w.commitNow.send()
	}
	w.unmeter = metrics.Workspace(w.backlog)
	w.running.Go(w.commitLoop)
	w.running.Go(w.publishLoop)
	w.running.Go(w.logLoop)
	if !w.opts.HoldBack {
		w.running.Go(w.quietLoop)
	}
}

// Journal identifies the writer's journal. See RecoveryName.
func (w *Writer) Journal() Token { return w.local.id }

// Created reports whether Open made the workspace.
func (w *Writer) Created() bool { return w.created }
