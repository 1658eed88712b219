package wsfs_test

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/testenv/trees"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

const plainGit = "export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1\n"

// A real source tree goes through a mount, git, a second host, an archive in
// the bucket, stock tar and hydrate.
func TestGoSourceTreeEndToEnd(t *testing.T) {
	testenv.Long(t)
	env := testenv.S3(t)
	first, second, third := hosts.New(t, env), hosts.New(t, env), hosts.New(t, env)
	extras := t.TempDir()
	check(t, os.WriteFile(filepath.Join(extras, "large"), []byte(noise(1, 100<<20)), 0o644))
	first.Shell(extras, "echo text > file; ln file hardlink; ln -s src/go.mod symlink; mkdir empty")
	source, err := filepath.EvalSymlinks(strings.TrimSpace(first.Shell(".", "go env GOROOT")) + "/src")
	check(t, err)

	m := first.Mount("ws")
	// A toolchain from the module cache is read-only, so modes are set on the way.
	first.Shell(m.Dir, plainGit+fmt.Sprintf(`mkdir src
		tar -C %q -cf - --format=pax --mode=u+w . | tar -C src -xpf - --no-same-owner
		tar -C %q -cf - --format=pax . | tar -xpf -
		git init -q
		git -c core.compression=0 add -A
		git -c gc.auto=0 -c maintenance.auto=false -c user.name=t -c user.email=t@example.com commit -qm tree`, source, extras))
	want := trees.Scan(t, m.Dir)
	m.Unmount()
	original := trees.Scan(t, source)
	if len(original) < 11_000 {
		t.Fatalf("%s has only %d entries", source, len(original))
	}
	for name, n := range original {
		if got := want[filepath.Join("src", name)]; got.Content != n.Content || got.Size != n.Size || !got.ModTime.Equal(n.ModTime) {
			t.Fatalf("%s was unpacked as %+v, want %+v", name, got, n)
		}
	}
	expect(t, "large file", want["large"].Content, trees.Scan(t, extras)["large"].Content)
	expect(t, "hard link", want["hardlink"].SameAs, "file")
	expect(t, "symlink", want["symlink"].Target, "src/go.mod")
	expect(t, "empty directory", want["empty"].Type, os.ModeDir)

	m = second.Mount("ws")
	want.Check(t, m.Dir, 0)
	expect(t, "git status", second.Shell(m.Dir, plainGit+"git fsck --full; git --no-optional-locks status --porcelain"), "")
	m.Unmount()

	var written tarutil.Summary
	second.JSON(&written, "persist", "ws", env.URL("archives/ws.tar.zst"))
	object, err := env.Client.GetObject(t.Context(), env.Bucket, "archives/ws.tar.zst", minio.GetObjectOptions{})
	check(t, err)
	defer object.Close()
	extracted, digest := t.TempDir(), sha256.New()
	tar := second.Program("tar", "-C", extracted, "--zstd", "-xpf", "-")
	tar.Stdin = io.TeeReader(object, digest)
	expect(t, "stock tar", second.Finish(tar), hosts.Result{})
	expect(t, "digest", fmt.Sprintf("%x", digest.Sum(nil)), written.SHA256)
	want.Check(t, extracted, 0)

	var read snapshot.Hydrated
	third.JSON(&read, "hydrate", "copy", env.URL("archives/ws.tar.zst"), "--sha256", written.SHA256)
	expect(t, "members", read.Members, int64(len(want)))
	want.Check(t, third.Mount("copy").Dir, 0)
}
