package sftpserver

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	openDirectory = os.O_RDONLY | unix.O_DIRECTORY

	// namesAtOnce bounds the entries in one reply, so that it fits in a packet.
	namesAtOnce = 256
)

// file is an open file or directory.
type file struct {
	*os.File
	appends bool
}

// openFlags translates the protocol's flags.
func openFlags(given uint32) int {
	flags := [4]int{os.O_RDONLY, os.O_RDONLY, os.O_WRONLY, os.O_RDWR}[given&3]
	for i, flag := range []int{os.O_APPEND, os.O_CREATE, os.O_TRUNC, os.O_EXCL} {
		if given&(4<<i) != 0 {
			flags |= flag
		}
	}
	return flags
}

func (s *server) open(path string, flags int, mode uint32) (reply, error) {
	if len(s.files) == maxHandles {
		return reply{}, unix.EMFILE
	}
	f, err := os.OpenFile(path, flags|unix.O_NOCTTY, os.FileMode(mode)&os.ModePerm)
	if err != nil {
		return reply{}, err
	}
	s.lastHandle++
	handle := strconv.FormatUint(s.lastHandle, 10)
	s.files[handle] = &file{File: f, appends: flags&os.O_APPEND != 0}
	return reply{typeHandle, appendString(nil, handle)}, nil
}

func (s *server) onFile(handle string, do func(*file) (reply, error)) operation {
	return func() (reply, error) {
		if f := s.files[handle]; f != nil {
			return do(f)
		}
		return reply{}, unix.EBADF
	}
}

// path leads to the file, even if it has been renamed or removed.
func (f *file) path() string { return fmt.Sprint("/proc/self/fd/", f.Fd()) }

// read fills buf with the length of the data, and then the data.
func (f *file) read(buf []byte, offset int64) (reply, error) {
	n, err := f.ReadAt(buf[4:], offset)
	if n == 0 && err != nil {
		return reply{}, err
	}
	be.PutUint32(buf, uint32(n))
	return reply{typeData, buf[:4+n]}, nil
}

func (f *file) write(data []byte, offset int64) (err error) {
	if f.appends {
		_, err = f.Write(data)
	} else {
		_, err = f.WriteAt(data, offset)
	}
	return err
}

func (f *file) stat() (reply, error) { return stat(f.path(), true) }

func (f *file) setStat(a attributes) error {
	// By its path, a file that was created without the right to write could not be truncated.
	if a.flags&hasSize != 0 {
		if err := f.Truncate(int64(a.size)); err != nil {
			return err
		}
	}
	a.flags &^= hasSize
	return setStat(f.path(), a, true)
}

// list returns the next entries of a directory, or io.EOF after the last.
func (f *file) list() (reply, error) {
	fields, count := make([]byte, 4), uint32(0)
	for count == 0 {
		names, err := f.Readdirnames(namesAtOnce)
		if len(names) == 0 {
			return reply{}, err
		}
		for _, name := range names {
			var st unix.Stat_t
			err := retry(func() error { return unix.Fstatat(int(f.Fd()), name, &st, unix.AT_SYMLINK_NOFOLLOW) })
			if errors.Is(err, unix.ENOENT) {
				continue
			} else if err != nil {
				return reply{}, err
			}
			fields = appendAttributes(appendString(appendString(fields, name), longName(name, &st)), &st)
			count++
		}
	}
	be.PutUint32(fields, count)
	return reply{typeName, fields}, nil
}

// longName is an entry's line in `ls -ln`, which clients show as it is.
func longName(name string, st *unix.Stat_t) string {
	mode := []byte(os.FileMode(st.Mode & 0o777).String())
	mode[0] = "?pc?d?b?-?l?s???"[st.Mode&unix.S_IFMT>>12]
	for i, letters := range []string{"sS", "sS", "tT"} {
		if execute := &mode[3+3*i]; st.Mode&(unix.S_ISUID>>i) != 0 && *execute == 'x' {
			*execute = letters[0]
		} else if st.Mode&(unix.S_ISUID>>i) != 0 {
			*execute = letters[1]
		}
	}
	const halfYear = 182 * 24 * time.Hour
	changed, layout := time.Unix(st.Mtim.Unix()), "Jan _2 15:04"
	if time.Since(changed).Abs() > halfYear {
		layout = "Jan _2  2006"
	}
	return fmt.Sprintf("%s %4d %-8d %-8d %8d %s %s", mode, st.Nlink, st.Uid, st.Gid, st.Size, changed.Format(layout), name)
}
