package tarutil

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"

	"wsfs/internal/testenv"
	ar "wsfs/internal/testenv/archives"
)

const appleDouble = appleDoubleMagic + "Mac OS X        "

func TestAccepted(t *testing.T) {
	m := func(members ...ar.Member) []ar.Member { return members }
	for _, c := range []struct {
		name          string
		opts          ReadOptions
		members       []ar.Member
		want, dropped string
	}{
		{name: "no members", opts: ReadOptions{AllowEmpty: true}},
		{name: "untidy names", members: m(ar.Dir("./"), ar.File(".//a/./b", "1"), ar.File("old/", "")), want: "./ a/b=1 old/"},
		{name: "name like a magic number", members: m(ar.File("BZh91AY&SY", "1")), want: "BZh91AY&SY=1"},
		{name: "later replaces earlier", members: m(ar.Symlink("a", "/x"), ar.File("a", "1"), ar.Dir("d"), ar.Dir("d")), want: "a->/x a=1 d/ d/"},
		{name: "link to itself", members: m(ar.File("a", "1"), ar.HardLink("./a", "a")), want: "a=1"},
		{name: "link to a link", members: m(ar.File("a", "1"), ar.HardLink("b", "./a"), ar.HardLink("c", "b")), want: "a=1 b=>a c=>b"},
		{name: "volume label", members: m(ar.Member{Type: 'V', Name: "label"}, ar.File("a", "1")), want: "a=1"},
		{
			name: "strict", opts: ReadOptions{Strict: true},
			members: m(ar.Symlink("a/b/s", "../../c"), ar.Symlink("c", "a/../a/b/s"), ar.Symlink("d", "c/e")),
			want:    "a/b/s->../../c c->a/../a/b/s d->c/e",
		},
		{
			name: "strip", opts: ReadOptions{StripComponents: 2},
			members: m(ar.Dir("./top/"), ar.File("./short", ""), ar.File("./top/a", "1"), ar.HardLink("x/y/b", "./top/a"), ar.Symlink("x/y/s", "p/q/r")),
			want:    "a=1 b=>a s->p/q/r", dropped: "./short",
		},
		{
			name: "macOS metadata",
			members: m(ar.File("._.", appleDouble), ar.Dir("./"), ar.File("./._d", appleDouble), ar.Dir("./d/"),
				ar.File("./d/._f", appleDouble), ar.PAX("mtime", "1.5"), ar.File("./d/f", "1")),
			want: "./ d/ d/f=1", dropped: "._. ./._d ./d/._f",
		},
		{
			name: "macOS metadata of a stripped directory", opts: ReadOptions{StripComponents: 1},
			members: m(ar.File("._top", appleDouble), ar.Dir("top/"), ar.File("top/f", "1")), want: "f=1", dropped: "._top",
		},
		{name: "._ of other content", members: m(ar.File("._f", "mine"), ar.File("f", "1")), want: "._f=mine f=1"},
		{
			name: "._ without its sibling", members: m(ar.File("._f", appleDouble), ar.File("g", "1"), ar.File("._g", appleDouble)),
			want: "._f=" + appleDouble + " g=1 ._g=" + appleDouble,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			got, summary := listing(t, ar.Tar(c.members...), c.opts)
			wantEqual(t, "entries", got, c.want)
			wantEqual(t, "dropped", paths(summary.LeftOut)+paths(summary.Excluded), c.dropped)
			must(t, validate(t, ar.Tar(c.members...), c.opts))
		})
	}
}

func TestStripRefusals(t *testing.T) {
	strip := ReadOptions{StripComponents: 1}
	wantRefusal(t, validate(t, ar.Tar(ar.File("a", "")), strip), "", "leaves nothing")
	wantRefusal(t, validate(t, ar.Tar(ar.File("../a", "")), strip), "../a", `".."`)
	wantRefusal(t, validate(t, ar.Tar(ar.File("a", ""), ar.HardLink("d/b", "a")), strip), "d/b", "stripping")
}

func TestGlobalAndTextACLRecords(t *testing.T) {
	global := ar.PAX("mtime", "-1.25", "uid", "7")
	global.Type = 'g'
	archive := ar.Tar(global, ar.PAX("uid", "8", "SCHILY.acl.access", "user::rw-,user:5:r--,mask::r--"), ar.File("f", ""))
	r, err := NewReader(t.Context(), bytes.NewReader(archive), ReadOptions{})
	must(t, err)
	defer r.Close()
	e, err := r.Next()
	must(t, err)
	wantEqual(t, "uid", e.UID, 8)
	wantEqual(t, "mtime", e.ModTime.UnixMilli(), -1250)
	wantEqual(t, "changed", paths(r.Summary().Changed), "f")
}

func TestCompressionsAndDigest(t *testing.T) {
	plain := ar.Tar(ar.File("f", "data"))
	for _, c := range []Compression{Gzip, Zstd, Xz, Bzip2} {
		whole := ar.Compress(t, string(c), plain)
		forms := map[string][]byte{
			"whole":       whole,
			"padded":      slices.Concat(whole, make([]byte, 10240-len(whole))),
			"two streams": slices.Concat(ar.Compress(t, string(c), plain[:700]), ar.Compress(t, string(c), plain[700:])),
		}
		if c == Zstd {
			forms["skippable frame"] = slices.Concat([]byte("\x50\x2a\x4d\x18\x02\x00\x00\x00hi"), whole)
		}
		for form, archive := range forms {
			t.Run(string(c)+" "+form, func(t *testing.T) {
				digest := fmt.Sprintf("%X", sha256.Sum256(archive))
				summary, err := Validate(t.Context(), iotest.OneByteReader(bytes.NewReader(archive)), ReadOptions{SHA256: digest})
				must(t, err)
				wantEqual(t, "compression", summary.Compression, c)
				wantRefusal(t, validate(t, archive, ReadOptions{SHA256: strings.Repeat("0", 64)}), "", strings.ToLower(digest))
			})
		}
		for n := range len(whole) {
			if _, refused := errors.AsType[*Error](validate(t, whole[:n], ReadOptions{})); !refused {
				t.Errorf("%s cut to %d of %d bytes was not refused", c, n, len(whole))
			}
		}
	}
	wantFailure(t, validate(t, plain, ReadOptions{SHA256: "abc"}), "64 hexadecimal digits")
}

func TestSourceFailureIsNotABadArchive(t *testing.T) {
	plain := ar.Tar(ar.File("f", strings.Repeat("data", 1000)))
	for _, archive := range [][]byte{
		plain, ar.Compress(t, "gzip", plain), ar.Compress(t, "zstd", plain), ar.Compress(t, "xz", plain), ar.Compress(t, "bzip2", plain),
	} {
		for _, cause := range []error{errors.New("disk on fire"), io.ErrUnexpectedEOF, fmt.Errorf("connection: %w", io.EOF)} {
			for _, n := range []int{0, len(archive) / 2, len(archive)} {
				_, err := Validate(t.Context(), io.MultiReader(bytes.NewReader(archive[:n]), iotest.ErrReader(cause)), ReadOptions{})
				wantFailure(t, err, cause.Error())
				if errors.Is(err, io.EOF) || !errors.Is(err, cause) && !errors.Is(cause, io.EOF) {
					t.Errorf("%v does not stand for %v", err, cause)
				}
			}
		}
	}
}

func TestStalledSource(t *testing.T) {
	stalled := func(head []byte, then func()) io.Reader {
		return io.MultiReader(bytes.NewReader(head), readerFunc(func([]byte) (int, error) {
			then()
			<-t.Context().Done()
			return 0, io.EOF
		}))
	}
	ctx, cancel := context.WithCancel(t.Context())
	if _, err := Validate(ctx, stalled(ar.File("f", "").Append(nil), cancel), ReadOptions{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want a cancellation", err)
	}
	_, err := Validate(t.Context(), stalled(ar.File("/f", "").Append(nil), func() {}), ReadOptions{})
	wantRefusal(t, err, "/f", "absolute")
}

func TestBombs(t *testing.T) {
	bigHeader := ar.PAX("comment", strings.Repeat("x", 1<<20))
	for _, c := range []struct {
		name           string
		archive        []byte
		limits         Limits
		member, reason string
	}{
		{"one file", ar.Bomb(300 << 30), Limits{}, "bomb", "--max-bytes"},
		{"lowered limit", ar.Bomb(1 << 30), Limits{Bytes: 1 << 20}, "bomb", "--max-bytes"},
		{"padding", ar.Inflate(ar.File("f", "").Append(nil), 100<<30), Limits{}, "", "padding"},
		{"headers", ar.Tar(bigHeader, ar.File("a", ""), bigHeader, ar.File("b", "")), Limits{Bytes: 1 << 20}, "b", "--max-bytes"},
		{"one name again and again", ar.Tar(slices.Repeat([]ar.Member{ar.File("f", "")}, 11)...), Limits{Members: 10}, "f", "--max-members"},
		{"implied directories", ar.Tar(ar.File("a/b/c/d", "")), Limits{Members: 3}, "a/b/c/d", "--max-members"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			wantRefusal(t, validate(t, c.archive, ReadOptions{Limits: c.limits}), c.member, c.reason)
			runtime.ReadMemStats(&after)
			if n := (after.TotalAlloc - before.TotalAlloc) >> 20; n > 32 {
				t.Errorf("refusing it allocated %d MiB", n)
			}
		})
	}
	must(t, validate(t, ar.Bomb(1<<20), ReadOptions{Limits: Limits{Bytes: 1 << 20}}))
}

func TestManyMembersInLittleMemory(t *testing.T) {
	members := testenv.Scale(250_000, 1_000_000)
	var (
		header headerEncoder
		buf    bytes.Buffer
		made   int
	)
	dir := strings.Repeat("d", 80) + "/"
	r, err := NewReader(t.Context(), readerFunc(func(p []byte) (int, error) {
		for ; buf.Len() < len(p) && made < members; made++ {
			buf.Write(header.encode(fileEntry(dir+strconv.Itoa(made), 0), 0, false))
		}
		return buf.Read(p)
	}), ReadOptions{})
	must(t, err)
	defer r.Close()
	for range members {
		if _, err := r.Next(); err != nil {
			t.Fatal(err)
		}
	}
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	t.Logf("heap: %d MiB", stats.HeapAlloc>>20)
	if stats.HeapAlloc > 64*uint64(members) {
		t.Error("that is more than 64 bytes for each member")
	}
	wantEqual(t, "members", r.Summary().Members, int64(members))
}
