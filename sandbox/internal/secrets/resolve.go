package secrets

import (
	"cmp"
	"context"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/policy"
)

const (
	// CacheTime is how long Recent may miss a change that another daemon has made.
	CacheTime = 2 * time.Second

	// cacheMemory bounds what Recent remembers. An entry costs entryCost and its encrypted value.
	cacheMemory, entryCost = 16 << 20, 16 << 10
)

// Secret is one of a sandbox's secrets, with its value.
type Secret struct {
	Name     string
	Variable string // empty if the secret is gone
	Value    string
	// Hosts, if it has any, are the only ones that may get the value. The guest must not.
	Hosts policy.SecretHosts
	// Err says why it cannot be used, and names it. It then has neither Value nor Hosts.
	Err error
}

// String keeps the value out of whatever prints a Secret by mistake.
func (s Secret) String() string { return s.Name }

// Resolve returns a sandbox's secrets as they are now, in the record's order. It fails only if the
// store does, and makes one request for each secret that is not the operator's.
func (s *Store) Resolve(ctx context.Context, r record.Record) ([]Secret, error) {
	return s.resolve(ctx, r, s.read)
}

// Recent is Resolve for frequent calls. It asks the store for a secret once in CacheTime.
func (s *Store) Recent(ctx context.Context, r record.Record) ([]Secret, error) {
	return s.resolve(ctx, r, s.readRecent)
}

// Variables returns those that a sandbox's secrets set.
func (s *Store) Variables(ctx context.Context, r record.Record) (variables []string, _ error) {
	all, err := s.Resolve(ctx, r)
	for _, secret := range all {
		variables = append(variables, secret.Variable)
	}
	return variables, err
}

// Granted returns those of a sandbox's secrets that should be the operator's. It makes no request.
func (s *Store) Granted(r record.Record) (all []Secret) {
	rules := s.policy()
	for _, name := range r.Secrets {
		if !isOwn(rules, r, name) {
			all = append(all, granted(rules, name))
		}
	}
	return all
}

// isOwn lets no secret of the namespace's stand in for one of the operator's, even after that is withdrawn.
func isOwn(rules *policy.Namespace, r record.Record, name string) bool {
	return slices.Contains(r.OwnSecrets, name) && rules.Secret(name) == nil
}

func granted(rules *policy.Namespace, name string) Secret {
	defined := rules.Secret(name)
	if defined == nil {
		return Secret{Name: name, Err: rules.NoSecret(name)}
	}
	secret := Secret{Name: name, Variable: cmp.Or(defined.As, name)}
	if value, err := defined.Read(); err != nil {
		secret.Err = errcode.Errorf(errcode.Unavailable, "secret %q: %v; tell the operator", name, err)
	} else {
		secret.Value, secret.Hosts = value, defined.Hosts
	}
	return secret
}

func (s *Store) resolve(ctx context.Context, r record.Record, read reader) (all []Secret, _ error) {
	if len(r.Secrets) == 0 {
		return nil, nil
	}
	rules := s.policy()
	names := slices.DeleteFunc(slices.Clone(r.Secrets), func(name string) bool { return !isOwn(rules, r, name) })
	own, err := readEach(ctx, names, read)
	if err != nil {
		return nil, err
	}
	for _, name := range r.Secrets {
		if i := slices.Index(names, name); i >= 0 {
			all = append(all, s.own(own[i]))
		} else {
			all = append(all, granted(rules, name))
		}
	}
	for i, secret := range all {
		rival := slices.IndexFunc(all, func(other Secret) bool { return other.Variable == secret.Variable && other.Name != secret.Name })
		if rival >= 0 && secret.Err == nil && slices.Contains(names, secret.Name) {
			all[i] = Secret{Name: secret.Name, Variable: secret.Variable, Err: errcode.Errorf(errcode.Invalid,
				"the secrets %s and %s both set %s; leave one out, or set %[1]s again with another --as", secret.Name, all[rival].Name, secret.Variable)}
		}
	}
	return all, nil
}

func (s *Store) own(o stored) Secret {
	secret := Secret{Name: o.name, Variable: o.Variable}
	if o.etag == "" {
		secret.Err = errcode.Errorf(errcode.Forbidden, "the secret %s was removed; `snapd secret set` makes it again, or `snapd update` drops it", o.name)
		return secret
	}
	value, err := s.open(o)
	var hosts policy.SecretHosts
	if err == nil {
		hosts, err = policy.ParseSecretHosts(o.Hosts)
	}
	if err != nil {
		secret.Err = errcode.Errorf(errcode.Of(err), "cannot read the secret %s: %v; `snapd secret set` replaces it", o.name, err)
		return secret
	}
	secret.Value, secret.Hosts = string(value), hosts
	return secret
}

// Choose sets the OwnSecrets of a record whose Secrets a caller has chosen, and checks that jobs can
// get them. from is the same sandbox before the change, or what it is a copy of, or else zero.
// The namespace's own secrets that from has too are not checked, so that a lost key strands nothing.
// A withdrawn secret of the operator's stays the operator's, unless from is a checkpoint.
func (s *Store) Choose(ctx context.Context, r *record.Record, from record.Record) error {
	rules := s.policy()
	r.OwnSecrets = nil
	var added []string
	for _, name := range r.Secrets {
		wasGranted := from.Checkpoint.Kind == "" && slices.Contains(from.Secrets, name) && !slices.Contains(from.OwnSecrets, name)
		if wasGranted || rules.Secret(name) != nil || slices.Contains(r.OwnSecrets, name) {
			continue
		}
		if r.OwnSecrets = append(r.OwnSecrets, name); !slices.Contains(from.OwnSecrets, name) {
			added = append(added, name)
		}
	}
	if len(added) == 0 {
		return nil
	}
	all, err := s.Resolve(ctx, *r)
	for _, secret := range all {
		if secret.Err == nil || !slices.Contains(added, secret.Name) {
			continue
		} else if errcode.Of(secret.Err) == errcode.Forbidden {
			return rules.NoSecret(secret.Name)
		}
		return secret.Err
	}
	return err
}

// cached is the result of a read that began at a time. The value stays encrypted.
type cached struct {
	stored
	at time.Time
}

func (s *Store) readRecent(ctx context.Context, name string) (stored, error) {
	unlock, err := s.names.Lock(ctx, name)
	if err != nil {
		return stored{}, err
	}
	defer unlock()
	if c, ok := s.recent.Get(name); ok && time.Since(c.at) < CacheTime {
		return c.stored, nil
	}
	began := time.Now()
	o, err := s.read(ctx, name)
	if err == nil {
		o.Labels = nil
		s.recent.Add(name, cached{o, began}, entryCost+int64(len(o.Sealed)))
	}
	return o, err
}

// forget comes after a change. It waits for a read that is under way, which may have the old version.
func (s *Store) forget(ctx context.Context, name string) {
	if unlock, err := s.names.Lock(ctx, name); err == nil {
		defer unlock()
	}
	s.recent.Remove(name)
}
