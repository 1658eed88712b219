package tarutil

import (
	"cmp"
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
	if err := checkPackName(as); err != nil {
		return Summary{}, err
	}
	if as == "." {
		path += "/."
	}
	if _, err := os.Lstat(path); err != nil {
		return Summary{}, err
	}
	return PackFrom(ctx, dst, diskSource{unix.AT_FDCWD, make([]byte, maxXattrValue)}, path, as)
}

// PackFrom is Pack for the file or tree that has a name in dir.
func PackFrom(ctx context.Context, dst io.Writer, dir Source, name, as string) (Summary, error) {
	if err := checkPackName(as); err != nil {
		return Summary{}, err
	}
	w, err := NewWriter(dst, WriteOptions{Compression: Plain, KeepUnfinished: true, NoWhiteouts: true, Limits: copyLimits})
	if err != nil {
		return Summary{}, err
	}
	a := &archiver{ctx: ctx, w: w, buf: make([]byte, 256<<10), mustRead: as}
	if err := a.visit(dir, name, as, false); err != nil {
		return Summary{}, err
	}
	return w.Close()
}

func checkPackName(as string) error {
	if clean, err := cleanName(as, 0); err != nil || clean != as || strings.Contains(as, "/") {
		return fmt.Errorf("%s is not the name of a file: %w", quote(as), unix.EINVAL)
	}
	return nil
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
	target := &diskTarget{fd: root}
	u, err := NewUnpacker(ctx, src, target, only)
	if err != nil {
		return Summary{}, err
	}
	defer u.Close()
	target.data = u.r
	for err == nil {
		var e *Entry
		if e, err = u.Next(); err == nil {
			err = u.Add(e)
		}
	}
	summary := u.Finish()
	if err = cmp.Or(u.r.err, err); !errors.Is(err, io.EOF) { // Add may have failed to read a file's data
		return Summary{}, err
	}
	return summary, nil
}

// Unpacker is Unpack in steps, for any Target. The caller passes each entry from Next to Add, in
// order, and then calls Finish, even after an error. Only Add and Finish use the Target. So a
// caller that keeps the files' data may read many entries before it adds them.
type Unpacker struct {
	r       *Reader
	only    string
	dirs    []enteredDir     // the root, and each directory from there down to the last member
	leftOut map[pathKey]bool // members that were left out
}

type enteredDir struct {
	path string
	Target
	entry *Entry // applied when leaving the directory; nil if the archive has no member for it
}

func within(path, dir string) bool {
	return dir == "." || path == dir || strings.HasPrefix(path, dir+"/")
}

// NewUnpacker starts to read src, as NewReader does. The caller must call Close.
func NewUnpacker(ctx context.Context, src io.Reader, root Target, only string) (*Unpacker, error) {
	r, err := NewReader(ctx, src, ReadOptions{Limits: copyLimits})
	if err != nil {
		return nil, err
	}
	return &Unpacker{r: r, only: only, dirs: []enteredDir{{path: ".", Target: root}}, leftOut: map[pathKey]bool{}}, nil
}

// Close is [Reader.Close].
func (u *Unpacker) Close() { u.r.Close() }

// Next is [Reader.Next], without the root.
func (u *Unpacker) Next() (*Entry, error) {
	for {
		e, err := u.r.Next()
		switch {
		case err != nil:
			return nil, err
		case e.Path == ".":
		case !within(e.Path, u.only):
			return nil, refuse(e.Path, "it lies outside %s, which was asked for", quote(u.only))
		default:
			return e, nil
		}
	}
}

// ReadRun is [Reader.ReadRun].
func (u *Unpacker) ReadRun() (offset int64, data []byte, err error) { return u.r.ReadRun() }

// Add puts an entry into the Target, or notes that it was left out. An error ends the unpacking.
func (u *Unpacker) Add(e *Entry) error {
	if parent, _ := splitPath(e.Path); u.leftOut[keyOf(parent)] {
		u.leftOut[keyOf(e.Path)] = true
		u.r.summary.LeftOut.count(e.Size)
		return nil
	}
	switch err := u.add(e); {
	case err == nil:
	case e.Path != u.only && slices.ContainsFunc(memberErrors, func(refusal error) bool { return errors.Is(err, refusal) }):
		u.leftOut[keyOf(e.Path)] = true
		u.r.summary.LeftOut.add(e.Path, e.Size, err.Error())
	default:
		return fmt.Errorf("write %s: %w", quote(e.Path), err)
	}
	return nil
}

// Finish sets the attributes of the last directories.
func (u *Unpacker) Finish() Summary {
	u.leaveFor(".")
	return u.r.Summary()
}

var (
	errSpecialInTheWay = errors.New("a device, socket or FIFO has that name")
	errWhiteout        = errors.New("a whiteout cannot be copied")
	errLinkLeftOut     = errors.New("it is a hard link to a file that was left out")

	// memberErrors affect only one member, so unpacking continues after them.
	memberErrors = []error{
		errSpecialInTheWay, errWhiteout, errLinkLeftOut, unix.EACCES, unix.EPERM, unix.EROFS, unix.EISDIR, unix.ENOTDIR, unix.ELOOP,
		unix.EBUSY, unix.EXDEV, unix.EMLINK, unix.EILSEQ, unix.EINVAL, unix.ENAMETOOLONG, unix.ENOTSUP,
	}
)

// leaveFor sets the attributes of the open directories that are not ancestors of path, and closes
// them.
func (u *Unpacker) leaveFor(path string) {
	for d := u.dirs[len(u.dirs)-1]; !within(path, d.path); d = u.dirs[len(u.dirs)-1] {
		if d.entry != nil {
			u.setXattrs(d.SetXattr, d.entry)
			st, err := d.Stat("")
			if err == nil { // keep an inherited set-group-ID bit
				err = d.Chmod("", d.entry.Mode&^(unix.S_ISUID|unix.S_ISGID)|st.Mode&unix.S_ISGID)
			}
			if err == nil {
				err = d.SetModTime("", d.entry.ModTime)
			}
			if err != nil {
				u.r.summary.Changed.add(d.path, 0, "its mode and time were not set: "+err.Error())
			}
		}
		d.Close()
		u.dirs = u.dirs[:len(u.dirs)-1]
	}
}

// enter opens a directory, and makes it with mode if it is missing.
func (u *Unpacker) enter(path string, mode uint32) (*enteredDir, error) {
	u.leaveFor(path)
	if last := &u.dirs[len(u.dirs)-1]; last.path == path {
		return last, nil
	}
	above, name := splitPath(path)
	parent, err := u.enter(above, 0o777)
	if err != nil {
		return nil, err
	}
	dir, err := parent.OpenDir(name)
	if errors.Is(err, unix.ENOENT) {
		if err = parent.Mkdir(name, mode); err == nil || errors.Is(err, unix.EEXIST) {
			dir, err = parent.OpenDir(name)
		}
	}
	if err != nil {
		return nil, err
	}
	u.dirs = append(u.dirs, enteredDir{path: path, Target: dir})
	return &u.dirs[len(u.dirs)-1], nil
}

func (u *Unpacker) add(e *Entry) error {
	if e.Type == Dir {
		d, err := u.enter(e.Path, e.Mode&0o755|0o700)
		if err != nil {
			return err
		}
		d.entry = e
		if st, err := d.Stat(""); err == nil && st.Mode&0o700 != 0o700 {
			_ = d.Chmod("", st.Mode|0o700) // if this fails, its members are left out
		}
		return nil
	}
	above, name := splitPath(e.Path)
	parent, err := u.enter(above, 0o777)
	if err != nil {
		return err
	}
	if st, err := parent.Stat(name); err == nil {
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
		return u.addFile(parent.Target, name, e)
	}
	return u.addOther(parent.Target, name, e)
}

func (u *Unpacker) addFile(dir Target, name string, e *Entry) error {
	file, err := dir.Create(name, e)
	if err != nil {
		return err
	}
	defer file.Discard()
	u.setXattrs(file.SetXattr, e)
	return file.Commit(e.Mode, e.ModTime)
}

func (u *Unpacker) addOther(dir Target, name string, e *Entry) (err error) {
	temp := atomicfile.TempName()
	switch {
	case e.Type == Symlink:
		err = dir.Symlink(temp, e.Link)
	case e.Type == FIFO:
		err = dir.Mkfifo(temp)
	case e.Type == Whiteout:
		return errWhiteout
	case u.leftOut[keyOf(e.Link)]:
		return errLinkLeftOut
	default:
		err = link(dir, temp, u.dirs[0].Target, e.Link)
	}
	if err != nil {
		return fmt.Errorf("make a %s: %w", e.Type, err)
	}
	// Renaming does nothing if both names are links to the same file, so remove the temporary name
	// in any case.
	defer func() { _ = dir.Remove(temp) }()
	if e.Type == FIFO {
		if err := dir.Chmod(temp, e.Mode); err != nil {
			return err
		}
	}
	if e.Type != HardLink {
		if err := dir.SetModTime(temp, e.ModTime); err != nil {
			return err
		}
	}
	return dir.Rename(temp, name)
}

// link gives the file at a path beneath from a name in dir.
func link(dir Target, name string, from Target, path string) error {
	first, rest, deeper := strings.Cut(path, "/")
	if !deeper {
		return dir.Link(name, from, path)
	}
	next, err := from.OpenDir(first)
	if err != nil {
		return err
	}
	defer next.Close()
	return link(dir, name, next, rest)
}

// setXattrs sets only "user." attributes, and reports the rest, such as capabilities and ACLs,
// which grant rights. An SELinux label depends on the destination, so it is dropped without a
// report.
func (u *Unpacker) setXattrs(set func(name, value string) error, e *Entry) {
	for _, name := range slices.Sorted(maps.Keys(e.Xattrs)) {
		if name != "security.selinux" && (!strings.HasPrefix(name, "user.") || set(name, e.Xattrs[name]) != nil) {
			u.r.summary.Changed.add(e.Path, 0, "extended attribute "+quote(name)+" was not set")
		}
	}
}
