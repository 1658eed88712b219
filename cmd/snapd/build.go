package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/sandbox/build"
)

const buildHelp = `.
It runs FROM, RUN, COPY, ENV, ARG, USER, WORKDIR and SHELL in a temporary sandbox, and reuses the steps that have not
changed. COPY reads from DIR, without what its .dockerignore names. Progress and the steps' output go to stderr.

With --start, the checkpoint's memory holds the values of --env and --secret, so each ` + "`snapd create --from`" + ` needs
the same ones again. Without it, they are only for the steps.`

func (a *app) buildCommand() *cobra.Command {
	const short = "Make a checkpoint from a Dockerfile"
	cmd := &cobra.Command{Use: "build CHECKPOINT DIR", Short: short, Long: short + buildHelp, Args: cobra.ExactArgs(2)}
	readSpec, flags := buildSpecFlags(cmd), cmd.Flags()
	var spec client.BuildSpec
	dockerfile := flags.StringP("file", "f", "", "the `DOCKERFILE` (default DIR/Dockerfile)")
	buildArgs := flags.StringArray("build-arg", nil, "`K=V` for an ARG; may be repeated")
	flags.StringVar(&spec.Start, "start", "", "a shell `COMMAND` that is running in the checkpoint, and in each sandbox from it")
	flags.StringVar(&spec.Ready, "ready", "", "a shell `COMMAND` that succeeds once that of --start is ready")
	readyTimeout := cli.Duration(flags, "ready-timeout", build.DefaultReadyTimeout, "fail if --ready has not succeeded after this long")
	flags.BoolVar(&spec.NoCache, "no-cache", false, "run every step, and reuse none")
	flags.BoolVar(&spec.Replace, "replace", false, "replace CHECKPOINT if it exists, once all else has succeeded")
	return a.remote(cmd, func(ctx context.Context, args []string) (err error) {
		if spec.Spec, err = readSpec(args[0]); err != nil {
			return err
		}
		if spec.BuildArgs, err = cli.Pairs("build-arg", *buildArgs); err != nil {
			return err
		}
		spec.ReadyTimeoutSeconds = readyTimeout.Seconds()
		log := &buildLog{w: os.Stderr}
		made, err := a.client.BuildDir(ctx, spec, args[1], *dockerfile, log.show)
		if log.endLine(); err != nil {
			return err
		}
		return a.print(made, func(w io.Writer) { fmt.Fprintf(w, "%s is a %s checkpoint\n", made.Name, warmth(made)) })
	})
}

// buildSpecFlags is specFlags, with what they mean for a build. The daemon says why it refuses those
// that are hidden.
func buildSpecFlags(cmd *cobra.Command) specReader {
	read := specFlags(cmd)
	for _, name := range []string{"image", "workspace", "read-only", "idle-pause", "expire-paused"} {
		cmd.Flags().Lookup(name).Hidden = true
	}
	for name, usage := range map[string]string{
		"user":           "the user of sandboxes from the checkpoint: `NAME[:GROUP]`, or numeric IDs (default the last USER)",
		"cold":           "leave the memory out of the checkpoint",
		"ttl":            "end a build that runs for this long (default 6h, or the daemon's cap)",
		"env":            "`K=V` for the environment of RUN and --start; may be repeated",
		"label":          "a label `K=V` for the checkpoint; may be repeated",
		"read-only-path": "a `PATH` in the workspace that sandboxes from the checkpoint cannot change; may be repeated",
	} {
		cmd.Flags().Lookup(name).Usage = usage
	}
	return read
}

// buildLog shows a build's events. Each of its own messages begins a line.
type buildLog struct {
	w       io.Writer
	midLine bool
}

func (l *buildLog) show(e client.BuildEvent) {
	if len(e.Data) > 0 {
		_, _ = l.w.Write(e.Data) // the build does not depend on its log
		l.midLine = e.Data[len(e.Data)-1] != '\n'
		return
	}
	text := cli.Text(strings.Join(strings.Fields(e.Step+e.Note), " "))
	if e.Line > 0 {
		text = fmt.Sprintf("line %d: %s", e.Line, text)
	}
	if e.Cached {
		text += " (reused)"
	}
	l.endLine()
	fmt.Fprintln(l.w, "snapd:", text)
}

func (l *buildLog) endLine() {
	if l.midLine {
		fmt.Fprintln(l.w)
		l.midLine = false
	}
}
