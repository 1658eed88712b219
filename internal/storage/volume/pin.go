package volume

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

const (
	pinsPrefix = "pins/"
	pinLife    = 15 * time.Minute
)

// Pin keeps a tree from the collector for a reader. A reader that stalls past
// Expires may get errors, but nothing durable ever depends on that time.
type Pin struct {
	Format  int       `json:"format"`
	Root    pack.Ref  `json:"root"`
	Expires time.Time `json:"expires"`
	// Watch is set if the pin is not a reader's, but tells that watch of a fork or a borrowing.
	Watch Token  `json:"watch,omitzero"`
	Key   string `json:"-"`
}

func (s *Store) newPinKey() string { return s.Key(pinsPrefix + NewToken().String()) }

func (s *Store) putPin(ctx context.Context, key string, p Point, watch Token) error {
	pin := Pin{Format: FormatVersion, Root: p.Root.Ref, Expires: time.Now().Add(pinLife).UTC(), Watch: watch}
	if p.Root.Paged || p.Format > FormatVersion {
		pin.Format = NewestHead // the pin may outlast every head of that format
	}
	data, err := json.Marshal(pin)
	if err == nil {
		_, err = s.objects.Put(ctx, key, data, objstore.Condition{})
	}
	return err
}

// pin stores a Pin and renews it until unpin is called. It never returns a nil function.
// With read-only S3 keys no Pin is stored, and the reader relies on the collector's grace
// period.
func (s *Store) pin(ctx context.Context, p Point) (unpin func(), err error) {
	key := s.newPinKey()
	if err := s.putPin(ctx, key, p, 0); errors.Is(err, objstore.ErrDenied) {
		return func() {}, nil
	} else if err != nil {
		return func() {}, fmt.Errorf("pin what is to be read: %w", err)
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for sleep(ctx, pinLife/5) == nil {
			if err := s.putPin(ctx, key, p, 0); err != nil && ctx.Err() == nil {
				s.Log().Warn("cannot renew a reader's pin", "error", err)
			}
		}
	})
	return sync.OnceFunc(func() {
		cancel()
		renewing.Wait()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
		defer cancel()
		_ = s.objects.Delete(ctx, key) // one that stays will expire
	}), nil
}

// Pins returns every Pin, expired ones too.
func (s *Store) Pins(ctx context.Context) ([]Pin, error) {
	infos, err := s.objects.List(ctx, s.Key(pinsPrefix))
	if err != nil {
		return nil, err
	}
	pins := make([]Pin, len(infos))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxHeadRequests)
	for i, info := range infos {
		group.Go(func() error {
			data, _, err := s.objects.Get(ctx, info.Key, objstore.Range{})
			if errors.Is(err, objstore.ErrNotFound) {
				return nil
			}
			if pins[i].Key = info.Key; err == nil {
				err = decodeUpTo(NewestHead, data, &pins[i])
			}
			if err != nil {
				return fmt.Errorf("read %s: %w", info.Key, err)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(pins, func(pin Pin) bool { return pin.Key == "" }), nil
}
