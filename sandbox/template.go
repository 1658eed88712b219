package sandbox

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox/vmm"
)

// A template is the VM workspace of a guest that has just booted, and has been
// told nothing: no name, environment, secret or mount. A new sandbox restores it
// instead of booting, and stores only what it has changed since.
const (
	templatePurpose = "template"

	// templateLife is how long a template is kept. One that is still wanted is
	// made again, at the cost of one boot.
	templateLife = 14 * 24 * time.Hour
)

// templateName names the template for a sandbox by all that its memory depends on.
func (m *Manager) templateName(r record) (string, error) {
	root := r.Root.Digest
	if root == "" {
		busybox, err := boot.FindBusybox()
		if err != nil {
			return "", err
		}
		if root, err = m.digests.of(busybox); err != nil {
			return "", err
		}
	}
	agent, err := m.digests.of(m.host.agent)
	if err != nil {
		return "", err
	}
	kernel, err := m.digests.of(m.host.kernel.Path())
	if err != nil {
		return "", err
	}
	key, err := json.Marshal([]any{savedFormat, root, agent, kernel, m.host.kernel, m.host.driver.Platform(), r.Shape, r.DiskBytes})
	return volume.InternalName(templatePurpose, fmt.Sprintf("%.16x", sha256.Sum256(key))), err
}

// digests remembers the hashes of files for as long as they look the same.
type digests struct{ known sync.Map }

func (d *digests) of(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	looks := fmt.Sprint(path, info.Size(), info.ModTime().UnixNano())
	if sum, ok := d.known.Load(looks); ok {
		return sum.(string), nil
	}
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return "", err
	}
	sum := fmt.Sprintf("%x", hash.Sum(nil))
	d.known.Store(looks, sum)
	return sum, nil
}

// startNew brings up the VM of a sandbox that has no disks yet.
func (v *vm) startNew(ctx context.Context, r record) error {
	template, err := v.m.templateName(r)
	if err != nil {
		return err
	}
	if !r.Cold {
		platform, err := v.fetchTemplate(ctx, r, template)
		if err == nil {
			if err = v.restoreMachine(ctx, r.Shape, platform); err == nil || v.machine != nil {
				return err
			}
		}
		if !errors.Is(err, volume.ErrNotFound) {
			v.log.Warn("booting, because a template cannot be used", "template", template, "error", err)
		}
	}
	if err := v.emptyDir(); err != nil {
		return err
	}
	if err := v.makeFirstDisks(ctx, r); err != nil {
		return err
	}
	if err := v.bootMachine(ctx, r.Shape); err != nil || r.Cold {
		return err
	}
	return v.saveTemplate(ctx, r, template)
}

func (v *vm) fetchTemplate(ctx context.Context, r record, template string) (vmm.Platform, error) {
	if err := v.emptyDir(); err != nil {
		return vmm.Platform{}, err
	}
	var forking sync.WaitGroup
	defer forking.Wait()
	saved, err := v.m.fetchFiles(ctx, template, v.dir, func(saved savedVM) ([]string, error) {
		// Without the fork, the first pause only has more to upload.
		forking.Go(func() { _ = v.m.store.Fork(ctx, volume.Spec{Workspace: template}, r.vmWorkspace()) })
		return saved.pausedFiles(), v.m.host.driver.CanRestore(saved.Platform)
	})
	return saved.Platform, err
}

// saveTemplate fails only if the VM cannot run on.
func (v *vm) saveTemplate(ctx context.Context, r record, template string) error {
	if err := v.flush(ctx, proto.Flush{Disk: true}); err != nil {
		return err
	}
	manifest := savedVM{Platform: v.platform}
	err := v.save(ctx)
	if err == nil {
		_, err = v.m.storeFiles(ctx, v.claim, v.dir, manifest, manifest.pausedFiles())
	}
	if err == nil {
		err = v.m.store.Fork(ctx, volume.Spec{Workspace: r.vmWorkspace()}, template)
	}
	if err == nil {
		err = v.m.dropOldTemplates(ctx)
	}
	// Another sandbox may have been faster.
	if err != nil && !errors.Is(err, volume.ErrExists) && !errors.Is(err, volume.ErrInUse) {
		v.log.Warn("cannot keep a template; the next sandbox boots too", "error", err)
	}
	return v.steps(ctx, v.machine.Continue)
}

// dropOldTemplates is safe at any time, since sandboxes keep forks of their own.
func (m *Manager) dropOldTemplates(ctx context.Context) error {
	names, err := m.store.InternalNames(ctx, templatePurpose, time.Now().Add(-templateLife))
	for _, name := range names {
		err = errors.Join(err, m.deleteWorkspace(ctx, name))
	}
	return err
}
