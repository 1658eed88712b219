package fileworker

import (
	"os"
	"path"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// locate serves proto.FileLocate. It reports no error, since the copy in the guest will.
func locate(r Request) (none proto.Location) {
	dir, err := os.OpenFile(string(r.Path), unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return none
	}
	defer dir.Close()
	var st unix.Stat_t
	if unix.Fstat(int(dir.Fd()), &st) != nil || st.Dev != r.Device {
		return none
	}
	handle, mountID, err := unix.NameToHandleAt(int(dir.Fd()), "", unix.AT_EMPTY_PATH)
	if err != nil {
		return none
	}
	node, ok := fusemsg.NodeOfHandle(handle.Bytes())
	if !ok {
		return none
	}
	resolved, err := os.Readlink(fdPath(dir))
	if err != nil {
		return none
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil || !isPlainTree(mounts, mountID, resolved, string(r.Name), r.ToWrite) {
		return none
	}
	umask := unix.Umask(0)
	unix.Umask(umask)
	return proto.Location{Node: node, Account: proto.Account{UID: r.As.UID, GID: r.As.GID}, Groups: r.As.Groups, Umask: uint32(umask)}
}

// isPlainTree reports whether nothing is mounted on the way from dir to dir/only or beneath that, and
// with toWrite whether it is writable. dir is in the mount with the given ID. Its filesystem may also
// be mounted elsewhere, and the mount points there count too, since they cannot be replaced.
func isPlainTree(mounts []*mountinfo.Info, id int, dir, only string, toWrite bool) bool {
	byID := map[int]*mountinfo.Info{}
	for _, m := range mounts {
		byID[m.ID] = m
	}
	inFilesystem := func(m *mountinfo.Info, name string) string {
		return path.Join(m.Root, strings.TrimPrefix(name, m.Mountpoint))
	}
	own := byID[id]
	if own == nil || toWrite && (!strings.HasPrefix(own.Options, "rw") || !strings.HasPrefix(own.VFSOptions, "rw")) {
		return false
	}
	dir = inFilesystem(own, dir)
	tree := path.Join(dir, only)
	for _, m := range mounts {
		if parent := byID[m.Parent]; parent != nil && parent.Major == own.Major && parent.Minor == own.Minor {
			if point := inFilesystem(parent, m.Mountpoint); within(point, tree) || within(point, dir) && within(tree, point) {
				return false
			}
		}
	}
	return true
}

func within(name, dir string) bool {
	return strings.HasPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/")
}
