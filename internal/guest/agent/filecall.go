package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"

	"wsfs/internal/guest/agent/fileworker"
	"wsfs/internal/guest/agent/pipes"
	"wsfs/internal/guest/proto"
)

// callFile refuses every call named "file.*": file operations are pipe tasks, not calls.
func (a *agent) callFile(op proto.Op, _ json.RawMessage, _ []byte) (result any, out []byte, err error) {
	return nil, nil, proto.UnknownCall(string(op))
}

// fileTask returns the task for a pipe that runs a file call, or nil for any other name.
func (a *agent) fileTask(name proto.Task) pipes.Task {
	if name != proto.TaskFile {
		return nil
	}
	return a.runFileCall
}

func (a *agent) runFileCall(ctx context.Context, args json.RawMessage, stream io.ReadWriter) (any, error) {
	var r fileworker.Request
	if err := json.Unmarshal(args, &r.FileCall); err != nil {
		return nil, err
	}
	user, err := lookupUser(r.User)
	if err != nil {
		return nil, err
	}
	r.As = fileworker.User{UID: user.Uid, GID: user.Gid, Groups: user.Groups}
	if r.Op.AsRoot() {
		r.Path, r.Name = []byte(proto.FromHome(user.home, string(r.Path))), []byte(proto.FromHome(user.home, string(r.Name)))
		if r.Op != proto.RootRead && r.Op != proto.RootWrite && r.Op != proto.RootRemove {
			r.Names = readNames()
		}
	} else if r.Op == proto.FileLocate {
		m := a.mounts.on(r.Stream)
		if m == nil || r.ToWrite && jobsUseFanotify() {
			return proto.Location{}, nil
		}
		r.Device = m.dev
	}
	w, err := a.assignWorker(ctx, r)
	if err != nil {
		return nil, err
	}
	if r.Op.HasInput() {
		go func() { // ends when the pipe is closed, at the latest
			// The worker sees the end of the stream only if the whole input arrived.
			input := fileworker.StreamWriter{Writer: w.requests}
			if _, err := io.Copy(input, fileworker.Chunked{Reader: stream}); err == nil {
				_ = input.End() // if the worker has gone, its outcome says so
			}
		}()
	}

	ended := make(chan struct{})
	keep := context.AfterFunc(ctx, func() { a.abortWorker(w, r.Op, ended) })
	outcome, err := w.finish(stream)
	close(ended)
	if keep() && err == nil && !outcome.Last {
		a.workers.put(w)
	} else {
		w.end()
	}
	switch {
	case ctx.Err() != nil:
		return nil, pipes.ErrAbandoned
	case err != nil:
		return nil, fmt.Errorf("the file call's process died with status %#x; the guest may be out of memory, or stopping", <-w.exit)
	case outcome.Error != nil:
		return nil, outcome.Error
	}
	return outcome.Body, nil
}

// jobsUseFanotify reports whether a job may be waiting for the changes of a whole mount. A copy on the
// host raises events only in the directories that are watched.
func jobsUseFanotify() bool {
	return slices.ContainsFunc(jobDescriptors(), func(descriptor string) bool {
		kind, _ := os.Readlink(descriptor) // a descriptor that was closed watches nothing
		return kind == "anon_inode:[fanotify]"
	})
}
