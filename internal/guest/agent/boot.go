package agent

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/agent/watcher"
	"wsfs/internal/guest/proto"
)

// deviceWait bounds the wait for a device that the kernel is still probing.
const deviceWait = 30 * time.Second

// Init runs as process 1: it boots the guest and then serves the host's calls. It returns only on
// failure, and the kernel then ends the VM.
func Init() error {
	disk, err := boot()
	if err != nil {
		return err
	}
	notGrown := growDisk(disk) // first, since the disk may be full
	shortenCPULists()
	raiseFileLimits()
	mountModules()
	mountLayerPlaces(disk)
	run := mountRunDirs()
	prepareNameFiles()
	port, err := openStream(proto.ControlStream)
	if err != nil {
		return err
	}
	reaper := startReaper()
	freezer := newFreezer()
	a := &agent{
		disk:    disk,
		run:     run,
		layout:  findLayout(),
		freezer: freezer,
		jobs:    &jobTable{reaper: reaper, freezer: freezer},
		mounts:  &mountTable{reaper: reaper},
		watches: watcher.NewTable(readNames, func() { freezer.whileThawed(func() {}) }),

		notGrown: notGrown,
	}
	if overVsock() {
		return serveControlListener(port, a.call)
	}
	return serveControl(port, a.call)
}

type mountSpec struct {
	kind, source, target string
	flags                uintptr
	options              string
}

func mountAll(specs ...mountSpec) error {
	for _, m := range specs {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, m.flags, m.options); err != nil {
			return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// boot switches from the initramfs to the real root, an overlay of the writable disk on the image.
// It returns the root directory of the writable disk.
func boot() (*os.File, error) {
	const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	err := mountAll(
		mountSpec{"devtmpfs", "dev", "/dev", unix.MS_NOSUID, "mode=755"},
		mountSpec{"sysfs", "sys", "/sys", restricted, ""},
	)
	if err != nil {
		return nil, err
	}
	if err := loadModules(); err != nil {
		return nil, err
	}
	disk, err := mountRoot("/newroot")
	if err != nil {
		return nil, err
	}
	if err := switchRoot("/newroot"); err != nil {
		return nil, err
	}
	err = mountAll(
		mountSpec{"proc", "proc", "/proc", restricted, ""},
		mountSpec{"devpts", "devpts", "/dev/pts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
		mountSpec{"tmpfs", "shm", "/dev/shm", unix.MS_NOSUID | unix.MS_NODEV, "mode=1777"},
	)
	if err == nil && hasFUSE() {
		err = mountAll(mountSpec{"fusectl", "fusectl", fuseConnections, restricted, ""})
	}
	if err != nil {
		return nil, err
	}
	_ = mountAll(mountSpec{"mqueue", "mqueue", "/dev/mqueue", restricted, ""}) // a kernel may lack it
	return disk, errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("fd/0", "/dev/stdin"),
		os.Symlink("fd/1", "/dev/stdout"),
		os.Symlink("fd/2", "/dev/stderr"),
		mountCgroups(),
		bringUpLoopback(),
		writeBackSoon(),
	)
}

// writeBackSoon has the kernel look twice a second for pages that have been dirty for a second.
// The disk's journal follows within two more (commit=1, which the kernel rounds up). So what nobody
// syncs is on the disk within four seconds. None of these timers runs while nothing is dirty.
func writeBackSoon() error {
	return errors.Join(
		writeSetting("/proc/sys/vm/dirty_expire_centisecs", "100"),
		writeSetting("/proc/sys/vm/dirty_writeback_centisecs", "50"),
	)
}

// loadModules loads the initramfs's modules, whose names sort in load order.
func loadModules() error {
	paths, err := filepath.Glob("/modules/*.ko")
	if err != nil {
		return err
	}
	for _, path := range paths {
		module, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if err := unix.InitModule(module, ""); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("load %s: %w", path, err)
		}
	}
	return os.RemoveAll("/modules")
}

func mountRoot(target string) (*os.File, error) {
	image, err := findDisk(true)
	if err != nil {
		return nil, err
	}
	disk, err := findDisk(false)
	if err != nil {
		return nil, err
	}
	// noinit_itable skips zeroing the inode tables, which already read as zeros in a sparse file.
	// For commit, see writeBackSoon.
	err = mountAll(
		mountSpec{"ext4", image, "/image", unix.MS_RDONLY, ""},
		mountSpec{"ext4", disk, "/disk", unix.MS_NOATIME, "noinit_itable,commit=1"},
	)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll("/disk/upper", 0o755), os.MkdirAll("/disk/work", 0o755)); err != nil {
		return nil, err
	}
	err = withReservedBlocks(disk, func() error {
		return withFreeInodes("/disk", func(borrowed bool) error { return mountOverlay(target, borrowed) })
	})
	if err != nil {
		return nil, err
	}
	return os.Open("/disk")
}

// mountOverlay mounts the root, with the options that make the image's files behave like others:
//
//   - redirect_dir lets a directory be renamed.
//   - xino gives all files one device, and each an inode number that never changes.
//   - index keeps hard links together when one of them is written. It ties the disk to its image.
//
// A disk may gain these at any boot. If the kernel refuses one, the guest boots without it.
func mountOverlay(target string, inodesBorrowed bool) (err error) {
	choices := []string{",redirect_dir=on,xino=on,index=on", ",redirect_dir=on,xino=on,index=off", ""}
	// The index takes an inode and a block for good. Without them the root would be read-only.
	const index = "/disk/work/index"
	if !inodesBorrowed {
		_ = os.Mkdir(index, 0) // it may exist
	}
	if _, err := os.Stat(index); err != nil {
		choices = choices[1:]
	}
	_ = writeSetting("/sys/module/overlay/parameters/redirect_max", strconv.Itoa(unix.PathMax)) // else paths of 256 bytes at most
	for _, options := range choices {
		if err = mountAll(mountSpec{"overlay", "root", target, 0, "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work" + options}); err == nil {
			break
		}
		log.Printf("the root cannot have the options %q: %v", options, err)
	}
	return err
}

// findDisk returns the image's disk or the writable one. It cannot go by device name, because the
// order of the disks depends on the monitor.
func findDisk(readOnly bool) (string, error) {
	return awaitDevice("/dev/vd?", func(path string) bool {
		flag, err := os.ReadFile("/sys/block/" + filepath.Base(path) + "/ro")
		return err == nil && (strings.TrimSpace(string(flag)) == "1") == readOnly && (!readOnly || !isModulesDisk(path))
	})
}

func awaitDevice(pattern string, accept func(path string) bool) (string, error) {
	for start := time.Now(); time.Since(start) < deviceWait; time.Sleep(5 * time.Millisecond) {
		paths, err := filepath.Glob(pattern)
		if err != nil {
			return "", err
		}
		for _, path := range paths {
			if accept(path) {
				return path, nil
			}
		}
	}
	return "", fmt.Errorf("no device %s appeared; the kernel needs virtio over MMIO, with its block and console drivers", pattern)
}

// switchRoot moves the root's mount onto "/" before it enters it. After a chroot alone, the kernel
// would refuse user namespaces and pivot_root.
func switchRoot(root string) error {
	err := mountAll(
		mountSpec{source: "/dev", target: root + "/dev", flags: unix.MS_MOVE},
		mountSpec{source: "/sys", target: root + "/sys", flags: unix.MS_MOVE},
	)
	if err != nil {
		return err
	}
	if err := os.Chdir(root); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the root: %w", err)
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

func bringUpLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return os.NewSyscallError("raise lo", unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request))
}
