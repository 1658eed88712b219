package agent

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// shed spares mapped files, since the jobs need those again at once. And a bucket's object may be
// replaced while the VM is paused. A program that runs from it then lives on its cached pages.
func (t *mountTable) shed(s proto.Shed) error {
	if s.All {
		return writeSetting("/proc/sys/vm/drop_caches", "1") // this spares mapped pages by itself
	}
	m := t.on(s.Stream)
	if m == nil {
		return nil
	}
	mapped, err := m.mappedNodes()
	if err != nil {
		return err
	}
	for _, node := range s.Nodes {
		if !mapped[node] {
			_, _ = unix.Write(m.device, fusemsg.InvalidateInode(node, true)) // fails if the kernel has forgotten the node
		}
	}
	return nil
}

// mappedNodes returns the nodes of the mount that a job has mapped. It sends the host no request.
func (m *mount) mappedNodes() (map[uint64]bool, error) {
	nodes := map[uint64]bool{}
	for _, process := range jobProcesses() {
		maps, _ := os.ReadFile(process + "/maps") // a process that has ended maps nothing
		for _, span := range spansOn(m.dev, string(maps)) {
			handle, _, err := unix.NameToHandleAt(unix.AT_FDCWD, process+"/map_files/"+span, unix.AT_SYMLINK_FOLLOW)
			if err != nil {
				return nil, fmt.Errorf("find the file that %s has mapped at %s: %w", process, span, err)
			}
			if node, ok := fusemsg.NodeOfHandle(handle.Bytes()); ok {
				nodes[node] = true
			}
		}
	}
	return nodes, nil
}

// spansOn returns the ranges of addresses at which a process has mapped files of a device, as
// map_files names them.
func spansOn(dev uint64, maps string) (spans []string) {
	device := fmt.Sprintf("%02x:%02x", unix.Major(dev), unix.Minor(dev))
	for line := range strings.Lines(maps) {
		// The fields are the range, the permissions, the offset, the device, and more.
		if fields := strings.SplitN(line, " ", 5); len(fields) == 5 && fields[3] == device {
			var start, end uint64
			if _, err := fmt.Sscanf(fields[0], "%x-%x", &start, &end); err == nil {
				spans = append(spans, fmt.Sprintf("%x-%x", start, end)) // without leading zeros
			}
		}
	}
	return spans
}
