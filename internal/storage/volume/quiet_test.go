package volume

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/testenv"
)

func TestChangesAreStoredAfterHalfASecondOfQuiet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		objects, began := testenv.WithHooks(testenv.NewMemory()), time.Now()
		s := newHost(t, objects)
		w, err := s.Open(t.Context(), "w", Options{Create: true, Lease: time.Hour})
		check(t, err)
		defer w.Abandon()
		requests := make(chan time.Duration, 100)
		objects.Before(func(context.Context, testenv.Call) error {
			requests <- time.Since(began)
			return nil
		})
		expect := func(until int, want ...time.Duration) {
			t.Helper()
			time.Sleep(time.Duration(until)*time.Millisecond - time.Since(began))
			synctest.Wait()
			var got []time.Duration
			for len(requests) > 0 {
				got = append(got, <-requests)
			}
			if !slices.Equal(got, want) {
				t.Fatalf("up to %d ms there were requests at %v, not at %v", until, got, want)
			}
		}
		for _, at := range []int{0, 200, 400} {
			expect(at)
			check(t, write(t.Context(), w, fmt.Sprint(at), 10))
		}
		expect(1000, 900*time.Millisecond)
		check(t, write(t.Context(), w, "soon after", 10))
		expect(2000, 1900*time.Millisecond)
		if n := w.Status().UncommittedChanges; n > 0 {
			t.Errorf("%d changes are only local", n)
		}
		expect(4000, 3*time.Second, 3*time.Second) // the usual commit: a pack and a head
		expect(61_000)

		// What a head cannot carry is committed.
		for i := range 5 {
			check(t, write(t.Context(), w, fmt.Sprint("large", i), ChunkSize))
		}
		time.Sleep(501 * time.Millisecond)
		if n := w.Status().UncommittedChanges; n > 0 {
			t.Errorf("%d large changes are only local", n)
		}
	})
}
