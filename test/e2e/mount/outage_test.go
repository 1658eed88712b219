package mount_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
)

func TestPassingFaultsAreNotSeen(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]testenv.Fault{
		"slow": {Latency: 100 * time.Millisecond, BytesPerSecond: 20 * mib}, "down": {Down: true},
		"500": {Status: 500}, "503": {Status: 503}, "cut": {CutReply: true}, "lost": {LoseReply: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newProxiedSite(t)
			m := s.Mount(workspace)
			disturb := func(method string) {
				fault.Method, fault.Times = method, 3
				packs := fault
				packs.Path = "/packs/"
				s.proxy.Set(packs, fault)
			}
			for i, size := range []int{10, 3 * mib} { // one rides in the head, one needs a pack
				disturb("PUT")
				writeFile(t, m.Path("file"), noise(uint64(i), size))
				must(t, fsync(m.Path("file")))
				s.wantStored("file", noise(uint64(i), size))
			}
			disturb("PUT")
			m = s.move(m)
			disturb("GET")
			wantFile(t, m.Path("file"), noise(1, 3*mib))
			s.fsck()
		})
	}
}

func TestFailedSyncDiscardsNothing(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]testenv.Fault{
		"down": {Down: true}, "403": {Status: 403}, "503": {Status: 503}, "silent": {Latency: time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newProxiedSite(t)
			m := s.Mount(workspace, "--sync-timeout=300ms")
			s.proxy.Set(fault)
			data := noise(1, mib)
			writeFile(t, m.Path("file"), data)
			wantErrno(t, "fsync", fsync(m.Path("file")), unix.EIO)
			testenv.Eventually(t, "a line in the log", func() bool { return m.Log() != "" })
			wantText(t, m.Log(), "only local")
			for _, command := range []string{"sync", "unmount"} {
				wantText(t, wantFailure(t, s.Host, "not_durable", command, m.Dir).Message, "only local", s.StateDir)
			}
			uncache(t, m.Path("file"))
			wantFile(t, m.Path("file"), data)

			wantText(t, wantFailure(t, s.Host, "not_durable", "unmount", "--force", m.Dir).Message, "only local")
			m.Wait()
			wantMounted(t, m.Dir, false)
			s.proxy.Set()
			s.Run("list")
			s.wantStored("file", data)
		})
	}
}

func TestFsyncLocalNeedsNoStore(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace, "--fsync=local", "--sync-timeout=300ms")
	s.proxy.Set(testenv.Fault{Down: true})
	writeFile(t, m.Path("file"), noise(1, mib))
	must(t, fsync(m.Path("file")))
	wantFailure(t, s.Host, "not_durable", "sync", m.Dir)
	m.Kill()
	s.proxy.Set()
	wantFile(t, s.MountOn(m.Dir, workspace).Path("file"), noise(1, mib))
}

// startCopy copies a local file to the mount in writes of 1 MiB.
func (s *site) startCopy(source, target string) (*exec.Cmd, <-chan struct{}) {
	cmd := s.Program("dd", "if="+source, "of="+target, "bs=1M")
	return cmd, start(s.t, cmd)
}

// waitUntilStuck returns once a process has sat in one write for a while.
func waitUntilStuck(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	last, since := "", time.Now()
	testenv.Eventually(t, "a writer to wait", func() bool {
		counts, err := os.ReadFile(fmt.Sprintf("/proc/%d/io", cmd.Process.Pid))
		must(t, err)
		var read int
		if _, err := fmt.Sscanf(string(counts), "rchar: %d", &read); err != nil || read < mib || string(counts) != last {
			last, since = string(counts), time.Now()
		}
		return time.Since(since) > 500*time.Millisecond
	})
}

func TestWritersWaitAtTheBudget(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace, "--cache-size=16M")
	source, data := filepath.Join(t.TempDir(), "source"), noise(1, 40*mib)
	writeFile(t, source, data)
	writeFile(t, m.Path("cached"), noise(2, mib))
	s.Run("snapshot", workspace, "committed")
	s.proxy.Set(testenv.Fault{Down: true})

	patient, patientDone := s.startCopy(source, m.Path("patient"))
	waitUntilStuck(t, patient)
	killed, killedDone := s.startCopy(source, m.Path("killed"))
	waitUntilStuck(t, killed)
	must(t, killed.Process.Kill())
	testenv.Eventually(t, "a waiting writer to die", func() bool { return ended(killedDone) })

	uncache(t, m.Path("cached"))
	wantFile(t, m.Path("cached"), noise(2, mib))
	must(t, os.Mkdir(m.Path("dir"), 0o755))
	if got := fmt.Sprint(listNames(t, m.Dir)); got != "[cached dir killed patient]" {
		t.Errorf("the listing is %s", got)
	}
	if used := diskUsage(s.StateDir); ended(patientDone) || used > 16*mib {
		t.Fatalf("the writer did not wait at the budget: %d bytes are in use", used)
	}

	s.proxy.Set()
	if <-patientDone; !patient.ProcessState.Success() {
		t.Fatalf("the writer ended with %v", patient.ProcessState)
	}
	s.Run("sync", m.Dir)
	s.wantStored("patient", data)
}

func TestACrowdOfWaitingWritersHoldsUpNobodyElse(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace, "--cache-size=16M")
	const crowd = 100 // their writes are more than the server keeps in memory
	source, data := filepath.Join(t.TempDir(), "source"), noise(1, mib)
	writeFile(t, source, data)
	writeFile(t, m.Path("cached"), noise(2, mib))
	s.Shell(m.Dir, fmt.Sprintf("touch {0..%d}", crowd-1))
	s.Run("snapshot", workspace, "committed")
	s.proxy.Set(testenv.Fault{Down: true})
	var writers [crowd]*exec.Cmd
	var done [crowd]<-chan struct{}
	for i := range crowd {
		writers[i], done[i] = s.startCopy(source, m.Path(fmt.Sprint(i)))
	}
	waitUntilStuck(t, writers[crowd-1])

	uncache(t, m.Path("cached"))
	bystander := s.Program("bash", "-c", `cd "$0" && ls -l && cat cached && mkdir dir`, m.Dir)
	served := start(t, bystander)
	testenv.Eventually(t, "a listing and a cached read", func() bool { return ended(served) })
	s.proxy.Set()
	for i := range crowd {
		<-done[i]
	}
	m = s.move(m)
	for i := range crowd {
		wantFile(t, m.Path(fmt.Sprint(i)), data)
	}
	if !bystander.ProcessState.Success() {
		t.Errorf("the bystander ended with %v", bystander.ProcessState)
	}
}

func TestMappedPagesDoNotOutlastTheDeadline(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace, "--cache-size=16M", "--sync-timeout=300ms")
	s.proxy.Set(testenv.Fault{Down: true})
	_, release := s.dirtyPages(m.Path("mapped"), 12*mib) // more than the journal takes
	for _, args := range [][]string{{"sync"}, {"unmount"}, {"unmount", "--force"}} {
		wantFailure(t, s.Host, "not_durable", append(args, m.Dir)...)
	}
	m.Wait()
	release()
}

func TestEvictionSparesWhatIsNotUploaded(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace, "--cache-size=16M")
	writeFile(t, m.Path("large"), noise(1, 64*mib))
	m = s.move(m, "--cache-size=16M")
	s.proxy.Set(testenv.Fault{Method: "PUT", Status: 503})
	writeFile(t, m.Path("local"), noise(2, 2*mib))
	wantFile(t, m.Path("large"), noise(1, 64*mib))
	if used := diskUsage(s.StateDir); used > 16*mib {
		t.Errorf("%d bytes are in use", used)
	}
	m.Kill()
	s.proxy.Set()
	s.Run("unmount", m.Dir)
	s.wantStored("local", noise(2, 2*mib))
}

func TestFullStateDisk(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	s := newProxiedSite(t)
	testenv.Require(t, unix.Mount("tmpfs", s.StateDir, "tmpfs", 0, "size=12m"))
	t.Cleanup(func() { must(t, unix.Unmount(s.StateDir, unix.MNT_DETACH)) })
	m := s.Mount(workspace, "--sync-timeout=2s")

	s.proxy.Set(testenv.Fault{Status: 503})
	f, data := open(t, m.Path("cut")), noise(1, 40*mib)
	n, err := f.Write(data)
	wantErrno(t, "a write to a full disk without a store", err, unix.ENOSPC)
	uncache(t, m.Path("cut"))
	wantFile(t, m.Path("cut"), data[:n])
	m.Kill()
	s.proxy.Set()

	// With a store, a small disk is no limit.
	m = s.MountOn(m.Dir, workspace)
	s.Shell(m.Dir, "for i in 1 2 3 4; do head -c 10M /dev/urandom >$i & jobs+=($!); done; for job in ${jobs[@]}; do wait $job; done")
	writeFile(t, m.Path("whole"), data)
	m.Unmount()
	s.wantStored("cut", data[:n])
	s.wantStored("whole", data)
	s.fsck()
}
