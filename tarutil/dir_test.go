package tarutil

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"unicode"

	"golang.org/x/sys/unix"

	ar "wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/trees"
)

func extract(t testing.TB, archive []byte, dir string, merge bool) (Summary, error) {
	return ExtractDir(t.Context(), bytes.NewReader(archive), dir, ExtractOptions{Merge: merge})
}

func TestHostileArchivesChangeNothing(t *testing.T) {
	t.Parallel()
	top := tree(t, "mkdir outside target; echo safe > outside/victim; echo old > target/first")
	before := trees.Scan(t, top)
	for _, bad := range ar.Hostile(t, top+"/outside") {
		t.Run(bad.Name, func(t *testing.T) {
			for _, merge := range []bool{false, true} {
				_, err := ExtractDir(t.Context(), bytes.NewReader(bad.Data), top+"/target", ExtractOptions{ReadOptions{Strict: bad.Strict}, merge})
				wantRefusal(t, err, bad.Member, bad.Reason)
				before.Check(t, top, 0)
			}
			err := validate(t, bad.Data, ReadOptions{Strict: bad.Strict})
			wantRefusal(t, err, bad.Member, bad.Reason)
			if text := err.Error(); !strings.HasPrefix(text, ErrorCode) || strings.ContainsFunc(text, unicode.IsControl) || len(text) > 500 {
				t.Errorf("the message is not fit to print: %q", text)
			}
			if bad.Strict {
				must(t, validate(t, bad.Data, ReadOptions{}))
			}
		})
	}
}

func TestCutArchivesChangeNothing(t *testing.T) {
	t.Parallel()
	small := tree(t, "mkdir d; seq 300 > d/f; ln d/f h; ln -s d s; truncate -s 1M holes; echo x >> holes; : > ._empty")
	large := tree(t, "yes | head -c 3500000 > f; seq 1000 > g")
	target := tree(t, "echo old > f")
	before := trees.Scan(t, target)
	for src, c := range map[string]Compression{small: Plain, large: Zstd} {
		archive, _ := persist(t, src, WriteOptions{Compression: c})
		cuts := ar.Cuts(archive)
		if len(cuts) < 60 {
			t.Errorf("%s: only %d cuts", c, len(cuts))
		}
		for _, n := range cuts {
			_, err := extract(t, archive[:n], target, false)
			if _, refused := errors.AsType[*Error](err); !refused || n > 4 && !strings.Contains(err.Error(), "truncated") {
				t.Fatalf("%s cut to %d of %d bytes: %v", c, n, len(archive), err)
			}
			before.Check(t, target, 0)
		}
	}
}

func TestReplace(t *testing.T) {
	t.Parallel()
	src, target := trees.TempDir(t), trees.TempDir(t)
	trees.Generate(t, src, 1, trees.Options{})
	trees.Generate(t, target, 2, trees.Options{})
	must(t, unix.Setxattr(target, "user.stale", nil, 0))
	sh(t, src, "chmod 555 .")
	archive, _ := persist(t, src, WriteOptions{})
	for range 2 {
		s, err := extract(t, archive, target, false)
		must(t, err)
		wantEqual(t, "changed", paths(s.Changed), "")
		trees.Equal(t, src, target, 0)
	}
}

func TestMerge(t *testing.T) {
	t.Parallel()
	top := tree(t, `mkdir -p outside target/ro/deep; echo safe > outside/victim; cd target
		echo keep > ro/keep; echo old > ro/deep/f; ln -s ../outside/victim sym; ln ../outside/victim hard; ln -s ../outside out
		chmod 555 ro ro/deep`)
	target, before := top+"/target", trees.Scan(t, top)
	for member, archive := range map[string][]byte{
		"out":     ar.Tar(ar.File("hard", "x"), ar.File("out/victim", "x")),
		"ro/deep": ar.Tar(ar.File("ro/a", "x"), ar.File("ro/deep", "x")),
	} {
		_, err := extract(t, archive, target, true)
		wantRefusal(t, err, member, "cannot be merged")
		before.Check(t, top, 0)
	}
	_, err := extract(t, ar.Tar(ar.Dir("ro/deep"), ar.File("ro/deep/f", "1"), ar.File("ro/new/g", "2"), ar.File("sym", "3"), ar.File("hard", "4")), target, true)
	must(t, err)
	wantEqual(t, "content", sh(t, target, "cat ro/keep ro/deep/f ro/new/g sym hard out/victim"), "keep\n1234safe\n")
	wantEqual(t, "modes", sh(t, target, "stat -c %a ro ro/deep ro/new; ls -A"), "555\n755\n755\nhard\nout\nro\nsym\n")
}

func TestLaterMemberIsNotWrittenThrough(t *testing.T) {
	t.Parallel()
	outside := tree(t, "echo safe > victim")
	dir, _ := hydrate(t, ar.Tar(ar.Symlink("s", outside+"/victim"), ar.File("s", "1"),
		ar.File("a", "2"), ar.HardLink("b", "a"), ar.File("a", "3"), ar.File("c", "4"), ar.HardLink("c", "a")), ReadOptions{})
	wantEqual(t, "content", sh(t, dir, "cat s a b c "+outside+"/victim"), "1323safe\n")
}

// countdown is a context that is cancelled by the nth look at it.
type countdown struct {
	context.Context
	cancel func()
	left   atomic.Int64
}

func (c *countdown) Err() error {
	if c.left.Add(-1) < 0 {
		c.cancel()
	}
	return c.Context.Err()
}

func TestCancellationAtEveryStep(t *testing.T) {
	t.Parallel()
	src := tree(t, "mkdir -p ro/a new/b; echo new > ro/f; echo new > g; chmod 500 ro new/b new")
	archive, _ := persist(t, src, WriteOptions{})
	for _, merge := range []bool{false, true} {
		target := tree(t, "mkdir ro; echo old > ro/f; echo old > g; echo old > h; chmod 500 ro .")
		before := trees.Scan(t, target)
		for steps := int64(0); ; steps++ {
			ctx := new(countdown)
			ctx.Context, ctx.cancel = context.WithCancel(t.Context())
			ctx.left.Store(steps)
			_, err := ExtractDir(ctx, bytes.NewReader(archive), target, ExtractOptions{Merge: merge})
			ctx.cancel()
			if err == nil && steps > 8 {
				break
			} else if !errors.Is(err, context.Canceled) {
				t.Fatalf("after %d steps: %v", steps, err)
			}
			before.Check(t, target, 0)
		}
		wantEqual(t, "content", sh(t, target, "cat ro/f g"), "new\nnew\n")
	}
}

func TestTargets(t *testing.T) {
	top := tree(t, "mkdir real; ln -s real link; touch file real/old")
	archive := ar.Tar(ar.File("f", "1"))
	_, err := extract(t, archive[:600], top+"/new", false)
	wantRefusal(t, err, "f", "truncated")
	_, err = extract(t, archive, top+"/no/parent", false)
	wantFailure(t, err, "create its parent")
	_, err = extract(t, archive, top+"/file", false)
	wantFailure(t, err, "not a directory")

	t.Chdir(top + "/real")
	for _, dir := range []string{".", top + "/link"} {
		_, err = extract(t, archive, dir, false)
		must(t, err)
		wantEqual(t, "content", readFile(t, "f"), "1")
	}
	wantEqual(t, "names", sh(t, top, "ls -A . real"), ".:\nfile\nlink\nreal\n\nreal:\nf\n")

	lock, err := openTarget(".", true)
	must(t, err)
	defer closeTarget(lock)
	_, err = extract(t, archive, ".", false)
	wantFailure(t, err, "another hydrate")
}

func TestUnsupportedXattrIsReported(t *testing.T) {
	t.Parallel()
	_, s := hydrate(t, ar.Tar(ar.PAX("LIBARCHIVE.xattr.com.apple.provenance", "AQI"), ar.File("f", "")), ReadOptions{})
	if s.Changed.Count == 0 || !strings.Contains(s.Changed.First[0].Reason, "com.apple.provenance") {
		t.Errorf("changed: %+v", s.Changed)
	}
}

func TestTreeChangesWhileArchived(t *testing.T) {
	t.Parallel()
	during := func(script string) (Summary, error) {
		src := tree(t, "yes | head -c 1500000 > a; touch b")
		return ArchiveDir(t.Context(), writerFunc(func(p []byte) (int, error) {
			sh(t, src, script)
			return len(p), nil
		}), src, WriteOptions{Compression: Plain})
	}
	s, err := during("echo more >> a; rm -f b")
	must(t, err)
	wantEqual(t, "changed and left out", paths(s.Changed)+" "+paths(s.LeftOut), "a b")
	_, err = during(": > a")
	wantFailure(t, err, "changed while it was read")
}

func TestArchiveInsideItsTree(t *testing.T) {
	t.Parallel()
	src := t.TempDir()
	f, err := os.Create(src + "/self.tar")
	must(t, err)
	s, err := ArchiveDir(t.Context(), f, src, WriteOptions{})
	must(t, errors.Join(err, f.Close()))
	wantEqual(t, "left out", paths(s.LeftOut), "self.tar")
}

const childVariable = "TARUTIL_TEST_CHILD"

// rerun runs tests of this package in a child process with other privileges.
func rerun(t *testing.T, tests string, attr *syscall.SysProcAttr) {
	t.Helper()
	// The directories of the test binary and of t.TempDir are closed to other users.
	dir, err := os.MkdirTemp("", "tarutil")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	must(t, os.Chmod(dir, 0o777))
	cmd := exec.Command("/proc/self/exe", "-test.v", "-test.run", "^Test("+tests+")$")
	cmd.Dir, cmd.SysProcAttr, cmd.Env = dir, attr, append(os.Environ(), childVariable+"=1", "TMPDIR="+dir)
	if out, err := cmd.CombinedOutput(); err != nil || bytes.Count(out, []byte("\n--- PASS")) != strings.Count(tests, "|")+1 {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestWithoutRoot(t *testing.T) {
	t.Parallel()
	if os.Geteuid() == 0 {
		rerun(t, "WithoutRoot|Replace|Merge|CancellationAtEveryStep|Targets",
			&syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}})
		return
	}
	dir, s := hydrate(t, ar.Tar(ar.Member{Type: '5', Name: "shut", Mode: 0o1000}, ar.Member{Type: '5', Name: "shut/in", Mode: 0o100},
		ar.File("shut/in/f", "1"), ar.Member{Name: "suid", Mode: 0o6755}), ReadOptions{})
	wantEqual(t, "modes", sh(t, dir, "stat -c %a shut suid"), "1000\n755\n")
	wantEqual(t, "changed", paths(s.Changed), "suid .")

	_, err := ArchiveDir(t.Context(), io.Discard, dir, WriteOptions{})
	wantFailure(t, err, "exclude it")
	_, s = persist(t, dir, WriteOptions{Exclude: []string{"shut/"}})
	wantEqual(t, "excluded", paths(s.Excluded), "shut")
	_, err = ExtractDir(t.Context(), bytes.NewReader(ar.Tar()), dir, ExtractOptions{ReadOptions: ReadOptions{AllowEmpty: true}})
	must(t, err)
	wantEqual(t, "what is left", sh(t, dir, "ls -A"), "")
}

func TestMounts(t *testing.T) {
	t.Parallel()
	if os.Getenv(childVariable) == "" {
		attr := &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
		if os.Geteuid() != 0 {
			attr.Cloneflags = unix.CLONE_NEWUSER
			attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
			attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
		}
		rerun(t, "Mounts", attr)
		return
	}
	top := tree(t, "mkdir -p d/mnt; echo old > a")
	mnt := filepath.Join(top, "d/mnt")
	must(t, unix.Mount("tmpfs", mnt, "tmpfs", 0, "size=1m"))
	defer func() { must(t, unix.Unmount(mnt, 0)) }()
	_, err := extract(t, ar.Tar(ar.File("f", "1")), mnt, false)
	must(t, err)
	wantEqual(t, "content", readFile(t, mnt+"/f"), "1")

	before := trees.Scan(t, top)
	_, err = extract(t, ar.Bomb(2<<20), mnt, false)
	wantFailure(t, err, "no space left")
	_, err = extract(t, ar.Tar(), top, false)
	wantFailure(t, err, "unmount it")
	_, err = extract(t, ar.Tar(ar.File("a", "new"), ar.File("d/mnt/f", "2")), top, true)
	wantFailure(t, err, "another mount")
	before.Check(t, top, 0)
}
