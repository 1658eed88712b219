package agent

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"wsfs/internal/base/certbundle"
	"wsfs/internal/guest/proto"
)

// trustDir is in memory, whose size bounds its files. So no disk, and no sandbox that boots from
// one, has the certificate.
const trustDir = "/run/sandbox-ca"

// trustStore makes the files of proto.Trusted.
type trustStore struct {
	mu        sync.Mutex // orders the writes, and guards hostRoots
	hostRoots []byte
}

// trust brings the files in dir up to date. A job may have changed the system's roots since the last call.
func (s *trustStore) trust(dir string, t proto.Trust, systemRoots, hostRoots []byte) (trusted proto.Trusted, _ error) {
	var named []byte
	for _, path := range t.Files {
		certificates := certbundle.Read(path)
		if named = append(named, certificates...); certificates == nil {
			trusted.Unread = append(trusted.Unread, path)
		}
	}
	suffix := ".pem"
	if named != nil { // other jobs may name other files
		sum := sha256.Sum256(named)
		suffix = fmt.Sprintf("-%x.pem", sum[:8])
	}
	trusted.Extra, trusted.Bundle = filepath.Join(dir, "extra"+suffix), filepath.Join(dir, "bundle"+suffix)

	s.mu.Lock()
	defer s.mu.Unlock()
	if len(hostRoots) > 0 {
		s.hostRoots = bytes.Clone(hostRoots)
	}
	roots := systemRoots
	if roots == nil {
		roots, trusted.NeedsRoots = s.hostRoots, s.hostRoots == nil
	}
	if err := replaceIfChanged(trusted.Extra, slices.Concat(t.Certificate, named)); err != nil {
		return trusted, err
	}
	return trusted, replaceIfChanged(trusted.Bundle, slices.Concat(t.Certificate, named, roots))
}

// replaceIfChanged never shows a job a part of the file.
func replaceIfChanged(path string, certificates []byte) error {
	if bytes.Equal(certbundle.Read(path), certificates) {
		return nil
	}
	next := path + ".new"
	err := os.MkdirAll(filepath.Dir(path), 0o755)
	if err == nil {
		err = os.WriteFile(next, certificates, 0o644)
	}
	if err != nil {
		return err
	}
	return os.Rename(next, path)
}
