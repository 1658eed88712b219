package repo

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

var repository = os.DirFS("../..")

// layers has the packages from the top down, each with all beneath its directory unless a
// longer path is named too. A package may import its own layer and those below.
var layers = [][]string{
	{"cmd", "bench", "deploy", "test", "internal/testenv"},
	{"internal/server"},
	{"client", "internal/cli"}, // so nothing beneath the server imports the client
	{"sandbox/build"},
	{"sandbox"},
	{"sandbox/host"},
	{"sandbox/internal"},
	{"sandbox/qemu", "sandbox/firecracker", "sandbox/policy"},
	{"sandbox/vmm", "sandbox/model"},
	{"snapshot"},
	{"fs"},
	{"internal/fuse"},
	{"internal/workspace", "internal/storage/stash"},
	{"internal/storage/volume"},
	{"internal/storage", "internal/guest", "internal/vmimage"},
	{"internal/storage/objstore"},
	{"tarutil"},
	{"internal/base"},
}

// storeless are linked by other programs or run in a guest, and must not bring the
// store and its S3 client along.
var storeless = []string{"client", "cmd/snapd-guest"}

// layerOf returns -1 for a package that layers does not name.
func layerOf(pkg string) int {
	for ; pkg != "."; pkg = path.Dir(pkg) {
		if i := slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, pkg) }); i >= 0 {
			return i
		}
	}
	return -1
}

// files returns the repository's files with a suffix.
func files(t *testing.T, suffix string) (names []string) {
	err := fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && name != "." && (strings.HasPrefix(entry.Name(), ".") || slices.Contains([]string{"dist", "venv", "node_modules"}, entry.Name())) {
			return fs.SkipDir
		}
		if strings.HasSuffix(name, suffix) {
			names = append(names, name)
		}
		return nil
	})
	if err != nil || len(names) == 0 {
		t.Fatalf("found no %s files: %v", suffix, err)
	}
	return names
}

func read(t *testing.T, name string) string {
	text, err := fs.ReadFile(repository, name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// imports maps each package to those of this module that it imports outside its tests.
func imports(t *testing.T) map[string][]string {
	graph := map[string][]string{}
	for _, name := range files(t, ".go") {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, read(t, name), parser.ImportsOnly)
		if err != nil {
			t.Fatal(err)
		}
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value) // the parser has checked it
			if ours, ok := strings.CutPrefix(imported, "wsfs/"); ok {
				graph[path.Dir(name)] = append(graph[path.Dir(name)], ours)
			}
		}
	}
	return graph
}

func TestImportsPointDown(t *testing.T) {
	graph := imports(t)
	if !slices.Contains(graph["snapshot"], "fs") {
		t.Fatal("the imports were not found")
	}
	for pkg := range graph {
		if layerOf(pkg) < 0 {
			t.Errorf("%s is in no layer", pkg)
		}
		seen := map[string]bool{}
		var visit func(from string)
		visit = func(from string) {
			for _, to := range graph[from] {
				if seen[to] {
					continue
				}
				seen[to] = true
				if layerOf(to) < layerOf(pkg) {
					t.Errorf("%s depends on %s, which is above it; the import is in %s", pkg, to, from)
				} else if to == "internal/storage/objstore" && slices.Contains(storeless, pkg) {
					t.Errorf("%s depends on the store; the import is in %s", pkg, from)
				} else if strings.HasPrefix(to, "internal/testenv") && strings.HasPrefix(pkg, "cmd/") {
					t.Errorf("%s links %s, which is for tests; the import is in %s", pkg, to, from)
				} else {
					visit(to)
				}
			}
		}
		visit(pkg)
	}
}
