package bucketfs

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

const (
	maxSpoolFiles = 4096
	// maxUnconfirmed bounds spoolRecord.Unconfirmed.
	maxUnconfirmed = 16

	// Beside each dirty spool file is a file with this suffix, which holds a
	// urlFile. It is for whoever finds the two after a crash.
	urlSuffix = ".url"
)

// spoolRecord is the part of a spool file's state that Save and the recovery log record.
type spoolRecord struct {
	File string `json:"file"` // its name in Options.Dir
	// Base is the offset at which it starts, and never changes. The bytes before that are
	// only in the object.
	Base int64 `json:"base,omitempty"`
	// Stored is how many of the first bytes are those of the node's version. It is at least Base.
	Stored int64 `json:"stored,omitempty"`
	pendingUpload
}

// pendingUpload is the part of a spoolRecord that an upload clears.
type pendingUpload struct {
	Dirty bool `json:"dirty,omitempty"`
	// Appended says that it was written through a handle with O_APPEND, and Rewritten that
	// a writer who may have more to do has changed some bytes of the object, or cut them off.
	Appended  bool `json:"appended,omitempty"`
	Rewritten bool `json:"rewritten,omitempty"`
	// Written is false for a dirty file that has only been created or truncated by its
	// open. A close does not upload such a file, because a shell closes a duplicate of
	// the descriptor before it writes.
	Written bool `json:"written,omitempty"`
	// Token is the token of every upload of the present content. It is empty until there
	// may have been one.
	Token string `json:"token,omitempty"`
	// Unconfirmed has the tokens of the uploads that may have succeeded without our
	// learning of it.
	Unconfirmed []string `json:"unsure,omitempty"`
	// ConflictToken gives a conflict copy its name, once there may be one.
	ConflictToken string `json:"aside,omitempty"`
}

// urlFile says what a dirty spool file is for.
type urlFile struct {
	url  string
	base int64
}

func (u urlFile) String() string {
	if u.base == 0 {
		return u.url
	}
	return fmt.Sprint(u.base, " ", u.url)
}

func readURLFile(spooled string) (urlFile, error) {
	text, err := os.ReadFile(spooled + urlSuffix)
	number, url, _ := strings.Cut(string(text), " ")
	if base, err := strconv.ParseUint(number, 10, 63); err == nil {
		return urlFile{url, int64(base)}, nil
	}
	return urlFile{url: string(text)}, err
}

// spoolFile is the local copy of a file's content, from Base on.
type spoolFile struct {
	spoolRecord
	file     *os.File
	reserved int64 // its share of spool.used
}

func (f *spoolFile) readAt(buf []byte, offset int64) (int, error) {
	count, err := f.file.ReadAt(buf, offset-f.Base)
	if errors.Is(err, io.EOF) {
		err = nil // it was truncated meanwhile
	}
	return count, err
}

// spool makes and removes the spool files, and keeps their total size within a limit.
type spool struct {
	dir     string
	limit   int64
	log     *recoveryLog
	reports *reporter
	tasks   *tasks

	used      int64          // bytes reserved
	nodes     map[*node]bool // those that have a spool file
	discarded []*spoolFile   // to be removed once the recovery log does not name them
}

// reserve sets the space that a file may take to that for the bytes up to end.
func (s *spool) reserve(f *spoolFile, end int64) error {
	size := end - f.Base
	if size > f.reserved && size-f.reserved > s.limit-s.used {
		s.reports.problem(topicSpool, "files being written need more than the spool's limit of %d bytes", s.limit)
		return syscall.ENOSPC
	}
	s.used += size - f.reserved
	f.reserved = size
	return nil
}

// create returns an empty file with space for the bytes from base to end. The caller
// attaches it or discards it.
func (s *spool) create(base, end int64) (*spoolFile, error) {
	if len(s.nodes) >= maxSpoolFiles {
		return nil, syscall.ENFILE
	}
	f := &spoolFile{spoolRecord: spoolRecord{File: rand.Text(), Base: base}}
	err := s.reserve(f, end)
	if err != nil {
		return nil, err
	}
	if f.file, err = os.OpenFile(filepath.Join(s.dir, f.File), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		s.used -= f.reserved
		return nil, err
	}
	return f, nil
}

// attach gives a node a spool file.
func (s *spool) attach(n *node, f *spoolFile) {
	n.spool, s.nodes[n] = f, true
	s.log.nodeChanged(n)
}

// detach takes a node's spool file away, and discards it.
func (s *spool) detach(n *node) {
	s.discard(n.spool)
	n.spool, n.content = nil, lastContentID.Add(1)
	delete(s.nodes, n)
	s.log.nodeChanged(n)
}

// discard frees a file's space. The file is removed at the end of the current update.
func (s *spool) discard(f *spoolFile) {
	s.used -= f.reserved
	f.reserved = 0
	s.discarded = append(s.discarded, f)
}

func (s *spool) removeDiscarded() {
	for _, f := range s.discarded {
		// What cannot be removed here goes when the directory does.
		_, _ = os.Remove(f.file.Name()), os.Remove(f.file.Name()+urlSuffix)
		// Closing frees the blocks, which takes time.
		closeFile := func() { _ = f.file.Close() }
		if !s.tasks.start(closeFile) {
			closeFile()
		}
	}
	s.discarded = nil
}

// removeUnknown removes the spool files that a dead server left and the recovery log does
// not name. Each was discarded, or was made for a request that will come again.
func (s *spool) removeUnknown() {
	known := map[string]bool{}
	for n := range s.nodes {
		known[n.spool.File], known[n.spool.File+urlSuffix] = true, n.dirty()
	}
	files, _ := os.ReadDir(s.dir)
	for _, e := range files {
		if !known[e.Name()] && randomText.MatchString(strings.TrimSuffix(e.Name(), urlSuffix)) {
			_ = os.Remove(filepath.Join(s.dir, e.Name())) // a failure only wastes disk space
		}
	}
}

// close leaves the files on the disk.
func (s *spool) close() {
	for n := range s.nodes {
		_ = n.spool.file.Close() // each write was checked
	}
}
