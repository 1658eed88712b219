package store

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"
)

const (
	// MarkerKey names the object that makes a location a store.
	MarkerKey = "wsfs.json"

	// Version is the newest layout of a store that this program understands.
	Version = 1

	markerFormat  = "wsfs"
	maxMarkerSize = 64 << 10
	idBytes       = 16

	// Probes are the short-lived objects that test conditional writes. One that
	// is older than probeLifetime belongs to a process that died.
	probePrefix    = "wsfs-probe-"
	probeLifetime  = time.Hour
	cleanupTimeout = 10 * time.Second
)

type marker struct {
	Format  string    `json:"format"`
	Version int       `json:"version"`
	ID      string    `json:"id"`
	Created time.Time `json:"created"`
}

func parseMarker(data []byte) (marker, error) {
	// A field of the wrong type does not stop the others from being decoded, so
	// a newer marker is recognized whatever else has changed in it.
	var m marker
	err := json.Unmarshal(data, &m)
	if m.Format == markerFormat && m.Version > Version {
		return marker{}, &Error{ErrVersion, fmt.Sprintf("it is version %d and this program reads up to %d", m.Version, Version), "upgrade wsfs"}
	}
	id, idErr := hex.DecodeString(m.ID)
	if err != nil || m.Format != markerFormat || m.Version < 1 || idErr != nil || len(id) != idBytes {
		return marker{}, &Error{ErrForeign, MarkerKey + " is damaged or not ours", "restore it from a backup, or choose an empty prefix or directory"}
	}
	return m, nil
}

func noConditions(detail string) error {
	return &Error{ErrNoConditions, detail, "two writers could overwrite each other, so use AWS S3, a MinIO from 2025 or later, or a local directory"}
}

// setup holds the steps that Open and Diagnose share.
type setup struct {
	backend backend
	store   Store // the backend, with retries
	backoff Backoff
}

func newSetup(b backend, s Store, backoff Backoff) setup {
	return setup{b, Retry(s, backoff), backoff}
}

func (s setup) readMarker(ctx context.Context) (marker, error) {
	data, _, err := s.store.Get(ctx, MarkerKey, Range{Length: maxMarkerSize})
	if err != nil {
		return marker{}, err
	}
	return parseMarker(data)
}

func (s setup) ensureMarker(ctx context.Context) (marker, error) {
	if m, err := s.readMarker(ctx); !errors.Is(err, ErrNotFound) {
		return m, err
	}
	abandoned, err := s.checkEmpty(ctx)
	if errors.Is(err, ErrForeign) {
		// Another process may have made the store, and filled it, meanwhile.
		if m, again := s.readMarker(ctx); !errors.Is(again, ErrNotFound) {
			return m, again
		}
	}
	if err != nil {
		return marker{}, err
	}
	for _, key := range abandoned {
		if err := s.store.Delete(ctx, key); err != nil {
			return marker{}, err
		}
	}
	if err := s.checkConditions(ctx); err != nil {
		return marker{}, err
	}

	id := make([]byte, idBytes)
	rand.Read(id)
	m := marker{markerFormat, Version, hex.EncodeToString(id), time.Now().UTC().Truncate(time.Second)}
	data, err := json.Marshal(m)
	if err != nil {
		return marker{}, err
	}
	_, err = s.store.Put(ctx, MarkerKey, append(data, '\n'), Condition{Absent: true})
	if errors.Is(err, ErrConflict) {
		return s.readMarker(ctx)
	}
	return m, err
}

// checkEmpty returns ErrForeign if the location holds anything but probes, and
// otherwise the keys of the abandoned ones.
func (s setup) checkEmpty(ctx context.Context) (abandoned []string, err error) {
	err = s.backoff.Do(ctx, func() error {
		abandoned = nil
		return s.backend.walk(ctx, "", func(info Info) error {
			if !strings.HasPrefix(info.Key, probePrefix) || strings.Contains(info.Key, "/") {
				return &Error{ErrForeign, fmt.Sprintf("it has %q but no %s", info.Key, MarkerKey), "choose an empty prefix or directory"}
			}
			if time.Since(info.Modified) > probeLifetime {
				abandoned = append(abandoned, info.Key)
			}
			return nil
		})
	})
	return abandoned, err
}

// checkConditions tries each kind of condition, once true and once false, on a
// probe of its own, and removes the probe even if ctx has ended.
func (s setup) checkConditions(ctx context.Context) (err error) {
	key := probePrefix + rand.Text()
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
		defer cancel()
		if deleteErr := s.store.Delete(ctx, key); err == nil {
			err = deleteErr
		}
	}()

	first, err := s.mustPut(ctx, key, "created", Condition{Absent: true}, "If-None-Match")
	if err != nil {
		return err
	}
	if err := s.mustConflict(ctx, key, Condition{Absent: true}, "If-None-Match"); err != nil {
		return err
	}
	if _, err := s.mustPut(ctx, key, "replaced", Condition{ETag: first}, "If-Match"); err != nil {
		return err
	}
	return s.mustConflict(ctx, key, Condition{ETag: first}, "If-Match")
}

func (s setup) mustPut(ctx context.Context, key, text string, c Condition, header string) (string, error) {
	etag, err := s.store.Put(ctx, key, []byte(text), c)
	if !errors.Is(err, ErrConflict) {
		return etag, err
	}
	data, info, err := s.store.Get(ctx, key, Range{}) // the first reply may have been lost
	if errors.Is(err, ErrNotFound) || (err == nil && !bytes.Equal(data, []byte(text))) {
		return "", noConditions("it refused a write whose " + header + " held")
	}
	return info.ETag, err
}

func (s setup) mustConflict(ctx context.Context, key string, c Condition, header string) error {
	_, err := s.store.Put(ctx, key, []byte("must be refused"), c)
	switch {
	case err == nil:
		return noConditions("it ignored " + header)
	case errors.Is(err, ErrConflict):
		return nil
	}
	return err
}
