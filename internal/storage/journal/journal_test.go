package journal

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const id = 0x1234

func add(t testing.TB, j *Journal, payloads ...string) (last Position) {
	for _, p := range payloads {
		var err error
		if last, err = j.Append([]byte(p[:1]), []byte(p[1:])); err != nil {
			t.Fatal(err)
		}
	}
	return last
}

func reopen(t *testing.T, dir string, after uint64) (j *Journal, got, stranded []string) {
	t.Helper()
	j, stranded, err := Open(dir, id, after, func(payload []byte, at Position) error {
		again := make([]byte, len(payload))
		_, err := at.File.ReadAt(again, at.Offset)
		got = append(got, string(again))
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = j.Close() })
	return j, got, stranded
}

func segmentOf(t testing.TB, payloads ...string) (name string, data []byte) {
	j := New(t.TempDir(), id, 0)
	file := add(t, j, payloads...).File.Name()
	data, err := os.ReadFile(file)
	if err = errors.Join(err, j.Close()); err != nil {
		t.Fatal(err)
	}
	return filepath.Base(file), data
}

func TestEveryTornTailLeavesAPrefixAndRoomForMore(t *testing.T) {
	all := []string{"one", "two", "three"}
	name, data := segmentOf(t, all...)
	for size := range len(data) + 1 {
		for _, padded := range []bool{false, true} {
			dir, torn := t.TempDir(), slices.Clone(data[:size])
			if padded {
				torn = append(torn, make([]byte, 100)...)
			}
			if err := os.WriteFile(filepath.Join(dir, name), torn, 0o600); err != nil {
				t.Fatal(err)
			}
			whole := 0
			for end := segmentHeader; whole < len(all) && end+recordHeader+len(all[whole]) <= size; whole++ {
				end += recordHeader + len(all[whole])
			}
			j, _, _ := reopen(t, dir, 0)
			add(t, j, "next")
			if _, got, _ := reopen(t, dir, 0); !slices.Equal(got, append(slices.Clone(all[:whole]), "next")) {
				t.Fatalf("cut at %d: %q", size, got)
			}
		}
	}
}

func TestSmallSyncsSeldomChangeTheSizeOfASegment(t *testing.T) {
	dir := t.TempDir()
	j, sizes := New(dir, id, 0), map[int64]bool{}
	var all []string
	for i := range 200 {
		all = append(all, strings.Repeat(string(rune('a'+i%26)), 5000+i))
		info, err := add(t, j, all[i]).File.Stat()
		if err != nil || info.Size() != j.Size() {
			t.Fatalf("the journal counts %d bytes for %v, %v", j.Size(), info, err)
		}
		sizes[info.Size()] = true
		j.Syncer() // the padding does not depend on its result
	}
	if len(sizes) > 10 {
		t.Errorf("the segment has had %d sizes", len(sizes))
	}
	again, _, _ := reopen(t, dir, 0)
	add(t, again, "next")
	if _, got, stranded := reopen(t, dir, 0); !slices.Equal(got, append(all, "next")) || len(stranded) > 0 {
		t.Errorf("%d records were replayed, and %q stranded", len(got), stranded)
	}
}

func TestSyncOfATrimmedSegmentSucceeds(t *testing.T) {
	j := New(t.TempDir(), id, 0)
	add(t, j, "a")
	sync := j.Syncer()
	j.Seal()
	if err := errors.Join(j.Trim(1)(), sync()); err != nil {
		t.Error(err)
	}
}

func TestVerifierAsksForFailuresThatNoSyncHasMet(t *testing.T) {
	j := New(t.TempDir(), id, 0)
	add(t, j, "a")
	j.Seal()
	if err := j.Verifier(0, 1)(); err != nil {
		t.Fatal(err)
	}
	// Syncs of this file fail, and it reads as zeros.
	zeros, err := os.Open("/dev/zero")
	if err = errors.Join(err, j.segments[0].file.Close()); err != nil {
		t.Fatal(err)
	}
	defer zeros.Close()
	fd, err := unix.Dup(int(zeros.Fd()))
	if err != nil {
		t.Fatal(err)
	}
	j.segments[0].file = os.NewFile(uintptr(fd), j.segments[0].file.Name())
	if err := j.Verifier(0, 1)(); !errors.Is(err, ErrDropped) {
		t.Error(err)
	}
	if err := errors.Join(j.Verifier(1, 1)(), j.Close()); err != nil {
		t.Errorf("past the failed segment: %v", err)
	}
}

func TestTrimAndSkip(t *testing.T) {
	dir := t.TempDir()
	j := New(dir, id, 10)
	first := add(t, j, "a", "b")
	j.Seal()
	add(t, j, "c", "d")
	if err := errors.Join(j.Syncer()(), j.Trim(14)()); err != nil {
		t.Fatal(err)
	}
	if _, err := first.File.ReadAt(make([]byte, 1), first.Offset); !errors.Is(err, os.ErrClosed) {
		t.Errorf("reading a trimmed record: %v", err)
	}
	if want := int64(segmentHeader + 2*(recordHeader+1)); j.Size() != want {
		t.Errorf("size %d, want the open segment's %d", j.Size(), want)
	}
	if j, got, _ := reopen(t, dir, 13); !slices.Equal(got, []string{"d"}) || j.Last() != 14 {
		t.Errorf("after 13: %q up to %d", got, j.Last())
	}
}

func TestRecordsPastAGapAreSetAside(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "journal")
	j := New(dir, id, 0)
	damaged := add(t, j, "a", "b")
	j.Seal()
	add(t, j, "c")
	if _, err := damaged.File.WriteAt([]byte("x"), damaged.Offset); err != nil {
		t.Fatal(err)
	}
	_, got, stranded := reopen(t, dir, 0)
	if !slices.Equal(got, []string{"a"}) || len(stranded) != 1 {
		t.Fatalf("got %q, stranded %q", got, stranded)
	}
	if data, err := os.ReadFile(stranded[0]); err != nil || !bytes.HasSuffix(data, []byte("c")) {
		t.Fatalf("the stranded file holds %q, %v", data, err)
	}
}

func TestNewerJournalIsRefusedAndKept(t *testing.T) {
	name, data := segmentOf(t, "a")
	data[len(magic)]++
	file := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(file, data, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, _, err := Open(filepath.Dir(file), id, 0, nil); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Error(err)
	}
	if _, err := os.Stat(file); err != nil {
		t.Error(err)
	}
}

func FuzzScan(f *testing.F) {
	_, data := segmentOf(f, "one", "two")
	f.Add(data)
	f.Fuzz(func(t *testing.T, data []byte) {
		_ = scan(bytes.NewReader(data), int64(len(data)), id, func(_ uint64, payload []byte, offset int64) error {
			if !bytes.HasPrefix(data[offset:], payload) {
				t.Fatal("a payload is not at its position")
			}
			return nil
		})
	})
}
