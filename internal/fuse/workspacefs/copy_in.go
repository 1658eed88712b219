package workspacefs

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// The bounds of a batch. Its text is the names, link targets and extended attributes of its
// members, and memberText for each.
const (
	maxBatchData = 64 << 20
	maxBatchText = 1 << 20
	memberText   = 256

	// textCost is the most bytes of quota that a byte of text can take.
	textCost = 4

	// forgetWait is how long a kernel may take to forget the files that a batch has replaced.
	forgetWait = 200 * time.Millisecond
)

// WhileIdle runs add while no program is in a system call, and no other add runs. Or else the kernel
// could act on a name that it has cached, and never learn what it has really changed. The context
// for add ends when this server loses touch with the kernel.
type WhileIdle func(add func(inTouch context.Context) error) error

// Unpack is tarutil.Unpack for a user, into the directory that has a node ID.
//
// It works in batches. While programs run, the data of a batch goes into files that have no name.
// Then it calls whileIdle to add the members, and to tell the kernel.
func (c *Conn) Unpack(ctx context.Context, user User, node uint64, src io.Reader, only string, whileIdle WhileIdle) (tarutil.Summary, error) {
	if c.fs.Writer() == nil {
		return tarutil.Summary{}, syscall.EROFS
	}
	u := &unpacking{copier: copier{c, ctx, user}, whileIdle: whileIdle, files: map[*tarutil.Entry]*stagedFile{}, edited: map[vfs.Link]vfs.Inode{}}
	dir, err := u.openNode(node)
	if err != nil {
		return tarutil.Summary{}, err
	}
	if u.archive, err = tarutil.NewUnpacker(ctx, src, target{dir, u}, only); err != nil {
		return tarutil.Summary{}, err
	}
	defer u.archive.Close()
	defer u.uninterrupted(u.discardBatch)
	readErr := u.readAll()
	if u.stopped {
		return tarutil.Summary{}, readErr
	}
	if err := cmp.Or(u.addBatch(true), readErr); err != nil {
		return tarutil.Summary{}, err
	}
	return u.summary, nil
}

// unpacking is one call of Unpack.
type unpacking struct {
	copier
	archive   *tarutil.Unpacker
	whileIdle WhileIdle
	stopped   bool // addBatch has failed
	summary   tarutil.Summary

	// These describe the batch.
	members           []*tarutil.Entry
	files             map[*tarutil.Entry]*stagedFile
	edited            map[vfs.Link]vfs.Inode // see rememberName
	data, text, names int64

	replaced []uint64 // the inodes that lost their last name in the last batch
}

func (u *unpacking) readAll() error {
	for {
		e, err := u.archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if u.text > maxBatchText || u.data > maxBatchData || !u.hasRoomFor(e) {
			if err := u.addBatch(false); err != nil {
				return err
			}
			u.awaitRoomFor(e)
		}
		if e.Type == tarutil.File {
			if err := u.stage(e); err != nil {
				return err
			}
		}
		u.members = append(u.members, e)
		u.data, u.text, u.names = u.data+min(e.Size, maxBatchData+1), u.text+textOf(e), u.names+namesOf(e)
		if e.Type == tarutil.File && u.files[e].err != nil {
			// That ends the copy, unless the file is left out anyway.
			if err := u.addBatch(false); err != nil {
				return err
			}
		}
	}
}

func textOf(e *tarutil.Entry) int64 {
	size := memberText + len(e.Path) + len(e.Link)
	for name, value := range e.Xattrs {
		size += len(name) + len(value)
	}
	return int64(size)
}

// namesOf returns the most inodes that a member can add.
func namesOf(e *tarutil.Entry) int64 { return int64(strings.Count(e.Path, "/") + 1) }

// hasRoomFor reports whether the quota surely has room for the batch and one more member. Near the
// quota each member is thus a batch, and has the room that the members before it have freed.
func (u *unpacking) hasRoomFor(e *tarutil.Entry) bool {
	_, free := u.fs.Space()
	return e.Size <= free.Bytes-vfs.BlockSize-textCost*(u.text+textOf(e)) && u.names+namesOf(e) < free.Inodes
}

// awaitRoomFor waits a moment for the room of replaced files. One that a program has open keeps it.
func (u *unpacking) awaitRoomFor(e *tarutil.Entry) {
	isGone := func(ino uint64) bool {
		_, err := u.fs.Stat(u.ctx, ino)
		return err != nil
	}
	for began := time.Now(); !u.hasRoomFor(e) && time.Since(began) < forgetWait; time.Sleep(forgetWait / 100) {
		if u.replaced = slices.DeleteFunc(u.replaced, isGone); len(u.replaced) == 0 {
			break
		}
	}
	u.replaced = nil
}

// stage writes a member's data to a file without a name. It fails only if the archive does.
func (u *unpacking) stage(e *tarutil.Entry) error {
	f := &stagedFile{}
	u.files[e] = f
	f.err = u.step(func() error {
		n, err := u.fs.CreateUnnamed(u.ctx, 0, 0o600, 0, u.stored())
		if err == nil {
			f.handle = u.handleOf(&n)
			f.isStaged = true
			u.staged.add(n.Ino)
		}
		return err
	})
	var end int64
	for f.err == nil {
		offset, run, err := u.archive.ReadRun()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		f.err, end = f.write(offset, run), offset+int64(len(run))
	}
	if f.err == nil && end < e.Size {
		f.err = f.on("", func(n *vfs.Inode) error {
			_, err := u.fs.SetAttr(u.ctx, n.Ino, vfs.SetSize, vfs.Inode{Size: uint64(e.Size)})
			return err
		})
	}
	return context.Cause(u.ctx)
}

// uninterrupted runs fn even if the caller has gone, but not for longer than a store may be away.
func (u *unpacking) uninterrupted(fn func()) {
	caller := u.ctx
	ctx, cancel := u.fs.Writer().WithSyncTimeout(u.dispatcher.Context())
	defer cancel()
	u.ctx = ctx
	fn()
	u.ctx = caller
}

// addBatch adds the members of the batch, and starts a new one. After the last batch or an error,
// it also finishes the directories.
func (u *unpacking) addBatch(last bool) error {
	if len(u.members) == 0 && !last {
		return nil
	}
	err := u.whileIdle(func(inTouch context.Context) (err error) {
		u.uninterrupted(func() {
			for i := 0; i < len(u.members) && err == nil; i++ {
				err = u.archive.Add(u.members[i])
			}
			if last || err != nil {
				u.summary = u.archive.Finish()
			}
			err = cmp.Or(context.Cause(u.ctx), err)
		})
		return errors.Join(err, u.announceEdits(inTouch))
	})
	u.uninterrupted(u.discardBatch)
	u.stopped = err != nil
	return err
}

func (u *unpacking) discardBatch() {
	for _, f := range u.files {
		f.Discard()
	}
	clear(u.files)
	u.members, u.data, u.text, u.names = nil, 0, 0, 0
}
