package qemu

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"wsfs/internal/vmm"
)

const monitorSocket = "qmp.sock"

type machine struct{ *vmm.Process }

// start runs QEMU and waits until it takes commands.
func (d *driver) start(ctx context.Context, dir string, args []string) (*machine, error) {
	process, err := vmm.StartProcess(dir, d.path, args...)
	if err != nil {
		return nil, fmt.Errorf("start QEMU: %w", err)
	}
	m := &machine{process}
	err = m.Poll(ctx, func() (bool, error) {
		return m.command(ctx, func(*monitor) error { return nil }) == nil, nil
	})
	if err != nil {
		return nil, m.Abandon(fmt.Errorf("start QEMU: %w", err))
	}
	return m, nil
}

func (d *driver) Adopt(ctx context.Context, monitor *vmm.Process) (vmm.Machine, error) {
	m := &machine{monitor}
	// QEMU refuses while it finishes a save that was under way.
	var refusal error
	err := m.Poll(ctx, func() (bool, error) {
		refusal = m.Continue(ctx)
		return refusal == nil, nil
	})
	if err != nil {
		return nil, errors.Join(err, refusal)
	}
	return m, nil
}

func (m *machine) Dial(ctx context.Context, stream int) (net.Conn, error) {
	return m.DialSocket(ctx, streamSocket(stream))
}

func (m *machine) Save(ctx context.Context) error {
	path := filepath.Join(m.Dir(), vmm.DevicesFile)
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	devices, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err = m.command(ctx, func(q *monitor) error { return q.run("stop", nil, nil) }); err == nil {
		err = m.migrate(ctx, "migrate", devices)
	}
	return errors.Join(err, devices.Close())
}

func (m *machine) Continue(ctx context.Context) error {
	return m.command(ctx, func(q *monitor) error {
		if err := q.run("migrate_cancel", nil, nil); err != nil {
			return err
		}
		return q.run("cont", nil, nil)
	})
}

// migrate moves the device state to or from file. RAM is left out: it is in
// the memory file, which QEMU maps shared.
func (m *machine) migrate(ctx context.Context, verb string, file *os.File) error {
	return m.command(ctx, func(q *monitor) error {
		ignoreRAM := object{"capabilities": []object{{"capability": "x-ignore-shared", "state": true}}}
		if err := q.run("migrate-set-capabilities", ignoreRAM, nil); err != nil {
			return err
		}
		if err := q.sendFile("devices", file); err != nil {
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
			if err := errors.Join(q.run("query-migrate", nil, &migration), q.run("query-status", nil, &vm)); err != nil {
				return false, err
			}
			if migration.Status == "failed" || migration.Status == "cancelled" {
				return false, fmt.Errorf("%s %s: %s", verb, migration.Status, migration.Error)
			}
			// The run state follows a moment later, and "cont" is refused until then.
			return migration.Status == "completed" && vm.Status != "finish-migrate" && vm.Status != "inmigrate", nil
		})
	})
}
