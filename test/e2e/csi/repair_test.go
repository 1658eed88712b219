package csi_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/device"
	"wsfs/internal/testenv"
)

// runContainer binds a pod's target in a new mount namespace, as a runtime does for
// `mountPropagation: HostToContainer`. It returns the path to that container's view.
func (u *use) runContainer(pod string) string {
	dir := u.t.TempDir()
	container := exec.CommandContext(u.t.Context(), "sh", "-ec", `mount --make-rslave /; mount --rbind "$0" "$1"; umount -l "$2"; echo; exec sleep 600`,
		u.target(pod), dir, u.dir)
	container.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS}
	started := must(container.StdoutPipe())
	u.check(container.Start())
	u.t.Cleanup(func() { _ = container.Wait() }) // it is killed
	must(started.Read(make([]byte, 1)))
	return fmt.Sprintf("/proc/%d/root%s", container.Process.Pid, dir)
}

func TestRepairsLeaveNoDeadMount(t *testing.T) {
	node := newNode(t, testenv.S3(t))
	u := node.mount(node.create(request("v", 1<<20)))
	node.check(u.publish("reader", true))
	writer, reader := u.runContainer("pod"), u.runContainer("reader")
	views := []string{u.target("pod"), u.target("reader"), writer, reader}

	var wasBare, over atomic.Bool
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		for st := new(unix.Statfs_t); !over.Load(); time.Sleep(50 * time.Microsecond) {
			if unix.Statfs(u.target("pod"), st) == nil && st.Type != unix.FUSE_SUPER_MAGIC {
				wasBare.Store(true)
			}
		}
	}()
	stopWatching := func() { over.Store(true); <-watched }
	defer stopWatching()

	for round := range 3 {
		if round == 2 { // the last release covered a dead mount, and so left several
			tree := must(unix.OpenTree(unix.AT_FDCWD, u.staging, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC))
			node.check(errors.Join(unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Propagation: unix.MS_PRIVATE}),
				unix.MoveMount(tree, "", unix.AT_FDCWD, u.target("pod"), unix.MOVE_MOUNT_F_EMPTY_PATH), unix.Close(tree)))
			views = append(views, u.runContainer("pod"))
		}
		node.kill()
		expect(t, "the container's mount has died", device.Dead(writer), true)
		node.start("first")
		testenv.Eventually(t, "the repair", func() bool { return strings.Count(node.log(), "repaired a volume") > round })
		for _, path := range []string{u.staging, u.target("pod"), u.target("reader")} {
			expect(t, "the mounts on "+path, mountsOn(path), 1)
		}
		name := fmt.Sprint("file", round)
		node.check(os.WriteFile(filepath.Join(writer, name), nil, 0o644))
		for _, view := range views {
			expect(t, "the new file", errorOf(os.Stat(filepath.Join(view, name))), nil)
		}
		expect(t, "the reader stays one", unix.Mkdir(reader+"/dir", 0o755), error(unix.EROFS))
	}
	stopWatching()
	expect(t, "the target was bare", wasBare.Load(), false)
	node.check(u.unpublish("reader"))
}
