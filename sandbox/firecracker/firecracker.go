// Package firecracker runs sandboxes on Firecracker, which needs KVM.
package firecracker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	ops "github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/vmm"
)

// Name is the driver's name, in flags and saved VMs.
const Name = "firecracker"

const (
	// minVersion is the first release in which a new vsock connection cannot race
	// the reset that a snapshot causes.
	minVersion = "1.16"

	maxCPUs      = 32
	guestCID     = 3
	queryTimeout = 30 * time.Second

	// A reboot or panic ends the monitor, by way of the keyboard controller.
	cmdline = "console=ttyS0 quiet reboot=k panic=-1 i8042.noaux i8042.nokbd cryptomgr.notests no_timer_check swiotlb=noforce " +
		proto.VsockVariable + "=1"
)

// Options says which Firecracker to run, and how.
type Options struct {
	// Path is the program. The default is the firecracker on PATH.
	Path string

	// Jailer, if set, is the program that confines each Firecracker to its VM's
	// files, as the user UID and the group GID. That needs root.
	Jailer   string
	UID, GID int

	// Older lists more Firecracker programs, used only to restore VMs that Path cannot. With a
	// Jailer, OlderJailers must include the jailer of each one's release.
	Older, OlderJailers []string
}

type driver struct {
	opts     Options
	platform vmm.Platform
	older    []*driver

	// These are set in the driver for one VM on served files.
	served *vmm.Served
	launch vmm.Launch
}

// New returns a driver that boots VMs with the given CPU model. It does not check that KVM works.
func New(ctx context.Context, opts Options, cpuModel string) (vmm.Driver, error) {
	if runtime.GOARCH != "amd64" {
		return nil, fmt.Errorf("the Firecracker driver runs on amd64 only, and this host is %s", runtime.GOARCH)
	}
	if _, err := findProgram(Name); err != nil && opts.Path == "" {
		return nil, errors.New("there is no firecracker on PATH, and neither --firecracker nor SNAPD_FIRECRACKER names one")
	}
	d, err := newRelease(ctx, opts, cmp.Or(opts.Path, Name), []string{opts.Jailer}, cpuModel)
	if err != nil {
		return nil, err
	}
	for _, path := range opts.Older {
		older, err := newRelease(ctx, opts, path, opts.OlderJailers, cpuModel)
		if err != nil {
			return nil, fmt.Errorf("--older-firecracker: %w", err)
		}
		d.older = append(d.older, older)
	}
	return d, nil
}

// newRelease returns a driver for one Firecracker program. If opts asks for a jail, it picks the
// jailer from the same release.
func newRelease(ctx context.Context, opts Options, program string, jailers []string, cpuModel string) (*driver, error) {
	path, err := findProgram(program)
	if err != nil {
		return nil, fmt.Errorf("find Firecracker: %w", err)
	}
	opts.Path = path
	p := vmm.Platform{Driver: Name, Accelerator: vmm.KVM, CPUModel: cpuModel}
	if p.Version, err = askVersion(ctx, path, "--version"); err != nil {
		return nil, err
	}
	if slices.Compare(vmm.Release(p.Version), vmm.Release(minVersion)) < 0 {
		return nil, fmt.Errorf("%s is version %s; install Firecracker %s or later", path, p.Version, minVersion)
	}
	if p.Format, err = askVersion(ctx, path, "--snapshot-version"); err != nil {
		return nil, err
	}
	if opts.Jailer != "" {
		if opts.Jailer, err = findJailer(ctx, opts, jailers, p.Version); err != nil {
			return nil, err
		}
	}
	if p, err = vmm.HostProcessor().Complete(p); err != nil {
		return nil, err
	}
	return &driver{opts: opts, platform: p}, nil
}

// findProgram resolves symlinks, because the jailer names a jail after their target.
func findProgram(name string) (path string, err error) {
	if path, err = exec.LookPath(name); err != nil {
		return "", err
	}
	if path, err = filepath.Abs(path); err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

func askVersion(ctx context.Context, path, flag string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, flag)
	cmd.Env, cmd.WaitDelay = []string{}, time.Second
	out, err := cmd.Output()
	version := vmm.FindVersion(out)
	if err == nil && version == "" {
		err = errors.New("it prints no version")
	}
	if err != nil {
		return "", fmt.Errorf("%s %s: %w; is that a program from a release of Firecracker?", path, flag, err)
	}
	return version, nil
}

func (d *driver) Platform() vmm.Platform { return d.platform }

func (d *driver) CanRestore(saved vmm.Platform) error {
	_, err := d.releaseFor(saved)
	return err
}

func (d *driver) Restored(saved vmm.Platform) vmm.Platform {
	release, err := d.releaseFor(saved)
	if err != nil {
		return saved
	}
	return saved.RestoredOn(release.platform)
}

// releaseFor returns the driver of the first Firecracker that can restore a VM. A Firecracker reads
// snapshot formats with its own major version and a minor version up to its own.
func (d *driver) releaseFor(saved vmm.Platform) (*driver, error) {
	if err := vmm.HostProcessor().CanRestore(saved, d.platform); err != nil {
		return nil, err
	}
	var formats []string
	for _, release := range append([]*driver{d}, d.older...) {
		here := release.platform
		if theirs, ours := vmm.Release(saved.Format), vmm.Release(here.Format); theirs[0] == ours[0] && theirs[1] <= ours[1] {
			return release, nil
		}
		formats = append(formats, here.Version+" has format "+here.Format)
	}
	return nil, fmt.Errorf("it was saved by Firecracker %s in snapshot format %s, and this host's %s (`snapd serve --older-firecracker PATH` adds another)",
		saved.Version, saved.Format, strings.Join(formats, ", its "))
}

func (d *driver) Boot(ctx context.Context, dir string, shape vmm.Shape) (vmm.Machine, error) {
	if shape.CPUs > maxCPUs {
		return nil, fmt.Errorf("a VM has at most %d CPUs on Firecracker; ask for fewer, or use --driver qemu", maxCPUs)
	}
	return d.bringUp(ctx, dir, []string{vmm.KernelFile, vmm.InitrdFile}, func(api *api) error { return d.boot(ctx, api, dir, shape) })
}

// bringUp starts a Firecracker that can open the VM's disks and the other files, and has setUp give
// it its VM. If that fails, the process is ended.
func (d *driver) bringUp(ctx context.Context, dir string, files []string, setUp func(*api) error) (vmm.Machine, error) {
	unlink, err := d.linkDisks(dir)
	if err != nil {
		return nil, err
	}
	defer unlink()
	m, err := d.start(ctx, dir, files...)
	if err != nil {
		return nil, err
	}
	if err := setUp(m.api); err != nil {
		return nil, m.Abandon(err)
	}
	return m, nil
}

func (d *driver) boot(ctx context.Context, api *api, dir string, shape vmm.Shape) error {
	size := &models.MachineConfiguration{MemSizeMib: new(int64(shape.MemoryMiB)), VcpuCount: new(int64(shape.CPUs))}
	if _, err := api.PutMachineConfiguration(ops.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(size)); err != nil {
		return err
	}
	if d.platform.CPUModel != vmm.HostCPU {
		if err := api.put(ctx, "/cpu-config", cpuTemplate(d.platform.CPUModel)); err != nil {
			return err
		}
	}
	source := &models.BootSource{KernelImagePath: new(vmm.KernelFile), InitrdPath: vmm.InitrdFile, BootArgs: cmdline}
	if _, err := api.PutGuestBootSource(ops.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(source)); err != nil {
		return err
	}
	// With the default cache, Firecracker would ignore the guest's flushes.
	drives := []*models.Drive{
		{DriveID: new("image"), PathOnHost: new(vmm.ImageFile), IsReadOnly: new(true), IsRootDevice: new(false)},
		{DriveID: new("disk"), PathOnHost: new(vmm.DiskFile), IsReadOnly: new(false), IsRootDevice: new(false), CacheType: new(models.DriveCacheTypeWriteback)},
	}
	if d.served.HasModules(dir) {
		drives = append(drives, &models.Drive{DriveID: new("modules"), PathOnHost: new(vmm.ModulesFile), IsReadOnly: new(true), IsRootDevice: new(false)})
	}
	for _, drive := range drives {
		if _, err := api.PutGuestDriveByID(ops.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(*drive.DriveID).WithBody(drive)); err != nil {
			return err
		}
	}
	vsock := &models.Vsock{GuestCid: new(int64(guestCID)), UdsPath: new(vsockSocket)}
	if _, err := api.PutGuestVsock(ops.NewPutGuestVsockParamsWithContext(ctx).WithBody(vsock)); err != nil {
		return err
	}
	start := &models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}
	_, err := api.CreateSyncAction(ops.NewCreateSyncActionParamsWithContext(ctx).WithInfo(start))
	return err
}

// Restore does not read the memory file: Firecracker maps it privately.
func (d *driver) Restore(ctx context.Context, dir string, _ vmm.Shape, saved vmm.Platform) (vmm.Machine, error) {
	release, err := d.releaseFor(saved)
	if err != nil {
		return nil, err
	}
	return release.bringUp(ctx, dir, []string{vmm.MemoryFile, vmm.DevicesFile}, func(api *api) error { return release.load(ctx, api, dir, saved) })
}

func (d *driver) load(ctx context.Context, api *api, dir string, saved vmm.Platform) error {
	memory, err := d.memoryPath(dir)
	if err != nil {
		return err
	}
	// The SDK's type for this request has only a deprecated way to name the memory file.
	err = api.put(ctx, "/snapshot/load", object{
		"snapshot_path": vmm.DevicesFile,
		"mem_backend":   object{"backend_type": "File", "backend_path": memory},
		"resume_vm":     true,
	})
	if err != nil {
		return fmt.Errorf("load the state that Firecracker %s saved into %s: %w", saved.Version, d.platform.Version, err)
	}
	return nil
}
