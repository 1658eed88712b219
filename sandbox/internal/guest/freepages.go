package guest

import (
	"context"

	"wsfs/sandbox/vmm"
)

// LearnMemoryLayout comes before a save, while the guest runs. It asks the agent for what
// FreePages needs.
func (g *Guest) LearnMemoryLayout(ctx context.Context) error { return nil }

// FreePages returns the pages that the kernel of a stopped guest has no use for. It returns none
// for an agent that is too old to help with that.
func (g *Guest) FreePages(ram vmm.RAM) ([]vmm.Pages, error) { return nil, nil }
