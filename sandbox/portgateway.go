package sandbox

import (
	"context"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/ports"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

// maxNamedRequests is half of the connections that snapd's listener takes, which leaves the rest to the API.
const maxNamedRequests = 2048

// PortGateway serves the names of ports beneath a daemon's domain. The zero value is ready to use.
type PortGateway struct {
	requests   atomic.Int64
	lastLogged atomic.Int64 // the second of the last warning
}

// Serve answers a request to a port of the sandbox with an ID, in whichever of the namespaces
// and on whichever daemon that is. policy.Domain.Split finds both in a host name. refuser may be nil.
//
// Anyone may call it. Whatever the number of requests, after a short burst it lists each namespace's
// index once in two seconds, and reads an exposed sandbox's record once a second.
func (g *PortGateway) Serve(w http.ResponseWriter, r *http.Request, namespaces []*Manager, id string, port int, refuser model.PortRefuser) {
	defer g.requests.Add(-1)
	if g.requests.Add(1) > maxNamedRequests {
		ports.Refuse(w, ports.ErrOverloaded, refuser)
		return
	} else if !record.IsID(id) || port < 1 || port > 65535 {
		ports.Refuse(w, ports.ErrGone, refuser)
		return
	}
	m, name := findIndexed(namespaces, id)
	var err error
	if m == nil {
		err = g.refresh(r.Context(), namespaces)
		m, name = findIndexed(namespaces, id)
	}
	switch {
	case m != nil:
		m.ports.Router.Serve(w, r, name, id, port, refuser)
	case err != nil:
		ports.Refuse(w, err, refuser)
	default:
		ports.Refuse(w, ports.ErrGone, refuser)
	}
}

func (g *PortGateway) refresh(ctx context.Context, namespaces []*Manager) error {
	var group errgroup.Group
	for _, m := range namespaces {
		group.Go(func() error {
			err := m.ports.Index.Refresh(ctx)
			if now := time.Now().Unix(); err != nil && ctx.Err() == nil && g.lastLogged.Swap(now) != now {
				m.log.Warn("cannot find the sandbox in a port's name", "error", err)
			}
			return err
		})
	}
	return group.Wait()
}

// findIndexed makes no request to the store.
func findIndexed(namespaces []*Manager, id string) (_ *Manager, name string) {
	for _, m := range namespaces {
		if name := m.ports.Index.Name(id); name != "" {
			return m, name
		}
	}
	for _, m := range namespaces {
		if r, runs := m.registry.recordByID(id); runs && r.Indexed {
			return m, r.Name
		}
	}
	return nil, ""
}

// RelayPortsBy sets how requests to ports reach the sandboxes of other daemons. Until then they are refused.
func (m *Manager) RelayPortsBy(relay model.PortRelay) { m.ports.Router.RelayBy(relay) }

// AcceptPortVisit is the other end of a relay. It connects to the guest if that runs here, or can be resumed
// here. With trusted, the token counts as checked. Its errors are of type *model.PortRefusal.
func (m *Manager) AcceptPortVisit(ctx context.Context, visit model.PortVisit, remote string, trusted bool) (io.ReadWriteCloser, error) {
	if !record.IsID(visit.SandboxID) || visit.Port < 1 || visit.Port > 65535 || volume.CheckName("sandbox", visit.Sandbox) != nil {
		return nil, ports.ErrGone
	}
	return m.ports.Router.Accept(ctx, visit, remote, trusted)
}
