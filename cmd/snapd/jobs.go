package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"wsfs/client"
	"wsfs/internal/cli"
)

// The exit statuses for a job that has none of its own. They match those of timeout(1) and the
// shells.
const (
	statusStillRuns = 123 // `snapd wait` timed out, and the job is still running
	statusTimedOut  = 124
	statusNoDaemon  = 125
	statusCannotRun = 126
	statusNoCommand = 127
	statusSignalled = 128
)

type jobOptions struct {
	cmd     *cobra.Command
	stdin   bool
	tty     bool
	script  bool
	service bool
	user    string
	dir     string
	env     []string
	timeout time.Duration

	// beforeReport is called once the job has ended or we have detached from it, before anything is
	// printed about that, since printing may block.
	beforeReport func()
}

func jobFlags(cmd *cobra.Command) *jobOptions {
	o := &jobOptions{cmd: cmd, beforeReport: func() {}}
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		if _, unknown := errors.AsType[*pflag.NotExistError](err); unknown {
			return fmt.Errorf("%w; if it is meant for the guest's command, put -- before that command", err)
		}
		return err
	})
	cmd.Flags().BoolVarP(&o.stdin, "interactive", "i", false, "pass stdin to the command")
	cmd.Flags().BoolVarP(&o.tty, "tty", "t", false, "run the command on a terminal; with -i, type Enter ~ . to detach")
	cmd.Flags().BoolVarP(&o.script, "script", "c", false, "COMMAND is one script, for sh -c")
	cmd.Flags().StringVar(&o.dir, "dir", "", "the working directory (default the image's WORKDIR, or the workspace)")
	cli.DurationVar(cmd.Flags(), &o.timeout, "timeout", 0, "kill the job after this much running time; 0 is never (default 5m, unless detached or -it)")
	return o
}

func (o *jobOptions) command(argv []string) (client.Command, error) {
	env, err := cli.Pairs("env", o.env)
	command := client.Command{Argv: argv, Env: env, Dir: o.dir, User: o.user, TimeoutSeconds: o.timeout.Seconds(), Service: o.service}
	if o.script && len(argv) != 1 {
		return command, cli.Usagef("--script takes one argument; put the script in quotes")
	} else if o.script {
		command.Argv, command.Script = nil, cmp.Or(argv[0], ":")
	}
	if o.tty {
		command.Terminal = new(terminalSize())
		if kind := os.Getenv("TERM"); err == nil && kind != "" && env["TERM"] == "" {
			env["TERM"] = kind
		}
	}
	if o.timeout == 0 && o.cmd.Flags().Changed("timeout") {
		command.TimeoutSeconds = client.NoTimeout
	}
	return command, err
}

func (a *app) execCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "exec NAME -- COMMAND...", Short: "Run a command in a sandbox, and exit with its status", Args: cobra.MinimumNArgs(2)}
	job := jobFlags(cmd)
	cmd.Flags().StringArrayVarP(&job.env, "env", "e", nil, "`K=V` for the command's environment; may be repeated")
	cmd.Flags().BoolVar(&job.service, "service", false, "let the sandbox pause when idle even while this job runs; implies --detach")
	cmd.Flags().StringVarP(&job.user, "user", "u", "", "the user to run as: `NAME[:GROUP]`, or numeric IDs (default the sandbox's)")
	openStdin := cmd.Flags().Bool("open-stdin", false, "keep stdin open for attach -i; implies --detach")
	detach := cmd.Flags().Bool("detach", false, "print the job's ID and return at once")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		if !*detach && !job.service && !*openStdin {
			return a.exec(ctx, args[0], args[1:], job)
		}
		command, err := job.command(args[1:])
		if err != nil {
			return err
		} else if job.stdin && !job.tty {
			return cli.Usagef("a detached job cannot take stdin from here; give --open-stdin, then run `snapd attach -i`")
		}
		command.Stdin = *openStdin
		started, err := a.client.Detach(ctx, args[0], command)
		if err != nil {
			return a.jobFailure(err)
		}
		warnIfNotRecorded(started)
		return a.print(started, func(w io.Writer) { fmt.Fprintln(w, started.ID) })
	})
}

func (a *app) exec(ctx context.Context, sandbox string, argv []string, o *jobOptions) error {
	command, err := o.command(argv)
	if err != nil {
		return err
	}
	if o.tty && o.stdin && a.atTerminal() {
		job, err := a.client.Detach(ctx, sandbox, command)
		if err != nil {
			return a.jobFailure(err)
		}
		ended, err := a.attachTerminal(ctx, sandbox, job.ID)
		o.beforeReport()
		return a.finishTerminal(ended, err, o.attachHint(sandbox, job.ID))
	}
	// Pass an interrupt on to the job. This command then ends when the job does.
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	defer signal.Stop(signals)
	if err := context.Cause(ctx); err != nil {
		return err
	}
	ctx, leave := context.WithCancelCause(context.WithoutCancel(ctx))
	defer leave(nil)
	started := make(chan string, 1)
	go a.forwardSignals(ctx, signals, sandbox, started, leave)
	// Get an error from a closed stdout, rather than being killed by SIGPIPE.
	signal.Ignore(syscall.SIGPIPE)

	streams, result := a.streams()
	var id atomic.Value
	streams.Started = func(job client.Job) {
		id.Store(job.ID)
		started <- job.ID
	}
	if o.stdin {
		streams.Stdin = os.Stdin
	}
	result.Job, err = followUntil(ctx, func() (client.Job, error) { return a.client.Exec(ctx, sandbox, command, streams) })
	job, _ := id.Load().(string)
	brokenPipe := errors.Is(err, syscall.EPIPE) && !errors.Is(err, client.ErrDisconnected)
	if brokenPipe && a.client.Signal(ctx, sandbox, job, int(syscall.SIGPIPE)) == nil {
		return cli.ExitError(statusSignalled + syscall.SIGPIPE)
	}
	o.beforeReport()
	if err == nil {
		return a.finish(result.Job, result)
	}
	if job != "" && client.CodeOf(err) != client.CodeNotFound {
		err = fmt.Errorf("%w%s", err, o.attachHint(sandbox, job))
	}
	return a.jobFailure(err)
}

// attachHint returns the end of a message that says how to attach to a job again. `snapd run` gets
// none, because its sandbox is about to be removed.
func (o *jobOptions) attachHint(sandbox, job string) string {
	if o.cmd.Name() == "run" {
		return ""
	}
	return attachHint(sandbox, job)
}

func attachHint(sandbox, job string) string {
	return fmt.Sprintf("; if job %s is still running, use `snapd attach %s %[1]s`", job, sandbox)
}

// jobFailure gives an error an exit status that distinguishes it from a job that ran and failed.
func (a *app) jobFailure(err error) error {
	switch code := client.CodeOf(err); {
	case code == client.CodeNoCommand:
		return a.exitWith(statusNoCommand, err)
	case code == client.CodeCannotRun:
		return a.exitWith(statusCannotRun, err)
	case errors.Is(err, client.ErrDisconnected):
		return a.exitWith(statusNoDaemon, &cli.Failure{Code: "disconnected", Message: err.Error()})
	}
	return err
}

// forwardSignals passes the first signal to the job. It detaches on the second, or if the job is
// still running jobGrace after a SIGTERM.
func (a *app) forwardSignals(ctx context.Context, signals <-chan os.Signal, sandbox string, started <-chan string, leave context.CancelCauseFunc) {
	var overdue <-chan time.Time
	var first syscall.Signal
	var job string
	for {
		select {
		case <-ctx.Done():
			return
		case <-overdue:
			leave(fmt.Errorf("terminated, and the job did not end within %v of its SIGTERM", jobGrace))
			return
		case job = <-started:
		case got := <-signals:
			if first != 0 {
				leave(errors.New("interrupted twice"))
				return
			}
			first, _ = got.(syscall.Signal)
			if first == syscall.SIGTERM {
				overdue = time.After(jobGrace)
			}
		}
		if first != 0 && job != "" {
			go func(job string, signal int) {
				if err := a.client.Signal(ctx, sandbox, job, signal); err != nil {
					leave(err)
				}
			}(job, int(first))
		}
	}
}

// streams sends a job's output to this process's stdout and stderr, or with --json into the result.
func (a *app) streams() (client.Streams, *client.Result) {
	result := &client.Result{Stdout: []byte{}, Stderr: []byte{}}
	if a.json() {
		stdout, stderr := result.Writers(client.MaxOutput)
		return client.Streams{Stdout: stdout, Stderr: stderr, Dropped: func(string, int64) { result.Truncated = true }}, result
	}
	return client.Streams{Stdout: os.Stdout, Stderr: os.Stderr, Dropped: func(stream string, bytes int64) {
		fmt.Fprintf(os.Stderr, "snapd: %d bytes of %s were dropped while nobody read them\n", bytes, stream)
	}}, result
}

// finish prints result if --json was given, and exits with the job's status.
func (a *app) finish(job client.Job, result any) error {
	warnIfNotRecorded(job)
	switch err := a.print(result, func(io.Writer) {}); {
	case err != nil:
		return err
	case job.TimedOut && job.Done:
		progress("job " + job.ID + " timed out and was killed; --timeout gives more time")
		return cli.ExitError(statusTimedOut)
	case job.Interrupted:
		progress("job " + job.ID + " was running when its VM ended")
		return cli.ExitError(job.ExitCode)
	case job.OutOfMemory:
		progress("job " + job.ID + " ran out of memory, and one of its processes was killed; a sandbox gets more with --memory")
		return cli.ExitError(job.ExitCode)
	case job.ExitCode != 0:
		return cli.ExitError(job.ExitCode)
	}
	return nil
}

func warnIfNotRecorded(job client.Job) {
	if job.NotRecorded != "" {
		progress("the changes of job " + job.ID + " are not recorded: " + job.NotRecorded)
	}
}

// warningOfOverlaps passes on the changes of a job's diff, and says once if other jobs may have made them.
func warningOfOverlaps(job string, changes iter.Seq2[client.Change, error]) iter.Seq2[client.Change, error] {
	return func(yield func(client.Change, error) bool) {
		warned := false
		for change, err := range changes {
			if !warned && len(change.OverlappedWith) > 0 {
				warned = true
				progress("job " + job + " overlapped with " + strings.Join(change.OverlappedWith, ", ") + ", whose changes may be among these")
			}
			if !yield(change, err) {
				return
			}
		}
	}
}

// completeJob offers the jobs of the sandbox in the first argument.
func completeJob(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if len(args) == 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return fromDaemon(func(ctx context.Context, c *client.Client, _ string) (ids []string, err error) {
		jobs, err := c.Jobs(ctx, args[0])
		for _, job := range jobs {
			ids = append(ids, cobra.CompletionWithDesc(job.ID, job.Command))
		}
		return ids, err
	})(cmd, args, typed)
}

func (a *app) attachCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "attach NAME JOB", Short: "Print a job's output, or return to its terminal, and exit with its status", Args: cobra.ExactArgs(2)}
	stdin := cmd.Flags().BoolP("interactive", "i", false, "pass stdin to a job that was started with --open-stdin")
	return a.remote(cmd, func(ctx context.Context, args []string) (err error) {
		if a.atTerminal() {
			if job, err := a.client.WaitFor(ctx, args[0], args[1], 0); err != nil {
				return a.jobFailure(err)
			} else if job.Terminal && !job.Done {
				ended, err := a.attachTerminal(ctx, args[0], job.ID)
				return a.finishTerminal(ended, err, attachHint(args[0], job.ID))
			}
		}
		streams, result := a.streams()
		if *stdin {
			streams.Stdin = os.Stdin
		}
		if result.Job, err = a.client.Attach(ctx, args[0], args[1], streams); err != nil {
			return a.jobFailure(err)
		}
		return a.finish(result.Job, result)
	})
}

func (a *app) waitCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "wait NAME JOB", Short: "Wait for a job, and exit with its status", Args: cobra.ExactArgs(2)}
	timeout := cli.Duration(cmd.Flags(), "timeout", 0, "give up after this long, and leave the job running (default never)")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		job, err := a.client.WaitFor(ctx, args[0], args[1], cmp.Or(*timeout, math.MaxInt64))
		if err != nil {
			return a.jobFailure(err)
		} else if err := a.finish(job, job); err != nil || job.Done {
			return err
		}
		progress(fmt.Sprintf("job %s still runs after %v", job.ID, *timeout))
		return cli.ExitError(statusStillRuns)
	})
}

func (a *app) jobsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "jobs NAME", Short: "List a sandbox's jobs", Args: cobra.ExactArgs(1)}
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		jobs, err := a.client.Jobs(ctx, args[0])
		if err != nil {
			return err
		}
		return a.print(jobs, func(w io.Writer) {
			fmt.Fprintln(w, "JOB\tPID\tSTARTED\tSTATE\tCOMMAND")
			for _, job := range jobs {
				fmt.Fprintf(w, "%s\t%d\t%s\t%s\t%s\n", job.ID, job.PID, cli.Time(job.Started), jobState(job)+jobMarks(job), job.Command)
			}
		})
	})
}

// jobMarks returns what follows the state of a tracked job.
func jobMarks(job client.Job) (marks string) {
	if job.NotRecorded != "" {
		marks = ", not recorded"
	} else if job.Changed {
		marks = ", changed files"
	}
	if job.Overlapped {
		marks += ", overlapped"
	}
	return marks
}

func jobState(job client.Job) string {
	switch {
	case job.Interrupted:
		return "interrupted"
	case job.TimedOut:
		return "timed out"
	case job.OutOfMemory:
		// The kernel may have killed only a child, and the job may still have succeeded.
		return fmt.Sprintf("exit %d, out of memory", job.ExitCode)
	case job.Done:
		return fmt.Sprint("exit ", job.ExitCode)
	}
	return "running"
}

func (a *app) signalCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "signal NAME JOB [SIGNAL]", Short: "Kill a job with all its descendants, or send it another signal", Args: cobra.RangeArgs(2, 3)}
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		name := append(args, "KILL")[2]
		number, err := strconv.Atoi(name)
		if err != nil {
			number = int(unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")))
		}
		if number < 1 || number > 64 {
			return cli.Usagef("%q is not a signal; give a name such as TERM, or a number up to 64", name)
		}
		if err := a.client.Signal(ctx, args[0], args[1], number); err != nil {
			return err
		}
		return a.print(map[string]any{"job": args[1], "signal": number}, func(io.Writer) {})
	})
}
