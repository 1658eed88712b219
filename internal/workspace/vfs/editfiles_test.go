package vfs

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

func noise(seed uint64, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

// committed returns the workspace's tree, pinned until the test ends.
func committed(t testing.TB, f *FS) volume.Root {
	must(0, f.Writer().Commit(t.Context()))
	root, release := f.Writer().Pin()
	t.Cleanup(release)
	return root
}

func whole(name string, content []byte) FileChange {
	return NewContent(name, bytes.NewReader(content), uint64(len(content)))
}

func editNow(t testing.TB, f *FS, changes ...FileChange) {
	must(0, f.EditFiles(t.Context(), committed(t, f), FilesEdit{Changes: changes}))
}

// expectFiles checks a tree, and compares the bytes and digests of its files with want.
func expectFiles(t *testing.T, f *FS, want map[string][]byte) {
	t.Helper()
	ctx, found := t.Context(), 0
	must(0, f.Check(ctx, func(ino uint64, problem string) { t.Errorf("inode %d: %s", ino, problem) }, func(uint64, pack.Ref) error { return nil }))
	must(0, f.Each(ctx, RootIno, func(l Listed) error {
		got, digester := make([]byte, l.Inode.Size), NewDigester()
		must(f.ReadScattered(ctx, l.Ino, 0, got))
		digester.Add(want[l.Name])
		if found++; !bytes.Equal(got, want[l.Name]) {
			t.Fatalf("%s has wrong bytes", l.Name)
		} else if must(f.Digest(ctx, l.Inode)) != digester.Sum() {
			t.Fatalf("%s has a wrong digest", l.Name)
		}
		return nil
	}))
	if found != len(want) {
		t.Fatalf("%d files, want %d", found, len(want))
	}
}

// randomChange returns a change to a file, and what the file has after it.
func randomChange(random *rand.Rand, name string, old []byte) (FileChange, []byte) {
	size := len(old)
	if size == 0 || random.IntN(3) == 0 {
		size = []int{0, random.IntN(3 * chunkSize), minPagedFile, minPagedFile + random.IntN(2*chunkSize)}[random.IntN(4)]
	}
	now := make([]byte, size)
	copy(now, old)
	c := FileChange{Name: name, Size: uint64(size), Source: bytes.NewReader(now)}
	for at := 0; at < size; at += chunkSize {
		if end := min(size, at+chunkSize); random.IntN(12) == 0 {
			clear(now[at:end])
			c.Zeroed = append(c.Zeroed, Range{uint64(at), uint64(end - at)})
		}
	}
	for at := random.IntN(2) * random.IntN(4*chunkSize); at < size; at += random.IntN(4 * chunkSize) {
		length := min(size-at, []int{10, volume.PageSize, volume.PageSize, 3 * chunkSize}[random.IntN(4)])
		if random.IntN(5) == 0 {
			clear(now[at:][:length])
		} else {
			copy(now[at:], noise(random.Uint64(), length))
		}
		c.Written = append(c.Written, Range{uint64(at), uint64(length)})
		at += length
	}
	if random.IntN(4) == 0 {
		return whole(name, now), now
	}
	return c, now
}

func TestEditsMatchAModelWhileAnotherFileIsWritten(t *testing.T) {
	for seed := range uint64(testenv.Scale(4, 40)) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			ctx, random, f := t.Context(), rand.New(rand.NewPCG(seed, 0)), openOn(t, testenv.NewMemory(), 0)
			files := map[string][]byte{"disk": noise(seed, minPagedFile)}
			editNow(t, f, whole("disk", files["disk"]))
			ino := must(f.Resolve(ctx, "disk")).Ino
			for step := range 15 {
				base, disk := committed(t, f), slices.Clone(files["disk"])
				edit := FilesEdit{Unchanged: []string{"disk"}, Snapshot: fmt.Sprint("s", step)}
				for _, name := range []string{"a", "b"} {
					if random.IntN(10) == 0 {
						delete(files, name)
						continue
					}
					var c FileChange
					c, files[name] = randomChange(random, name, files[name])
					edit.Changes = append(edit.Changes, c)
				}
				writes, written := random.IntN(2)*6, make(chan struct{})
				write := func(i int) {
					at, data := (step*7+i*37)%300*volume.PageSize, noise(uint64(step*10+i), volume.PageSize)
					disk = append(disk, make([]byte, max(0, at+len(data)-len(disk)))...)
					copy(disk[at:], data)
					must(f.Write(ctx, ino, uint64(at), data, 0))
				}
				if writes > 0 {
					write(writes) // one is certain to come between the base and the edit
				}
				go func() {
					defer close(written)
					for i := range writes {
						write(i)
					}
				}()
				err := f.EditFiles(ctx, base, edit)
				<-written
				must(0, err)
				expectFiles(t, At(f.Store(), must(f.Writer().FindSnapshot(ctx, edit.Snapshot)).Root), files)
				files = maps.Clone(files)
				files["disk"] = disk
				expectFiles(t, At(f.Store(), committed(t, f)), files)
			}
		})
	}
}

func TestFileThatShrinksLosesItsTail(t *testing.T) {
	f, content := openOn(t, testenv.NewMemory(), 0), noise(1, 2*chunkSize)
	editNow(t, f, whole("a", content))
	editNow(t, f, FileChange{Name: "a", Size: 100})
	editNow(t, f, FileChange{Name: "a", Size: 2 * chunkSize})
	clear(content[100:])
	expectFiles(t, f, map[string][]byte{"a": content})
}

func TestBadEditsChangeNothing(t *testing.T) {
	f, content := openOn(t, testenv.NewMemory(), 0), noise(1, 2*chunkSize)
	editNow(t, f, whole("a", content))
	base, source := committed(t, f), bytes.NewReader(content[:100])
	for name, c := range map[string]struct {
		changes []FileChange
		want    error
	}{
		"past the end":     {[]FileChange{{Name: "a", Size: 10, Written: []Range{{5, 6}}, Source: source}}, volume.ErrInvalid},
		"out of order":     {[]FileChange{{Name: "a", Size: 10, Written: []Range{{5, 1}, {0, 1}}, Source: source}}, volume.ErrInvalid},
		"part of a chunk":  {[]FileChange{{Name: "a", Size: chunkSize, Zeroed: []Range{{0, 10}}}}, volume.ErrInvalid},
		"a name twice":     {[]FileChange{{Name: "a"}, {Name: "a"}}, volume.ErrInvalid},
		"a short source":   {[]FileChange{NewContent("a", source, 200)}, io.EOF},
		"too large a file": {[]FileChange{{Name: "a", Size: MaxFileSize + 1}}, syscall.EFBIG},
	} {
		if err := f.EditFiles(t.Context(), base, FilesEdit{Changes: c.changes}); !errors.Is(err, c.want) {
			t.Errorf("%s: %v, want %v", name, err, c.want)
		}
	}
	content[0]++
	must(f.Write(t.Context(), must(f.Resolve(t.Context(), "a")).Ino, 0, content[:1], 0))
	if err := f.EditFiles(t.Context(), base, FilesEdit{Changes: []FileChange{{Name: "a"}}}); !errors.Is(err, volume.ErrInUse) {
		t.Errorf("a file that was written since the base: %v", err)
	}
	expectFiles(t, f, map[string][]byte{"a": content})
}

func TestCopyOfKeepsHoles(t *testing.T) {
	f, content := openOn(t, testenv.NewMemory(), 0), make([]byte, 9*chunkSize+5)
	editNow(t, f, whole("a", noise(1, 12*chunkSize)))
	local := must(os.Create(filepath.Join(t.TempDir(), "a")))
	defer local.Close()
	must(0, local.Truncate(int64(len(content))))
	for _, at := range []int{chunkSize + 9000, chunkSize + 90_000, 4*chunkSize - 5} {
		copy(content[at:], noise(2, 10))
		must(local.WriteAt(content[at:][:10], int64(at)))
	}
	editNow(t, f, must(CopyOf("a", local)))
	if expectFiles(t, f, map[string][]byte{"a": content}); must(f.Resolve(t.Context(), "a")).chunks != 3 {
		t.Errorf("the copy takes %d bytes", f.Usage().Bytes)
	}
}

func TestOnlyChangedPagesAreUploaded(t *testing.T) {
	const chunks = 32
	for name, save := range map[string]func(*FS, []byte, []Range){
		"writes": func(f *FS, content []byte, pages []Range) {
			for _, r := range pages {
				must(f.Write(t.Context(), must(f.Resolve(t.Context(), "a")).Ino, r.Offset, content[r.Offset:r.End()], 0))
			}
		},
		"an edit by ranges": func(f *FS, content []byte, pages []Range) {
			editNow(t, f, FileChange{Name: "a", Size: uint64(len(content)), Written: pages, Source: bytes.NewReader(content)})
		},
		"an edit of the whole file": func(f *FS, content []byte, _ []Range) { editNow(t, f, whole("a", content)) },
	} {
		objects, content := objstore.Count(testenv.NewMemory()), noise(1, chunks*chunkSize)
		f := openOn(t, objects, 0)
		editNow(t, f, whole("a", content))
		var pages []Range
		for i := range uint64(chunks) {
			pages = append(pages, Range{i * (chunkSize + volume.PageSize), volume.PageSize})
			copy(content[pages[i].Offset:], noise(i+2, volume.PageSize))
		}
		before := objects.Stats()
		save(f, content, pages)
		committed(t, f)
		if up := objects.Stats().Sub(before).BytesUp; up > 3*chunks*volume.PageSize {
			t.Errorf("%s uploaded %d bytes for %d pages", name, up, chunks)
		}
		expectFiles(t, f, map[string][]byte{"a": content})
	}
}

func TestScatteredReadFetchesNoMoreOfTheFile(t *testing.T) {
	objects := objstore.Count(testenv.NewMemory())
	f := openOn(t, objects, 0)
	editNow(t, f, whole("a", noise(1, 6<<20)))
	store := f.Store().Uncached()
	cold, before := At(store, committed(t, f)), objects.Stats()
	must(cold.ReadScattered(t.Context(), must(cold.Resolve(t.Context(), "a")).Ino, 0, make([]byte, 10)))
	store.Close() // waits for what is being fetched
	if read := objects.Stats().Sub(before); read.Gets > 2 || read.BytesDown > 1<<20 {
		t.Errorf("one page cost %+v", read)
	}
}

// BenchmarkSaveLargeFile stores 256 MiB over a file that is absent, equal, or different throughout.
func BenchmarkSaveLargeFile(b *testing.B) {
	const size = 256 << 20
	data := noise(1, size+1)
	build := func(f *FS, content []byte) {
		builder := must(f.NewBuilder(b.Context()))
		defer builder.Close()
		must(0, builder.Add("a", Inode{Mode: syscall.S_IFREG | 0o600, Size: size}, nil))
		must(0, errors.Join(builder.Write(0, content), builder.Install(nil, false)))
	}
	edit := func(f *FS, content []byte) { editNow(b, f, whole("a", content)) }
	for state, old := range map[string][]byte{"absent": nil, "equal": data[:size], "different": data[1:]} {
		for way, save := range map[string]func(*FS, []byte){"Builder": build, "EditFiles": edit} {
			b.Run(state+"/"+way, func(b *testing.B) {
				b.SetBytes(size)
				for range b.N {
					b.StopTimer()
					f := openOn(b, testenv.NewMemory(), 0)
					if old != nil {
						edit(f, old)
					}
					b.StartTimer()
					save(f, data[:size])
				}
			})
		}
	}
}

// BenchmarkSmallOverwrites reports what 1,000 random writes of 4 KiB to a file of 256 MiB upload.
func BenchmarkSmallOverwrites(b *testing.B) {
	const size, writes = 256 << 20, 1000
	for _, perCommit := range []int{writes, 10} {
		b.Run(fmt.Sprint(perCommit, "PerCommit"), func(b *testing.B) {
			objects, random := objstore.Count(testenv.NewMemory()), rand.New(rand.NewPCG(1, 1))
			f := openOn(b, objects, 0)
			editNow(b, f, whole("a", noise(1, size)))
			ino, before := must(f.Resolve(b.Context(), "a")).Ino, objects.Stats()
			b.ResetTimer()
			for i := range b.N * writes {
				at := random.Uint64N(size/volume.PageSize) * volume.PageSize
				must(f.Write(b.Context(), ino, at, noise(uint64(i+2), volume.PageSize), 0))
				if (i+1)%perCommit == 0 {
					must(0, f.Writer().Commit(b.Context()))
				}
			}
			b.ReportMetric(float64(objects.Stats().Sub(before).BytesUp)/float64(b.N), "uploaded-B/op")
		})
	}
}
