package build

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

// inputs is all that a plan depends on. The content "-> X" makes a symbolic link.
type inputs struct {
	spec    Spec
	base    sandbox.Preview
	files   map[string]string
	mode    int64
	modTime time.Time
}

func someInputs(dockerfile string) *inputs {
	return &inputs{
		spec: Spec{Dockerfile: dockerfile}, mode: 0o644,
		base: sandbox.Preview{ImageID: "one", Config: model.ImageConfig{Env: []string{"PATH=/bin"}}},
		files: map[string]string{
			"a.txt": "a", "b.txt": "b", "src/main.go": "main", "src/lib/x.go": "x", "src.old/y": "y", "key.pem": "key", "logs/1": "", "logs/keep": "",
			"link": "-> src/lib", "src/up": "-> ../../../a.txt", "host": "-> /etc/passwd", "loop": "-> loop",
			".dockerignore": "*.pem\r\nlogs\n!logs/keep",
		},
	}
}

func (in *inputs) archive() io.Reader {
	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	for name, content := range in.files {
		header := &tar.Header{Name: name, Mode: in.mode, ModTime: in.modTime, Size: int64(len(content))}
		if target, isLink := strings.CutPrefix(content, "-> "); isLink {
			header.Typeflag, header.Linkname, header.Size, content = tar.TypeSymlink, target, 0, ""
		}
		_ = archive.WriteHeader(header) // the reader reports any fault
		_, _ = io.WriteString(archive, content)
	}
	_ = archive.Close()
	return &data
}

func (in *inputs) plan(t *testing.T) (_ plan, image string, _ *contextFiles, err error) {
	file, err := parse(in.spec.Dockerfile)
	if err != nil {
		return plan{}, "", nil, err
	}
	planner, image, err := newPlanner(in.spec, file)
	if err != nil {
		return plan{}, "", nil, err
	}
	files, err := readContext(t.Context(), in.archive(), in.spec.Ignore, t.TempDir())
	if err != nil {
		return plan{}, "", nil, err
	}
	t.Cleanup(files.close)
	p, err := planner.finish(in.base, files)
	return p, image, files, err
}

func (in *inputs) mustPlan(t *testing.T) (plan, string, *contextFiles) {
	t.Helper()
	p, image, files, err := in.plan(t)
	if err != nil {
		t.Fatal(err)
	}
	return p, image, files
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestVariablesFollowDockersRules(t *testing.T) {
	in := someInputs(`ARG TAG=1 HIDDEN=h
FROM --platform=$BUILDPLATFORM base:${TAG} AS only
ARG TAG WHO=nobody BOTH=arg
ENV BOTH=env A="x $TAG$HIDDEN" PATH=/opt:$PATH
ENV A=new OLD=$A
ENV SPACED one '$two'
WORKDIR /srv
WORKDIR ${UNSET:-app}
USER $WHO
EXPOSE 80
RUN echo $A
`)
	in.spec.Args = map[string]string{"TAG": "2", "TYPO": "x"}
	in.base.SecretVariables = []string{"OLD"}
	p, image, _ := in.mustPlan(t)
	equal(t, image, "base:2")
	equal(t, p.config, model.ImageConfig{Env: []string{"A=new", "BOTH=env", "OLD=x 2", "PATH=/opt:/bin", "SPACED=one $two"}, User: "nobody", WorkDir: "/srv/app"})
	equal(t, p.steps[2].action, action{User: "nobody", NewUser: true, Dir: "/srv/app", Run: &runAction{
		Argv: []string{"/bin/sh", "-c", "echo $A"},
		Env:  map[string]string{"A": "new", "BOTH": "env", "PATH": "/opt:/bin", "SPACED": "one $two", "TAG": "2", "WHO": "nobody"},
	}})
	equal(t, p.notes, []Event{
		{Line: 10, Note: "EXPOSE is ignored: ports are exposed for each sandbox"}, {Note: `--build-arg "TYPO" is ignored: no ARG has that name`},
	})
}

func TestTheFormsOfRun(t *testing.T) {
	for text, want := range map[string][]string{
		`RUN ["a", "$b"]`:                    {"a", "$b"},
		"run a \\\r\n# why\r\n b\r\n":        {"/bin/sh", "-c", "a  b"},
		"SHELL [\"bash\", \"-ec\"]\nRUN a":   {"bash", "-ec", "a"},
		"RUN <<-EOF\r\n\ta\r\n\tb\r\nEOF":    {"/bin/sh", "-c", "a\nb\n"},
		"RUN <<EOF cat >f\na\nEOF":           {"/bin/sh", "-c", "<<EOF cat >f\na\nEOF"},
		"RUN <<EOF\n#!/bin/env py\na\nEOF\n": {"/bin/env", "py", scriptPath},
	} {
		p, _, _ := someInputs("FROM a\n" + text).mustPlan(t)
		equal(t, p.steps[0].Run.Argv, want)
	}
}

func TestCopyChoosesAsDockerDoes(t *testing.T) {
	for args, want := range map[string]string{
		"a.txt /x":                  "/x false [a.txt]",
		"../../a.txt x/":            "/w/x true [a.txt]",
		"*.txt none* .":             "/w true [a.txt b.txt]",
		"src /x":                    "/x true [lib lib/x.go main.go up]",
		"src/*/*.go src/*.go /x/":   "/x true [main.go x.go]",
		"link /x":                   "/x true [x.go]",
		"link/*.go src/up /x/":      "/x true [up x.go]",
		"logs *.pem /x":             "/x true [keep]",
		`["src.old/", "/my files"]`: "/my files true [y]",
	} {
		p, _, files := someInputs("FROM a\nWORKDIR /w\nCOPY " + args).mustPlan(t)
		c := p.steps[1].Copy
		tree, _, _, err := c.tree(files)
		equal(t, err, nil)
		equal(t, fmt.Sprint(c.To, " ", c.IntoDir, " ", slices.Sorted(maps.Keys(tree))), want)
	}
}

func TestRefusalsNameTheirLine(t *testing.T) {
	for text, want := range map[string]string{
		"":                                      "no instructions",
		"ARG A":                                 "has no FROM",
		"RUN a\nFROM b":                         "line 1: RUN: only ARG",
		"FROM scratch":                          "line 1: FROM: it needs an image",
		"FROM --platform=windows/386 a":         "line 1: FROM: sandboxes here are linux/",
		"FROM a\n\nFROM b":                      "line 3: FROM: a build has only one stage",
		"FROM a\nADD a b":                       "line 2: ADD: this instruction is not supported",
		"FROM a\nONBUILD RUN a":                 "line 2: ONBUILD: this instruction is not supported",
		"FROM a\nRUN\u00a0a":                    `line 2: "RUN\u00a0a": there is no such`,
		"FROM a\nRUN":                           "line 2: RUN: it needs an argument",
		"FROM a\nRUN --mount=type=cache a":      `line 2: RUN: the flag "--mount" is not supported; leave out a cache`,
		"FROM a\nRUN <<EOF\na\nEOF ":            "line 2: unterminated heredoc; its last line",
		"FROM a\nENV A":                         "line 2: ENV must have two",
		"FROM a\nENV A=${B:?missing}":           "line 2: ENV: ",
		"FROM a\nSHELL bash":                    "line 2: SHELL: write it as a list",
		"FROM a\nCOPY --from=b a b":             `line 2: COPY: the flag "--from" is not supported; a build has only one stage`,
		"FROM a\nCOPY --chmod=4755 a.txt b":     "line 2: COPY: --chmod takes",
		"FROM a\nCOPY <<EOF b\na\nEOF":          "line 2: COPY: a here-document",
		"FROM a\nCOPY *.txt /b":                 "line 2: COPY: with several sources",
		"FROM a\nCOPY [a /b":                    "line 2: COPY: \"[a\": syntax error",
		"FROM a\nCOPY key.pem /b":               `line 2: COPY: "key.pem" is not in`,
		"FROM a\nCOPY host /b":                  `line 2: COPY: "host" is not in`,
		"FROM a\nCOPY loop /b":                  `line 2: COPY: "loop" is not in`,
		"FROM a\nENV A=a" + doubling:            "bytes",
		"FROM a\nENV A=aaaaaaaa\nENV B=" + nest: "line 3: ENV: a word has too many variables",
	} {
		if _, _, _, err := someInputs(text).plan(t); errcode.Of(err) != errcode.Invalid || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", text, err, want)
		}
	}
}

var (
	doubling = strings.Repeat("\nENV A=$A$A", 60)
	nest     = strings.Repeat("${A//a/", 20) + "a" + strings.Repeat("}", 20)
)

func TestAStepIsNamedByAllThatItDependsOn(t *testing.T) {
	const dockerfile = "FROM a\nRUN one\nARG V\nRUN two\nCOPY src /src\nENV LAST=1\n"
	names := func(in *inputs) (all []string) {
		p, _, _ := in.mustPlan(t)
		for _, s := range p.steps {
			all = append(all, s.checkpoint)
		}
		return append(all, p.configured)
	}
	edit := func(old, text string) func(*inputs) {
		return func(in *inputs) { in.spec.Dockerfile = strings.Replace(dockerfile, old, text, 1) }
	}
	before := names(someInputs(dockerfile))
	for what, c := range map[string]struct {
		same   int
		change func(*inputs)
	}{
		"image":     {0, func(in *inputs) { in.base.ImageID = "two" }},
		"disk":      {0, func(in *inputs) { in.base.Sandbox.DiskBytes++ }},
		"workspace": {0, func(in *inputs) { in.spec.WorkspacePath = "/w" }},
		"--env":     {0, func(in *inputs) { in.spec.Env = map[string]string{"A": "b"} }},
		"--egress":  {0, func(in *inputs) { in.base.Sandbox.Egress = []string{"deb.example"} }},
		"--secret":  {0, func(in *inputs) { in.base.Sandbox.Secrets = []string{"TOKEN"} }},
		"empty lists": {4, func(in *inputs) {
			in.spec.Env, in.base.Sandbox.Egress, in.base.Sandbox.Secrets = map[string]string{}, []string{}, []string{}
		}},
		"--build-arg":  {1, func(in *inputs) { in.spec.Args = map[string]string{"V": "b"} }},
		"USER":         {1, edit("ARG V", "USER u")},
		"--chown":      {2, edit("COPY", "COPY --chown=1")},
		"content":      {2, func(in *inputs) { in.files["src/main.go"] = "Main" }},
		"mode":         {2, func(in *inputs) { in.mode = 0o755 }},
		"link":         {2, func(in *inputs) { in.files["src/up"] = "-> b" }},
		"ignore":       {2, func(in *inputs) { in.spec.Ignore = "src/lib" }},
		"the last ENV": {3, edit("LAST=1", "LAST=2")},
		"--user":       {3, func(in *inputs) { in.spec.User = "u" }},
		"times":        {4, func(in *inputs) { in.modTime = time.Unix(1e9, 0) }},
		"another file": {4, func(in *inputs) { in.files["a.txt"] = "new" }},
		"comments":     {4, edit("RUN one", "# first\nLABEL a=b\nrun one")},
	} {
		in := someInputs(dockerfile)
		c.change(in)
		for i, name := range names(in) {
			if (name == before[i]) != (i < c.same) || !isStepName(name) {
				t.Errorf("%s: step %d is %s, and was %s", what, i, name, before[i])
			}
		}
	}
}

func TestAContextIsBounded(t *testing.T) {
	var huge bytes.Buffer
	equal(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "big", Size: maxContextBytes + 1}), nil)
	_, err := readContext(t.Context(), &huge, "", t.TempDir())
	equal(t, errcode.Of(err), errcode.Limit)

	_, err = readContext(t.Context(), (&inputs{files: map[string]string{"../out": ""}}).archive(), "", t.TempDir())
	equal(t, errcode.Of(err), errcode.BadArchive)
}

func FuzzPlan(f *testing.F) {
	f.Add("ARG A=b\nFROM $A\nENV B=${A:-c} C=d\nCOPY --chown=1 src/* link ./\nRUN <<E\n#!\nE\nUSER a\nWORKDIR b")
	f.Fuzz(func(t *testing.T, text string) {
		if _, _, _, err := someInputs(text).plan(t); err != nil && errcode.Of(err) != errcode.Invalid {
			t.Fatal(err)
		}
	})
}
