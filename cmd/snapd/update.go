package main

import (
	"context"
	"fmt"
	"io"
	"reflect"
	"time"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/base/units"
	"wsfs/internal/cli"
)

func (a *app) updateCommand() *cobra.Command {
	const short = "Change a sandbox's settings, without waking it"
	cmd := &cobra.Command{Use: "update NAME", Short: short, Args: cobra.ExactArgs(1),
		Long: short + ".\nIt makes all the changes or none. Running jobs keep their variables and secrets. A time of 0 means never.\n" +
			"A boot is a start or `resume --cold`."}
	var u client.Update
	var env, labels []string
	flags := cmd.Flags()
	flags.StringArrayVar(&labels, "label", nil, "set the label `K=V`")
	flags.StringArrayVar(&u.RemoveLabels, "remove-label", nil, "remove the label `K`")
	flags.StringArrayVarP(&env, "env", "e", nil, "set `K=V` for new jobs")
	flags.StringArrayVar(&u.RemoveEnv, "remove-env", nil, "remove the variable `K`")
	flags.StringSliceVar(&u.Secrets, "secret", nil, "replace the secrets by these `NAMES`; '' for none")
	flags.StringSliceVar(&u.AddSecrets, "add-secret", nil, "add these `NAMES`")
	flags.StringSliceVar(&u.RemoveSecrets, "remove-secret", nil, "remove these `NAMES`")
	flags.StringSliceVar(&u.Egress, "egress", nil, "replace the egress list by these `HOSTS`; '' for none")
	flags.StringSliceVar(&u.AddEgress, "add-egress", nil, "add these `HOSTS`")
	flags.StringSliceVar(&u.RemoveEgress, "remove-egress", nil, "remove these `HOSTS`")
	ttl := cli.Duration(flags, "ttl", 0, "leave it this much running time from now")
	flags.BoolVar(&u.ExtendOnly, "extend-only", false, "ignore a --ttl that would shorten its life")
	idle := cli.Duration(flags, "idle-pause", 0, "pause after this long idle")
	expire := cli.Duration(flags, "expire-paused", 0, "remove this long after its pause")
	choiceFlags(flags, &u.OnTTL, &u.AutoResume)
	flags.Var((*cli.MiB)(&u.MemoryMiB), "memory", "memory, from the next boot")
	flags.IntVar(&u.CPUs, "cpus", 0, "virtual CPUs, from the next boot")
	flags.Var((*cli.PositiveSize)(&u.DiskBytes), "disk", "a larger root disk, from the next boot")
	given := func(flag string, d *time.Duration) *float64 {
		if !flags.Changed(flag) {
			return nil
		}
		return new(d.Seconds())
	}
	return a.remote(cmd, func(ctx context.Context, args []string) (err error) {
		u.TTLSeconds, u.IdlePauseSeconds, u.ExpirePausedSeconds = given("ttl", ttl), given("idle-pause", idle), given("expire-paused", expire)
		switch {
		case flags.Changed("cpus") && u.CPUs == 0:
			return cli.Usagef("--cpus cannot be 0")
		case u.ExtendOnly && u.TTLSeconds == nil:
			return cli.Usagef("--extend-only needs --ttl")
		case len(env)+len(labels) == 0 && reflect.ValueOf(u).IsZero():
			return cli.Usagef("give a setting to change; `snapd update --help` lists them")
		}
		if u.Env, err = cli.Pairs("env", env); err != nil {
			return err
		}
		if u.Labels, err = cli.Pairs("label", labels); err != nil {
			return err
		}
		s, err := a.client.Update(ctx, args[0], u)
		if err != nil {
			return err
		}
		return a.print(s, func(w io.Writer) {
			fmt.Fprintln(w, s.Name, "is updated")
			if pending := describePending(s.Pending); pending != "" {
				fmt.Fprintf(w, "from its next boot: %s (a start or `resume --cold`)\n", pending)
			}
			printNotices(w, s.Notices)
		})
	})
}

func describePending(h client.Hardware) string {
	return commaList(
		when(h.MemoryMiB != 0, "memory "+units.FormatSize(int64(h.MemoryMiB)<<20)),
		when(h.CPUs != 0, fmt.Sprint("cpus ", h.CPUs)),
		when(h.DiskBytes != 0, "disk "+units.FormatSize(h.DiskBytes)))
}
