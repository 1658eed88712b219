package main

import (
	"fmt"
	"os"
	"strings"
	"syscall"
)

// identity returns a file's device and inode number.
func identity(name string) [2]uint64 {
	var st syscall.Stat_t
	check(syscall.Lstat(name, &st))
	return [2]uint64{st.Dev, st.Ino}
}

// imageFiles changes the files that TestAnOrdinaryMachine's image has in the working directory.
func imageFiles() {
	before := map[string][2]uint64{"dir": identity("dir"), "dir/file": identity("dir/file"), "one": identity("one")}
	expect("the device of a file", identity("one")[0], identity("/")[0])

	// What is taken before the first write to a file holds after it.
	for _, names := range [][2]string{{"dir/file", "dir/file"}, {"one", "two"}} {
		early := must(os.Open(names[0]))
		check(syscall.Flock(int(early.Fd()), syscall.LOCK_EX))
		watch := must(syscall.InotifyInit1(syscall.IN_NONBLOCK))
		must(syscall.InotifyAddWatch(watch, names[0], syscall.IN_MODIFY))
		late := open(names[1])
		must(late.WriteString("new"))
		text := make([]byte, 3)
		must(early.Read(text))
		expect("an earlier descriptor reads", string(text), "new")
		expect("a second lock", syscall.Flock(int(late.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), error(syscall.EWOULDBLOCK))
		must(syscall.Read(watch, make([]byte, 256)))
		check(early.Close())
	}
	value := make([]byte, 16)
	expect("an attribute", string(value[:must(syscall.Getxattr("dir/file", "user.note", value))]), "kept")

	check(syscall.Rename("dir", "renamed"))
	check(syscall.Rename("renamed", "/tmp/moved"))
	check(syscall.Rename(strings.Repeat("deep/", 60)+"end", "/tmp/end"))
	check(syscall.Link("one", "three"))
	check(syscall.Unlink("two"))
	for old, name := range map[string]string{"dir": "/tmp/moved", "dir/file": "/tmp/moved/file", "one": "three"} {
		expect("the identity of "+name, identity(name), before[old])
	}
}

// manyFiles holds more files and watchers than a small guest allows by default.
func manyFiles() {
	for i := range 30000 {
		if _, err := syscall.Open("/dev/null", syscall.O_RDONLY, 0); err != nil {
			panic(fmt.Sprint("file ", i, ": ", err))
		}
	}
	for range 200 {
		must(syscall.InotifyInit())
	}
}
