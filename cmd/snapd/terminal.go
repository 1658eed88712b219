package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"

	"wsfs/client"
)

var errDetached = errors.New("detached")

// atTerminal reports whether the user's terminal can be attached to a job.
func (a *app) atTerminal() bool { return !a.json() && term.IsTerminal(syscall.Stdin) }

// terminalSize returns the size of our terminal, or zeros without one.
func terminalSize() client.TerminalSize {
	for _, fd := range []int{syscall.Stdin, syscall.Stdout, syscall.Stderr} {
		if cols, rows, err := term.GetSize(fd); err == nil {
			return client.TerminalSize{Rows: rows, Cols: cols}
		}
	}
	return client.TerminalSize{}
}

// finishTerminal reports the result of attachTerminal, and exits with the job's status.
func (a *app) finishTerminal(job client.Job, err error, attachHint string) error {
	if err == nil {
		return a.finish(job, job)
	}
	fmt.Fprintln(os.Stderr) // the cursor may be anywhere in a line
	if errors.Is(err, errDetached) {
		progress("detached" + attachHint)
		return nil
	}
	return a.jobFailure(fmt.Errorf("%w%s", err, attachHint))
}

// attachTerminal connects our terminal to a job, until the job ends or the user detaches.
func (a *app) attachTerminal(ctx context.Context, sandbox, id string) (client.Job, error) {
	return onTerminal(ctx, func(ctx context.Context, streams client.Streams, sizes <-chan client.TerminalSize) (client.Job, error) {
		return a.client.AttachTerminal(ctx, sandbox, id, streams, sizes)
	})
}

// onTerminal gives attach the keys, the screen and the sizes of our terminal, which is in raw mode meanwhile.
func onTerminal(ctx context.Context, attach func(context.Context, client.Streams, <-chan client.TerminalSize) (client.Job, error)) (client.Job, error) {
	// Catch every signal that would end this process, so that it can restore the terminal first.
	signal.Ignore(syscall.SIGPIPE)
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGWINCH, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM)
	defer signal.Stop(signals)
	ctx, leave := context.WithCancelCause(context.WithoutCancel(ctx))
	defer leave(nil)
	sizes := make(chan client.TerminalSize, 1)
	sizes <- terminalSize()
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case got := <-signals:
				if got != syscall.SIGWINCH {
					leave(fmt.Errorf("left the terminal on the signal %q", got))
				}
				select { // only the newest size matters
				case <-sizes:
				default:
				}
				sizes <- terminalSize()
			}
		}
	}()

	before, err := term.MakeRaw(syscall.Stdin)
	if err != nil {
		return client.Job{}, fmt.Errorf("put the terminal into raw mode: %w", err)
	}
	defer func() { _ = term.Restore(syscall.Stdin, before) }() // fails if it has hung up
	streams := client.Streams{
		Stdin:   &escapeReader{keys: os.Stdin},
		Stdout:  os.Stdout,
		Dropped: func(_ string, bytes int64) { fmt.Fprintf(os.Stderr, "snapd: %d bytes were dropped here\r\n", bytes) },
	}
	return followUntil(ctx, func() (client.Job, error) { return attach(ctx, streams, sizes) })
}

// escapeReader passes keys on until a line starts with "~.", as in ssh. At the start of a line,
// "~~" stands for one tilde.
type escapeReader struct {
	keys    io.Reader
	midLine bool
	tilde   bool // a tilde was read and not yet passed on
	ready   []byte
	err     error
}

func (e *escapeReader) Read(b []byte) (int, error) {
	for len(e.ready) == 0 && e.err == nil {
		var n int
		n, e.err = e.keys.Read(b)
		for _, key := range b[:n] {
			if e.tilde && key == '.' {
				e.err = errDetached
				break
			}
			if e.tilde && key != '~' {
				e.ready = append(e.ready, '~')
			}
			e.tilde = key == '~' && !e.midLine
			if !e.tilde {
				e.ready = append(e.ready, key)
			}
			e.midLine = key != '\r' && key != '\n'
		}
	}
	n := copy(b, e.ready)
	e.ready = e.ready[n:]
	if n > 0 {
		return n, nil
	}
	return 0, e.err
}
