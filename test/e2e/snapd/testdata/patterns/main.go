// Command patterns runs in a guest. It fills memory and a file on the root disk with known bytes,
// and keeps rewriting pages of both.
//
//	patterns MEMORY_MIB DISK_MIB
//
// Whenever /dev/shm/ask appears, it checks every byte, and puts into /dev/shm/answer how many checks
// it has made. At a wrong byte it says so there instead.
package main

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	pageSize = 4096
	diskFile = "/root/patterns"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// area is a series of pages, each of which is a function of its number and its version.
type area struct {
	name     string
	salt     uint64
	versions []uint32
}

func (a *area) word(page int) uint64 { return a.salt<<60 | uint64(page)<<32 | uint64(a.versions[page]) }

// next makes bytes that do not compress.
func next(word uint64) uint64 {
	word = (word + 1) * 0x9e3779b97f4a7c15
	return word ^ word>>29
}

func (a *area) fill(page int, dst []byte) {
	for word, i := a.word(page), 0; i < pageSize; i += 8 {
		word = next(word)
		binary.LittleEndian.PutUint64(dst[i:], word)
	}
}

// check compares the pages in data, of which the first has the number first.
func (a *area) check(first int, data []byte) error {
	for page := first; len(data) > 0; page, data = page+1, data[pageSize:] {
		for word, i := a.word(page), 0; i < pageSize; i += 8 {
			if word = next(word); binary.LittleEndian.Uint64(data[i:]) != word {
				return fmt.Errorf("page %d of the %s, in version %d, is wrong at byte %d", page, a.name, a.versions[page], i)
			}
		}
	}
	return nil
}

func main() {
	memorySize, diskSize := must(strconv.Atoi(os.Args[1]))<<20, must(strconv.Atoi(os.Args[2]))<<20
	memory := &area{"memory", 1, make([]uint32, memorySize/pageSize)}
	disk := &area{"disk", 2, make([]uint32, diskSize/pageSize)}
	ram := must(unix.Mmap(-1, 0, memorySize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))
	file, buf := must(os.Create(diskFile)), make([]byte, 1<<20)
	for page := range memory.versions {
		memory.fill(page, ram[page*pageSize:])
	}
	for page := range disk.versions {
		disk.fill(page, buf)
		must(file.WriteAt(buf[:pageSize], int64(page)*pageSize))
	}

	checkAll := func() error {
		// Without its cache, the guest must read the disk itself.
		must(0, file.Sync())
		must(0, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
		for offset := 0; offset < diskSize; offset += len(buf) {
			must(file.ReadAt(buf, int64(offset)))
			if err := disk.check(offset/pageSize, buf); err != nil {
				return err
			}
		}
		return memory.check(0, ram)
	}
	for checks := 0; ; time.Sleep(20 * time.Millisecond) {
		page := rand.IntN(len(memory.versions))
		memory.versions[page]++
		memory.fill(page, ram[page*pageSize:])
		page = rand.IntN(len(disk.versions))
		disk.versions[page]++
		disk.fill(page, buf)
		must(file.WriteAt(buf[:pageSize], int64(page)*pageSize))

		if os.Remove("/dev/shm/ask") != nil {
			continue
		}
		checks++
		answer := fmt.Sprintln(checks)
		if err := checkAll(); err != nil {
			answer = fmt.Sprintln(err)
		}
		must(0, os.WriteFile("/dev/shm/writing", []byte(answer), 0o644))
		must(0, os.Rename("/dev/shm/writing", "/dev/shm/answer"))
	}
}
