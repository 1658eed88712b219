package mount_test

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fsmodel"
	"wsfs/internal/testenv/trees"
)

// TestACLsAreThoseOfTheDisk takes the settings of TestModel.
func TestACLsAreThoseOfTheDisk(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	s := newSite(t)
	m, disk := s.Mount(workspace), t.TempDir()
	first, steps := testenv.Setting(t, "WSFS_MODEL_SEED", 1), testenv.Setting(t, "WSFS_MODEL_STEPS", 300)
	for seed := first; seed < first+testenv.Setting(t, "WSFS_MODEL_RUNS", testenv.Scale(6, 100)); seed++ {
		dirs := []string{fmt.Sprint(disk, "/", seed), m.Path(fmt.Sprint(seed))}
		for _, dir := range dirs {
			must(t, os.Mkdir(dir, 0))
			must(t, os.Chmod(dir, 0o777))
		}
		if err := fsmodel.CompareRights(uint64(seed), steps, dirs...); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
	archive := t.TempDir() + "/all.tar"
	s.Run("persist", workspace, archive)
	s.Run("hydrate", "copy", archive)
	trees.Equal(t, disk, s.Mount("copy").Dir, trees.Times|trees.Root)
	s.fsck()
}

func TestACLsFollowTheOwnerMapAndARestore(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	testenv.Tool(t, "setfacl")
	s := newSite(t)
	m := s.Mount(workspace, "--owner=1000:1000")
	const mayRead = asUser + "for u in 7 1000; do as $u 'cat file' 2>/dev/null || echo no; done; "
	s.Shell(m.Dir, "echo yes >file; chown 9:9 file; setfacl --set u::rw,u:1000:r,g::-,g:1000:r,o::- file")
	s.Run("snapshot", workspace, "before")
	wantText(t, s.Shell(m.Dir, mayRead+"setfacl --set u::rw,u:7:r,g::-,o::- file; "+mayRead), "no\nyes\nyes\nno\n")
	s.Run("restore", workspace+"@before")
	wantText(t, s.Shell(m.Dir, mayRead), "no\nyes\n")
	wantText(t, s.Shell(s.move(m).Dir, "getfacl -n file"), "user:0:r--", "group:0:r--")
}

func TestAWorkspaceHoldsAnOverlaysLayers(t *testing.T) {
	t.Parallel()
	s := &site{t: t, env: testenv.S3(t)}
	s.Host = s.elsewhere()
	got := isolated(t, s.Host, t.TempDir(), `
		mknod /dev/fuse c 10 229
		export LC_ALL=C
		overlay() { mount -t overlay overlay -o lowerdir=$1/lower,upperdir=$1/upper,workdir=$1/work,index=on,redirect_dir=on merged; }
		show() { (cd merged; echo $(find . -mindepth 1 | sort) $(cat edited linked) $(getfattr -n security.capability -e hex edited | grep =) $(./program ran)); }
		wsfs mount work m >/dev/null; mkdir merged m/{lower,upper,work} m/lower/{emptied,moved}
		(cd m/lower; for f in edited gone also-gone old emptied/file moved/file; do echo 1 >$f; done; ln edited linked; cp /bin/echo program)
		overlay m
		(cd merged; echo 2 >>edited; rm -r gone also-gone emptied; mkdir emptied; mv old new; mv moved there; touch program
			setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 edited)
		show; umount merged
		wsfs persist work layers.tar >/dev/null; wsfs unmount m; wsfs hydrate copy layers.tar >/dev/null
		wsfs mount copy m >/dev/null
		mount -t overlay overlay -o lowerdir=m/upper:m/lower,redirect_dir=follow merged
		show; umount merged; wsfs unmount m`)
	const names, rest = "./edited ./emptied ./linked ./new ./program ./there ./there/file", "security.capability=0x0100000200200000000000000000000000000000 ran\n"
	if want := names + " 1 2 1 2 " + rest + names + " 1 2 1 " + rest; got != want { // only an upper layer has an index of hard links
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

func TestAHandleOutlivesTheKernelsMemoryOfItsFile(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	s := newSite(t)
	m := s.Mount(workspace)
	s.Shell(m.Dir, "mkdir -p a/b; : >gone")
	dir, _, err := unix.NameToHandleAt(unix.AT_FDCWD, m.Path("a/b"), 0)
	must(t, err)
	gone, _, err := unix.NameToHandleAt(unix.AT_FDCWD, m.Path("gone"), 0)
	must(t, err)
	must(t, os.Remove(m.Path("gone")))
	m = s.move(m)
	root, err := os.Open(m.Dir)
	must(t, err)
	defer root.Close()
	_, err = unix.OpenByHandleAt(int(root.Fd()), gone, unix.O_RDONLY|unix.O_CLOEXEC)
	wantErrno(t, "a removed file", err, unix.ESTALE)
	fd, err := unix.OpenByHandleAt(int(root.Fd()), dir, unix.O_RDONLY|unix.O_CLOEXEC)
	must(t, err)
	defer unix.Close(fd)
	if path, err := os.Readlink(fmt.Sprint("/proc/self/fd/", fd)); err != nil || path != m.Path("a/b") {
		t.Errorf("the handle leads to %q: %v", path, err)
	}
}
