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
	"strings"
)

// The modules that the agent needs. A module that has no file is assumed to be built in. crc32c is
// listed because ext4 requests it at run time, not as a dependency.
var (
	baseModules  = []string{"virtio_mmio", "virtio_blk", "virtio_console", "crc32c_generic", "ext4", "overlay", "fuse"}
	tunModules   = []string{"tun"}
	vsockModules = []string{"vmw_vsock_virtio_transport"}
)

type module struct {
	name string
	code []byte // uncompressed
}

// moduleFiles maps the names of a kernel's modules to their paths.
type moduleFiles map[string]string

func findModules(dir string) (moduleFiles, error) {
	paths := moduleFiles{}
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if name, _, ok := strings.Cut(entry.Name(), ".ko"); ok && !entry.IsDir() {
			paths[moduleName(name)] = filepath.Join(dir, path)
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
		name = moduleName(name)
		path, ok := paths[name]
		if !ok {
			continue
		}
		delete(paths, name)
		code, depends, err := readModule(path)
		if err != nil {
			return nil, fmt.Errorf("read the module %s: %w", path, err)
		}
		first, err := paths.take(depends)
		if err != nil {
			return nil, err
		}
		modules = append(append(modules, first...), module{name, code})
	}
	return modules, nil
}

// moduleName normalises a name. The kernel treats - and _ as the same.
func moduleName(name string) string { return strings.ReplaceAll(name, "-", "_") }

func readModule(path string) (code []byte, depends []string, err error) {
	if code, err = os.ReadFile(path); err != nil {
		return nil, nil, err
	}
	if filepath.Ext(path) != ".ko" {
		plain, err := decompress(code)
		if err != nil {
			return nil, nil, err
		}
		if code, err = io.ReadAll(io.LimitReader(plain, maxUnpacked)); err != nil {
			return nil, nil, err
		}
	}
	object, err := elf.NewFile(bytes.NewReader(code))
	if err != nil {
		return nil, nil, err
	}
	section := object.Section(".modinfo")
	if section == nil {
		return nil, nil, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok {
			depends = append(depends, strings.Split(list, ",")...)
		}
	}
	return code, depends, err
}
