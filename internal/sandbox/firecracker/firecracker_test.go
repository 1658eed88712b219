package firecracker

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/internal/vmm"
)

var shape = vmm.Shape{MemoryMiB: 256, CPUs: 2, Streams: 72}

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func fakeDriver(t *testing.T, jailed bool, cpuModel string) vmm.Driver {
	bin, program := t.TempDir(), must(os.ReadFile(must(os.Executable())))
	opts := Options{Path: filepath.Join(bin, "firecracker")}
	must(0, os.WriteFile(opts.Path, program, 0o755))
	if jailed {
		opts.Jailer, opts.UID, opts.GID = filepath.Join(bin, "jailer"), 61234, 61234
		must(0, os.Link(opts.Path, opts.Jailer))
	}
	return must(New(deadline(t), opts, cpuModel))
}

// vmDir is too long for a socket's address, and holds an earlier run's sockets.
func vmDir(t *testing.T, more ...string) string {
	dir := filepath.Join(t.TempDir(), strings.Repeat("long", 30))
	must(0, os.Mkdir(dir, 0o700))
	for _, name := range append(more, vmm.KernelFile, vmm.InitrdFile, vmm.ImageFile, vmm.DiskFile, apiSocket, vsockSocket) {
		must(0, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	}
	return dir
}

func boot(t *testing.T, d vmm.Driver, dir string) vmm.Machine {
	m := must(d.Boot(deadline(t), dir, shape))
	t.Cleanup(m.Kill)
	return m
}

// tell checks what the fake guest remembers, and adds a word.
func tell(t *testing.T, m vmm.Machine, remembered, word string) net.Conn {
	t.Helper()
	conn := must(m.Dial(deadline(t), 71))
	t.Cleanup(func() { _ = conn.Close() })
	must(0, conn.SetDeadline(time.Now().Add(time.Minute)))
	lines := bufio.NewReader(conn)
	if got, want := must(lines.ReadString('\n')), "583:"+remembered+"\n"; got != want {
		t.Fatalf("the guest says %q, want %q", got, want)
	}
	must(fmt.Fprintln(conn, word))
	must(lines.ReadString('\n'))
	return conn
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want an error with %q", err, part)
	}
}

func TestASavedVMRunsOnAndInCopies(t *testing.T) {
	for _, jailed := range []bool{false, true} {
		t.Run(fmt.Sprint("jailed=", jailed), func(t *testing.T) {
			if jailed && os.Geteuid() != 0 {
				t.Skip("a jail needs root")
			}
			d, dir := fakeDriver(t, jailed, vmm.BaselineV2), vmDir(t)
			first := boot(t, d, dir)
			conn := tell(t, first, "", "a")
			must(0, first.Save(deadline(t)))
			if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
				t.Errorf("a connection after the snapshot: %v", err)
			}
			var config map[string]object
			must(0, json.Unmarshal(must(os.ReadFile(filepath.Join(dir, vmm.DevicesFile))), &config))
			got := fmt.Sprint(config["/machine-config"], config["/drives/image"]["is_read_only"], config["/drives/disk"]["is_read_only"], len(config["/cpu-config"]))
			if want := "map[mem_size_mib:256 vcpu_count:2] true false 1"; got != want {
				t.Errorf("the VM is %s, want %s", got, want)
			}

			// Each copy saves over a file that all of them share.
			for _, word := range []string{"b", "c"} {
				other := vmDir(t)
				for _, name := range []string{vmm.MemoryFile, vmm.DevicesFile} {
					must(0, os.Link(filepath.Join(dir, name), filepath.Join(other, name)))
				}
				m := must(d.Restore(deadline(t), other, shape, d.Platform()))
				t.Cleanup(m.Kill)
				tell(t, m, "a", word)
				must(0, m.Save(deadline(t)))
				if got := string(must(os.ReadFile(filepath.Join(other, vmm.MemoryFile)))); got != "a"+word {
					t.Errorf("the copy's memory is %q", got)
				}
			}
			must(0, errors.Join(first.Continue(deadline(t)), first.Continue(deadline(t))))
			tell(t, first, "a", "d")
		})
	}
}

func TestAVMStillHearsAfterAFailedSave(t *testing.T) {
	dir := vmDir(t, faultSlowPause, faultDiskFull)
	m := boot(t, fakeDriver(t, false, vmm.HostCPU), dir)
	ctx, giveUp := context.WithCancel(deadline(t))
	go func() {
		for exists(filepath.Join(dir, faultSlowPause)) && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		giveUp()
	}()
	wantError(t, m.Save(ctx), "canceled")
	must(0, m.Continue(deadline(t)))
	tell(t, m, "", "a")
	wantError(t, m.Save(deadline(t)), "no space left")
	must(0, m.Continue(deadline(t)))
	tell(t, m, "a", "b")
	if left := must(filepath.Glob(dir + "/memory*")); len(left) > 0 {
		t.Errorf("%q is left", left)
	}
}

func TestAVMIsAdoptedRunningOrSaved(t *testing.T) {
	d, dir := fakeDriver(t, os.Geteuid() == 0, vmm.HostCPU), vmDir(t)
	adopt := func() vmm.Machine { return must(d.Adopt(deadline(t), must(vmm.FindProcess(dir)))) }
	tell(t, boot(t, d, dir), "", "a")
	m := adopt()
	tell(t, m, "a", "b")
	must(0, m.Save(deadline(t)))
	m = adopt()
	tell(t, m, "ab", "c")
	m.Kill()
	if _, err := vmm.FindProcess(dir); !errors.Is(err, vmm.ErrNoMonitor) {
		t.Fatal(err)
	}
}

func TestRefusals(t *testing.T) {
	d := fakeDriver(t, false, vmm.HostCPU)
	_, err := d.Boot(deadline(t), vmDir(t, faultNoSeccomp), shape)
	wantError(t, err, "without seccomp")
	_, err = d.Boot(deadline(t), vmDir(t), vmm.Shape{MemoryMiB: 256, CPUs: 33})
	wantError(t, err, "at most 32")
	_, err = d.Restore(deadline(t), vmDir(t, vmm.MemoryFile, vmm.DevicesFile), shape, d.Platform())
	wantError(t, err, `refused: "the snapshot is damaged"`)

	for format, fits := range map[string]bool{"10.0.0": true, "10.1.7": true, "10.2.0": false, "9.0.0": false, "11.0.0": false, "": false} {
		saved := d.Platform()
		saved.Format = format
		if err := d.CanRestore(saved); !fits {
			wantError(t, err, "snapshot format "+format)
		} else if err != nil {
			t.Error(err)
		}
	}
	wantError(t, d.CanRestore(vmm.Platform{Driver: "qemu"}), `driver "qemu"`)
}

// FuzzConnectPort checks that the handshake takes one line, and none of the guest's bytes.
func FuzzConnectPort(f *testing.F) {
	f.Add("OK 1073741824\nguest")
	f.Add("NO\nOK 1\n")
	f.Add("OK " + strings.Repeat("9", 100))
	f.Fuzz(func(t *testing.T, answer string) {
		said := strings.NewReader(answer)
		err := connectPort(t.Context(), cannedConn{said: said}, 1, time.Second)
		line, rest, whole := strings.Cut(answer, "\n")
		if good := whole && len(line) < 32 && strings.HasPrefix(line, "OK "); good != (err == nil) || good && said.Len() != len(rest) {
			t.Errorf("got %v, with %d bytes left", err, said.Len())
		}
	})
}

type cannedConn struct {
	net.Conn
	said io.Reader
}

func (c cannedConn) Read(b []byte) (int, error) { return c.said.Read(b) }
func (cannedConn) Write(b []byte) (int, error)  { return len(b), nil }
func (cannedConn) SetDeadline(time.Time) error  { return nil }
