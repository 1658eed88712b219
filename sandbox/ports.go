package sandbox

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/ports"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

const (
	maxExposures = 32

	defaultTokenLife, maxTokenLife = time.Hour, 30 * 24 * time.Hour
)

// tokenHeaderName keeps a port from taking a header that means something else.
var tokenHeaderName = regexp.MustCompile(`^(?i)[a-z][a-z0-9-]{0,57}-token$`)

// Ports is the exposed ports of one sandbox, which need not be running. A request to a port of
// a paused sandbox resumes it.
type Ports struct {
	parts   *parts
	sandbox string
	key     policy.TokenKey
}

// Ports returns a sandbox's exposed ports. Their tokens are good only on this daemon.
func (m *Manager) Ports(sandbox string) Ports { return Ports{parts: m.parts, sandbox: sandbox} }

// SignedWith returns p, changed so that its tokens are good on every daemon whose policy has the key.
func (p Ports) SignedWith(key policy.TokenKey) Ports {
	p.key = key
	return p
}

// List returns the ports, on whichever host they are served, without tokens.
func (p Ports) List(ctx context.Context) ([]model.Port, error) {
	r, err := p.parts.records.Existing(ctx, p.sandbox)
	var list []model.Port
	for _, e := range r.Ports {
		list = append(list, ports.Describe(r, e, p.domainOf(e.Port)))
	}
	return list, err
}

// Expose serves a guest's port beneath the policy's domain, or without one on a port of this host.
// A port that is exposed already keeps its tokens, and its address unless that is another host's.
func (p Ports) Expose(ctx context.Context, port int, spec model.PortSpec) (model.Port, error) {
	if port < 1 || port > 65535 {
		return model.Port{}, errcode.Errorf(errcode.Invalid, "a port is between 1 and 65535")
	}
	if !spec.Public {
		spec.TTL = cmp.Or(spec.TTL, defaultTokenLife)
	}
	return p.expose(ctx, port, spec)
}

// ExposeAll serves every port of a guest beneath the policy's domain. Without a TTL, a key gets the same token
// each time, which lasts until UnexposeAll. A port that is exposed by itself is public only if that says so.
func (p Ports) ExposeAll(ctx context.Context, spec model.PortSpec) (model.Port, error) {
	return p.expose(ctx, model.AllPorts, spec)
}

func (p Ports) domainOf(port int) policy.Domain {
	if port == model.AllPorts {
		return p.parts.policy.Now().AllPortsDomain()
	}
	return p.parts.policy.Now().PortDomain()
}

func (p Ports) check(port int, spec model.PortSpec, domain policy.Domain) error {
	switch {
	case spec.TTL != 0 && spec.Public:
		return errcode.Errorf(errcode.Invalid, "a public port has no token to expire; leave the time out, or keep the port private")
	case spec.TTL != 0 && (spec.TTL < time.Second || spec.TTL > maxTokenLife):
		return errcode.Errorf(errcode.Invalid, "a token is good for between 1s and %.0fh", maxTokenLife.Hours())
	case spec.TokenHeader != "" && !tokenHeaderName.MatchString(spec.TokenHeader):
		return errcode.Errorf(errcode.Invalid, "the name of a token's header has up to 64 letters, digits and '-', and ends with -Token")
	case port == model.AllPorts && spec.OwnPort:
		return errcode.Errorf(errcode.Invalid, "only a single port can have a port of its own on the host")
	case port == model.AllPorts && domain.Name == "":
		return errcode.Errorf(errcode.Forbidden, "all ports can be exposed only by name; the operator allows that with ports.domain")
	case spec.Public:
		return p.parts.policy.Now().MayPublishPorts()
	}
	return p.parts.ports.PrepareToSign(p.key)
}

func (p Ports) expose(ctx context.Context, port int, spec model.PortSpec) (described model.Port, _ error) {
	domain := p.domainOf(port)
	if err := p.check(port, spec, domain); err != nil {
		return described, err
	}
	if spec.OwnPort {
		domain = policy.Domain{}
	}
	var e record.Exposure
	err := p.change(ctx, func(ctx context.Context, r *record.Record) (err error) {
		e = record.Exposure{ID: record.NewID(), Port: port}
		if i := slices.IndexFunc(r.Ports, func(e record.Exposure) bool { return e.Port == port }); i >= 0 {
			e = r.Ports[i]
		} else if len(r.Ports) >= maxExposures {
			return errcode.Errorf(errcode.Limit, "sandbox %s has %d exposed ports; close one with `snapd unexpose`", r.Name, maxExposures)
		}
		// The tokens that are out may be sent in the header that was named for them.
		e.Public, e.TokenHeader = spec.Public, cmp.Or(spec.TokenHeader, e.TokenHeader)
		e.TokenPurpose = cmp.Or(spec.TokenPurpose, e.TokenPurpose)
		if domain.Name == "" {
			err = p.parts.ports.Open(*r, &e)
		} else if !r.Indexed {
			r.Indexed, err = true, p.parts.records.AddToIndex(ctx, r.ID, r.Name)
		}
		r.Ports = slices.SortedFunc(slices.Values(append(exposuresWithout(*r, port), e)), func(a, b record.Exposure) int { return a.Port - b.Port })
		described = ports.Describe(*r, e, domain)
		return err
	})
	if err != nil {
		return model.Port{}, err
	} else if !e.Public {
		p.parts.ports.AddToken(&described, e, p.key, spec.TTL)
	}
	return described, nil
}

// Unexpose closes a port, on whichever host it is served. It succeeds if the port is not exposed,
// and fails with no change if only ExposeAll has opened it.
func (p Ports) Unexpose(ctx context.Context, port int) error {
	return p.change(ctx, func(_ context.Context, r *record.Record) error {
		if open := r.ExposuresOf(port); len(open) > 0 && open[0].Port != port {
			return errcode.Errorf(errcode.Invalid, "all ports of sandbox %s are exposed; `snapd unexpose %[1]s --all` closes them", r.Name)
		}
		r.Ports = exposuresWithout(*r, port)
		return nil
	})
}

// UnexposeAll closes every port, however it was exposed.
func (p Ports) UnexposeAll(ctx context.Context) error {
	return p.change(ctx, func(_ context.Context, r *record.Record) error {
		r.Ports = nil
		return nil
	})
}

func exposuresWithout(r record.Record, port int) []record.Exposure {
	return slices.DeleteFunc(slices.Clone(r.Ports), func(e record.Exposure) bool { return e.Port == port })
}

// change stores the Ports and Indexed that edit sets, and then serves exactly those ports.
func (p Ports) change(ctx context.Context, edit func(context.Context, *record.Record) error) error {
	table, lifecycle := p.parts.ports, p.parts.lifecycle
	return lifecycle.change(ctx, p.sandbox, func(ctx context.Context, r record.Record, v *vm) error {
		if v == nil && r.Lease != nil || r.State == model.Removing {
			return p.parts.records.Refuse(r)
		}
		table.Serve(r)
		defer func() { // with r as it is by then
			table.Serve(r)
			table.Router.CutClosed(r)
		}()
		edited := r
		err := edit(ctx, &edited)
		if err != nil || slices.Equal(edited.Ports, r.Ports) && edited.Indexed == r.Indexed {
			return err
		}
		set := func(r *record.Record) { r.Ports, r.Indexed = edited.Ports, edited.Indexed }
		if v != nil {
			err = v.claim.Update(ctx, set)
		} else {
			err = lifecycle.editStored(ctx, r, set)
		}
		if err == nil {
			set(&r)
		}
		return err
	})
}

// LastingToken returns a token for the sandbox with an ID and for a purpose of the caller's naming. It is
// the same each time and on every daemon, so it is checked by making it again. With the zero key, it is
// this daemon's own. The call does not ask the store, or know whether the sandbox exists.
func (m *Manager) LastingToken(key policy.TokenKey, id, purpose string) (string, error) {
	return m.ports.LastingToken(key, id, purpose)
}
