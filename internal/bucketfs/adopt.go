package bucketfs

import (
	"context"
	"errors"
)

// Adopt returns a connection for a kernel whose server died, from what New, Resume
// or an earlier Adopt kept in Options.Dir. Pass Handle the requests that the
// kernel has no reply to before any other, and then call Invalidate.
func Adopt(ctx context.Context, opts Options) (*Conn, error) {
	return nil, errors.New("a bucket mount cannot be adopted yet")
}
