package api

import (
	"context"
	"net/http"
	"strings"

	"github.com/coder/websocket"
	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/tunnel"
	"wsfs/internal/server/sshserver"
)

func (s *server) connectRoutes() {
	tunnelRoute(s, operation("connect-port", http.MethodGet, "/sandboxes/{name}/ports/{port}/connect", "Connect to a guest's TCP port over a WebSocket"),
		func(r *http.Request, in *NamedPort, accept acceptFunc) error {
			guest, err := s.Manager.Ports(in.Name).Connect(r.Context(), in.Port)
			if err != nil {
				return err
			}
			defer guest.Close()
			if caller, ok := accept(); ok {
				tunnel.Join(context.WithoutCancel(r.Context()), caller, guest)
			}
			return nil
		})

	ssh := sshserver.New(s.Manager)
	tunnelRoute(s, operation("ssh", http.MethodGet, "/sandboxes/{name}/ssh", "Speak SSH with a sandbox over a WebSocket"),
		func(r *http.Request, in *Named, accept acceptFunc) error {
			if err := s.Manager.Wake(r.Context(), in.Name); err != nil {
				return err
			}
			if conn, ok := accept(); ok {
				caller := s.sshCaller(r, in.Name)
				if err := ssh.Serve(context.WithoutCancel(r.Context()), conn, caller); err != nil {
					caller.Audit(sshserver.Use{Action: "ssh-refused", Err: err})
				}
			}
			return nil
		})
}

// acceptFunc turns a request into a tunnel. If it cannot, it has replied.
type acceptFunc func() (_ *tunnel.Conn, ok bool)

// tunnelRoute adds an operation whose WebSocket carries a stream of bytes. serve returns an error only
// before it calls accept.
func tunnelRoute[In any](s *server, op huma.Operation, serve func(*http.Request, *In, acceptFunc) error) {
	op.Description = `Binary messages are the data, and may be empty. The text message "end" ends the sender's data; a socket that closes ` +
		"before that was reset. A paused sandbox is woken. A daemon without keys refuses a handshake that has an Origin, unless it has a ticket."
	op.DefaultStatus = http.StatusSwitchingProtocols
	op.Responses = map[string]*huma.Response{"101": {Description: "The WebSocket"}, "default": s.errorReply()}
	register(s, op, func(ctx context.Context, in *In) (*huma.StreamResponse, error) {
		return &huma.StreamResponse{Body: func(hctx huma.Context) {
			r, w := humago.Unwrap(hctx)
			if !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
				refuse(w, client.CodeInvalid, "this route is a WebSocket")
				return
			}
			accept := func() (*tunnel.Conn, bool) {
				socket, err := websocket.Accept(w, r, nil)
				if err != nil {
					return nil, false
				}
				conn := tunnel.New(socket)
				conn.KeepAlive(pingEvery)
				return conn, true
			}
			if err := s.atHolder(ctx, func() error { return serve(r, in, accept) }); err != nil && ctx.Err() == nil {
				s.translate(op.OperationID, err).write(w)
			}
		}}, nil
	})
}

// sshCaller gives what happens on an SSH connection the rights and the audit entries of the request that opened it.
func (s *server) sshCaller(r *http.Request, name string) sshserver.Caller {
	c := callOf(r.Context())
	opened := c.entry
	return sshserver.Caller{
		Sandbox: name,
		Check: func() error {
			if caller, refusal := s.daemon.identify(r, s.daemon.access.Load().keys); refusal != nil || caller.Namespace != opened.Namespace {
				return errcode.New(errcode.Unauthorized, "the API key of this connection is no longer valid")
			}
			return nil
		},
		Audit: func(use sshserver.Use) {
			e := opened
			e.Action, e.Target, e.Job = use.Action, use.Target, use.Job
			if use.Script != "" {
				e.Target = audit.Program(strings.TrimSpace(use.Script))
			}
			if labels, ok := s.Manager.RunsHere(name); ok {
				e.Labels = labels
			}
			if use.Err != nil {
				e.Code, e.Reason = string(codeOf(use.Err)), use.Err.Error()
				e.Outcome = audit.OutcomeOf(errcode.Code(e.Code))
			}
			c.record(e)
		},
	}
}
