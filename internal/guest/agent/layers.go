package agent

import (
	"errors"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// layersDir is a directory of the writable disk, outside the root's overlay. Container engines keep
// their layers in it, because one overlay cannot write to another.
const layersDir = "layers"

// layerPlaces has where the engines keep layers by default, by the names in layersDir.
var layerPlaces = [][2]string{
	{"docker", "/var/lib/docker"},
	{"containerd", "/var/lib/containerd"},
	{"podman", "/var/lib/containers/storage"},
}

// mountLayerPlaces only logs a failure, as on a full disk, since most jobs need none of them.
func mountLayerPlaces(disk *os.File) {
	for _, place := range layerPlaces {
		if err := mountLayerPlace(filepath.Join(fdPath(disk), layersDir, place[0]), place[1]); err != nil {
			log.Printf("%s cannot hold overlay layers: %v", place[1], err)
		}
	}
}

func mountLayerPlace(source, target string) error {
	info, err := os.Lstat(target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	exists := err == nil
	if exists && (!info.IsDir() || hasEntries(target) && !hasEntries(source)) {
		return errors.New("the root has files of its own there")
	}
	if _, err := os.Lstat(source); errors.Is(err, fs.ErrNotExist) {
		if err := os.MkdirAll(source, 0o755); err != nil { // or any user's walk of /var would fail
			return err
		}
		if exists {
			stat, _ := info.Sys().(*syscall.Stat_t)
			if err := errors.Join(os.Chown(source, int(stat.Uid), int(stat.Gid)), os.Chmod(source, info.Mode())); err != nil {
				return err
			}
		}
	}
	return mountAll(mountSpec{source: source, target: target, flags: unix.MS_BIND})
}

func hasEntries(path string) bool {
	dir, err := os.Open(path)
	if err != nil {
		return false
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(1)
	return len(names) > 0
}
