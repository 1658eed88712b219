package volume

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

const (
	pinsPrefix = "pins/"
	pinLife    = 15 * time.Minute
)

// Pin keeps a tree from the collector for a reader. A reader that stalls past
// Expires may get errors, but nothing durable ever depends on a Pin.
type Pin struct {
	Format  int       `json:"format"`
	Root    pack.Ref  `json:"root"`
	Expires time.Time `json:"expires"`
	Key     string    `json:"-"`
}

// pin stores a Pin and renews it until unpin is called. It never returns a nil function.
// With read-only S3 keys no Pin is stored, and the reader relies on the collector's grace
// period.
func (s *Store) pin(ctx context.Context, p Point) (unpin func(), err error) {
	key := s.Key(pinsPrefix + NewToken().String())
	format := FormatVersion
	if p.Root.Paged || p.Format > FormatVersion {
		format = NewestHead // the pin may outlast every head of that format
	}
	put := func(ctx context.Context) error {
		data, err := json.Marshal(Pin{Format: format, Root: p.Root.Ref, Expires: time.Now().Add(pinLife).UTC()})
		if err == nil {
			_, err = s.objects.Put(ctx, key, data, objstore.Condition{})
		}
		return err
	}
	if err := put(ctx); errors.Is(err, objstore.ErrDenied) {
		return func() {}, nil
	} else if err != nil {
		return func() {}, fmt.Errorf("pin what is to be read: %w", err)
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for sleep(ctx, pinLife/5) == nil {
			if err := put(ctx); err != nil && ctx.Err() == nil {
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
	var pins []Pin
	for _, info := range infos {
		data, _, err := s.objects.Get(ctx, info.Key, objstore.Range{})
		if errors.Is(err, objstore.ErrNotFound) {
			continue
		}
		pin := Pin{Key: info.Key}
		if err == nil {
			err = decodeUpTo(NewestHead, data, &pin)
		}
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", info.Key, err)
		}
		pins = append(pins, pin)
	}
	return pins, nil
}
