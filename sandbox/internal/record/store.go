package record

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/lru"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

// kind is what the records of a Store stand for.
type kind struct{ noun, keyPrefix, listCommand string }

var (
	sandboxes   = kind{"sandbox", "sandboxes/", "snapd list"}
	checkpoints = kind{"checkpoint", "checkpoints/", "snapd checkpoint list"}
)

// errUndecodable is for a record that the store has delivered, but that is damaged or newer.
var errUndecodable = errors.New("cannot decode the record")

// Daemon is what a lease says of the daemon that writes it.
type Daemon struct {
	ID    string // the same for every daemon on one state directory and host
	Host  string
	URL   string
	Lease time.Duration // how long its leases last
	Keys  Keys          // nil if it has none
}

// Store is one daemon's access to the records of a namespace. It is safe for concurrent use.
type Store struct {
	kind
	store  *volume.Store
	daemon Daemon
	listed *lru.Cache[string, listed] // by the record's key
	found  *lru.Cache[string, string] // names by ID

	onWrite func(before, after Record) // may be nil

	mu        sync.Mutex
	claims    map[string]string   // the token of each live claim, by the record's slot
	unwritten map[string][]Notice // those that an ended claim could not store, by the sandbox's ID
	answered  time.Time
}

// NewStore returns the records of the sandboxes in a store that has just answered.
func NewStore(store *volume.Store, daemon Daemon) *Store { return newStore(sandboxes, store, daemon) }

// NewCheckpointStore returns the records of the checkpoints.
func NewCheckpointStore(store *volume.Store, daemon Daemon) *Store {
	return newStore(checkpoints, store, daemon)
}

func newStore(of kind, store *volume.Store, daemon Daemon) *Store {
	return &Store{
		kind: of, store: store, daemon: daemon, listed: lru.New[string, listed](listMemory, nil), found: lru.New[string, string](maxFound, nil),
		claims: map[string]string{}, unwritten: map[string][]Notice{}, answered: time.Now(),
	}
}

// slotOf returns the last part of the key of a record. That is its name, except for a periodic
// checkpoint, which takes the place of an earlier one.
func (s *Store) slotOf(name string) string {
	if id := periodicID(name); id != "" && s.kind == checkpoints {
		return "_" + id
	}
	return name
}

func (s *Store) key(slot string) string { return s.store.Key(s.keyPrefix + slot) }

// Read returns a record exactly as it is stored. A name that was never used reads as a
// tombstone.
func (s *Store) Read(ctx context.Context, name string) (Record, error) {
	return s.named(ctx, name, s.readSlot)
}

// Current is Read, followed by Lapse if the daemon in the lease is gone.
func (s *Store) Current(ctx context.Context, name string) (Record, error) {
	return s.named(ctx, name, s.currentInSlot)
}

// named reads the slot of a name, which may have the record of another.
func (s *Store) named(ctx context.Context, name string, read func(context.Context, string) (Record, error)) (Record, error) {
	if err := volume.CheckName(s.noun, name); err != nil {
		return Record{}, err
	}
	slot := s.slotOf(name)
	r, err := read(ctx, slot)
	if err != nil || slot == name || r.Name == name {
		return r, err
	} else if r.State != Removed {
		r = Record{State: Removed} // with no ETag, so a claim on it fails
	}
	r.Name = name
	return r, nil
}

func (s *Store) readSlot(ctx context.Context, slot string) (Record, error) {
	data, info, err := s.store.Objects().Get(ctx, s.key(slot), objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return Record{Name: slot, State: Removed}, nil
	} else if err != nil {
		return Record{}, fmt.Errorf("read the record of %s %s: %w", s.noun, slot, err)
	}
	r := Record{etag: info.ETag}
	if err = Decode(data, Format, &r); err == nil && r.State == "" {
		err = errors.New("it has no state")
	}
	if err != nil {
		return Record{}, fmt.Errorf("%w of %s %s: %w", errUndecodable, s.noun, slot, err)
	}
	s.unsealEnv(&r)
	return r, nil
}

// Decode decodes any of the engine's JSON formats. It refuses a document whose member
// "format" is above newest.
func Decode(data []byte, newest int, into any) error {
	var head struct{ Format int }
	if err := json.Unmarshal(data, &head); err != nil {
		return err
	}
	if head.Format > newest {
		return errcode.Errorf(errcode.Incompatible, "it has format %d, and this snapd reads up to %d; upgrade snapd", head.Format, newest)
	}
	return json.Unmarshal(data, into)
}

func (s *Store) currentInSlot(ctx context.Context, slot string) (Record, error) {
	// A claim of ours that ends during the read must not look like one whose daemon died.
	claimBefore := s.claimOn(slot)
	r, err := s.readSlot(ctx, slot)
	if err != nil || r.Lease == nil {
		return r, err
	}
	if r.State == model.Running {
		r.RunHome = r.Lease.Home // older daemons do not write RunHome
	}
	live := time.Now().Before(r.Lease.Expires)
	if s.IsOurs(r) {
		// This daemon knows its own claims. Its claim on a lost sandbox is only for the
		// upload of the disks, which gives way to any change of state.
		live = r.State != model.Lost && (r.Writer == claimBefore || r.Writer == s.claimOn(slot))
	}
	if !live {
		r.Lapse()
	}
	return r, nil
}

// Existing is Current for a sandbox that must exist.
func (s *Store) Existing(ctx context.Context, name string) (Record, error) {
	r, err := s.Current(ctx, name)
	if err != nil || r.State != Removed {
		return r, err
	}
	return r, s.NotFound(r)
}

// NotFound returns the error for a tombstone.
func (s *Store) NotFound(r Record) error {
	if r.Reason == "" {
		return errcode.Errorf(errcode.NotFound, "there is no %s %s; `%s` shows those that exist", s.noun, r.Name, s.listCommand)
	}
	err := errcode.Errorf(errcode.NotFound, "%s %s was removed at %s, because %s", s.noun, r.Name, r.Changed.Format(time.RFC3339), r.Reason)
	return WithNotices(err, r.Unreported())
}

// IsOurs reports whether a record has a lease of this daemon's.
func (s *Store) IsOurs(r Record) bool { return r.Lease != nil && r.Lease.Home == s.daemon.ID }

// HeldElsewhere returns a *model.HeldElsewhereError if another daemon holds a current record.
func (s *Store) HeldElsewhere(r Record) error {
	l := r.Lease
	if l == nil || s.IsOurs(r) {
		return nil
	}
	return &model.HeldElsewhereError{
		Sandbox: r.Name, State: r.State, Host: l.Host, Daemon: l.Home, URL: l.URL,
		Near: l.Network != "" && l.Network == thisNetwork(), Expires: l.Expires,
	}
}

// Refuse returns the error for a call that a current record does not allow.
func (s *Store) Refuse(r Record) error {
	if s.IsOurs(r) {
		return errcode.Errorf(errcode.Busy, "sandbox %s is %s on host %q, and another call is changing it; try again", r.Name, r.State, r.Lease.Host)
	} else if err := s.HeldElsewhere(r); err != nil {
		return err
	}
	return &model.StateError{Sandbox: r.Name, State: r.State, Labels: r.Labels}
}

// LastAnswer returns when the store last took a record or listed the reminders.
func (s *Store) LastAnswer() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.answered
}

func (s *Store) noteAnswer() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.answered = time.Now()
}

func (s *Store) claimOn(slot string) (token string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.claims[slot]
}

// thisNetwork identifies the boot and the network namespace, within which a loopback
// address has one meaning. It is empty if they are not known.
var thisNetwork = sync.OnceValue(func() string {
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	space, spaceErr := os.Readlink("/proc/self/ns/net")
	if bootErr != nil || spaceErr != nil {
		return ""
	}
	return strings.TrimSpace(string(boot)) + " " + space
})
