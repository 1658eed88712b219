package repl

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/testenv"
)

// Node is slow in an emulated guest, so its side of the protocol runs on this machine.
func TestNodesInterpreter(t *testing.T) {
	testenv.Tool(t, Node.Program)
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	argv := Node.argv(Node.signature())
	node := exec.CommandContext(ctx, argv[0], argv[1:]...)
	requests, err := node.StdinPipe()
	check(err)
	var streams [2]*bufio.Reader
	for i, open := range []func() (io.ReadCloser, error){node.StdoutPipe, node.StderrPipe} {
		pipe, err := open()
		check(err)
		streams[i] = bufio.NewReader(pipe)
	}
	check(node.Start())

	// Each run's output ends with a NUL, and code that prints a bell is interrupted.
	const end, bell = '\x00', '\a'
	run := func(code string) (output [2]string) {
		t.Helper()
		check(json.NewEncoder(requests).Encode(map[string]string{"code": code, "begin": "", "end": string(end)}))
		for i, stream := range streams {
			var text strings.Builder
			for b, err := stream.ReadByte(); err == nil && b != end; b, err = stream.ReadByte() {
				if b == bell {
					check(node.Process.Signal(syscall.SIGINT))
				} else {
					text.WriteByte(b)
				}
			}
			output[i] = text.String()
		}
		return output
	}
	const ring = `require('fs').writeSync(1, '\x07'); `
	for _, c := range []struct{ code, stdout, inStderr string }{
		{"const x = 6\nfunction f(n) {\n\n  return n * x\n}\nconsole.log('é')\nf(7)", "é\n42\n", ""},
		{"throw new Error('no')", "", "Uncaught Error: no"},
		{"f(", "", "SyntaxError"},
		{"require('fs').readFileSync(0, 'utf8')", "''\n", ""},
		{"const { sep } = await import('path'); 'import(' + sep", "'import(/'\n", ""},
		{"console.log('x'.repeat(200000))", strings.Repeat("x", 200_000) + "\n", ""},
		{"void Promise.reject(7)", "", "Uncaught 7"},
		{ring + "for (;;);", "", "interrupted"},
		{"new Promise(() => setImmediate(() => {" + ring + "}))", "", "interrupted"},
		{"[x, sep]", "[ 6, '/' ]\n", ""},
	} {
		if got := run(c.code); got[0] != c.stdout || !strings.Contains(got[1], c.inStderr) || c.inStderr == "" && got[1] != "" {
			t.Errorf("%s: got %.200q, want %.200q and %q", c.code, got, c.stdout, c.inStderr)
		}
	}
	run("process.exit(4)")
	if err := node.Wait(); node.ProcessState.ExitCode() != 4 {
		t.Errorf("after process.exit(4): %v", err)
	}
}
