package control

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

var spec = volume.Spec{Workspace: "work"}

// held is a workspace whose holder has acknowledged a file that the store lacks.
type held struct {
	t      *testing.T
	store  *volume.Store // not the holder's, so calls need the socket
	fs     *vfs.FS
	server *Server
	// allowPuts ends the outage that keeps the holder from storing by itself.
	allowPuts func()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func hold(t *testing.T, hooks Hooks) *held {
	t.Helper()
	objects := testenv.WithHooks(testenv.NewMemory())
	stateDir := t.TempDir()
	h := &held{t: t, store: newStore(t, objects, stateDir)}
	var err error
	h.fs, err = vfs.Open(t.Context(), newStore(t, objects, stateDir), spec.Workspace, vfs.Options{Options: volume.Options{Create: true}})
	check(t, err)
	t.Cleanup(h.fs.Writer().Abandon)
	check(t, h.fs.Writer().Commit(t.Context()))
	h.server, err = Serve(h.fs, spec, hooks)
	check(t, err)
	t.Cleanup(h.server.Close)

	outage, end := context.WithCancel(t.Context())
	h.allowPuts = end
	objects.Before(func(ctx context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut {
			select {
			case <-outage.Done():
			case <-ctx.Done():
			}
		}
		return ctx.Err()
	})
	_, err = h.fs.Create(t.Context(), vfs.RootIno, "file", vfs.Inode{Mode: syscall.S_IFREG})
	check(t, err)
	return h
}

// wantRefusal expects a read to fail, at once or after it has waited.
func (h *held) wantRefusal(reason string) {
	h.t.Helper()
	ctx, cancel := context.WithTimeout(h.t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := Settle(ctx, h.store, spec.Workspace); err == nil || !strings.Contains(err.Error(), reason) {
		h.t.Errorf("got %v, want an error that says %q", err, reason)
	}
}

func (h *held) wantFile() {
	h.t.Helper()
	r, err := Read(h.t.Context(), h.store, spec)
	check(h.t, err)
	defer r.Close()
	if _, err := vfs.New(r).Lookup(h.t.Context(), vfs.RootIno, "file"); err != nil {
		h.t.Errorf("the acknowledged file is missing: %v", err)
	}
}

func TestHolderWithAFullBacklogIsNotMissed(t *testing.T) {
	h := hold(t, Hooks{})
	// A listener that never accepts takes the socket's place.
	check(t, os.Remove(h.server.Socket()))
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	defer unix.Close(fd) //nolint:errcheck // nothing was written
	check(t, inDir(h.server.Socket(), func(short string) error {
		if err := errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: short}), unix.Listen(fd, 0)); err != nil {
			return err
		}
		first, err := net.Dial("unix", short)
		if err == nil {
			t.Cleanup(func() { _ = first.Close() })
		}
		return err
	}))
	h.wantRefusal("does not answer")
}

func TestHolderIsNotMissedForWantOfDescriptors(t *testing.T) {
	h := hold(t, Hooks{})
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	defer func() { check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
	h.wantRefusal("too many open files")
}

func TestHolderIsNotMissedForWantOfPermission(t *testing.T) {
	h := hold(t, Hooks{})
	stateDir := h.store.Config().StateDir
	check(t, errors.Join(os.Chmod(filepath.Dir(stateDir), 0o755), os.Chmod(stateDir, 0o755), os.Chmod(socketDir(stateDir), 0o755)))
	check(t, os.Chmod(h.server.Socket(), 0))
	if os.Geteuid() == 0 {
		check(t, syscall.Seteuid(65534))
		defer func() { check(t, syscall.Seteuid(0)) }()
	}
	h.wantRefusal("permission denied")
}

// The holder may have more than its journal does: a guest's files, or mapped pages.
func TestHolderWhoseSocketWasDeletedIsNotMissed(t *testing.T) {
	h := hold(t, Hooks{})
	h.allowPuts()
	check(t, h.fs.Writer().Commit(t.Context()))
	check(t, os.RemoveAll(socketDir(h.store.Config().StateDir)))
	h.wantRefusal("does not listen")
	if st, err := Stat(t.Context(), h.store, spec.Workspace); err != nil || !strings.Contains(st.LastError, "does not listen") {
		t.Errorf("the status is %+v, %v", st, err)
	}
}

// A mount stops listening before its last commit, and a daemon during a pause.
func TestHolderThatStoppedListeningIsReadOnceItHasCommitted(t *testing.T) {
	h := hold(t, Hooks{})
	h.server.Close()
	h.wantRefusal("not in the store")
	h.allowPuts()
	check(t, h.fs.Writer().Commit(t.Context()))
	h.wantFile()
}

func TestDeadHolderIsAwaitedWhileItsVMLives(t *testing.T) {
	vm := exec.CommandContext(t.Context(), "sleep", "600")
	check(t, vm.Start())
	defer vm.Wait()         //nolint:errcheck // it is killed
	defer vm.Process.Kill() //nolint:errcheck // it may have been already
	h := hold(t, Hooks{Survivor: vm.Process.Pid})
	h.server.Leave()
	h.server.Close()
	h.fs.Writer().Abandon()
	h.allowPuts()
	h.wantRefusal("lives on")
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := Snapshot(ctx, h.store, spec.Workspace, "s", nil); !errors.Is(err, errNotListening) {
		t.Errorf("a snapshot gave %v", err)
	}
	check(t, vm.Process.Kill())
	h.wantFile()
}

func TestJournalOfAHolderThatIsGoneIsReplayed(t *testing.T) {
	h := hold(t, Hooks{})
	h.server.Close()
	h.fs.Writer().Abandon()
	h.allowPuts()
	h.wantFile()
}
