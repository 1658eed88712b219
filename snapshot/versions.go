package snapshot

import (
	"context"
	"fmt"
	"strings"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
)

// collectorsHead is written by every collection, so it shows what a write does to the bucket now.
var collectorsHead = headsFolder + "/" + volume.InternalName("gc", "lease")

// withVersions calls collect, and then corrects its result for a bucket that keeps old versions,
// which it purges if asked to. A bucket that refuses any of this gets a note, not an error.
func (c *collector) withVersions(ctx context.Context, collect func() error) error {
	versions, namespace := objstore.FindVersions(ctx, c.store.Objects(), c.store.Key(collectorsHead)), c.store.Key("")
	r, purge := &c.result, c.opts.PurgeVersions
	if !versions.Kept() && (!purge || versions.State == objstore.VersioningOff) {
		return collect()
	}
	var limit int64
	if !purge {
		limit = objstore.QuickCount
	}
	// What a delete frees depends on when its object was written, so only two counts can tell.
	measured := !c.opts.DryRun && (purge || versions.State == objstore.VersioningSuspended)
	var before objstore.OldVersions
	if measured {
		before = versions.Count(ctx, namespace, limit)
	}
	err := collect()
	deleted := r.FreedBytes
	if versions.Kept() {
		r.Versioning, r.FreedBytes = versions.State, 0
	}
	if err != nil {
		return err
	}

	var purged, probes objstore.Purged
	if purge {
		purged = versions.Purge(ctx, namespace, c.ownership, c.opts.DryRun)
		probes = versions.PurgeProbes(ctx, c.opts.DryRun) // which keys for one namespace may not
		r.PurgedVersions = purged.Count + probes.Count
	}
	after := versions.Count(ctx, namespace, limit)
	if measured && before.Err == nil && after.Err == nil && !before.More && !after.More {
		r.FreedBytes = max(0, before.Bytes+before.CurrentBytes-after.Bytes-after.CurrentBytes)
	} else if c.opts.DryRun && purge && purged.Err == nil {
		r.FreedBytes = deleted + purged.Bytes
	}
	r.FreedBytes, r.VersionBytes = r.FreedBytes+probes.Bytes, after.Bytes
	r.VersionsNote, r.LifecycleRule = versions.Advice(ctx, after)
	if purged.Err != nil {
		r.VersionsNote = strings.TrimSuffix(fmt.Sprintf("some old versions were not purged (%v); %s", purged.Err, r.VersionsNote), "; ")
	} else if purge && !c.opts.DryRun && after.Bytes == 0 {
		r.VersionsNote, r.LifecycleRule = "", ""
	}
	return ctx.Err()
}

func (c *collector) ownership(key string) objstore.Ownership {
	switch folderOf(strings.TrimPrefix(key, c.store.Key(""))) {
	case "":
		return objstore.Foreign
	case packsFolder:
		return objstore.Final
	}
	return objstore.Rewritten
}
