package volume

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// A tombstone is the head of a removed workspace. It is stored with only the members that a reader
// of format 1 needs, so it always has the same size, and every other head is more than twice as
// long. A listing therefore shows which heads are tombstones, and nobody has to read them.
//
// Its tokens differ for each life of a name. So its ETag does too, however the store makes those.

// tombstoneSize must match exactly, so that a head which was cut short still counts as damaged.
const tombstoneSize = 126

// bury turns the head into a tombstone.
func (h *Head) bury() {
	// A collector of format 1 may have read the head before a borrowing. A new ID makes it list
	// the heads again, and so find any fork that has the borrowed tree.
	h.State, h.ID, h.Snapshots = Deleted, NewToken(), pack.Ref{}
}

func (h *Head) tombstoneLine() []byte {
	return fmt.Appendf(nil, `{"format":%d,"hash":%q,"chunk_size":%d,"state":%q,"id":"%s","epoch":"%s"}`+"\n",
		FormatVersion, pack.HashName, ChunkSize, Deleted, h.ID, h.Epoch)
}

// IsTombstone reports whether the listing of a head shows it to be a tombstone. Those of the last
// release are longer, and must be read.
func IsTombstone(listed objstore.Info) bool { return listed.Size == tombstoneSize && listed.ETag != "" }

// IsLongTombstone reports whether the last release has removed the workspace.
func (h *Head) IsLongTombstone() bool { return h.State == Deleted && h.size > tombstoneSize }

// listedTombstone returns a tombstone without reading it. Its ID is made from its ETag. Like the
// stored ID, that changes if the name is used and removed again, which the collector must notice.
func listedTombstone(name string, listed objstore.Info) *Head {
	sum := pack.Sum([]byte(name + "/" + listed.ETag))
	return &Head{
		Format: FormatVersion, State: Deleted, ID: Token(binary.BigEndian.Uint64(sum[:])),
		Name: name, ETag: listed.ETag, Modified: listed.Modified,
	}
}

// shrinkTombstones rewrites the long tombstones among heads, unless they have changed since.
func (s *Store) shrinkTombstones(ctx context.Context, heads []*Head) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxHeadRequests)
	for _, h := range heads {
		if !h.IsLongTombstone() {
			continue
		}
		group.Go(func() error {
			if _, err := s.putHead(ctx, new(*h)); !errors.Is(err, objstore.ErrConflict) {
				return err
			}
			return nil
		})
	}
	return group.Wait()
}

// TidyRemoved clears up after the removed workspaces among heads, which may be out of date. It
// shrinks their tombstones, and removes their directories on this host. A journal that has any
// record is set aside instead: see Stranded.
func (s *Store) TidyRemoved(ctx context.Context, heads []*Head) error {
	local := map[string]bool{}
	for _, name := range s.LocalNames() {
		local[name] = true
	}
	for _, h := range heads {
		if h.State != Deleted || !local[h.Name] {
			continue
		}
		if _, err := s.recoverOthers(ctx, h.Name, Options{}); err != nil {
			s.Log().Warn("cannot clear the local directory of a removed workspace", "workspace", h.Name, "error", err)
		}
	}
	return s.shrinkTombstones(ctx, heads)
}
