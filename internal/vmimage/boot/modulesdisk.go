package boot

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

	"wsfs/internal/vmimage/kmod"
)

const modulesDisk = "modules.ext4"

// The disk leaves out what a VM has no use for, unless another module needs it. That is the drivers
// of hardware, and the protocols of clusters and radios.
var (
	softwareDriver = regexp.MustCompile(`/(veth|dummy|ifb|tun|tap|vrf|vxlan|geneve|wireguard|bonding|(mac|ip)v(lan|tap)|` +
		`loop|brd|nbd|zram|dm-(mod|crypt|verity))\.ko`)
	needless = regexp.MustCompile(`^kernel/((drivers|sound|virt|ubuntu|zfs|arch/x86/(events|kernel|kvm|platform))/|` +
		`(fs|net)/(ceph|dlm|gfs2|nfsd|ocfs2|orangefs|bluetooth|dccp|mac80211|rds|smc|sunrpc/xprtrdma|tipc|wireless)/)`)
)

// ModulesPath returns the path of the modules disk.
func (k *Kernel) ModulesPath() (string, error) {
	disk := filepath.Join(k.dir, modulesDisk)
	if _, err := os.Stat(disk); errors.Is(err, fs.ErrNotExist) {
		return "", errors.New("the guest kernel has no modules disk, so containers may not run; run `snapd setup`")
	} else if err != nil {
		return "", err
	}
	return disk, nil
}

// AddModules gives the disk to a kernel that was installed without it. The modules come from this
// host's directory for that release, or else from the release's packages.
func (k *Kernel) AddModules(ctx context.Context) error {
	work, err := os.MkdirTemp(filepath.Dir(k.dir), "setup-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	dir := modulesIn("/", k.Release)
	if dir == "" || k.checkOwn(dir) != nil {
		packages, err := downloadWithDependencies(ctx, work, []string{"linux-image-" + k.Release})
		if err != nil {
			return err
		}
		root := filepath.Join(work, "root")
		if _, err := unpackPackages(ctx, packages, root); err != nil {
			return err
		}
		if dir = modulesIn(root, k.Release); dir == "" {
			return fmt.Errorf("the packages of the kernel %s have no modules", k.Release)
		}
		if err := k.checkOwn(dir); err != nil {
			return err
		}
	}
	staged := filepath.Join(work, modulesDisk)
	if err := writeModulesDisk(staged, dir); err != nil {
		return err
	}
	return os.Rename(staged, filepath.Join(k.dir, modulesDisk))
}

// checkOwn refuses the modules of another build, which may have the same release.
func (k *Kernel) checkOwn(dir string) error {
	available, err := findModules(dir)
	if err != nil {
		return err
	}
	for _, file := range slices.Concat(k.Modules, k.Tun, k.Vsock) {
		installed, err := os.ReadFile(filepath.Join(k.dir, file))
		if err != nil {
			return err
		}
		if m, err := readModule(available[kmod.Name(file)]); err != nil || !bytes.Equal(m.code, installed) {
			return fmt.Errorf("the modules at hand are from another build of the kernel %s", k.Release)
		}
	}
	return nil
}

// writeModulesDisk makes a new disk of the modules in dir. They are not compressed, so that any
// modprobe can read them. The same modules always give the same bytes.
func writeModulesDisk(name, dir string) error {
	available, err := findModules(dir)
	if err != nil {
		return err
	}
	var wanted []string
	places := map[string]string{}
	for module, file := range available {
		place, err := filepath.Rel(dir, file)
		if err != nil {
			return err
		}
		if places[module] = place; !needless.MatchString(place) || softwareDriver.MatchString(place) {
			wanted = append(wanted, module)
		}
	}
	slices.Sort(wanted)
	modules, err := available.take(wanted)
	if err != nil {
		return err
	}
	builtIn, err := os.ReadFile(filepath.Join(dir, kmod.BuiltInFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	files := map[string][]byte{}
	var listed []kmod.Module
	for _, m := range modules {
		place := places[m.name]
		if path.Ext(place) != ".ko" {
			place = place[:len(place)-len(path.Ext(place))]
		}
		files[place], listed = m.code, append(listed, kmod.Module{File: place, Depends: m.depends, Aliases: m.aliases})
	}
	maps.Copy(files, kmod.Indexes(listed, builtIn))
	return writeLabelledDisk(name, files)
}

func writeLabelledDisk(name string, files map[string][]byte) error {
	var archive bytes.Buffer
	if err := writeTar(&archive, files); err != nil {
		return err
	}
	disk, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	defer disk.Close()
	label := kmod.Label(sha256.Sum256(archive.Bytes()))
	if err := tar2ext4.ConvertTarToExt4(&archive, disk); err != nil {
		return fmt.Errorf("make the modules disk: %w", err)
	}
	if _, err := disk.WriteAt(label, 0); err != nil {
		return err
	}
	return disk.Sync()
}

// writeTar writes files in order, each after its directories.
func writeTar(dst io.Writer, files map[string][]byte) error {
	headers := map[string]*tar.Header{}
	for name, content := range files {
		headers[name] = &tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))}
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			headers[dir] = &tar.Header{Name: dir, Mode: 0o755, Typeflag: tar.TypeDir}
		}
	}
	out := tar.NewWriter(dst)
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		headers[name].ModTime = time.Unix(0, 0)
		if err := out.WriteHeader(headers[name]); err != nil {
			return err
		}
		if _, err := out.Write(files[name]); err != nil {
			return err
		}
	}
	return out.Close()
}
