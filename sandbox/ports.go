package sandbox

import (
	"cmp"
	"context"
	"slices"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/ports"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

const (
	maxExposures = 32

	defaultTokenLife, maxTokenLife = time.Hour, 30 * 24 * time.Hour
)

// Ports is the exposed ports of one sandbox, which need not be running. A request to a port of
// a paused sandbox resumes it.
type Ports struct {
	parts   *parts
	sandbox string
}

// Ports returns a sandbox's exposed ports.
func (m *Manager) Ports(sandbox string) Ports { return Ports{m.parts, sandbox} }

// List returns the ports, on whichever host they are served, without tokens.
func (p Ports) List(ctx context.Context) ([]model.Port, error) {
	r, err := p.parts.records.Existing(ctx, p.sandbox)
	var list []model.Port
	for _, e := range r.Ports {
		list = append(list, ports.Describe(e))
	}
	return list, err
}

// Expose serves a guest's port on this host. A port that is exposed here already keeps its address.
func (p Ports) Expose(ctx context.Context, port int, spec model.PortSpec) (model.Port, error) {
	switch {
	case spec.TTL != 0 && spec.Public:
		return model.Port{}, errcode.Errorf(errcode.Invalid, "a public port has no token to expire; leave the time out, or keep the port private")
	case spec.TTL != 0 && (spec.TTL < time.Second || spec.TTL > maxTokenLife):
		return model.Port{}, errcode.Errorf(errcode.Invalid, "a token is good for between 1s and %.0fh", maxTokenLife.Hours())
	case port < 1 || port > 65535:
		return model.Port{}, errcode.Errorf(errcode.Invalid, "a port is between 1 and 65535")
	case spec.Public:
		if err := p.parts.policy.Now().MayPublishPorts(); err != nil {
			return model.Port{}, err
		}
	}
	var e record.Exposure
	err := p.change(ctx, func(r record.Record) (_ []record.Exposure, err error) {
		others := exposuresWithout(r, port)
		if len(others) >= maxExposures {
			return nil, errcode.Errorf(errcode.Limit, "sandbox %s has %d exposed ports; close one with `snapd unexpose`", r.Name, maxExposures)
		}
		if e, err = p.parts.ports.Open(r, port); err != nil {
			return nil, err
		}
		e.Public = spec.Public
		return slices.SortedFunc(slices.Values(append(others, e)), func(a, b record.Exposure) int { return a.Port - b.Port }), nil
	})
	switch {
	case err != nil:
		return model.Port{}, err
	case e.Public:
		return ports.Describe(e), nil
	}
	return p.parts.ports.DescribeWithToken(e, cmp.Or(spec.TTL, defaultTokenLife)), nil
}

// Unexpose closes a port, on whichever host it is served. It succeeds if the port is not exposed.
func (p Ports) Unexpose(ctx context.Context, port int) error {
	return p.change(ctx, func(r record.Record) ([]record.Exposure, error) { return exposuresWithout(r, port), nil })
}

func exposuresWithout(r record.Record, port int) []record.Exposure {
	return slices.DeleteFunc(slices.Clone(r.Ports), func(e record.Exposure) bool { return e.Port == port })
}

// change stores the exposures that edit returns, and then serves exactly those.
func (p Ports) change(ctx context.Context, edit func(record.Record) ([]record.Exposure, error)) error {
	table, lifecycle := p.parts.ports, p.parts.lifecycle
	return lifecycle.change(ctx, p.sandbox, func(ctx context.Context, r record.Record, v *vm) error {
		if v == nil && r.Lease != nil || r.State == model.Removing {
			return p.parts.records.Refuse(r)
		}
		table.Serve(r)
		defer func() { table.Serve(r) }() // with r as it is by then
		exposures, err := edit(r)
		if err != nil || slices.Equal(exposures, r.Ports) {
			return err
		}
		set := func(r *record.Record) { r.Ports = exposures }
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
