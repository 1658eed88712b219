// Package machinefs serves the memory and disks of VMs to their monitors, over FUSE.
//
// The mount is a flat directory of the files that are offered. It is attached nowhere: a monitor
// inherits a descriptor of its root. It outlives the daemon, since a holder keeps its connection
// open, and the monitors' requests then wait until a successor offers their files again.
//
// The serving process must never look up, read or fault in a file of the mount. If it were killed
// meanwhile, it would wait for its own answer for ever.
package machinefs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/holder"
)

// Server serves a mount of its own, and those that earlier daemons have left. It is safe for
// concurrent use.
type Server struct {
	dir, program string
	log          *slog.Logger
	offers       *offers

	leaving context.Context // ends at Close
	leave   context.CancelFunc
	serving sync.WaitGroup

	mu   sync.Mutex // guards the fields below
	own  *conn      // nil until Root is called
	root *os.File
}

// Check returns why this process cannot mount, and what to do about it, or nil. program is as for Open.
func Check(program string) error {
	connection, root, err := holder.Mount(program)
	if err != nil {
		return err
	}
	return errors.Join(unix.Close(root), unix.Close(connection))
}

// Open takes over the mounts of the earlier Servers of dir, where it keeps its sockets. Only one
// Server may use dir at a time. program is one that calls holder.Main.
func Open(dir, program string, log *slog.Logger) (*Server, error) {
	sockets, err := holder.Sockets(dir)
	if err != nil {
		return nil, err
	}
	s := &Server{dir: dir, program: program, log: log, offers: newOffers()}
	s.leaving, s.leave = context.WithCancel(context.Background())
	for _, socket := range sockets {
		switch c, err := adoptConn(socket); {
		case err == nil:
			s.serving.Go(func() { s.serve(c) })
		case !errors.Is(err, holder.ErrGone):
			s.Close()
			return nil, fmt.Errorf("take over the files of running VMs: %w", err)
		}
	}
	return s, nil
}

// Offer serves a file until withdraw is called, which cancels the calls under way and waits for
// them. Their requests go to another offer of that name, or wait for one. A name stands for one
// content for ever, apart from the writes through this mount.
func (s *Server) Offer(name string, file File) (withdraw func()) { return s.offers.add(name, file) }

// Read reads the offered file with an inode number, without going through the mount.
func (s *Server) Read(ctx context.Context, inode uint64, offset int64, dst []byte) error {
	ctx, release := until(ctx, s.leaving)
	defer release()
	return s.offers.use(ctx, inode, func(ctx context.Context, file File) error {
		return file.Read(ctx, offset, dst)
	})
}

// Root returns the mount's root, for a child process to inherit. It stays the Server's to close.
func (s *Server) Root() (*os.File, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leaving.Err() != nil {
		return nil, os.ErrClosed
	}
	if s.own != nil {
		select {
		case <-s.own.ended: // somebody has aborted the connection
			s.dropRoot()
		default:
			return s.root, nil
		}
	}
	connection, root, err := holder.Mount(s.program)
	if err != nil {
		return nil, err
	}
	c, err := s.newConn(connection)
	if err != nil {
		return nil, errors.Join(err, unix.Close(root))
	}
	s.own, s.root = c, os.NewFile(uintptr(root), "the VMs' files")
	s.serving.Go(func() { s.serve(c) })
	return s.root, nil
}

func (s *Server) dropRoot() {
	_ = s.root.Close() // it may be nil
	s.own, s.root = nil, nil
}

// Close ends the serving. Requests that wait are left to a successor, and a mount that no other
// process uses ends.
func (s *Server) Close() {
	s.mu.Lock()
	s.leave()
	s.dropRoot()
	s.mu.Unlock()
	s.serving.Wait()
}
