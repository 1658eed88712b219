package disksort

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func drain(s *Sorter) (keys []string, err error) {
	for {
		key, value, err := s.Next()
		if err != nil {
			return keys, err
		} else if value != strings.Repeat(key, len(key)%3) {
			return keys, fmt.Errorf("the key %q has the value %q", key, value)
		}
		keys = append(keys, key)
	}
}

func fill(t *testing.T, s *Sorter, count int) (keys []string) {
	t.Cleanup(s.Close)
	random := rand.New(rand.NewPCG(1, 2))
	for range count {
		key := strings.Repeat("dir/", random.IntN(4)) + fmt.Sprint(random.Uint32())[:random.IntN(4)]
		if keys = append(keys, key); s.Add(key, []byte(strings.Repeat(key, len(key)%3))) != nil {
			t.Fatal("cannot add a record")
		}
	}
	return keys
}

func TestSortsWithAnyMemory(t *testing.T) {
	for _, c := range []struct{ count, memory int }{{0, 1}, {1, 1}, {3 * maxRuns, 1}, {5000, 500}, {5000, 100 << 10}, {5000, 1 << 20}} {
		dir := t.TempDir()
		s := New(dir, c.memory)
		want := fill(t, s, c.count)
		slices.Sort(want)
		if held := len(s.data); held >= c.memory || len(s.file.sources()) > maxRuns {
			t.Errorf("%+v: %d bytes in memory and %d runs", c, held, len(s.file.sources()))
		}
		if got, err := drain(s); !errors.Is(err, io.EOF) || !slices.Equal(got, want) {
			t.Errorf("%+v: %d records came back, or in the wrong order: %v", c, len(got), err)
		}
		if left, _ := os.ReadDir(dir); len(left) > 0 {
			t.Errorf("%+v: the directory has %v", c, left)
		}
	}
}

func TestAShortFileIsNotTheEnd(t *testing.T) {
	for size := range int64(40) {
		s := New(t.TempDir(), 500)
		fill(t, s, 50)
		if err := s.file.file.Truncate(size); err != nil {
			t.Fatal(err)
		}
		if _, err := drain(s); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("with %d bytes: %v", size, err)
		}
	}
}

func TestAFailureNamesTheDirectory(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "missing")
	s := New(dir, 1)
	defer s.Close()
	if err := s.Add("key", nil); err == nil || !strings.Contains(err.Error(), dir) {
		t.Errorf("got %v", err)
	}
}
