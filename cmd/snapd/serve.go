package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"wsfs/internal/api"
	"wsfs/internal/cli"
	"wsfs/internal/volume"
	"wsfs/sandbox"
	"wsfs/snapshot"
)

const (
	minLease = 2 * time.Second

	defaultWorkspaceQuota = 100 << 30

	// pauseLimit bounds a shutdown, and replyLimit the wait after it for
	// requests that need no sandbox, such as a download.
	pauseLimit = 10 * time.Minute
	replyLimit = 5 * time.Second
)

type serveOptions struct {
	listen, key string
	host        hostFlags
	store       volume.Config
	manager     sandbox.Options
}

func (a *app) serveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "serve", Short: "Run the daemon", Args: cobra.NoArgs,
		Long: "Run the daemon. If SNAPD_API_KEY is set, every request must carry it.\n" +
			"SIGTERM or SIGINT pauses the daemon's sandboxes before it exits.",
	}
	var o serveOptions
	flags := cmd.Flags()
	var store cli.StoreFlags
	store.Register(flags)
	flags.StringVar(&o.listen, "listen", "127.0.0.1:5555", "the `ADDR` to listen on; any but loopback needs SNAPD_API_KEY")
	o.host.register(flags)
	flags.DurationVar(&o.manager.Lease, "lease", volume.DefaultLease, "how long this daemon's leases outlast it")
	flags.DurationVar(&o.manager.GuestTimeout, "guest-timeout", sandbox.DefaultGuestTimeout, "how long a VM may take to answer a call")
	o.manager.WorkspaceQuota = defaultWorkspaceQuota
	flags.Var((*cli.Size)(&o.manager.WorkspaceQuota), "workspace-quota", "limit on the data in each sandbox's workspace; 0 for none")
	flags.DurationVar(&o.manager.SnapshotEvery, "snapshot-every", 0, "snapshot the named workspaces of running sandboxes this often, if changed")
	flags.IntVar(&o.manager.SnapshotKeep, "snapshot-keep", 24, "how many scheduled snapshots to keep of a workspace")
	flags.DurationVar(&o.manager.SnapshotKeepFor, "snapshot-keep-for", 0, "also keep the scheduled snapshots younger than this")
	flags.DurationVar(&o.manager.GCEvery, "gc-every", 0, "collect garbage this often")
	flags.DurationVar(&o.manager.GCGrace, "gc-grace", snapshot.DefaultGrace, "how long garbage waits before it is removed")
	return local(cmd, func(ctx context.Context, _ []string) (err error) {
		o.key = os.Getenv("SNAPD_API_KEY")
		if err := o.host.check(); err != nil {
			return err
		}
		switch m := o.manager; {
		case m.Lease < minLease:
			return cli.Usagef("--lease is at least %v", minLease)
		case m.GuestTimeout < time.Second:
			return cli.Usagef("--guest-timeout is at least 1s")
		case min(m.SnapshotEvery, m.SnapshotKeepFor, m.GCEvery, m.GCGrace) < 0 || m.SnapshotKeep < 1:
			return cli.Usagef("a schedule's times cannot be negative, and --snapshot-keep is at least 1")
		case o.key == "" && !api.IsLoopback(o.listen):
			return cli.Usagef("--listen %q is not a loopback address, and whoever reaches it could run commands: set SNAPD_API_KEY", o.listen)
		}
		if o.store, err = store.Config(); err != nil {
			return err
		}
		return a.serve(ctx, o)
	})
}

func (a *app) serve(ctx context.Context, o serveOptions) error {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	d, err := startDaemon(ctx, o)
	if err != nil {
		return err
	}
	if err = a.print(map[string]string{"url": d.url}, func(w io.Writer) { fmt.Fprintln(w, "listening on", d.url) }); err == nil {
		select {
		case <-signals:
		case err = <-d.failed:
		}
	}

	o.store.Log.Info("pausing all sandboxes; a second signal gives that up")
	ctx, giveUp := context.WithTimeout(context.WithoutCancel(ctx), pauseLimit)
	defer giveUp()
	go func() {
		select {
		case <-signals:
			giveUp()
		case <-ctx.Done():
		}
	}()
	return errors.Join(err, d.stop(ctx))
}

// service is a running daemon.
type service struct {
	url     string
	failed  chan error // the listener's end
	store   *volume.Store
	manager *sandbox.Manager
	server  *http.Server
}

func startDaemon(ctx context.Context, o serveOptions) (_ *service, err error) {
	listener, err := net.Listen("tcp", o.listen)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another address with --listen", err)
	}
	defer func() {
		if err != nil {
			_ = listener.Close()
		}
	}()
	if o.key == "" && !api.IsLoopback(listener.Addr().String()) {
		return nil, fmt.Errorf("%s leads to %s, which is not loopback; listen on 127.0.0.1", o.listen, listener.Addr())
	}
	host, err := o.host.open(ctx, false)
	if err != nil {
		return nil, err
	}
	d := &service{url: "http://" + listener.Addr().String(), failed: make(chan error, 1)}
	if d.store, err = volume.OpenStore(ctx, o.store); err != nil {
		return nil, err
	}
	if d.manager, err = sandbox.Open(ctx, d.store, host, o.manager); err != nil {
		d.store.Close()
		return nil, err
	}
	health, log := host.Health(), d.store.Log()
	log.Info("serving", "store", d.store.Config().Store.URL, "namespace", d.store.Config().Namespace,
		"driver", health.Driver, "accelerator", health.Accelerator, "reason", health.Reason)
	d.server = &http.Server{
		Handler:           api.New(api.Config{Manager: d.manager, Store: d.store, Health: health, Key: o.key}),
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    256 << 10,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	go func() { d.failed <- d.server.Serve(listener) }()
	return d, nil
}

// stop pauses the sandboxes first, so that their callers are told of it.
func (d *service) stop(ctx context.Context) error {
	defer d.store.Close()
	err := d.manager.Close(ctx)
	ctx, cancel := context.WithTimeout(ctx, replyLimit)
	defer cancel()
	if d.server.Shutdown(ctx) != nil {
		_ = d.server.Close() // cuts what is left
	}
	return err
}
