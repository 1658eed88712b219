package tarutil

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
)

// copyLimits sets no limit on bytes: the disk is the limit.
var copyLimits = Limits{Bytes: 1 << 62}

// Pack is the reading half of cp -R. It writes an uncompressed archive of the file or tree at path,
// under the name as. That name is a single component, or "." to archive only a directory's
// contents. A symlink at path is followed only if path ends in "/" or "/.". Files beneath path that
// cannot be read are listed in Summary.LeftOut.
func Pack(ctx context.Context, dst io.Writer, path, as string) (Summary, error) {
	if clean, err := cleanName(as, 0); err != nil || clean != as || strings.Contains(as, "/") {
		return Summary{}, fmt.Errorf("%s is not the name of a file: %w", quote(as), unix.EINVAL)
	}
	if as == "." {
		path += "/."
	}
	if _, err := os.Lstat(path); err != nil {
		return Summary{}, err
	}
	w, err := NewWriter(dst, WriteOptions{Compression: Plain, KeepUnfinished: true, Limits: copyLimits})
	if err != nil {
		return Summary{}, err
	}
	a := &archiver{ctx: ctx, w: w, buf: make([]byte, 256<<10), mustRead: as}
	if err := a.visit(unix.AT_FDCWD, path, as, false); err != nil {
		return Summary{}, err
	}
	return w.Close()
}

// Unpack is the writing half of cp -R. It adds an archive's members to dir one by one, and follows
// no symlink beneath dir. Unless only is ".", every member must be named only or lie beneath it.
//
// Modes, times, links and "user." extended attributes are kept. Every file belongs to the caller
// and has no set-ID bit, and dir itself keeps its mode. A member that cannot be created at its path
// is listed in Summary.LeftOut. After an error the earlier members remain, and no file is left
// partly written.
func Unpack(ctx context.Context, src io.Reader, dir, only string) (Summary, error) {
	root, err := openAt(unix.AT_FDCWD, dir+"/.", unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return Summary{}, &os.PathError{Op: "open", Path: dir, Err: err}
	}
	defer closeFD(root)
	r, err := NewReader(ctx, src, ReadOptions{Limits: copyLimits})
	if err != nil {
		return Summary{}, err
	}
	defer r.Close()
	u := &unpacker{r: r, dirs: []enteredDir{{path: ".", fd: root}}, links: cursor{root: root}, leftOut: map[pathKey]bool{}}
	defer u.links.close()
	err = u.addAll(only)
	u.leaveFor(".")
	if err != nil {
		return Summary{}, err
	}
	return r.Summary(), nil
}

type unpacker struct {
	r       *Reader
	dirs    []enteredDir // the root, and each directory from there down to the last member
	links   cursor
	leftOut map[pathKey]bool // members that were left out
}

type enteredDir struct {
	path  string
	fd    int
	entry *Entry // applied when leaving the directory; nil if the archive has no member for it
}

func within(path, dir string) bool {
	return dir == "." || path == dir || strings.HasPrefix(path, dir+"/")
}

func (u *unpacker) addAll(only string) error {
	for {
		e, err := u.r.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case e.Path == ".":
			continue
		case !within(e.Path, only):
			return refuse(e.Path, "it lies outside %s, which was asked for", quote(only))
		}
		if parent, _ := splitPath(e.Path); u.leftOut[keyOf(parent)] {
			u.leftOut[keyOf(e.Path)] = true
			u.r.summary.LeftOut.count(e.Size)
			continue
		}
		switch err := u.add(e); {
		case u.r.err != nil:
			return u.r.err
		case err == nil:
		case e.Path != only && slices.ContainsFunc(memberErrors, func(refusal error) bool { return errors.Is(err, refusal) }):
			u.leftOut[keyOf(e.Path)] = true
			u.r.summary.LeftOut.add(e.Path, e.Size, err.Error())
		default:
			return fmt.Errorf("write %s: %w", quote(e.Path), err)
		}
	}
}

var (
	errSpecialInTheWay = errors.New("a device, socket or FIFO has that name")
	errLinkLeftOut     = errors.New("it is a hard link to a file that was left out")

	// memberErrors affect only one member, so unpacking continues after them.
	memberErrors = []error{
		errSpecialInTheWay, errLinkLeftOut, unix.EACCES, unix.EPERM, unix.EROFS, unix.EISDIR, unix.ENOTDIR, unix.ELOOP,
		unix.EBUSY, unix.EXDEV, unix.EMLINK, unix.EILSEQ, unix.EINVAL, unix.ENAMETOOLONG, unix.ENOTSUP,
	}
)

// leaveFor sets the attributes of the open directories that are not ancestors of path, and closes
// them.
func (u *unpacker) leaveFor(path string) {
	for d := u.dirs[len(u.dirs)-1]; !within(path, d.path); d = u.dirs[len(u.dirs)-1] {
		if d.entry != nil {
			n := node{fd: d.fd}
			u.setXattrs(n, d.entry)
			st, err := n.stat()
			if err == nil { // keep an inherited set-group-ID bit
				err = n.chmod(d.entry.Mode&^(unix.S_ISUID|unix.S_ISGID) | st.Mode&unix.S_ISGID)
			}
			if err == nil {
				err = n.setModTime(d.entry.ModTime)
			}
			if err != nil {
				u.r.summary.Changed.add(d.path, 0, "its mode and time were not set: "+err.Error())
			}
		}
		closeFD(d.fd)
		u.dirs = u.dirs[:len(u.dirs)-1]
	}
}

// enter opens a directory, and makes it with mode if it is missing.
func (u *unpacker) enter(path string, mode uint32) (*enteredDir, error) {
	u.leaveFor(path)
	if last := &u.dirs[len(u.dirs)-1]; last.path == path {
		return last, nil
	}
	above, name := splitPath(path)
	parent, err := u.enter(above, 0o777)
	if err != nil {
		return nil, err
	}
	fd, err := openDirAt(parent.fd, name)
	if errors.Is(err, unix.ENOENT) {
		if err = retry(func() error { return unix.Mkdirat(parent.fd, name, mode) }); err == nil || errors.Is(err, unix.EEXIST) {
			fd, err = openDirAt(parent.fd, name)
		}
	}
	if err != nil {
		return nil, err
	}
	u.dirs = append(u.dirs, enteredDir{path: path, fd: fd})
	return &u.dirs[len(u.dirs)-1], nil
}

func (u *unpacker) add(e *Entry) error {
	if e.Type == Dir {
		d, err := u.enter(e.Path, 0o700)
		if err != nil {
			return err
		}
		d.entry = e
		if st, err := (node{fd: d.fd}).stat(); err == nil && st.Mode&0o700 != 0o700 {
			_ = node{fd: d.fd}.chmod(st.Mode | 0o700) // if this fails, its members are left out
		}
		return nil
	}
	above, name := splitPath(e.Path)
	parent, err := u.enter(above, 0o777)
	if err != nil {
		return err
	}
	n := node{parent.fd, name}
	if st, err := n.stat(); err == nil {
		if old, _ := entryOf(e.Path, &st); old.Type == Dir {
			return unix.EISDIR
		} else if old.Type != File && old.Type != Symlink && old.Type != e.Type {
			return errSpecialInTheWay
		}
	}
	if e.Mode&(unix.S_ISUID|unix.S_ISGID) != 0 && e.Type != HardLink {
		e.Mode &^= unix.S_ISUID | unix.S_ISGID
		u.r.summary.Changed.add(e.Path, 0, "its set-ID bits were cleared")
	}
	if e.Type == File {
		return u.addFile(n, e)
	}
	return u.addOther(n, e)
}

func (u *unpacker) addFile(n node, e *Entry) error {
	temp, err := atomicfile.Begin(n.fd, n.name)
	if err != nil {
		return err
	}
	defer temp.Discard()
	if err := writeRuns(int(temp.Fd()), e.Size, u.r); err != nil {
		return err
	}
	u.setXattrs(node{fd: int(temp.Fd())}, e)
	return temp.Commit(e.Mode, e.ModTime)
}

func (u *unpacker) addOther(n node, e *Entry) error {
	if e.Type == HardLink && u.leftOut[keyOf(e.Link)] {
		return errLinkLeftOut
	}
	temp := node{n.fd, atomicfile.TempName("")}
	if _, err := create(temp, e, &u.links); err != nil {
		return fmt.Errorf("make a %s: %w", e.Type, err)
	}
	// Renaming does nothing if both names are links to the same file, so remove the temporary name
	// in any case.
	defer func() { _ = unix.Unlinkat(temp.fd, temp.name, 0) }()
	if e.Type == FIFO {
		if err := temp.chmod(e.Mode); err != nil {
			return err
		}
	}
	if e.Type != HardLink {
		if err := temp.setModTime(e.ModTime); err != nil {
			return err
		}
	}
	return retry(func() error { return unix.Renameat(temp.fd, temp.name, n.fd, n.name) })
}

// setXattrs sets only "user." attributes, and reports the rest, such as capabilities and ACLs,
// which grant rights. An SELinux label depends on the destination, so it is dropped without a
// report.
func (u *unpacker) setXattrs(n node, e *Entry) {
	for _, name := range slices.Sorted(maps.Keys(e.Xattrs)) {
		if name != "security.selinux" && (!strings.HasPrefix(name, "user.") || n.setXattr(name, e.Xattrs[name]) != nil) {
			u.r.summary.Changed.add(e.Path, 0, "extended attribute "+quote(name)+" was not set")
		}
	}
}
