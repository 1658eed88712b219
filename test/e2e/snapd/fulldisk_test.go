package snapd_test

import (
	"strings"
	"testing"

	"wsfs/internal/testenv"
)

// These scripts use up what is left of the root disk, in the working directory.
const (
	// The last writes split an extent, which takes a block of those that ext4 keeps back.
	fillBlocks = `fallocate -l 1M big; cat /dev/zero >> big || sync; cat /dev/zero >> big || sync
		for at in 1 3 5; do dd if=/dev/zero of=big bs=64k count=1 seek=$at conv=notrunc,fsync; done`
	// One awk is far quicker than a process for each file.
	fillInodes = `mkdir many; awk 'BEGIN { for (;;) { f = "many/" n++; printf "" > f; close(f) } }' || test $(stat -f -c %d .) = 0`
)

func TestAFullRootDisk(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.Dir(t))
	d.snapd("create", "box", "--memory", "256", "--disk", "64M", "--cold", "--workspace", "work", "--workspace-mode", "bridge", "--egress", "example.test")
	health := func() string { return d.try(nil, "snapd", "health", "box").stdout }
	equal(t, "at first", health(), "box is healthy\n")

	// The start borrows the inodes of the first small files that it finds.
	const describe = `cd /a; stat -c '%N %F %a %u:%g %y' . *; cat file`
	d.sh("box", `mkdir -p /a/empty; cd /a; echo text > file; ln -s file link; mkfifo pipe; chown -h 7:8 *; chmod 4751 file`)
	before := d.sh("box", describe)
	d.sh("box", "echo kept > note; cd /root; : > big")
	if testenv.IsLong() { // it takes 16,000 files
		d.sh("box", "cd /root; "+fillInodes)
		contains(t, health(), "not healthy: root disk:", "no inodes")
	}
	d.sh("box", "cd /root; "+fillBlocks)
	d.snapd("stop", "box")
	d.snapd("start", "box")
	contains(t, health(), "not healthy: root disk:", "no space")
	equal(t, "the small files", d.sh("box", describe), before)
	contains(t, d.sh("box", "cat note /etc/resolv.conf"), "kept\nnameserver")
	if testenv.IsLong() { // an empty file needs a block for the new name
		d.sh("box", ": > /etc/hosts; cat /dev/zero >> /root/big || sync")
		d.snapd("fork", "box", "copy")
		contains(t, d.sh("copy", "cat /etc/hostname /etc/hosts"), "copy\n127.0.0.1 localhost", "127.0.0.1 copy ")
		d.snapd("rm", "copy")
	}

	// The disk cannot take a workspace that has grown, so FUSE stands in for the bridge.
	if testenv.IsLong() { // package sandbox checks this on fake VMs
		d.snapd("stop", "box")
		d.run(tarOf(map[string]string{"added": strings.Repeat("x", 1<<20)}), "wsfs", "hydrate", "work", "-", "--merge")
		contains(t, d.snapd("start", "box"), "served by FUSE")
		equal(t, "the workspace", d.sh("box", "cat note; wc -c < added"), "kept\n1048576\n")
	}

	d.sh("box", "rm -f /root/big /root/many/1?; echo written > /root/new")
	equal(t, "with room", health(), "box is healthy\n")
	d.sh("box", "mount -o remount,ro /")
	equal(t, "read-only", strings.HasPrefix(health(), "box is not healthy: root disk: it is read-only"), true)
}
