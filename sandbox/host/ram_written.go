package host

import (
	"os"

	"wsfs/sandbox/vmm"
)

// writtenRAM is the vmm.RAM of a monitor that has written all its guest's memory to a file.
type writtenRAM struct {
	*os.File
	size int64
}

func openWrittenRAM(path string, size int64) (vmm.RAM, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	return writtenRAM{file, size}, nil
}

func (r writtenRAM) Written() ([]vmm.Pages, error) {
	return []vmm.Pages{{Count: r.size / vmm.PageSize}}, nil
}

func (r writtenRAM) Touched() ([]vmm.Pages, error) { return r.Written() }

func (r writtenRAM) Free(layout uint64) ([]vmm.Pages, error) { return findFree(r, r.size, layout) }
