package tarutil

import (
	"bytes"
	"encoding/base64"
	"testing"

	ar "wsfs/internal/testenv/archives"
)

// releasedEmpty is what the first release's persist wrote for an empty directory.
const releasedEmpty = "KLUv/WQACV0EAIJGExeQhy0AAPr3VkeH50RMjrRSUvwfB0iYKTos88zb5+ckap79q57/QgBKzgU2GYg0EN8UItahGGYw7wz+/2+Z5t/UEtKmstQW0AoKNCgkFADje1YAbOAPkBQwcNB0VpA9LwjzMKE2mTRAQIHj2OgwXIQfARVYfQCADF/ghUE8FA43CWIFqRrU3QFuxVO8"

func TestAnEmptyArchiveReplacesATreeOnlyOnRequest(t *testing.T) {
	t.Parallel()
	empty := t.TempDir()
	for name, c := range map[string]struct {
		archive  []byte
		opts     ReadOptions
		rootOnly bool
	}{
		"zeros":               {archive: make([]byte, 1<<20)},
		"compressed zeros":    {archive: ar.Compress(t, "gzip", make([]byte, 10240))},
		"a few zeros":         {archive: make([]byte, 600), opts: ReadOptions{AllowUnterminated: true}},
		"only a label":        {archive: ar.Tar(ar.Member{Type: 'V', Name: "label"})},
		"stripped to nothing": {archive: ar.Tar(ar.Dir("top/")), opts: ReadOptions{StripComponents: 1}},
		"GNU tar's root":      {archive: []byte(sh(t, empty, "tar -cb1 -f - .")), rootOnly: true},
		"Python's root": {rootOnly: true, archive: []byte(sh(t, empty, `python3 -c 'import sys, tarfile
root = tarfile.TarInfo("."); root.type = tarfile.DIRTYPE
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as t: t.addfile(root)'`))},
	} {
		t.Run(name, func(t *testing.T) {
			dir := tree(t, "echo old > f")
			into := func(dir string, opts ExtractOptions) error {
				_, err := ExtractDir(t.Context(), bytes.NewReader(c.archive), dir, opts)
				return err
			}
			wantRefusal(t, into(dir, ExtractOptions{ReadOptions: c.opts}), "", "--allow-empty")
			must(t, into(dir, ExtractOptions{ReadOptions: c.opts, Merge: true}))
			wantEqual(t, "content", readFile(t, dir+"/f"), "old\n")
			// With nothing to lose, an empty directory is as good a tree as any.
			for _, err := range []error{validate(t, c.archive, c.opts), into(t.TempDir(), ExtractOptions{ReadOptions: c.opts})} {
				wantEqual(t, "accepted without a tree to replace", err == nil, c.rootOnly)
			}
			c.opts.AllowEmpty = true
			must(t, validate(t, c.archive, c.opts))
			must(t, into(dir, ExtractOptions{ReadOptions: c.opts}))
			wantEqual(t, "what is left", sh(t, dir, "ls -A"), "")
		})
	}
}

func TestOurOwnEmptyArchiveReplacesATree(t *testing.T) {
	t.Parallel()
	released, err := base64.StdEncoding.DecodeString(releasedEmpty)
	must(t, err)
	portable, _ := persist(t, tree(t, "setfattr -n user.a -v 1 .; touch -d @-5 ."), WriteOptions{Portable: true})
	allExcluded, _ := persist(t, tree(t, "touch f"), WriteOptions{Exclude: []string{"*"}})
	for _, archive := range [][]byte{released, portable, allExcluded, written(t, WriteOptions{}, func(*Writer) {})} {
		replaced, updated := tree(t, "touch old"), tree(t, "touch old")
		_, err := extract(t, archive, replaced, false)
		must(t, err)
		_, err = UpdateDir(t.Context(), bytes.NewReader(archive), updated, ReadOptions{}, nil)
		must(t, err)
		wantEqual(t, "what is left", sh(t, replaced, "ls -A")+sh(t, updated, "ls -A"), "")
	}
}
