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

// warmRest fetches files into the host's cache, so that a later outage of the store stops nothing.
// It ends at half of what the cache holds. More would only push out what came first.
func warmRest(ctx context.Context, afterWorkingSet bool, files []*storedFile) {
	if afterWorkingSet && !sleep(ctx, headStart) {
		return
	}
	store := files[0].tree.Store()
	room := store.Config().CacheSize / 2
	for _, file := range files {
		for offset := int64(0); offset < file.size && room > 0 && ctx.Err() == nil; {
			blobs, err := file.tree.Blobs(ctx, file.ino, vfs.Range{Offset: uint64(offset), Length: warmingStep})
			if err == nil {
				err = store.Packs().Cache(ctx, blobs, backgroundRequests)
			}
			// Damage is reported if the guest reads that part.
			if err != nil && !errors.Is(err, pack.ErrDamaged) {
				sleep(ctx, warmingRetry)
				continue
			}
			offset += warmingStep
			for _, blob := range blobs {
				room -= int64(blob.Stored)
			}
		}
	}
}
