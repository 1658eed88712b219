package wsfs_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/testenv/trees"
	"wsfs/tarutil"
)

func TestRandomTreesRoundTrip(t *testing.T) {
	for seed, name := range []string{"a.tar.zst", "a.tar.gz", "a.tar"} {
		t.Run(name, func(t *testing.T) {
			if seed > 0 {
				testenv.Long(t) // package tarutil runs each compression
			}
			env := testenv.MinIO(t)
			h, other := hosts.New(t, env), hosts.New(t, env)
			m, archive := h.Mount("ws"), filepath.Join(t.TempDir(), name)
			trees.Generate(t, m.Dir, uint64(seed), trees.Options{})
			want := trees.Scan(t, m.Dir)
			var first, again, elsewhere tarutil.Summary
			h.JSON(&first, "persist", "ws", archive)
			expect(t, "compression", first.Compression, []tarutil.Compression{tarutil.Zstd, tarutil.Gzip, tarutil.Plain}[seed])
			h.Run("snapshot", "ws", "s")
			h.JSON(&again, "persist", "ws@s", archive)
			other.JSON(&elsewhere, "persist", "ws@s", archive)
			expect(t, "digest of a second run", again.SHA256, first.SHA256)
			expect(t, "digest on a second host", elsewhere.SHA256, first.SHA256)

			data := []byte(content(t, archive))
			want.Check(t, archives.ExtractGNU(t, data), 0)
			want.Check(t, archives.ExtractPython(t, data), archives.PythonIgnores)
			dir := trees.TempDir(t)
			h.Run("hydrate", "--dir", dir, archive)
			want.Check(t, dir, 0)

			other.Run("hydrate", "copy", archive)
			copied := other.Mount("copy")
			want.Check(t, copied.Dir, 0)
			// Then over a tree that the kernel has cached, by way of a directory.
			dir = trees.TempDir(t)
			trees.Generate(t, dir, uint64(seed+10), trees.Options{})
			other.Shell(".", fmt.Sprintf("wsfs persist --dir %q - | wsfs hydrate copy -", dir))
			trees.Equal(t, dir, copied.Dir, 0)
			h.Run("fsck", "--data")
		})
	}
}

func TestArchivesOfOtherPrograms(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	m := h.Mount("ws")
	for seed, p := range archives.Producers() {
		t.Run(p.Name, func(t *testing.T) {
			if seed%4 != 0 {
				testenv.Long(t) // package tarutil reads the archives of them all
			}
			dir := trees.TempDir(t)
			trees.Generate(t, dir, uint64(seed), p.Tree)
			archive := p.Make(t, dir)
			if r := h.Try("hydrate", "ws", tempFile(t, archive)); r.Code != 0 {
				t.Fatal(r)
			}
			trees.Equal(t, archives.ExtractGNU(t, archive), m.Dir, p.Ignore)
		})
	}
	h.Run("fsck", "--data")
}

func TestVenvRunsAfterRoundTrip(t *testing.T) {
	env := testenv.MinIO(t)
	h, other := hosts.New(t, env), hosts.New(t, env)
	m, archive := h.Mount("ws"), filepath.Join(t.TempDir(), "venv.tgz")
	h.Shell(m.Dir, `python3 -m venv --without-pip venv; cd venv/lib/python*/site-packages; echo 'answer = 42' > mine.py`)
	h.Run("persist", "ws", archive)
	m.Unmount()
	expectIn(t, fails(t, other, 1, tarutil.ErrorCode, "hydrate", "copy", archive, "--strict").Member, "venv/bin/python")
	other.Run("hydrate", "copy", archive)
	other.MountOn(m.Dir, "copy")
	out := other.Shell(m.Dir, `. venv/bin/activate; python -c 'import mine, sys; print(mine.answer, sys.prefix)'`)
	expect(t, "python", out, "42 "+m.Path("venv")+"\n")
}
