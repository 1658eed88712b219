package oci

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// Build writes the image's disk to a new file. It temporarily needs as much space again in the same
// directory. The same image always gives the same bytes.
func (i *Image) Build(ctx context.Context, disk string) (Config, error) {
	config, diffIDs, err := i.readConfig()
	if err != nil {
		return config, err
	}
	data, err := newDataFile(filepath.Dir(disk))
	if err != nil {
		return config, err
	}
	defer data.close()
	t := newTree(data, &budget{ctx: ctx})
	for n, layer := range i.layers {
		if err := t.applyBlob(layer, diffIDs[n]); err != nil {
			return config, fmt.Errorf("layer %d: %w", n+1, err)
		}
	}
	if err := t.complete(config.WorkDir); err != nil {
		return config, err
	}
	return config, t.writeDisk(disk)
}

func (i *Image) readConfig() (config Config, diffIDs []v1.Hash, err error) {
	text, err := i.config.read()
	if err != nil {
		return config, nil, err
	}
	var file struct {
		OS, Architecture string
		RootFS           v1.RootFS
		Config           struct {
			Env              []string
			User, WorkingDir string
		}
	}
	if err := json.Unmarshal(text, &file); err != nil {
		return config, nil, malformed(err)
	}
	config = Config{Env: file.Config.Env, User: file.Config.User}
	if file.Config.WorkingDir != "" {
		config.WorkDir = path.Join("/", file.Config.WorkingDir)
	}
	switch settings := strings.Join(config.Env, " ") + config.User + config.WorkDir; {
	case file.OS != "linux" || file.Architecture != "amd64":
		err = errPlatform
	case len(i.layers) > maxLayers:
		err = invalid("it has %d layers, and the limit is %d", len(i.layers), maxLayers)
	case len(file.RootFS.DiffIDs) != len(i.layers) || slices.Contains(file.RootFS.DiffIDs, v1.Hash{}):
		err = invalid("its configuration does not give a digest for each of its %d layers", len(i.layers))
	case len(settings) > maxSettings || strings.Contains(settings, "\x00"):
		err = invalid("its ENV, USER and WORKDIR may have at most %d KiB together, and no NUL", maxSettings>>10)
	}
	return config, file.RootFS.DiffIDs, err
}

func (t *tree) applyBlob(layer blob, diffID v1.Hash) error {
	src, err := layer.open()
	if err != nil {
		return err
	}
	defer src.Close()
	// For an uncompressed layer the digest is the diff ID, so one check is enough.
	packed := t.budget.input(src)
	check := func() error { return nil }
	if layer.digest != diffID && layer.digest != (v1.Hash{}) {
		v := newVerifier(packed)
		packed, check = v, func() error { return v.check(layer.digest) }
	}
	plain, release, err := t.budget.decompress(packed)
	if err != nil {
		return err
	}
	defer release()
	content := newVerifier(plain)
	if err := t.apply(content); err != nil {
		return err
	} else if err := content.check(diffID); err != nil {
		return err
	}
	return check()
}

// complete adds the files and directories that a container runtime would provide.
func (t *tree) complete(workDir string) error {
	t.layer++
	// The guest mounts over the first three, and ext4 expects lost+found.
	for name, mode := range map[string]int64{"dev": 0o755, "proc": 0o555, "sys": 0o555, "lost+found": 0o700} {
		if n := t.root.children[name]; n == nil || !n.isDir() {
			if _, err := t.put(t.root, name, newDir(mode)); err != nil {
				return err
			}
		}
	}
	if tmp, _ := t.walk("/tmp", false); tmp == nil || !tmp.isDir() { // a symlink loop is replaced too
		if _, err := t.put(t.root, "tmp", t.implied(t.root, "tmp")); err != nil {
			return err
		}
	}
	if err := t.nameLocalhost(); err != nil {
		return fmt.Errorf("write /etc/hosts: %w", err)
	}
	if _, err := t.walk(workDir, true); err != nil {
		return fmt.Errorf("make its WORKDIR: %w", err)
	}
	return t.contents.flush()
}

var localhostLine = regexp.MustCompile(`(?m)^[ \t]*127\.0\.0\.1[ \t]([^#\n]*[ \t])?localhost(\s|$)`)

func (t *tree) nameLocalhost() error {
	var hosts []byte
	etc, err := t.walk("/etc", true)
	if err == nil {
		err = t.contents.flush()
	}
	if old, _ := t.walk("/etc/hosts", false); err == nil && old != nil && old.data.size <= maxDocument {
		hosts, err = io.ReadAll(t.contents.open(old.data))
	}
	if err != nil || localhostLine.Match(hosts) {
		return err
	}
	text, file := "127.0.0.1 localhost\n::1 localhost\n"+string(hosts), newDir(0o644)
	file.kind = tar.TypeReg
	if file.data, err = t.contents.add(strings.NewReader(text), int64(len(text)), t.budget); err == nil {
		_, err = t.put(etc, "hosts", file)
	}
	return err
}

func (t *tree) writeDisk(name string) error {
	disk, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	merged, pipe := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		pipe.CloseWithError(t.writeTar(pipe))
	}()
	err = tar2ext4.ConvertTarToExt4(merged, disk, tar2ext4.MaximumDiskSize(2*MaxBytes))
	_ = merged.Close()
	<-written
	if _, local := errors.AsType[*os.PathError](err); err != nil && !local && t.budget.ctx.Err() == nil {
		err = invalid("ext4 cannot hold it: %.300q", err.Error())
	} else if err == nil {
		err = padInodeBitmaps(disk)
	}
	return errors.Join(err, disk.Close())
}

// padInodeBitmaps sets the bits after each group's last inode. e2fsck requires that, and tar2ext4
// leaves them clear.
func padInodeBitmaps(disk *os.File) error {
	const block, descriptor, bitmapField = 4096, 32, 4
	super, err := tar2ext4.ReadExt4SuperBlockReadSeeker(io.NewSectionReader(disk, 0, block))
	if err != nil {
		return err
	}
	descriptors := make([]byte, super.InodesCount/super.InodesPerGroup*descriptor)
	_, err = disk.ReadAt(descriptors, block)
	used := int64(super.InodesPerGroup / 8)
	padding := bytes.Repeat([]byte{0xff}, block-int(used))
	for group := range slices.Chunk(descriptors, descriptor) {
		if err == nil {
			_, err = disk.WriteAt(padding, int64(binary.LittleEndian.Uint32(group[bitmapField:]))*block+used)
		}
	}
	return err
}

// writeTar writes each name once, in order, and a directory before its content.
func (t *tree) writeTar(dst io.Writer) error {
	buffered := bufio.NewWriterSize(dst, bufferSize)
	out, first, buf := tar.NewWriter(buffered), map[*inode]string{}, make([]byte, bufferSize)
	var write func(string, *node) error
	write = func(name string, n *node) error {
		h := &tar.Header{
			Format: tar.FormatPAX, Name: name, Typeflag: n.kind, Mode: n.mode, Uid: n.uid, Gid: n.gid, Size: n.data.size,
			ModTime: n.modified, AccessTime: n.modified, ChangeTime: n.modified,
			Linkname: n.target, Devmajor: n.major, Devminor: n.minor, PAXRecords: n.xattrs,
		}
		if earlier, ok := first[n.inode]; ok {
			h = &tar.Header{Format: tar.FormatPAX, Name: name, Typeflag: tar.TypeLink, Linkname: earlier}
		} else if !n.isDir() {
			first[n.inode] = name
		}
		err := errors.Join(out.WriteHeader(h), context.Cause(t.budget.ctx))
		if err == nil && h.Size > 0 {
			_, err = io.CopyBuffer(out, t.contents.open(n.data), buf)
		}
		for _, child := range slices.Sorted(maps.Keys(n.children)) {
			if err == nil {
				err = write(name+"/"+child, n.children[child])
			}
		}
		return err
	}
	if err := write(".", t.root); err != nil {
		return err
	}
	return errors.Join(out.Close(), buffered.Flush())
}
