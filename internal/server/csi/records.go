package csi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/snapshot"
)

// kind is the key prefix in the store for one kind of record.
type kind string

const (
	volumes   kind = "csi/volumes/"
	snapshots kind = "csi/snapshots/"
)

// record says that the driver created a workspace, and for which request. It is written before the
// workspace is created, and deleted after the workspace is.
type record struct {
	Format int    `json:"format"`
	Name   string `json:"name"`             // as the orchestrator gave it
	Source string `json:"source,omitempty"` // what the workspace is a fork of
	// ID is the workspace's ID. It is set once the workspace is complete.
	ID      volume.Token `json:"id,omitempty"`
	Created time.Time    `json:"created,omitzero"`
	// Bytes is a volume's quota, or the data in a snapshot.
	Bytes      int64             `json:"bytes"`
	Parameters map[string]string `json:"parameters,omitempty"`

	workspace, key, etag string
}

// matches reports whether h is the workspace that was created for r, and not one that somebody else
// created under the same name.
func (r *record) matches(h *volume.Head) bool {
	if r.ID != 0 {
		return h.State == volume.Live && h.ID == r.ID
	}
	return h.State == volume.Live && h.Origin == r.Source && (r.Source != "" || h.Root.Inodes <= 1 && !h.HasLog())
}

// readRecord returns the record of a workspace, or nil if there is none.
func readRecord(ctx context.Context, s *volume.Store, k kind, workspace string) (*record, error) {
	r := &record{workspace: workspace, key: s.Key(string(k) + workspace)}
	data, info, err := s.Objects().Get(ctx, r.key, objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return nil, nil
	} else if err == nil {
		err = volume.DecodeVersioned(data, r)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", r.key, err)
	}
	r.etag = info.ETag
	return r, nil
}

// write stores the record. It fails if the stored one has changed since it was read.
func (r *record) write(ctx context.Context, s *volume.Store) error {
	r.Format = volume.FormatVersion
	data, err := json.Marshal(r)
	if err == nil {
		r.etag, err = s.Objects().Put(ctx, r.key, data, objstore.Condition{Absent: r.etag == "", ETag: r.etag})
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", r.key, err)
	}
	return nil
}

// findVolume returns the head of a volume that exists, and its record if the driver made it.
func findVolume(ctx context.Context, s *volume.Store, id string) (*volume.Head, *record, error) {
	spec, err := parseID(id)
	if err != nil {
		return nil, nil, err
	}
	h, err := s.LiveHead(ctx, spec.Workspace)
	if err != nil {
		return nil, nil, err
	} else if spec.Snapshot != "" {
		_, err = s.Resolve(ctx, spec)
		return h, nil, err
	}
	r, err := readRecord(ctx, s, volumes, id)
	if r != nil && !r.matches(h) {
		r = nil
	}
	return h, r, err
}

// provide returns the record of the workspace for a request, and creates both if needed. It is
// idempotent, so it may be interrupted anywhere and called again. build creates the workspace;
// exists tells it that an earlier attempt already did.
func (c *controller) provide(ctx context.Context, k kind, want record, build func(r *record, exists bool) error) (*record, error) {
	want.workspace = workspaceFor(want.Name)
	want.key = c.store.Key(string(k) + want.workspace)
	release, err := c.locks.take(want.workspace)
	if err != nil {
		return nil, err
	}
	defer release()
	r, err := readRecord(ctx, c.store, k, want.workspace)
	if err != nil {
		return nil, err
	}
	h, err := c.store.ReadHead(ctx, want.workspace)
	if err == nil && r == nil && h.State == volume.Live { // another controller may just have made both
		r, err = readRecord(ctx, c.store, k, want.workspace)
	}
	if err != nil {
		return nil, err
	}
	taken := status.Errorf(codes.AlreadyExists, "workspace %s exists, and was not made for this request: choose another name, or remove it", want.workspace)
	exists := h.State == volume.Live
	switch {
	case !exists:
		if r != nil {
			want.etag = r.etag
		}
		r = &want
		if err := r.write(ctx, c.store); err != nil {
			return nil, err
		}
	case r == nil || !r.matches(h) || r.Name != want.Name || r.Source != want.Source || !maps.Equal(r.Parameters, want.Parameters):
		return nil, taken
	case r.ID != 0:
		return r, nil
	}
	if err := build(r, exists); errors.Is(err, volume.ErrExists) {
		return nil, status.Errorf(codes.Aborted, "workspace %s was made during the call: try again", r.workspace)
	} else if err != nil {
		// After these codes the orchestrator gives up, and never asks for a removal.
		if code := statusOf(err).Code(); !exists && (code == codes.NotFound || code == codes.OutOfRange) {
			_ = c.store.Objects().Delete(ctx, r.key) // if this fails, the incomplete record is never listed
		}
		return nil, err
	}
	if h, err = c.store.LiveHead(ctx, r.workspace); err != nil {
		return nil, err
	} else if !r.matches(h) {
		return nil, taken
	}
	r.ID, r.Created = h.ID, h.Created
	c.store.Log().Info("made a workspace", "workspace", r.workspace, "source", r.Source)
	return r, r.write(ctx, c.store)
}

// discard removes a workspace and its record, but only if the driver created that workspace.
func (c *controller) discard(ctx context.Context, k kind, workspace string) error {
	if volume.CheckName("workspace", workspace) != nil {
		return nil
	}
	release, err := c.locks.take(workspace)
	if err != nil {
		return err
	}
	defer release()
	r, err := readRecord(ctx, c.store, k, workspace)
	if r == nil {
		return err
	}
	h, err := c.store.ReadHead(ctx, workspace)
	if err != nil {
		return err
	}
	if r.matches(h) {
		if err := snapshot.Remove(ctx, (*fs.Store)(c.store), workspace); err != nil {
			return err
		}
		c.store.Log().Info("removed a workspace", "workspace", workspace)
	}
	return c.store.Objects().Delete(ctx, r.key)
}

const (
	tokenPrefix = "from:"
	// maxPage keeps a reply within the 4 MiB that gRPC clients accept.
	maxPage = 5000
)

// page lists the complete records that match, sorted by workspace, and returns the token of the
// next page.
func (c *controller) page(ctx context.Context, k kind, token string, size int32, match func(*record) bool) (found []*record, next string, err error) {
	from, ours := strings.CutPrefix(token, tokenPrefix)
	if token != "" && !ours {
		return nil, "", status.Errorf(codes.Aborted, "starting token %.60q is not from this driver: start the list again", token)
	}
	if size < 0 {
		return nil, "", invalid("the number of entries cannot be negative")
	}
	if size == 0 || size > maxPage {
		size = maxPage
	}
	folder := c.store.Key(string(k))
	infos, err := c.store.Objects().List(ctx, folder)
	if err != nil {
		return nil, "", err
	}
	for len(infos) > 0 && infos[0].Key < folder+from {
		infos = infos[1:]
	}
	const readsAtOnce = 16
	for ; len(infos) > 0; infos = infos[min(readsAtOnce, len(infos)):] {
		batch := make([]*record, min(readsAtOnce, len(infos)))
		var reads errgroup.Group
		for i := range batch {
			reads.Go(func() (err error) {
				batch[i], err = readRecord(ctx, c.store, k, strings.TrimPrefix(infos[i].Key, folder))
				return err
			})
		}
		if err := reads.Wait(); err != nil {
			return nil, "", err
		}
		for _, r := range batch {
			if r == nil || r.ID == 0 || !match(r) {
				continue
			} else if len(found) == int(size) {
				return found, tokenPrefix + r.workspace, nil
			}
			found = append(found, r)
		}
	}
	return found, "", nil
}
