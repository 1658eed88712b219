package sandbox

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// A VM with KeepStats is measured every sampleInterval. Its last maxSamples cover an hour.
const sampleInterval, maxSamples = 5 * time.Second, 720

// Stats measures a sandbox. One that does not run has no figures.
func (m *Manager) Stats(ctx context.Context, name string) (model.Stats, error) {
	var now sample
	r, _, err := m.observe(ctx, name, func(v *vm) (err error) {
		now, err = v.measure(ctx)
		return err
	})
	return now.describe(r).Stats, err
}

// StatsHistory returns the samples of a running sandbox, oldest first. They go back an hour, or to when it
// came up on this daemon. One that has none yet, or lacks Spec.KeepStats, is measured now.
func (m *Manager) StatsHistory(ctx context.Context, name string) (history []model.Sample, _ error) {
	var all []sample
	r, _, err := m.observe(ctx, name, func(v *vm) error {
		if all = v.samples.all(); len(all) > 0 {
			return nil
		}
		now, err := v.measure(ctx)
		if err == nil {
			all = append(all, now)
		}
		return err
	})
	for _, s := range all {
		history = append(history, s.describe(r))
	}
	return history, err
}

// sample is what a guest says that it uses, and the size of its workspace.
type sample struct {
	at        time.Time
	used      proto.Usage
	workspace int64
}

func (s sample) describe(r record.Record) model.Sample {
	memory := int64(r.Shape.MemoryMiB) << 20
	return model.Sample{Time: s.at, Stats: model.Stats{
		Name: r.Name, State: r.State, Tasks: s.used.Tasks, WorkspaceBytes: s.workspace,
		CPUPercent: math.Round(min(s.used.CPUPercent, float64(100*r.Shape.CPUs))), CPUs: r.Shape.CPUs,
		MemoryBytes: min(s.used.Memory, memory), MemoryLimitBytes: memory, CacheBytes: min(s.used.Cache, memory),
		DiskBytes: min(s.used.Disk, r.DiskBytes), DiskLimitBytes: r.DiskBytes,
	}}
}

func (v *vm) measure(ctx context.Context) (sample, error) {
	now := sample{at: time.Now().UTC(), workspace: v.mounts.Workspace.Bytes()}
	err := v.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) (err error) {
		now.used, err = v.guest.Agent.Usage(ctx)
		return err
	})
	return now, err
}

// sampleRegularly returns when the VM has ended. A guest that does not answer leaves a gap.
func (v *vm) sampleRegularly() {
	for ticks := time.Tick(sampleInterval); ; {
		select {
		case <-v.guest.Context().Done():
			return
		case <-ticks:
		}
		if now, err := v.measure(v.guest.Context()); err == nil {
			v.samples.add(now)
		}
	}
}

// samples is a VM's last ones, oldest first.
type samples struct {
	mu   sync.Mutex
	list []sample
}

func (s *samples) add(now sample) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.list = append(slices.Delete(s.list, 0, max(0, len(s.list)+1-maxSamples)), now)
}

func (s *samples) all() []sample {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.list)
}
