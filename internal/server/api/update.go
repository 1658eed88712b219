package api

import (
	"context"
	"net/http"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/sandbox/model"
)

func (s *server) updateRoute() {
	op := operation("update-sandbox", http.MethodPost, "/sandboxes/{name}/update", "Change a sandbox's settings, without waking it")
	op.Description = "It makes all the changes or none. A member that is omitted changes nothing. " +
		"memory_mib, cpus and disk_bytes apply from the next boot, and the disk cannot shrink."
	register(s, op, jsonReply(func(ctx context.Context, in *struct {
		Named
		Body client.Update
	}) (client.Sandbox, error) {
		update := fromUpdate(in.Body)
		entryOf(ctx).Target = strings.Join(update.Settings(), ",")
		return describing(func(ctx context.Context, name string) (model.Sandbox, error) {
			return s.Manager.Update(ctx, name, update)
		})(ctx, &in.Named)
	}))
}

func fromUpdate(u client.Update) model.Update {
	given := func(s *float64) *time.Duration {
		if s == nil {
			return nil
		}
		return new(seconds(*s))
	}
	return model.Update{
		ID:      u.ID,
		Labels:  model.MapChange{Set: u.Labels, Remove: u.RemoveLabels},
		Env:     model.MapChange{Set: u.Env, Remove: u.RemoveEnv},
		Secrets: model.ListChange{Replace: u.Secrets, Add: u.AddSecrets, Remove: u.RemoveSecrets},
		Egress:  model.ListChange{Replace: u.Egress, Add: u.AddEgress, Remove: u.RemoveEgress},
		TTL:     given(u.TTLSeconds), ExtendOnly: u.ExtendOnly, OnTTL: model.TTLAction(u.OnTTL),
		IdlePause: given(u.IdlePauseSeconds), ExpirePaused: given(u.ExpirePausedSeconds), AutoResume: model.AutoResume(u.AutoResume),
		Hardware: model.Hardware(u.Hardware),
	}
}
