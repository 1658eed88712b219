package record

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/sandbox/model"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// storedRecord has every member of format 1. It must never change.
const storedRecord = `{"format":1,"seq":7,"writer":"w",` +
	`"lease":{"host":"h","home":"d@h","expires":"2026-01-02T03:04:05Z","url":"http://h:1","network":"n"},` +
	`"name":"box","id":"0123456789abcdef","state":"running","reason":"r","created":"2026-01-01T00:00:00Z","changed":"2026-01-02T00:00:00Z",` +
	`"image":"i","root":{"digest":"sha256:d","env":["A=1"],"user":"u","work_dir":"/app"},"user":"v","workspace_path":"/w",` +
	`"read_only_paths":["p"],"egress":["a.test"],"secrets":["S"],` +
	`"ports":[{"id":"e","port":80,"public":true,"daemon":"d","host":"h","host_port":20000,"tls":true}],` +
	`"workspace":"work@v1","read_only":true,"workspace_mode":"fuse",` +
	`"mounts":[{"source":"s3://b/p","path":"/m","read_only":true,"endpoint":"http://e","profile":"p"}],"cold":true,` +
	`"shape":{"memory_mib":256,"cpus":1,"streams":8},"disk_bytes":1,"env":{"B":"2"},"labels":{"k":"v"},` +
	`"idle_pause_seconds":1.5,"ttl_seconds":60,"expire_paused_seconds":3600,` +
	`"mode_in_use":"bridge","account":{"uid":1,"gid":2},"ran_ns":5,"disk_ahead":true,"pinned_by":"f","moving":true,` +
	`"saved":"s","run":"r","run_home":"d@h","left_behind":[{"id":"l","home":"o@g"}],"recovering":true,` +
	`"notices":[{"at":"2026-01-02T00:00:00Z","text":"t","reported":true}]}`

func TestTheStoredFormatSurvivesARoundTrip(t *testing.T) {
	var r Record
	must(0, Decode([]byte(storedRecord), Format, &r))
	if got := string(must(json.Marshal(r))); got != storedRecord {
		t.Fatalf("got\n%s\nwant\n%s", got, storedRecord)
	}
	if got := r.Describe().Lifetime; got != (model.Lifetime{IdlePause: 1500 * time.Millisecond, TTL: time.Minute, ExpirePaused: time.Hour}) {
		t.Errorf("got the lifetime %+v", got)
	}
}

// daemons returns the views that two daemons have of one store.
func daemons(t *testing.T) (a, b *Store) {
	store := must(volume.OpenStore(t.Context(), volume.Config{Store: testenv.Dir(t).Config, StateDir: t.TempDir()}))
	t.Cleanup(store.Close)
	return NewStore(store, Daemon{ID: "a", Host: "a", Lease: time.Hour}), NewStore(store, Daemon{ID: "b", Host: "b", Lease: time.Hour})
}

func TestAClaimWritesOnlyTheChangesOfTheTable(t *testing.T) {
	records, _ := daemons(t)
	for from := range changes {
		for to := range changes {
			name := fmt.Sprint(from, "-", to)
			c := must(records.Claim(t.Context(), Record{Name: name, State: from}, nil))
			err := c.Release(t.Context(), func(r *Record) { r.Enter(to) })
			allowed, want := from == to || slices.Contains(changes[from], to), from
			if allowed {
				want = to
			}
			if stored := must(records.Read(t.Context(), name)).State; (err == nil) != allowed || stored != want {
				t.Errorf("%s: the store has %s after %v", name, stored, err)
			}
		}
	}
}

func TestOnlyOneDaemonHoldsARecord(t *testing.T) {
	a, b := daemons(t)
	ctx, start := t.Context(), func(r *Record) { r.Enter(model.Starting) }
	unused := must(b.Current(ctx, "box"))
	held := must(a.Claim(ctx, unused, start))
	defer held.End()
	if _, err := b.Claim(ctx, unused, start); !errors.Is(err, ErrStale) {
		t.Errorf("a claim on an old version: %v", err)
	}
	_, err := b.Claim(ctx, must(b.Current(ctx, "box")), nil)
	if holder, ok := errors.AsType[*model.HeldElsewhereError](err); !ok || holder.Daemon != "a" {
		t.Errorf("a claim under a live lease: %v", err)
	}

	lapsed := must(b.Read(ctx, "box"))
	lapsed.Lapse()
	must(0, must(b.Claim(ctx, lapsed, nil)).Release(ctx, nil))
	err = held.Update(ctx, func(r *Record) { r.Enter(model.Running) })
	if _, takenOver := held.Remaining(); !errors.Is(err, ErrTakenOver) || !takenOver || must(a.Read(ctx, "box")).State != model.Lost {
		t.Errorf("a write after a takeover: %v", err)
	}
}

func TestTheManualDrawsTheTable(t *testing.T) {
	var drawn, table []string
	page := must(os.ReadFile("../../../docs/internals.md"))
	for _, arrow := range regexp.MustCompile(`(?m)^\s*([a-z]+) --> ([a-z]+)`).FindAllSubmatch(page, -1) {
		drawn = append(drawn, fmt.Sprintf("%s>%s", arrow[1], arrow[2]))
	}
	for from, next := range changes {
		for _, to := range next {
			table = append(table, fmt.Sprintf("%s>%s", from, to))
		}
	}
	slices.Sort(drawn)
	slices.Sort(table)
	if !slices.Equal(drawn, table) {
		t.Errorf("the diagram has\n%s\nand the table\n%s", drawn, table)
	}
}

// listCounting lists as a daemon that has just started, and returns the names and how many requests that took.
func listCounting(t *testing.T, objects objstore.Store, of kind) (names []string, requests int64) {
	var count atomic.Int64
	hooked := testenv.WithHooks(objects)
	hooked.Before(func(context.Context, testenv.Call) error { count.Add(1); return nil })
	for _, r := range must(storeOn(t, hooked, of).Records(t.Context())) {
		if r.State != Removed {
			names = append(names, r.Name)
		}
	}
	return names, count.Load()
}

func storeOn(t *testing.T, objects objstore.Store, of kind) *Store {
	store := must(volume.NewStore(objects, "store", volume.Config{StateDir: t.TempDir()}))
	t.Cleanup(store.Close)
	return newStore(of, store, Daemon{ID: NewID(), Lease: time.Hour})
}

func begin(t *testing.T, s *Store, before Record) *Claim {
	return must(s.Claim(t.Context(), before, func(r *Record) { r.Enter(model.Starting) }))
}

func bury(t *testing.T, c *Claim, reason string) {
	must(0, c.Update(t.Context(), func(r *Record) { r.Enter(model.Removing) }))
	must(0, c.Release(t.Context(), func(r *Record) { r.Bury(reason) }))
}

func TestAListingReadsNoTombstone(t *testing.T) {
	const (
		// These are the shortest record and the longest tombstone that format 1 can have, apart from the name.
		shortestOfFormat1 = `{"format":1,"seq":1,"writer":"0123456789abcdef","name":"a","id":"0123456789abcdef","state":"lost",` +
			`"created":"2026-01-01T00:00:00Z","changed":"2026-01-01T00:00:00Z","image":"a","shape":{"memory_mib":1,"cpus":1,"streams":1},"disk_bytes":1}`
		tombstoneOfFormat1 = `{"format":1,"seq":18446744073709551615,"writer":"0123456789abcdef","name":"b","state":"removed","changed":"2026-01-01T00:00:00.123456789Z"}`
	)
	for _, of := range []kind{sandboxes, checkpoints} {
		ctx, objects := t.Context(), testenv.NewMemory()
		s := storeOn(t, objects, of)
		for i := range 1000 {
			name := fmt.Sprint(strings.Repeat("n", 1+i%97), i%900) // some are used twice
			bury(t, begin(t, s, must(s.Current(ctx, name))), []string{"", "it was paused for longer than its --expire-paused of 87600h0m0s"}[i%2])
		}
		for name, text := range map[string]string{"a": shortestOfFormat1, "b": tombstoneOfFormat1, "damaged": `{"form`} {
			must(objects.Put(ctx, s.key(name), []byte(text), objstore.Condition{}))
		}
		must(0, begin(t, s, must(s.Current(ctx, "n0"))).Release(ctx, nil)) // which has hardly any member
		if names, requests := listCounting(t, objects, of); !slices.Equal(names, []string{"a", "damaged", "n0"}) || requests != 4 {
			t.Errorf("%s: got %q in %d requests", of.noun, names, requests)
		}
	}
}

func TestDroppingATombstonesNoticesIsInNobodysWay(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	s := storeOn(t, objects, sandboxes)
	c := begin(t, s, must(s.Current(ctx, "box")))
	c.Notify("%s", strings.Repeat("long ", 20))
	bury(t, c, "of a test")
	long := must(s.Current(ctx, "box"))
	if _, requests := listCounting(t, objects, sandboxes); requests != 2 || len(long.Unreported()) != 1 {
		t.Fatalf("%d requests for %+v", requests, long)
	}
	must(0, s.DropNotices(ctx, long))
	if _, requests := listCounting(t, objects, sandboxes); requests != 1 || must(s.Read(ctx, "box")).Reason != "of a test" {
		t.Fatalf("%d requests for %+v", requests, must(s.Read(ctx, "box")))
	}

	c = begin(t, s, long) // on the version from before
	must(0, s.DropNotices(ctx, long))
	if got := must(s.Read(ctx, "box")).State; got != model.Starting {
		t.Fatalf("the new sandbox is %s", got)
	}
	bury(t, c, "")
	if _, err := s.Claim(ctx, long, nil); !errors.Is(err, ErrStale) {
		t.Errorf("a claim on the tombstone of an earlier life: %v", err)
	}
}

func TestPeriodicCheckpointsWithOneIDShareAnObjectButNoName(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	s, id := storeOn(t, objects, checkpoints), NewID()
	longest := strings.Repeat("x", 100)
	first, second := PeriodicName("box", id), PeriodicName(longest, id)
	bury(t, begin(t, s, must(s.Current(ctx, first))), "")
	c := begin(t, s, must(s.Current(ctx, second)))
	if names, _ := listCounting(t, objects, checkpoints); !slices.Equal(names, []string{second}) {
		t.Errorf("got %q", names)
	}
	gone := must(s.Current(ctx, first))
	if _, err := storeOn(t, objects, checkpoints).Claim(ctx, gone, nil); gone.State != Removed || !errors.Is(err, ErrStale) {
		t.Errorf("the first is %s, and a claim on it gives %v", gone.State, err)
	}
	bury(t, c, "")
	if _, requests := listCounting(t, objects, checkpoints); requests != 1 || len(must(objects.List(ctx, ""))) != 1 {
		t.Errorf("%d requests for %v", requests, must(objects.List(ctx, "")))
	}
}
