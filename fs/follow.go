package fs

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"wsfs/internal/storage/volume"
)

// followEvery is how often a mount with MountOptions.Follow reads the workspace's head.
const followEvery = time.Second

// follower keeps a mount up to date with its workspace. Its stop may be called on nil.
type follower struct {
	workspace string
	saved     *pointFile // nil without a keeper

	ctx     context.Context // ends at stop
	cancel  context.CancelFunc
	running sync.Mutex // held through run

	mu        sync.Mutex // guards the fields below
	currentAt time.Time  // when the store last had nothing newer than the mount shows
	err       error      // of the last poll
	errAt     time.Time
}

func newFollower(workspace string, currentAt time.Time) *follower {
	f := &follower{workspace: workspace, currentAt: currentAt}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	return f
}

// run returns after stop. The mount must be served meanwhile.
func (f *follower) run(m *Mount) {
	f.running.Lock()
	defer f.running.Unlock()
	for ticks := time.Tick(followEvery); ; {
		select {
		case <-f.ctx.Done():
			return
		case <-ticks:
		}
		if err := f.poll(m); f.ctx.Err() == nil {
			f.report(m, err)
			m.fs.LetGo()
		}
	}
}

func (f *follower) poll(m *Mount) error {
	began := time.Now()
	next, err := m.fs.Shown().Next(f.ctx, f.workspace)
	caughtUp := func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.currentAt = began
	}
	if err != nil {
		return err
	} else if next == nil {
		caughtUp()
		return f.saved.touch(began)
	}
	var saveErr error
	err = m.conn.Show(f.ctx, next, func() {
		caughtUp()
		saveErr = f.saved.save(next.Point(), began)
	})
	return errors.Join(err, saveErr)
}

// report logs only where the outcome of a poll differs in kind from that of the last.
func (f *follower) report(m *Mount, err error) {
	f.mu.Lock()
	last := f.err
	f.err, f.errAt = err, time.Now()
	f.mu.Unlock()
	switch log := m.fs.Store().Log(); {
	case err != nil && (last == nil || errors.Is(err, ErrNotFound) && err.Error() != last.Error()):
		log.Warn("the mount cannot follow its workspace, and shows the last state that it had", "mountpoint", m.dir, "error", err)
	case err == nil && last != nil:
		log.Info("the mount follows its workspace again", "mountpoint", m.dir)
	}
}

// describe completes the mount's Status.
func (f *follower) describe(st *Status) {
	f.mu.Lock()
	defer f.mu.Unlock()
	st.CurrentAt, st.Removed = f.currentAt, errors.Is(f.err, ErrNotFound)
	if f.err != nil {
		st.LastError, st.LastErrorAt = f.err.Error(), f.errAt
	}
}

func (f *follower) stop() {
	if f != nil {
		f.cancel()
		f.running.Lock()
		defer f.running.Unlock()
	}
}

// pointFile tells a successor what a following mount shows. It is a file in memory, with two slots for
// the Point. Its first word says which counts, so a write that is cut short does no harm. Its second is
// follower.currentAt. The methods that write may be called on nil.
type pointFile struct {
	file *os.File
	slot uint64
}

const (
	pointHeaderSize = 16
	pointSlotSize   = 1 << 30 // far more than a Point needs; the rest is a hole
)

func (p *pointFile) slotOffset(slot uint64) int64 {
	return pointHeaderSize + int64(slot%2)*pointSlotSize
}

func (p *pointFile) save(point volume.Point, currentAt time.Time) error {
	if p == nil {
		return nil
	}
	if err := json.NewEncoder(io.NewOffsetWriter(p.file, p.slotOffset(p.slot+1))).Encode(point); err != nil {
		return err
	}
	p.slot++
	return p.touch(currentAt)
}

func (p *pointFile) touch(currentAt time.Time) error {
	if p == nil {
		return nil
	}
	_, err := p.file.WriteAt(binary.NativeEndian.AppendUint64(binary.NativeEndian.AppendUint64(nil, p.slot), uint64(currentAt.UnixNano())), 0)
	return err
}

func (p *pointFile) load() (point volume.Point, currentAt time.Time, err error) {
	var header [pointHeaderSize]byte
	if _, err = p.file.ReadAt(header[:], 0); err == nil {
		p.slot = binary.NativeEndian.Uint64(header[:])
		err = json.NewDecoder(io.NewSectionReader(p.file, p.slotOffset(p.slot), pointSlotSize)).Decode(&point)
	}
	return point, time.Unix(0, int64(binary.NativeEndian.Uint64(header[8:]))), err
}
