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
	"os"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/net/netutil"

	"wsfs/fs"
	"wsfs/internal/base/audit"
	"wsfs/internal/base/metrics"
	"wsfs/internal/cli"
	"wsfs/internal/server/api"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox"
	"wsfs/sandbox/policy"
	"wsfs/sandbox/vmm"
)

const (
	// maxConnections bounds the API's open connections. Further ones wait.
	maxConnections = 4096
	headerLimit    = 10 * time.Second
)

// serviceFlags are the settings for how other daemons and monitoring reach this daemon.
type serviceFlags struct{ advertise, hostName, metricsListen string }

func (f *serviceFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.advertise, "advertise", "", "the `URL` at which other daemons on the store reach this one (default that of --listen, if it is one address)")
	flags.StringVar(&f.hostName, "host-name", "", "the `NAME` of this host in listings; keep it across restarts (default the kernel's)")
	flags.StringVar(&f.metricsListen, "metrics-listen", "", "serve /metrics, /healthz and /readyz at this `ADDR`, with no key and no TLS")
}

var validHostName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,252}$`)

// resolve checks the flags, and fills in the host's name.
func (f *serviceFlags) resolve(secure bool) (err error) {
	if f.advertise != "" {
		u, err := api.ParseAdvertised(f.advertise)
		if err != nil {
			return cli.Usagef("--advertise: %w", err)
		} else if secure && u.Scheme != "https" {
			return cli.Usagef("--advertise: the config file has tls, so give an https URL")
		}
		f.advertise = u.String()
	}
	if f.hostName == "" {
		f.hostName, err = os.Hostname()
	} else if !validHostName.MatchString(f.hostName) {
		err = cli.Usagef("--host-name %q: give up to 253 letters, digits, '.', '_' and '-', with a letter or digit first", f.hostName)
	}
	return err
}

// advertised returns the URL for other daemons, or "" if there is none.
func (f *serviceFlags) advertised(listening string) string {
	if _, err := api.ParseAdvertised(listening); err != nil {
		return f.advertise
	}
	return cmp.Or(f.advertise, listening)
}

// service is a running daemon.
type service struct {
	url      string
	failed   chan error // receives the error that ended the listener
	server   *http.Server
	serving  atomic.Pointer[api.Handler]   // nil while it starts
	config   atomic.Pointer[policy.Config] // the one in force
	releases []func()                      // clean-ups to run once it has stopped

	// Until reloader stops, only it may use namespaces and hasKeys. It is nil without a config file.
	reloader   *reloader
	namespaces map[string]api.Namespace
	hasKeys    bool
}

func (d *service) handler() api.Handler { return *d.serving.Load() }

func (d *service) ready() error {
	if d.serving.Load() != nil {
		return d.handler().Ready()
	}
	return errors.New("the daemon is starting")
}

// access returns the API keys, and the names of the namespaces to serve.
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

func (o serveOptions) bind(keyless bool, config func() *policy.Config) (_ net.Listener, url string, err error) {
	secure, err := policy.ServerTLS(config)
	if err != nil {
		return nil, "", cli.Usagef("%w", err)
	}
	listener, err := net.Listen("tcp", o.listen)
	if err != nil {
		return nil, "", fmt.Errorf("%w; choose another address with --listen", err)
	}
	address := listener.Addr().String()
	if keyless && !api.IsLoopback(address) {
		return nil, "", errors.Join(fmt.Errorf("%s leads to %s, which is not loopback; listen on 127.0.0.1", o.listen, address), listener.Close())
	}
	listener = netutil.LimitListener(listener, maxConnections)
	if secure != nil {
		return tls.NewListener(listener, secure), "https://" + address, nil
	}
	return listener, "http://" + address, nil
}

// startDaemon starts serving the API. Without o.config, the default image is busybox:host, which
// needs no registry.
func startDaemon(ctx context.Context, o serveOptions) (_ *service, err error) {
	o.config = cmp.Or(o.config, &policy.Config{DefaultImage: boot.BusyboxHost})
	cfg, names, err := o.access()
	if err != nil {
		return nil, err
	}
	if err := o.service.resolve(o.config.TLS.Cert != ""); err != nil {
		return nil, err
	}
	d := &service{failed: make(chan error, 1), namespaces: map[string]api.Namespace{}, hasKeys: len(cfg.Keys) > 0}
	d.config.Store(o.config)
	listener, url, err := o.bind(!d.hasKeys, d.config.Load)
	if err != nil {
		return nil, err
	}
	d.url, o.config.API = url, listener.Addr().(*net.TCPAddr).AddrPort()
	defer func() {
		if err != nil {
			// Leave the adopted VMs running. A pause could fail for the same reason as the start
			// did, and end them.
			d.leave(ctx)
			clear(d.namespaces)
			err = errors.Join(err, listener.Close(), d.stop(ctx))
		}
	}()
	log := o.store.Log
	o.manager.HostName, o.manager.URL = o.service.hostName, o.service.advertised(url)
	if o.manager.URL == "" {
		log.Warn("other daemons cannot pass calls on to this one, which listens on all addresses; name one with --advertise")
	}
	if o.service.metricsListen != "" {
		_, stop, err := metrics.Listen(o.service.metricsListen, api.Probes(d.ready), log)
		if err != nil {
			return nil, err
		}
		d.releases = append(d.releases, stop)
	}
	if o.config.AuditLog != "" {
		if cfg.Audit, err = audit.Open(o.config.AuditLog, log); err != nil {
			return nil, err
		}
	}
	host, err := o.host.open(ctx, false)
	if err != nil {
		return nil, err
	}
	if err := host.CheckModules(); err != nil {
		log.Warn("guests get no kernel modules", "error", err)
	}
	o.manager.Audit = cfg.Audit
	for _, name := range names {
		n, err := o.openNamespace(ctx, host, o.config.Namespace(name))
		if err != nil {
			return nil, err
		}
		d.namespaces[name] = n
	}
	for _, n := range d.namespaces {
		n.Manager.StartScheduler()
	}
	cfg.Namespaces, cfg.Health, cfg.Log = d.namespaces, healthOf(host.Choice()), log
	cfg.Health.Host = o.manager.HostName
	log.Info("serving", "store", o.store.Store.URL, "namespaces", names, "host", o.manager.HostName, "advertise", o.manager.URL,
		"driver", cfg.Health.Driver, "accelerator", cfg.Health.Accelerator, "reason", cfg.Health.Reason)
	if o.configFile != nil {
		d.reloader = &reloader{daemon: d, opts: o, host: host}
		cfg.ConfigProblem = d.reloader.Problem
		defer d.reloader.start(ctx)
	}
	handler, release := api.New(cfg)
	d.releases = append(d.releases, release)
	d.serving.Store(&handler)
	d.server = &http.Server{
		Handler:           boundBodies(handler),
		ReadHeaderTimeout: headerLimit,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    256 << 10,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	go func() { d.failed <- d.server.Serve(listener) }()
	return d, nil
}

// boundBodies sets a deadline for reading a request's body. The server would otherwise wait for
// ever to drain a body that no route reads. Routes that read one set their own deadlines.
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

func (o serveOptions) openNamespace(ctx context.Context, host vmm.Host, rules *policy.Namespace) (api.Namespace, error) {
	if limit := int64(rules.Caps.Workspace); limit > 0 {
		o.manager.WorkspaceQuota = min(limit, cmp.Or(o.manager.WorkspaceQuota, limit))
	}
	o.manager.Policy, o.store.Namespace, o.store.Quota = rules, rules.Name(), o.manager.WorkspaceQuota
	if len(o.config.Namespaces) > 1 {
		o.store.Log = o.store.Log.With("namespace", rules.Name())
	}
	volumes, err := volume.OpenStore(ctx, o.store)
	if err != nil {
		return api.Namespace{}, err
	}
	manager, err := sandbox.Open(ctx, (*fs.Store)(volumes), host, o.manager)
	if err != nil {
		volumes.Close()
		return api.Namespace{}, err
	}
	volumes.PrepareToWrite(ctx)
	return api.Namespace{Manager: manager, Store: volumes}, nil
}

// stop pauses the sandboxes, and only then closes the server, so that their callers get an answer
// that says so.
func (d *service) stop(ctx context.Context) (err error) {
	defer objstore.CloseIdleConnections()
	for _, release := range d.releases {
		defer release()
	}
	d.reloader.stop()
	defer d.reloader.awaitClosed(ctx)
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
		_ = d.server.Close() // closes the remaining connections
	}
	return err
}
