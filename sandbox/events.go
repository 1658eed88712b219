package sandbox

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"sync"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/sandbox/internal/events"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/workspaces"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

// unsentFile, in the state directory, is events.Config.Unsent.
const unsentFile = "unsent-events"

// ownEventsWait is how long a reader waits for the store to take the events that this daemon has queued.
const ownEventsWait = 3 * time.Second

// reporter turns what happens on this daemon into events. Only findLapses waits for the store.
type reporter struct {
	*events.Log
	parts *parts

	mu     sync.Mutex
	looked time.Time // when findLapses last began
}

// newReporter must be called before the first claim.
func newReporter(p *parts) *reporter {
	cfg := events.Config{Store: p.store, Host: p.opts.HostName, Life: p.gc.unusedLife, Unsent: filepath.Join(p.dir.Path, unsentFile)}
	rp := &reporter{Log: events.Open(cfg), parts: p}
	p.records.OnWrite(rp.sandboxWritten)
	p.checkpoints.stored.OnWrite(rp.checkpointWritten)
	return rp
}

// report adds an event about a sandbox.
func (rp *reporter) report(r record.Record, e model.SandboxEvent) {
	e.Sandbox, e.SandboxID = r.Name, r.ID
	rp.Add(e)
}

func (rp *reporter) sandboxWritten(before, after record.Record) {
	if before.Lapsed() != nil {
		rp.lapse(before)
	}
	if before.State == after.State {
		return
	}
	after.ID = cmp.Or(after.ID, before.ID) // a tombstone has none
	rp.report(after, model.SandboxEvent{Type: model.EventState, State: after.State, Previous: before.State, Reason: after.Reason})
	if after.Lease == nil {
		rp.Hurry()
	}
}

func (rp *reporter) checkpointWritten(before, after record.Record) {
	if of := after.Checkpoint; after.IsWhole() && !before.IsWhole() {
		rp.Add(model.SandboxEvent{Type: model.EventCheckpoint, Sandbox: of.Sandbox, SandboxID: of.SandboxID, Target: after.Name})
	}
}

// lapse reports the change of state that nobody writes. Whoever next writes the record finds it, and so does
// any daemon whose events are being read.
func (rp *reporter) lapse(r record.Record) {
	was, at := r.Lapsed(), time.Now()
	if was.Lease.Expires.Before(at) {
		at = was.Lease.Expires
	}
	rp.AddLapse(model.SandboxEvent{
		Time: at, Type: model.EventState, Sandbox: r.Name, SandboxID: r.ID, Host: was.Lease.Host,
		State: r.State, Previous: was.State, Reason: r.Reason,
	}, r.Seq)
}

// findLapses reports the leases that have run out, unless it has looked less than maxAge ago.
func (rp *reporter) findLapses(ctx context.Context, maxAge time.Duration) error {
	rp.mu.Lock()
	due := time.Since(rp.looked) >= maxAge
	if due {
		rp.looked = time.Now()
	}
	rp.mu.Unlock()
	if !due {
		return nil
	}
	expired, err := rp.parts.records.Expired(ctx)
	for _, r := range expired {
		rp.lapse(r)
	}
	return err
}

// denial reports an entry for the audit log, if it is of a denial. The sandbox's ID may be unknown.
func (rp *reporter) denial(e audit.Entry, sandboxID string) {
	rp.denialWith(e, sandboxID, policy.Remedy{})
}

// denialWith is denial for a guest's connection or look-up, with what would allow that.
func (rp *reporter) denialWith(e audit.Entry, sandboxID string, remedy policy.Remedy) {
	if e.Outcome == audit.Denied {
		// Each kind of attempt has a bound of its own, so that no flood hides another.
		rp.AddDenial(sandboxID+" "+e.Actor+" "+e.Action, model.SandboxEvent{
			Type: model.EventDenied, Sandbox: e.Sandbox, SandboxID: sandboxID,
			Actor: e.Actor, Action: e.Action, Target: cmp.Or(e.Target, e.Workspace), Reason: e.Reason,
			AllowEgress: remedy.Egress, AllowSetting: remedy.Setting,
		})
	}
}

// changed reports a snapshot, restore or merge, unless that has failed with err.
func (rp *reporter) changed(r record.Record, kind model.EventType, target string, err error) {
	if err == nil || errors.Is(err, volume.ErrWriteLost) { // with which the call has done its work
		rp.report(r, model.SandboxEvent{Type: kind, Target: target})
	}
}

// commandEvents has the events for what `wsfs` commands do to the workspace of a running sandbox.
var commandEvents = map[control.Op]model.EventType{
	control.OpSnapshot: model.EventSnapshot, control.OpMerge: model.EventMerge,
	control.OpRestore: model.EventRestore, control.OpRestorePaths: model.EventRestore,
}

// commandRan audits and reports such a command.
func (rp *reporter) commandRan(r record.Record, op control.Op, target string, err error) {
	e := r.AuditEntry(rp.parts.policy.Name(), "wsfs", string(op), err)
	e.Workspace, e.Target = r.WorkspaceName(), target
	rp.parts.opts.Audit.Record(e)
	if kind, found := commandEvents[op]; found {
		rp.changed(r, kind, target, err)
	}
}

// jobEnded audits and reports each job once it has ended, whether or not anybody waits for it.
func (rp *reporter) jobEnded(r record.Record, jobs ...joblist.Entry) {
	for _, job := range jobs {
		e := r.AuditEntry(rp.parts.policy.Name(), "daemon", "job-end", nil)
		e.Job, e.ExitCode = job.ID, &job.ExitCode
		switch {
		case job.Interrupted:
			e.Outcome, e.Reason = audit.Failed, "it ended with its VM"
		case job.TimedOut:
			e.Reason = "it timed out"
		}
		rp.parts.opts.Audit.Record(e)
		rp.report(r, model.SandboxEvent{Type: model.EventJobEnd, Job: job.ID, ExitCode: e.ExitCode, Reason: e.Reason})
	}
}

// auditPause records each restore, hydrate, import and merge of a pause that is ending, since no daemon
// hears of one by `wsfs`. It must come before the pause's snapshot is removed.
func (rp *reporter) auditPause(r record.Record, snapshots func() ([]volume.Snapshot, error)) {
	if rp.parts.opts.Audit == nil || !r.HasWorkspace() {
		return
	}
	all, err := snapshots()
	if err != nil {
		rp.parts.log.Warn("the audit log may lack changes to the workspace of a paused sandbox", "sandbox", r.Name, "error", err)
	}
	for _, kept := range workspaces.ReplacedSincePause(r, all) {
		e := r.AuditEntry(rp.parts.policy.Name(), "daemon", "changed-while-paused", nil)
		e.Workspace, e.Target = r.WorkspaceName(), kept.Name
		rp.parts.opts.Audit.Record(e)
	}
}

// ReportChange makes an event of a snapshot, restore or merge that went by a workspace's name, if it has
// not failed with err, and a sandbox here writes to that workspace. History reports its own.
func (m *Manager) ReportChange(workspace string, kind model.EventType, target string, err error) {
	for _, v := range m.registry.all() {
		if r := v.claim.Record(); r.WorkspaceName() == workspace && !r.ReadOnly {
			m.events.changed(r, kind, target, err)
		}
	}
}

// ReportDenial makes an event of a call that a server on top of the engine has denied. It ignores an
// entry with another outcome.
func (m *Manager) ReportDenial(e audit.Entry) { m.events.denial(e, "") }

// Events emits what has happened to the namespace's sandboxes, on any daemon, and then a
// model.EventPosition. Another daemon's events arrive within a second or two. They are kept for 24
// periods of garbage collection, which is a day by default. Nothing waits for emit.
func (m *Manager) Events(ctx context.Context, opts model.EventOptions, emit func(model.SandboxEvent) error) error {
	if opts.Sandbox != "" {
		if err := volume.CheckName("sandbox", opts.Sandbox); err != nil {
			return err
		}
	}
	return m.stream(ctx, func(ctx context.Context) error {
		if err := m.events.findLapses(ctx, 0); err != nil {
			return err
		}
		// What cannot be stored now follows later, and must not hide the rest.
		limited, cancel := context.WithTimeout(ctx, ownEventsWait)
		_ = m.events.Flush(limited)
		cancel()
		look := func() { _ = m.events.findLapses(ctx, m.opts.Lease/3) } // the next look makes up for a failure
		known := opts.Sandbox == "" || opts.Follow || opts.Cursor != ""
		return m.events.Read(ctx, opts, look, func(e model.SandboxEvent) error {
			if known = known || e.Sandbox != ""; !known && e.Type == model.EventPosition {
				// A name with neither events nor a record is most likely mistyped.
				if _, err := m.records.Existing(ctx, opts.Sandbox); err != nil {
					return err
				}
			}
			if ctx.Err() != nil {
				return ctx.Err()
			}
			return emit(e)
		})
	})
}
