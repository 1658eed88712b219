package wsfs_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// outside is a mount whose tree is about to be put back to an earlier state.
type outside struct {
	*hosts.Host
	*hosts.Mount
	back []string // the command that puts it back
}

func (o outside) sh(script string) string { return o.Shell(o.Dir, script) }

// eachOutsideChange runs test for restore and for hydrate, on what setup made.
func eachOutsideChange(t *testing.T, setup string, test func(t *testing.T, o outside)) {
	archive := filepath.Join(t.TempDir(), "a.tar")
	for _, back := range [][]string{{"restore", "ws@then"}, {"hydrate", "ws", archive}} {
		t.Run(back[0], func(t *testing.T) {
			h := hosts.New(t, testenv.MinIO(t))
			o := outside{h, h.Mount("ws"), back}
			o.sh(setup + "\nwsfs snapshot ws then; wsfs persist ws " + archive)
			test(t, o)
			o.Unmount()
			o.Run("fsck", "--data")
		})
	}
}

func openFile(t *testing.T, path string, flag int) *os.File {
	t.Helper()
	// Not os.OpenFile: its poll of a FUSE file can stall this process's runtime.
	fd, err := unix.Open(path, flag|unix.O_CLOEXEC, 0)
	check(t, err)
	return os.NewFile(uintptr(fd), path)
}

func TestAppendAfterOutsideChange(t *testing.T) {
	eachOutsideChange(t, "printf 0123456789 | tee shrunk grown same", func(t *testing.T, o outside) {
		o.sh("printf abc > shrunk; printf abc >> grown")
		var files []*os.File
		for _, name := range []string{"shrunk", "grown", "same"} {
			files = append(files, openFile(t, o.Path(name), os.O_WRONLY|os.O_APPEND))
		}
		want := "0123456789"
		for range 2 {
			o.Run(o.back...)
			for _, f := range files {
				_, err := f.WriteString("+")
				check(t, err)
				expect(t, "stored "+f.Name(), o.Run("cat", "ws", filepath.Base(f.Name())), want+"+")
				testenv.Eventually(t, "the append to show in "+f.Name(), func() bool { return content(t, f.Name()) == want+"+" })
			}
		}
		for _, f := range files {
			check(t, f.Close())
		}
	})
}

func TestDirtyMappedPageAfterOutsideChange(t *testing.T) {
	eachOutsideChange(t, "printf original > f", func(t *testing.T, o outside) {
		f := openFile(t, o.Path("f"), os.O_RDWR)
		page, err := unix.Mmap(int(f.Fd()), 0, 8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		check(t, err)
		copy(page, "dirty")
		var result struct{ Kept string }
		o.JSON(&result, o.back...)
		copy(page, "later")
		check(t, unix.Msync(page, unix.MS_SYNC))
		expect(t, "the mapping", string(page), "laternal")
		check(t, unix.Munmap(page))
		check(t, f.Close())
		expect(t, "on the mount", content(t, o.Path("f")), "original")
		expect(t, "in the store", o.Run("cat", "ws", "f"), "original")
		expect(t, "kept", o.Run("cat", "ws@"+result.Kept, "f"), "dirtynal")
	})
}

func TestRunningProgramSurvivesOutsideChange(t *testing.T) {
	eachOutsideChange(t, "echo short > bash; chmod +x bash", func(t *testing.T, o outside) {
		script := `cat "$BASH" > bash; ./bash -c '"$@" > /dev/null; printf "%q %s " "a b" $((6*7)); cat bash' bash wsfs `
		expect(t, "output", o.sh(script+strings.Join(o.back, " ")), "a\\ b 42 short\n")
	})
}

func TestOpenFileRemovedFromOutside(t *testing.T) {
	eachOutsideChange(t, "touch other", func(t *testing.T, o outside) {
		o.sh("printf later > later; printf unlinked > unlinked")
		later, unlinked := openFile(t, o.Path("later"), os.O_RDONLY), openFile(t, o.Path("unlinked"), os.O_RDONLY)
		check(t, os.Remove(unlinked.Name()))
		var result struct{ Kept string }
		o.JSON(&result, o.back...)
		o.Run(o.back...)
		o.sh("for s in $(wsfs log ws | awk '$4 == \"replaced\" {print $1}'); do wsfs rm ws@$s; done; wsfs gc --grace 0")
		expect(t, "snapshots", len(history(o.Host, "ws")), 1)
		expect(t, "listing", o.sh("ls"), "other\n")
		for _, f := range []*os.File{later, unlinked} {
			check(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
			data, err := io.ReadAll(f)
			check(t, err)
			expect(t, "open file", string(data), filepath.Base(f.Name()))
			check(t, f.Close())
		}
	})
}

func TestRemovedDirectoryComesBack(t *testing.T) {
	eachOutsideChange(t, "mkdir -p d/sub; printf x > d/sub/f", func(t *testing.T, o outside) {
		for range 2 {
			held := openFile(t, o.Path("d/sub"), os.O_RDONLY)
			o.sh("rm -r d; test ! -e d")
			o.Run(o.back...)
			expect(t, "the directory", o.sh("touch d/sub/new; cat d/sub/f; ls d/sub"), "xf\nnew\n")
			check(t, held.Close())
		}
	})
}

func TestMountBeneathSurvivesOutsideChange(t *testing.T) {
	testenv.RequireRoot(t)
	eachOutsideChange(t, "mkdir -p a/point; touch a/f", func(t *testing.T, o outside) {
		mountOn := func(name string) (unmount func()) {
			check(t, unix.Mount("tmpfs", o.Path(name), "tmpfs", 0, ""))
			t.Cleanup(func() { _ = unix.Unmount(o.Path(name), unix.MNT_DETACH) }) // only after a failure
			return func() { check(t, unix.Unmount(o.Path(name), 0)) }
		}
		o.sh("chmod 700 a a/point; rm a/f; touch a/g")
		unmount := mountOn("a/point")
		o.Run(o.back...)
		expect(t, "the mount", o.sh("touch a/point/outside; stat -fc %T a/point; ls a"), "tmpfs\nf\npoint\n")
		expect(t, "beneath the mount", o.Run("ls", "ws", "a/point"), "")
		unmount()

		// Taking the mount point away would detach the mount.
		o.sh("mkdir 'new point'")
		unmount = mountOn("new point")
		expectIn(t, fails(t, o.Host, 1, "in_use", o.back...).Message, "new point")
		expect(t, "the mount", o.sh("stat -fc %T 'new point'"), "tmpfs\n")
		unmount()
		o.Run(o.back...)
	})
}

func TestInodeNumbersAcrossOutsideChange(t *testing.T) {
	eachOutsideChange(t, "mkdir -p d/e; echo 1 > d/same; echo 2 > d/touched; echo 3 > d/edited; ln d/same link", func(t *testing.T, o outside) {
		const stable = "stat -c '%i %n' . d d/e d/same d/touched link"
		before := o.sh(stable)
		o.sh("touch d/touched d/e/later; chmod 700 d; echo 4 > d/edited")
		gone := inode(t, o.Path("d/e/later"))
		inside := o.sh("cd d/e; wsfs " + strings.Join(o.back, " ") + " > /dev/null; ls; cat ../edited; touch here; ls")
		expect(t, "from a working directory", inside, "3\nhere\n")
		expect(t, "numbers", o.sh(stable), before)
		used := inode(t, o.Path("d/e/here"))
		expect(t, "a new number is higher than all before", used > gone, true)

		o.Run(o.back...)
		o.Kill()
		*o.Mount = *o.MountOn(o.Dir, "ws")
		o.sh("touch fresh")
		expect(t, "also after a crash", inode(t, o.Path("fresh")) > used, true)
	})
}

func TestMergeKeepsWhatIsWrittenMeanwhile(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	m := h.Mount("ws")
	out := h.Shell(m.Dir, `mkdir d; exec 3>> d/log; stop=`+t.TempDir()+`/stop
		(for ((i = 1; ; i++)); do echo $i >&3; echo $i > d/f$i; if [ -e $stop ]; then echo $i > $stop; exit; fi; done) & writer=$!
		trap 'touch $stop' EXIT
		for archive in `+tarOf(t, "d/merged", "one")+" "+tarOf(t, "d/merged", "two", "e/new", "!")+`; do
			wsfs hydrate --merge ws $archive > /dev/null; cat d/merged
		done
		touch $stop; wait $writer; count=$(cat $stop)
		seq $count | cmp - d/log; seq -f d/f%.0f $count | xargs cat | cmp - d/log; cat e/new`)
	expect(t, "merged", out, "onetwo!")
	h.Run("fsck", "--data")
}
