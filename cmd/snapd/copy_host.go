package main

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"wsfs/client"
	"wsfs/internal/base/atomicfile"
	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/s3io"
	"wsfs/tarutil"
)

// hostFiles is the host's side of cp. It supports only the options that cp uses.
type hostFiles struct{}

var hostTypes = map[fs.FileMode]client.FileType{
	0: client.TypeFile, fs.ModeDir: client.TypeDirectory, fs.ModeSymlink: client.TypeSymlink,
	fs.ModeNamedPipe: client.TypeFIFO, fs.ModeSocket: client.TypeSocket,
	fs.ModeDevice: client.TypeDevice, fs.ModeDevice | fs.ModeCharDevice: client.TypeDevice,
}

func (hostFiles) Stat(_ context.Context, name string, opts client.StatOptions) (client.FileInfo, error) {
	stat := os.Stat
	if opts.NoFollow {
		stat = os.Lstat
	}
	found, err := stat(name)
	if errors.Is(err, fs.ErrNotExist) && opts.MissingOK {
		return client.FileInfo{Type: client.TypeMissing}, nil
	} else if err != nil {
		return client.FileInfo{}, err
	}
	info := client.FileInfo{Type: hostTypes[found.Mode().Type()], Size: found.Size(), ModTime: found.ModTime()}
	info.Mode = found.Sys().(*syscall.Stat_t).Mode & 0o7777
	if info.Path, err = filepath.EvalSymlinks(name); err != nil {
		info.Path = name // the target may have no path, as with a pipe
	}
	return info, nil
}

func (hostFiles) Read(_ context.Context, name string, dst io.Writer, _ client.FileRange) (err error) {
	src := os.Stdin
	if name != s3io.Stdio {
		if src, err = os.Open(name); err != nil {
			return err
		}
		defer src.Close()
	}
	_, err = io.Copy(dst, src)
	return err
}

// Write refuses to follow a symlink, because an earlier copy from the guest may have created it.
// The exceptions are /dev/stdout, /dev/stderr and /dev/fd/N.
func (hostFiles) Write(_ context.Context, name string, src io.Reader, opts client.WriteFileOptions) (info client.FileInfo, err error) {
	if name == s3io.Stdio {
		info.Size, err = io.Copy(os.Stdout, src)
		return info, err
	}
	switch old, err := os.Lstat(name); {
	case err != nil || old.Mode().IsRegular():
	case old.IsDir():
		return info, errcode.Errorf(errcode.IsDirectory, "a file cannot be copied over the directory %q", name)
	case old.Mode().Type() == fs.ModeSymlink && !isDescriptor(name):
		return info, errcode.Errorf(errcode.FileExists, "%q is a symlink, and cp does not write a sandbox's files through one; name its target, or remove it", name)
	default:
		return writeSpecial(name, src)
	}
	above, base := path.Split(name)
	dir, err := os.OpenFile(above+".", unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return info, err
	}
	defer dir.Close()
	temp, err := atomicfile.Begin(int(dir.Fd()), base)
	if err != nil {
		return info, &fs.PathError{Op: "write", Path: name, Err: err}
	}
	defer temp.Discard()
	if info.Size, err = io.Copy(temp, src); err != nil {
		return info, err
	}
	if err := temp.Commit(*opts.Mode, opts.ModTime); err != nil {
		return info, &fs.PathError{Op: "write", Path: name, Err: err}
	}
	return info, nil
}

func isDescriptor(name string) bool {
	name = path.Clean(name)
	return name == "/dev/stdout" || name == "/dev/stderr" || strings.HasPrefix(name, "/dev/fd/")
}

func writeSpecial(name string, src io.Reader) (info client.FileInfo, err error) {
	dst, err := os.OpenFile(name, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return info, err
	}
	info.Size, err = io.Copy(dst, src)
	return info, errors.Join(err, dst.Close())
}

func (hostFiles) Mkdir(_ context.Context, name string, _ client.MkdirOptions) error {
	return os.MkdirAll(name, 0o777)
}

func (hostFiles) Pack(ctx context.Context, dst io.Writer, name, as string) (tarutil.Summary, error) {
	return tarutil.Pack(ctx, dst, name, as)
}

func (hostFiles) Unpack(ctx context.Context, src io.Reader, dir, only string) (tarutil.Summary, error) {
	return tarutil.Unpack(ctx, src, dir, only)
}
