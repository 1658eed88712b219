package sandbox

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/vmm"
)

// A template is the VM workspace of a guest that has just booted, and has been told nothing:
// no name, environment, secret or mount. A new sandbox restores it instead of booting, and
// stores only what it has changed since.
const (
	templatePurpose = "template"

	// templateLife is how long a template is kept. One that is still wanted is made again,
	// at the cost of one boot.
	templateLife = 14 * 24 * time.Hour
)

// templateName names the template for a sandbox, by all that its memory depends on.
func templateName(host vmm.Host, r record.Record) (string, error) {
	fingerprint, err := host.Fingerprint(r.Root.Digest == "")
	if err != nil {
		return "", err
	}
	key, err := json.Marshal([]any{saved.Format, r.Root.Digest, fingerprint, r.Shape, r.DiskBytes})
	return volume.InternalName(templatePurpose, fmt.Sprintf("%.16x", sha256.Sum256(key))), err
}

// startNew brings up the VM of a sandbox that has no disks yet: from its template, or else
// by a boot that becomes the template.
func (v *vm) startNew(ctx context.Context, r record.Record) error {
	template, err := templateName(v.host, r)
	if err != nil {
		return err
	}
	if !r.Cold {
		err := v.restoreTemplate(ctx, r, template)
		if err == nil || v.guest.Machine != nil { // a guest gets only one monitor
			return err
		}
		if !errors.Is(err, volume.ErrNotFound) {
			v.log.Warn("booting, because a template cannot be used", "template", template, "error", err)
		}
	}
	if err := v.makeFirstDisks(ctx, r); err != nil {
		return err
	}
	if err := v.bootMachine(ctx); err != nil || r.Cold {
		return err
	}
	return v.saveTemplate(ctx, r, template)
}

func (v *vm) makeFirstDisks(ctx context.Context, r record.Record) error {
	err := v.dir.Reset(r.ID)
	if err != nil {
		return err
	}
	if r.Root.Digest == "" {
		err = v.host.MakeBuiltInImage(ctx, filepath.Join(v.path, vmm.ImageFile))
	} else {
		err = v.images.Place(ctx, r, v.path)
	}
	if err != nil {
		return err
	}
	return v.host.MakeDisk(ctx, filepath.Join(v.path, vmm.DiskFile), r.DiskBytes)
}

func (v *vm) restoreTemplate(ctx context.Context, r record.Record, template string) error {
	if err := v.dir.Reset(r.ID); err != nil {
		return err
	}
	var forking sync.WaitGroup
	manifest, err := v.saved.Fetch(ctx, template, v.path, func(manifest saved.Manifest) ([]string, error) {
		// If this fork fails, the first pause only has more to upload.
		forking.Go(func() { _ = v.store.Fork(ctx, volume.Spec{Workspace: template}, r.VMWorkspace()) })
		return manifest.PausedFiles(), v.host.CanRestore(manifest.Platform)
	})
	forking.Wait()
	if err != nil {
		return err
	}
	return v.restoreMachine(ctx, manifest.Platform)
}

// saveTemplate fails only if the VM cannot run on.
func (v *vm) saveTemplate(ctx context.Context, r record.Record, template string) error {
	if err := v.guest.Flush(ctx, proto.Flush{Disk: true}); err != nil {
		return err
	}
	err := v.saveMachine(ctx)
	if err == nil {
		_, err = v.saved.SavePaused(ctx, v.claim, v.path, saved.Manifest{Platform: v.platform})
	}
	if err == nil {
		err = v.store.Fork(ctx, volume.Spec{Workspace: r.VMWorkspace()}, template)
	}
	if err == nil {
		err = dropOldTemplates(ctx, v.workspaces)
	}
	// Another sandbox may have been faster.
	if err != nil && !errors.Is(err, volume.ErrExists) && !errors.Is(err, volume.ErrInUse) {
		v.log.Warn("cannot keep a template; the next sandbox boots too", "error", err)
	}
	return v.guest.Continue(ctx)
}

// dropOldTemplates is safe at any time, since sandboxes keep forks of their own.
func dropOldTemplates(ctx context.Context, store *workspaces.Store) error {
	names, err := store.Volumes.InternalNames(ctx, templatePurpose, time.Now().Add(-templateLife))
	for _, name := range names {
		err = errors.Join(err, store.Delete(ctx, name))
	}
	return err
}
