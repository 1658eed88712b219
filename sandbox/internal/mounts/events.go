package mounts

import (
	"context"
	"errors"

	"wsfs/internal/base/inotify"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
)

// agentHelper implements workspacefs.Helper with a guest's agent, which runs while the jobs are frozen too.
type agentHelper struct{ *relayed }

func (h agentHelper) Watches(ctx context.Context) (w inotify.Watches, err error) {
	err = h.set.guest.Call(ctx, func(ctx context.Context) (err error) {
		w, err = h.set.guest.Agent.Watches(ctx, h.at.stream)
		return err
	})
	if refused, ok := errors.AsType[*proto.Error](err); ok && refused.Code == proto.CodeUnknownOp {
		return inotify.Watches{}, nil // a released agent raises no events
	}
	return w, guest.UnlessEnded(err)
}

func (h agentHelper) Raise(ctx context.Context, _ func(uint32)) error {
	return guest.UnlessEnded(h.set.guest.Call(ctx, func(ctx context.Context) error { return h.set.guest.Agent.RaiseEvents(ctx, h.at.stream) }))
}

// Identify is never asked, since the agent is known by its group.
func (agentHelper) Identify(uint32) inotify.Thread { return inotify.OtherThread }
