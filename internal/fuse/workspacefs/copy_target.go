package workspacefs

import (
	"errors"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// target implements tarutil.Target. It notes each change for the kernel before it makes it.
type target struct {
	handle
	unpacking *unpacking
}

func (t target) OpenDir(name string) (tarutil.Target, error) {
	dir, err := t.openDir(name)
	return target{dir, t.unpacking}, err
}

// edit runs a step that changes what a name in the directory leads to.
func (t target) edit(name string, change func(dir *vfs.Inode) error) error {
	return t.on("", func(dir *vfs.Inode) error {
		if err := t.access(dir, unix.W_OK|unix.X_OK); err != nil {
			return err
		}
		if err := t.unpacking.rememberName(vfs.Link{Dir: dir.Ino, Name: name}); err != nil {
			return err
		}
		takeBack := t.noteEdit(dir.Ino, name)
		err := change(dir)
		if _, refused := err.(syscall.Errno); refused { //nolint:errorlint // a wrapped one is not the filesystem's
			takeBack()
		}
		return err
	})
}

func (t target) make(name string, spec vfs.Inode) error {
	return t.edit(name, func(dir *vfs.Inode) error {
		spec.Owner = t.stored()
		_, err := t.restricted.CreateMasked(t.ctx, dir.Ino, name, spec, t.user.Umask)
		return err
	})
}

func (t target) Mkdir(name string, mode uint32) error {
	return t.make(name, vfs.Inode{Mode: syscall.S_IFDIR | mode})
}

func (t target) Mkfifo(name string) error {
	return t.make(name, vfs.Inode{Mode: syscall.S_IFIFO | 0o600})
}

func (t target) Symlink(name, to string) error {
	return t.make(name, vfs.Inode{Mode: syscall.S_IFLNK, Target: to})
}

func (t target) Link(name string, from tarutil.Target, old string) error {
	return t.edit(name, func(dir *vfs.Inode) error {
		n, err := from.(target).find(old)
		if err != nil {
			return err
		} else if !t.owns(&n) { // a job has replaced the member
			return syscall.EPERM
		}
		t.noteEdit(n.Ino, "")
		_, err = t.restricted.Link(t.ctx, n.Ino, dir.Ino, name)
		return err
	})
}

// Rename is for a name that this user has just made.
func (t target) Rename(old, name string) error {
	return t.edit(name, func(dir *vfs.Inode) error {
		switch replaced, err := t.find(name); {
		case err == error(syscall.ENOENT): //nolint:errorlint // a wrapped one is a failure
		case err != nil:
			return err
		case dir.Mode&syscall.S_ISVTX != 0 && !t.owns(dir) && !t.owns(&replaced):
			return syscall.EPERM
		default:
			t.noteEdit(replaced.Ino, "")
		}
		unlinked, err := t.restricted.Rename(t.ctx, dir.Ino, old, dir.Ino, name, 0)
		if err == nil && unlinked != 0 {
			t.release(unlinked)
			t.unpacking.replaced = append(t.unpacking.replaced, unlinked)
		}
		return err
	})
}

// Remove is for a name that this user has just made.
func (t target) Remove(name string) error {
	return t.edit(name, func(dir *vfs.Inode) error {
		unlinked, err := t.restricted.Remove(t.ctx, dir.Ino, name, false)
		if err == nil {
			t.release(unlinked)
		}
		return err
	})
}

func (t target) Chmod(name string, mode uint32) error {
	return t.setAttr(name, vfs.SetPerm, vfs.Inode{Mode: mode})
}

func (t target) SetModTime(name string, when time.Time) error {
	return t.setAttr(name, vfs.SetMtime, vfs.Inode{Mtime: vfs.TimeOf(when)})
}

func (t target) setAttr(name string, fields vfs.Field, to vfs.Inode) error {
	return t.on(name, func(n *vfs.Inode) error {
		if !t.owns(n) {
			return syscall.EPERM
		} else if !t.inGroupOf(n) {
			to.Mode &^= syscall.S_ISGID
		}
		t.noteEdit(n.Ino, "")
		_, err := t.restricted.SetAttr(t.ctx, n.Ino, fields, to)
		return err
	})
}

func (t target) SetXattr(attribute, value string) error {
	return t.on("", func(dir *vfs.Inode) error {
		if dir.Mode&syscall.S_ISVTX != 0 && !t.owns(dir) {
			return syscall.EPERM
		}
		t.noteEdit(dir.Ino, "")
		return t.setXattr(dir, attribute, value)
	})
}

// setXattr sets an attribute of the namespace "user". It is called within a step.
func (c *copier) setXattr(n *vfs.Inode, attribute, value string) error {
	if name, ok := strings.CutPrefix(attribute, "user."); !ok || name == "" {
		return syscall.EINVAL
	} else if err := c.access(n, unix.W_OK); err != nil {
		return err
	}
	return c.restricted.SetXattr(c.ctx, n.Ino, attribute, value, 0)
}

// Create fails as it would have if the data had only now been written.
func (t target) Create(name string, e *tarutil.Entry) (tarutil.NewFile, error) {
	f, rules := t.unpacking.files[e], t.opts.Rules
	f.dir, f.name = t, name
	err := t.on("", func(dir *vfs.Inode) error {
		if err := t.access(dir, unix.W_OK|unix.X_OK); err != nil || rules == nil || len(rules.ReadOnly) == 0 {
			return err
		}
		probe, err := t.restricted.CreateUnnamed(t.ctx, dir.Ino, 0, 0, t.stored())
		if err == nil {
			t.release(probe.Ino)
		} else if err == error(syscall.ENOSPC) { //nolint:errorlint // the file itself has its inode
			return nil
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if errors.Is(f.err, syscall.ENOSPC) && rules != nil {
		rules.Refused(vfs.Refusal{})
	}
	return f, f.err
}
