package s3io

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/objstore"
)

const (
	minPartSize = 8 << 20
	maxPartSize = 512 << 20

	// sendBudget bounds the bytes that are being sent. A part that is larger goes alone.
	// With the part that is being filled, an upload buffers 40 MiB up to its 15th GiB, and
	// two parts after that.
	sendBudget = 4 * minPartSize

	// Up to smallObject, an upload does not take the memory of a whole part.
	smallObject = minPartSize / 16

	abortTimeout = 10 * time.Second
)

// partSize returns the size of the part with a number, counted from 1. Since the total is
// not known, parts grow as the upload goes on. The largest object that fits is above 3
// TiB.
func partSize(number int) int {
	doublings := max(0, (number-1)/500-1)
	return int(min(int64(minPartSize)<<doublings, maxPartSize))
}

// upload is a Writer for an object whose size is not known in advance. It sends one PUT if
// the object fits into a part, and otherwise cuts the stream into the parts of a
// Multipart.
type upload struct {
	object
	ctx  context.Context // ends at the first failure, which is its cause
	fail context.CancelCauseFunc

	buf       []byte     // the part being filled
	sent      int        // parts handed to multipart
	multipart *Multipart // nil until the first part is full
	finished  bool

	description description
	dropped     []string           // the headers of description that do not fit the new bytes
	only        objstore.Condition // on the object that the upload replaces
	etag        string             // of the new object, after Commit

	budget *semaphore.Weighted // of sendBudget
	spare  chan []byte         // buffers that have been sent, for reuse
}

func newUpload(ctx context.Context, o object) *upload {
	ctx, fail := context.WithCancelCause(ctx)
	return &upload{
		object: o,
		ctx:    ctx,
		fail:   fail,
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
		if len(u.buf)+n > max(cap(u.buf), smallObject) {
			u.buf = append(u.emptyBuffer(len(u.buf)+room), u.buf...) // once, instead of many times
		}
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

// newWrite returns the write of the object. The buffer must still have its first bytes.
func (u *upload) newWrite() *Write {
	w := &Write{Client: u.client, Bucket: u.bucket, Key: u.key, Retry: u.retrier(u.opening), Tags: u.description.tags, Only: u.only}
	w.Header, u.dropped = u.description.headerFor(u.buf)
	return w
}

func bodyOf(data []byte) Body {
	return Body{Size: int64(len(data)), Open: func() io.Reader { return objstore.Lend(data) }}
}

// sendPart hands the buffer to the multipart upload, once the budget allows.
func (u *upload) sendPart() (err error) {
	if u.sent == MaxParts {
		return fmt.Errorf("too large for the %d parts that an object can have", MaxParts)
	}
	if u.multipart == nil {
		w := u.newWrite()
		w.Token = rand.Text()
		if u.multipart, err = w.StartMultipart(u.ctx); err != nil {
			return err
		}
		w.Retry = u.retrier(u.backoff) // the server has answered, so its address is right
	}
	weight := int64(min(len(u.buf), sendBudget))
	if err := u.budget.Acquire(u.ctx, weight); err != nil {
		return err
	}
	data := u.buf
	u.buf = nil
	u.sent++
	u.multipart.PutPart(bodyOf(data), func(err error) {
		defer u.budget.Release(weight)
		if err != nil {
			u.fail(err)
		}
		select {
		case u.spare <- data:
		default:
		}
	})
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

func (u *upload) commit() (err error) {
	if err := u.ctx.Err(); err != nil {
		return err
	}
	if u.multipart == nil {
		u.etag, err = u.newWrite().Put(u.ctx, bodyOf(u.buf))
		return err
	}
	if err := u.sendPart(); err != nil {
		return err
	}
	u.etag, err = u.multipart.Complete()
	return err
}

func (u *upload) Abort() error {
	if u.finished {
		return nil
	}
	u.finished = true
	u.fail(errFinished)
	if u.multipart == nil {
		return nil
	}
	if err := u.multipart.Abort(abortTimeout); err != nil {
		return fmt.Errorf("the parts of the unfinished upload to %s remain in the bucket: %w", u.name, err)
	}
	return nil
}
