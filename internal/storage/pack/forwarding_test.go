package pack

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/wire"
	"wsfs/internal/testenv"
)

func someForwarding() *Forwarding {
	a, b := ID{9, gatheredBit | 2}, ID{8, gatheredBit | 3}
	return &Forwarding{generation: 3, to: map[ID]ID{{0, 0}: a, {0, 5}: a, {1, 0}: a, {1, 300}: a, {1, 4}: b, {1 << 63, 7}: b}}
}

func TestForwardingIsReadBackOrRefused(t *testing.T) {
	want := someForwarding()
	data := want.encode()
	if got, err := decodeForwarding(data); err != nil || got.generation != want.generation || !maps.Equal(got.to, want.to) {
		t.Fatalf("%+v, %v", got, err)
	}
	for i := range data {
		data[i] ^= 2
		if _, err := decodeForwarding(data); !errors.Is(err, ErrDamaged) && (i != len(forwardingMagic) || !errors.Is(err, wire.ErrVersion)) {
			t.Errorf("byte %d: %v", i, err)
		}
		data[i] ^= 2
	}
}

func TestForwardingIsReplacedOnlyOnce(t *testing.T) {
	objects := testenv.WithHooks(testenv.NewMemory())
	p := open(t, objects, "", 0)
	objects.After(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpPut {
			return objstore.ErrConflict // as when its reply is lost, and it is repeated
		}
		return c.Err
	})
	none := p.Forwarding()
	if first, err := p.ReplaceForwarding(t.Context(), none, nil); err != nil || first.MayIntroduce(none.NewID()) || !first.MayIntroduce(first.NewID()) {
		t.Fatalf("%+v, %v", first, err)
	}
	if _, err := p.ReplaceForwarding(t.Context(), none, someForwarding().to); !errors.Is(err, objstore.ErrConflict) {
		t.Fatal(err)
	}
}

func TestReadAheadFindsGatheredPacks(t *testing.T) {
	ctx, objects := t.Context(), objstore.Count(testenv.NewMemory())
	writer := open(t, objects, "", 0)
	refs, plain := write(t, writer, 40, 100_000)
	blobs, err := writer.Blobs(ctx, refs[0].Pack, func(h Hash) bool { return h != refs[0].Hash })
	check(t, err)
	to := writer.Forwarding().NewID()
	_, putErr := writer.Put(ctx, to, blobs)
	_, err = writer.ReplaceForwarding(ctx, writer.Forwarding(), map[ID]ID{refs[0].Pack: to})
	check(t, errors.Join(putErr, err, writer.Delete(ctx, refs[0].Pack)))

	reader := open(t, objects, t.TempDir(), 64<<20)
	_, err = reader.LoadForwarding(ctx)
	check(t, err)
	before := objects.Stats()
	reader.Prefetch(refs[1:])
	reader.blocks.running.Wait()
	for i := 1; i < len(refs); i++ {
		expect(NoWait, t, reader, refs[i], plain[i])
	}
	if gets := objects.Stats().Sub(before).Gets; gets != 2 {
		t.Errorf("%d requests for an index and a pack", gets)
	}
	if err := reader.Read(ctx, refs[0], plain[0]); !errors.Is(err, ErrDamaged) {
		t.Errorf("a blob that was not gathered: %v", err)
	}
}

func FuzzForwarding(f *testing.F) {
	data := someForwarding().encode()
	f.Add(data[:len(data)-4])
	f.Fuzz(func(t *testing.T, body []byte) {
		table, err := decodeForwarding(binary.BigEndian.AppendUint32(bytes.Clone(body), wire.Checksum(0, body)))
		if err != nil {
			return
		}
		if again, err := decodeForwarding(table.encode()); err != nil || !maps.Equal(again.to, table.to) {
			t.Fatalf("a table does not encode as it was: %v", err)
		}
	})
}
