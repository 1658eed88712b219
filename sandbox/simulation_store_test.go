package sandbox

import (
	"bytes"
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// This file checks the rules of leases and the table of states, on every write that the store takes.

const (
	simPrefix      = "ns/" + volume.DefaultNamespace + "/"
	simRecords     = simPrefix + "sandboxes/"
	simCheckpoints = simPrefix + "checkpoints/"
	simHeads       = simPrefix + "heads/"
)

// simPut is one call of Put.
type simPut struct {
	by        *simDaemon
	sent      time.Time
	key       string
	data      []byte
	condition objstore.Condition
	etag      string // set when it takes effect; guarded by simulation.mu
}

// simLeased is what the simulation knows of a record or a head.
type simLeased struct {
	last    *simPut
	writer  string    // the token of the claim, or the epoch of the head
	expires time.Time // zero if there is no lease
	purpose string    // of the last lease on a head
	earlier []string  // the writers before that one

	// These are for a record. Its writer goes on from the last write that it saw succeed, so
	// states has the state of that write and of each since.
	record record.Record
	states []model.State
}

func (s *simulation) applyPut(p *simPut) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	etag, err := s.objects.Put(context.Background(), p.key, p.data, p.condition)
	if err != nil {
		return err
	}
	p.etag = etag
	if strings.HasPrefix(p.key, simRecords) || strings.HasPrefix(p.key, simCheckpoints) {
		s.checkRecordWrite(p)
	} else if strings.HasPrefix(p.key, simHeads) {
		s.checkHeadWrite(p)
	}
	return nil
}

// acknowledge notes that a writer has seen its write succeed, and returns the ETag.
func (s *simulation) acknowledge(p *simPut) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if o := s.leased[p.key]; o != nil && o.last == p {
		o.states = append(o.states[:0], o.record.State)
	}
	return p.etag
}

// object needs s.mu, as does all below.
func (s *simulation) object(key string) *simLeased {
	if s.leased[key] == nil {
		s.leased[key] = &simLeased{record: record.Record{State: record.Removed}}
	}
	return s.leased[key]
}

// checkWriter checks who has made a write. A daemon may replace a live lease that is from its
// own host, where it knows that the holder has ended.
func (s *simulation) checkWriter(o *simLeased, p *simPut, writer string, expires time.Time, mayTakeOver bool) {
	name := strings.TrimPrefix(p.key, simPrefix)
	if o.last != nil && writer != o.writer {
		if slices.Contains(o.earlier, writer) {
			s.failf(brokeOverwrite, "%s has written %s over its successor %s", p.by, name, o.last.by)
		}
		if left := time.Until(o.expires); left > 0 && o.last.by.host != p.by.host && !mayTakeOver {
			s.failf(brokeLease, "%s has taken %s from %s, whose lease had %v left", p.by, name, o.last.by, left)
		}
		o.earlier = append(o.earlier, o.writer)
	}
	o.last, o.writer, o.expires = p, writer, expires
}

func (s *simulation) checkRecordWrite(p *simPut) {
	var r record.Record
	if err := json.Unmarshal(p.data, &r); err != nil {
		s.failf(brokeStates, "%s has written a damaged record: %v", p.by, err)
	}
	o := s.object(p.key)
	before, lapsed := o.record, o.record
	var expires time.Time
	if r.Lease != nil {
		expires = r.Lease.Expires
	}
	if r.Writer != before.Writer || r.State != before.State || r.Run != before.Run || r.Lease == nil {
		s.tracef("%s: record %s is %s, run %q, claimed %t", p.by, r.Name, r.State, r.Run, r.Lease != nil)
	}

	if r.Writer != before.Writer {
		if before.Lease != nil {
			lapsed.Lapse()
			s.noteClaimAfterLapse(o.last.by, p.by)
		}
		o.states = []model.State{before.State, lapsed.State}
	}
	if !slices.ContainsFunc(o.states, func(from model.State) bool { return record.MayFollow(from, r.State) }) {
		s.failf(brokeStates, "%s has taken %s from one of %v to %s", p.by, r.Name, o.states, r.State)
	}
	s.checkWriter(o, p, r.Writer, expires, false)
	o.record, o.states = r, append(o.states, r.State)
	if strings.HasPrefix(p.key, simCheckpoints) {
		s.followCheckpoint(p.by, before, r)
	} else {
		s.follow(p.by, before, r)
	}
}

func (s *simulation) noteClaimAfterLapse(holder, successor *simDaemon) {
	if holder.host != successor.host && holder.crashed() {
		s.reach(reachedTakenFromDead)
	} else if holder.host != successor.host {
		s.reach(reachedTakenFromLiving)
	}
}

func (s *simulation) checkHeadWrite(p *simPut) {
	var head struct {
		State volume.State
		Epoch string
		Lease *struct {
			Expires time.Time
			Holder  volume.Holder
		}
	}
	line, _, _ := bytes.Cut(p.data, []byte("\n"))
	if err := json.Unmarshal(line, &head); err != nil {
		s.failf(brokeOverwrite, "%s has written a damaged head: %v", p.by, err)
	}
	o, name := s.object(p.key), strings.TrimPrefix(p.key, simHeads)
	var expires time.Time
	if head.Lease != nil {
		expires, o.purpose = head.Lease.Expires, head.Lease.Holder.Purpose
	}
	if head.Epoch != o.writer || head.Lease == nil {
		s.tracef("%s: workspace %s is %s, leased %t", p.by, name, head.State, head.Lease != nil)
	}
	s.checkWriter(o, p, head.Epoch, expires, s.mayTakeOver(p.by, name))
}

// mayTakeOver reports whether a workspace is one that the engine takes from its holder on
// purpose. A VM workspace is protected by the sandbox's claim, which its writer checks once it
// has taken over. A private workspace is taken to be deleted.
func (s *simulation) mayTakeOver(by *simDaemon, workspace string) bool {
	if _, isVM := record.IDOfVMWorkspace(workspace); isVM {
		return true
	}
	id, isPrivate := strings.CutPrefix(workspace, volume.InternalName("private", ""))
	if c := s.checkpointWith(id); c != nil {
		return c.erased || c.record.State == model.Removing
	}
	h := s.histories[id]
	return isPrivate && h != nil && (h.removed() || h.holder == by && h.record.NeverRan())
}
