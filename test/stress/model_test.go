package stress

import (
	"context"
	"fmt"
	"hash/crc32"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// model is what a workspace should hold, by path. Hard links share a node.
type model map[string]*node

type node struct {
	ino   uint64
	mode  uint32
	data  []byte
	xattr string
}

const xattrName = "user.x"

func newModel() model { return model{".": {ino: vfs.RootIno, mode: syscall.S_IFDIR | 0o755}} }

func (m model) clone() model {
	copies, c := map[*node]*node{}, model{}
	for name, n := range m {
		if copies[n] == nil {
			copies[n] = &node{n.ino, n.mode, slices.Clone(n.data), n.xattr}
		}
		c[name] = copies[n]
	}
	return c
}

func (m model) String() string {
	var b strings.Builder
	for _, name := range slices.Sorted(maps.Keys(m)) {
		n := m[name]
		fmt.Fprintf(&b, "%s ino %d mode %o size %d sum %08x %q\n", name, n.ino, n.mode, len(n.data), crc32.ChecksumIEEE(n.data), n.xattr)
	}
	return b.String()
}

// load reads a whole tree.
func load(ctx context.Context, f *vfs.FS) (model, error) {
	m, byIno := model{}, map[uint64]*node{}
	var visit func(name string, n vfs.Inode) error
	visit = func(name string, n vfs.Inode) (err error) {
		if m[name] = byIno[n.Ino]; m[name] != nil {
			return nil
		}
		m[name] = &node{ino: n.Ino, mode: n.Mode}
		byIno[n.Ino] = m[name]
		if n.HasXattrs() {
			if m[name].xattr, err = f.GetXattr(ctx, n.Ino, xattrName); err != nil {
				return err
			}
		}
		if n.IsDir() {
			return f.Each(ctx, n.Ino, func(l vfs.Listed) error { return visit(path.Join(name, l.Name), l.Inode) })
		}
		m[name].data = make([]byte, n.Size)
		_, err = f.Read(ctx, n.Ino, 0, m[name].data)
		return err
	}
	root, err := f.Stat(ctx, vfs.RootIno)
	if err == nil {
		err = visit(".", root)
	}
	return m, err
}

func (m model) paths(fileType uint32) (names []string) {
	for name, n := range m {
		if n.mode&syscall.S_IFMT == fileType {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (n *node) write(offset int, data []byte) {
	if len(data) > 0 {
		n.resize(max(len(n.data), offset+len(data)))
		copy(n.data[offset:], data)
	}
}

func (n *node) resize(size int) {
	n.data = append(n.data[:min(size, len(n.data))], make([]byte, max(0, size-len(n.data)))...)
}

// largeFile is a size at which small overwrites are stored as pages.
const largeFile = 1 << 20

// offset favours the edges of chunks.
func offset(d *dice) int {
	return max(0, d.n(3)*volume.ChunkSize+pick(d, []int{0, 0, -1, 1, d.n(5000), -d.n(5000)}))
}

// writeSynced is one of a series of writes that are each synced. A few of them move the log to blobs.
func (m model) writeSynced(ctx context.Context, d *dice, f *vfs.FS) (written bool, _ error) {
	files := m.paths(syscall.S_IFREG)
	if len(files) == 0 {
		return false, nil
	}
	n, at, data := m[pick(d, files)], offset(d), d.bytes(1+d.n(30_000))
	if _, err := f.Write(ctx, n.ino, uint64(at), data, 0); err != nil {
		return false, err
	}
	n.write(at, data)
	return true, f.Sync(ctx)
}

// step makes one random change to f and, if that succeeds, to m.
func (m model) step(ctx context.Context, d *dice, f *vfs.FS) error {
	dir, base := pick(d, m.paths(syscall.S_IFDIR)), fmt.Sprint("n", d.n(6))
	name, files := path.Join(dir, base), m.paths(syscall.S_IFREG)
	if m[name] == nil && (len(files) < 2 || d.oneIn(8)) || len(files) == 0 {
		mode := pick(d, []uint32{syscall.S_IFREG | 0o644, syscall.S_IFREG | 0o755, syscall.S_IFDIR | 0o750})
		if m[name] != nil {
			return nil
		}
		n, err := f.Create(ctx, m[dir].ino, base, vfs.Inode{Mode: mode})
		if err == nil {
			m[name] = &node{ino: n.Ino, mode: mode}
		}
		return err
	}
	file := pick(d, files)
	n, parent, at := m[file], m[path.Dir(file)].ino, offset(d)
	var apply func()
	var unlinked uint64
	var err error
	switch op := d.n(20); {
	case op >= 14 && len(n.data) < largeFile && d.oneIn(2):
		// Only the first chunks get data. Those are the ones that the other steps change.
		data := d.bytes(3 * volume.ChunkSize)
		_, err = f.Write(ctx, n.ino, 0, data, 0)
		apply = func() { n.write(0, data) }
	case op >= 14 && len(n.data) < largeFile:
		_, err = f.SetAttr(ctx, n.ino, vfs.SetSize, vfs.Inode{Size: largeFile})
		apply = func() { n.resize(largeFile) }
	case op >= 14:
		at, data := d.n(3*volume.ChunkSize/volume.PageSize)*volume.PageSize, d.bytes(volume.PageSize)
		_, err = f.Write(ctx, n.ino, uint64(at), data, 0)
		apply = func() { n.write(at, data) }
	case op == 0:
		unlinked, err = f.Remove(ctx, parent, path.Base(file), false)
		apply = func() { delete(m, file) }
	case op == 1 && m[name] != n && (m[name] == nil || m[name].mode&syscall.S_IFDIR == 0):
		unlinked, err = f.Rename(ctx, parent, path.Base(file), m[dir].ino, base, 0)
		apply = func() { m[name] = n; delete(m, file) }
	case op == 2 && m[name] == nil:
		_, err = f.Link(ctx, n.ino, m[dir].ino, base)
		apply = func() { m[name] = n }
	case op == 3:
		_, err = f.SetAttr(ctx, n.ino, vfs.SetSize, vfs.Inode{Size: uint64(at)})
		apply = func() { n.resize(at) }
	case op == 4:
		value := fmt.Sprint(d.n(1000))
		err = f.SetXattr(ctx, n.ino, xattrName, value, 0)
		apply = func() { n.xattr = value }
	case op <= 6:
		src, from, copied := m[pick(d, files)], d.n(2)*volume.ChunkSize, uint64(0)
		if src == n {
			return nil
		}
		copied, err = f.CopyRange(ctx, src.ino, uint64(from), n.ino, uint64(at), 1<<20)
		apply = func() { n.write(at, src.data[min(from, len(src.data)):][:copied]) }
	default:
		data := d.bytes(1 + d.n(pick(d, []int{10, 5000, 5000, 200_000})))
		_, err = f.Write(ctx, n.ino, uint64(at), data, 0)
		apply = func() { n.write(at, data) }
	}
	if err != nil {
		return err
	}
	apply()
	if unlinked != 0 && d.oneIn(2) {
		_ = f.Reclaim(ctx, unlinked) // or else the next writer sweeps it
	}
	return nil
}
