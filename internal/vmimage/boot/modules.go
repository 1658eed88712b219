package boot

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"wsfs/internal/vmimage/kmod"
)

// The modules that the agent needs. A module that has no file is assumed to be built in. crc32c is
// listed because ext4 requests it at run time, not as a dependency.
var (
	baseModules  = []string{"virtio_mmio", "virtio_blk", "virtio_console", "crc32c_generic", "ext4", "overlay", "fuse"}
	tunModules   = []string{"tun"}
	vsockModules = []string{"vmw_vsock_virtio_transport"}
)

type module struct {
	name    string
	code    []byte // uncompressed
	depends []string
	aliases []string
}

// moduleFiles maps the names of a kernel's modules to their paths.
type moduleFiles map[string]string

var moduleFile = regexp.MustCompile(`\.ko(\.(gz|xz|zst))?$`)

// modulesIn returns the directory of a release's modules beneath root, or "".
func modulesIn(root, release string) string {
	for _, base := range []string{"lib/modules", "usr/lib/modules"} {
		dir := filepath.Join(root, base, release)
		if _, err := os.Stat(filepath.Join(dir, "kernel")); err == nil {
			return dir
		}
	}
	return ""
}

func findModules(dir string) (moduleFiles, error) {
	paths := moduleFiles{}
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if moduleFile.MatchString(entry.Name()) && !entry.IsDir() {
			paths[kmod.Name(path)] = filepath.Join(dir, path)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("read the modules in %s: %w", dir, err)
	}
	return paths, nil
}

// take returns the named modules in load order with their dependencies, and removes them from paths
// so that none is returned twice. It reads the dependencies from the modules themselves, because a
// package that was only unpacked has no modules.dep.
func (paths moduleFiles) take(names []string) (modules []module, err error) {
	for _, name := range names {
		name = kmod.Name(name)
		path, ok := paths[name]
		if !ok {
			continue
		}
		delete(paths, name)
		m, err := readModule(path)
		if err != nil {
			return nil, fmt.Errorf("read the module %s: %w", path, err)
		}
		first, err := paths.take(m.depends)
		if err != nil {
			return nil, err
		}
		modules = append(append(modules, first...), m)
	}
	return modules, nil
}

func readModule(path string) (m module, err error) {
	m.name = kmod.Name(path)
	if m.code, err = os.ReadFile(path); err != nil {
		return m, err
	}
	if filepath.Ext(path) != ".ko" {
		plain, err := decompress(m.code)
		if err != nil {
			return m, err
		}
		if m.code, err = io.ReadAll(io.LimitReader(plain, maxUnpacked)); err != nil {
			return m, err
		}
	}
	object, err := elf.NewFile(bytes.NewReader(m.code))
	if err != nil {
		return m, err
	}
	section := object.Section(".modinfo")
	if section == nil {
		return m, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	for field := range strings.SplitSeq(string(info), "\x00") {
		switch key, value, _ := strings.Cut(field, "="); key {
		case "depends":
			m.depends = append(m.depends, strings.Split(value, ",")...)
		case "alias":
			m.aliases = append(m.aliases, value)
		}
	}
	return m, err
}
