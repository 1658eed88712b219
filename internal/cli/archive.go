package cli

import (
	"errors"
	"strings"

	"github.com/spf13/pflag"

	"wsfs/tarutil"
)

func limitFlags(flags *pflag.FlagSet, l *tarutil.Limits) {
	*l = tarutil.DefaultLimits()
	flags.Var((*Size)(&l.Bytes), "max-bytes", "limit on the data of all files together")
	flags.Int64Var(&l.Members, "max-members", l.Members, "limit on the number of members")
	flags.IntVar(&l.Depth, "max-depth", l.Depth, "limit on the components of a path")
	flags.IntVar(&l.NameLength, "max-name-length", l.NameLength, "limit on the bytes of a path")
}

// ReadFlags adds the flags of a command that reads an archive.
func ReadFlags(flags *pflag.FlagSet, opts *tarutil.ReadOptions) {
	flags.BoolVar(&opts.Strict, "strict", false, "also refuse symbolic links that lead out of the root")
	flags.StringVar(&opts.SHA256, "sha256", "", "refuse the archive unless it has this digest, in `HEX`")
	flags.IntVar(&opts.StripComponents, "strip-components", 0, "remove `N` leading components from every name")
	limitFlags(flags, &opts.Limits)
}

// patterns is a flag for gitignore patterns. It refuses the habits of tar and
// of the shell that git takes silently for patterns that match nothing, because
// the archive would then hold what the user meant to keep out of it.
type patterns []string

func (p *patterns) Set(text string) error {
	switch body := strings.TrimPrefix(strings.TrimPrefix(text, "\ufeff"), "!"); {
	case strings.HasPrefix(body, "./") || strings.HasPrefix(body, "../"):
		return errors.New("a gitignore pattern cannot start with ./ or ../: write /NAME for a name at the root")
	case strings.Contains(strings.TrimRight(body, "\r\n"), "\n"):
		return errors.New("give each pattern its own --exclude, or write ? to match a line break")
	}
	*p = append(*p, strings.TrimRight(strings.TrimPrefix(text, "\ufeff"), "\r\n"))
	return nil
}

func (p *patterns) String() string { return strings.Join(*p, " ") }

func (*patterns) Type() string { return "PATTERN" }

// WriteFlags adds the flags of a command that writes an archive.
func WriteFlags(flags *pflag.FlagSet, opts *tarutil.WriteOptions) {
	flags.Var((*patterns)(&opts.Exclude), "exclude", "leave out what this gitignore `PATTERN` matches (repeatable)")
	flags.StringArrayVar(&opts.Skip, "skip", nil, "leave out this exact `PATH` and all beneath it (repeatable)")
	flags.BoolVar(&opts.Portable, "portable", false, "write only what the strictest readers accept, and report the rest")
	flags.StringVar((*string)(&opts.Compression), "compression", "", "zstd, gzip or none (default: by the archive's name, else zstd)")
	limitFlags(flags, &opts.Limits)
}
