package mount_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/testenv/trees"
)

// asUser defines "as UID COMMAND", for a user whose groups are UID and 500.
const asUser = `as() { setpriv --reuid=$1 --regid=$1 --groups=500 bash -euo pipefail -c "$2"; }
`

func TestPermissionsAreThoseOfTheDisk(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	s := newSite(t)
	m := s.Mount(workspace)
	const script = asUser + `
		export LC_ALL=C; umask 022
		try() { if as "$@" 2>/dev/null; then echo "allowed: $*"; else echo "refused: $*"; fi; }
		mkdir -m 777 open; mkdir -m 1777 sticky; mkdir -m 700 private; mkdir -m 2777 shared; chgrp 600 shared
		try 1 'ls private'; try 1 ': >top'
		try 1 'umask 077; echo secret >open/secret; echo x >sticky/mine'
		try 2 'cat open/secret'; try 2 'chmod 666 open/secret'; try 2 'touch open/secret'; try 2 'mv open/secret open/moved'
		try 2 'rm -f sticky/mine'; try 2 'mv sticky/mine sticky/taken'; try 1 'mv sticky/mine sticky/moved'
		try 1 'chown 2 open/moved'; try 1 'chgrp 600 open/moved'; try 1 'chgrp 500 open/moved'
		try 1 'mkdir shared/dir; : >shared/file; chmod 2755 shared/file'
		try 1 'umask 777; echo x >open/sealed'; try 1 'echo x >>open/sealed'
		try 1 'mknod open/device c 1 3'
		try 1 'setfattr -n user.a -v 1 open/moved'; try 2 'setfattr -n user.a -v 2 open/moved'; try 1 'setfattr -n trusted.a open/moved'
		setfattr -n trusted.hidden open/moved; as 1 'getfattr -d -m - open/moved'
		i=0
		for kind in 6777:500 6777:600 6767:500; do for user in 0 1 2; do
			mode=${kind%:*} group=${kind#*:}
			for change in 'echo x >>$f' ': >$f' 'truncate -s 1 $f' 'fallocate -l 9 $f' 'cp open/plain $f' 'chgrp 500 $f' 'touch $f' \
				'echo x | dd of=$f oflag=direct conv=notrunc,sync bs=4096'; do
				echo data >open/plain
				export f=open/$((++i)); echo data >$f; chown 1:$group $f; chmod $mode $f
				echo "$mode $group $(try $user "$change") $(stat -c %a $f)"
			done
		done; done`
	disk := t.TempDir()
	testenv.Tool(t, "setfattr")
	want, got := strings.Split(s.Shell(disk, script), "\n"), strings.Split(s.Shell(m.Dir, script), "\n")
	wantText(t, strings.Join(want, "\n"), "refused: 2 rm -f sticky/mine", "6777 500 allowed: 2 echo x >>$f 777")
	for i := range min(len(want), len(got)) {
		if got[i] != want[i] {
			t.Errorf("the mount says %q, the disk %q", got[i], want[i])
		}
	}
	trees.Equal(t, disk, s.move(m).Dir, trees.Times|trees.Root)
}

// A recent ext4 clears the bit for a writer outside the file's group, but FUSE
// does not tell the server a caller's groups.
func TestSetGIDWithoutGroupExecuteStays(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	s := newSite(t)
	got := s.Shell(s.Mount(workspace).Dir, asUser+": >file; chown 1:600 file; chmod 6767 file; as 2 'echo x >>file'; stat -c %a file")
	if got != "2767\n" {
		t.Errorf("the mode is %s", got)
	}
}

func TestOwnerIsMapped(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	s := newSite(t)
	m := s.Mount(workspace)
	s.Shell(m.Dir, ": >first; : >third; chown 7:8 third")
	m = s.move(m, "--owner=1000:1000")
	const owners = "stat -c %u:%g . first second third | xargs"
	if got := s.Shell(m.Dir, asUser+"as 1000 'echo x >>first; : >second'; "+owners); got != "1000:1000 1000:1000 1000:1000 7:8\n" {
		t.Errorf("with --owner the owners are %s", got)
	}
	if got := s.Shell(s.move(m).Dir, owners); got != "0:0 0:0 0:0 7:8\n" {
		t.Errorf("without --owner the owners are %s", got)
	}
}

// isolated runs a script in a mount namespace of its own, whose /dev is empty
// but for a few harmless nodes. Its processes end with it, and the last of them
// ends the namespace, as in a container.
func isolated(t *testing.T, h *hosts.Host, dir, script string) string {
	t.Helper()
	testenv.RequireRoot(t)
	if r := h.Finish(h.Program("unshare", "--mount", "--pid", "--fork", "true")); r.Code != 0 {
		testenv.Require(t, os.NewSyscallError(r.String(), os.ErrPermission))
	}
	// The copies of other tests' mounts would keep those alive.
	const prologue = `
		grep -E ' fuse(blk)?.wsfs ' /proc/mounts | cut -d ' ' -f 2 | xargs -r umount --lazy --no-canonicalize 2>/dev/null || true
		mount -t tmpfs -o mode=755 tmpfs /dev
		mknod -m 666 /dev/null c 1 3; mknod -m 666 /dev/urandom c 1 9
		`
	path := filepath.Join(t.TempDir(), "script")
	writeFile(t, path, []byte(prologue+asUser+script))
	return h.Shell(dir, "exec unshare --pid --kill-child unshare --mount --mount-proc bash -euo pipefail '"+path+"'")
}

func TestOrdinaryUserMounts(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	testenv.Tool(t, "fusermount3")
	s := &site{t: t, env: testenv.S3(t)}
	s.Host = s.elsewhere()
	home := t.TempDir()
	must(t, os.Chmod(filepath.Dir(home), 0o755))
	must(t, os.Chown(home, 65534, 65534))
	got := isolated(t, s.Host, home, `
		mknod -m 666 /dev/fuse c 10 229
		wsfs mount work root >/dev/null; mkdir -m 700 root/old; wsfs unmount root
		export WSFS_STATE_DIR=$PWD/state
		as 65534 '
			pid=$(wsfs mount work mnt --json | grep -o "\"pid\": *[0-9]*" | tr -dc 0-9)
			echo one >mnt/old/file; stat -c %u:%g mnt/old mnt/old/file; wsfs sync mnt
			(cd mnt; wsfs unmount ../mnt 2>&1 | grep -o "still using it") || true
			keeper=$(grep PPid /proc/$pid/status | cut -f 2)
			kill -9 $pid; echo two >>mnt/old/file
			kill -9 $keeper; while stat -f mnt >/dev/null 2>&1; do sleep 0.01; done
			wsfs mount work mnt >/dev/null; cat mnt/old/file; wsfs unmount mnt
			wsfs mount work mnt --read-only >/dev/null; touch mnt/x 2>/dev/null || echo read-only; wsfs unmount mnt
			grep -c "$PWD/mnt" /proc/mounts || true'`)
	if want := "65534:65534\n65534:65534\nstill using it\none\ntwo\nread-only\n0\n"; got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
	s.wantStored("old/file", []byte("one\ntwo\n"))
}
