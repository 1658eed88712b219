package s3io

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/objstore"
)

const (
	minPartSize = 8 << 20
	maxPartSize = 512 << 20

	// r2PartSize is for a stream to a server that wants equal parts. It allows 312 GiB.
	r2PartSize = 32 << 20

	// sendBudget bounds the bytes that are being sent. A part that is larger goes alone.
	// With the part that is being filled, an upload buffers 40 MiB while its parts are
	// smallest, and two parts once they are as large as the budget.
	sendBudget = 4 * minPartSize

	// Up to smallObject, an upload does not take the memory of a whole part.
	smallObject = minPartSize / 16

	abortTimeout = 10 * time.Second
)

// growingPartSize returns the size of the part with a number, counted from 1, where the total is
// not known. The largest object that fits is above 3 TiB.
func growingPartSize(number int) int {
	doublings := max(0, (number-1)/500-1)
	return int(min(int64(minPartSize)<<doublings, maxPartSize))
}

// upload is a Writer for an object. It sends one PUT if the object fits into a part, and
// otherwise cuts the stream into the parts of a Multipart.
type upload struct {
	object
	ctx  context.Context // ends at the first failure, which is its cause
	fail context.CancelCauseFunc

	buf        []byte     // the part being filled
	equalParts int        // the size of every part, or 0 if they grow
	sent       int        // parts handed to multipart
	multipart  *Multipart // nil until the first part is full
	finished   bool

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
		room := u.partSize() - len(u.buf)
		if room == 0 {
			if err := u.makeRoom(); err != nil {
				return written, u.failure(err)
			}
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

// partSize returns the size of the part that is being filled.
func (u *upload) partSize() int { return cmp.Or(u.equalParts, growingPartSize(u.sent+1)) }

// makeRoom is for a full part with more bytes to follow.
func (u *upload) makeRoom() error {
	if u.multipart == nil {
		return u.start() // which may enlarge the part
	}
	if err := u.sendPart(); err != nil {
		return err
	}
	u.buf = u.emptyBuffer(u.partSize())
	return nil
}

func (u *upload) start() (err error) {
	w := u.newWrite()
	w.Token = rand.Text()
	if u.multipart, err = w.startMultipart(u.ctx, true); err != nil {
		return err
	}
	w.Retry = u.retrier(u.backoff) // the server has answered, so its address is right
	if u.equalParts == 0 && u.client.LikeR2() {
		u.equalParts = r2PartSize
	}
	return nil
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
	w := &Write{Client: u.client, Bucket: u.bucket, Key: u.key, Retry: u.retrier(u.opening), Tags: u.description.tags, Only: u.only, Notes: u.notes}
	w.Header, u.dropped = u.description.headerFor(u.buf)
	return w
}

// sendPart hands the buffer to the multipart upload, once the budget allows.
func (u *upload) sendPart() error {
	if u.sent == MaxParts {
		return fmt.Errorf("too large for the %d parts that an object can have", MaxParts)
	}
	weight := int64(min(len(u.buf), sendBudget))
	if err := u.budget.Acquire(u.ctx, weight); err != nil {
		return err
	}
	data := u.buf
	u.buf = nil
	u.sent++
	u.multipart.PutPart(objstore.BodyOf(data), func(err error) {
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
		u.etag, err = u.newWrite().Put(u.ctx, objstore.BodyOf(u.buf))
		return err
	}
	if err := u.sendPart(); err != nil {
		return err
	}
	u.etag, err = u.multipart.complete()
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
	if err := u.multipart.abort(abortTimeout); err != nil {
		return fmt.Errorf("the parts of the unfinished upload to %s remain in the bucket: %w", u.name, err)
	}
	return nil
}
