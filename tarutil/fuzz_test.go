package tarutil

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"path"
	"reflect"
	"strings"
	"testing"
	"time"

	"wsfs/internal/testenv/archives"
)

// FuzzReader checks the promises that let a consumer apply entries blindly.
func FuzzReader(f *testing.F) {
	for _, bad := range archives.Hostile(f, "/outside") {
		if len(bad.Data) < 8<<10 {
			f.Add(bad.Data, bad.Strict, uint8(0))
		}
	}
	src := tree(f, "mkdir d; truncate -s 1M d/holes; echo x >> d/holes; ln d/holes h; ln -s ../h d/s; : > ._d")
	for _, format := range []string{"gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax"} {
		f.Add([]byte(sh(f, src, "tar -cSb1 -f - . --format="+format)), true, uint8(1))
	}
	const text = "u::rw,u:5:r,g:staff:w,g::-,m::r,o::-"
	f.Add(archives.Tar(archives.PAX("SCHILY.acl.access", text, "SCHILY.acl.default", text), archives.Dir("d"), archives.Member{Type: '3', Name: "d/w"}), false, uint8(0))
	f.Fuzz(func(t *testing.T, archive []byte, strict bool, strip uint8) {
		r, err := NewReader(t.Context(), bytes.NewReader(resealed(archive)),
			ReadOptions{Strict: strict, StripComponents: int(strip % 3), Limits: Limits{Bytes: 1 << 22, Members: 1000}})
		must(t, err)
		defer r.Close()
		types := map[string]Type{".": Dir}
		for err == nil {
			var e *Entry
			if e, err = r.Next(); err == nil {
				checkEntry(t, types, e)
				checkRuns(t, r, e)
			}
		}
		if _, refused := errors.AsType[*Error](err); !refused && !errors.Is(err, io.EOF) {
			t.Fatalf("neither accepted nor refused: %v", err)
		}
	})
}

// resealed repairs the checksums of headers, so that mutations get past them.
func resealed(archive []byte) []byte {
	archive = bytes.Clone(archive)
	for p := archive; len(p) >= blockSize; p = p[blockSize:] {
		if b := (*block)(p); bytes.HasPrefix(b.at(fieldMagic), []byte("ustar")) {
			b.setNumber(fieldChecksum, b.sum())
		}
	}
	return archive
}

func checkEntry(t *testing.T, types map[string]Type, e *Entry) {
	if !fs.ValidPath(strings.ToValidUTF8(e.Path, "?")) || e.Type < File || e.Type > FIFO && e.Type != Whiteout || e.Mode > 0o7777 || e.Size < 0 {
		t.Fatalf("invalid entry %+v", e)
	}
	kind := e.Type
	if kind == HardLink {
		if kind = types[e.Link]; kind == 0 || kind == Dir || e.Link == e.Path {
			t.Fatalf("%q is a hard link to the %s %q", e.Path, kind, e.Link)
		}
	}
	if old, ok := types[e.Path]; ok && (old == Dir) != (kind == Dir) {
		t.Fatalf("%q was a %s and is a %s", e.Path, old, kind)
	}
	types[e.Path] = kind
	for dir := path.Dir(e.Path); dir != "."; dir = path.Dir(dir) {
		if old, ok := types[dir]; ok && old != Dir {
			t.Fatalf("%q lies beneath a %s", e.Path, old)
		}
		types[dir] = Dir
	}
}

func checkRuns(t *testing.T, r *Reader, e *Entry) {
	for end := int64(0); ; {
		offset, data, err := r.ReadRun()
		if err != nil {
			return
		}
		if len(data) == 0 || offset < end || offset > e.Size-int64(len(data)) {
			t.Fatalf("%q of size %d has %d bytes at %d, after %d", e.Path, e.Size, len(data), offset, end)
		}
		end = offset + int64(len(data))
	}
}

// FuzzEntry checks that the Reader returns whatever the Writer took.
func FuzzEntry(f *testing.F) {
	f.Add("name", "", "user.a=%3D", "\x00\n", int64(-5), uint32(7), uint32(1<<31))
	f.Add(strings.Repeat("\xff", 200), strings.Repeat("/", 101), "user.b", "", int64(1<<40), uint32(0), uint32(0))
	f.Fuzz(func(t *testing.T, name, link, xattr, value string, sec int64, nsec, id uint32) {
		e := &Entry{
			Path: name, Type: FIFO, Link: link, Mode: id & 0o7777, UID: id, GID: nsec,
			ModTime: time.Unix(sec/2, int64(nsec%1e9)), Xattrs: map[string]string{xattr: value},
		}
		if link != "" {
			e.Type = Symlink
		}
		var buf bytes.Buffer
		w, err := NewWriter(&buf, WriteOptions{Compression: Plain})
		must(t, err)
		if w.Add(e, Content{}) != nil {
			return
		}
		_, err = w.Close()
		must(t, err)
		r, err := NewReader(t.Context(), &buf, ReadOptions{})
		must(t, err)
		defer r.Close()
		_, err = r.Next()
		must(t, err)
		if got, err := r.Next(); err != nil || !reflect.DeepEqual(got, e) {
			t.Fatalf("wrote %+v, read %+v, %v", e, got, err)
		}
	})
}

func FuzzPAX(f *testing.F) {
	f.Add("12 mtime=-1\n30 LIBARCHIVE.xattr.a%20b=AQI\n")
	f.Fuzz(func(t *testing.T, text string) {
		_ = parsePAX(text, func(key, value string) error { // any text may be refused
			if when, ok := parsePAXTime(value); ok && when.Unix() > -maxInt64 {
				if again, _ := parsePAXTime(formatPAXTime(when)); !again.Equal(when) {
					t.Errorf("%q came back as %v", value, again)
				}
			}
			var again string
			must(t, parsePAX(string(appendPAX(nil, key, value)), func(k, v string) error { again = k + "=" + v; return nil }))
			wantEqual(t, "record", again, key+"="+value)
			return nil
		})
	})
}

func FuzzNumber(f *testing.F) {
	f.Add([]byte(" 0000644 \x00\x00\x00"))
	f.Add(bytes.Repeat([]byte{0xff}, 12))
	f.Fuzz(func(t *testing.T, text []byte) {
		var b block
		copy(b.at(fieldSize), text)
		if n, ok := parseNumber(b.at(fieldSize)); ok {
			b.setNumber(fieldSize, n)
			again, _ := parseNumber(b.at(fieldSize))
			wantEqual(t, "number", again, n)
		}
	})
}

func FuzzFrame(f *testing.F) {
	f.Add(archives.Inflate([]byte("head"), 128<<10), 4+128<<10)
	f.Fuzz(func(t *testing.T, frame []byte, length int) {
		if checkFrame(frame, length) == nil && (checkFrame(frame[:len(frame)-1], length) == nil || checkFrame(append(frame, 0), length) == nil) {
			t.Error("a frame has two lengths")
		}
	})
}

func FuzzPattern(f *testing.F) {
	f.Add(`a/**/[![:digit:]x-z]\*?`, "a/b/c/d*e")
	f.Fuzz(func(t *testing.T, line, name string) {
		if p, err := parsePattern(line); err == nil {
			if parts := strings.Split(name, "/"); p.matches(parts, false) && !p.matches(parts, true) {
				t.Errorf("%q matches %q as a file only", line, name)
			}
		}
		if clean, _ := cleanName(name, 0); clean != name || name == "" || strings.HasSuffix(name, "\r") {
			return
		}
		var escaped []byte
		for _, c := range []byte(name) {
			escaped = append(escaped, '\\', c)
		}
		if p, err := parsePattern(string(escaped)); err != nil || !p.matches(strings.Split(name, "/"), false) {
			t.Errorf("%q does not match itself when escaped: %v", name, err)
		}
	})
}
