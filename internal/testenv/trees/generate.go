// Package trees makes random directory trees for tests, and compares trees.
package trees

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Options says what Generate leaves out. The zero value asks for everything.
type Options struct {
	// Entries is the number of names to make; 0 means 120.
	Entries int
	// NoXattrs leaves out extended attributes.
	NoXattrs bool
	// NoOwners leaves everything to the caller. Only root gets other owners.
	NoOwners bool
	// NoHuge leaves out the sparse file of over 8 GiB, for tools that read holes.
	NoHuge bool
	// Tame keeps to what every tar format holds: short UTF-8 names and targets,
	// and times from 1970 to 2038.
	Tame bool
}

// TempDir is like t.TempDir, but can be cleaned up with read-only directories in it.
func TempDir(t testing.TB) string {
	t.Helper()
	dir := t.TempDir()
	t.Cleanup(func() {
		// Whatever this misses, the cleanup of t.TempDir reports.
		_ = filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
			if err == nil && d.IsDir() {
				_ = os.Chmod(path, 0o700)
			}
			return nil
		})
	})
	return dir
}

type generator struct {
	t     testing.TB
	opts  Options
	rand  *rand.Rand
	bytes *rand.ChaCha8
	root  string
	dirs  []string
	files []string
}

// Generate fills the empty directory dir with a tree that depends only on seed
// and opts. It has dense, empty and sparse files, hard links, symlinks of every
// sort, FIFOs, empty and read-only directories, extended attributes, odd names,
// modes, owners and times. Its owner can read all of it.
func Generate(t testing.TB, dir string, seed uint64, opts Options) {
	t.Helper()
	if opts.Entries == 0 {
		opts.Entries = 120
	}
	g := &generator{t: t, opts: opts, rand: rand.New(rand.NewPCG(seed, 0)), root: dir, dirs: []string{dir}}
	g.bytes = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)})
	// Taking turns gives even a small tree one of each.
	kinds := []func(string){g.dir, g.file, g.symlink, g.hardLink, g.sparse, g.file, g.fifo, g.dir, g.file, g.file}
	for i := range opts.Entries {
		kinds[i%len(kinds)](g.path(i))
	}
	if !opts.NoHuge {
		g.writeFile(filepath.Join(dir, "huge"), 9<<30+7, 0, 8<<30+4096)
	}
	for _, path := range slices.Backward(g.dirs[1:]) {
		g.attributes(path, pick(g, uint32(0o755), 0o755, 0o700, 0o555, 0o500, 0o1777, 0o2775), true)
	}
	g.attributes(dir, 0o755, true)
}

func pick[T any](g *generator, choices ...T) T { return choices[g.rand.IntN(len(choices))] }

func (g *generator) check(err error) {
	if err != nil {
		g.t.Helper()
		g.t.Fatalf("generate a tree: %v", err)
	}
}

func (g *generator) path(i int) string {
	parent := pick(g, g.dirs...)
	stem := pick(g, "a", "file", "with space", "-dash", ".hidden", "naïve-日本", "x=y%z", "*?[", "._own")
	if g.opts.Tame {
		if len(parent)-len(g.root) > 60 {
			parent = g.root
		}
	} else if g.rand.IntN(3) == 0 {
		if len(parent)-len(g.root) > 2000 {
			parent = g.root
		}
		stem = pick(g, "bad\xff\xfe", "line\nbreak", `back\slash`, "\x1b[31m",
			strings.Repeat("l", 90+g.rand.IntN(12)), strings.Repeat("L", 248), strings.Repeat("\xe9", 160))
	}
	return filepath.Join(parent, fmt.Sprint(stem, i))
}

func (g *generator) data(n int) []byte {
	p := make([]byte, n)
	_, _ = g.bytes.Read(p) // never fails
	if g.rand.IntN(2) == 0 {
		for i := range p {
			p[i] = "abc\n"[p[i]&3]
		}
	}
	return p
}

func (g *generator) dir(path string) {
	g.check(os.Mkdir(path, 0o700))
	g.dirs = append(g.dirs, path)
}

func (g *generator) file(path string) {
	size := pick(g, 0, 1, 511, 512, 513, 4096, g.rand.IntN(3000), g.rand.IntN(20_000), g.rand.IntN(400_000))
	g.check(os.WriteFile(path, g.data(size), 0o600))
	g.finishFile(path)
}

func (g *generator) sparse(path string) {
	size := int64(64<<10 + g.rand.IntN(1<<20))
	var offsets []int64
	for range pick(g, 0, 1, 2, 7, 30) {
		offsets = append(offsets, pick(g, 0, size-1, g.rand.Int64N(size), g.rand.Int64N(size), g.rand.Int64N(size)))
	}
	g.writeFile(path, size, offsets...)
}

func (g *generator) writeFile(path string, size int64, offsets ...int64) {
	f, err := os.Create(path)
	g.check(err)
	for _, offset := range offsets {
		_, err := f.WriteAt(g.data(1+g.rand.IntN(5000)), offset)
		g.check(err)
	}
	g.check(f.Truncate(size))
	g.check(f.Close())
	g.finishFile(path)
}

func (g *generator) finishFile(path string) {
	g.attributes(path, pick(g, uint32(0o644), 0o644, 0o755, 0o600, 0o444, 0o400, 0o4755, 0o2755, 0o666), true)
	g.files = append(g.files, path)
}

func (g *generator) hardLink(path string) { g.check(os.Link(pick(g, g.files...), path)) }

func (g *generator) fifo(path string) {
	g.check(unix.Mkfifo(path, 0o600))
	g.attributes(path, pick(g, uint32(0o644), 0o600), false)
}

func (g *generator) symlink(path string) {
	target := pick(g, "dangling", "/no/such/absolute", "../../../../outside", ".", "a//b/./c/", filepath.Base(path))
	if !g.opts.Tame && g.rand.IntN(2) == 0 {
		inside, err := filepath.Rel(filepath.Dir(path), pick(g, g.files...))
		g.check(err)
		target = pick(g, inside, "bad\xff", strings.Repeat("t", 100), strings.Repeat("long/", 200))
	}
	g.check(os.Symlink(target, path))
	g.attributes(path, 0, false)
}

// attributes sets no mode if mode is zero.
func (g *generator) attributes(path string, mode uint32, takesXattrs bool) {
	if takesXattrs && !g.opts.NoXattrs && g.rand.IntN(3) == 0 {
		for range 1 + g.rand.IntN(3) {
			name := pick(g, "user.plain", "user.a=b", "user.100%3D", "user.with space", "user.é")
			g.check(unix.Setxattr(path, name, g.data(pick(g, 0, 1, 20, 300)), 0))
		}
	}
	uid, gid := pick(g, 0, 0, 1000, 65534, 2_000_000), pick(g, 0, 0, 1000, 65534)
	if !g.opts.Tame && g.rand.IntN(8) == 0 {
		uid, gid = 3_000_000, 2_000_000_000
	}
	if !g.opts.NoOwners && os.Geteuid() == 0 {
		g.check(os.Lchown(path, uid, gid))
	}
	if mode != 0 {
		g.check(unix.Chmod(path, mode))
	}
	mtime := unix.Timespec{Sec: g.rand.Int64N(1 << 31), Nsec: pick(g, 0, 1000, g.rand.Int64N(1e9))}
	if !g.opts.Tame && g.rand.IntN(8) == 0 {
		mtime = pick(g, unix.Timespec{}, unix.Timespec{Sec: -86400}, unix.Timespec{Sec: 1 << 33, Nsec: 5})
	}
	g.check(unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{mtime, mtime}, unix.AT_SYMLINK_NOFOLLOW))
}
