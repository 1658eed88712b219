package snapd_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
)

// asService runs a command with the user and restrictions of deploy/wsfs-snapd.service. It is for
// a mount namespace of its own, where /dev/fuse can have the mode $1. $2 is the installed kernel.
const asService = `
grep -E ' fuse(blk)?.wsfs ' /proc/mounts | cut -d ' ' -f 2 | xargs -r umount --lazy --no-canonicalize 2>/dev/null || true
mkdir -p dev guest; mount -t tmpfs tmpfs dev; mknod -m "$1" dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
mount --bind -o ro "$2" guest; mount --bind -o ro /etc /etc
export HOME=$PWD SNAPD_GUEST_DIR=$PWD/guest; shift 2; cd /
exec setpriv --reuid=65534 --regid=65534 --clear-groups --no-new-privs --pdeathsig KILL "$@"`

// serveAsService is serve for an ordinary user, who may or may not open /dev/fuse.
func (s *shell) serveAsService(fuseMode string, flags ...string) *daemon {
	s.t.Helper()
	testenv.RequireRoot(s.t)
	home := s.t.TempDir()
	must(0, errors.Join(os.Chmod(filepath.Dir(s.stateDir), 0o755), os.Chown(s.stateDir, 65534, 65534)))
	cmd := s.command("snapd", append([]string{"serve", "--json", "--listen", "127.0.0.1:0"}, flags...)...)
	if os.Getenv("SNAPD_FIRECRACKER") == "" {
		cmd.Args = append(cmd.Args, "--accel", "tcg")
	}
	cmd.Args = append([]string{"unshare", "--mount", "sh", "-ec", asService, "sh", fuseMode, must(boot.DefaultDir())}, cmd.Args...)
	cmd.Path, cmd.Dir = testenv.Tool(s.t, "unshare"), home
	return s.start(cmd)
}

// holders returns the processes that keep this host's served files open.
func (s *shell) holders() (pids []int) {
	for _, path := range must(filepath.Glob("/proc/[0-9]*/cmdline")) {
		if line, _ := os.ReadFile(path); strings.HasPrefix(string(line), "snapd-holder\x00"+s.stateDir+"/") {
			pids = append(pids, must(strconv.Atoi(filepath.Base(filepath.Dir(path)))))
		}
	}
	return pids
}

// isServed reports whether this host's only VM runs on served files.
func (s *shell) isServed() bool {
	s.t.Helper()
	monitors := s.monitors()
	equal(s.t, "monitors", len(monitors), 1)
	_, err := os.Lstat(fmt.Sprintf("/proc/%d/cwd/disk.ext4", monitors[0]))
	return err != nil
}

const (
	// addData puts new random bytes into memory and on the root disk, and notes their sums.
	addData = `for f in /dev/shm/$$ /root/$$; do head -c 1000000 /dev/urandom > $f; md5sum $f >> /dev/shm/sums; done; sync`
	// checkData reads the disk again, and prints how many files are right.
	checkData = `echo 3 > /proc/sys/vm/drop_caches; md5sum -c /dev/shm/sums | grep -c OK`
	// churnDisk keeps requests in flight until it is told to stop.
	churnDisk = `cd /root; until [ -e /dev/shm/stop ]; do
		cat /bin/busybox /dev/shm/sums > /dev/shm/want; date >> /dev/shm/want; dd if=/dev/shm/want of=got bs=64k conv=fsync 2>/dev/null
		echo 3 > /proc/sys/vm/drop_caches; cmp got /dev/shm/want; echo >> /dev/shm/rounds
	done; echo done`
)

func TestAServedVMOutlivesItsDaemonAndPauses(t *testing.T) {
	t.Parallel()
	for name, serve := range map[string]func(*shell, ...string) *daemon{
		"as root":      (*shell).serve,
		"as a service": func(s *shell, flags ...string) *daemon { return s.serveAsService("666", flags...) },
	} {
		t.Run(name, func(t *testing.T) {
			if name == "as root" {
				testenv.Long(t) // TestVMsOutliveTheirDaemon runs as root
			}
			t.Parallel()
			testenv.RequireMount(t)
			s := newShell(t, testenv.S3(t))
			d := serve(s)
			d.create("box")
			equal(t, "it is served", d.isServed(), true)
			d.sh("box", addData)
			d.snapd("pause", "box")
			d.snapd("resume", "box")
			d.sh("box", addData)

			job, monitors := d.detach("box", churnDisk), fmt.Sprint(d.monitors())
			for range testenv.Scale(2, 10) {
				d.sh("box", "rm -f /dev/shm/rounds; until [ -e /dev/shm/rounds ]; do sleep 0.05; done")
				d.signal(syscall.SIGKILL)
				d = serve(s)
			}
			d.sh("box", "touch /dev/shm/stop")
			equal(t, "the job", d.try(nil, "snapd", "attach", "box", job), outcome{stdout: "done\n"})
			equal(t, "monitors", fmt.Sprint(d.monitors()), monitors)
			equal(t, "holders", len(d.holders()), 1)

			d.snapd("pause", "box")
			testenv.Eventually(t, "the first daemon's holder has ended", func() bool { return len(d.holders()) == 0 })
			d.snapd("resume", "box")
			equal(t, "files that are right", d.sh("box", checkData), "4\n")
			d.snapd("stop", "box")
			equal(t, "the daemon's status", d.signal(syscall.SIGTERM), 0)
			testenv.Eventually(t, "no holder is left", func() bool { return len(d.holders()) == 0 })
			equal(t, "sockets", len(must(filepath.Glob(s.stateDir+"/vms/*/*/holder-*"))), 0)
		})
	}
}

func TestAVMMovesBetweenServedAndWholeFiles(t *testing.T) {
	t.Parallel()
	testenv.RequireMount(t)
	env := testenv.S3(t)
	served, withoutFUSE := newDaemon(t, env), newShell(t, env)
	whole := withoutFUSE.serveAsService("600")
	served.create("box")
	served.sh("box", addData)
	served.snapd("pause", "box")

	whole.snapd("resume", "box")
	equal(t, "it is served without /dev/fuse", whole.isServed(), false)
	equal(t, "files that are right", whole.sh("box", checkData+"; "+addData), "2\n")
	whole.signal(syscall.SIGKILL)
	whole = withoutFUSE.serveAsService("600")
	whole.snapd("pause", "box")
	equal(t, "holders", len(whole.holders()), 0)

	served.snapd("resume", "box")
	equal(t, "it is served", served.isServed(), true)
	equal(t, "files that are right", served.sh("box", checkData+"; "+addData), "4\n")
	if testenv.IsLong() {
		served.snapd("pause", "box")
		served.snapd("resume", "box")
		equal(t, "files that are right at the end", served.sh("box", checkData), "6\n")
	}
}
