package host

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox/firecracker"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/vmm"
)

// MakeBuiltInImage implements vmm.Host.
func (h *Host) MakeBuiltInImage(ctx context.Context, path string) error {
	return boot.BuildRoot(ctx, path)
}

// MakeDisk implements vmm.Host.
func (h *Host) MakeDisk(ctx context.Context, path string, size int64) error {
	return boot.CreateDisk(ctx, path, size)
}

// PlaceKernel implements vmm.Host.
func (h *Host) PlaceKernel(dir string) error {
	kernel, vsock := h.kernel.Path(), h.Platform().Driver == firecracker.Name
	if vsock {
		var err error
		if kernel, err = h.kernel.ELFPath(); err != nil {
			return err
		}
	}
	return errors.Join(
		vmm.Link(kernel, filepath.Join(dir, vmm.KernelFile)),
		h.kernel.WriteInitramfs(filepath.Join(dir, vmm.InitrdFile), h.opts.Agent, vsock),
	)
}

// ModulesDisk implements vmm.Host.
func (h *Host) ModulesDisk() string {
	path, _ := h.kernel.ModulesPath() // CheckModules says why there is none
	return path
}

// CheckModules reports a kernel that has modules and was installed without their disk.
func (h *Host) CheckModules() error {
	if h.kernel.NoModules {
		return nil
	}
	_, err := h.kernel.ModulesPath()
	return err
}

// Fingerprint implements vmm.Host.
func (h *Host) Fingerprint(builtInImage bool) (string, error) {
	paths := []string{h.opts.Agent, h.kernel.Path()}
	if builtInImage {
		busybox, err := boot.FindBusybox()
		if err != nil {
			return "", err
		}
		paths = append(paths, busybox)
	}
	parts := []any{h.kernel, h.Platform()}
	for _, path := range paths {
		digest, err := h.digests.of(path)
		if err != nil {
			return "", err
		}
		parts = append(parts, digest)
	}
	if path := h.ModulesDisk(); path != "" {
		id, err := saved.ModulesID(path)
		if err != nil {
			return "", err
		}
		parts = append(parts, id)
	}
	text, err := json.Marshal(parts)
	return string(text), err
}

// digests remembers the hashes of files for as long as their size and time stay the same.
type digests struct{ known sync.Map }

func (d *digests) of(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	version := fmt.Sprint(path, info.Size(), info.ModTime().UnixNano())
	if sum, ok := d.known.Load(version); ok {
		return sum.(string), nil
	}
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return "", err
	}
	sum := fmt.Sprintf("%x", hash.Sum(nil))
	d.known.Store(version, sum)
	return sum, nil
}
