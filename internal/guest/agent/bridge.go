package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
	"wsfs/tarutil"
)

// These are in the root of the writable disk, beside the overlay's directories.
const (
	bridgeDir  = "workspace"
	bridgeMark = "workspace.json"
)

// clockTick is more than the step of the clock that files take their times from.
const clockTick = 20 * time.Millisecond

// bridge is a workspace on the writable disk. Jobs see it through a bind mount.
// The agent goes through the disk's own mount, where it is always writable and
// nothing is mounted inside it. The zero value is one that is not mounted.
type bridge struct {
	mu   sync.Mutex // held through each call and task
	dir  *os.File
	path string // of the bind mount
	mark *markFile

	stamp   string // of the last check or update
	stamped time.Time
}

func fdPath(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }

func (b *bridge) mount(disk *os.File, spec proto.Mount) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.dir != nil {
		return nil
	}
	source := fdPath(disk) + "/" + bridgeDir
	if err := os.MkdirAll(source, 0o755); err != nil {
		return noSpace(err)
	}
	mark, err := openMark(fdPath(disk) + "/" + bridgeMark)
	if err != nil {
		return noSpace(err)
	}
	flags := uintptr(unix.MS_BIND | unix.MS_REMOUNT | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME)
	if spec.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	err = mountAll(
		mountSpec{source: source, target: spec.Path, flags: unix.MS_BIND},
		mountSpec{source: source, target: spec.Path, flags: flags},
	)
	if err == nil {
		b.dir, err = os.Open(source)
	}
	if err != nil {
		return errors.Join(err, mark.file.Close())
	}
	b.path, b.mark = spec.Path, mark
	return nil
}

func noSpace(err error) error {
	if errors.Is(err, unix.ENOSPC) {
		return failure(proto.CodeNoSpace, "%v", err)
	}
	return err
}

// locked runs do on a bridge that is mounted.
func (b *bridge) locked(do func() (any, error)) (any, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.dir == nil {
		return nil, errors.New("this sandbox has no bridged workspace")
	}
	result, err := do()
	return result, noSpace(err)
}

// takeStamp syncs first. So no mark is ever newer than the files that a power
// cut leaves, and the next write to a mapped page changes its file's times.
func (b *bridge) takeStamp(ctx context.Context) (err error) {
	b.stamp = ""
	if err := unix.Syncfs(int(b.dir.Fd())); err != nil {
		return os.NewSyscallError("sync the disk", err)
	}
	b.stamp, err = stampOf(ctx, b.dir)
	b.stamped = time.Now()
	return err
}

func (b *bridge) check(ctx context.Context, _ json.RawMessage, _ io.ReadWriter) (any, error) {
	return b.locked(func() (any, error) {
		if b.mark.Base == "" {
			return proto.BridgeState{}, nil
		}
		if err := b.takeStamp(ctx); err != nil {
			return nil, err
		}
		state := proto.BridgeState{Base: b.mark.Base, Changed: b.stamp != b.mark.Stamp, Owners: b.mark.Owners}
		if state.Changed {
			return state, nil
		}
		return state, b.seal(state.Base, state.Owners)
	})
}

func (b *bridge) seal(base string, owners proto.Owners) error {
	return b.mark.store(mark{Base: base, Stamp: b.stamp, Owners: owners, Sealed: true})
}

func (b *bridge) setBase(base proto.Base) error {
	_, err := b.locked(func() (any, error) { return nil, b.seal(base.Name, b.mark.Owners) })
	return err
}

// unseal comes before the jobs run.
func (b *bridge) unseal() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.dir == nil {
		return
	}
	// A write within the tick of the one before it would leave the stamp as it is.
	time.Sleep(clockTick - time.Since(b.stamped))
	if err := b.mark.store(mark{Base: b.mark.Base, Stamp: b.mark.Stamp, Owners: b.mark.Owners}); err != nil {
		log.Print("note that the workspace is in use: ", err)
	}
}

func (b *bridge) archive(ctx context.Context, _ json.RawMessage, stream io.ReadWriter) (any, error) {
	return b.locked(func() (any, error) {
		opts := tarutil.WriteOptions{Compression: tarutil.Plain, Limits: guestLimits, KeepUnfinished: true}
		summary, err := tarutil.ArchiveDir(ctx, stream, fdPath(b.dir), opts)
		return omissions(summary), err
	})
}

// guestLimits leaves the bound on bytes to the disk, and to the host.
var guestLimits = tarutil.Limits{Bytes: 1 << 62}

// update is asked for only when all that the directory holds is in the store.
// parked is where the host's mounts belong.
func (b *bridge) update(ctx context.Context, base proto.Base, stream io.Reader, parked []string) (any, error) {
	return b.locked(func() (any, error) {
		points, err := b.mountPoints(parked)
		if err != nil {
			return nil, err
		}
		before := proto.Base{Name: b.mark.Base, Owners: b.mark.Owners}
		if err := b.mark.store(mark{}); err != nil { // half a tree must never be taken for new work
			return nil, err
		}
		summary, failed := tarutil.UpdateDir(ctx, stream, fdPath(b.dir), tarutil.ReadOptions{Limits: guestLimits}, points)
		if failed != nil {
			base = before
		}
		// Jobs may go on to write here, so it needs a base even without a stamp.
		err = b.takeStamp(context.WithoutCancel(ctx))
		return omissions(summary), errors.Join(failed, err, b.seal(base.Name, base.Owners))
	})
}

// mountPoints returns where anything is mounted inside the workspace.
func (b *bridge) mountPoints(parked []string) (points []string, err error) {
	mounts, err := mountinfo.GetMounts(nil)
	for _, m := range mounts {
		parked = append(parked, m.Mountpoint)
	}
	for _, path := range parked {
		if point, inside := strings.CutPrefix(path, b.path+"/"); inside {
			points = append(points, point)
		}
	}
	return points, err
}

// parkedHomes returns where the mounts that are parked belong.
func (t *mountTable) parkedHomes() (homes []string) {
	for _, m := range t.all() {
		m.moving.Lock()
		homes = append(homes, m.home)
		m.moving.Unlock()
	}
	return homes
}

func omissions(s tarutil.Summary) proto.Omissions {
	o := proto.Omissions{Count: s.LeftOut.Count + s.Changed.Count}
	notes := slices.Concat(s.LeftOut.First, s.Changed.First)
	for _, note := range notes[:min(len(notes), proto.MaxOmissions)] {
		o.First = append(o.First, fmt.Sprintf("%.200q: %s", note.Path, note.Reason))
	}
	return o
}
