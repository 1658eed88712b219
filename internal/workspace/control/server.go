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
	"sync"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// holdLimit is how long a caller that is stuck can keep a guest frozen.
const holdLimit = time.Minute

// Hooks connects a Server to whatever uses the workspace. All are optional.
type Hooks struct {
	// Mountpoint is where this host has the workspace mounted.
	Mountpoint string
	// Around runs each operation that commits or replaces the tree, so that it
	// can first bring in what a guest has written, and hold the guest still.
	Around func(ctx context.Context, op Op, run func() error) error
	// Unmount serves OpUnmount. It may call Stop.
	Unmount func(ctx context.Context, force bool) error
	// Survivor is the ID of a process that outlives this one, and with it writes that
	// only a successor can collect: a mount's keeper, or a VM. If this process dies,
	// callers wait for that successor, and then fail, for as long as Survivor lives.
	Survivor int
}

// Server answers for one open workspace, or one bucket mount.
type Server struct {
	status   func() Status
	do       func(context.Context, Request, io.Reader) (Reply, error)
	hooks    Hooks
	socket   string
	listener net.Listener

	presence     *os.File // nil unless it serves a writer
	presencePath string

	ctx      context.Context
	cancel   context.CancelCauseFunc
	mu       sync.RWMutex // read-held by each operation that uses the filesystem
	handlers sync.WaitGroup
}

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

// Serve starts to answer for fs, which spec names. Close the Server before fs.
func Serve(fs *vfs.FS, spec volume.Spec, hooks Hooks) (*Server, error) {
	stateDir, prefix := fs.Store().Config().StateDir, socketPrefix(fs.Store(), spec.Workspace)
	if fs.Writer() == nil {
		prefix = "reader-" // so that one which is stopped holds up no command on the workspace
	}
	s, err := listen(stateDir, prefix, &Server{
		hooks:  hooks,
		status: func() Status { return workspaceStatus(fs, spec) },
		do:     func(ctx context.Context, req Request, body io.Reader) (Reply, error) { return run(ctx, fs, req, body) },
	})
	if err != nil || fs.Writer() == nil {
		return s, err
	}
	s.presencePath = presencePath(stateDir, prefix)
	if s.presence, err = announce(s.presencePath, s.socket, hooks.Survivor); err != nil {
		s.Close()
		return nil, fmt.Errorf("note in %s that the workspace is held: %w", stateDir, err)
	}
	return s, nil
}

// ServeBucket starts to answer for a bucket mount, which can only be synced and unmounted.
func ServeBucket(stateDir string, hooks Hooks, status func() Status, sync func(context.Context) error) (*Server, error) {
	return listen(stateDir, "bucket-", &Server{hooks: hooks, status: status, do: func(ctx context.Context, req Request, _ io.Reader) (Reply, error) {
		if req.Op != OpSync {
			return Reply{}, fmt.Errorf("%w: a bucket mount cannot do %q", volume.ErrInvalid, req.Op)
		}
		return Reply{}, sync(ctx)
	}})
}

func listen(stateDir, prefix string, s *Server) (*Server, error) {
	dir, token := socketDir(stateDir), volume.NewToken().String()
	s.socket = filepath.Join(dir, prefix+token+socketSuffix)
	// Callers remove a socket that refuses them, so it gets its name once it listens.
	early := filepath.Join(dir, token)
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = inDir(early, func(short string) error {
			listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: short})
			if err != nil {
				return err
			}
			listener.SetUnlinkOnClose(false)
			s.listener = listener
			if err := os.Rename(early, s.socket); err != nil {
				return errors.Join(err, listener.Close())
			}
			return nil
		})
	}
	if err != nil {
		return nil, fmt.Errorf("listen for commands in %s: %w", dir, err)
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	s.handlers.Go(s.accept)
	return s, nil
}

// Socket returns the path that the Server listens on.
func (s *Server) Socket() string { return s.socket }

// Stop cancels the operations under way and refuses new ones. Once it returns,
// nothing of the Server uses the filesystem. Callers then read the workspace from
// the store, as soon as its journal has been committed.
func (s *Server) Stop() {
	withdraw(s.presencePath, s.presence)
	s.Leave()
}

// Leave is Stop for a holder that a successor will follow. Callers wait for that, as
// after a crash, if there is a Hooks.Survivor. A later Stop or Close does not end that.
func (s *Server) Leave() {
	s.cancel(volume.ErrClosed)
	_ = s.presence.Close()  // it may be nil, or closed already
	_ = os.Remove(s.socket) // one that stays is removed by the next caller
	_ = s.listener.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
}

// Close is Stop that also waits until every caller has had its reply.
func (s *Server) Close() {
	s.Stop()
	s.handlers.Wait()
}

func (s *Server) accept() {
	for s.ctx.Err() == nil {
		conn, err := s.listener.Accept()
		if err != nil {
			time.Sleep(time.Millisecond) // closed, or out of descriptors for now
			continue
		}
		s.handlers.Go(func() {
			defer conn.Close()
			s.handle(conn)
		})
	}
}

func (s *Server) handle(conn net.Conn) {
	defer context.AfterFunc(s.ctx, func() { _ = conn.SetReadDeadline(time.Now()) })()
	out, in := json.NewEncoder(conn), bufio.NewReader(conn)
	var req Request
	if out.Encode(greeting{protocolVersion, s.Status()}) != nil || readLine(in, &req) != nil {
		return
	}
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	body := receiveBody(in)
	if req.Op != OpHydrate {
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
	req.mountpoint = s.hooks.Mountpoint
	reply, err := s.run(ctx, req, body, func() {
		if !req.Hold || out.Encode(Reply{}) != nil {
			return
		}
		select {
		case <-ctx.Done():
		case <-time.After(holdLimit):
		}
	})
	if err != nil && s.ctx.Err() != nil && req.Op != OpUnmount {
		err = fmt.Errorf("%w: its holder let go of it during the command: %w", volume.ErrClosed, err)
	}
	reply.Error = toRemote(err)
	_ = conn.SetWriteDeadline(time.Now().Add(greetingTimeout))
	_ = out.Encode(reply) // nobody is left to tell of a failure
}

func readLine(in *bufio.Reader, into any) error {
	line, err := in.ReadBytes('\n')
	if err != nil {
		return err
	}
	return json.Unmarshal(line, into)
}

// run calls done after a success, while Hooks.Around is still in force.
func (s *Server) run(ctx context.Context, req Request, body io.Reader, done func()) (reply Reply, err error) {
	if req.Op == OpUnmount && s.hooks.Unmount != nil {
		return Reply{}, s.hooks.Unmount(ctx, req.Force)
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	if err := context.Cause(s.ctx); err != nil {
		return Reply{}, err
	}
	if s.hooks.Around == nil || req.Op == OpPrune || req.Op == OpRemoveSnapshot {
		return s.do(ctx, req, body)
	}
	err = s.hooks.Around(ctx, req.Op, func() (err error) {
		if reply, err = s.do(ctx, req, body); err == nil {
			done()
		}
		return err
	})
	return reply, err
}

// Status never waits for the store.
func (s *Server) Status() Status {
	st := s.status()
	st.Local, st.PID, st.Mountpoint = true, os.Getpid(), s.hooks.Mountpoint
	return st
}

func workspaceStatus(fs *vfs.FS, spec volume.Spec) Status {
	st := newStatus(fs.Store(), spec.String(), fs.Usage())
	st.Requests = fs.Store().Requests()
	if st.ReadOnly = fs.Writer() == nil; st.ReadOnly {
		return st
	}
	w := fs.Writer().Status()
	st.Holder, st.LeaseExpires, st.Lost, st.LastCommit = &w.Holder, w.LeaseExpires, w.Lost, w.LastCommit
	st.UncommittedBytes, st.UncommittedChanges = w.UncommittedBytes, w.UncommittedChanges
	if w.LastError != nil {
		st.LastError, st.LastErrorAt = w.LastError.Error(), w.LastErrorAt
	}
	return st
}

func newStatus(s *volume.Store, name string, usage volume.Usage) Status {
	return Status{Workspace: name, Store: s.Config().Store.URL, Namespace: s.Config().Namespace, Bytes: usage.Bytes, Inodes: usage.Inodes}
}
