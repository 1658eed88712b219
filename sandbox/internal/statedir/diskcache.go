package statedir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// The disk cache has this host's one copy of each image's disk, to which the directories
// of VMs hold hard links. All daemons on a state directory share the cache, and anything
// in it may be deleted at any time.

func (d *Dir) diskCache() string { return filepath.Join(d.store.Config().StateDir, "images") }

// CachedDisk is a place in the disk cache, which may be empty.
type CachedDisk struct {
	dir  *Dir
	Path string
}

// CachedDisk returns the place of the stored file with this fingerprint, so a copy is right
// for every workspace that has that file. A copy is not synced, so its name also has the
// host's boot.
func (d *Dir) CachedDisk(fingerprint []byte) CachedDisk {
	return CachedDisk{d, filepath.Join(d.diskCache(), fmt.Sprintf("%s.%x", d.Boot, fingerprint))}
}

// LinkTo makes path a link to the copy, and reports whether there is one.
func (c CachedDisk) LinkTo(path string) bool {
	if os.Link(c.Path, path) != nil {
		return false
	}
	_ = os.Chtimes(path, time.Time{}, time.Now()) // only the order of eviction depends on it
	c.dir.trimDiskCache()
	return true
}

// Fill makes the file at path the copy.
func (c CachedDisk) Fill(path string) {
	err := errors.Join(os.MkdirAll(c.dir.diskCache(), 0o700), os.Link(path, c.Path))
	if err != nil && !errors.Is(err, fs.ErrExist) {
		c.dir.store.Log().Warn("cannot keep the disk of an image; each sandbox fetches its own", "error", err)
	}
	c.dir.trimDiskCache()
}

// Is reports whether path is a link to the copy.
func (c CachedDisk) Is(path string) bool {
	cached, errCached := os.Stat(c.Path)
	other, errOther := os.Stat(path)
	return errCached == nil && errOther == nil && os.SameFile(cached, other)
}

// Evict deletes the copy, unless a VM uses it.
func (c CachedDisk) Evict() {
	if info, err := os.Stat(c.Path); err == nil && isIdle(info) {
		_ = os.Remove(c.Path) // or else it is evicted in time
	}
}

// isIdle reports whether deleting a copy would free its space.
func isIdle(info fs.FileInfo) bool { return info.Sys().(*syscall.Stat_t).Nlink == 1 }

func (d *Dir) trimDiskCache() { trimDisks(d.diskCache(), d.Boot, d.store.Config().CacheSize) }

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
