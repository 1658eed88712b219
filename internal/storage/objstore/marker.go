package objstore

import (
	"cmp"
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
)

type marker struct {
	Format  string    `json:"format"`
	Version int       `json:"version"`
	ID      string    `json:"id"`
	Created time.Time `json:"created"`

	probed bool // ensureMarker found no marker, and so has probed the endpoint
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
	m := marker{markerFormat, Version, hex.EncodeToString(id), time.Now().UTC().Truncate(time.Second), true}
	data, err := json.Marshal(m)
	if err != nil {
		return marker{}, err
	}
	_, err = s.store.Put(ctx, MarkerKey, append(data, '\n'), Condition{Absent: true})
	if errors.Is(err, ErrConflict) {
		m, err = s.readMarker(ctx)
		m.probed = true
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

// checkConditions probes the top of the store, and also tests deleting.
func (s setup) checkConditions(ctx context.Context) error {
	return cmp.Or(probe(ctx, s.store, ""))
}
