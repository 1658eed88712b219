package ports

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/throttle"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

const (
	// readInterval spaces the reads of one sandbox's record, and the attempts to wake it.
	readInterval = time.Second

	// maxTargets bounds the sandboxes that a Router knows. It forgets one that has had no request for targetLife.
	maxTargets, targetLife = 1 << 16, time.Minute
)

// Router takes requests to guests, wherever those run. It is safe for concurrent use.
type Router struct {
	cfg   Config
	keys  *keys
	relay atomic.Pointer[model.PortRelay]

	mu      sync.Mutex
	targets map[sandboxRef]*target
}

type sandboxRef struct{ name, id string }

// target is a sandbox that gets requests.
type target struct {
	sandboxRef
	requests     *semaphore.Weighted
	reads, wakes *throttle.Throttle
	audit        audit.Limiter
	lastLogged   atomic.Int64                  // the second of the last warning
	lastRead     atomic.Pointer[record.Record] // may be nil, or of any age

	// Router.mu guards these.
	users    int
	lastUsed time.Time
	conns    map[*guestConn]bool
}

// RelayBy sets how guests on other daemons are reached.
func (rt *Router) RelayBy(relay model.PortRelay) { rt.relay.Store(&relay) }

// use returns a target, which is not forgotten until it is released.
func (rt *Router) use(ref sandboxRef) (*target, error) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	s := rt.targets[ref]
	if s == nil {
		if len(rt.targets) >= maxTargets {
			return nil, ErrOverloaded
		}
		s = &target{
			sandboxRef: ref, requests: semaphore.NewWeighted(maxRequests), reads: throttle.New(readInterval), wakes: throttle.New(readInterval),
			audit: audit.Limiter{Log: rt.cfg.Audit}, conns: map[*guestConn]bool{},
		}
		rt.targets[ref] = s
	}
	s.users++
	return s, nil
}

func (rt *Router) release(s *target) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	s.users, s.lastUsed = s.users-1, time.Now()
}

// ForgetIdle drops what it knows of the sandboxes that get no requests.
func (rt *Router) ForgetIdle() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	for ref, s := range rt.targets {
		if s.users == 0 && len(s.conns) == 0 && time.Since(s.lastUsed) > targetLife {
			delete(rt.targets, ref)
		}
	}
}

// CutClosed ends the connections of the exposures that a record no longer has.
func (rt *Router) CutClosed(r record.Record) {
	var closed []*guestConn
	rt.mu.Lock()
	if s := rt.targets[sandboxRef{r.Name, r.ID}]; s != nil {
		s.lastRead.Store(&r)
		for conn := range s.conns {
			if !r.Exposes(conn.exposure) {
				closed = append(closed, conn)
			}
		}
	}
	rt.mu.Unlock()
	for _, conn := range closed {
		_ = conn.Close()
	}
}

// read returns a record that was read after the call began.
func (rt *Router) read(ctx context.Context, s *target) (record.Record, error) {
	err := s.reads.Do(ctx, func() error {
		r, err := rt.cfg.Records.Current(rt.cfg.Context, s.name)
		if err == nil {
			s.lastRead.Store(&r)
		}
		return err
	})
	if err != nil {
		return record.Record{}, err
	}
	return *s.lastRead.Load(), nil
}

// withRecord runs do on what is known of a sandbox. If that is old and do refuses, it runs do again
// on the present record. So the store is not asked for each request, and no refusal is out of date.
func (rt *Router) withRecord(ctx context.Context, s *target, do func(record.Record) error) error {
	check := func(r record.Record) error {
		if r.ID != s.id {
			return ErrGone
		}
		return do(r)
	}
	if r, runs := rt.cfg.Guests.RecordIfRunning(s.name); runs && r.ID == s.id {
		return do(r)
	}
	if r := s.lastRead.Load(); r != nil {
		// A sandbox that is gone never comes back.
		if err := check(*r); r.ID != s.id || statusOf(err) != http.StatusGone && statusOf(err) != http.StatusUnauthorized {
			return err
		}
	}
	r, err := rt.read(ctx, s)
	if err != nil {
		return err
	}
	return check(r)
}

// Serve answers a request to the name of a sandbox's port.
func (rt *Router) Serve(w http.ResponseWriter, r *http.Request, name, id string, port int, refuser model.PortRefuser) {
	rt.serve(w, r, sandboxRef{name, id}, entrance{
		port: port, cookie: cookiePrefix + strconv.Itoa(port), named: true, refuser: refuser,
		secure: r.TLS != nil || rt.cfg.Policy.Now().PortDomain().Scheme == "https",
	})
}

func (rt *Router) serve(w http.ResponseWriter, r *http.Request, ref sandboxRef, at entrance) {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(rt.cfg.Context, cancel)()
	w, r, done := cutIfStalled(w, r.WithContext(ctx), stallLimit)
	defer done()
	s, err := rt.use(ref)
	if err != nil {
		Refuse(w, err, at.refuser)
		return
	}
	defer rt.release(s)

	in, err := rt.attempt(w, r, s, at)
	// A pause may have cut it. HTTP lets such a request be repeated.
	if errors.Is(err, errNoAnswer) && r.ContentLength == 0 && (r.Method == http.MethodGet || r.Method == http.MethodHead) && ctx.Err() == nil {
		in, err = rt.attempt(w, r, s, at)
	}
	if err != nil {
		why := *rt.refusal(ctx, s, at.port, r.RemoteAddr, err)
		why.TokenPurpose, why.NotRunning = in.purpose, why.Message == errNotRunning.Message // it may be another daemon's
		Refuse(w, &why, at.refuser)
	}
}

// attempt answers a request, unless it returns an error.
func (rt *Router) attempt(w http.ResponseWriter, r *http.Request, s *target, at entrance) (in admission, _ error) {
	var conn io.ReadWriteCloser
	err := rt.withRecord(r.Context(), s, func(rec record.Record) (err error) {
		exposures := rec.ExposuresOf(at.port)
		if len(exposures) == 0 {
			return ErrGone
		}
		if in, err = rt.keys.admit(r, at, s.id, exposures, rt.isPublic(exposures[0])); err != nil || in.redirects(r) {
			return err
		}
		conn, err = rt.connect(r.Context(), s, r, model.PortVisit{Sandbox: s.name, SandboxID: s.id, Port: at.port, Exposure: in.exposure, Token: in.token})
		return err
	})
	if err != nil {
		return in, err
	}
	if in.setCookie(w, at); in.redirects(r) {
		redirectWithoutToken(w, r)
		return in, nil
	}
	defer conn.Close()
	return in, passToGuest(w, r, at, in.headers, conn)
}

func (rt *Router) isPublic(e record.Exposure) bool {
	return e.Public && rt.cfg.Policy.Now().MayPublishPorts() == nil
}

// Accept connects a request that another daemon has let in. It checks the token again, unless that
// daemon is trusted. Its errors are of type *model.PortRefusal.
func (rt *Router) Accept(ctx context.Context, v model.PortVisit, remote string, trusted bool) (conn io.ReadWriteCloser, _ error) {
	s, err := rt.use(sandboxRef{v.Sandbox, v.SandboxID})
	if err != nil {
		return nil, err
	}
	defer rt.release(s)
	if v.Token != "" && !trusted {
		_, err = rt.keys.check(v.Exposure, v.Token)
	}
	if err == nil {
		conn, err = rt.connect(ctx, s, nil, v)
	}
	if err != nil {
		return nil, rt.refusal(ctx, s, v.Port, remote, err)
	}
	return conn, nil
}

// auditDenial records a request that was not let in.
func (rt *Router) auditDenial(s *target, port int, remote string, why error) {
	r, runs := rt.cfg.Guests.RecordIfRunning(s.name)
	if last := s.lastRead.Load(); !runs && last != nil {
		r = *last
	}
	r.Name = s.name
	entry := r.AuditEntry(rt.cfg.Policy.Name(), "anonymous", "port-request", errcode.Errorf(errcode.Unauthorized, "%w", why))
	entry.Remote, entry.Target = remote, strconv.Itoa(port)
	s.audit.Record(entry)
}
