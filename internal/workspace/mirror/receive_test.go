package mirror

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/guest/changes"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type records = []changes.Record

func encode(list records) []byte {
	var stream bytes.Buffer
	out := changes.NewWriter(&stream)
	for _, r := range list {
		out.Add(r)
	}
	must(0, out.Close())
	return stream.Bytes()
}

func makeAs(dir uint64, name string, a changes.Attrs) changes.Record {
	return changes.Record{Op: changes.Make, Dir: dir, Name: name, Attrs: a}
}

var (
	aDir   = changes.Attrs{Mode: syscall.S_IFDIR | 0o755}
	aFile  = changes.Attrs{Mode: syscall.S_IFREG | 0o644, Size: 1 << 30}
	limits = tarutil.Limits{Depth: 3, NameLength: 300, Members: 20, Bytes: 8 << 20}

	// These give the numbers 1 to 3 to "a", "a/b" and "a/b/file".
	findAll = records{{Op: changes.Find, Name: "a"}, {Op: changes.Find, Dir: 1, Name: "b"}, {Op: changes.Find, Dir: 2, Name: "file"}}
)

// workspace has a quota of 1 MiB, and the files of findAll.
func workspace(t testing.TB) *vfs.FS { return workspaceWithQuota(t, 1<<20) }

func workspaceWithQuota(t testing.TB, quota int64) *vfs.FS {
	ctx := context.Background()
	store := must(volume.OpenStore(ctx, volume.Config{Store: testenv.Dir(t).Config, StateDir: t.TempDir()}))
	t.Cleanup(store.Close)
	fs := must(vfs.Open(ctx, store, "work", vfs.Options{Options: volume.Options{Create: true}, Quota: quota}))
	t.Cleanup(func() { must(0, fs.Close(ctx)) })
	must(0, fs.Writer().Commit(ctx))
	first := records{makeAs(0, "a", aDir), makeAs(1, "b", aDir), makeAs(2, "file", aFile), {Op: changes.Chunk, File: 3, Data: []byte("data")}}
	must(0, receive(t, fs, encode(first), true))
	return fs
}

// receive checks the tree of a stream that is accepted.
func receive(t testing.TB, fs *vfs.FS, stream []byte, install bool) error {
	base, release := fs.Writer().Pin()
	defer release()
	revision := fs.Revise(t.Context(), base)
	defer revision.Close()
	root, err := Receive(revision, bytes.NewReader(stream), vfs.OwnerMap{}, limits)
	if err != nil {
		return err
	}
	fault := func(ino uint64, problem string) { t.Errorf("inode %d: %s", ino, problem) }
	if err = vfs.At(fs.Store(), root).Check(t.Context(), fault, func(uint64, pack.Ref) error { return nil }); err != nil || !install {
		return err
	}
	return revision.Install()
}

func chunks(count int, step uint64) (list records) {
	for i := range uint64(count) {
		list = append(list, changes.Record{Op: changes.Chunk, File: 3, Index: i * step, Data: bytes.Repeat([]byte("x"), changes.ChunkSize)})
	}
	return list
}

var unlinkA = changes.Record{Op: changes.Unlink, Name: "a"}

// refused has streams that follow findAll, each with a part of its error.
var refused = []struct {
	reason string
	list   records
}{
	{"unknown file", records{{Op: changes.Unlink, Dir: 9, Name: "a"}}},
	{"of kind", records{{Op: changes.Sum}}},
	{"no such file", records{{Op: changes.Find, Name: "missing"}}},
	{"invalid argument", records{makeAs(0, "..", aDir)}},
	{"invalid argument", records{makeAs(0, ".", aDir)}},
	{"invalid argument", records{makeAs(0, "x/y", aFile)}},
	{"where the limit is 255", records{makeAs(0, strings.Repeat("n", 256), aFile)}},
	{"file exists", records{makeAs(0, "a", aFile)}},
	{"not a directory", records{makeAs(3, "x", aFile)}},
	{"devices are not allowed", records{makeAs(0, "x", changes.Attrs{Mode: syscall.S_IFBLK})}},
	{"not a valid ACL", records{makeAs(0, "x", changes.Attrs{Mode: syscall.S_IFREG, Xattrs: []changes.Xattr{{Name: "system.posix_acl_access", Value: "x"}}})}},
	{"target is empty", records{makeAs(0, "x", changes.Attrs{Mode: syscall.S_IFLNK})}},
	{"out of range", records{makeAs(0, "x", changes.Attrs{Mode: syscall.S_IFREG, UID: 1<<32 - 1})}},
	{"larger than a workspace allows", records{makeAs(0, "x", changes.Attrs{Mode: syscall.S_IFREG, Size: 1 << 60})}},
	{"out of order", records{makeAs(0, "x", changes.Attrs{Mode: syscall.S_IFREG, Xattrs: []changes.Xattr{{Name: "user.a"}, {Name: "user.a"}}})}},
	{"invalid argument", records{{Op: changes.Set, Attrs: aFile}}},
	{"not permitted", records{{Op: changes.Link, File: 2, Name: "second"}}},
	{"not permitted", records{{Op: changes.Link, Dir: 2, Name: "root"}}},
	{"levels of symbolic links", records{unlinkA, {Op: changes.Link, File: 1, Dir: 2, Name: "loop"}}},
	{"is a directory", records{{Op: changes.Chunk, File: 1, Data: []byte("x")}}},
	{"invalid argument", records{{Op: changes.Chunk, File: 3, Index: 1 << 13, Data: []byte("x")}}},
	{"deeper than the limit", records{makeAs(2, "c", aDir), makeAs(4, "d", aFile)}},
	{"deeper than the limit", records{makeAs(0, "top", aDir), unlinkA, {Op: changes.Link, File: 1, Dir: 4, Name: "a"}}},
	{"longer than the limit", records{makeAs(0, strings.Repeat("n", 200), aDir), {Op: changes.Link, File: 3, Dir: 4, Name: strings.Repeat("n", 200)}}},
	{"quota", chunks(9, 1)},
	{"quota", chunks(60, 1)},
	{"past the limit", chunks(70, 0)},
	{"past the limit", slices.Repeat(findAll, 30)},
}

func TestBadChangesAreRefused(t *testing.T) {
	fs := workspace(t)
	for _, bad := range refused {
		err := receive(t, fs, encode(slices.Concat(findAll, bad.list)), true)
		if err == nil || !strings.Contains(err.Error(), bad.reason) || bad.reason == "quota" && errors.Unwrap(err) != syscall.ENOSPC { //nolint:errorlint // directly
			t.Errorf("got %v, want %q", err, bad.reason)
		}
	}
	good := encode(append(slices.Clone(findAll), unlinkA))
	for end := range good {
		if err := receive(t, fs, good[:end], true); !errors.Is(err, changes.ErrMalformed) {
			t.Errorf("a stream cut at %d: %v", end, err)
		}
	}
	if err := receive(t, fs, append(good, 0), true); !errors.Is(err, changes.ErrMalformed) {
		t.Errorf("a stream with more after its end: %v", err)
	}
	must(fs.Resolve(t.Context(), "a/b/file"))
}

func TestAnEndlessPathIsNotPutTogether(t *testing.T) {
	const depth, most = 8000, 4100
	fs := workspaceWithQuota(t, 0)
	base, release := fs.Writer().Pin()
	defer release()
	revision, dir := fs.Revise(t.Context(), base), uint64(vfs.RootIno)
	defer revision.Close()
	for range depth {
		dir = must(revision.Make(dir, "d", vfs.Inode{Mode: aDir.Mode}, nil))
	}
	deepest := 0
	_, err := revision.Finish(func(path string) error {
		if deepest = max(deepest, strings.Count(path, "/")); deepest > 4000 {
			return syscall.ENAMETOOLONG
		}
		return nil
	})
	if !errors.Is(err, syscall.ENAMETOOLONG) || deepest > most {
		t.Errorf("got %v, after a path of %d names", err, deepest)
	}
}

func TestReplacedFilesDoNotCountForTheQuota(t *testing.T) {
	fs := workspace(t)
	must(0, receive(t, fs, encode(slices.Concat(findAll, chunks(8, 1))), true))
	replacement := records{unlinkA, makeAs(0, "a", aDir), makeAs(1, "b", aDir), makeAs(2, "other", aFile)}
	must(0, receive(t, fs, encode(slices.Concat(replacement, chunks(8, 2))), true))
	if usage := fs.Usage(); usage != (volume.Usage{Bytes: 1 << 20, Inodes: 4}) {
		t.Errorf("the workspace has %+v", usage)
	}
}

func FuzzReceive(f *testing.F) {
	for _, bad := range refused {
		if len(bad.list) < 5 {
			f.Add(encode(slices.Concat(findAll, bad.list)))
		}
	}
	f.Add(encode(records{{Op: changes.Path, Data: []byte("a/b")}}))
	fs := workspace(f)
	f.Fuzz(func(t *testing.T, stream []byte) {
		_ = receive(t, fs, stream, false)
		_, _ = ReadPaths(bytes.NewReader(stream))
	})
}
