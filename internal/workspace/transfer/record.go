package transfer

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"github.com/klauspost/compress/zstd"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/storage/wire"
	"wsfs/internal/workspace/vfs"
)

// A stored record is recordMagic, a byte of version, and a zstd stream of pairs
// in the order of their keys.
const (
	recordMagic   = "wsfsxfr"
	recordVersion = 1
	recordsPrefix = "transfers/"

	maxPairSize  = 8 << 10
	recordWindow = 1 << 20

	// lateSave is how long an interrupted transfer tries to store its record.
	lateSave = 5 * time.Second
)

var errMalformed = errors.New("malformed record")

// pair says that a file and a version of an object had the same bytes.
type pair struct {
	key    string
	etag   string
	size   int64
	digest vfs.Digest
}

func (p *pair) encode() []byte {
	b := wire.AppendBytes(wire.AppendBytes(nil, p.key), p.etag)
	b = append(binary.AppendUvarint(b, uint64(p.size)), p.digest[:]...)
	return wire.AppendBytes(nil, string(b))
}

// cursor reads a stored record.
type cursor struct {
	in   *bufio.Reader
	next *pair // nil at the end
	err  error
}

// newCursor reads a stored record. Empty data is an empty record.
func newCursor(data []byte) *cursor {
	c := new(cursor)
	body, ok := bytes.CutPrefix(data, []byte(recordMagic))
	switch {
	case len(data) == 0:
	case !ok || len(body) == 0 || body[0] < recordVersion:
		c.err = errMalformed
	case body[0] > recordVersion:
		c.err = volume.ErrVersion
	default:
		// With no concurrency it starts no goroutine, and needs no closing.
		var plain *zstd.Decoder
		plain, c.err = zstd.NewReader(bytes.NewReader(body[1:]), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(recordWindow))
		if c.err == nil {
			c.in = bufio.NewReaderSize(plain, maxPairSize)
			c.advance()
		}
	}
	return c
}

func (c *cursor) advance() {
	last := c.next
	c.next = nil
	size, err := binary.ReadUvarint(c.in)
	if errors.Is(err, io.EOF) {
		return
	}
	var data []byte
	if err == nil && size <= maxPairSize {
		data, err = c.in.Peek(int(size))
	}
	in := wire.NewReader(string(data))
	p := pair{key: in.Bytes(), etag: in.Bytes(), size: int64(in.Uint())}
	digest := in.Rest()
	if err != nil || in.Err() != nil || len(digest) != len(p.digest) || last != nil && p.key <= last.key {
		c.err = errMalformed
		return
	}
	copy(p.digest[:], digest)
	_, _ = c.in.Discard(len(data)) // they are in the buffer
	c.next = &p
}

// record is the pairs of one directory and one prefix, as of the last transfer
// in either direction. It takes changes in the order of their keys.
type record struct {
	store *volume.Store
	name  string // a hash of the directory and the prefix
	base  string // goes before each of a job's keys
	data  []byte

	// These are nil until the first change.
	old *cursor
	out *zstd.Encoder
	new *bytes.Buffer
}

// newRecord drops the trailing path elements that dir and the prefix have in common, so
// that a transfer of a subdirectory shares the record of the whole.
func newRecord(s *volume.Store, dir string, remote objstore.Config) *record {
	r := &record{store: s}
	bucket, prefix, _ := objstore.ParseS3URL(remote.URL) // the caller has checked it
	for dir != "" && prefix != "" && path.Base(dir) == path.Base(prefix) {
		name := path.Base(dir)
		r.base = name + "/" + r.base
		dir, prefix = strings.TrimSuffix(strings.TrimSuffix(dir, name), "/"), strings.TrimSuffix(strings.TrimSuffix(prefix, name), "/")
	}
	remote.URL = "s3://" + bucket + "/" + prefix
	sum := sha256.Sum256([]byte(dir + "\x00" + remote.ID()))
	r.name = fmt.Sprintf("%x", sum[:16])
	return r
}

func (r *record) key(workspace volume.Token) string {
	return r.store.Key(recordsPrefix + workspace.String() + "/" + r.name)
}

// load reads the record. One that is missing or damaged counts as empty.
func (r *record) load(ctx context.Context, workspace volume.Token) error {
	data, _, err := r.store.Objects().Get(ctx, r.key(workspace), objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	c := newCursor(data)
	for c.next != nil {
		c.advance()
	}
	switch {
	case errors.Is(c.err, volume.ErrVersion):
		return fmt.Errorf("the record of the last transfer was %w: upgrade this one", c.err)
	case c.err != nil:
		r.store.Log().Warn("the record of the last transfer is damaged, so contents are compared", "key", r.key(workspace))
	default:
		r.data = data
	}
	return nil
}

// pairs yields a job's part of the record as it was loaded, and then nil.
func (r *record) pairs() func() *pair {
	c := newCursor(r.data)
	return func() *pair {
		for c.next != nil {
			p := *c.next
			c.advance()
			if key, ours := strings.CutPrefix(p.key, r.base); ours {
				p.key = key
				return &p
			}
		}
		return nil
	}
}

// set replaces the pair of a key, or with nil drops it.
func (r *record) set(key string, p *pair) {
	if r.out == nil {
		r.old, r.new = newCursor(r.data), bytes.NewBuffer(append([]byte(recordMagic), recordVersion))
		r.out, _ = zstd.NewWriter(r.new, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(recordWindow)) // the options are valid
	}
	key = r.base + key
	for ; r.old.next != nil && r.old.next.key <= key; r.old.advance() {
		if r.old.next.key != key {
			r.write(*r.old.next)
		}
	}
	if p != nil {
		r.write(pair{key, p.etag, p.size, p.digest})
	}
}

func (r *record) write(p pair) {
	if data := p.encode(); len(data) <= maxPairSize {
		_, _ = r.out.Write(data) // into memory
	}
}

// save stores the changes, even if ctx has ended. A failure is only logged, since the
// transfer is valid without its record.
func (r *record) save(ctx context.Context, workspace func(context.Context) (volume.Token, error)) {
	if r.out == nil {
		return
	}
	for ; r.old.next != nil; r.old.advance() {
		r.write(*r.old.next)
	}
	_ = r.out.Close() // into memory
	r.data, r.out = r.new.Bytes(), nil
	if ctx.Err() != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), lateSave)
		defer cancel()
	}
	id, err := workspace(ctx)
	if err == nil {
		_, err = r.store.Objects().Put(ctx, r.key(id), r.data, objstore.Condition{})
	}
	if err != nil {
		r.store.Log().Warn("the transfer is not recorded, so the next one compares contents", "error", err)
	}
}

// Sweep deletes the records of workspaces that no longer exist.
func Sweep(ctx context.Context, s *volume.Store) error {
	// A record is written after its head, so it must be listed before.
	records, err := s.Objects().List(ctx, s.Key(recordsPrefix))
	if err != nil || len(records) == 0 {
		return err
	}
	heads, err := s.Heads(ctx, nil)
	live := map[string]bool{}
	for _, h := range heads {
		live[h.ID.String()] = h.State != volume.Deleted
	}
	for _, r := range records {
		if err == nil && !live[path.Base(path.Dir(r.Key))] {
			err = s.Objects().Delete(ctx, r.Key)
		}
	}
	return err
}
