package objstore

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
)

const (
	loginTimeout = time.Minute

	// Keys are renewed renewAhead before they expire, or halfway if they last less than twice that.
	renewAhead = 5 * time.Minute

	minLoginPause = time.Second
	maxLoginPause = 30 * time.Second // after a failure, while the old keys last

	// rejectionPause is the least time between two logins because the server rejected the keys.
	rejectionPause = 5 * time.Second
)

// login has the keys of a Client, and renews them. No request waits for a renewal while
// the old keys last.
type login struct {
	source string                                         // completes "the keys in"
	find   func(context.Context) (aws.Credentials, error) // nil if the keys never change

	mu       sync.Mutex // guards the fields below
	keys     Keys
	expires  time.Time     // zero for never
	renewAt  time.Time     // ignored while there are keys that never expire
	rejected time.Time     // when a rejection last caused a renewal
	renewing chan struct{} // nil unless a renewal is under way; closed when it ends
	failure  error         // of the last renewal
}

// current returns the keys to sign with, which are empty for an anonymous login.
func (l *login) current(ctx context.Context) (Keys, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	has := l.keys != Keys{}
	if l.find == nil || has && l.expires.IsZero() {
		return l.keys, nil
	}
	now := time.Now()
	if !now.Before(l.renewAt) {
		l.startRenewal()
	}
	if has && now.Before(l.expires) {
		return l.keys, nil
	}
	if err := l.await(ctx); err != nil {
		return Keys{}, err
	}
	if has && l.failure != nil {
		return Keys{}, fmt.Errorf("%w: %w", ErrRenewal, l.failure)
	}
	return l.keys, l.failure
}

// replace is for keys that the server has rejected. It reports whether there are others now.
func (l *login) replace(ctx context.Context, rejected Keys) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.find == nil || l.keys != rejected {
		return l.keys != rejected
	}
	if time.Since(l.rejected) >= rejectionPause {
		l.rejected = time.Now()
		l.startRenewal()
	}
	return l.await(ctx) == nil && l.keys != rejected
}

// await releases mu until the renewal under way, if any, has ended.
func (l *login) await(ctx context.Context) error {
	renewing := l.renewing
	if renewing == nil {
		return nil
	}
	l.mu.Unlock()
	defer l.mu.Lock()
	select {
	case <-renewing:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// startRenewal needs mu. The renewal serves all requests, so only loginTimeout ends it.
func (l *login) startRenewal() {
	if l.renewing != nil {
		return
	}
	l.renewing = make(chan struct{})
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), loginTimeout)
		defer cancel()
		found, err := l.find(ctx)

		l.mu.Lock()
		defer l.mu.Unlock()
		pause := min(time.Until(l.expires)/2, maxLoginPause)
		if l.failure = err; err == nil {
			l.keys, l.expires = keysOf(found), time.Time{}
			if found.CanExpire {
				l.expires = found.Expires.Round(0) // the monotonic clock stops while a machine sleeps
			}
			left := max(time.Until(l.expires), 0)
			pause = max(left/2, left-renewAhead)
		}
		l.renewAt = time.Now().Add(max(pause, minLoginPause)).Round(0)
		close(l.renewing)
		l.renewing = nil
	}()
}
