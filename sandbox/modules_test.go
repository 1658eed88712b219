package sandbox_test

import (
	"math/rand/v2"
	"strings"
	"testing"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/vmimage/kmod"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// A fake guest fails its test if it is restored with other modules than it booted with.

const modulesBytes = 1 << 20

// withKernel gives a host a modules disk that cannot be compressed.
func withKernel(f *fleet.Fleet, d *fleet.Daemon, version byte) *fleet.Daemon {
	disk := make([]byte, modulesBytes)
	must(rand.NewChaCha8([32]byte{version}).Read(disk))
	copy(disk, kmod.Label([32]byte{version}))
	d.Host.Modules = f.File(string(disk))
	return d
}

// storedKernel returns the version of the modules that the store has for "box", or 0.
func storedKernel(d *fleet.Daemon) byte {
	reader := must(d.Store.Read(ctx, volume.Spec{Workspace: volume.InternalName("vm", must(d.Get(ctx, "box")).ID)}))
	defer reader.Close()
	tree, label := vfs.New(reader), make([]byte, kmod.LabelSize)
	if file, err := tree.Resolve(ctx, vmm.ModulesFile); err == nil {
		must(tree.Read(ctx, file.Ino, 0, label))
	}
	return label[len(label)-16]
}

func copiesOfModules(f *fleet.Fleet, d *fleet.Daemon) int {
	var size int64
	for _, object := range must(f.Objects.List(ctx, d.Store.Key(packKey))) {
		size += object.Size
	}
	return int(size / modulesBytes)
}

func dropTemplates(f *fleet.Fleet, d *fleet.Daemon) {
	for _, c := range must(d.Checkpoints().List(ctx)) {
		if strings.HasPrefix(c.Name, "template-") {
			f.Check(d.Checkpoints().Remove(ctx, c.Name))
		}
	}
}

func TestModulesStayWithTheKernelThatRuns(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b, bare := withKernel(f, f.Start("a"), 1), withKernel(f, f.Start("b"), 2), f.Start("bare")
		create(a, model.Spec{Name: "first"})
		create(a, model.Spec{}) // from the template
		remove(a, "first")
		dropTemplates(f, a)
		moveTo := func(from, to *fleet.Daemon, want byte) {
			f.Helper()
			must(from.Pause(ctx, "box"))
			collect(f, from)
			f.Equal(storedKernel(from), want)
			must(to.Resume(ctx, "box"))
		}
		moveTo(a, b, 1)
		b = b.Die().Serve()
		moveTo(b, bare, 1)
		moveTo(bare, b, 1)

		for _, boot := range []struct {
			on   *fleet.Daemon
			want byte
		}{{bare, 0}, {b, 2}} {
			must(b.Stop(ctx, "box"))
			must(boot.on.Start(ctx, "box"))
			moveTo(boot.on, a, boot.want)
			moveTo(a, b, boot.want)
		}
	})
}

func TestModulesAreStoredOnceAndFreed(t *testing.T) {
	fleet.RunBothWays(t, func(f *fleet.Fleet) {
		a, b := withKernel(f, f.Start("a"), 1), withKernel(f, f.Start("b"), 1)
		create(a, model.Spec{})
		create(b, model.Spec{Name: "cold", Cold: true})
		create(b, model.Spec{Name: "larger", MemoryMiB: 300})
		must(b.Pause(ctx, "cold"))
		f.Equal(copiesOfModules(f, a), 1)
		remove(a, "box")
		remove(b, "cold")
		remove(b, "larger")
		dropTemplates(f, a)
		collect(f, a)
		f.Equal(copiesOfModules(f, a), 0)

		// With no template, they go when they have not been used for long.
		create(a, model.Spec{Cold: true})
		must(a.Pause(ctx, "box"))
		remove(a, "box")
		f.Equal(countInternal(a, "modules"), 1)
		startCollecting(f, "c")
		f.Pass(unusedLife + aFewPeriods)
		f.Equal(countInternal(a, "modules"), 0)
	})
}
