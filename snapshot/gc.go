package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/transfer"
)

// DefaultGrace is the usual value of GCOptions.Grace.
const DefaultGrace = time.Hour

// GCOptions configures GC.
type GCOptions struct {
	// Grace is how long garbage stays after a GC has first found it. Writers
	// never depend on it; it protects readers that could not pin what they read.
	// With zero, one call marks twice and frees everything it can.
	Grace time.Duration
	// DryRun changes nothing, and reports what would go.
	DryRun bool
	// Unattended never replaces a writer, however long it has been silent: it may be a VM
	// that waits for its daemon. What such a writer has uploaded then stays.
	Unattended bool
	// PurgeVersions also removes, from a versioned bucket, the old versions and delete markers of
	// the namespace's own objects. Those may be somebody's backup.
	PurgeVersions bool
}

// Collected is the result of GC.
type Collected struct {
	DryRun bool `json:"dry_run"`
	// Deleted and Compacted count packs, and FreedBytes is what that saved.
	Deleted    int   `json:"deleted"`
	Compacted  int   `json:"compacted"`
	FreedBytes int64 `json:"freed_bytes"`
	// Repacked counts the packs with little live data, whose blobs were gathered into larger ones.
	Repacked int `json:"repacked"`
	// Waiting counts the packs with garbage that is still within its grace period.
	Waiting      int   `json:"waiting"`
	WaitingBytes int64 `json:"waiting_bytes"`
	// WaitingUntil is the time from which a GC frees all of that.
	WaitingUntil time.Time `json:"waiting_until,omitzero"`
	LiveBytes    int64     `json:"live_bytes"`
	// Revoked names the workspaces whose writer had gone silent with unfinished
	// uploads, and was replaced.
	Revoked []string `json:"revoked,omitempty"`

	// Versioning is "enabled" or "suspended" if the bucket keeps old versions. Deleting a pack then
	// frees nothing by itself, and FreedBytes is only what has left the bucket.
	Versioning string `json:"versioning,omitempty"`
	// VersionBytes is what old versions still keep in the namespace.
	VersionBytes   int64 `json:"version_bytes,omitempty"`
	PurgedVersions int64 `json:"purged_versions,omitempty"`
	// VersionsNote says that in words, with anything that the bucket has refused.
	VersionsNote string `json:"versions_note,omitempty"`
	// LifecycleRule is the JSON of a rule that would remove old versions, if the bucket lacks one.
	LifecycleRule string `json:"lifecycle_rule,omitempty"`
}

// minGain is the least that compacting a pack must free. Below it, the extra
// request that readers of the pack then make costs more than the space.
const minGain = 64 << 10

// maxDeletes bounds the objects that are deleted at a time.
const maxDeletes = 8

// isSparse reports whether a pack has enough garbage to be worth compacting.
func isSparse(p pack.Listed, live *liveSet) bool {
	return p.Size-live.bytes >= max(live.bytes, minGain)
}

// GC frees what no workspace, snapshot, paused sandbox or reader in the namespace
// needs, and gathers small packs into large ones. Others may work meanwhile. Only
// one GC runs at a time; a second fails with fs.ErrInUse.
func GC(ctx context.Context, s *fs.Store, opts GCOptions) (Collected, error) {
	c, err := newCollector(inner(s), opts)
	if err != nil {
		return Collected{}, err
	}
	err = c.withLease(ctx, func() error { return c.run(ctx) })
	return c.result, err
}

func newCollector(s *volume.Store, opts GCOptions) (*collector, error) {
	if opts.Grace < 0 {
		return nil, fmt.Errorf("%w: the grace period is negative", fs.ErrInvalid)
	}
	return &collector{store: s, opts: opts, result: Collected{DryRun: opts.DryRun}}, nil
}

// run does one collection. The caller is within withLease.
func (c *collector) run(ctx context.Context) error {
	return c.withVersions(ctx, func() error {
		if err := c.collect(ctx); err != nil || c.opts.DryRun {
			return err
		}
		err := c.store.TidyRemoved(ctx, c.heads)
		control.ClearRemoved(ctx, c.store, c.heads...)
		return err
	})
}

func (c *collector) collect(ctx context.Context) error {
	if !c.opts.DryRun {
		if err := transfer.Sweep(ctx, c.store); err != nil {
			return err
		}
		if err := s3io.NotesIn(c.store.Config().StateDir, c.store).Sweep(ctx, c.store.Config().Store); err != nil {
			return err
		}
	}
	var done func()
	c.scan, done = c.store.ForScan()
	defer done()
	stored, err := c.loadGarbageList(ctx)
	if err == nil {
		err = c.pass(ctx, true)
	}
	if err == nil && c.opts.Grace == 0 && !c.garbage.isEmpty() {
		err = c.pass(ctx, false)
	}
	c.result.FreedBytes = max(0, c.result.FreedBytes-c.gathered)
	if err == nil && !c.opts.DryRun && (stored || !c.garbage.isEmpty()) {
		err = c.saveGarbageList(ctx)
	}
	return err
}

type collector struct {
	store    *volume.Store
	scan     *volume.Store // reads the trees, which would push all else out of the caches of store
	opts     GCOptions
	garbage  garbageList
	gathered int64          // bytes that repacking has added to the store
	heads    []*volume.Head // as last listed

	maxMemory, peakMemory int64 // see AutoGC.MaxMemory

	mu     sync.Mutex
	result Collected
}

var (
	errOvertaken = fmt.Errorf("the namespace is %w by another collector, which has overtaken this one: try again later", fs.ErrInUse)
	errTooLarge  = errors.New("the namespace is too large to collect here")
)

// needMemory fails if the collector may not have so many bytes.
func (c *collector) needMemory(bytes int64) error {
	if c.peakMemory = max(c.peakMemory, bytes); c.maxMemory > 0 && bytes > c.maxMemory {
		return fmt.Errorf("%w, in %d MiB of memory: run `wsfs gc` regularly, unless a daemon or a CSI controller uses the namespace", errTooLarge, c.maxMemory>>20)
	}
	return nil
}

// garbageList is the stored list of the packs in which an earlier marking found garbage.
type garbageList struct {
	Format int                     `json:"format"`
	Packs  map[string]garbageEntry `json:"packs"`
	// Forwards has the forwarded packs with nothing live, and since when.
	Forwards map[string]time.Time `json:"forwards,omitempty"`
}

func (l *garbageList) isEmpty() bool { return len(l.Packs)+len(l.Forwards) == 0 }

// garbageEntry says that every blob of a pack, except those in Keep, has been garbage
// since a time.
type garbageEntry struct {
	Since time.Time      `json:"since"`
	Keep  []volume.Token `json:"keep,omitempty"` // by shortHash, in order
}

const garbageKey = "gc/condemned"

// releaseLimit bounds the wait for the end of a lease or a watch, once a collector has been told to
// stop. The next collector sees to one that stays.
const releaseLimit = time.Second

// outlast returns a context that ends releaseLimit after ctx.
func outlast(ctx context.Context) (_ context.Context, done func()) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(releaseLimit, cancel) })
	return longer, func() {
		stop()
		cancel()
	}
}

// withLease calls work while other collectors are kept out, by the lease of an empty internal
// workspace. A dry run needs none.
func (c *collector) withLease(ctx context.Context, work func() error) (err error) {
	if c.opts.DryRun {
		return work()
	}
	w, err := c.store.Open(ctx, volume.InternalName("gc", "lease"), volume.Options{Create: true, Purpose: "gc"})
	if busy, ok := errors.AsType[*volume.BusyError](err); ok {
		return fmt.Errorf("the collector is %w by %s: try again when that has finished", fs.ErrInUse, busy.Holder)
	} else if err != nil {
		return err
	}
	defer func() {
		releasing, done := outlast(ctx)
		defer done()
		defer w.Abandon() // in case Delete fails before it has closed w
		err = errors.Join(err, w.Delete(releasing))
	}()
	if !w.Created() {
		// Replacing a dead collector has left a snapshot, which would be garbage afterwards.
		err = w.RemoveSnapshots(ctx, func(all []volume.Snapshot) (names []string, _ error) {
			for _, s := range all {
				names = append(names, s.Name)
			}
			return names, nil
		})
		if err != nil {
			return err
		}
	}
	return work()
}

// tidySurvey returns a survey, and drops the heads and pins in it that are abandoned.
func (c *collector) tidySurvey(ctx context.Context) (*survey, error) {
	v, err := c.survey(ctx)
	if err != nil || c.opts.DryRun {
		return v, err
	}
	changed, err := c.dropAbandoned(ctx, v)
	if err == nil && changed {
		v, err = c.survey(ctx)
	}
	if err != nil {
		return nil, err
	}
	return v, c.dropPins(ctx, v.pins)
}

// loadGarbageList reports whether the store has a list.
func (c *collector) loadGarbageList(ctx context.Context) (stored bool, _ error) {
	data, _, err := c.store.Objects().Get(ctx, c.store.Key(garbageKey), objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return false, nil
	} else if err == nil {
		err = volume.DecodeVersioned(data, &c.garbage)
	}
	if errors.Is(err, pack.ErrDamaged) {
		c.garbage, err = garbageList{}, nil // losing the list only starts the grace period again
	}
	return true, err
}

func (c *collector) saveGarbageList(ctx context.Context) error {
	if c.garbage.isEmpty() {
		return c.store.Objects().Delete(ctx, c.store.Key(garbageKey))
	}
	c.garbage.Format = volume.FormatVersion
	data, err := json.Marshal(c.garbage)
	if err == nil {
		_, err = c.store.Objects().Put(ctx, c.store.Key(garbageKey), data, objstore.Condition{})
	}
	return err
}

// pass marks, and may repack. It frees the garbage whose grace period is over, and adds new garbage
// to the list.
func (c *collector) pass(ctx context.Context, repack bool) error {
	started := time.Now()
	m, err := c.mark(ctx)
	if err != nil {
		return err
	}
	if repack {
		if changed, err := c.repack(ctx, m); err != nil {
			return err
		} else if changed {
			return c.pass(ctx, false)
		}
	}
	if err := c.dropForwards(ctx, m, started); err != nil {
		return err
	}
	var due, forwarded []pack.Listed
	entries := c.condemn(m, started)
	for _, p := range m.packs {
		if _, ok := entries[p.ID]; ok && m.live[p.ID] != nil && m.needed(p.ID).bytes == 0 && !c.opts.DryRun {
			forwarded = append(forwarded, p)
		} else if ok {
			due = append(due, p)
		}
	}
	if forwarded, err = c.confirmCopies(ctx, m, forwarded); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxDeletes)
	memory := semaphore.NewWeighted(gatherMemory)
	for _, p := range append(due, forwarded...) {
		group.Go(func() error {
			live := m.needed(p.ID)
			if weight := min(p.Size, gatherMemory); live.bytes > 0 {
				if err := memory.Acquire(ctx, weight); err != nil {
					return err
				}
				defer memory.Release(weight)
			}
			return c.free(ctx, p, entries[p.ID], live)
		})
	}
	return group.Wait()
}

// condemn brings the garbage list up to date, and takes out the entries whose grace period is over.
func (c *collector) condemn(m *marking, started time.Time) (due map[pack.ID]garbageEntry) {
	earlier := c.garbage.Packs
	c.garbage.Packs, due = map[string]garbageEntry{}, map[pack.ID]garbageEntry{}
	c.result.Waiting, c.result.WaitingBytes, c.result.WaitingUntil, c.result.LiveBytes = 0, 0, time.Time{}, 0
	for _, p := range m.packs {
		live := m.needed(p.ID)
		c.result.LiveBytes += live.bytes
		if m.mayBePublished(p.ID) || live.bytes > 0 && !isSparse(p, live) {
			continue
		}
		s, known := earlier[p.ID.String()]
		if !known || live.bytes == 0 && len(s.Keep) > 0 {
			s = garbageEntry{Since: time.Now().UTC()}
			for _, short := range slices.Sorted(maps.Keys(live.blobs)) {
				s.Keep = append(s.Keep, volume.Token(short))
			}
		}
		if c.hasWaited(s.Since, started) {
			due[p.ID] = s
			continue
		}
		c.garbage.Packs[p.ID.String()] = s
		c.result.Waiting++
		c.result.WaitingBytes += p.Size - live.bytes
		if until := s.Since.Add(c.opts.Grace); until.After(c.result.WaitingUntil) {
			c.result.WaitingUntil = until
		}
	}
	return due
}

// hasWaited reports whether garbage was found a grace period before a marking started.
func (c *collector) hasWaited(since, started time.Time) bool {
	return started.After(since) && started.Sub(since) >= c.opts.Grace
}

// free deletes a pack that has nothing live, and otherwise compacts it.
func (c *collector) free(ctx context.Context, p pack.Listed, s garbageEntry, live *liveSet) (err error) {
	freed := p.Size - live.bytes
	switch {
	case c.opts.DryRun:
	case live.bytes == 0:
		err = c.store.Packs().Delete(ctx, p.ID)
	default:
		freed, err = c.store.Packs().Compact(ctx, p.ID, func(h pack.Hash) bool {
			_, wasLive := slices.BinarySearch(s.Keep, volume.Token(shortHash(h)))
			return live.has(h) || wasLive
		})
		if errors.Is(err, objstore.ErrConflict) || errors.Is(err, pack.ErrDamaged) {
			c.store.Log().Warn("a pack was left as it is", "pack", p.ID.String(), "error", err)
			return nil
		}
	}
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.result.FreedBytes += freed
	if live.bytes == 0 {
		c.result.Deleted++
	} else {
		c.result.Compacted++
	}
	return nil
}
