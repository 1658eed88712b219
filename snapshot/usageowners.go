package snapshot

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
)

// owner is an OwnerUsage that is being counted, with the workspaces that it consists of.
type owner struct {
	OwnerUsage
	category string
	heads    []*volume.Head
}

func newOwner(kind, category, name string) *owner {
	return &owner{OwnerUsage: OwnerUsage{Kind: kind, Name: name}, category: category}
}

const (
	// maxOwnerReads bounds the records, or snapshot tables, that are read at a time.
	maxOwnerReads = 16
	// minLiveRecord is the least size, apart from its name, of a sandbox's record that is no tombstone.
	minLiveRecord = 220
)

// findOwners gives each workspace among heads to an owner that is named as users know it.
func findOwners(ctx context.Context, s *volume.Store, heads []*volume.Head, objects []objstore.Info) (owners []*owner, _ error) {
	byID, err := readOwners(ctx, s, objects)
	if err != nil {
		return nil, err
	}
	for _, h := range heads {
		if h.State == volume.Deleted {
			continue
		}
		purpose, rest, _ := strings.Cut(h.Name, ".")
		id, _, _ := strings.Cut(rest, "-") // a recovery workspace has more
		o := byID[id]
		switch {
		case !volume.IsInternal(h.Name):
			o = newOwner("workspace", UsageWorkspaces, h.Name)
		case purpose == "_template":
			o = newOwner("template", UsageTemplates, "template-"+rest)
		case purpose == "_modules": // it goes with the last template that came from it
			o = newOwner("template", UsageTemplates, "modules-"+rest)
		case o == nil && purpose == "_image":
			o = newOwner("image", UsageImages, "sha256:"+rest)
		case o == nil:
			o = newOwner("internal", UsageInternal, h.Name)
		}
		if len(o.heads) == 0 {
			owners = append(owners, o)
		}
		o.heads = append(o.heads, h)
	}
	return owners, nil
}

// readOwners returns the sandboxes, checkpoints and images, by the ID or digest that names their
// workspaces. Package sandbox writes their records. One that makes no sense here names nothing.
func readOwners(ctx context.Context, s *volume.Store, objects []objstore.Info) (map[string]*owner, error) {
	kinds := map[string]string{"sandboxes": "sandbox", "checkpoints": "checkpoint", "images": "image"} // by folder, which is also the category
	type record struct {
		folder, key      string
		Name, ID, Digest string
	}
	var records []*record
	for _, object := range objects {
		path, inside := strings.CutPrefix(object.Key, s.Key(""))
		folder := folderOf(path)
		isTombstone := folder != "images" && object.Size < int64(minLiveRecord+len(path)-len(folder+"/"))
		if inside && kinds[folder] != "" && !isTombstone {
			records = append(records, &record{folder: folder, key: object.Key})
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxOwnerReads)
	for _, r := range records {
		group.Go(func() error {
			data, _, err := s.Objects().Get(ctx, r.key, objstore.Range{})
			if errors.Is(err, objstore.ErrNotFound) {
				return nil
			}
			_ = json.Unmarshal(data, r)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	slices.SortFunc(records, func(a, b *record) int { return cmp.Compare(a.Name, b.Name) })
	byID := map[string]*owner{}
	for _, r := range records {
		id := cmp.Or(r.ID, strings.TrimPrefix(r.Digest, "sha256:"))
		if o := byID[id]; o != nil {
			o.Name += ", " + r.Name // an image may have several
		} else if id != "" {
			byID[id] = newOwner(kinds[r.folder], r.folder, r.Name)
		}
	}
	return byID, nil
}

// member is a number in a sharing.
type member struct {
	owner int32
	part  int // among the owner's, or noPart
}

const noPart = -1

// divide fills in the owners' parts and sizes, and counts the bytes that they share.
func (a *accountant) divide(ctx context.Context, shares *sharing, owners []*owner) error {
	members, err := a.addOwners(ctx, shares, owners)
	if err == nil {
		err = shares.walk(ctx)
	}
	if err != nil {
		return err
	}
	if shares.damaged {
		a.noteDamage()
	}
	// Readers come last, and make nothing shared. One may pin what is partly gone.
	pins, err := a.store.Pins(ctx)
	for _, pin := range pins {
		if time.Now().Before(pin.Expires) {
			shares.add(len(members), []pack.Ref{pin.Root}, nil)
		}
	}
	if err := errors.Join(err, shares.walk(ctx)); err != nil {
		return err
	}

	lastMember := int32(len(members) - 1)
	byMember, byOwner, onlyMember := newSpanSums(len(members)), newSpanSums(len(owners)), make([]int64, len(members))
	shares.each(func(spans []span, bytes int64) {
		if len(spans) == 0 || spans[0].first > lastMember {
			a.bytes[UsageReaders] += bytes
			return
		}
		first, last, counted := spans[0].first, int32(0), int32(-1)
		for _, s := range spans {
			if s.first <= lastMember {
				last = min(s.last, lastMember)
				byMember.add(s.first, last, bytes)
				byOwner.add(max(members[s.first].owner, counted+1), members[last].owner, bytes)
				counted = members[last].owner
			}
		}
		if first == last {
			onlyMember[first] += bytes
		}
		if members[first].owner == members[last].owner {
			owners[members[first].owner].ExclusiveBytes += bytes
		} else {
			a.bytes[UsageShared] += bytes
		}
	})
	for i, total := range byOwner.totals()[:len(owners)] {
		owners[i].Bytes, owners[i].SharedBytes = total, total-owners[i].ExclusiveBytes
	}
	for i, total := range byMember.totals()[:len(members)] {
		if m := members[i]; m.part != noPart {
			p := &owners[m.owner].Parts[m.part]
			p.Bytes, p.ExclusiveBytes, p.SharedBytes = total, onlyMember[i], total-onlyMember[i]
		}
	}
	return nil
}

// addOwners numbers the owners' trees, in order, and adds them to shares.
func (a *accountant) addOwners(ctx context.Context, shares *sharing, owners []*owner) (members []member, _ error) {
	tables := map[*volume.Head]*[]volume.Snapshot{}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxOwnerReads)
	for _, o := range owners {
		for _, h := range o.heads {
			table := new([]volume.Snapshot)
			tables[h] = table
			group.Go(func() (err error) {
				if *table, err = a.store.Snapshots(ctx, h.Snapshots); errors.Is(err, pack.ErrDamaged) {
					return nil // the walk meets that too
				}
				return err
			})
		}
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}

	for i, o := range owners {
		addPart := func(part PartUsage, trees, blobs []pack.Ref) {
			shares.add(len(members), trees, blobs)
			members, o.Parts = append(members, member{int32(i), len(o.Parts)}), append(o.Parts, part)
		}
		for _, h := range o.heads {
			kind, trees := "files", []pack.Ref{h.Root.Ref}
			if h.Lease != nil {
				trees = append(trees, h.Lease.Pinned...)
			}
			if !volume.HasUsersFiles(h.Name) {
				kind = "machine"
			}
			ancestors := volume.TreesOf(h.Ancestors)
			for _, s := range *tables[h] {
				ancestors = append(ancestors, volume.TreesOf(s.Ancestors)...)
				if kind == "machine" { // whose snapshots users never see
					trees = append(trees, s.Root.Ref)
				} else {
					addPart(PartUsage{Kind: "snapshot", Snapshot: s.Name}, []pack.Ref{s.Root.Ref}, nil)
				}
			}
			if len(ancestors) > 0 {
				addPart(PartUsage{Kind: "ancestors"}, ancestors, nil)
			}
			addPart(PartUsage{Kind: kind}, trees, h.LogBlobs)
			shares.addTable(len(members), h.Snapshots)
			members = append(members, member{int32(i), noPart})
		}
	}
	return members, nil
}
