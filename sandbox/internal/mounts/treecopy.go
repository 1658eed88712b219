package mounts

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"wsfs/internal/base/keylock"
	"wsfs/internal/fuse/workspacefs"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

const (
	// maxTreeCopies bounds the trees that the host copies for one guest at once. The guest copies
	// any more.
	maxTreeCopies = 4

	// thawPoll is how often a copy looks whether another's freeze has ended.
	thawPoll = 20 * time.Millisecond

	// uploadFreeze is how long a copy tries to freeze a job that may be waiting for an upload to a
	// bucket, and then how long it lets the jobs run before the next try.
	uploadFreeze = 2 * time.Second
)

// treeCopies is the state of a fuseWorkspace's copies. The zero value is ready to use.
type treeCopies struct {
	running  atomic.Int32
	oldAgent atomic.Bool   // it lacks proto.FileLocate
	freezing keylock.Mutex // held through whileFrozen
}

// CopyTree runs a proto.FilePack or proto.FileUnpack on the host, if the tree is in a FUSE workspace
// and the result is the same as in the guest. Otherwise it reports false, and has used neither of
// the call's streams.
func (set *Set) CopyTree(ctx context.Context, call link.FileCall) (done bool, err error) {
	if call.Op != proto.FilePack && call.Op != proto.FileUnpack {
		return false, nil
	}
	for _, m := range set.mounts {
		if s, ok := m.(*fuseWorkspace); ok {
			return s.copyTree(ctx, call)
		}
	}
	return false, nil
}

func (s *fuseWorkspace) copyTree(ctx context.Context, call link.FileCall) (done bool, err error) {
	defer s.copies.running.Add(-1)
	if s.copies.running.Add(1) > maxTreeCopies {
		return false, nil
	}
	at, err := s.locate(ctx, call)
	if err != nil || at.Node == 0 {
		return err != nil, err
	}
	g := s.set.guest
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(g.Context(), func() { cancel(g.Err()) })()

	user := workspacefs.User{Owner: vfs.Owner(at.Account), Groups: at.Groups, Umask: at.Umask & 0o777}
	summary := call.Result.(*tarutil.Summary)
	if call.Op == proto.FileUnpack {
		whileIdle := func(add func(context.Context) error) error {
			return s.whileFrozen(ctx, func() error { return add(g.Context()) })
		}
		*summary, err = s.conn.Unpack(ctx, user, at.Node, callerStreams{call}, string(call.Name), whileIdle)
	} else if s.collectPages(ctx) == nil {
		*summary, err = s.conn.Pack(ctx, user, at.Node, callerStreams{call}, string(call.Name))
	} else {
		return false, nil // the guest can read the pages that it could not send
	}
	if err == nil {
		return true, nil
	} else if g.Err() != nil {
		return true, g.Err()
	} else if ctx.Err() != nil {
		return true, context.Cause(ctx)
	} else if outside, ok := errors.AsType[outsideError](err); ok {
		return true, outside.error
	}
	return true, call.Failure(err)
}

// locate asks the guest where the tree of a call is. The Location is zero if the guest is to copy it.
func (s *fuseWorkspace) locate(ctx context.Context, tree link.FileCall) (at proto.Location, err error) {
	toWrite := tree.Op == proto.FileUnpack
	if s.copies.oldAgent.Load() || toWrite && s.at.readOnly {
		return at, nil
	}
	call := tree
	call.FileCall = proto.FileCall{Op: proto.FileLocate, Path: tree.Path, User: tree.User, Stream: s.at.stream, ToWrite: toWrite}
	call.Input, call.Output, call.Result = nil, nil, &at
	if toWrite {
		call.Name = tree.Name
	}
	if toWrite || string(tree.Name) == "." {
		call.Path = []byte(string(call.Path) + "/.") // as tarutil does
	}
	err = s.set.guest.Agent.CallFile(ctx, call)
	if refused, ok := errors.AsType[*proto.Error](err); ok && refused.Code == proto.CodeUnknownOp {
		s.copies.oldAgent.Store(true)
		return proto.Location{}, nil
	}
	return at, err
}

// collectPages brings the host what the jobs have written through mmap.
func (s *fuseWorkspace) collectPages(ctx context.Context) error {
	g := s.set.guest
	if s.at.readOnly {
		return nil
	}
	g.NewCalls.Lock()
	defer g.NewCalls.Unlock()
	if s.set.Uploading() {
		return errors.New("a flush would wait for an upload")
	}
	return g.WhileFlushed(ctx, func() error { return nil })
}

// whileFrozen runs do while it has the jobs frozen, and no pause or stop can begin. Like a call in
// the guest, it first waits for the freezes of others to end. Only that wait ends with ctx.
func (s *fuseWorkspace) whileFrozen(ctx context.Context, do func() error) error {
	for {
		wait, err := s.tryWhileFrozen(do)
		if wait == 0 {
			return err
		}
		if !restFor(ctx, wait) {
			return context.Cause(ctx)
		}
	}
}

// tryWhileFrozen returns how long to wait, if it has to be called again.
func (s *fuseWorkspace) tryWhileFrozen(do func() error) (wait time.Duration, err error) {
	g := s.set.guest
	s.copies.freezing.Lock()
	defer s.copies.freezing.Unlock()
	g.NewCalls.Lock()
	defer g.NewCalls.Unlock()
	if g.Err() != nil {
		return 0, g.Err()
	} else if g.Frozen() {
		return thawPoll, nil
	}
	ctx := g.Context()
	if s.set.Uploading() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, uploadFreeze)
		defer cancel()
	}
	thaw, err := g.Freeze(ctx)
	if err == nil {
		err = do()
	} else if ctx.Err() != nil {
		wait, err = uploadFreeze, nil
	} else {
		err = outsideError{fmt.Errorf("freeze the jobs: %w", err)}
	}
	if thawErr := thaw(); thawErr != nil {
		return 0, outsideError{fmt.Errorf("thaw the jobs: %w", thawErr)}
	}
	return wait, err
}

// outsideError is a failure of a copy that is neither the archive's nor the filesystem's.
type outsideError struct{ error }

// callerStreams marks the errors of a call's streams.
type callerStreams struct{ call link.FileCall }

func (s callerStreams) Read(p []byte) (int, error) {
	n, err := s.call.Input.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // a wrapped io.EOF is a dropped connection
		err = outsideError{err}
	}
	return n, err
}

func (s callerStreams) Write(p []byte) (int, error) {
	n, err := s.call.Output.Write(p)
	if err != nil {
		err = outsideError{err}
	}
	return n, err
}
