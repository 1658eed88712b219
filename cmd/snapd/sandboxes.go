package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/internal/storage/objstore"
)

// specReader builds a Spec from a command's flags. A flag that is not given leaves its field zero or
// nil, so that the daemon can fill it in: with a default, or from the source of a copy.
type specReader func(name string) (client.Spec, error)

// specFlags adds the flags that describe any sandbox.
func specFlags(cmd *cobra.Command) specReader {
	var spec client.Spec
	var env, labels, mounts []string
	flags := cmd.Flags()
	flags.StringVar(&spec.Image, "image", "", "an OCI image, an alias or busybox:host (default python:3.11-slim, unless the daemon has another)")
	flags.StringVar(&spec.User, "user", "", "the user that jobs run as: `NAME[:GROUP]`, or numeric IDs (default the image's)")
	flags.StringVar(&spec.Workspace, "workspace", "", "a workspace, WORKSPACE@SNAPSHOT for a private fork, or s3://BUCKET/PREFIX (default a private, empty one)")
	flags.BoolVar(&spec.ReadOnly, "read-only", false, "mount WORKSPACE@SNAPSHOT or s3://BUCKET/PREFIX read-only")
	flags.StringVar((*string)(&spec.WorkspaceMode), "workspace-mode", "", "fuse, or bridge to work on the guest's disk and mirror it every few seconds (default fuse, if the guest's kernel has it)")
	flags.StringArrayVar(&mounts, "mount", nil, "mount a bucket's objects as files: `"+mountSyntax+"`; may be repeated; '' for none")
	flags.BoolVar(&spec.ShareMounts, "share-mounts", false, "allow a writable bucket mount that a copy, or a second run of the task, writes to as well")
	flags.StringVar(&spec.WorkspacePath, "workspace-path", "", "where the workspace is mounted in the guest (default /workspace)")
	flags.StringArrayVar(&spec.ReadOnlyPaths, "read-only-path", nil, "a `PATH` in the workspace that the guest cannot change; may be repeated")
	flags.StringSliceVar(&spec.Egress, "egress", nil, "a `HOST[:PORT]`, *.DOMAIN or CIDR range that the guest may reach; may be repeated; '' for none (default the daemon's)")
	flags.StringSliceVar(&spec.Secrets, "secret", nil, "the `NAME` of a secret for the jobs' environment; may be repeated; '' for none (default the daemon's)")
	flags.BoolVar(&spec.Cold, "cold", false, "boot, rather than start from the memory of a template or checkpoint")
	idle := cli.Duration(flags, "idle-pause", 0, "pause after this long idle; a call resumes it")
	ttl := cli.Duration(flags, "ttl", 0, "commit and remove after this much running time")
	expire := cli.Duration(flags, "expire-paused", 0, "remove once it has been paused, or stopped by --on-ttl, for this long")
	flags.Var((*cli.MiB)(&spec.MemoryMiB), "memory", "memory, such as 2G; a bare number counts MiB (default 512M)")
	flags.IntVar(&spec.CPUs, "cpus", 0, "virtual CPUs (default 1)")
	flags.Var((*cli.PositiveSize)(&spec.DiskBytes), "disk", "the size of the writable root disk (default 10G)")
	flags.StringArrayVarP(&env, "env", "e", nil, "`K=V` for the environment of every job; may be repeated")
	flags.StringArrayVar(&labels, "label", nil, "a label `K=V`; may be repeated")
	return func(name string) (_ client.Spec, err error) {
		if flags.Changed("cpus") && spec.CPUs == 0 {
			return spec, cli.Usagef("--cpus cannot be 0; leave it out for the default")
		}
		spec.Name = name
		spec.Lifetime = client.Lifetime{IdlePauseSeconds: idle.Seconds(), TTLSeconds: ttl.Seconds(), ExpirePausedSeconds: expire.Seconds()}
		if spec.Mounts, err = parseMounts(mounts); err != nil {
			return spec, err
		}
		if spec.Env, err = cli.Pairs("env", env); err == nil {
			spec.Labels, err = cli.Pairs("label", labels)
		}
		return spec, err
	}
}

// withFromFlag adds --from.
func withFromFlag(cmd *cobra.Command, read specReader) specReader {
	from := cmd.Flags().String("from", "", "start from `CHECKPOINT`, with its image, user, hardware and mounts and a fork of its workspace; "+
		"without --cold, give its --env and --secret again")
	return func(name string) (client.Spec, error) {
		spec, err := read(name)
		spec.From = *from
		return spec, cmp.Or(err, refuseEmpty(cmd, "from"))
	}
}

// withLastingFlags adds the flags for a sandbox that outlasts the command.
func withLastingFlags(cmd *cobra.Command, read specReader) specReader {
	flags := cmd.Flags()
	every := cli.Duration(flags, "checkpoint-every", 0, "make a checkpoint after each such stretch of running time, and keep the last three")
	recovers := flags.Bool("recover", false, "if its host dies, go on from the last checkpoint on any host; what the task did outside since then "+
		"may be done again; needs --checkpoint-every, and with a writable bucket mount --share-mounts")
	localDisk := flags.Bool("local-disk", false, "keep writes to the root disk on the host until a pause, stop or checkpoint")
	trackJobs := flags.Bool("track-jobs", false, "record the workspace before and after each job, for diff --job and restore --before-job")
	ifAbsent := flags.Bool("if-absent", false, "do nothing if a sandbox of this name already exists")
	var onTTL client.TTLAction
	var resume client.AutoResume
	choiceFlags(flags, &onTTL, &resume)
	return func(name string) (client.Spec, error) {
		spec, err := read(name)
		spec.CheckpointEverySeconds, spec.Recover, spec.LocalDisk, spec.IfAbsent = every.Seconds(), *recovers, *localDisk, *ifAbsent
		spec.TrackJobs, spec.OnTTL, spec.AutoResume = *trackJobs, onTTL, resume
		return spec, err
	}
}

// choiceFlags adds --on-ttl and --auto-resume.
func choiceFlags(flags *pflag.FlagSet, onTTL *client.TTLAction, resume *client.AutoResume) {
	flags.StringVar((*string)(onTTL), "on-ttl", "", "the `ACTION` when --ttl runs out: remove, pause or stop")
	flags.StringVar((*string)(resume), "auto-resume", "", "`WHEN` calls and ports wake it: default, always or never")
}

// refuseEmpty fails if a flag is given an empty name, which the daemon would take for no flag at all.
func refuseEmpty(cmd *cobra.Command, flag string) error {
	if f := cmd.Flags().Lookup(flag); f.Changed && f.Value.String() == "" {
		return cli.Usagef("--%s needs a name", flag)
	}
	return nil
}

// parseMounts returns nil for no --mount, and an empty list for one that is empty.
func parseMounts(texts []string) (mounts []client.Mount, _ error) {
	if slices.Equal(texts, []string{""}) {
		return []client.Mount{}, nil
	}
	for _, text := range texts {
		mount, err := parseMount(text)
		if err != nil {
			return nil, err
		}
		mounts = append(mounts, mount)
	}
	return mounts, nil
}

const mountSyntax = "s3://BUCKET/PREFIX:/PATH[:ro,endpoint=URL,profile=NAME,region=NAME,anonymous]"

// parseMount parses a --mount. Its errors do not quote the text, which may contain a key.
func parseMount(text string) (m client.Mount, err error) {
	const scheme = len("s3://")
	if !objstore.IsS3URL(text) || !strings.Contains(text[scheme:], ":/") || !utf8.ValidString(text) {
		return m, cli.Usagef("--mount takes %s", mountSyntax)
	}
	source, place, _ := strings.Cut(text[scheme:], ":/")
	path, options, _ := strings.Cut(place, ":")
	m.Source, m.Path = text[:scheme]+source, "/"+path
	for option := range strings.SplitSeq(options, ",") {
		switch name, value, _ := strings.Cut(strings.TrimSpace(option), "="); {
		case name == "" && value == "":
		case (name == "ro" || name == "rw") && value == "":
			m.ReadOnly = m.ReadOnly || name == "ro"
		case name == "endpoint" && value != "":
			m.Endpoint = value
		case name == "profile" && value != "":
			m.Profile = value
		case name == "region" && value != "":
			m.Region = value
		case name == "anonymous" && value == "":
			m.Anonymous = true
		default:
			return m, cli.Usagef("the options of --mount are ro, rw, endpoint=URL, profile=NAME, region=NAME and anonymous")
		}
	}
	return m, nil
}

func (a *app) createCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "create NAME", Short: "Create a sandbox and start it", Args: cobra.ExactArgs(1)}
	readSpec := withLastingFlags(cmd, withFromFlag(cmd, specFlags(cmd)))
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		spec, err := readSpec(args[0])
		if err != nil {
			return err
		}
		return a.printState(a.client.Create(ctx, spec))
	})
}

func (a *app) runCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "run [flags] -- COMMAND...", Short: "Run one command in a new sandbox, then remove the sandbox", Args: cobra.MinimumNArgs(1)}
	cmd.Flags().SetInterspersed(false)
	readSpec, job := withFromFlag(cmd, specFlags(cmd)), jobFlags(cmd)
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		spec, err := readSpec("run-" + strings.ToLower(rand.Text()[:10]))
		if err == nil {
			_, err = job.command(args) // validate it before starting a VM
		}
		if err != nil {
			return err
		}
		spec.LocalDisk = true // nobody will start it again
		// An interrupt must not leave behind a sandbox that was being created.
		err = finishFirst(ctx, func(ctx context.Context) error {
			_, err := a.client.Create(ctx, spec)
			if err != nil && ctx.Err() != nil {
				return errors.Join(err, errLeftBehind(spec.Name))
			}
			return err
		})
		if err != nil {
			return err
		}
		var notices []string
		remove := sync.OnceValue(func() error {
			return finishFirst(ctx, func(ctx context.Context) (err error) {
				notices, err = a.removeAfterRun(ctx, spec.Name)
				return err
			})
		})
		job.beforeReport = func() { _ = remove() } // its error is returned below
		err = a.exec(ctx, spec.Name, args, job)
		removeErr := remove()
		printNotices(os.Stderr, notices)
		return cmp.Or(removeErr, err)
	})
}

func errLeftBehind(name string) error { return fmt.Errorf("run `snapd rm %s`", name) }

func (a *app) removeAfterRun(ctx context.Context, name string) (notices []string, err error) {
	removal, err := a.client.Delete(ctx, name, client.DeleteOptions{})
	if err != nil {
		if _, gone := a.client.Sandbox(ctx, name); client.CodeOf(gone) != client.CodeNotFound {
			err = errors.Join(err, errLeftBehind(name))
		}
	}
	return removal.Notices, err
}

func (a *app) listCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the namespace's sandboxes", Args: cobra.NoArgs}
	labels := cmd.Flags().StringArray("label", nil, "only those with the label `K[=V]`; may be repeated")
	return a.remote(cmd, func(ctx context.Context, _ []string) error {
		list, err := a.client.Sandboxes(ctx, *labels...)
		if err != nil {
			return err
		}
		return a.print(list, func(w io.Writer) {
			fmt.Fprintln(w, "NAME\tSTATE\tSINCE\tWORKSPACE\tMEMORY\tHOST")
			for _, s := range list {
				fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%d MiB\t%s\n", s.Name, s.State, cli.Time(s.Changed),
					cli.Text(cmp.Or(s.Workspace, "(private)")), s.MemoryMiB, cli.Text(cmp.Or(s.Host, "-")))
			}
		})
	})
}
