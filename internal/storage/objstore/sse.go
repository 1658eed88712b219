package objstore

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/encrypt"
)

const (
	maxKeyID = 2048 // AWS's limit

	sseSetting = "--sse or WSFS_SSE"
)

// errNotEncrypted is the transport's error for a server that ignored the request to
// encrypt.
var errNotEncrypted = errors.New("it took an object without encrypting it")

// CheckSSE returns what is wrong with the form of a Config.SSE.
func CheckSSE(setting string) error {
	_, err := parseSSE(setting)
	return err
}

// parseSSE returns nil for no encryption. It also takes the names that AWS uses.
func parseSSE(setting string) (encrypt.ServerSide, error) {
	kind, key, hasKey := strings.Cut(strings.TrimPrefix(setting, "aws:"), ":")
	unprintable := func(r rune) bool { return r <= ' ' || r > '~' }
	kind = strings.ToLower(kind)
	switch {
	case setting == "":
		return nil, nil
	case !hasKey && (kind == "s3" || kind == "aes256"):
		return encrypt.NewSSE(), nil
	case kind == "kms" && hasKey == (key != "") && len(key) <= maxKeyID && !strings.ContainsFunc(key, unprintable):
		return encrypt.NewSSEKMS(key, nil)
	}
	// The text is not quoted, because it may be a key in place of its name.
	return nil, &Error{ErrConfig, "unknown kind of server-side encryption", "give s3, kms or kms:KEY-ID as " + sseSetting}
}

// Beside returns the settings for ordinary objects at url. An endpoint or a
// profile that is not empty replaces c's. Encryption is asked only of c's server.
func (c Config) Beside(url, endpoint, profile string) Config {
	other := c
	other.URL = url
	if endpoint != "" {
		other.Endpoint = endpoint
	}
	if profile != "" {
		other.Profile, other.Keys, other.Region = profile, Keys{}, ""
	}
	if other.SSE != "" && !c.sameEndpoint(other) {
		other.SSE = ""
	}
	return other
}

// Encrypts reports whether the Client was configured to ask for encryption.
func (c *Client) Encrypts() bool { return c.sse != nil }

// encrypting leaves an object the encryption that it takes over from another.
func (c *Client) encrypting(opts minio.PutObjectOptions) minio.PutObjectOptions {
	if opts.UserMetadata[encrypt.SseGenericHeader] == "" {
		opts.ServerSideEncryption = c.sse
	}
	return opts
}

// ignoredEncryption reports whether a server stored an object as if it had not
// been asked to encrypt it.
func ignoredEncryption(req *http.Request, resp *http.Response) bool {
	return req.Method == http.MethodPut && resp.StatusCode == http.StatusOK &&
		req.Header.Get(encrypt.SseGenericHeader) != "" && resp.Header.Get(encrypt.SseGenericHeader) == ""
}

// aboutEncryption recognizes a lasting refusal to encrypt or decrypt. Servers
// have no common code for that.
func aboutEncryption(r minio.ErrorResponse) bool {
	code, message := strings.ToLower(r.Code), strings.ToLower(r.Message)
	if transientStatus(r.StatusCode) {
		return false
	}
	return strings.HasPrefix(code, "kms") || strings.Contains(message, " kms") || strings.Contains(message, " encryption")
}

func (c *Client) encryptionError(detail string) error {
	return &Error{ErrEncryption, fmt.Sprintf("%.300s", detail),
		"check that the server has a key service and the key, and that the S3 keys may use it, or change " + sseSetting}
}
