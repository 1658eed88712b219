package api

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"wsfs/client"
	"wsfs/sandbox/model"
)

// The daemon that gets a request to a port does all that HTTP needs. If another holds the sandbox, it asks
// that one for a tunnel to the guest. Nothing of the request is read before there is one, so it can follow its
// sandbox, and nothing that a guest or its visitor says can pass for a daemon's word.
//
// Daemons of different releases exchange these, so they cannot change.
const (
	tunnelPath     = "/port-tunnel"
	tunnelProtocol = "snapd-port"
	// visitHeader has the sandbox's name and ID, the port, and the exposure's ID.
	visitHeader = "Snapd-Visit"
)

// maxRefusal bounds the message of another daemon.
const maxRefusal = 1 << 10

// openTunnel is a model.PortRelay.
func (p *peers) openTunnel(r *http.Request, holder *model.HeldElsewhereError, v model.PortVisit) (io.ReadWriteCloser, error) {
	if err := p.greet(r, holder); err != nil {
		return nil, err
	}
	ask, err := http.NewRequestWithContext(r.Context(), http.MethodGet, strings.TrimSuffix(holder.URL, "/")+tunnelPath, nil)
	if err != nil {
		return nil, err
	}
	ask.Header = http.Header{
		"Connection": {"Upgrade"}, "Upgrade": {tunnelProtocol}, daemonHeader: {sign(holder.Daemon)}, callerHeader: {r.RemoteAddr},
		visitHeader: {strings.Join([]string{v.Sandbox, v.SandboxID, strconv.Itoa(v.Port), v.Exposure}, " ")}, client.PortTokenHeader: {v.Token},
	}
	reply, err := p.transport(holder).RoundTrip(ask)
	if err != nil {
		return nil, err
	}
	conn, upgraded := reply.Body.(io.ReadWriteCloser)
	understood := reply.Header.Get(daemonHeader) == countersign(holder.Daemon)
	if understood && upgraded {
		return conn, nil
	}
	defer reply.Body.Close()
	if !understood || reply.StatusCode < http.StatusBadRequest {
		return nil, fmt.Errorf("it answers a request for a tunnel with the status %d; upgrade it", reply.StatusCode)
	}
	message, _ := io.ReadAll(io.LimitReader(reply.Body, maxRefusal))
	return nil, &model.PortRefusal{Status: reply.StatusCode, Message: strings.TrimSpace(string(message))}
}

// serveTunnel answers openTunnel, and reports false for a request that is not from there. It needs no API key,
// since the visit has its token. A daemon without keys trusts whoever could use its API.
func (g *frontDoor) serveTunnel(w http.ResponseWriter, r *http.Request) bool {
	visit := strings.Fields(r.Header.Get(visitHeader))
	for _, n := range g.servers() {
		id := n.Manager.ID()
		if r.Header.Get(daemonHeader) != sign(id) || r.Header.Get("Upgrade") != tunnelProtocol || len(visit) != 4 {
			continue
		}
		port, _ := strconv.Atoi(visit[2]) // zero is refused
		caller, refusal := g.identify(r, g.access.Load().keys)
		guest, err := n.Manager.AcceptPortVisit(r.Context(),
			model.PortVisit{Sandbox: visit[0], SandboxID: visit[1], Port: port, Exposure: visit[3], Token: r.Header.Get(client.PortTokenHeader)},
			r.Header.Get(callerHeader)+" via "+r.RemoteAddr, refusal == nil && caller.Namespace == n.Manager.Policy().Name())
		if refused, ok := errors.AsType[*model.PortRefusal](err); ok {
			w.Header().Set(daemonHeader, countersign(id))
			w.Header().Set("Connection", "close")
			http.Error(w, refused.Message, refused.Status)
		} else {
			carry(w, countersign(id), guest)
		}
		return true
	}
	return false
}

// carry upgrades a request, and copies both ways until either side ends.
func carry(w http.ResponseWriter, countersigned string, guest io.ReadWriteCloser) {
	defer guest.Close()
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer conn.Close()
	const head = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " + tunnelProtocol + "\r\n" + daemonHeader + ": %s\r\n\r\n"
	if _, err := fmt.Fprintf(conn, head, countersigned); err != nil {
		return
	}
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() {
		_, err := io.Copy(guest, buffered)
		// A guest that stops reading may still be answering.
		if err != nil {
			_, _ = io.Copy(io.Discard, buffered)
		}
		_ = guest.Close()
	})
	_, _ = io.Copy(conn, guest)
	_, _ = conn.Close(), guest.Close()
}
