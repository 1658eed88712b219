package mount_test

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

func TestBusyWorkspaceNamesItsHolder(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	first := s.elsewhere()
	m := first.Mount(workspace, "--lease=5m")
	writeFile(t, m.Path("file"), []byte("first"))
	for _, h := range []*hosts.Host{first, s.Host} {
		f := wantFailure(t, h, "workspace_busy", "mount", workspace, t.TempDir(), "--wait=100ms")
		if f.Holder == nil || f.Holder.PID != m.PID {
			t.Errorf("the holder is process %d, but the error is %+v", m.PID, f)
		}
		wantText(t, f.Message, fmt.Sprint(m.PID), m.Dir, "--take-over")
	}

	s.proxy.ResetCounts()
	unmounted := make(chan hosts.Result, 1)
	go func() {
		testenv.Eventually(t, "the second mount to wait", func() bool { return s.proxy.Count("GET", workspace) > 3 })
		unmounted <- first.Try("unmount", m.Dir)
	}()
	wantFile(t, s.Mount(workspace, "--wait=3m").Path("file"), []byte("first"))
	if r := <-unmounted; r.Code != 0 {
		t.Error(r)
	}
}

func TestReplacedWriterLosesNothingAndOverwritesNothing(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][2]string{"expired": {"--lease=2s", "--wait=2m"}, "taken": {"--lease=5m", "--take-over"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newProxiedSite(t)
			old := s.Mount(workspace, flags[0])
			writeFile(t, old.Path("file"), []byte("committed"))
			s.Run("sync", old.Dir)
			s.proxy.Set(testenv.Fault{Down: true})
			writeFile(t, old.Path("file"), noise(1, mib))
			old.Signal(unix.SIGSTOP)
			s.proxy.Set()

			other := s.elsewhere()
			successor := other.Mount(workspace, flags[1])
			wantFile(t, successor.Path("file"), []byte("committed"))
			writeFile(t, successor.Path("file"), []byte("successor"))
			other.Run("sync", successor.Dir)

			old.Signal(unix.SIGCONT)
			wantErrno(t, "fsync of the old writer", fsync(old.Path("file")), unix.EIO)
			wantErrno(t, "write of the old writer", os.WriteFile(old.Path("late"), nil, 0o644), unix.EROFS)
			uncache(t, old.Path("file"))
			wantFile(t, old.Path("file"), noise(1, mib))
			wantText(t, s.Run("status", old.Dir), "another writer took over")
			wantFailure(t, s.Host, "lease_lost", "sync", old.Dir)
			message := wantFailure(t, s.Host, "lease_lost", "unmount", old.Dir).Message
			wantMounted(t, old.Dir, false)

			var list []fs.Workspace
			other.JSON(&list, "list")
			i := slices.IndexFunc(list, func(w fs.Workspace) bool { return w.Recovered && w.Origin == workspace })
			if i < 0 {
				t.Fatalf("there is no recovery workspace in %+v", list)
			}
			wantText(t, message, list[i].Name)
			wantText(t, other.Run("list"), "recovery of "+workspace)
			wantFile(t, other.Mount(list[i].Name).Path("file"), noise(1, mib))
			s.wantStored("file", []byte("successor"))
			s.fsck()
		})
	}
}
