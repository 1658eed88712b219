package boot

import (
	"bytes"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
)

// FindAgent returns the path of snapd-guest, which is installed beside the
// running program.
func FindAgent() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	path := filepath.Join(filepath.Dir(self), "snapd-guest")
	if err := checkStatic(path); err != nil {
		return "", fmt.Errorf("%w; build snapd-guest into the directory of snapd, as `go install ./cmd/...` does", err)
	}
	return path, nil
}

// checkStatic refuses a dynamically linked program, because the initramfs has no C library.
func checkStatic(path string) error {
	program, err := elf.Open(path)
	if err != nil {
		return err
	}
	defer program.Close()
	for _, segment := range program.Progs {
		if segment.Type == elf.PT_INTERP {
			return fmt.Errorf("%s is not statically linked", path)
		}
	}
	return nil
}

// WriteInitramfs writes an initramfs with the agent as init and the kernel's modules, including
// those for vsock if requested. It is not compressed, because decompressing is slow in an emulated
// guest.
func (k *Kernel) WriteInitramfs(path, agent string, vsock bool) error {
	modules := slices.Concat(k.Modules, k.Tun)
	if vsock {
		modules = append(modules, k.Vsock...)
	}
	var archive cpioWriter
	archive.add("dev", syscall.S_IFDIR|0o755, [2]int{}, nil)
	archive.add("dev/console", syscall.S_IFCHR|0o600, [2]int{5, 1}, nil)
	archive.add("modules", syscall.S_IFDIR|0o755, [2]int{}, nil)
	if err := archive.addFile("init", agent); err != nil {
		return err
	}
	for i, name := range modules {
		if err := archive.addFile(fmt.Sprintf("modules/%02d-%s", i, name), filepath.Join(k.dir, name)); err != nil {
			return err
		}
	}
	archive.add("TRAILER!!!", 0, [2]int{}, nil)
	return os.WriteFile(path, archive.buf.Bytes(), 0o600)
}

// cpioWriter builds an archive in the "newc" format, owned by root.
type cpioWriter struct {
	buf     bytes.Buffer
	entries int
}

func (w *cpioWriter) addFile(name, source string) error {
	data, err := os.ReadFile(source)
	if err == nil {
		w.add(name, syscall.S_IFREG|0o755, [2]int{}, data)
	}
	return err
}

func (w *cpioWriter) add(name string, mode int, device [2]int, data []byte) {
	w.entries++
	w.buf.WriteString("070701")
	// The fields are: inode, mode, uid, gid, links, mtime, size, major and minor of the containing
	// device, major and minor of the device node, name size, checksum.
	for _, field := range []int{w.entries, mode, 0, 0, 1, 0, len(data), 0, 0, device[0], device[1], len(name) + 1, 0} {
		fmt.Fprintf(&w.buf, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		w.buf.Write(part)
		w.buf.Write(make([]byte, -w.buf.Len()&3))
	}
}
