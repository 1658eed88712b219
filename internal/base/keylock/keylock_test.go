package keylock

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	"wsfs/internal/base/errcode"
)

func TestQueuesAreOrderedAndBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var queues Queues
		take := func(thing string) func() {
			done, err := queues.Take(t.Context(), thing)
			if err != nil {
				panic(err)
			}
			return done
		}
		first := take("a")
		take("b")()

		gone, hangUp := context.WithCancel(t.Context())
		hangUp()
		if _, err := queues.Take(gone, "a"); !errors.Is(err, context.Canceled) {
			t.Fatalf("a caller that has gone got %v", err)
		}
		if _, err := queues.Take(t.Context(), "a"); errcode.Of(err) != errcode.Busy {
			t.Fatalf("a wait without end got %v", err)
		}
		var order []int
		for i := range MaxWaiting {
			go func() {
				defer take("a")()
				order = append(order, i)
			}()
			synctest.Wait()
		}
		if _, err := queues.Take(t.Context(), "a"); errcode.Of(err) != errcode.Limit || len(order) > 0 {
			t.Fatalf("one too many got %v, and %v went ahead", err, order)
		}
		first()
		synctest.Wait()
		if len(order) != MaxWaiting || !slices.IsSorted(order) || len(queues.locks.locks) > 0 {
			t.Fatalf("the order was %v, and %d queues remain", order, len(queues.locks.locks))
		}
	})
}
