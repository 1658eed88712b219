package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/tunnel"
	"wsfs/internal/cli"
)

// maxForwarded bounds the connections that forward has accepted. More wait.
const maxForwarded = 256

// parseForward reads [LOCAL:]PORT.
func parseForward(text string) (local, port int, err error) {
	before, after, both := strings.Cut(text, ":")
	if !both {
		port, err = parsePort(text)
		return port, port, err
	}
	number, err := strconv.ParseUint(before, 10, 16)
	if err != nil {
		return 0, 0, cli.Usagef("LOCAL is a port of this machine, or 0 for any free one; --bind takes an address")
	}
	port, err = parsePort(after)
	return int(number), port, err
}

func (a *app) forwardCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "forward NAME [LOCAL:]PORT", Short: "Carry a local TCP port to a guest's, until interrupted", Args: cobra.ExactArgs(2)}
	bind := cmd.Flags().String("bind", "127.0.0.1", "the `ADDRESS` to listen on; whoever reaches it needs no key")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		local, port, err := parseForward(args[1])
		if err != nil {
			return err
		} else if *bind == "" {
			return cli.Usagef("--bind is empty; give 0.0.0.0 to listen on every address")
		}
		if _, err := a.client.Sandbox(ctx, args[0]); err != nil {
			return err
		}
		listener, err := net.Listen("tcp", net.JoinHostPort(*bind, strconv.Itoa(local)))
		if err != nil {
			return fmt.Errorf("%w; choose another with LOCAL:PORT, or any free one with 0:%d", err, port)
		}
		defer listener.Close()
		address := listener.Addr().String()
		err = a.print(map[string]any{"address": address, "guest_port": port}, func(w io.Writer) {
			fmt.Fprintf(w, "forwarding %s to port %d of %s\n", address, port, args[0])
		})
		if err != nil {
			return err
		}
		return a.forward(ctx, listener.(*net.TCPListener), args[0], port)
	})
}

// forward serves a listener until ctx ends. Each connection finds the sandbox anew, wherever it is by then.
func (a *app) forward(ctx context.Context, listener *net.TCPListener, sandbox string, port int) error {
	var connections errgroup.Group
	connections.SetLimit(maxForwarded)
	defer func() { _ = connections.Wait() }()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		local, err := listener.AcceptTCP()
		if err != nil && ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		connections.Go(func() error {
			guest, err := a.client.Connect(ctx, sandbox, port)
			if err == nil {
				tunnel.Join(ctx, local, guest)
				return nil
			} else if ctx.Err() == nil {
				progress(err.Error())
			}
			_ = local.SetLinger(0)
			return local.Close()
		})
	}
}
