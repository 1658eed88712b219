package mount_test

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sys/unix"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/tarutil"
)

func TestBucketWithOtherTools(t *testing.T) {
	s := newBucketSite(t, "--refresh", "200ms", "--owner", "12:34")
	alias := "minio/" + s.env.Bucket + "/data/"
	s.env.MC(t, []byte("from mc\n"), "pipe", "--attr", "Cache-Control=no-store;color=red", "--tags", "a=b", alias+"dir/a b+c%20é")
	s.wantOutput(`cd dir; cat *; stat -c '%u:%g %a %s' *; echo more >> a*; mv a* moved`, "from mc\n12:34 644 8\n")
	if got := string(s.env.MC(t, nil, "cat", alias+"dir/moved")); got != "from mc\nmore\n" {
		t.Errorf("mc reads %q", got)
	}
	wantText(t, string(s.env.MC(t, nil, "stat", alias+"dir/moved")), "no-store", "red")
	wantText(t, string(s.env.MC(t, nil, "tag", "list", "--json", alias+"dir/moved")), `"a":"b"`)
	s.wantKeys("", "dir/moved")

	s.put("dir/moved", []byte("replaced"))
	s.wantOutput("cat dir/moved", "replaced") // an open never waits for the refresh
	// The mount keeps a directory that its rename may have emptied, until a lookup
	// after the refresh time finds objects in it.
	s.wantOutput("sleep 0.5; cat dir/moved", "replaced")
	_, err := os.Stat(s.m.Path("new"))
	wantErrno(t, "stat", err, unix.ENOENT)
	s.put("new", []byte("x"))
	s.remove("dir/moved")
	testenv.Eventually(t, "the changes to show", func() bool {
		_, newErr := os.Stat(s.m.Path("new"))
		_, dirErr := os.Stat(s.m.Path("dir"))
		return newErr == nil && os.IsNotExist(dirErr)
	})

	source := t.TempDir()
	s.Shell(source, `mkdir -p t/sub/empty; echo one > t/one; : > t/nothing; printf '#!/bin/sh\necho ran\n' > t/sub/run; chmod 750 t/sub/run
		touch -d @1000000000 t/one; tar cf t.tar --owner 7 t`)
	s.wantOutput(`tar xf `+source+`/t.tar; diff -r t `+source+`/t; cp -p t/one t/two; sed -i s/one/1/ t/one; mv t u
		sleep 0.3; u/sub/run; stat -c %Y u/two; cat u/one; ls u`, "ran\n1000000000\n1\nnothing\none\nsub\ntwo\n")
	s.wantObject("u/one", "1\n")
	s.wantObject("u/nothing", "")
	s.wantKeys("t", "")
	info, err := s.env.Client.StatObject(t.Context(), s.env.Bucket, "data/u/two", minio.StatObjectOptions{})
	if must(t, err); info.UserMetadata["Mtime"] != "1000000000.000000000" {
		t.Errorf("the metadata is %v", info.UserMetadata)
	}
	s.put("implied/deep/file", nil)
	s.wantOutput(`test -d u/sub/empty; rmdir u/sub 2>/dev/null && exit 1; rm implied/deep/file; sleep 0.3; ls implied; rm -r u implied new; ls -A`, "deep\n")
	s.wantKeys("", "")
	if problems := s.problems(); problems != "" {
		t.Error(problems)
	}
	s.m.Unmount()
	if spools, _ := os.ReadDir(filepath.Join(s.StateDir, "spool")); len(spools) > 0 {
		t.Errorf("spools are left: %v", spools)
	}
}

func TestBucketWrites(t *testing.T) {
	s := newBucketSite(t, "--spool-size", "64M")

	t.Run("a large file", func(t *testing.T) {
		want := noise(1, 34<<20+5)
		writeFile(t, s.m.Path("large"), want)
		if parts := s.proxy.Count("PUT", "partNumber"); parts != 3 {
			t.Errorf("%d parts were sent", parts)
		}
		f, random := open(t, s.m.Path("large")), rand.New(rand.NewPCG(1, 2))
		for i := range 20 {
			offset, patch := random.IntN(len(want)-5000), noise(uint64(i), 5000)
			copy(want[offset:], patch)
			_, err := f.WriteAt(patch, int64(offset))
			must(t, err)
		}
		must(t, f.Close())
		s.wantObject("large", string(want))
		uncache(t, s.m.Path("large"))
		s.proxy.ResetCounts()
		wantFile(t, s.m.Path("large"), want)
		if gets := s.proxy.Count("GET", "/large"); gets == 0 || gets >= 34 {
			t.Errorf("34 MiB were read in %d requests", gets)
		}
		uncache(t, s.m.Path("large"))
		f = open(t, s.m.Path("large"))
		for range 20 {
			offset, got := random.IntN(len(want)-5000), make([]byte, 5000)
			if _, err := f.ReadAt(got, int64(offset)); err != nil || !bytes.Equal(got, want[offset:][:5000]) {
				t.Fatalf("wrong bytes at %d; error: %v", offset, err)
			}
		}
		must(t, f.Close())
		must(t, os.Truncate(s.m.Path("large"), 3))
		must(t, os.Truncate(s.m.Path("large"), 5))
		s.wantObject("large", string(want[:3])+"\x00\x00")
	})

	t.Run("a truncation waits for a write or the last close", func(t *testing.T) {
		s.put("kept", []byte("old"))
		f, err := os.OpenFile(s.m.Path("kept"), os.O_WRONLY|os.O_TRUNC, 0)
		must(t, err)
		duplicate, err := unix.Dup(int(f.Fd()))
		must(t, err)
		must(t, unix.Close(duplicate))
		s.wantObject("kept", "old")
		write(t, f, "new")
		s.wantObject("kept", "old")
		must(t, f.Sync())
		s.wantObject("kept", "new")
		must(t, f.Close())
		s.wantOutput(`: > kept; { echo a; /bin/echo b; echo c; } > shell; cat shell`, "a\nb\nc\n")
		s.wantObject("shell", "a\nb\nc\n")
		testenv.Eventually(t, "the upload", func() bool { return s.object("kept") == "" })
	})

	t.Run("open files that lose their names", func(t *testing.T) {
		must(t, os.Mkdir(s.m.Path("o"), 0o755))
		s.put("o/read", []byte("still here"))
		s.put("o/target", []byte("target"))
		s.wantOutput("ls o", "read\ntarget\n")
		reader, target := open(t, s.m.Path("o/read")), open(t, s.m.Path("o/target"))
		moved, gone, inside := open(t, s.m.Path("o/moved")), open(t, s.m.Path("o/gone")), open(t, s.m.Path("o/inside"))
		for _, f := range []*os.File{moved, gone, inside} {
			write(t, f, "1")
		}
		must(t, os.Remove(s.m.Path("o/read")))
		must(t, os.Remove(s.m.Path("o/gone")))
		must(t, os.Rename(s.m.Path("o/moved"), s.m.Path("o/target")))
		must(t, os.Rename(s.m.Path("o"), s.m.Path("p")))
		for _, f := range []*os.File{moved, gone, inside} {
			write(t, f, "2")
		}
		for f, want := range map[*os.File]string{reader: "still here", target: "target", gone: "12", moved: "12", inside: "12"} {
			must(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
			if got, err := io.ReadAll(io.NewSectionReader(f, 0, 100)); err != nil || string(got) != want {
				t.Errorf("%s has %q, want %q; error: %v", f.Name(), got, want, err)
			}
			must(t, f.Close())
		}
		s.wantKeys("o/", "")
		s.wantObject("p/target", "12")
		s.wantObject("p/inside", "12")
		s.wantOutput("ls p", "inside\ntarget\n")
	})

	t.Run("mmap", func(t *testing.T) {
		want, release := s.dirtyPages(s.m.Path("mapped"), 100_000)
		defer release()
		s.Run("sync", s.m.Dir)
		s.wantObject("mapped", string(want))
	})

	t.Run("what objects cannot express", func(t *testing.T) {
		file, deep := s.m.Path("shell"), s.m.Path(strings.Repeat(strings.Repeat("d", 240)+"/", 4))
		writeFile(t, file, nil)
		must(t, os.MkdirAll(deep, 0o755))
		create := func(path string) error { return os.WriteFile(path, nil, 0o644) }
		wantErrno(t, "link", os.Link(file, s.m.Path("x")), unix.EPERM)
		wantErrno(t, "fifo", unix.Mkfifo(s.m.Path("x"), 0o644), unix.EPERM)
		wantErrno(t, "xattr", unix.Setxattr(file, "user.a", []byte("b"), 0), unix.EOPNOTSUPP)
		wantErrno(t, "exchange", unix.Renameat2(0, file, 0, s.m.Path("mapped"), unix.RENAME_EXCHANGE), unix.EINVAL)
		wantErrno(t, "invalid UTF-8", create(s.m.Path("\xff")), unix.EILSEQ)
		wantErrno(t, "padded dots", create(s.m.Path(" .. ")), unix.EINVAL)
		wantErrno(t, "dots before a backslash", create(s.m.Path(`..\x`)), unix.EINVAL)
		wantErrno(t, "a long key", create(filepath.Join(deep, strings.Repeat("f", 60))), unix.ENAMETOOLONG)
		wantErrno(t, "a rename to a long key", os.Rename(file, filepath.Join(deep, strings.Repeat("f", 60))), unix.ENAMETOOLONG)
		wantErrno(t, "past the spool", os.Truncate(file, 65<<20), unix.ENOSPC)
		wantErrno(t, "past S3's limit", os.Truncate(file, 6<<40), unix.EFBIG)
	})
}

func TestHydrateIntoABucketLeavesOpenFilesAlone(t *testing.T) {
	s := newBucketSite(t)
	s.put("busy", []byte("old"))
	s.put("dir/f", []byte("old"))
	archive := bytes.NewReader(archives.Tar(archives.File("f", "new")))
	busy := open(t, s.m.Path("busy"))
	_, err := busy.WriteString("half")
	must(t, err)
	_, err = tarutil.ExtractDir(t.Context(), archive, s.m.Path("dir"), tarutil.ExtractOptions{})
	must(t, err)
	s.wantObject("dir/f", "new")
	s.wantObject("busy", "old")
	must(t, busy.Close())
	s.wantObject("busy", "half")
}

func TestBucketDirectoryOfTwoPages(t *testing.T) {
	s := newBucketSite(t, "--refresh", "1h")
	const count = 1100
	var members []archives.Member
	for i := range count {
		members = append(members, archives.File(fmt.Sprintf("data/d/%04d", i), "x"))
	}
	archive := archives.Tar(members...)
	_, err := s.env.Client.PutObject(t.Context(), s.env.Bucket, "all.tar", bytes.NewReader(archive), int64(len(archive)),
		minio.PutObjectOptions{UserMetadata: map[string]string{"Snowball-Auto-Extract": "true"}, DisableContentSha256: true})
	must(t, err)
	s.wantRequests(fmt.Sprintf(`[ $(ls d | wc -l) = %d ]; [ $(find d -type f | wc -l) = %[1]d ]`, count), "HEAD", "/d/", 0)
	s.wantRequests(fmt.Sprintf(`[ $(stat -c %%n:%%s d/* | uniq | grep -c :1) = %d ]`, count), "HEAD", "/d/", 0)
	s.wantOutput("rm -r d; ls", "")
	s.wantKeys("", "")
}

func TestBucketCommands(t *testing.T) {
	s := newBucketSite(t)
	dir, url := t.TempDir(), s.env.URL("data")

	for _, overlap := range []string{"", "store", "store/ns"} {
		wantText(t, wantFailure(t, s.Host, "invalid_argument", "mount", s.env.URL(overlap), dir).Message, "overlaps the store")
	}
	wantText(t, wantFailure(t, s.Host, "not_found", "mount", "s3://no-such-bucket/x", dir).Message, "no such bucket")
	wantFailure(t, s.Host, "invalid_argument", "mount", url+"/../store", dir)
	for _, args := range [][]string{{url, "--quota", "1G"}, {"work", "--refresh", "1s"}, {url, "--refresh", "0"}} {
		if r := s.Try(append([]string{"mount", args[0], dir}, args[1:]...)...); r.Code != 2 {
			t.Errorf("mount %q: %s", args, r)
		}
	}

	// The whole bucket, read-only, with the keys of a profile.
	s.put("file", []byte("text"))
	keys, other := filepath.Join(t.TempDir(), "credentials"), s.elsewhere()
	writeFile(t, keys, fmt.Appendf(nil, "[p]\naws_access_key_id=%s\naws_secret_access_key=%s\n", s.env.Config.Keys.AccessKey, s.env.Config.Keys.SecretKey))
	other.Vars = append(other.Vars, "AWS_SHARED_CREDENTIALS_FILE="+keys, "AWS_SECRET_ACCESS_KEY=wrong")
	whole := other.Mount(s.env.URL(""), "--read-only", "--profile", "p", "--endpoint", s.proxy.Env.Config.Endpoint)
	wantFile(t, whole.Path("data/file"), []byte("text"))
	wantErrno(t, "a write", os.WriteFile(whole.Path("x"), nil, 0o644), unix.EROFS)
	if got := other.Shell(whole.Dir, "ls"); got != "data\n" {
		t.Errorf("the bucket has %q, so a store was made", got)
	}
	wantText(t, other.Run("status"), s.env.Bucket, "read-only", whole.Dir)
	whole.Unmount()

	s.halfWrite("term")
	if status := s.status(s.m); status.Bucket != url || status.UncommittedBytes != 4 || status.UncommittedChanges != 1 {
		t.Errorf("the status is %+v", status)
	}
	wantFailure(t, s.Host, "mount_busy", "unmount", s.m.Dir)
	s.m.Signal(syscall.SIGTERM)
	s.m.Wait()
	wantMounted(t, s.m.Dir, false)
	s.wantObject("term", "missing")
	s.wantObject(strings.Join(s.keys("term.partial-"), " "), "half")

	s.m = s.MountOn(s.m.Dir, url)
	s.halfWrite("forced")
	wantText(t, wantFailure(t, s.Host, "failed", "unmount", "--force", s.m.Dir).Message, url+"/forced.partial-")
	s.wantObject("forced", "missing")

	s.m = s.MountOn(s.m.Dir, url)
	s.halfWrite("killed")
	s.m.Kill()
	message := wantFailure(t, s.Host, "failed", "unmount", s.m.Dir).Message
	wantText(t, message, url+"/killed", "not uploaded")
	wantMounted(t, s.m.Dir, false)
	s.wantObject("killed", "missing")
	_, path, _ := strings.Cut(message, ": move ")
	path, _, _ = strings.Cut(path, " there")
	s.m = s.MountOn(s.m.Dir, url)
	wantText(t, s.problems(), path)
	s.Shell(s.m.Dir, "mv "+path+" killed")
	s.wantObject("killed", "half")
	s.m.Kill()
	s.m = s.MountOn(s.m.Dir, url) // over the dead mount
	if problems := s.problems(); problems != "" {
		t.Error(problems)
	}
}

func TestBucketFromGo(t *testing.T) {
	s := &bucketSite{site: newProxiedSite(t)}
	s.env.Setenv(t)
	dir := t.TempDir()
	m, err := fs.MountBucket(t.Context(), s.env.URL("data"), dir, fs.BucketOptions{StateDir: s.StateDir, Refresh: time.Millisecond})
	must(t, err)
	defer func() { must(t, m.Unmount(t.Context(), true)) }()
	// Writers that share a directory, while another program lists and reads it.
	s.Shell(dir, `mkdir all; pids=
		for w in 1 2 3 4; do (
			mkdir all/$w; cd all/$w
			for i in 1 2 3; do
				echo $i >> ../log$w; seq 20000 > tmp; mv tmp numbers; mkdir d; : > d/f; mv d e; rm -r e
				seq 20000 | cmp - numbers
			done
		) & pids="$pids $!"; done
		for i in 1 2 3; do find all -type f -exec cat {} + >/dev/null 2>&1 || true; done
		for pid in $pids; do wait $pid; done
		echo text > file`)
	must(t, fs.Sync(t.Context(), dir))
	must(t, m.Unmount(t.Context(), false))
	must(t, m.Wait())
	wantMounted(t, dir, false)
	s.wantObject("file", "text\n")
	s.wantKeys("all/", "all/ all/1/ all/1/numbers all/2/ all/2/numbers all/3/ all/3/numbers all/4/ all/4/numbers all/log1 all/log2 all/log3 all/log4")
	for w := range 4 {
		s.wantObject(fmt.Sprint("all/log", w+1), "1\n2\n3\n")
	}
}
