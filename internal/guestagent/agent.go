package guestagent

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"math"
	"os"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/internal/guestproto"
)

type agent struct {
	disk    *os.File // the root of the writable disk
	freezer *freezer
	jobs    *jobTable
	mounts  *mountTable
	pipes   pipeTable
	bridge  bridge
	network network

	checking sync.Mutex // keeps a mount that hangs from taking a thread for each check
}

func (a *agent) call(arrival uint64, op guestproto.Op, body json.RawMessage, data []byte) (result any, out []byte, err error) {
	switch family, _, _ := strings.Cut(string(op), "."); family {
	case "file":
		return a.callFile(op, body, data)
	case "net":
		return a.callNetwork(op, body, data)
	}
	switch op {
	case guestproto.OpConfigure:
		err = with(body, configure)
	case guestproto.OpMount:
		err = with(body, a.mounts.mount)
	case guestproto.OpPark:
		err = with(body, a.mounts.park)
	case guestproto.OpUnpark:
		err = with(body, a.mounts.unpark)
	case guestproto.OpFeatures:
		err = with(body, func(p guestproto.Probe) (err error) {
			result, err = probe(p)
			return err
		})
	case guestproto.OpNotify:
		err = with(body, func(n guestproto.Notify) error { return a.mounts.notify(n.Stream, data) })
	case guestproto.OpFreeze:
		err = a.freezer.freeze(arrival)
	case guestproto.OpFlush:
		err = with(body, a.flush)
	case guestproto.OpRefresh:
		err = a.mounts.refresh()
	case guestproto.OpThaw:
		err = with(body, func(t guestproto.Thaw) error { return a.thaw(arrival, t) })
	case guestproto.OpAbandon:
		a.pipes.abandon(true)
		a.pipes.abandon(false)()
	case guestproto.OpEndJobs:
		a.pipes.abandon(true)()
		err = a.jobs.endAll()
	case guestproto.OpList:
		result = a.jobs.list()
	case guestproto.OpStart:
		err = with(body, func(s guestproto.Start) (err error) {
			result, err = a.jobs.start(s)
			return err
		})
	case guestproto.OpWait:
		err = withJob(a.jobs, body, func(j *job, w guestproto.Wait) error {
			result = j.wait(w.Patience)
			return nil
		})
	case guestproto.OpRead:
		err = withJob(a.jobs, body, func(j *job, r guestproto.Read) error {
			result, out = j.read(r)
			return nil
		})
	case guestproto.OpWrite:
		err = withJob(a.jobs, body, func(j *job, w guestproto.Write) error { return j.write(w, data) })
	case guestproto.OpSignal:
		err = withJob(a.jobs, body, func(j *job, s guestproto.Signal) error { return j.signal(unix.Signal(s.Signal)) })
	case guestproto.OpRelease:
		err = withJob(a.jobs, body, func(j *job, _ guestproto.Release) error {
			j.release()
			return nil
		})
	case guestproto.OpResize:
		err = withJob(a.jobs, body, func(j *job, r guestproto.Resize) error { return j.resize(r.Size) })
	case guestproto.OpUsage:
		result, err = measure(a.disk)
	case guestproto.OpCheck:
		if err = a.checkMounts(); err == nil {
			result, err = a.health()
		}
	case guestproto.OpPipeOpen:
		err = with(body, a.openPipe)
	case guestproto.OpPipeRead, guestproto.OpPipeWrite, guestproto.OpPipeWait:
		err = with(body, func(c guestproto.PipeCall) (err error) {
			result, out, err = a.pipes.serve(op, c, data)
			return err
		})
	case guestproto.OpPipeClose:
		err = with(body, a.pipes.close)
	case guestproto.OpBridgeMount:
		err = with(body, func(m guestproto.Mount) error { return a.bridge.mount(a.disk, m) })
	case guestproto.OpBridgeMark:
		err = with(body, a.bridge.setBase)
	default:
		err = unknown(string(op))
	}
	return result, out, err
}

func unknown(call string) error {
	return failure(guestproto.CodeUnknownOp, "this sandbox's agent has no call %q; stop and start the sandbox to renew it", call)
}

func (a *agent) openPipe(o guestproto.PipeOpen) error {
	var run task
	switch o.Task {
	case guestproto.TaskBridgeCheck:
		run = a.bridge.check
	case guestproto.TaskBridgeArchive:
		run = a.bridge.archive
	case guestproto.TaskBridgeUpdate:
		run = func(ctx context.Context, args json.RawMessage, stream io.ReadWriter) (result any, err error) {
			err = with(args, func(base guestproto.Base) (err error) {
				result, err = a.bridge.update(ctx, base, stream, a.mounts.parkedHomes())
				return err
			})
			return result, err
		}
	default:
		if run = a.fileTask(o.Task); run == nil {
			return unknown(string(o.Task))
		}
	}
	return a.pipes.open(o.Pipe, run, o.Args)
}

// with runs f on the decoded body.
func with[T any](body json.RawMessage, f func(T) error) error {
	var args T
	if err := json.Unmarshal(body, &args); err != nil {
		return err
	}
	return f(args)
}

// withJob runs f on the decoded body and the job that it names.
func withJob[T any](jobs *jobTable, body json.RawMessage, f func(*job, T) error) error {
	return with(body, func(ref struct{ ID string }) error {
		j := jobs.find(ref.ID)
		if j == nil {
			return jobs.notFound(ref.ID)
		}
		return with(body, func(args T) error { return f(j, args) })
	})
}

func (a *agent) thaw(arrival uint64, t guestproto.Thaw) error {
	if t.Release {
		a.pipes.abandon(true)
		for _, j := range a.jobs.all() {
			j.release()
		}
	}
	a.bridge.unseal()
	return a.freezer.set(arrival, false)
}

func (a *agent) flush(f guestproto.Flush) error {
	if err := a.mounts.flush(); err != nil || !f.Disk {
		return err
	}
	a.mounts.survey()
	if err := unix.Syncfs(int(a.disk.Fd())); err != nil {
		return os.NewSyscallError("sync the disk", err)
	}
	// Trimming only saves space, and not every VMM offers it.
	const fitrim = 0xc0185879
	span := [3]uint64{0, math.MaxUint64, 0}
	_ = ioctl(a.disk, fitrim, unsafe.Pointer(&span))
	return nil
}

func configure(c guestproto.Configure) error {
	now := unix.NsecToTimespec(c.Now.UnixNano())
	return errors.Join(
		os.NewSyscallError("set the clock", unix.ClockSettime(unix.CLOCK_REALTIME, &now)),
		os.NewSyscallError("set the host name", unix.Sethostname([]byte(c.Hostname))),
		os.NewSyscallError("reseed", reseed(c.Entropy)),
	)
}

// reseed makes the kernel's generator depend on entropy at once, so that two
// runs of one saved VM do not draw the same numbers.
func reseed(entropy []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy)))
	info = binary.NativeEndian.AppendUint32(info, uint32(len(entropy)))
	info = append(info, entropy...)
	if err := ioctl(random, unix.RNDADDENTROPY, unsafe.Pointer(&info[0])); err != nil {
		return err
	}
	return ioctl(random, unix.RNDRESEEDCRNG, nil)
}

func ioctl(f *os.File, request uintptr, arg unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(arg)); errno != 0 {
		return errno
	}
	return nil
}
