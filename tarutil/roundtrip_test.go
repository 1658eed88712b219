package tarutil

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/trees"
)

func TestRandomTreesRoundTrip(t *testing.T) {
	for seed := range testenv.Scale[uint64](3, 6) {
		compression := []Compression{Zstd, Gzip, Plain}[seed%3]
		t.Run(fmt.Sprint(seed, compression), func(t *testing.T) {
			t.Parallel()
			src := trees.TempDir(t)
			trees.Generate(t, src, seed, trees.Options{})
			want := trees.Scan(t, src)
			archive, wrote := persist(t, src, WriteOptions{Compression: compression})
			wantEqual(t, "digest", wrote.SHA256, fmt.Sprintf("%x", sha256.Sum256(archive)))
			wantEqual(t, "members", wrote.Members, int64(len(want)))

			dir, read := hydrate(t, archive, ReadOptions{SHA256: wrote.SHA256})
			want.Check(t, dir, 0)
			if !reflect.DeepEqual(wrote, read) {
				t.Errorf("summaries differ:\nwrote %+v\n read %+v", wrote, read)
			}
			var st unix.Stat_t
			must(t, unix.Stat(filepath.Join(dir, "huge"), &st))
			if st.Blocks > 1000 {
				t.Errorf("the sparse file came back with %d blocks", st.Blocks)
			}
			want.Check(t, archives.ExtractGNU(t, archive), 0)
			want.Check(t, archives.ExtractPython(t, archive), archives.PythonIgnores)
		})
	}
}

func TestProducers(t *testing.T) {
	for seed, p := range archives.Producers() {
		t.Run(p.Name, func(t *testing.T) {
			t.Parallel()
			src := trees.TempDir(t)
			trees.Generate(t, src, uint64(seed), p.Tree)
			archive := p.Make(t, src)
			dir, summary := hydrate(t, archive, ReadOptions{})
			trees.Equal(t, archives.ExtractGNU(t, archive), dir, p.Ignore)
			wantEqual(t, "archive bytes", summary.ArchiveBytes, int64(len(archive)))
			if summary.Files < 10 {
				t.Errorf("only %d files were compared", summary.Files)
			}
		})
	}
}

// GNU tar is no reference for these: it does not undo libarchive's escapes.
func TestBsdtarBothWays(t *testing.T) {
	t.Parallel()
	src := trees.TempDir(t)
	trees.Generate(t, src, 7, trees.Options{Tame: true})
	dir, _ := hydrate(t, archives.Run(t, src, nil, "bsdtar", "-cf", "-", "--format=pax", "."), ReadOptions{})
	trees.Equal(t, src, dir, 0)

	archive, _ := persist(t, src, WriteOptions{})
	dir = trees.TempDir(t)
	archives.Run(t, dir, archive, "bsdtar", "-xpf", "-")
	trees.Equal(t, src, dir, trees.Xattrs|trees.Root)
}

func TestSameBytesOnAnyNumberOfCores(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	var dirs [2]string
	for i := range dirs {
		dirs[i] = tree(t, "seq 900000 > long; touch -d @1 long")
		trees.Generate(t, dirs[i], 3, trees.Options{Entries: 40})
	}
	for _, c := range []Compression{Zstd, Gzip, Plain} {
		runtime.GOMAXPROCS(1)
		one, _ := persist(t, dirs[0], WriteOptions{Compression: c})
		runtime.GOMAXPROCS(7)
		if many, _ := persist(t, dirs[1], WriteOptions{Compression: c}); !bytes.Equal(one, many) {
			t.Errorf("%s: the archives differ", c)
		}
	}
}

func TestVenvStillRuns(t *testing.T) {
	t.Parallel()
	src := tree(t, `python3 -m venv --without-pip venv
		echo 'answer = 42' > "$(venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/installed.py"`)
	archive, _ := persist(t, src, WriteOptions{})
	dir, _ := hydrate(t, archive, ReadOptions{})
	trees.Equal(t, src, dir, 0)
	must(t, os.RemoveAll(src))
	wantEqual(t, "output", sh(t, dir, "venv/bin/python -c 'import installed; print(installed.answer)'"), "42\n")
	if err := validate(t, archive, ReadOptions{Strict: true}); err == nil || !strings.Contains(err.Error(), "venv/bin/python") {
		t.Errorf("strict mode said %v of the interpreter's symlink", err)
	}
}

func TestPathsLongerThanTheKernelTakes(t *testing.T) {
	t.Parallel()
	deep := strings.Repeat(strings.Repeat("d", 250)+"/", 20)
	limits := Limits{NameLength: 8000}
	dir, _ := hydrate(t, archives.Tar(archives.File(deep+"f", "x"), archives.HardLink("h", deep+"f")), ReadOptions{Limits: limits})
	archive, _ := persist(t, dir, WriteOptions{Limits: limits})
	got, _ := listing(t, archive, ReadOptions{Limits: limits})
	if !strings.HasSuffix(got, deep+"f=x h=>"+deep+"f") {
		t.Errorf("the listing ends in %q", got[len(got)-100:])
	}
}
