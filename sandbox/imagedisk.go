package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/vmimage/boot"
	"wsfs/internal/vmimage/oci"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/vmm"
)

// builtFile is beside the disk in an image workspace, and holds a builtImage.
const builtFile = "image.json"

// heldImage is an image workspace under its lease.
type heldImage struct {
	m     *Manager
	files *vfs.FS
}

// holdImage runs do under the lease of an image's workspace, and then deletes
// that unless a name stands for it. So across all hosts a disk is built once,
// and none goes while it is being named.
func (m *Manager) holdImage(ctx context.Context, digest string, do func(heldImage) error) error {
	leave, err := m.images.digests.Enter(ctx, digest, 1)
	if err != nil {
		return err
	}
	defer leave()
	opts := volume.Options{Create: true, Wait: importTimeout, Purpose: "snapd image", Lease: m.opts.Lease}
	files, err := vfs.Open(ctx, m.store, imageWorkspace(digest), vfs.Options{Options: opts})
	if err != nil {
		return err
	}
	err = do(heldImage{m, files})

	// A caller that has hung up must not leave the lease behind.
	ctx = m.ctx
	records, listErr := m.imageRecords(ctx)
	if listErr != nil || slices.ContainsFunc(records, func(r imageRecord) bool { return r.Digest == digest }) {
		return errors.Join(err, files.Close(ctx))
	}
	m.forgetDisk(ctx, files)
	if deleteErr := files.Writer().Delete(ctx); deleteErr != nil {
		files.Writer().Abandon()
		return errors.Join(err, deleteErr)
	}
	return err
}

// build stores the disk, unless it is there.
func (h heldImage) build(ctx context.Context, from *oci.Image, dir string) (built builtImage, err error) {
	text, err := readFile(ctx, h.files, builtFile)
	if err == nil {
		return built, decodeFormat(text, imageFormat, &built)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return built, err
	}
	began := time.Now()
	disk, description := filepath.Join(dir, vmm.ImageFile), filepath.Join(dir, builtFile)
	defer func() { _ = os.Remove(disk) }() // dir may serve for another
	config, err := from.Build(ctx, disk)
	if err != nil {
		return built, err
	}
	info, err := os.Stat(disk)
	if err != nil {
		return built, err
	}
	built = builtImage{imageFormat, imageInfo{from.Digest(), config.Env, config.User, config.WorkDir}, info.Size()}
	if text, err = json.Marshal(built); err == nil {
		err = os.WriteFile(description, text, 0o600)
	}
	if err == nil {
		err = h.m.saveFiles(ctx, h.files, map[string]string{vmm.ImageFile: disk, builtFile: description})
	}
	if err == nil {
		h.m.log.Info("built the disk of an image", "digest", built.Digest, "took", time.Since(began).Round(time.Millisecond))
	}
	return built, err
}

// makeFirstDisks fills the directory of a sandbox that has no disks yet. Its VM
// workspace starts as a fork of the image's, so it never uploads that disk, and
// outlives the image.
func (v *vm) makeFirstDisks(ctx context.Context, r record) error {
	if r.Root.Digest == "" {
		return makeDisks(ctx, v.dir, r.DiskBytes)
	}
	source := imageWorkspace(r.Root.Digest)
	err := v.m.store.Fork(ctx, volume.Spec{Workspace: source}, r.vmWorkspace())
	if err == nil || errors.Is(err, volume.ErrExists) {
		err = v.m.fetchDisk(ctx, r.vmWorkspace(), v.dir)
	}
	if errors.Is(err, fs.ErrNotExist) { // an earlier start left it empty
		err = v.m.fetchDisk(ctx, source, v.dir)
	}
	if errors.Is(err, volume.ErrNotFound) {
		return errcode.Errorf(errcode.NotFound, "its image %s has just been removed or replaced; create the sandbox again", r.Image)
	} else if err != nil {
		return fmt.Errorf("fetch the disk of its image: %w", err)
	}
	return boot.CreateDisk(ctx, filepath.Join(v.dir, vmm.DiskFile), r.DiskBytes)
}

func (m *Manager) fetchDisk(ctx context.Context, workspace, dir string) error {
	reader, err := m.store.Read(ctx, volume.Spec{Workspace: workspace})
	if err != nil {
		return err
	}
	defer reader.Close()
	return m.withRoom("its image", func() error { return m.loadFile(ctx, vfs.New(reader), dir, vmm.ImageFile) })
}
