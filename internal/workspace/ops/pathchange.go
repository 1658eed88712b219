package ops

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// ChangePath changes one path, or nothing. It takes no snapshot. content must have c.Size bytes.
func (w Workspace) ChangePath(ctx context.Context, c vfs.PathChange, content io.Reader) (vfs.Inode, error) {
	b, err := w.newBuilder(ctx)
	if err != nil {
		return vfs.Inode{}, err
	}
	defer b.Close()
	staged, err := b.Stage(c.Path, c.Size, vfs.TimeOf(time.Now()))
	if err == nil {
		err = stageContent(b, content, c.Size)
	}
	var n vfs.Inode
	if err == nil {
		n, err = b.Change(c, staged)
	}
	return n, ExplainPath(c.Path, err)
}

func stageContent(b *vfs.Builder, content io.Reader, size uint64) error {
	buf := make([]byte, volume.ChunkSize)
	for offset := uint64(0); ; {
		n, err := content.Read(buf)
		if end := offset + uint64(n); end > size || errors.Is(err, io.EOF) && end < size {
			return fmt.Errorf("%w: the content does not have %d bytes", volume.ErrInvalid, size)
		} else if n > 0 {
			if err := b.Write(offset, buf[:n]); err != nil {
				return err
			}
			offset = end
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// ExplainPath gives the filesystem's refusal of a path its code and words.
func ExplainPath(name string, err error) error {
	errno, _ := err.(syscall.Errno) //nolint:errorlint // a wrapped one is not the filesystem's
	switch errno {
	case syscall.ENOENT:
		return errcode.Errorf(errcode.NoFile, "%.300q was not found", name)
	case syscall.ENOTDIR:
		return errcode.Errorf(errcode.NoFile, "%.300q was not found: part of the path is not a directory, and symbolic links are not followed", name)
	case syscall.EEXIST:
		return errcode.Errorf(errcode.FileExists, "%.300q exists", name)
	case syscall.EISDIR:
		return errcode.Errorf(errcode.IsDirectory, "%.300q is a directory", name)
	case syscall.EPERM:
		return errcode.Errorf(errcode.Invalid, "%.300q: the root cannot be removed or given away, and a symbolic link has no mode", name)
	case syscall.ENAMETOOLONG, syscall.EINVAL, syscall.EFBIG:
		return errcode.Errorf(errcode.Invalid, "%.300q: %v", name, err)
	case syscall.ENOSPC:
		return fmt.Errorf("%.300q does not fit the workspace's quota: %w", name, err)
	}
	return err
}
