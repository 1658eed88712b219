package qemu

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/sandbox/vmm"
)

// TestMain turns this program into a fake when it runs under QEMU's name.
func TestMain(m *testing.M) {
	switch args := os.Args[1:]; {
	case filepath.Base(os.Args[0]) != program:
		os.Exit(m.Run())
	case args[0] == "--version":
		fmt.Println("QEMU emulator version 11.1.0")
	case slices.Contains(args, "virtio-mmio,help"):
		fmt.Println("virtio-mmio options:\n  x-override-queue-size=<uint16> -  (default: 0)")
	default:
		fakeQEMU(args)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// fakeState is more than a pipe holds.
var fakeState = "QEVM\x00\x00\x00\x03\x07" + ignoreShared + strings.Repeat("device state ", 20_000)

// fakeQEMU has the two rules in which QEMU 11.1 differs from those that CI can
// install: it does not migrate through a regular file's descriptor, and it loads
// the queues of an earlier QEMU's guest only if it is told their size.
func fakeQEMU(args []string) {
	listener := must(net.ListenUnix("unix", &net.UnixAddr{Name: commandSocket}))
	var file *os.File
	var stalled bool
	migrate := func(incoming bool) error {
		defer file.Close()
		switch {
		case must(file.Stat()).Mode().IsRegular():
			return errors.New("fd: migration to a file is not supported")
		case !incoming:
			_, err := io.WriteString(file, fakeState)
			return err
		case !slices.Contains(args, "virtio-mmio.x-override-queue-size=1024"):
			return errors.New("vring.num 1024 exceeds allocated max 256")
		case string(must(io.ReadAll(file))) != fakeState:
			return errors.New("the state is damaged")
		}
		return nil
	}
	for {
		conn := must(listener.AcceptUnix())
		for {
			text, rights := make([]byte, 4096), make([]byte, 64)
			n, rightsLen, _, _, err := conn.ReadMsgUnix(text, rights)
			if err != nil {
				break
			}
			var request struct{ Execute string }
			must(0, json.Unmarshal(text[:n], &request))
			reply := object{"return": object{"status": "completed"}}
			switch request.Execute {
			case "query-status":
				if stalled {
					reply = object{"return": object{"status": "io-error"}}
				}
			case "xen-save-devices-state":
				stalled = true // as if a write had failed before, since this command leaves the status alone
			case "cont":
				stalled = false
			case "getfd":
				fds := must(unix.ParseUnixRights(&must(unix.ParseSocketControlMessage(rights[:rightsLen]))[0]))
				file = os.NewFile(uintptr(fds[0]), "devices")
			case "migrate", "migrate-incoming":
				if err := migrate(request.Execute != "migrate"); err != nil {
					reply = object{"error": object{"desc": err.Error()}}
				}
			}
			must(0, json.NewEncoder(conn).Encode(reply))
		}
		_ = conn.Close()
	}
}

func onFakeQEMU(t *testing.T) (context.Context, vmm.Driver, vmm.Shape) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	bin := t.TempDir()
	must(0, os.Symlink(must(os.Executable()), filepath.Join(bin, program)))
	t.Setenv("PATH", bin)
	return ctx, must(New(ctx, false, vmm.HostCPU)), vmm.Shape{MemoryMiB: 256, CPUs: 1, Streams: 1}
}

func TestAStalledVMStaysStoppedOnceItIsSaved(t *testing.T) {
	ctx, d, shape := onFakeQEMU(t)
	served := d.(vmm.ServedDriver).On(vmm.Served{Image: "image", Disk: "disk"}, vmm.Launch{})
	m := must(served.Boot(ctx, t.TempDir(), shape)).(*machine)
	defer m.Kill()
	must(0, m.Save(ctx))
	must(0, m.command(ctx, func(q *qmpConn) error {
		if must(0, m.continueIfStalled(q)); !must(isStalled(q)) {
			t.Error("it runs on while its memory is being read")
		}
		return nil
	}))
}

func TestSaveAndRestoreKeepToTheRulesOfQEMU11(t *testing.T) {
	ctx, d, shape := onFakeQEMU(t)
	dir, other := t.TempDir(), t.TempDir()
	booted := must(d.Boot(ctx, dir, shape))
	defer booted.Kill()
	if err := booted.Save(ctx); err != nil {
		t.Fatal(err)
	}
	must(0, os.Link(filepath.Join(dir, vmm.DevicesFile), filepath.Join(other, vmm.DevicesFile)))
	restored, err := d.Restore(ctx, other, shape, d.Platform())
	if err != nil {
		t.Fatal(err)
	}
	restored.Kill()
}

func FuzzFirmwareSize(f *testing.F) {
	f.Add([]byte("QEVM"), uint64(64<<10), 8)
	f.Add([]byte("QEVM"), uint64(128<<10), 7)
	f.Add([]byte{}, uint64(1<<63), 8)
	f.Fuzz(func(t *testing.T, before []byte, size uint64, sizeBytes int) {
		if got := firmwareSize(before); got < 0 || got > maxFirmware {
			t.Errorf("got %d from %q", got, before)
		}
		if strings.Contains(string(before), "pc.bios") || sizeBytes < 0 || sizeBytes > 8 {
			return
		}
		var want int64
		if sizeBytes == 8 && size <= maxFirmware {
			want = int64(size)
		}
		state := slices.Concat(before, []byte("\x07pc.bios"), binary.BigEndian.AppendUint64(nil, size)[:sizeBytes])
		if got := firmwareSize(state); got != want {
			t.Errorf("got %d, want %d", got, want)
		}
	})
}
