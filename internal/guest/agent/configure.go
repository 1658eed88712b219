package agent

import (
	"encoding/binary"
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

func configure(c proto.Configure) error {
	now := unix.NsecToTimespec(c.Now.UnixNano())
	return errors.Join(
		os.NewSyscallError("set the clock", unix.ClockSettime(unix.CLOCK_REALTIME, &now)),
		setHostname(c.Hostname),
		os.NewSyscallError("reseed", reseed(c.Entropy)),
	)
}

// reseed mixes entropy into the kernel's random generator and reseeds it immediately, so that two
// VMs restored from one saved state do not draw the same numbers.
func reseed(entropy []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy)))
	info = binary.NativeEndian.AppendUint32(info, uint32(len(entropy)))
	info = append(info, entropy...)
	if err := ioctl(random, unix.RNDADDENTROPY, unsafe.Pointer(&info[0])); err != nil {
		return err
	}
	return ioctl(random, unix.RNDRESEEDCRNG, nil)
}

func ioctl(f *os.File, request uintptr, arg unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(arg)); errno != 0 {
		return errno
	}
	return nil
}
