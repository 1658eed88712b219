package location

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

// fileWriter writes a temporary file that Commit renames to final, or, if final
// is empty, straight to its destination.
type fileWriter struct {
	ctx   context.Context
	file  *os.File
	final string
	err   error // the first failure, or errFinished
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
	temp := filepath.Join(filepath.Dir(final), ".wsfs-partial-"+rand.Text())
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		return nil, fmt.Errorf("create %s: %w", name, errors.Unwrap(err))
	}
	return &fileWriter{ctx: ctx, file: f, final: final}, nil
}

// followLinks returns the path that writing to name would change, which need
// not exist, and whether that is a process's descriptor, such as /dev/fd/3.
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
	if w.err == nil && w.final == "" {
		n, w.err = Interruptible(w.ctx, w.file).Write(p)
	} else if w.err == nil {
		n, w.err = w.file.Write(p)
	}
	return n, w.err
}

// Interruptible returns a Writer that fails once ctx ends, even while w is
// stuck, as a full pipe is. The Write that it abandons may go on reading its
// bytes, so what w gets after that is undefined.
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
	if w.err == nil {
		w.err = w.sync()
	}
	if err := w.err; err != nil {
		return errors.Join(err, w.Abort())
	}
	w.err = errFinished
	err := w.close()
	if w.final == "" {
		return err
	}
	if err == nil {
		err = os.Rename(w.file.Name(), w.final)
	}
	if err != nil {
		return errors.Join(err, os.Remove(w.file.Name()))
	}
	dir, err := os.Open(filepath.Dir(w.final))
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

func (w *fileWriter) sync() error {
	st, err := w.file.Stat()
	if err != nil || (!st.Mode().IsRegular() && st.Mode().Type() != fs.ModeDevice) {
		return err // pipes, sockets and character devices have nothing to flush
	}
	return w.file.Sync()
}

func (w *fileWriter) close() error {
	if w.file == os.Stdout {
		return nil
	}
	return w.file.Close()
}

func (w *fileWriter) Abort() error {
	if errors.Is(w.err, errFinished) {
		return nil
	}
	w.err = errFinished
	if w.final == "" {
		return w.close()
	}
	return errors.Join(w.close(), os.Remove(w.file.Name()))
}
