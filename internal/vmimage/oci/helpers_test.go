package oci

import (
	"archive/tar"
	"bytes"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv/registry"
	"wsfs/internal/vmimage/boot"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type member struct {
	tar.Header
	data string
}

func file(name, data string) member { return member{tar.Header{Name: name, Mode: 0o644}, data} }

func special(kind byte, name, target string) member {
	return member{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target, Mode: 0o755}}
}

func dir(name string) member              { return special(tar.TypeDir, name, "") }
func symlink(name, target string) member  { return special(tar.TypeSymlink, name, target) }
func hardlink(name, target string) member { return special(tar.TypeLink, name, target) }

func (m member) with(change func(*tar.Header)) member {
	change(&m.Header)
	return m
}

func (m member) xattr(name, value string) member {
	if m.PAXRecords == nil {
		m.PAXRecords = map[string]string{}
	}
	m.PAXRecords[xattrRecord+name] = value
	return m
}

func layer(members ...member) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, m := range members {
		m.Size = int64(len(m.data))
		must(0, w.WriteHeader(&m.Header))
		must(io.WriteString(w, m.data))
	}
	must(0, w.Close())
	return archive.Bytes()
}

func saved(layers ...[]byte) []byte {
	var archive bytes.Buffer
	must(0, tarball.Write(must(ParseName("test")).ref, must(registry.Image(v1.Config{}, layers...)), &archive))
	return archive.Bytes()
}

// disk is the path of a built one.
type disk string

func buildArchive(t *testing.T, archive []byte) (disk, error) {
	path := filepath.Join(t.TempDir(), "disk")
	a, err := ReadArchive(t.Context(), bytes.NewReader(archive), filepath.Dir(path))
	if err != nil {
		return "", err
	}
	defer a.Close()
	_, err = a.Images[0].Build(t.Context(), path)
	return disk(path), err
}

func build(t *testing.T, layers ...[]byte) disk {
	t.Helper()
	d, err := buildArchive(t, saved(layers...))
	if err != nil {
		t.Fatal(err)
	}
	d.check(t)
	return d
}

func (d disk) check(t *testing.T) {
	t.Helper()
	if out, err := exec.Command(must(boot.FindTool("e2fsck")), "-fn", string(d)).CombinedOutput(); err != nil {
		t.Fatalf("e2fsck: %v\n%s", err, out)
	}
}

// ask returns what debugfs says, with single spaces.
func (d disk) ask(request string) string {
	out := must(exec.Command(must(boot.FindTool("debugfs")), "-R", request, string(d)).Output())
	return strings.Join(strings.Fields(string(out)), " ")
}

func (d disk) says(t *testing.T, request string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if got := d.ask(request); !strings.Contains(got, part) {
			t.Errorf("%s: %q is missing from %q", request, part, got)
		}
	}
}

func (d disk) lists(t *testing.T, dir, want string) {
	t.Helper()
	var names []string
	for line := range strings.FieldsSeq(d.ask("ls -p " + dir)) {
		if f := strings.Split(line, "/"); f[1] != "0" && f[5] != "." && f[5] != ".." {
			names = append(names, f[5])
		}
	}
	slices.Sort(names)
	if got := strings.Join(names, " "); got != want {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

func refused(t *testing.T, err error, code errcode.Code, part string) {
	t.Helper()
	if errcode.Of(err) != code || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v (%s), want %s with %q", err, errcode.Of(err), code, part)
	}
}
