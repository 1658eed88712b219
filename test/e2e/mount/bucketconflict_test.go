package mount_test

import (
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
)

// during runs change while the first request that matches is held up, so that
// only a condition on that very request can notice it. It reports whether the
// change was in time, which on a loaded machine it may not be.
func (s *bucketSite) during(method, path string, hold time.Duration, action func() error, change func()) (inTime bool, err error) {
	s.proxy.ResetCounts()
	s.proxy.Set(testenv.Fault{Method: method, Path: path, Times: 1, Latency: hold})
	defer s.proxy.Set()
	result, unseen := make(chan error), time.Now()
	go func() { result <- action() }()
	testenv.Eventually(s.t, "the request", func() bool {
		now := time.Now()
		seen := s.proxy.Count(method, path) > 0
		if !seen {
			unseen = now
		}
		return seen
	})
	change()
	inTime = time.Since(unseen) < hold
	return inTime, <-result
}

func TestBucketNeverOverwritesOthers(t *testing.T) {
	s := newBucketSite(t, "--refresh", "1h")
	theirs, large := []byte("theirs"), noise(1, 17<<20)

	t.Run("while a file is open", func(t *testing.T) {
		for name, change := range map[string]func(string){"replaced": func(name string) { s.put(name, theirs) }, "removed": s.remove} {
			s.put(name, []byte("old"))
			f := open(t, s.m.Path(name))
			write(t, f, "O")
			change(name)
			want := s.object(name)
			wantErrno(t, "fsync", f.Sync(), unix.ESTALE)
			write(t, f, "L")
			wantErrno(t, "close", f.Close(), unix.ESTALE)
			s.wantObject(name, want)
			aside := s.wantConflictCopy(name, "OLd")
			wantText(t, s.Run("status", s.m.Dir), aside)
			if want != "missing" {
				wantFile(t, s.m.Path(name), theirs)
			}
			wantFile(t, s.m.Path(aside), []byte("OLd"))
		}
	})

	// Each race is between the mount's last look and the request that writes.
	for _, race := range []struct {
		name, method, path string
		old                bool
		want               unix.Errno
		action             func(name string) error
		check              func(name string)
	}{
		{"create", "PUT", "", false, unix.ESTALE,
			func(name string) error { return os.WriteFile(s.m.Path(name), []byte("ours"), 0o644) },
			func(name string) { s.wantConflictCopy(name, "ours") }},
		{"overwrite", "PUT", "", true, unix.ESTALE,
			func(name string) error { return os.WriteFile(s.m.Path(name), []byte("ours"), 0o644) },
			func(name string) { s.wantConflictCopy(name, "ours") }},
		{"multipart", "POST", "?uploadId", true, unix.ESTALE,
			func(name string) error { return os.WriteFile(s.m.Path(name), large, 0o644) },
			func(name string) { s.wantConflictCopy(name, string(large)) }},
		{"rename", "POST", "?uploadId", false, unix.EEXIST,
			func(name string) error { return unix.Rename(s.m.Path("source-"+name), s.m.Path(name)) },
			func(name string) { s.wantObject("source-"+name, "ours") }},
		{"rename-over", "POST", "?uploadId", true, unix.EBUSY,
			func(name string) error { return unix.Rename(s.m.Path("source-"+name), s.m.Path(name)) },
			func(name string) { s.wantObject("source-"+name, "ours") }},
	} {
		t.Run(race.name, func(t *testing.T) {
			for hold, name := 200*time.Millisecond, race.name; ; hold, name = 3*hold, name+"x" {
				if s.put("source-"+name, []byte("ours")); race.old {
					s.put(name, []byte("old"))
				}
				inTime, err := s.during(race.method, "/data/"+name+race.path, hold, func() error { return race.action(name) }, func() { s.put(name, theirs) })
				if inTime {
					wantErrno(t, race.name, err, race.want)
					s.wantObject(name, "theirs")
					race.check(name)
					return
				}
			}
		})
	}

	t.Run("a directory's rename is undone", func(t *testing.T) {
		for hold, name := 200*time.Millisecond, "dir"; ; hold, name = 3*hold, name+"x" {
			s.put(name+"/a", []byte("a"))
			s.put(name+"/b", []byte("b"))
			inTime, err := s.during("POST", "/b?uploadId", hold, func() error { return unix.Rename(s.m.Path(name), s.m.Path("to-"+name)) },
				func() { s.put("to-"+name+"/b", theirs) })
			if inTime {
				wantErrno(t, "rename", err, unix.EEXIST)
				s.wantKeys(name+"/", name+"/a "+name+"/b")
				s.wantKeys("to-"+name+"/", "to-"+name+"/b")
				s.wantObject("to-"+name+"/b", "theirs")
				return
			}
		}
	})

	t.Run("a source that changes after its copy stays", func(t *testing.T) {
		for hold, name := 200*time.Millisecond, "busy"; ; hold, name = 3*hold, name+"x" {
			s.put(name, []byte("old"))
			inTime, err := s.during("POST", "?uploadId", hold, func() error { return unix.Rename(s.m.Path(name), s.m.Path("to-"+name)) },
				func() { s.put(name, theirs) })
			if inTime {
				must(t, err)
				s.wantObject(name, "theirs")
				s.wantObject("to-"+name, "old")
				return
			}
		}
	})

	t.Run("as with sed -i", func(t *testing.T) {
		s.put("edited", []byte("old"))
		wantFile(t, s.m.Path("edited"), []byte("old"))
		writeFile(t, s.m.Path("temporary"), []byte("ours"))
		s.put("edited", theirs)
		wantErrno(t, "rename", unix.Rename(s.m.Path("temporary"), s.m.Path("edited")), unix.EBUSY)
		s.wantObject("edited", "theirs")
		must(t, unix.Rename(s.m.Path("temporary"), s.m.Path("edited")))
		s.wantObject("edited", "ours")
	})

	t.Run("versions never mix", func(t *testing.T) {
		for _, ignored := range []bool{false, true} {
			s.proxy.Set(testenv.Fault{IgnoreConditions: ignored})
			s.put("versions", large)
			f, err := os.Open(s.m.Path("versions"))
			must(t, err)
			_, err = io.ReadFull(f, make([]byte, 10))
			must(t, err)
			s.put("versions", noise(2, len(large)))
			_, err = f.ReadAt(make([]byte, 10), 16<<20)
			wantErrno(t, "a read of the old version", err, unix.ESTALE)
			wantFile(t, s.m.Path("versions"), noise(2, len(large)))
			must(t, f.Close())
		}
	})
}

func TestBucketFaults(t *testing.T) {
	s := newBucketSite(t, "--sync-timeout", "2s")
	large := noise(1, 17<<20)

	t.Run("lost and broken replies", func(t *testing.T) {
		s.proxy.Set(testenv.Fault{Method: "PUT", Path: "/small", Times: 1, LoseReply: true},
			testenv.Fault{Method: "POST", Path: "/large?uploadId", Times: 1, LoseReply: true},
			testenv.Fault{Method: "POST", Path: "/moved?uploadId", Times: 1, LoseReply: true},
			testenv.Fault{Method: "PUT", Path: "partNumber=2", Times: 1, Status: http.StatusInternalServerError},
			testenv.Fault{Method: "DELETE", Times: 1, LoseReply: true},
			testenv.Fault{Method: "GET", Path: "/data/large", Skip: 2, Times: 2, CutReply: true})
		writeFile(t, s.m.Path("small"), []byte("text"))
		writeFile(t, s.m.Path("large"), large)
		must(t, os.Rename(s.m.Path("small"), s.m.Path("moved")))
		s.wantKeys("", "large moved")
		uncache(t, s.m.Path("large"))
		wantFile(t, s.m.Path("large"), large)
		s.wantObject("moved", "text")
	})

	t.Run("an upload that landed unknown is no conflict later", func(t *testing.T) {
		f := open(t, s.m.Path("unsure"))
		write(t, f, "1")
		s.proxy.Set(testenv.Fault{Method: "PUT", LoseReply: true}, testenv.Fault{Method: "HEAD", Skip: 1, Status: http.StatusForbidden})
		wantErrno(t, "fsync", f.Sync(), unix.EACCES)
		s.wantObject("unsure", "1")
		s.proxy.Set()
		write(t, f, "2")
		must(t, f.Close())
		s.wantKeys("unsure", "unsure")
		s.wantObject("unsure", "12")
	})

	t.Run("a failed upload is kept", func(t *testing.T) {
		s.proxy.Set(testenv.Fault{Method: "PUT", Status: http.StatusServiceUnavailable})
		wantErrno(t, "close", os.WriteFile(s.m.Path("late"), []byte("late"), 0o644), unix.EIO)
		s.proxy.Set(testenv.Fault{Method: "PUT", Status: http.StatusForbidden})
		wantErrno(t, "close", os.WriteFile(s.m.Path("denied"), large, 0o644), unix.EACCES)
		wantText(t, s.problems(), `data/late" is not uploaded`, `data/denied" is not uploaded`)
		s.wantOutput("cat late; ls", "latedenied\nlarge\nlate\nmoved\nunsure\n")
		wantText(t, wantFailure(t, s.Host, "failed", "unmount", s.m.Dir).Message, "stays mounted", "access denied")
		s.proxy.Set()
		s.Run("sync", s.m.Dir)
		s.wantObject("late", "late")
		s.wantObject("denied", string(large))
		if problems := s.problems(); strings.Contains(problems, "not uploaded") {
			t.Error(problems)
		}
		for upload := range s.env.Client.ListIncompleteUploads(t.Context(), s.env.Bucket, "data/denied", true) {
			t.Errorf("an upload was not aborted: %v", upload)
		}

		s.proxy.Set(testenv.Fault{Method: "PUT", Status: http.StatusForbidden})
		wantErrno(t, "close", os.WriteFile(s.m.Path("forced"), []byte("forced"), 0o644), unix.EACCES)
		_, path, _ := strings.Cut(wantFailure(t, s.Host, "failed", "unmount", "--force", s.m.Dir).Message, ": move ")
		path, _, _ = strings.Cut(path, " there")
		wantMounted(t, s.m.Dir, false)
		wantFile(t, path, []byte("forced"))
	})
}

func TestAbortedConnectionLeavesATruncatedObjectAlone(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	s := newBucketSite(t)
	s.put("file", []byte("good"))
	f, err := os.OpenFile(s.m.Path("file"), os.O_WRONLY|os.O_TRUNC, 0)
	must(t, err)
	defer f.Close()
	must(t, unix.Unmount(s.m.Dir, unix.MNT_FORCE|unix.MNT_DETACH))
	s.m.Wait()
	s.wantObject("file", "good")
}
