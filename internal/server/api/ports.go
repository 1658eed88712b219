package api

import (
	"context"
	"net/http"

	"wsfs/client"
	"wsfs/internal/server/e2b"
	"wsfs/sandbox"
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
	route(s, "expose-port", http.MethodPut, ports+"/{port}", "Serve a guest's port, and return a new token",
		func(ctx context.Context, in *struct {
			NamedPort
			Body *client.PortSpec
		}) (client.Port, error) {
			result, err := m.Ports(in.Name).SignedWith(callOf(ctx).tokenKey).Expose(ctx, in.Port, portSpec(ctx, in.Body))
			return toPort(result), err
		})
	route(s, "expose-all-ports", http.MethodPut, ports, "Serve every port of a guest beneath the domain, and return a token",
		func(ctx context.Context, in *struct {
			Named
			Body *client.PortSpec
		}) (client.Port, error) {
			entryOf(ctx).Target = "all"
			result, err := m.Ports(in.Name).SignedWith(callOf(ctx).tokenKey).ExposeAll(ctx, portSpec(ctx, in.Body))
			return toPort(result), err
		})
	action(s, operation("unexpose-port", http.MethodDelete, ports+"/{port}", "Close an exposed port, and end its tokens"),
		func(ctx context.Context, in *NamedPort) error { return m.Ports(in.Name).Unexpose(ctx, in.Port) })
	action(s, operation("unexpose-all-ports", http.MethodDelete, ports, "Close every exposed port, and end their tokens"),
		func(ctx context.Context, in *Named) error { return m.Ports(in.Name).UnexposeAll(ctx) })
}

// portSpec converts a body, which may be nil. The audit log tells a public port by its action.
func portSpec(ctx context.Context, spec *client.PortSpec) model.PortSpec {
	if spec == nil {
		return model.PortSpec{}
	} else if spec.Public {
		entryOf(ctx).Action = "publish-port"
	}
	return model.PortSpec{Public: spec.Public, TTL: seconds(spec.TTLSeconds), TokenHeader: spec.TokenHeader, OwnPort: spec.OwnPort}
}

// servePort answers a request whose host is the name of a port, and reports false for any other.
func (g *frontDoor) servePort(w http.ResponseWriter, r *http.Request) bool {
	namespaces := g.servers()
	for _, n := range namespaces {
		id, port, named := n.Manager.Policy().AllPortsDomain().Split(r.Host)
		if !named {
			continue
		}
		var managers []*sandbox.Manager
		for _, n := range namespaces {
			managers = append(managers, n.Manager)
		}
		g.ports.Serve(w, r, managers, id, port, e2b.PortRefuser(r, id, port))
		return true
	}
	return false
}
