package mount_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/fs"
	"wsfs/internal/fuse/device"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

func (s *site) wantReleased() {
	s.t.Helper()
	var status fs.Status
	if s.elsewhere().JSON(&status, "status", workspace); status.Holder != nil {
		s.t.Errorf("the workspace is still held by %v", status.Holder)
	}
}

func TestDefaultStoreIsALocalDirectory(t *testing.T) {
	t.Parallel()
	testenv.Require(t, device.Check())
	h, home := hosts.New(t, &testenv.Env{}), t.TempDir()
	h.Vars = append(h.Vars, "WSFS_STATE_DIR=", "XDG_DATA_HOME="+home+"/data", "XDG_STATE_HOME="+home+"/state")
	m := h.MountOn(home+"/new/dir, with \\ odd name", workspace)
	data := noise(1, 3*mib)
	writeFile(t, m.Path("file"), data)
	if got, disk := statfs(t, m.Dir), statfs(t, home); int64(got.Bavail)*got.Bsize > int64(disk.Blocks)*disk.Bsize {
		t.Errorf("the mount claims more room than its disk has: %+v", got)
	}
	m.Unmount()
	if stored := diskUsage(home + "/data/wsfs"); !m.Created || stored < 3*mib {
		t.Errorf("created: %v; the default store has %d bytes", m.Created, stored)
	}
	must(t, os.RemoveAll(home+"/state"))
	if m = h.Mount(workspace); m.Created {
		t.Error("the workspace was made again")
	}
	wantFile(t, m.Path("file"), data)
	wantText(t, wantFailure(t, h, "invalid_argument", "mount", "other", home).Message, "would hide")
	wantText(t, h.Try("mount", "other", m.Dir).Stderr, "already a mount of work")
	wantFailure(t, h, "not_found", "unmount", home)
}

func TestSIGTERMCommitsAndUnmounts(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace, "--cache-size=16M") // so that most pages have to wait
	mapped, release := s.dirtyPages(m.Path("mapped"), 32*mib)
	defer release()
	writeFile(t, m.Path("file"), noise(1, mib))
	m.Signal(unix.SIGTERM)
	m.Wait()
	wantMounted(t, m.Dir, false)
	s.wantReleased()
	s.wantStored("file", noise(1, mib))
	s.wantStored("mapped", mapped)
}

func TestForegroundMountEndsWithItsUnmount(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	dir, err := device.Canonical(t.TempDir())
	must(t, err)
	t.Cleanup(func() { _ = device.Unmount(dir, true) })
	cmd := s.Command("mount", workspace, dir, "--foreground")
	done := start(t, cmd)
	testenv.Eventually(t, "the mount", func() bool { return s.Try("status", dir).Code == 0 })
	writeFile(t, filepath.Join(dir, "file"), noise(1, mib))
	must(t, device.Unmount(dir, false)) // as umount does, behind the server's back
	if <-done; !cmd.ProcessState.Success() {
		t.Errorf("the server ended with %v", cmd.ProcessState)
	}
	s.wantReleased()
	s.wantStored("file", noise(1, mib))
}

func TestUnmountOfAMountInUse(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	must(t, os.Mkdir(m.Path("dir"), 0o755))
	wantFailure(t, s.Host, "invalid_argument", "unmount", m.Path("dir"))
	f := open(t, m.Path("file"))
	wantFailure(t, s.Host, "mount_busy", "unmount", m.Dir)
	_, err := f.WriteString("kept")
	must(t, err)
	s.Run("unmount", "--force", m.Dir)
	m.Wait()
	wantMounted(t, m.Dir, false)
	if _, err := f.WriteString("refused"); err == nil {
		t.Error("a write after the unmount was acknowledged")
	}
	s.wantReleased()
	s.wantStored("file", []byte("kept"))
}

func TestUnmountOfADeadMountStoresItsJournal(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	s.proxy.Set(testenv.Fault{Down: true})
	writeFile(t, m.Path("file"), noise(1, mib))
	m.Kill()
	s.proxy.Set()
	for _, command := range []string{"sync", "status"} {
		wantText(t, s.Try(command, m.Dir).Stderr, "has ended", "wsfs unmount")
	}
	s.Run("unmount", m.Dir, "--store", t.TempDir()) // the mount's own store counts
	wantMounted(t, m.Dir, false)
	s.wantReleased()
	s.wantStored("file", noise(1, mib))
}

func TestReadOnlyMounts(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	wantFailure(t, s.Host, "not_found", "mount", workspace, t.TempDir(), "--read-only")
	m := s.Mount(workspace)
	writeFile(t, m.Path("file"), []byte("old"))
	views := []*hosts.Mount{s.Mount(workspace, "--read-only")}
	s.Run("snapshot", workspace, "then")
	views = append(views, s.elsewhere().Mount(workspace, "--read-only"), s.Mount(workspace+"@then"))
	writeFile(t, m.Path("file"), []byte("new"))
	s.Run("sync", m.Dir)
	for _, view := range views {
		wantFile(t, view.Path("file"), []byte("old"))
		must(t, fsync(view.Path("file")))
		wantErrno(t, "write", os.WriteFile(view.Path("file"), nil, 0), unix.EROFS)
		wantErrno(t, "mkdir", os.Mkdir(view.Path("dir"), 0o755), unix.EROFS)
		view.Unmount()
	}
	wantMounted(t, m.Dir, true)
}

func TestStatusFollowsTheJournal(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	s.proxy.Set(testenv.Fault{Status: 403})
	writeFile(t, m.Path("file"), noise(1, mib))
	testenv.Eventually(t, "an error", func() bool { return s.status(m).LastError != "" })
	before := s.status(m)
	if before.Holder.PID != m.PID || before.UncommittedBytes < mib || !strings.Contains(before.LastError, "denied") {
		t.Errorf("status while the store refuses: %+v", before)
	}
	// The store has to be there for none of these.
	for _, args := range [][]string{{"status"}, {"status", m.Path("file")}, {"status", m.Dir}} {
		wantText(t, s.Run(args...), m.Dir, "holder", "uncommitted", "last commit", "denied")
	}
	s.proxy.Set()
	testenv.Eventually(t, "a commit that nobody asked for", func() bool { return s.status(m).UncommittedBytes == 0 })
	if after := s.status(m); !after.LastCommit.After(before.LastCommit) {
		t.Errorf("status after a commit: %+v", after)
	}
	s.wantStored("file", noise(1, mib))
}
