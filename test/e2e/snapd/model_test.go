package snapd_test

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/trees"
)

// modelDir is on the guest's ext4 itself, since the overlay above that lacks some calls.
const modelDir = "/ext4/model"

// TestModelInAGuest makes the same random calls in a guest's workspace and on its disk, between and
// during pauses and changes from outside. WSFS_MODEL_SEED is the first seed, WSFS_MODEL_RUNS the
// number of seeds, and WSFS_MODEL_STEPS the number of calls in each of a seed's rounds.
func TestModelInAGuest(t *testing.T) {
	testenv.Long(t)
	testenv.RequireMount(t)
	testenv.RequireRoot(t)
	t.Parallel()
	first, steps := testenv.Setting(t, "WSFS_MODEL_SEED", 1), testenv.Setting(t, "WSFS_MODEL_STEPS", 300)
	for seed := first; seed < first+testenv.Setting(t, "WSFS_MODEL_RUNS", 1); seed++ {
		for _, mode := range []string{"fuse", "bridge"} {
			t.Run(fmt.Sprint(mode, ",seed=", seed), func(t *testing.T) {
				d := newDaemon(t, testenv.S3(t))
				d.create("box", "--workspace", "work", "--workspace-mode", mode)
				(&guestModel{daemon: d, seed: seed << 16, steps: steps}).exercise()
			})
		}
	}
}

type guestModel struct {
	*daemon
	seed, steps int
	snapshots   int
}

// round returns the arguments for the next round of calls.
func (m *guestModel) round() string {
	m.seed++
	return fmt.Sprint(" ", m.seed, " ", m.steps, " ")
}

// callsDuring makes a round of calls on both sides, and runs event while their files are open. It
// ends with compare.
func (m *guestModel) callsDuring(what string, event func()) (snapshot string) {
	m.t.Helper()
	job := m.detach("box", "trap 'touch /tmp/under-way' EXIT; treecheck calls-and-wait"+m.round()+modelDir+" /workspace")
	m.await("box", "[ -e /tmp/under-way ]")
	event()
	m.sh("box", "rm /tmp/under-way")
	m.snapd("attach", "box", job)
	m.sh("box", "rm -f /tmp/under-way")
	return m.compare("calls during " + what)
}

// scanInGuest reads a tree of the sandbox "box", which has treecheck.
func (s *shell) scanInGuest(dir string) (tree trees.Tree) {
	must(0, gob.NewDecoder(strings.NewReader(s.sh("box", "treecheck scan "+dir))).Decode(&tree))
	return tree
}

// compare checks the workspace against the model, in the guest and in the store. It returns the name
// of a snapshot of that tree.
func (m *guestModel) compare(after string) (snapshot string) {
	m.t.Helper()
	want := m.scanInGuest(modelDir)
	sameTrees(m.t, "after "+after+", the guest's workspace", want, m.scanInGuest("/workspace"))
	m.snapshots++
	snapshot = fmt.Sprint("at-", m.snapshots)
	m.wsfs("snapshot", "work", snapshot)
	sameTrees(m.t, "after "+after+", the stored workspace", want, m.storedTree("work@"+snapshot))
	m.t.Logf("after %s, the tree has %d names", after, len(want))
	return snapshot
}

func (m *guestModel) exercise() {
	ctx, program, files := m.t.Context(), guestProgram(m.t, "treecheck"), m.api.Files("box", "")
	onHost := m.t.TempDir() + "/treecheck"
	must(0, os.WriteFile(onHost, []byte(program), 0o755))
	must(files.Write(ctx, "/bin/treecheck", strings.NewReader(program), client.WriteFileOptions{Mode: new(uint32(0o755))}))
	const mountDisk = `mkdir -p /ext4 /tmp; for d in /sys/block/vd?; do grep -q 1 $d/ro || mount -t ext4 /dev/${d##*/} /ext4; done; mkdir -p ` + modelDir
	m.sh("box", mountDisk)

	pause := func() {
		m.snapd("pause", "box")
		m.snapd("resume", "box")
	}
	m.callsDuring("a pause", pause)
	m.callsDuring("a snapshot and a checkpoint", func() {
		m.wsfs("snapshot", "work", "amid")
		m.snapd("checkpoint", "create", "box", "amid")
	})

	// Each change from outside is a round that only one side has had.
	round := m.round()
	m.sh("box", "treecheck calls"+round+modelDir)
	m.snapd("pause", "box")
	m.onHost("work", onHost+" calls"+round+".", func() {})
	m.snapd("resume", "box")
	m.compare("an edit during a pause")
	m.callsDuring("a pause that follows an edit", pause)

	m.sh("box", "treecheck calls"+m.round()+modelDir)
	var archive bytes.Buffer
	must(files.Pack(ctx, &archive, modelDir, "."))
	m.run(archive.Bytes(), "snapd", "hydrate", "box", "-")
	hydrated := m.compare("a hydrate")

	m.sh("box", "treecheck calls"+m.round()+"/workspace")
	m.wsfs("restore", "work@"+hydrated)
	m.compare("a restore")
	kept := m.callsDuring("a pause that follows a restore", pause)

	m.sh("box", "treecheck calls"+m.round()+"/workspace")
	m.snapd("pause", "box")
	m.wsfs("restore", "work@"+kept)
	m.snapd("resume", "box")
	m.compare("a restore during a pause")
	m.callsDuring("a restart of the daemon", func() {
		m.signal(syscall.SIGKILL)
		m.daemon = m.serve()
	})

	m.snapd("stop", "box")
	m.snapd("start", "box")
	m.sh("box", mountDisk)
	m.compare("a stop and a start")
	m.wsfs("fsck", "--data")
}
