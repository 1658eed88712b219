package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
)

// specFlags adds the flags that describe a sandbox, and returns their reader.
func specFlags(cmd *cobra.Command) func(name string) (client.Spec, error) {
	var spec client.Spec
	var env, labels []string
	flags := cmd.Flags()
	flags.StringVar(&spec.Image, "image", "", "the root filesystem (default busybox:host)")
	flags.StringVar(&spec.Workspace, "workspace", "", "a workspace, or WORKSPACE@SNAPSHOT for a private fork (default a private, empty one)")
	flags.BoolVar(&spec.ReadOnly, "read-only", false, "mount WORKSPACE@SNAPSHOT read-only")
	flags.IntVar(&spec.MemoryMiB, "memory", 0, "memory in `MIB` (default 512)")
	flags.IntVar(&spec.CPUs, "cpus", 0, "virtual CPUs (default 1)")
	flags.Var((*cli.Size)(&spec.DiskBytes), "disk", "the size of the writable root disk (default 10G)")
	flags.StringArrayVar(&env, "env", nil, "`K=V` for the environment of every job; may be repeated")
	flags.StringArrayVar(&labels, "label", nil, "a label `K=V`; may be repeated")
	return func(name string) (_ client.Spec, err error) {
		spec.Name = name
		if spec.Env, err = parsePairs("--env", env); err == nil {
			spec.Labels, err = parsePairs("--label", labels)
		}
		return spec, err
	}
}

// parsePairs does not quote a bad pair, which may be a secret.
func parsePairs(flag string, pairs []string) (map[string]string, error) {
	parsed := map[string]string{}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		if !ok || key == "" || !utf8.ValidString(pair) {
			return nil, cli.Usagef("%s takes K=V, in UTF-8", flag)
		}
		parsed[key] = value
	}
	return parsed, nil
}

func (a *app) createCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "create NAME", Short: "Create a sandbox and boot it", Args: cobra.ExactArgs(1)}
	readSpec := specFlags(cmd)
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		spec, err := readSpec(args[0])
		if err != nil {
			return err
		}
		return a.printState(a.client.Create(ctx, spec))
	})
}

func (a *app) printState(s client.Sandbox, err error) error {
	if err != nil {
		return err
	}
	return a.print(s, func(w io.Writer) { fmt.Fprintf(w, "%s is %s\n", s.Name, s.State) })
}

func (a *app) runCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "run [flags] -- COMMAND...", Short: "Run one command in a new sandbox, and remove that", Args: cobra.MinimumNArgs(1)}
	cmd.Flags().SetInterspersed(false)
	readSpec, job := specFlags(cmd), jobFlags(cmd)
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		spec, err := readSpec("run-" + strings.ToLower(rand.Text()[:10]))
		if err != nil {
			return err
		}
		// An interrupt must not leave a sandbox whose creation was under way.
		steady := context.WithoutCancel(ctx)
		if _, err := a.client.Create(steady, spec); err != nil {
			return err
		}
		if err = context.Cause(ctx); err == nil {
			err = a.exec(ctx, spec.Name, args, job)
		}
		if removeErr := a.client.Remove(steady, spec.Name); removeErr != nil {
			if _, err := a.client.Sandbox(steady, spec.Name); client.CodeOf(err) == client.CodeNotFound {
				return removeErr
			}
			return errors.Join(removeErr, fmt.Errorf("run `snapd rm %s`", spec.Name))
		}
		return err
	})
}

func (a *app) stateCommands() (commands []*cobra.Command) {
	for _, change := range []struct {
		verb, short string
		do          func(*client.Client, context.Context, string) (client.Sandbox, error)
	}{
		{"pause", "Move a sandbox, with its memory and disks, into the store", (*client.Client).Pause},
		{"resume", "Continue a paused sandbox", (*client.Client).Resume},
		{"stop", "End a sandbox's processes, and keep its disk and workspace", (*client.Client).Stop},
		{"start", "Boot a stopped or lost sandbox", (*client.Client).Start},
	} {
		cmd := &cobra.Command{Use: change.verb + " NAME", Short: change.short, Args: cobra.ExactArgs(1)}
		commands = append(commands, a.remote(cmd, func(ctx context.Context, args []string) error {
			return a.printState(change.do(a.client, ctx, args[0]))
		}))
	}
	return commands
}

func (a *app) rmCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "rm NAME", Short: "Delete a sandbox; a named workspace is kept", Args: cobra.ExactArgs(1)}
	return a.remote(cmd, func(ctx context.Context, args []string) error {
		if err := a.client.Remove(ctx, args[0]); err != nil {
			return err
		}
		return a.print(map[string]string{"removed": args[0]}, func(w io.Writer) { fmt.Fprintln(w, args[0], "is removed") })
	})
}

func (a *app) listCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the store's sandboxes", Args: cobra.NoArgs}
	return a.remote(cmd, func(ctx context.Context, _ []string) error {
		list, err := a.client.Sandboxes(ctx)
		if err != nil {
			return err
		}
		return a.print(list, func(w io.Writer) {
			fmt.Fprintln(w, "NAME\tSTATE\tSINCE\tWORKSPACE\tMEMORY\tHOST")
			for _, s := range list {
				fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%d MiB\t%s\n", s.Name, s.State, cli.Time(s.Changed),
					cmp.Or(s.Workspace, "(private)"), s.MemoryMiB, cli.Text(cmp.Or(s.Host, "-")))
			}
		})
	})
}
