package vmm

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/thread"
)

func TestHugePagesAreRefusedOnlyForTheGuestsMemory(t *testing.T) {
	const size = 4 << 20
	memory := must(unix.Mmap(-1, 0, size, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	defer func() { must(0, unix.Munmap(memory)) }()
	if err := unix.Madvise(memory, unix.MADV_HUGEPAGE); err != nil {
		t.Skip("this kernel has no transparent huge pages: ", err)
	}
	var refusal error
	err := thread.Spare(func() error {
		err := refuseHugePages(size)
		refusal = unix.Madvise(memory, unix.MADV_HUGEPAGE)
		return errors.Join(err, unix.Madvise(memory[:size/2], unix.MADV_HUGEPAGE), unix.Madvise(memory, unix.MADV_DONTFORK))
	})
	if err = errors.Join(err, unix.Madvise(memory, unix.MADV_HUGEPAGE)); err != nil || !errors.Is(refusal, unix.EINVAL) {
		t.Errorf("the guest's memory got %v, and the other calls %v", refusal, err)
	}
}
