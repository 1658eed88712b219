package objstore

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// probeRetry leaves a server that takes one write a second the time for a probe.
const probeRetry = 15 * time.Second

// Check is one finding of Diagnose.
type Check struct {
	Name   string `json:"name"`
	OK     bool   `json:"ok"`
	Detail string `json:"detail"`
	Hint   string `json:"hint,omitempty"` // the way out of a failure
	Err    error  `json:"-"`              // nil if OK
}

// Diagnose reports whether Open would succeed and the store could be written.
// It stops after the first check that fails, since each builds on those before.
// What a usable server lacks comes last, as checks that pass.
// It creates no store and leaves nothing behind.
func Diagnose(ctx context.Context, cfg Config) []Check {
	var r report
	b, err := newBackend(cfg)
	if errors.Is(err, ErrNoKeys) {
		r.add("store", cfg.ID(), nil)
		r.add("keys", "", err)
		return r
	}
	if !r.add("store", cfg.ID(), err) {
		return r
	}

	s := newSetup(b, b, Backoff{For: briefRetry})
	var m marker
	var markerErr error
	switch b := b.(type) {
	case *s3Store:
		m, markerErr = s.readMarker(ctx)
		if !r.addS3(b, markerErr) {
			return r
		}
	case *dirStore:
		if !r.addDir(b) {
			return r
		}
		m, markerErr = s.readMarker(ctx)
	}

	detail := fmt.Sprintf("store %s, version %d", m.ID, m.Version)
	if errors.Is(markerErr, ErrNotFound) {
		detail = "empty; the first use makes a store here"
		_, markerErr = s.checkEmpty(ctx)
	}
	if !r.add("contents", detail, markerErr) {
		return r
	}
	r.addVersions(ctx, b)
	// The probe is encrypted like any other object.
	s = newSetup(b, b, Backoff{For: probeRetry})
	err = s.checkConditions(ctx)
	if errors.Is(err, ErrEncryption) {
		r.add("encryption", "", err)
	} else if r.add("conditional writes", "enforced; put and delete work", err) && cfg.SSE != "" {
		r.add("encryption", cfg.SSE+", which the server confirms", nil)
	}
	if s3, ok := b.(*s3Store); ok && err == nil {
		for _, lack := range s3.survey(ctx, s.backoff) {
			r.add("server lacks", lack, nil)
		}
	}
	return r
}

type report []Check

// add records a check, with detail if it passed, and reports whether it did.
func (r *report) add(name, detail string, err error) bool {
	check := Check{Name: name, OK: err == nil, Detail: detail, Err: err}
	var known *Error
	if errors.As(err, &known) {
		check.Detail, check.Hint = fmt.Sprintf("%v: %s", known.Cause, known.Detail), known.Hint
	} else if err != nil {
		check.Detail = err.Error()
	}
	*r = append(*r, check)
	return check.OK
}

// addS3 tells from the outcome of reading the marker how far the request got.
func (r *report) addS3(s *s3Store, outcome error) bool {
	among := func(causes ...error) error {
		for _, cause := range causes {
			if errors.Is(outcome, cause) {
				return outcome
			}
		}
		return nil
	}
	endpointErr := outcome
	if among(ErrNotFound, ErrForeign, ErrVersion, ErrBadKeys, ErrDenied, ErrNoBucket) != nil {
		endpointErr = nil
	}
	if errors.Is(outcome, ErrNoKeys) { // no request was sent
		return r.add("keys", "", outcome)
	}
	return r.add("endpoint", fmt.Sprintf("%s answers, region %s", s.client.endpoint, s.client.region()), endpointErr) &&
		r.add("keys", "from "+s.client.keySource(), among(ErrBadKeys, ErrDenied)) &&
		r.add("bucket", s.bucket, among(ErrNoBucket))
}

// addDir reports whether the directory exists and can be checked further.
func (r *report) addDir(d *dirStore) bool {
	existing := nearestExisting(d.root)
	err := unix.Access(existing, unix.W_OK|unix.X_OK)
	if st, statErr := os.Stat(existing); statErr == nil && !st.IsDir() {
		err = unix.ENOTDIR
	}
	if err != nil {
		return r.add("directory", "", &Error{ErrDenied, fmt.Sprintf("%s: %v", existing, err), "choose a directory that you can write to"})
	}
	if existing != d.root {
		r.add("directory", "does not exist yet; the first use creates it", nil)
		return false
	}
	return r.add("directory", "writable", nil)
}
