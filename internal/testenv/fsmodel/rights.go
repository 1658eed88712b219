package fsmodel

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/acl"
)

// CompareRights has several users make the same random calls in directories whose trees are equal,
// and fails if the answers differ. The calls set modes, umasks, owners and ACLs. It needs root.
func CompareRights(seed uint64, steps int, dirs ...string) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with its user, umask and directory
		done <- compareRights(rand.New(rand.NewPCG(seed, 1)), steps, dirs)
	}()
	return <-done
}

func compareRights(r *rand.Rand, steps int, dirs []string) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	var recent []string
	for step := range steps {
		uid, gid, other, umask := pick(r, 0, 1, 1, 2, 3), 1+r.IntN(3), 1+r.IntN(4), pick(r, 0, 0o002, 0o022, 0o077, r.IntN(0o1000))
		text, paths, run := randomRightsCall(r, uid)
		var want string
		for i, dir := range dirs {
			if err := errors.Join(os.Chdir(dir), become(uid, gid, other)); err != nil {
				return err
			}
			unix.Umask(umask)
			got := outcome(run())
			for _, want := range []uint32{unix.R_OK, unix.W_OK, unix.X_OK, unix.R_OK | unix.W_OK} {
				got += " " + outcome(unix.Faccessat2(unix.AT_FDCWD, paths[0], want, unix.AT_EACCESS))
			}
			if err := become(0, 0, 0); err != nil {
				return err
			}
			if got += lookAtRights(paths[0]) + lookAtRights(paths[1]); i == 0 {
				want = got
				recent = append(recent[max(0, len(recent)-shownCalls):], fmt.Sprintf("%d: as %d:%d,%d with umask %o: %s = %s", step, uid, gid, other, umask, text, want))
			} else if got != want {
				return fmt.Errorf("%s answered the last call with %s:\n%s", dir, got, strings.Join(recent, "\n"))
			}
		}
	}
	return nil
}

// become changes whom this thread acts as on files. Only root has capabilities there.
func become(uid, gid, otherGroup int) error {
	return errors.Join(unix.Setgroups([]int{otherGroup}), unix.Setfsgid(gid), unix.Setfsuid(uid))
}

func randomRightsCall(r *rand.Rand, uid int) (text string, paths [2]string, run func() error) {
	for i := range paths {
		paths[i] = pick(r, "", "", "a/", "b/", "a/a/") + pick(r, "a", "b", "c")
	}
	path, mode, kind, list := paths[0], uint32(r.IntN(0o10000)|pick(r, 0, 0o711, 0o777)), pick(r, acl.Access, acl.Default), randomACL(r)
	owner, group := r.IntN(4), r.IntN(5)
	open := func(path string, flags int, use func(fd int) error) error {
		fd, err := unix.Open(path, flags|unix.O_RDWR|unix.O_CLOEXEC, mode)
		if err != nil {
			return err
		}
		return errors.Join(use(fd), unix.Close(fd))
	}
	calls := map[string]func() error{
		"mkdir":   func() error { return unix.Mkdir(path, mode) },
		"mkfifo":  func() error { return unix.Mkfifo(path, mode) },
		"symlink": func() error { return unix.Symlink("none/none", path) },
		"create":  func() error { return open(path, unix.O_CREAT|unix.O_EXCL, func(int) error { return nil }) },
		"tmpfile": func() error {
			return open(paths[1], unix.O_TMPFILE, func(fd int) error {
				return unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", fd), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
			})
		},
		"remove": func() error { return os.Remove(path) },
		"rename": func() error { return unix.Rename(path, paths[1]) },
		"whiteout": func() error {
			return unix.Renameat2(unix.AT_FDCWD, path, unix.AT_FDCWD, paths[1], unix.RENAME_WHITEOUT)
		},
		"chmod":     func() error { return unix.Chmod(path, mode) },
		"chown":     func() error { return unix.Lchown(path, owner, group) },
		"setacl":    func() error { return unix.Lsetxattr(path, kind, []byte(list.Encode()), 0) },
		"removeacl": func() error { return unix.Lremovexattr(path, kind) },
	}
	name := pick(r, "mkdir", "mkdir", "mkdir", "mkfifo", "symlink", "create", "tmpfile", "remove", "remove", "remove", "remove", "remove",
		"rename", "whiteout", "chmod", "chown", "setacl", "setacl", "setacl", "setacl", "setacl", "removeacl")
	if name == "chown" && uid != 0 { // FUSE does not say whether the caller may keep a set-group-ID bit
		name = "chmod"
	}
	return fmt.Sprintf("%s %s %o %d:%d %s %s", name, paths, mode, owner, group, kind, list), paths, calls[name]
}

// randomACL is seldom invalid, and has its IDs in any order.
func randomACL(r *rand.Rand) (list acl.ACL) {
	users, groups, masks := pick(r, 0, 0, 1, 2), pick(r, 0, 0, 1, 2), r.IntN(2)
	if users+groups > 0 {
		masks = min(1, r.IntN(20))
	}
	for i, count := range []int{1, users, 1, groups, masks, 1} {
		for range count {
			list = append(list, acl.Entry{Tag: acl.Owner << i, Perm: uint16(pick(r, 7, r.IntN(8))), ID: uint32(r.IntN(5))})
		}
	}
	return list
}

func lookAtRights(path string) string {
	var st unix.Stat_t
	seen, buf := "; "+describe(&st, unix.Lstat(path, &st)), make([]byte, 256)
	size, err := unix.Llistxattr(path, buf)
	for _, kind := range []string{acl.Access, acl.Default} {
		seen += " " + outcome(err, strings.Contains(string(buf[:max(size, 0)]), kind))
	}
	for _, kind := range []string{acl.Access, acl.Default} {
		size, err := unix.Lgetxattr(path, kind, buf)
		seen += " " + outcome(err, fmt.Sprintf("%x", buf[:max(size, 0)]))
	}
	return seen
}
