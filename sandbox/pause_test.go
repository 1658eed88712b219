package sandbox

import (
	"context"
	"testing"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/sandbox/vmm"
)

// timedMachine notes how long a save is allowed to take.
type timedMachine struct {
	vmm.Machine
	allowed time.Duration
}

func (m *timedMachine) Save(ctx context.Context) error {
	deadline, _ := ctx.Deadline()
	m.allowed = time.Until(deadline)
	return nil
}

func TestASaveGetsTimeForAllItsMemory(t *testing.T) {
	store := must(volume.OpenStore(t.Context(), volume.Config{Store: testenv.Dir(t).Config, StateDir: t.TempDir()}))
	defer store.Close()
	m := must(Open(t.Context(), store, nil, Options{}))
	defer func() { must(0, m.Close(t.Context())) }()

	const memoryMiB, slowDiskMiBPerSecond = 64 << 10, 12
	machine := &timedMachine{}
	v := m.newVM(&claim{rec: record{Shape: vmm.Shape{MemoryMiB: memoryMiB}}})
	v.machine = machine
	must(0, v.save(t.Context()))
	if needed := memoryMiB / slowDiskMiBPerSecond * time.Second; machine.allowed < needed {
		t.Fatalf("the save may take %v, and a slow disk needs %v", machine.allowed, needed)
	}
}
