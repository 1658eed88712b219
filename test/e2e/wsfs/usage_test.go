package wsfs_test

import (
	"encoding/json"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/hosts"
)

func TestWrongUsageExitsWithTwo(t *testing.T) {
	env := testenv.S3(t)
	h, dir := hosts.New(t, env), t.TempDir()
	t.Chdir(dir)
	for _, line := range []string{
		"nonsense", "list --nonsense", "list extra", "log", "restore ws", "diff a", "gc --grace -1s", "gc --grace soon",
		"snapshot ws s --label novalue", "persist ws a.zip", "persist ws a.tar.zst --portable", "persist ws a.tar --compression xz",
		"persist ws a.tar --exclude [", "persist ws a.tar --exclude ./build", "persist ws a.tar --skip ../x",
		"persist ws " + env.URL("store/a.tar"), "persist ws " + env.URL(""), "persist ws ftp://127.0.0.1/a.tar",
		"hydrate ws a.tar --sha256 xyz", "hydrate ws a.tar --max-bytes lots", "hydrate ws a.tar --strip-components -1",
		"hydrate ws a.tar --owner me", "hydrate --dir d a.tar --owner 1:1", "hydrate ws@s a.tar", "validate s3://",
	} {
		fails(t, h, 2, "invalid_argument", strings.Fields(line)...)
	}
	expect(t, "files made", h.Shell(dir, "ls -A"), "")
}

func TestNamesFollowOneRule(t *testing.T) {
	h, archive := hosts.New(t, testenv.MinIO(t)), tarOf(t, "f", "")
	longest := strings.Repeat("n", 100)
	h.Run("hydrate", longest, archive)
	h.Run("snapshot", longest, longest)
	h.Run("fork", longest+"@"+longest, "A.b_c-9")
	for _, name := range []string{"", "..", "a/b", "_gc.lease", "é", "a\n", longest + "n"} {
		for _, args := range [][]string{
			{"hydrate", name, archive}, {"snapshot", longest, name}, {"fork", longest, name}, {"rm", name}, {"ls", longest + "@" + name},
		} {
			expectIn(t, fails(t, h, 2, "invalid_argument", args...).Message, "1 to 100 letters")
		}
	}
	expectIn(t, fails(t, h, 2, "invalid_argument", "list", "--namespace", "../default").Message, "1 to 100 letters")
}

func TestCountsHaveTheirNoun(t *testing.T) {
	h := hosts.New(t, testenv.Dir(t))
	expectIn(t, h.Run("validate", tarOf(t, "f", "")), "1 member (1 file, 0 directories)")
}

func TestNamespacesAreApart(t *testing.T) {
	env := testenv.MinIO(t)
	h := hosts.New(t, env)
	m := h.Mount("ws")
	h.Shell(m.Dir, "printf default > f; WSFS_NAMESPACE=other wsfs hydrate ws "+tarOf(t, "f", "other"))
	expect(t, "contents", content(t, m.Path("f"))+" "+h.Run("cat", "ws", "f", "--namespace", "other"), "default other")
	h.Shell(m.Dir, "wsfs sync .; export WSFS_NAMESPACE=other; wsfs rm ws; wsfs gc --grace 0")
	expect(t, "the other namespace", h.Run("list", "--json", "--namespace", "other"), "[]\n")
	expect(t, "the default one", hosts.New(t, env).Run("cat", "ws", "f"), "default")
}

func TestJSONCarriesNamesThatAreNotUTF8(t *testing.T) {
	eachHolder(t, func(t *testing.T, _ *testenv.Env, h *hosts.Host, _ *hosts.Mount) {
		h.Run("fork", "ws", "earlier")
		h.Run("hydrate", "ws", tarOf(t, "\xff", ""))
		expectIn(t, h.Run("ls", "ws", "--json"), `"name_base64":"/w=="`)
		expectIn(t, h.Run("diff", "earlier", "ws", "--json"), `"path_base64":"/w=="`)
		expect(t, "member", fails(t, h, 1, "unsafe_or_invalid_tar", "hydrate", "ws", tarOf(t, "/\xff", "")).MemberBase64, "L/8=")
	})
}

// Every command, in both forms of output, on a tree and labels full of escapes.
func TestOutputIsTextOrJSONAndHoldsNoSecret(t *testing.T) {
	const hostile = "\x1b[2J\r\n\u009b\u202e\x7f\tx"
	env := testenv.S3(t)
	secret := env.Config.Keys.SecretKey
	archive := tempFile(t, archives.Tar(archives.File(hostile+"\xff", ""), archives.Symlink("d/"+hostile, "/"+hostile)))
	for _, asJSON := range []bool{false, true} {
		h, dir := hosts.New(t, env), t.TempDir()
		run := func(exit int, args ...string) {
			t.Helper()
			if asJSON {
				args = append(args, "--json")
			}
			r := h.Try(args...)
			out := r.Stdout + r.Stderr
			unsafe := strings.ContainsFunc(out, func(c rune) bool { return c != '\n' && !unicode.IsPrint(c) })
			if r.Code != exit || unsafe || !utf8.ValidString(out) || strings.Contains(out, secret) || asJSON && !json.Valid([]byte(r.Stdout)) {
				t.Errorf("%q: want exit %d and clean output, got %q", args, exit, r)
			}
		}
		run(0, "hydrate", "ws", archive)
		m := h.Mount("ws")
		run(0, "snapshot", "ws", "s", "--label", hostile+"="+hostile)
		run(0, "hydrate", "ws", archive, "--strip-components", "1")
		for _, line := range []string{
			"list", "status", "status ws", "log ws", "ls ws", "ls ws@s", "diff ws@s ws", "fork ws f", "restore ws@s", "validate " + archive,
			"persist ws " + dir + "/a.tar --portable", "sync " + m.Dir, "fsck", "gc", "doctor", "unmount " + m.Dir, "rm f",
		} {
			run(0, strings.Fields(line)...)
		}
		run(1, "hydrate", "ws", archive, "--strict")
		run(1, "cat", "ws", hostile)
		run(1, "validate", filepath.Join(dir, hostile))
		run(2, "validate", "s3://key:"+secret+"@bucket/a.tar")
		run(2, "validate", "http://key:"+secret+"@127.0.0.1/a.tar")
		run(2, "list", "--store", "s3://key:"+secret+"@bucket")
		run(2, "list", "--endpoint", strings.Replace(env.Config.Endpoint, "//", "//key:"+secret+"@", 1))
		run(0, "rm", "ws")
		h.Vars = append(h.Vars, "AWS_SECRET_ACCESS_KEY="+secret+"wrong")
		run(1, "list")
		run(1, "doctor")
		check(t, filepath.WalkDir(h.StateDir, func(path string, d fs.DirEntry, err error) error {
			if err == nil && d.Type().IsRegular() && strings.Contains(content(t, path), secret) {
				t.Errorf("%s holds the secret key", path)
			}
			return err
		}))
	}
}
