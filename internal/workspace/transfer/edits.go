package transfer

import (
	"context"
	"errors"
	"io"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
)

// editStream feeds an import to a workspace, which takes all of its edits or none. It
// runs control.Import on a goroutine that finish waits for. It is not safe for
// concurrent use.
type editStream struct {
	steps chan ops.ImportStep
	end   error // what the source returns once steps is closed

	done   chan struct{} // closed once result and err are set
	result ops.Imported
	err    error
}

var errAbandoned = errors.New("the import was abandoned")

// startEdits makes the workspace if there is none. The caller must call finish.
func startEdits(ctx context.Context, s *volume.Store, workspace string) *editStream {
	e := &editStream{steps: make(chan ops.ImportStep), done: make(chan struct{})}
	go func() {
		defer close(e.done)
		e.result, e.err = control.Import(ctx, s, workspace, e.next)
	}()
	return e
}

// next is the import's ops.ImportSource.
func (e *editStream) next(ctx context.Context) (ops.ImportStep, error) {
	select {
	case step, open := <-e.steps:
		if !open {
			return step, e.end
		}
		return step, nil
	case <-ctx.Done():
		// Not the cause, which could wrap io.EOF and pass for the end of the steps.
		return ops.ImportStep{}, ctx.Err()
	}
}

func (e *editStream) send(step ops.ImportStep) error {
	select {
	case e.steps <- step:
		return nil
	case <-e.done:
		return e.err
	}
}

// stage starts the content of a file, which is dropped unless a PutFile follows it.
func (e *editStream) stage(path string, size int64, mtime time.Time) error {
	return e.send(ops.ImportStep{Stage: &ops.StagedFile{Path: path, Size: size, Mtime: vfs.TimeOf(mtime)}})
}

// data appends to the file last staged. The caller must not change the bytes afterwards.
func (e *editStream) data(bytes []byte) error { return e.send(ops.ImportStep{Data: bytes}) }

func (e *editStream) edit(edit vfs.Edit) error { return e.send(ops.ImportStep{Edit: &edit}) }

// finish makes the edits if failure is nil. Otherwise it drops them, and returns failure.
func (e *editStream) finish(failure error) (ops.Imported, error) {
	e.end = io.EOF
	if failure != nil {
		e.end = errAbandoned
	}
	close(e.steps)
	<-e.done
	if failure != nil {
		return ops.Imported{}, failure
	}
	return e.result, e.err
}
