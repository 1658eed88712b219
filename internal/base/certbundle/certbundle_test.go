package certbundle

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

const (
	certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
	key         = "-----BEGIN PRIVATE KEY-----\nBBBB\n-----END PRIVATE KEY-----\n"
	mixed       = "# a comment\n" + certificate + key + "-----BEGIN CERTIFICATE-----\nCC\n" + key + "-----END CERTIFICATE-----\n" + certificate
)

func TestOnlyCertificatesAreRead(t *testing.T) {
	dir := t.TempDir()
	file, pipe := filepath.Join(dir, "file"), filepath.Join(dir, "pipe")
	if os.WriteFile(file, []byte(mixed), 0o600) != nil || syscall.Mkfifo(pipe, 0o600) != nil {
		t.Fatal("cannot make the files")
	}
	for path, want := range map[string]string{file: certificate + certificate, pipe: "", dir: "", file + ".missing": ""} {
		if got := string(Read(path)); got != want {
			t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
	if size := len(certificatesIn([]byte(strings.Repeat(certificate, MaxSize/32)))); size > MaxSize || size < MaxSize/2 {
		t.Errorf("a large file gave %d bytes", size)
	}
}

func FuzzCertificatesIn(f *testing.F) {
	f.Add([]byte(mixed))
	f.Fuzz(func(t *testing.T, text []byte) {
		all := certificatesIn(text)
		if bytes.Contains(all, []byte("PRIVATE KEY-")) || !bytes.Equal(certificatesIn(all), all) {
			t.Fatalf("%q gave %q", text, all)
		}
	})
}
