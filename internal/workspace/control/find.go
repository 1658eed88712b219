package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/storage/volume"
)

// This file looks for a workspace's holder on this host. If it finds none, callers go to the
// store. So a holder that may still have changes, but cannot be reached, is an error.
// Otherwise a persist or a fork could lack writes that were acknowledged.

// localWait is how long a command queues behind another on the same workspace, or waits
// for a holder that is starting or ending.
const localWait = 30 * time.Second

// retrier spaces out the tries of a caller that waits for a holder, for up to localWait.
type retrier struct{ start time.Time }

func newRetrier() retrier { return retrier{time.Now()} }

// wait sleeps before the next try. It returns reason once the time is up or ctx has ended.
func (r retrier) wait(ctx context.Context, reason error) error {
	waited := time.Since(r.start)
	if waited > localWait {
		return reason
	}
	select {
	case <-time.After(min(5*time.Millisecond+waited/10, 500*time.Millisecond)):
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", reason, context.Cause(ctx))
	}
}

// holder is the way to the process on this host that holds a workspace. At most one
// field is set, and none if there is no such process.
type holder struct {
	server *Server // it is this process
	client *Client // it is another, and the Client must be used or closed
}

func (h holder) found() bool { return h.server != nil || h.client != nil }

// errNotListening reports a holder that is alive, or will be back, and has no socket.
var errNotListening = errors.New("does not listen for commands")

// findHolder looks once for the holder of a workspace, first in this process.
func findHolder(ctx context.Context, s *volume.Store, name string) (holder, error) {
	if server := registered(s, name); server != nil {
		return holder{server: server}, nil
	}
	stateDir, prefix := s.Config().StateDir, socketPrefix(s, name)
	var h holder
	var notHolders []string // sockets that answered for a reader, or a writer that lost its lease
	err := dialEach(ctx, stateDir, prefix, func(c *Client) bool {
		if c.Status.ReadOnly || c.Status.Lost {
			notHolders = append(notHolders, filepath.Base(c.socket))
			c.Close()
			return true
		}
		h.client = c
		return false
	})
	if h.found() || err != nil {
		return h, err
	}

	p, running, err := readPresence(presencePath(stateDir, prefix))
	switch {
	case err != nil:
		return h, fmt.Errorf("look for the process that holds workspace %s: %w", name, err)
	case p == nil || slices.Contains(notHolders, p.Socket):
		return h, nil
	case running:
		return h, fmt.Errorf("process %d holds workspace %s, but %w: if its socket in %s was deleted, stop that process with SIGTERM, which stores everything",
			p.PID, name, errNotListening, socketDir(stateDir))
	default:
		return h, fmt.Errorf("the process that held workspace %s has ended and so %w, while its mount or VM lives on as process %d: try again once its server or snapd is back",
			name, errNotListening, p.Survivor)
	}
}

// awaitHolder is findHolder that waits for a holder which is starting or ending.
func awaitHolder(ctx context.Context, s *volume.Store, name string) (holder, error) {
	for retry := newRetrier(); ; {
		h, err := findHolder(ctx, s, name)
		if !errors.Is(err, errNotListening) {
			return h, err
		}
		if err := retry.wait(ctx, err); err != nil {
			return h, err
		}
	}
}

// awaitHolderOrStore is awaitHolder with one more promise. If it finds no holder, the
// store has every change that this host's journal had at the time of the call.
//
// It replays the journal of a dead writer. It waits for the next commit of a live writer
// that has no Server, as happens while one starts, ends or replays.
func awaitHolderOrStore(ctx context.Context, s *volume.Store, name string) (holder, error) {
	var unstored []string // journal files, which go when the store has their changes
	for retry := newRetrier(); ; {
		h, err := awaitHolder(ctx, s, name)
		if h.found() || err != nil {
			return h, err
		}
		err = s.Replay(ctx, name)
		if err == nil && unstored == nil {
			unstored, err = s.UnstoredFiles(ctx, name)
		}
		unstored = slices.DeleteFunc(unstored, func(file string) bool {
			_, err := os.Lstat(file)
			return errors.Is(err, os.ErrNotExist)
		})
		if err != nil || len(unstored) == 0 {
			return h, err
		}
		err = fmt.Errorf("workspace %s has changes in %s that are not in the store yet, and their writer takes no commands: try again; `wsfs status %[1]s` names it",
			name, filepath.Dir(unstored[0]))
		if err := retry.wait(ctx, err); err != nil {
			return h, err
		}
	}
}

// dialEach connects to each live Server whose socket's name starts with prefix, and calls
// fn, which must close or keep the Client. If fn returns false, dialEach returns nil at
// once. Otherwise its error names the Servers that may be alive and could not be reached.
func dialEach(ctx context.Context, stateDir, prefix string, fn func(*Client) bool) (unreached error) {
	entries, err := os.ReadDir(socketDir(stateDir))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("look for the processes that hold workspaces: %w", err)
	}
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), prefix) || !strings.HasSuffix(e.Name(), socketSuffix) {
			continue
		}
		socket := filepath.Join(socketDir(stateDir), e.Name())
		c, err := Dial(ctx, socket)
		switch {
		case errors.Is(err, syscall.ECONNREFUSED):
			_ = os.Remove(socket) // its process is dead
		case errors.Is(err, os.ErrNotExist), errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET):
			// Its Server has just ended.
		case err != nil:
			unreached = errors.Join(unreached, err)
		case !fn(c):
			return nil
		}
	}
	return unreached
}
