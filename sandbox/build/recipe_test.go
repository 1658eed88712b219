package build

import (
	"context"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"
)

func TestACopyOfARecipeTakesItsSourceAsItIs(t *testing.T) {
	for source, want := range map[string][]string{
		"host": {"host"}, "./src/": {"lib", "lib/x.go", "main.go", "up"}, "src/l?b/*.go": {"lib", "lib/x.go", "main.go", "up"},
		"key.pem": {"key.pem"}, "link/x.go": nil, "../1/a.txt": nil,
	} {
		in := someInputs("")
		open := func(context.Context) (io.Reader, error) { return in.archive(), nil }
		in.spec.Recipe = &Recipe{Steps: []Step{{Copy: &Copy{Open: open, Source: source}}, {Copy: &Copy{Open: open, Source: "."}}}}
		file, err := in.spec.Recipe.instructions("image")
		equal(t, err, nil)
		planner, _, err := newPlanner(in.spec, file)
		equal(t, err, nil)
		files, err := readContext(t.Context(), nil, "", t.TempDir())
		equal(t, err, nil)
		t.Cleanup(files.close)
		equal(t, files.addArchives(t.Context(), file.body), nil)
		p, err := planner.finish(in.base, files)
		if equal(t, err == nil, want != nil); err == nil {
			tree, _, _, _ := p.steps[0].Copy.tree(files)
			equal(t, slices.Sorted(maps.Keys(tree)), want)
		}
	}
}

func FuzzSubstitute(f *testing.F) {
	for _, seed := range []string{"$A ${A} ${B:-b} $B $$ ${", `'$HOME' \$A`, strings.Repeat("$A", 100)} {
		f.Add(seed, true)
	}
	f.Fuzz(func(t *testing.T, text string, dropUnset bool) {
		p := &planner{env: map[string]string{"A": strings.Repeat("$A", 500)}}
		got, err := p.substitute(text, dropUnset)
		if err == nil && (len(got) > maxVariableBytes || !strings.Contains(text, "$") && got != text) {
			t.Errorf("%q became %q", text, got)
		}
	})
}
