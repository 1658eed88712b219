// Command treecheck changes and describes trees, in a guest or on the host.
package main

import (
	"encoding/gob"
	"fmt"
	"hash/crc32"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv/fsmodel"
)

func must[T any](value T, err error) T {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	return value
}

func main() {
	unix.Umask(0o022)
	switch args := os.Args[2:]; os.Args[1] {
	case "calls", "calls-and-wait": // SEED STEPS DIR...
		calls(uint64(must(strconv.Atoi(args[0]))), must(strconv.Atoi(args[1])), args[2:], os.Args[1] != "calls")
	case "rights": // SEED STEPS DIR...
		must(0, fsmodel.CompareRights(uint64(must(strconv.Atoi(args[0]))), must(strconv.Atoi(args[1])), args[2:]...))
	case "scan": // DIR
		must(0, gob.NewEncoder(os.Stdout).Encode(must(fsmodel.Scan(args[0]))))
	case "look": // DIR...
		for _, dir := range args {
			must(0, os.Chdir(dir))
			look(".")
			fmt.Println("end")
		}
	case "watch": // DIR; prints the first name that is written in it
		watch(args[0])
	default:
		panic("no such command")
	}
}

// calls runs the model. If it is to wait, it makes /tmp/under-way after a quarter of the steps, and
// makes the last quarter only once that file is gone.
func calls(seed uint64, steps int, dirs []string, wait bool) {
	const marker = "/tmp/under-way"
	model := fsmodel.New(seed, dirs...)
	model.LinkOnlyFiles = true
	for step := range steps {
		if wait && step == steps/4 {
			must(0, os.WriteFile(marker, nil, 0o644))
		}
		for wait && step == steps*3/4 && unix.Access(marker, unix.F_OK) == nil {
			time.Sleep(50 * time.Millisecond)
		}
		must(0, model.Step())
	}
}

// look asks for each of the model's names before it lists a directory, which would refresh what the
// kernel has cached of them.
func look(path string) {
	if info, err := os.Lstat(path); err == nil && info.IsDir() {
		for _, name := range fsmodel.Names {
			look(path + "/" + name)
		}
	} else if err == nil && info.Mode().IsRegular() {
		fmt.Print(crc32.ChecksumIEEE(must(os.ReadFile(path))), " ")
	}
	target, _ := os.Readlink(path)
	fmt.Printf("%q %q %s\n", path, target, fsmodel.Look(path, "user.a"))
}

func watch(dir string) {
	const nameAt = unix.SizeofInotifyEvent
	fd := must(unix.InotifyInit())
	must(unix.InotifyAddWatch(fd, dir, unix.IN_CLOSE_WRITE))
	must(0, os.WriteFile("/tmp/watching", nil, 0o644))
	event := make([]byte, 4096)
	fmt.Println(unix.ByteSliceToString(event[nameAt:must(unix.Read(fd, event))]))
}
