package sandbox

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/network"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/vmm"
)

// templateName names the template for a sandbox, by all that its memory depends on.
func templateName(host vmm.Host, r record.Record) (string, error) {
	fingerprint, err := host.Fingerprint(r.Root.Digest == "")
	if err != nil {
		return "", err
	}
	key, err := json.Marshal([]any{saved.Format, r.Root.Digest, fingerprint, r.Shape, r.DiskBytes})
	return saved.TemplateWorkspace(fmt.Sprintf("%.16x", sha256.Sum256(key))), err
}

// startNew brings up the VM of a sandbox that has no disks yet: from its template, or else
// by a boot that becomes the template.
func (v *vm) startNew(ctx context.Context, r record.Record) error {
	template, err := templateName(v.host, r)
	if err != nil {
		return err
	}
	cold := r.Cold || r.Wanted != record.Hardware{} // the template is that of other hardware
	if !cold {
		manifest, err := v.files.LoadTemplate(ctx, template)
		if err == nil {
			var noting sync.WaitGroup
			defer noting.Wait()
			noting.Go(func() { v.saved.NoteUse(ctx, template, v.gc.unusedLife/unusedPeriods) })
			err = v.restoreMachine(ctx, manifest.Platform)
			v.fromTemplate = err == nil
		}
		if err == nil || v.guest.Machine != nil { // a guest gets only one monitor
			return err
		}
		if !errors.Is(err, volume.ErrNotFound) {
			v.log.Warn("booting, because a template cannot be used", "template", template, "error", err)
		}
	}
	if err := v.files.LoadNew(ctx); err != nil {
		return err
	}
	if err := v.bootMachine(ctx); err != nil || cold {
		return err
	}
	return v.saveTemplate(ctx, r, template)
}

// saveTemplate fails only if the VM cannot run on.
func (v *vm) saveTemplate(ctx context.Context, r record.Record, template string) error {
	if err := network.Intercept(ctx, v.guest, r.Shape.Streams-1); err != nil {
		return err
	} else if err := v.guest.Flush(ctx, proto.Flush{Disk: true}); err != nil {
		return err
	}
	manifest := saved.Manifest{
		Platform: v.platform, Template: saved.TemplateInfo{Image: r.Image, Digest: r.Root.Digest, Shape: r.Shape, DiskBytes: r.DiskBytes},
	}
	manifest.Template.Modules, _ = saved.ModulesID(v.host.ModulesDisk()) // it only keeps the shared copy for longer
	var tree volume.Spec
	err := v.files.Prepare(ctx)
	if err == nil {
		err = v.captureMachine(ctx, true)
	}
	if err == nil {
		_, tree, err = v.files.Store(ctx, manifest, false)
	}
	if err == nil {
		err = v.store.Fork(ctx, tree, template)
	}
	v.files.Forget(ctx)
	if err == nil {
		err = v.checkpoints.dropOldTemplates(ctx)
	}
	// Another sandbox may have been faster.
	if err != nil && !errors.Is(err, volume.ErrExists) && !errors.Is(err, volume.ErrInUse) {
		v.log.Warn("cannot keep a template; the next sandbox boots too", "error", err)
	}
	return errors.Join(saved.RemoveLocalManifest(v.path), v.guest.Continue(ctx))
}
