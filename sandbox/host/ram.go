package host

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/freepages"
	"wsfs/sandbox/vmm"
)

const (
	// A process's pagemap has an entry of entrySize bytes for each page, with these bits.
	entrySize                          = 8
	pagePresent, pageSwapped, pageFile = 1 << 63, 1 << 62, 1 << 61

	entriesPerRead = 16 << 10

	// fileTimeout bounds the wait for a page that is still in the store, since the guest stands
	// still meanwhile.
	fileTimeout = 30 * time.Second
)

func isTouched(entry uint64) bool { return entry&(pagePresent|pageSwapped) != 0 }
func isWritten(entry uint64) bool { return isTouched(entry) && entry&pageFile == 0 }

// readFile reads the served file with an inode number.
type readFile func(ctx context.Context, inode uint64, offset int64, dst []byte) error

// ram is the vmm.RAM of a monitor that has mapped its guest's memory privately.
type ram struct {
	mapping
	pid      int
	pagemap  *os.File // reads nothing once the monitor has ended, whoever gets its ID
	readFile readFile
}

// mapping is where a guest's memory lies in its monitor.
type mapping struct {
	size   int64
	inode  uint64  // of its file, or 0 if it began as zeros
	pieces []piece // in order; Firecracker maps what lies beyond 3 GiB by itself
}

// piece is a part of the memory at consecutive addresses.
type piece struct{ offset, size, address int64 }

// locate returns the address of an offset in the memory, and how many bytes follow it there.
func (m mapping) locate(offset int64) (address, length int64) {
	p := m.pieces[slices.IndexFunc(m.pieces, func(p piece) bool { return offset < p.offset+p.size })]
	return p.address + offset - p.offset, p.offset + p.size - offset
}

func openRAM(pid int, size int64, read readFile) (_ *ram, err error) {
	r := &ram{pid: pid, readFile: read}
	if r.pagemap, err = os.Open(fmt.Sprintf("/proc/%d/pagemap", pid)); err != nil {
		return nil, err
	}
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err == nil {
		r.mapping, err = findMapping(string(maps), size)
	}
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// findMapping finds the guest's memory in the text of /proc/PID/maps, by its size. A monitor has
// no other data that is nearly as large, and QEMU puts a guard page after memory that has no file.
func findMapping(maps string, size int64) (mapping, error) {
	type file struct {
		device string
		inode  uint64
	}
	var found []mapping
	files := map[file][]piece{}
	for line := range strings.Lines(maps) {
		var start, end, offset int64
		var access string
		var f file
		if _, err := fmt.Sscanf(line, "%x-%x %s %x %s %d", &start, &end, &access, &offset, &f.device, &f.inode); err != nil || access != "rw-p" {
			continue
		}
		if f.inode != 0 {
			files[f] = append(files[f], piece{offset, end - start, start})
		} else if end-start == size {
			found = append(found, mapping{size, 0, []piece{{0, size, start}}})
		}
	}
	for f, pieces := range files {
		slices.SortFunc(pieces, func(a, b piece) int { return cmp.Compare(a.offset, b.offset) })
		if coverExactly(pieces, size) {
			found = append(found, mapping{size, f.inode, pieces})
		}
	}
	if len(found) != 1 {
		return mapping{}, fmt.Errorf("the monitor has %d private mappings of the size of its guest's memory, and should have one", len(found))
	}
	return found[0], nil
}

func coverExactly(pieces []piece, size int64) bool {
	var end int64
	for _, p := range pieces {
		if p.offset != end {
			return false
		}
		end += p.size
	}
	return end == size
}

func (r *ram) Close() error { return r.pagemap.Close() }

func (r *ram) Written() ([]vmm.Pages, error) { return r.find(0, r.size/vmm.PageSize, isWritten) }
func (r *ram) Touched() ([]vmm.Pages, error) { return r.find(0, r.size/vmm.PageSize, isTouched) }

// find returns the pages from first up to end whose entries match.
func (r *ram) find(first, end int64, match func(entry uint64) bool) (runs []vmm.Pages, _ error) {
	buf := make([]byte, min(end-first, entriesPerRead)*entrySize)
	for page := first; page < end; {
		address, length := r.locate(page * vmm.PageSize)
		entries := buf[:min(end-page, entriesPerRead, length/vmm.PageSize)*entrySize]
		if _, err := r.pagemap.ReadAt(entries, address/vmm.PageSize*entrySize); errors.Is(err, io.EOF) {
			return nil, errors.New("the monitor has ended")
		} else if err != nil {
			return nil, err
		}
		for ; len(entries) > 0; entries, page = entries[entrySize:], page+1 {
			if !match(binary.NativeEndian.Uint64(entries)) {
				continue
			}
			if last := len(runs) - 1; last >= 0 && runs[last].First+runs[last].Count == page {
				runs[last].Count++
			} else {
				runs = append(runs, vmm.Pages{First: page, Count: 1})
			}
		}
	}
	return runs, nil
}

// ReadAt takes only the written pages from the monitor. To take another would have this process
// wait for a request to its own mount.
func (r *ram) ReadAt(dst []byte, offset int64) (int, error) {
	if offset < 0 || offset > r.size {
		return 0, fmt.Errorf("the offset %d is outside the guest's memory", offset)
	}
	end := min(offset+int64(len(dst)), r.size)
	written, err := r.find(offset/vmm.PageSize, (end+vmm.PageSize-1)/vmm.PageSize, isWritten)
	if err != nil {
		return 0, err
	}
	at := offset
	for _, run := range written {
		from, to := max(run.First*vmm.PageSize, offset), min((run.First+run.Count)*vmm.PageSize, end)
		if err := r.readUnwritten(dst[at-offset:from-offset], at); err != nil {
			return 0, err
		}
		if err := r.readWritten(dst[from-offset:to-offset], from); err != nil {
			return 0, err
		}
		at = to
	}
	if err := r.readUnwritten(dst[at-offset:end-offset], at); err != nil {
		return 0, err
	}
	if n := int(end - offset); n < len(dst) {
		return n, io.EOF
	}
	return len(dst), nil
}

func (r *ram) readWritten(dst []byte, offset int64) error {
	for len(dst) > 0 {
		address, length := r.locate(offset)
		length = min(length, int64(len(dst)))
		if err := readProcess(r.pid, dst[:length], uintptr(address)); err != nil {
			return err
		}
		dst, offset = dst[length:], offset+length
	}
	return nil
}

func (r *ram) readUnwritten(dst []byte, offset int64) error {
	if r.inode == 0 || len(dst) == 0 {
		clear(dst)
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(context.Background(), fileTimeout, errors.New("the store did not send the guest's memory in time"))
	defer cancel()
	return r.readFile(ctx, r.inode, offset, dst)
}

// readProcess copies each byte once, where /proc/PID/mem copies it twice.
func readProcess(pid int, dst []byte, address uintptr) error {
	for len(dst) > 0 {
		local := unix.Iovec{Base: &dst[0]}
		local.SetLen(len(dst))
		n, err := unix.ProcessVMReadv(pid, []unix.Iovec{local}, []unix.RemoteIovec{{Base: address, Len: len(dst)}}, 0)
		if err != nil {
			return os.NewSyscallError("process_vm_readv", err)
		}
		dst, address = dst[n:], address+uintptr(n)
	}
	return nil
}

func (r *ram) Free(layout uint64) ([]vmm.Pages, error) { return findFree(r, r.size, layout) }

func findFree(memory io.ReaderAt, size int64, layout uint64) ([]vmm.Pages, error) {
	runs, err := freepages.Find(memory, size, layout)
	if err != nil {
		return nil, err
	}
	free := make([]vmm.Pages, len(runs))
	for i, run := range runs {
		free[i] = vmm.Pages(run)
	}
	return free, nil
}
