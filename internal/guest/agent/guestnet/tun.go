package guestnet

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	tunName = "snap0"

	// tunMTU is large because each packet costs the agent two system calls.
	tunMTU = 65000
)

// openTun creates the TUN device for the default route. The device exists until the file is closed.
func openTun() (tun *os.File, index uint32, err error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, 0, fmt.Errorf("open /dev/net/tun: %w; egress needs a guest kernel with the tun driver", err)
	}
	request, err := unix.NewIfreq(tunName)
	if err == nil {
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err == nil {
		err = bringUpTun(request)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, 0, fmt.Errorf("make the device %s: %w", tunName, err)
	}
	return os.NewFile(uintptr(fd), tunName), request.Uint32(), nil
}

// bringUpTun brings the device up, and leaves its index in request.
func bringUpTun(request *unix.Ifreq) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request.SetUint32(tunMTU)
	err = unix.IoctlIfreq(fd, unix.SIOCSIFMTU, request)
	request.SetUint16(unix.IFF_UP)
	return cmp.Or(err, unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request), unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request))
}

// routeAll gives a device an address, and the default route of that family.
func routeAll(index uint32, addr netip.Addr) error {
	family, device := byte(unix.AF_INET), binary.NativeEndian.AppendUint32(nil, index)
	if addr.Is6() {
		family = unix.AF_INET6
	}
	err := netlinkAdd(unix.RTM_NEWADDR,
		append([]byte{family, byte(addr.BitLen()), unix.IFA_F_NODAD, unix.RT_SCOPE_UNIVERSE}, device...), unix.IFA_LOCAL, addr.AsSlice())
	if err == nil {
		err = netlinkAdd(unix.RTM_NEWROUTE,
			[]byte{family, 0, 0, 0, unix.RT_TABLE_MAIN, unix.RTPROT_BOOT, unix.RT_SCOPE_LINK, unix.RTN_UNICAST, 0, 0, 0, 0}, unix.RTA_OIF, device)
	}
	return os.NewSyscallError("route to "+tunName, err)
}

// netlinkAdd sends a request with one attribute, whose size is a multiple of four.
func netlinkAdd(kind uint16, head []byte, attribute uint16, value []byte) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	ne := binary.NativeEndian
	body := slices.Concat(head, ne.AppendUint16(ne.AppendUint16(nil, uint16(unix.SizeofRtAttr+len(value))), attribute), value)
	header := make([]byte, unix.SizeofNlMsghdr)
	ne.PutUint32(header, uint32(len(header)+len(body)))
	ne.PutUint16(header[4:], kind)
	ne.PutUint16(header[6:], unix.NLM_F_REQUEST|unix.NLM_F_ACK|unix.NLM_F_CREATE|unix.NLM_F_REPLACE)
	if _, err := unix.Write(fd, slices.Concat(header, body)); err != nil {
		return err
	}
	var answer [256]byte
	if _, err := unix.Read(fd, answer[:]); err != nil {
		return err
	}
	if code := int32(ne.Uint32(answer[unix.SizeofNlMsghdr:])); code != 0 {
		return unix.Errno(-code)
	}
	return nil
}
