package mountpoint

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// flushVariable marks the child of Flush. Its syncfs is only meant to move pages,
// so the server answers at once. Flush's caller decides what is stored, and how
// long to wait for that.
const flushVariable = "_WSFS_FLUSH=1"

// IsFlush reports whether a thread that called syncfs belongs to the child of Flush.
func IsFlush(thread uint32) bool {
	environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", thread))
	return slices.Contains(strings.Split(string(environment), "\x00"), flushVariable)
}

// Flush has the kernel send the pages that programs wrote through mmap. Those
// wait for room in the journal like any write, so it calls stalled each second
// while they do, and gives up when that fails.
//
// A child does the waiting, since a process cannot exit while it waits for pages,
// and the one that serves dir would then wait for itself for ever.
func Flush(ctx context.Context, dir string, stalled func(context.Context) error) error {
	program, err := FindProgram("sync")
	cmd := exec.Command(program, append([]string{"-f", dir}, mappedFiles(dir)...)...)
	cmd.Env = append(os.Environ(), flushVariable)
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return fmt.Errorf("flush the pages that programs have mapped, which needs the program sync from coreutils or busybox: %w", err)
	}
	done := make(chan struct{})
	go func() {
		_ = cmd.Wait() // the commit that follows reports whatever is wrong
		close(done)
	}()
	for {
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(time.Second):
			if err := stalled(ctx); err != nil {
				return err
			}
		}
	}
}

// mappedFiles returns a path for each file of the mount on dir that a process
// in sight has mapped shared. On FUSE, syncfs only starts to write their pages;
// closing any descriptor of a file also waits for them.
func mappedFiles(dir string) (paths []string) {
	mounts, _ := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != dir, false })
	if len(mounts) == 0 {
		return nil
	}
	m := mounts[len(mounts)-1] // the one on top
	seen := map[string]bool{}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		maps, _ := os.ReadFile(process + "/maps") // it may have ended, or be another user's
		for line := range strings.Lines(string(maps)) {
			// START-END PERMISSIONS OFFSET MAJOR:MINOR INODE PATH
			f := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 6)
			if len(f) < 6 || !strings.HasSuffix(f[1], "s") || seen[f[4]] {
				continue
			}
			if major, minor := hexPair(f[3], ":"); major != uint64(m.Major) || minor != uint64(m.Minor) {
				continue
			}
			// Only a privileged user may follow this link, which also works
			// across mount namespaces and for a file without a name.
			start, end := hexPair(f[0], "-")
			path := process + "/map_files/" + strconv.FormatUint(start, 16) + "-" + strconv.FormatUint(end, 16)
			if unix.Access(path, unix.F_OK) != nil {
				path, _ = os.Readlink(path)
			}
			if path != "" {
				seen[f[4]], paths = true, append(paths, path)
			}
		}
	}
	return paths
}

func hexPair(text, separator string) (first, second uint64) {
	a, b, _ := strings.Cut(text, separator)
	first, _ = strconv.ParseUint(a, 16, 64)
	second, _ = strconv.ParseUint(b, 16, 64)
	return first, second
}
