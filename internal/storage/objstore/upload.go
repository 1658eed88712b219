package objstore

import (
	"bytes"
	"context"
	"crypto/md5"
	"encoding/base64"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"maps"
	"net/http"
	"sync"

	"github.com/minio/minio-go/v7"
)

// Every upload has a checksum, which a bucket with Object Lock demands. It is a CRC-32, which
// costs a small fraction of what MD5 does, until the server shows that it checks none.
const (
	crcHeader       = "X-Amz-Checksum-Crc32"
	algorithmHeader = "X-Amz-Checksum-Algorithm"

	deniedAttempts = 3
)

func hasCRC(req *http.Request) bool {
	return req.Header.Get(crcHeader) != "" || req.Header.Get(algorithmHeader) != ""
}

// Body is the content of an object or of a part.
type Body struct {
	// Open returns the bytes from their start, for the checksum and for each attempt. If the
	// reader is an io.Closer, it is closed after its use.
	Open func() io.Reader
	Size int64
}

// BodyOf returns a Body whose data can be reused once its upload has returned.
func BodyOf(data []byte) Body {
	return Body{Size: int64(len(data)), Open: func() io.Reader { return &lentBody{r: bytes.NewReader(data)} }}
}

// read passes the bytes to use.
func (b Body) read(use func(io.Reader) error) error {
	r := b.Open()
	if c, ok := r.(io.Closer); ok {
		defer c.Close()
	}
	return use(r)
}

// sums returns those of the two checksums that are asked for, as their headers have them.
func (b Body) sums(wantCRC, wantMD5 bool) (crc, digest string, err error) {
	sum := func(h hash.Hash) string {
		err = errors.Join(err, b.read(func(r io.Reader) error {
			n, err := io.Copy(h, r)
			if err == nil && n != b.Size {
				err = io.ErrUnexpectedEOF
			}
			return err
		}))
		return base64.StdEncoding.EncodeToString(h.Sum(nil))
	}
	if wantCRC {
		crc = sum(crc32.NewIEEE())
	}
	if wantMD5 {
		digest = sum(md5.New())
	}
	if err != nil {
		return "", "", ownError{fmt.Errorf("read the bytes to upload: %w", err)}
	}
	return crc, digest, nil
}

// Apply adds the condition to a request's options.
func (c Condition) Apply(opts minio.PutObjectOptions) minio.PutObjectOptions {
	if c.Absent {
		opts.SetMatchETagExcept("*")
	} else if c.ETag != "" {
		opts.SetMatchETag(c.ETag)
	}
	return opts
}

// withHeader leaves the caller's metadata as it is.
func withHeader(opts minio.PutObjectOptions, name, value string) minio.PutObjectOptions {
	metadata := map[string]string{name: value}
	maps.Copy(metadata, opts.UserMetadata)
	opts.UserMetadata = metadata
	return opts
}

// Put is minio-go's PutObject, with a checksum and the Client's encryption.
func (c *Client) Put(ctx context.Context, bucket, key string, body Body, opts minio.PutObjectOptions) (info minio.UploadInfo, err error) {
	noCRC := c.transport.noCRC.Load()
	crc, digest, err := body.sums(!noCRC, noCRC)
	if err != nil {
		return info, err
	}
	if crc != "" {
		opts = withHeader(opts, crcHeader, crc)
	}
	err = body.read(func(r io.Reader) (err error) {
		info, err = c.PutObject(ctx, bucket, key, r, body.Size, digest, "", c.encrypting(opts))
		return err
	})
	return info, err
}

// Upload names a multipart upload that a Client has begun.
type Upload struct {
	Bucket, Key, ID string
	crc             bool // each part must have one
}

// StartUpload is minio-go's NewMultipartUpload, with the Client's encryption. With noCopies,
// all parts must come from PutPart. Only then can they have a CRC-32, since completing the upload
// takes that of every part, and minio-go does not return a copy's.
func (c *Client) StartUpload(ctx context.Context, bucket, key string, noCopies bool, opts minio.PutObjectOptions) (u Upload, err error) {
	u = Upload{Bucket: bucket, Key: key, crc: noCopies && !c.transport.noCRC.Load()}
	if u.crc {
		opts = withHeader(opts, algorithmHeader, "CRC32")
	}
	u.ID, err = c.NewMultipartUpload(ctx, bucket, key, c.encrypting(opts))
	return u, err
}

// PutPart is minio-go's PutObjectPart, with a checksum.
func (c *Client) PutPart(ctx context.Context, u Upload, number int, body Body) (minio.CompletePart, error) {
	crc, digest, err := body.sums(u.crc, !u.crc || c.transport.noCRC.Load())
	if err != nil {
		return minio.CompletePart{}, err
	}
	opts := minio.PutObjectPartOptions{Md5Base64: digest}
	if u.crc {
		opts.CustomHeader = http.Header{crcHeader: {crc}}
	}
	var part minio.ObjectPart
	err = body.read(func(r io.Reader) (err error) {
		part, err = c.PutObjectPart(ctx, u.Bucket, u.Key, u.ID, number, r, body.Size, opts)
		return err
	})
	return minio.CompletePart{PartNumber: number, ETag: part.ETag, ChecksumCRC32: crc}, err
}

// RepeatDenied calls write again if minio-go says that it was denied. MinIO also answers so
// when a delete has just emptied the key's directory, and removed it.
func RepeatDenied(write func() error) error {
	for n := 1; ; n++ {
		err := write()
		if reply, _ := errors.AsType[minio.ErrorResponse](err); reply.Code != minio.AccessDenied || n == deniedAttempts {
			return err
		}
	}
}

// lentBody reads data until it is closed. net/http may go on reading a body after the
// request has failed; once Close has returned, data can be reused all the same.
type lentBody struct {
	mu sync.Mutex
	r  *bytes.Reader // nil once closed
}

func (l *lentBody) Read(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.r == nil {
		return 0, io.ErrClosedPipe
	}
	return l.r.Read(p)
}

func (l *lentBody) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.r = nil
	return nil
}

// WriteTo spares the checksum a copy. The watchdog hides it from a request.
func (l *lentBody) WriteTo(w io.Writer) (int64, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.r == nil {
		return 0, io.ErrClosedPipe
	}
	return l.r.WriteTo(w)
}
