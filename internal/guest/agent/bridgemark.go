package agent

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"hash/fnv"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

const (
	markFormat = 1

	// markSize is one sector, so that a write is atomic and needs no new space.
	markSize = 512
)

// mark records which of the host's trees a bridged workspace last matched (Base), and the
// directory's fingerprint at that time.
type mark struct {
	Format      int    `json:"format"`
	Base        string `json:"base,omitempty"`
	Fingerprint string `json:"stamp,omitempty"`

	Owners proto.Owners `json:"owners,omitzero"`

	// Sealed is set while no job has run since Fingerprint was taken. An unsealed fingerprint is
	// not trusted after a reboot, because a power cut can keep a write but lose its change time.
	Sealed bool `json:"sealed,omitempty"`
}

type markFile struct {
	mark
	file *os.File
}

func openMark(path string) (*markFile, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	m := &markFile{file: file}
	text, err := io.ReadAll(io.LimitReader(file, markSize))
	switch {
	case err != nil:
	case len(bytes.Trim(text, "\x00")) == 0:
		err = m.write(mark{})
	case json.Unmarshal(text, &m.mark) != nil:
		m.mark = mark{Base: "unknown"} // so that the host keeps the directory's contents
	case m.Format > markFormat:
		err = fmt.Errorf("the workspace on its disk has format %d, and this snapd reads up to %d; upgrade snapd", m.Format, markFormat)
	case !m.Sealed:
		m.Fingerprint = ""
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return m, nil
}

// write replaces the mark, and returns once it is on the disk.
func (m *markFile) write(next mark) error {
	next.Format = markFormat
	if next == m.mark {
		return nil
	}
	text, err := json.Marshal(next)
	if err != nil {
		return err
	} else if len(text) > markSize {
		return errors.New("the name of a tree is too long")
	}
	if _, err := m.file.WriteAt(append(text, bytes.Repeat([]byte(" "), markSize-len(text))...), 0); err != nil {
		return err
	}
	if err := m.file.Sync(); err != nil {
		return err
	}
	m.mark = next
	return nil
}

// fingerprintOf hashes the names, inode numbers, sizes and change times in a tree. Every write
// changes one of those, so no file data needs to be read.
func fingerprintOf(ctx context.Context, dir *os.File) (string, error) {
	sum := fnv.New128a()
	if err := fingerprintEntry(ctx, sum, int(dir.Fd()), "."); err != nil {
		return "", fmt.Errorf("look for changes in the workspace: %w", err)
	}
	return hex.EncodeToString(sum.Sum(nil)), nil
}

func fingerprintEntry(ctx context.Context, sum hash.Hash, parent int, name string) error {
	var st unix.Stat_t
	if err := errors.Join(ctx.Err(), unix.Fstatat(parent, name, &st, unix.AT_SYMLINK_NOFOLLOW)); err != nil {
		return err
	}
	record := append([]byte(name), 0)
	for _, n := range [...]uint64{st.Ino, uint64(st.Size), uint64(st.Ctim.Nano())} {
		record = binary.LittleEndian.AppendUint64(record, n)
	}
	sum.Write(record)
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return nil
	}
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	slices.Sort(names)
	for _, child := range names {
		if err == nil {
			err = fingerprintEntry(ctx, sum, fd, child)
		}
	}
	return err
}
