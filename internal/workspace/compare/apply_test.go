package compare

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
	"syscall"
	"testing"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
)

// entry is a file as git sees it, or a directory or a pipe.
type entry struct{ mode, content string }

const directory, pipe = "directory", ""

func entriesOf(t *testing.T, tree *vfs.FS) map[string]entry {
	ctx, all := t.Context(), map[string]entry{}
	var add func(at string, l vfs.Listed) error
	add = func(at string, l vfs.Listed) error {
		n := l.Inode
		if n.IsDir() {
			all[at] = entry{mode: directory}
			return eachEntry(ctx, tree, at, n, add)
		}
		data := []byte(n.Target)
		if n.IsRegular() {
			data = make([]byte, n.Size)
			must(tree.Read(ctx, n.Ino, 0, data))
		}
		all[at] = entry{gitMode(n), string(data)}
		return nil
	}
	must(0, eachEntry(ctx, tree, ".", must(tree.Stat(ctx, vfs.RootIno)), add))
	return all
}

// gitApply returns the files that a patch makes of some entries.
func gitApply(t *testing.T, entries map[string]entry, patch string) map[string]entry {
	dir := t.TempDir()
	for _, at := range slices.Sorted(maps.Keys(entries)) {
		switch e, name := entries[at], filepath.Join(dir, at); e.mode {
		case directory:
			must(0, os.Mkdir(name, 0o755))
		case pipe:
			must(0, syscall.Mkfifo(name, 0o644))
		case "120000":
			must(0, os.Symlink(e.content, name))
		default:
			must(0, os.WriteFile(name, []byte(e.content), map[string]fs.FileMode{"100644": 0o644, "100755": 0o755}[e.mode]))
		}
	}
	if strings.Contains("\n"+patch, "\ndiff --git") {
		git := exec.CommandContext(t.Context(), testenv.Tool(t, "git"), "apply", "--whitespace=nowarn")
		git.Dir, git.Stdin, git.Env = dir, strings.NewReader(patch), []string{"GIT_CONFIG_NOSYSTEM=1", "GIT_DIR=" + filepath.Join(dir, "none")}
		if out, err := git.CombinedOutput(); err != nil || len(out) > 0 {
			t.Fatalf("git apply: %v: %s\n%s", err, out, patch)
		}
	}
	files := map[string]entry{}
	must(0, filepath.Walk(dir, func(name string, info fs.FileInfo, err error) error {
		switch at := strings.TrimPrefix(name, dir+"/"); {
		case err != nil || info.IsDir():
		case info.Mode().IsRegular():
			files[at] = entry{map[bool]string{false: "100644", true: "100755"}[info.Mode()&0o100 != 0], string(must(os.ReadFile(name)))}
		case info.Mode()&fs.ModeSymlink != 0:
			files[at] = entry{"120000", must(os.Readlink(name))}
		default:
			files[at] = entry{mode: pipe}
		}
		return err
	}))
	return files
}

// checkApplies checks that the patch makes all the changes that the filter takes, except those that it names.
func checkApplies(t *testing.T, before, after *volume.Reader, filter pathfilter.Filter) []File {
	t.Helper()
	old, now, want := entriesOf(t, vfs.New(before)), entriesOf(t, vfs.New(after)), map[string]entry{}
	files, patch := filesOf(t, before, after, filter)
	changes := func(at string) bool {
		return filter.Takes(at, false) && !slices.ContainsFunc(files, func(f File) bool {
			return f.Omitted == Git && (at == f.Path || isDotGit(path.Base(f.Path)) && strings.HasPrefix(at, f.Path+"/"))
		})
	}
	for i, side := range []map[string]entry{old, now} {
		for at, e := range side {
			if e.mode != directory && changes(at) == (i == 1) {
				want[at] = e
			}
		}
	}
	for _, f := range files {
		switch {
		case !slices.Contains([]Omission{Binary, Large, Special, Blocked}, f.Omitted):
		case !f.isWhole():
			want[f.Path] = entry{now[f.Path].mode, old[oldPath(f.Difference)].content}
		case f.Before.Mode == 0:
			delete(want, f.Path)
		default:
			want[f.Path] = old[f.Path]
		}
	}
	if got := gitApply(t, old, patch); !maps.Equal(got, want) {
		t.Fatalf("git made\n%q\nand not\n%q\nof\n%s", got, want, patch)
	}
	return files
}

var (
	plainNames = []string{"a", "b", "c", "a.b", "build"}
	oddNames   = []string{"two words", " space ", "café", "caf\xe9", "tab\t", "new\nline", `"quote`, `back\slash`, "-dash", "a b/c", "cr\r", "#", "dev"}
	someLines  = []string{"\n", "}\n", "dos\r\n", "caf\xe9\n", "-- a/x\n", "++ b/x\n", "@@ -1 +1 @@\n", "\\ No\n", "diff --git a/a b/a\n", "\x1b[2J \n", "# left\n"}
)

// editor makes random changes. Unless it is wild, git can express all of them but empty directories.
type editor struct {
	*rand.Rand
	wild bool
}

func pick[T any](e editor, from ...T) T { return from[e.IntN(len(from))] }

func (e editor) text(old string) string {
	lines := slices.Collect(strings.Lines(old))
	for range pick(e, 1, 2, 5, 40) {
		at := e.IntN(len(lines) + 1)
		lines = slices.Replace(lines, at, min(len(lines), at+e.IntN(3)/2), pick(e, pick(e, someLines...), fmt.Sprintln("line", e.IntN(1000)), ""))
	}
	text := strings.Join(lines, "")
	if e.wild && e.IntN(6) == 0 {
		return text + "\x00"
	}
	return pick(e, text, text, text, text, strings.TrimSuffix(text, "\n"), strings.TrimSuffix(text, "\n"), "")
}

func (e editor) edit(w workspace, count int) *volume.Reader {
	for range count {
		entries := entriesOf(w.t, w.FS)
		paths := append(slices.Sorted(maps.Keys(entries)), "a")
		dirs := append(slices.DeleteFunc(slices.Clone(paths), func(at string) bool { return entries[at].mode != directory }), ".")
		name := pick(e, pick(e, plainNames...), pick(e, plainNames...), pick(e, oddNames...))
		if e.wild && e.IntN(15) == 0 {
			name = pick(e, ".git", ".GIT", "git~1", ".git. ", `x\.git`, ".gitmodules")
		}
		at, other, fresh := pick(e, paths...), pick(e, paths...), path.Join(pick(e, dirs...), name)
		if entries[at].mode != directory && e.IntN(3) == 0 {
			at = pick(e, append(dirs[:len(dirs)-1:len(dirs)-1], at)...)
		}
		steps := [][][3]string{
			{{"mkdir", fresh}, {"write", fresh + "/a", e.text("")}},
			{{"mkdir", fresh}},
			{{"write", fresh, e.text("")}},
			{{"write", fresh, e.text("")}},
			{{"write", other, e.text(entries[other].content)}},
			{{"write", other, e.text(entries[other].content)}},
			{{"symlink", fresh, pick(e, "nowhere", "no where", "line\n")}}, // git stumbles over loops
			{{"chmod", other, pick(e, "755", "644")}},
			{{"touch", at}},
			{{"rm", other}},
			{{"ln", other, fresh}},
			{{"mv", at, fresh}},
			{{"mv", at, fresh}, {"write", fresh, e.text(entries[at].content)}},
			{{"mv", at, other}},
			{{"mv", at, "swap"}, {"mv", other, at}, {"mv", "swap", other}},
			{{"mv", at, fresh}, {"mkdir", at}, {"write", at + "/a", entries[at+"/a"].content}},
			{{"mv", at, "swap"}, {"mkdir", at}, {"mv", "swap", at + "/a"}},
			{{"mv", other, "swap"}, {"rm", path.Dir(other)}, {"mv", "swap", path.Dir(other)}},
			{{"rm", other}, pick(e, [3]string{"symlink", other, "nowhere"}, [3]string{"write", other, e.text("")})},
			{{"mkfifo", fresh}},
		}
		if !e.wild {
			steps = steps[:len(steps)-1]
		}
		for _, step := range pick(e, steps...) {
			_ = w.try(step[0], step[1], step[2]) // many make no sense, and fail
		}
	}
	return w.run("")
}

func TestGitAppliesThePatch(t *testing.T) {
	first, renames := testenv.Setting(t, "WSFS_SEED", 0), 0
	for seed := first; seed < first+testenv.Setting(t, "WSFS_RUNS", testenv.Scale(24, 1000)); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			e, s := editor{rand.New(rand.NewPCG(uint64(seed), 0)), seed%2 == 1}, newHost(t, testenv.NewMemory())
			w := open(t, s, "w")
			base := e.edit(w, 50)
			must(0, s.Fork(t.Context(), volume.Spec{Workspace: "w"}, "fork"))
			ours, theirs := e.edit(w, 12), e.edit(open(t, s, "fork"), 12) // their new files get the same numbers
			for _, trees := range [][2]*volume.Reader{{base, ours}, {ours, theirs}} {
				for _, f := range checkApplies(t, trees[0], trees[1], pathfilter.Filter{}) {
					if !e.wild && slices.Contains([]Omission{Binary, Large, Special, Git}, f.Omitted) {
						t.Errorf("%q is left out as %s", f.Path, f.Omitted)
					} else if f.From != "" {
						renames++
					}
				}
			}
			paths := append(slices.Sorted(maps.Keys(entriesOf(t, w.FS))), ".")
			paths = slices.DeleteFunc(paths, func(at string) bool { return strings.Contains(strings.ToLower(at), "git") })
			only := pick(e, nil, []string{pick(e, paths...), pick(e, paths...), pick(e, plainNames...)})
			checkApplies(t, theirs, ours, must(pathfilter.New(only, []string{pick(e, "build/", "a", "*.b", "/c")})))
		})
	}
	if renames == 0 && first == 0 {
		t.Error("no patch had a rename")
	}
}
