package merge_test

import (
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

// blob is a file as git sees it.
type blob struct{ mode, data string }

const plain, executable, symlink = "100644", "100755", "120000"

func (w *world) blobs(spec string) map[string]blob {
	all := map[string]blob{}
	w.walk(spec, func(at string, n vfs.Inode, data string, _ []vfs.Xattr) {
		switch {
		case n.Target != "":
			all[at] = blob{symlink, n.Target}
		case n.IsRegular() && n.Mode&0o100 != 0:
			all[at] = blob{executable, data}
		case n.IsRegular():
			all[at] = blob{plain, data}
		}
	})
	return all
}

// repository is a directory for git, which reads no configuration.
type repository struct {
	*testing.T
	dir string
}

func newRepository(t *testing.T) repository {
	r := repository{t, t.TempDir()}
	r.git("", "init", "-q", "--template=")
	return r
}

func (r repository) try(input string, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(r.Context(), testenv.Tool(r, "git"), append([]string{"-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "gc.auto=0", "-c", "maintenance.auto=false", "-c", "core.fsync=none"}, args...)...)
	cmd.Dir, cmd.Stdin, cmd.Env = r.dir, strings.NewReader(input), []string{"GIT_CONFIG_NOSYSTEM=1", "GIT_CONFIG_GLOBAL=/dev/null"}
	return cmd.CombinedOutput()
}

func (r repository) git(input string, args ...string) {
	if out, err := r.try(input, args...); err != nil {
		r.Fatalf("git %v: %v: %s", args, err, out)
	}
}

// merge returns the result of `git merge`, or nil if that has conflicts.
func (r repository) merge(base, from, into map[string]blob) map[string]blob {
	var script strings.Builder
	for i, tree := range []map[string]blob{base, from, into} {
		fmt.Fprintf(&script, "reset refs/heads/b%d\ncommit refs/heads/b%[1]d\nmark :%d\ncommitter t <t> %[2]d +0000\ndata 0\n", i, i+1)
		if i > 0 {
			script.WriteString("from :1\ndeleteall\n")
		}
		for at, b := range tree {
			fmt.Fprintf(&script, "M %s inline %s\ndata %d\n%s\n", b.mode, at, len(b.data), b.data)
		}
	}
	r.git(script.String(), "fast-import", "--quiet", "--force")
	r.git("", "checkout", "-qf", "--detach", "b2")
	// No directory is renamed, though git may take files that move together for one.
	if out, err := r.try("", "-c", "merge.directoryRenames=false", "merge", "-q", "--no-edit", "b1"); err != nil {
		if !strings.Contains(string(out), "CONFLICT") {
			r.Fatalf("git merge: %v: %s", err, out)
		}
		r.git("", "reset", "-q", "--hard")
		return nil
	}
	merged := map[string]blob{}
	_ = fs.WalkDir(os.DirFS(r.dir), ".", func(at string, entry fs.DirEntry, _ error) error {
		switch name, mode := filepath.Join(r.dir, at), must(entry.Info()).Mode(); {
		case at == ".git":
			return fs.SkipDir
		case mode&fs.ModeSymlink != 0:
			merged[at] = blob{symlink, must(os.Readlink(name))}
		case mode.IsRegular():
			merged[at] = blob{map[bool]string{false: plain, true: executable}[mode&0o100 != 0], string(must(os.ReadFile(name)))}
		}
		return nil
	})
	return merged
}

// author makes random edits, and leaves no directory empty.
type author struct {
	*world
	dice  *rand.Rand
	f     *vfs.FS
	files map[string]blob
	log   []string
}

func (a *author) do(verb, at, arg string) {
	a.log = append(a.log, fmt.Sprintf("%s %s %q", verb, at, arg))
	a.world.do(a.f, verb, at, arg)
}

func (a *author) lines(count int) (lines []string) {
	for range count {
		if a.dice.IntN(5) == 0 {
			lines = append(lines, []string{"\n", "}\n"}[a.dice.IntN(2)])
		} else {
			lines = append(lines, fmt.Sprintf("line %d\n", a.dice.Uint32()))
		}
	}
	return lines
}

func (a *author) changed(text string) string {
	lines := slices.Collect(strings.Lines(text))
	for range 1 + a.dice.IntN(2) {
		at := a.dice.IntN(len(lines) + 1)
		lines = slices.Replace(lines, at, min(len(lines), at+a.dice.IntN(3)), a.lines(a.dice.IntN(3))...)
	}
	return strings.Join(lines, "")
}

// freePath draws from few names, so that files meet each other and directories.
func (a *author) freePath() string {
	for {
		at := ""
		for range 1 + a.dice.IntN(3) {
			at = path.Join(at, string(rune('a'+a.dice.IntN(5))))
		}
		if !slices.ContainsFunc(sortedKeys(a.files), func(file string) bool {
			return strings.HasPrefix(file+"/", at+"/") || strings.HasPrefix(at, file+"/")
		}) {
			return at
		} else if a.dice.IntN(100) == 0 {
			return fmt.Sprint("z", a.dice.Uint32())
		}
	}
}

func (a *author) add(at string, b blob) {
	if a.files[at] = b; b.mode == symlink {
		a.do("symlink", at, b.data)
	} else if a.do("write", at, b.data); b.mode == executable {
		a.do("chmod", at, "755")
	}
}

func (a *author) addNew(at string) {
	switch text := strings.Join(a.lines(8+a.dice.IntN(20)), ""); a.dice.IntN(12) {
	case 0:
		a.add(at, blob{symlink, fmt.Sprint("target", a.dice.Uint32())})
	case 1:
		a.add(at, blob{plain, "\x00" + text})
	case 2:
		a.add(at, blob{plain, text + "no line break"})
	default:
		a.add(at, blob{plain, text})
	}
}

func (a *author) forget(at string) {
	delete(a.files, at)
	for dir := path.Dir(at); dir != "." && must(a.f.Find(a.Context(), dir)).Size == 0; dir = path.Dir(dir) {
		a.do("rm", dir, "")
	}
}

func (a *author) step() {
	names := sortedKeys(a.files)
	if len(names) == 0 {
		a.addNew(a.freePath())
		return
	}
	at := names[a.dice.IntN(len(names))]
	switch b, choice := a.files[at], a.dice.IntN(16); {
	case choice < 2:
		a.addNew(a.freePath())
	case choice < 3:
		a.do("rm", at, "")
		a.forget(at)
	case choice < 5:
		to := a.freePath()
		a.do("mv", at, to)
		a.files[to] = b
		a.forget(at)
	case choice < 7: // a rename that only the content shows
		if b.mode != symlink && choice == 6 {
			b.data = a.changed(b.data)
		}
		a.add(a.freePath(), b)
		a.do("rm", at, "")
		a.forget(at)
	case choice < 8 || b.mode == symlink: // something else under the name
		a.do("rm", at, "")
		delete(a.files, at)
		a.addNew(path.Join(at, []string{"", "a"}[a.dice.IntN(2)]))
	case choice < 9:
		a.files[at] = blob{executable, b.data}
		a.do("chmod", at, "755")
	default:
		a.files[at] = blob{b.mode, a.changed(b.data)}
		a.do([]string{"write", "replace"}[a.dice.IntN(2)], at, a.files[at].data)
	}
}

// author edits a workspace, and returns what it did.
func (w *world) author(name string, dice *rand.Rand, work func(*author)) string {
	a := &author{world: w, dice: dice, f: w.open(name)}
	a.files = w.blobs(name)
	work(a)
	w.check(a.f.Close(w.Context()))
	return strings.Join(a.log, "\n")
}

func TestAgreesWithGit(t *testing.T) {
	git, clean := newRepository(t), 0
	first, runs := testenv.Setting(t, "WSFS_SEED", 1), testenv.Setting(t, "WSFS_RUNS", testenv.Scale(25, 250))
	for seed := first; seed < first+runs; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			w, dice := newWorld(t), rand.New(rand.NewPCG(uint64(seed), 0))
			w.author("base", dice, func(a *author) {
				for range 6 {
					a.addNew(a.freePath())
				}
			})
			w.fork("base", "from", "into")
			var logs []string
			for _, name := range []string{"from", "into"} {
				logs = append(logs, w.author(name, dice, func(a *author) {
					for range 1 + dice.IntN(5) {
						a.step()
					}
				}))
			}
			want := git.merge(w.blobs("base"), w.blobs("from"), w.blobs("into"))
			result, err := w.try("from", "into", snapshot.MergeOptions{})
			if want != nil {
				if clean++; err != nil || !maps.Equal(w.blobs("into"), want) {
					t.Fatalf("%v %s\nFROM:\n%s\nINTO:\n%s\nwe have\n%q\ngit has\n%q", err, notes(result.Conflicts), logs[0], logs[1], w.blobs("into"), want)
				}
			} else if err != nil {
				must(w.try("from", "into", snapshot.MergeOptions{Prefer: []string{"from", "into"}[seed%2]}))
			}
			w.expectSound()
		})
	}
	if t.Logf("git merged %d of %d cleanly", clean, runs); runs >= 25 && clean < runs/4 {
		t.Error("that is too few to tell")
	}
}

func TestARefreshedIndexIsNoChangeToARepository(t *testing.T) {
	for _, version := range []string{"2", "4"} {
		git := newRepository(t)
		index := func(text string, args ...string) string {
			for _, name := range []string{"file", "file-too"} {
				_ = os.Remove(filepath.Join(git.dir, name))
				must(0, os.WriteFile(filepath.Join(git.dir, name), []byte(text), 0o644))
			}
			git.git("", append([]string{"-c", "index.version=" + version}, args...)...)
			return string(must(os.ReadFile(filepath.Join(git.dir, ".git/index"))))
		}
		first, staged, refreshed := index("1", "add", "."), index("2", "add", "."), index("1", "add", ".")
		if first == refreshed {
			t.Fatal("the index is the same")
		}
		for intoIndex, wantConflict := range map[string]bool{refreshed: false, staged: true} {
			w := newWorld(t)
			writeIndex := func(data string) {
				w.author("into", nil, func(a *author) { a.do("write", ".git/index", data) })
			}
			writeIndex(first)
			w.fork("into", "from")
			w.edit("from", "write .git/HEAD 2")
			writeIndex(intoIndex)
			if _, err := w.try("from", "into", snapshot.MergeOptions{}); isConflict(err) != wantConflict {
				t.Errorf("version %s, staged %v: %v", version, wantConflict, err)
			}
		}
	}
}
