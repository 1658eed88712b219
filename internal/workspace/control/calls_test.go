package control

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

func newStore(t *testing.T, objects objstore.Store, stateDir string) *volume.Store {
	t.Helper()
	s, err := volume.NewStore(objects, "memory", volume.Config{StateDir: stateDir})
	check(t, err)
	t.Cleanup(s.Close)
	return s
}

// register makes the workspace, and holds it through s without a socket.
func register(t *testing.T, s *volume.Store, hooks Hooks) *Server {
	t.Helper()
	fs, err := vfs.Open(t.Context(), s, spec.Workspace, vfs.Options{Options: volume.Options{Create: true}})
	check(t, err)
	t.Cleanup(fs.Writer().Abandon)
	server := Register(fs, spec, hooks)
	t.Cleanup(server.Close)
	return server
}

// importOf returns a source that puts one file, and then returns end.
func importOf(name string, end error) ops.ImportSource {
	steps := []ops.ImportStep{
		{Stage: &ops.StagedFile{Path: name, Size: 2}}, {Data: []byte("hi")}, {Edit: &vfs.Edit{Kind: vfs.PutFile, Path: name}},
	}
	return func(context.Context) (step ops.ImportStep, err error) {
		if len(steps) == 0 {
			return step, end
		}
		step, steps = steps[0], steps[1:]
		return step, nil
	}
}

func wantNames(t *testing.T, s *volume.Store, want ...string) {
	t.Helper()
	r, err := Read(t.Context(), s, spec)
	check(t, err)
	defer r.Close()
	var got []string
	check(t, vfs.New(r).Each(t.Context(), vfs.RootIno, func(l vfs.Listed) error {
		got = append(got, l.Name)
		return nil
	}))
	if !slices.Equal(got, want) {
		t.Errorf("the workspace has %q, want %q", got, want)
	}
}

func runEveryOperation(t *testing.T, s *volume.Store, held bool) {
	ctx, name := t.Context(), spec.Workspace
	hydrated, err := Hydrate(ctx, s, name, bytes.NewReader(archives.Tar(archives.File("a", "text"))), ops.HydrateOptions{})
	if err != nil || hydrated.Created == held || (hydrated.Kept != "") != held {
		t.Fatalf("hydrate: %+v, %v", hydrated, err)
	}
	_, err = Hydrate(ctx, s, name, bytes.NewReader(archives.Tar(archives.File("../out", ""))), ops.HydrateOptions{})
	if bad, ok := errors.AsType[*tarutil.Error](err); !ok || bad.Member != "../out" {
		t.Errorf("a bad archive: %v", err)
	}
	if entry, err := Snapshot(ctx, s, name, "one", map[string]string{"k": "v"}); err != nil || entry.Name != "one" || entry.Labels["k"] != "v" {
		t.Errorf("snapshot: %+v, %v", entry, err)
	}
	for _, changed := range []bool{true, false} {
		if entry, err := ScheduledSnapshot(ctx, s, name); err != nil || (entry.Name != "") != changed {
			t.Errorf("scheduled snapshot: %+v, %v", entry, err)
		}
	}

	broken := errors.New("the source broke")
	if _, err := Import(ctx, s, name, importOf("dropped", broken)); !errors.Is(err, broken) {
		t.Errorf("an import whose source fails: %v", err)
	}
	check(t, second(Import(ctx, s, name, importOf("b", io.EOF))))
	imported, err := Import(ctx, s, name, importOf("a", io.EOF))
	if err != nil || !strings.HasPrefix(imported.Kept, "before-import-") || imported.Overwritten.Count != 1 {
		t.Errorf("an import over a file that it had not seen: %+v, %v", imported, err)
	}
	wantNames(t, s, "a", "b")

	write := vfs.PathChange{Action: vfs.WritePath, Path: "/c", Size: 4, RootOwner: vfs.Owner{UID: 7}}
	if _, err := ChangePath(ctx, s, name, write, strings.NewReader("cut")); !errors.Is(err, volume.ErrInvalid) {
		t.Errorf("a write whose content is short: %v", err)
	}
	if n, err := ChangePath(ctx, s, name, write, strings.NewReader("text")); err != nil || n.Size != 4 || n.UID != 7 {
		t.Errorf("a write: %+v, %v", n, err)
	}
	if _, err := ChangePath(ctx, s, name, write, strings.NewReader("text")); errcode.Of(err) != errcode.FileExists {
		t.Errorf("a second write: %v", err)
	}
	check(t, second(ChangePath(ctx, s, name, vfs.PathChange{Action: vfs.RemovePath, Path: "/b"}, strings.NewReader(""))))
	wantNames(t, s, "a", "c")

	if kept, err := Restore(ctx, s, name, "one"); err != nil || !strings.HasPrefix(kept, "before-restore-") {
		t.Errorf("restore: %q, %v", kept, err)
	}
	wantNames(t, s, "a")
	if removed, err := Prune(ctx, s, name, ops.Retention{Last: 1}); err != nil || len(removed) < 2 {
		t.Errorf("prune: %q, %v", removed, err)
	}
	check(t, RemoveSnapshot(ctx, s, name, "one"))
	if err := RemoveSnapshot(ctx, s, name, "one"); !errors.Is(err, volume.ErrNotFound) {
		t.Errorf("the second removal: %v", err)
	}
	if st, err := Stat(ctx, s, name); err != nil || st.Local != held {
		t.Errorf("status: %+v, %v", st, err)
	}
}

func second[T any](_ T, err error) error { return err }

func TestOperationsWorkByEveryRoute(t *testing.T) {
	t.Run("no holder", func(t *testing.T) {
		runEveryOperation(t, newStore(t, testenv.NewMemory(), t.TempDir()), false)
	})
	t.Run("this process", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			s := newStore(t, testenv.NewMemory(), t.TempDir())
			register(t, s, Hooks{})
			runEveryOperation(t, s, true)
			time.Sleep(time.Minute) // returns only if no goroutine waits on a socket
		})
	})
	t.Run("another process", func(t *testing.T) {
		objects, stateDir := testenv.NewMemory(), t.TempDir()
		check(t, register(t, newStore(t, objects, stateDir), Hooks{}).Listen())
		runEveryOperation(t, newStore(t, objects, stateDir), true)
	})
}

func TestAnotherStoreDoesNotFindARegisteredServer(t *testing.T) {
	objects := testenv.NewMemory()
	register(t, newStore(t, objects, t.TempDir()), Hooks{})
	_, err := Snapshot(t.Context(), newStore(t, objects, t.TempDir()), spec.Workspace, "s", nil)
	if _, busy := errors.AsType[*volume.BusyError](err); !busy {
		t.Errorf("a snapshot from another host gave %v", err)
	}
}

func TestStopEndsACallWhoseSourceStalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, testenv.NewMemory(), t.TempDir())
		server := register(t, s, Hooks{})
		stalled, end := io.Pipe()
		defer end.Close()
		result := make(chan error)
		go func() { result <- second(Hydrate(t.Context(), s, spec.Workspace, stalled, ops.HydrateOptions{})) }()
		synctest.Wait()
		server.Stop()
		if err := <-result; !errors.Is(err, volume.ErrClosed) {
			t.Errorf("the hydrate gave %v", err)
		}
	})
}

func TestGuestIsFrozenWhileSettledButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, testenv.NewMemory(), t.TempDir())
		var frozen atomic.Bool
		register(t, s, Hooks{Around: func(_ context.Context, _ Op, run func() error) error {
			frozen.Store(true)
			defer frozen.Store(false)
			return run()
		}})
		own := errors.New("the function's own error")
		err := WhileSettled(t.Context(), s, spec.Workspace, func() error {
			for _, want := range []bool{true, false} {
				time.Sleep(freezeLimit - time.Second)
				if frozen.Load() != want {
					t.Errorf("frozen is %t", !want)
				}
			}
			return own
		})
		if !errors.Is(err, own) {
			t.Errorf("got %v", err)
		}
	})
}

// olderHolder answers one connection as a holder without OpImport does. It returns a
// function that waits for the request's line, which is empty if none was sent.
func olderHolder(t *testing.T, s *volume.Store) (request func() string) {
	dir := socketDir(s.Config().StateDir)
	check(t, os.MkdirAll(dir, 0o700))
	var listener net.Listener
	check(t, inDir(filepath.Join(dir, socketPrefix(s, spec.Workspace)+socketSuffix), func(short string) error {
		l, err := net.ListenUnix("unix", &net.UnixAddr{Name: short})
		if err == nil {
			l.SetUnlinkOnClose(false)
			listener = l
		}
		return err
	}))
	t.Cleanup(func() { _ = listener.Close() })
	lines := make(chan string, 1)
	go func() {
		defer close(lines)
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		fmt.Fprintln(conn, `{"version":1,"status":{"workspace":"work","local":true,"pid":7}}`)
		line, _ := bufio.NewReader(conn).ReadString('\n')
		fmt.Fprintln(conn, "{}")
		lines <- strings.TrimSpace(line)
	}()
	return func() string { return <-lines }
}

func TestRequestsKeepTheirWireFormat(t *testing.T) {
	ctx, name := t.Context(), spec.Workspace
	for want, send := range map[string]func(*volume.Store) error{
		`{"op":"commit","hold":true}`: func(s *volume.Store) error { return Settle(ctx, s, name) },
		`{"op":"snapshot"}`:           func(s *volume.Store) error { return second(ScheduledSnapshot(ctx, s, name)) },
		`{"op":"snapshot","snapshot":"s","labels":{"k":"v"}}`: func(s *volume.Store) error {
			return second(Snapshot(ctx, s, name, "s", map[string]string{"k": "v"}))
		},
		`{"op":"remove-snapshot","snapshot":"s"}`: func(s *volume.Store) error { return RemoveSnapshot(ctx, s, name, "s") },
		`{"op":"prune","retention":{"last":2}}`:   func(s *volume.Store) error { return second(Prune(ctx, s, name, ops.Retention{Last: 2})) },
		`{"op":"restore","snapshot":"s"}`:         func(s *volume.Store) error { return second(Restore(ctx, s, name, "s")) },
		`{"op":"hydrate"}`: func(s *volume.Store) error {
			return second(Hydrate(ctx, s, name, strings.NewReader(""), ops.HydrateOptions{}))
		},
	} {
		s := newStore(t, testenv.NewMemory(), t.TempDir())
		request := olderHolder(t, s)
		check(t, send(s))
		if got := request(); got != want {
			t.Errorf("sent %s, want %s", got, want)
		}
	}
}

func TestImportIntoAnOlderHolderSaysToRemount(t *testing.T) {
	s := newStore(t, testenv.NewMemory(), t.TempDir())
	request := olderHolder(t, s)
	if _, err := Import(t.Context(), s, spec.Workspace, importOf("a", io.EOF)); err == nil || !strings.Contains(err.Error(), "remount") {
		t.Errorf("got %v", err)
	}
	if sent := request(); sent != "" {
		t.Errorf("sent %s", sent)
	}
}
