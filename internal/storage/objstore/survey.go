package objstore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/minio/minio-go/v7"
)

// staleETag belongs to no object.
const staleETag = "00000000000000000000000000000000"

// survey returns what the server lacks of AWS's behaviour, each with what follows from that.
// It is for a server that has passed the probe, and leaves nothing behind.
func (s *s3Store) survey(ctx context.Context, b Backoff) (lacks []string) {
	name := probePrefix + rand.Text()
	store, key := Retry(s, b), s.prefix+name
	cleanUp := func(remove func(context.Context) error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), probeRetry+cleanupTimeout)
		defer cancel()
		_ = remove(ctx) // the probe has shown that a delete works, and an upload may be complete
	}
	defer cleanUp(func(ctx context.Context) error { return store.Delete(ctx, name) })
	retry := func(ctx context.Context, call func() error) error {
		return b.Do(ctx, func() error { return s.client.Explain(ctx, s.bucket, call()) })
	}
	// enforced takes the outcome of a request whose condition does not hold.
	enforced := func(what, consequence string, err error) {
		if err == nil {
			lacks = append(lacks, what+": "+consequence)
		} else if !errors.Is(err, ErrConflict) {
			lacks = append(lacks, fmt.Sprintf("%s: %v", what, err))
		}
	}

	_, err := store.Put(ctx, name, []byte(name), Condition{ETag: staleETag})
	enforced("If-Match on a missing key", "a bucket mount can bring back an object that was just deleted", err)
	if err != nil {
		if _, err := store.Put(ctx, name, []byte(name), Condition{}); err != nil {
			return append(lacks, fmt.Sprintf("writes without a condition: %v", err))
		}
	}

	var u Upload
	var part minio.CompletePart
	err = retry(ctx, func() (err error) {
		u, err = s.client.StartUpload(ctx, s.bucket, key, true, minio.PutObjectOptions{})
		return err
	})
	if err == nil {
		defer cleanUp(func(ctx context.Context) error {
			return retry(ctx, func() error { return s.client.AbortMultipartUpload(ctx, s.bucket, key, u.ID) })
		})
		err = retry(ctx, func() (err error) {
			part, err = s.client.PutPart(ctx, u, 1, BodyOf([]byte(name)))
			return err
		})
	}
	if err != nil {
		lacks = append(lacks, fmt.Sprintf("multipart uploads, which large archives and files need: %v", err))
	} else {
		enforced("conditions on multipart uploads", "a large file can replace an object that was just written", retry(ctx, func() error {
			_, err := s.client.CompleteMultipartUpload(ctx, s.bucket, key, u.ID, []minio.CompletePart{part}, Condition{Absent: true}.Apply(minio.PutObjectOptions{}))
			if minio.ToErrorResponse(err).Code == "ConditionalRequestConflict" { // which no retry ends
				return minio.ErrorResponse{Code: minio.PreconditionFailed}
			}
			return err
		}))
	}

	enforced("conditional deletes", "a rename on a bucket mount can remove an object that was just written", retry(ctx, func() error {
		return s.client.RemoveObject(IfMatch(ctx, staleETag), s.bucket, key, minio.RemoveObjectOptions{})
	}))
	return append(lacks, s.client.transport.lacks()...)
}

// lacks describes the traits that differ from AWS's.
func (t *traits) lacks() (lacks []string) {
	if t.ifMatch.Load() == bareWorks {
		lacks = append(lacks, "If-Match with quotes: wsfs leaves them out")
	}
	if t.noCRC.Load() {
		lacks = append(lacks, "CRC-32 checksums: wsfs sends MD5, which takes more CPU")
	}
	if t.throttles.Load() {
		lacks = append(lacks, "quick writes to one key: an fsync can take over a second, unless the mount has --fsync local")
	}
	if t.cloudflare.Load() {
		lacks = append(lacks, "parts of unequal size: an archive can have at most 312 GiB")
	}
	return lacks
}
