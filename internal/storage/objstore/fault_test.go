package objstore_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestTransientFaultsAreRetried(t *testing.T) {
	for name, fault := range map[string]testenv.Fault{
		"409":   {Status: 409},
		"500":   {Status: 500},
		"503":   {Status: 503},
		"down":  {Down: true},
		"cut":   {CutReply: true},
		"lost":  {LoseReply: true},
		"stall": {Latency: time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := testenv.S3(t).Proxy(t)
			p.Env.Config.Timeout = 500 * time.Millisecond
			s := p.Env.Open(t)
			text := strings.Repeat("data", 1000)
			fault.Times = 2
			for _, op := range []func(){
				func() { put(t, s, "k", text) },
				func() {
					if get(t, s, "k") != text {
						t.Error("wrong bytes")
					}
				},
				func() { wantKeys(t, s, "", "k", objstore.MarkerKey) },
				func() { must(t, s.Delete(t.Context(), "k")) },
			} {
				p.Set(fault)
				p.ResetCounts()
				op()
				if n := p.Count("", ""); n < 3 {
					t.Errorf("succeeded after %d requests", n)
				}
			}
		})
	}
}

func TestLostReplyConflictsWithItself(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	s := p.Env.Open(t)
	p.Set(testenv.Fault{Method: "PUT", Times: 1, LoseReply: true})
	_, err := s.Put(t.Context(), "k", []byte("mine"), objstore.Condition{Absent: true})
	wantErr(t, err, objstore.ErrConflict)
	if got := get(t, s, "k"); got != "mine" {
		t.Errorf("got %q", got)
	}
}

func TestDeadlineFollowsProgress(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	put(t, p.Env.Open(t), "k", strings.Repeat("x", 4<<20))
	p.Env.Config.Timeout, p.Env.Config.RetryFor = time.Second, -1
	s := p.Env.Open(t)

	p.Set(testenv.Fault{BytesPerSecond: 3 << 20})
	start := time.Now()
	get(t, s, "k")
	if took := time.Since(start); took < time.Second {
		t.Errorf("the capped read took only %v", took)
	}
	p.Set(testenv.Fault{BytesPerSecond: 1})
	_, _, err := s.Get(t.Context(), "k", objstore.Range{})
	if !objstore.Transient(err) {
		t.Errorf("a read that stood still: %v", err)
	}
}

func TestServerThatIgnoresRanges(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	p.Set(testenv.Fault{IgnoreHeader: "Range"})
	testRanges(t, p.Env.Open(t))
}

func TestRetryEnds(t *testing.T) {
	hooked := testenv.WithHooks(testenv.NewMemory())
	counter := objstore.Count(hooked)
	failWith := func(err error) { hooked.Before(func(context.Context, testenv.Call) error { return err }) }

	failWith(objstore.ErrDenied)
	wantErr(t, objstore.Retry(counter, objstore.Backoff{}).Delete(t.Context(), "k"), objstore.ErrDenied)
	if n := counter.Stats().Deletes; n != 1 {
		t.Errorf("a permanent error was tried %d times", n)
	}

	failWith(objstore.ErrUnavailable)
	wantErr(t, objstore.Retry(counter, objstore.Backoff{For: 50 * time.Millisecond}).Delete(t.Context(), "k"), objstore.ErrUnavailable)

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	err := objstore.Retry(counter, objstore.Backoff{For: time.Hour}).Delete(ctx, "k")
	wantErr(t, err, context.DeadlineExceeded)
	wantErr(t, err, objstore.ErrUnavailable)
}

func TestCounter(t *testing.T) {
	hooked := testenv.WithHooks(testenv.NewMemory())
	c := objstore.Count(hooked)
	put(t, c, "earlier", "x")
	before := c.Stats()

	put(t, c, "k", "12345")
	get(t, c, "k")
	_, _, err := c.Get(t.Context(), "absent", objstore.Range{})
	wantErr(t, err, objstore.ErrNotFound)
	hooked.After(func(context.Context, testenv.Call) error { return objstore.ErrUnavailable })
	wantErr(t, c.Delete(t.Context(), "k"), objstore.ErrUnavailable)
	hooked.After(nil)
	wantKeys(t, c, "k")

	want := objstore.Stats{Gets: 2, Puts: 1, Lists: 1, Deletes: 1, Failures: 1, BytesUp: 5, BytesDown: 5}
	if got := c.Stats().Sub(before); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestConflictDoesNotFailTheNextRequest(t *testing.T) {
	env := testenv.S3(t)
	env.Config.RetryFor = -1
	s := env.Open(t)
	for range 50 {
		put(t, s, "k", "mine")
		_, err := s.Put(t.Context(), "k", []byte("late"), objstore.Condition{Absent: true})
		wantErr(t, err, objstore.ErrConflict)
	}
}
