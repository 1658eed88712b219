package fakevm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// fuseMount is a kernel connection together with its relay. This file carries its requests,
// and fuse.go makes them.
type fuseMount struct {
	proto.Mount
	Parked bool
	LastID uint64 // of a request

	appending bool // a lock, which all its files share

	machine *Machine
	session *session   // the latest
	pending []*request // oldest first
}

// request is resent in each new session until it has its reply.
type request struct {
	slot           uint32
	message, reply []byte
}

func (m *Machine) mountOn(stream int) *fuseMount {
	for _, mount := range m.Mounts {
		if mount.Stream == stream {
			return mount
		}
	}
	return nil
}

func (m *Machine) mount(spec proto.Mount) error {
	if m.mountOn(spec.Stream) != nil {
		return nil
	}
	if !m.HasFUSE {
		return errors.New("open /dev/fuse: no such file or directory")
	}
	if err := m.mkdirAll(spec.Path, 0o755); err != nil {
		return fmt.Errorf("make the mount point %s: %w", spec.Path, err)
	}
	mount := &fuseMount{Mount: spec, machine: m}
	m.Mounts = append(m.Mounts, mount)
	m.changed.Broadcast()
	const major, minor, readAhead, atomicTruncate = 7, 38, 1 << 17, 1 << 3
	_, err := mount.call(fusemsg.Init, 0, []uint32{major, minor, readAhead, atomicTruncate})
	return err
}

func (m *Machine) park(stream int, parked bool) error {
	mount := m.mountOn(stream)
	if mount == nil {
		return nil
	}
	if mount.Parked && !parked {
		if err := m.mkdirAll(mount.Path, 0o755); err != nil {
			return fmt.Errorf("a mount needs a directory there: %w", err)
		}
	}
	mount.Parked = parked
	return nil
}

func (m *Machine) checkMounts() error {
	for _, mount := range m.Mounts {
		if _, err := mount.getAttr(rootNode); err != nil {
			return fmt.Errorf("the mount at %s does not answer: %w", mount.Path, err)
		}
	}
	return nil
}

func (f *fuseMount) idle() bool { return len(f.pending) == 0 }

func (f *fuseMount) inSlot(slot uint32) int {
	return slices.IndexFunc(f.pending, func(r *request) bool { return r.slot == slot })
}

// serve takes mu.
func (f *fuseMount) serve(s *session) {
	err := f.machine.onCPU(func() error {
		if f.machine.conns[f.Stream] != s.conn {
			return errors.New("a later connection has replaced this one")
		}
		f.session = s
		for _, r := range f.pending {
			s.send(r.slot, r.message)
		}
		return nil
	})
	for err == nil {
		frame, ok := s.next()
		if !ok {
			return
		}
		err = f.machine.onCPU(func() error {
			if i := f.inSlot(frame.ID); i >= 0 && f.session == s {
				f.pending[i].reply = frame.Payload
				f.pending = slices.Delete(f.pending, i, i+1)
			}
			return nil
		})
	}
}

// call sends a request whose body is the fields, and returns the body of its reply. A string
// is sent with a final NUL.
func (f *fuseMount) call(op fusemsg.Opcode, node uint64, fields ...any) ([]byte, error) {
	if err := f.machine.await(forever, func() bool { return len(f.pending) < proto.Slots }); err != nil {
		return nil, err
	}
	f.LastID += 2
	id, r := f.LastID, &request{}
	for _, field := range append([]any{uint32(0), op, id, node, [4]uint32{}}, fields...) {
		if name, ok := field.(string); ok {
			field = append([]byte(name), 0)
		}
		var err error
		if r.message, err = binary.Append(r.message, binary.NativeEndian, field); err != nil {
			return nil, err
		}
	}
	binary.NativeEndian.PutUint32(r.message, uint32(len(r.message)))
	for f.inSlot(r.slot) >= 0 {
		r.slot++
	}
	f.pending = append(f.pending, r)
	if f.session != nil {
		f.session.send(r.slot, r.message)
	}
	if err := f.machine.await(forever, func() bool { return r.reply != nil }); err != nil {
		return nil, err
	}
	reply := fusemsg.Reply(r.reply)
	if len(reply) < fusemsg.ReplyHeaderSize || reply.ID() != id {
		panic(fmt.Sprintf("the host answered request %d of %s with %x", id, f.Path, r.reply))
	}
	if errno := reply.Errno(); errno != 0 {
		return nil, errno
	}
	return reply[fusemsg.ReplyHeaderSize:], nil
}
