package api

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/coder/websocket"

	"wsfs/client"
	"wsfs/internal/base/tunnel"
	"wsfs/sandbox/model"
)

// The daemon that gets a request to a port does all that HTTP needs. If another holds the sandbox, it asks
// that one for a tunnel to the guest. Nothing of the request is read before there is one, so it can follow its
// sandbox, and nothing that a guest or its visitor says can pass for a daemon's word.
//
// Daemons of different releases exchange these, so they cannot change.
const (
	tunnelPath = "/port-tunnel"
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
	socket, reply, err := websocket.Dial(r.Context(), strings.TrimSuffix(holder.URL, "/")+tunnelPath, &websocket.DialOptions{
		HTTPClient: &http.Client{
			Transport:     p.transport(holder),
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		HTTPHeader: http.Header{
			daemonHeader: {sign(holder.Daemon)}, callerHeader: {r.RemoteAddr}, client.PortTokenHeader: {v.Token},
			visitHeader: {strings.Join([]string{v.Sandbox, v.SandboxID, strconv.Itoa(v.Port), v.Exposure}, " ")},
		},
	})
	if reply == nil {
		return nil, err
	}
	understood := reply.Header.Get(daemonHeader) == countersign(holder.Daemon)
	if err == nil && understood {
		return visitTunnel{tunnel.New(socket)}, nil
	} else if err == nil {
		_ = socket.CloseNow()
	}
	if !understood || reply.StatusCode < http.StatusBadRequest {
		return nil, fmt.Errorf("it answers a request for a tunnel with the status %d; upgrade it", reply.StatusCode)
	}
	defer reply.Body.Close()
	message, _ := io.ReadAll(io.LimitReader(reply.Body, maxRefusal))
	return nil, &model.PortRefusal{Status: reply.StatusCode, Message: strings.TrimSpace(string(message))}
}

// visitTunnel is the visitor's end.
type visitTunnel struct{ *tunnel.Conn }

// Close does not keep the visitor waiting for the holder.
func (t visitTunnel) Close() error {
	t.Reset()
	return nil
}

// serveTunnel answers openTunnel, and reports false for a request that is not from there. It needs no API key,
// since the visit has its token. A daemon without keys trusts whoever could use its API.
func (g *frontDoor) serveTunnel(w http.ResponseWriter, r *http.Request) bool {
	visit := strings.Fields(r.Header.Get(visitHeader))
	for _, n := range g.servers() {
		id := n.Manager.ID()
		if r.Header.Get(daemonHeader) != sign(id) || len(visit) != 4 {
			continue
		}
		port, _ := strconv.Atoi(visit[2]) // zero is refused
		caller, refusal := g.identify(r, g.access.Load().keys)
		guest, err := n.Manager.AcceptPortVisit(r.Context(),
			model.PortVisit{Sandbox: visit[0], SandboxID: visit[1], Port: port, Exposure: visit[3], Token: r.Header.Get(client.PortTokenHeader)},
			r.Header.Get(callerHeader)+" via "+r.RemoteAddr, refusal == nil && caller.Namespace == n.Manager.Policy().Name())
		w.Header().Set(daemonHeader, countersign(id))
		if refused, ok := errors.AsType[*model.PortRefusal](err); ok {
			w.Header().Set("Connection", "close")
			http.Error(w, refused.Message, refused.Status)
		} else {
			carry(w, r, guest)
		}
		return true
	}
	return false
}

// carry upgrades a request, and joins it to a guest until the visitor's daemon closes it.
func carry(w http.ResponseWriter, r *http.Request, guest io.ReadWriteCloser) {
	defer guest.Close()
	if socket, err := websocket.Accept(w, r, nil); err == nil {
		tunnel.Join(context.WithoutCancel(r.Context()), tunnel.New(socket), visitedGuest{guest})
	}
}

// visitedGuest is a tunnel.Stream.
type visitedGuest struct{ io.ReadWriteCloser }

// Write discards what the guest does not take. The tunnel must last, since the guest's answer may be on its way.
func (g visitedGuest) Write(p []byte) (int, error) {
	_, _ = g.ReadWriteCloser.Write(p)
	return len(p), nil
}

// CloseWrite closes it, since a visit never ends by halves.
func (g visitedGuest) CloseWrite() error { return g.Close() }
