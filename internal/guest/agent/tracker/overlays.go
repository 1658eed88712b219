package tracker

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// overlayWork is the directory, of mode 0, that each mount of an overlay makes anew in its workdir.
const overlayWork = "work"

// overlays tells when an overlay may have its upper layer in the directory. Before Linux 6.5, a write
// through one raises no event on the layer's file, and no process shows that file as open. A mount's
// options do not say where the layer is, since their paths may be relative or in another namespace.
type overlays struct {
	possible bool // the directory has had an overlayWork
	recent   bool // one may have been mounted at some time since the last call of mayHaveWritten

	// An event does not say whether a directory that the index lacks is in the tree. It can be only
	// if newDirs is set. So the overlays of containers, which are elsewhere, mostly cost nothing.
	newWork bool // an overlayWork has come or gone on the disk since that call
	newDirs bool // a directory has come or gone in the tree since the last pass began
}

// sawDirEvent takes a directory that has come or gone anywhere on the disk.
func (o *overlays) sawDirEvent(name string, parentIndexed bool) {
	o.newWork, o.newDirs = o.newWork || name == overlayWork, o.newDirs || parentIndexed
}

// sawFile takes a file of the directory.
func (o *overlays) sawFile(name string, st *stat) {
	if !o.possible && name == overlayWork && st.Mode == unix.S_IFDIR {
		o.possible, o.recent = true, true
	}
}

// mayHaveWritten reports whether any file may have changed without an event since the last call, or may yet.
func (o *overlays) mayHaveWritten(processes []string) bool {
	before := o.recent || o.newWork && o.newDirs
	o.newWork = false
	o.recent = o.possible && (hasOverlay("/proc/self") || slices.ContainsFunc(processes, hasOverlay))
	return before || o.recent
}

// hasOverlay reports whether a process has an overlay mounted, other than the machine's root.
func hasOverlay(process string) bool {
	root, _ := statAt(unix.AT_FDCWD, "/") // it is always there
	device := fmt.Sprintf(" %d:%d ", root.Dev_major, root.Dev_minor)
	mounts, _ := os.ReadFile(process + "/mountinfo") // one that has ended has none
	for line := range strings.Lines(string(mounts)) {
		if strings.Contains(line, " - overlay ") && !strings.Contains(line, device) {
			return true
		}
	}
	return false
}
