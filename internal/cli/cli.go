// Package cli is the plumbing that the commands share: settings, output, errors
// and exit codes.
package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime/pprof"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/version"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
)

// Program has the settings that a program may change before it calls Main.
var Program = struct {
	Formats     map[string]int // for --version
	Completions Completions
	// StopLimit is how long a command may keep running after SIGINT or SIGTERM. Zero means no
	// limit.
	StopLimit time.Duration
}{Formats: map[string]int{"store": objstore.Version, "workspace": volume.NewestHead}}

// Main runs a program and returns its exit code. It adds --json, --version and
// shell completion.
//
// The commands' context ends at the first SIGINT or SIGTERM; a second one has
// its usual effect. See also Program.StopLimit.
func Main(root *cobra.Command) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	returned := make(chan struct{})
	defer close(returned)
	context.AfterFunc(ctx, func() {
		stop()
		if Program.StopLimit > 0 {
			enforceStopLimit(root, returned)
		}
	})

	root.SilenceErrors, root.SilenceUsage = true, true
	root.PersistentFlags().Bool(jsonFlag, false, "print the result as JSON")
	root.Flags().Bool("version", false, "print the version, and those of the stored formats")
	// After a command's name, --version may be meant for a program in a guest.
	if cmd, args, err := root.Find(os.Args[1:]); err == nil && cmd == root {
		if asked, err := version.Of(root.Name(), Program.Formats).Print(os.Stdout, args); err != nil {
			return exitFailure
		} else if asked {
			return 0
		}
	}
	addCompletion(root, os.Args[1:])
	defer profile()()
	started := false
	noteStart(root, &started)
	cmd, err := executeOffMainThread(ctx, root)
	if exit, ok := errors.AsType[ExitError](err); ok || err == nil {
		return int(exit)
	}
	if write, ok := errors.AsType[*os.PathError](err); ok && write.Path == os.Stdout.Name() && errors.Is(write, syscall.EPIPE) {
		return exitBrokenPipe
	}
	if !started {
		err = usageError{err}
	} else if ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx))) {
		err = interrupted(err)
	}
	failure := FailureOf(err)
	// Parsing stops at the first wrong argument, which may come before --json.
	report(cmd, failure, WantsJSON(cmd) || !started && slices.Contains(os.Args, "--"+jsonFlag))
	if _, wrong := errors.AsType[usageError](err); wrong && !logging.json {
		fmt.Fprintf(os.Stderr, "Usage: %s\nSee `%s --help`.\n", cmd.UseLine(), cmd.CommandPath())
	}
	if failure.ErrorCode() == errcode.Invalid {
		return exitUsage
	}
	return exitFailure
}

func report(cmd *cobra.Command, failure *Failure, asJSON bool) {
	Say(cmd.Root().Name(), slog.LevelError, failure.Message)
	if asJSON {
		_ = printJSON(cmd.OutOrStdout(), map[string]*Failure{"error": failure})
	}
}

// interrupted shortens a cancelled command's error to "interrupted", unless the user must act on
// it: changes were not stored, or cleaning up failed too.
func interrupted(err error) error {
	if _, unsaved := errors.AsType[*volume.NotDurableError](err); unsaved || strings.Contains(err.Error(), "\n") {
		return fmt.Errorf("interrupted: %w", err)
	}
	return errcode.New(errcode.Interrupted, "interrupted")
}

// noteStart sets *started when a command begins to run, so that Main can tell cobra's usage errors
// from a command's failure.
func noteStart(cmd *cobra.Command, started *bool) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			return run(cmd, args)
		}
	}
	for _, sub := range cmd.Commands() {
		noteStart(sub, started)
	}
}

// profile writes a CPU profile of the whole run to PREFIX.PID, if the variable
// WSFS_CPU_PROFILE gives a prefix.
func profile() (stop func()) {
	prefix := os.Getenv("WSFS_CPU_PROFILE")
	if prefix == "" {
		return func() {}
	}
	f, err := os.Create(fmt.Sprintf("%s.%d", prefix, os.Getpid()))
	if err == nil {
		err = pprof.StartCPUProfile(f)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "no CPU profile:", err)
	}
	return func() {
		pprof.StopCPUProfile()
		_ = f.Close()
	}
}
