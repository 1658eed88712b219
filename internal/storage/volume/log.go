package volume

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
)

// The log is the records that a head adds to its tree. Each head must have all of them, so a series
// of small syncs would send the same records again and again. To avoid that, logLoop uploads them as
// blobs, and later heads only refer to those. No sync waits for that upload.

const (
	// maxLog bounds the log of one layer, and maxInline the part of it that is not in blobs. A sync
	// of more has to wait for a commit, so one starts when it finds either half full.
	maxLog    = 2 << 20
	maxInline = 512 << 10

	// usualHead is the size past which a head's records move to blobs. Each move is a request, so
	// the limit grows with the number of callers that sync at once.
	usualHead = 20 << 10

	// maxLogReads bounds the requests that read one log at a time.
	maxLogReads = 16
)

// layerLog is what a head can have of a layer. It is guarded by Writer.mu, even in a frozen layer.
type layerLog struct {
	records []byte // the layer's first records, each after its length
	last    uint64 // number of the last of them
	// keptBytes and keptLast are len(records) and last at the latest keep.
	keptBytes int
	keptLast  uint64
	// The store has records[:inBlobs] as these blobs.
	blobs   []pack.Ref
	inBlobs int
}

// add appends a record, if the log has all that came before it and has room.
func (l *layerLog) add(number uint64, header, data []byte) {
	size := len(header) + len(data)
	if number == l.last+1 && len(l.records)+size <= maxLog && len(l.inline())+size <= maxInline {
		l.records = append(append(binary.AppendUvarint(l.records, uint64(size)), header...), data...)
		l.last = number
	} else {
		// The layer needs a commit now. Until that ends, each renewal of the lease
		// repeats the log and competes with the upload, so keep it short.
		l.records, l.last = l.records[:l.keptBytes], l.keptLast
	}
}

// keep marks the records so far as needed, by a head, a blob or a caller of AwaitStored. Their
// bytes never change afterwards.
func (l *layerLog) keep() { l.keptBytes, l.keptLast = len(l.records), l.last }

// inline returns the records that a head must carry itself.
func (l *layerLog) inline() []byte { return l.records[l.inBlobs:] }

func (l *layerLog) halfFull() bool { return len(l.records) > maxLog/2 || len(l.inline()) > maxInline/2 }

// layerOfLog applies a whole log, whose last record has number applied.
func layerOfLog(log []byte, usage Usage, applied uint64) (*layer, error) {
	l := newLayer(usage, applied)
	l.log.records = slices.Clip(log)
	l.log.keep()
	src := bytes.NewReader(log)
	for in := wire.NewReader(log); in.Len() > 0; {
		payload := in.Bytes()
		if _, err := l.applyRecord(payload, len(payload), src, int64(len(log)-in.Len()-len(payload))); err != nil {
			return nil, fmt.Errorf("the head's log: %w", err)
		}
	}
	return l, nil
}

// logs returns the longest run of records after the tree that a head can have, and the number
// of the last. That number never goes back past what was published or synced. Of two logs, the
// second has blobs only if the first is all in blobs. The caller holds w.mu.
func (w *Writer) logs() (logs []*layerLog, applied uint64) {
	switch {
	case w.frozen == nil:
		return []*layerLog{&w.active.log}, w.active.log.last
	case w.frozen.log.last < w.frozen.last:
		return []*layerLog{&w.frozen.log}, w.frozen.log.last
	}
	return []*layerLog{&w.frozen.log, &w.active.log}, w.active.log.last
}

// hasLongLog reports whether the records that h carries are worth moving to blobs, if more heads
// follow. It has size bytes when encoded, and serves so many callers of AwaitStored.
func (h *Head) hasLongLog(size, syncers int) bool {
	return size > usualHead*max(1, syncers/3) || len(h.Log) > maxInline/4
}

// logLoop moves records to blobs whenever publish asks for that.
func (w *Writer) logLoop() {
	for {
		select {
		case <-w.moveLogNow:
		case <-w.ctx.Done():
			return
		}
		if err := w.moveLog(); err != nil {
			w.store.Log().Debug("the log stays in the head", "workspace", w.name, "error", err)
		}
		select {
		case <-w.moveLogNow: // it was about a head that still had those records
		default:
		}
	}
}

// moveLog uploads the records that the next head would carry. A commit may make that useless meanwhile.
func (w *Writer) moveLog() error {
	type move struct {
		log     *layerLog
		records []byte
		blobs   []pack.Ref
	}
	var moves []*move
	w.mu.Lock()
	logs, _ := w.logs()
	for _, l := range logs {
		l.keep()
		moves = append(moves, &move{log: l, records: l.inline()})
	}
	w.mu.Unlock()

	out, done := w.startUpload(w.ctx, pack.CacheNothing)
	defer done()
	for _, m := range moves {
		for part := range slices.Chunk(m.records, pack.MaxBlob) {
			ref, err := out.Add(pack.Sum(part), part)
			if err != nil {
				return err
			}
			m.blobs = append(m.blobs, ref)
		}
	}
	if err := out.Flush(); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, m := range moves {
		m.log.blobs, m.log.inBlobs = append(m.log.blobs, m.blobs...), m.log.inBlobs+len(m.records)
	}
	return nil
}

// errHeadChanged reports that a head must be read again, because the collector has taken its log.
var errHeadChanged = fmt.Errorf("the workspace is %w, and has changed while its log was read: try again", ErrInUse)

// maxHeadReads bounds the tries to read a log that keeps being replaced.
const maxHeadReads = 20

// untilHeadHolds repeats read for as long as that fails with errHeadChanged, up to maxHeadReads times.
func untilHeadHolds(read func() error) (err error) {
	for range maxHeadReads {
		if err = read(); !errors.Is(err, errHeadChanged) {
			break
		}
	}
	return err
}

// pointOf returns the state that a head stands for, with its whole log in memory. So pins and
// forks need not protect the log's blobs.
func (s *Store) pointOf(ctx context.Context, h *Head) (Point, error) {
	parts := make([][]byte, len(h.LogBlobs))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(maxLogReads)
	for i, ref := range h.LogBlobs {
		group.Go(func() error {
			parts[i] = make([]byte, ref.Size)
			return s.packs.Read(groupCtx, ref, parts[i])
		})
	}
	err := group.Wait()
	if errors.Is(err, pack.ErrDamaged) {
		if now, err := s.readStoredHead(ctx, h.Name); err != nil {
			return Point{}, err
		} else if now.ETag != h.ETag {
			return Point{}, errHeadChanged
		}
	}
	if err != nil {
		return Point{}, fmt.Errorf("read the log of workspace %s: %w", h.Name, err)
	}
	log := slices.Concat(append(parts, h.Log)...)
	return Point{
		Workspace: h.ID, Root: h.Root, Log: log, Applied: h.Applied, NextIno: h.NextIno, Format: h.Format,
		Order: h.order(), Ancestors: h.Ancestors,
	}, nil
}
