package tarutil

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"

	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/trees"
)

func TestExcludeAndSkip(t *testing.T) {
	src := tree(t, `mkdir -p cache/deep 'we*rd' weird; printf 123 > cache/deep/a; printf 45 > a.log
		ln a.log b; ln a.log c; touch keep.log 'we*rd/x'; mkfifo p; ln p q`)
	must(t, unix.Mknod(filepath.Join(src, "sock"), unix.S_IFSOCK|0o600, 0))
	archive, s := persist(t, src, WriteOptions{Exclude: []string{"*.log", "!keep.log", "cache/", "!cache/deep"}, Skip: []string{"./we*rd/"}})
	got, _ := listing(t, archive, ReadOptions{})
	wantEqual(t, "entries", got, "./ b=45 c=>b keep.log= p| q| weird/")
	wantEqual(t, "excluded", fmt.Sprint(paths(s.Excluded), " ", s.Excluded.Count, s.Excluded.Bytes), "a.log cache we*rd 6 5")
	wantEqual(t, "left out", paths(s.LeftOut), "sock")
	wantEqual(t, "changed", paths(s.Changed), "q")
}

func TestReportsAreBounded(t *testing.T) {
	w, err := NewWriter(io.Discard, WriteOptions{})
	must(t, err)
	for i := range 250 {
		must(t, w.Add(&Entry{Path: fmt.Sprintf("%03d", i), Type: Device}, Content{}))
	}
	s, err := w.Close()
	must(t, err)
	wantEqual(t, "count and notes", fmt.Sprint(s.LeftOut.Count, len(s.LeftOut.First)), "250 100")
}

func TestPortable(t *testing.T) {
	src := tree(t, `mkdir d 'b\s'; touch 'b\s/in'; printf 1 > a:b; ln a:b d/h; mkfifo p; truncate -s 3 holes
		ln -s /workspace/a:b d/abs; ln -s "$PWD" d/top; ln -s /workspaces d/near; ln -s /workspace/../etc d/out; ln -s ../x up`)
	archive, s := persist(t, src, WriteOptions{Portable: true, Roots: []string{"/workspace/"}})
	got, _ := listing(t, archive, ReadOptions{Strict: true})
	wantEqual(t, "entries", got, "./ a:b=1 d/ d/abs->../a:b d/h=1 d/top->.. holes=\x00\x00\x00")
	wantEqual(t, "left out", fmt.Sprint(paths(s.LeftOut), " ", s.LeftOut.Count), `b\s d/near d/out p up 6`)
	wantEqual(t, "changed", paths(s.Changed), "d/abs d/h d/top")

	src = trees.TempDir(t)
	trees.Generate(t, src, 1, trees.Options{NoHuge: true})
	archive, s = persist(t, src, WriteOptions{Portable: true})
	wantEqual(t, "entries accounted for", s.Members+s.LeftOut.Count, int64(len(trees.Scan(t, src))))
	archives.Run(t, "", archive, "python3", "-c", `import posixpath as p, sys, tarfile
for m in tarfile.open(fileobj=sys.stdin.buffer, mode="r|"):
    assert (m.isdir() or m.isreg() or m.issym()) and not m.issparse(), m
    assert (m.name + "/").startswith("./") and "\\" not in m.name, m
    assert p.normpath(p.join(p.dirname(m.name), m.linkname)).split("/")[0] not in ("", ".."), m`)
}

func TestOwnAppleDoubleFileSurvives(t *testing.T) {
	got, _ := listing(t, written(t, WriteOptions{}, func(w *Writer) {
		must(t, w.Add(fileEntry("._f", int64(len(appleDouble))), dense(appleDouble)))
		must(t, w.Add(fileEntry("f", 0), Content{}))
	}), ReadOptions{})
	wantEqual(t, "entries", got, "./ ._f="+appleDouble+" f=")
}

func TestFramesAreTakenOver(t *testing.T) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedBetterCompression))
	must(t, err)
	chunk := bytes.Repeat([]byte("some text "), 13000)
	frame, n := encoder.EncodeAll(chunk, nil), int64(len(chunk))
	want := make([]byte, 1<<20)
	copy(want[700:], string(chunk)+"mid")
	copy(want[500_001:], chunk)
	for _, opts := range []WriteOptions{{Compression: Zstd}, {Compression: Gzip}, {Portable: true}} {
		archive := written(t, opts, func(w *Writer) {
			must(t, w.Add(fileEntry("f", 1<<20), Content{
				Extents: func() ([]Extent, error) { return []Extent{{700, n}, {700 + n, 3}, {500_001, n}}, nil },
				Copy: func(d *DataWriter) error {
					must(t, d.WriteFrameAt(frame, 700, len(chunk)))
					_, err := d.WriteAt([]byte("mid"), 700+n)
					return cmp.Or(err, d.WriteFrameAt(frame, 500_001, len(chunk)))
				},
			}))
		})
		ours, _ := hydrate(t, archive, ReadOptions{})
		for _, dir := range []string{ours, archives.ExtractGNU(t, archive)} {
			if readFile(t, dir+"/f") != string(want) {
				t.Errorf("%+v: %s/f has other content", opts, dir)
			}
		}
		if opts.Compression == Zstd {
			wantEqual(t, "frames taken over", bytes.Count(archive, frame), 2)
		}
	}
	for _, bad := range [][]byte{nil, chunk, frame[:len(frame)-1], bytes.Repeat(frame, 2), encoder.EncodeAll(chunk[1:], nil)} {
		if checkFrame(bad, len(chunk)) == nil {
			t.Errorf("a bad frame of %d bytes was taken", len(bad))
		}
	}
}

func TestFileOver8GiB(t *testing.T) {
	const size = 9 << 30
	for _, sparse := range []bool{false, true} {
		var h headerEncoder
		stored, sparseMap := int64(size), []byte(nil)
		if sparse {
			sparseMap = formatDataMap([]Extent{{512, size - 512}}, size)
		}
		head := append(h.encode(fileEntry("f", size), stored, sparse), sparseMap...)
		header, err := tar.NewReader(bytes.NewReader(head)).Next()
		must(t, err)
		wantEqual(t, "size for archive/tar", header.Size, size)

		r, err := NewReader(t.Context(), bytes.NewReader(head), ReadOptions{})
		must(t, err)
		e, err := r.Next()
		must(t, err)
		wantEqual(t, "size", e.Size, size)
		wantEqual(t, "data", r.Summary().Bytes, stored-int64(len(sparseMap)))
		r.Close()

		// With the data as a hole, other programs can seek to the next member.
		file := filepath.Join(t.TempDir(), "a.tar")
		f, err := os.Create(file)
		must(t, err)
		_, err = f.Write(head)
		must(t, err)
		_, err = f.WriteAt(archives.Tar(archives.File("next", "")), int64(len(head)-len(sparseMap))+stored)
		must(t, errors.Join(err, f.Close()))
		wantEqual(t, "GNU tar", sh(t, "", "tar -tf "+file), "./f\nnext\n")
		wantEqual(t, "Python", sh(t, "", "python3 -m tarfile -l "+file), "./f \nnext \n")
	}
}

func TestTooManyExtentsAreJoined(t *testing.T) {
	extents := make([]Extent, maxExtents+1)
	for i := range extents {
		extents[i] = Extent{int64(i) * 1024, 1}
	}
	stored := storedExtents(extents, 1<<40)
	if len(stored) >= maxExtents || stored[0].Offset != 0 || stored[len(stored)-1].end() < extents[maxExtents].end() {
		t.Errorf("got %d extents, from %v", len(stored), stored[0])
	}
}

func TestWholeSecondsNeedNoPAXHeader(t *testing.T) {
	var h headerEncoder
	e := fileEntry(strings.Repeat("d", 150)+"/\xff"+strings.Repeat("f", 99), 0)
	wantEqual(t, "header bytes", len(h.encode(e, 0, false)), blockSize)
}

func TestWriterAndReaderShareLimits(t *testing.T) {
	src := tree(t, "mkdir -p a/b; printf 12345 > a/b/file; truncate -s 100G sparse")
	exact := Limits{Bytes: 5, Members: 5, Depth: 3, NameLength: 8}
	archive, _ := persist(t, src, WriteOptions{Limits: exact})
	must(t, validate(t, archive, ReadOptions{Limits: exact}))
	for flag, limits := range map[string]Limits{
		"--max-bytes": {Bytes: 4}, "--max-members": {Members: 3}, "--max-depth": {Depth: 2}, "--max-name-length": {NameLength: 7},
	} {
		_, err := ArchiveDir(t.Context(), io.Discard, src, WriteOptions{Limits: limits})
		wantRefusal(t, err, "a/b/file", flag)
		wantRefusal(t, validate(t, archive, ReadOptions{Limits: limits}), "./a/b/file", flag)
	}
}

func TestFailedWriterNeverEndsTheArchive(t *testing.T) {
	for want, add := range map[string]func(*Writer) error{
		"ends early":    func(w *Writer) error { return w.Add(fileEntry("f", 2), dense("1")) },
		"next data":     func(w *Writer) error { return w.Add(fileEntry("f", 2), dense("123")) },
		"depth-first":   func(w *Writer) error { return w.Add(fileEntry("d/f", 0), Content{}) },
		"not clean":     func(w *Writer) error { return w.Add(fileEntry("./f", 0), Content{}) },
		"added before":  func(w *Writer) error { return w.Add(fileEntry("big", 0), Content{}) },
		"store is down": func(w *Writer) error { return w.Add(fileEntry("f", 1), failing("store is down")) },
	} {
		var buf bytes.Buffer
		w, err := NewWriter(&buf, WriteOptions{Compression: Plain})
		must(t, err)
		must(t, w.Add(fileEntry("big", batchSize), dense(strings.Repeat("x", batchSize))))
		wantFailure(t, add(w), want)
		_, err = w.Close()
		wantFailure(t, err, want)
		wantRefusal(t, validate(t, buf.Bytes(), ReadOptions{}), "./big", "truncated")
	}
	full := writerFunc(func([]byte) (int, error) { return 0, unix.ENOSPC })
	if _, err := ArchiveDir(t.Context(), full, t.TempDir(), WriteOptions{}); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("got %v from a full disk", err)
	}
}

func failing(text string) Content {
	return Content{Copy: func(*DataWriter) error { return errors.New(text) }}
}

func TestWriteOptions(t *testing.T) {
	for want, opts := range map[string]WriteOptions{
		"cannot use zstd": {Portable: true, Compression: Zstd},
		"choose zstd":     {Compression: Xz},
		"not closed":      {Exclude: []string{"[a"}},
		"relative to it":  {Skip: []string{"/abs"}},
		"negative":        {Limits: Limits{Depth: -1}},
	} {
		_, err := NewWriter(io.Discard, opts)
		wantFailure(t, err, want)
	}
	for name, want := range map[string]Compression{"a.tar": Plain, "A.TGZ": Gzip, "s3://b/a.tar.zst": Zstd, "-": "", "a.tar/b": ""} {
		got, err := CompressionForName(name)
		must(t, err)
		wantEqual(t, name, got, want)
	}
	_, err := CompressionForName("a.tar.xz")
	wantFailure(t, err, ".tar.zst")
}
