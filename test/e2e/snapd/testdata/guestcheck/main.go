// Command guestcheck runs inside a VM, and checks by system calls what a shell
// cannot. It panics on the first surprise.
package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func expect(what string, got, want any) {
	if got != want {
		panic(fmt.Sprintf("%s: got %v, want %v", what, got, want))
	}
}

func open(name string) *os.File { return must(os.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o644)) }

func mapShared(f *os.File, size int) []byte {
	check(f.Truncate(int64(size)))
	return must(syscall.Mmap(int(f.Fd()), 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED))
}

func lockRange(f *os.File, start int64) error {
	return syscall.FcntlFlock(f.Fd(), syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK, Start: start, Len: 10})
}

// other runs a check in a second process.
func other(name string) string {
	cmd := exec.Command(os.Args[0], name)
	cmd.Stderr = os.Stderr
	return string(must(cmd.Output()))
}

func main() {
	switch os.Args[1] {
	case "locks":
		f := open("lock")
		check(syscall.Flock(int(f.Fd()), syscall.LOCK_EX))
		check(lockRange(f, 0))
		expect("while held", other("try-locks"), "flock=false overlap=false beside=true")
		check(f.Close())
		expect("after close", other("try-locks"), "flock=true overlap=true beside=true")
	case "try-locks":
		f := open("lock")
		got := func(err error) bool {
			if !errors.Is(err, syscall.EAGAIN) {
				check(err)
			}
			return err == nil
		}
		fmt.Printf("flock=%t overlap=%t beside=%t",
			got(syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)), got(lockRange(f, 5)), got(lockRange(f, 10)))
	case "mmap":
		memory := mapShared(open("mapped"), 8192)
		copy(memory, "parent")
		expect("the other process sees", other("mmap-other"), "parent")
		expect("this process sees", string(memory[4096:4101]), "child")
		expect("read sees", string(must(os.ReadFile("mapped"))[4096:4101]), "child")
	case "mmap-other":
		memory := mapShared(open("mapped"), 8192)
		copy(memory[4096:], "child")
		fmt.Print(string(memory[:6]))
	case "mmap-hold":
		// The page stays dirty: there is no msync, close or exit.
		f := open(os.Args[2])
		copy(mapShared(f, len(os.Args[3])), os.Args[3])
		check(os.WriteFile("/tmp/holding-"+os.Args[2], nil, 0o644))
		time.Sleep(time.Hour)
		check(f.Close())
	case "mmap-pages":
		// NAME SIZE STEP marks a byte at every step, and leaves the pages dirty.
		f := open(os.Args[2])
		memory, step := mapShared(f, must(strconv.Atoi(os.Args[3]))), must(strconv.Atoi(os.Args[4]))
		for at := 0; at < len(memory); at += step {
			memory[at] = 'x'
		}
		check(os.WriteFile("/tmp/holding-"+os.Args[2], nil, 0o644))
		time.Sleep(time.Hour)
		check(f.Close())
	case "mmap-race":
		// Each round numbers all pages in order, so at any one time the numbers fall by one at most.
		const pages = 64
		memory := mapShared(open("race"), pages*4096)
		for round := uint64(1); ; round++ {
			for page := range pages {
				binary.LittleEndian.PutUint64(memory[page*4096:], round)
			}
		}
	case "rename":
		moved, replaced := open("from"), open("to")
		must(moved.WriteString("before "))
		must(replaced.WriteString("replaced"))
		check(os.Rename("from", "to"))
		must(moved.WriteString("after"))
		expect("the new name", string(must(os.ReadFile("to"))), "before after")
		must(replaced.Seek(0, io.SeekStart))
		expect("the replaced file", string(must(io.ReadAll(replaced))), "replaced")
		_, err := os.Stat("from")
		expect("the old name is gone", errors.Is(err, os.ErrNotExist), true)
	case "image-files":
		imageFiles()
	case "many-files":
		manyFiles()
	case "garbage":
		garbage(stealPort(os.Args[2]))
	case "false-relay":
		falseRelay(os.Args[2])
	default:
		panic("no such check")
	}
}
