package secrets

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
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
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

var (
	ctx            = context.Background()
	oldKey, newKey = strings.Repeat("old", 11), strings.Repeat("new", 11)
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

func wantError(t *testing.T, err error, code errcode.Code, part string) {
	t.Helper()
	if errcode.Of(err) != code || !strings.Contains(err.Error(), part) {
		t.Fatalf("got %v, want %s with %q", err, code, part)
	}
}

// open returns a daemon's Store, on a host of its own.
func open(t *testing.T, objects objstore.Store, namespace, config string, keys ...string) *Store {
	dir := t.TempDir()
	path := filepath.Join(dir, "config.yaml")
	must(0, os.WriteFile(path, []byte("version: 1\n"+config), 0o600))
	rules := must(policy.Load(path)).Namespace(namespace)
	volumes := must(volume.NewStore(objects, "store", volume.Config{Namespace: namespace, StateDir: dir, Log: slog.New(slog.DiscardHandler)}))
	t.Cleanup(volumes.Close)
	return New(volumes, func() *policy.Namespace { return rules }, keys)
}

func having(names ...string) record.Record { return record.Record{Secrets: names, OwnSecrets: names} }

func resolved(s *Store, name string) Secret { return must(s.Resolve(ctx, having(name)))[0] }

func TestAChangeKeepsWhatItLeavesOut(t *testing.T) {
	s := open(t, testenv.NewMemory(), "ns", "", oldKey)
	spec := model.SecretSpec{Name: "a-token", Value: "one", IfExists: true}
	wantError(t, errorOf(s.Set(ctx, spec)), errcode.NotFound, "a-token")
	spec.IfExists, spec.IfAbsent = false, true
	wantError(t, errorOf(s.Set(ctx, spec)), errcode.Invalid, "--as")
	spec.Variable, spec.Hosts, spec.Labels = "T", []string{"A.test.", "a.test", "*.b.test:8443"}, map[string]string{"k": "v"}
	first := must(s.Set(ctx, spec))
	equal(t, []any{first.Version, first.Hosts, first.Created}, []any{int64(1), []string{"a.test", "*.b.test:8443"}, first.Updated})
	wantError(t, errorOf(s.Set(ctx, spec)), errcode.Exists, "a-token")

	second := must(s.Set(ctx, model.SecretSpec{Name: "a-token", Value: "two", IfExists: true}))
	first.Version, first.Updated = 2, second.Updated
	equal(t, second, first)
	got := resolved(s, "a-token")
	equal(t, []any{got.Value, fmt.Sprintf("%v %+v", got, got)}, []any{"two", "a-token a-token"})
	equal(t, []bool{got.Hosts.Cover("A.test", 443), got.Hosts.Cover("a.test", 80), got.Hosts.Cover("x.b.test", 8443), got.Hosts.Cover("b.test", 8443)},
		[]bool{true, false, true, false})

	must(0, s.Remove(ctx, "a-token"))
	wantError(t, s.Remove(ctx, "a-token"), errcode.NotFound, "a-token")
	again := must(s.Set(ctx, spec))
	equal(t, []any{again.Version, again.ID == first.ID}, []any{int64(1), false})
}

func TestAWriterOfTheBucketCannotRebindASecret(t *testing.T) {
	objects := testenv.NewMemory()
	ours, theirs := open(t, objects, "ours", "", oldKey), open(t, objects, "theirs", "", oldKey)
	must(ours.Set(ctx, model.SecretSpec{Name: "T", Value: "hush", Hosts: []string{"good.test"}}))
	data, _, err := objects.Get(ctx, ours.key("T"), objstore.Range{})
	must(0, err)
	for _, c := range []struct {
		in             *Store
		name, old, new string
	}{
		{theirs, "T", "", ""}, {ours, "U", "", ""}, {ours, "T", "good.test", "evil.test"},
		{ours, "T", `"hosts":["good.test"],`, ""}, {ours, "T", `"variable":"T"`, `"variable":"U"`}, {ours, "T", "{", "["},
	} {
		must(objects.Put(ctx, c.in.key(c.name), bytes.Replace(data, []byte(c.old), []byte(c.new), 1), objstore.Condition{}))
		wantError(t, resolved(c.in, c.name).Err, errcode.Damaged, "secret "+c.name)
		// Nor does the next value go where that writer wants it.
		equal(t, errorOf(c.in.Set(ctx, model.SecretSpec{Name: c.name, Value: "next"})) != nil, true)
		must(0, c.in.Remove(ctx, c.name))
	}
}

func TestThePolicyComesFirst(t *testing.T) {
	t.Setenv("OPERATORS", "operator's")
	const config = `secrets: {GRANTED: {env: OPERATORS}, HIDDEN: {env: OPERATORS}, BOUND: {env: OPERATORS, hosts: [a.test]}}
namespaces: {ns: {secrets: [GRANTED, BOUND], egress: ["a.test:443"]}}`
	objects := testenv.NewMemory()
	s := open(t, objects, "ns", config, oldKey)
	wantError(t, errorOf(s.Set(ctx, model.SecretSpec{Name: "GRANTED", Value: "v"})), errcode.Forbidden, "operator's")
	wantError(t, s.Remove(ctx, "GRANTED"), errcode.Forbidden, "operator's")
	wantError(t, errorOf(s.Set(ctx, model.SecretSpec{Name: "T", Value: "v", Hosts: []string{"b.test"}})), errcode.Forbidden, "ns.egress")
	wantError(t, errorOf(s.Set(ctx, model.SecretSpec{Name: "T", Value: "v", Hosts: []string{"*"}})), errcode.Invalid, "anywhere")
	equal(t, resolved(s, "BOUND").Hosts.Strings(), []string{"a.test"})

	// Another namespace's looks like one that nobody has.
	answers := func(name string) string {
		r := having(name)
		return strings.ReplaceAll(fmt.Sprint(errorOf(s.Get(ctx, name)), s.Remove(ctx, name), s.Choose(ctx, &r, record.Record{})), name, "")
	}
	equal(t, answers("HIDDEN"), answers("ABSENT"))
	must(s.Set(ctx, model.SecretSpec{Name: "HIDDEN", Value: "own", Hosts: []string{"a.test"}}))
	equal(t, resolved(s, "HIDDEN").Value, "own")
	wantError(t, must(s.Resolve(ctx, record.Record{Secrets: []string{"HIDDEN"}}))[0].Err, errcode.Forbidden, "ns.secrets") // it was withdrawn

	must(s.Set(ctx, model.SecretSpec{Name: "rival", Value: "v", Variable: "GRANTED"}))
	wantError(t, s.Choose(ctx, new(having("GRANTED", "rival")), record.Record{}), errcode.Invalid, "both set GRANTED")

	must(open(t, objects, "ns", "", oldKey).Set(ctx, model.SecretSpec{Name: "GRANTED", Value: "earlier"}))
	equal(t, resolved(s, "GRANTED").Value, "operator's")
	var listed []string
	for _, d := range must(s.List(ctx)) {
		listed = append(listed, fmt.Sprint(d.Name, " ", d.Operator, " ", d.Problem != ""))
	}
	equal(t, listed, []string{"BOUND true false", "GRANTED true false", "GRANTED false true", "HIDDEN false false", "rival false false"})
}

func TestRacingWritersLoseNoVersion(t *testing.T) {
	objects := testenv.NewMemory()
	var made atomic.Int32
	var writers sync.WaitGroup
	for range 8 {
		s := open(t, objects, "ns", "", oldKey)
		writers.Go(func() {
			must(s.Set(ctx, model.SecretSpec{Name: "T", Value: "v"}))
			if errorOf(s.Set(ctx, model.SecretSpec{Name: "ONCE", Value: "v", IfAbsent: true})) == nil {
				made.Add(1)
			}
		})
	}
	writers.Wait()
	hooked := testenv.WithHooks(objects)
	s := open(t, hooked, "ns", "", oldKey)
	equal(t, []any{must(s.Get(ctx, "T")).Version, made.Load()}, []any{int64(8), int32(1)})

	// A PUT whose reply was lost conflicts with itself.
	hooked.After(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut {
			return objstore.ErrConflict
		}
		return nil
	})
	equal(t, must(s.Set(ctx, model.SecretSpec{Name: "NEW", Value: "v", IfAbsent: true})).Version, int64(1))
}

func TestANamespaceHasOnlySoManySecrets(t *testing.T) {
	objects := testenv.NewMemory()
	s := open(t, objects, "ns", "", oldKey)
	for i := range MaxSecrets - 1 {
		must(objects.Put(ctx, s.key(fmt.Sprint(i)), nil, objstore.Condition{}))
	}
	must(s.Set(ctx, model.SecretSpec{Name: "LAST", Value: "v"}))
	must(s.Set(ctx, model.SecretSpec{Name: "LAST", Value: strings.Repeat("v", policy.MaxSecret)}))
	wantError(t, errorOf(s.Set(ctx, model.SecretSpec{Name: "MORE", Value: "v"})), errcode.Limit, "1000")
}

func TestRecentAsksTheStoreOnceInAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		objects := testenv.NewMemory()
		hooked := testenv.WithHooks(objects)
		a, b := open(t, hooked, "ns", "", oldKey), open(t, objects, "ns", "", oldKey)
		value := func() string { return must(a.Recent(ctx, having("T")))[0].Value }
		must(b.Set(ctx, model.SecretSpec{Name: "T", Value: "one"}))
		var requests atomic.Int32
		hooked.Before(func(context.Context, testenv.Call) error { requests.Add(1); return nil })
		var readers sync.WaitGroup
		for range 50 {
			readers.Go(func() { value() })
		}
		readers.Wait()
		equal(t, requests.Load(), int32(1))

		must(b.Set(ctx, model.SecretSpec{Name: "T", Value: "two"}))
		time.Sleep(CacheTime)
		equal(t, value(), "two")
		must(a.Set(ctx, model.SecretSpec{Name: "T", Value: "three"}))
		equal(t, value(), "three")
		must(0, a.Remove(ctx, "T"))
		equal(t, value(), "")
	})
}

func TestSecretsMoveToTheFirstKey(t *testing.T) {
	objects := testenv.NewMemory()
	var given []string
	s := open(t, objects, "ns", "")
	s.Keys.Given = func() []string { return given }
	must(s.Set(ctx, model.SecretSpec{Name: "MADE", Value: "one", Hosts: []string{"a.test"}}))
	given = []string{oldKey}
	before := must(s.Set(ctx, model.SecretSpec{Name: "OLD", Value: "two"}))

	other := open(t, objects, "ns", "", newKey)
	wantError(t, resolved(other, "OLD").Err, errcode.Unavailable, before.KeyID)
	wantError(t, errorOf(other.Set(ctx, model.SecretSpec{Name: "MADE", Value: "v"})), errcode.Invalid, "--host")
	given = []string{newKey, oldKey}
	must(0, s.Reseal(ctx))
	equal(t, []any{resolved(other, "MADE").Value, resolved(other, "OLD").Value, must(other.Get(ctx, "OLD")).Version}, []any{"one", "two", int64(1)})
}

func TestTheDaemonsOfAHostMakeOneKey(t *testing.T) {
	dir := t.TempDir()
	keys := func() *Keys {
		return &Keys{StateDir: dir, Log: slog.New(slog.DiscardHandler), Given: func() []string { return nil }}
	}
	sealed := make([][]byte, 8)
	var daemons sync.WaitGroup
	for i := range sealed {
		daemons.Go(func() { sealed[i] = must(keys().Seal([]byte("plain"), "a", "b")) })
	}
	daemons.Wait()
	for _, each := range sealed {
		equal(t, string(must(keys().Open(each, "a", "b"))), "plain")
	}
	wantError(t, errorOf(keys().Open(sealed[0], "ab")), errcode.Damaged, "altered")
	equal(t, []any{len(must(os.ReadDir(dir))), must(os.Stat(keys().Path())).Mode()}, []any{1, os.FileMode(0o600)})

	// A damaged one may yet be mended, so it is never replaced.
	must(0, os.WriteFile(keys().Path(), []byte("short"), 0o600))
	wantError(t, errorOf(keys().Seal(nil)), errcode.Unavailable, keys().Path())
}

func FuzzOpen(f *testing.F) {
	keys := &Keys{StateDir: f.TempDir(), Given: func() []string { return []string{oldKey} }}
	sealed := must(keys.Seal([]byte("plain")))
	f.Add(sealed)
	f.Add(sealed[:headerSize])
	f.Add(sealed[:3])
	f.Fuzz(func(t *testing.T, data []byte) {
		if plain, err := keys.Open(data); err == nil && string(plain) != "plain" {
			t.Errorf("opened %q", plain)
		}
	})
}

func FuzzPrints(f *testing.F) {
	f.Add("key", "a ke, a key.")
	f.Add("Key\n\"", "key\n\" Key\r\n\" \"Key\\n\\\"\"")
	f.Add("aab", "aaab")
	f.Add("longer", "long")
	f.Fuzz(func(t *testing.T, value, text string) {
		prints, tags := Prints{}.With([]string{value})
		again, sameTags := prints.With([]string{value})
		equal(t, []any{again, sameTags}, []any{prints, tags})
		want := slices.DeleteFunc(Spellings([]string{value}), func(s string) bool { return !strings.Contains(text, s) })
		if got := prints.Find([]byte(text)); !slices.Equal(got, want) {
			t.Errorf("found %q, want %q", got, want)
		}
	})
}
