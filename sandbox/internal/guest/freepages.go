package guest

import (
	"context"
	"errors"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/vmm"
)

// LearnMemoryLayout comes before a save, while the guest runs. It asks the agent for what
// FreePages needs, unless it has done so before.
func (g *Guest) LearnMemoryLayout(ctx context.Context) error {
	if g.layout.Load() != nil {
		return nil
	}
	return g.Call(ctx, func(ctx context.Context) error {
		layout, err := g.Agent.Layout(ctx)
		if refused, ok := errors.AsType[*proto.Error](err); ok && refused.Code == proto.CodeUnknownOp {
			layout, err = proto.Layout{}, nil
		}
		if err == nil {
			g.layout.Store(&layout)
		}
		return err
	})
}

// ShowsFreePages reports whether LearnMemoryLayout has found a way to tell the free pages. There
// is none with an old agent, or with a kernel that relies on what such pages hold.
func (g *Guest) ShowsFreePages() bool {
	layout := g.layout.Load()
	return layout != nil && layout.Address != 0
}

// FreePages returns the pages that the kernel of a stopped guest has no use for. It returns none
// unless ShowsFreePages, and none with an error.
func (g *Guest) FreePages(ram vmm.RAM) ([]vmm.Pages, error) {
	if !g.ShowsFreePages() {
		return nil, nil
	}
	free, err := ram.Free(g.layout.Load().Address)
	if err != nil {
		return nil, err
	}
	return free, nil
}
