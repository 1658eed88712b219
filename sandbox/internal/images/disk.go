package images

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
	"wsfs/internal/vmimage/oci"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/vmm"
)

// builtFile is beside the disk in an image workspace, and holds a builtImage.
const builtFile = "image.json"

// leasedImage is an image workspace under its lease.
type leasedImage struct {
	s     *Store
	files *vfs.FS
}

// withLease runs do under the lease of an image's workspace, and then deletes
// that unless a name stands for it. So across all hosts a disk is built once,
// and none goes while it is being named.
func (s *Store) withLease(ctx context.Context, digest string, do func(leasedImage) error) error {
	unlock, err := s.digests.Lock(ctx, digest)
	if err != nil {
		return err
	}
	defer unlock()
	opts := volume.Options{Create: true, Wait: importTimeout, Purpose: "snapd image", Lease: s.saved.Workspaces.Lease}
	files, err := vfs.Open(ctx, s.volumes, workspaceOf(digest), vfs.Options{Options: opts})
	if err != nil {
		return err
	}
	err = do(leasedImage{s, files})

	// A caller that has hung up must not leave the lease behind.
	ctx = s.daemon
	records, listErr := s.records(ctx)
	if listErr != nil || slices.ContainsFunc(records, func(r nameRecord) bool { return r.Digest == digest }) {
		return errors.Join(err, files.Close(ctx))
	}
	s.saved.EvictImage(ctx, files)
	// The templates go first, so that a failure leaves something to remove again.
	if dropErr := s.saved.DropTemplates(ctx, func(t saved.Template) bool { return t.Digest == digest }); dropErr != nil {
		return errors.Join(err, dropErr, files.Close(ctx))
	}
	if deleteErr := files.Writer().Delete(ctx); deleteErr != nil {
		files.Writer().Abandon()
		return errors.Join(err, deleteErr)
	}
	return err
}

// build stores the disk, unless it is there.
func (h leasedImage) build(ctx context.Context, from *oci.Image, dir string) (built builtImage, err error) {
	text, _, err := saved.ReadFile(ctx, h.files, builtFile)
	if err == nil {
		return built, record.Decode(text, Format, &built)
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
	built = builtImage{Format, record.Image{Digest: from.Digest(), Env: config.Env, User: config.User, WorkDir: config.WorkDir}, info.Size()}
	if text, err = json.Marshal(built); err == nil {
		err = os.WriteFile(description, text, 0o600)
	}
	if err == nil {
		err = h.s.saved.SaveWithImage(ctx, h.files, map[string]string{vmm.ImageFile: disk, builtFile: description})
	}
	if err == nil {
		h.s.volumes.Log().Info("built the disk of an image", "digest", built.Digest, "took", time.Since(began).Round(time.Millisecond))
	}
	return built, err
}

// Place puts the disk of a new sandbox's image into dir. The sandbox's VM workspace starts
// as a fork of the image's, so it never uploads that disk, and outlives the image.
func (s *Store) Place(ctx context.Context, r record.Record, dir string) error {
	source := workspaceOf(r.Root.Digest)
	err := s.volumes.Fork(ctx, volume.Spec{Workspace: source}, r.VMWorkspace())
	if err == nil || errors.Is(err, volume.ErrExists) {
		err = s.saved.FetchImage(ctx, r.VMWorkspace(), dir)
	}
	if errors.Is(err, fs.ErrNotExist) { // an earlier start has left the VM workspace empty
		err = s.saved.FetchImage(ctx, source, dir)
	}
	return placingError(r, err)
}

// PlaceIn makes the image's tree that of a sandbox's VM workspace, which is open.
func (s *Store) PlaceIn(ctx context.Context, r record.Record, files *vfs.FS) error {
	root, release, err := files.Writer().Borrow(ctx, volume.Spec{Workspace: workspaceOf(r.Root.Digest)})
	if err != nil {
		return placingError(r, err)
	}
	defer release()
	return files.Replace(ctx, nil, func(volume.Root) (volume.Root, error) { return root, nil })
}

func placingError(r record.Record, err error) error {
	if errors.Is(err, volume.ErrNotFound) {
		return errcode.Errorf(errcode.NotFound, "its image %s has just been removed or replaced; create the sandbox again", r.Image)
	} else if err != nil {
		return fmt.Errorf("fetch the disk of its image: %w", err)
	}
	return nil
}
