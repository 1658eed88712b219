package machine

import (
	"context"
	"errors"
	"time"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

const (
	// The working set is urgent. The rest must leave the link and the CPUs to the guest.
	workingSetRequests, backgroundRequests = 16, 2

	// headStart is how long the rest waits after a resume that has a working set.
	headStart = 2 * time.Second

	warmingStep  = 64 << 20 // how much of a file is looked up at once
	warmingRetry = 5 * time.Second
)

// warmWorkingSet fetches the chunks of memory that a guest is about to ask for. It leaves a failure
// to the guest's own reads.
func warmWorkingSet(ctx context.Context, memory *storedFile, chunks []uint32) {
	var all []pack.Ref
	for _, chunk := range chunks {
		blobs, err := memory.tree.Blobs(ctx, memory.ino, vfs.Range{Offset: uint64(chunk) * volume.ChunkSize, Length: volume.ChunkSize})
		if err != nil {
			return
		}
		all = append(all, blobs...)
	}
	_ = memory.tree.Store().Packs().Cache(ctx, all, workingSetRequests)
}

// warmRest fetches a VM's files into the host's cache, so that a later outage of the store stops
// nothing. It returns when ctx has ended, and then gives the VM's share of the cache back.
func (p *Provider) warmRest(ctx context.Context, afterWorkingSet bool, files []*storedFile) {
	if afterWorkingSet && !sleep(ctx, headStart) {
		return
	}
	var share int64
	for _, file := range files {
		for offset := int64(0); offset < file.size && ctx.Err() == nil; {
			fetched, err := p.warm(ctx, file, vfs.Range{Offset: uint64(offset), Length: warmingStep})
			share += fetched
			// Damage is reported if the guest reads that part.
			if err == nil || errors.Is(err, pack.ErrDamaged) {
				offset += warmingStep
			} else {
				sleep(ctx, warmingRetry) // the store may come back, or another VM end
			}
		}
	}
	<-ctx.Done()
	p.warmed.Add(-share)
}

var errCacheFull = errors.New("the running VMs have their share of the cache")

// warm fetches a part of a file, and returns what it has added to p.warmed. All the VMs together
// get three quarters of the cache. More would only push out what came first.
func (p *Provider) warm(ctx context.Context, file *storedFile, part vfs.Range) (int64, error) {
	store := file.tree.Store()
	blobs, err := file.tree.Blobs(ctx, file.ino, part)
	if err != nil {
		return 0, err
	}
	bytes := store.Packs().Uncached(blobs)
	if total := p.warmed.Add(bytes); bytes > 0 && total > store.Config().CacheSize/4*3 {
		err = errCacheFull
	} else {
		err = store.Packs().Cache(ctx, blobs, backgroundRequests)
	}
	if err != nil {
		p.warmed.Add(-bytes)
		return 0, err
	}
	return bytes, nil
}
