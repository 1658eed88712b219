package objstore

import (
	"errors"
	"fmt"

	"wsfs/internal/base/errcode"
)

// The causes below are matched with errors.Is. The error that carries one also
// says what to do about it, and never holds a key or a token.
var (
	ErrConfig       = errcode.New(errcode.Invalid, "invalid store setting")
	ErrInvalidKey   = errcode.New(errcode.Invalid, "invalid object key")
	ErrNoKeys       = errors.New("no S3 keys")
	ErrBadKeys      = errcode.New(errcode.StoreDenied, "the S3 keys were rejected")
	ErrDenied       = errcode.New(errcode.StoreDenied, "access denied")
	ErrNoBucket     = errcode.New(errcode.NoBucket, "no such bucket")
	ErrRegion       = errors.New("wrong region")
	ErrScheme       = errors.New("wrong endpoint scheme")
	ErrCertificate  = errors.New("untrusted TLS certificate")
	ErrNoConditions = errors.New("the server does not enforce conditional writes")
	ErrEncryption   = errors.New("server-side encryption does not work")
	ErrForeign      = errors.New("the location holds data that is not a wsfs store's")
	ErrVersion      = errcode.New(errcode.NewerFormat, "the store has a newer format")

	// ErrUnavailable reports a failure that may pass: a 5xx, a stalled request
	// or a reply that was cut short.
	ErrUnavailable = errcode.New(errcode.StoreUnavailable, "the store is unavailable")

	// ErrUnreachable reports that the endpoint gave no reply at all. Open gives
	// up on it quickly; an open store treats it like ErrUnavailable.
	ErrUnreachable = errcode.New(errcode.StoreUnavailable, "cannot reach the endpoint")

	// ErrRenewal reports that a login has expired, and that renewing it failed. It is
	// retried like ErrUnreachable.
	ErrRenewal = errcode.New(errcode.StoreUnavailable, "the login has expired")
)

// Transient reports whether the request that returned err is worth repeating.
func Transient(err error) bool {
	return errors.Is(err, ErrUnavailable) || errors.Is(err, ErrUnreachable) || errors.Is(err, ErrRenewal)
}

// Error is a failure whose cause and remedy are known.
type Error struct {
	Cause  error  // one of this package's sentinels
	Detail string // what was seen
	Hint   string // what the user can do; may be empty
}

func (e *Error) Error() string {
	if e.Hint == "" {
		return fmt.Sprintf("%v: %s", e.Cause, e.Detail)
	}
	return fmt.Sprintf("%v: %s; %s", e.Cause, e.Detail, e.Hint)
}

func (e *Error) Unwrap() error { return e.Cause }

// timeoutError marks a Transient error whose request timed out.
type timeoutError struct{ error }

func (e timeoutError) Unwrap() error { return e.error }

// throttledError marks a Transient error whose request the server found too early.
type throttledError struct{ error }

func (e throttledError) Unwrap() error { return e.error }

// ownError is a failure on our side of a request, such as a login's, which Explain returns as it is.
type ownError struct{ error }

// Error hides the text, since minio-go replaces any error that has "EOF" in it.
func (ownError) Error() string { return "the request was not sent" }

// opError names the operation and the key in err, unless err is nil.
func opError(op, key string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %q: %w", op, key, err)
}
