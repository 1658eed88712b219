package mount_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/testenv/trees"
)

// killServer kills whichever process serves a mount now, and leaves the keeper.
func (s *site) killServer(m *hosts.Mount) {
	s.t.Helper()
	status, err := fs.MountStatus(s.t.Context(), m.Dir)
	must(s.t, err)
	must(s.t, unix.Kill(status.PID, unix.SIGKILL))
	testenv.Eventually(s.t, "the server to end", func() bool { return unix.Kill(status.PID, 0) != nil })
}

func TestAMountOutlivesItsServer(t *testing.T) {
	t.Parallel()
	s, r := newSite(t), rand.New(rand.NewPCG(uint64(testenv.Setting(t, "WSFS_KILL_SEED", 1)), 0))
	source, archive := filepath.Join(t.TempDir(), "tree"), filepath.Join(t.TempDir(), "tree.tar")
	for i := range 600 {
		path := filepath.Join(source, fmt.Sprint("d", i%30), fmt.Sprint("f", i))
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must(t, os.WriteFile(path, noise(uint64(i), 1+r.IntN(pick(r, 100, 100, 100, 100, 30*kib, 100*kib))), 0o644))
		must(t, pick(r, os.Link, os.Symlink)(path, path+".link"))
	}
	must(t, os.WriteFile(filepath.Join(source, "large"), noise(1, 6*mib), 0o644))
	s.Shell(source, "tar --format=pax -cf "+archive+" -C .. tree")

	// With a small journal, large writes have to wait, and so are pending at a kill.
	m := s.Mount(workspace, "--cache-size=16M")
	unlinked, err := os.Create(m.Path("unlinked"))
	must(t, err)
	defer unlinked.Close()
	_, err = unlinked.Write(noise(2, mib))
	must(t, err)
	must(t, os.Remove(unlinked.Name()))

	// The exchanges would undo themselves if they ran twice. tar -k fails on a name that exists.
	stop := filepath.Join(t.TempDir(), "stop")
	var output bytes.Buffer
	unpack := s.Program("bash", "-ec", `cd "$1"; until test -e "$3"; do rm -rf tree; tar -kxf "$2"; done`, "bash", m.Dir, archive, stop)
	unpack.Stdout, unpack.Stderr = &output, &output
	unpacked, swapped, swaps := start(t, unpack), make(chan error, 1), 0
	must(t, os.WriteFile(m.Path("a"), []byte("0"), 0o644))
	must(t, os.WriteFile(m.Path("b"), []byte("1"), 0o644))
	go func() {
		var err error
		for ; err == nil && unix.Access(stop, unix.F_OK) != nil; swaps++ {
			err = unix.Renameat2(unix.AT_FDCWD, m.Path("a"), unix.AT_FDCWD, m.Path("b"), unix.RENAME_EXCHANGE)
		}
		swapped <- err
	}()
	kills := testenv.Setting(t, "WSFS_KILL_RUNS", testenv.Scale(4, 10))
	for i := range kills {
		time.Sleep(time.Duration(r.IntN(150)+2000*min(i/25, 1)) * time.Millisecond) // a keeper gives up at 30 a minute
		s.killServer(m)
		if i%3 == 0 {
			s.Try("snapshot", workspace, fmt.Sprint("s", i)) // it may reach the server that is dying
		}
	}
	must(t, os.WriteFile(stop, nil, 0o644))
	if <-unpacked; !unpack.ProcessState.Success() || output.Len() > 0 {
		t.Fatalf("tar: %v: %s", unpack.ProcessState, &output)
	}
	must(t, <-swapped)

	kept := make([]byte, mib)
	must(t, unix.Fadvise(int(unlinked.Fd()), 0, 0, unix.FADV_DONTNEED))
	if _, err := unlinked.ReadAt(kept, 0); err != nil || !bytes.Equal(kept, noise(2, mib)) {
		t.Errorf("the open file without a name has changed: %v", err)
	}
	before := s.status(m).Bytes
	must(t, unlinked.Close())
	testenv.Eventually(t, "its space to be freed", func() bool { return s.status(m).Bytes <= before-mib })
	if got := strings.Count(m.Log(), "the serving process died"); got != kills {
		t.Errorf("%d servers died, want %d", got, kills)
	}
	m = s.move(m)
	wantFile(t, m.Path("a"), fmt.Append(nil, swaps%2))
	trees.Scan(t, source).Check(t, m.Path("tree"), 0)
	s.fsck()
}

func TestANewServerWaitsForTheStore(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	must(t, os.WriteFile(m.Path("file"), []byte("first"), 0o644))
	view := s.Mount(workspace, "--read-only")
	must(t, os.WriteFile(m.Path("file"), []byte("second"), 0o644))

	s.proxy.Set(testenv.Fault{Status: 403})
	s.killServer(m)
	s.killServer(view)
	copied := start(t, s.Program("cp", m.Path("file"), m.Path("copy")))
	testenv.Eventually(t, "a new server to fail", func() bool { return strings.Contains(m.Log(), "denied") })
	s.proxy.Set(testenv.Fault{})
	<-copied
	wantFile(t, m.Path("copy"), []byte("second"))
	wantFile(t, view.Path("file"), []byte("first"))
}

func TestANewServerFindsKeysAtARelativePath(t *testing.T) {
	s := &site{t: t, env: testenv.S3(t)}
	s.Host = s.elsewhere()
	t.Chdir(t.TempDir())
	keys := s.env.Config.Keys
	writeFile(t, "keys", fmt.Appendf(nil, "[default]\naws_access_key_id = %s\naws_secret_access_key = %s\n", keys.AccessKey, keys.SecretKey))
	s.Vars = append(s.Vars, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_SHARED_CREDENTIALS_FILE=keys")
	m := s.Mount(workspace)
	s.killServer(m)
	s.Shell("/", "echo after >"+m.Path("file")+"; wsfs sync "+m.Dir)
	s.wantStored("file", []byte("after\n"))
}

func TestAKeeperWaitsUntilItCanStartAServer(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	var limit unix.Rlimit
	must(t, unix.Prlimit(m.Keeper().Pid, unix.RLIMIT_NOFILE, nil, &limit))
	must(t, unix.Prlimit(m.Keeper().Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}, nil))
	s.killServer(m)
	testenv.Eventually(t, "a start to fail", func() bool { return strings.Contains(m.Log(), "too many open files") })
	must(t, unix.Prlimit(m.Keeper().Pid, unix.RLIMIT_NOFILE, &limit, nil))
	writeFile(t, m.Path("file"), nil)
	wantMounted(t, m.Dir, true)
}

// anyBlocked reports whether a thread of these processes is in a wait that ordinary signals do not end.
func anyBlocked(pids ...int) bool {
	for _, pid := range pids {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
		for _, path := range threads {
			if status, _ := os.ReadFile(path); bytes.Contains(status, []byte("\nState:\tD")) {
				return true
			}
		}
	}
	return false
}

func TestAServerDiesWhileANotificationWaitsForIt(t *testing.T) {
	t.Parallel()
	for _, adoptable := range []bool{true, false} {
		s := newProxiedSite(t)
		m := s.Mount(workspace)
		writeFile(t, m.Path("log"), noise(1, 2*mib))
		s.Run("snapshot", workspace, "long")
		must(t, os.Truncate(m.Path("log"), 0))
		m = s.move(m)
		t.Cleanup(func() {
			if t.Failed() {
				_ = unix.Unmount(m.Dir, unix.MNT_FORCE) // no signal frees what hangs
			}
		})
		log, err := os.OpenFile(m.Path("log"), os.O_WRONLY|os.O_APPEND, 0)
		must(t, err)
		defer log.Close()
		s.Run("restore", workspace+"@long")
		s.Shell(m.Dir, "ls -l")

		// The append has the server drop the pages that the reader keeps locked.
		s.proxy.Set(testenv.Fault{Method: "GET", Path: "/packs/", Latency: hosts.Deadline})
		s.proxy.ResetCounts()
		reader := s.Program("head", "-c1", m.Path("log"))
		done := start(t, reader)
		testenv.Eventually(t, "a read", func() bool { return s.proxy.Count("GET", "/packs/") > 0 })
		testenv.Eventually(t, "the notification to wait", func() bool {
			write(t, log, "more")
			return anyBlocked(m.PID, m.Keeper().Pid)
		})
		if s.proxy.Set(); !adoptable {
			s.elsewhere().Mount(workspace, "--take-over").Unmount()
		}
		m.Signal(unix.SIGKILL)
		testenv.Eventually(t, "the reader to end", func() bool { return ended(done) })
		if reader.ProcessState.Success() != adoptable {
			t.Errorf("adoptable: %v, but the reader ended with %v", adoptable, reader.ProcessState)
		} else if !adoptable {
			m.Wait()
			wantErrno(t, "a write to the dead mount", os.WriteFile(m.Path("new"), nil, 0o644), unix.ENOTCONN)
		}
		wantMounted(t, m.Dir, true) // a mount that has failed stays in place
	}
}

func TestAProgramSignalledUnderOneServerCanBeKilledUnderTheNext(t *testing.T) {
	t.Parallel()
	s := newBucketSite(t)
	s.proxy.Set(testenv.Fault{Method: "HEAD", Path: "slow", Latency: hosts.Deadline})
	cmd := s.Program("cat", s.m.Path("slow"))
	done := start(t, cmd)
	lookups := func() int { return s.proxy.Count("HEAD", "slow_") } // each asks once for the old form of a directory
	testenv.Eventually(t, "a lookup", func() bool { return lookups() > 0 })
	must(t, cmd.Process.Signal(unix.SIGSTOP))
	testenv.Eventually(t, "the kernel to tell the server", func() bool { return anyBlocked(cmd.Process.Pid) })
	s.killServer(s.m)
	must(t, cmd.Process.Kill())
	testenv.Eventually(t, "the program to die", func() bool { return ended(done) })
	if lookups() > 2 {
		t.Error("it died only once the request had timed out")
	}
}

// A shutdown signals every process, so a server hears it from its keeper too.
func TestSIGTERMToBothProcessesUploads(t *testing.T) {
	t.Parallel()
	s := newBucketSite(t)
	s.halfWrite("file")
	s.proxy.Set(testenv.Fault{Status: 503})
	s.proxy.ResetCounts()
	s.m.Signal(unix.SIGTERM)
	testenv.Eventually(t, "an upload", func() bool { return s.proxy.Count("HEAD", "file") > 0 })
	must(t, s.m.Keeper().Signal(unix.SIGTERM))
	tries := s.proxy.Count("HEAD", "file")
	testenv.Eventually(t, "another try", func() bool { return s.proxy.Count("HEAD", "file") > tries || unix.Kill(s.m.PID, 0) != nil })
	s.proxy.Set()
	s.m.Wait()
	s.wantObject("file", "missing") // it was still being written
	s.wantObject(strings.Join(s.keys("file.partial-"), " "), "half")
}

func TestAMountNamesTheRecoveryWorkspaceThatItMakes(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	s.proxy.Set(testenv.Fault{Status: 403})
	must(t, os.WriteFile(m.Path("file"), []byte("acknowledged"), 0o644))
	m.Kill()
	s.elsewhere().Mount(workspace, "--take-over").Unmount()
	s.proxy.Set(testenv.Fault{})

	again := s.Mount(workspace)
	wantText(t, strings.Join(again.Problems, "\n"), "are in the workspace "+workspace+"-recovered-")
}

func TestAMountThatCannotBeAdoptedIsCleanedUp(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	s.proxy.Set(testenv.Fault{Status: 403})
	must(t, os.WriteFile(m.Path("file"), []byte("acknowledged"), 0o644))
	s.killServer(m)
	other := s.elsewhere()
	other.Mount(workspace, "--take-over").Unmount()
	s.proxy.Set(testenv.Fault{})

	m.Wait()
	wantErrno(t, "a write that would land on the disk beneath", os.WriteFile(m.Path("new"), nil, 0o644), unix.ENOTCONN)
	wantText(t, wantFailure(t, s.Host, "lease_lost", "unmount", m.Dir).Message, workspace+"-recovered-")
	wantMounted(t, m.Dir, false)
	wantText(t, m.Log(), "another writer has had the workspace", "the mount has failed")
	var list []struct{ Name string }
	if other.JSON(&list, "list"); len(list) != 2 || other.Run("cat", list[1].Name, "file") != "acknowledged" {
		t.Errorf("the journal is in none of %v", list)
	}
}
