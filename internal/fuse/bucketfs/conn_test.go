package bucketfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

func TestKeysThatCannotBePaths(t *testing.T) {
	long := strings.Repeat("n", 256)
	names := []string{"a", "a/b", "a//b", "a/", "../out", "./x", long, "z", "z-1", "z/y"}
	// These put the end of a page between the object z and the directory z.
	for i := range pageSize - 7 {
		names = append(names, fmt.Sprintf("f%04d", i))
	}
	k := newKernel(t, options(t, newOddBucket(t, names...).config))
	got := slices.DeleteFunc(k.listAll(1, k.openDir(1), 0), func(name string) bool { return name[0] == 'f' })
	expect(t, "the root", strings.Join(got, " "), ". .. a z-1 z")
	a := k.find(1, "a")
	expect(t, "a", strings.Join(k.listAll(a, k.openDir(a), 0), " "), ". .. b")
	problems := strings.Join(k.Status().Problems, "\n")
	for _, key := range []string{"a", "a/", "a//", "../", "./", long, "z"} {
		if !strings.Contains(problems, fmt.Sprintf("%q", "p/"+key)) {
			t.Errorf("%s is not reported in:\n%s", key, problems)
		}
	}
	k.refused(syscall.EINVAL, "a rename of their directory", opRename, 1, words(1, 0), text("a"), text("new"))
}

func TestLongListing(t *testing.T) {
	var want []string
	for i := range maxRenamed + 500 {
		want = append(want, fmt.Sprintf("%06d", i))
	}
	var keys []string
	for i, name := range want {
		keys = append(keys, "d/"+name+strings.Repeat("/x", i%2*(i%5)))
	}
	b := newOddBucket(t, keys...)
	opts := options(t, b.config)
	k := newKernel(t, opts)
	dir := k.find(1, "d")
	for _, name := range []string{"000998+", "zz"} { // not uploaded yet
		k.createFile(dir, name)
		want = append(want, name)
	}
	slices.Sort(want)
	handle := k.openDir(dir)
	wantFrom := func(offset uint32) {
		t.Helper()
		if got := k.listAll(dir, handle, offset); !slices.Equal(got, want[offset-dots:]) {
			t.Errorf("from %d there are %d names, want %d", offset, len(got), len(want[offset-dots:]))
		}
	}
	before := b.requests.Load()
	wantFrom(dots)
	if requests := b.requests.Load() - before; requests > 30 || k.handles.listed > pageSize {
		t.Errorf("it took %d requests, and holds %d entries", requests, k.handles.listed)
	}
	k.list(dir, handle, 9500) // backwards
	state, _, err := k.Save()
	check(t, err)
	k.Close()
	k.Conn, err = Resume(t.Context(), opts, state)
	check(t, err)
	defer k.Close()
	wantFrom(9503)

	// Everything expires, and a listing shows that nothing has changed.
	findSome := func() {
		for i := 0; i < 1000; i += 10 {
			k.find(dir, want[i])
		}
	}
	findSome()
	k.update(func() {
		for _, n := range k.nodes.byID {
			n.checked = time.Time{}
		}
	})
	before = b.requests.Load()
	findSome()
	if requests := b.requests.Load() - before; requests > 2*refreshAfter+2 {
		t.Errorf("100 lookups took %d requests", requests)
	}
	k.refused(syscall.EXDEV, "a rename of the directory", opRename, 1, words(1, 0), text("d"), text("new"))
}

func TestBadRequests(t *testing.T) {
	b := newOddBucket(t, "file", "mnt")
	opts := options(t, b.config)
	opts.MountPoints = []string{"mnt/inner"}
	k := newKernel(t, opts)
	file, mnt := k.find(1, "file"), k.find(1, "mnt")
	reader := order.Uint32(k.must(opOpen, file, words(syscall.O_RDONLY, 0)))
	draft, writer := k.createFile(1, "draft")
	for _, name := range []string{"", ".", "..", "../x", "a/b"} {
		k.refused(syscall.EINVAL, "lookup of "+name, opLookup, 1, text(name))
		k.refused(syscall.EINVAL, "mkdir of "+name, opMkdir, 1, words(0o755, 0), text(name))
		k.refused(syscall.EINVAL, "rename to "+name, opRename, 1, words(1, 0), text("file"), text(name))
	}
	k.refused(syscall.ESTALE, "an unknown node", opLookup, 999, text("x"))
	k.refused(syscall.ENOTDIR, "a name in a file", opLookup, file, text("x"))
	k.refused(syscall.EBADF, "an unknown handle", opRead, file, transfer(999, 0, 1))
	k.refused(syscall.EBADF, "another file's handle", opRead, file, transfer(writer, 0, 1))
	k.refused(syscall.EBADF, "a listing of a file", opReadDir, file, transfer(reader, 0, 100))
	k.refused(syscall.EBADF, "a write by a reader", opWrite, file, transfer(reader, 0, 1), []byte("x"))
	k.refused(syscall.EINVAL, "a short write", opWrite, draft, transfer(writer, 0, 2), []byte("x"))
	k.refused(syscall.ENOSPC, "a write past the spool", opWrite, draft, transfer(writer, 1<<20, 1), []byte("x"))
	k.refused(syscall.EBUSY, "a rename of a mount point", opRename, 1, words(1, 0), text("mnt"), text("x"))
	k.refused(syscall.EBUSY, "rmdir of a mount point", opRmdir, mnt, text("inner"))
	k.refused(syscall.EROFS, "mkdir beneath a mount", opMkdir, k.find(mnt, "inner"), words(0o755, 0), text("x"))
	k.must(opForget, mnt, words(100, 0))
	expect(t, "the mount point's node", k.find(1, "mnt"), mnt)
	for range maxOpenDirs {
		k.openDir(1)
	}
	k.refused(syscall.ENFILE, "one directory too many", opOpenDir, 1, words(0, 0))
	expect(t, "what left the prefix", b.escaped.Load(), nil)

	opts.ReadOnly = true
	k = newKernel(t, opts)
	file = k.find(1, "file")
	k.refused(syscall.EROFS, "open", opOpen, file, words(syscall.O_RDONLY|syscall.O_TRUNC, 0))
	k.refused(syscall.EROFS, "unlink", opUnlink, 1, text("file"))
	k.refused(syscall.EROFS, "create", opCreate, 1, words(0, 0, 0, 0), text("x"))
	k.refused(syscall.EROFS, "truncate", opSetAttr, file, words(8), make([]byte, 84))
}

func TestNodesAreBounded(t *testing.T) {
	opts, notices := options(t, newOddBucket(t, "file").config), make(chan int, 100)
	opts.Notify = func(_ context.Context, messages [][]byte) error {
		notices <- len(messages)
		return nil
	}
	k := newKernel(t, opts)
	check(t, k.tryUpdate(func() (err error) {
		for i := 0; len(k.nodes.byID) < maxNodes && err == nil; i++ {
			_, err = k.nodes.add(place{k.nodes.root, fmt.Sprint(i)}, entry{ETag: "e"})
		}
		return err
	}))
	expect(t, "names that the kernel is asked to forget", <-notices, pruneBatch)
	k.refused(syscall.ENFILE, "a lookup", opLookup, 1, text("file"))
	k.must(opForget, 2, words(1, 0))
	k.find(1, "file")
}

func TestCopyInPartsAndSmallBudgets(t *testing.T) {
	env := testenv.S3(t)
	data := make([]byte, 11<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	_, err := env.Client.PutObject(t.Context(), env.Bucket, "store/a", bytes.NewReader(data), int64(len(data)), minio.PutObjectOptions{DisableContentSha256: true})
	check(t, err)
	proxy := env.Proxy(t)
	k := newKernel(t, options(t, proxy.Env.Config))
	k.bucket.copyPart = 5 << 20
	k.find(1, "a")
	k.must(opRename, 1, words(1, 0), text("a"), text("b"))
	expect(t, "parts", proxy.Count("PUT", "partNumber"), 3)

	for _, limit := range []int64{0, 3 << 20} {
		opts := options(t, env.Config)
		opts.Budget = NewBudget(limit)
		k = newKernel(t, opts)
		file := k.find(1, "b")
		handle := order.Uint32(k.must(opOpen, file, words(0, 0)))
		var got []byte
		for len(got) < len(data) {
			got = append(got, k.must(opRead, file, transfer(handle, uint32(len(got)), 700_000))...)
		}
		k.Close()
		if !bytes.Equal(got, data) || opts.Budget.used > limit || opts.Budget.idle.Len() != len(opts.Budget.blocks) {
			t.Errorf("with a budget of %d: wrong bytes, or %d are held", limit, opts.Budget.used)
		}
	}
}

func TestFailedUploadIsTriedAgain(t *testing.T) {
	proxy := testenv.S3(t).Proxy(t)
	k := newKernel(t, options(t, proxy.Env.Config))
	k.uploader.retryAfter = time.Millisecond
	proxy.Set(testenv.Fault{Method: "PUT", Status: http.StatusForbidden})
	node, handle := k.createFile(1, "file")
	k.must(opWrite, node, transfer(handle, 0, 4), []byte("text"))
	k.refused(syscall.EACCES, "close", opFlush, node, words(handle, 0, 0, 0, 0, 0))
	k.must(opRelease, node, words(handle, 0, 0, 0, 0, 0))
	expect(t, "pending files", k.Status().PendingFiles, 1)
	proxy.Set()
	k.Handle(request(opLookup, 1, text("file")), func([]byte) {}) // ends the drain
	testenv.Eventually(t, "the upload", func() bool { return k.Status().PendingFiles == 0 })
	expect(t, "the object", string(proxy.Env.MC(t, nil, "cat", "minio/"+proxy.Env.Bucket+"/store/file")), "text")
	expect(t, "problems", len(k.Status().Problems), 0)
}

// busyKernel has one of everything: the directory 2, its file 3 open as 4, the
// file 5 being written as 6, and the root open as 7.
func busyKernel(t testing.TB, opts Options) *kernel {
	k := newKernel(t, opts)
	k.must(opOpen, k.find(k.find(1, "dir"), "file"), words(syscall.O_RDWR, 0))
	node, handle := k.createFile(1, "draft")
	k.must(opWrite, node, transfer(handle, 0, 4), []byte("half"))
	k.list(1, k.openDir(1), 0)
	return k
}

func FuzzHandle(f *testing.F) {
	b := newOddBucket(f, "dir/file", "other")
	for opcode, fixed := range served {
		for _, node := range []uint32{1, 5} {
			f.Add(uint8(opcode), uint8(node), slices.Concat(words(node+1), make([]byte, 88))[:fixed], []byte("draft\x00dir\x00"))
		}
	}
	f.Add(uint8(opRename), uint8(1), words(2, 0), []byte("draft\x00file\x00"))
	f.Add(uint8(opReadDirPlus), uint8(1), transfer(7, 1<<31, 4096), []byte{})
	f.Fuzz(func(t *testing.T, opcode, node uint8, fixed, rest []byte) {
		opts := options(t, b.config)
		k := busyKernel(t, opts)
		for range 2 {
			_, _ = k.send(uint32(opcode), uint32(node), fixed, rest)
		}
		if problems := strings.Join(k.Status().Problems, "\n"); strings.Contains(problems, "panic: ") {
			t.Fatal(problems)
		}
		expect(t, "what left the prefix", b.escaped.Load(), nil)
		state, _, err := k.Save()
		check(t, err)
		resumed, err := Resume(t.Context(), opts, state)
		check(t, err)
		resumed.Close()
	})
}

func TestBadSavedStates(t *testing.T) {
	opts := options(t, newOddBucket(t, "dir/file").config)
	state, files, err := busyKernel(t, opts).Save()
	check(t, err)
	if _, err := Resume(t.Context(), opts, []byte(`{"format":3,"nodes":7}`)); !errors.Is(err, volume.ErrVersion) {
		t.Errorf("a newer format: %v", err)
	}
	for _, change := range [][2]string{{files[0], "../" + files[0]}, {`"name":"dir"`, `"name":".."`}, {"s3://bucket/p/", "s3://bucket/q/"}, {`"size":4`, `"size":5`}} {
		if _, err := Resume(t.Context(), opts, bytes.ReplaceAll(state, []byte(change[0]), []byte(change[1]))); err == nil {
			t.Errorf("a state with %s was accepted", change[1])
		}
	}
}

func FuzzResume(f *testing.F) {
	b := newOddBucket(f, "dir/file", "other")
	state, files, err := busyKernel(f, options(f, b.config)).Save()
	check(f, err)
	draft := strings.Repeat("A", len(files[0]))
	f.Add(bytes.ReplaceAll(state, []byte(files[0]), []byte(draft)))
	f.Fuzz(func(t *testing.T, state []byte) {
		opts := options(t, b.config)
		check(t, os.WriteFile(filepath.Join(opts.Dir, draft), []byte("half"), 0o600))
		c, err := Resume(t.Context(), opts, state)
		if err != nil {
			return
		}
		useBusy(t, c, b)
	})
}

// useBusy goes on with what may be a damaged busyKernel's state.
func useBusy(t *testing.T, c *Conn, b *oddBucket) {
	defer c.Close()
	k := &kernel{Conn: c, t: t}
	_, _ = k.send(opRead, 3, transfer(4, 0, 10))
	_, _ = k.send(opReadDirPlus, 1, transfer(7, 3, 4096))
	_, _ = k.send(opWrite, 5, transfer(6, 4, 1), []byte("x"))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	check(t, c.Invalidate(ctx))
	_ = c.Publish(ctx) // a conflict is as good an outcome as any
	if problems := strings.Join(c.Status().Problems, "\n"); strings.Contains(problems, "failed: panic: ") {
		t.Fatal(problems)
	}
	expect(t, "what left the prefix", b.escaped.Load(), nil)
}
