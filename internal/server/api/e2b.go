package api

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/server/e2b"
	"wsfs/sandbox/policy"
)

// e2bDaemon lends package e2b the keys.
type e2bDaemon struct{ door *frontDoor }

func (d e2bDaemon) Identify(r *http.Request, key string) (e2b.Caller, error) {
	now := d.door.access.Load()
	caller, refusal := d.door.identifyBy(key, r, now.keys)
	if refusal != nil {
		return e2b.Caller{}, refusal
	}
	return e2b.Caller{Key: caller, Namespace: now.servers[caller.Namespace].e2b}, nil
}

func (d e2bDaemon) Callers() (all []e2b.Caller) {
	now := d.door.access.Load()
	add := func(caller policy.Caller) {
		if s := now.servers[caller.Namespace]; s != nil {
			all = append(all, e2b.Caller{Key: caller, Namespace: s.e2b})
		}
	}
	for _, caller := range now.keys {
		add(caller)
	}
	if len(now.keys) == 0 {
		add(d.door.anonymous())
	}
	return all
}

func (d e2bDaemon) Domain() policy.Domain {
	for _, s := range d.door.servers() {
		return s.Manager.Policy().AllPortsDomain() // all have the same
	}
	return policy.Domain{}
}

func (d e2bDaemon) AuditStranger(r *http.Request, action string, why error) {
	d.door.auditStranger(r, action, why)
}

// e2bHost lends package e2b a namespace's audit log and forwarding.
type e2bHost struct{ s *server }

func (h e2bHost) Serve(w http.ResponseWriter, r *http.Request, caller policy.Caller, next http.HandlerFunc) {
	h.s.serve(w, r, caller, next)
}

func (e2bHost) Entry(ctx context.Context) *audit.Entry { return entryOf(ctx) }

func (e2bHost) Recorder(ctx context.Context) func(audit.Entry) { return callOf(ctx).record }

func (e2bHost) ReadBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	return readBody(w, r)
}

func (e2bHost) Upload(w http.ResponseWriter, r *http.Request, slow bool) (io.Reader, func()) {
	upload := &Upload{body: r.Body, conn: http.NewResponseController(w)}
	_ = upload.conn.SetReadDeadline(time.Time{}) // the sandbox may have to wake first
	if slow {
		return r.Body, func() {}
	}
	body := upload.reader()
	return body, body.finish
}

func (h e2bHost) AtHolder(f e2b.Forwardable, do func() error) (answered bool, err error) {
	h.s.keepForForwarding(forwardable{sandbox: f.Sandbox, r: f.Request, body: f.Body, upload: f.Upload, slow: f.Slow})
	if f.Optional {
		err = h.s.preferHolder(f.Request.Context(), do)
	} else {
		err = h.s.atHolder(f.Request.Context(), do)
	}
	if errors.Is(err, errAnswered) {
		return true, nil
	}
	return false, err
}

func (h e2bHost) Explain(ctx context.Context, err error) client.Error {
	return client.Error(*h.s.foreignProblem(ctx, err))
}
