package agent

import (
	"errors"
	"log"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// setNameserver replaces the image's /etc/resolv.conf, even if that is a dangling symlink.
func setNameserver(addr netip.Addr) error {
	const path = "/etc/resolv.conf"
	text := "nameserver " + addr.String() + "\n"
	if disk, err := checkDisk(); err == nil && disk != (proto.Health{}) {
		// The disk is full or read-only, but the sandbox must still start. Mount a file in memory
		// over the old one.
		const inMemory = "/dev/.resolv.conf"
		if err := errors.Join(os.WriteFile(inMemory, []byte(text), 0o644), unix.Mount(inMemory, path, "", unix.MS_BIND, "")); err != nil {
			log.Printf("the root disk has no room for %s, so names cannot be looked up: %v", path, err)
		}
		return nil
	}
	if err := errors.Join(os.MkdirAll("/etc", 0o755), os.RemoveAll(path)); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(text), 0o644)
}
