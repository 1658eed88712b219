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

// clockTick is longer than the resolution of the clock that sets file times.
const clockTick = 20 * time.Millisecond

// bridge is a workspace that lives on the writable disk. Jobs see it through a bind mount. The
// agent goes through the disk's own mount, where the directory is always writable and has nothing
// mounted inside it. The zero value is not mounted.
type bridge struct {
	mu   sync.Mutex // guards the fields below; held for the whole of each call and task
	dir  *os.File
	path string // of the bind mount
	mark *markFile

	fingerprint     string // the tree's fingerprint at the last check or update
	fingerprintedAt time.Time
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
		return proto.Errorf(proto.CodeNoSpace, "%v", err)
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

// takeFingerprint syncs the disk and then fingerprints the tree. The sync has two purposes: the
// mark is never newer than the files that survive a power cut, and the next write to a mapped page
// updates its file's times.
func (b *bridge) takeFingerprint(ctx context.Context) (err error) {
	b.fingerprint = ""
	if err := unix.Syncfs(int(b.dir.Fd())); err != nil {
		return os.NewSyscallError("sync the disk", err)
	}
	b.fingerprint, err = fingerprintOf(ctx, b.dir)
	b.fingerprintedAt = time.Now()
	return err
}

func (b *bridge) check(ctx context.Context, _ json.RawMessage, _ io.ReadWriter) (any, error) {
	return b.locked(func() (any, error) {
		if b.mark.Base == "" {
			return proto.BridgeState{}, nil
		}
		if err := b.takeFingerprint(ctx); err != nil {
			return nil, err
		}
		state := proto.BridgeState{Base: b.mark.Base, Changed: b.fingerprint != b.mark.Fingerprint, Owners: b.mark.Owners}
		if state.Changed {
			return state, nil
		}
		return state, b.seal(state.Base, state.Owners)
	})
}

func (b *bridge) seal(base string, owners proto.Owners) error {
	return b.mark.write(mark{Base: base, Fingerprint: b.fingerprint, Owners: owners, Sealed: true})
}

func (b *bridge) setBase(base proto.Base) error {
	_, err := b.locked(func() (any, error) { return nil, b.seal(base.Name, b.mark.Owners) })
	return err
}

// unseal records that jobs may write to the workspace. Call it before they are thawed.
func (b *bridge) unseal() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.dir == nil {
		return
	}
	// A write in the same clock tick as the previous one would not change the fingerprint.
	time.Sleep(clockTick - time.Since(b.fingerprintedAt))
	if err := b.mark.write(mark{Base: b.mark.Base, Fingerprint: b.mark.Fingerprint, Owners: b.mark.Owners}); err != nil {
		log.Print("record that the workspace is in use: ", err)
	}
}

func (b *bridge) archive(ctx context.Context, _ json.RawMessage, stream io.ReadWriter) (any, error) {
	return b.locked(func() (any, error) {
		opts := tarutil.WriteOptions{Compression: tarutil.Plain, Limits: guestLimits, KeepUnfinished: true}
		summary, err := tarutil.ArchiveDir(ctx, stream, fdPath(b.dir), opts)
		return omissions(summary), err
	})
}

// guestLimits sets no limit on bytes: the disk and the host enforce their own.
var guestLimits = tarutil.Limits{Bytes: 1 << 62}

// update makes the directory match the archive in stream. The host calls it only when everything in
// the directory is already in the store. parked lists the paths that parked mounts will return to.
func (b *bridge) update(ctx context.Context, base proto.Base, stream io.Reader, parked []string) (any, error) {
	return b.locked(func() (any, error) {
		points, err := b.mountPoints(parked)
		if err != nil {
			return nil, err
		}
		before := proto.Base{Name: b.mark.Base, Owners: b.mark.Owners}
		if err := b.mark.write(mark{}); err != nil { // after a crash, a half-updated tree must not look like the user's changes
			return nil, err
		}
		summary, failed := tarutil.UpdateDir(ctx, stream, fdPath(b.dir), tarutil.ReadOptions{Limits: guestLimits}, points)
		if failed != nil {
			base = before
		}
		// Jobs may write here next, so the mark needs a base even if fingerprinting fails.
		err = b.takeFingerprint(context.WithoutCancel(ctx))
		return omissions(summary), errors.Join(failed, err, b.seal(base.Name, base.Owners))
	})
}

// mountPoints returns the mount points inside the workspace, relative to it.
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

func omissions(s tarutil.Summary) proto.Omissions {
	o := proto.Omissions{Count: s.LeftOut.Count + s.Changed.Count}
	notes := slices.Concat(s.LeftOut.First, s.Changed.First)
	for _, note := range notes[:min(len(notes), proto.MaxOmissions)] {
		o.First = append(o.First, fmt.Sprintf("%.200q: %s", note.Path, note.Reason))
	}
	return o
}
