package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/sandbox/vmm"
)

// This process stands in for a monitor.
func TestRAMTakesOnlyWrittenPagesFromTheMonitor(t *testing.T) {
	const size = 1237 * vmm.PageSize
	stored, path := bytes.Repeat([]byte("stored!!"), size/8), filepath.Join(t.TempDir(), "memory")
	must(0, os.WriteFile(path, stored, 0o600))
	file := must(os.Open(path))
	defer file.Close()
	mapped := must(unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE))
	defer func() { must(0, unix.Munmap(mapped)) }()
	// The memory lies in two pieces, the later one first.
	const split = 6 * vmm.PageSize
	low, high := mapped[size-split:], mapped[:size-split]
	for offset, part := range map[int64][]byte{0: low, split: high} {
		must(unix.MmapPtr(int(file.Fd()), offset, unsafe.Pointer(&part[0]), uintptr(len(part)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED))
	}
	at := func(offset int64) *byte { return &mapped[(offset+size-split)%size] }
	r := must(openRAM(os.Getpid(), size, func(_ context.Context, _ uint64, offset int64, dst []byte) error {
		copy(dst, stored[offset:])
		return nil
	}))
	defer r.Close()

	want, written := slices.Clone(stored), []vmm.Pages{{First: 0, Count: 1}, {First: 5, Count: 3}, {First: 1236, Count: 1}}
	for _, run := range written {
		for page := run.First; page < run.First+run.Count; page++ {
			*at(page*vmm.PageSize + 9), want[page*vmm.PageSize+9] = 'x', 'x'
		}
	}
	const read = 600
	if *at(read * vmm.PageSize) != 's' || !slices.Equal(must(r.Written()), written) {
		t.Errorf("written: %v", must(r.Written()))
	}
	touched := must(r.Touched())
	if !slices.ContainsFunc(touched, func(run vmm.Pages) bool { return run.First <= read && read < run.First+run.Count }) {
		t.Errorf("touched: %v", touched)
	}

	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		offset := random.IntN(10*vmm.PageSize) + random.IntN(2)*(size-10*vmm.PageSize)
		got := make([]byte, random.IntN(6*vmm.PageSize))
		n, err := r.ReadAt(got, int64(offset))
		if !bytes.Equal(got[:n], want[offset:min(offset+len(got), size)]) || errors.Is(err, io.EOF) != (n < len(got)) {
			t.Fatalf("%d bytes at %d are wrong: %d, %v", len(got), offset, n, err)
		}
	}
	if !bytes.Equal(must(io.ReadAll(io.NewSectionReader(r, 0, size))), want) {
		t.Error("the whole is wrong")
	}
	if after := must(r.Touched()); !slices.Equal(after, touched) {
		t.Errorf("reading has touched %v, beyond %v", after, touched)
	}
}

func FuzzFindMapping(f *testing.F) {
	f.Add("1000-9000 rwxp 00000000 00:00 0\n1000-9000 rw-s 00000000 00:01 7 /a b\n", uint64(0))
	f.Add("1000-9000 rw-p 00000000 00:00 0\n", uint64(1<<62))
	f.Fuzz(func(t *testing.T, others string, inode uint64) {
		const size = 0x8000
		_, alone := findMapping(others, size)
		got, err := findMapping(fmt.Sprintf("%s\n7f0000-7f8000 rw-p 00000000 00:2a %d /memory\n", others, inode), size)
		if err == nil && (alone == nil || got.inode != inode || !slices.Equal(got.pieces, []piece{{0, size, 0x7f0000}})) {
			t.Errorf("got %v", got)
		}
	})
}

func TestWhoNeedsAUserNamespace(t *testing.T) {
	for _, c := range []struct {
		scope                   string
		root, mayTraceAll, want bool
	}{{"", false, false, true}, {"1", false, false, true}, {"2", true, true, false}, {"1", true, false, true}, {"0", true, false, false}} {
		if got := must(needsUserNamespace(c.scope, c.root, c.mayTraceAll)); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
	if _, err := needsUserNamespace("3", true, true); err == nil {
		t.Error("no process may read another's memory at scope 3")
	}
}
