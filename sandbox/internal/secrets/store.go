// Package secrets keeps a namespace's own secrets in the store, encrypted under keys that only the
// daemons have, and resolves a sandbox's secrets, the operator's included, to their values.
package secrets

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/internal/base/lru"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

// Format is the newest version of a stored secret.
const Format = 2

const (
	// MaxSecrets bounds a namespace's own. Daemons that add one at the same moment may each add the last.
	MaxSecrets = 1000

	maxLabels = 8 << 10 // bytes, of one secret
	maxTries  = 16      // of a write that others keep overtaking

	folder = "secrets/"
)

// stored is a secret as the store has it. Its JSON is a stored format.
type stored struct {
	Format   int               `json:"format"`
	ID       string            `json:"id"`
	Version  int64             `json:"version"`
	Created  time.Time         `json:"created"`
	Updated  time.Time         `json:"updated"`
	Variable string            `json:"variable"`
	Hosts    []string          `json:"hosts,omitempty"`
	Labels   map[string]string `json:"labels,omitempty"`
	Sealed   []byte            `json:"sealed"`

	name    string
	etag    string // empty if there is no such secret
	damaged error  // why the object cannot be decoded
}

// purpose is what the value is bound to. Whoever changes any of it in the store makes the value unreadable.
func (o stored) purpose() []string { return append([]string{"secret", o.name, o.Variable}, o.Hosts...) }

// Store is one daemon's access to the secrets of a namespace. It is safe for concurrent use.
type Store struct {
	Keys *Keys

	volumes *volume.Store
	policy  func() *policy.Namespace

	adding keylock.Mutex // held from the count to the write of a new secret
	names  keylock.Locks // a secret's is held while its entry in recent is filled or dropped
	recent *lru.Cache[string, cached]
}

// New returns the secrets of a store's namespace. rules returns the policy in force. The keys that
// it names come before moreKeys.
func New(volumes *volume.Store, rules func() *policy.Namespace, moreKeys []string) *Store {
	cfg := volumes.Config()
	given := func() []string { return slices.Concat(rules().SecretKeys(), moreKeys) }
	return &Store{
		Keys:    &Keys{Namespace: cfg.Namespace, StateDir: cfg.StateDir, Log: volumes.Log(), Given: given},
		volumes: volumes, policy: rules, recent: lru.New[string, cached](cacheMemory, nil),
	}
}

// CheckName does not quote a bad name, which may be a value in the wrong place.
func CheckName(name string) error {
	if volume.CheckName("secret", name) != nil {
		return errcode.New(errcode.Invalid, "a secret's name has 1 to 100 letters, digits, '.', '_' and '-', with a letter or digit first")
	}
	return nil
}

func (s *Store) key(name string) string { return s.volumes.Key(folder + name) }

// read fails only if the store does.
func (s *Store) read(ctx context.Context, name string) (stored, error) {
	o := stored{name: name}
	if CheckName(name) != nil {
		return o, nil
	}
	data, info, err := s.volumes.Objects().Get(ctx, s.key(name), objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return o, nil
	} else if err != nil {
		return o, fmt.Errorf("read the secret %s: %w", name, err)
	}
	if err := record.Decode(data, Format, &o); errcode.Of(err) == errcode.Incompatible {
		o = stored{name: name, damaged: err}
	} else if err != nil {
		o = stored{name: name, damaged: errAltered}
	}
	o.etag = info.ETag
	return o, nil
}

// write returns objstore.ErrConflict if the secret has changed since it was read.
func (s *Store) write(ctx context.Context, o stored) error {
	defer s.forget(ctx, o.name)
	data, err := json.Marshal(o)
	if err == nil {
		_, err = s.volumes.Objects().Put(ctx, s.key(o.name), data, objstore.Condition{ETag: o.etag, Absent: o.etag == ""})
	}
	if errors.Is(err, objstore.ErrConflict) {
		// The other writer may be this call, in a PUT whose reply was lost.
		if found, readErr := s.read(ctx, o.name); readErr != nil || bytes.Equal(found.Sealed, o.Sealed) {
			return readErr
		}
	}
	if err != nil {
		return fmt.Errorf("write the secret %s: %w", o.name, err)
	}
	return nil
}

func (s *Store) open(o stored) ([]byte, error) {
	if o.damaged != nil {
		return nil, o.damaged
	}
	return s.Keys.Open(o.Sealed, o.purpose()...)
}

func notFound(name string) error {
	return errcode.Errorf(errcode.NotFound, "there is no secret %s; `snapd secret list` shows those that exist", name)
}

func operatorsError(name string) error {
	return errcode.Errorf(errcode.Forbidden, "the secret %s is the operator's, and only the config file changes it", name)
}

// Set makes a secret or changes it, and returns once that is in the store.
func (s *Store) Set(ctx context.Context, spec model.SecretSpec) (_ model.Secret, err error) {
	if err := s.checkSpec(spec); err != nil {
		return model.Secret{}, err
	}
	for range maxTries {
		var o stored
		if o, err = s.trySet(ctx, spec); err == nil {
			return s.describe(o), nil
		} else if !errors.Is(err, objstore.ErrConflict) {
			break
		}
	}
	return model.Secret{}, err
}

func (s *Store) checkSpec(spec model.SecretSpec) error {
	size := 0
	for name, value := range spec.Labels {
		size += len(name) + len(value)
	}
	_, unnamed := spec.Labels[""]
	switch err := CheckName(spec.Name); {
	case err != nil:
		return err
	case s.policy().Secret(spec.Name) != nil:
		return operatorsError(spec.Name)
	case spec.IfAbsent && spec.IfExists:
		return errcode.New(errcode.Invalid, "a secret cannot be both absent and present; give one of the two conditions")
	case unnamed || size > maxLabels:
		return errcode.Errorf(errcode.Invalid, "a secret's labels need names, and may have %d bytes together", maxLabels)
	}
	return nil
}

func (s *Store) trySet(ctx context.Context, spec model.SecretSpec) (stored, error) {
	o, err := s.read(ctx, spec.Name)
	switch {
	case err != nil:
		return o, err
	case o.etag == "" && spec.IfExists:
		return o, notFound(spec.Name)
	case o.etag != "" && spec.IfAbsent:
		return o, errcode.Errorf(errcode.Exists, "the secret %s exists", spec.Name)
	case o.damaged != nil:
		return o, errcode.Errorf(errcode.Of(o.damaged), "cannot change the secret %s: %v; `snapd secret rm` makes way for a new one", o.name, o.damaged)
	case o.etag == "":
		if err := s.adding.LockContext(ctx); err != nil {
			return o, err
		}
		defer s.adding.Unlock()
		if all, err := s.storedNames(ctx); err != nil {
			return o, err
		} else if len(all) >= MaxSecrets && !slices.Contains(all, spec.Name) {
			return o, errcode.Errorf(errcode.Limit, "this namespace has its %d secrets, so remove one", MaxSecrets)
		}
	}
	if o, err = s.changed(o, spec); err != nil {
		return o, err
	}
	return o, s.write(ctx, o)
}

// changed returns the next version of a secret.
func (s *Store) changed(o stored, spec model.SecretSpec) (stored, error) {
	invalid := func(why any) error { return errcode.Errorf(errcode.Invalid, "secret %s: %v", o.name, why) }
	if o.etag != "" && spec.Hosts == nil {
		// The new value must not go to hosts, or to a guest, that a writer of the bucket has chosen.
		if _, err := s.open(o); err != nil && (len(o.Hosts) > 0 || errors.Is(err, errAltered)) {
			return o, invalid(fmt.Sprintf("%v, so its hosts cannot be trusted; give them again with --host, or give --no-hosts", err))
		}
		spec.Hosts = o.Hosts
	}
	hosts, err := policy.ParseSecretHosts(spec.Hosts)
	if err == nil {
		err = policy.CheckSecretValue(spec.Value, hosts)
	}
	if err != nil {
		return o, invalid(err)
	} else if err := s.policy().MayBindSecretTo(hosts); err != nil {
		return o, err
	}
	if o.Variable = cmp.Or(spec.Variable, o.Variable, o.name); !policy.IsVariable(o.Variable) {
		return o, invalid("give --as the name of a variable, of letters, digits and '_'")
	}
	if spec.Labels != nil {
		o.Labels = spec.Labels
	}
	o.Format, o.Version, o.Updated, o.Hosts = Format, o.Version+1, time.Now().UTC(), hosts.Strings()
	if o.etag == "" {
		o.ID, o.Created = record.NewID(), o.Updated
	}
	o.Sealed, err = s.Keys.Seal([]byte(spec.Value), o.purpose()...)
	return o, err
}

// Remove deletes one of the namespace's own secrets. It needs no key.
func (s *Store) Remove(ctx context.Context, name string) error {
	o, err := s.read(ctx, name)
	switch {
	case err != nil:
		return err
	case o.etag == "" && s.policy().Secret(name) != nil:
		return operatorsError(name)
	case o.etag == "":
		return cmp.Or(CheckName(name), notFound(name))
	}
	defer s.forget(ctx, name)
	if err := s.volumes.Objects().Delete(ctx, s.key(name)); err != nil {
		return fmt.Errorf("remove the secret %s: %w", name, err)
	}
	return nil
}

// Get describes the secret that a sandbox would get by that name.
func (s *Store) Get(ctx context.Context, name string) (model.Secret, error) {
	if granted := s.policy().Secret(name); granted != nil {
		return describeGranted(name, granted), nil
	}
	o, err := s.read(ctx, name)
	if err != nil || o.etag == "" {
		return model.Secret{}, cmp.Or(err, CheckName(name), notFound(name))
	}
	return s.describe(o), nil
}

// List describes the namespace's own secrets and those that the operator grants it, in the order of their names.
func (s *Store) List(ctx context.Context) ([]model.Secret, error) {
	own, err := s.readAll(ctx)
	if err != nil {
		return nil, err
	}
	list, rules := []model.Secret{}, s.policy()
	for _, name := range rules.SecretNames() {
		list = append(list, describeGranted(name, rules.Secret(name)))
	}
	for _, o := range own {
		list = append(list, s.describe(o))
	}
	slices.SortStableFunc(list, func(a, b model.Secret) int { return strings.Compare(a.Name, b.Name) })
	return list, nil
}

func (s *Store) storedNames(ctx context.Context) (names []string, _ error) {
	objects, err := s.volumes.Objects().List(ctx, s.key(""))
	if err != nil {
		return nil, fmt.Errorf("list the secrets: %w", err)
	}
	for _, object := range objects {
		names = append(names, strings.TrimPrefix(object.Key, s.key("")))
	}
	return names, nil
}

func (s *Store) readAll(ctx context.Context) ([]stored, error) {
	names, err := s.storedNames(ctx)
	if err != nil {
		return nil, err
	}
	all, err := readEach(ctx, names, s.read)
	return slices.DeleteFunc(all, func(o stored) bool { return o.etag == "" }), err
}

type reader func(ctx context.Context, name string) (stored, error)

func readEach(ctx context.Context, names []string, read reader) ([]stored, error) {
	all := make([]stored, len(names))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(record.Readers)
	for i, name := range names {
		group.Go(func() (err error) {
			all[i], err = read(ctx, name)
			return err
		})
	}
	err := group.Wait()
	return all, err
}

func (s *Store) describe(o stored) model.Secret {
	d := model.Secret{
		Name: o.name, Variable: o.Variable, Hosts: o.Hosts,
		ID: o.ID, Version: o.Version, Created: o.Created, Updated: o.Updated, Labels: o.Labels, KeyID: KeyID(o.Sealed),
	}
	if s.policy().Secret(o.name) != nil {
		d.Problem = "sandboxes get the operator's secret of this name instead"
	} else if _, err := s.open(o); err != nil {
		d.Problem = err.Error()
	}
	return d
}

func describeGranted(name string, granted *policy.Secret) model.Secret {
	d := model.Secret{Name: name, Variable: cmp.Or(granted.As, name), Hosts: granted.Hosts.Strings(), Operator: true}
	if _, err := granted.Read(); err != nil {
		d.Problem = err.Error()
	}
	return d
}

// Reseal encrypts the secrets that are under another of this daemon's keys under its first
// configured one. With only one key it makes no request.
func (s *Store) Reseal(ctx context.Context) error {
	first, hasOthers := s.Keys.firstID()
	if !hasOthers {
		return nil
	}
	all, err := s.readAll(ctx)
	if err != nil {
		return err
	}
	for _, o := range all {
		value, err := s.open(o)
		if err != nil || KeyID(o.Sealed) == first {
			continue
		}
		if o.Sealed, err = s.Keys.Seal(value, o.purpose()...); err == nil {
			err = s.write(ctx, o)
		}
		if err != nil && !errors.Is(err, objstore.ErrConflict) {
			return err
		}
	}
	return nil
}
