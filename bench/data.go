package main

import (
	"archive/tar"
	"bufio"
	"bytes"
	"crypto/sha1"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"
)

// fixedTime is the time of every generated file.
var fixedTime = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)

// A manifest maps the paths of regular files to their git blob IDs, so that a commit can be checked
// against it in the same way as a directory or an archive.
type manifest map[string]string

func (m manifest) add(name string, data []byte) {
	h := sha1.New()
	fmt.Fprintf(h, "blob %d\x00", len(data))
	h.Write(data)
	m[name] = fmt.Sprintf("%x", h.Sum(nil))
}

func (m manifest) expect(got manifest) {
	for name, id := range m {
		expect("the digest of "+name, got[name], id)
	}
	expect("the number of files", len(got), len(m))
}

// filesIn lists the regular files beneath dir/src, by their paths from dir.
func filesIn(dir string) (names []string) {
	check(fs.WalkDir(os.DirFS(dir), "src", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			names = append(names, name)
		}
		return err
	}))
	return names
}

func manifestOfDir(dir string) manifest {
	m := manifest{}
	for _, name := range filesIn(dir) {
		m.add(name, must(os.ReadFile(filepath.Join(dir, name))))
	}
	return m
}

// manifestOfTar reads the plain archive that a command prints.
func (s *scope) manifestOfTar(command ...string) manifest {
	var archive bytes.Buffer
	s.pipe(nil, &archive, command...)
	m := manifest{}
	for r := tar.NewReader(&archive); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return m
		}
		if must(header, err).Typeflag == tar.TypeReg {
			m.add(path.Clean("/" + header.Name)[1:], must(io.ReadAll(r)))
		}
	}
}

func (s *scope) manifestOfCommit(dir string) manifest {
	m := manifest{}
	for entry := range strings.SplitSeq(s.sh(dir, "git ls-tree -r -z HEAD"), "\x00") {
		if info, name, ok := strings.Cut(entry, "\t"); ok {
			m[name] = strings.Fields(info)[2]
		}
	}
	return m
}

// tarball writes an uncompressed archive, and adds a member for each parent directory.
type tarball struct {
	buffer *bufio.Writer
	tar    *tar.Writer
	dirs   map[string]bool
}

func newTarball(w io.Writer) *tarball {
	buffer := bufio.NewWriterSize(w, 1<<20)
	return &tarball{buffer, tar.NewWriter(buffer), map[string]bool{".": true}}
}

func (t *tarball) add(name string, data []byte) error {
	if err := t.addDir(path.Dir(name)); err != nil {
		return err
	}
	if err := t.tar.WriteHeader(header(name, tar.TypeReg, 0o644, len(data))); err != nil {
		return err
	}
	_, err := t.tar.Write(data)
	return err
}

func (t *tarball) addDir(name string) error {
	if t.dirs[name] {
		return nil
	}
	t.dirs[name] = true
	if err := t.addDir(path.Dir(name)); err != nil {
		return err
	}
	return t.tar.WriteHeader(header(name+"/", tar.TypeDir, 0o755, 0))
}

func (t *tarball) close() error { return errors.Join(t.tar.Close(), t.buffer.Flush()) }

func header(name string, kind byte, mode int64, size int) *tar.Header {
	return &tar.Header{Name: name, Typeflag: kind, Mode: mode, Size: int64(size), ModTime: fixedTime, Uid: os.Getuid(), Gid: os.Getgid()}
}

// A tree is the input of a row: an archive whose one top directory is src.
type tree struct {
	archive string
	files   manifest
}

func (s *scope) wholeTree() tree { return s.goSource("tree", s.treeFiles) }

func (s *scope) subset() tree { return s.goSource("subset", s.subsetFiles) }

// goSource archives count files of the Go source tree, or all of them if count is 0. It picks
// evenly spaced runs of neighbouring files, which keeps both the mix of sizes and the number of
// files per directory close to the whole tree's.
func (s *scope) goSource(label string, count int) tree {
	const neighbours = 30
	root := s.goEnv("GOROOT")
	names := filesIn(root)
	if runs := (count + neighbours - 1) / neighbours; count > 0 && runs*neighbours < len(names) {
		var chosen []string
		for i := range runs {
			chosen = append(chosen, names[i*len(names)/runs:][:neighbours]...)
		}
		names = chosen
	}

	t := tree{s.path(label + ".tar"), manifest{}}
	file := must(os.Create(t.archive))
	defer file.Close()
	w, size := newTarball(file), 0
	for _, name := range names {
		data := must(os.ReadFile(filepath.Join(root, name)))
		t.files.add(name, data)
		check(w.add(name, data))
		size += len(data)
	}
	check(w.close())
	s.result.notef("The %s has %d files and %s.", label, len(names), inBytes.format(float64(size)))
	return t
}

const untarScript = `tar --no-same-owner -xf "$1"`

func (s *scope) untar(t tree, dir string) { s.sh(dir, untarScript, t.archive) }

// noise returns incompressible bytes that depend only on the seed.
func noise(seed byte, size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), size)
}

// A checksum is a writer that is fast enough for gigabytes. Equal streams give equal values.
type checksum struct {
	size int64
	crc  uint32
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (c *checksum) Write(p []byte) (int, error) {
	c.size += int64(len(p))
	c.crc = crc32.Update(c.crc, castagnoli, p)
	return len(p), nil
}

func (s *scope) checksumOf(command ...string) (sum checksum) {
	s.pipe(nil, &sum, command...)
	return sum
}

// writeNoise creates a file in writes of 1 MiB, and fsyncs it.
func writeNoise(name string, size int64) (sum checksum) {
	file := must(os.Create(name))
	defer file.Close()
	must(io.CopyBuffer(io.MultiWriter(file, &sum), noise(0, size), make([]byte, 1<<20)))
	check(file.Sync())
	return sum
}
