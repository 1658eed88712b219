// Command snapd-guest is the init process and agent inside a sandbox's VM.
// snapd puts it into the initramfs, where there is no C library, so nothing
// that it imports may use cgo.
package main

import (
	"fmt"
	"os"

	"wsfs/internal/guestagent"
	"wsfs/internal/guestproto"
	"wsfs/internal/version"
)

func main() {
	var err error
	switch {
	case os.Getpid() == 1:
		err = guestagent.Init()
	case os.Args[0] == guestagent.RelayName:
		err = guestagent.Relay()
	case os.Args[0] == guestagent.FileWorkerName:
		if err = guestagent.FileWorker(); err == nil {
			return
		}
	default:
		info := version.Of("snapd-guest", map[string]int{"guest_protocol": guestproto.Version})
		if asked, err := info.Print(os.Stdout, os.Args[1:]); asked && err == nil {
			return
		}
		fmt.Fprintln(os.Stderr, "snapd-guest runs only inside a sandbox's VM; keep it beside snapd, which puts it there")
		os.Exit(2)
	}
	fmt.Fprintln(os.Stderr, "snapd-guest:", err)
	os.Exit(1)
}
