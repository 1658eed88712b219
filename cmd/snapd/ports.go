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

// portOrAll returns the port in a command's second argument, or zero with --all.
func portOrAll(args []string, all bool) (int, error) {
	if all == (len(args) == 2) {
		return 0, cli.Usagef("give either PORT or --all")
	} else if all {
		return 0, nil
	}
	return parsePort(args[1])
}

func (a *app) exposeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "expose NAME [PORT]", Short: "Serve a guest's HTTP port, and print its URL", Args: cobra.RangeArgs(1, 2)}
	var spec client.PortSpec
	all := cmd.Flags().Bool("all", false, "serve every port, each under a host name")
	cmd.Flags().BoolVar(&spec.Public, "public", false, "do not require a token")
	cmd.Flags().BoolVar(&spec.OwnPort, "own-port", false, "use a port of the host, despite ports.domain")
	cmd.Flags().StringVar(&spec.TokenHeader, "token-header", "", "also take the token from this `HEADER`, which ends with -Token")
	ttl := cli.Duration(cmd.Flags(), "ttl", 0, "how long the token is valid (default 1h, or with --all until unexpose)")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		port, err := portOrAll(args, *all)
		if err != nil {
			return err
		} else if cmd.Flags().Changed("ttl") && (spec.Public || *ttl < time.Second) {
			return cli.Usagef("--ttl is at least 1s, and is for a token, which a --public port does not have")
		}
		spec.TTLSeconds = ttl.Seconds()
		var exposed client.Port
		if *all {
			exposed, err = a.client.ExposeAll(ctx, args[0], spec)
		} else {
			exposed, err = a.client.Expose(ctx, args[0], port, spec)
		}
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
				port := strconv.Itoa(p.GuestPort)
				if p.GuestPort == 0 {
					port = "all"
				}
				fmt.Fprintf(w, "%s\t%s\t%s\n", port, map[bool]string{true: "public", false: "token"}[p.Public], cli.Text(p.URL))
			}
		})
	})
}

func (a *app) unexposeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "unexpose NAME [PORT]", Short: "Close an exposed port, and revoke its tokens", Args: cobra.RangeArgs(1, 2)}
	all := cmd.Flags().Bool("all", false, "close every port")
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		port, err := portOrAll(args, *all)
		if err != nil {
			return err
		}
		done := fmt.Sprintf("port %d of %s is not exposed", port, args[0])
		if *all {
			done, err = fmt.Sprintf("no port of %s is exposed", args[0]), a.client.UnexposeAll(ctx, args[0])
		} else {
			err = a.client.Unexpose(ctx, args[0], port)
		}
		if err != nil {
			return err
		}
		return a.print(map[string]int{"unexposed": port}, func(w io.Writer) { fmt.Fprintln(w, done) })
	})
}
