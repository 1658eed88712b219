package control

import (
	"bufio"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"syscall"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// An import travels as an OpHydrate whose importLabel gives the version of its
// body, which is importSteps in gob. The caller fetches the objects, so the
// holder needs no keys for them.
const (
	importLabel   = "import"
	importVersion = "1"

	// maxUnseen bounds the paths that a Reply names.
	maxUnseen = 100
)

// importStep has one of its parts set.
type importStep struct {
	Stage *stagedFile
	Data  []byte    // follows the earlier data of the file last staged
	Edit  *vfs.Edit // a PutFile is of the file last staged
}

type stagedFile struct {
	Path  string
	Size  int64
	Mtime vfs.Time
}

// Importer sends edits to a workspace, which takes all of them or none. It is
// not safe for concurrent use.
type Importer struct {
	pipe    *io.PipeWriter
	out     *bufio.Writer
	encoder *gob.Encoder

	done  chan struct{} // closed once reply and err are set
	reply Reply
	err   error
}

// StartImport makes the workspace if there is none. The caller must Finish.
func StartImport(ctx context.Context, s *volume.Store, name string) *Importer {
	body, pipe := io.Pipe()
	im := &Importer{pipe: pipe, out: bufio.NewWriterSize(pipe, 256<<10), done: make(chan struct{})}
	im.encoder = gob.NewEncoder(im.out)
	go func() {
		defer close(im.done)
		im.reply, im.err = Call(ctx, s, name, Request{Op: OpHydrate, Labels: map[string]string{importLabel: importVersion}}, body)
		body.CloseWithError(im.err)
	}()
	return im
}

// Stage starts the content of a file. That is dropped unless a PutFile follows it.
func (im *Importer) Stage(path string, size int64, mtime time.Time) error {
	return im.encoder.Encode(importStep{Stage: &stagedFile{path, size, vfs.TimeOf(mtime)}})
}

// Data adds to the file last staged.
func (im *Importer) Data(data []byte) error { return im.encoder.Encode(importStep{Data: data}) }

// Edit adds an edit.
func (im *Importer) Edit(e vfs.Edit) error { return im.encoder.Encode(importStep{Edit: &e}) }

// Finish makes the edits if failure is nil, and otherwise drops them and returns
// that. Reply.Summary.Changed has the paths that programs changed meanwhile and
// that are now only in Reply.Snapshot.
func (im *Importer) Finish(failure error) (Reply, error) {
	if failure == nil {
		failure = im.out.Flush()
	}
	if failure != nil {
		im.pipe.CloseWithError(errCallerGone)
		<-im.done
		return Reply{}, failure
	}
	im.pipe.CloseWithError(io.EOF)
	<-im.done
	return im.reply, im.err
}

func runImport(ctx context.Context, fs *vfs.FS, req Request, body io.Reader) (reply Reply, err error) {
	if req.Labels[importLabel] != importVersion {
		return reply, fmt.Errorf("the import was %w than the process that holds the workspace: restart that", volume.ErrVersion)
	}
	// The edits wait on disk, since there is no bound on their number.
	spool, err := os.CreateTemp(fs.Store().Config().StateDir, "import-")
	if err != nil {
		return reply, err
	}
	defer spool.Close()
	if err := os.Remove(spool.Name()); err != nil {
		return reply, err
	}
	b, err := fs.NewBuilder(ctx)
	if err != nil {
		return reply, err
	}
	defer b.Close()
	b.Veto = func(before, after volume.Root) error {
		return keepSubmounts(ctx, fs.Store(), req.mountpoint, before, after)
	}
	if err = receiveImport(b, body, spool); err == nil {
		_, err = spool.Seek(0, io.SeekStart)
	}
	var keep *volume.Snapshot
	if !req.fresh {
		keep = keeping(importLabel)
		reply.Snapshot = keep.Name
	}
	if err == nil {
		err = b.Apply(keep, decodeAll[vfs.Edit](spool), func(path string) { noteUnseen(&reply, path) })
	}
	if errors.Is(err, vfs.ErrUnchanged) {
		return Reply{}, nil
	} else if err == syscall.ENOSPC { //nolint:errorlint // a wrapped one is not the filesystem's
		err = fmt.Errorf("the objects do not fit the workspace's quota: mount with a larger --quota: %w", err)
	}
	return reply, err
}

func noteUnseen(reply *Reply, path string) {
	changed := &reply.Summary.Changed
	if changed.Count++; len(changed.First) < maxUnseen {
		changed.First = append(changed.First, tarutil.Note{Path: path, Reason: "was changed during the import"})
	}
}

// receiveImport stages the content that a body has, and writes its edits to spool.
func receiveImport(b *vfs.Builder, body io.Reader, spool io.Writer) error {
	out := bufio.NewWriter(spool)
	edits := gob.NewEncoder(out)
	var staged, offset uint64
	for step, err := range decodeAll[importStep](body) {
		switch {
		case err != nil:
		case step.Stage != nil:
			staged, err = b.Stage(step.Stage.Path, uint64(step.Stage.Size), step.Stage.Mtime)
			offset = 0
		case step.Edit != nil:
			step.Edit.Staged = staged
			err = edits.Encode(step.Edit)
		default:
			err = b.Write(offset, step.Data)
			offset += uint64(len(step.Data))
		}
		if err != nil {
			return err
		}
	}
	return out.Flush()
}

func decodeAll[T any](src io.Reader) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for in := gob.NewDecoder(src); ; {
			var value T
			if err := in.Decode(&value); errors.Is(err, io.EOF) || !yield(value, err) || err != nil {
				return
			}
		}
	}
}
