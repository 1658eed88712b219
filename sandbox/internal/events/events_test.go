package events

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/sandbox/model"
)

const life = time.Hour

var errInjected = errors.New("injected")

// world is a store in a bubble.
type world struct {
	*testing.T
	objects objstore.Store
}

func inWorld(t *testing.T, test func(world)) {
	synctest.Test(t, func(t *testing.T) { test(world{t, testenv.NewMemory()}) })
}

func (w world) check(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w world) open(host string) (*Log, *testenv.Hooked) {
	objects, dir := testenv.WithHooks(w.objects), w.TempDir()
	store, err := volume.NewStore(objects, "store", volume.Config{StateDir: dir, Log: slog.New(slog.DiscardHandler)})
	w.check(err)
	l := Open(Config{Store: store, Host: host, Life: life, Unsent: filepath.Join(dir, "unsent")})
	w.Cleanup(func() {
		l.Close(context.Background())
		store.Close()
	})
	return l, objects
}

// read returns the events after a cursor, without the position that ends them.
func (w world) read(l *Log, cursor string) (all []model.SandboxEvent) {
	w.Helper()
	w.check(l.Read(w.Context(), model.EventOptions{Cursor: cursor}, nil, func(e model.SandboxEvent) error {
		all = append(all, e)
		return nil
	}))
	return all[:len(all)-1]
}

func (w world) want(got []model.SandboxEvent, want ...string) {
	w.Helper()
	if !slices.EqualFunc(got, want, func(e model.SandboxEvent, text string) bool {
		return strings.HasPrefix(fmt.Sprint(e.Type, " ", e.Target, e.Reason), text)
	}) {
		w.Fatalf("got %+v, want %q", got, want)
	}
}

func (w world) stored() (size int64) {
	objects, err := w.objects.List(w.Context(), "")
	w.check(err)
	for _, object := range objects {
		size += object.Size
	}
	return size
}

func snapshot(name any) model.SandboxEvent {
	return model.SandboxEvent{Type: model.EventSnapshot, Sandbox: "box", Target: fmt.Sprint(name)}
}

func TestEveryEventArrivesOnceAndInOrderDespiteConflictsAndLostReplies(t *testing.T) {
	inWorld(t, func(w world) {
		const each = 300
		var logs []*Log
		for _, host := range []string{"a", "b", "c"} {
			l, objects := w.open(host)
			var puts atomic.Int64
			objects.After(func(_ context.Context, c testenv.Call) error {
				time.Sleep(20 * time.Millisecond)
				if c.Op == testenv.OpPut && puts.Add(1)%3 == 0 {
					return []error{errInjected, objstore.ErrConflict}[puts.Load()%2]
				}
				return nil
			})
			logs = append(logs, l)
		}
		for i := range each {
			for _, l := range logs {
				l.Add(snapshot(i))
			}
			time.Sleep(50 * time.Millisecond)
		}
		time.Sleep(time.Minute)
		all, counts := w.read(logs[0], ""), map[string]int{}
		for _, e := range all {
			if e.Target != fmt.Sprint(counts[e.Host]) {
				w.Fatalf("got %+v after %d events of its host", e, counts[e.Host])
			}
			counts[e.Host]++
		}
		if len(all) != each*len(logs) || w.stored() < 3*segmentBytes {
			w.Fatalf("got %v in %d bytes", counts, w.stored())
		}
		for i := 0; i < len(all); i += 97 {
			if rest := w.read(logs[1], all[i].Cursor); !slices.Equal(rest, all[i+1:]) {
				w.Fatalf("%d events follow the cursor of event %d", len(rest), i)
			}
		}
	})
}

func TestABatchIsTwoRequestsAndFollowersShareAPoll(t *testing.T) {
	inWorld(t, func(w world) {
		l, objects := w.open("a")
		var requests atomic.Int64
		objects.Before(func(context.Context, testenv.Call) error { requests.Add(1); return nil })
		for i := range 100 {
			l.Add(snapshot(i))
		}
		if time.Sleep(life); requests.Load() != 2 {
			w.Fatalf("made %d requests", requests.Load())
		}
		for range 10 {
			go func() {
				_ = l.Read(w.Context(), model.EventOptions{Follow: true}, func() {}, func(model.SandboxEvent) error { return nil })
			}()
			time.Sleep(37 * time.Millisecond)
		}
		requests.Store(0)
		if time.Sleep(20 * pollEvery); requests.Load() > 20 {
			w.Fatalf("polled %d times", requests.Load())
		}
	})
}

func TestOldEventsExpireAndTheirCursorSaysSo(t *testing.T) {
	inWorld(t, func(w world) {
		l, _ := w.open("a")
		for i := range 1000 {
			l.Add(snapshot(i))
		}
		w.check(l.Flush(w.Context()))
		w.check(l.Expire(w.Context()))
		all := w.read(l, "")
		time.Sleep(life + time.Second)
		if w.check(l.Expire(w.Context())); w.stored() > emptyHeadBytes {
			w.Fatalf("%d bytes are left", w.stored())
		}
		l.Add(snapshot("new"))
		w.check(l.Flush(w.Context()))
		w.want(w.read(l, all[0].Cursor), "missed 999 of", "snapshot new")
		w.want(w.read(l, all[999].Cursor), "snapshot new")
		w.want(w.read(l, ""), "snapshot new")
		w.want(w.read(l, model.CursorNow))
	})
}

func TestTheSegmentsAreBounded(t *testing.T) {
	inWorld(t, func(w world) {
		l, _ := w.open("a")
		const size = maxStored / 4
		for i := range uint64(6) {
			_, err := w.objects.Put(w.Context(), l.keyOf(segment{1, i, i + 1}), make([]byte, size), objstore.Condition{})
			w.check(err)
		}
		w.check(l.writeHead(w.Context(), head{ID: 1, First: 6, Segments: trimEvery - 1, lines: []byte(strings.Repeat("x", segmentBytes) + "\n")}))
		l.Add(snapshot("new"))
		if w.check(l.Flush(w.Context())); w.stored()/size != 3 {
			w.Fatalf("%d bytes are left", w.stored())
		}
		w.want(w.read(l, cursor{1, 0}.String()), "missed 6 of", "missed an event is damaged", "snapshot new")
	})
}

func TestAFullQueueDropsEventsAndSaysSo(t *testing.T) {
	inWorld(t, func(w world) {
		l, objects := w.open("a")
		objects.Before(func(context.Context, testenv.Call) error { return errInjected })
		for i := range maxQueued + 5 {
			l.Add(snapshot(i))
		}
		time.Sleep(time.Minute)
		objects.Before(nil)
		time.Sleep(2 * maxBackoff)
		w.want(w.read(l, cursor{w.logID(l), maxQueued - 1}.String()), fmt.Sprint("snapshot ", maxQueued-1), "missed the daemon on a has dropped 5 events")
	})
}

func (w world) logID(l *Log) volume.Token {
	h, err := l.readHead(w.Context())
	w.check(err)
	return h.ID
}

func TestAFloodOfDenialsIsCountedAndHidesNoOther(t *testing.T) {
	inWorld(t, func(w world) {
		l, _ := w.open("a")
		for range 5000 {
			l.AddDenial("flood", model.SandboxEvent{Type: model.EventDenied, Target: strings.Repeat("\n", 10_000)})
		}
		l.AddDenial("other", model.SandboxEvent{Type: model.EventDenied, Target: "other"})
		time.Sleep(2 * denialPeriod)
		all := w.read(l, "")
		w.want(all[maxDenials:], "denied other", "denied \n")
		if last := all[len(all)-1]; last.Skipped != 5000-maxDenials-1 || len(last.Target) != maxText {
			w.Fatalf("got %+v", last)
		}
	})
}

func TestADamagedHeadIsReplacedAndANewerOneIsNot(t *testing.T) {
	inWorld(t, func(w world) {
		l, _ := w.open("a")
		for text, want := range map[string]errcode.Code{"nonsense": errcode.Damaged, "{\"format\":2}\n": errcode.Incompatible} {
			_, err := w.objects.Put(w.Context(), l.store.Key(headKey), []byte(text), objstore.Condition{})
			w.check(err)
			err = l.Read(w.Context(), model.EventOptions{}, nil, nil)
			l.Add(snapshot("new"))
			if flushErr := l.Flush(w.Context()); errcode.Of(err) != want || (flushErr == nil) != (want == errcode.Damaged) {
				w.Fatalf("%q: the read gave %v, and the flush %v", text, err, flushErr)
			}
		}
	})
}

func TestABadCursorIsRefusedWithItsCause(t *testing.T) {
	inWorld(t, func(w world) {
		l, _ := w.open("a")
		l.Add(snapshot(1))
		w.check(l.Flush(w.Context()))
		id := w.logID(l)
		for text, cause := range map[string]string{
			"7": "not a cursor", id.String() + "-01": "not a cursor", cursor{0, 1}.String(): "not a cursor",
			cursor{id, 2}.String(): "past the last", cursor{id + 1, 0}.String(): "another store or namespace",
		} {
			if err := l.Read(w.Context(), model.EventOptions{Cursor: text}, nil, nil); errcode.Of(err) != errcode.Invalid || !strings.Contains(err.Error(), cause) {
				w.Errorf("%s: got %v", text, err)
			}
		}
	})
}

func FuzzParseCursor(f *testing.F) {
	f.Add(cursor{0xabc, 12}.String())
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := parseCursor(text); err == nil && c.String() != text || err != nil && errcode.Of(err) != errcode.Invalid {
			t.Fatalf("got %v, %v", c, err)
		}
	})
}

func FuzzDecodeHead(f *testing.F) {
	f.Add([]byte(`{"format":1,"id":"0000000000000abc","first":3,"lapses":{"a":{"number":1,"at":2}}}` + "\n{}\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if h, err := decodeHead(data); err == nil && (h.ID == 0 || len(h.lines) > 0 && h.next() == h.First) {
			t.Fatalf("got %+v", h)
		}
	})
}

func TestAFollowerThatKeepsUpListsNothing(t *testing.T) {
	inWorld(t, func(w world) {
		l, _ := w.open("a")
		reader, objects := w.open("b")
		var lists, got atomic.Int64
		objects.Before(func(_ context.Context, c testenv.Call) error {
			if c.Op == testenv.OpList {
				lists.Add(1)
			}
			return nil
		})
		go func() {
			_ = reader.Read(w.Context(), model.EventOptions{Follow: true}, func() {}, func(e model.SandboxEvent) error {
				if e.Type == model.EventSnapshot {
					got.Add(1)
				}
				return nil
			})
		}()
		const count = 500
		for i := range count {
			time.Sleep(pollEvery / 10)
			l.Add(snapshot(i))
			w.check(l.Flush(w.Context()))
		}
		if time.Sleep(2 * pollEvery); got.Load() != count || lists.Load() != 0 {
			w.Fatalf("got %d events with %d listings", got.Load(), lists.Load())
		}
	})
}

// oneWriteASecond is R2, behind an S3 client that waits a second after each refusal.
type oneWriteASecond struct {
	*testenv.Memory
	mu      sync.Mutex
	written time.Time
}

func (s *oneWriteASecond) Put(ctx context.Context, key string, data []byte, c objstore.Condition) (string, error) {
	for strings.HasSuffix(key, headKey) {
		time.Sleep(20*time.Millisecond + rand.N(40*time.Millisecond))
		if s.mu.Lock(); time.Since(s.written) >= time.Second {
			defer s.mu.Unlock()
			etag, err := s.Memory.Put(ctx, key, data, c)
			if err == nil {
				s.written = time.Now()
			}
			return etag, err
		}
		s.mu.Unlock()
		time.Sleep(time.Second)
	}
	return s.Memory.Put(ctx, key, data, c)
}

func TestManyDaemonsLoseNothingAtOneWriteASecond(t *testing.T) {
	inWorld(t, func(w world) {
		const daemons, each = 30, 20
		w.objects = &oneWriteASecond{Memory: testenv.NewMemory()}
		var logs []*Log
		for i := range daemons {
			l, _ := w.open(fmt.Sprint(i))
			logs = append(logs, l)
		}
		for i := range each {
			for _, l := range logs {
				l.Add(snapshot(i))
			}
			time.Sleep(3 * time.Second)
		}
		time.Sleep(life / 2)
		w.want(w.read(logs[0], ""), slices.Repeat([]string{"snapshot"}, daemons*each)...)
	})
}
