package agent

import (
	"context"
	"encoding/json"
	"io"
	"math"
	"os"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/certbundle"
	"wsfs/internal/guest/agent/pipes"
	"wsfs/internal/guest/agent/watcher"
	"wsfs/internal/guest/proto"
)

// agent is the state of process 1. Its call method runs the host's calls.
type agent struct {
	disk    *os.File // the root of the writable disk
	run     runDirs
	layout  proto.Layout
	freezer *freezer
	jobs    *jobTable
	mounts  *mountTable
	pipes   pipes.Table
	workers workerPool
	watches *watcher.Table
	bridge  bridge
	network network
	trusted trustStore

	notGrown error // from growDisk

	checking sync.Mutex // limits a hung mount to blocking one thread, however many checks arrive
}

func (a *agent) call(arrival uint64, op proto.Op, body json.RawMessage, data []byte) (result any, out []byte, err error) {
	switch family, _, _ := strings.Cut(string(op), "."); family {
	case "file":
		return a.callFile(op, body, data)
	case "watch":
		return a.callWatch(arrival, op, body)
	case "net":
		return a.callNetwork(op, body, data)
	}
	switch op {
	case proto.OpConfigure:
		err = with(body, configure)
	case proto.OpTrust:
		err = with(body, func(t proto.Trust) (err error) {
			result, err = a.trusted.trust(trustDir, t, certbundle.System(), data)
			return err
		})
	case proto.OpMount:
		err = with(body, a.mounts.mount)
	case proto.OpPark:
		err = with(body, a.mounts.park)
	case proto.OpUnpark:
		err = with(body, a.mounts.unpark)
	case proto.OpFeatures:
		err = with(body, func(p proto.Probe) error {
			features, err := probe(p)
			if a.notGrown != nil {
				features.DiskProblem = a.notGrown.Error()
			}
			result = features
			return err
		})
	case proto.OpNotify:
		err = with(body, func(n proto.Notify) error { return a.mounts.notify(n.Stream, data) })
	case proto.OpWatches:
		err = with(body, func(p proto.Place) error {
			result = a.mounts.watches(p, a.watchingProcesses())
			return nil
		})
	case proto.OpRaise:
		err = with(body, a.mounts.raiseEvents)
	case proto.OpFreeze:
		err = a.freezer.freeze(arrival)
	case proto.OpFlush:
		err = with(body, a.flush)
	case proto.OpShed:
		err = with(body, a.mounts.shed)
	case proto.OpLayout:
		result = a.layout
	case proto.OpRefresh:
		err = a.mounts.refresh()
	case proto.OpThaw:
		err = with(body, func(t proto.Thaw) error { return a.thaw(arrival, t) })
	case proto.OpAbandon:
		a.pipes.Abandon(pipes.FileCalls)
		a.pipes.Abandon(pipes.Others)()
	case proto.OpEndJobs:
		a.pipes.Abandon(pipes.FileCalls)()
		a.workers.endIdle(0)
		err = a.jobs.endAll()
	case proto.OpList:
		result = a.jobs.list()
	case proto.OpStart, proto.OpSpawn:
		err = with(body, func(s proto.Start) (err error) {
			result, err = a.jobs.start(s)
			return err
		})
	case proto.OpWait:
		err = withJob(a.jobs, body, func(j *job, w proto.Wait) error {
			result = j.wait(w.MaxWait)
			return nil
		})
	case proto.OpRead:
		err = withJob(a.jobs, body, func(j *job, r proto.Read) error {
			result, out = j.read(r)
			return nil
		})
	case proto.OpWrite:
		err = withJob(a.jobs, body, func(j *job, w proto.Write) error { return j.write(w, data) })
	case proto.OpSignal:
		err = withJob(a.jobs, body, func(j *job, s proto.Signal) error { return j.signal(unix.Signal(s.Signal)) })
	case proto.OpRelease:
		err = withJob(a.jobs, body, func(j *job, _ proto.Release) error {
			j.release()
			return nil
		})
	case proto.OpJoin:
		err = withJob(a.jobs, body, func(j *job, r proto.Reader) (err error) {
			result, err = j.join(r.Reader)
			return err
		})
	case proto.OpLeave:
		err = withJob(a.jobs, body, func(j *job, r proto.Reader) error {
			j.leave(r.Reader)
			return nil
		})
	case proto.OpNote:
		err = withJob(a.jobs, body, func(j *job, _ proto.Wait) error {
			result, out = j.withNote()
			return nil
		})
	case proto.OpResize:
		err = withJob(a.jobs, body, func(j *job, r proto.Resize) error { return j.resize(r.Size) })
	case proto.OpUsage:
		result, err = measure(a.disk)
	case proto.OpActivity:
		result = a.jobs.activity.measure()
	case proto.OpCheck:
		if err = a.checkMounts(); err == nil {
			result, err = a.health()
		}
	case proto.OpPipeOpen:
		err = with(body, a.openPipe)
	case proto.OpPipeRead, proto.OpPipeWrite, proto.OpPipeWait:
		err = with(body, func(c proto.PipeCall) (err error) {
			result, out, err = a.pipes.Serve(op, c, data)
			return err
		})
	case proto.OpPipeClose:
		err = with(body, a.pipes.Close)
	case proto.OpBridgeMount:
		err = with(body, func(m proto.Mount) error { return a.bridge.mount(a.disk, m) })
	case proto.OpBridgeMark:
		err = with(body, a.bridge.setBase)
	case proto.OpBridgeWait:
		err = a.bridge.wait()
	default:
		err = proto.UnknownCall(string(op))
	}
	return result, out, err
}

func (a *agent) openPipe(o proto.PipeOpen) error {
	var run pipes.Task
	switch o.Task {
	case proto.TaskBridgeCheck:
		run = bridgeTask(&a.bridge, a.bridge.check)
	case proto.TaskBridgeLearn:
		run = bridgeTask(&a.bridge, a.bridge.learn)
	case proto.TaskBridgeCompare:
		run = bridgeTask(&a.bridge, a.bridge.compare)
	case proto.TaskBridgeSend:
		run = bridgeTask(&a.bridge, func(ctx context.Context, send proto.Send, stream io.ReadWriter) (any, error) {
			return a.bridge.send(ctx, send, stream, a.freezer)
		})
	case proto.TaskBridgeUpdate:
		run = bridgeTask(&a.bridge, func(ctx context.Context, base proto.Base, stream io.ReadWriter) (any, error) {
			return a.bridge.update(ctx, base, stream, a.mounts.parkedPaths())
		})
	default:
		if run = a.fileTask(o.Task); run == nil {
			return proto.UnknownCall(string(o.Task))
		}
	}
	return a.pipes.Open(o.Pipe, run, o.Args)
}

// with decodes a call's arguments and passes them to f.
func with[T any](body json.RawMessage, f func(T) error) error {
	var args T
	if err := json.Unmarshal(body, &args); err != nil {
		return err
	}
	return f(args)
}

// withJob decodes a call's arguments, finds the job that they name, and passes both to f.
func withJob[T any](jobs *jobTable, body json.RawMessage, f func(*job, T) error) error {
	return with(body, func(ref struct{ ID string }) error {
		j := jobs.find(ref.ID)
		if j == nil {
			return jobs.notFound(ref.ID)
		}
		return with(body, func(args T) error { return f(j, args) })
	})
}

func (a *agent) thaw(arrival uint64, t proto.Thaw) error {
	if t.Release {
		a.pipes.Abandon(pipes.FileCalls)
		a.watches.CloseAttached()
		for _, j := range a.jobs.all() {
			j.abandon()
		}
	}
	a.bridge.unseal()
	return a.freezer.set(arrival, false)
}

func (a *agent) flush(f proto.Flush) error {
	if f.RunDirs {
		if err := a.run.keep(); err != nil {
			return err
		}
	}
	if err := a.mounts.flush(); err != nil || !f.Disk {
		return err
	}
	a.mounts.noteDetached()
	if err := unix.Syncfs(int(a.disk.Fd())); err != nil {
		return os.NewSyscallError("sync the disk", err)
	}
	// Trimming only saves space, and not every monitor supports it, so errors are ignored.
	const fitrim = 0xc0185879
	span := [3]uint64{0, math.MaxUint64, 0}
	_ = ioctl(a.disk, fitrim, unsafe.Pointer(&span))
	return nil
}
