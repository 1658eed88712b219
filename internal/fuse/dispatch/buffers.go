package dispatch

import (
	"math/bits"
	"sync"
)

// bufferPools has a pool for each size of buffer: a power of two, plus headerRoom.
var bufferPools [22]sync.Pool

const headerRoom = 4096

func bufferClass(size int) int { return bits.Len(uint(max(size-headerRoom, 1) - 1)) }

func getBuffer(size int) *[]byte {
	class := bufferClass(size)
	buf, _ := bufferPools[class].Get().(*[]byte)
	if buf == nil {
		buf = new(make([]byte, 1<<class+headerRoom))
	}
	*buf = (*buf)[:size]
	return buf
}

func putBuffer(buf *[]byte) { bufferPools[bufferClass(cap(*buf))].Put(buf) }
