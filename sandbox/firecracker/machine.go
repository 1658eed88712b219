package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	ops "github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"wsfs/sandbox/vmm"
)

const (
	apiSocket   = "api.sock"
	vsockSocket = "vsock.sock"

	// newSuffix marks the files of a snapshot in progress. They must be new files, because the VM
	// may have the old memory file mapped, and may share it with other VMs.
	newSuffix = ".new"
)

type machine struct {
	*vmm.Process
	home    home
	api     *api
	streams streams

	// Only Save and Continue use these, and they never run concurrently.
	stopped bool // it may have been paused
	reset   bool // it is paused, and a snapshot has since queued a vsock reset for the guest
}

// start runs Firecracker with the disks and the named files, and waits until its API answers.
func (d *driver) start(ctx context.Context, dir string, files ...string) (*machine, error) {
	home, err := makeHome(d.opts, dir)
	if err != nil {
		return nil, err
	}
	if d.served.HasModules(dir) {
		files = append(files, vmm.ModulesFile)
	}
	for _, name := range append(files, vmm.ImageFile, vmm.DiskFile) {
		if err := home.share(name, name == vmm.DiskFile); err != nil {
			return nil, fmt.Errorf("fill the jail: %w", err)
		}
	}
	m := &machine{home: home}
	if m.Process, err = home.start(d.launch); err != nil {
		return nil, fmt.Errorf("start Firecracker: %w", err)
	}
	m.connectAPI()
	var version string
	err = m.Poll(ctx, func() (bool, error) {
		// An answer also shows that the API thread has installed its seccomp filter.
		info, err := m.api.DescribeInstance(ops.NewDescribeInstanceParamsWithContext(ctx))
		if err == nil && info.Payload.VmmVersion != nil {
			version = vmm.FindVersion([]byte(*info.Payload.VmmVersion))
		}
		return err == nil, nil
	})
	if err == nil && version != d.platform.Version {
		// Its VM would be recorded with the wrong snapshot format, and never resume.
		err = fmt.Errorf("%s is now version %s, and was %s when this daemon started; restart the daemon", d.opts.Path, version, d.platform.Version)
	}
	if err == nil && !hasOwnFilter(m.PID()) {
		err = fmt.Errorf("%s was built without seccomp filters, as debug and glibc builds are; use a release's", d.opts.Path)
	}
	if err != nil {
		return nil, m.Abandon(fmt.Errorf("start Firecracker: %w", err))
	}
	return m, nil
}

func (m *machine) connectAPI() {
	m.api = newAPI(func(ctx context.Context) (net.Conn, error) { return m.dialSocket(ctx, apiSocket) })
}

func (d *driver) Adopt(ctx context.Context, monitor vmm.Monitor) (vmm.Machine, error) {
	process := monitor.(*vmm.Process)
	m := &machine{Process: process, home: findHome(d.opts, process.Dir())}
	m.connectAPI()
	info, err := m.api.DescribeInstance(ops.NewDescribeInstanceParamsWithContext(ctx))
	if err != nil {
		return nil, err
	}
	m.stopped = info.Payload.State != nil && *info.Payload.State == models.InstanceInfoStatePaused
	if err := m.Continue(ctx); err != nil {
		return nil, err
	}
	return m, nil
}

var filterCount = regexp.MustCompile(`(?m)^Seccomp_filters:\s*(\d+)`)

// hasOwnFilter reports whether any thread of a process has more seccomp filters than it inherited
// from this one. It also returns true if the kernel does not report the number.
func hasOwnFilter(pid int) bool {
	count := func(status string) int {
		text, _ := os.ReadFile(status)
		if match := filterCount.FindSubmatch(text); match != nil {
			n, _ := strconv.Atoi(string(match[1]))
			return n
		}
		return -1
	}
	inherited := count("/proc/self/status")
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
	return inherited < 0 || len(threads) == 0 || slices.ContainsFunc(threads, func(status string) bool { return count(status) > inherited })
}

func (m *machine) dialSocket(ctx context.Context, name string) (net.Conn, error) {
	return m.DialSocket(ctx, filepath.Join(m.home.root, name))
}

func (m *machine) Save(ctx context.Context) error {
	files := []string{vmm.MemoryFile, vmm.DevicesFile}
	snapshot := func() error { return m.snapshot(ctx, vmm.MemoryFile+newSuffix, vmm.DevicesFile+newSuffix) }
	if m.mapsServedMemory() {
		files = []string{vmm.DevicesFile}
		snapshot = func() error { return m.snapshotDevices(ctx, vmm.DevicesFile+newSuffix) }
	}
	for _, name := range files {
		defer m.home.remove(name + newSuffix)
		if err := m.home.create(name + newSuffix); err != nil {
			return err
		}
	}
	if err := snapshot(); err != nil {
		return err
	}
	for _, name := range files {
		if err := os.Rename(filepath.Join(m.home.dir, name+newSuffix), filepath.Join(m.home.dir, name)); err != nil {
			return err
		}
	}
	return nil
}

func (m *machine) snapshot(ctx context.Context, memory, devices string) error {
	m.stopped = true
	m.streams.suspend()
	if err := m.setState(ctx, models.VMStatePaused); err != nil {
		return err
	}
	files := &models.SnapshotCreateParams{MemFilePath: &memory, SnapshotPath: &devices, SnapshotType: models.SnapshotCreateParamsSnapshotTypeFull}
	_, err := m.api.CreateSnapshot(ops.NewCreateSnapshotParamsWithContext(ctx).WithBody(files))
	m.reset = err == nil
	return err
}

func (m *machine) Continue(ctx context.Context) error {
	if !m.stopped {
		return nil
	}
	// When Firecracker 1.16 resumes, it blocks all vsock data until the guest has acknowledged a
	// reset, and only a snapshot sends that reset. A snapshot to an unwritable path sends it too,
	// and costs nothing.
	if !m.reset {
		if err := m.snapshot(ctx, ".", "."); err != nil && !errors.Is(err, errRefused) {
			return err
		}
	}
	m.reset = false
	if err := m.setState(ctx, models.VMStateResumed); err != nil {
		return err
	}
	m.stopped = false
	m.streams.resume()
	return nil
}

func (m *machine) setState(ctx context.Context, state string) error {
	_, err := m.api.PatchVM(ops.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return err
}
