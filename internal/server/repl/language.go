package repl

import (
	"embed"
	"encoding/json"
	"net/url"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
)

//go:embed interpreter.* snapd_*.py
var scripts embed.FS

func script(name string) string {
	text, _ := scripts.ReadFile(name) // the tests run each
	return string(text)
}

// Language is a kind of interpreter.
type Language struct {
	Name    string
	Program string
	args    []string
	stdin   string   // the script, for a program that takes none as an argument
	modules []string // what a context is sent before its first cell
	noJSON  bool     // it has no parser for that, and is sent words
}

// The languages that Run takes.
var (
	Python = Language{
		Name: "python", Program: "python3", args: []string{"-u", "-c", script("interpreter.py")},
		modules: []string{"snapd_charts", "snapd_display", "snapd_cells"},
	}
	Node = Language{Name: "javascript", Program: "node", args: []string{"-e", script("interpreter.js")}}
)

// languages are those of contexts.
var languages = []Language{
	Python,
	Node,
	{Name: "typescript", Program: Node.Program, args: Node.args},
	{Name: "bash", Program: "bash", args: []string{"-c", script("interpreter.bash")}, noJSON: true},
	{Name: "r", Program: "R", args: []string{"--slave", "--no-restore", "--no-init-file"}, stdin: script("interpreter.R"), noJSON: true},
	{
		// Most of a JVM's start goes into compiling code of javac that is soon idle. Code that stays hot is still compiled in full.
		Name: "java", Program: "java", args: []string{"-XX:CompileThresholdScaling=10", "--source", "11", "/proc/self/fd/0"},
		stdin: script("interpreter.java"), noJSON: true,
	},
}

// LanguageNamed returns one of the languages of contexts.
func LanguageNamed(name string) (Language, error) {
	var names []string
	for _, l := range languages {
		if names = append(names, l.Name); l.Name == name {
			return l, nil
		}
	}
	return Language{}, errcode.Errorf(errcode.Invalid, "snapd does not support the language %.100q; it has %s", name, strings.Join(names, ", "))
}

// shell is what precedes the signature in a job's command.
const shell = "/bin/sh -c "

// signature begins the command of Run's interpreter. Its number is the protocol's version.
func (l Language) signature() string { return ": snapd-repl-1 " + l.Program + ";" }

func (l Language) argv(signature string) []string {
	start := ` exec "$@" 3<&0 4>&1 5>&2 </dev/null`
	if l.stdin != "" { // as a file, since Java seeks in it
		start = ` f=$(mktemp) && cat >"$f" <<'END'` + "\n" + l.stdin + "END\n" + `{ rm "$f"; exec "$@"; } 3<&0 4>&1 5>&2 <"$f"`
	}
	return slices.Concat([]string{"/bin/sh", "-c", signature + start, "sh", l.Program}, l.args)
}

// preamble is the first input of a context.
func (l Language) preamble() (lines []byte) {
	for _, name := range l.modules {
		line, _ := json.Marshal(map[string]string{"module": name, "source": script(name + ".py")}) // strings cannot fail
		lines = append(append(lines, line...), '\n')
	}
	return lines
}

// request is what an interpreter reads for one run.
type request struct {
	Begin string `json:"begin"`
	End   string `json:"end"`
	Code  string `json:"code"`

	// These are only for a cell.
	Event    string            `json:"event,omitzero"`
	Language string            `json:"language,omitzero"`
	Env      map[string]string `json:"env,omitzero"`
	MaxEvent int               `json:"max_event,omitzero"`
}

// encode returns a line of JSON, or else of words that are percent-encoded and end with a comma: the three
// marks, the code, and the names and values of variables in turn. A last "!" shows that the line is whole.
func (l Language) encode(q request) []byte {
	if !l.noJSON {
		line, _ := json.Marshal(q) // strings cannot fail
		return line
	}
	words := []string{q.Begin, q.End, q.Event, q.Code}
	for name, value := range q.Env {
		words = append(words, name, value)
	}
	var line []byte
	for _, word := range words {
		line = append(append(line, strings.ReplaceAll(url.QueryEscape(word), "+", "%20")...), ',')
	}
	return append(line, '!')
}
