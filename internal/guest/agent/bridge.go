package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"wsfs/internal/guest/agent/pipes"
	"wsfs/internal/guest/agent/tracker"
	"wsfs/internal/guest/proto"
)

// These are in the root of the writable disk, beside the overlay's directories.
const (
	bridgeDir  = "workspace"
	bridgeMark = "workspace.json"
)

// holdWait bounds how long the other jobs stay frozen while the bridge waits for one to freeze.
const holdWait = time.Second

// bridge is a workspace that lives on the writable disk. Jobs see it through a bind mount. The
// agent goes through the disk's own mount, where the directory is always writable and has nothing
// mounted inside it. The zero value is not mounted.
type bridge struct {
	mark atomic.Pointer[markFile] // a thaw needs it, and must not wait for a task

	mu      sync.Mutex // guards the fields below; held for the whole of each task
	dir     *os.File
	path    string // of the bind mount
	tracker *tracker.Tracker
	endWait context.CancelFunc // of the last wait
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
	b.path, b.tracker = spec.Path, tracker.New(b.dir, jobProcesses)
	b.mark.Store(mark)
	return nil
}

func noSpace(err error) error {
	if errors.Is(err, unix.ENOSPC) {
		return proto.Errorf(proto.CodeNoSpace, "%v", err)
	}
	return err
}

// locked runs do on a bridge that is mounted.
func (b *bridge) locked(do func() error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.dir == nil {
		return errors.New("this sandbox has no bridged workspace")
	}
	return noSpace(do())
}

// bridgeTask returns the task that decodes its arguments, and runs do under the lock.
func bridgeTask[T any](b *bridge, do func(context.Context, T, io.ReadWriter) (any, error)) pipes.Task {
	return func(ctx context.Context, body json.RawMessage, stream io.ReadWriter) (result any, err error) {
		err = with(body, func(args T) error {
			return b.locked(func() (err error) {
				result, err = do(ctx, args, stream)
				return err
			})
		})
		return result, err
	}
}

func (b *bridge) check(context.Context, struct{}, io.ReadWriter) (any, error) {
	m := b.mark.Load().read()
	state := proto.BridgeState{Base: m.Base, Changed: m.Base != "" && !m.Sealed, Owners: m.Owners, Mirrors: true, Point: m.Point}
	state.Indexed, state.Pending = b.tracker.State()
	return state, nil
}

func (b *bridge) learn(_ context.Context, args proto.Learn, stream io.ReadWriter) (any, error) {
	return nil, b.tracker.Learn(stream, args.Trusted)
}

func (b *bridge) compare(ctx context.Context, _ struct{}, stream io.ReadWriter) (any, error) {
	return nil, b.tracker.Compare(ctx, stream, stream)
}

// wait ends any earlier wait, whose caller has gone.
func (b *bridge) wait() error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	err := b.locked(func() error {
		if b.endWait != nil {
			b.endWait()
		}
		b.endWait = cancel
		return nil
	})
	if err == nil {
		err = b.tracker.Wait(ctx)
	}
	if errors.Is(err, errors.ErrUnsupported) {
		return proto.Errorf(proto.CodeNoEvents, "%v", err)
	}
	return err
}

func (b *bridge) send(ctx context.Context, send proto.Send, stream io.Writer, f *freezer) (any, error) {
	notePoint := func() error { return b.mark.Load().change(func(m *mark) { m.Point = send.Point }) }
	if send.Running {
		return b.tracker.Send(ctx, stream, runningJobs{f, notePoint})
	} else if err := notePoint(); err != nil {
		return nil, err
	}
	return b.tracker.Send(ctx, stream, nil)
}

// runningJobs implements tracker.Jobs.
type runningJobs struct {
	freezer   *freezer
	notePoint func() error
}

func (j runningJobs) Freeze() (thaw func(), frozen bool, err error) {
	if err = j.notePoint(); err == nil {
		err = j.freezer.hold(true)
	}
	return func() {
		if err := j.freezer.hold(false); err != nil {
			log.Print("thaw the jobs: ", err)
		}
	}, err == nil && awaitFrozen(holdWait) == nil, err
}

// NeedCPU reads how many threads can run right now, which includes the caller.
func (runningJobs) NeedCPU() bool {
	var load float64
	var runnable int
	text, _ := os.ReadFile("/proc/loadavg") // without it, the mirror only fails to give way
	_, _ = fmt.Sscanf(string(text), "%f %f %f %d/", &load, &load, &load, &runnable)
	return runnable > runtime.NumCPU()
}

func (b *bridge) setBase(base proto.Base) error {
	file := b.mark.Load()
	thaws := file.countThaws()
	return b.locked(func() error {
		if file.read().Point != base.Send.Point {
			return errors.New("the workspace has been sent again since")
		}
		b.tracker.Confirm()
		return file.change(func(m *mark) { m.Base, m.Sealed = base.Name, m.Sealed || !base.Send.Running && file.thaws == thaws })
	})
}

// unseal records that jobs may write to the workspace. Call it before they are thawed.
func (b *bridge) unseal() {
	file := b.mark.Load()
	if file == nil {
		return
	}
	err := file.change(func(m *mark) {
		file.thaws++
		m.Sealed = false
	})
	if err != nil {
		log.Print("record that the workspace is in use: ", err)
	}
}

// update makes the directory match the tree in stream. The host calls it only when everything in
// the directory is already in the store. parked lists the paths that parked mounts will return to.
func (b *bridge) update(ctx context.Context, base proto.Base, stream io.Reader, parked []string) (any, error) {
	points, err := b.mountPoints(parked)
	if err != nil {
		return nil, err
	}
	file := b.mark.Load()
	next, thaws := file.read(), file.countThaws()
	// After a crash, a half-updated tree must not look like the user's changes.
	if err := file.change(func(m *mark) { *m = mark{} }); err != nil {
		return nil, err
	}
	summary, failed := b.tracker.Update(ctx, stream, base.Patch, points)
	if failed == nil {
		next.Base, next.Owners, next.Sealed = base.Name, base.Owners, true
	}
	// The mark must never be newer than the files that survive a power cut. But jobs may write here
	// next, so it needs a base in any case.
	err = os.NewSyscallError("sync the disk", unix.Syncfs(int(b.dir.Fd())))
	var omitted proto.Omissions
	omitted.AddSummary(summary)
	return omitted, errors.Join(failed, err, file.change(func(m *mark) {
		*m = next
		m.Sealed = next.Sealed && err == nil && file.thaws == thaws
	}))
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
