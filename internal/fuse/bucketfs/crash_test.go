package bucketfs

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
)

var crashSeeds = flag.Int("crash-seeds", 1, "how many programs TestCrashes runs")

// thing is a file or a directory of the model.
type thing struct {
	id, lookups, perm uint32
	handle            uint32 // if it is open
	dirty             bool
	content           string
	children          map[string]*thing // of a directory
	parent            *thing
	name              string
}

func (x *thing) path() string {
	switch {
	case x.parent == nil:
		return ""
	case x.children != nil:
		return x.parent.path() + x.name + "/"
	}
	return x.parent.path() + x.name
}

func (x *thing) all() []*thing {
	all := []*thing{x}
	for _, name := range slices.Sorted(maps.Keys(x.children)) {
		all = append(all, x.children[name].all()...)
	}
	return all
}

func (x *thing) moveTo(dir *thing, name string) {
	if x.parent != nil {
		delete(x.parent.children, x.name)
	}
	if x.parent, x.name = dir, name; dir != nil {
		dir.children[name] = x
	}
}

// program makes random calls that must all work, and keeps a model of their effect.
type program struct {
	*mortal
	t     *testing.T
	rng   *rand.Rand
	root  *thing
	open  []*thing // also those without a name
	count int
}

func (p *program) newName() string {
	p.count++
	return fmt.Sprintf("n%03d", p.count)
}

func (p *program) pick(among []*thing, fits func(*thing) bool) *thing {
	among = slices.DeleteFunc(slices.Clone(among), func(x *thing) bool { return !fits(x) })
	if len(among) == 0 {
		return nil
	}
	return among[p.rng.IntN(len(among))]
}

func (p *program) make(dir *thing, opcode uint32, fixed []byte) (*thing, []byte) {
	name := p.newName()
	reply := p.must(opcode, dir.id, fixed, text(name))
	x := &thing{id: order.Uint32(reply), lookups: 1, perm: 0o700}
	x.moveTo(dir, name)
	return x, reply
}

func (p *program) close(x *thing) {
	p.must(opFlush, x.id, words(x.handle, 0, 0, 0, 0, 0))
	p.must(opRelease, x.id, words(x.handle, 0, 0, 0, 0, 0))
	x.handle, x.dirty, p.open = 0, false, slices.DeleteFunc(p.open, func(y *thing) bool { return x == y })
}

func (p *program) rename(x, dir *thing, name string) {
	p.must(opRename, x.parent.id, words(dir.id, 0), text(x.name), text(name))
	if old := dir.children[name]; old != nil {
		old.moveTo(nil, "")
	}
	x.dirty = false
	x.moveTo(dir, name)
}

func setAttr(valid, size, mode uint32) []byte {
	b := make([]byte, 88)
	order.PutUint32(b, valid)
	order.PutUint32(b[16:], size)
	order.PutUint32(b[68:], mode)
	return b
}

const kindsOfCall = 19

// call reports false if there is nothing to make a call of this kind on.
func (p *program) call(kind int) bool {
	all := p.root.all()
	dir := p.pick(all, func(x *thing) bool { return x.children != nil })
	file := p.pick(all, func(x *thing) bool { return x.children == nil })
	open := p.pick(p.open, func(*thing) bool { return true })
	switch {
	case kind == 0:
		x, reply := p.make(dir, opCreate, words(syscall.O_RDWR|syscall.O_EXCL, 0o700, 0, 0))
		x.handle, x.dirty, p.open = order.Uint32(reply[128:]), true, append(p.open, x)
	case kind == 1:
		p.make(dir, opMknod, words(syscall.S_IFREG|0o700, 0, 0, 0))
	case kind == 2:
		x, _ := p.make(dir, opMkdir, words(0o700, 0))
		x.children = map[string]*thing{}
	case kind == 3 && file != nil && file.handle == 0:
		flags := uint32(syscall.O_RDWR)
		if p.rng.IntN(2) == 0 {
			flags, file.content, file.dirty = flags|syscall.O_TRUNC, "", true
		}
		file.handle, p.open = order.Uint32(p.must(opOpen, file.id, words(flags, 0))), append(p.open, file)
	case (kind == 4 || kind == 5) && open != nil:
		data, offset := p.newName(), p.rng.IntN(len(open.content)+1)
		p.must(opWrite, open.id, transfer(open.handle, uint32(offset), uint32(len(data))), []byte(data))
		open.content, open.dirty = open.content[:offset]+data+open.content[min(offset+len(data), len(open.content)):], true
	case kind == 6 && open != nil:
		p.close(open)
	case kind == 7 && open != nil:
		p.must(opFsync, open.id, words(open.handle, 0, 0, 0))
		open.dirty = false
	case kind == 8 && file != nil:
		file.content, file.perm, file.dirty = file.content[:len(file.content)*3/4], uint32(p.rng.IntN(0o777)), false
		p.must(opSetAttr, file.id, setAttr(fuse.FATTR_SIZE|fuse.FATTR_MODE, uint32(len(file.content)), file.perm))
	case kind == 9 && file != nil:
		p.must(opUnlink, file.parent.id, text(file.name))
		file.moveTo(nil, "")
	case kind == 10 && dir != p.root && len(dir.children) == 0:
		p.must(opRmdir, dir.parent.id, text(dir.name))
		dir.moveTo(nil, "")
	case kind == 11 && file != nil:
		p.rename(file, dir, p.newName())
	case kind == 12 && file != nil:
		other := p.pick(all, func(x *thing) bool { return x.children == nil && x != file })
		if other == nil {
			return false
		}
		p.rename(file, other.parent, other.name)
	case kind == 13 && dir != p.root && len(dir.children) > 0:
		p.rename(dir, p.pick(all, func(x *thing) bool { return x.children != nil && !slices.Contains(dir.all(), x) }), p.newName())
	case kind == 14:
		handle := p.openDir(dir.id)
		got, want := p.listAll(dir.id, handle, dots), slices.Sorted(maps.Keys(dir.children))
		expect(p.t, "the listing of "+dir.path(), fmt.Sprint(got), fmt.Sprint(want))
		p.must(opReleaseDir, dir.id, words(handle, 0, 0, 0, 0, 0))
	case kind == 15 && file != nil:
		expect(p.t, "the node of "+file.path(), p.find(file.parent.id, file.name), file.id)
		p.must(opForget, file.id, words(1, 0))
	case kind == 16 && open != nil && open.dirty && open.parent != nil:
		theirs := &thing{content: p.newName(), perm: filePerm, lookups: 1}
		p.put(open.path(), theirs.content)
		p.refused(syscall.ESTALE, "fsync after a conflict", opFsync, open.id, words(open.handle, 0, 0, 0))
		p.refused(syscall.ESTALE, "a close after a conflict", opFlush, open.id, words(open.handle, 0, 0, 0, 0, 0))
		p.must(opRelease, open.id, words(open.handle, 0, 0, 0, 0, 0))
		dir, name := open.parent, open.name
		open.moveTo(dir, p.nodes.byID[uint64(open.id)].Name)
		expect(p.t, "the conflict copy's node", p.find(dir.id, open.name), open.id)
		open.handle, open.dirty, p.open = 0, false, slices.DeleteFunc(p.open, func(y *thing) bool { return open == y })
		theirs.id = p.find(dir.id, name)
		theirs.moveTo(dir, name)
		// It has been seen, so that a rename may replace it.
		p.must(opRelease, theirs.id, words(order.Uint32(p.must(opOpen, theirs.id, words(0, 0))), 0, 0, 0, 0, 0))
	case kind == 17 && len(all) > 1:
		x := all[1+p.rng.IntN(len(all)-1)]
		x.perm = uint32(p.rng.IntN(0o777))
		p.must(opSetAttr, x.id, setAttr(fuse.FATTR_MODE, 0, x.perm))
	case kind == 18:
		name, target := p.newName(), p.newName()
		id := order.Uint32(p.must(opSymlink, dir.id, text(name), text(target)))
		expect(p.t, "the target of "+name, string(p.must(opReadlink, id)), target)
		p.must(opUnlink, dir.id, text(name))
	default:
		return false
	}
	return true
}

func (p *program) compare() {
	for _, x := range p.open {
		expect(p.t, "the content of "+x.path(), string(p.must(opRead, x.id, transfer(x.handle, 0, 4096))), x.content)
	}
	expect(p.t, "handles", len(p.handles.byID), len(p.open))
	for _, x := range p.root.all()[1:] {
		n := p.nodes.byID[uint64(x.id)]
		if n == nil || n.Name != x.name || n.Lookups < uint64(x.lookups) || n.Perm != x.perm || n.Size != int64(len(x.content)) {
			p.t.Fatalf("%s should be %+v, but is %+v", x.path(), x, n)
		}
	}
}

// TestCrashes has each server live for a few moments only. One that is slow to
// finish a request lives a little longer than the last.
func TestCrashes(t *testing.T) {
	for seed := range uint64(*crashSeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			p := &program{mortal: newMortal(t), t: t, rng: rand.New(rand.NewPCG(seed, 1)), root: &thing{id: 1, children: map[string]*thing{}}}
			fate, left, streak, request := rand.New(rand.NewPCG(seed, 2)), 0, 0, uint64(0)
			p.setFatal(func(moment string) bool {
				if moment == beforeReply && fate.IntN(3) > 0 { // most replies are to reads
					return false
				} else if left--; left >= 0 {
					return false
				}
				if streak++; request != p.unique {
					streak, request = 0, p.unique
				}
				left = fate.IntN(6) + streak
				return true
			})
			made := map[int]int{}
			for len(made) < kindsOfCall || p.count < 40 {
				if kind := p.rng.IntN(kindsOfCall); p.call(kind) {
					made[kind]++
					p.compare()
				}
				if t.Failed() {
					t.FailNow()
				}
			}
			for len(p.open) > 0 {
				p.close(p.open[0])
			}
			var want []string
			for _, x := range p.root.all()[1:] {
				name, _, _ := strings.Cut(x.path(), "-")
				want = append(want, name+"="+x.content)
			}
			got := strings.Fields(p.objects())
			expect(t, "the bucket", fmt.Sprint(slices.Sorted(slices.Values(got))), fmt.Sprint(slices.Sorted(slices.Values(want))))
			next := newKernel(t, options(t, p.env.Config))
			for _, x := range p.root.all()[1:] {
				x.id = next.find(x.parent.id, x.name)
				expect(t, "the mode of "+x.path()+" on the next mount", next.nodes.byID[uint64(x.id)].Perm, x.perm)
			}
			expect(t, "problems, which are the conflicts", len(p.Status().Problems), made[16])
			expect(t, "kinds of moment at which a server died", len(p.deaths), 5)
			t.Log(p.deaths)

			p.setFatal(nil)
			check(t, p.Publish(t.Context()))
			files, err := os.ReadDir(p.opts.Dir)
			check(t, err)
			expect(t, "files left in the spool", len(files), 0)
		})
	}
}
