package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/internal/statedir"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// served is the Files of a VM that runs on its VM workspace, which this daemon holds meanwhile.
// This file brings the VM up, and served_save.go stores it.
//
// The guest's disks are files of the current tree. Its memory began as the file in the snapshot
// base, which stays for as long as the VM runs. So the workspace's own head keeps all that the VM
// may yet read from the collector, even while no daemon runs.
type served struct {
	sandbox
	session volume.Token
	files   *vfs.FS // nil until the workspace is open
	base    string
	// mapsMemory is set if the VM was restored, and not booted.
	mapsMemory bool

	offers    offers
	names     vmm.Served
	memory    *storedFile // nil for a VM that has booted
	workSet   workingSet
	pages     pageTracker
	captured  *capture
	lastSaved string // the ID of the last manifest that Store may have stored

	background context.Context // of the fetching ahead, and of the recording of the working set
	cancel     context.CancelFunc
	running    sync.WaitGroup
}

func newServed(s sandbox) *served {
	f := &served{sandbox: s, session: volume.NewToken(), base: s.claim.Record().Saved}
	f.offers.sandbox = s
	f.background, f.cancel = context.WithCancel(context.Background())
	return f
}

func (s *served) Served() bool  { return true }
func (s *served) Base() string  { return s.base }
func (s *served) Waiting() bool { return s.offers.waiting() }

// open clears the VM's directory and takes its workspace, unless it has done so already.
func (s *served) open(ctx context.Context) error {
	if s.files != nil {
		return nil
	}
	r := s.claim.Record()
	if err := s.state.Reset(r.ID); err != nil {
		return err
	}
	files, err := s.Saved.Open(ctx, s.claim, s.session)
	if err != nil {
		return err
	}
	s.files, s.base = files, r.Saved
	return cmp.Or(s.Saved.Prune(ctx, files, r, s.base), s.markDirectory())
}

func (s *served) markDirectory() error {
	return s.state.WithRoom("its disks", func() error {
		return statedir.WriteServed(s.dir, statedir.Served{Session: s.session, Journal: s.files.Writer().Journal(), MapsMemory: s.mapsMemory})
	})
}

func (s *served) LoadTemplate(ctx context.Context, template string) (manifest saved.Manifest, _ error) {
	if err := s.open(ctx); err != nil {
		return manifest, err
	}
	root, release, err := s.files.Writer().Borrow(ctx, volume.Spec{Workspace: template})
	if err != nil {
		return manifest, err
	}
	defer release()
	if manifest, err = saved.ReadManifest(ctx, vfs.At(s.store, root)); err != nil {
		return manifest, err
	}
	if err := s.Host.CanRestore(manifest.Platform); err != nil {
		return manifest, err
	}
	s.base = manifest.ID
	if err := s.replaceTree(ctx, root, &volume.Snapshot{Name: s.base, Root: root}); err != nil {
		return manifest, err
	}
	return manifest, s.loadMemory(ctx, manifest)
}

func (s *served) replaceTree(ctx context.Context, root volume.Root, keep *volume.Snapshot) error {
	return s.files.Replace(ctx, keep, func(volume.Root) (volume.Root, error) { return root, nil })
}

func (s *served) LoadNew(ctx context.Context) error {
	if err := s.open(ctx); err != nil {
		return err
	}
	r, paths := s.claim.Record(), map[string]string{vmm.DiskFile: filepath.Join(s.dir, vmm.DiskFile)}
	defer func() {
		for _, path := range paths {
			_ = os.Remove(path) // or else it goes with the directory
		}
	}()
	var err error
	if r.Root.Digest == "" {
		paths[vmm.ImageFile] = filepath.Join(s.dir, vmm.ImageFile)
		err = s.Host.MakeBuiltInImage(ctx, paths[vmm.ImageFile])
	} else {
		err = s.Images.PlaceIn(ctx, r, s.files)
	}
	if err == nil {
		err = s.Host.MakeDisk(ctx, paths[vmm.DiskFile], r.DiskBytes)
	}
	if err == nil {
		s.base, err = s.Saved.WriteFirstDisks(ctx, s.files, paths)
	}
	return err
}

func (s *served) LoadDisks(ctx context.Context) (manifest saved.Manifest, err error) {
	if err := s.open(ctx); err != nil {
		return manifest, err
	}
	if manifest, err = saved.ReadManifest(ctx, s.files); err != nil {
		return manifest, err
	}
	if err := s.Saved.FetchFiles(ctx, s.files, s.dir, []string{statedir.JobsFile}); err != nil {
		return manifest, err
	}
	// A save stores its memory as changes to this file, and a VM that boots begins with zeros.
	_, err = s.files.Remove(ctx, vfs.RootIno, vmm.MemoryFile, false)
	if errors.Is(err, fs.ErrNotExist) {
		return manifest, nil
	}
	// The commit keeps the next writer from finding the file half removed, and so from changing the
	// tree that this run's journal goes on from.
	return manifest, cmp.Or(err, s.files.Sweep(ctx), s.files.Writer().Commit(ctx))
}

func (s *served) LoadPaused(ctx context.Context, check func(saved.Manifest) error) (manifest saved.Manifest, err error) {
	if err := s.open(ctx); err != nil {
		return manifest, err
	}
	if manifest, err = saved.ReadManifest(ctx, s.files); err != nil {
		return manifest, err
	}
	if err := check(manifest); err != nil {
		return manifest, err
	}
	return manifest, s.loadMemory(ctx, manifest)
}

// loadMemory offers the saved memory, and fetches the small files that go with it.
func (s *served) loadMemory(ctx context.Context, manifest saved.Manifest) error {
	if err := s.offerMemory(ctx); err != nil {
		return err
	}
	memory, chunks := s.memory, s.workSet.earlier
	s.running.Go(func() { warmWorkingSet(s.background, memory, chunks) })
	return s.Saved.FetchFiles(ctx, s.files, s.dir, append(manifest.SpoolFiles(), vmm.DevicesFile, statedir.JobsFile))
}

// offerMemory names the memory by its manifest, so all the VMs that come from one save share it.
func (s *served) offerMemory(ctx context.Context) error {
	snapshot, err := s.files.Writer().FindSnapshot(ctx, s.base)
	if err != nil {
		return err
	}
	tree := vfs.At(s.store, snapshot.Root)
	file, err := s.offers.file(ctx, tree, vmm.MemoryFile)
	if err != nil {
		return err
	}
	// The snapshot's own name will not do. A boot gives that of an earlier save to whatever it finds.
	manifest, err := saved.ReadManifest(ctx, tree)
	if err != nil {
		return err
	}
	file.scattered, s.names.Memory, s.memory = true, "memory-"+manifest.ID, file
	s.offers.offer(s.names.Memory, file)
	return s.workSet.load(ctx, tree)
}

func (s *served) offerDisks(ctx context.Context) error {
	image, err := s.offers.file(ctx, s.files, vmm.ImageFile)
	if err != nil {
		return err
	}
	disk, err := s.offers.file(ctx, s.files, vmm.DiskFile)
	if err != nil {
		return err
	}
	s.names.Image, s.names.Disk = fmt.Sprint("image-", s.session), fmt.Sprint("disk-", s.session)
	s.offers.offer(s.names.Image, image)
	s.offers.offer(s.names.Disk, writableFile{disk})
	// Few guests need any of this disk, so it is not fetched ahead.
	s.names.Modules = ""
	if modules, err := s.offers.file(ctx, s.files, vmm.ModulesFile); err == nil {
		s.names.Modules, modules.scattered = fmt.Sprint("modules-", s.session), true
		s.offers.offer(s.names.Modules, modules)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	files, afterWorkingSet := []*storedFile{image, disk}, len(s.workSet.earlier) > 0
	if s.memory != nil {
		files = []*storedFile{s.memory, image, disk}
	}
	s.running.Go(func() { s.warmRest(s.background, afterWorkingSet, files) })
	return nil
}

func (s *served) Boot(ctx context.Context) (vmm.Machine, error) {
	s.names.Memory, s.memory = "", nil // that of a template which could not be restored
	r := s.claim.Record().AtBoot()
	if err := s.growDisk(ctx, r.Wanted.DiskBytes); err != nil {
		return nil, fmt.Errorf("grow the root disk: %w", err)
	}
	if err := cmp.Or(s.placeKernel(), s.Saved.SetModules(ctx, s.files, s.Host.ModulesDisk())); err != nil {
		return nil, err
	}
	if err := s.offerDisks(ctx); err != nil {
		return nil, err
	}
	return s.Server.Boot(ctx, s.dir, r.Shape, s.names)
}

// growDisk makes the disk's file at least so long. The agent lets the filesystem follow.
func (s *served) growDisk(ctx context.Context, size int64) error {
	if size == 0 {
		return nil
	}
	disk, err := s.files.Resolve(ctx, vmm.DiskFile)
	if err != nil || disk.Size >= uint64(size) {
		return err
	}
	if _, err := s.files.SetAttr(ctx, disk.Ino, vfs.SetSize, vfs.Inode{Size: uint64(size)}); err != nil {
		return err
	}
	return s.files.Writer().Commit(ctx)
}

func (s *served) Restore(ctx context.Context, savedOn vmm.Platform) (vmm.Machine, error) {
	s.mapsMemory = true
	if err := cmp.Or(s.markDirectory(), s.offerDisks(ctx)); err != nil {
		return nil, err
	}
	shape := s.claim.Record().Shape
	machine, err := s.Server.Restore(ctx, s.dir, shape, savedOn, s.names)
	var ram vmm.RAM
	if err == nil {
		if ram, err = s.Server.OpenRAM(machine, shape); err != nil {
			machine.Kill()
		}
	}
	if err != nil {
		return nil, errors.Join(err, s.startOver())
	}
	s.running.Go(func() {
		defer ram.Close()
		s.workSet.record(s.background, ram)
	})
	return machine, nil
}

// startOver makes LoadNew possible after a failed Restore. The kernel may still have pages of the
// disks, so their names must not be used for other content.
func (s *served) startOver() error {
	s.stopServing()
	s.background, s.cancel = context.WithCancel(context.Background())
	s.workSet.earlier = nil
	err := saved.Close(s.guest.Daemon, s.claim, s.files)
	s.files, s.session, s.mapsMemory = nil, volume.NewToken(), false
	return err
}

func (s *served) Adopt(ctx context.Context) error {
	if s.files == nil {
		left, err := statedir.ReadServed(s.dir)
		if err != nil {
			return fmt.Errorf("%w: %w", volume.ErrSessionEnded, err)
		}
		if s.files, err = s.Saved.Reopen(ctx, s.claim, left.Session); err != nil {
			return err
		}
		s.session, s.mapsMemory = left.Session, left.MapsMemory
	}
	if err := s.markDirectory(); err != nil {
		return err
	}
	if s.mapsMemory {
		if err := s.offerMemory(ctx); err != nil {
			return fmt.Errorf("find the memory that it began with: %w", err)
		}
	}
	return s.offerDisks(ctx)
}

func (s *served) stopServing() {
	s.cancel()
	s.offers.withdrawAll()
	s.running.Wait()
}

func (s *served) Close(ctx context.Context) error {
	s.stopServing()
	s.dropCapture()
	if s.files == nil {
		return nil
	}
	if s.claim.Record().State == model.Removing {
		s.files.Writer().Discard()
		s.files = nil
		return nil
	}
	// Only once the record names the last save is it certain that the base is of no more use.
	if r := s.claim.Record(); r.Saved == s.lastSaved && s.lastSaved != "" {
		s.prune(ctx, r)
	}
	files := s.files
	s.files = nil
	return saved.Close(ctx, s.claim, files)
}

// prune leaves a failure to the next run, since the snapshots only take space.
func (s *served) prune(ctx context.Context, r record.Record, spare ...string) {
	if err := s.Saved.Prune(ctx, s.files, r, append(spare, r.Saved)...); err != nil && !errors.Is(err, volume.ErrLeaseLost) {
		s.log.Warn("cannot remove an earlier state of a VM", "error", err)
	}
}
