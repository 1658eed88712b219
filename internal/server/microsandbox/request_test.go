package microsandbox

import (
	"encoding/json"
	"strings"
	"testing"
)

func call(method, params string) string {
	return `{"jsonrpc": "2.0", "id": "1", "method": "sandbox.` + method + `", "params": {` + params + `}}`
}

// cases has the error code of each body, or 0.
var cases = map[string]int{
	call("start", `"sandbox": "a", "config": {"image": "i", "volumes": [], "workdir": null, "scripts": {}, "envs": ["A=b=c"]}`): 0,

	call("repl.run", `"namespace": "n", "sandbox": "a", "language": "JavaScript", "timeout": null`): 0,

	call("metrics.get", `"namespace": "*"`):                            0,
	call("stop", `"namespace": "*", "sandbox": "a"`):                   codeParams,
	call("stop", `"namespace": "../b", "sandbox": "a"`):                codeParams,
	call("stop", `"sandbox": "n.a"`):                                   codeParams,
	call("stop", ``):                                                   codeParams,
	call("start", `"sandbox": "a", "config": {"volumes": ["a:/b"]}`):   codeParams,
	call("start", `"sandbox": "a", "config": {"mounts": ["a:/b"]}`):    codeParams,
	call("start", `"sandbox": "a", "config": {"ports": ["80:80"]}`):    codeParams,
	call("start", `"sandbox": "a", "config": {"exec": "sh"}`):          codeParams,
	call("start", `"sandbox": "a", "config": {"envs": ["A"]}`):         codeParams,
	call("repl.run", `"sandbox": "a", "language": "perl"`):             codeParams,
	call("command.run", `"sandbox": "a"`):                              codeParams,
	call("command.run", `"sandbox": "a", "command": "a", "args": [1]`): codeParams,
	call("stop", `"sandbox": "a", "timeout": -1`):                      codeParams,
	call("dance", ``):                          codeMethod,
	`{"jsonrpc": "1.0"}`:                       codeRequest,
	"[" + call("stop", `"sandbox": "a"`) + "]": codeRequest,
	call("stop", `"sandbox": "a"`) + "x":       codeParse,
	"":                                         codeParse,
}

func TestParse(t *testing.T) {
	for body, want := range cases {
		if _, err := Parse([]byte(body)); (err == nil) != (want == 0) || err != nil && err.Code != want {
			t.Errorf("%s: got %+v, want the code %d", body, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for body := range cases {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		r, refused := Parse(body)
		if _, err := json.Marshal(Reply{ID: r.ID, Error: refused}); err != nil {
			t.Fatal("there can be no reply: ", err)
		}
		if refused != nil || !r.Exact() {
			return
		}
		namespace, sandbox, ok := r.Selects(r.Name())
		if !ok || namespace != r.Namespace || sandbox != r.Sandbox || strings.ContainsAny(r.Name(), "/@*") || len(r.Config.Volumes) > 0 {
			t.Fatalf("accepted %+v as %q", r, r.Name())
		}
	})
}

func TestManyLinesJoinToTheSameText(t *testing.T) {
	output := strings.Repeat("a\n\n", maxLines)
	lines, joined := Lines([]byte(output), nil), ""
	for _, line := range lines {
		joined += line.Text + "\n"
	}
	if len(lines) != maxLines || joined != output {
		t.Fatalf("got %d lines of %d bytes", len(lines), len(joined))
	}
}
