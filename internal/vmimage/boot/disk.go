package boot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// BusyboxHost names the image that is built from the host's static busybox.
const BusyboxHost = "busybox:host"

// CreateDisk makes an empty ext4 filesystem in a new sparse file.
func CreateDisk(ctx context.Context, path string, size int64) error {
	return makeFilesystem(ctx, path, size, "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard")
}

func makeFilesystem(ctx context.Context, path string, size int64, options ...string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(file.Truncate(size), file.Close()); err != nil {
		return err
	}
	// List the features explicitly, since the host's defaults may be too new for the guest's
	// kernel.
	args := append([]string{"-q", "-F", "-b", "4096", "-I", "256", "-m", "0", "-O",
		"none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,large_file,huge_file,uninit_bg,dir_nlink,extra_isize",
	}, options...)
	_, err = runTool(ctx, "", "mke2fs", append(args, "--", path)...)
	return err
}

// FindBusybox returns the path of the host's static busybox.
func FindBusybox() (string, error) {
	path, err := FindTool("busybox")
	if err != nil {
		return "", err
	}
	if err := checkStatic(path); err != nil {
		return "", fmt.Errorf("%w; install the package busybox-static", err)
	}
	return path, nil
}

// BuildRoot writes the read-only root disk of BusyboxHost to a new file. Package
// oci builds those of other images.
func BuildRoot(ctx context.Context, path string) error {
	busybox, err := FindBusybox()
	if err != nil {
		return err
	}
	program, err := os.ReadFile(busybox)
	if err != nil {
		return err
	}
	applets, err := runTool(ctx, "", "busybox", "--list")
	if err != nil {
		return err
	}
	if path, err = filepath.Abs(path); err != nil {
		return err
	}
	if err := makeFilesystem(ctx, path, int64(len(program))+8<<20, "-N", "1024", "-O", "^has_journal"); err != nil {
		return err
	}

	script := []string{"rmdir lost+found"}
	for _, dir := range strings.Fields("bin dev etc home proc root run sys tmp usr var var/tmp workspace") {
		script = append(script, "mkdir "+dir)
	}
	script = append(script, "sif tmp mode 041777", "sif var/tmp mode 041777", "sif root mode 040700",
		"symlink sbin bin", "symlink usr/bin ../bin", "symlink usr/sbin ../bin",
		"cd /bin", "write busybox busybox", "sif busybox mode 0100755")
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			script = append(script, "symlink "+applet+" busybox")
		}
	}
	script = append(script, "cd /etc")
	files := map[string]string{
		"passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
		"group":  "root:x:0:\nnogroup:x:65534:\n",
		"hosts":  "127.0.0.1 localhost\n::1 localhost\n",
	}
	for name := range files {
		script = append(script, "write "+name+" "+name, "sif "+name+" mode 0100644")
	}
	files["busybox"] = string(program)
	return populate(ctx, path, script, files)
}

// populate runs a debugfs script on a filesystem. The script can read the given files. Unlike with
// mke2fs -d, root owns the new files whoever runs this.
func populate(ctx context.Context, path string, script []string, files map[string]string) error {
	work, err := os.MkdirTemp(filepath.Dir(path), "build-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	files["script"] = strings.Join(script, "\n") + "\n"
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(work, name), []byte(content), 0o600); err != nil {
			return err
		}
	}
	out, err := runTool(ctx, work, "debugfs", "-w", "-f", "script", path)
	if err != nil {
		return err
	}
	// debugfs exits with 0 even after a failure, so treat any unexpected output as an error.
	for line := range strings.Lines(string(out)) {
		line = strings.TrimSpace(line)
		if line != "" && !strings.HasPrefix(line, "debugfs") && !strings.HasPrefix(line, "Allocated inode") {
			return fmt.Errorf("build the root disk: debugfs: %s", line)
		}
	}
	return nil
}
