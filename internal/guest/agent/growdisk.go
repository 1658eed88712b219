package agent

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// growDisk lets the root disk's filesystem fill its device, which the host may have made larger
// since the last boot. The kernel journals each step, so after a crash the next boot goes on.
func growDisk(disk *os.File) error {
	have, room, err := countBlocks(disk)
	if err != nil || room <= have {
		return err
	}
	// Under noinit_itable the kernel would write zeros over each new inode table, which is a hole.
	// The number makes its background zeroing wait for far longer than this takes.
	remount := func(option string) error {
		return os.NewSyscallError("mount the disk with "+option, unix.Mount("", fdPath(disk), "", unix.MS_REMOUNT|unix.MS_NOATIME, option))
	}
	if err := remount("init_itable=100000"); err != nil {
		return err
	}
	const ext4ResizeFS = 0x40086610
	return errors.Join(os.NewSyscallError("resize", ioctl(disk, ext4ResizeFS, unsafe.Pointer(&room))), remount("noinit_itable"))
}

// countBlocks returns how many blocks the filesystem has, and how many its device has room for.
func countBlocks(disk *os.File) (have, room uint64, err error) {
	const (
		sectorSize = 512
		// These are offsets in the device. Each field of the superblock has 32 bits.
		blocksAt, blockShiftAt = 1024 + 4, 1024 + 24
	)
	var stat unix.Stat_t
	if err := unix.Fstat(int(disk.Fd()), &stat); err != nil {
		return 0, 0, os.NewSyscallError("find the disk", err)
	}
	described := fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	target, err := os.Readlink(described)
	if err != nil {
		return 0, 0, err
	}
	device, err := os.Open("/dev/" + filepath.Base(target))
	if err != nil {
		return 0, 0, err
	}
	defer device.Close()
	start := make([]byte, blockShiftAt+4)
	if _, err := device.ReadAt(start, 0); err != nil {
		return 0, 0, err
	}
	size := uint64(kernelNumber(described+"/size", "")) * sectorSize
	return uint64(binary.LittleEndian.Uint32(start[blocksAt:])), size >> (10 + binary.LittleEndian.Uint32(start[blockShiftAt:])), nil
}
