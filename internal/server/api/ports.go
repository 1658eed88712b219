package api

import (
	"context"
	"net/http"

	"wsfs/client"
	"wsfs/sandbox/model"
)

// NamedPort is a path's sandbox and the port of its guest.
type NamedPort struct {
	Named
	Port int `path:"port" minimum:"1" maximum:"65535"`
}

func (s *server) portRoutes() {
	const ports = "/sandboxes/{name}/ports"
	m := s.Manager
	route(s, "list-ports", http.MethodGet, ports, "List a sandbox's exposed ports, without tokens",
		func(ctx context.Context, in *Named) ([]client.Port, error) {
			result, err := m.Ports(in.Name).List(ctx)
			return convert(result, toPort), err
		})
	route(s, "expose-port", http.MethodPut, ports+"/{port}", "Serve a guest's port on a port of this host, and return a new token",
		func(ctx context.Context, in *struct {
			NamedPort
			Body *client.PortSpec
		}) (client.Port, error) {
			var spec client.PortSpec
			if in.Body != nil {
				spec = *in.Body
			}
			if spec.Public {
				entryOf(ctx).Action = "publish-port"
			}
			result, err := m.Ports(in.Name).Expose(ctx, in.Port, model.PortSpec{Public: spec.Public, TTL: seconds(spec.TTLSeconds)})
			return toPort(result), err
		})
	action(s, operation("unexpose-port", http.MethodDelete, ports+"/{port}", "Close an exposed port, and end its tokens"),
		func(ctx context.Context, in *NamedPort) error { return m.Ports(in.Name).Unexpose(ctx, in.Port) })
}
