package mount_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/trees"
)

// TestModel makes the same random calls on a mount and on the local disk.
// WSFS_MODEL_SEED is the first seed, WSFS_MODEL_RUNS the number of seeds, and
// WSFS_MODEL_STEPS the number of calls for each.
func TestModel(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	first, steps := setting(t, "WSFS_MODEL_SEED", 1), setting(t, "WSFS_MODEL_STEPS", testenv.Scale(3000, 6000))
	for seed := first; seed < first+setting(t, "WSFS_MODEL_RUNS", testenv.Scale(1, 3)); seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { runModel(t, uint64(seed), steps) })
	}
}

func runModel(t *testing.T, seed uint64, steps int) {
	s := newSite(t)
	m := s.Mount(workspace)
	disk, mount := &side{root: t.TempDir()}, &side{root: m.Dir}
	defer disk.closeAll()
	defer mount.closeAll()
	r := rand.New(rand.NewPCG(seed, 0))
	var history []string
	compareTrees := func() {
		if lines := trees.Diff(scanSettled(t, disk.root), scanSettled(t, mount.root), trees.Root); len(lines) > 0 {
			t.Fatalf("after %d calls the mount differs from the disk:\n%s", len(history), strings.Join(lines, "\n"))
		}
	}
	for step := range steps {
		call := randomCall(r, disk)
		want, got := call.run(disk), call.run(mount)
		history = append(history, fmt.Sprintf("%d: %s = %s", step, call.text, want))
		if got != want {
			t.Fatalf("the mount answered the last call with %s:\n%s", got, strings.Join(history[max(0, step-30):], "\n"))
		}
		switch event := r.IntN(1500); {
		case event < 3:
			disk.closeAll()
			mount.closeAll()
			if event == 0 {
				m.Kill()
				m = s.MountOn(m.Dir, workspace)
			} else {
				m = s.move(m)
			}
			compareTrees()
		case event < 10:
			s.Run("snapshot", workspace, fmt.Sprint("at-", step)) // commits, while files stay open
		}
	}
	disk.closeAll()
	mount.closeAll()
	compareTrees()
	s.move(m)
	compareTrees()
	s.fsck()
}

// settled hides the times that came from a clock, and keeps those that a call set.
func settled(when time.Time) time.Time {
	if when.Unix() > latestSetTime {
		return time.Time{}
	}
	return when.UTC()
}

func scanSettled(t *testing.T, dir string) trees.Tree {
	tree := trees.Scan(t, dir)
	for path, node := range tree {
		node.ModTime = settled(node.ModTime)
		tree[path] = node
	}
	return tree
}
