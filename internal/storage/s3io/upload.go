package s3io

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/objstore"
)

const (
	maxParts    = 10000 // S3's limit
	minPartSize = 8 << 20
	maxPartSize = 512 << 20

	// sendBudget bounds the bytes on their way; a larger part goes alone. With
	// the part being filled, an upload holds 40 MiB up to its 15th GiB, and later
	// two parts.
	sendBudget = 4 * minPartSize

	abortTimeout = 10 * time.Second

	// tokenField is the metadata by which an upload recognizes its own object.
	tokenField = "Wsfs-Upload"
)

// partSize returns the size of a part, counted from 1. The total is not known
// in advance, so parts grow, and the most that fits is above 3 TiB.
func partSize(number int) int {
	doublings := max(0, (number-1)/500-1)
	return int(min(int64(minPartSize)<<doublings, maxPartSize))
}

// upload writes an object with one PUT if it fits into a part, and otherwise
// sends parts in the background.
type upload struct {
	object
	ctx  context.Context // ends at the first failure, which is its cause
	fail context.CancelCauseFunc

	buf      []byte // the part being filled
	sent     int    // parts handed to senders
	id       string // of the multipart upload, once there is one
	token    string
	finished bool

	description description
	dropped     []string           // the headers of that which do not fit the new bytes
	only        objstore.Condition // on the object that the upload replaces
	etag        string             // of the new object, after Commit

	budget  *semaphore.Weighted
	senders sync.WaitGroup
	spare   chan []byte

	mu    sync.Mutex // guards parts
	parts []minio.CompletePart
}

func newUpload(ctx context.Context, o object) *upload {
	ctx, fail := context.WithCancelCause(ctx)
	return &upload{
		object: o,
		ctx:    ctx,
		fail:   fail,
		token:  rand.Text(),
		budget: semaphore.NewWeighted(sendBudget),
		spare:  make(chan []byte, sendBudget/minPartSize),
	}
}

// failure returns the first thing that went wrong, which may be err.
func (u *upload) failure(err error) error {
	if err != nil {
		u.fail(err)
	}
	if cause := context.Cause(u.ctx); cause != nil {
		return fmt.Errorf("write %s: %w", u.name, cause)
	}
	return nil
}

func (u *upload) Write(p []byte) (int, error) {
	written := 0
	for u.ctx.Err() == nil && written < len(p) {
		room := partSize(u.sent+1) - len(u.buf)
		if room == 0 {
			if err := u.sendPart(); err != nil {
				return written, u.failure(err)
			}
			u.buf = u.emptyBuffer(partSize(u.sent + 1))
			continue
		}
		n := min(room, len(p)-written)
		u.buf = append(u.buf, p[written:written+n]...)
		written += n
	}
	return written, u.failure(nil)
}

func (u *upload) emptyBuffer(size int) []byte {
	for len(u.spare) > 0 {
		if buf := <-u.spare; cap(buf) >= size {
			return buf[:0]
		}
	}
	return make([]byte, 0, size)
}

// options describes the object. The buffer must still hold its first bytes.
func (u *upload) options() (opts minio.PutObjectOptions) {
	opts, u.dropped = u.description.forContent(u.buf)
	return opts
}

// sendPart hands the buffer to a sender, once the budget allows.
func (u *upload) sendPart() error {
	if u.sent == maxParts {
		return fmt.Errorf("too large for the %d parts that an object can have", maxParts)
	}
	if u.id == "" {
		opts := u.options()
		opts.UserMetadata[tokenField] = u.token
		err := u.retry(u.ctx, u.opening, func() (err error) {
			u.id, err = u.client.NewMultipartUpload(u.ctx, u.bucket, u.key, opts)
			return err
		})
		if err != nil {
			return err
		}
	}
	weight := int64(min(len(u.buf), sendBudget))
	if err := u.budget.Acquire(u.ctx, weight); err != nil {
		return err
	}
	u.sent++
	number, data := u.sent, u.buf
	u.buf = nil
	u.senders.Go(func() {
		defer u.budget.Release(weight)
		if err := u.retry(u.ctx, u.backoff, func() error { return u.putPart(number, data) }); err != nil {
			u.fail(fmt.Errorf("part %d: %w", number, err))
		}
		select {
		case u.spare <- data:
		default:
		}
	})
	return nil
}

func (u *upload) putPart(number int, data []byte) error {
	body := objstore.Lend(data)
	defer body.Close()
	part, err := u.client.PutObjectPart(u.ctx, u.bucket, u.key, u.id, number, body, int64(len(data)),
		minio.PutObjectPartOptions{DisableContentSha256: true})
	if err != nil {
		return err
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.parts = append(u.parts, minio.CompletePart{PartNumber: number, ETag: part.ETag})
	return nil
}

func (u *upload) Commit() error {
	if err := u.commit(); err != nil {
		return errors.Join(u.failure(err), u.Abort())
	}
	u.finished = true
	u.fail(errFinished)
	return nil
}

func (u *upload) commit() error {
	if err := u.ctx.Err(); err != nil {
		return err
	}
	if u.id == "" {
		return u.retry(u.ctx, u.opening, func() error {
			body := objstore.Lend(u.buf)
			defer body.Close()
			opts := u.conditional(u.options())
			opts.DisableContentSha256 = true
			info, err := u.client.PutObject(u.ctx, u.bucket, u.key, body, int64(len(u.buf)), "", "", opts)
			u.etag = info.ETag
			return err
		})
	}

	if err := u.sendPart(); err != nil {
		return err
	}
	u.senders.Wait()
	if err := u.ctx.Err(); err != nil {
		return err
	}
	slices.SortFunc(u.parts, func(a, b minio.CompletePart) int { return a.PartNumber - b.PartNumber })
	return u.retry(u.ctx, u.backoff, u.complete)
}

func (u *upload) conditional(opts minio.PutObjectOptions) minio.PutObjectOptions {
	if u.only.Absent {
		opts.SetMatchETagExcept("*")
	} else if u.only.ETag != "" {
		opts.SetMatchETag(u.only.ETag)
	}
	return opts
}

func (u *upload) complete() error {
	done, err := u.client.CompleteMultipartUpload(u.ctx, u.bucket, u.key, u.id, u.parts, u.conditional(minio.PutObjectOptions{}))
	if u.etag = done.ETag; !hasCode(err, minio.NoSuchUpload) {
		return err
	}
	// An earlier attempt may have completed the upload and lost its reply.
	info, statErr := u.client.StatObject(u.ctx, u.bucket, u.key, minio.StatObjectOptions{})
	if statErr != nil && !hasCode(statErr, minio.NoSuchKey) {
		return statErr
	}
	if info.UserMetadata[tokenField] == u.token {
		u.etag = info.ETag
		return nil
	}
	return err
}

func (u *upload) Abort() error {
	if u.finished {
		return nil
	}
	u.finished = true
	u.fail(errFinished)
	u.senders.Wait()
	if u.id == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(u.ctx), abortTimeout)
	defer cancel()
	err := u.retry(ctx, u.backoff, func() error {
		if err := u.client.AbortMultipartUpload(ctx, u.bucket, u.key, u.id); !hasCode(err, minio.NoSuchUpload) {
			return err
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("the parts of the unfinished upload to %s remain in the bucket: %w", u.name, err)
	}
	return nil
}

func hasCode(err error, code string) bool {
	var reply minio.ErrorResponse
	return errors.As(err, &reply) && reply.Code == code
}
