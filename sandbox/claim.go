package sandbox

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
)

var errTakenOver = errcode.Errorf(errcode.Busy, "another daemon has taken the sandbox over; `snapd list` shows which")

// claim is this daemon's lease on one record, renewed until it is ended.
type claim struct {
	m      *Manager
	token  string
	stop   context.CancelFunc
	done   chan struct{}
	ending sync.Once

	// news is signalled when a write has renewed the lease, or found it taken.
	news chan struct{}

	// moving is set during a drain's pause, which marks the record so.
	moving atomic.Bool

	writing sync.Mutex // held through a write; taken before mu
	counted time.Time  // up to when rec.Ran counts; guarded by writing

	mu        sync.Mutex
	rec       record   // as last stored
	unwritten []notice // for the next write
	lost      bool
}

func newID() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // never fails
	return hex.EncodeToString(id[:])
}

// claim takes the lease of a record, and changes it in the same PUT. It refuses one
// whose lease stands, whatever its state. The caller has the name's turn.
func (m *Manager) claim(ctx context.Context, r record, change func(*record)) (*claim, error) {
	if r.Lease != nil {
		return nil, refusal(r)
	} else if r.State == removed && m.Draining() {
		return nil, errDraining // it was admitted before the drain began
	} else if err := m.setAsideLeftDisks(ctx, r); err != nil {
		return nil, err
	}
	c := &claim{m: m, token: newID(), rec: r, done: make(chan struct{}), news: make(chan struct{}, 1)}
	m.setClaim(r.Name, c.token)
	if err := c.write(ctx, true, change); err != nil {
		m.setClaim(r.Name, "")
		traceOf(ctx, r.Name).find(Finding{Outrun: errors.Is(err, errTakenOver)})
		return nil, err
	}
	if notices, ok := m.unwritten.LoadAndDelete(r.ID); ok {
		c.unwritten = notices.([]notice)
	}
	traceOf(ctx, r.Name).find(Finding{Acted: true})
	ctx, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	go c.renew(ctx)
	return c, nil
}

func (c *claim) renew(ctx context.Context) {
	defer close(c.done)
	interval := c.m.opts.Lease / 4
	for ticks := time.Tick(interval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		attempt, cancel := context.WithTimeout(ctx, interval)
		if err := c.update(attempt, func(*record) {}); err != nil && ctx.Err() == nil {
			c.m.log.Warn("cannot renew a sandbox's lease", "sandbox", c.record().Name, "error", err)
		}
		cancel()
	}
}

func (c *claim) announce() {
	select {
	case c.news <- struct{}{}:
	default:
	}
}

func (c *claim) record() record {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.rec
}

// standing returns how much longer the lease is safe, which is up to when it could
// end before the next renewal is through, and whether another daemon is known to have
// taken it. It never waits for a write that is under way.
func (c *claim) standing() (safe time.Duration, lost bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.rec.Lease == nil {
		return c.m.opts.Lease, c.lost // it was released, with the VM stopped for good
	}
	return time.Until(c.rec.Lease.Expires) - c.m.opts.Lease/3, c.lost
}

// update changes the record and renews the lease.
func (c *claim) update(ctx context.Context, change func(*record)) error {
	return c.write(ctx, true, change)
}

// release changes the record, gives up the lease and ends the claim. If it
// fails, the lease runs out by itself.
func (c *claim) release(ctx context.Context, change func(*record)) error {
	defer c.end()
	return c.write(ctx, false, change)
}

// settle is release that goes on until the outcome is known, or the daemon stops.
func (c *claim) settle(ctx context.Context, change func(*record)) error {
	defer c.end()
	c.stopRenewing() // a renewal would write the old state over an attempt that did land
	for {
		err := c.write(ctx, false, change)
		if err == nil || errors.Is(err, errTakenOver) {
			return err
		}
		c.m.log.Warn("cannot record a sandbox's state; trying again", "sandbox", c.record().Name, "error", err)
		select {
		case <-c.m.working.Done():
			return err
		case <-time.After(time.Second):
		}
	}
}

func (c *claim) stopRenewing() {
	c.stop()
	<-c.done
}

// end may be repeated. Notices that it could not write wait for this daemon's next claim.
func (c *claim) end() {
	c.ending.Do(func() {
		c.stopRenewing()
		c.mu.Lock()
		r, notices := c.rec, c.unwritten
		c.mu.Unlock()
		if len(notices) > 0 {
			c.m.unwritten.Store(r.ID, notices)
		}
		c.m.setClaim(r.Name, "")
	})
}

// write stores a change. After an error other than errTakenOver the change may
// have been stored all the same; the next write then replaces it.
func (c *claim) write(ctx context.Context, keepLease bool, change func(*record)) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.mu.Lock()
	next, notices := c.rec, c.unwritten
	c.mu.Unlock()
	if next.Writer == c.token && next.Lease == nil {
		return nil // a renewal that waited for the release
	}
	etag, seq := next.etag, next.Seq
	now := time.Now()
	if next.State == client.Running {
		next.Ran += now.Sub(c.counted)
	}
	change(&next)
	next.addNotices(notices)
	next.Format, next.Writer, next.Lease = recordFormat, c.token, nil
	if next.State == client.Paused && c.moving.Load() {
		next.Moving = true
	}
	if keepLease {
		next.Lease = &lease{
			Host: c.m.opts.HostName, Home: c.m.home, Expires: time.Now().Add(c.m.opts.Lease).UTC(),
			URL: c.m.opts.URL, Network: thisNetwork(),
		}
	}
	for {
		next.Seq = seq + 1
		data, err := json.Marshal(next)
		if err != nil {
			return err
		}
		key, condition := c.m.store.Key(recordPrefix+next.Name), objstore.Condition{ETag: etag, Absent: etag == ""}
		if next.etag, err = c.m.store.Objects().Put(ctx, key, data, condition); err == nil {
			c.mu.Lock()
			c.rec, c.counted, c.unwritten = next, now, c.unwritten[len(notices):]
			c.mu.Unlock()
			c.m.storeAnswered()
			c.announce()
			return nil
		} else if !errors.Is(err, objstore.ErrConflict) {
			return fmt.Errorf("write the record of sandbox %s: %w", next.Name, err)
		}

		// The other writer may be this claim, in a PUT whose reply was lost.
		found, err := c.m.fetch(ctx, next.Name)
		if err != nil {
			return err
		}
		if found.etag != etag && found.Writer != c.token {
			c.mu.Lock()
			c.lost = true
			c.mu.Unlock()
			c.announce()
			return errTakenOver
		}
		etag, seq = found.etag, found.Seq
	}
}
