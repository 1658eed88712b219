package transfer

import (
	"context"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/workspace/vfs"
)

// An object is read in pieces, which are whole chunks, piecesAhead at a time.
const (
	pieceSize   = 4 << 20
	piecesAhead = 6
)

// version is the first piece of one version of an object.
type version struct {
	objstore.Info
	first []byte
}

// fetch starts to read whatever version an object has by now.
func (j *job) fetch(ctx context.Context, listed objstore.Info) (v version, err error) {
	listed.ETag = ""
	v.first, v.Info, err = j.objects.Read(ctx, listed, 0, pieceSize)
	return v, err
}

// read gives all of a version to take, in order, or fails with s3io.ErrChanged.
func (j *job) read(ctx context.Context, v version, take func([]byte) error) (*pair, error) {
	digester := vfs.NewDigester()
	digester.Add(v.first)
	err := take(v.first)
	if err == nil && v.Size > pieceSize {
		err = runSteps(ctx, piecesAhead, func(s *steps) error {
			buffered := make(chan struct{}, piecesAhead)
			for offset := int64(pieceSize); offset < v.Size; offset += pieceSize {
				select {
				case buffered <- struct{}{}:
				case <-s.ctx.Done():
					return nil
				}
				var data []byte
				err := s.add(func() (err error) {
					data, _, err = j.objects.Read(s.ctx, v.Info, offset, pieceSize)
					return err
				}, func() error {
					<-buffered
					if s.ctx.Err() != nil {
						return nil // an earlier piece is missing
					}
					digester.Add(data)
					return take(data)
				})
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	return &pair{etag: v.ETag, size: v.Size, digest: digester.Sum()}, err
}

func discard([]byte) error { return nil }
