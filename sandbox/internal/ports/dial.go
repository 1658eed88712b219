package ports

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/netmux"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
)

// maxRequests bounds the requests to all of a sandbox's ports. It is half of the calls
// that a sandbox takes, which leaves the rest to the API.
const maxRequests = 128

// ErrGone reports that a sandbox's record no longer has an exposure.
var ErrGone error = &refusal{http.StatusGone, "this port is no longer exposed here"}

var errBusy = &refusal{http.StatusTooManyRequests, "the sandbox has too many requests under way"}

// dial connects one request to a guest. Its errors are for whoever uses the port, who
// must learn nothing of the daemon's affairs.
func (t *Table) dial(ctx context.Context, s *exposedSandbox, e record.Exposure) (io.ReadWriteCloser, error) {
	if !s.requests.TryAcquire(1) {
		return nil, errBusy
	}
	conn, err := t.cfg.Dial(ctx, s.name, e, &s.audit)
	if err == nil {
		return AfterClose(conn, func() { s.requests.Release(1) }), nil
	}
	s.requests.Release(1)

	_, refused := errors.AsType[netmux.Refusal](err)
	switch code := errcode.Of(err); {
	case errors.Is(err, ErrGone), code == errcode.NotFound && !errors.Is(err, volume.ErrNotFound): // the sandbox, not its workspace
		return nil, ErrGone
	case errors.Is(err, netmux.Busy), code == errcode.Limit:
		return nil, errBusy
	case refused:
		return nil, &refusal{http.StatusBadGateway, "nothing listens on port " + strconv.Itoa(e.Port) + " in the sandbox"}
	case code == errcode.Busy:
		return nil, &refusal{http.StatusServiceUnavailable, "another daemon has the sandbox or its workspace; expose the port there"}
	case code == errcode.WrongState:
		return nil, &refusal{http.StatusServiceUnavailable, "the sandbox is not running; `snapd start` boots it"}
	}
	// One line a second keeps strangers from filling the log.
	if now := time.Now().Unix(); s.lastLogged.Swap(now) != now {
		t.cfg.Log.Warn("a request cannot reach an exposed port", "sandbox", s.name, "port", e.Port, "error", err)
	}
	return nil, &refusal{http.StatusServiceUnavailable, "the sandbox cannot be reached; the daemon's log says why"}
}

// AfterClose returns conn, changed so that its first Close also calls done.
func AfterClose(conn io.ReadWriteCloser, done func()) io.ReadWriteCloser {
	return &watchedConn{conn, sync.OnceFunc(done)}
}

type watchedConn struct {
	io.ReadWriteCloser
	done func()
}

func (c *watchedConn) Close() error {
	defer c.done()
	return c.ReadWriteCloser.Close()
}
