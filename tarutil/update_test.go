package tarutil

import (
	"bytes"
	"net"
	"os"
	"path/filepath"
	"testing"

	"wsfs/internal/testenv/trees"
)

func updateFrom(t *testing.T, source, dir string, mountPoints ...string) error {
	t.Helper()
	archive, _ := persist(t, source, WriteOptions{})
	_, err := UpdateDir(t.Context(), bytes.NewReader(archive), dir, ReadOptions{}, mountPoints)
	return err
}

func TestUpdateTurnsAnyTreeIntoAnyOther(t *testing.T) {
	const inodes = `find . ! -type l -printf '%i %p\n' | LC_ALL=C sort`
	dir := trees.TempDir(t)
	for seed := range uint64(3) {
		source := trees.TempDir(t)
		trees.Generate(t, source, seed, trees.Options{NoHuge: true})
		must(t, updateFrom(t, source, dir))
		trees.Equal(t, source, dir, 0)
		before := sh(t, dir, inodes)
		must(t, updateFrom(t, source, dir))
		trees.Equal(t, source, dir, 0)
		wantEqual(t, "inodes after an update to the same tree", sh(t, dir, inodes), before)
	}
}

func TestUpdateSeesWhatOnlyDataAndLinksTell(t *testing.T) {
	const (
		common = `mkdir d; for f in d/same early late; do seq 300000 > $f; done; truncate -s 9M filled emptied holes
			put() { printf x | dd of=$1 bs=1 seek=$2 conv=notrunc 2>/dev/null; }; put holes 5000000; put filled 0; put emptied 0
			echo 1 > joined; echo 2 > parted; `
		level = `; find . -exec touch -d @1000 {} +`
	)
	dir := tree(t, common+`put emptied 8000000; cp joined joined2; ln parted parted2; mkdir to-file; touch to-dir to-file/x`+level)
	source := tree(t, common+`put early 0; put late 1900000; put filled 8000000; ln joined joined2; cp parted parted2; mkdir to-dir; touch to-file`+level)
	const inodes = "stat -c %i d d/same holes"
	before := sh(t, dir, inodes)
	must(t, updateFrom(t, source, dir))
	trees.Equal(t, source, dir, 0)
	wantEqual(t, "inodes of what is unchanged", sh(t, dir, inodes), before)
}

func TestUpdateLeavesMountPointsAndSockets(t *testing.T) {
	dir := tree(t, "mkdir -p a/point; touch a/gone a/point/gone")
	t.Chdir(dir) // the address of a socket is short
	socket, err := net.Listen("unix", "socket")
	must(t, err)
	defer socket.Close()
	must(t, updateFrom(t, tree(t, "touch new"), dir, "a/point"))
	const want = ".\n./a\n./a/point\n./new\n./socket\n"
	wantEqual(t, "the tree", sh(t, dir, "find . | sort"), want)

	wantFailure(t, updateFrom(t, tree(t, "touch a other"), dir, "a/point"), `cannot replace "a" while something is mounted`)
	wantEqual(t, "the tree after a refusal", sh(t, dir, "find . | sort"), want)
}

func TestPatchChangesOnlyWhatItNames(t *testing.T) {
	dir := tree(t, "mkdir -p d/kept gone/deep m/point; touch d/kept/file d/gone d/changed gone/deep/file m/file top")
	archive, _ := persist(t, tree(t, "mkdir d; echo new > d/changed; touch d/added"), WriteOptions{})
	_, err := UpdateDirWith(t.Context(), bytes.NewReader(archive), dir, UpdateOptions{
		MountPoints: []string{"m/point"}, Patch: true, Removed: []string{"d/gone", "gone", "m", "missing"},
	})
	must(t, err)
	wantEqual(t, "the tree", sh(t, dir, "echo $(find . | LC_ALL=C sort) $(cat d/changed)"),
		". ./d ./d/added ./d/changed ./d/kept ./d/kept/file ./m ./m/point ./top new\n")
}

func TestACutUpdateChangesNothing(t *testing.T) {
	dir := tree(t, "mkdir d; echo same > d/a; echo old > z")
	source := tree(t, "cp -a '"+dir+"/.' .")
	must(t, os.WriteFile(filepath.Join(source, "z"), []byte("new"), 0o644))
	archive, _ := persist(t, source, WriteOptions{Compression: Plain})
	before := trees.Scan(t, dir)
	if _, err := UpdateDir(t.Context(), bytes.NewReader(archive[:len(archive)-3*blockSize]), dir, ReadOptions{}, nil); err == nil {
		t.Error("a cut archive was taken")
	}
	before.Check(t, dir, 0)
}
