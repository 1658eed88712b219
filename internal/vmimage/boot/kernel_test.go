package boot

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"wsfs/internal/testenv"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// distributionKernel returns the kernel that `snapd setup` installed.
func distributionKernel(t *testing.T) *Kernel {
	t.Helper()
	testenv.RequireVM(t)
	k, err := LoadKernel(must(DefaultDir()))
	if err != nil {
		t.Fatal(err)
	}
	return k
}

// Ubuntu splits a kernel into two packages, and newer releases compress modules.
func TestInstallFromPackagesWithCompressedModules(t *testing.T) {
	stock, work := distributionKernel(t), t.TempDir()
	files := map[string][]byte{"image/boot/vmlinuz-" + stock.Release: must(os.ReadFile(stock.Path()))}
	modules := slices.Concat(stock.Modules, stock.Tun, stock.Vsock)
	for i, name := range modules {
		var packed bytes.Buffer
		var w io.WriteCloser
		extension := []string{".zst", ".gz", ".xz"}[i%3]
		switch extension {
		case ".zst":
			w = must(zstd.NewWriter(&packed))
		case ".gz":
			w = gzip.NewWriter(&packed)
		default:
			w = must(xz.NewWriter(&packed))
		}
		must(w.Write(must(os.ReadFile(filepath.Join(stock.dir, name)))))
		must(0, w.Close())
		files["modules/usr/lib/modules/"+stock.Release+"/kernel/"+strings.ReplaceAll(name, "_", "-")+extension] = packed.Bytes()
	}
	parts := []string{"image", "modules"}
	for _, part := range parts {
		files[part+"/DEBIAN/control"] = []byte("Package: " + part + "\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n")
	}
	for name, content := range files {
		must(0, os.MkdirAll(filepath.Dir(filepath.Join(work, name)), 0o755))
		must(0, os.WriteFile(filepath.Join(work, name), content, 0o644))
	}
	var source Source
	for _, part := range parts {
		must(runTool(t.Context(), work, "dpkg-deb", "-Znone", "--build", part))
		source.Files = append(source.Files, filepath.Join(work, part+".deb"))
	}

	got, err := InstallKernel(t.Context(), t.TempDir(), source)
	if err != nil {
		t.Fatal(err)
	}
	if got.Release != stock.Release || !slices.Equal(slices.Concat(got.Modules, got.Tun, got.Vsock), modules) {
		t.Fatalf("installed %+v, want %+v", got, stock)
	}
	for _, name := range modules {
		if !bytes.Equal(must(os.ReadFile(filepath.Join(got.dir, name))), must(os.ReadFile(filepath.Join(stock.dir, name)))) {
			t.Errorf("%s differs", name)
		}
	}
}

func TestAKernelGetsOnlyItsOwnModulesLater(t *testing.T) {
	stock := distributionKernel(t)
	own := t.TempDir()
	for _, name := range slices.Concat(stock.Modules, stock.Tun, stock.Vsock) {
		must(0, os.Symlink(filepath.Join(stock.dir, name), filepath.Join(own, name)))
	}
	must(0, stock.checkOwn(own))
	var disks [2][]byte
	for i := range disks {
		path := filepath.Join(t.TempDir(), modulesDisk)
		must(0, writeModulesDisk(path, own))
		disks[i] = must(os.ReadFile(path))
		listed := string(must(runTool(t.Context(), "", "debugfs", "-R", "cat modules.dep", path)))
		if !strings.Contains(listed, "virtio_blk.ko: virtio") {
			t.Errorf("modules.dep has %q", listed)
		}
	}
	if !bytes.Equal(disks[0], disks[1]) {
		t.Error("two hosts would make different disks of the same modules")
	}
	must(0, os.Rename(filepath.Join(own, stock.Modules[0]), filepath.Join(own, stock.Modules[1])))
	if err := stock.checkOwn(own); err == nil || !strings.Contains(err.Error(), "another build") {
		t.Errorf("other modules: %v", err)
	}
}

func TestABadKernelLeavesTheInstalledOne(t *testing.T) {
	stock, dir := distributionKernel(t), t.TempDir()
	must(InstallKernel(t.Context(), dir, Source{Files: []string{stock.Path()}, Modules: stock.dir}))
	_, err := InstallKernel(t.Context(), dir, Source{Files: []string{"kernel_test.go"}})
	if err == nil || !strings.Contains(err.Error(), "bzImage") {
		t.Errorf("installing a text file: %v", err)
	}
	if got, err := LoadKernel(dir); err != nil || !slices.Equal(got.Modules, stock.Modules) {
		t.Errorf("afterwards: %+v, %v", got, err)
	}
}

func TestAnOutdatedKernelIsReplacedWithoutAGap(t *testing.T) {
	stock, dir := distributionKernel(t), t.TempDir()
	manifest := filepath.Join(dir, kernelDir, manifestFile)
	must(0, os.Mkdir(filepath.Dir(manifest), 0o755))
	must(0, os.WriteFile(manifest, []byte(`{"format":2}`), 0o644))
	if _, err := LoadKernel(dir); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("a later format: %v", err)
	}
	must(0, os.WriteFile(manifest, []byte(`{"release":"old"}`), 0o644))
	if _, err := must(LoadKernel(dir)).ELFPath(); err == nil || !strings.Contains(err.Error(), "snapd setup") {
		t.Errorf("the ELF image of an outdated kernel: %v", err)
	}
	installed := make(chan error, 1)
	go func() {
		_, err := InstallKernel(t.Context(), dir, Source{Files: []string{stock.Path()}, Modules: stock.dir})
		installed <- err
	}()
	for len(installed) == 0 {
		must(os.Stat(manifest))
	}
	must(0, <-installed)
	program := must(elf.Open(must(must(LoadKernel(dir)).ELFPath())))
	defer program.Close()
	if program.Machine != elf.EM_X86_64 || program.Section(".text") == nil {
		t.Errorf("unpacked %+v", program.FileHeader)
	}
}

// bzImageOf wraps a compressed kernel of a size in the least header.
func bzImageOf(packed []byte, size int) []byte {
	image := make([]byte, 2*sectorSize)
	image[setupSectorsAt] = 1
	copy(image[signatureAt:], "HdrS")
	binary.LittleEndian.PutUint32(image[payloadSizeAt:], uint32(len(packed)+4))
	return binary.LittleEndian.AppendUint32(append(image, packed...), uint32(size))
}

// packedKernels returns a bzImage for each compression but the stock kernel's.
func packedKernels(program string) (images [][]byte) {
	var gz, x, zst bytes.Buffer
	for _, w := range []io.WriteCloser{gzip.NewWriter(&gz), must(xz.NewWriter(&x)), must(zstd.NewWriter(&zst))} {
		must(io.WriteString(w, program))
		must(0, w.Close())
	}
	// gzip ends with the size by itself.
	for _, packed := range [][]byte{gz.Bytes()[:gz.Len()-4], x.Bytes(), zst.Bytes()} {
		images = append(images, bzImageOf(packed, len(program)))
	}
	return images
}

func TestUnpackKernel(t *testing.T) {
	program := elf.ELFMAG + strings.Repeat("kernel", 1000)
	for i, image := range packedKernels(program) {
		if got, err := unpackKernel(image); err != nil || string(got) != program {
			t.Errorf("image %d: got %d bytes, %v", i, len(got), err)
		}
		if _, err := unpackKernel(image[:len(image)-1]); err == nil {
			t.Errorf("image %d was accepted though cut short", i)
		}
	}
	if _, err := unpackKernel(bzImageOf([]byte("BZh9"), 100)); err == nil || !strings.Contains(err.Error(), "gzip") {
		t.Errorf("bzip2: %v", err)
	}
}

func FuzzBzImage(f *testing.F) {
	for _, image := range packedKernels(elf.ELFMAG + "kernel") {
		f.Add(image)
	}
	f.Fuzz(func(t *testing.T, image []byte) {
		if release := kernelRelease(image); !bytes.Contains(image, []byte(release)) {
			t.Errorf("the release %q is made up", release)
		}
		if program, err := unpackKernel(image); err == nil && !bytes.HasPrefix(program, []byte(elf.ELFMAG)) {
			t.Errorf("unpacked %.20q", program)
		}
	})
}
