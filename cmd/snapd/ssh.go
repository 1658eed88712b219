package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"

	"wsfs/client"
	"wsfs/internal/cli"
)

func (a *app) sshCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ssh NAME [-- COMMAND...]", Short: "Open a shell in a sandbox, or have that shell run a command", Args: cobra.MinimumNArgs(1)}
	user := cmd.Flags().StringP("user", "u", "", "the user to run as: `NAME[:GROUP]`, or numeric IDs (default the sandbox's)")
	tty := cmd.Flags().BoolP("tty", "t", false, "give COMMAND a terminal too")
	proxy := cmd.Flags().String("proxy", "", "be OpenSSH's ProxyCommand for the host NAME, which ends in this `DOMAIN`")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		name := args[0]
		if *proxy != "" && (len(args) > 1 || *tty || *user != "" || a.json()) {
			return cli.Usagef("--proxy takes only NAME; give the rest to ssh")
		} else if *proxy != "" {
			return a.proxySSH(ctx, strings.TrimSuffix(name, "."+*proxy))
		} else if before, after, found := strings.Cut(name, "@"); found {
			*user, name = cmp.Or(*user, before), after
		}
		login := sshLogin{command: strings.Join(args[1:], " "), terminal: *tty || len(args) == 1 && a.atTerminal()}
		conn, err := a.client.ConnectSSH(ctx, name)
		if err != nil {
			return err
		}
		defer conn.Close()
		// The daemon is known by its URL, as for any other call.
		config := &ssh.ClientConfig{User: cmp.Or(*user, client.SSHDefaultUser), HostKeyCallback: ssh.InsecureIgnoreHostKey()}
		secured, channels, requests, err := ssh.NewClientConn(conn, name, config)
		if err != nil {
			return a.jobFailure(fmt.Errorf("%w: %w", client.ErrDisconnected, err))
		}
		if login.session, err = ssh.NewClient(secured, channels, requests).NewSession(); err != nil {
			return err
		}
		return a.finishLogin(ctx, login)
	})
}

// finishLogin runs a login on this process's streams, and exits with its status.
func (a *app) finishLogin(ctx context.Context, login sshLogin) (err error) {
	streams, result := a.streams()
	if login.terminal && a.atTerminal() {
		result.Job, err = onTerminal(ctx, login.run)
	} else {
		streams.Stdin = os.Stdin
		result.Job, err = followUntil(ctx, func() (client.Job, error) { return login.run(ctx, streams, nil) })
	}
	if errors.Is(err, errDetached) {
		fmt.Fprintln(os.Stderr)
		return a.exitWith(statusNoDaemon, &cli.Failure{Code: "disconnected", Message: "disconnected"})
	} else if err != nil {
		return a.jobFailure(err)
	}
	return a.finish(result.Job, map[string]any{"exit_code": result.ExitCode, "stdout": result.Stdout, "stderr": result.Stderr, "truncated": result.Truncated})
}

// sshLogin is a shell or a command that is about to start.
type sshLogin struct {
	session  *ssh.Session
	command  string
	terminal bool
}

// run returns a job that has only its exit code. Closing the connection ends what it has left running.
func (l sshLogin) run(ctx context.Context, streams client.Streams, sizes <-chan client.TerminalSize) (client.Job, error) {
	l.session.Stdout, l.session.Stderr = streams.Stdout, cmp.Or[io.Writer](streams.Stderr, os.Stderr)
	stdin, err := l.session.StdinPipe()
	if size := terminalSize(); err == nil && l.terminal {
		err = l.session.RequestPty(os.Getenv("TERM"), size.Rows, size.Cols, nil)
	}
	if err == nil && l.command != "" {
		err = l.session.Start(l.command)
	} else if err == nil {
		err = l.session.Shell()
	}
	if err != nil {
		return client.Job{}, fmt.Errorf("%w: %w", client.ErrDisconnected, err)
	}
	ended := make(chan error, 2)
	go func() { ended <- l.session.Wait() }()
	go func() {
		// A write fails only once the session has ended, with io.EOF.
		if _, err := io.Copy(stdin, streams.Stdin); err != nil && !errors.Is(err, io.EOF) {
			ended <- err
		} else {
			_ = stdin.Close()
		}
	}()
	for {
		select {
		case size := <-sizes:
			_ = l.session.WindowChange(size.Rows, size.Cols) // if it fails, so does Wait
		case <-ctx.Done():
			return client.Job{}, context.Cause(ctx)
		case err := <-ended:
			if exit, ok := errors.AsType[*ssh.ExitError](err); ok {
				return client.Job{ExitCode: exit.ExitStatus()}, nil
			} else if _, ok := errors.AsType[*ssh.ExitMissingError](err); ok {
				err = client.ErrDisconnected
			}
			return client.Job{}, err
		}
	}
}

// proxySSH joins stdin and stdout to a sandbox's SSH server.
func (a *app) proxySSH(ctx context.Context, sandbox string) error {
	conn, err := a.client.ConnectSSH(ctx, sandbox)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	go func() {
		_, _ = io.Copy(conn, os.Stdin) // ssh reports a connection that breaks
		_ = conn.CloseWrite()
	}()
	_, _ = io.Copy(os.Stdout, conn)
	return nil
}
