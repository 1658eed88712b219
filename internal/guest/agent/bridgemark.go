package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

const (
	markFormat = 1

	// markSize is one sector, so that a write is atomic and needs no new space.
	markSize = 512
)

// mark records which of the host's trees a bridged workspace last matched. The disk has all of that
// tree, or later writes to it.
type mark struct {
	Format int          `json:"format"`
	Base   string       `json:"base,omitempty"`
	Owners proto.Owners `json:"owners,omitzero"`
	Point  proto.Point  `json:"point,omitzero"` // see proto.Send

	// Sealed is set while no job has run since the two matched. Without it, the times of files say
	// nothing after a reboot, because a power cut can keep a write but lose its change time.
	Sealed bool `json:"sealed,omitempty"`
}

// markFile is safe for concurrent use.
type markFile struct {
	file *os.File

	mu    sync.Mutex // guards the fields below
	mark  mark
	thaws int // a call that a thaw has overtaken must not seal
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
		err = m.change(func(*mark) {})
	case json.Unmarshal(text, &m.mark) != nil:
		m.mark = mark{Base: "unknown"} // so that the host keeps the directory's contents
	case m.mark.Format > markFormat:
		err = fmt.Errorf("the workspace on its disk has format %d, and this snapd reads up to %d; upgrade snapd", m.mark.Format, markFormat)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return m, nil
}

func (m *markFile) read() mark {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.mark
}

// countThaws may be called on nil.
func (m *markFile) countThaws() int {
	if m == nil {
		return 0
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.thaws
}

// change edits the mark under the lock, and returns once it is on the disk.
func (m *markFile) change(edit func(*mark)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	next := m.mark
	edit(&next)
	if next.Format = markFormat; next == m.mark {
		return nil
	}
	m.mark.Sealed = m.mark.Sealed && next.Sealed // even if the write fails
	text, err := json.Marshal(next)
	if err != nil {
		return err
	} else if len(text) > markSize {
		return errors.New("the name of a tree is too long")
	}
	if _, err := m.file.WriteAt(append(text, bytes.Repeat([]byte(" "), markSize-len(text))...), 0); err != nil {
		return err
	}
	if err := unix.Fdatasync(int(m.file.Fd())); err != nil {
		return os.NewSyscallError("sync the workspace's mark", err)
	}
	m.mark = next
	return nil
}
