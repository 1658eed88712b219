package objstore

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/encrypt"
)

// Client is an S3 connection with this package's settings and deadlines, for
// callers that work on ordinary objects rather than on a store. It sends each
// request once: pass errors through Explain, and repeat with a Backoff.
type Client struct {
	*minio.Core
	describing *minio.Core // only for ListDescribed
	endpoint   *url.URL
	transport  *s3Transport
	sse        encrypt.ServerSide // nil for none
}

// NewClient uses all of cfg except its URL. It sends no request. A Client follows the
// region of the bucket that it was last used for, so each bucket should have its own.
func NewClient(cfg Config) (*Client, error) {
	s, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	sse, err := parseSSE(cfg.SSE)
	if err != nil {
		return nil, err
	}
	transport := &s3Transport{}
	transport.region.Store(&s.region)
	if transport.login, err = cfg.login(s); err != nil {
		return nil, err
	}
	if transport.next, err = newTransport(s.caBundle, cmp.Or(cfg.Timeout, DefaultTimeout)); err != nil {
		return nil, err
	}
	c := &Client{endpoint: s.endpoint, transport: transport, sse: sse}
	if c.Core, err = s.newCore(transport); err != nil {
		return nil, err
	}
	if c.describing, err = s.newCore(askForMetadata{transport}); err != nil {
		return nil, err
	}
	return c, nil
}

func (s *settings) newCore(transport http.RoundTripper) (*minio.Core, error) {
	core, err := minio.NewCore(s.endpoint.Host, &minio.Options{
		Creds:      credentials.NewStatic("", "", "", credentials.SignatureAnonymous), // the transport signs
		Secure:     s.endpoint.Scheme == "https",
		Region:     s.region,
		Transport:  transport,
		MaxRetries: 1,
	})
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrConfig, err)
	}
	core.SetS3EnableDualstack(s.dualStack) // the private DNS of a VPC endpoint lacks those names
	return core, nil
}

func (c *Client) region() string { return *c.transport.region.Load() }

func (c *Client) keySource() string { return c.transport.login.source }

// Explain turns an error of minio-go, or of a reply's body, into one of this
// package's. ctx is that of the request. A nil error stays nil.
func (c *Client) Explain(ctx context.Context, bucket string, err error) error {
	explained := c.explain(ctx, bucket, err)
	var cause interface{ Timeout() bool }
	if Transient(explained) && errors.As(err, &cause) && cause.Timeout() {
		return timeoutError{explained}
	}
	return explained
}

func (c *Client) explain(ctx context.Context, bucket string, err error) error {
	var (
		reply       minio.ErrorResponse
		certificate *tls.CertificateVerificationError
		record      tls.RecordHeaderError
		request     *url.Error
		own         ownError
	)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.As(err, &reply):
		return c.explainReply(bucket, reply)
	case errors.As(err, &own):
		return own.error
	case errors.Is(err, errAdapted):
		return &Error{ErrUnavailable, fmt.Sprintf("%s: %v", c.endpoint, errAdapted), ""}
	case errors.Is(err, errNotEncrypted):
		return c.encryptionError(fmt.Sprintf("%s: %v", c.endpoint, errNotEncrypted))
	case errors.Is(err, http.ErrSchemeMismatch), errors.As(err, &record):
		return &Error{ErrScheme, c.endpoint.Host + " does not speak TLS", "use the endpoint http://" + c.endpoint.Host}
	case errors.As(err, &certificate):
		return &Error{ErrCertificate, certificate.Err.Error(), "check the endpoint's name, or point AWS_CA_BUNDLE at its authority's certificate"}
	case errors.As(err, &request):
		cause := request.Err.Error()
		if strings.Contains(cause, "closed by foreign host") {
			cause = "the connection was closed without a reply"
		}
		return &Error{ErrUnreachable, fmt.Sprintf("%s: %s", c.endpoint, cause), "check that the server runs, and --endpoint or AWS_ENDPOINT_URL"}
	}
	return &Error{ErrUnavailable, fmt.Sprintf("broken reply from %s: %v", c.endpoint, err), ""}
}

// explainReply leaves out the server's message if it is about keys, since some servers
// repeat what they were sent.
func (c *Client) explainReply(bucket string, r minio.ErrorResponse) error {
	seen := fmt.Sprintf("%s answered %s", c.endpoint, r.Code)
	switch r.Code {
	case "NoSuchKey":
		return ErrNotFound
	case "PreconditionFailed":
		return ErrConflict
	case "NoSuchBucket":
		return &Error{ErrNoBucket, fmt.Sprintf("%q at %s", bucket, c.endpoint), "create it, or correct the s3:// URL"}
	case "RequestTimeTooSkewed":
		return &Error{ErrDenied, seen, "set this machine's clock"}
	case "AuthorizationHeaderMalformed", "InvalidRegion", "PermanentRedirect", "IllegalLocationConstraintException":
		return &Error{ErrRegion, fmt.Sprintf("%s for %s", seen, c.region()), "give --region, and an endpoint that serves " + cmp.Or(r.Region, "the bucket's region")}
	case "ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody", "SlowDown", "InternalError", "KMS.ThrottlingException":
		return &Error{ErrUnavailable, seen, ""}
	case "BadDigest", "XAmzContentChecksumMismatch":
		return &Error{ErrUnavailable, seen + ": the bytes were damaged on their way", ""}
	}

	message, _, _ := strings.Cut(strings.TrimSpace(r.Message), "\n")
	switch status := r.StatusCode; {
	case slices.Contains(badKeyCodes, r.Code):
		return &Error{ErrBadKeys, seen, "check the access key, secret key and session token in " + c.keySource()}
	case status == http.StatusTooManyRequests:
		return throttledError{&Error{ErrUnavailable, fmt.Sprintf("%s: %.200s", seen, message), ""}}
	case status == http.StatusBadRequest && c.endpoint.Scheme == "http" && strings.Contains(r.Message, "HTTPS"):
		return &Error{ErrScheme, c.endpoint.Host + " expects TLS", "use the endpoint https://" + c.endpoint.Host}
	case aboutEncryption(r):
		return c.encryptionError(seen + ": " + message)
	case status == http.StatusForbidden && c.transport.login.source == anonymous:
		return &Error{ErrDenied, seen, fmt.Sprintf("%q does not allow that to everyone, so mount it with keys", bucket)}
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return &Error{ErrDenied, seen, fmt.Sprintf("the keys in %s must be allowed to get, put, list and delete objects in %q", c.keySource(), bucket)}
	case transientStatus(status):
		return &Error{ErrUnavailable, fmt.Sprintf("%s: %.200s", seen, message), ""}
	}
	return fmt.Errorf("%s: %.200s", seen, message)
}

func transientStatus(status int) bool {
	return status == http.StatusRequestTimeout || status == http.StatusTooManyRequests || status == 499 ||
		status >= 500 && status != http.StatusNotImplemented && status != http.StatusInsufficientStorage
}
