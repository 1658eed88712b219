// Command watchfiles prints the inotify events of some directories. With each that ends a write, it
// prints what the file then holds.
package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"path"
	"syscall"
)

var names = map[uint32]string{
	syscall.IN_MODIFY: "modify", syscall.IN_CLOSE_WRITE: "close", syscall.IN_CREATE: "create",
	syscall.IN_DELETE: "delete", syscall.IN_MOVED_FROM: "from", syscall.IN_MOVED_TO: "to",
}

func main() {
	fd, err := syscall.InotifyInit()
	dirs := map[uint32]string{}
	for _, dir := range os.Args[1:] {
		var id int
		if err == nil {
			id, err = syscall.InotifyAddWatch(fd, dir, syscall.IN_ALL_EVENTS)
		}
		dirs[uint32(id)] = dir
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("watching")
	for buf := make([]byte, 64<<10); ; {
		n, err := syscall.Read(fd, buf)
		if err != nil {
			log.Fatal(err)
		}
		for rest := buf[:n]; len(rest) > 0; {
			word := func(i int) uint32 { return binary.NativeEndian.Uint32(rest[4*i:]) }
			end := syscall.SizeofInotifyEvent + word(3)
			at := path.Join(dirs[word(0)], string(bytes.TrimRight(rest[syscall.SizeofInotifyEvent:end], "\x00")))
			if name := names[word(1)&^syscall.IN_ISDIR]; name == "close" {
				content, _ := os.ReadFile(at)
				fmt.Printf("close %s %s\n", at, bytes.TrimSpace(content))
			} else if name != "" {
				fmt.Println(name, at)
			}
			rest = rest[end:]
		}
	}
}
