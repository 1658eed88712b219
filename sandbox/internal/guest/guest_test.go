package guest

import (
	"context"
	"testing"
	"time"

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
	const memoryMiB, slowDiskMiBPerSecond = 64 << 10, 12
	machine := &timedMachine{}
	g := New(Config{MemoryMiB: memoryMiB, Timeout: DefaultTimeout})
	g.Machine = machine
	if err := g.Save(t.Context()); err != nil {
		t.Fatal(err)
	}
	if needed := memoryMiB / slowDiskMiBPerSecond * time.Second; machine.allowed < needed {
		t.Fatalf("the save may take %v, and a slow disk needs %v", machine.allowed, needed)
	}
}
