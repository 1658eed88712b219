package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"

	"wsfs/client"
	"wsfs/internal/base/metrics"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/vmm"
)

// refusalWait is how long an adoption goes on when the store answers, but with an error.
const refusalWait = 10 * time.Minute

// adopt takes over a sandbox whose VM has outlived the daemon before this one. It
// returns once the record is claimed. The rest goes on in the name's turn, so
// calls wait for it, and a guest that does not answer holds up no other.
func (m *Manager) adopt(r record, monitor *vmm.Process) error {
	claimed := make(chan error, 1)
	m.watches.Go(func() {
		began := time.Now()
		err := m.change(m.ctx, r.Name, func(ctx context.Context) error {
			// The time without a daemon does not count against its life.
			r.Lease = nil // it is that of the dead daemon
			c, err := m.claim(ctx, r, func(next *record) { next.Ran = r.Ran })
			if claimed <- err; err != nil {
				return err
			}
			return m.newVM(c).takeOver(ctx, monitor)
		})
		select {
		case claimed <- err: // it got no turn, or nobody is listening
		default:
		}
		metrics.Transition("adopt", time.Since(began), err)
	})
	return <-claimed
}

func (v *vm) takeOver(ctx context.Context, monitor *vmm.Process) error {
	r := v.claim.record()
	forbidden := v.m.admit(r)
	if forbidden != nil {
		r.Egress = nil
	}
	if err := v.rejoin(ctx, r, monitor); err != nil && v.m.working.Err() != nil {
		v.abandon()
		return err
	} else if err != nil {
		monitor.Kill()
		v.forfeit(ctx, "its VM could not be adopted after its daemon ended: "+v.explain(err).Error())
		return err
	}
	v.workspace.dropPins(ctx)
	v.serve()
	v.log.Info("adopted a sandbox")
	if forbidden != nil {
		v.log.Warn("pausing a sandbox that the policy no longer allows", "reason", forbidden)
		if err := v.pause(ctx); err != nil {
			v.log.Error("it runs on without egress", "error", err)
		}
	}
	return nil
}

// rejoin serves a guest again, and undoes whatever the dead daemon had begun.
func (v *vm) rejoin(ctx context.Context, r record, monitor *vmm.Process) error {
	if err := v.regainWorkspace(ctx, r); err != nil {
		return err
	} else if err := v.dropManifest(); err != nil {
		return err
	}
	v.platform = r.Platform
	err := v.steps(ctx, func(ctx context.Context) error {
		machine, err := v.m.host.driver.Adopt(ctx, monitor)
		if err != nil {
			return err
		}
		return v.connect(ctx, machine)
	})
	if err != nil {
		return err
	}
	v.makeMounts(r)
	if err = v.eachMount(ctx, "adopt", mount.adopt); err == nil {
		err = v.steps(ctx, v.guest.Abandon)
	}
	if err == nil {
		err = v.eachMount(ctx, "put back", func(mt mount, ctx context.Context) error {
			return v.steps(ctx, func(ctx context.Context) error { return v.guest.Unpark(ctx, mt.site().stream) })
		})
	}
	if err == nil {
		err = v.eachMount(ctx, "update", mount.catchUp)
	}
	if err == nil {
		err = v.steps(ctx, v.configure)
	}
	if err == nil {
		err = v.startNetwork(ctx, r.Egress)
	}
	if err != nil {
		return err
	}
	return v.steps(ctx, v.release)
}

// release thaws a guest none of whose readers is left.
func (v *vm) release(ctx context.Context) error {
	return v.guest.Thaw(ctx, proto.Thaw{Release: true})
}

// dropManifest comes before a saved VM runs on, or a later daemon could take
// files that have moved on for a pause.
func (v *vm) dropManifest() error { return os.RemoveAll(filepath.Join(v.dir, manifestFile)) }

// regainWorkspace does not let a store that is away end a VM.
func (v *vm) regainWorkspace(ctx context.Context, r record) error {
	for refused := time.Now(); ; {
		err := v.takeWorkspace(ctx, r, true)
		if objstore.Transient(err) {
			refused = time.Now()
		}
		_, lost := v.claim.standing()
		if err == nil || lost || errors.Is(err, volume.ErrSessionEnded) || errors.Is(err, volume.ErrNotFound) || time.Since(refused) > refusalWait {
			return err
		}
		v.log.Warn("cannot take a sandbox's workspace again; trying on", "error", err)
		select {
		case <-v.m.working.Done():
			return err
		case <-time.After(time.Second):
		}
	}
}

// Leave ends the Manager's work without ending its VMs, for a successor that is
// about to start on the same state directory. The process must then end. Changes
// of state that are under way when ctx ends are left to the successor too.
func (m *Manager) Leave(ctx context.Context) {
	m.endChores()
	m.mu.Lock()
	m.closing = true
	turns := maps.Clone(m.turns)
	m.mu.Unlock()
	for _, turn := range turns {
		select {
		case <-turn:
		case <-ctx.Done():
			return
		}
	}
	var syncs sync.WaitGroup
	for _, v := range m.running() {
		syncs.Go(func() {
			v.workspace.leaveToSuccessor()
			// What is not stored is in the journal, but a lost write is known only to this process.
			if v.workspace.sync(ctx) == nil && v.workspace.takeLoss() != nil {
				_ = v.claim.update(ctx, func(*record) {}) // which records the notice
			}
		})
	}
	syncs.Wait()
}

// adoptable reports whether a record, as it is stored, is that of the VM in a
// directory here. Its lease may have run out, as long as nobody has taken it.
func (m *Manager) adoptable(r record, id string) bool {
	return r.ID == id && r.State == client.Running && r.Lease != nil && m.local.hasNewestDisks(r)
}

// canAdopt returns why an adoption would fail for now, though the VM is sound.
func (m *Manager) canAdopt(r record) error {
	// One failed probe of KVM can change the driver, and must not cost every VM.
	if ours := m.host.driver.Platform().Driver; r.Platform.Driver != ours {
		return fmt.Errorf("it runs on %s, and this daemon uses %s; start the daemon with --driver %[1]s", r.Platform.Driver, ours)
	}
	return m.needRoom()
}
