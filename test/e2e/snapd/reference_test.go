package snapd_test

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"wsfs/internal/testenv"
)

var updateReference = flag.Bool("update", false, "rewrite docs/commands.md from the programs' --help")

const (
	referencePage   = "../../../docs/commands.md"
	referenceMarker = "<!-- The rest is generated from --help: go test ./test/e2e/snapd -run TestCommandReference -update -->\n"
)

func TestCommandReference(t *testing.T) {
	page := string(must(os.ReadFile(referencePage)))
	contains(t, page, referenceMarker)
	introduction, _, _ := strings.Cut(page, referenceMarker)
	want := introduction + referenceMarker
	for _, program := range []string{"wsfs", "snapd", "wsfs-csi"} {
		r := reference{shell: newShell(t, testenv.Dir(t)), firstOf: map[string]string{}}
		want += r.describe(program)
	}
	contains(t, want, "\n### snapd image load\n", "| `--read-only` |", "| `-t`, `--tty` |")
	if *updateReference {
		must(0, os.WriteFile(referencePage, []byte(want), 0o644))
	} else if page != want {
		t.Error("docs/commands.md no longer matches --help; run: go test ./test/e2e/snapd -run TestCommandReference -update")
	}
}

// reference turns one program's help into Markdown.
type reference struct {
	*shell
	// firstOf maps a flag's row to the first command that had it.
	firstOf map[string]string
}

var (
	helpCommand = regexp.MustCompile(`(?m)^  (\S+) +(.+)$`)
	helpFlag    = regexp.MustCompile(`^ +(?:(-\w), )?(--\S+)(?: (\S+))?  +(.*)$`)
	plainText   = strings.NewReplacer("|", `\|`, "*", `\*`, "<", `\<`, "$", `\$`)
)

// describe returns the section of a command, and those of its subcommands.
func (r reference) describe(words ...string) string {
	name := strings.Join(words, " ")
	about, rest, _ := strings.Cut(r.run(nil, words[0], append(words[1:len(words):len(words)], "--help")...), "\n\nUsage:\n")
	usage, rest, _ := strings.Cut(rest, "\n")
	var flags, subcommands string
	for block := range strings.SplitSeq(rest, "\n\n") {
		switch title, lines, _ := strings.Cut(strings.Trim(block, "\n"), "\n"); title {
		case "Flags:":
			flags = r.flags(name, lines)
		case "Global Flags:", "Aliases:", "Examples:":
		default:
			for _, m := range helpCommand.FindAllStringSubmatch(lines, -1) {
				// Completion has a page of instructions for each shell.
				if m[1] != "help" && words[len(words)-1] != "completion" {
					subcommands += r.describe(append(words[:len(words):len(words)], m[1])...)
				}
			}
		}
	}
	if about = plainText.Replace(strings.TrimSuffix(strings.TrimSpace(about), ".")) + "."; len(words) == 1 {
		return fmt.Sprintf("\n## %s\n\n%s\n%s%s", name, about, flags, subcommands)
	}
	usage = strings.TrimSpace(strings.Replace(usage, " [flags]", "", 1))
	return fmt.Sprintf("\n### %s\n\n`%s`: %s\n%s%s", name, usage, about, flags, subcommands)
}

// flags returns a table, and points back for the flags that have been described.
func (r reference) flags(command, lines string) (text string) {
	var earlier []string
	repeated := map[string][]string{}
	for line := range strings.SplitSeq(lines, "\n") {
		m := helpFlag.FindStringSubmatch(line)
		if m == nil {
			r.t.Fatalf("%s --help: cannot read the flag in %q", command, line)
		}
		short, long, value, meaning := m[1], m[2], m[3], m[4]
		row := fmt.Sprintf("`%s` | %s |\n", strings.ReplaceAll(strings.TrimSpace(long+" "+value), "|", `\|`), plainText.Replace(meaning))
		if short != "" {
			row = "`" + short + "`, " + row
		}
		if long == "--help" || long == "--url" {
			continue // nearly every command has them, as the introduction says
		}
		if first, ok := r.firstOf[row]; ok {
			if repeated[first] == nil {
				earlier = append(earlier, first)
			}
			repeated[first] = append(repeated[first], "`"+long+"`")
		} else {
			r.firstOf[row], text = command, text+"| "+row
		}
	}
	if text != "" {
		text = "\n| Flag | Means |\n| --- | --- |\n" + text
	}
	if len(earlier) > 0 {
		text += "\n"
	}
	for _, first := range earlier {
		text += fmt.Sprintf("As for [%s](#%s): %s.\n", first, strings.ReplaceAll(first, " ", "-"), strings.Join(repeated[first], ", "))
	}
	return text
}
