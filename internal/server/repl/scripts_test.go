package repl

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
	"wsfs/sandbox/model"
)

// Interpreters are slow in an emulated guest, so these tests run their scripts on this machine.

// local is a context whose job is a process.
type local struct {
	t        *testing.T
	language Language
	process  *exec.Cmd
	stdin    io.Writer

	mu      sync.Mutex
	output  [2][]byte
	exited  bool
	changed chan struct{}
}

type writerFunc func([]byte)

func (f writerFunc) Write(b []byte) (int, error) {
	f(b)
	return len(b), nil
}

func startLocal(t *testing.T, language string, env ...string) *local {
	t.Parallel()
	l := &local{t: t, changed: make(chan struct{}, 1)}
	var err error
	l.language, err = LanguageNamed(language)
	l.check(err)
	testenv.Tool(t, l.language.Program)
	argv := l.language.argv(":;")
	l.process = exec.Command(argv[0], argv[1:]...)
	l.process.Dir, l.process.SysProcAttr = t.TempDir(), &syscall.SysProcAttr{Setpgid: true}
	l.process.Env = append(append(os.Environ(), "KEPT=outer", "LC_ALL=C.UTF-8"), env...)
	l.process.Stdout = writerFunc(func(b []byte) { l.change(func() { l.output[0] = append(l.output[0], b...) }) })
	l.process.Stderr = writerFunc(func(b []byte) { l.change(func() { l.output[1] = append(l.output[1], b...) }) })
	l.stdin, err = l.process.StdinPipe()
	l.check(err)
	l.check(l.process.Start())
	var waiting sync.WaitGroup
	waiting.Go(func() {
		_ = l.process.Wait() // a run reports it
		l.change(func() { l.exited = true })
	})
	t.Cleanup(func() {
		_ = l.Signal(t.Context(), "", int(syscall.SIGKILL)) // it may have ended
		waiting.Wait()
	})
	// The last line is a request that was cut off.
	_, err = l.stdin.Write(append(l.language.preamble(), l.language.encode(request{Code: "lost"})[:6]...))
	l.check(err)
	return l
}

func (l *local) check(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

func (l *local) change(do func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	do()
	select {
	case l.changed <- struct{}{}:
	default:
	}
}

func (l *local) WriteStdin(_ context.Context, _ string, input io.Reader, _ bool) error {
	_, err := io.Copy(l.stdin, input)
	return err
}

func (l *local) Signal(_ context.Context, _ string, signal int) error {
	return syscall.Kill(-l.process.Process.Pid, syscall.Signal(signal))
}

func (l *local) ReadPaced(ctx context.Context, _ string, at [2]int64, maxWait, _ time.Duration) (model.Output, error) {
	select {
	case <-l.changed:
	case <-time.After(maxWait):
	case <-ctx.Done():
		return model.Output{}, ctx.Err()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return model.Output{
		Stdout: bytes.Clone(l.output[0][at[0]:]), Stderr: bytes.Clone(l.output[1][at[1]:]),
		StdoutOffset: int64(len(l.output[0])), StderrOffset: int64(len(l.output[1])), End: l.exited,
	}, nil
}

// run returns a cell's count, stdout with its results and error, and then stderr. It hangs up on a cell that prints "hang up".
func (l *local) run(cell Cell) string {
	l.t.Helper()
	ctx, hangUp := context.WithTimeout(l.t.Context(), 5*time.Minute)
	defer hangUp()
	var stdout, stderr strings.Builder
	err := newRun(l, l.language, model.Job{}).execute(ctx, cell, "", func(e Event) {
		stdout.WriteString(e.Stdout)
		stderr.WriteString(e.Stderr)
		switch {
		case e.Count > 0:
			fmt.Fprintf(&stdout, "#%d ", e.Count)
		case e.Result != nil:
			forms, _ := json.Marshal(e.Result.Forms)
			fmt.Fprintf(&stdout, "%s%s", map[bool]string{true: "=", false: "+"}[e.Result.Last], forms)
		case e.Error != nil:
			fmt.Fprintf(&stdout, "!%s: %s|%s", e.Error.Name, e.Error.Value, e.Error.Traceback)
		case strings.Contains(e.Stdout, "hang up"):
			hangUp()
		}
	})
	if err != nil && strings.Contains(stdout.String(), "hang up") {
		return "#0 interrupted"
	}
	l.check(err)
	if stderr.Len() > 0 {
		return stdout.String() + " stderr: " + stderr.String()
	}
	return stdout.String()
}

// want runs cells, each followed by its outcome without the count. In that, … stands for any text.
func (l *local) want(pairs ...string) {
	l.t.Helper()
	for ; len(pairs) > 0; pairs = pairs[2:] {
		l.wantOf(Cell{Code: pairs[0]}, pairs[1])
	}
}

func (l *local) wantOf(cell Cell, outcome string) {
	l.t.Helper()
	pattern := regexp.MustCompile(`(?s)^#\d+ ` + strings.ReplaceAll(regexp.QuoteMeta(outcome), "…", ".*") + "$")
	if got := l.run(cell); !pattern.MatchString(got) {
		l.t.Errorf("%.300s\n got %.1500s\nwant %s", cell.Code, got, outcome)
	}
}

// wantBasics must come first. Its code prints the variables KEPT and ADDED, with a space between.
func (l *local) wantBasics(code string) {
	l.t.Helper()
	const odd = "a,b %41+\\n'\"$x é\n!"
	got := []string{l.run(Cell{}), l.run(Cell{code, map[string]string{"KEPT": odd, "ADDED": "new"}}), l.run(Cell{Code: code})}
	if want := []string{"", "#1 " + odd + " new\n", "#2 outer \n"}; fmt.Sprint(got) != fmt.Sprint(want) {
		l.t.Errorf("got %q, want %q", got, want)
	}
}

func last(text string) string { return `={"text/plain":"` + text + `"}` }

func TestPythonsCells(t *testing.T) {
	l := startLocal(t, "python")
	l.wantBasics("import os; print(os.getenv('KEPT'), os.getenv('ADDED', ''))")
	l.want(
		"\n    x = 6\n    if x:\n        print('é')\n    x * 7\n  ", "é\n"+last("42"),
		"_ + 1", last("43"),
		"x;", "",
		"import sys; {'asyncio', 'subprocess'} & {*sys.modules}", last("set()"),
		"def f(n: int):\n  return 1 / n\nf(0)", "!ZeroDivisionError: division by zero|Traceback (most recent call last):\n  File \"<cell 7>\", line 3…return 1 / n…",
		"f.__annotations__['n'] is int", last("True"),
		"f(", "!SyntaxError: …",
		"exit(3)", "!SystemExit: 3|…",
		"input()", "!EOFError…",
		"import asyncio\ny = await asyncio.sleep(0, 5)\nawait asyncio.sleep(0, y)", last("5"),
		"asyncio.run(asyncio.sleep(0, 6))", last("6"),
		"for i in range(2):\n  !echo {i} $x \"it's\" ${KEPT}\nprint('''\n!kept''', 7\n% 4)", "0 6 it's outer\n1 6 it's outer\n\n!kept 3\n",
		"%matplotlib inline\n%cd /\n!pwd; echo no >&2", "/\n stderr: no\n",
		"%%bash\nx=1\necho $x; exit 2", "1\n!CalledProcessError…",
		"%timeit 1", "!UsageError: snapd does not support %timeit…",
		"{'a': [1, float('nan')]}", `={"application/json":{"a":[1,null]},"text/plain":"{'a': [1, nan]}"}`,
		"class A:\n  __repr__ = lambda _: 'A'\n  _repr_png_ = lambda _: (b'png', {})\n  _repr_svg_ = lambda _: None\n  _repr_html_ = lambda _: 1 / 0\n"+
			"  _repr_mimebundle_ = lambda _, **k: {'a/b': 1}\nprint(end='a'); display(A()); print('b'); A",
		`a+{"a/b":1,"image/png":"cG5n","text/plain":"A"}b`+"\n"+last(`\u003cclass '__main__.A'\u003e`)+" stderr: snapd: _repr_html_ failed…",
		"display({'text/latex': 'L', 'text/html': 'x' * (9 << 20)}, raw=True)", `+{"text/latex":"L"} stderr: snapd: the form text/html…`,
		"'é' * 5000", last("'"+strings.Repeat(`\u00e9`, 5000)+"'"),
		"if os.fork(): os.wait()\n1", last("1"),
		"print('hang up')\nwhile True: pass", "interrupted",
		"print('hang up'); await asyncio.sleep(600); x = 0", "interrupted",
		"await asyncio.sleep(0); x, len(asyncio.all_tasks())", last("(6, 1)"),
		"os._exit(1)", "!InterpreterEnded…",
	)
}

func TestPlotsAndTables(t *testing.T) {
	testenv.Long(t)
	dir, err := registry.NotebookPackages()
	testenv.Require(t, err)
	l := startLocal(t, "python", "PATH=/usr/bin:/bin", "PYTHONPATH="+dir+"/python", "MPLCONFIGDIR="+dir+"/fonts")
	chart := func(text string) string {
		return `+{"e2b/chart":{` + text + `},"image/png":"iVBOR…","text/plain":"\u003cFigure size …\u003e"}`
	}
	l.want(
		"import datetime, matplotlib.pyplot as plt, pandas", "",
		"plt.plot([datetime.date(2020, 1, 2)], ['a'], label='L'); plt.axhline(0); plt.xlabel('t (s)'); plt.show(); print('after')",
		chart(`"title":null,"type":"line","elements":[{"label":"L","points":[["2020-01-02T00:00:00+00:00","a"]]}],`+
			`"x_label":"t (s)","x_unit":"s","y_label":null,"y_unit":null,"x_scale":"datetime",…"y_scale":"categorical",…`)+"after\n",
		"plt.barh(['a', 'b'], [3, 4]); plt.xlabel('n');",
		chart(`…"type":"bar","elements":[{"label":"a","group":"Group 0","value":3.0},{"label":"b","group":"Group 0","value":4.0}],…"y_label":"n",…`),
		"plt.boxplot([[1, 2, 3, 4, 99], [1, 2, 3]]);",
		chart(`…"type":"box_and_whisker","elements":[{"label":"1","min":1.0,"first_quartile":2.0,"median":3.0,"third_quartile":4.0,"max":4.0,"outliers":[99.0]},`+
			`{"label":"2",…"outliers":[]}],…`),
		"f, (a, b, c) = plt.subplots(3); f.suptitle('T'); a.pie([9, 1], labels=['x', 'y']); b.scatter([1], [2]); b.set_yscale('log'); f",
		"="+chart(`"type":"superchart","title":"T",…"type":"pie","elements":[{"label":"x","angle":324.0,"radius":1},…` +
			`"type":"scatter",…[[1.0,2.0]]…"y_scale":"log",…"type":"unknown","elements":[]}]`)[1:],
		"len(plt.get_fignums())", last("0"),
		"pandas.DataFrame({'a': [1, None], 2: pandas.to_datetime(['2020-01-02', None])})",
		`={"e2b/data":{"a":[1.0,null],"2":["2020-01-02T00:00:00",null]},"text/html":"…`,
		"from PIL import Image; i = Image.new('L', (1, 1)); i.show(); i.save('i.png'); i", `+{…"image/png":"iVBOR…}+{…"image/png":"iVBOR…}={…"image/png":"iVBOR…}`,
		"from IPython.display import Markdown, display; display(Markdown('M'))", `+{"text/markdown":"M",…`,
	)
}

func TestNodesCells(t *testing.T) {
	l := startLocal(t, "javascript")
	l.wantBasics("console.log(process.env.KEPT, process.env.ADDED ?? '')")
	l.want(
		"const x = 5; x", last("5"),
		"const x = 6; console.log('é'); x * 7", "é\n"+last("42"),
		"await Promise.resolve('é')", last(`'\u00e9'`),
		"Promise.resolve([x])", last("[ 6 ]"),
		"'x'.repeat(20000)", last("'"+strings.Repeat("x", 20000)+"'"),
		"  import p, { sep as s,\n join } from 'path'\nimport * as os from \"os\"; import 'fs'\nconsole.log(`\nimport a from 'b'`, p.sep, s, join('a'), os.EOL)",
		"\nimport a from 'b' / / a \n\n",
		"s + typeof require", last("'/function'"),
		"throw new RangeError('no')", "!RangeError: no|RangeError: no\n    at cell-10:1:7",
		"throw 7", "!Error: 7|7",
		"f(", "!SyntaxError…",
		"console.log('hang up'); for (;;);", "interrupted",
		"await new Promise(() => setImmediate(() => console.log('hang up')))", "interrupted",
		"console.log(x)", "6\n",
	)
}

func TestTypeScriptUsesThePackageOfTheProject(t *testing.T) {
	l := startLocal(t, "typescript")
	dir := filepath.Join(l.process.Dir, "node_modules")
	l.check(os.Mkdir(dir, 0o755))
	const compiler = `exports.transpileModule = (code) => ({ outputText: code.replace(": number", "") })`
	l.check(os.WriteFile(filepath.Join(dir, "typescript.js"), []byte(compiler), 0o644))
	l.want("const n: number = 4; n", last("4"))
}

func TestBashsCells(t *testing.T) {
	l := startLocal(t, "bash")
	l.wantBasics(`echo "$KEPT" "$ADDED"`)
	l.want(
		"declare -A x=([a]=6); cd /\nf() { while :; do sleep 0.01; done; }", "",
		"cat; printf ${x[a]}$PWD; echo no >&2; (exit 3)", "6/!ExitStatus: 3| stderr: no\n",
		"continue", "",
		"if", "!ExitStatus: 2| stderr: …syntax error…",
		"echo hang up; while :; do f; done; x[a]=0", "interrupted",
		"echo hang up; while :; do :; done", "interrupted",
		"set -u; echo ${x[a]}; printenv KEPT", "6\nouter\n",
		"exit", "!InterpreterEnded…",
	)
}

// optional skips the test of a language that few machines have.
func optional(t *testing.T, program string) {
	testenv.Long(t)
	if _, err := exec.LookPath(program); err != nil {
		t.Skip(err)
	}
}

func TestRsCells(t *testing.T) {
	optional(t, "R")
	l := startLocal(t, "r")
	l.wantBasics(`cat(Sys.getenv("KEPT"), " ", Sys.getenv("ADDED"), "\n", sep = "")`)
	l.want(
		"x <- 6; paste0 <- NULL; x; 'é'", "[1] 6\n"+last(`[1] \u0022é\u0022`),
		"print(x)", "[1] 6\n",
		"message('m'); stop('no')", "!simpleError: no| stderr: m\n",
		"f(", "!simpleError…",
		"cat('hang up\n'); repeat {}", "interrupted",
		"x", last("[1] 6"),
	)
}

func TestJavasCells(t *testing.T) {
	optional(t, "jshell")
	l := startLocal(t, "java")
	l.wantBasics(`System.out.println(System.getProperty("KEPT") + " " + System.getProperty("ADDED", ""))`)
	l.want(
		"int x = 6;\nint f(int n) { return x / n; }\nList.of(f(2)) // three", last("[3]"),
		"f(0); x = 0;", "!java.lang.ArithmeticException: / by zero|…",
		"f(", "!CompilationError…",
		`{ System.out.println("hang up"); Thread.sleep(600_000); }`, "interrupted",
		"x", last("6"),
	)
}
