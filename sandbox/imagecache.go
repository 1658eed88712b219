package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/vmm"
)

// The disk cache has this host's one copy of each image's disk, to which the
// directories of VMs hold hard links. A copy is named by the fingerprint of the
// stored file, so it is right for every workspace that leads to it, and by the
// host's boot, since it is not synced. All daemons on a state directory share the
// cache, and anything in it may be deleted at any time.

func (m *Manager) diskCache() string { return filepath.Join(m.store.Config().StateDir, "images") }

// cachePath returns where the copy of a workspace's image disk would be.
func (m *Manager) cachePath(ctx context.Context, files *vfs.FS) (string, error) {
	sum, err := files.Fingerprint(ctx, vmm.ImageFile)
	return filepath.Join(m.diskCache(), fmt.Sprintf("%s.%x", m.local.boot, sum)), err
}

// loadDisk makes path the image disk of a workspace.
func (m *Manager) loadDisk(ctx context.Context, files *vfs.FS, path string) error {
	cached, err := m.cachePath(ctx, files)
	if err != nil {
		return err
	}
	leave, err := m.images.fetches.Enter(ctx, cached, 1)
	if err != nil {
		return err
	}
	defer leave()
	// Writing into an earlier link would harm other VMs.
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	if os.Link(cached, path) == nil {
		_ = os.Chtimes(path, time.Time{}, time.Now()) // only the order of eviction depends on it
		m.trimDiskCache()
		return nil
	}
	if err := files.LoadFile(ctx, vmm.ImageFile, path); err != nil {
		return err
	}
	m.cacheDisk(path, cached)
	return nil
}

func (m *Manager) cacheDisk(path, cached string) {
	err := errors.Join(os.MkdirAll(m.diskCache(), 0o700), os.Link(path, cached))
	if err != nil && !errors.Is(err, fs.ErrExist) {
		m.log.Warn("cannot keep the disk of an image; each sandbox fetches its own", "error", err)
	}
	m.trimDiskCache()
}

// saveFiles is SaveFiles for files among which is an image disk. That is not even
// read if it is the cache's copy of what the workspace has.
func (m *Manager) saveFiles(ctx context.Context, files *vfs.FS, paths map[string]string) error {
	disk := paths[vmm.ImageFile]
	if cached, err := m.cachePath(ctx, files); err == nil && sameFile(cached, disk) {
		paths = maps.Clone(paths)
		delete(paths, vmm.ImageFile)
		return files.SaveFiles(ctx, paths, vmm.ImageFile)
	}
	if err := files.SaveFiles(ctx, paths); err != nil {
		return err
	}
	if cached, err := m.cachePath(ctx, files); err == nil {
		m.cacheDisk(disk, cached)
	}
	return nil
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// isIdle reports whether deleting a copy would free its space.
func isIdle(info fs.FileInfo) bool { return info.Sys().(*syscall.Stat_t).Nlink == 1 }

// forgetDisk drops the copy of a workspace's image disk, unless a VM has it.
func (m *Manager) forgetDisk(ctx context.Context, files *vfs.FS) {
	if cached, err := m.cachePath(ctx, files); err == nil {
		if info, err := os.Stat(cached); err == nil && isIdle(info) {
			_ = os.Remove(cached) // or else it is evicted in time
		}
	}
}

func (m *Manager) trimDiskCache() { trimDisks(m.diskCache(), m.local.boot, m.store.Config().CacheSize) }

// trimDisks deletes the copies of earlier boots, and the least recently used
// idle ones until the rest fit in limit.
func trimDisks(dir, boot string, limit int64) {
	entries, _ := os.ReadDir(dir) // what cannot be read or deleted stays
	var copies []fs.FileInfo
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), boot) {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		} else if info, err := entry.Info(); err == nil {
			copies = append(copies, info)
			limit -= info.Size()
		}
	}
	slices.SortFunc(copies, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for _, info := range copies {
		if limit < 0 && isIdle(info) && os.Remove(filepath.Join(dir, info.Name())) == nil {
			limit += info.Size()
		}
	}
}
