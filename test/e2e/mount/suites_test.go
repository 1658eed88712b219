package mount_test

import (
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"

	"wsfs/internal/testenv"
)

// It runs alone, because one of its cases counts this process's descriptors.
func TestPosixtest(t *testing.T) {
	s := newSite(t)
	m := s.Mount(workspace)
	for _, name := range slices.Sorted(maps.Keys(posixtest.All)) {
		t.Run(name, func(t *testing.T) {
			if name == "FcntlFlockLocksFile" {
				t.Skip("no disk passes it: it expects a process's fcntl locks to conflict with each other")
			}
			must(t, os.Mkdir(m.Path(name), 0o755))
			posixtest.All[name](t, m.Path(name))
		})
	}
	s.Run("sync", m.Dir)
	s.fsck()
}

func TestFioVerifies(t *testing.T) {
	t.Parallel()
	testenv.Tool(t, "fio")
	s := newSite(t)
	m := s.Mount(workspace, "--cache-size="+testenv.Scale("16M", "32M"))
	fio := "fio --size=" + testenv.Scale("4M", "16M") + ` --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randseed=7 $only \
		--name=sequential --rw=write --bs=1M \
		--name=random --rw=randwrite --bsrange=1k-200k --bs_unaligned --fsync=64 \
		--name=direct --rw=randwrite --bs=4k --direct=1 --numjobs=2 \
		--name=async --rw=randwrite --bs=64k --direct=1 --ioengine=libaio --iodepth=16 \
		--name=mapped --rw=randwrite --bs=16k --ioengine=mmap`
	s.Shell(m.Dir, "only=; "+fio)
	m = s.moveIntact(m)
	s.Shell(m.Dir, "only=--verify_only; "+fio)
}
