package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/sandbox/policy"
)

// configLook is how often the config file is looked at.
const configLook = time.Second

// configFile notices changes of the config file, and of the keys and certificates that it names.
// It polls, which follows replaced files and symlinks on any filesystem.
type configFile struct {
	path  string
	named []string

	loaded []fileVersion // of path and named, when they were last read
	seen   []fileVersion // at the last look
}

// fileVersion is zero for a file that is missing, or is not a regular one.
type fileVersion struct {
	device, inode uint64
	size          int64
	changed       unix.Timespec
}

func versionOf(path string) fileVersion {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return fileVersion{}
	}
	return fileVersion{st.Dev, st.Ino, st.Size, st.Ctim}
}

func (f *configFile) versions() []fileVersion {
	all := []fileVersion{versionOf(f.path)}
	for _, path := range f.named {
		all = append(all, versionOf(path))
	}
	return all
}

// changed takes a look, and reports whether the files are new, and have been the same since the last one.
func (f *configFile) changed() bool {
	before := f.seen
	f.seen = f.versions()
	return !f.isAtRest() && slices.Equal(f.seen, before)
}

// isAtRest reports whether the last look found the files as they were read.
func (f *configFile) isAtRest() bool { return slices.Equal(f.seen, f.loaded) }

func (f *configFile) load() (*policy.Config, error) {
	own := versionOf(f.path)
	config, err := policy.Load(f.path)
	if err == nil {
		f.named = config.Files()
	}
	f.loaded = f.versions()
	f.loaded[0] = own
	return config, err
}

// loadAgain is load that refuses files which may be half written.
func (f *configFile) loadAgain() (*policy.Config, error) {
	if f.loaded = f.versions(); f.loaded[0] == (fileVersion{}) {
		return nil, fmt.Errorf("%s is missing, or is not a regular file", f.path)
	}
	config, err := f.load()
	if err != nil {
		return nil, err
	}
	for _, path := range append([]string{f.path}, f.named...) {
		if isOpenForWriting(path) {
			return nil, fmt.Errorf("%s is still being written", path)
		}
	}
	if !slices.Equal(f.versions(), f.loaded) {
		return nil, fmt.Errorf("%s has changed while it was read", f.path)
	}
	return config, nil
}

// isOpenForWriting asks for a read lease, which the kernel refuses while a file has a writer. It
// reports false if it cannot tell, as for another user's file.
func isOpenForWriting(path string) bool {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	var system unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &system) != nil || slices.Contains(networkFilesystems, uint32(system.Type)) {
		return false
	}
	if _, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK); err == nil {
		_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // or else the close ends it
	}
	return errors.Is(err, unix.EAGAIN)
}

// networkFilesystems refuse a lease for other reasons too.
var networkFilesystems = []uint32{unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC}
