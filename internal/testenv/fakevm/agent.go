package fakevm

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"wsfs/internal/guest/agent/pipes"
	"wsfs/internal/guest/proto"
)

// settleWait bounds the wait for jobs to freeze or a mount to drain, as in the real agent.
const settleWait = time.Minute

// call is one call to the agent.
type call struct {
	proto.Message
	arrival uint64
	data    []byte

	result any
	out    []byte
}

// serveCalls runs without mu.
func (m *Machine) serveCalls(s *session) {
	for frame, ok := s.next(); ok; frame, ok = s.next() {
		c := &call{arrival: m.arrivals.Add(1)}
		go func() {
			err := m.answer(c, frame.Payload)
			reply := proto.Message{Body: encode(c.result)}
			if err != nil {
				reply, c.out = proto.Message{Error: &proto.Error{Code: proto.CodeFailed, Message: err.Error()}}, nil
				errors.As(err, &reply.Error)
			}
			if payload, err := reply.Encode(c.out); err == nil && m.life.Err() == nil {
				s.send(frame.ID, payload)
			}
		}()
	}
}

// answer takes mu.
func (m *Machine) answer(c *call, request []byte) (err error) {
	if c.Message, c.data, err = proto.DecodeMessage(request); err != nil {
		return err
	}
	if err := m.host.before(string(c.Op), m); err != nil {
		return err
	}
	return m.onCPU(func() error {
		if err := m.await(forever, func() bool { return !m.hung }); err != nil {
			return err
		}
		return m.dispatch(c)
	})
}

func (m *Machine) dispatch(c *call) (err error) {
	switch family, _, _ := strings.Cut(string(c.Op), "."); family {
	case "job":
		return m.callJob(c)
	case "watch":
		return m.callWatch(c)
	case "pipe":
		return cmp.Or(m.unlocked(func() { err = m.callPipe(c) }), err)
	}
	switch c.Op {
	case proto.OpConfigure:
		m.Name = argsOf[proto.Configure](c.Body).Hostname
		if !m.mounted { // a guest does not wait for a job before it writes to its disk
			m.mounted = true
			m.Disk.Starts++
			return m.syncDisk()
		}
	case proto.OpFeatures:
		features := proto.Features{FUSE: m.HasFUSE}
		probe := argsOf[proto.Probe](c.Body)
		m.Disk.AddedUser = cmp.Or(m.Disk.AddedUser, probe.AddUser)
		features.Account, err = m.lookupUser(probe.User)
		c.result = features
	case proto.OpMount:
		return m.mount(argsOf[proto.Mount](c.Body))
	case proto.OpPark, proto.OpUnpark:
		return m.park(argsOf[proto.Place](c.Body).Stream, c.Op == proto.OpPark)
	case proto.OpNotify: // nothing is cached
	case proto.OpFreeze:
		m.setFrozen(c.arrival, true)
		return m.await(settleWait, func() bool { return m.steps == 0 })
	case proto.OpThaw:
		m.thaw(c.arrival, argsOf[proto.Thaw](c.Body))
	case proto.OpFlush:
		return m.flush(argsOf[proto.Flush](c.Body))
	case proto.OpRefresh, proto.OpCheck:
		c.result = proto.Health{NoSpace: m.Disk.free() == 0}
		return m.checkMounts()
	case proto.OpUsage:
		c.result = proto.Usage{Memory: 1 << 20, Disk: m.Disk.Size - m.Disk.free(), Tasks: int64(m.runningJobs())}
	case proto.OpActivity:
		c.result = proto.Activity{} // a job leaves nothing in the background
	case proto.OpAbandon:
		m.pipes.Abandon(pipes.FileCalls)
		return m.unlocked(m.pipes.Abandon(pipes.Others))
	case proto.OpEndJobs:
		m.pipes.Abandon(pipes.FileCalls)
		return m.endJobs()
	case proto.OpTrust: // it makes no files, and their names tell the authorities apart
		name := fmt.Sprintf("%x.pem", sha256.Sum256(argsOf[proto.Trust](c.Body).Certificate))
		c.result = proto.Trusted{Extra: "/extra-" + name, Bundle: "/bundle-" + name}
	case proto.OpNetStart:
		m.startNetwork(argsOf[proto.NetStart](c.Body))
	case proto.OpNetAwait:
		return m.await(forever, func() bool { return m.Network == nil || !m.Network.Lazy || m.NeedsNetwork })
	case proto.OpBridgeMount:
		return m.mountBridge(argsOf[proto.Mount](c.Body))
	case proto.OpBridgeMark:
		return m.markBridge(argsOf[proto.Base](c.Body))
	case proto.OpBridgeWait:
		return m.awaitBridge()
	default:
		return proto.UnknownCall(string(c.Op))
	}
	return err
}

// argsOf panics on arguments that package link cannot have sent.
func argsOf[T any](body json.RawMessage) (args T) {
	if err := json.Unmarshal(body, &args); err != nil {
		panic(fmt.Sprintf("the host sent %q as a %T", body, args))
	}
	return args
}

// callPipe runs without mu.
func (m *Machine) callPipe(c *call) (err error) {
	switch c.Op {
	case proto.OpPipeOpen:
		open := argsOf[proto.PipeOpen](c.Body)
		task := map[proto.Task]pipes.Task{
			proto.TaskFile:          m.runFileCall,
			proto.TaskBridgeCheck:   m.checkBridge,
			proto.TaskBridgeArchive: m.archiveBridge,
			proto.TaskBridgeLearn:   m.learnBridge,
			proto.TaskBridgeSend:    m.sendBridge,
			proto.TaskBridgeCompare: m.compareBridge,
			proto.TaskBridgeUpdate:  m.updateBridge,
		}[open.Task]
		if task == nil {
			return proto.UnknownCall(string(open.Task))
		}
		err = m.pipes.Open(open.Pipe, task, open.Args)
		if m.life.Err() != nil { // Kill may have missed it
			m.Kill()
		}
	case proto.OpPipeClose:
		err = m.pipes.Close(argsOf[proto.PipeCall](c.Body))
	default:
		var state proto.PipeState
		state, c.out, err = m.pipes.Serve(c.Op, argsOf[proto.PipeCall](c.Body), c.data)
		state.Work = 0 // it is real CPU time, which no test may depend on
		c.result = state
	}
	return err
}

// setFrozen ignores a call that a later one has overtaken.
func (m *Machine) setFrozen(arrival uint64, frozen bool) {
	if arrival > m.lastFreeze {
		m.runningTime()
		m.lastFreeze, m.Frozen = arrival, frozen
	}
}

func (m *Machine) thaw(arrival uint64, t proto.Thaw) {
	if t.Release {
		m.pipes.Abandon(pipes.FileCalls)
		m.closeAttachedWatches()
		for _, j := range m.Jobs {
			j.release()
			j.Joined = nil
		}
	}
	m.unsealBridge()
	m.setFrozen(arrival, false)
}

func (m *Machine) flush(f proto.Flush) error {
	for _, mount := range m.Mounts {
		if err := m.await(settleWait, mount.idle); err != nil {
			return fmt.Errorf("drain %s: %w", mount.Path, err)
		}
	}
	if !f.Disk {
		return nil
	}
	return m.syncDisk()
}

// lookupUser knows root, nobody, numbers, and one user that the host has added.
func (m *Machine) lookupUser(user string) (account proto.Account, err error) {
	switch user {
	case "", "root":
		return account, nil
	case m.Disk.AddedUser:
		return proto.Account{UID: 1000, GID: 1000}, nil
	case "nobody":
		return proto.Account{UID: 65534, GID: 65534}, nil
	}
	if n, _ := fmt.Sscanf(user, "%d:%d", &account.UID, &account.GID); n == 0 {
		return account, proto.Errorf(proto.CodeNoUser, "the guest's /etc/passwd has no user %q", user)
	}
	return account, nil
}
