// Package certbundle reads the files in which Linux systems keep their root certificates.
package certbundle

import (
	"bytes"
	"io"
	"os"
	"syscall"
)

// MaxSize bounds the certificates of one file. The usual roots take less than half of it.
const MaxSize = 512 << 10

// systemFiles are the places of Debian and Alpine, Red Hat, SUSE and others.
var systemFiles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
	"/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

// System returns the system's roots, or nil if it has none.
func System() []byte {
	for _, path := range systemFiles {
		if roots := Read(path); roots != nil {
			return roots
		}
	}
	return nil
}

// Read returns the certificates in a PEM file, and leaves out all else, such as a key. It returns nil
// if there are none, or path is not a regular file that can be read.
func Read(path string) []byte {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	text := make([]byte, min(info.Size(), 8*MaxSize)) // some have a page of comments for each
	n, _ := io.ReadFull(file, text)
	return certificatesIn(text[:n])
}

// certificatesIn does not decode them, which would take long in an emulated guest.
func certificatesIn(text []byte) (all []byte) {
	begin, end := []byte("-----BEGIN CERTIFICATE-----"), []byte("-----END CERTIFICATE-----")
	for {
		upToEnd, rest, found := bytes.Cut(text, end)
		if !found {
			return all
		}
		text = rest
		start := bytes.Index(upToEnd, begin)
		if start < 0 || bytes.IndexByte(upToEnd[start+len(begin):], '-') >= 0 {
			continue // it is cut short, and has run into another block
		} else if len(all)+len(upToEnd)-start+len(end) >= MaxSize {
			return all
		}
		all = append(append(append(all, upToEnd[start:]...), end...), '\n')
	}
}
