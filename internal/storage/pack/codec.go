package pack

import (
	"fmt"
	"math"
	"sync"

	"github.com/klauspost/compress/zstd"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/wire"
)

// ErrDamaged reports a blob that the store no longer has, or that does not
// match its hash even when read afresh.
var ErrDamaged = errcode.New(errcode.Damaged, "stored data is damaged")

// Frames carry no checksum of their own, because every read checks the hash.
var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		// Set the window before the level. Otherwise the level halves the block size, and
		// a whole chunk is encoded as two dependent blocks, which is slower.
		return must(zstd.NewWriter(nil, zstd.WithWindowSize(MaxBlob), zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false)))
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		return must(zstd.NewReader(nil, zstd.WithDecoderConcurrency(0), zstd.WithDecoderMaxMemory(MaxBlob)))
	})
)

// must is for constructors that fail only on constant options.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// scratch holds buffers for one blob's stored bytes.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

// encode returns the bytes to store for plain: plain itself, or a frame in *buf.
func encode(plain []byte, buf *[]byte) ([]byte, Codec) {
	const minCompressed = 128
	if len(plain) < minCompressed || looksRandom(plain) {
		return plain, Plain
	}
	*buf = encoder().EncodeAll(plain, (*buf)[:0])
	if len(*buf) > len(plain)-len(plain)/16 {
		return plain, Plain
	}
	return *buf, Zstd
}

// looksRandom estimates from samples spread over b whether it is compressed or
// encrypted already, at a small part of the cost of trying.
func looksRandom(b []byte) bool {
	const runs, runLength = 16, 64
	const samples = runs * runLength
	if len(b) < samples {
		return false
	}
	var counts [256]int
	for i := range runs {
		for _, c := range b[i*(len(b)/runs):][:runLength] {
			counts[c]++
		}
	}
	collisions := 0
	for _, n := range counts {
		collisions += n * (n - 1)
	}
	const minBitsPerByte = 7.8
	return -math.Log2(float64(collisions)/(samples*(samples-1))) > minBitsPerByte
}

// decode checks a blob, and puts its plain bytes in dst, which has their length or is nil.
// For the Plain codec, stored and dst may be the same memory.
func decode(ref Ref, stored, dst []byte) (err error) {
	plain := stored
	switch ref.Codec {
	case Plain:
	case Zstd:
		// The decoder is faster with room to spare, but may scribble there.
		buf := scratch.Get().(*[]byte)
		defer scratch.Put(buf)
		const slack = 64
		plain, err = decoder().DecodeAll(stored, sized(buf, int(ref.Size)+slack)[:0])
	default:
		return fmt.Errorf("blob codec %d: %w: upgrade this one", ref.Codec, wire.ErrVersion)
	}
	if err != nil || len(plain) != int(ref.Size) || Sum(plain) != ref.Hash {
		return ErrDamaged
	}
	if len(dst) > 0 && &dst[0] != &plain[0] {
		copy(dst, plain)
	}
	return nil
}

// sized returns *buf with length n, growing it if need be.
func sized(buf *[]byte, n int) []byte {
	if cap(*buf) < n {
		*buf = make([]byte, max(n, 2*cap(*buf)))
	}
	return (*buf)[:n]
}
