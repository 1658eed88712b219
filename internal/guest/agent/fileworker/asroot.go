package fileworker

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
	"wsfs/internal/guest/proto"
)

// runAsRoot runs the operations of which proto.FileOp.AsRoot is true. Their paths are clean.
func runAsRoot(r Request, in io.Reader, out io.Writer) (any, error) {
	switch name := string(r.Path); r.Op {
	case proto.RootRead:
		return nil, readFile(out, name, r.Offset, r.Length)
	case proto.RootWrite:
		info, err := writeFile(in, r.FileCall)
		return proto.Entry{FileInfo: proto.FileInfo{Path: r.Path}, Resolved: info.Path}, err
	case proto.RootStat:
		e, err := r.Names.Entry(name)
		if isMissing(err) {
			err = unix.ENOENT
		}
		return e, err
	case proto.RootWalk:
		lines := bufio.NewWriterSize(out, proto.PipeChunk) // each chunk costs the guest more than its bytes do
		encoder := json.NewEncoder(lines)
		err := r.Names.walk(name, r.Length, func(e proto.Entry) error { return encoder.Encode(e) })
		return nil, cmp.Or(err, lines.Flush())
	case proto.RootMkdir:
		if info, err := os.Stat(name); err == nil && info.IsDir() {
			return nil, unix.EEXIST
		} else if err := os.MkdirAll(name, 0o777); err != nil {
			return nil, err
		}
		return r.Names.Entry(name)
	case proto.RootMove:
		to := string(r.Name)
		if err := move(name, to); err != nil {
			return nil, err
		}
		e, err := r.Names.Entry(to)
		resolved, _ := resolve(to, false) // it fails only if a job has changed the path since
		e.Resolved = []byte(resolved)
		return e, err
	case proto.RootRemove:
		if err := removeFile(name, true); !isMissing(err) {
			return nil, err
		}
		return nil, nil
	}
	return nil, proto.UnknownCall("file." + string(r.Op))
}

// move is a rename that makes missing parents. Between filesystems, it removes from only once to is complete.
func move(from, to string) error {
	if _, err := os.Lstat(from); err != nil {
		return err
	} else if err := os.MkdirAll(path.Dir(to), 0o777); err != nil {
		return err
	} else if err := unix.Rename(from, to); !errors.Is(err, unix.EXDEV) {
		return err
	}
	resolved, err := resolve(from, false)
	if err != nil {
		return err
	}
	if err := refuseMounts(resolved); err != nil {
		return err
	}
	if above, err := resolve(path.Dir(to), true); err != nil || within(above, resolved) {
		return cmp.Or[error](err, unix.EINVAL)
	}
	temp := path.Join(path.Dir(to), atomicfile.TempName())
	if err = copyTree(from, temp); err == nil {
		err = unix.Rename(temp, to)
	}
	if err != nil {
		_ = os.RemoveAll(temp) // the first error is the useful one
		return err
	}
	return os.RemoveAll(from)
}

// copyTree makes to, with the owners, modes, times and extended attributes that its filesystem can keep.
func copyTree(from, to string) error {
	var st unix.Stat_t
	err := unix.Lstat(from, &st)
	if err != nil {
		return err
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		err = copyFile(from, to)
	case unix.S_IFDIR:
		err = copyDir(from, to)
	case unix.S_IFLNK:
		var target string
		if target, err = os.Readlink(from); err == nil {
			err = os.Symlink(target, to)
		}
	default:
		err = unix.Mknod(to, st.Mode, int(st.Rdev))
	}
	if err != nil {
		return err
	}
	_ = unix.Lchown(to, int(st.Uid), int(st.Gid))
	if kind := st.Mode & unix.S_IFMT; kind == unix.S_IFREG || kind == unix.S_IFDIR {
		dst, err := os.Open(to)
		if err != nil {
			return err
		}
		_ = copyXattrs(int(dst.Fd()), from) // only now, since a change of owner drops a file's capabilities
		_ = dst.Close()
	}
	if st.Mode&unix.S_IFMT != unix.S_IFLNK {
		_ = unix.Chmod(to, st.Mode&0o7777)
	}
	_ = unix.UtimesNanoAt(unix.AT_FDCWD, to, []unix.Timespec{st.Atim, st.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
	return nil
}

func copyFile(from, to string) error {
	dst, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer dst.Close()
	if err := readFile(dst, from, 0, 0); err != nil {
		return err
	}
	return dst.Close()
}

func copyDir(from, to string) error {
	names, err := ReadNames(from)
	if err == nil {
		err = os.Mkdir(to, 0o700)
	}
	for i := 0; i < len(names) && err == nil; i++ {
		err = copyTree(from+"/"+names[i], to+"/"+names[i])
	}
	return err
}
