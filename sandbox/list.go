package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
)

const (
	// listReaders is how many records a listing reads at once.
	listReaders = 32

	// listMemory bounds what listings remember. An entry costs listedCost, and a
	// sandbox's also twice the size of its record.
	listMemory, listedCost = 128 << 20, 256
)

// listed is what a listing has learnt from one version of a record.
type listed struct {
	etag    string
	sandbox *client.Sandbox // nil for a tombstone; never changed
	until   time.Time       // when its lease ends, if it has one
}

func (l listed) stands(object objstore.Info) bool {
	return l.etag == object.ETag && l.etag != "" && (l.until.IsZero() || time.Now().Before(l.until))
}

// List describes the sandboxes that have the labels, in the order of their names.
// It reads only the records that have changed since an earlier call. The result's
// maps and slices are shared.
func (m *Manager) List(ctx context.Context, labels ...string) ([]client.Sandbox, error) {
	prefix := m.store.Key(recordPrefix)
	objects, err := m.store.Objects().List(ctx, prefix)
	if err != nil {
		return nil, fmt.Errorf("list the sandboxes: %w", err)
	}
	// All look-ups come first, or a listing that does not fit would push out each
	// entry just before its turn.
	found := make([]listed, len(objects))
	for i, object := range objects {
		found[i], _ = m.listed.Get(object.Key)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(listReaders)
	for i, object := range objects {
		if !found[i].stands(object) {
			group.Go(func() (err error) {
				found[i], err = m.readListed(ctx, strings.TrimPrefix(object.Key, prefix), object)
				return err
			})
		}
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	list := []client.Sandbox{}
	for _, l := range found {
		if l.sandbox != nil && hasLabels(l.sandbox, labels) {
			list = append(list, *l.sandbox)
		}
	}
	return list, nil
}

func (m *Manager) readListed(ctx context.Context, name string, object objstore.Info) (listed, error) {
	r, err := m.current(ctx, name)
	if errors.Is(err, errBadRecord) {
		// One such record must not hide all the others.
		return listed{sandbox: &client.Sandbox{Name: name, State: client.Unreadable, Reason: err.Error(), Changed: object.Modified}}, nil
	} else if err != nil {
		return listed{}, err
	}
	l, cost := listed{etag: r.etag}, int64(listedCost)
	if r.State != removed {
		l.sandbox, cost = new(r.describe()), cost+2*object.Size
	}
	if r.Lease != nil {
		l.until = r.Lease.Expires
	}
	// A lease of this daemon's can end at any moment, and with no write.
	if r.Lease == nil || r.Lease.Home != m.home {
		m.listed.Add(object.Key, l, cost)
	}
	return l, nil
}

// hasLabels reports whether s has each of labels, which are K=V or just K.
func hasLabels(s *client.Sandbox, labels []string) bool {
	return !slices.ContainsFunc(labels, func(label string) bool {
		name, want, exact := strings.Cut(label, "=")
		got, ok := s.Labels[name]
		return !ok || exact && got != want
	})
}
