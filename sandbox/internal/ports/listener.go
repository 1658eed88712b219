package ports

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/netutil"
)

const (
	maxClients  = 512
	headerLimit = 10 * time.Second
)

// ownPort is a port of the host that serves one port of a guest.
type ownPort struct {
	number  int
	server  http.Server
	cancel  context.CancelFunc
	serving sync.WaitGroup
}

func portOf(listener net.Listener) int { return listener.Addr().(*net.TCPAddr).Port }

// serveOwnPort takes a TCP listener over. secure is nil for plain HTTP.
func serveOwnPort(listener net.Listener, secure *tls.Config, log *slog.Logger, handler http.HandlerFunc) *ownPort {
	ctx, cancel := context.WithCancel(context.Background())
	p := &ownPort{number: portOf(listener), cancel: cancel, server: http.Server{
		Handler: handler, BaseContext: func(net.Listener) context.Context { return ctx }, ErrorLog: quiet,
		ReadHeaderTimeout: headerLimit, IdleTimeout: stallLimit, MaxHeaderBytes: maxHeaders,
	}}
	if listener = netutil.LimitListener(listener, maxClients); secure != nil {
		listener = tls.NewListener(listener, secure)
	}
	p.serving.Go(func() {
		if err := p.server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("an exposed port has stopped listening", "error", err)
		}
	})
	return p
}

// Close frees the port, and cuts every connection.
func (p *ownPort) Close() {
	p.cancel()
	_ = p.server.Close()
	p.serving.Wait()
}
