package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/inject"
	"wsfs/sandbox/internal/joblist"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/secrets"
)

// authorityPurpose is what a sealed authority is bound to.
const authorityPurpose = "authority"

// boundSecrets lets a VM use the secrets that are bound to hosts, and sets the headers of its rules.
//
// Their authority is made for the first job that gets a placeholder, or starts under a rule. Until the record
// has one, no connection waits for the secrets to be read, and only those to the hosts of rules are intercepted.
type boundSecrets struct {
	vm       *vm
	proxy    *inject.Proxy
	renewing *semaphore.Weighted // held from reading the record's authority until a new one is stored
}

func newBoundSecrets(v *vm) *boundSecrets {
	b := &boundSecrets{vm: v, renewing: semaphore.NewWeighted(1)}
	b.proxy = inject.New(inject.Config{
		Secrets: func(ctx context.Context) ([]secrets.Secret, error) {
			if r := v.claim.Record(); r.Authority != nil {
				return v.secrets.Recent(ctx, r)
			}
			return nil, nil
		},
		HasHeaders: func(host string, port int) bool { return secrets.HasHeaders(v.claim.Record().Headers, host, port) },
		Headers: func(ctx context.Context, host string, port int) (secrets.Headers, error) {
			return v.secrets.OpenHeaders(ctx, v.claim.Record().Headers, host, port)
		},
		Authority: func() (*inject.Authority, error) { return b.open(v.claim.Record().Authority) },
		Audit:     func(target string, err error) { v.audit("secret", target, err) },
	})
	return b
}

func (b *boundSecrets) open(stored *record.Authority) (*inject.Authority, error) {
	if stored == nil {
		return nil, errors.New("the sandbox has no certificate authority")
	}
	private, err := b.vm.secrets.Keys.Open(stored.Sealed, authorityPurpose)
	if err != nil {
		return nil, fmt.Errorf("cannot read the sandbox's certificate authority: %w", err)
	}
	return inject.ParseAuthority(private)
}

// trust makes the guest trust the sandbox's authority, and returns the variables that a job needs
// for that, if it has env and starts in dir. If the record has no authority that this daemon can
// read, it gets a new one.
func (b *boundSecrets) trust(ctx context.Context, env map[string]string, dir string) (map[string]string, error) {
	if err := b.renewing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer b.renewing.Release(1)
	v, stored := b.vm, b.vm.claim.Record().Authority
	authority, unreadable := b.open(stored)
	if unreadable != nil {
		var err error
		if authority, err = inject.NewAuthority(); err != nil {
			return nil, err
		}
	}
	// The guest comes first, so that nothing is intercepted if its agent is too old.
	variables, err := authority.TrustVariables(env, dir, func(t proto.Trust) (trusted proto.Trusted, err error) {
		err = v.guest.CallAcrossSaves(ctx, 0, func(ctx context.Context) (err error) {
			trusted, err = v.guest.Agent.Trust(ctx, t, inject.HostRoots)
			return err
		})
		return trusted, err
	})
	switch {
	case err != nil:
		return nil, err
	case unreadable == nil:
		return variables, b.reseal(ctx, authority, *stored)
	case stored != nil:
		v.claim.Notify("%v; it gets a new one, so restart the programs that no longer trust the hosts of its secrets", unreadable)
	case slices.ContainsFunc(v.jobs.list.List().Entries, func(e joblist.Entry) bool { return !e.Done }):
		v.claim.Notify("jobs that began before it had a secret or headers for some hosts do not trust its certificate authority; restart those that use these hosts")
	}
	sealed, err := v.secrets.Keys.Seal(authority.Private(), authorityPurpose)
	if err != nil {
		return nil, err
	}
	return variables, v.claim.Update(ctx, func(r *record.Record) {
		r.Authority, r.Headers = &record.Authority{MadeFor: v.sandboxID, Sealed: sealed}, v.secrets.ResealHeaders(r.Headers)
	})
}

// reseal moves an authority and the headers to the operator's present key, so that the old one can be retired.
func (b *boundSecrets) reseal(ctx context.Context, authority *inject.Authority, stored record.Authority) error {
	keys := b.vm.secrets.Keys
	if !keys.Configured() {
		return nil
	}
	sealed, err := keys.Seal(authority.Private(), authorityPurpose)
	if err != nil || secrets.KeyID(sealed) == secrets.KeyID(stored.Sealed) {
		return err
	}
	return b.vm.claim.Update(ctx, func(r *record.Record) {
		r.Authority, r.Headers = &record.Authority{MadeFor: stored.MadeFor, Sealed: sealed}, b.vm.secrets.ResealHeaders(r.Headers)
	})
}

// prepareJob makes a job that has placeholders or headers trust the authority. The caller holds NewCalls, so
// that no saved memory trusts an authority which its record lacks.
func (b *boundSecrets) prepareJob(ctx context.Context, start *proto.Start, bound []secrets.Secret) error {
	env := map[string]string{}
	for _, setting := range start.Env {
		name, value, _ := strings.Cut(setting, "=")
		env[name] = value
	}
	variables, err := b.trust(ctx, env, start.Dir)
	if err != nil {
		return err
	}
	b.proxy.Remember(bound) // in case the store is slow when the job connects
	maps.Copy(env, variables)
	start.Env = environ(env)
	return nil
}

// inherit replaces an authority that this daemon cannot read, in a guest whose jobs may be running.
// Programs that they start from then on trust the new one.
func (b *boundSecrets) inherit(ctx context.Context) {
	v, r := b.vm, b.vm.claim.Record()
	if _, err := b.open(r.Authority); r.Authority == nil || err == nil {
		return
	}
	// If no secret can be read either, it is kept for a daemon that has the key.
	all, err := v.secrets.Recent(ctx, r)
	if slices.ContainsFunc(all, func(s secrets.Secret) bool { return len(s.Hosts) > 0 }) {
		_, err = b.trust(ctx, nil, "")
	}
	if err != nil {
		v.log.Warn("cannot give a sandbox a new certificate authority; its next job tries again", "error", err)
	}
}
