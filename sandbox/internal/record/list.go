package record

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/sandbox/model"
)

const (
	// Readers is how many objects a listing reads at once.
	Readers = 32

	// listMemory bounds what listings remember. An entry costs listedCost, and a
	// sandbox's also twice the size of its record.
	listMemory, listedCost = 128 << 20, 256
)

// listed is what a listing has learnt from one version of a record.
type listed struct {
	etag  string
	until time.Time // when its lease ends, if it has one

	// One of these is set, unless it is a tombstone. They are never changed.
	sandbox    *model.Sandbox
	checkpoint *model.Checkpoint
}

func (l listed) isCurrent(object objstore.Info) bool {
	return l.etag == object.ETag && l.etag != "" && (l.until.IsZero() || time.Now().Before(l.until))
}

// List describes the sandboxes that have the labels, in the order of their names.
// It reads only the records that have changed since an earlier call. The result's
// maps and slices are shared.
func (s *Store) List(ctx context.Context, labels ...string) ([]model.Sandbox, error) {
	found, err := s.list(ctx)
	list := []model.Sandbox{}
	for _, l := range found {
		if l.sandbox != nil && hasLabels(l.sandbox.Labels, labels) {
			list = append(list, *l.sandbox)
		}
	}
	return list, err
}

// ListCheckpoints is List for a Store from NewCheckpointStore.
func (s *Store) ListCheckpoints(ctx context.Context, labels ...string) ([]model.Checkpoint, error) {
	found, err := s.list(ctx)
	list := []model.Checkpoint{}
	for _, l := range found {
		if l.checkpoint != nil && hasLabels(l.checkpoint.Labels, labels) {
			list = append(list, *l.checkpoint)
		}
	}
	return list, err
}

func (s *Store) list(ctx context.Context) ([]listed, error) {
	prefix := s.store.Key(s.keyPrefix)
	objects, err := s.store.Objects().List(ctx, prefix)
	if err != nil {
		return nil, fmt.Errorf("list the %s: %w", strings.TrimSuffix(s.keyPrefix, "/"), err)
	}
	// All look-ups come before any addition. Otherwise, in a listing that does not fit
	// the cache, each addition would evict an entry that is needed next.
	found := make([]listed, len(objects))
	for i, object := range objects {
		found[i], _ = s.listed.Get(object.Key)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(Readers)
	for i, object := range objects {
		if !found[i].isCurrent(object) {
			group.Go(func() (err error) {
				found[i], err = s.readListed(ctx, strings.TrimPrefix(object.Key, prefix), object)
				return err
			})
		}
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return found, nil
}

func (s *Store) readListed(ctx context.Context, name string, object objstore.Info) (listed, error) {
	r, err := s.Current(ctx, name)
	if errors.Is(err, errUndecodable) {
		// One such record must not hide all the others.
		if s.kind == checkpoints {
			return listed{checkpoint: &model.Checkpoint{Name: name, Problem: err.Error(), Created: object.Modified}}, nil
		}
		return listed{sandbox: &model.Sandbox{Name: name, State: model.Unreadable, Reason: err.Error(), Changed: object.Modified}}, nil
	} else if err != nil {
		return listed{}, err
	}
	l, cost := listed{etag: r.etag}, int64(listedCost)
	if r.State != Removed && s.kind == checkpoints {
		l.checkpoint, cost = new(r.DescribeCheckpoint()), cost+2*object.Size
	} else if r.State != Removed {
		l.sandbox, cost = new(r.Describe()), cost+2*object.Size
	}
	if r.Lease != nil {
		l.until = r.Lease.Expires
	}
	// A lease of this daemon's can end at any moment, and with no write.
	if !s.IsOurs(r) {
		s.listed.Add(object.Key, l, cost)
	}
	return l, nil
}

// hasLabels reports whether a map has each of labels, which are K=V or just K.
func hasLabels(have map[string]string, labels []string) bool {
	return !slices.ContainsFunc(labels, func(label string) bool {
		name, want, exact := strings.Cut(label, "=")
		got, ok := have[name]
		return !ok || exact && got != want
	})
}
