package ops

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

	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// ImportSource returns the next step of an import, or io.EOF after the last. Any other
// error abandons the import. It must return once ctx has ended.
//
// The source fetches the objects, so the workspace's holder needs no keys for them.
type ImportSource func(ctx context.Context) (ImportStep, error)

// ImportStep has one of its fields set.
type ImportStep struct {
	Stage *StagedFile // starts a file's content, which is dropped unless a PutFile follows
	Data  []byte      // is appended to the file last staged
	Edit  *vfs.Edit   // if it is a PutFile, it puts the file last staged
}

// StagedFile describes the content that the next Data steps bring.
type StagedFile struct {
	Path  string
	Size  int64
	Mtime vfs.Time
}

// Imported is the result of Import.
type Imported struct {
	Created bool   // Workspace.Created
	Kept    string // the snapshot of what was replaced, if one was taken
	// Overwritten has the paths that programs changed during the import. Those
	// changes survive only in the snapshot Kept.
	Overwritten tarutil.Report
}

// maxOverwritten bounds the paths that Imported.Overwritten names.
const maxOverwritten = 100

// Import makes all the edits of a source in one change, or none of them.
func (w Workspace) Import(ctx context.Context, next ImportSource) (Imported, error) {
	// The edits wait on disk, since there is no bound on their number.
	edits, err := os.CreateTemp(w.FS.Store().Config().StateDir, "import-")
	if err != nil {
		return Imported{}, err
	}
	defer edits.Close()
	if err := os.Remove(edits.Name()); err != nil {
		return Imported{}, err
	}
	b, err := w.newBuilder(ctx)
	if err != nil {
		return Imported{}, err
	}
	defer b.Close()
	if err := stageImport(ctx, b, next, edits); err != nil {
		return Imported{}, explainImport(err)
	}
	if _, err := edits.Seek(0, io.SeekStart); err != nil {
		return Imported{}, err
	}

	undo, kept := w.undoSnapshot("import")
	result := Imported{Created: w.Created, Kept: kept}
	err = b.Apply(undo, readEdits(edits), result.noteOverwritten)
	if errors.Is(err, vfs.ErrUnchanged) {
		return Imported{Created: w.Created}, nil
	}
	return result, explainImport(err)
}

func (r *Imported) noteOverwritten(path string) {
	r.Overwritten.Count++
	if len(r.Overwritten.First) < maxOverwritten {
		r.Overwritten.First = append(r.Overwritten.First, tarutil.Note{Path: path, Reason: "was changed during the import"})
	}
}

// explainImport puts the filesystem's refusal into words.
func explainImport(err error) error {
	if err == syscall.ENOSPC { //nolint:errorlint // a wrapped one is not the filesystem's
		return fmt.Errorf("the objects do not fit the workspace's quota: mount with a larger --quota: %w", err)
	}
	return err
}

// stageImport gives a source's file content to b, and writes its edits to dst.
func stageImport(ctx context.Context, b *vfs.Builder, next ImportSource, dst io.Writer) error {
	out := bufio.NewWriter(dst)
	edits := gob.NewEncoder(out)
	var staged, offset uint64
	for {
		step, err := next(ctx)
		switch {
		case errors.Is(err, io.EOF):
			return out.Flush()
		case err != nil:
			return err
		case step.Stage != nil:
			staged, err = b.Stage(step.Stage.Path, uint64(step.Stage.Size), step.Stage.Mtime)
			offset = 0
		case step.Edit != nil:
			edit := *step.Edit
			edit.Staged = staged
			err = edits.Encode(edit)
		default:
			err = b.Write(offset, step.Data)
			offset += uint64(len(step.Data))
		}
		if err != nil {
			return err
		}
	}
}

// readEdits yields the edits that stageImport wrote.
func readEdits(src io.Reader) iter.Seq2[vfs.Edit, error] {
	return func(yield func(vfs.Edit, error) bool) {
		in := gob.NewDecoder(src)
		for {
			var edit vfs.Edit
			err := in.Decode(&edit)
			if errors.Is(err, io.EOF) || !yield(edit, err) || err != nil {
				return
			}
		}
	}
}
