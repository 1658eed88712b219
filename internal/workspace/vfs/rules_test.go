package vfs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/acl"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// openOn opens a workspace as a host would that has nothing cached.
func openOn(t testing.TB, objects objstore.Store, quota int64) *FS {
	s := must(volume.NewStore(objects, "id", volume.Config{StateDir: t.TempDir()}))
	f := must(Open(t.Context(), s, "w", Options{Options: volume.Options{Create: true}, Quota: quota}))
	t.Cleanup(func() {
		f.Writer().Abandon()
		s.Close()
	})
	return f
}

const mountPath = "/m/w"

// sight is what a reader of one path finds: the inodes on the way, and all at its end.
type sight struct {
	way []string
	end string
}

// look resolves a path by whole names, which ruleChecker never does.
func look(ctx context.Context, f *FS, rule string) (s sight) {
	at, rest := mountPath, strings.Split(rule, "/")
	for hops := 0; len(rest) > 0; {
		name := rest[0]
		at, rest = path.Join(at, name), rest[1:]
		inner, inside := strings.CutPrefix(at, mountPath+"/")
		if !inside {
			continue
		}
		n, err := f.Resolve(ctx, inner)
		if err != nil {
			return s
		}
		if s.way = append(s.way, fmt.Sprint(n.Ino)); n.Target != "" {
			if s.way, at, hops = append(s.way, fmt.Sprint(n)), path.Dir(at), hops+1; hops > maxHops {
				return s
			} else if path.IsAbs(n.Target) {
				at = "/"
			}
			rest = append(strings.Split(n.Target, "/"), rest...)
		} else if !n.IsDir() && !isEnd(rest) {
			return s
		}
	}
	if inner, inside := strings.CutPrefix(at+"/", mountPath+"/"); inside {
		s.end = dump(ctx, f, must(f.Resolve(ctx, inner)))
	} else if at == "/" || at == path.Dir(mountPath) {
		s.end = dump(ctx, f, must(f.Stat(ctx, RootIno)))
	}
	return s
}

func dump(ctx context.Context, f *FS, n Inode) string {
	text := fmt.Sprint(n, must(f.Xattrs(ctx, n.Ino)))
	if n.IsRegular() {
		data := make([]byte, n.Size)
		must(f.Read(ctx, n.Ino, 0, data))
		return text + string(data)
	}
	must(0, f.Each(ctx, n.Ino, func(l Listed) error {
		text += "(" + l.Name + dump(ctx, f, l.Inode) + ")"
		return nil
	}))
	return text
}

// caller makes random calls on every inode that it has ever seen.
type caller struct {
	*rand.Rand
	ctx         context.Context
	dirs, other []uint64
}

func pick[T any](c *caller, from ...T) T { return from[c.IntN(len(from))] }

func (c *caller) path(parts ...string) string {
	names := make([]string, 1+c.IntN(3))
	for i := range names {
		names[i] = pick(c, parts...)
	}
	return strings.Join(names, "/")
}

func (c *caller) meet(n Inode, err error) error {
	if err == nil && n.IsDir() {
		c.dirs = append(c.dirs, n.Ino)
	} else if err == nil {
		c.other = append(c.other, n.Ino)
	}
	return err
}

func second[T any](_ T, err error) error { return err }

// next returns a call, and whether it may be refused though it would change nothing.
func (c *caller) next() (call func(*FS) error, idle bool) {
	ctx, dir, toDir, file, toFile := c.ctx, pick(c, c.dirs...), pick(c, c.dirs...), pick(c, c.other...), pick(c, c.other...)
	name, toName, ino := pick(c, "a", "b", "c"), pick(c, "a", "b", "c"), pick(c, dir, file, file)
	spec := pick(c, Inode{Mode: syscall.S_IFREG}, Inode{Mode: syscall.S_IFDIR}, Inode{Mode: syscall.S_IFDIR},
		Inode{Mode: syscall.S_IFLNK, Target: pick(c, "", "", mountPath+"/", "../w/") + c.path("a", "b", "c", "c", "..", ".")})
	flags, field := pick[uint32](c, 0, unix.RENAME_EXCHANGE, unix.RENAME_NOREPLACE, unix.RENAME_WHITEOUT), pick(c, SetPerm, SetUID, SetSize, SetMtime)
	mode := pick[uint32](c, 0, unix.FALLOC_FL_ZERO_RANGE, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE)
	number := c.Uint32N(99)
	switch c.IntN(15) {
	case 0:
		return func(f *FS) error { return c.meet(f.CreateUnnamed(ctx, dir, 0, 0, Owner{})) }, true
	case 1:
		return func(f *FS) error { return second(f.Link(ctx, file, dir, name)) }, false
	case 2:
		return func(f *FS) error { return second(f.Remove(ctx, dir, name, number%2 == 0)) }, false
	case 3, 4:
		return func(f *FS) error { return second(f.Rename(ctx, dir, name, toDir, toName, flags)) }, true
	case 5:
		return func(f *FS) error { return second(f.Write(ctx, file, uint64(number), []byte(name), 0)) }, false
	case 6:
		return func(f *FS) error {
			return second(f.SetAttr(ctx, ino, field, Inode{Mode: number, Size: uint64(number)}))
		}, false
	case 7:
		return func(f *FS) error { return f.SetXattr(ctx, ino, "user.a", toName, 0) }, false
	case 8:
		return func(f *FS) error { return f.RemoveXattr(ctx, ino, "user.a") }, false
	case 9:
		return func(f *FS) error { return f.Fallocate(ctx, file, 0, 1+uint64(number), mode) }, false
	case 10:
		return func(f *FS) error { return second(f.CopyRange(ctx, file, 0, toFile, uint64(number%2), 99)) }, true
	case 11:
		list := acl.ACL{{Tag: acl.Owner}, {Tag: acl.User, ID: number}, {Tag: acl.OwningGroup}, {Tag: acl.Mask}, {Tag: acl.Other}}
		return func(f *FS) error { return f.SetACL(ctx, ino, acl.Access, list, false) }, false
	}
	return func(f *FS) error { return c.meet(f.Create(ctx, dir, name, spec)) }, false
}

// No call changes what a protected path leads to, and one that is refused would have.
func TestRulesAgainstRandomCalls(t *testing.T) {
	ctx, allowed, refused := t.Context(), 0, 0
	for seed := range uint64(40) {
		f := openOn(t, testenv.NewMemory(), 0)
		c := &caller{Rand: rand.New(rand.NewPCG(seed, 0)), ctx: ctx, dirs: []uint64{RootIno}, other: []uint64{RootIno}}
		rules := []string{c.path("a", "b", "c"), c.path("a", "b", "c")}
		if seed == 0 {
			rules[0] = "."
		}
		for range 80 {
			call, _ := c.next()
			_ = call(f) // many make no sense
		}
		var refusals []Refusal
		restricted := f.WithRules(Rules{ReadOnly: rules, MountPath: mountPath, Refused: func(r Refusal) { refusals = append(refusals, r) }})
		lookAll := func() []sight { return []sight{look(ctx, f, rules[0]), look(ctx, f, rules[1])} }
		for step := range 300 {
			before := lookAll()
			call, idle := c.next()
			refusals = nil
			err := call(restricted)
			if !slices.EqualFunc(before, lookAll(), func(a, b sight) bool {
				return a.end == b.end && len(a.way) <= len(b.way) && slices.Equal(a.way, b.way[:len(a.way)])
			}) {
				t.Fatalf("seed %d, step %d: %q changed from %v to %v", seed, step, rules, before, lookAll())
			}
			if denied := errors.Is(err, syscall.EROFS); denied != (len(refusals) == 1) || denied && !slices.Contains(rules, refusals[0].Rule) {
				t.Fatalf("seed %d, step %d: %v came with %v", seed, step, err, refusals)
			} else if err == nil {
				allowed++
			} else if denied {
				refused++
			}
			if len(refusals) == 0 || c.IntN(4) > 0 {
				continue
			}
			// The same call is now made from outside, as a restore might.
			if call(f) == nil && !idle && fmt.Sprint(before) == fmt.Sprint(lookAll()) {
				t.Fatalf("seed %d, step %d: %v was refused for nothing", seed, step, refusals)
			}
			must(0, f.Replace(ctx, nil, func(same volume.Root) (volume.Root, error) { return same, nil }))
		}
	}
	if t.Log(allowed, "calls allowed,", refused, "refused"); allowed < 1000 || refused < 500 {
		t.Error("too few calls of one kind")
	}
}

// A read that has to wait finds nothing, which must not pass for "not protected".
func TestRulesWithNothingCached(t *testing.T) {
	ctx, objects := t.Context(), testenv.NewMemory()
	f := openOn(t, objects, 0)
	dir, files := uint64(RootIno), []uint64{}
	noise, padding := rand.NewChaCha8([32]byte{}), make([]byte, 8<<10) // keeps the directories out of one read
	for range 6 {
		dir = must(f.Create(ctx, dir, "d", Inode{Mode: syscall.S_IFDIR})).Ino
		for i := range 200 {
			ino := must(f.Create(ctx, dir, fmt.Sprint(i), Inode{Mode: syscall.S_IFREG})).Ino
			must(noise.Read(padding))
			must(0, f.SetXattr(ctx, ino, "user.padding", string(padding), 0))
			files = append(files, ino)
		}
	}
	must(0, f.Close(ctx))
	refusals, waits := 0, 0
	restricted := openOn(t, objects, 0).WithRules(Rules{ReadOnly: []string{"d"}, Refused: func(Refusal) { refusals++ }})
	for _, ino := range slices.Backward(files) {
		must(restricted.Stat(ctx, ino))
		_, err := restricted.Write(pack.NoWait, ino, 0, []byte("x"), 0)
		if errors.Is(err, pack.ErrWouldWait) {
			waits++
			_, err = restricted.Write(ctx, ino, 0, []byte("x"), 0)
		}
		if !errors.Is(err, syscall.EROFS) {
			t.Fatalf("inode %d: %v", ino, err)
		}
	}
	if refusals != len(files) || waits == 0 {
		t.Errorf("%d refusals of %d writes, of which %d waited", refusals, len(files), waits)
	}
}

func TestQuotaHasNoWayRound(t *testing.T) {
	const quota = 1 << 20
	ctx, file, data := t.Context(), Inode{Mode: syscall.S_IFREG}, make([]byte, 32<<10)
	for way, c := range map[string]struct {
		most int
		add  func(f *FS, ino uint64, name string) error
	}{
		"data":        {32, func(f *FS, ino uint64, _ string) error { return second(f.Write(ctx, ino, 0, data, Append)) }},
		"fallocate":   {0, func(f *FS, ino uint64, _ string) error { return f.Fallocate(ctx, ino, 0, 2*quota, 0) }},
		"empty files": {1024, func(f *FS, _ uint64, name string) error { return second(f.Create(ctx, RootIno, name, file)) }},
		"hard links":  {1024, func(f *FS, ino uint64, name string) error { return second(f.Link(ctx, ino, RootIno, name)) }},
		"symlinks": {256, func(f *FS, _ uint64, name string) error {
			return second(f.Create(ctx, RootIno, name, Inode{Mode: syscall.S_IFLNK, Target: strings.Repeat("x", MaxTarget)}))
		}},
		"attributes": {32, func(f *FS, _ uint64, name string) error {
			return f.SetXattr(ctx, must(f.Create(ctx, RootIno, name, file)).Ino, "user.a", string(data), 0)
		}},
		"unlinked files": {32, func(f *FS, _ uint64, _ string) error {
			return second(f.Write(ctx, must(f.CreateUnnamed(ctx, RootIno, 0, 0, Owner{})).Ino, 0, data, 0))
		}},
	} {
		var refusals []Refusal
		f := openOn(t, testenv.NewMemory(), quota).WithRules(Rules{Refused: func(r Refusal) { refusals = append(refusals, r) }})
		ino := must(f.Create(ctx, RootIno, "file", file)).Ino
		var err error
		for i := 0; i <= c.most && err == nil; i++ {
			err = c.add(f, ino, fmt.Sprint(i))
		}
		if !errors.Is(err, syscall.ENOSPC) || len(refusals) != 1 || refusals[0].Rule != "" || (refusals[0].Path == "") != (way == "unlinked files") {
			t.Errorf("%s: %v, with %+v", way, err, refusals)
		}
		must(0, f.Check(ctx, func(ino uint64, problem string) { t.Errorf("%s: inode %d: %s", way, ino, problem) }, func(uint64, pack.Ref) error { return nil }))
	}
}

func BenchmarkWriteWithRules(b *testing.B) {
	for name, rules := range map[string][]string{"none": nil, "restricted": {".git", "src/vendor"}} {
		b.Run(name, func(b *testing.B) {
			ctx, f := b.Context(), openOn(b, testenv.NewMemory(), 0)
			ino, data := must(f.Create(ctx, RootIno, "file", Inode{Mode: syscall.S_IFREG})).Ino, make([]byte, 64)
			for f = f.WithRules(Rules{ReadOnly: rules}); b.Loop(); {
				must(f.Write(ctx, ino, 0, data, 0))
			}
		})
	}
}
