package firecracker

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"wsfs/sandbox/vmm"
)

// mappedMark is an empty file in the directory of a VM that has mapped served memory. It tells the
// daemon that adopts the VM how to save it.
const mappedMark = "memory.mapped"

// CanServe implements vmm.ServedDriver.
func (d *driver) CanServe() error {
	if d.opts.Jailer != "" {
		return errors.New("a jail cannot hold served files: leave out --jailer")
	}
	return nil
}

// On implements vmm.ServedDriver.
func (d *driver) On(files vmm.Served, launch vmm.Launch) vmm.Driver {
	on := *d
	// Firecracker asks for no huge pages, and a filter against them would pass for its own.
	launch.MappedBytes = 0
	on.served, on.launch, on.older = &files, launch, nil
	for _, older := range d.older {
		on.older = append(on.older, older.On(files, launch).(*driver))
	}
	return &on
}

// linkDisks gives served disks the names of whole ones, until unlink is called. A saved VM has the
// paths of its disks, and a restore cannot change them.
func (d *driver) linkDisks(dir string) (unlink func(), err error) {
	if d.served == nil {
		return func() {}, nil
	}
	var links []string
	unlink = func() {
		for _, link := range links {
			_ = os.Remove(link) // or else it goes with the directory
		}
	}
	for name, served := range map[string]string{vmm.ImageFile: d.served.Image, vmm.DiskFile: d.served.Disk, vmm.ModulesFile: d.served.Modules} {
		if served == "" {
			continue
		}
		if err := os.Symlink(filepath.Join(vmm.MountPath, served), filepath.Join(dir, name)); err != nil {
			unlink()
			return nil, err
		}
		links = append(links, filepath.Join(dir, name))
	}
	return unlink, nil
}

// memoryPath returns what Firecracker is to map at a restore.
func (d *driver) memoryPath(dir string) (string, error) {
	if d.served == nil {
		return vmm.MemoryFile, nil
	}
	return filepath.Join(vmm.MountPath, d.served.Memory), os.WriteFile(filepath.Join(dir, mappedMark), nil, 0o600)
}

func (m *machine) mapsServedMemory() bool {
	_, err := os.Stat(filepath.Join(m.home.dir, mappedMark))
	return err == nil
}

// MemoryFile implements vmm.MemoryWriter. The memory of a VM that has booted is a plain anonymous
// mapping, which the kernel may merge with the monitor's own, so only Firecracker knows where it is.
func (m *machine) MemoryFile() string {
	if m.mapsServedMemory() {
		return ""
	}
	return filepath.Join(m.home.dir, vmm.MemoryFile)
}

// noMemoryFile is a part of Firecracker's refusal of a directory as the memory's file.
const noMemoryFile = "open on the memory backing file: Is a directory"

// snapshotDevices takes a snapshot without the memory, for which Firecracker has no request. It
// completes the devices' file before it opens the memory's, so it is given one that it cannot open.
func (m *machine) snapshotDevices(ctx context.Context, devices string) error {
	err := m.snapshot(ctx, ".", devices)
	if errors.Is(err, errRefused) && strings.Contains(err.Error(), noMemoryFile) {
		if info, _ := os.Stat(filepath.Join(m.home.dir, devices)); info != nil && info.Size() > 0 {
			m.reset = true
			return nil
		}
	}
	return err
}

// Console leaves out the errors that snapshotDevices has asked for, which would pass for the reason
// why a VM has ended.
func (m *machine) Console() string {
	lines := slices.Collect(strings.Lines(m.Process.Console()))
	return strings.Join(slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, noMemoryFile) }), "")
}
