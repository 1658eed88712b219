package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

// terminalBacklog is more than the kernel buffers of a terminal's output.
const terminalBacklog = 256 << 10

// withFD runs do on a file's descriptor. Unlike Fd, it leaves deadlines working.
func withFD(file *os.File, do func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	return cmp.Or(raw.Control(func(fd uintptr) { err = do(int(fd)) }), err)
}

func (io *stdio) openTerminal(size proto.TerminalSize, user account) error {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	io.input, io.output = master, []*os.File{master}
	var number int
	err = withFD(master, func(fd int) (err error) {
		number, err = unix.IoctlGetInt(fd, unix.TIOCGPTN)
		return errors.Join(err, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0), eraseWholeCharacters(fd))
	})
	if err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	if io.terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0); err != nil {
		return err
	}
	return errors.Join(io.terminal.Chown(int(user.Uid), -1), setSize(master, size))
}

func eraseWholeCharacters(fd int) error {
	modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return err
	}
	modes.Iflag |= unix.IUTF8
	return unix.IoctlSetTermios(fd, unix.TCSETS, modes)
}

func setSize(master *os.File, size proto.TerminalSize) error {
	return withFD(master, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Cols})
	})
}

func (j *job) resize(size proto.TerminalSize) error {
	if j.terminal == nil {
		return proto.Errorf(proto.CodeNoTerminal, "job %s has no terminal; start it with one", j.id)
	}
	_ = setSize(j.stdin, size) // fails only once the job has ended
	return nil
}

// drainTerminal passes a terminal's buffered output to keep. Unlike a pipe, a terminal has no ioctl
// that counts all of it, but a non-blocking read first flushes what is pending.
func drainTerminal(master *os.File, buf []byte, keep func([]byte)) {
	for left := terminalBacklog; left > 0; {
		var n int
		err := withFD(master, func(fd int) (err error) {
			n, err = unix.Read(fd, buf)
			return err
		})
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || n <= 0 {
			return
		}
		keep(buf[:n])
		left -= n
	}
}
