package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"wsfs/internal/base/metrics"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// refusalLimit is how long an adoption keeps trying when the store answers, but with an error.
const refusalLimit = 10 * time.Minute

// isAdoptable reports whether a record, exactly as it is stored, is that of the VM in a
// directory here. Its lease may have run out, as long as nobody has taken it.
func (rc *recovery) isAdoptable(r record.Record, id string) bool {
	return r.ID == id && r.State == model.Running && r.Lease != nil && rc.dir.HasNewestDisks(r)
}

// canAdopt returns why an adoption would fail for now, although the VM is sound.
func (rc *recovery) canAdopt(r record.Record) error {
	// One failed probe of KVM can change the driver, and that must not cost every VM.
	if ours := rc.host.Platform().Driver; r.Platform.Driver != ours {
		return fmt.Errorf("it runs on %s, and this daemon uses %s; start the daemon with --driver %[1]s", r.Platform.Driver, ours)
	}
	return rc.dir.RequireRoom()
}

// adopt takes over a sandbox whose VM has outlived the daemon before this one. It returns
// once the record is claimed. The rest goes on in the background under the sandbox's lock,
// so calls wait for it, and a guest that does not answer holds up no other.
func (rc *recovery) adopt(r record.Record, monitor vmm.Monitor) error {
	claimed := make(chan error, 1)
	rc.tasks.others.Go(func() {
		began := time.Now()
		err := rc.registry.withLock(rc.tasks.ctx, r.Name, func(ctx context.Context) error {
			r.Inherit()
			c, err := rc.lifecycle.claim(ctx, r, nil)
			claimed <- err
			if err != nil {
				return err
			}
			return newVM(rc.parts, c).takeOver(ctx, monitor)
		})
		select {
		case claimed <- err: // either the lock was refused, or nobody is listening any more
		default:
		}
		metrics.Transition("adopt", time.Since(began), err)
	})
	return <-claimed
}

func (v *vm) takeOver(ctx context.Context, monitor vmm.Monitor) error {
	r := v.claim.Record()
	forbidden := v.lifecycle.admit(r)
	if forbidden != nil {
		r.Egress = nil
	}
	if err := v.reconnect(ctx, monitor, r.Egress); err != nil {
		if v.tasks.untilStop.Err() != nil {
			v.abandon()
			return err
		}
		monitor.Kill()
		v.markLost(ctx, "its VM could not be adopted after its daemon ended: "+v.guest.Explain(err).Error())
		return err
	}
	v.jobs.openAndWatch(ctx, true)
	v.serve(ctx)
	v.log.Info("adopted a sandbox")
	if forbidden != nil {
		v.log.Warn("pausing a sandbox that the policy no longer allows", "reason", forbidden)
		if err := v.pause(ctx); err != nil {
			v.log.Error("it runs on without egress", "error", err)
		}
	}
	return nil
}

// reconnect serves a guest again, and undoes whatever the dead daemon had begun.
func (v *vm) reconnect(ctx context.Context, monitor vmm.Monitor, egress []string) error {
	defer v.guest.OutlastOutages()()
	if err := v.retake(ctx, v.files.Adopt); err != nil {
		return err
	}
	if err := v.retake(ctx, func(ctx context.Context) error { return v.mounts.TakeWorkspace(ctx, true) }); err != nil {
		return err
	}
	if err := saved.RemoveLocalManifest(v.path); err != nil {
		return err
	}
	v.platform = v.claim.Record().Platform
	err := v.guest.Call(ctx, func(ctx context.Context) error {
		machine, err := v.host.Adopt(ctx, monitor)
		if err != nil {
			return err
		}
		return v.guest.Connect(ctx, machine)
	})
	if err != nil {
		return err
	}
	v.guest.InheritFreeze()
	v.watchLease()
	if err := v.mounts.Adopt(ctx); err != nil {
		return err
	}
	if err := v.guest.Configure(ctx); err != nil {
		return err
	}
	if err := v.startNetwork(ctx, egress, true); err != nil {
		return err
	}
	return v.guest.ThawInherited()
}

// retake takes a workspace of the VM's again. It waits for as long as the store is away, since a
// failure ends the VM.
func (v *vm) retake(ctx context.Context, take func(context.Context) error) error {
	for refusedSince := time.Now(); ; {
		err := take(ctx)
		if objstore.Transient(err) {
			refusedSince = time.Now()
		}
		_, takenOver := v.claim.Remaining()
		hopeless := takenOver || errors.Is(err, volume.ErrSessionEnded) || errors.Is(err, volume.ErrNotFound)
		if err == nil || hopeless || time.Since(refusedSince) > refusalLimit {
			return err
		}
		v.log.Warn("cannot take a sandbox's workspace again; trying on", "error", err)
		if !v.tasks.sleep(time.Second) {
			return err
		}
	}
}
