package image

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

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
	for i, name := range stock.Modules {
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
	if got.Release != stock.Release || !slices.Equal(got.Modules, stock.Modules) {
		t.Fatalf("installed %+v, want %+v", got, stock)
	}
	for _, name := range stock.Modules {
		if !bytes.Equal(must(os.ReadFile(filepath.Join(got.dir, name))), must(os.ReadFile(filepath.Join(stock.dir, name)))) {
			t.Errorf("%s differs", name)
		}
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
