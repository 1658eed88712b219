package fleet

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
	"wsfs/sandbox/policy"
	"wsfs/snapshot"
)

// Check ends the test if there is an error.
func (f *Fleet) Check(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// Equal ends the test unless two values are deeply equal.
func (f *Fleet) Equal(got, want any) {
	f.Helper()
	if !reflect.DeepEqual(got, want) {
		f.Fatalf("got %#v, want %#v", got, want)
	}
}

// Contains ends the test unless text has the parts, in their order.
func (f *Fleet) Contains(text string, parts ...string) {
	f.Helper()
	rest := text
	for _, part := range parts {
		var found bool
		if _, rest, found = strings.Cut(rest, part); !found {
			f.Fatalf("got %q, want in it, in this order, %q", text, parts)
		}
	}
}

// Policy loads the text of a config file.
func (f *Fleet) Policy(text string) *policy.Config {
	f.Helper()
	config, err := policy.Load(f.File(text))
	f.Check(err)
	config.DefaultImage = Image
	return config
}

// File returns the path of a new file.
func (f *Fleet) File(text string) string {
	f.Helper()
	file := filepath.Join(f.TempDir(), "file")
	f.Check(os.WriteFile(file, []byte(text), 0o600))
	return file
}

// Files is the content of regular files, by their paths.
type Files = map[string]string

// Tar returns a plain archive.
func (f *Fleet) Tar(files Files) *bytes.Buffer {
	f.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, file := range slices.Sorted(maps.Keys(files)) {
		f.Check(w.WriteHeader(&tar.Header{Name: file, Mode: 0o644, Size: int64(len(files[file]))}))
		_, err := io.WriteString(w, files[file])
		f.Check(err)
	}
	f.Check(w.Close())
	return &archive
}

// Untar is the reverse of Tar.
func (f *Fleet) Untar(archive io.Reader) Files {
	f.Helper()
	for files, r := (Files{}), tar.NewReader(archive); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		f.Check(err)
		data, err := io.ReadAll(r)
		f.Check(err)
		if header.Typeflag == tar.TypeReg {
			files[path.Clean(header.Name)] = string(data)
		}
	}
}

// ImageArchive returns what `docker save` would write for an image with one small layer.
func (f *Fleet) ImageArchive(tag string, config v1.Config) *bytes.Buffer {
	f.Helper()
	image, err := registry.Image(config, f.Tar(Files{"hello": "image"}).Bytes())
	f.Check(err)
	ref, err := name.NewTag(tag)
	f.Check(err)
	var archive bytes.Buffer
	f.Check(tarball.Write(ref, image, &archive))
	return &archive
}

// Workspace returns the files of a workspace or snapshot, as a command on this host sees them.
func (d *Daemon) Workspace(spec string) Files {
	d.fleet.Helper()
	var archive bytes.Buffer
	var opts snapshot.PersistOptions
	opts.Compression = "none"
	_, err := snapshot.Persist(d.fleet.Context(), d.FS(), spec, &archive, opts)
	d.fleet.Check(err)
	return d.fleet.Untar(&archive)
}

// ErrInjected is the error of Fail.
var ErrInjected = errors.New("injected")

// Fail makes the store refuse this daemon the operations of one kind whose key has a part.
// The empty kind and the empty part match all.
func (d *Daemon) Fail(op testenv.Op, keyPart string) {
	d.Objects.Before(func(_ context.Context, c testenv.Call) error {
		if (op == "" || c.Op == op) && strings.Contains(c.Key, keyPart) {
			return ErrInjected
		}
		return nil
	})
}

// Heal removes the faults from the daemon's store and host.
func (d *Daemon) Heal() {
	d.Objects.Before(nil)
	d.Objects.After(nil)
	d.Host.SetHook(nil)
}

// SetStoreDelay makes each of this daemon's writes take long whose key has a part.
func (d *Daemon) SetStoreDelay(keyPart string, delay time.Duration) {
	d.Objects.Before(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut && strings.Contains(c.Key, keyPart) {
			time.Sleep(delay)
		}
		return nil
	})
}
