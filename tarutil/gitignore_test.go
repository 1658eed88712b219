package tarutil

import (
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
)

func TestExcludeAgreesWithGit(t *testing.T) {
	t.Parallel()
	repo := tree(t, "git init -q")
	isDir := map[string]bool{}
	var fill func(dir string, depth int)
	fill = func(dir string, depth int) {
		for i, name := range []string{"a", "b.d", "ab", "a.log", "é", "\xff", "*", "#c", "!n", "sp ", "]", "-", "Z9"} {
			path := joinPath(dir, name)
			if isDir[path] = i < 2 && depth < 3; isDir[path] {
				must(t, os.Mkdir(filepath.Join(repo, path), 0o755))
				fill(path, depth+1)
			} else {
				must(t, os.WriteFile(filepath.Join(repo, path), nil, 0o644))
			}
		}
	}
	fill(".", 0)
	var stdin []byte
	for path := range isDir {
		stdin = append(stdin, path+"\x00"...)
	}

	parts := []string{
		"a", "a", "b.d", "ab", "*", "*", "**", "**", "***", "*.log", "a*", "*b*", "?", "??", "é", "\xff", `\*`, `\#c`, "#c", `\!n`,
		`sp\ `, "sp ", "a  ", "[a-b]", "[!a]", "[^a-z]*", "[]]", "[a-]", `[\]-a]`, "[z-a]", "[a/]", "[[:upper:]][[:digit:]]", "[[:punct:]]", ".",
	}
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(s ...string) string { return s[random.IntN(len(s))] }
	excluded := 0
	for range testenv.Scale(100, 300) {
		var lines []string
		for range 1 + random.IntN(4) {
			line := pick("", "", "!") + pick("", "", "/") + pick(parts...)
			for range random.IntN(3) {
				line += "/" + pick(parts...)
			}
			lines = append(lines, line+pick("", "", "/"))
		}
		must(t, os.WriteFile(filepath.Join(repo, ".gitignore"), []byte(strings.Join(lines, "\n")+"\n"), 0o644))
		out := archives.Run(t, repo, stdin, "sh", "-c", "git check-ignore -z --stdin || [ $? = 1 ]")
		ignored := strings.Split(string(out), "\x00")
		excluded += len(ignored) - 1
		w, err := NewWriter(io.Discard, WriteOptions{Exclude: lines, Compression: Plain})
		must(t, err)
		for path, dir := range isDir {
			if want := slices.Contains(ignored, path); w.Excludes(path, dir) != want {
				t.Fatalf("under %q, git says that ignoring %q is %v", lines, path, want)
			}
		}
	}
	if excluded < 1000 {
		t.Errorf("the patterns matched only %d times", excluded)
	}
}
