package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/sandbox/vmm"
)

const (
	// jailDir is inside the VM's directory, so that the VM's files can be hard-linked into the
	// jail, and removing that directory removes the jail too.
	jailDir = "jail"
	jailID  = "vm"
)

// findJailer returns the jailer whose version matches Firecracker's.
func findJailer(ctx context.Context, opts Options, jailers []string, version string) (string, error) {
	var seen []string
	for _, jailer := range jailers {
		path, err := findProgram(jailer)
		if err != nil {
			return "", fmt.Errorf("find the jailer: %w", err)
		}
		switch own, err := askVersion(ctx, path, "--version"); {
		case err != nil:
			return "", err
		case own != version:
			seen = append(seen, own)
		case opts.UID <= 0 || opts.GID <= 0:
			return "", errors.New("the jailer needs a user and a group other than root; give them with --jailer-user")
		case os.Geteuid() != 0:
			return "", errors.New("the jailer needs root; run snapd as root, or without --jailer")
		default:
			return path, nil
		}
	}
	return "", fmt.Errorf("the jailer is version %s and Firecracker is %s; take both from one release", strings.Join(seen, " or "), version)
}

// home is a Firecracker's working directory: the VM's directory, or a jail inside it. A jailed
// Firecracker is not trusted, so no file is opened by its path in the jail. Files are created
// outside, and hard-linked in.
//
// A jailed Firecracker has its own mount namespace, but stays in the daemon's cgroup and in its
// PID and network namespaces.
type home struct {
	opts Options
	dir  string // the VM's
	root string // of the jail, relative to dir; empty without one
}

// makeHome prepares a VM's directory, and removes what an earlier Firecracker left there.
func makeHome(opts Options, dir string) (home, error) {
	h := home{opts: opts, dir: dir}
	for _, name := range []string{apiSocket, vsockSocket, jailDir, mappedMark} {
		if err := os.RemoveAll(filepath.Join(dir, name)); err != nil {
			return h, err
		}
	}
	if opts.Jailer == "" {
		return h, nil
	}
	var stat unix.Statfs_t
	if unix.Statfs(dir, &stat) == nil && stat.Flags&(unix.ST_NODEV|unix.ST_NOEXEC) != 0 {
		return h, fmt.Errorf("%s is mounted nodev or noexec, and a jail holds /dev/kvm and Firecracker; use another filesystem", dir)
	}
	h.root = jailRoot(filepath.Base(opts.Path))
	return h, os.MkdirAll(filepath.Join(dir, h.root), 0o700)
}

// findHome returns the home of a running Firecracker, jailed or not.
func findHome(opts Options, dir string) home {
	h := home{opts: opts, dir: dir}
	if programs, _ := os.ReadDir(filepath.Join(dir, jailDir)); len(programs) > 0 {
		h.root = jailRoot(programs[0].Name())
	}
	return h
}

func jailRoot(program string) string { return filepath.Join(jailDir, program, jailID, "root") }

// start runs Firecracker, whose seccomp filters are on by default. The jailer execs Firecracker, so
// there is one process either way.
func (h home) start(launch vmm.Launch) (*vmm.Process, error) {
	args := []string{"--api-sock", apiSocket, "--level", "error"}
	if h.root == "" {
		return launch.Start(h.dir, h.opts.Path, args...)
	}
	return vmm.StartProcess(h.dir, h.opts.Jailer, append([]string{
		"--id", jailID, "--exec-file", h.opts.Path, "--chroot-base-dir", jailDir,
		"--uid", strconv.Itoa(h.opts.UID), "--gid", strconv.Itoa(h.opts.GID), "--",
	}, args...)...)
}

// share links a file of the VM's directory into the jail. A read-only file may be linked into other
// jails too, so root remains its owner.
func (h home) share(name string, writable bool) error {
	if h.root == "" {
		return nil
	}
	path := filepath.Join(h.dir, name)
	owner, mode := h.opts.UID, fs.FileMode(0o600)
	if !writable {
		owner, mode = 0, 0o644 // the directories around it keep others out
	}
	if err := errors.Join(os.Chown(path, owner, -1), os.Chmod(path, mode)); err != nil {
		return err
	}
	return os.Link(path, filepath.Join(h.dir, h.root, name))
}

// create makes an empty file for Firecracker to write.
func (h home) create(name string) error {
	h.remove(name)
	if err := os.WriteFile(filepath.Join(h.dir, name), nil, 0o600); err != nil {
		return err
	}
	return h.share(name, true)
}

// remove deletes a file if it can, from the jail too.
func (h home) remove(name string) {
	_ = os.Remove(filepath.Join(h.dir, h.root, name))
	_ = os.Remove(filepath.Join(h.dir, name))
}
