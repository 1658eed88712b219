package cli

import (
	"bufio"
	"cmp"
	"fmt"
	"iter"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"wsfs/client"
)

// DiffFlags adds the flags of a diff command.
func DiffFlags(flags *pflag.FlagSet, opts *client.DiffOptions) {
	flags.BoolVarP(&opts.Patch, "patch", "p", false, "print a patch that git apply accepts")
	flags.BoolVar(&opts.Stat, "stat", false, "count the lines that each file gained and lost")
	PathFlag(flags, &opts.Paths)
	ExcludeFlag(flags, &opts.Exclude)
}

// PrintDiff prints changes as they come, in the form that opts asked for.
func PrintDiff(cmd *cobra.Command, opts client.DiffOptions, changes iter.Seq2[client.Change, error]) error {
	each := func(fn func(client.Change) error) error {
		for change, err := range changes {
			if err == nil {
				err = fn(change)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	if WantsJSON(cmd) {
		return PrintEach(cmd, nil, each)
	}
	file, isFile := cmd.OutOrStdout().(*os.File)
	p := diffPrinter{out: streamOf(cmd), opts: opts, terminal: isFile && term.IsTerminal(int(file.Fd()))}
	p.coloured = p.terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
	err := p.finish(each(p.print))
	if err == nil && opts.Patch && !p.terminal && p.omitted > 0 {
		Say(cmd.Root().Name(), slog.LevelWarn, fmt.Sprintf(`the patch leaves out %s: see its lines that start with "# left out"`, Count(p.omitted, "change")))
	}
	return err
}

// The parameters of a terminal's colours.
const plain, bold, red, green, yellow, cyan = "", "1", "31", "32", "33", "36"

// cutShort ends a patch that has failed. Git refuses a hunk that belongs to no file, and then applies
// nothing, even if a pipe has hidden the exit status.
const cutShort = "# the diff failed, so this patch is not whole\n@@ -1 +1 @@\n"

// diffPrinter prints changes for people. A terminal gets only printable text, and anything else a
// patch's exact bytes.
type diffPrinter struct {
	out                *bufio.Writer
	opts               client.DiffOptions
	terminal, coloured bool

	files, additions, deletions, omitted int
}

func (p *diffPrinter) print(c client.Change) (err error) {
	p.files, p.additions, p.deletions = p.files+1, p.additions+c.Additions, p.deletions+c.Deletions
	if c.Omitted != "" {
		p.omitted++
	}
	switch {
	case p.opts.Stat:
		p.remark(p.count(green, "+", c.Additions) + p.count(red, "-", c.Deletions) + p.describe(c, strings.ReplaceAll(c.Omitted, "_", " ")))
	case !p.opts.Patch:
		p.remark(p.describe(c, strings.Join(c.Fields, ", ")))
	}
	if p.terminal {
		c.Patch = p.readable(c.Patch)
	}
	_, err = p.out.WriteString(c.Patch) // it repeats any earlier error
	return err
}

// finish ends the output of a diff that has returned err.
func (p *diffPrinter) finish(err error) error {
	if err != nil && p.opts.Patch && p.files > 0 && !p.terminal {
		fmt.Fprint(p.out, cutShort)
	} else if err == nil && p.opts.Stat && p.files > 0 {
		p.remark(fmt.Sprintf("%s changed, %s added, %d removed", Count(p.files, "file"), Count(p.additions, "line"), p.deletions))
	}
	return cmp.Or(err, p.out.Flush())
}

// remark prints a line, which within a patch is a comment.
func (p *diffPrinter) remark(line string) {
	if p.opts.Patch {
		line = "# " + line
	}
	fmt.Fprintln(p.out, line)
}

func (p *diffPrinter) paint(colour, text string) string {
	if !p.coloured || colour == plain {
		return text
	}
	return "\x1b[" + colour + "m" + text + "\x1b[m"
}

func (p *diffPrinter) count(colour, sign string, lines int) string {
	if lines == 0 {
		colour = plain
	}
	return p.paint(colour, fmt.Sprintf("%-7s", sign+strconv.Itoa(lines))) + " "
}

var kindColours = map[string]string{"added": green, "removed": red, "modified": yellow, "renamed": cyan}

func (p *diffPrinter) describe(c client.Change, note string) string {
	line := Text(c.Path)
	if c.Type == "directory" {
		line += "/"
	}
	if c.From != "" {
		line = Text(c.From) + " -> " + line
	}
	if note != "" {
		line += " (" + note + ")"
	}
	return p.paint(kindColours[c.Kind], fmt.Sprintf("%-8s", c.Kind)) + "  " + line
}

// readable returns one file's patch for a terminal.
func (p *diffPrinter) readable(patch string) string {
	var out strings.Builder
	inHeader := false
	for line := range strings.Lines(patch) {
		colour := plain
		switch inHeader = line[0] == 'd' || inHeader && line[0] != '@'; {
		case line[0] == '#':
			colour = yellow
		case inHeader:
			colour = bold
		case line[0] == '@':
			colour = cyan
		case line[0] == '+':
			colour = green
		case line[0] == '-':
			colour = red
		}
		out.WriteString(p.paint(colour, escapeControls(strings.TrimSuffix(line, "\n"))) + "\n")
	}
	return out.String()
}

// escapeControls spells out all that a terminal could act on, except tabs.
func escapeControls(line string) string {
	var out strings.Builder
	for line != "" {
		r, size := utf8.DecodeRuneInString(line)
		if r == '\t' || strconv.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			out.WriteString(line[:size])
		} else {
			out.WriteString(strings.Trim(strconv.Quote(line[:size]), `"`))
		}
		line = line[size:]
	}
	return out.String()
}
