package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"wsfs/fs"
	"wsfs/internal/base/metrics"
	"wsfs/internal/cli"
	"wsfs/internal/fuse/bucketfs"
	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/keeper"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/snapshot"
)

// mounted is the result of the mount command.
type mounted struct {
	Workspace  string   `json:"workspace,omitempty"`
	Bucket     string   `json:"bucket,omitempty"`
	Mountpoint string   `json:"mountpoint"`
	Created    bool     `json:"created"`
	ReadOnly   bool     `json:"read_only"`
	PID        int      `json:"pid"`
	Log        string   `json:"log,omitempty"`
	Problems   []string `json:"problems,omitempty"`
}

func (m mounted) print(cmd *cobra.Command) error {
	for _, problem := range m.Problems {
		fmt.Fprintln(cmd.ErrOrStderr(), "wsfs:", problem)
	}
	return cli.Print(cmd, m, func(w io.Writer) {
		if m.Created {
			fmt.Fprintf(w, "created workspace %s\n", m.Workspace)
		}
		how := ""
		if m.ReadOnly {
			how = ", read-only"
		}
		fmt.Fprintf(w, "mounted %s on %s%s\n", cli.Text(m.Workspace+m.Bucket), cli.Text(m.Mountpoint), how)
	})
}

// mountRequest is the arguments and flags of the mount command.
type mountRequest struct {
	source, dir    string
	opts           fs.MountOptions
	bucket         fs.BucketOptions
	owner          cli.OwnerFlag
	gc             snapshot.AutoGC
	foreground     bool
	fsync          string
	metricsAddress string
}

func mountCommand() *cobra.Command {
	var r mountRequest
	cmd := &cobra.Command{
		Use:   "mount WORKSPACE[@SNAPSHOT]|s3://BUCKET/PREFIX DIR",
		Short: "Mount a workspace, creating it if it is new, or a bucket's objects",
		Long:  "Mount a workspace, creating it if it is new, or show a bucket's ordinary objects as files.\nReturns once DIR is usable. SIGTERM makes the serving process commit and unmount; if it is killed, another takes over.",
		Args:  cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			r.source, r.dir = args[0], args[1]
			if err := r.applyFlags(cmd); err != nil {
				return err
			}
			return r.run(cmd)
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&r.foreground, "foreground", false, "stay until the mount ends, and log to stderr")
	flags.StringVar(&r.metricsAddress, "metrics-listen", "", "serve Prometheus metrics at /metrics of this `ADDR`")
	flags.BoolVar(&r.opts.ReadOnly, "read-only", false, "refuse changes; take no lease, and show a workspace as it is now")
	flags.BoolVar(&r.opts.Follow, "follow", false, "with --read-only: keep showing the changes that are made elsewhere")
	flags.StringVar(&r.fsync, "fsync", "store", "what fsync waits for: store, or local for this host's disk")
	flags.Var((*cli.Size)(&r.opts.Quota), "quota", "limit on the data in the workspace")
	flags.Var(&r.owner, "owner", "show the workspace's owner as this one (default for a user other than root: that user)")
	cli.DurationVar(flags, &r.opts.Wait, "wait", 0, "wait this long for another writer to let go")
	flags.BoolVar(&r.opts.TakeOver, "take-over", false, "replace another writer; what it has not committed goes to a recovery workspace")
	cli.DurationVar(flags, &r.opts.Lease, "lease", volume.DefaultLease, "how long others wait if this writer goes silent")
	cli.DurationVar(flags, &r.opts.SyncTimeout, "sync-timeout", volume.DefaultSyncTimeout, "how long fsync, sync and unmount wait for a store that accepts nothing")
	cli.DurationVar(flags, &r.gc.Every, "gc-every", snapshot.DefaultGCEvery, "collect the namespace's garbage if nobody has for this long; 0 never does")
	cli.DurationVar(flags, &r.gc.Grace, "gc-grace", snapshot.DefaultGrace, "how long garbage waits before it is removed")
	flags.StringVar(&r.bucket.Profile, "profile", "", "for a bucket: the AWS profile with its keys ($AWS_PROFILE)")
	flags.BoolVar(&r.bucket.Anonymous, "anonymous", false, "for a public bucket: send no keys")
	cli.DurationVar(flags, &r.bucket.Refresh, "refresh", bucketfs.DefaultRefresh, "for a bucket: how soon the changes of others show")
	r.bucket.SpoolSize = bucketfs.DefaultSpoolLimit
	flags.Var((*cli.PositiveSize)(&r.bucket.SpoolSize), "spool-size", "for a bucket: local disk for the files being written")
	return cmd
}

func (r *mountRequest) isBucket() bool { return objstore.IsS3URL(r.source) }

// applyFlags checks the flags, and completes the options from them.
func (r *mountRequest) applyFlags(cmd *cobra.Command) error {
	switch {
	case r.fsync != "store" && r.fsync != "local":
		return cli.Usagef("--fsync %q: give store or local", r.fsync)
	case r.opts.Lease < time.Second || r.opts.SyncTimeout <= 0 || r.bucket.Refresh <= 0:
		return cli.Usagef("--lease must be at least 1s, and --sync-timeout and --refresh above zero")
	case r.gc.Every < 0 || r.gc.Grace < 0:
		return cli.Usagef("--gc-every and --gc-grace cannot be negative")
	case r.opts.Follow && !r.isBucket() && (!r.opts.ReadOnly || strings.Contains(r.source, "@")):
		return cli.Usagef("--follow needs --read-only, and a workspace rather than a snapshot")
	case r.bucket.Anonymous && r.bucket.Profile != "":
		return cli.Usagef("--anonymous sends no keys, so it takes no --profile")
	}
	r.opts.FsyncLocal, r.opts.Owner = r.fsync == "local", r.owner.Value
	r.bucket.ReadOnly, r.bucket.Owner, r.bucket.SyncTimeout = r.opts.ReadOnly, r.opts.Owner, r.opts.SyncTimeout
	return checkFlagsFit(cmd, r.isBucket())
}

// run does this process's part of a mount. Up to three processes run the command with
// the same arguments. The user's starts a keeper in the background, or with
// --foreground is the keeper. The keeper starts a server, and another if that one dies.
// Only the server handles FUSE requests: follow runServer.
func (r *mountRequest) run(cmd *cobra.Command) error {
	cfg, err := settings.Config()
	if err != nil {
		return err
	}
	ctx, isServer := keeper.Attach(cmd.Context())
	successor := isServer && asSuccessor(&cfg)
	logName, err := r.logName(cfg.Namespace)
	if err != nil {
		return err
	}
	switch {
	case isServer && isBackground():
		return serveInBackground(cfg, logName, successor, func(cfg volume.Config, ready func(mounted) error) error {
			return r.runServer(ctx, cfg, successor, ready)
		})
	case isServer:
		return r.runServer(ctx, cfg, successor, func(m mounted) error { return m.print(cmd) })
	case isBackground():
		return keepInBackground(cfg, logName, func(cfg volume.Config, reports *os.File) error {
			return runKeeper(ctx, cfg, r.source, r.dir, reports)
		})
	case r.foreground:
		return runKeeper(ctx, cfg, r.source, r.dir, nil)
	}
	m, err := startBackground(ctx)
	if err != nil {
		return err
	}
	return m.print(cmd)
}

// logName checks the source, and returns the name of its log file.
func (r *mountRequest) logName(namespace string) (string, error) {
	if r.isBucket() {
		bucket, _, err := objstore.ParseS3URL(r.source)
		return fmt.Sprintf("s3.%s.%.4x", bucket, sha256.Sum256([]byte(r.source))), err
	}
	_, err := volume.ParseSpec(r.source)
	return namespace + "." + r.source, err
}

// runServer serves the mount until it ends. Only the first server calls ready.
func (r *mountRequest) runServer(ctx context.Context, cfg volume.Config, successor bool, ready func(mounted) error) error {
	if successor {
		ready = func(m mounted) error {
			cfg.Log.Info("took over from the serving process that died", "mountpoint", m.Mountpoint, "pid", m.PID)
			return nil
		}
	}
	if r.metricsAddress != "" {
		_, stop, err := metrics.Listen(r.metricsAddress, nil, cfg.Log)
		switch {
		case err == nil:
			defer stop()
		case successor:
			cfg.Log.Warn("there will be no metrics", "error", err)
		default:
			return err
		}
	}
	if r.isBucket() {
		return serveBucket(ctx, cfg, r.source, r.dir, r.bucket, ready)
	}
	return serveWorkspace(ctx, cfg, r.source, r.dir, r.opts, r.gc, ready)
}

// checkFlagsFit refuses the flags that are for the other kind of mount.
func checkFlagsFit(cmd *cobra.Command, isBucket bool) error {
	others, kind := []string{"profile", "anonymous", "refresh", "spool-size"}, "a bucket mount, s3://BUCKET/PREFIX"
	if isBucket {
		others, kind = []string{"follow", "fsync", "quota", "wait", "take-over", "lease", "gc-every", "gc-grace"}, "a workspace"
	}
	for _, name := range others {
		if cmd.Flags().Changed(name) {
			return cli.Usagef("--%s is only for %s", name, kind)
		}
	}
	return nil
}

// serveWorkspace mounts, calls ready, and returns once the mount is gone.
func serveWorkspace(ctx context.Context, cfg volume.Config, spec, dir string, opts fs.MountOptions, gc snapshot.AutoGC, ready func(mounted) error) error {
	tuneRuntime()
	s, err := volume.OpenStore(ctx, cfg)
	if err != nil {
		return err
	}
	defer s.Close()
	m, err := (*fs.Store)(s).Mount(ctx, spec, dir, opts)
	if err != nil {
		return err
	}
	if !m.Status().ReadOnly {
		defer startGC(ctx, s, gc)() // which is stopped only once the unmount has been answered
	}
	dir = m.Status().Mountpoint
	saveMountRecord(cfg, dir)
	defer removeMountRecord(cfg, dir)
	return runUntilUnmounted(ctx, cfg, m, m.Created(), m.Shutdown, ready)
}

// serveBucket is serveWorkspace for a bucket mount.
func serveBucket(ctx context.Context, cfg volume.Config, url, dir string, opts fs.BucketOptions, ready func(mounted) error) error {
	tuneRuntime()
	opts.Endpoint, opts.Store, opts.StateDir, opts.Log = cfg.Store.Endpoint, cfg.Store.URL, cfg.StateDir, cfg.Log
	opts.Region, opts.SSE = cfg.Store.Region, cfg.Store.SSE
	m, err := fs.MountBucket(ctx, url, dir, opts)
	if err != nil {
		return err
	}
	shutdown := func(ctx context.Context) error { return m.Unmount(ctx, true) }
	return runUntilUnmounted(ctx, cfg, m, false, shutdown, ready)
}

type anyMount interface {
	Status() fs.Status
	WhyUmountDoesNotWait() error
	Wait() error
}

// runUntilUnmounted announces a mount, and calls shutdown when ctx ends.
func runUntilUnmounted(ctx context.Context, cfg volume.Config, m anyMount, created bool, shutdown func(context.Context) error, ready func(mounted) error) error {
	status := m.Status()
	if err := m.WhyUmountDoesNotWait(); err != nil {
		status.Problems = append(status.Problems, "`umount` and `sync -f` will not wait for the store, so use `wsfs unmount` and `wsfs sync`: "+err.Error())
	}
	// After SIGTERM, the process waits for the last commit however long the store needs.
	// Anything else may be cut short, such as a report to a pipe that nobody reads.
	committed := cli.FinishFirst()
	go func() {
		defer committed()
		_ = m.Wait() // its error is returned below
	}()
	defer context.AfterFunc(ctx, func() {
		if err := shutdown(context.WithoutCancel(ctx)); err != nil && !device.Dead(status.Mountpoint) {
			cfg.Log.Warn("unmount", "error", err)
		}
	})()
	// Leave the working directory, so that it can be unmounted.
	if err := errors.Join(os.Chdir("/"), ready(mounted{
		Workspace: status.Workspace, Bucket: status.Bucket, Mountpoint: status.Mountpoint,
		Created: created, ReadOnly: status.ReadOnly, PID: os.Getpid(), Problems: status.Problems,
	})); err != nil {
		cfg.Log.Warn("cannot report that the mount is ready", "error", err)
	}
	return m.Wait()
}

// mountMemory is the soft limit on the memory of a mount's server.
const mountMemory = 240 << 20

// tuneRuntime suits the runtime to a process that serves one mount, unless the
// user has chosen otherwise.
func tuneRuntime() {
	if os.Getenv("GOMAXPROCS") == "" {
		// With spare Ps, the FUSE read loop never queues behind a commit's workers in
		// Go's scheduler. The kernel shares the cores instead, in much finer slices.
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 2)
	}
	if os.Getenv("GOGC") == "" && os.Getenv("GOMEMLIMIT") == "" {
		debug.SetGCPercent(300)
		debug.SetMemoryLimit(mountMemory)
	}
}

func syncCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "sync DIR",
		Short: "Return once everything written to a mount is in the store or the bucket",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := fs.Sync(cmd.Context(), args[0]); err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{"synced": args[0]}, func(io.Writer) {})
		},
	}
}

func unmountCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:     "unmount DIR",
		Aliases: []string{"umount"},
		Short:   "Commit everything, unmount and release the workspace",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			err := fs.Unmount(cmd.Context(), args[0], force)
			if errors.Is(err, fs.ErrDeadMount) {
				err = unmountDead(cmd.Context(), args[0])
			}
			if err != nil {
				return err
			}
			return cli.Print(cmd, map[string]string{"unmounted": args[0]}, func(io.Writer) {})
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "unmount even if programs use DIR or the store is away; what is not stored stays in the state directory")
	return cmd
}
