package qemu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"

	"wsfs/sandbox/vmm"
)

const commandSocket = "qmp.sock"

type machine struct {
	*vmm.Process
	served bool        // its memory is mapped privately
	saved  atomic.Bool // set from Save until Continue
}

// start runs QEMU and waits until it accepts commands.
func (d *driver) start(ctx context.Context, dir string, args []string) (*machine, error) {
	process, err := d.launch.Start(dir, d.path, args...)
	if err != nil {
		return nil, fmt.Errorf("start QEMU: %w", err)
	}
	m := &machine{Process: process, served: d.served != nil}
	err = m.Poll(ctx, func() (bool, error) {
		return m.command(ctx, func(*qmpConn) error { return nil }) == nil, nil
	})
	if err != nil {
		return nil, m.Abandon(fmt.Errorf("start QEMU: %w", err))
	}
	go m.retryFailedWrites()
	return m, nil
}

func (d *driver) Adopt(ctx context.Context, monitor vmm.Monitor) (vmm.Machine, error) {
	m := &machine{Process: monitor.(*vmm.Process)}
	// QEMU refuses to continue until it has finished a save that was in progress.
	var refusal error
	err := m.Poll(ctx, func() (bool, error) {
		if refusal = m.command(ctx, m.findKind); refusal == nil {
			refusal = m.Continue(ctx)
		}
		return refusal == nil, nil
	})
	if err != nil {
		return nil, errors.Join(err, refusal)
	}
	go m.retryFailedWrites()
	return m, nil
}

func (m *machine) findKind(q *qmpConn) error {
	var shared bool
	err := q.run("qom-get", object{"path": "/objects/ram", "property": "share"}, &shared)
	m.served = !shared
	return err
}

func (m *machine) Dial(ctx context.Context, stream int) (net.Conn, error) {
	return m.DialSocket(ctx, streamSocket(stream))
}

func (m *machine) Save(ctx context.Context) error {
	path := filepath.Join(m.Dir(), vmm.DevicesFile)
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	m.saved.Store(true)
	if m.served {
		return m.saveDevices(ctx)
	}
	return m.saveByMigration(ctx, path)
}

// saveDevices uses a command that was made for Xen, but does not need it. With "live", QEMU would
// give up the disks.
func (m *machine) saveDevices(ctx context.Context) error {
	return m.command(ctx, func(q *qmpConn) error {
		if err := q.run("stop", nil, nil); err != nil {
			return err
		}
		return q.run("xen-save-devices-state", object{"filename": vmm.DevicesFile, "live": false}, nil)
	})
}

// saveByMigration receives the device state through a pipe, because QEMU 11 refuses the descriptor
// of a regular file. The state is small, and does not grow with the VM's memory.
func (m *machine) saveByMigration(ctx context.Context, path string) error {
	ours, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ours.Close()
	defer theirs.Close()
	defer context.AfterFunc(ctx, func() { _ = ours.Close() })()
	var state []byte
	read := make(chan error, 1)
	go func() {
		var err error
		state, err = io.ReadAll(ours)
		read <- err
	}()
	err = m.command(ctx, func(q *qmpConn) error {
		if err := q.run("stop", nil, nil); err != nil {
			return err
		}
		return m.migrate(ctx, q, "migrate", theirs, true)
	})
	if err != nil {
		return err
	}
	if err := <-read; err != nil {
		return fmt.Errorf("read the state from QEMU: %w", cmp.Or(context.Cause(ctx), err))
	}
	return os.WriteFile(path, state, 0o600)
}

// load sends the device state that Save wrote to a QEMU that was started with -incoming.
func (m *machine) load(ctx context.Context, state []byte) error {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ours.Close()
	defer theirs.Close()
	go func() { _, _ = ours.Write(asMigration(state)); _ = ours.Close() }() // QEMU reports a state that is cut short
	return m.command(ctx, func(q *qmpConn) error { return m.migrate(ctx, q, "migrate-incoming", theirs, isMigration(state)) })
}

func (m *machine) Continue(ctx context.Context) error {
	m.saved.Store(false)
	return m.command(ctx, func(q *qmpConn) error {
		if err := q.run("migrate_cancel", nil, nil); err != nil {
			return err
		}
		return q.run("cont", nil, nil)
	})
}

// migrate transfers the device state through one end of a pipe, which it passes to QEMU. RAM is not
// included: it is in the memory file.
func (m *machine) migrate(ctx context.Context, q *qmpConn, verb string, pipe *os.File, ignoresShared bool) error {
	ignoreRAM := object{"capabilities": []object{{"capability": ignoreShared, "state": ignoresShared}}}
	if err := q.run("migrate-set-capabilities", ignoreRAM, nil); err != nil {
		return err
	}
	if err := errors.Join(q.sendFile("devices", pipe), pipe.Close()); err != nil {
		return err
	}
	if err := q.run(verb, object{"uri": "fd:devices"}, nil); err != nil {
		return err
	}
	return m.Poll(ctx, func() (bool, error) {
		var migration, vm struct {
			Status string `json:"status"`
			Error  string `json:"error-desc"`
		}
		if err := q.run("query-migrate", nil, &migration); err != nil {
			return false, err
		}
		if migration.Status == "failed" || migration.Status == "cancelled" {
			return false, fmt.Errorf("%s %s: %s", verb, migration.Status, migration.Error)
		}
		// The run state changes a moment later, and "cont" is refused until then.
		err := q.run("query-status", nil, &vm)
		return migration.Status == "completed" && vm.Status != "finish-migrate" && vm.Status != "inmigrate", err
	})
}
