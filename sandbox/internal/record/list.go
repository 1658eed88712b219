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

	// listMemory bounds what listings remember. An entry costs listedCost, and
	// twice the size of its record.
	listMemory, listedCost = 128 << 20, 1 << 10
)

// listed is what a listing has learnt from one version of a record.
type listed struct {
	etag  string
	until time.Time // when its lease ends, if it has one

	record *Record // never changed, and neither are those below

	// One of these is set, unless it is a tombstone.
	sandbox    *model.Sandbox
	checkpoint *model.Checkpoint
}

func (l listed) isCurrent(object objstore.Info) bool {
	return l.etag == object.ETag && l.etag != "" && (l.until.IsZero() || time.Now().Before(l.until))
}

// List describes the sandboxes that have the labels, in the order of their names.
// It reads only the records that have changed since an earlier call, and of tombstones
// only those with notices. The result's maps and slices are shared.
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

// Records returns the current records, and the tombstones that have notices. One that cannot be
// decoded has the state model.Unreadable. The result's maps and slices are shared.
func (s *Store) Records(ctx context.Context) (records []Record, _ error) {
	found, err := s.list(ctx)
	for _, l := range found {
		records = append(records, *l.record)
	}
	return records, err
}

func (s *Store) list(ctx context.Context) ([]listed, error) {
	return s.listExcept(ctx, func(objstore.Info) bool { return false })
}

func (s *Store) listExcept(ctx context.Context, skip func(objstore.Info) bool) ([]listed, error) {
	prefix := s.store.Key(s.keyPrefix)
	objects, err := s.store.Objects().List(ctx, prefix)
	if err != nil {
		return nil, fmt.Errorf("list the %s: %w", strings.TrimSuffix(s.keyPrefix, "/"), err)
	}
	objects = slices.DeleteFunc(objects, func(o objstore.Info) bool {
		return skip(o) || isShortTombstone(strings.TrimPrefix(o.Key, prefix), o.Size)
	})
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
	slices.SortFunc(found, func(a, b listed) int { return strings.Compare(a.record.Name, b.record.Name) }) // slots have another order
	return found, nil
}

func (s *Store) readListed(ctx context.Context, slot string, object objstore.Info) (listed, error) {
	r, err := s.currentInSlot(ctx, slot)
	if errors.Is(err, errUndecodable) {
		// One such record must not hide all the others.
		l := listed{record: &Record{Name: slot, State: model.Unreadable, Reason: err.Error()}}
		if s.kind == checkpoints {
			l.checkpoint = &model.Checkpoint{Name: slot, Problem: err.Error(), Created: object.Modified}
		} else {
			l.sandbox = &model.Sandbox{Name: slot, State: model.Unreadable, Reason: err.Error(), Changed: object.Modified}
		}
		return l, nil
	} else if err != nil {
		return listed{}, err
	}
	l := listed{etag: r.etag, record: &r}
	if r.State != Removed && s.kind == checkpoints {
		l.checkpoint = new(r.DescribeCheckpoint())
	} else if r.State != Removed {
		l.sandbox = new(r.Describe())
	}
	if r.Lease != nil {
		l.until = r.Lease.Expires
	}
	// A lease of this daemon's can end at any moment, and with no write.
	if !s.IsOurs(r) {
		s.listed.Add(object.Key, l, listedCost+2*object.Size)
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
