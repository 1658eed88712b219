package objstore

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http/httptrace"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A probe is a short-lived object that tests conditional writes. Its writes race,
// because some servers check a condition and write later. They pass any test that
// sends one request at a time, and then let several writers win.

const (
	probePrefix = "wsfs-probe-"
	// A probe that is older than probeLifetime belongs to a process that died.
	probeLifetime  = time.Hour
	cleanupTimeout = 10 * time.Second

	racers = 4
	// replaceRaces is the number of races with If-Match, on which every commit
	// rests. One with If-None-Match comes first.
	replaceRaces = 2
	// startWait bounds how long a racer waits for the others to connect.
	startWait = time.Second
)

func noConditions(detail string) error {
	return &Error{ErrNoConditions, detail, "two writers could overwrite each other, so use a server that docs/stores.md lists, such as AWS S3 or a MinIO from 2025 or later"}
}

// probe tests both kinds of condition on an object under prefix. It removes the
// object even if ctx has ended.
func probe(ctx context.Context, s Store, prefix string) (err, deleteErr error) {
	key := prefix + probePrefix + rand.Text()
	// Each race starts once the last has a winner. MinIO answers a loser up to 50 ms later.
	var races []*race
	c, header := Condition{Absent: true}, "If-None-Match"
	for len(races) <= replaceRaces && err == nil {
		r := startRace(ctx, s, key, c, header)
		races = append(races, r)
		var etag string
		etag, err = r.winner(ctx)
		c, header = Condition{ETag: etag}, "If-Match"
	}
	for _, r := range slices.Backward(races) { // an earlier failure may have caused a later one
		err = cmp.Or(r.check(), err)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	return err, s.Delete(ctx, key)
}

// race is several writes at once under a condition that holds until one of them succeeds.
// Exactly one must.
type race struct {
	store       Store
	key, header string
	text        string // starts each write

	won     chan string // the ETags of the winners; closed once all racers have their replies
	running sync.WaitGroup
	errs    [racers]error
}

func startRace(ctx context.Context, s Store, key string, c Condition, header string) *race {
	r := &race{store: s, key: key, header: header, text: rand.Text(), won: make(chan string, racers)}
	start := newStartBarrier()
	var finished atomic.Int32
	for i := range racers {
		r.running.Go(func() {
			arrive := sync.OnceFunc(start.arrive)
			trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { arrive(); start.wait() }}
			etag, err := s.Put(httptrace.WithClientTrace(ctx, trace), key, fmt.Append(nil, r.text, i), c)
			arrive() // it may never have connected
			if r.errs[i] = err; err == nil {
				r.won <- etag
			}
			if finished.Add(1) == racers {
				close(r.won)
			}
		})
	}
	return r
}

// winner returns the ETag of the first write that succeeds.
func (r *race) winner(ctx context.Context) (string, error) {
	if etag, ok := <-r.won; ok {
		return etag, nil
	}
	if err := r.check(); err != nil {
		return "", err
	}
	// The winner conflicts with itself if its first reply was lost.
	data, info, err := r.store.Get(ctx, r.key, Range{})
	if errors.Is(err, ErrNotFound) || err == nil && !bytes.HasPrefix(data, []byte(r.text)) {
		return "", noConditions("it refused a write whose " + r.header + " held")
	}
	return info.ETag, err
}

// check waits for all racers. It fails if several have won, or if one has neither won nor lost.
func (r *race) check() error {
	r.running.Wait()
	winners := 0
	for _, err := range r.errs {
		if err == nil {
			winners++
		} else if !errors.Is(err, ErrConflict) {
			return err
		}
	}
	if winners > 1 {
		return noConditions(fmt.Sprintf("it accepted %d of %d writes that raced with the same %s", winners, racers, r.header))
	}
	return nil
}

// startBarrier blocks the racers until all have a connection, since connecting can take
// longer than the gap between a server's check and its write.
type startBarrier struct {
	arrived atomic.Int32
	full    chan struct{}
}

func newStartBarrier() *startBarrier { return &startBarrier{full: make(chan struct{})} }

func (l *startBarrier) arrive() {
	if l.arrived.Add(1) == racers {
		close(l.full)
	}
}

func (l *startBarrier) wait() {
	select {
	case <-l.full:
	case <-time.After(startWait):
	}
}

// ProbeOnce makes h probe its endpoint before its first conditional write, with an object
// under prefix. A file in the directory notes records a pass, so each host probes only
// once. Reading needs no probe, so it works with read-only keys and on a server that
// fails the probe. Call ProbeOnce before any other use of h.
func (h *Handle) ProbeOnce(notes, prefix string) {
	if h.endpoint == "" {
		return
	}
	p := &prober{Store: h.Store, prefix: prefix, probing: make(chan struct{}, 1)}
	p.note = filepath.Join(notes, fmt.Sprintf("%s-%x", h.id, sha256.Sum256([]byte(h.endpoint))))
	if h.probed {
		p.passed()
	} else if _, err := os.Stat(p.note); err != nil {
		h.Store = p
	}
}

// ProbeNow runs the probe of ProbeOnce, if that is still due, so that no write has to wait for it.
// The first conditional write reports a failure.
func (h *Handle) ProbeNow(ctx context.Context) {
	if p, ok := h.Store.(*prober); ok {
		_ = p.check(ctx)
	}
}

// prober is a Store that refuses conditional writes until a probe has passed.
type prober struct {
	Store
	prefix string
	note   string // the file that records a pass

	probing chan struct{} // a lock, held through a probe; guards the fields below
	decided bool
	verdict error
}

func (p *prober) Put(ctx context.Context, key string, data []byte, c Condition) (string, error) {
	if c != (Condition{}) {
		if err := p.check(ctx); err != nil {
			return "", fmt.Errorf("test the server's conditional writes: %w", err)
		}
	}
	return p.Store.Put(ctx, key, data, c)
}

func (p *prober) check(ctx context.Context) error {
	select {
	case p.probing <- struct{}{}:
		defer func() { <-p.probing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if p.decided {
		return p.verdict
	}
	p.verdict, _ = probe(ctx, p.Store, p.prefix) // keys that may not delete can still write
	p.decided = p.verdict == nil || errors.Is(p.verdict, ErrNoConditions)
	if p.verdict == nil {
		p.passed()
	}
	return p.verdict
}

// passed writes the note. A failure only means that the next process probes again.
func (p *prober) passed() {
	if os.MkdirAll(filepath.Dir(p.note), 0o700) == nil {
		_ = os.WriteFile(p.note, nil, 0o600)
	}
}
