package metrics

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"
)

// The port needs no API key, so these bound the resources that a client can tie up.
const (
	maxConnections = 64
	maxScrapes     = 8
	requestLimit   = 30 * time.Second
)

// Handler serves the metrics of this process, with those of Go's runtime.
func Handler() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes})
}

// Listen serves Handler at /metrics on addr until stop is called. It logs the URL, which shows the
// actual port if addr has port 0. If rest is not nil, it handles the requests for other paths.
func Listen(addr string, rest http.Handler, log *slog.Logger) (url string, stop func(), err error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return "", nil, fmt.Errorf("serve metrics: %w; give --metrics-listen a free HOST:PORT", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", Handler())
	if rest != nil {
		mux.Handle("/", rest)
	}
	server := &http.Server{
		Handler: mux, ReadTimeout: requestLimit, WriteTimeout: requestLimit, MaxHeaderBytes: 16 << 10,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = server.Serve(netutil.LimitListener(listener, maxConnections)) // it ends only when closed
	}()
	url = "http://" + listener.Addr().String() + "/metrics"
	log.Info("serving metrics", "url", url)
	return url, func() {
		_ = server.Close()
		<-done
	}, nil
}
