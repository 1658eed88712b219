package fakevm

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/vmm"
)

// A guest's RAM has its kernel in the first page, which only a boot writes. The document of its
// memory follows. The pages of the command dirty begin in the middle.
const kernelPage, documentOffset = 0, vmm.PageSize

// memory is the state of a guest that a save keeps.
type memory struct {
	Name    string
	HasFUSE bool
	Frozen  bool
	Ran     time.Duration // see runningTime

	// Seeds gives the content of each page that is in use, apart from those of this document.
	Seeds map[int64]uint64

	Disk     *disk  // with the writes that are not synced yet
	DiskSum  uint32 // of the disk's document, as the guest last read or wrote it
	ImageSum uint32

	ModulesSum uint32 `json:",omitempty"`

	Mounts  []*fuseMount
	Bridge  *proto.Mount
	Mirror  *mirror // nil in an agent that copies whole trees
	Network *proto.NetStart
	// NeedsNetwork is set once a job has tried to connect.
	NeedsNetwork bool

	Jobs    []*job // oldest first
	Started int64  // how many jobs, since the boot

	Metadata   map[string]map[string]string `json:",omitempty"` // of files, by their paths
	DirWatches map[string]*watch            `json:",omitempty"`
}

// devices is the content of vmm.DevicesFile.
type devices struct {
	Shape     vmm.Shape
	MemorySum uint32
}

func memorySize(shape vmm.Shape) int64 { return int64(shape.MemoryMiB) << 20 }

// pageOf returns bytes that cannot be compressed.
func pageOf(seed uint64) []byte {
	page := make([]byte, 0, vmm.PageSize)
	for random := rand.NewPCG(seed, 0); len(page) < vmm.PageSize; {
		page = binary.BigEndian.AppendUint64(page, random.Uint64())
	}
	return page
}

// dirty gives a page new content.
func (m *Machine) dirty(page int64) {
	m.Seeds[page] = rand.Uint64()
	m.written[page] = pageOf(m.Seeds[page])
}

func bootMemory(ctx context.Context, from storage) (mem memory, err error) {
	mem.HasFUSE, mem.Seeds = !from.host.NoFUSE, map[int64]uint64{}
	if !from.host.NoMirror {
		mem.Mirror = new(mirror)
	}
	for _, name := range []string{vmm.KernelFile, vmm.InitrdFile} {
		if _, err := os.Stat(filepath.Join(from.dir, name)); err != nil {
			return mem, err
		}
	}
	if mem.ModulesSum, err = from.modulesSum(ctx); err != nil {
		return mem, err
	}
	if mem.ImageSum, err = from.imageSum(ctx); err == nil {
		mem.DiskSum, err = from.load(ctx, vmm.DiskFile, 0, &mem.Disk)
	}
	return mem, err
}

// loadMemory refuses files that one Save did not leave.
func loadMemory(ctx context.Context, from storage, shape vmm.Shape) (mem memory, _ error) {
	var saved devices
	text, err := os.ReadFile(filepath.Join(from.dir, vmm.DevicesFile))
	if err := cmp.Or(err, json.Unmarshal(text, &saved)); err != nil {
		return mem, err
	}
	sum, err := from.load(ctx, vmm.MemoryFile, documentOffset, &mem)
	if err != nil {
		return mem, err
	} else if saved != (devices{shape, sum}) {
		return mem, harm{errors.New("the shape, devices and memory are not those of one save")}
	}
	if sum, err := from.modulesSum(ctx); err != nil {
		return mem, err
	} else if sum != mem.ModulesSum {
		return mem, harm{errors.New("the modules disk is not the one that the guest booted with")}
	}
	if !from.isServed() { // the next save replaces the file, so there is no later time to read it
		err = from.checkPages(ctx, mem.Seeds)
	}
	return mem, cmp.Or(err, from.checkDisks(ctx, mem.ImageSum, mem.DiskSum))
}

func (s storage) checkDisks(ctx context.Context, imageSum, diskSum uint32) error {
	image, imageErr := s.imageSum(ctx)
	disk, diskErr := s.load(ctx, vmm.DiskFile, 0, nil)
	if err := cmp.Or(imageErr, diskErr); err != nil || image == imageSum && disk == diskSum {
		return err
	}
	return harm{errors.New("the disks are not as the memory last saw them")}
}

func (s storage) checkPages(ctx context.Context, seeds map[int64]uint64) error {
	content := make([]byte, vmm.PageSize)
	for page, seed := range seeds {
		if err := s.read(ctx, vmm.MemoryFile, page*vmm.PageSize, content); err != nil {
			return err
		} else if !bytes.Equal(content, pageOf(seed)) {
			return harm{fmt.Errorf("page %d of the saved memory is not what the guest wrote", page)}
		}
	}
	return nil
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
	if m.steps > 0 || m.syncing {
		return errors.New("a job or a sync is under way, so the guest was not frozen and flushed before its save")
	}
	document, sum := documentOf(&m.memory)
	if err := os.WriteFile(filepath.Join(m.dir, vmm.DevicesFile), encode(devices{m.shape, sum}), 0o600); err != nil {
		return err
	}
	if m.isServed() {
		for at := 0; at < len(document); at += vmm.PageSize {
			m.written[int64(documentOffset+at)/vmm.PageSize] = document[at:min(at+vmm.PageSize, len(document))]
		}
		return nil
	}
	parts := map[int64][]byte{documentOffset: document}
	for page, seed := range m.Seeds {
		parts[page*vmm.PageSize] = pageOf(seed)
	}
	return writeSparse(filepath.Join(m.dir, vmm.MemoryFile), memorySize(m.shape), parts)
}

// syncDisk writes the root disk if it has changed. A served guest also takes the chance to read its
// disks and its kernel, as a real one may at any time.
func (m *Machine) syncDisk() error {
	if err := m.await(forever, func() bool { return !m.syncing }); err != nil {
		return err
	}
	document, sum := documentOf(m.Disk)
	if !m.isServed() {
		m.DiskSum = sum
		return m.writeDisk(m.life, document)
	}
	kernel, imageSum, before := m.unwritten(map[int64]uint64{kernelPage: m.Seeds[kernelPage]}), m.ImageSum, m.DiskSum
	m.syncing = true
	defer m.changed.Broadcast()
	err := m.useServed(func(files storage) error {
		if err := files.touchPages(m.life, kernel); err != nil {
			return err
		} else if err := files.checkDisks(m.life, imageSum, before); err != nil || sum == before {
			return err
		}
		return files.writeDisk(m.life, document)
	})
	if m.syncing = false; err == nil {
		m.DiskSum = sum
	}
	return err
}

// touch reads all the memory. The whole VM stands still meanwhile, as it does for a page fault.
func (m *Machine) touch() error {
	if !m.isServed() {
		return nil
	}
	pages := m.unwritten(m.Seeds)
	m.stalled = true
	return m.useServed(func(files storage) error {
		defer m.update(func() { m.stalled = false })
		return files.touchPages(m.life, pages)
	})
}

// unwritten returns those of the pages that are only in the saved memory.
func (m *Machine) unwritten(seeds map[int64]uint64) map[int64]uint64 {
	seeds = maps.Clone(seeds)
	maps.DeleteFunc(seeds, func(page int64, _ uint64) bool { return m.written[page] != nil })
	return seeds
}

// touchPages is checkPages for a VM that runs, which no failure spares.
func (s storage) touchPages(ctx context.Context, seeds map[int64]uint64) error {
	if err := s.checkPages(ctx, seeds); err != nil {
		return harm{fmt.Errorf("read the saved memory: %w", err)}
	}
	return nil
}

// useServed gives up the CPU while use runs. A harm ends the VM.
func (m *Machine) useServed(use func(storage) error) (err error) {
	files := m.storage
	ended := m.unlocked(func() {
		if err = use(files); m.life.Err() == nil && files.host.noteHarm(err) {
			m.Crash(err.Error())
		}
	})
	return cmp.Or(ended, err)
}

// ram is the vmm.RAM of a served VM. Its document is as of the last save.
type ram struct{ *handle }

func (r ram) ReadAt(dst []byte, offset int64) (int, error) {
	m := r.machine
	if offset%vmm.PageSize != 0 || len(dst)%vmm.PageSize != 0 || offset+int64(len(dst)) > memorySize(m.shape) {
		return 0, errors.New("a read must be of whole pages within the memory")
	}
	clear(dst)
	for at := 0; at < len(dst); at += vmm.PageSize {
		m.mu.Lock()
		files, written := m.storage, m.written[(offset+int64(at))/vmm.PageSize]
		m.mu.Unlock()
		if copy(dst[at:], written) == 0 && files.names.Memory != "" {
			if err := files.read(r.life, vmm.MemoryFile, offset+int64(at), dst[at:][:vmm.PageSize]); err != nil {
				return at, err
			}
		}
	}
	return len(dst), r.life.Err()
}

func (r ram) Written() (runs []vmm.Pages, _ error) {
	r.machine.mu.Lock()
	defer r.machine.mu.Unlock()
	for _, page := range slices.Sorted(maps.Keys(r.machine.written)) {
		if last := len(runs) - 1; last >= 0 && runs[last].First+runs[last].Count == page {
			runs[last].Count++
		} else {
			runs = append(runs, vmm.Pages{First: page, Count: 1})
		}
	}
	return runs, r.life.Err()
}

func (r ram) Touched() ([]vmm.Pages, error) {
	return []vmm.Pages{{First: kernelPage, Count: 2}}, r.life.Err()
}

func (ram) Free(uint64) ([]vmm.Pages, error) { return nil, nil }
func (ram) Close() error                     { return nil }
