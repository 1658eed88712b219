package record

import (
	"fmt"
	"slices"
	"time"

	"wsfs/sandbox/model"
)

// Removed is the state of a tombstone, and of a name that was never used. A record is
// never deleted, because some stores let a conditional PUT on a missing key succeed.
const Removed model.State = "removed"

// changes is the life of a sandbox: for each state, the states that may follow it. A
// Claim writes no other change.
var changes = map[model.State][]model.State{
	Removed: {
		model.Starting, // create, or the copy of a fork
	},
	model.Starting: {
		model.Running,  // the VM is up
		model.Paused,   // the copy of a fork is complete
		model.Stopped,  // a start has failed, or a recovered disk is stored
		model.Lost,     // the start of a lost sandbox has failed, or the lease has lapsed
		model.Removing, // a create or a fork has failed
	},
	model.Running: {
		model.Paused,
		model.Stopped,
		model.Lost, // the VM has died, or the lease has lapsed
		model.Removing,
	},
	model.Paused: {
		model.Resuming, // also while a stop or removal uploads its half-written files
		model.Stopped,
		model.Removing,
	},
	model.Resuming: {
		model.Running,
		model.Paused, // the resume has failed, or the lease has lapsed
		model.Stopped,
		model.Removing,
	},
	model.Stopped: {
		model.Starting,
		model.Paused, // a rollback to a checkpoint with memory
		model.Removing,
	},
	model.Lost: {
		model.Starting,
		model.Paused,  // a daemon has finished the pause of one that died, or a rollback
		model.Stopped, // a rollback to a cold checkpoint
		model.Removing,
	},
	model.Removing: {
		Removed,
	},
}

// MayFollow reports whether one write may take a record from one state to another.
func MayFollow(from, to model.State) bool { return from == to || slices.Contains(changes[from], to) }

func checkChange(name string, from, to model.State) error {
	if !MayFollow(from, to) {
		return fmt.Errorf("sandbox %s cannot go from %s to %s", name, from, to)
	}
	return nil
}

// Enter changes the state.
func (r *Record) Enter(state model.State) {
	r.State, r.Reason, r.Changed = state, "", time.Now().UTC()
	r.Orphaned = r.Orphaned && (state == model.Lost || state == model.Starting)
	r.Moving = r.Moving && (state == model.Paused || state == model.Resuming)
}

// SetStored notes that the store has the newest disks, with the given manifest.
func (r *Record) SetStored(manifestID string) {
	r.Saved, r.Run, r.RunHome, r.Served = manifestID, "", "", false
}

// Lapse ends the lease of a daemon that is gone, and applies what that means for the
// sandbox. Nobody writes this: every reader works it out.
func (r *Record) Lapse() {
	was := Lapsed{r.State, *r.Lease}
	switch r.State {
	case model.Resuming:
		r.State = model.Paused // its jobs were never thawed, so the saved state is still true
	case model.Starting, model.Running:
		r.Orphaned = r.Orphaned || r.State == model.Running
		r.State, r.Reason = model.Lost, fmt.Sprintf("its daemon on %s ended or lost the store", r.Lease.Host)
	}
	if r.State != was.State {
		r.lapsed = &was
	}
	r.Lease = nil
}
