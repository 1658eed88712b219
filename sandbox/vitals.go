package sandbox

import (
	"context"
	"errors"
	"math"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
)

// observe returns a sandbox's record, after running look if it runs here. Unlike
// withGuest it does not count as use: it wakes nothing, and keeps nothing awake.
func (m *Manager) observe(ctx context.Context, name string, look func(*vm) error) (r record, seen bool, err error) {
	if v := m.vm(name); v != nil {
		if err := look(v); !errors.Is(err, link.ErrClosed) {
			return v.claim.record(), true, v.fromGuest(err)
		}
	}
	if r, err = m.existing(ctx, name); err == nil && r.Lease != nil && r.Lease.Home != m.home {
		err = refusal(r)
	}
	return r, false, err
}

// Stats measures a sandbox. One that does not run has no figures.
func (m *Manager) Stats(ctx context.Context, name string) (client.Stats, error) {
	var used proto.Usage
	var workspace int64
	r, _, err := m.observe(ctx, name, func(v *vm) error {
		if v.workspace != nil {
			workspace = v.workspace.fs.Usage().Bytes
		}
		return v.outlastPause(ctx, 0, func(ctx context.Context) (err error) {
			used, err = v.guest.Usage(ctx)
			return err
		})
	})
	memory := int64(r.Shape.MemoryMiB) << 20
	return client.Stats{
		Name: name, State: r.State, Tasks: used.Tasks, WorkspaceBytes: workspace,
		CPUPercent: math.Round(min(used.CPUPercent, float64(100*r.Shape.CPUs))), CPUs: r.Shape.CPUs,
		MemoryBytes: min(used.Memory, memory), MemoryLimitBytes: memory,
		DiskBytes: min(used.Disk, r.DiskBytes), DiskLimitBytes: r.DiskBytes,
	}, err
}

// CheckHealth finds out within patience whether a sandbox runs, its agent
// answers, its mounts work and its root disk can be written.
func (m *Manager) CheckHealth(ctx context.Context, name string, patience time.Duration) (client.SandboxHealth, error) {
	var problem string
	r, seen, err := m.observe(ctx, name, func(v *vm) error {
		ctx, cancel := context.WithTimeoutCause(ctx, patience, errGuestSilent)
		defer cancel()
		part, err := "agent", v.guest.Ready(ctx)
		if err == nil {
			var disk proto.Health
			part = "mounts"
			disk, err = v.guest.Check(ctx)
			problem = diskProblem(disk)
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
	return client.SandboxHealth{Name: name, State: r.State, Healthy: problem == "", Problem: problem}, err
}

func diskProblem(disk proto.Health) string {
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
func (m *Manager) Console(ctx context.Context, name string) (client.Console, error) {
	var text strings.Builder
	r, seen, err := m.observe(ctx, name, func(v *vm) error {
		for line := range strings.Lines(v.machine.Console()) {
			text.WriteString(link.Printable(strings.TrimRight(line, "\r\n"), len(line)) + "\n")
		}
		return nil
	})
	if err == nil && !seen {
		err = refusal(r)
	}
	return client.Console{Text: text.String()}, err
}
