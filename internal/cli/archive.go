package cli

import (
	"errors"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"wsfs/internal/storage/objstore"
	"wsfs/tarutil"
)

// Source returns the archive, file or directory that an argument names, with a
// leading ~ expanded.
func Source(arg string) (string, error) {
	name, err := objstore.ExpandHome(arg)
	if err != nil {
		return "", Usagef("%q %w", arg, err)
	}
	return name, nil
}

// Destination is Source for a path that a command may create. It also rejects common typos, which
// would otherwise silently create the wrong file.
func Destination(arg string) (string, error) {
	if cause := objstore.Mistyped(arg); cause != "" {
		if _, err := os.Lstat(arg); err != nil {
			return "", Usagef("the destination %s", cause)
		}
	}
	return Source(arg)
}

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
	flags.BoolVar(&opts.AllowEmpty, "allow-empty", false, "let an empty archive replace a tree")
	flags.BoolVar(&opts.AllowUnterminated, "allow-unterminated", false, "accept an archive without its end marker, though it may be cut short")
	limitFlags(flags, &opts.Limits)
}

// patterns is a flag for gitignore patterns.
type patterns []string

func (p *patterns) Set(text string) error {
	text = strings.TrimRight(strings.TrimPrefix(text, "\ufeff"), "\r\n")
	if strings.Contains(text, "\n") {
		return errors.New("give each pattern its own --exclude, or write ? to match a line break")
	}
	*p = append(*p, text)
	return tarutil.CheckPattern(text)
}

func (p *patterns) String() string { return strings.Join(*p, " ") }

func (*patterns) Type() string { return "PATTERN" }

// patternFile is a flag that adds the patterns in a file to the same list as --exclude, so that all
// of them apply in command-line order.
type patternFile []string

func (p *patternFile) Set(name string) (err error) {
	file := os.Stdin
	if name != "-" {
		if name, err = Source(name); err != nil {
			return err
		}
		if file, err = os.Open(name); err != nil {
			return err
		}
		defer file.Close()
	}
	lines, err := tarutil.ReadExcludes(file)
	*p = append(*p, lines...)
	return err
}

func (*patternFile) String() string { return "" }

func (*patternFile) Type() string { return "FILE" }

// ExcludeFlag adds --exclude.
func ExcludeFlag(flags *pflag.FlagSet, exclude *[]string) {
	flags.Var((*patterns)(exclude), "exclude", "leave out what this gitignore `PATTERN` matches (repeatable)")
}

// PathFlag adds --path.
func PathFlag(flags *pflag.FlagSet, paths *[]string) {
	flags.StringArrayVar(paths, "path", nil, "only this `PATH` and all beneath it (repeatable)")
}

// WriteFlags adds the flags of a command that writes an archive.
func WriteFlags(flags *pflag.FlagSet, opts *tarutil.WriteOptions) {
	ExcludeFlag(flags, &opts.Exclude)
	flags.Var((*patternFile)(&opts.Exclude), "exclude-from", "read exclude patterns from `FILE`, one per line (repeatable)")
	flags.StringArrayVar(&opts.Skip, "skip", nil, "leave out this exact `PATH` and all beneath it (repeatable)")
	flags.BoolVar(&opts.KeepUnfinished, "keep-unfinished", false, "also archive the temporary files of a killed hydrate, persist or cp")
	flags.BoolVar(&opts.Portable, "portable", false, "write only what the strictest readers accept, and report the rest")
	flags.StringVar((*string)(&opts.Compression), "compression", "", "zstd, gzip or none (default: by the archive's name, else zstd)")
	limitFlags(flags, &opts.Limits)
}
