package record

import (
	"cmp"
	"context"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/sandbox/model"
)

// Lapsed is what the store still has of a record to which Lapse was applied.
type Lapsed struct {
	State model.State
	Lease Lease
}

// Lapsed returns nil unless Lapse has changed the record's state.
func (r *Record) Lapsed() *Lapsed { return r.lapsed }

// Inherit drops the lease of a dead daemon whose VM runs on, so that the record can be claimed as it is.
func (r *Record) Inherit() { r.inherited, r.Lease = r.Lease, nil }

// OnWrite sets the function that is told of each successful write, with the record as other daemons
// saw it just before. That function must not wait. Call OnWrite before the first claim.
func (s *Store) OnWrite(tell func(before, after Record)) { s.onWrite = tell }

func (s *Store) tellOfWrite(before, after Record) {
	if s.onWrite == nil {
		return
	}
	if lease := cmp.Or(before.Lease, before.inherited); lease != nil && !time.Now().Before(lease.Expires) {
		before.Lease = lease
		before.Lapse()
	}
	s.onWrite(before, after)
}

// Expired returns the records whose state has changed because their lease has run out. It does not
// read those that were written lately, so a sandbox that runs costs no request.
func (s *Store) Expired(ctx context.Context) (expired []Record, _ error) {
	found, err := s.listExcept(ctx, func(o objstore.Info) bool { return time.Since(o.Modified) < s.daemon.Lease/2 })
	for _, l := range found {
		if lapsed := l.record.lapsed; lapsed != nil && !time.Now().Before(lapsed.Lease.Expires) {
			expired = append(expired, *l.record)
		}
	}
	return expired, err
}
