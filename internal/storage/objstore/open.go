package objstore

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
)

// Handle is an open Store whose transient failures are retried. It needs no
// closing. A call passes through trackedStore, Retry and Counter to an s3Store or a dirStore.
type Handle struct {
	Store
	id       string
	endpoint string // empty for a directory
	probed   bool   // Open has tested conditional writes
	counter  *Counter
	pending  Pending
}

// ID returns the random identifier that the store got at its first use. It
// tells a store from an earlier one at the same location, and is safe to use
// as a file name.
func (h *Handle) ID() string { return h.id }

// Stats counts the requests since Open began, each retry separately.
func (h *Handle) Stats() Stats {
	stats := h.counter.Stats()
	stats.Overdue = h.pending.overdue(h.counter.lastFailure.Load())
	return stats
}

// Open returns the store that cfg names, at the cost of one Get. If there is
// none yet it makes one, provided that the location is empty (ErrForeign) and
// enforces conditional writes (ErrNoConditions); any number of processes may
// do so at once. ctx bounds only the opening.
func Open(ctx context.Context, cfg Config) (*Handle, error) {
	b, err := newBackend(cfg)
	if err != nil {
		return nil, err
	}
	dir, isDir := b.(*dirStore)
	if isDir {
		if err := dir.create(); err != nil {
			return nil, err
		}
	}
	counter := Count(b)
	backoff := Backoff{For: cfg.RetryFor}
	m, err := newSetup(b, counter, backoff.FirstContact()).ensureMarker(ctx)
	if err != nil {
		return nil, fmt.Errorf("open store %s: %w", cfg.URL, err)
	}
	if isDir {
		dir.sweep()
	}
	h := &Handle{id: m.ID, probed: m.probed, counter: counter}
	h.Store = trackedStore{Retry(counter, backoff), &h.pending}
	if s3, ok := b.(*s3Store); ok {
		h.endpoint = s3.client.endpoint.String()
	}
	return h, nil
}

// OpenExisting is Open for a quick look: it makes nothing, retries nothing, and fails if
// there is no store yet.
func OpenExisting(ctx context.Context, cfg Config) (*Handle, error) {
	b, err := newBackend(cfg)
	if err != nil {
		return nil, err
	}
	counter := Count(b)
	m, err := newSetup(b, counter, Backoff{For: -1}).readMarker(ctx)
	if err != nil {
		return nil, fmt.Errorf("open store %s: %w", cfg.URL, err)
	}
	return &Handle{Store: counter, id: m.ID, counter: counter}, nil
}

// backend is a Store whose listing can be cut short, so that a location full of
// other things is refused without reading through it.
type backend interface {
	Store

	// walk calls visit for the objects under prefix, in any order, and stops at
	// the first error.
	walk(ctx context.Context, prefix string, visit func(Info) error) error
}

func newBackend(cfg Config) (backend, error) {
	if cfg.IsS3() {
		s, err := newS3(cfg)
		if err != nil {
			return nil, err
		}
		return s, nil
	}
	root, err := cfg.directory()
	if err != nil {
		return nil, err
	}
	if cfg.SSE != "" {
		return nil, &Error{ErrEncryption, "the store " + root + " is a directory, which has no server",
			"keep it on an encrypted disk and leave out " + sseSetting + ", or use a bucket"}
	}
	if st, err := os.Stat(root); err == nil && !st.IsDir() {
		return nil, &Error{ErrConfig, root + " is not a directory", "name a new or empty directory as the store"}
	}
	return &dirStore{root}, nil
}

// create makes the root if it is missing, private to its owner.
func (d *dirStore) create() error {
	if err := makeDirs(nearestExisting(d.root), d.root, 0o700); err != nil {
		return fmt.Errorf("create the store's directory: %w", err)
	}
	return nil
}

// collect implements List.
func collect(ctx context.Context, b backend, prefix string) ([]Info, error) {
	if err := checkPrefix(prefix); err != nil {
		return nil, opError("list", prefix, err)
	}
	var infos []Info
	err := b.walk(ctx, prefix, func(info Info) error {
		infos = append(infos, info)
		return nil
	})
	if err != nil {
		return nil, opError("list", prefix, err)
	}
	slices.SortFunc(infos, func(a, b Info) int { return strings.Compare(a.Key, b.Key) })
	return infos, nil
}
