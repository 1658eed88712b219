package main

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
grep ' fuse.wsfs ' /proc/mounts | cut -d ' ' -f 2 | xargs -r umount --lazy --no-canonicalize 2>/dev/null || true
mount -t tmpfs -o mode=755 tmpfs /dev
mknod -m 666 /dev/null c 1 3; mknod -m 666 /dev/urandom c 1 9; mknod -m 666 /dev/fuse c 10 229
export HOME=$PWD WSFS_STATE_DIR=$PWD/state
setpriv --reuid=65534 --regid=65534 --clear-groups sh -ec '"$0" mount work mnt >/dev/null; (cd mnt; eval "$1"); "$0" unmount mnt >/dev/null' "$0" "$1"`

// commit changes a file and makes one, and prints whom the whole tree belongs to.
const commit = `git init -q; echo %s | tee -a log >%[1]s; git add -A; git -c user.name=%[1]s -c user.email=a@b commit -qm %[1]s
	echo $(id -u) $(find . -printf '%%U:%%G\n' | sort -u)`

func TestOneRepositoryPassesBetweenUsers(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("only root can be another user")
	}
	testenv.Tool(t, "fusermount3")
	s, _ := imageShell(t, testenv.S3(t))
	d, image, home := s.serve(), registry.PythonUser(t), t.TempDir()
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
