package main

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// stealPort returns the serial port that a process has open, as root can.
func stealPort(pid string) *os.File {
	process := must(unix.PidfdOpen(must(strconv.Atoi(pid)), 0))
	for _, link := range must(filepath.Glob("/proc/" + pid + "/fd/*")) {
		if target, _ := os.Readlink(link); strings.Contains(target, "/vport") {
			return os.NewFile(uintptr(must(unix.PidfdGetfd(process, must(strconv.Atoi(filepath.Base(link))), 0))), target)
		}
	}
	panic("process " + pid + " has no serial port")
}

// garbage writes noise for ever.
func garbage(port *os.File) {
	noise := make([]byte, 64<<10)
	must(rand.NewChaCha8([32]byte{}).Read(noise))
	for {
		must(port.Write(noise))
	}
}

// falseRelay takes the place of a mount's relay, and sends the host requests that
// are well framed and otherwise random.
func falseRelay(pid string) {
	port := stealPort(pid)
	check(unix.Kill(must(strconv.Atoi(pid)), unix.SIGSTOP))
	must(port.Write(proto.Hello{}.Append(nil))) // asks for a new session
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	var dec proto.Decoder
	var tag uint64
	for answered, unique := 0, uint64(1<<40); answered < 1000; unique++ {
		frame, ok, _ := dec.Next()
		switch {
		case !ok:
			n, err := port.Read(dec.Space())
			if dec.Filled(n); err != nil {
				time.Sleep(5 * time.Millisecond) // the host is away
			}
			continue
		case frame.Hello != nil:
			tag = frame.Hello.Tag
			must(port.Write(proto.Hello{Tag: tag, Version: proto.Version}.Append(nil)))
		default:
			answered++
		}
		request := make([]byte, 40+random.IntN(200))
		must(source.Read(request))
		opcode := random.Uint32N(56)
		if !fusemsg.Opcode(opcode).WantsReply() {
			opcode = 1 // these get no answer to go on from
		}
		binary.LittleEndian.PutUint32(request, uint32(len(request)))
		binary.LittleEndian.PutUint32(request[4:], opcode)
		binary.LittleEndian.PutUint64(request[8:], unique)
		binary.LittleEndian.PutUint64(request[16:], random.Uint64N(3)) // the node
		must(port.Write(proto.AppendFrame(nil, tag, 0, request)))
	}
	fmt.Println("answered")
	check(unix.Kill(must(strconv.Atoi(pid)), unix.SIGKILL))
}
