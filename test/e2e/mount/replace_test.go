package mount_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
)

// merge hydrates one member over the workspace's tree.
func (s *site) merge(h tar.Header, content string) {
	s.t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	h.Mode, h.Size = 0o644, int64(len(content))
	must(s.t, w.WriteHeader(&h))
	_, err := w.Write([]byte(content))
	must(s.t, errors.Join(err, w.Close()))
	hydrate := s.Command("hydrate", workspace, "-", "--merge")
	hydrate.Stdin = &archive
	if out, err := hydrate.CombinedOutput(); err != nil {
		s.t.Fatalf("%v: %s", err, out)
	}
}

// The kernel moves the file that it has cached under the old name, whichever one the server moves.
func TestRenamesDuringAHydrateLeaveNoOldFileInTheKernel(t *testing.T) {
	s := newSite(t)
	m := s.Mount(workspace)
	a, b := filepath.Join(m.Dir, "a"), filepath.Join(m.Dir, "b")
	for round := range testenv.Scale(4, 40) {
		writeFile(t, a, []byte("old"))
		writeFile(t, b, []byte("old"))
		stop, stopped := make(chan struct{}), make(chan error, 1)
		go func() {
			var err error
			for err == nil && !ended(stop) {
				err = unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
			}
			stopped <- err
		}()
		content := fmt.Sprint("new ", round)
		func() {
			defer close(stop)
			s.merge(tar.Header{Name: "a"}, content)
		}()
		must(t, <-stopped)
		inA, errA := os.ReadFile(a)
		inB, errB := os.ReadFile(b)
		must(t, errors.Join(errA, errB))
		if got := string(inA) + string(inB); got != content+"old" && got != "old"+content {
			t.Fatalf("after a hydrate of %q, the files have %q and %q", content, inA, inB)
		}
	}
}

func TestAnAttributeThatLinuxCannotReadIsKeptButNotListed(t *testing.T) {
	s := newSite(t)
	m := s.Mount(workspace)
	records := map[string]string{"SCHILY.xattr.user.a": "1", "SCHILY.xattr.security.b": "2"}
	for name, kind := range map[string]byte{"symlink": tar.TypeSymlink, "fifo": tar.TypeFifo} {
		s.merge(tar.Header{Name: name, Typeflag: kind, Linkname: "target", PAXRecords: records}, "")
		names := make([]byte, 100)
		n, err := unix.Llistxattr(filepath.Join(m.Dir, name), names)
		if must(t, err); string(names[:n]) != "security.b\x00" {
			t.Errorf("the %s lists %q", name, names[:n])
		}
	}
	wantText(t, s.Run("persist", workspace, "-", "--compression", "none"), "user.a=1")
}
