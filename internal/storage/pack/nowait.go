package pack

import (
	"context"
	"errors"
)

// ErrWouldWait is the result of a call made with NoWait that needs the store.
var ErrWouldWait = errors.New("the call would have to wait")

// NoWait is a context under which a call either finishes with what this host
// has, or changes nothing and fails with ErrWouldWait. Every context derived from
// it has the same effect. Test for it with IsNoWait.
var NoWait = context.WithValue(context.Background(), noWaitKey{}, true)

type noWaitKey struct{}

// IsNoWait reports whether ctx is NoWait or is derived from it.
func IsNoWait(ctx context.Context) bool {
	// The comparison only saves a FUSE read loop the lookup.
	return ctx == NoWait || ctx.Value(noWaitKey{}) != nil
}
