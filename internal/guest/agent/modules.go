package agent

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/vmimage/kmod"
)

// ModprobeName is the path under which the kernel runs this program when it lacks a module.
const ModprobeName = "/proc/1/exe"

func isModulesDisk(device string) bool {
	disk, err := os.Open(device)
	if err != nil {
		return false
	}
	defer disk.Close()
	_, err = kmod.ID(disk)
	return err == nil
}

func modulesDir() string {
	var system unix.Utsname
	_ = unix.Uname(&system) // it cannot fail
	return "/lib/modules/" + unix.ByteSliceToString(system.Release[:])
}

// mountModules mounts the modules disk, if the VM has one, and has the kernel load from it on
// demand. It only logs a failure, since most jobs need no module.
func mountModules() {
	devices, _ := filepath.Glob("/dev/vd?")
	slices.Reverse(devices) // it is usually the last
	i := slices.IndexFunc(devices, isModulesDisk)
	if i < 0 {
		return
	}
	err := mountAll(mountSpec{"ext4", devices[i], modulesDir(), unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV, ""})
	if err == nil {
		err = writeSetting("/proc/sys/kernel/modprobe", ModprobeName)
	}
	if err != nil {
		log.Print("the kernel cannot load modules: ", err)
		return
	}
	// Opening this loads the driver of loop devices. It exists already if that is built in.
	const miscMajor, loopControl = 10, 237
	_ = unix.Mknod("/dev/loop-control", unix.S_IFCHR|0o660, int(unix.Mkdev(miscMajor, loopControl)))
}

// Modprobe loads the modules that have a name or an alias, with those that they need. It ignores
// options, which the kernel puts before the name and iptables after it.
func Modprobe(args []string) error {
	i := slices.IndexFunc(args, func(arg string) bool { return !strings.HasPrefix(arg, "-") })
	if i < 0 {
		return errors.New("name a module")
	}
	dir := modulesDir()
	choices, err := kmod.Resolve(os.DirFS(dir), args[i])
	if err != nil {
		return err
	} else if len(choices) == 0 {
		return fmt.Errorf("there is no module %q in %s", args[i], dir)
	}
	// The kernel takes a failure to mean that it has gained nothing. One of an alias's modules may
	// well fail, such as a cipher for another CPU.
	var failures []error
	for _, files := range choices {
		if err := loadInOrder(dir, files); err != nil {
			failures = append(failures, err)
		}
	}
	if len(failures) < len(choices) {
		return nil
	}
	return errors.Join(failures...)
}

func loadInOrder(dir string, files []string) error {
	for _, file := range files {
		// The kernel would read and check the whole file before it found that out.
		if state, _ := os.ReadFile("/sys/module/" + kmod.Name(file) + "/initstate"); string(state) == "live\n" {
			continue
		}
		module, err := os.Open(filepath.Join(dir, file))
		if err != nil {
			return err
		}
		err = unix.FinitModule(int(module.Fd()), "", 0)
		if _ = module.Close(); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("load %s: %w", file, err)
		}
	}
	return nil
}
