package mount_test

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
)

// putAs is put for an object with a type and metadata, given as names and values.
func (s *bucketSite) putAs(name, data, contentType string, metadata ...string) {
	s.t.Helper()
	opts := minio.PutObjectOptions{ContentType: contentType, UserMetadata: map[string]string{}}
	for i := 0; i < len(metadata); i += 2 {
		opts.UserMetadata[metadata[i]] = metadata[i+1]
	}
	_, err := s.env.Client.PutObject(s.t.Context(), s.env.Bucket, "data/"+name, strings.NewReader(data), int64(len(data)), opts)
	must(s.t, err)
}

func (s *bucketSite) remount(flags ...string) {
	s.t.Helper()
	s.m.Unmount()
	s.m = s.MountOn(s.m.Dir, s.env.URL("data"), flags...)
}

// wantRequests checks how many requests that match a script causes.
func (s *bucketSite) wantRequests(script, method, path string, want int) {
	s.t.Helper()
	s.proxy.ResetCounts()
	s.Shell(s.m.Dir, script)
	if got := s.proxy.Count(method, path); got != want {
		s.t.Errorf("%s\ncaused %d %s requests for %q, want %d", script, got, method, path, want)
	}
}

func TestBucketKeepsAttributes(t *testing.T) {
	testenv.RequireRoot(t)
	testenv.Tool(t, "rsync")
	s, source := newBucketSite(t), t.TempDir()
	s.Shell(source, `mkdir -p sub/empty; echo run > sub/run; : > nothing; echo old > old; ln -s sub/run link
		chmod 750 sub/run .; chmod 700 sub/empty; chmod 444 old; chown -h 12:34 old link sub
		touch -h -d @1000000000.5 sub/run link sub/empty sub nothing .; touch -d @-1.25 old`)
	const describe = `find . -printf '%p %m %U:%G %T@ %l\n' | sort`
	s.Shell(s.m.Dir, "rsync -a "+source+"/ .")
	s.remount()
	s.wantOutput(describe, s.Shell(source, describe))
	s.wantRequests(`[ -z "$(rsync -ai `+source+`/ .)" ]`, "PUT", "", 0)
	s.wantRequests("cp -p "+source+"/old copy", "PUT", "", 1)
	s.wantRequests("chmod 444 copy; chown 12:34 copy; touch -a -c copy", "PUT", "", 0)
	s.Shell(s.m.Dir, "chmod 751 sub/run; echo more >> sub/run; mv sub/run sub/moved; mv link renamed; mv sub dir")

	s.putAs("device", "x", "", "mode", "25008", "uid", "5")
	s.putAs("set-uid", "x", "", "mode", "104755", "mtime", "7")
	s.remount("--owner", "1:2")
	s.wantOutput(`stat -c '%A %u:%g' copy dir dir/moved device set-uid; stat -c %Y set-uid; readlink renamed`,
		"-r--r--r-- 1:2\ndrwxr-xr-x 1:2\n-rwxr-x--x 1:2\n-rw-rw---- 1:2\n-rwxr-xr-x 1:2\n7\nsub/run\n")
	s.Shell(s.m.Dir, "chown 9:9 copy; chmod 600 copy")
	s.remount("--refresh", "50ms")
	s.wantOutput(`stat -c '%a %u:%g' copy`, "600 12:34\n")

	// Others change only the metadata, so the ETag stays.
	s.putAs("copy", "old\n", "", "mode", "33261")
	testenv.Eventually(t, "their chmod", func() bool { return s.Shell(s.m.Dir, "ls >/dev/null; stat -c %a copy") == "755\n" })
}

func TestBucketDirectoriesOfOtherTools(t *testing.T) {
	s := newBucketSite(t)
	for _, dir := range []string{"gone/", "moved/", "filled/"} {
		s.putAs(dir+"slash/", "", "")
		s.putAs(dir+"hadoop_$folder$", "", "")
		s.putAs(dir+"typed", "", "application/x-directory")
		s.putAs(dir+"mode", "", "", "mode", "16832")
		s.putAs(dir+"twice_$folder$", "", "")
		s.put(dir+"twice/file", []byte("x"))
	}
	s.wantOutput(`stat -c %A gone/hadoop gone/mode; find gone -type d | sort; ls gone`,
		"drwxr-xr-x\ndrwx------\ngone\ngone/hadoop\ngone/mode\ngone/slash\ngone/twice\ngone/typed\nhadoop\nmode\nslash\ntwice\ntyped\n")
	s.Shell(s.m.Dir, `rm -r gone; for d in moved/*; do mv $d $d.2; done; for d in filled/*; do echo new > $d/new; done`)
	s.wantKeys("gone", "")
	s.wantKeys("moved", "moved/hadoop.2/ moved/mode.2/ moved/slash.2/ moved/twice.2/ moved/twice.2/file moved/typed.2/")
	s.remount()
	s.wantOutput(`stat -c %a moved/mode.2 filled/mode; find filled -name new | wc -l`, "700\n700\n5\n")
	if problems := s.problems(); problems != "" {
		t.Error(problems)
	}
}

func TestBucketRedirectionIsOneUpload(t *testing.T) {
	s := newBucketSite(t)
	s.wantRequests(`for i in 1 2 3 4 5; do /bin/echo $i; done > shell`, "PUT", "", 1)
	s.wantObject("shell", "1\n2\n3\n4\n5\n")

	// One thread opens the file, and another closes it.
	const threads = `python3 -c 'import os, subprocess, threading
opened = []
t = threading.Thread(target=lambda: opened.append(os.open("%s", os.O_WRONLY | os.O_CREAT))); t.start(); t.join()
for _ in range(3): subprocess.run(["echo", "x"], stdout=opened[0], check=True)
try: os.close(opened[0])
except OSError as e: print(e.strerror)'`
	s.wantRequests(fmt.Sprintf(threads, "threads"), "PUT", "", 1)
	s.wantObject("threads", "x\nx\nx\n")
	s.proxy.Set(testenv.Fault{Method: "PUT", Status: 403})
	s.wantOutput(fmt.Sprintf(threads, "denied"), "Permission denied\n")
	s.proxy.Set()

	f := open(t, s.m.Path("outlived"))
	child := s.Program("cat")
	child.Stdout = f
	in, err := child.StdinPipe()
	must(t, err)
	done := start(t, child)
	write(t, f, "opener ")
	must(t, f.Close())
	write(t, in, "child")
	must(t, in.Close())
	<-done
	testenv.Eventually(t, "the child's data", func() bool { return s.object("outlived") == "opener child" })
}

func TestBucketFollowsWhatOthersAdd(t *testing.T) {
	s := newBucketSite(t, "--refresh", "50ms")
	other := s.elsewhere().Mount(s.env.URL("data"))
	// next reads as tail -f does, until there is news.
	next := func(f *os.File) (news []byte, err error) {
		testenv.Eventually(t, "news of "+f.Name(), func() bool {
			_, _ = os.ReadDir(s.m.Dir) // a listing must not disturb it
			news, err = io.ReadAll(f)
			return len(news) > 0 || err != nil
		})
		return news, err
	}
	want := func(f *os.File, text []byte) {
		t.Helper()
		if got, err := next(f); err != nil || !bytes.Equal(got, text) {
			t.Fatalf("%s has %.40q, want %.40q; error: %v", f.Name(), got, text, err)
		}
	}
	watch := func(name string, text []byte) *os.File {
		s.put(name, text)
		var f *os.File
		testenv.Eventually(t, name, func() bool { f, _ = os.Open(s.m.Path(name)); return f != nil })
		t.Cleanup(func() { _ = f.Close() })
		want(f, text)
		return f
	}

	small := watch("small", []byte("one\n"))
	s.put("small", []byte("one\ntwo\n"))
	want(small, []byte("two\n"))
	s.put("small", []byte("one\ntwo\nthree\n"))
	wantFile(t, s.m.Path("small"), []byte("one\ntwo\nthree\n"))
	want(small, []byte("three\n"))
	s.put("small", []byte("ONE\ntwo\nthree\nfour\n"))
	_, err := next(small)
	wantErrno(t, "a read after other bytes came", err, unix.ESTALE)

	// A local append must not land where the kernel last knew the end to be.
	both := watch("both", []byte("1"))
	s.put("both", []byte("12"))
	want(both, []byte("2"))
	s.put("both", []byte("123"))
	s.Shell(s.m.Dir, "printf 4 >> both")
	s.wantObject("both", "1234")

	// No MD5 tells what a multipart object starts with, but another mount does.
	large := watch("large", noise(1, 5<<20))
	for _, line := range []string{"a", "b"} {
		s.Shell(other.Dir, "printf "+line+" >> large")
		want(large, []byte(line))
	}
	s.remove("large")
	_, err = next(large)
	wantErrno(t, "a read after the removal", err, unix.ESTALE)
	other.Unmount()
}
