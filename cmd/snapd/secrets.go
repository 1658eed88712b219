package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/sandbox/policy"
)

func (a *app) secretCommand() *cobra.Command {
	group := &cobra.Command{Use: "secret", Short: "Set, list and remove the namespace's secrets", Args: cobra.NoArgs}
	group.RunE = func(*cobra.Command, []string) error { return cli.Usagef("give a subcommand: set, list or rm") }
	list := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the secrets that sandboxes may ask for, without their values", Args: cobra.NoArgs}
	rm := &cobra.Command{Use: "rm SECRET...", Short: "Delete secrets, even if sandboxes have them", Args: cobra.MinimumNArgs(1)}
	group.AddCommand(
		a.secretSetCommand(),
		a.remote(list, func(ctx context.Context, _ []string) error {
			secrets, err := a.client.Secrets(ctx)
			if err != nil {
				return err
			}
			return a.print(secrets, func(w io.Writer) { printSecrets(w, secrets) })
		}),
		a.remote(rm, forEachName(func(ctx context.Context, name string) error {
			result, err := a.client.RemoveSecret(ctx, name)
			if err != nil {
				return err
			}
			return a.print(result, func(w io.Writer) {
				fmt.Fprintln(w, name, "is removed")
				printNotices(w, result.Notices)
			})
		})),
	)
	return group
}

func (a *app) secretSetCommand() *cobra.Command {
	const short = "Make or change a secret, with a value from stdin or a hidden prompt"
	cmd := &cobra.Command{Use: "set SECRET", Short: short, Long: short + ".\nFinal newlines are dropped. Settings that are left out stay as they were."}
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) != 1 || strings.Contains(args[0], "=") {
			return cli.Usagef("give only the secret's name; its value comes from stdin, since other users can read a command line")
		}
		return nil
	}
	var spec client.SecretSpec
	flags := cmd.Flags()
	flags.StringVar(&spec.Variable, "as", "", "the `VARIABLE` that jobs find it in (default its name)")
	hosts := flags.StringArray("host", nil, "send the value only to this `HOST[:PORT]` or *.DOMAIN, and keep it from the guest; may be repeated")
	noHosts := flags.Bool("no-hosts", false, "drop its hosts, and give jobs the value itself")
	labels := flags.StringArray("label", nil, "a label `K=V`; may be repeated")
	flags.BoolVar(&spec.IfAbsent, "if-absent", false, "fail if it exists")
	flags.BoolVar(&spec.IfExists, "if-exists", false, "fail unless it exists")
	return a.remote(cmd, func(ctx context.Context, args []string) (err error) {
		switch {
		case slices.Contains(*hosts, ""): // a script whose variable is empty must not hand the value to guests
			return cli.Usagef("--host needs a name; --no-hosts drops them all")
		case *noHosts && len(*hosts) > 0:
			return cli.Usagef("give either --host or --no-hosts")
		case *noHosts:
			spec.Hosts = []string{}
		case len(*hosts) > 0:
			spec.Hosts = strings.Split(strings.Join(*hosts, ","), ",")
		}
		if err := refuseEmpty(cmd, "as"); err != nil {
			return err
		}
		if flags.Changed("label") {
			if spec.Labels, err = cli.Pairs("label", *labels); err != nil {
				return err
			}
		}
		if spec.Value, err = readSecret(ctx, os.Stdin, os.Stderr); err != nil {
			return err
		}
		secret, err := a.client.SetSecret(ctx, args[0], spec)
		if err != nil {
			return err
		}
		return a.print(secret, func(w io.Writer) {
			gets := "its value in $" + secret.Variable
			if len(secret.Hosts) > 0 {
				gets = "a placeholder in $" + secret.Variable + ", and its value goes only to " + strings.Join(secret.Hosts, ", ")
			}
			fmt.Fprintf(w, "%s is at version %d; jobs get %s\n", secret.Name, secret.Version, cli.Text(gets))
			printNotices(w, secret.Notices)
		})
	})
}

func printSecrets(w io.Writer, secrets []client.Secret) {
	fmt.Fprintln(w, "NAME\tVARIABLE\tHOSTS\tVERSION\tUPDATED\tKEY\tPROBLEM")
	for _, s := range secrets {
		version, updated := "-", "-"
		if s.Operator {
			version = "operator's"
		} else if s.Version > 0 {
			version, updated = strconv.FormatInt(s.Version, 10), cli.Time(s.Updated)
		}
		cells := []string{s.Name, s.Variable, strings.Join(s.Hosts, ","), version, updated, s.KeyID, s.Problem}
		for i, cell := range cells {
			cells[i] = cli.Text(cmp.Or(cell, "-"))
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
}

// readSecret reads all of in, or at a terminal one hidden line. It drops what editors and echo add.
func readSecret(ctx context.Context, in *os.File, prompt io.Writer) (string, error) {
	const maxRead = 2 * policy.MaxSecret
	read := func() ([]byte, error) { return io.ReadAll(io.LimitReader(in, maxRead)) }
	if before, err := unix.IoctlGetTermios(int(in.Fd()), unix.TCGETS); err == nil {
		hidden := *before
		hidden.Lflag = hidden.Lflag&^(unix.ECHO|unix.ECHONL) | unix.ICANON
		if err := unix.IoctlSetTermios(int(in.Fd()), unix.TCSETS, &hidden); err != nil {
			return "", fmt.Errorf("hide what is typed: %w", err)
		}
		// This also drops unread input, which the shell would run. It fails if the terminal has hung up.
		defer func() { _ = unix.IoctlSetTermios(int(in.Fd()), unix.TCSETSF, before) }()
		fmt.Fprint(prompt, "Value: ")
		defer fmt.Fprintln(prompt)
		read = func() ([]byte, error) { return readTypedLine(in) }
	}
	var text []byte
	done := make(chan error, 1)
	go func() { // a read cannot be cancelled, so this ends with the program
		var err error
		text, err = read()
		done <- err
	}()
	select {
	case <-ctx.Done():
		return "", context.Cause(ctx)
	case err := <-done:
		if err != nil {
			return "", fmt.Errorf("read the value: %w", err)
		}
	}
	value := strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n")
	if value == "" || len(value) > policy.MaxSecret || len(text) == maxRead {
		return "", cli.Usagef("give the value on stdin, as text of 1 to %d bytes", policy.MaxSecret)
	}
	return value, nil
}

// readTypedLine refuses a value of which it may have only a part.
func readTypedLine(terminal *os.File) ([]byte, error) {
	line := make([]byte, 4096) // the kernel drops the rest of a longer one
	n, err := terminal.Read(line)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if more, _ := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCINQ); more > 0 || n == len(line) {
		return nil, errors.New("a terminal takes one line of under 4 KiB; redirect stdin from a file instead")
	}
	return line[:n], nil
}

// completeSecret offers the namespace's own secrets, and with all the operator's too.
func completeSecret(all bool) cobra.CompletionFunc {
	return fromDaemon(func(ctx context.Context, c *client.Client, _ string) (names []string, err error) {
		secrets, err := c.Secrets(ctx)
		for _, s := range secrets {
			if all || !s.Operator {
				names = append(names, s.Name)
			}
		}
		return names, err
	})
}
