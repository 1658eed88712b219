package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"wsfs/internal/storage/objstore"
)

// These keep the real client's proportions: it gives a request one lease, and retries for two.
const (
	simRequestTimeout = simLease
	simRetryFor       = 2 * simLease
)

// simFault is what happens to a request on its way to the store.
type simFault string

const (
	simRefused   simFault = "refused"    // it fails at once, and is retried
	simDenied    simFault = "denied"     // it fails at once, and is not retried
	simHung      simFault = "hung"       // it never arrives, and times out
	simReplyLost simFault = "reply lost" // it takes effect, and fails
	simReplySlow simFault = "reply slow" // it takes effect, and succeeds much later
	simLate      simFault = "late"       // it fails, and takes effect afterwards
)

// simOutage is a time in which a host's requests meet faults.
type simOutage struct {
	until   time.Time
	percent int // of the requests
	faults  []simFault
}

var errSimCrashed = errors.New("the daemon has crashed")

// simLink is one daemon's connection to the store. It retries as objstore.Retry does, but
// without the jitter, which no seed controls.
type simLink struct{ *simDaemon }

// simRequest is one call to the store. run may be called for several attempts, and after
// the caller has given up.
type simRequest struct {
	verb, key string
	run       func() error
}

func (l simLink) Get(ctx context.Context, key string, r objstore.Range) (data []byte, info objstore.Info, err error) {
	err = l.send(ctx, simRequest{"get", key, func() (err error) {
		data, info, err = l.sim.objects.Get(context.Background(), key, r)
		return err
	}})
	if err != nil {
		return nil, objstore.Info{}, err
	}
	return data, info, nil
}

func (l simLink) List(ctx context.Context, prefix string) (infos []objstore.Info, err error) {
	err = l.send(ctx, simRequest{"list", prefix, func() (err error) {
		infos, err = l.sim.objects.List(context.Background(), prefix)
		return err
	}})
	if err != nil {
		return nil, err
	}
	return infos, nil
}

func (l simLink) Put(ctx context.Context, key string, data []byte, c objstore.Condition) (string, error) {
	write := &simPut{by: l.simDaemon, sent: time.Now(), key: key, data: bytes.Clone(data), condition: c}
	if err := l.send(ctx, simRequest{"put", key, func() error { return l.sim.applyPut(write) }}); err != nil {
		return "", err
	}
	return l.sim.acknowledge(write), nil
}

func (l simLink) Delete(ctx context.Context, key string) error {
	return l.send(ctx, simRequest{"delete", key, func() error { return l.sim.objects.Delete(context.Background(), key) }})
}

func (l simLink) send(ctx context.Context, r simRequest) error {
	err := l.attempt(ctx, r)
	failed := time.Now()
	for wait := 50 * time.Millisecond; objstore.Transient(err) && time.Since(failed) < simRetryFor; wait = min(2*wait, simLease/2) {
		if err = l.wait(ctx, wait); err == nil {
			err = l.attempt(ctx, r)
		}
	}
	return err
}

func (l simLink) attempt(ctx context.Context, r simRequest) error {
	if err := l.wait(ctx, 0); err != nil {
		return err
	}
	dice := l.diceFor(r)
	if err := l.wait(ctx, simBetween(dice, time.Millisecond, 9*time.Millisecond)); err != nil {
		// The request has left, although its caller has crashed or given up.
		if dice.IntN(2) == 0 {
			l.deliverLater(r, simBetween(dice, 0, 100*time.Millisecond))
		}
		return err
	}
	outage := l.host.outage.Load()
	if outage == nil || !time.Now().Before(outage.until) || dice.IntN(100) >= outage.percent {
		return r.run()
	}

	fault := outage.faults[dice.IntN(len(outage.faults))]
	l.sim.tracef("%s: %s %s: %s", l, r.verb, strings.TrimPrefix(r.key, simPrefix), fault)
	result, delay := objstore.ErrUnavailable, time.Duration(0)
	switch fault {
	case simDenied:
		result = errors.New("the store has answered with an error")
	case simHung:
		delay = simRequestTimeout
	case simReplyLost:
		_ = r.run()
	case simReplySlow:
		result, delay = r.run(), simBetween(dice, 0, simRequestTimeout)
	case simLate:
		l.deliverLater(r, simBetween(dice, 0, 2*simLease))
	}
	if err := l.wait(ctx, delay); err != nil {
		return err
	}
	return result
}

// diceFor makes a request's luck depend on its time and kind, and not on the order in which
// goroutines happen to run. Keys have random parts, so only their first folder counts.
func (l simLink) diceFor(r simRequest) *rand.Rand {
	folder, _, _ := strings.Cut(strings.TrimPrefix(r.key, simPrefix), "/")
	kind := uint64(len(folder))<<16 | uint64(r.verb[0])<<8 | uint64(l.host.name[0])
	return rand.New(rand.NewPCG(l.sim.seed<<24^kind, uint64(time.Now().UnixNano())))
}

// deliverLater lets a write take effect when nobody waits for it any more.
func (l simLink) deliverLater(r simRequest, delay time.Duration) {
	if r.verb != "put" && r.verb != "delete" {
		return
	}
	time.AfterFunc(delay, func() {
		if r.run() == nil {
			l.sim.reach(reachedLateWrite)
		}
	})
}

// wait sleeps, unless the caller gives up or the daemon crashes.
func (d *simDaemon) wait(ctx context.Context, delay time.Duration) error {
	if delay > 0 {
		timer := time.NewTimer(delay)
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-ctx.Done():
		case <-d.life.Done():
		}
	}
	if d.crashed() {
		return errSimCrashed
	} else if ctx.Err() != nil {
		return fmt.Errorf("a request was given up: %w", ctx.Err())
	}
	return nil
}

func simBetween(dice *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(dice.Int64N(int64(most-least)))
}
