package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"wsfs/internal/cli"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox"
	"wsfs/sandbox/policy"
	"wsfs/snapshot"
)

const (
	minLease = 2 * time.Second

	defaultWorkspaceQuota = 100 << 30

	// replyLimit bounds the wait for requests that need no sandbox, such as a download, after the
	// sandboxes are paused.
	replyLimit = 5 * time.Second
)

type serveOptions struct {
	listen, key string
	service     serviceFlags
	host        hostFlags
	store       volume.Config
	manager     sandbox.Options
	config      *policy.Config
	configFile  *configFile    // nil if config is from no file
	hangups     chan os.Signal // each asks to read that again
}

func (a *app) serveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "serve", Short: "Run the daemon", Args: cobra.NoArgs,
		Long: "Run the daemon. If SNAPD_API_KEY is set or the config file has keys, every request must carry one.\n" +
			"SIGTERM or SIGINT pauses the daemon's sandboxes before it exits. SIGUSR2 restarts the program, for an upgrade;\n" +
			"the sandboxes keep running, as they do after a crash. The config file is read again when it changes, and at SIGHUP.",
	}
	var o serveOptions
	flags := cmd.Flags()
	var store cli.StoreFlags
	store.Register(flags)
	flags.StringVar(&o.listen, "listen", "127.0.0.1:5555", "the `ADDR` to listen on; an address other than loopback needs an API key")
	config := flags.String("config", "", "the policy: a YAML `FILE` with keys, namespaces, secrets and caps")
	image := flags.String("default-image", "", "the `IMAGE` for a sandbox that does not name one ($SNAPD_DEFAULT_IMAGE; default "+policy.DefaultImage+")")
	o.service.register(flags)
	o.host.register(flags)
	cli.DurationVar(flags, &o.manager.Lease, "lease", volume.DefaultLease, "how long this daemon's leases last if it stops renewing them")
	cli.DurationVar(flags, &o.manager.GuestTimeout, "guest-timeout", sandbox.DefaultGuestTimeout, "how long a VM may take to answer a call")
	o.manager.WorkspaceQuota = defaultWorkspaceQuota
	flags.Var((*cli.Size)(&o.manager.WorkspaceQuota), "workspace-quota", "limit on the data in each sandbox's workspace; 0 for none")
	cli.DurationVar(flags, &o.manager.SnapshotEvery, "snapshot-every", 0, "snapshot the workspaces of running sandboxes this often, if changed")
	flags.IntVar(&o.manager.SnapshotKeep, "snapshot-keep", 24, "how many scheduled snapshots to keep for each workspace, and as many of replaced trees")
	cli.DurationVar(flags, &o.manager.SnapshotKeepFor, "snapshot-keep-for", 0, "also keep the scheduled snapshots younger than this")
	cli.DurationVar(flags, &o.manager.GCEvery, "gc-every", 0, "collect garbage this often; 0 for never (default --gc-grace, but from 1s to 1h)")
	cli.DurationVar(flags, &o.manager.GCGrace, "gc-grace", snapshot.DefaultGrace, "how long garbage waits before it is removed")
	return local(cmd, func(ctx context.Context, _ []string) (err error) {
		o.key = os.Getenv("SNAPD_API_KEY")
		if keys, set := os.LookupEnv("SNAPD_SECRET_KEYS"); set {
			if o.manager.SecretKeys, err = policy.ParseSecretKeys(keys); err != nil {
				return cli.Usagef("SNAPD_SECRET_KEYS: %w", err)
			}
		}
		if err := o.host.check(); err != nil {
			return err
		}
		switch m := o.manager; {
		case m.Lease < minLease:
			return cli.Usagef("--lease is at least %v", minLease)
		case m.GuestTimeout < time.Second:
			return cli.Usagef("--guest-timeout is at least 1s")
		case m.SnapshotKeep < 1:
			return cli.Usagef("--snapshot-keep is at least 1")
		}
		// For the Manager, zero is the default, and none is negative.
		if cmd.Flags().Changed("gc-every") {
			o.manager.GCEvery = cmp.Or(o.manager.GCEvery, -1)
		}
		o.manager.GCGrace = cmp.Or(o.manager.GCGrace, -1)
		o.config = new(policy.Config)
		if cmd.Flags().Changed("config") {
			o.configFile = &configFile{path: *config}
			if o.config, err = o.configFile.load(); err != nil {
				return cli.Usagef("%w", err)
			}
		}
		o.config.DefaultImage = cmp.Or(*image, os.Getenv("SNAPD_DEFAULT_IMAGE"))
		if o.store, err = store.Config(); err != nil {
			return err
		}
		return a.serve(ctx, o)
	})
}

func (a *app) serve(ctx context.Context, o serveOptions) error {
	defer cli.FinishFirst()() // a pause takes as long as its upload
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	upgrades := make(chan os.Signal, 1)
	signal.Notify(upgrades, syscall.SIGUSR2)
	o.hangups = make(chan os.Signal, 1)
	signal.Notify(o.hangups, syscall.SIGHUP)
	d, err := startDaemon(ctx, o)
	if err != nil {
		return err
	}
	err = a.print(map[string]string{"url": d.url}, func(w io.Writer) { fmt.Fprintln(w, "listening on", d.url) })
	for serving := err == nil; serving; {
		select {
		case <-signals:
			serving = false
		case err = <-d.failed:
			serving = false
		case <-upgrades:
			program, err := successor(ctx)
			if err != nil {
				o.store.Log.Error("cannot start again, so this daemon goes on", "error", err)
				continue
			}
			o.store.Log.Info("starting again, and leaving the sandboxes running", "program", program)
			if err := d.become(ctx, program); err != nil {
				return err
			}
			<-signals // drain the signal that ended ctx
			serving = false
		}
	}

	o.store.Log.Info("pausing all sandboxes; a second signal leaves the rest running, for the next daemon")
	ctx, giveUp := context.WithCancel(context.WithoutCancel(ctx))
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
