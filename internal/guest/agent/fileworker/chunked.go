package fileworker

import (
	"errors"
	"io"

	"wsfs/internal/guest/proto"
)

// Chunked makes io.Copy move data in pieces of proto.PipeChunk bytes.
type Chunked struct{ io.Reader }

func (c Chunked) WriteTo(w io.Writer) (int64, error) {
	// Most calls carry little or no data, so allocate the large buffer only when needed.
	n, err := io.CopyN(struct{ io.Writer }{w}, c.Reader, 4096)
	if err != nil {
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return n, err
	}
	rest, err := io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{c.Reader}, make([]byte, proto.PipeChunk))
	return n + rest, err
}
