// Package image prepares what a VM boots from: the kernel with its modules, the
// initramfs around the agent, and the two disks. Nothing here needs root.
package image

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// ErrNoKernel reports a guest directory in which no kernel is installed.
var ErrNoKernel = errors.New("no guest kernel is installed; run `snapd setup`")

const (
	kernelDir    = "kernel"
	kernelImage  = "vmlinuz"
	manifestFile = "manifest.json"
)

// Kernel is an installed guest kernel.
type Kernel struct {
	Release string   `json:"release"`
	Modules []string `json:"modules"` // files beside the image, in load order
	dir     string
}

// Path returns the path of the kernel's image.
func (k *Kernel) Path() string { return filepath.Join(k.dir, kernelImage) }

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

	// Modules is the directory of a bzImage's modules. The default is the one of
	// that release in /lib/modules, and without it everything must be built in.
	Modules string
}

// InstallKernel replaces the kernel in a guest directory.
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
	final := filepath.Join(guestDir, kernelDir)
	if err := os.Rename(final, filepath.Join(work, "old")); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// A set-up that ran at the same time and won has left as good a kernel.
	if err := os.Rename(staged, final); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return LoadKernel(guestDir)
}

func stageKernel(dir, imagePath, root, modulesDir string) error {
	image, err := os.ReadFile(imagePath)
	if err != nil {
		return err
	}
	k := Kernel{Release: kernelRelease(image)}
	if k.Release == "" {
		return fmt.Errorf("%s is neither an x86 kernel image (bzImage) nor a .deb package", imagePath)
	}
	for _, base := range []string{"lib/modules", "usr/lib/modules"} {
		path := filepath.Join(root, base, k.Release)
		if _, err := os.Stat(filepath.Join(path, "kernel")); modulesDir == "" && err == nil {
			modulesDir = path
		}
	}
	var modules []module
	if modulesDir != "" {
		if modules, err = collectModules(modulesDir); err != nil {
			return err
		}
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	for _, m := range modules {
		k.Modules = append(k.Modules, m.name+".ko")
		if err := os.WriteFile(filepath.Join(dir, m.name+".ko"), m.code, 0o644); err != nil {
			return err
		}
	}
	manifest, err := json.Marshal(k)
	if err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(filepath.Join(dir, kernelImage), image, 0o644),
		os.WriteFile(filepath.Join(dir, manifestFile), manifest, 0o644),
	)
}

// kernelRelease reads the release from the header of the x86 boot protocol. It
// returns nothing for any other file.
func kernelRelease(image []byte) string {
	const signatureAt, versionPointerAt, pointerBase = 0x202, 0x20e, 0x200
	if len(image) < versionPointerAt+2 || string(image[signatureAt:signatureAt+4]) != "HdrS" {
		return ""
	}
	at := min(len(image), pointerBase+int(binary.LittleEndian.Uint16(image[versionPointerAt:])))
	if end := bytes.IndexAny(image[at:], " \x00"); end > 0 {
		return string(image[at : at+end])
	}
	return ""
}
