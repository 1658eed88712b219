// Package boot prepares what a VM boots from: the kernel with its modules, the
// initramfs around the agent, and the disks. Nothing here needs root.
package boot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrNoKernel reports a guest directory in which no kernel is installed.
var ErrNoKernel = errors.New("no guest kernel is installed; run `snapd setup`")

// ErrNewerKernel reports a guest directory in a newer format than this program knows.
var ErrNewerKernel = errors.New("a later snapd installed it; upgrade snapd, or run `snapd setup --force`")

const (
	kernelDir    = "kernel"
	kernelImage  = "vmlinuz"
	kernelELF    = "vmlinux"
	manifestFile = "manifest.json"

	// kernelFormat is the version of the manifest. An installation whose manifest has no version
	// lacks the ELF image and the tun and vsock modules.
	kernelFormat = 1
)

// Kernel is an installed guest kernel.
type Kernel struct {
	Format  int    `json:"format"`
	Release string `json:"release"`

	// The modules are files beside the image, in load order.
	Modules []string `json:"modules"`
	Tun     []string `json:"tun,omitempty"`
	Vsock   []string `json:"vsock,omitempty"`

	NoELF string `json:"no_elf,omitempty"` // why the image could not be unpacked

	// NoModules is set if the kernel came with none. Otherwise a missing disk can be added.
	NoModules bool `json:"no_modules,omitempty"`

	dir string
}

// Path returns the path of the kernel's bzImage.
func (k *Kernel) Path() string { return filepath.Join(k.dir, kernelImage) }

// Outdated reports whether the installation lacks files that reinstalling would add.
func (k *Kernel) Outdated() bool { return k.Format < kernelFormat }

// ELFPath returns the path of the uncompressed kernel.
func (k *Kernel) ELFPath() (string, error) {
	switch {
	case k.Outdated():
		return "", errors.New("the guest kernel was installed without its ELF image; run `snapd setup`")
	case k.NoELF != "":
		return "", fmt.Errorf("the guest kernel has no ELF image (%s); give `snapd setup` another kernel", k.NoELF)
	}
	return filepath.Join(k.dir, kernelELF), nil
}

// DefaultDir returns the guest directory, where `snapd setup` keeps the kernel.
func DefaultDir() (string, error) {
	if dir := os.Getenv("SNAPD_GUEST_DIR"); dir != "" {
		return dir, nil
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("%w; set SNAPD_GUEST_DIR", err)
	}
	return filepath.Join(cache, "wsfs", "guest"), nil
}

// LoadKernel returns the kernel that is installed in a guest directory.
func LoadKernel(guestDir string) (*Kernel, error) {
	k := &Kernel{dir: filepath.Join(guestDir, kernelDir)}
	manifest, err := os.ReadFile(filepath.Join(k.dir, manifestFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNoKernel
	}
	if err == nil {
		err = json.Unmarshal(manifest, k)
	}
	if k.Format > kernelFormat {
		return nil, fmt.Errorf("the guest kernel in %s has format %d: %w", k.dir, k.Format, ErrNewerKernel)
	}
	if err != nil {
		return nil, fmt.Errorf("read the guest kernel in %s: %w; run `snapd setup --force`", k.dir, err)
	}
	return k, nil
}

// Source says where a kernel comes from. The zero Source is the distribution's
// package, fetched with apt-get.
type Source struct {
	// Files is one bzImage, or the Debian packages of a kernel and its modules.
	Files []string

	// Modules is the directory of a bzImage's modules. The default is that release's directory in
	// /lib/modules. If there is none, every driver must be built in.
	Modules string
}

// InstallKernel atomically replaces the kernel in a guest directory, so that a daemon that is
// booting a VM always finds one.
func InstallKernel(ctx context.Context, guestDir string, from Source) (*Kernel, error) {
	if err := os.MkdirAll(guestDir, 0o755); err != nil {
		return nil, err
	}
	work, err := os.MkdirTemp(guestDir, "setup-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(work) }()

	root, files := "/", from.Files
	if len(files) == 0 {
		if files, err = downloadPackages(ctx, work); err != nil {
			return nil, err
		}
	}
	if strings.HasSuffix(files[0], ".deb") {
		root = filepath.Join(work, "root")
		if files, err = unpackPackages(ctx, files, root); err != nil {
			return nil, err
		}
	}
	if len(files) != 1 {
		return nil, fmt.Errorf("expected one kernel image, found %d", len(files))
	}
	staged := filepath.Join(work, kernelDir)
	if err := stageKernel(staged, files[0], root, from.Modules); err != nil {
		return nil, err
	}
	if err := replaceDir(staged, filepath.Join(guestDir, kernelDir)); err != nil {
		return nil, err
	}
	return LoadKernel(guestDir)
}

// replaceDir renames staged to final. Anything that was at final ends up at staged, or next to it.
func replaceDir(staged, final string) error {
	if unix.Renameat2(unix.AT_FDCWD, staged, unix.AT_FDCWD, final, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	// There is nothing to exchange with, or the filesystem cannot do it.
	if err := os.Rename(final, staged+".old"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// If a concurrent setup won the race, its kernel is just as good.
	if err := os.Rename(staged, final); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func stageKernel(dir, imagePath, root, modulesDir string) error {
	image, err := os.ReadFile(imagePath)
	if err != nil {
		return err
	}
	k := Kernel{Format: kernelFormat, Release: kernelRelease(image)}
	if k.Release == "" {
		return fmt.Errorf("%s is neither an x86 kernel image (bzImage) nor a .deb package", imagePath)
	}
	if modulesDir == "" {
		modulesDir = modulesIn(root, k.Release)
	}
	var available moduleFiles
	if modulesDir != "" {
		if available, err = findModules(modulesDir); err != nil {
			return err
		}
	}
	k.NoModules = len(available) == 0
	files := map[string][]byte{kernelImage: image}
	for _, group := range []struct {
		names []string
		list  *[]string
	}{{baseModules, &k.Modules}, {tunModules, &k.Tun}, {vsockModules, &k.Vsock}} {
		modules, err := available.take(group.names)
		if err != nil {
			return err
		}
		for _, m := range modules {
			*group.list, files[m.name+".ko"] = append(*group.list, m.name+".ko"), m.code
		}
	}
	// QEMU can boot an image that cannot be unpacked here.
	if program, err := unpackKernel(image); err != nil {
		k.NoELF = err.Error()
	} else {
		files[kernelELF] = program
	}
	if files[manifestFile], err = json.Marshal(k); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o644); err != nil {
			return err
		}
	}
	if k.NoModules {
		return nil
	}
	return writeModulesDisk(filepath.Join(dir, modulesDisk), modulesDir)
}
