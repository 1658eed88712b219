package cli

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// completionLimit is how long a press of Tab may wait for a store or a daemon.
const completionLimit = 2 * time.Second

// Completions says what Tab offers. A key is a placeholder in a command's usage line, such as
// "WORKSPACE", or a flag, such as "--driver". A key that starts with a command's name and a space
// applies only to that command. A placeholder with no entry completes to nothing, and a flag with
// no entry completes to file names.
type Completions map[string]cobra.CompletionFunc

// Choices completes from a fixed list.
func Choices(words ...string) cobra.CompletionFunc {
	return Names(func(context.Context, *cobra.Command, string) ([]string, error) { return words, nil })
}

// Files has the shell complete a file's name.
func Files(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	return nil, cobra.ShellCompDirectiveDefault
}

// Directories has the shell complete a directory's name.
func Directories(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	return nil, cobra.ShellCompDirectiveFilterDirs
}

// Names completes from what list finds, and offers nothing if that fails or is
// slow. A name may be followed by a tab and its description. After one that ends
// in '@' the shell adds no space.
func Names(list func(ctx context.Context, cmd *cobra.Command, typed string) ([]string, error)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) (names []string, directive cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionLimit)
		defer cancel()
		directive = cobra.ShellCompDirectiveNoFileComp
		found, err := list(ctx, cmd, typed)
		for _, name := range found {
			if err == nil && strings.HasPrefix(name, typed) {
				names = append(names, name)
				if strings.HasSuffix(name, "@") {
					directive |= cobra.ShellCompDirectiveNoSpace
				}
			}
		}
		return names, directive
	}
}

var commonCompletions = Completions{
	"ARCHIVE": Files, "DIR": Directories, "--state-dir": Directories,
	"--log-format": Choices("text", "json"), "--log-level": Choices("debug", "info", "warn", "error"),
	"--compression": Choices("zstd", "gzip", "none"), "--sse": Choices("s3", "kms"),
}

func (c Completions) find(cmd *cobra.Command, key string) cobra.CompletionFunc {
	for _, f := range []cobra.CompletionFunc{c[cmd.Name()+" "+key], c[key], commonCompletions[key]} {
		if f != nil {
			return f
		}
	}
	return nil
}

// attach gives cmd and all beneath it their completions.
func (c Completions) attach(cmd *cobra.Command) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if f := c.find(cmd, "--"+flag.Name); f != nil {
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, f) // fails if the command has registered its own, which wins
		}
	})
	for _, sub := range cmd.Commands() {
		c.attach(sub)
	}
	if cmd.ValidArgsFunction != nil || cmd.HasSubCommands() {
		return
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if f := c.find(cmd, placeholder(cmd.Use, len(args))); f != nil {
			return f(cmd, args, typed)
		}
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
}

// placeholder returns the word that stands for an argument in a usage line,
// without the marks for "optional" and "repeated".
func placeholder(use string, position int) string {
	words := slices.DeleteFunc(strings.Fields(use)[1:], func(w string) bool { return w == "--" || w == "[flags]" })
	if len(words) > 0 && strings.Contains(words[len(words)-1], "...") {
		position = min(position, len(words)-1)
	}
	if position >= len(words) {
		return ""
	}
	word := strings.Replace(words[position], "...", "", 1)
	if strings.HasPrefix(word, "[") && strings.HasSuffix(word, "]") {
		return word[1 : len(word)-1]
	}
	return word
}

// addCompletion adds the command that prints the shells' completion scripts. If one of those
// scripts is the caller, it also attaches the completions.
func addCompletion(root *cobra.Command, args []string) {
	if len(args) > 0 && strings.HasPrefix(args[0], cobra.ShellCompRequestCmd) {
		Program.Completions.attach(root)
	}
	root.InitDefaultCompletionCmd(args...)
	for _, cmd := range root.Commands() {
		if cmd.Name() == "completion" {
			// Without a shell's name, cobra would print its help and succeed, and the user's shell
			// would then run that text.
			cmd.Short, cmd.Args = "Print the script that completes commands in bash, zsh or fish", cobra.ArbitraryArgs
			cmd.RunE = func(*cobra.Command, []string) error { return Usagef("name a shell: bash, zsh or fish") }
		}
	}
}
