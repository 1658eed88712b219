package ports

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/netmux"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

func refused(status int, message string) *model.PortRefusal {
	return &model.PortRefusal{Status: status, Message: message}
}

var (
	// ErrGone is the same for an unknown sandbox as for a port that is closed.
	ErrGone = refused(http.StatusGone, "this port is not exposed")
	// ErrOverloaded reports that the daemon has reached one of its bounds.
	ErrOverloaded = refused(http.StatusTooManyRequests, "the daemon has too many requests to ports under way")

	errBusy        = refused(http.StatusTooManyRequests, "the sandbox has too many requests under way")
	errMoved       = refused(http.StatusMisdirectedRequest, "the sandbox is not on this daemon") // only daemons get it
	errStillMoving = refused(http.StatusServiceUnavailable, "the sandbox is changing hands, and no daemon has taken it; try again")
	errUnreachable = refused(http.StatusServiceUnavailable, "the sandbox cannot be reached; the daemon's log says why")
	errNoAnswer    = refused(http.StatusBadGateway, "the sandbox broke the connection off")
	errNotHTTP     = refused(http.StatusBadGateway, "the sandbox did not answer in HTTP")
	errNotRunning  = refused(http.StatusServiceUnavailable, "the sandbox is not running; `snapd resume` or `snapd start` brings it up")

	errNoToken  = refused(http.StatusUnauthorized, "this port needs a token; `snapd expose` gives one")
	errBadToken = refused(http.StatusUnauthorized, "the token is not one for this port, or was made with a key that a daemon lacks; `snapd expose` gives one")
	errExpired  = refused(http.StatusUnauthorized, "the token has expired; `snapd expose` gives a new one")
	errForeign  = refused(http.StatusUnauthorized, "the cookie counts only for this port's own pages")
)

// statusOf returns zero unless err is a refusal, which may be another daemon's.
func statusOf(err error) int {
	if known, ok := errors.AsType[*model.PortRefusal](err); ok {
		return known.Status
	}
	return 0
}

// refusal turns an error into one for whoever uses the port, who must learn nothing of the daemon's
// affairs. It audits or logs the error.
func (rt *Router) refusal(ctx context.Context, s *target, port int, remote string, err error) *model.PortRefusal {
	if statusOf(err) == http.StatusUnauthorized {
		rt.auditDenial(s, port, remote, err)
	}
	if known, ok := errors.AsType[*model.PortRefusal](err); ok {
		return known
	}
	_, closed := errors.AsType[netmux.Refusal](err)
	switch code := errcode.Of(err); {
	case code == errcode.NotFound && !errors.Is(err, volume.ErrNotFound): // the sandbox, not its workspace
		return ErrGone
	case errors.Is(err, netmux.Busy), code == errcode.Limit:
		return errBusy
	case closed:
		return refused(http.StatusBadGateway, "nothing listens on port "+strconv.Itoa(port)+" in the sandbox")
	case code == errcode.Busy:
		return refused(http.StatusServiceUnavailable, "another daemon or program has the sandbox or its workspace")
	case code == errcode.WrongState:
		return errNotRunning
	}
	// One line a second keeps strangers from filling the log.
	if now := time.Now().Unix(); ctx.Err() == nil && s.lastLogged.Swap(now) != now {
		rt.cfg.Log.Warn("a request cannot reach an exposed port", "sandbox", s.name, "port", port, "error", err)
	}
	return errUnreachable
}

// Refuse answers in a guest's place. It shows only the message of a *model.PortRefusal. refuser may be nil.
func Refuse(w http.ResponseWriter, err error, refuser model.PortRefuser) {
	known, ok := errors.AsType[*model.PortRefusal](err)
	if !ok {
		known = errUnreachable
	}
	w.Header().Set("Connection", "close")
	w.Header().Set("Cache-Control", "no-store")
	if refuser == nil || !refuser(w, *known) {
		http.Error(w, "snapd: "+known.Message, known.Status)
	}
}
