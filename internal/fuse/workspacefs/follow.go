package workspacefs

import (
	"context"
	"errors"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// These bound how long Show holds requests up: to let those under way end, and to look at the trees.
const (
	drainTime  = 2 * time.Second
	switchTime = time.Minute
)

var errSlowRequests = errors.New("reads on the mount are waiting for the store")

// servedFollowing lists the requests of a mount that follows a workspace.
func servedFollowing() map[fusemsg.Opcode]int {
	all := dispatch.Opcodes(fusemsg.Open, fusemsg.OpenDir, fusemsg.ReleaseDir)
	maps.Copy(all, served)
	return all
}

// followAdapter serves a tree from vfs.Following.
type followAdapter struct{ eventAdapter }

// Open stands in for the kernel's own refusal, which would stop the helper too.
func (a followAdapter) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if in.Flags&syscall.O_ACCMODE != syscall.O_RDONLY && !a.fromHelper(&in.InHeader) {
		return fuse.EROFS
	}
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	return fuse.OK
}

// OpenDir keeps the kernel from caching listings, which it would do whatever cacheTime says.
func (a followAdapter) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.OK
}

// growth is the files that only get longer at the next point, and so keep their nodes.
type growth struct {
	later *vfs.FS
	files map[uint64]bool
}

// Read takes a file that is about to grow from the next point. Or else the kernel would cache its last
// page with zeros at the end, and show those once it has the new size.
func (a followAdapter) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	if g := a.growing.Load(); g != nil && in.Flags&syscall.O_DIRECT == 0 {
		if ino, _, _ := a.nodes.resolve(in.NodeId); g.files[ino] {
			ahead := *a.adapter
			ahead.fs = g.later
			return ahead.Read(cancel, in, buf)
		}
	}
	return a.adapter.Read(cancel, in, buf)
}

// Show moves a tree from vfs.Following on to next, which it closes if it does not get that far. Once
// the ledger is that of next, and before any program can see it, Show calls switched.
//
// The kernel first drops what will differ, and caches nothing until the switch is over. So no program
// sees the later point and then the earlier one, even if the server dies in between.
func (c *Conn) Show(ctx context.Context, next *volume.Reader, switched func()) error {
	defer c.unsettle()()
	defer c.growing.Store(nil)
	defer c.oldNames.clear()
	r, err := c.prepareSwitch(ctx, next)
	if errors.Is(err, pack.ErrDamaged) {
		return c.startOver(ctx, next, switched)
	} else if err != nil {
		next.Close()
		return err
	}
	c.fs.Advance(next)
	err = c.apply(ctx, r)
	switched()
	c.dispatcher.Barrier.Open()
	// This has the kernel forget the nodes that it has looked up meanwhile.
	if err = errors.Join(err, c.notify(ctx, r.messages)); err == nil {
		c.announce(ctx, r)
	}
	return err
}

// prepareSwitch leaves the barrier closed, unless it fails.
func (c *Conn) prepareSwitch(ctx context.Context, next *volume.Reader) (*replacement, error) {
	shown, g := c.fs.Shown(), &growth{later: vfs.New(next), files: map[uint64]bool{}}
	r, err := c.compare(ctx, shown, next, func(d vfs.Delta) bool {
		g.files[d.Ino] = vfs.OnlyGrew(ctx, c.fs, g.later, d)
		return !g.files[d.Ino]
	})
	if err != nil {
		return nil, err
	}
	c.growing.Store(g)
	if err := c.invalidate(ctx, r); err != nil {
		return nil, err
	}
	if err := c.closeBarrier(ctx); err != nil {
		return nil, err
	}
	// The kernel may know more nodes by now.
	ctx, cancel := context.WithTimeout(ctx, switchTime)
	defer cancel()
	if r, err = c.compare(ctx, shown, next, func(d vfs.Delta) bool { return !g.files[d.Ino] }); err != nil {
		c.dispatcher.Barrier.Open()
	}
	return r, err
}

func (c *Conn) closeBarrier(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, drainTime, errSlowRequests)
	defer cancel()
	return c.dispatcher.Barrier.Close(ctx)
}

// startOver is Show for a point that the collector has taken, as it may during a long outage. Nothing
// says what differs, so every node but the root becomes ESTALE, on which the kernel looks its path up again.
func (c *Conn) startOver(ctx context.Context, next *volume.Reader, switched func()) error {
	later := vfs.New(next)
	_, err := later.Stat(ctx, vfs.RootIno)
	// The kernel may have cached that the root lacks a name. Every other directory gets a new node.
	for names := []string{""}; err == nil && len(names) > 0; {
		var messages [][]byte
		names, err = later.Names(ctx, vfs.RootIno, names[len(names)-1], maxNewNames)
		for _, name := range names {
			messages = append(messages, fusemsg.InvalidateEntry(vfs.RootIno, name))
		}
		err = errors.Join(err, c.notify(ctx, messages))
	}
	if err == nil {
		err = c.closeBarrier(ctx)
	}
	if err != nil {
		next.Close()
		return err
	}
	c.fs.Store().Log().Warn("the state that the mount showed is no longer in the store, so files and directories that are open must be opened again")
	c.fs.Advance(next)
	nodes := c.nodes.all()
	for _, id := range nodes {
		if ino, e, _ := c.nodes.resolve(id); ino != vfs.RootIno && e.ino == 0 {
			c.nodes.changeException(ino, func(e *exception) { *e = exception{ino: noInode} })
		}
	}
	_, err = c.mapOwners(ctx)
	switched()
	c.dispatcher.Barrier.Open()
	for batch := range slices.Chunk(nodes, maxNewNames) {
		var messages [][]byte
		for _, id := range batch {
			messages = append(messages, fusemsg.InvalidateInode(id, true))
		}
		err = errors.Join(err, c.notify(ctx, messages))
	}
	return err
}
