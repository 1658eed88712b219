package fakevm

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/vmm"
)

// memory is the state of a guest that a save keeps. Its JSON is vmm.MemoryFile.
type memory struct {
	Name    string
	HasFUSE bool
	Frozen  bool
	Ran     time.Duration // see runningTime

	Disk    *disk  // with the writes that are not synced yet
	DiskSum uint32 // of vmm.DiskFile, as the guest last read or wrote it

	Mounts  []*fuseMount
	Bridge  *proto.Mount
	Network *proto.NetStart

	Jobs    []*job // oldest first
	Started int64  // how many jobs, since the boot
}

// devices is the content of vmm.DevicesFile.
type devices struct {
	Shape     vmm.Shape
	MemorySum uint32
}

func encode(value any) []byte {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err) // every type here can be encoded
	}
	return text
}

// load decodes a file of a VM, and returns its checksum.
func load(dir, name string, into any) (uint32, error) {
	text, err := os.ReadFile(filepath.Join(dir, name))
	if err != nil {
		return 0, err
	}
	if err := json.Unmarshal(text, into); err != nil {
		return 0, fmt.Errorf("the file %s is damaged: %w", name, err)
	}
	return crc32.ChecksumIEEE(text), nil
}

// store is the reverse of load.
func (m *Machine) store(name string, value any) (uint32, error) {
	text := encode(value)
	return crc32.ChecksumIEEE(text), os.WriteFile(filepath.Join(m.dir, name), text, 0o600)
}

func requireFiles(dir string, names ...string) error {
	for _, name := range names {
		if _, err := os.Stat(filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func bootMemory(dir string, hasFUSE bool) (mem memory, err error) {
	mem.HasFUSE = hasFUSE
	mem.DiskSum, err = load(dir, vmm.DiskFile, &mem.Disk)
	return mem, errors.Join(err, requireFiles(dir, vmm.KernelFile, vmm.InitrdFile, vmm.ImageFile))
}

// loadMemory refuses files that one Save did not leave. A real guest would run on them, and
// damage its disk.
func loadMemory(dir string, shape vmm.Shape) (mem memory, _ error) {
	var saved devices
	_, devicesErr := load(dir, vmm.DevicesFile, &saved)
	memorySum, memoryErr := load(dir, vmm.MemoryFile, &mem)
	diskSum, diskErr := load(dir, vmm.DiskFile, new(disk))
	if err := errors.Join(devicesErr, memoryErr, diskErr, requireFiles(dir, vmm.ImageFile)); err != nil {
		return mem, err
	}
	if saved != (devices{shape, memorySum}) || diskSum != mem.DiskSum {
		return mem, errors.New("the shape, devices, memory and disk are not those of one save")
	}
	return mem, nil
}

// save takes mu, stops the VM and writes its state.
func (m *Machine) save() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.life.Err() != nil {
		return errEnded
	}
	m.runningTime()
	m.stopped = true
	if m.steps > 0 {
		return errors.New("a job is in the middle of a command, so the guest was not frozen before its save")
	}
	sum, err := m.store(vmm.MemoryFile, &m.memory)
	if err == nil {
		_, err = m.store(vmm.DevicesFile, devices{m.shape, sum})
	}
	return err
}

func (m *Machine) syncDisk() (err error) {
	if m.life.Err() != nil {
		return errEnded
	}
	m.DiskSum, err = m.store(vmm.DiskFile, m.Disk)
	return err
}
