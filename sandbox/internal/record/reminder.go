package record

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"wsfs/internal/storage/objstore"
)

const reminderPrefix = "due/"

// Reminder tells the daemons when to look at a paused sandbox that expires or is moving.
// One that recovers has a reminder for all its life, which is due from its creation on.
// It is an empty object named SECOND.NAME, so one short listing finds all that are due.
// The record alone decides what then happens.
type Reminder struct {
	Sandbox string
	Due     time.Time
	key     string
}

func (s *Store) reminderKey(name string, due time.Time) string {
	return s.store.Key(fmt.Sprintf("%s%d.%s", reminderPrefix, due.Unix(), name))
}

// Remind stores a reminder.
func (s *Store) Remind(ctx context.Context, name string, due time.Time) error {
	_, err := s.store.Objects().Put(ctx, s.reminderKey(name, due), nil, objstore.Condition{})
	return err
}

// RemindOfExpiry stores the reminder for a sandbox that is paused at the given time, if
// it expires. It must come before the sandbox is recorded as paused.
func (s *Store) RemindOfExpiry(ctx context.Context, r Record, paused time.Time) error {
	if r.ExpirePaused == 0 {
		return nil
	}
	if err := s.Remind(ctx, r.Name, paused.Add(r.ExpirePaused.Duration())); err != nil {
		return fmt.Errorf("note when it expires: %w", err)
	}
	return nil
}

// RemindToWatch stores the reminder by which daemons notice the death of a sandbox's host, if it
// is to recover from that. It must come before the sandbox is recorded as running.
func (s *Store) RemindToWatch(ctx context.Context, r Record) error {
	if !r.Recover {
		return nil
	}
	if err := s.Remind(ctx, r.Name, r.Created); err != nil {
		return fmt.Errorf("ask the other daemons to watch it: %w", err)
	}
	return nil
}

// Watches reports whether this is the reminder that RemindToWatch stores for a sandbox.
func (reminder Reminder) Watches(r Record) bool {
	return r.Recover && reminder.Due.Unix() == r.Created.Unix()
}

// DueReminders lists the reminders whose time has come.
func (s *Store) DueReminders(ctx context.Context) ([]Reminder, error) {
	now := time.Now()
	all, err := s.Reminders(objstore.Before(ctx, s.reminderKey("", now.Add(time.Second))))
	return slices.DeleteFunc(all, func(r Reminder) bool { return r.Due.After(now) }), err
}

// Reminders lists them all.
func (s *Store) Reminders(ctx context.Context) (all []Reminder, _ error) {
	prefix := s.store.Key(reminderPrefix)
	objects, err := s.store.Objects().List(ctx, prefix)
	if err != nil {
		return nil, err
	}
	s.noteAnswer()
	for _, object := range objects {
		digits, name, _ := strings.Cut(strings.TrimPrefix(object.Key, prefix), ".")
		second, _ := strconv.ParseInt(digits, 10, 64) // a key that is no reminder is due at once, and is dropped
		all = append(all, Reminder{Sandbox: name, Due: time.Unix(second, 0), key: object.Key})
	}
	return all, nil
}

// DropReminder deletes a reminder.
func (s *Store) DropReminder(ctx context.Context, r Reminder) error {
	return s.store.Objects().Delete(ctx, r.key)
}

// Expiry returns when the sandbox expires, if it has been paused since it entered its state.
func (r *Record) Expiry() time.Time { return r.Changed.Add(r.ExpirePaused.Duration()) }

// Expired reports whether that time has come.
func (r *Record) Expired() bool { return r.ExpirePaused > 0 && !time.Now().Before(r.Expiry()) }
