package mount_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv/trees"
)

// watcher is an inotify instance.
type watcher struct {
	t     *testing.T
	fd    int
	paths map[uint32]string
}

var eventNames = map[uint32]string{
	unix.IN_MODIFY: "modify", unix.IN_CLOSE_WRITE: "close", unix.IN_ATTRIB: "attrib", unix.IN_CREATE: "create",
	unix.IN_DELETE: "delete", unix.IN_MOVED_FROM: "from", unix.IN_MOVED_TO: "to", unix.IN_DELETE_SELF: "gone",
}

func watch(t *testing.T, root string, paths ...string) *watcher {
	t.Helper()
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	must(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	w, mask := &watcher{t, fd, map[uint32]string{}}, uint32(0)
	for bit := range eventNames {
		mask |= bit
	}
	for _, at := range paths {
		id, err := unix.InotifyAddWatch(fd, path.Join(root, at), mask)
		must(t, err)
		w.paths[uint32(id)] = at
	}
	return w
}

// events returns the events since the last call, by path. A directory's path ends with a slash.
func (w *watcher) events() map[string]string {
	w.t.Helper()
	found, buf := map[string]string{}, make([]byte, 64<<10)
	for {
		n, err := unix.Read(w.fd, buf)
		if errors.Is(err, unix.EAGAIN) {
			return found
		}
		must(w.t, err)
		for rest := buf[:n]; len(rest) > 0; {
			word := func(i int) uint32 { return binary.NativeEndian.Uint32(rest[4*i:]) }
			id, mask, end := word(0), word(1), unix.SizeofInotifyEvent+word(3)
			at := path.Join(w.paths[id], string(bytes.TrimRight(rest[unix.SizeofInotifyEvent:end], "\x00")))
			if mask&unix.IN_ISDIR != 0 {
				at += "/"
			}
			if name := eventNames[mask&^unix.IN_ISDIR]; name != "" && !slices.Contains(strings.Fields(found[at]), name) {
				found[at] = strings.TrimSpace(found[at] + " " + name)
			}
			rest = rest[end:]
		}
	}
}

func (w *watcher) want(want map[string]string) {
	w.t.Helper()
	got := w.events()
	for at, events := range want {
		if got[at] != events {
			w.t.Errorf("%s got the events %q, want %q", at, got[at], events)
		}
		delete(got, at)
	}
	if len(got) > 0 {
		w.t.Errorf("there were other events: %q", got)
	}
}

const (
	treeBefore = `mkdir -p app/pkg/deep app/old app/swapped quiet
for f in app/page app/saved app/doomed app/mode app/same app/name app/kind app/pkg/a app/pkg/deep/b app/swapped/c quiet/single quiet/lost quiet/other; do echo one > $f; done
chmod +x app/page`
	treeAfter = `echo two > app/page; echo two > app/tmp; mv app/tmp app/saved; rm app/doomed; chmod 600 app/mode; mv app/name app/renamed
rm app/kind; mkdir app/kind; rm -r app/pkg app/swapped; mkdir app/swapped app/fresh; mv app/old app/new; echo two > app/added; ln -s page app/link
echo two > quiet/single; rm quiet/lost; echo two > quiet/other`
)

var (
	watchedPaths = []string{"app", "app/pkg/deep", "app/swapped", "quiet/single", "quiet/lost"}
	treeEvents   = map[string]string{
		"app/page": "modify close", "app/saved": "modify close", "app/doomed": "delete", "app/mode": "attrib",
		"app/name": "from", "app/renamed": "to", "app/old/": "from", "app/new/": "to",
		"app/kind": "delete", "app/kind/": "create", "app/fresh/": "create", "app/added": "create modify close", "app/link": "create",
		"app/pkg/": "delete", "app/pkg/deep": "gone", "app/pkg/deep/b": "delete",
		"app/swapped": "gone", "app/swapped/": "delete create", "app/swapped/c": "delete",
		"quiet/single": "modify close gone", "quiet/lost": "attrib gone",
	}
)

func TestARestoreRaisesEventsAndChangesNothing(t *testing.T) {
	s := newSite(t)
	m := s.Mount(workspace)
	s.Shell(m.Dir, treeBefore)
	s.Run("snapshot", workspace, "before")
	s.Shell(m.Dir, treeAfter)
	s.Run("snapshot", workspace, "after")
	const times = `find . -printf '%p %i %n %m %A@ %T@ %C@\n' | sort`
	tree, timesAfter := trees.Scan(t, m.Dir), s.Shell(m.Dir, times)
	s.Run("restore", workspace+"@before")

	w := watch(t, m.Dir, watchedPaths...)
	s.Run("restore", workspace+"@after")
	w.want(treeEvents)
	tree.Check(t, m.Dir, 0)
	if got := s.Shell(m.Dir, times); got != timesAfter {
		t.Errorf("the files were\n%s\nand are\n%s", timesAfter, got)
	}
	if diff := s.Run("diff", workspace+"@after", workspace); diff != "" {
		t.Errorf("the events changed the workspace:\n%s", diff)
	}
	must(t, os.WriteFile(m.Path("app/added"), nil, 0))
	w.want(map[string]string{"app/added": "modify close"})
}
