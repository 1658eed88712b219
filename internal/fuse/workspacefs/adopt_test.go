package workspacefs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/ledger"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// mortal is a kernel whose server can die.
type mortal struct {
	*kernel
	file *os.File
}

var session = volume.Options{Create: true, Session: 7}

func newMortal(t *testing.T) *mortal {
	file, err := os.Create(filepath.Join(t.TempDir(), "ledger"))
	if err != nil {
		t.Fatal(err)
	}
	opts := quiet
	opts.Ledger = ledger.Create(file)
	m := &mortal{newKernelWith(t, session, opts), file}
	t.Cleanup(func() {
		m.ledger.Close()
		_ = file.Close()
	})
	return m
}

// die ends the server, runs between, and starts the next.
func (m *mortal) die(between func(*volume.Store)) error {
	store, opts, open := m.fs.Store(), quiet, session
	m.Close()
	m.fs.Writer().Abandon()
	m.ledger.Close()
	between(store)
	open.Rejoin = true
	fs, err := vfs.Open(m.t.Context(), store, "w", vfs.Options{Options: open})
	if err != nil {
		return err
	}
	m.t.Cleanup(fs.Writer().Abandon)
	opts.Ledger, err = ledger.Open(m.file)
	m.check(err)
	conn, err := Adopt(m.t.Context(), fs, opts)
	if err == nil {
		m.Conn = conn
	}
	return err
}

func nothing(*volume.Store) {}

func (m *mortal) inode(dir uint64, name string) uint64 {
	n, _ := m.fs.Lookup(m.t.Context(), dir, name)
	return n.Ino
}

func TestARequestThatComesAgainRunsOnce(t *testing.T) {
	const unlink, rmdir, mkdir, link, setxattr, rename2 = 10, 11, 9, 13, 21, 45
	for name, c := range map[string]struct {
		opcode uint32
		node   uint64
		body   []byte
		holds  func(*mortal) bool
	}{
		"mkdir":  {mkdir, 1, append(words(0o755, 0), "new\x00"...), func(m *mortal) bool { return m.inode(1, "new") != 0 }},
		"link":   {link, 1, append(words(3, 0), "new\x00"...), func(m *mortal) bool { return m.inode(1, "new") == 3 }},
		"unlink": {unlink, 2, []byte("file\x00"), func(m *mortal) bool { return m.nodes.exception(3).unlinked }},
		"exchange": {rename2, 2, append(words(1, 0, unix.RENAME_EXCHANGE, 0), "file\x00empty\x00"...),
			func(m *mortal) bool { return m.inode(1, "empty") == 3 }},
		"rmdir": {rmdir, 1, []byte("empty\x00"), func(m *mortal) bool { return m.inode(1, "empty") == 0 }},
		"setxattr": {setxattr, 3, append(words(1, unix.XATTR_CREATE), "user.a\x00v"...), func(m *mortal) bool {
			value, _ := m.fs.GetXattr(m.t.Context(), 3, "user.a")
			return value == "v"
		}},
		"forget": {opForget, 3, words(1, 0), func(m *mortal) bool { return m.nodes.lookups(3) == 1 }},
	} {
		for _, ran := range []bool{false, true} {
			m := newMortal(t)
			m.send(mkdir, 1, words(0o755, 0), []byte("empty\x00"))
			m.send(1, 2, []byte("file\x00")) // a second lookup
			if ran {
				m.send(c.opcode, c.node, c.body)
				m.last -= 2
			} else if fusemsg.Opcode(c.opcode).WantsReply() {
				m.dispatcher.Mark(m.last+2, m.fs.Writer().LastRecord()+1)
			}
			// The first successor dies too, once another change has taken that number.
			m.check(m.die(func(s *volume.Store) { m.check(s.Replay(t.Context(), "w")) }))
			_, err := m.fs.Create(t.Context(), 1, "other", vfs.Inode{Mode: syscall.S_IFREG})
			m.check(errors.Join(err, m.die(nothing)))
			if status := m.send(c.opcode, c.node, c.body); status != fuse.OK || !c.holds(m) {
				t.Errorf("%s, which had run: %v: status %v, or the wrong effect", name, ran, status)
			}
		}
	}
}

func TestTheLastOfACrowdRunsOnce(t *testing.T) {
	const mkdir, crowd = 9, 512 // twice the marks that the dispatcher keeps after their replies
	m := newMortal(t)
	first := m.last
	m.last += 2 * crowd // the requests that were waiting, and had not run
	m.send(mkdir, 1, words(0o755, 0), []byte("last\x00"))
	m.check(m.die(nothing))
	m.last = first
	for i := range crowd {
		m.send(mkdir, 2, words(0o755, 0), fmt.Appendf(nil, "%d\x00", i))
	}
	if status := m.send(mkdir, 1, words(0o755, 0), []byte("last\x00")); status != fuse.OK {
		t.Fatal(status)
	}
}

func TestAnAdoptedFileGoesWhenItIsForgotten(t *testing.T) {
	m := newMortal(t)
	_, err := m.fs.Remove(t.Context(), 2, "file", false) // as if the server had died before its note
	m.check(errors.Join(err, m.die(nothing)))
	counts := []int64{m.fs.Usage().Unlinked}
	m.send(opForget, 3, words(1, 0))
	if counts = append(counts, m.fs.Usage().Unlinked); !slices.Equal(counts, []int64{1, 0}) {
		t.Fatalf("unlinked files before and after: %v", counts)
	}
}

func TestWhatCannotBeAdopted(t *testing.T) {
	m := newMortal(t)
	err := m.die(func(s *volume.Store) {
		w, err := s.Open(t.Context(), "w", volume.Options{})
		m.check(err)
		w.Abandon()
	})
	if !errors.Is(err, volume.ErrSessionEnded) {
		t.Errorf("after another writer: %v", err)
	}
	m = newMortal(t)
	_, err = m.Suspend(t.Context())
	if m.check(err); !errors.Is(m.die(nothing), ErrAmidReplace) {
		t.Error("a connection was adopted amid a replacement")
	}
}
