package wsfs_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/testenv/trees"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

func TestHostileArchivesChangeNothing(t *testing.T) {
	outside := t.TempDir()
	check(t, os.WriteFile(filepath.Join(outside, "victim"), []byte("safe"), 0o644))
	untouched, table := trees.Scan(t, outside), archives.Hostile(t, outside)
	eachHolder(t, func(t *testing.T, _ *testenv.Env, h *hosts.Host, _ *hosts.Mount) {
		before := h.Run("persist", "ws", "-")
		for _, bad := range table {
			f := fails(t, h, 1, tarutil.ErrorCode, "hydrate", "ws", tempFile(t, bad.Data), fmt.Sprint("--strict=", bad.Strict))
			if f.Member != bad.Member || !strings.Contains(f.Reason, bad.Reason) {
				t.Errorf("%s: got %+v, want member %q and reason %q", bad.Name, f, bad.Member, bad.Reason)
			}
		}
		expect(t, "the workspace is unchanged", h.Run("persist", "ws", "-") == before, true)
		expect(t, "snapshots", len(history(h, "ws")), 0)
		untouched.Check(t, outside, 0)
	})
}

func TestBadArchiveFromAnySourceCreatesNothing(t *testing.T) {
	env := testenv.S3(t)
	h := hosts.New(t, env)
	data := archives.Tar(archives.File("fine", noise(1, 10<<20)), archives.File("../up", "x"))
	upload(t, env, "bad.tar", data)
	for _, source := range []string{tempFile(t, data), "-", env.URL("bad.tar")} {
		for _, args := range [][]string{{"hydrate", "new", source}, {"validate", source}} {
			cmd := h.Command(args...)
			cmd.Stdin = bytes.NewReader(data)
			r := h.Finish(cmd)
			expect(t, "exit status", r.Code, 1)
			expect(t, "stdout", r.Stdout, "")
			expectIn(t, r.Stderr, `unsafe_or_invalid_tar: member "../up": `)
		}
	}
	fails(t, h, 1, "not_found", "hydrate", "new", env.URL("missing.tar"))
	fails(t, h, 1, "not_found", "hydrate", "new", filepath.Join(t.TempDir(), "missing.tar"))
	fails(t, h, 1, tarutil.ErrorCode, "hydrate", "new", tarOf(t, "f", "x"), "--sha256", strings.Repeat("0", 64))
	expect(t, "workspaces", h.Run("list", "--json"), "[]\n")
	h.Run("gc", "--grace", "0")
	expect(t, "abandoned uploads after gc", packBytes(t, env), 0)
}

func TestLimitsAndOptions(t *testing.T) {
	eachHolder(t, func(t *testing.T, _ *testenv.Env, h *hosts.Host, _ *hosts.Mount) {
		archive := tarOf(t, "top/a/b", strings.Repeat("x", 2048), "top/c", "")
		for flag, values := range map[string][2]string{
			"--max-bytes": {"1.5K", "2 KiB"}, "--max-members": {"3", "5"}, "--max-depth": {"2", "3"}, "--max-name-length": {"6", "7"},
		} {
			expectIn(t, fails(t, h, 1, tarutil.ErrorCode, "hydrate", "ws", archive, flag, values[0]).Reason, flag)
			h.Run("hydrate", "ws", archive, flag, values[1])
			expectIn(t, fails(t, h, 1, tarutil.ErrorCode, "persist", "ws", filepath.Join(t.TempDir(), "a.tar"), flag, values[0]).Reason, flag)
		}
		h.Run("hydrate", "ws", archive, "--strip-components", "1", "--merge", "--owner", "7:8")
		expect(t, "merged", names(h, "ws"), "a c top")
		var files []snapshot.File
		h.JSON(&files, "ls", "ws", "a/b")
		expect(t, "owner", [2]uint32{files[0].UID, files[0].GID}, [2]uint32{7, 8})

		for _, name := range []string{"a", "c/beneath"} {
			expectIn(t, fails(t, h, 1, tarutil.ErrorCode, "hydrate", "ws", tarOf(t, "0", "", name, ""), "--merge").Member, name[:1])
		}
		large := strings.Repeat("v", 64<<10)
		attributes := archives.PAX("SCHILY.xattr.user.a", large, "SCHILY.xattr.user.b", large, "SCHILY.xattr.user.c", large, "SCHILY.xattr.user.d", large)
		expect(t, "too many attributes", fails(t, h, 1, tarutil.ErrorCode, "hydrate", "ws", tempFile(t, archives.Tar(attributes, archives.File("f", "")))).Member, "f")
		expect(t, "after a refused merge", names(h, "ws"), "a c top")

		const appleDouble = "\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \x00\x00"
		expectIn(t, h.Run("hydrate", "ws", tarOf(t, "._f", appleDouble, "f", "", "._mine", "text", "mine", "")), "left out: ._f")
		expect(t, "from macOS", names(h, "ws"), "._mine f mine")
	})
}

func TestBombsStopInBoundedMemory(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	declared := archives.Inflate(archives.Member{Name: "bomb", Size: 1 << 40}.Append(nil), 64<<30)
	for _, bomb := range [][]byte{declared, archives.Inflate(archives.Tar(archives.File("f", "")), 64<<30)} {
		fails(t, h, 1, tarutil.ErrorCode, "hydrate", "ws", tempFile(t, bomb))
	}
	// One within the limit is taken. A shell stands between, since a child's peak starts at its parent's size.
	out := h.Shell(".", `GOGC=100 python3 -c 'import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < 256 << 10)' wsfs hydrate ws `+tempFile(t, archives.Bomb(2<<30)))
	expect(t, "2 GiB of zeros take less than 256 MiB", out, "True\n")
}

func TestHydrateRespectsTheQuota(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	h.Mount("ws", "--quota", "1M")
	h.Run("hydrate", "ws", tarOf(t, "a", noise(1, 700<<10)))
	expectIn(t, fails(t, h, 1, "no_space", "hydrate", "ws", tarOf(t, "b", noise(2, 2<<20))).Message, "--quota")
	expectIn(t, fails(t, h, 1, "no_space", "hydrate", "ws", tarOf(t, "b", noise(2, 700<<10)), "--merge").Message, "--quota")
	expect(t, "names", names(h, "ws"), "a")
}

func TestHydrateUploadsOnlyWhatDiffers(t *testing.T) {
	eachHolder(t, func(t *testing.T, env *testenv.Env, h *hosts.Host, _ *hosts.Mount) {
		big, other := noise(1, 16<<20), noise(2, 4<<20)
		h.Run("hydrate", "ws", tarOf(t, "big", big, "d/other", other))
		before := packBytes(t, env)
		big = big[:5<<20] + "edit" + big[5<<20+4:]
		h.Run("hydrate", "ws", tarOf(t, "big", big, "d/other", other, "new", "x"))
		if grew := packBytes(t, env) - before; grew > 256<<10 {
			t.Errorf("a change of five bytes stored %d", grew)
		}
		expect(t, "content", hosts.New(t, env).Run("cat", "ws", "big") == big, true)
	})
}

func TestPlainDirectories(t *testing.T) {
	h := hosts.New(t, testenv.Dir(t))
	for name, user := range map[string]*syscall.Credential{"own user": nil, "nobody": {Uid: 65534, Gid: 65534}} {
		t.Run(name, func(t *testing.T) {
			home, source := trees.TempDir(t), trees.TempDir(t)
			if user != nil {
				testenv.RequireRoot(t)
				check(t, os.Chmod(filepath.Dir(home), 0o755))
				check(t, os.Chown(home, int(user.Uid), int(user.Gid)))
			}
			run := func(exit int, args ...string) {
				t.Helper()
				cmd := h.Command(args...)
				cmd.Dir, cmd.SysProcAttr = home, &syscall.SysProcAttr{Credential: user}
				if r := h.Finish(cmd); r.Code != exit {
					t.Fatalf("%q: want exit %d, got %s", args, exit, r)
				}
			}
			trees.Generate(t, source, 5, trees.Options{NoOwners: true})
			h.Run("persist", "--dir", source, filepath.Join(home, "a.tzst"))
			check(t, os.Chmod(filepath.Join(home, "a.tzst"), 0o644))
			run(0, "hydrate", "--dir", "out", "a.tzst")
			out := filepath.Join(home, "out")
			trees.Equal(t, source, out, trees.Owners|trees.Modes)
			want := trees.Scan(t, out)

			bad := archives.Tar(archives.File("first", ""), archives.Symlink("s", home), archives.File("s/escaped", ""))
			check(t, os.WriteFile(filepath.Join(home, "bad.tar"), bad, 0o644))
			run(1, "hydrate", "--dir", "out", "bad.tar")
			run(1, "hydrate", "--dir", "never", "bad.tar")
			want.Check(t, out, 0)

			run(0, "persist", "--dir", "out", "out/self.tar")
			run(2, "hydrate", "--dir", "out", "out/self.tar")
			run(0, "hydrate", "--dir", "again", "out/self.tar")
			want.Check(t, filepath.Join(home, "again"), trees.Root)
			run(0, "hydrate", "--dir", "out", "a.tzst")
			want.Check(t, out, 0)
			expect(t, "beside the directory", h.Shell(home, "ls -A | xargs"), "a.tzst again bad.tar out\n")
		})
	}
}
