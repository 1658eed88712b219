package boot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
)

// metapackages depend on a kernel for virtual machines, on Debian and on Ubuntu.
var metapackages = []string{"linux-image-cloud-amd64", "linux-image-virtual"}

// kernelDependency matches the packages that hold a kernel or its basic modules,
// in the output of apt-cache depends.
var kernelDependency = regexp.MustCompile(`(?m)^[ |]*Depends: (linux-(?:image|binary|modules)-\d\S+)$`)

// downloadPackages fetches the distribution's kernel packages into dir.
func downloadPackages(ctx context.Context, dir string) ([]string, error) {
	var names []string
	for _, meta := range metapackages {
		if names = dependencies(ctx, meta); len(names) > 0 {
			break
		}
	}
	if len(names) == 0 {
		return nil, errors.New("apt knows no kernel package for virtual machines: " +
			"on Debian or Ubuntu run `apt-get update`, elsewhere give a kernel with `snapd setup --kernel FILE`")
	}
	files, err := downloadWithDependencies(ctx, dir, names)
	if err != nil {
		return nil, fmt.Errorf("%w; run `apt-get update`, or give a kernel with `snapd setup --kernel FILE`", err)
	}
	return files, nil
}

// downloadWithDependencies fetches kernel packages into dir, with those that they depend on.
func downloadWithDependencies(ctx context.Context, dir string, names []string) ([]string, error) {
	for _, name := range slices.Clone(names) {
		names = append(names, dependencies(ctx, name)...)
	}
	slices.Sort(names)
	if _, err := runTool(ctx, dir, "apt-get", append([]string{"download"}, slices.Compact(names)...)...); err != nil {
		return nil, err
	}
	files, err := filesIn(dir, "*.deb")
	if err == nil && len(files) == 0 {
		err = errors.New("apt-get downloaded no package")
	}
	return files, err
}

// dependencies returns the kernel packages that a package depends on, or none if apt does not know
// it.
func dependencies(ctx context.Context, name string) (names []string) {
	out, _ := runTool(ctx, "", "apt-cache", "depends", name)
	for _, match := range kernelDependency.FindAllSubmatch(out, -1) {
		names = append(names, string(match[1]))
	}
	return names
}

// unpackPackages extracts packages into root, and returns the kernels in them.
func unpackPackages(ctx context.Context, packages []string, root string) ([]string, error) {
	for _, path := range packages {
		if _, err := runTool(ctx, "", "dpkg-deb", "--extract", "--", path, root); err != nil {
			return nil, err
		}
	}
	images, err := filesIn(root, "boot/vmlinuz-*")
	if err != nil || len(images) > 0 {
		return images, err
	}
	return filesIn(root, "usr/lib/modules/*/vmlinuz")
}

// filesIn matches a glob pattern beneath dir. Glob characters in dir itself are literal.
func filesIn(dir, pattern string) ([]string, error) {
	names, err := fs.Glob(os.DirFS(dir), pattern)
	for i, name := range names {
		names[i] = filepath.Join(dir, name)
	}
	return names, err
}

// toolPackages names the package of each program that may be missing.
var toolPackages = map[string]string{
	"apt-cache": "apt", "apt-get": "apt", "dpkg-deb": "dpkg",
	"busybox": "busybox-static", "mke2fs": "e2fsprogs", "debugfs": "e2fsprogs",
}

// FindTool returns the path of a program, also from the sbin directories that
// an ordinary user's PATH lacks.
func FindTool(name string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed; install the package %s", name, toolPackages[name])
}

func runTool(ctx context.Context, dir, name string, args ...string) ([]byte, error) {
	path, err := FindTool(name)
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "LC_ALL=C")
	out, err := cmd.CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(out))
	}
	return out, nil
}
