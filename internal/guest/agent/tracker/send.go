package tracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/changes"
	"wsfs/internal/guest/proto"
)

// clockTick is longer than the resolution of the clock that sets file times.
const clockTick = 20 * time.Millisecond

// Send writes what has changed, up to one point in time, and syncs the disk at or after that point.
// jobs is nil if nothing runs.
func (t *Tracker) Send(ctx context.Context, dst io.Writer, jobs Jobs) (proto.Sent, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.root == nil {
		return proto.Sent{}, errNoIndex
	}
	s := t.newSender(ctx, changes.NewWriter(dst))
	defer func() { t.trusted = 0 }()
	t.unconfirmed = failed
	var cost time.Duration
	var err error
	if jobs == nil {
		err = s.sendStill()
	} else {
		cost, err = s.sendRunning(jobs)
	}
	if err == nil {
		err = s.out.Close()
	}
	if err == nil {
		t.unconfirmed = sent
	}
	return proto.Sent{Omissions: s.omitted, Cost: cost}, err
}

// sender brings the index up to date with the disk, and writes each step.
type sender struct {
	*Tracker
	ctx     context.Context
	out     *changes.Writer // nil if the host has the changes already
	numbers map[*node]uint64

	omitted proto.Omissions
	pause   func() // nil, or what check does first

	// A file that was last changed before settled has no write under way, and no page that can be
	// written without a fault. So any later write gives it another change time.
	settled int64
	large   []*node // those that were read, of more than a chunk
}

func (t *Tracker) newSender(ctx context.Context, out *changes.Writer) *sender {
	if t.unconfirmed != confirmed {
		t.rollBack()
		t.unconfirmed = confirmed
	}
	return &sender{Tracker: t, ctx: ctx, out: out, numbers: map[*node]uint64{t.root: changes.Root}}
}

func (s *sender) sendStill() error {
	if err := s.sync(); err != nil {
		return err
	}
	if s.out == nil { // its files have only just been written, and would all be read again
		time.Sleep(clockTick)
	}
	s.settled = coarseNow()
	return s.pass()
}

// pass looks at all that is marked. A job may move a file out of its way, but that marks the file
// for the next pass.
func (s *sender) pass() error {
	if s.takeEvents() {
		for _, n := range s.large { // one write to such a file can outlast writeTime
			n.stamp = noStamp
		}
	}
	for _, n := range s.scanProcesses() {
		n.mark()
	}
	s.overlays.newDirs = false // this pass puts them into the index
	st, err := statAt(int(s.dir.Fd()), "")
	if err != nil {
		return err
	}
	return s.update(s.root, s.root, int(s.dir.Fd()), "", &st, 0)
}

func (s *sender) add(r changes.Record) uint64 {
	if s.out == nil {
		return 0
	}
	return s.out.Add(r)
}

// check comes between small steps.
func (s *sender) check() error {
	if s.pause != nil {
		s.pause()
	}
	if s.out != nil && s.out.Err() != nil {
		return s.out.Err()
	}
	return s.ctx.Err()
}

// number returns the number by which the stream knows n.
func (s *sender) number(n *node) uint64 {
	number, known := s.numbers[n]
	if !known && s.out != nil {
		number = s.add(changes.Record{Op: changes.Find, Dir: s.number(n.links[0].dir), Name: n.links[0].name})
		s.numbers[n] = number
	}
	return number
}

func (s *sender) unlink(d *node, name string) {
	s.number(d.dir.entries[name]) // it cannot be found afterwards, and may turn out to have moved
	s.add(changes.Record{Op: changes.Unlink, Dir: s.number(d), Name: name})
	s.detach(d, name)
}

// look brings one name of the open directory d up to date.
func (s *sender) look(d *node, fd int, name string, depth int) error {
	if err := s.check(); err != nil {
		return err
	}
	named := d.dir.entries[name]
	st, err := statAt(fd, name)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	if err != nil || !st.isMirrored() {
		if err == nil {
			s.omitted.Add(fmt.Sprintf("%.200q: a socket or a device cannot be mirrored", d.pathOf(name)))
		}
		if named != nil {
			s.unlink(d, name)
		}
		return nil
	}
	s.overlays.sawFile(name, &st)
	n, paired := s.identify(named, &st)
	if attrs := st.attrs(); paired && nanoseconds(st.Ctime) < s.trusted && hashAttrs(&attrs).stat == n.attrs.stat {
		n.stamp = nanoseconds(st.Ctime)
	}
	if n != nil && n.dir != nil && n.holds(d) { // a job has moved both since the walk passed n
		d.markName(name)
		return nil
	}
	if named != nil && named != n {
		s.unlink(d, name)
	}
	if n != nil && n != named {
		if n.dir != nil && len(n.links) > 0 {
			s.unlink(n.links[0].dir, n.links[0].name)
		}
		s.add(changes.Record{Op: changes.Link, File: s.number(n), Dir: s.number(d), Name: name})
		s.attach(d, name, n)
	}
	if n != nil && n.dir == nil && n.hasStamp(&st) {
		return nil
	}
	return s.update(d, n, fd, name, &st, depth)
}

// update reads the file that has a name in the open directory d. n is nil if the file is new.
func (s *sender) update(d, n *node, fd int, name string, st *stat, depth int) error {
	f, err := open(fd, name, st)
	if errors.Is(err, errGone) {
		return nil
	} else if err != nil {
		return err
	}
	defer f.close()
	if n == nil || !n.hasStamp(&f.stat) {
		if n, err = s.updateAttrs(d, n, name, &f); err == nil && n.kind == unix.S_IFREG {
			err = s.updateData(n, &f)
		}
		if err != nil {
			return err
		}
		if n.stamp = nanoseconds(f.Ctime); n.stamp >= s.settled {
			n.stamp = noStamp
		}
	}
	if n.dir == nil {
		return nil
	}
	return s.updateEntries(n, &f, depth)
}

func (s *sender) updateAttrs(d, n *node, name string, f *file) (*node, error) {
	attrs, err := f.allAttrs(s.buf)
	if err != nil {
		return nil, err
	}
	if n != nil && n.kind == unix.S_IFLNK && hashAttrs(&attrs).rest != n.attrs.rest { // a target cannot be set
		s.unlink(d, name)
		n.mark()
		n = nil
	}
	if n == nil {
		n = newNode(&attrs)
		s.index.add(d, name, n, &f.stat)
		if s.out != nil {
			s.numbers[n] = s.add(changes.Record{Op: changes.Make, Dir: s.number(d), Name: name, Attrs: attrs})
		}
		return n, nil
	}
	s.keep(n)
	if hash := hashAttrs(&attrs); hash != n.attrs {
		s.add(changes.Record{Op: changes.Set, File: s.number(n), Attrs: attrs})
		for attrs.Size < n.size && len(n.sums) > 0 && n.sums[len(n.sums)-1].index >= attrs.Size/changes.ChunkSize {
			n.sums = n.sums[:len(n.sums)-1]
		}
		n.attrs, n.size = hash, attrs.Size
	}
	return n, nil
}

// updateData sends the chunks of a regular file that differ from the host's.
func (s *sender) updateData(n *node, f *file) error {
	old, small := n.sums, f.Size <= changes.ChunkSize
	if !small {
		s.large = append(s.large, n)
	}
	if small && s.out == nil {
		if n.sums = unhashed; f.Size == 0 {
			n.sums = nil
		}
		return nil
	}
	send := func(index uint64, data []byte) {
		s.add(changes.Record{Op: changes.Chunk, File: s.number(n), Index: index, Data: data})
	}
	sendHoles := func(before uint64) {
		for ; len(old) > 0 && old[0].index < before; old = old[1:] {
			send(old[0].index, nil)
		}
	}
	var sums []sum
	err := f.eachChunk(s.buf, func(index uint64, data []byte) error {
		sendHoles(index)
		var had sum
		if len(old) > 0 && old[0].index == index {
			had, old = old[0], old[1:]
		}
		if small && had == unhashed[0] {
			sums = unhashed
		} else if sums = append(sums, sum{index, changes.HashOf(data)}); sums[len(sums)-1] == had {
			return s.check()
		}
		send(index, data)
		return s.check()
	})
	if err == nil {
		sendHoles(f.Size)
		n.sums = sums
	}
	return err
}

func (s *sender) updateEntries(d *node, f *file, depth int) (err error) {
	if depth > maxDepth {
		return errTooDeep
	}
	delete(d.dir.marked, ".")
	names := slices.Sorted(maps.Keys(d.dir.marked))
	if d.dir.marked = nil; d.dir.listed != s.epoch {
		if names, err = f.allNames(d, s.buf); err != nil {
			return err
		}
		d.dir.listed = s.epoch
	}
	for _, name := range names {
		if err := s.look(d, f.fd, name, depth+1); err != nil {
			return at(d, name, err)
		}
	}
	return nil
}
