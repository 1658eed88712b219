package mount_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fsmodel"
	"wsfs/internal/testenv/trees"
)

// TestModel makes the same random calls on a mount and on the local disk.
// WSFS_MODEL_SEED is the first seed, WSFS_MODEL_RUNS the number of seeds, and
// WSFS_MODEL_STEPS the number of calls for each.
func TestModel(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	first, steps := testenv.Setting(t, "WSFS_MODEL_SEED", 1), testenv.Setting(t, "WSFS_MODEL_STEPS", testenv.Scale(3000, 6000))
	for seed := first; seed < first+testenv.Setting(t, "WSFS_MODEL_RUNS", testenv.Scale(1, 3)); seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { runModel(t, uint64(seed), steps) })
	}
}

func runModel(t *testing.T, seed uint64, steps int) {
	s := newSite(t)
	m, disk := s.Mount(workspace), t.TempDir()
	model := fsmodel.New(seed, disk, m.Dir)
	defer model.CloseAll()
	compareTrees := func() {
		t.Helper()
		want, diskErr := fsmodel.Scan(disk)
		got, mountErr := fsmodel.Scan(m.Dir)
		must(t, errors.Join(diskErr, mountErr))
		if lines := trees.Diff(want, got, trees.Root); len(lines) > 0 {
			t.Fatalf("after %d calls the mount differs from the disk:\n%s", model.Steps, strings.Join(lines, "\n"))
		}
	}
	for step := range steps {
		must(t, model.Step())
		switch event := model.Rand.IntN(1500); {
		case event < 3:
			model.CloseAll()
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
	model.CloseAll()
	compareTrees()
	s.move(m)
	compareTrees()
	s.fsck()
}

func TestModelAimsAtTheEdgesOfRealChunks(t *testing.T) {
	if fsmodel.ChunkSize != volume.ChunkSize {
		t.Errorf("the model's chunks have %d bytes, and the store's %d", fsmodel.ChunkSize, volume.ChunkSize)
	}
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }
