package record

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/sandbox/model"
)

var (
	// ErrTakenOver reports that another daemon has written the record.
	ErrTakenOver = errcode.New(errcode.Busy, "another daemon has taken the sandbox over; `snapd list` shows which")

	// ErrStale is ErrTakenOver from Store.Claim. Nothing was changed, so the caller may
	// read the record and decide again.
	ErrStale = fmt.Errorf("%w", ErrTakenOver)
)

// Claim is this daemon's lease on one record. It is renewed until it is ended.
type Claim struct {
	store *Store
	token string
	news  chan struct{}

	cancelRenewal context.CancelFunc
	renewalEnded  chan struct{}
	ending        sync.Once

	writing *semaphore.Weighted // held through a write; taken before mu
	counted time.Time           // up to when rec.Ran counts; changed only under both locks

	mu        sync.Mutex
	rec       Record   // as last stored
	unwritten []Notice // for the next write
	takenOver bool
}

// Claim takes the lease of a current record, and applies change in the same write. It
// refuses a record that has a lease, whatever its state. The caller must see to it that
// this daemon makes only one claim on a name at a time.
//
// Here and in the methods of Claim, change may be nil.
func (s *Store) Claim(ctx context.Context, r Record, change func(*Record)) (*Claim, error) {
	if r.Lease != nil {
		return nil, s.Refuse(r)
	}
	c := &Claim{
		store: s, token: NewID(), rec: r, counted: time.Now(),
		news: make(chan struct{}, 1), renewalEnded: make(chan struct{}), writing: semaphore.NewWeighted(1),
	}
	s.mu.Lock()
	s.claims[s.slotOf(r.Name)] = c.token
	s.mu.Unlock()
	if err := c.Update(ctx, change); err != nil {
		c.unregister()
		if errors.Is(err, ErrTakenOver) {
			return nil, ErrStale
		}
		return nil, err
	}
	s.mu.Lock()
	c.unwritten = s.unwritten[r.ID]
	delete(s.unwritten, r.ID)
	s.mu.Unlock()
	ctx, c.cancelRenewal = context.WithCancel(context.WithoutCancel(ctx))
	go c.renew(ctx)
	return c, nil
}

func (c *Claim) renew(ctx context.Context) {
	defer close(c.renewalEnded)
	interval := c.store.daemon.Lease / 4
	for ticks := time.Tick(interval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		attempt, cancel := context.WithTimeout(ctx, interval)
		if err := c.Update(attempt, nil); err != nil && ctx.Err() == nil {
			c.store.store.Log().Warn("cannot renew a sandbox's lease", "sandbox", c.Record().Name, "error", err)
		}
		cancel()
	}
}

// Record returns the record as it was last stored.
func (c *Claim) Record() Record {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.rec
}

// RunningTime returns what the record's Ran would be if it were written now.
func (c *Claim) RunningTime() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.rec.State != model.Running {
		return c.rec.Ran
	}
	return c.rec.Ran + time.Since(c.counted)
}

// Remaining returns how much longer the lease can be relied on, and whether another
// daemon is known to have taken it. The time ends a third of a lease early, which leaves
// room to freeze the jobs. Remaining never waits for a write that is under way.
func (c *Claim) Remaining() (left time.Duration, takenOver bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	lease := c.store.daemon.Lease
	if c.rec.Lease == nil {
		return lease, c.takenOver // it was released, with the VM stopped for good
	}
	return time.Until(c.rec.Lease.Expires) - lease/3, c.takenOver
}

// IsGone reports whether the store shows that another daemon has removed the sandbox or checkpoint.
func (c *Claim) IsGone(ctx context.Context) bool {
	r := c.Record()
	now, err := c.store.Read(ctx, r.Name)
	return err == nil && (now.ID != r.ID || now.State == model.Removing)
}

// News is signalled when a write has renewed the lease, or has found it taken.
func (c *Claim) News() <-chan struct{} { return c.news }

func (c *Claim) announce() {
	select {
	case c.news <- struct{}{}:
	default:
	}
}

// Update changes the record, stores new notices and renews the lease.
func (c *Claim) Update(ctx context.Context, change func(*Record)) error {
	return c.write(ctx, true, change)
}

// Release changes the record, gives up the lease and ends the claim. If the write
// fails, the lease runs out by itself.
func (c *Claim) Release(ctx context.Context, change func(*Record)) error {
	defer c.End()
	return c.write(ctx, false, change)
}

// ReleaseSurely is Release that tries again until the outcome is known, or giveUp is closed.
func (c *Claim) ReleaseSurely(ctx context.Context, giveUp <-chan struct{}, change func(*Record)) error {
	defer c.End()
	c.stopRenewing() // a renewal would write the old state over an attempt that did arrive
	for {
		err := c.write(ctx, false, change)
		if err == nil || errors.Is(err, ErrTakenOver) {
			return err
		}
		c.store.store.Log().Warn("cannot record a sandbox's state; trying again", "sandbox", c.Record().Name, "error", err)
		select {
		case <-giveUp:
			return err
		case <-time.After(time.Second):
		}
	}
}

// End stops the renewals without a write, so the lease runs out by itself. It may be
// repeated. Notices that are not stored yet wait for this daemon's next claim.
func (c *Claim) End() {
	c.ending.Do(func() {
		c.stopRenewing()
		c.unregister()
	})
}

func (c *Claim) stopRenewing() {
	c.cancelRenewal()
	<-c.renewalEnded
}

func (c *Claim) unregister() {
	c.mu.Lock()
	r, notices := c.rec, c.unwritten
	c.mu.Unlock()
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	delete(c.store.claims, c.store.slotOf(r.Name))
	if len(notices) > 0 {
		c.store.unwritten[r.ID] = notices
	}
}

// write stores a change. After an error other than ErrTakenOver the change may have
// been stored all the same; the next write then replaces it.
func (c *Claim) write(ctx context.Context, keepLease bool, change func(*Record)) error {
	if c.writing.Acquire(ctx, 1) != nil {
		return fmt.Errorf("write the record of %s %s: %w", c.store.noun, c.Record().Name, context.Cause(ctx))
	}
	defer c.writing.Release(1)
	c.mu.Lock()
	before, notices := c.rec, c.unwritten
	c.mu.Unlock()
	if before.Writer == c.token && before.Lease == nil {
		return nil // this is a renewal that has waited for the release
	}

	next, now := before, time.Now()
	if next.State == model.Running {
		next.Ran += now.Sub(c.counted)
	}
	if change != nil {
		change(&next)
	}
	if err := checkChange(before.Name, before.State, next.State); err != nil {
		return err
	}
	next.addNotices(notices)
	next.Format, next.Writer, next.Lease = Format, c.token, nil
	next.lapsed, next.inherited = nil, nil
	if d := c.store.daemon; keepLease {
		next.Lease = &Lease{Host: d.Host, Home: d.ID, Expires: now.Add(d.Lease).UTC(), URL: d.URL, Network: thisNetwork()}
	}

	err := c.put(ctx, before, &next)
	if err == nil {
		c.store.tellOfWrite(before, next)
	} else if !errors.Is(err, ErrTakenOver) {
		return err
	}
	defer c.announce()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.takenOver = true
		return err
	}
	c.rec, c.counted, c.unwritten = next, now, c.unwritten[len(notices):]
	return nil
}

// put replaces the stored version before by next.
func (c *Claim) put(ctx context.Context, before Record, next *Record) error {
	s, slot := c.store, c.store.slotOf(next.Name)
	for {
		next.Seq = before.Seq + 1
		stored, err := s.sealEnv(*next)
		if err != nil {
			return err
		}
		data, err := stored.encode()
		if err != nil {
			return err
		}
		condition := objstore.Condition{ETag: before.etag, Absent: before.etag == ""}
		if next.etag, err = s.store.Objects().Put(ctx, s.key(slot), data, condition); err == nil {
			s.noteAnswer()
			return nil
		} else if !errors.Is(err, objstore.ErrConflict) {
			return fmt.Errorf("write the record of %s %s: %w", s.noun, next.Name, err)
		}

		// The other writer may be this claim, in a PUT whose reply was lost.
		found, err := s.readSlot(ctx, slot)
		if err != nil {
			return err
		}
		if !found.SameVersion(before) && !found.isSameTombstone(before) && found.Writer != c.token {
			return ErrTakenOver
		}
		before = found
	}
}
