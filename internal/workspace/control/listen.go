package control

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"wsfs/internal/storage/volume"
)

const socketSuffix = ".sock"

func socketDir(stateDir string) string { return filepath.Join(stateDir, "run") }

// socketPrefix starts the name of every socket of one workspace's writers. There
// can be several, since a writer that has been replaced goes on listening.
func socketPrefix(s *volume.Store, name string) string {
	sum := sha256.Sum256([]byte(s.ID() + "/" + s.Key(name)))
	return fmt.Sprintf("%x-", sum[:8])
}

// inDir calls fn with a name for path that fits a socket address, however long
// the path of its directory is.
func inDir(path string, fn func(short string) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return fn(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
}

// Listen lets other processes call a registered Server, through a socket in the state
// directory. Call it at most once, and before Stop. If it fails, callers in this
// process are still served.
func (s *Server) Listen() error {
	store := s.workspace.FS.Store()
	stateDir := store.Config().StateDir
	if s.workspace.FS.Writer() == nil {
		// No command on the workspace dials this name, so a stopped reader delays none.
		return s.listen(stateDir, "reader-")
	}
	prefix := socketPrefix(store, s.name)
	if err := s.listen(stateDir, prefix); err != nil {
		return err
	}
	s.presencePath = presencePath(stateDir, prefix)
	var err error
	s.presence, err = writePresence(s.presencePath, s.socket, s.hooks.Survivor)
	if err != nil {
		s.closeSocket()
		return fmt.Errorf("note in %s that the workspace is held: %w", stateDir, err)
	}
	return nil
}

// listen starts to accept connections on a new socket whose name starts with prefix.
func (s *Server) listen(stateDir, prefix string) error {
	dir, token := socketDir(stateDir), volume.NewToken().String()
	socket := filepath.Join(dir, prefix+token+socketSuffix)
	// Callers remove a socket that refuses them, so it gets its real name only once it listens.
	temporary := filepath.Join(dir, token)
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = inDir(temporary, func(short string) error {
			listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: short})
			if err != nil {
				return err
			}
			listener.SetUnlinkOnClose(false)
			if err := os.Rename(temporary, socket); err != nil {
				return errors.Join(err, listener.Close())
			}
			s.socket, s.listener = socket, listener
			return nil
		})
	}
	if err != nil {
		return fmt.Errorf("listen for commands in %s: %w", dir, err)
	}
	s.handlers.Go(s.accept)
	return nil
}

// Socket returns the path that the Server listens on.
func (s *Server) Socket() string { return s.socket }

func (s *Server) closeSocket() {
	if s.listener != nil {
		_ = os.Remove(s.socket) // one that stays is removed by the next caller
		_ = s.listener.Close()  // it may be closed already
	}
}

func (s *Server) accept() {
	for {
		conn, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(time.Millisecond) // out of descriptors, for now
			continue
		}
		s.handlers.Go(func() {
			defer conn.Close()
			s.handle(conn)
		})
	}
}

// handle serves the one request of a connection.
func (s *Server) handle(conn net.Conn) {
	defer context.AfterFunc(s.ctx, func() { _ = conn.SetReadDeadline(time.Now()) })()
	out, in := json.NewEncoder(conn), bufio.NewReader(conn)
	hello := greeting{Version: protocolVersion, ImportVersion: importVersion, Status: s.Status()}
	var req request
	if out.Encode(hello) != nil || readLine(in, &req) != nil {
		return
	}

	// A caller cancels its request by ending its side of the connection.
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	body := receiveBody(in)
	if !req.Op.Streams() {
		close(body.ended)
	}
	s.handlers.Go(func() {
		select {
		case <-body.ended:
			_, _ = io.Copy(io.Discard, in) // ends when the caller gives up, or conn is closed
			cancel()
		case <-ctx.Done():
		}
	})

	var result reply
	var err error
	if req.Op == OpUnmount && s.hooks.Unmount != nil {
		err = s.hooks.Unmount(ctx, req.Force) // not through run, since it stops the Server
	} else {
		err = s.run(ctx, req.Op, func(ctx context.Context) (err error) {
			result, err = s.dispatch(ctx, req, body)
			if err == nil && req.StayFrozen && out.Encode(result) == nil {
				stayFrozen(ctx, nil)
			}
			return err
		})
	}
	unchanged := err == nil && result.Snapshot == "" && (req.Op == OpMerge || req.Op == OpRestorePaths)
	if s.hooks.Changed != nil && !unchanged && (req.Op.ReplacesTree() || req.Op == OpSnapshot && req.Snapshot != "") {
		s.hooks.Changed(req.Op, req.Snapshot, err)
	}
	result.Error = toRemote(err)
	_ = conn.SetWriteDeadline(time.Now().Add(greetingTimeout))
	_ = out.Encode(result) // nobody is left to tell of a failure
}

// dispatch runs the operation that a request names.
func (s *Server) dispatch(ctx context.Context, req request, body io.Reader) (reply, error) {
	w := s.workspace
	switch {
	case req.Op == OpSync:
		return reply{}, s.sync(ctx)
	case w.FS == nil:
		return reply{}, fmt.Errorf("%w: a bucket mount cannot do %q", volume.ErrInvalid, req.Op)
	case w.FS.Writer() == nil:
		return reply{}, volume.ErrReadOnly
	}
	switch req.Op {
	case OpCommit:
		return reply{}, w.FS.Writer().Commit(ctx)
	case OpSnapshot:
		if req.Snapshot == "" {
			entry, err := w.ScheduledSnapshot(ctx)
			return reply{Snapshot: entry.Name, Entry: entry}, err
		}
		entry, err := w.Snapshot(ctx, req.Snapshot, req.Labels)
		return reply{Snapshot: entry.Name, Entry: entry}, err
	case OpRemoveSnapshot:
		return reply{}, w.RemoveSnapshot(ctx, req.Snapshot)
	case OpPrune:
		removed, err := w.Prune(ctx, req.Retention)
		return reply{Removed: removed}, err
	case OpRestore:
		kept, err := w.Restore(ctx, w.OwnSnapshot(req.Snapshot))
		return reply{Snapshot: kept}, err
	case OpMerge, OpRestorePaths:
		return serveMerge(ctx, w, req)
	case OpForgetAncestors:
		return reply{}, w.FS.ForgetAncestors(ctx)
	case OpHydrate:
		hydrated, err := w.Hydrate(ctx, body, req.Hydrate)
		return reply{Snapshot: hydrated.Kept, Summary: hydrated.Summary}, err
	case OpImport:
		imported, err := w.Import(ctx, decodeImport(body))
		return reply{Snapshot: imported.Kept, Overwritten: imported.Overwritten}, err
	case OpChangePath:
		n, err := w.ChangePath(ctx, req.Change, body)
		return reply{Inode: n}, err
	}
	return reply{}, fmt.Errorf("%w: the process that holds the workspace cannot do %q; if it is older, restart it", volume.ErrInvalid, req.Op)
}
