package record

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/objstore"
	"wsfs/sandbox/model"
)

// The index leads from IDs to names. It has an empty object ID.NAME for each sandbox that is Indexed,
// so one listing gives all of it. An entry may outlast its sandbox, but no ID is used twice.
const indexPrefix = "ids/"

// maxFound bounds the answers that NameOf remembers.
const maxFound = 1 << 16

// IsID reports whether NewID could have returned a text.
func IsID(text string) bool { return len(text) == 16 && strings.Trim(text, "0123456789abcdef") == "" }

func (s *Store) indexKey(id, name string) string { return s.store.Key(indexPrefix + id + "." + name) }

// AddToIndex stores a sandbox's entry. It must come before Indexed is set.
func (s *Store) AddToIndex(ctx context.Context, id, name string) error {
	if _, err := s.store.Objects().Put(ctx, s.indexKey(id, name), nil, objstore.Condition{}); err != nil {
		return fmt.Errorf("note the ID of sandbox %s: %w", name, err)
	}
	return nil
}

// DropFromIndex deletes a sandbox's entry.
func (s *Store) DropFromIndex(ctx context.Context, id, name string) error {
	return s.store.Objects().Delete(ctx, s.indexKey(id, name))
}

// Index returns the names in the index, by their IDs.
func (s *Store) Index(ctx context.Context) (map[string]string, error) { return s.listIndex(ctx, "") }

func (s *Store) listIndex(ctx context.Context, start string) (map[string]string, error) {
	prefix := s.store.Key(indexPrefix)
	objects, err := s.store.Objects().List(ctx, prefix+start)
	if err != nil {
		return nil, fmt.Errorf("list the IDs of sandboxes: %w", err)
	}
	names := map[string]string{}
	for _, object := range objects {
		if id, name, ok := strings.Cut(strings.TrimPrefix(object.Key, prefix), "."); ok && IsID(id) {
			names[id] = name
		}
	}
	return names, nil
}

// NoSuchID returns the error for an ID that no sandbox has.
func NoSuchID(id string) error {
	return errcode.Errorf(errcode.NotFound, "no sandbox has the ID %.100q", id)
}

// NameOf returns the name of the sandbox that has an ID, or had it. That takes no request if it was
// asked before, one if the sandbox is in the index, two if it is named by its ID, and otherwise a listing of the records.
func (s *Store) NameOf(ctx context.Context, id string) (string, error) {
	if !IsID(id) {
		return "", NoSuchID(id)
	} else if name, ok := s.found.Get(id); ok {
		return name, nil
	}
	names, err := s.listIndex(ctx, id+".")
	if err != nil {
		return "", err
	}
	name := names[id]
	if name == "" {
		if r, err := s.Read(ctx, id); err == nil && r.ID == id {
			name = id
		}
	}
	if name == "" {
		all, err := s.Records(ctx)
		if err != nil {
			return "", err
		}
		i := slices.IndexFunc(all, func(r Record) bool { return r.ID == id })
		if i < 0 {
			return "", NoSuchID(id)
		}
		name = all[i].Name
	}
	s.found.Add(id, name, 1)
	return name, nil
}

// maxRepeats bounds the sandboxes that one model.Spec.RepeatKey makes in turn.
const maxRepeats = 64

// NameForKey returns the ID and name of the sandbox that a key has made, or else of the one that it is
// to make. No ID is used twice, so a key has a series of them.
func (s *Store) NameForKey(ctx context.Context, key string) (string, error) {
	for i := range maxRepeats {
		sum := sha256.Sum256(fmt.Append(nil, i, " ", key))
		id := hex.EncodeToString(sum[:8])
		if r, err := s.Read(ctx, id); err != nil || !r.EverStored() || r.State != Removed && r.State != model.Removing {
			return id, err
		}
	}
	return "", errcode.Errorf(errcode.Invalid, "this idempotency key has made %d sandboxes; use a new one", maxRepeats)
}
