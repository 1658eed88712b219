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

// A caller may go to the store in place of a holder only if that holder is certain
// to have nothing more. Any doubt is an error, since a persist or a fork would
// otherwise lack writes that were acknowledged.

// patience paces a caller that waits for a holder, for up to localWait.
type patience struct{ start time.Time }

func newPatience() patience { return patience{time.Now()} }

// wait sleeps a little. It returns reason once the time is up or ctx has ended.
func (p patience) wait(ctx context.Context, reason error) error {
	waited := time.Since(p.start)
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

// each connects to the live Servers whose sockets start with prefix, until fn
// returns false. The Client is fn's to close. If fn sees them all, the error is for
// those that may be alive and could not be reached.
func each(ctx context.Context, stateDir, prefix string, fn func(*Client) bool) (unreached error) {
	entries, err := os.ReadDir(socketDir(stateDir))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("look for the processes that hold workspaces: %w", err)
	}
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), prefix) || !strings.HasSuffix(e.Name(), socketSuffix) {
			continue
		}
		socket := filepath.Join(socketDir(stateDir), e.Name())
		switch c, err := Dial(ctx, socket); {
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

// Statuses returns the Status of every workspace that a process has open with
// this state directory. If one does not answer, it returns the rest and an error.
func Statuses(ctx context.Context, stateDir string) (all []Status, err error) {
	err = each(ctx, stateDir, "", func(c *Client) bool {
		all = append(all, c.Status)
		c.Close()
		return true
	})
	return all, err
}

// errNotListening reports a holder that is alive, or will be back, and has no socket.
var errNotListening = errors.New("does not listen for commands")

// dialWriter returns nil if no process on this host serves the workspace.
func dialWriter(ctx context.Context, s *volume.Store, name string) (writer *Client, err error) {
	stateDir, prefix := s.Config().StateDir, socketPrefix(s, name)
	var answered []string
	err = each(ctx, stateDir, prefix, func(c *Client) bool {
		if c.Status.ReadOnly || c.Status.Lost {
			answered = append(answered, filepath.Base(c.socket))
			c.Close()
		} else {
			writer = c
		}
		return writer == nil
	})
	if writer != nil || err != nil {
		return writer, err
	}
	switch p, running, err := readPresence(presencePath(stateDir, prefix)); {
	case err != nil:
		return nil, fmt.Errorf("look for the process that holds workspace %s: %w", name, err)
	case p == nil || slices.Contains(answered, p.Socket):
		return nil, nil
	case running:
		return nil, fmt.Errorf("process %d holds workspace %s, but %w: if its socket in %s was deleted, stop that process with SIGTERM, which stores everything",
			p.PID, name, errNotListening, socketDir(stateDir))
	default:
		return nil, fmt.Errorf("the process that held workspace %s has ended and so %w, while its mount or VM lives on as process %d: try again once its server or snapd is back",
			name, errNotListening, p.Survivor)
	}
}

// findWriter is dialWriter that waits for a holder which is starting, or ending.
func findWriter(ctx context.Context, s *volume.Store, name string) (*Client, error) {
	for p := newPatience(); ; {
		c, err := dialWriter(ctx, s, name)
		if !errors.Is(err, errNotListening) {
			return c, err
		} else if err := p.wait(ctx, err); err != nil {
			return nil, err
		}
	}
}

// findWriterOrStore is findWriter that returns nil only once the store has all that
// this host's journal had at the call. It replays the journal of a dead writer. A live
// one that has no Server, as while it starts, ends or replays, commits by itself.
func findWriterOrStore(ctx context.Context, s *volume.Store, name string) (*Client, error) {
	var unstored []string
	for p := newPatience(); ; {
		c, err := findWriter(ctx, s, name)
		if c != nil || err != nil {
			return c, err
		}
		if err = s.Replay(ctx, name); err == nil && unstored == nil {
			unstored, err = s.UnstoredFiles(ctx, name)
		}
		unstored = slices.DeleteFunc(unstored, func(file string) bool {
			_, err := os.Lstat(file)
			return errors.Is(err, os.ErrNotExist)
		})
		if err != nil || len(unstored) == 0 {
			return nil, err
		}
		err = fmt.Errorf("workspace %s has changes in %s that are not in the store yet, and their writer takes no commands: try again; `wsfs status %[1]s` names it",
			name, filepath.Dir(unstored[0]))
		if err := p.wait(ctx, err); err != nil {
			return nil, err
		}
	}
}
