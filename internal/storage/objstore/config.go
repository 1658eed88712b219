package objstore

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// Config says where a store is and how to reach it. Only URL is required: the
// rest defaults to the AWS environment variables and shared files.
type Config struct {
	URL      string `json:"url"`                // s3://BUCKET/PREFIX or a directory
	Endpoint string `json:"endpoint,omitempty"` // https is assumed without a scheme
	Profile  string `json:"profile,omitempty"`  // wins over keys in the environment
	Region   string `json:"region,omitempty"`   // a first guess, which the server may correct
	Keys     Keys   `json:"-"`                  // win over any profile

	// Anonymous sends no keys at all, for a public bucket.
	Anonymous bool `json:"anonymous,omitempty"`

	// SSE has the server encrypt each object that is written: "s3" with its own
	// key, "kms" with its key service's default, or "kms:KEY-ID".
	SSE string `json:"sse,omitempty"`

	// RetryFor bounds the retries of one operation. Zero means DefaultRetryFor,
	// and a negative value turns retries off.
	RetryFor time.Duration `json:"retry_for,omitempty"`

	// Timeout is how long one request may go without moving a byte. Zero means
	// DefaultTimeout.
	Timeout time.Duration `json:"timeout,omitempty"`
}

// Keys are static S3 credentials. They print as a placeholder.
type Keys struct {
	AccessKey    string
	SecretKey    string
	SessionToken string
}

// Format keeps the keys out of logs, whatever the verb.
func (Keys) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[keys]") }

const s3Scheme = "s3://"

// IsS3URL reports whether name starts with s3://, in either case.
func IsS3URL(name string) bool {
	return len(name) >= len(s3Scheme) && strings.EqualFold(name[:len(s3Scheme)], s3Scheme)
}

// ParseS3URL splits s3://BUCKET/KEY. The key may be empty and loses its
// trailing slashes. As in other S3 tools, it is not percent-decoded.
func ParseS3URL(name string) (bucket, key string, err error) {
	if !IsS3URL(name) {
		return "", "", &Error{ErrConfig, "not an S3 URL", "write s3://BUCKET/PREFIX"}
	}
	bucket, key, _ = strings.Cut(name[len(s3Scheme):], "/")
	if strings.ContainsAny(bucket, ":@") {
		// The text is not quoted, because it may be a secret.
		return "", "", &Error{ErrConfig, "an S3 URL cannot hold a host, a port or keys",
			"write s3://BUCKET/PREFIX, and set AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"}
	}
	if err := s3utils.CheckValidBucketName(bucket); err != nil {
		return "", "", &Error{ErrConfig, fmt.Sprintf("bucket %q: %v", bucket, err), "write s3://BUCKET/PREFIX"}
	}
	key = strings.TrimRight(key, "/")
	if key != "" {
		if err := CheckKey(key); err != nil {
			return "", "", fmt.Errorf("%w: %q: %w", ErrConfig, key, err)
		}
	}
	return bucket, key, nil
}

// IsS3 reports whether the store is in a bucket rather than a directory.
func (c Config) IsS3() bool { return IsS3URL(c.URL) }

// ID returns a canonical name for the location, equal for different spellings
// of it and free of secrets: an absolute path without symbolic links, or
// s3://BUCKET/PREFIX followed by "@ENDPOINT" unless that is AWS. It is empty
// for settings that are invalid. Handle.ID identifies the store itself.
func (c Config) ID() string {
	if !c.IsS3() {
		root, _ := c.directory()
		return root
	}
	bucket, prefix, err := ParseS3URL(c.URL)
	if err != nil {
		return ""
	}
	endpoint, err := c.endpoint()
	if err != nil {
		return ""
	}
	id := strings.TrimSuffix(s3Scheme+bucket+"/"+prefix, "/")
	if endpoint.String() != awsEndpoint {
		id += "@" + endpoint.String()
	}
	return id
}

// directory returns the real path of a directory store, which need not exist.
func (c Config) directory() (string, error) {
	const hint = "name a directory or s3://BUCKET/PREFIX with --store or WSFS_STORE"
	if c.URL == "" {
		return "", &Error{ErrConfig, "no store is named", hint}
	}
	if scheme, _, ok := strings.Cut(c.URL, "://"); ok && !strings.Contains(scheme, "/") {
		return "", &Error{ErrConfig, fmt.Sprintf("unknown scheme %q", scheme), hint + ", and a server with --endpoint"}
	}
	path, err := filepath.Abs(c.URL)
	if err != nil {
		return "", err
	}
	existing := nearestExisting(path)
	resolved, err := filepath.EvalSymlinks(existing)
	if err != nil {
		return "", err
	}
	return filepath.Join(resolved, strings.TrimPrefix(path, existing)), nil
}

// nearestExisting returns the absolute path itself or its closest ancestor
// that exists.
func nearestExisting(path string) string {
	for path != filepath.Dir(path) {
		if _, err := os.Stat(path); err == nil {
			break
		}
		path = filepath.Dir(path)
	}
	return path
}
