package objstore_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestMain(m *testing.M) {
	runAsChild()
	testenv.Main(m)
}

// suite is the contract of Store.
var suite = map[string]func(*testing.T, objstore.Store){
	"round trip":        testRoundTrip,
	"ranges":            testRanges,
	"conditions":        testConditions,
	"one winner":        testOneWinner,
	"list":              testList,
	"delete":            testDelete,
	"emptied directory": testEmptiedDirectory,
	"bad keys":          testBadKeys,
	"cancelled":         testCancelled,
}

// TestSuite holds every implementation and wrapper to the contract of Store.
func TestSuite(t *testing.T) {
	stores := map[string]func(*testing.T) objstore.Store{
		"s3":     func(t *testing.T) objstore.Store { return testenv.S3(t).Open(t) },
		"dir":    func(t *testing.T) objstore.Store { return testenv.Dir(t).Open(t) },
		"memory": func(*testing.T) objstore.Store { return testenv.NewMemory() },
		"hooked": func(*testing.T) objstore.Store { return testenv.WithHooks(testenv.NewMemory()) },
	}
	for kind, open := range stores {
		for name, test := range suite {
			t.Run(kind+"/"+name, func(t *testing.T) { test(t, open(t)) })
		}
	}
}

func put(t *testing.T, s objstore.Store, key, text string) string {
	t.Helper()
	etag, err := s.Put(t.Context(), key, []byte(text), objstore.Condition{})
	must(t, err)
	return etag
}

func get(t *testing.T, s objstore.Store, key string) string {
	t.Helper()
	data, _, err := s.Get(t.Context(), key, objstore.Range{})
	must(t, err)
	return string(data)
}

func wantKeys(t *testing.T, s objstore.Store, prefix string, want ...string) {
	t.Helper()
	infos, err := s.List(t.Context(), prefix)
	must(t, err)
	var got []string
	for _, info := range infos {
		got = append(got, info.Key)
	}
	if !slices.Equal(got, want) {
		t.Errorf("List(%q) = %q, want %q", prefix, got, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErr(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func testRoundTrip(t *testing.T, s objstore.Store) {
	for _, size := range []int{0, 1, 17 << 20} {
		key := fmt.Sprintf("a b/ü+%%&%d", size)
		data := bytes.Repeat([]byte{7}, size)
		etag, err := s.Put(t.Context(), key, data, objstore.Condition{Absent: true})
		must(t, err)
		clear(data)
		got, info, err := s.Get(t.Context(), key, objstore.Range{})
		must(t, err)
		if !bytes.Equal(got, bytes.Repeat([]byte{7}, size)) {
			t.Errorf("size %d: wrong bytes", size)
		}
		if info.Key != key || info.Size != int64(size) || info.ETag != etag || etag == "" || info.Modified.IsZero() {
			t.Errorf("size %d: info %+v after Put returned %q", size, info, etag)
		}
		infos, err := s.List(t.Context(), key)
		must(t, err)
		if len(infos) != 1 || infos[0].Key != key || infos[0].ETag != etag || infos[0].Size != info.Size {
			t.Errorf("listed as %+v, read as %+v", infos, info)
		}
	}
	for _, key := range []string{"absent", "a b", "a b/ü+%&1/below"} {
		_, _, err := s.Get(t.Context(), key, objstore.Range{Offset: 1, Length: 2})
		wantErr(t, err, objstore.ErrNotFound)
	}
}

func testRanges(t *testing.T, s objstore.Store) {
	etag := put(t, s, "digits", "0123456789")
	put(t, s, "empty", "")
	for _, c := range []struct {
		offset, length int64
		want           string
	}{
		{0, 0, "0123456789"}, {0, 1, "0"}, {3, 4, "3456"}, {7, 0, "789"}, {7, 99, "789"}, {7, math.MaxInt64, "789"},
		{10, 0, ""}, {10, 1, ""}, {99, 5, ""}, {-3, 0, "789"}, {-3, 2, "78"}, {-99, 0, "0123456789"},
	} {
		r := objstore.Range{Offset: c.offset, Length: c.length}
		data, info, err := s.Get(t.Context(), "digits", r)
		if err != nil || string(data) != c.want || info.Size != 10 || info.ETag != etag {
			t.Errorf("%+v: got %q, %+v, %v; want %q", r, data, info, err, c.want)
		}
		if data, info, err := s.Get(t.Context(), "empty", r); err != nil || len(data) != 0 || info.Size != 0 {
			t.Errorf("%+v of an empty object: got %q, %+v, %v", r, data, info, err)
		}
	}
}

func testConditions(t *testing.T, s objstore.Store) {
	first := put(t, s, "k", "one")
	_, err := s.Put(t.Context(), "k", make([]byte, 8<<20), objstore.Condition{Absent: true})
	wantErr(t, err, objstore.ErrConflict)
	_, err = s.Put(t.Context(), "k", []byte("two"), objstore.Condition{ETag: first})
	must(t, err)
	_, err = s.Put(t.Context(), "k", []byte("bad"), objstore.Condition{ETag: first})
	wantErr(t, err, objstore.ErrConflict)
	if got := get(t, s, "k"); got != "two" {
		t.Errorf("got %q after a refused Put", got)
	}
}

// increment adds one to the number in key, by compare and swap.
func increment(ctx context.Context, s objstore.Store, key string) error {
	for {
		data, info, err := s.Get(ctx, key, objstore.Range{})
		if err != nil {
			return err
		}
		n, err := strconv.Atoi(string(data))
		if err != nil {
			return err
		}
		if _, err = s.Put(ctx, key, fmt.Appendf(nil, "%04d", n+1), objstore.Condition{ETag: info.ETag}); !errors.Is(err, objstore.ErrConflict) {
			return err
		}
	}
}

func testOneWinner(t *testing.T, s objstore.Store) {
	var created atomic.Int32
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			if _, err := s.Put(t.Context(), "d/n", []byte("0000"), objstore.Condition{Absent: true}); err == nil {
				created.Add(1)
			} else if !errors.Is(err, objstore.ErrConflict) {
				t.Error(err)
			}
			for range 3 {
				if err := increment(t.Context(), s, "d/n"); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	if got := get(t, s, "d/n"); got != "0012" || created.Load() != 1 {
		t.Errorf("created %d times and counted to %s, want once and 0012", created.Load(), got)
	}
}

func testList(t *testing.T, s objstore.Store) {
	all := []string{"l/a-1", "l/a.x", "l/a/b/c", "l/a/d", "l/a0", "l/b"}
	for _, key := range slices.Backward(all) {
		put(t, s, key, key)
	}
	wantKeys(t, s, "l", all...)
	wantKeys(t, s, "l/a", all[:5]...)
	wantKeys(t, s, "l/a/", all[2:4]...)
	wantKeys(t, s, "l/b/")
	wantKeys(t, s, "nothing/here")
}

func testDelete(t *testing.T, s objstore.Store) {
	put(t, s, "d/e/f", "x")
	must(t, s.Delete(t.Context(), "d/e"))
	wantKeys(t, s, "d", "d/e/f")
	must(t, s.Delete(t.Context(), "d/e/f"))
	must(t, s.Delete(t.Context(), "d/e/f"))
	wantKeys(t, s, "d")
}

func testEmptiedDirectory(t *testing.T, s objstore.Store) {
	put(t, s, "d/e/f", "x")
	must(t, s.Delete(t.Context(), "d/e/f"))
	_, err := s.Put(t.Context(), "d/e", nil, objstore.Condition{Absent: true})
	must(t, err)
}

func testBadKeys(t *testing.T, s objstore.Store) {
	for _, key := range []string{"", "/a", "a/", "a//b", "../a", "a/./b", "a\x00", "\xff", ".wsfs-tmp-1", strings.Repeat("x", 256)} {
		_, err := s.Put(t.Context(), key, nil, objstore.Condition{})
		wantErr(t, err, objstore.ErrInvalidKey)
		_, _, err = s.Get(t.Context(), key, objstore.Range{})
		wantErr(t, err, objstore.ErrInvalidKey)
		wantErr(t, s.Delete(t.Context(), key), objstore.ErrInvalidKey)
	}
}

func testCancelled(t *testing.T, s objstore.Store) {
	put(t, s, "k", "kept")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, _, err := s.Get(ctx, "k", objstore.Range{})
	wantErr(t, err, context.Canceled)
	_, err = s.Put(ctx, "k", nil, objstore.Condition{})
	wantErr(t, err, context.Canceled)
	_, err = s.List(ctx, "")
	wantErr(t, err, context.Canceled)
	wantErr(t, s.Delete(ctx, "k"), context.Canceled)
	if got := get(t, s, "k"); got != "kept" {
		t.Errorf("got %q", got)
	}
}
