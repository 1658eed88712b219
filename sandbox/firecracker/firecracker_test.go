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

	"wsfs/sandbox/vmm"
)

var shape = vmm.Shape{MemoryMiB: 256, CPUs: 2, Streams: 72}

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// installFakes returns a function that gives the path of a program of any release.
func installFakes(t *testing.T) func(program, version string) string {
	fake := filepath.Join(t.TempDir(), "fake")
	must(0, os.WriteFile(fake, must(os.ReadFile(must(os.Executable()))), 0o755))
	return func(program, version string) string {
		path := filepath.Join(t.TempDir(), program+"-v"+version)
		return must(path, os.Link(fake, path))
	}
}

// fakeOptions names one release to boot with, and older ones.
func fakeOptions(fakes func(program, version string) string, jailed bool, version string, older ...string) Options {
	opts := Options{Path: fakes("firecracker", version)}
	if jailed {
		opts.Jailer, opts.UID, opts.GID = fakes("jailer", version), 61234, 61234
	}
	for _, version := range older {
		opts.Older = append(opts.Older, fakes("firecracker", version))
		if jailed { // in the other order
			opts.OlderJailers = append([]string{fakes("jailer", version)}, opts.OlderJailers...)
		}
	}
	return opts
}

func fakeDriver(t *testing.T, jailed bool, cpuModel string) vmm.Driver {
	return must(New(deadline(t), fakeOptions(installFakes(t), jailed, "1.16.1"), cpuModel))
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
			d, dir := fakeDriver(t, jailed, vmm.BaselineV2), vmDir(t, vmm.ModulesFile)
			first := boot(t, d, dir)
			conn := tell(t, first, "", "a")
			must(0, first.Save(deadline(t)))
			if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
				t.Errorf("a connection after the snapshot: %v", err)
			}
			var config map[string]object
			must(0, json.Unmarshal(must(os.ReadFile(filepath.Join(dir, vmm.DevicesFile))), &config))
			got := fmt.Sprint(config["/machine-config"], config["/drives/image"]["is_read_only"], config["/drives/disk"]["is_read_only"],
				config["/drives/modules"]["is_read_only"], len(config["/cpu-config"]))
			if want := "map[mem_size_mib:256 vcpu_count:2] true false true 1"; got != want {
				t.Errorf("the VM is %s, want %s", got, want)
			}
			if cache := config["/drives/disk"]["cache_type"]; cache != "Writeback" {
				t.Errorf("the root disk's cache is %v, which ignores the guest's flushes", cache)
			}

			// Each copy saves over a file that all of them share.
			for _, word := range []string{"b", "c"} {
				other := vmDir(t, vmm.ModulesFile)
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

func TestAVMMovesBetweenServedAndWholeFiles(t *testing.T) {
	fakes, mount := installFakes(t), t.TempDir()
	old := must(New(deadline(t), fakeOptions(fakes, false, "1.16.1"), vmm.HostCPU))
	upgraded := must(New(deadline(t), fakeOptions(fakes, false, "1.17.0", "1.16.1"), vmm.HostCPU))
	root := must(os.Open(mount))
	defer root.Close()
	// Each run has other names for its files.
	serve := func(d vmm.Driver, run, memory string) (vmm.Driver, string) {
		names, dir := vmm.Served{Image: "image-" + run, Disk: "disk-" + run, Modules: "modules-" + run, Memory: memory}, vmDir(t, vmm.ModulesFile)
		for name, whole := range map[string]string{names.Image: vmm.ImageFile, names.Disk: vmm.DiskFile, names.Modules: vmm.ModulesFile} {
			must(0, os.Rename(filepath.Join(dir, whole), filepath.Join(mount, name)))
		}
		return d.(vmm.ServedDriver).On(names, vmm.Launch{Mount: root}), dir
	}
	move := func(name, from, to string) { must(0, os.Rename(filepath.Join(from, name), filepath.Join(to, name))) }

	d, first := serve(old, "1", "")
	m := boot(t, d, first)
	tell(t, m, "", "a")
	must(0, m.Save(deadline(t)))
	if got := string(must(os.ReadFile(m.(vmm.MemoryWriter).MemoryFile()))); got != "a" {
		t.Fatalf("a VM that has booted wrote the memory %q", got)
	}

	d, second := serve(upgraded, "2", vmm.MemoryFile)
	move(vmm.MemoryFile, first, mount)
	move(vmm.DevicesFile, first, second)
	restored := must(d.Restore(deadline(t), second, shape, old.Platform()))
	t.Cleanup(restored.Kill)
	must(0, os.Remove(filepath.Join(second, vmm.DevicesFile)))
	m = must(upgraded.Adopt(deadline(t), must(vmm.FindProcess(second))))
	must(0, os.WriteFile(filepath.Join(second, faultDiskFull), nil, 0o600))
	wantError(t, m.Save(deadline(t)), "no space left")
	must(0, errors.Join(m.Continue(deadline(t)), os.Remove(filepath.Join(second, faultDiskFull)), m.Save(deadline(t)), m.Continue(deadline(t))))
	tell(t, m, "a", "b")
	for _, name := range []string{vmm.MemoryFile, vmm.ImageFile, vmm.DiskFile, vmm.ModulesFile} {
		if _, err := os.Lstat(filepath.Join(second, name)); err == nil || m.(vmm.MemoryWriter).MemoryFile() != "" {
			t.Errorf("a VM on served memory has the file %s, or says that it writes its memory", name)
		}
	}

	m.Kill()
	restored.Kill()
	// The two share what the monitor has printed.
	if console := m.Console() + restored.Console(); strings.Contains(console, "memory backing") || !strings.Contains(console, "no space left") {
		t.Errorf("the console has %q", console)
	}

	third := vmDir(t, vmm.ModulesFile)
	move(vmm.MemoryFile, mount, third)
	move(vmm.DevicesFile, second, third)
	m = must(old.Restore(deadline(t), third, shape, old.Platform()))
	t.Cleanup(m.Kill)
	tell(t, m, "a", "c")
}

func TestAnOlderFirecrackerRestoresWhatItSaved(t *testing.T) {
	fakes, jailed := installFakes(t), os.Geteuid() == 0
	driver := func(version string, older ...string) vmm.Driver {
		return must(New(deadline(t), fakeOptions(fakes, jailed, version, older...), vmm.HostCPU))
	}
	old, dir := driver("1.16.1"), vmDir(t)
	m := boot(t, old, dir)
	tell(t, m, "", "a")
	must(0, m.Save(deadline(t)))
	m.Kill()
	saved := old.Platform()
	wantError(t, driver("1.18.0", "1.17.0").CanRestore(saved), "--older-firecracker")

	// What a restored VM records at its next pause must lead to the same Firecracker.
	upgraded, remembered := driver("1.18.0", "1.17.0", "1.16.1"), "a"
	for range 2 {
		restored, err := upgraded.Restore(deadline(t), dir, shape, saved)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(restored.Kill)
		m := must(upgraded.Adopt(deadline(t), must(vmm.FindProcess(dir))))
		tell(t, m, remembered, "b")
		must(0, m.Save(deadline(t)))
		m.Kill()
		saved, remembered = upgraded.Restored(saved), remembered+"b"
	}
	if saved != old.Platform() || upgraded.Platform().Version != "1.18.0" {
		t.Errorf("the VM is recorded as %+v, and new ones as %+v", saved, upgraded.Platform())
	}
	saved.Version, saved.Format = "1.16.0", "10.0.0"
	if got := upgraded.Restored(saved); got != old.Platform() {
		t.Errorf("a VM of an earlier minor format is recorded as %+v", got)
	}

	if jailed {
		opts := fakeOptions(fakes, true, "1.18.0", "1.17.0", "1.16.1")
		opts.OlderJailers = opts.OlderJailers[1:]
		_, err := New(deadline(t), opts, vmm.HostCPU)
		wantError(t, err, "the jailer is version 1.17.0 and Firecracker is 1.16.1")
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
	_, err = d.Boot(deadline(t), vmDir(t, faultUpgraded), shape)
	wantError(t, err, "is now version 1.17.0")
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
