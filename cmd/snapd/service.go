package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/net/netutil"

	"wsfs/internal/api"
	"wsfs/internal/audit"
	"wsfs/internal/cli"
	"wsfs/internal/image"
	"wsfs/internal/policy"
	"wsfs/internal/store"
	"wsfs/internal/volume"
	"wsfs/sandbox"
)

const (
	// maxConnections is how many the API has open before more must wait.
	maxConnections = 4096
	headerLimit    = 10 * time.Second
)

// serviceFlags say how others reach the daemon.
type serviceFlags struct{}

func (*serviceFlags) register(*pflag.FlagSet) {}

// service is a running daemon.
type service struct {
	url        string
	failed     chan error // the listener's end
	namespaces map[string]api.Namespace
	server     *http.Server
}

// access returns who may call, and the namespaces that they reach.
func (o serveOptions) access() (cfg api.Config, names []string, err error) {
	cfg.Home = cmp.Or(o.store.Namespace, volume.DefaultNamespace)
	if cfg.Keys, err = o.config.Keyring(cfg.Home, o.key); err != nil {
		return cfg, nil, cli.Usagef("%w", err)
	}
	if names = slices.Sorted(maps.Keys(o.config.Namespaces)); len(names) == 0 {
		names = []string{cfg.Home}
	}
	switch {
	case len(cfg.Keys) > 0:
	case !api.IsLoopback(o.listen):
		err = cli.Usagef("--listen %q is not a loopback address, and whoever reaches it could run commands: set SNAPD_API_KEY", o.listen)
	case !slices.Contains(names, cfg.Home):
		err = cli.Usagef("there are no keys, so callers get the namespace %q, which the config file lacks; add keys, or give --namespace", cfg.Home)
	}
	return cfg, names, err
}

func (o serveOptions) bind(keyless bool) (_ net.Listener, url string, err error) {
	var secure *tls.Config
	if files := o.config.TLS; files.Cert != "" {
		cert, err := tls.LoadX509KeyPair(files.Cert, files.Key)
		if err != nil {
			return nil, "", cli.Usagef("the config file's tls: %w", err)
		}
		secure = &tls.Config{Certificates: []tls.Certificate{cert}, MinVersion: tls.VersionTLS12}
	}
	listener, err := net.Listen("tcp", o.listen)
	if err != nil {
		return nil, "", fmt.Errorf("%w; choose another address with --listen", err)
	}
	address := listener.Addr().String()
	if keyless && !api.IsLoopback(address) {
		return nil, "", errors.Join(fmt.Errorf("%s leads to %s, which is not loopback; listen on 127.0.0.1", o.listen, address), listener.Close())
	}
	if listener = netutil.LimitListener(listener, maxConnections); secure != nil {
		return tls.NewListener(listener, secure), "https://" + address, nil
	}
	return listener, "http://" + address, nil
}

// startDaemon, given no config, needs no registry.
func startDaemon(ctx context.Context, o serveOptions) (_ *service, err error) {
	o.config = cmp.Or(o.config, &policy.Config{DefaultImage: image.BusyboxHost})
	cfg, names, err := o.access()
	if err != nil {
		return nil, err
	}
	listener, url, err := o.bind(len(cfg.Keys) == 0)
	if err != nil {
		return nil, err
	}
	o.config.API = listener.Addr().(*net.TCPAddr).AddrPort()
	d := &service{url: url, failed: make(chan error, 1), namespaces: map[string]api.Namespace{}}
	defer func() {
		if err != nil {
			err = errors.Join(err, listener.Close(), d.stop(ctx))
		}
	}()
	log := o.store.Log
	if o.config.AuditLog != "" {
		if cfg.Audit, err = audit.Open(o.config.AuditLog, log); err != nil {
			return nil, err
		}
	}
	host, err := o.host.open(ctx, false)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		o.manager.Audit = cfg.Audit
		if err := d.openNamespace(ctx, o, host, o.config.Namespace(name)); err != nil {
			return nil, err
		}
	}
	cfg.Namespaces, cfg.Health = d.namespaces, host.Health()
	log.Info("serving", "store", o.store.Store.URL, "namespaces", names,
		"driver", cfg.Health.Driver, "accelerator", cfg.Health.Accelerator, "reason", cfg.Health.Reason)
	d.server = &http.Server{
		Handler:           boundBodies(api.New(cfg)),
		ReadHeaderTimeout: headerLimit,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    256 << 10,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	go func() { d.failed <- d.server.Serve(listener) }()
	return d, nil
}

// boundBodies ends the wait for a body that no route reads, which the server
// would otherwise drain for ever. Routes that read one set their own deadlines.
func boundBodies(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		bound := func() { _ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(headerLimit)) }
		if r.ContentLength != 0 {
			bound()
			defer bound()
		}
		next.ServeHTTP(w, r)
	})
}

func (d *service) openNamespace(ctx context.Context, o serveOptions, host *sandbox.Host, rules *policy.Namespace) error {
	if limit := int64(rules.Caps.Workspace); limit > 0 {
		o.manager.WorkspaceQuota = min(limit, cmp.Or(o.manager.WorkspaceQuota, limit))
	}
	o.manager.Policy, o.store.Namespace, o.store.Quota = rules, rules.Name(), o.manager.WorkspaceQuota
	if len(o.config.Namespaces) > 1 {
		o.store.Log = o.store.Log.With("namespace", rules.Name())
	}
	volumes, err := volume.OpenStore(ctx, o.store)
	if err != nil {
		return err
	}
	manager, err := sandbox.Open(ctx, volumes, host, o.manager)
	if err != nil {
		volumes.Close()
		return err
	}
	d.namespaces[rules.Name()] = api.Namespace{Manager: manager, Store: volumes, Policy: rules}
	return nil
}

// stop pauses the sandboxes first, so that their callers are told of it.
func (d *service) stop(ctx context.Context) (err error) {
	defer store.CloseIdleConnections()
	var closing sync.WaitGroup
	errs := make(chan error, len(d.namespaces))
	for _, n := range d.namespaces {
		defer n.Store.Close()
		closing.Go(func() { errs <- n.Manager.Close(ctx) })
	}
	closing.Wait()
	for range d.namespaces {
		err = errors.Join(err, <-errs)
	}
	ctx, cancel := context.WithTimeout(ctx, replyLimit)
	defer cancel()
	if d.server != nil && d.server.Shutdown(ctx) != nil {
		_ = d.server.Close() // cuts what is left
	}
	return err
}
