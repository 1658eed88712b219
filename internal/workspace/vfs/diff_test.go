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

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

// shell changes a tree by commands such as "mv a b".
type shell struct {
	*FS
	t *testing.T
}

func newShell(t *testing.T) shell { return shell{openOn(t, testenv.NewMemory(), 0), t} }

func (sh shell) try(command string) error {
	ctx, words := sh.t.Context(), strings.Fields(command)
	place := func(at string) (uint64, string) {
		dir, _ := sh.Resolve(ctx, path.Dir(at)) // inode 0 makes the command fail
		return dir.Ino, path.Base(at)
	}
	dir, name := place(words[1])
	n, err := sh.Resolve(ctx, words[1])
	switch words[0] {
	case "mkdir":
		_, err = sh.Create(ctx, dir, name, Inode{Mode: syscall.S_IFDIR | 0o755})
	case "write": // at the start of the chunk that the length of the text names
		if err != nil {
			n, _ = sh.Create(ctx, dir, name, Inode{Mode: syscall.S_IFREG | 0o644})
		}
		if _, err = sh.Write(ctx, n.Ino, uint64(len(words[2])-1)*chunkSize, []byte(words[2]), 0); err == nil {
			_, err = sh.SetAttr(ctx, n.Ino, SetMtime, Inode{})
		}
	case "chmod":
		_, err = sh.SetAttr(ctx, n.Ino, SetPerm, Inode{Mode: n.Mode&permBits ^ 0o020})
	case "xattr":
		err = sh.SetXattr(ctx, n.Ino, "user.a", words[2], 0)
	case "rm":
		_, err = sh.Remove(ctx, dir, name, n.IsDir())
	case "ln":
		dir, name = place(words[2])
		_, err = sh.Link(ctx, n.Ino, dir, name)
	case "mv":
		toDir, toName := place(words[2])
		_, err = sh.Rename(ctx, dir, name, toDir, toName, 0)
	}
	return err
}

// run returns the tree after some commands. Unless they are committed, they are in its log.
func (sh shell) run(commands string, commit bool) *volume.Reader {
	ctx := sh.t.Context()
	for command := range strings.SplitSeq(commands, ";") {
		if strings.TrimSpace(command) != "" {
			must(0, sh.try(command))
		}
	}
	if commit {
		must(0, sh.Writer().Commit(ctx))
	}
	must(0, sh.Fsync(ctx))
	return must(sh.Store().At(must(sh.Store().Resolve(ctx, volume.Spec{Workspace: "w"}))))
}

func differences(d *Differ) (all []Difference) {
	defer d.Close()
	for {
		diff, found, err := d.Next()
		if !must(found, err) {
			return all
		}
		all = append(all, diff)
	}
}

func describeAll(all []Difference) string {
	var lines []string
	for _, d := range all {
		line := d.Path
		switch {
		case d.Replaced.Mode != 0:
			line = d.From + " over " + line
		case d.From != "":
			line = d.From + " to " + line
		case d.Before.Mode == 0:
			line = "+" + line
		case d.After.Mode == 0:
			line = "-" + line
		}
		lines = append(lines, strings.Join(append([]string{line}, d.Fields...), " "))
	}
	return strings.Join(lines, "; ")
}

func TestDiff(t *testing.T) {
	for _, c := range []struct{ before, change, want string }{
		{"write a 1", "", ""},
		{"write a 1", "write a 1; write b 1; rm b", ""},
		{"write a 1", "rm a; write a 1", ""},
		{"write a 1", "rm a; write a 2", "a content"},
		{"write a 1", "rm a; mkdir a; write a/f 1", "a type; +a/f"},
		{"write a 1; write a 22; write a 333", "write a 1; write a 23", "a content"},
		{"write a 1", "chmod a; xattr a 1; chmod .", ". mode; a mode xattrs"},
		{"", "mkdir a; write a/f 1; write a.c 1; write a0 1; write -a 1", "+-a; +a; +a.c; +a/f; +a0"},
		{"mkdir d; write d/f 1", "rm d/f; rm d", "-d; -d/f"},
		{"write z 1", "mv z a; write a 2", "z to a content"},
		{"write a 1; write b 2", "mv a b", "a over b"},
		{"write a 1; write b 2", "mv a c; mv b a; mv c b", "b over a; a over b"},
		{"write a 1", "mv a b; write a 2", "a content; a to b"},
		{"mkdir d; write d/f 1; write d/g 1; write d/h 1", "mv d e; write e/f 2; rm e/g; write e/i 1", "-d/g; d to e; d/f to e/f content; +e/i"},
		{"mkdir d; write d/f 1", "mv d e; mkdir d; write d/f 2", "d/f content; d to e"},
		{"mkdir d; write d/f 1; mkdir e; write e/f 2", "rm d/f; mv e d", "e over d; d/f content"},
		{"write a 1", "ln a b", "+b"},
		{"write a 1; ln a b; ln a c", "write a 2; mv b d; rm c", "a content; -c; b to d content"},
	} {
		for _, commit := range []bool{true, false} {
			sh := newShell(t)
			before, after := sh.run(c.before, true), sh.run(c.change, commit)
			if got := describeAll(differences(must(Diff(t.Context(), before, after)))); got != c.want {
				t.Errorf("%q, then %q (committed: %v): got %q, want %q", c.before, c.change, commit, got, c.want)
			}
		}
	}
}

func TestDiffOfAFileWithManyNames(t *testing.T) {
	const names = 2*pageSize + 1
	sh := newShell(t)
	sh.run("write f 1", false)
	for i := range names - 1 {
		must(0, sh.try(fmt.Sprint("ln f f", i)))
	}
	before, moved, written := sh.run("", true), sh.run("mv f99 a", true), sh.run("write f 2", true)
	if got := describeAll(differences(must(Diff(t.Context(), before, moved)))); got != "f99 to a" {
		t.Errorf("after a rename: %q", got)
	}
	if got := len(differences(must(Diff(t.Context(), moved, written)))); got != names {
		t.Errorf("a write changed %d of %d names", got, names)
	}
}

func TestDiffEndsWithItsContext(t *testing.T) {
	sh := newShell(t)
	ctx, cancel := context.WithCancel(t.Context())
	d := must(Diff(ctx, sh.run("", true), sh.run("write a 1; write b 1", true)))
	defer d.Close()
	cancel()
	if _, _, err := d.Next(); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

// walk returns every file of a tree, and what a diff compares of each.
func walk(ctx context.Context, r *volume.Reader) (inodes map[string]Inode, looks map[string]string) {
	tree := New(r)
	inodes, looks = map[string]Inode{}, map[string]string{}
	var add func(at string, n Inode) error
	add = func(at string, n Inode) error {
		inodes[at], looks[at] = n, fmt.Sprint(n.Mode, must(tree.Xattrs(ctx, n.Ino)))
		if !n.IsDir() {
			looks[at] += fmt.Sprint(must(tree.Digest(ctx, n)))
			return nil
		}
		return tree.Each(ctx, n.Ino, func(l Listed) error { return add(path.Join(at, l.Name), l.Inode) })
	}
	must(0, add(".", must(tree.Stat(ctx, RootIno))))
	return inodes, looks
}

func TestDiffAgreesWithAWalk(t *testing.T) {
	for seed := range uint64(40) {
		sh, ctx, random := newShell(t), t.Context(), rand.New(rand.NewPCG(seed, 0))
		pick := func(words string) string { return strings.Fields(words)[random.IntN(len(strings.Fields(words)))] }
		somePath := func() string { return pick(". . . a b a a/a a/b b/a") + "/" + pick("a b a.c") }
		edit := func(commands int) *volume.Reader {
			for range commands {
				verb, argument := pick("mkdir mkdir write write chmod xattr rm ln mv mv"), somePath()
				if verb == "write" || verb == "xattr" {
					argument = pick("1 2")
				}
				_ = sh.try(verb + " " + somePath() + " " + argument) // many are refused
			}
			return sh.run("", random.IntN(2) == 0)
		}
		before, after := edit(80), edit(30)
		if seed%2 == 0 {
			before, after = after, before
		}
		was, oldLooks := walk(ctx, before)
		is, newLooks := walk(ctx, after)
		all := differences(must(diffWithin(ctx, before, after, 500)))

		told := map[string]bool{}
		var moved []string // directories, whose entries need no line
		for i, d := range all {
			from, replaced := d.Path, Inode{}
			if d.From != "" {
				from, replaced = d.From, was[d.Path]
			}
			modified := d.Before.Mode != 0 && d.After.Mode != 0 && oldLooks[from] != newLooks[d.Path]
			if i > 0 && all[i-1].Path >= d.Path || d.Before != was[from] || d.After != is[d.Path] || d.Replaced != replaced ||
				modified != (len(d.Fields) > 0) || d.From == "" && oldLooks[from] == newLooks[from] {
				t.Errorf("seed %d: %+v is wrong in %s", seed, d, describeAll(all))
			}
			if told[from], told[d.Path] = true, true; d.From != "" && d.After.IsDir() {
				moved = append(moved, d.From+"/", d.Path+"/")
			}
		}
		for _, paths := range []map[string]Inode{was, is} {
			for at := range paths {
				if oldLooks[at] != newLooks[at] && !told[at] && !slices.ContainsFunc(moved, func(dir string) bool { return strings.HasPrefix(at, dir) }) {
					t.Errorf("seed %d: %s is missing from %s", seed, at, describeAll(all))
				}
			}
		}
	}
}
