package volume

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
)

const (
	// FormatVersion is the version of records and snapshot entries. Heads and pins start with it too.
	FormatVersion = 1

	// NewestHead is the newest version of a head or a pin. Each gets it when it first needs it, so that
	// older programs go on working with the others.
	NewestHead = 2
)

// State says whether a head stands for a workspace.
type State string

// The states. A removed workspace keeps its head as a tombstone, because a store cannot
// delete conditionally.
const (
	Live    State = "live"
	Pending State = "pending" // a fork that has yet to confirm its source
	Deleted State = "deleted"
)

// Token is a random number that identifies a workspace, an epoch or a journal.
type Token uint64

// NewToken returns a Token that has not been used before.
func NewToken() Token {
	var b [8]byte
	_, _ = rand.Read(b[:]) // documented never to fail
	return Token(binary.BigEndian.Uint64(b[:]))
}

func (t Token) String() string { return fmt.Sprintf("%016x", uint64(t)) }

// MarshalText keeps a Token out of JSON's inexact numbers.
func (t Token) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText is the inverse of MarshalText.
func (t *Token) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 16, 64)
	*t = Token(n)
	return err
}

// Usage is what a tree holds.
type Usage struct {
	Bytes  int64 `json:"bytes"`
	Inodes int64 `json:"inodes"`
	// Unlinked counts the inodes that have no name but were still in use.
	Unlinked int64 `json:"unlinked,omitempty"`
}

// Root is one stored state of a workspace.
type Root struct {
	Ref pack.Ref `json:"ref"`
	Usage
	// Paged is set if the tree may have paged chunks. Trees that are made from it inherit that.
	Paged bool `json:"paged,omitempty"`
}

// Head is the one mutable object of a workspace.
type Head struct {
	Format   int      `json:"format"`
	Requires []string `json:"requires,omitempty"` // features that a reader must understand
	// FormatForLog is set if only LogBlobs needs format 2, so that the writer will go back to format 1.
	FormatForLog bool   `json:"format_for_log,omitempty"`
	Hash         string `json:"hash"`
	ChunkSize    int    `json:"chunk_size"`

	State   State     `json:"state"`
	ID      Token     `json:"id"`
	Created time.Time `json:"created"`
	// Origin is the WORKSPACE[@SNAPSHOT] that this one was forked or recovered from.
	Origin    string `json:"origin,omitempty"`
	Recovered bool   `json:"recovered,omitempty"`

	// Ancestors is replaced as a whole and never changed in place. See ancestors.go.
	Ancestors []Ancestor `json:"ancestors,omitempty"`

	// Epoch and Seq tell a writer whether a head is its own, and make every
	// version's bytes, and so its ETag, differ.
	Epoch Token  `json:"epoch"`
	Seq   uint64 `json:"seq"`
	Lease *Lease `json:"lease,omitempty"`

	Root      Root      `json:"root"`
	Snapshots pack.Ref  `json:"snapshots"`
	NextIno   uint64    `json:"next_ino"`
	Committed time.Time `json:"committed"`

	// Root and the log together are the state after record Applied of Journal. The log is the
	// bytes of LogBlobs, followed by Log.
	Journal  Token      `json:"journal"`
	Applied  uint64     `json:"applied"`
	LogBlobs []pack.Ref `json:"log_blobs,omitempty"`
	Log      []byte     `json:"-"`

	// Session is set while a kernel that has seen every change may be waiting for a new
	// server. See session.go.
	Session Token `json:"session,omitzero"`

	// Takeovers lists writers that were replaced at the present state. Each must get a
	// takeover snapshot before anything else changes.
	Takeovers []Takeover `json:"takeovers,omitempty"`

	// Borrowings counts the trees that have come from other workspaces. See Writer.Borrow.
	Borrowings uint64 `json:"borrowings,omitempty"`

	// Lost is set until the loss of a write has been reported or repaired.
	Lost *LostWrites `json:"lost,omitempty"`

	Name     string    `json:"-"`
	ETag     string    `json:"-"` // empty if the head has never been stored
	Modified time.Time `json:"-"`
	size     int64     // of the object, if it was read
}

// Takeover is the place at which a replaced writer's journal can be replayed.
type Takeover struct {
	Journal Token  `json:"journal"`
	Applied uint64 `json:"applied"`
	Holder  string `json:"holder"`
}

// HasLog reports whether the workspace has changes that Root lacks.
func (h *Head) HasLog() bool { return len(h.LogBlobs) > 0 || len(h.Log) > 0 }

// admit raises the head's format if it is about to refer to something that needs that.
func (h *Head) admit(needed bool) {
	if needed {
		h.Format = NewestHead
	}
}

// successor returns a head for a new workspace that replaces h.
func (h *Head) successor(state State) *Head {
	return &Head{
		Format: FormatVersion, Hash: pack.HashName, ChunkSize: ChunkSize,
		State: state, ID: NewToken(), Created: time.Now().UTC(), Epoch: NewToken(), Seq: h.Seq + 1,
		Name: h.Name, ETag: h.ETag,
	}
}

// headLine is the JSON at the start of a head.
type headLine struct {
	*Head
	Compressed bool `json:"log_compressed,omitempty"` // Log is stored as a zstd frame, which needs format 2
}

// encode returns a line of JSON, Log, and the checksum of both.
func (h *Head) encode() ([]byte, error) {
	if h.State == Deleted {
		return withChecksum(h.tombstoneLine()), nil
	}
	line, log := headLine{Head: h}, h.Log
	if h.Format > FormatVersion {
		if frame := pack.Compress(log); frame != nil {
			line.Compressed, log = true, frame
		}
	}
	b, err := json.Marshal(line)
	return withChecksum(append(append(b, '\n'), log...)), err
}

func withChecksum(b []byte) []byte { return binary.BigEndian.AppendUint32(b, wire.Checksum(0, b)) }

func decodeHead(data []byte) (h *Head, err error) {
	text, rest, _ := bytes.Cut(data, []byte{'\n'})
	h = &Head{}
	line := headLine{Head: h}
	if err := decodeUpTo(NewestHead, text, &line); err != nil {
		return nil, err
	}
	if len(rest) < 4 || wire.Checksum(0, data[:len(data)-4]) != binary.BigEndian.Uint32(data[len(data)-4:]) {
		return nil, pack.ErrDamaged
	}
	if len(h.Requires) > 0 || h.Hash != pack.HashName || h.ChunkSize != ChunkSize {
		return nil, fmt.Errorf("%w (it needs features %q, hash %q, chunk size %d): upgrade this one", ErrVersion, h.Requires, h.Hash, h.ChunkSize)
	}
	h.Log = rest[:len(rest)-4]
	if line.Compressed {
		h.Log, err = pack.Decompress(h.Log)
	}
	return h, err
}

// DecodeVersioned reads a stored JSON document that has a "format" field. It
// reads that first, because a newer version may give any other field another shape.
func DecodeVersioned(doc []byte, into any) error { return decodeUpTo(FormatVersion, doc, into) }

func decodeUpTo(newest int, doc []byte, into any) error {
	var v struct{ Format int }
	if json.Unmarshal(doc, &v) != nil || v.Format < 1 {
		return pack.ErrDamaged
	}
	if v.Format > newest {
		return fmt.Errorf("%w (format version %d; this one knows %d): upgrade this one", ErrVersion, v.Format, newest)
	}
	if json.Unmarshal(doc, into) != nil {
		return pack.ErrDamaged
	}
	return nil
}

const (
	headsPrefix = "heads/"

	// maxHeadRequests bounds the requests that one call makes for heads at a time.
	maxHeadRequests = 16
)

// ReadHead returns the head of a workspace in whatever state it is. A name that
// has never been used reads as Deleted.
func (s *Store) ReadHead(ctx context.Context, name string) (*Head, error) {
	if err := checkStoredName("workspace", name); err != nil {
		return nil, err
	}
	data, info, err := s.objects.Get(ctx, s.Key(headsPrefix+name), objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return &Head{State: Deleted, Name: name}, nil
	}
	var h *Head
	if err == nil {
		h, err = decodeHead(data)
	}
	if err != nil {
		return nil, fmt.Errorf("read the head of workspace %s: %w", name, err)
	}
	h.Name, h.ETag, h.Modified, h.size = name, info.ETag, info.Modified, int64(len(data))
	return h, nil
}

// readStoredHead is ReadHead for a head that is known to have been stored. Heads
// are never deleted, so if it is missing, the store is at fault.
func (s *Store) readStoredHead(ctx context.Context, name string) (*Head, error) {
	h, err := s.ReadHead(ctx, name)
	if err == nil && h.ETag == "" {
		return nil, fmt.Errorf("%w: it had the head of workspace %s, and now says that there is none", objstore.ErrUnavailable, name)
	}
	return h, err
}

// LiveHead returns the head of a workspace that exists, or ErrNotFound.
func (s *Store) LiveHead(ctx context.Context, name string) (*Head, error) {
	h, err := s.ReadHead(ctx, name)
	if err == nil && h.State != Live {
		return nil, notFound(name)
	}
	return h, err
}

// HeadNames returns the name of every workspace, without reading any head. It may also return some
// that are pending, or that the last release has removed.
func (s *Store) HeadNames(ctx context.Context) ([]string, error) {
	return s.namesStarting(ctx, "")
}

// InternalNames is HeadNames for the names that InternalName has made for a purpose.
func (s *Store) InternalNames(ctx context.Context, purpose string) ([]string, error) {
	return s.namesStarting(ctx, InternalName(purpose, ""))
}

func (s *Store) namesStarting(ctx context.Context, prefix string) (names []string, err error) {
	infos, err := s.objects.List(ctx, s.Key(headsPrefix+prefix))
	for _, info := range infos {
		if !IsTombstone(info) {
			names = append(names, strings.TrimPrefix(info.Key, s.Key(headsPrefix)))
		}
	}
	return names, err
}

// Heads returns every head, in any state and internal ones too, by name. It reads neither
// tombstones, nor a head in known that has not changed.
func (s *Store) Heads(ctx context.Context, known []*Head) ([]*Head, error) {
	infos, err := s.objects.List(ctx, s.Key(headsPrefix))
	if err != nil {
		return nil, err
	}
	byName := map[string]*Head{}
	for _, h := range known {
		byName[h.Name] = h
	}
	heads := make([]*Head, len(infos))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxHeadRequests)
	for i, info := range infos {
		name := strings.TrimPrefix(info.Key, s.Key(headsPrefix))
		heads[i] = byName[name]
		switch {
		case heads[i] != nil && heads[i].ETag == info.ETag:
		case IsTombstone(info):
			heads[i] = listedTombstone(name, info)
		default:
			group.Go(func() (err error) {
				heads[i], err = s.readStoredHead(ctx, name)
				return err
			})
		}
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return heads, nil
}

// putHead stores h in place of the version that h.ETag names, and updates h.ETag. On a
// conflict it returns objstore.ErrConflict and the head that it found instead. Finding
// its own write, whose reply was lost, does not count as a conflict.
func (s *Store) putHead(ctx context.Context, h *Head) (found *Head, err error) {
	data, err := h.encode()
	if err != nil {
		return nil, err
	}
	return s.putEncodedHead(ctx, h, data)
}

// isVersion reports whether h is what a PUT of other has stored. A tombstone has no Seq, since it is
// the last version of its epoch.
func (h *Head) isVersion(other *Head) bool {
	return h.Epoch == other.Epoch && h.State == other.State && (h.Seq == other.Seq || h.State == Deleted)
}

// putEncodedHead is putHead for a caller that has the result of h.encode.
func (s *Store) putEncodedHead(ctx context.Context, h *Head, data []byte) (found *Head, err error) {
	etag, err := s.objects.Put(ctx, s.Key(headsPrefix+h.Name), data, objstore.Condition{Absent: h.ETag == "", ETag: h.ETag})
	if errors.Is(err, objstore.ErrConflict) {
		if found, err = s.readStoredHead(ctx, h.Name); err != nil {
			return nil, err
		}
		if !found.isVersion(h) {
			return found, objstore.ErrConflict
		}
		etag = found.ETag
	} else if err != nil {
		return nil, fmt.Errorf("write the head of workspace %s: %w", h.Name, err)
	}
	h.ETag = etag
	return nil, nil
}
