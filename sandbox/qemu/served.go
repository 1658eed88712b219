package qemu

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"wsfs/sandbox/vmm"
)

// oldestServed is the first release that can map memory without reserving swap for all of it.
const oldestServed = "6.1"

// CanServe implements vmm.ServedDriver.
func (d *driver) CanServe() error {
	if slices.Compare(vmm.Release(d.platform.Version), vmm.Release(oldestServed)) < 0 {
		return fmt.Errorf("QEMU %s is too old: install %s or later", d.platform.Version, oldestServed)
	}
	return nil
}

// On implements vmm.ServedDriver.
func (d *driver) On(files vmm.Served, launch vmm.Launch) vmm.Driver {
	on := *d
	on.served, on.launch = &files, launch
	return &on
}

// backing returns the option for the guest's memory, and the paths of its disks.
func (d *driver) backing(shape vmm.Shape) (memory, image, disk, modules string) {
	size := fmt.Sprintf("id=ram,size=%dM", shape.MemoryMiB)
	if d.served == nil {
		return "memory-backend-file," + size + ",mem-path=" + vmm.MemoryFile + ",share=on", vmm.ImageFile, vmm.DiskFile, vmm.ModulesFile
	}
	path := func(name string) string { return vmm.MountPath + "/" + strings.ReplaceAll(name, ",", ",,") }
	memory = "memory-backend-ram," + size + ",share=off"
	if d.served.Memory != "" {
		memory = "memory-backend-file," + size + ",mem-path=" + path(d.served.Memory) + ",share=off"
	}
	// A host that never overcommits reserves in any case, and QEMU then refuses this option.
	if policy, _ := os.ReadFile("/proc/sys/vm/overcommit_memory"); string(policy) != "2\n" {
		memory += ",reserve=off"
	}
	return memory, path(d.served.Image), path(d.served.Disk), path(d.served.Modules)
}
