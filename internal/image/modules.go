package image

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// neededModules are what the agent uses. One that a kernel has no file for is
// taken to be built in. ext4 asks for crc32c at run time, not as a dependency.
var neededModules = []string{"virtio_mmio", "virtio_blk", "virtio_console", "crc32c_generic", "ext4", "overlay", "fuse"}

type module struct {
	name string
	code []byte // uncompressed
}

// collectModules returns the needed modules under dir, each after those that it
// depends on. It reads the modules themselves, because a package that was only
// unpacked has no modules.dep.
func collectModules(dir string) ([]module, error) {
	paths := map[string]string{}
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

	var modules []module
	var add func(names []string) error
	add = func(names []string) error {
		for _, name := range names {
			name = moduleName(name)
			path, ok := paths[name]
			if !ok {
				continue
			}
			delete(paths, name)
			code, depends, err := readModule(path)
			if err != nil {
				return fmt.Errorf("read the module %s: %w", path, err)
			}
			if err := add(depends); err != nil {
				return err
			}
			modules = append(modules, module{name, code})
		}
		return nil
	}
	if err := add(neededModules); err != nil {
		return nil, err
	}
	return modules, nil
}

// moduleName spells a name as the kernel does, to which - and _ are the same.
func moduleName(name string) string { return strings.ReplaceAll(name, "-", "_") }

func readModule(path string) (code []byte, depends []string, err error) {
	if code, err = os.ReadFile(path); err != nil {
		return nil, nil, err
	}
	if code, err = decompress(code, filepath.Ext(path)); err != nil {
		return nil, nil, err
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

func decompress(data []byte, extension string) ([]byte, error) {
	var plain io.Reader
	var err error
	switch extension {
	case ".gz":
		plain, err = gzip.NewReader(bytes.NewReader(data))
	case ".xz":
		plain, err = xz.NewReader(bytes.NewReader(data))
	case ".zst":
		// Without concurrency the decoder holds nothing that needs closing.
		plain, err = zstd.NewReader(bytes.NewReader(data), zstd.WithDecoderConcurrency(1))
	default:
		return data, nil
	}
	if err != nil {
		return nil, err
	}
	return io.ReadAll(plain)
}
