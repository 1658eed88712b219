package s3io

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
)

// maxLinks is the kernel's own limit.
const maxLinks = 40

func openFile(name string) (io.ReadCloser, int64, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, 0, err
	}
	st, err := f.Stat()
	if err == nil && st.IsDir() {
		err = &fs.PathError{Op: "open", Path: name, Err: syscall.EISDIR}
	}
	if err != nil {
		return nil, 0, errors.Join(err, f.Close())
	}
	if !st.Mode().IsRegular() {
		return f, -1, nil
	}
	return f, st.Size(), nil
}

// fileWriter writes a temporary file that Commit puts in place. For a pipe, a device or an
// inherited descriptor it has none, and writes straight to the destination.
type fileWriter struct {
	ctx  context.Context
	file *os.File
	temp *atomicfile.File
	dir  *os.File // the directory of temp
	err  error    // the first failure, or errFinished
}

// IsStdout reports whether name is one of the usual names of standard output.
func IsStdout(name string) bool {
	return name == Stdio || name == "/dev/stdout" || name == "/dev/fd/1" || name == "/proc/self/fd/1"
}

func createFile(ctx context.Context, name string) (Writer, error) {
	if IsStdout(name) {
		return &fileWriter{ctx: ctx, file: os.Stdout}, nil
	}
	final, inherited, err := followLinks(name)
	if err != nil {
		return nil, fmt.Errorf("create %s: %w", name, err)
	}
	old, err := os.Stat(name)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if inherited || (old != nil && !old.Mode().IsRegular()) {
		flags := os.O_WRONLY
		if old != nil && old.Mode().IsRegular() {
			flags |= os.O_APPEND // whoever opened it has chosen whether to truncate
		}
		f, err := os.OpenFile(name, flags, 0)
		if err != nil {
			return nil, err
		}
		return &fileWriter{ctx: ctx, file: f}, nil
	}

	perm := fs.FileMode(0o666)
	if old != nil {
		perm = old.Mode().Perm() // a private archive stays private
	}
	dir, err := os.OpenFile(filepath.Dir(final), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, fmt.Errorf("create %s: %w", name, errors.Unwrap(err))
	}
	temp, err := atomicfile.BeginAs(int(dir.Fd()), filepath.Base(final), ".wsfs-partial-"+rand.Text(), uint32(perm))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create %s: %w", name, err), dir.Close())
	}
	return &fileWriter{ctx: ctx, file: temp.File, temp: temp, dir: dir}, nil
}

// followLinks returns the path that writing to name would change, which need not exist. It
// also reports whether that path is a process's descriptor, such as /dev/fd/3.
func followLinks(name string) (path string, inherited bool, err error) {
	for range maxLinks {
		dir, base := filepath.Split(name)
		if base == "" {
			return "", false, errors.New("not the name of a file")
		}
		if dir, err = filepath.EvalSymlinks(dir + "."); err != nil {
			return "", false, err
		}
		path = filepath.Join(dir, base)
		if strings.HasPrefix(dir, "/proc/") && filepath.Base(dir) == "fd" {
			return path, true, nil
		}
		if name, err = os.Readlink(path); err != nil {
			return path, false, nil // not a link
		}
		if !filepath.IsAbs(name) {
			name = dir + "/" + name
		}
	}
	return "", false, syscall.ELOOP
}

// Stat describes the file being written, so that an archiver can leave it out.
func (w *fileWriter) Stat() (fs.FileInfo, error) { return w.file.Stat() }

func (w *fileWriter) Write(p []byte) (n int, err error) {
	if w.err == nil {
		w.err = w.ctx.Err()
	}
	if w.err == nil && w.temp == nil {
		n, w.err = Interruptible(w.ctx, w.file).Write(p)
	} else if w.err == nil {
		n, w.err = w.file.Write(p)
	}
	return n, w.err
}

// Interruptible returns a Writer that fails once ctx ends, even while w is blocked, as a
// full pipe is. The abandoned Write may go on reading its bytes, so what w gets after that
// is undefined.
func Interruptible(ctx context.Context, w io.Writer) io.Writer { return interruptible{ctx, w} }

type interruptible struct {
	ctx context.Context
	w   io.Writer
}

func (i interruptible) Write(p []byte) (int, error) {
	if err := i.ctx.Err(); err != nil {
		return 0, err
	}
	var n int
	done := make(chan error, 1)
	go func() {
		var err error
		n, err = i.w.Write(p)
		done <- err
	}()
	select {
	case err := <-done:
		return n, err
	case <-i.ctx.Done():
		return 0, i.ctx.Err()
	}
}

func (w *fileWriter) Commit() error {
	if w.err == nil {
		w.err = w.ctx.Err()
	}
	if w.err == nil && w.temp == nil {
		w.err = w.sync()
	} else if w.err == nil {
		if err := w.temp.CommitDurably(); err != nil {
			w.err = fmt.Errorf("finish %s: %w", filepath.Join(w.dir.Name(), w.file.Name()), err)
		}
	}
	err := w.err
	return errors.Join(err, w.Abort())
}

func (w *fileWriter) sync() error {
	st, err := w.file.Stat()
	if err != nil || (!st.Mode().IsRegular() && st.Mode().Type() != fs.ModeDevice) {
		return err // pipes, sockets and character devices have nothing to flush
	}
	return w.file.Sync()
}

// Abort also releases what a Commit has finished with.
func (w *fileWriter) Abort() error {
	if errors.Is(w.err, errFinished) {
		return nil
	}
	w.err = errFinished
	switch {
	case w.temp != nil:
		w.temp.Discard()
		return w.dir.Close()
	case w.file == os.Stdout:
		return nil
	}
	return w.file.Close()
}
