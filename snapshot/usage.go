package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// UsageOptions configures Usage.
type UsageOptions struct {
	// Name leaves only the workspace, or other owner, of that name in Owners. The rest of the result
	// stays the same.
	Name string
	// NamespaceOnly leaves out all that lies outside the namespace.
	NamespaceOnly bool
}

// StoreUsage says what takes up a store. All sizes are as stored, after compression.
type StoreUsage struct {
	TotalBytes int64 `json:"total_bytes"`
	// Categories has every category, always in the same order. They add up to TotalBytes.
	Categories []UsageCategory `json:"categories"`
	// Owners has the largest first.
	Owners []OwnerUsage `json:"owners"`
	// CollectableBytes is the garbage that GC removes once its grace period is over.
	CollectableBytes int64 `json:"collectable_bytes"`
	// Versioning and LifecycleRule are as in Collected.
	Versioning    string `json:"versioning,omitempty"`
	LifecycleRule string `json:"lifecycle_rule,omitempty"`
	// Notes says what could not be counted, and what to do about old versions.
	Notes []string `json:"notes,omitempty"`
}

// UsageCategory is one share of a store. Each byte is in exactly one.
type UsageCategory struct {
	Name  string `json:"name"`
	Bytes int64  `json:"bytes"`
}

// OwnerUsage is what a workspace, a sandbox, a checkpoint, an image or a template needs.
type OwnerUsage struct {
	// Kind is one of those words, or "internal" for a workspace of these programs that none of them owns.
	Kind string `json:"kind"`
	Name string `json:"name"`
	// Bytes is all that it needs. Removing it would make garbage of ExclusiveBytes; other owners
	// need SharedBytes too.
	Bytes          int64 `json:"bytes"`
	ExclusiveBytes int64 `json:"exclusive_bytes"`
	SharedBytes    int64 `json:"shared_bytes"`
	// Parts overlap, so they do not add up.
	Parts []PartUsage `json:"parts"`
}

// PartUsage is like OwnerUsage for a part of an owner. What it shares with other parts counts as shared.
type PartUsage struct {
	// Kind is "files" for a workspace as it is now, "snapshot", "ancestors" for the trees that it
	// and its snapshots keep for merges, or "machine" for disks and memory.
	Kind           string `json:"kind"`
	Snapshot       string `json:"snapshot,omitempty"`
	Bytes          int64  `json:"bytes"`
	ExclusiveBytes int64  `json:"exclusive_bytes"`
	SharedBytes    int64  `json:"shared_bytes"`
}

// The categories. The first six have the exclusive bytes of the owners of one kind.
const (
	UsageWorkspaces  = "workspaces"
	UsageSandboxes   = "sandboxes"
	UsageCheckpoints = "checkpoints"
	UsageImages      = "images"
	UsageTemplates   = "templates"
	UsageInternal    = "internal"

	UsageShared     = "shared"             // what several owners need
	UsageReaders    = "readers"            // what only readers' pins keep
	UsageCommitting = "committing"         // packs that a writer has uploaded, and may yet publish
	UsageGarbage    = "garbage"            // the rest of the packs
	UsageRecords    = "records"            // tombstones, and the records of sandboxes and the like
	UsageIndexes    = "indexes"            // the ends of packs, the forwarding table and the collector's lists
	UsageVersions   = "old_versions"       // on a versioned bucket
	UsageUploads    = "unfinished_uploads" // which no listing shows
	UsageNamespaces = "other_namespaces"
	UsageForeign    = "foreign" // objects that these programs have not written
)

var usageCategories = []string{
	UsageWorkspaces, UsageSandboxes, UsageCheckpoints, UsageImages, UsageTemplates, UsageInternal, UsageShared, UsageReaders,
	UsageCommitting, UsageGarbage, UsageRecords, UsageIndexes, UsageVersions, UsageUploads, UsageNamespaces, UsageForeign,
}

// Usage accounts for every byte under a store's prefix. It reads the namespace's trees but no files,
// and writes nothing. What others change meanwhile may be counted in the wrong category.
func Usage(ctx context.Context, s *fs.Store, opts UsageOptions) (StoreUsage, error) {
	a := &accountant{store: inner(s), bytes: map[string]int64{}}
	// Listing after the heads and the forwarding table were read finds every pack that they lead to.
	heads, err := a.store.Heads(ctx, nil)
	if err != nil {
		return StoreUsage{}, err
	}
	forwarding, err := a.store.Packs().LoadForwarding(ctx)
	if errors.Is(err, pack.ErrDamaged) {
		forwarding = &pack.Forwarding{}
		a.noteDamage()
	} else if err != nil {
		return StoreUsage{}, err
	}
	scope, objects, err := a.list(ctx, opts.NamespaceOnly)
	if err != nil {
		return StoreUsage{}, err
	}
	owners, err := findOwners(ctx, a.store, heads, objects)
	if err != nil {
		return StoreUsage{}, err
	}
	wanted := func(o *owner) bool { return opts.Name == "" || o.Name == opts.Name }
	if opts.Name != "" && !slices.ContainsFunc(owners, wanted) {
		return StoreUsage{}, fmt.Errorf("workspace %.120q: %w: `wsfs du` shows what exists", opts.Name, fs.ErrNotFound)
	}
	shares := newSharing(a.store, forwarding)
	if err := a.divide(ctx, shares, owners); err != nil {
		return StoreUsage{}, err
	}
	a.countObjects(objects, owners, shares)
	if err := a.countCollectable(ctx); err != nil {
		return StoreUsage{}, err
	}
	a.countUnlisted(ctx, scope)

	a.result.Owners = []OwnerUsage{}
	for _, o := range owners {
		a.bytes[o.category] += o.ExclusiveBytes
		if wanted(o) {
			a.result.Owners = append(a.result.Owners, o.OwnerUsage)
		}
	}
	slices.SortFunc(a.result.Owners, func(a, b OwnerUsage) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Kind, b.Kind))
	})
	for _, name := range usageCategories {
		a.result.Categories = append(a.result.Categories, UsageCategory{name, a.bytes[name]})
		a.result.TotalBytes += a.bytes[name]
	}
	return a.result, ctx.Err()
}

type accountant struct {
	store  *volume.Store
	bytes  map[string]int64 // by category
	result StoreUsage
}

func (a *accountant) notef(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(a.result.Notes, note) {
		a.result.Notes = append(a.result.Notes, note)
	}
}

func (a *accountant) noteDamage() {
	a.notef("some data is missing or damaged, so the shares are not exact; `wsfs fsck` tells more")
}

// list returns the objects of the whole store if it can, and the prefix that it has listed.
func (a *accountant) list(ctx context.Context, namespaceOnly bool) (scope string, objects []objstore.Info, err error) {
	if !namespaceOnly {
		objects, err = a.store.Objects().List(ctx, "")
		if !errors.Is(err, objstore.ErrDenied) && !errors.Is(err, objstore.ErrForeign) {
			return "", objects, err
		}
		a.notef("only this namespace is counted, since the rest cannot be listed: %v", err)
	}
	scope = a.store.Key("")
	objects, err = a.store.Objects().List(ctx, scope)
	return scope, objects, err
}

// countObjects counts a listing. The blobs of shares have been counted already.
func (a *accountant) countObjects(objects []objstore.Info, owners []*owner, shares *sharing) {
	ownerOf, firstUnpublished := map[string]*owner{}, map[uint64]uint32{}
	for _, o := range owners {
		for _, h := range o.heads {
			ownerOf[h.Name] = o
			if h.Lease != nil {
				firstUnpublished[uint64(h.Epoch)] = h.Lease.Packs
			}
		}
	}
	var live int64
	liveIn := map[pack.ID]int64{}
	for key, b := range shares.blobs {
		liveIn[key.pack] += int64(b.bytes)
		live += int64(b.bytes)
	}
	for _, object := range objects {
		path, inside := strings.CutPrefix(object.Key, a.store.Key(""))
		folder, name := folderOf(path), path[strings.LastIndexByte(path, '/')+1:]
		id, isPack := pack.ParseID(name)
		switch o := ownerOf[name]; {
		case !inside:
			a.bytes[categoryOutside(object.Key)] += object.Size
		case folder == "":
			a.bytes[UsageForeign] += object.Size
		case folder == headsFolder && o != nil:
			o.Bytes, o.ExclusiveBytes = o.Bytes+object.Size, o.ExclusiveBytes+object.Size
		case folder == packsFolder && isPack:
			rest := object.Size
			if n := liveIn[id]; n > 0 {
				a.bytes[UsageIndexes] += pack.FooterSize
				rest, live = rest-n-pack.FooterSize, live-n
			}
			if first, running := firstUnpublished[id.Epoch]; running && id.Seq >= first || shares.forwarding.MayIntroduce(id) {
				a.bytes[UsageCommitting] += rest
			} else {
				a.bytes[UsageGarbage] += rest
			}
		case folder == packsFolder || folder == collectorFolder:
			a.bytes[UsageIndexes] += object.Size
		default:
			a.bytes[UsageRecords] += object.Size
		}
	}
	// What is left is in no pack that was listed, so it has been counted but takes no space.
	a.bytes[UsageGarbage] -= live
	if live > 0 || a.bytes[UsageGarbage] < 0 {
		a.noteDamage()
	}
	a.bytes[UsageGarbage] = max(0, a.bytes[UsageGarbage])
}

// categoryOutside returns the category of a key that is not in the namespace.
func categoryOutside(key string) string {
	switch {
	case strings.HasPrefix(key, "ns/") && strings.Count(key, "/") > 1:
		return UsageNamespaces
	case key == objstore.MarkerKey || objstore.IsProbe(key):
		return UsageRecords
	}
	return UsageForeign
}

// countCollectable asks the collector itself, which leaves garbage that is not worth a pack's rewriting.
func (a *accountant) countCollectable(ctx context.Context) error {
	if a.bytes[UsageGarbage] == 0 {
		return nil
	}
	c, err := newCollector(a.store, GCOptions{DryRun: true})
	if err == nil {
		err = c.collect(ctx)
		a.result.CollectableBytes = min(c.result.FreedBytes, a.bytes[UsageGarbage])
	}
	if errors.Is(err, pack.ErrDamaged) || errors.Is(err, fs.ErrInUse) {
		a.notef("gc would free nothing now: %v", err)
		return nil
	}
	return err
}

// countUnlisted counts what a plain listing does not show.
func (a *accountant) countUnlisted(ctx context.Context, scope string) {
	versions := objstore.FindVersions(ctx, a.store.Objects(), a.store.Key(collectorsHead))
	old := versions.Count(ctx, scope, 0)
	note, rule := versions.Advice(ctx, old)
	if note != "" {
		a.notef("%s", note)
	} else if old.Err != nil {
		a.notef("if the bucket is versioned, its old versions are not counted: %v", old.Err)
	}
	if versions.Kept() {
		a.result.Versioning = versions.State
	}
	a.bytes[UsageVersions], a.result.LifecycleRule = old.Bytes, rule

	var err error
	if a.bytes[UsageUploads], err = objstore.Unfinished(ctx, a.store.Objects(), scope); err != nil {
		a.notef("unfinished uploads are not counted: %v", err)
	}
}
