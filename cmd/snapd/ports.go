package main

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
)

func (a *app) portCommands() []*cobra.Command {
	return []*cobra.Command{a.exposeCommand(), a.portsCommand(), a.unexposeCommand()}
}

func parsePort(text string) (int, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, cli.Usagef("PORT is the guest's port, a number from 1 to 65535")
	}
	return int(port), nil
}

func (a *app) exposeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "expose NAME PORT", Short: "Serve a guest's HTTP port on the daemon's host, and print its URL", Args: cobra.ExactArgs(2)}
	var spec client.PortSpec
	cmd.Flags().BoolVar(&spec.Public, "public", false, "do not require a token")
	ttl := cli.Duration(cmd.Flags(), "ttl", 0, "how long the token is valid (default 1h)")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		port, err := parsePort(args[1])
		if err != nil {
			return err
		} else if cmd.Flags().Changed("ttl") && (spec.Public || *ttl < time.Second) {
			return cli.Usagef("--ttl is at least 1s, and is for a token, which a --public port does not have")
		}
		spec.TTLSeconds = ttl.Seconds()
		exposed, err := a.client.Expose(ctx, args[0], port, spec)
		if err != nil {
			return err
		}
		return a.print(exposed, func(w io.Writer) { fmt.Fprintln(w, cli.Text(exposed.URL)) })
	})
}

func (a *app) portsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ports NAME", Short: "List a sandbox's exposed ports", Args: cobra.ExactArgs(1)}
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		ports, err := a.client.Ports(ctx, args[0])
		if err != nil {
			return err
		}
		return a.print(ports, func(w io.Writer) {
			fmt.Fprintln(w, "PORT\tACCESS\tURL")
			for _, p := range ports {
				fmt.Fprintf(w, "%d\t%s\t%s\n", p.GuestPort, map[bool]string{true: "public", false: "token"}[p.Public], cli.Text(p.URL))
			}
		})
	})
}

func (a *app) unexposeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "unexpose NAME PORT", Short: "Close an exposed port, and revoke its tokens", Args: cobra.ExactArgs(2)}
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		port, err := parsePort(args[1])
		if err == nil {
			err = a.client.Unexpose(ctx, args[0], port)
		}
		if err != nil {
			return err
		}
		return a.print(map[string]int{"unexposed": port}, func(w io.Writer) { fmt.Fprintf(w, "port %d of %s is not exposed\n", port, args[0]) })
	})
}
