package sandbox

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// observe returns a sandbox's record, after running look if it runs here. Unlike
// withGuest it does not count as use, so it neither resumes a sandbox nor delays an idle pause.
func (m *Manager) observe(ctx context.Context, name string, look func(*vm) error) (r record.Record, seen bool, err error) {
	if v := m.registry.vm(name); v != nil {
		if err := look(v); !errors.Is(err, link.ErrClosed) {
			return v.claim.Record(), true, v.guest.CallError(err)
		}
	}
	r, err = m.records.Existing(ctx, name)
	return r, false, cmp.Or(err, m.records.HeldElsewhere(r))
}

// CheckHealth finds out within timeout whether a sandbox runs, its agent
// answers, its mounts work and its root disk can be written.
func (m *Manager) CheckHealth(ctx context.Context, name string, timeout time.Duration) (model.Health, error) {
	var problem string
	r, seen, err := m.observe(ctx, name, func(v *vm) error {
		ctx, cancel := context.WithTimeoutCause(ctx, timeout, guest.ErrSilent)
		defer cancel()
		part, err := "agent", v.guest.Agent.Ready(ctx)
		if err == nil {
			var disk proto.Health
			part = "mounts"
			disk, err = v.guest.Agent.Check(ctx)
			problem = rootDiskProblem(disk)
		}
		if err == nil || errors.Is(err, link.ErrClosed) {
			return err
		}
		problem = part + ": " + err.Error()
		return nil
	})
	if !seen {
		problem = strings.TrimSuffix("it is "+string(r.State)+": "+r.Reason, ": ")
	}
	return model.Health{Name: name, State: r.State, Healthy: problem == "", Problem: problem}, err
}

func rootDiskProblem(disk proto.Health) string {
	switch {
	case disk.ReadOnly:
		return "root disk: it is read-only; stop and start the sandbox"
	case disk.NoSpace:
		return "root disk: it is full, with no space left; remove files"
	case disk.NoInodes:
		return "root disk: it is full, with no inodes left; remove files"
	}
	return ""
}

// Console returns the last output of a running VM's console, as printable lines.
func (m *Manager) Console(ctx context.Context, name string) (string, error) {
	var text strings.Builder
	r, seen, err := m.observe(ctx, name, func(v *vm) error {
		for line := range strings.Lines(v.guest.Machine.Console()) {
			text.WriteString(link.Printable(strings.TrimRight(line, "\r\n"), len(line)) + "\n")
		}
		return nil
	})
	if err == nil && !seen {
		err = m.records.Refuse(r)
	}
	return text.String(), err
}
