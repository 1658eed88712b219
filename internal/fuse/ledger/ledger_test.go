package ledger

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
)

func newFile(t testing.TB) *os.File {
	f, err := os.Create(filepath.Join(t.TempDir(), "ledger"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func TestASuccessorFindsEveryChange(t *testing.T) {
	file, random := newFile(t), rand.New(rand.NewPCG(1, 2))
	l, want := Create(file), [3]map[uint64]uint64{{}, {}, {}}
	l.SetBytes(15, []byte("eleven\x00byte"))
	for range 8 {
		for range 5000 {
			s, key, value := random.IntN(3), random.Uint64N(3000)<<(26*random.IntN(3)), random.Uint64N(3)
			l.Set(Space(s+1), key, value)
			if want[s][key] = value; value == 0 {
				delete(want[s], key)
			}
		}
		next, err := Open(file) // before Close, which a dead process never calls
		if l.Close(); err != nil {
			t.Fatal(err)
		}
		l = next
		for s := range want {
			keys := l.Keys(Space(s + 1))
			for _, key := range keys {
				if got := l.Get(Space(s+1), key); got != want[s][key] {
					t.Fatalf("key %d has %d, want %d", key, got, want[s][key])
				}
			}
			if len(keys) != len(want[s]) {
				t.Fatalf("%d keys, want %d", len(keys), len(want[s]))
			}
		}
	}
	if got := string(l.Bytes(15)); got != "eleven\x00byte" {
		t.Fatalf("%q", got)
	}
	l.Close()
}

func TestAFileThatCannotGrowIsGivenUp(t *testing.T) {
	file := newFile(t)
	l := Create(file)
	defer l.Close()
	_ = file.Close()
	for key := range uint64(10_000) {
		l.Set(1, key, key+1)
	}
	if n := len(l.Keys(1)); n != 10_000 || l.Get(1, 0) != 1 {
		t.Fatalf("%d keys are left", n)
	}
	again, err := os.OpenFile(file.Name(), os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer again.Close()
	if _, err := Open(again); !errors.Is(err, ErrUnusable) {
		t.Fatal(err)
	}
}

func TestANewerVersionIsRefused(t *testing.T) {
	file := newFile(t)
	l := Create(file)
	defer l.Close()
	l.words[0]++
	if _, err := Open(file); !errors.Is(err, ErrUnusable) {
		t.Fatal(err)
	}
}

func FuzzOpen(f *testing.F) {
	f.Add([]byte("\x01\x00\x00\x00\x00\x00\x00\x10\xff\xff\xff\xff\xff\xff\xff\xff"), uint16(3))
	f.Fuzz(func(t *testing.T, rows []byte, extra uint16) {
		file := newFile(t)
		Create(file).Close()
		if _, err := file.WriteAt(rows, 8); err != nil || file.Truncate(minGrowth+int64(extra)) != nil {
			t.Fatal(err)
		}
		l, err := Open(file)
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		l.Bytes(1)
		for key := range uint64(200) {
			if l.Set(2, key<<keyBits, 7); l.Get(2, key<<keyBits) != 7 {
				t.Fatalf("key %d is lost", key)
			}
		}
	})
}
