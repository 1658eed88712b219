package snapd_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
)

// asNobody runs $1 as an ordinary user, on that user's own mount of "work". It is
// for a mount namespace of its own, where /dev/fuse can be open to all.
const asNobody = `
grep -E ' fuse(blk)?.wsfs ' /proc/mounts | cut -d ' ' -f 2 | xargs -r umount --lazy --no-canonicalize 2>/dev/null || true
mkdir -p dev; mount -t tmpfs tmpfs dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
export HOME=$PWD WSFS_STATE_DIR=$PWD/state
setpriv --reuid=65534 --regid=65534 --clear-groups sh -ec '"$0" mount work mnt >/dev/null; (cd mnt; eval "$1"); "$0" unmount mnt >/dev/null' "$0" "$1"`

// commit changes a file and makes one, and prints whom the whole tree belongs to.
const commit = `git init -q; echo %s | tee -a log >%[1]s; git add -A; git -c user.name=%[1]s -c user.email=a@b commit -qm %[1]s
	echo $(id -u) $(find . -printf '%%U:%%G\n' | sort -u)`

// Its parts share a store, so that the image is built and booted once.
func TestAnImageWithAUser(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	s, _ := imageShell(t, testenv.MinIO(t))
	d, image := s.serve(), registry.PythonUser(t)
	t.Run("its settings and programs", func(t *testing.T) {
		d := d.in(t)
		d.snapd("create", "tools", "--memory", "256", "--image", image)
		const script = `import ensurepip, os, socket, sqlite3, ssl, venv
print(os.getuid(), os.getcwd(), os.environ["GREETING"], socket.gethostbyname("localhost"))`
		equal(t, "Python", d.snapd("exec", "tools", "--", "python", "-c", script), "1000 /home/app hello from the image 127.0.0.1\n")
		// pip and git have tests of their own.
		contains(t, d.sh("tools", `curl -s file:///etc/group | awk /app/; bash -c 'tar --version'`), "app:x:1000", "GNU tar")
		d.snapd("rm", "tools")
	})
	t.Run("one repository passes between users", func(t *testing.T) { testOneRepository(t, d.in(t), image) })
}

func testOneRepository(t *testing.T, d *daemon, image string) {
	testenv.RequireRoot(t) // to be another user
	testenv.Tool(t, "fusermount3")
	if d.env.Bucket == "" {
		t.Skip("another user cannot reach the directory store")
	}
	home := t.TempDir()
	must(0, os.Chmod(filepath.Dir(home), 0o755))
	must(0, os.Chown(home, 65534, 65534))
	onHost := func(script string) string {
		var stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), "unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc",
			"sh", "-ec", asNobody, testenv.Binary(t, "wsfs"), script)
		cmd.Dir, cmd.Env, cmd.Stderr = home, d.vars, &stderr
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("%v: %s", err, &stderr)
		}
		return string(out)
	}
	var turns []string
	turn := func(name string) string {
		turns = append(turns, name)
		return fmt.Sprintf(commit, name)
	}
	hostCommits := func(name string) { equal(t, name, onHost(turn(name)), "65534 65534:65534\n") }
	guestCommits := func(name, owners string) { equal(t, name, d.sh("box", "cd /workspace; "+turn(name)), owners) }

	hostCommits("host")
	for _, mode := range []string{"fuse", "bridge"} {
		create := []string{"create", "box", "--memory", "256", "--image", image, "--workspace", "work", "--workspace-mode", mode}
		d.snapd(append(create, "--user", "root")...)
		guestCommits(mode+"-root", "0 0:0\n")
		d.snapd("rm", "box")

		d.snapd(create...)
		guestCommits(mode+"-app", "1000 1000:1000\n")
		d.snapd("pause", "box")
		hostCommits(mode + "-paused")
		d.snapd("resume", "box")
		guestCommits(mode+"-resumed", "1000 1000:1000\n")
		d.snapd("rm", "box")
	}
	hostCommits("last")
	want := strings.Join(turns, "\n") + "\n"
	equal(t, "the history and the file", onHost("git fsck --no-progress; git status --short; git log --reverse --format=%s; cat log"), want+want)
}
