// Command snapd-guest is the init process and agent inside a sandbox's VM.
// snapd puts it into the initramfs, where there is no C library, so nothing
// that it imports may use cgo. On the host, snapd runs it for the small jobs
// of package holder.
package main

import (
	"fmt"
	"os"

	"wsfs/internal/base/version"
	"wsfs/internal/fuse/holder"
	"wsfs/internal/guest/agent"
	"wsfs/internal/guest/agent/fileworker"
	"wsfs/internal/guest/agent/sftpserver"
	"wsfs/internal/guest/proto"
)

func main() {
	holder.Main()
	var err error
	switch {
	case os.Getpid() == 1:
		err = agent.Init()
	case os.Args[0] == agent.RelayName:
		err = agent.Relay()
	case os.Args[0] == agent.ModprobeName:
		if err = agent.Modprobe(os.Args[1:]); err == nil {
			return
		}
	case os.Args[0] == fileworker.Name:
		if err = fileworker.Main(); err == nil {
			return
		}
	case os.Args[0] == proto.SFTPServer:
		if err = sftpserver.Serve(os.Stdin, os.Stdout); err == nil {
			return
		}
	default:
		info := version.Of("snapd-guest", map[string]int{"guest_protocol": proto.Version})
		if asked, err := info.Print(os.Stdout, os.Args[1:]); asked && err == nil {
			return
		}
		fmt.Fprintln(os.Stderr, "snapd-guest runs only inside a sandbox's VM; keep it beside snapd, which puts it there")
		os.Exit(2)
	}
	fmt.Fprintln(os.Stderr, "snapd-guest:", err)
	os.Exit(1)
}
