package pack

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"wsfs/internal/base/keylock"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/wire"
)

const (
	// ForwardingName is the name of the forwarding table, which lies among the packs.
	ForwardingName = "forwarding"
	// MaxForwarded bounds the packs in the table, since a reader keeps all of it in memory.
	MaxForwarded = 500_000

	forwardingMagic   = "wsfsfwd"
	forwardingVersion = 1
)

// Forwarding is one version of the table that leads from packs that references name to the
// gathered packs that have their live blobs. It does not change.
//
// The stored table changes only by conditional PUT, and is never deleted.
type Forwarding struct {
	generation uint32 // counts the versions; zero if none is stored
	etag       string
	to         map[ID]ID
}

// Target returns the gathered pack that a pack is forwarded to.
func (f *Forwarding) Target(id ID) (to ID, ok bool) {
	to, ok = f.to[id]
	return to, ok
}

// Holders returns the packs that may have the blobs of a pack, the likeliest first. Garbage is not
// gathered, so for a while only the pack itself has that.
func (f *Forwarding) Holders(id ID) []ID {
	if to, ok := f.to[id]; ok {
		return []ID{to, id}
	}
	return []ID{id}
}

// All yields each forwarded pack with its target.
func (f *Forwarding) All() iter.Seq2[ID, ID] { return maps.All(f.to) }

// Len returns the number of forwarded packs.
func (f *Forwarding) Len() int { return len(f.to) }

// Stored reports whether the store has a table. It must have one before any gathered pack, so that
// the loss of the table never makes those look like garbage.
func (f *Forwarding) Stored() bool { return f.generation > 0 }

// NewID names a gathered pack. Only the version that directly follows f may introduce it.
func (f *Forwarding) NewID() ID { return ID{rand.Uint64(), gatheredBit | (f.generation + 1)} }

// MayIntroduce reports whether a later version may yet introduce a pack. Any other gathered pack
// that f does not lead to is garbage for good.
func (f *Forwarding) MayIntroduce(id ID) bool {
	return id.Gathered() && id.Seq&^gatheredBit > f.generation
}

// Explains reports whether a pack can have existed before f was read. If not, the store has lost
// the table or gone back to an earlier one.
func (f *Forwarding) Explains(id ID) bool {
	return !id.Gathered() || f.Stored() && id.Seq&^gatheredBit <= f.generation+1
}

func (f *Forwarding) encode() []byte {
	sources := map[ID][]ID{}
	for from, to := range f.to {
		sources[to] = append(sources[to], from)
	}
	b := binary.BigEndian.AppendUint32(append([]byte(forwardingMagic), forwardingVersion), f.generation)
	for _, to := range slices.SortedFunc(maps.Keys(sources), ID.Compare) {
		b = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, to.Epoch), to.Seq)
		b = binary.AppendUvarint(b, uint64(len(sources[to])))
		slices.SortFunc(sources[to], ID.Compare)
		var last ID
		for _, from := range sources[to] {
			if from.Epoch == last.Epoch && from.Seq > last.Seq {
				b = binary.AppendUvarint(b, uint64(from.Seq-last.Seq))
			} else {
				b = binary.AppendUvarint(binary.BigEndian.AppendUint64(append(b, 0), from.Epoch), uint64(from.Seq))
			}
			last = from
		}
	}
	return binary.BigEndian.AppendUint32(b, wire.Checksum(0, b))
}

var errBadForwarding = fmt.Errorf("the forwarding table of the packs: %w", ErrDamaged)

func decodeForwarding(data []byte) (*Forwarding, error) {
	in := wire.NewReader(data[:max(0, len(data)-4)])
	if string(in.Take(uint64(len(forwardingMagic)))) != forwardingMagic {
		return nil, errBadForwarding
	}
	if v := in.Fixed(1); v > forwardingVersion {
		return nil, fmt.Errorf("the forwarding table of the packs has format version %d: %w: upgrade this one", v, wire.ErrVersion)
	}
	if wire.Checksum(0, data[:len(data)-4]) != binary.BigEndian.Uint32(data[len(data)-4:]) {
		return nil, errBadForwarding
	}
	f := &Forwarding{generation: uint32(in.Fixed(4)), to: map[ID]ID{}}
	for in.Len() > 0 {
		var from ID
		to := ID{in.Fixed(8), uint32(in.Fixed(4))}
		for count := in.Uint(); count > 0; count-- {
			step := in.Uint()
			if step == 0 {
				from, step = ID{Epoch: in.Fixed(8)}, in.Uint()
			}
			from.Seq += uint32(step)
			if in.Err() != nil || step > math.MaxInt32 || from.Gathered() || !to.Gathered() || len(f.to) == MaxForwarded {
				return nil, errBadForwarding
			}
			f.to[from] = to
		}
	}
	if in.Err() != nil || !f.Stored() {
		return nil, errBadForwarding
	}
	return f, nil
}

// A reader asks for the table when a pack is missing. So that gathered packs serve before the others
// have gone, it also asks after minScattered small packs, unless it has within forwardingLife.
const (
	minScattered   = 4
	forwardingLife = 10 * time.Minute
)

// knownForwarding is what this process knows of the table.
type knownForwarding struct {
	newest     atomic.Pointer[Forwarding]
	loading    keylock.Mutex // held through a reader's request, so that others share it
	loaded     atomic.Int64  // when, in nanoseconds since 1970
	smallPacks atomic.Int64  // fetched or wanted since then
}

func (k *knownForwarding) isDue() bool {
	return k.smallPacks.Load() >= minScattered && time.Since(time.Unix(0, k.loaded.Load())) > forwardingLife
}

func (k *knownForwarding) adopt(f *Forwarding) {
	for old := k.newest.Load(); old.generation < f.generation && !k.newest.CompareAndSwap(old, f); {
		old = k.newest.Load()
	}
	k.loaded.Store(time.Now().UnixNano())
	k.smallPacks.Store(0)
}

// Forwarding returns the newest table that this process has seen. It makes no request.
func (p *Packs) Forwarding() *Forwarding { return p.known.newest.Load() }

// LoadForwarding returns the table that the store has now.
func (p *Packs) LoadForwarding(ctx context.Context) (*Forwarding, error) {
	f := &Forwarding{}
	data, info, err := p.objects.Get(ctx, p.prefix+ForwardingName, objstore.Range{})
	if err == nil {
		f, err = decodeForwarding(data)
	}
	if err != nil && !errors.Is(err, objstore.ErrNotFound) {
		return nil, err
	}
	f.etag = info.ETag
	p.known.adopt(f)
	return f, nil
}

// ReplaceForwarding stores the version that follows old, or fails with objstore.ErrConflict. It
// keeps to, which has the target of each forwarded pack.
func (p *Packs) ReplaceForwarding(ctx context.Context, old *Forwarding, to map[ID]ID) (f *Forwarding, err error) {
	f = &Forwarding{generation: old.generation + 1, to: to}
	data := f.encode()
	f.etag, err = p.objects.Put(ctx, p.prefix+ForwardingName, data, objstore.Condition{Absent: !old.Stored(), ETag: old.etag})
	if errors.Is(err, objstore.ErrConflict) {
		if found, loadErr := p.LoadForwarding(ctx); loadErr == nil && bytes.Equal(found.encode(), data) {
			return found, nil // only the reply was lost
		}
	}
	if err != nil {
		return nil, fmt.Errorf("write the forwarding table of the packs: %w", err)
	}
	p.known.adopt(f)
	return f, nil
}

// HasMoved is for a caller that has not found a blob of a pack where the table tried said. It reports
// whether Forwarding now says otherwise, and asks the store before it denies that.
func (p *Packs) HasMoved(ctx context.Context, id ID, tried *Forwarding) (bool, error) {
	moved := func() bool { return p.Forwarding().to[id] != tried.to[id] }
	err := p.loadForwardingIf(ctx, func() bool { return !moved() })
	return err == nil && moved(), err
}

func (p *Packs) loadForwardingIf(ctx context.Context, needed func() bool) error {
	if !needed() {
		return nil
	}
	if err := p.known.loading.LockContext(ctx); err != nil {
		return err
	}
	defer p.known.loading.Unlock()
	if !needed() {
		return nil
	}
	_, err := p.LoadForwarding(ctx)
	if err != nil {
		p.known.smallPacks.Store(0) // or else every read would try again
	}
	return err
}
