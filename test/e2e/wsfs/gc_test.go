package wsfs_test

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/snapshot"
)

func collect(h *hosts.Host, flags ...string) (result snapshot.Collected) {
	h.JSON(&result, append([]string{"gc"}, flags...)...)
	return result
}

func TestGCHonoursDryRunAndGrace(t *testing.T) {
	env := testenv.S3(t)
	h := hosts.New(t, env)
	h.Run("hydrate", "stays", tarOf(t, "f", "kept"))
	h.Run("hydrate", "goes", tarOf(t, "f", noise(1, 3<<20)))
	h.Run("rm", "goes")
	before, _ := objects(t, env, "store/")
	dry := collect(h, "--dry-run", "--grace", "0")
	expectIn(t, h.Run("gc", "--dry-run"), "would free 0 B", "3.0 MiB")
	after, _ := objects(t, env, "store/")
	expect(t, "a dry run changes nothing", maps.Equal(before, after), true)

	packs := packBytes(t, env)
	for range 2 {
		expect(t, "waiting for the grace period", collect(h).WaitingBytes, dry.FreedBytes)
	}
	expect(t, "packs within the grace period", packBytes(t, env), packs)
	expect(t, "freed", collect(h, "--grace", "1ms").FreedBytes, dry.FreedBytes)
	if freed := packs - packBytes(t, env); freed != dry.FreedBytes || freed < 3<<20 {
		t.Errorf("%d bytes went, and the dry run said %d", freed, dry.FreedBytes)
	}
	expect(t, "the other workspace", hosts.New(t, env).Run("cat", "stays", "f"), "kept")
}

func TestCompactionUnderReadersWithStaleCaches(t *testing.T) {
	env := testenv.S3(t)
	h, reader, idle := hosts.New(t, env), hosts.New(t, env), hosts.New(t, env)
	var all, few []string
	for i := range 100 {
		if all = append(all, fmt.Sprint("f", i), noise(byte(i), 200<<10)); i%10 == 9 {
			few = append(few, all[2*i:]...)
		}
	}
	h.Run("hydrate", "ws", tarOf(t, all...))
	var result snapshot.Hydrated
	h.JSON(&result, "hydrate", "ws", tarOf(t, few...))
	h.Run("rm", "ws@"+result.Kept)
	m := reader.Mount("ws", "--read-only")
	expect(t, "before", content(t, m.Path(few[0])) == few[1] && idle.Run("cat", "ws", few[0]) == few[1], true)

	if got := collect(h, "--grace", "0"); got.Compacted == 0 || packBytes(t, env) > 3<<20 {
		t.Errorf("gc left %d bytes for 2 MB of files: %+v", packBytes(t, env), got)
	}
	for ; len(few) > 0; few = few[2:] {
		expect(t, few[0]+" on the mount", content(t, m.Path(few[0])) == few[1], true)
		expect(t, few[0]+" from a cache on disk", idle.Run("cat", "ws", few[0]) == few[1], true)
	}
	h.Run("fsck", "--data")
}

func TestGCSparesMountsAndAtLastLeavesOnlyTombstones(t *testing.T) {
	env := testenv.S3(t)
	h, reader, data := hosts.New(t, env), hosts.New(t, env), noise(1, 20<<20)
	h.Run("hydrate", "ws", tarOf(t, "d/f", data))
	h.Run("snapshot", "ws", "s")
	pruned, writer := reader.Mount("ws@s"), h.Mount("ws")
	h.Shell(writer.Dir, "rm -r d; echo new > new; wsfs rm ws@s; wsfs fork ws fork; wsfs gc --grace 0; echo more >> new")
	expect(t, "the pruned snapshot", content(t, pruned.Path("d/f")) == data, true)
	pruned.Unmount()
	writer.Unmount()
	expect(t, "the writer", reader.Run("cat", "ws", "new"), "new\nmore\n")

	h.Shell(".", "wsfs rm ws; wsfs gc --grace 0; wsfs fsck --data; wsfs rm fork; wsfs gc --grace 0")
	s, err := volume.OpenStore(t.Context(), volume.Config{Store: env.Config, StateDir: t.TempDir()})
	check(t, err)
	defer s.Close()
	heads, err := s.Heads(t.Context(), nil)
	check(t, err)
	for _, head := range heads {
		expect(t, "state of "+head.Name, head.State, volume.Deleted)
	}
	if left, _ := objects(t, env, "store/"); len(left) != len(heads)+1 {
		t.Errorf("left beside %d tombstones and the marker: %v", len(heads), left)
	}
}

func TestFsckNamesTheDamagedFile(t *testing.T) {
	env := testenv.S3(t)
	h := hosts.New(t, env)
	h.Run("hydrate", "ws", tarOf(t, "d/victim", noise(1, 30<<20)))
	packs, _ := objects(t, env, "store/ns/default/packs/")
	for key, size := range packs {
		if strings.TrimRight(key, "0") != key && size > 1<<20 { // the first pack holds only data
			upload(t, env, key, make([]byte, size))
		}
	}
	r := h.Try("fsck", "--data")
	expect(t, "exit status", r.Code, 1)
	expectIn(t, r.Stdout, "d/victim")
	expectIn(t, fails(t, hosts.New(t, env), 1, "damaged", "persist", "ws", t.TempDir()+"/a.tar").Message, "d/victim")
}
