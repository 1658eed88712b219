// Package cli is the plumbing that the commands share: settings, output, errors
// and exit codes.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"

	"wsfs/internal/owner"
	"wsfs/internal/volume"
	"wsfs/tarutil"
)

// Exit codes.
const (
	exitFailure = 1
	exitUsage   = 2
)

// ExitError ends the program with this code and no message.
type ExitError int

func (e ExitError) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// Usagef returns an error that says the command line is wrong.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// Failure is an error as --json prints it. An error that is a *Failure keeps
// its code.
type Failure struct {
	Code    string         `json:"code"`
	Message string         `json:"message"`
	Member  string         `json:"member,omitempty"`
	Reason  string         `json:"reason,omitempty"`
	Holder  *volume.Holder `json:"holder,omitempty"`
}

func (f *Failure) Error() string { return f.Message }

// FailureOf describes any error.
func FailureOf(err error) *Failure {
	f := Failure{Code: owner.Code(err)}
	if known, ok := errors.AsType[*Failure](err); ok {
		f = *known
	} else if bad, ok := errors.AsType[*tarutil.Error](err); ok {
		f.Member, f.Reason = bad.Member, bad.Reason
	} else if busy, ok := errors.AsType[*volume.BusyError](err); ok {
		f.Holder = &busy.Holder
	} else if _, ok := errors.AsType[usageError](err); ok {
		f.Code = owner.Code(volume.ErrInvalid)
	}
	f.Message = err.Error()
	return &f
}

// Main runs a program and returns its exit code. It adds --json and --version.
// The commands' context ends at the first SIGINT or SIGTERM; a second one has
// its usual effect.
func Main(root *cobra.Command) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop)

	root.SilenceErrors, root.SilenceUsage, root.Version = true, true, version()
	root.PersistentFlags().Bool(jsonFlag, false, "print the result as JSON")
	started := false
	noteStart(root, &started)
	cmd, err := root.ExecuteContextC(ctx)
	if exit, ok := errors.AsType[ExitError](err); ok || err == nil {
		return int(exit)
	}
	if !started {
		err = usageError{err}
	} else if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = fmt.Errorf("interrupted: %w", err)
	}
	failure := FailureOf(err)
	if WantsJSON(cmd) {
		_ = json.NewEncoder(cmd.OutOrStdout()).Encode(map[string]*Failure{"error": failure})
	}
	fmt.Fprintf(os.Stderr, "%s: %s\n", root.Name(), printable(failure.Message))
	if _, wrong := errors.AsType[usageError](err); wrong {
		fmt.Fprintf(os.Stderr, "Usage: %s\nSee `%s --help`.\n", cmd.UseLine(), cmd.CommandPath())
	}
	if failure.Code == owner.Code(volume.ErrInvalid) {
		return exitUsage
	}
	return exitFailure
}

// noteStart lets Main tell cobra's own complaints from a command's failure.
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

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
