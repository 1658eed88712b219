package fsmodel

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// ChunkSize is volume.ChunkSize, which a program for guests should not have to link the store for.
const ChunkSize = 128 << 10

const latestSetTime = 1_500_000_000

// Names has the names that the calls use.
var Names = []string{"a", "b", "c", "d", "e", "\xff \n"}

// side is one of the trees of a Model, with its open files.
type side struct {
	root string
	fds  [4]int // zero while closed
}

func (s *side) at(path string) string { return s.root + "/" + path }

func (s *side) fd(slot int) int { return cmp.Or(s.fds[slot], -1) }

func (s *side) close(slot int) {
	_ = unix.Close(s.fd(slot)) // the slot may be empty
	s.fds[slot] = 0
}

func (s *side) closeAll() {
	for slot := range s.fds {
		s.close(slot)
	}
}

// call is a call whose arguments are chosen. It describes all that it sees.
type call struct {
	text string
	run  func(*side) string
}

func outcome(err error, values ...any) string {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return unix.ErrnoName(errno)
	}
	return fmt.Sprint(err, values)
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// randomPath mostly follows directories that exist, so that most calls get somewhere.
func randomPath(r *rand.Rand, disk *side) (path string) {
	for {
		path = filepath.Join(path, pick(r, Names...))
		info, err := os.Lstat(disk.at(path))
		if isDir := err == nil && info.IsDir(); isDir && r.IntN(3) == 0 || !isDir && r.IntN(25) > 0 {
			return path
		}
	}
}

// randomSize favours the edges of pages and chunks.
func randomSize(r *rand.Rand) int {
	unit := pick(r, 1, 4096, ChunkSize, ChunkSize)
	return max(0, unit*r.IntN(6)+pick(r, 0, 0, 0, -1, 1, r.IntN(5000), r.IntN(ChunkSize)))
}

func describe(st *unix.Stat_t, err error) string {
	if st.Mode&unix.S_IFMT == unix.S_IFDIR {
		st.Size = 0 // each filesystem has its own idea
	}
	return outcome(err, fmt.Sprintf("%o", st.Mode), st.Nlink, st.Uid, st.Gid, st.Size, settled(time.Unix(st.Mtim.Unix())))
}

func noise(seed uint64, size int) []byte {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data) // never fails
	return data
}

// mayLink reports whether a call may give the file at a path another name.
func (m *Model) mayLink(path string, stat func(string) (os.FileInfo, error)) bool {
	info, err := stat(path)
	return !m.LinkOnlyFiles || err != nil || info.Mode().IsRegular() || info.IsDir()
}

func (m *Model) randomCall() call {
	if m.Rand.IntN(2) == 0 {
		return m.randomNameCall(m.Rand, m.sides[0])
	}
	return m.randomFileCall(m.Rand, m.sides[0])
}

func (m *Model) randomNameCall(r *rand.Rand, disk *side) call {
	path, other, number := randomPath(r, disk), randomPath(r, disk), r.IntN(0o10000)
	attr := pick(r, "user.a", "user.b", "trusted.c")
	when := unix.Timespec{Sec: r.Int64N(2*latestSetTime) - latestSetTime, Nsec: r.Int64N(1e9)}
	size := randomSize(r)
	changes := map[string]func(*side) error{
		"mkdir":   func(s *side) error { return unix.Mkdir(s.at(path), uint32(number)) },
		"mkfifo":  func(s *side) error { return unix.Mkfifo(s.at(path), uint32(number)) },
		"symlink": func(s *side) error { return unix.Symlink(other, s.at(path)) },
		"link":    func(s *side) error { return unix.Link(s.at(path), s.at(other)) },
		"unlink":  func(s *side) error { return unix.Unlink(s.at(path)) },
		"rmdir":   func(s *side) error { return unix.Rmdir(s.at(path)) },
		"rename": func(s *side) error {
			flags := [...]uint{0, 0, unix.RENAME_NOREPLACE, unix.RENAME_EXCHANGE}[number%4]
			return unix.Renameat2(unix.AT_FDCWD, s.at(path), unix.AT_FDCWD, s.at(other), flags)
		},
		"chmod": func(s *side) error { return unix.Chmod(s.at(path), uint32(number)) },
		"chown": func(s *side) error { return unix.Lchown(s.at(path), number%3-1, number%4-1) },
		"utimes": func(s *side) error {
			return unix.UtimesNanoAt(unix.AT_FDCWD, s.at(path), []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
		},
		"truncate":    func(s *side) error { return unix.Truncate(s.at(path), int64(size)) },
		"setxattr":    func(s *side) error { return unix.Lsetxattr(s.at(path), attr, noise(1, number%200), number%3) },
		"removexattr": func(s *side) error { return unix.Lremovexattr(s.at(path), attr) },
		"look":        func(*side) error { return nil },
	}
	name := pick(r, "mkdir", "mkdir", "mkfifo", "symlink", "link", "unlink", "unlink", "unlink", "rmdir", "rmdir", "rename", "rename", "rename",
		"chmod", "chown", "utimes", "utimes", "utimes", "truncate", "setxattr", "setxattr", "removexattr", "look")
	if name == "link" && !m.mayLink(disk.at(path), os.Lstat) {
		name = "look"
	}
	return call{fmt.Sprintf("%s %q %q %o %d %s", name, path, other, number, size, attr), func(s *side) string {
		return outcome(changes[name](s)) + " " + Look(s.at(path), attr) + " " + Look(s.at(filepath.Dir(other)), attr)
	}}
}

// Look describes a file, one of its extended attributes, and its listing if it is a directory.
func Look(path, attr string) string {
	var st unix.Stat_t
	if err := unix.Lstat(path, &st); err != nil {
		return outcome(err)
	}
	buf := make([]byte, 256)
	n, err := unix.Lgetxattr(path, attr, buf)
	seen := []string{describe(&st, nil), outcome(err, crc32.ChecksumIEEE(buf[:max(n, 0)]))}
	if st.Mode&unix.S_IFMT == unix.S_IFDIR {
		entries, err := os.ReadDir(path)
		seen = append(seen, fmt.Sprintf("%q", outcome(err, entries)))
	}
	return strings.Join(seen, " ")
}

func (m *Model) randomFileCall(r *rand.Rand, disk *side) call {
	slot, source, path := r.IntN(len(disk.fds)), r.IntN(len(disk.fds)), randomPath(r, disk)
	offset, from, size, seed := int64(randomSize(r)), int64(randomSize(r)), randomSize(r), r.Uint64()
	flags := unix.O_RDWR | unix.O_NONBLOCK | unix.O_CLOEXEC | pick(r, 0, unix.O_CREAT, unix.O_CREAT, unix.O_CREAT, unix.O_CREAT|unix.O_EXCL,
		unix.O_CREAT|unix.O_TRUNC, unix.O_CREAT|unix.O_APPEND, unix.O_NOFOLLOW, unix.O_TMPFILE)
	mode := pick[uint32](r, 0, unix.FALLOC_FL_KEEP_SIZE|unix.FALLOC_FL_PUNCH_HOLE, unix.FALLOC_FL_ZERO_RANGE)
	calls := map[string]func(s *side, fd int) (int, error){
		"open": func(s *side, _ int) (int, error) {
			s.close(slot)
			fd, err := unix.Open(s.at(path), flags, 0o644)
			s.fds[slot] = max(fd, 0)
			return 0, err
		},
		"write":     func(_ *side, fd int) (int, error) { return unix.Pwrite(fd, noise(seed, size), offset) },
		"zeros":     func(_ *side, fd int) (int, error) { return unix.Pwrite(fd, make([]byte, size), offset) },
		"ftruncate": func(_ *side, fd int) (int, error) { return 0, unix.Ftruncate(fd, offset) },
		"fallocate": func(_ *side, fd int) (int, error) { return 0, unix.Fallocate(fd, mode, offset, int64(size)) },
		"copy":      func(s *side, fd int) (int, error) { return CopyRange(s.fd(source), from, fd, offset, size) },
		"mmap":      func(_ *side, fd int) (int, error) { return writeMapped(fd, offset, noise(seed, size)) },
		"name": func(s *side, fd int) (int, error) {
			return 0, unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", fd), unix.AT_FDCWD, s.at(path), unix.AT_SYMLINK_FOLLOW)
		},
		"read": func(_ *side, fd int) (int, error) {
			_ = unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED) // so that the server answers
			buf := make([]byte, size)
			n, err := unix.Pread(fd, buf, offset)
			return int(crc32.ChecksumIEEE(buf[:max(n, 0)])), err
		},
	}
	name := pick(r, "open", "write", "write", "write", "zeros", "ftruncate", "fallocate", "copy", "copy", "mmap", "name", "read", "read", "read")
	if disk.fds[slot] == 0 {
		name = "open"
	} else if name == "name" && !m.mayLink(fmt.Sprint("/proc/self/fd/", disk.fds[slot]), os.Stat) {
		name = "read"
	}
	text := fmt.Sprintf("%s fd%d %q flags=%o at=%d size=%d mode=%d source=fd%d@%d", name, slot, path, flags, offset, size, mode, source, from)
	return call{text, func(s *side) string {
		n, err := calls[name](s, s.fd(slot))
		var st unix.Stat_t
		return outcome(err, n) + " " + describe(&st, unix.Fstat(s.fd(slot), &st))
	}}
}

// CopyRange goes on after a short copy, but not past the source's first end.
func CopyRange(src int, from int64, dst int, to int64, size int) (total int, err error) {
	var st unix.Stat_t
	if unix.Fstat(src, &st) == nil {
		size = min(size, int(max(0, st.Size-from)))
	}
	for {
		n, err := unix.CopyFileRange(src, &from, dst, &to, size-total, 0)
		if total += max(n, 0); err != nil || n == 0 || total == size {
			return total, err
		}
	}
}

// writeMapped writes as much of data as lies within the file.
func writeMapped(fd int, offset int64, data []byte) (int, error) {
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || offset >= st.Size {
		return 0, err
	}
	pages, err := unix.Mmap(fd, 0, int(st.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return 0, err
	}
	n := copy(pages[offset:], data)
	if err := unix.Munmap(pages); err != nil {
		return n, err
	}
	// On FUSE the file's time changes when the pages arrive, which older kernels wait for only at a close.
	other, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return n, err
	}
	return n, unix.Close(other)
}
