// Package microsandbox is the JSON-RPC protocol of microsandbox 0.1: its requests, its
// replies, and how its names become those of snapd.
package microsandbox

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"wsfs/client"
)

// The methods.
const (
	Start      = "sandbox.start"
	Stop       = "sandbox.stop"
	RunCode    = "sandbox.repl.run"
	RunCommand = "sandbox.command.run"
	GetMetrics = "sandbox.metrics.get"
)

const (
	defaultNamespace = "default"
	anyNamespace     = "*"

	// defaultTimeout ends a run before the Python client gives up on it, at 300 s.
	defaultTimeout = 270
	maxTimeout     = 24 * 3600
)

var (
	namePattern   = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$`)
	generatedName = regexp.MustCompile(`^sandbox-[0-9a-f]{8}$`)
	// A date or a counter is far more likely chosen than drawn.
	chosenName = regexp.MustCompile(`^sandbox-(20\d{6}|0000\d{4})$`)

	languages = map[string]string{"python": "python", "nodejs": "nodejs", "node": "nodejs", "javascript": "nodejs"}
)

// Request is a call.
type Request struct {
	ID     json.RawMessage
	Method string
	Params
}

// Params has the parameters of all methods.
type Params struct {
	Namespace string   `json:"namespace"`
	Sandbox   string   `json:"sandbox"`
	Config    Config   `json:"config"`
	Language  string   `json:"language"` // after Parse, "python" or "nodejs"
	Code      string   `json:"code"`
	Command   string   `json:"command"`
	Args      []string `json:"args"`
	Timeout   float64  `json:"timeout"` // in seconds
}

// Config describes a sandbox to start.
type Config struct {
	Image  string   `json:"image"`
	Memory int      `json:"memory"`
	CPUs   int      `json:"cpus"`
	Envs   []string `json:"envs"`

	// These must be empty.
	Volumes   []string          `json:"volumes"`
	Ports     []string          `json:"ports"`
	DependsOn []string          `json:"depends_on"`
	Scripts   map[string]string `json:"scripts"`
	Workdir   string            `json:"workdir"`
	Shell     string            `json:"shell"`
	Exec      string            `json:"exec"`
}

// Parse returns the request in a body. With an error it returns what it could
// read, for the reply and the audit log.
func Parse(body []byte) (Request, *Error) {
	var call struct {
		Version string          `json:"jsonrpc"`
		ID      json.RawMessage `json:"id"`
		Method  string          `json:"method"`
		Params  json.RawMessage `json:"params"`
	}
	if !json.Valid(body) {
		return Request{}, refusal(codeParse, client.CodeInvalid, "the body is not JSON")
	}
	err := json.Unmarshal(body, &call)
	r := Request{ID: call.ID}
	if err != nil || call.Version != "2.0" {
		return r, refusal(codeRequest, client.CodeInvalid, `a request is one object with "jsonrpc": "2.0", a method and its params`)
	}
	switch call.Method {
	case Start, Stop, RunCode, RunCommand, GetMetrics:
		r.Method = call.Method
	default:
		return r, refusal(codeMethod, client.CodeNotFound, "there is no method %.100q", call.Method)
	}
	if call.Params != nil {
		params := json.NewDecoder(bytes.NewReader(call.Params))
		params.DisallowUnknownFields()
		if err := params.Decode(&r.Params); err != nil {
			return r, invalid("params: %.300v", err)
		}
	}
	r.Namespace, r.Timeout = cmp.Or(r.Namespace, defaultNamespace), cmp.Or(r.Timeout, defaultTimeout)
	r.Language = languages[strings.ToLower(r.Language)]
	return r, r.check()
}

func (r *Request) check() *Error {
	const rule = "has 1 to 63 letters, digits, '_' and '-', and begins with a letter or digit"
	c, metrics := r.Config, r.Method == GetMetrics
	switch {
	case !namePattern.MatchString(r.Namespace) && (!metrics || r.Namespace != anyNamespace):
		return invalid("a namespace %s", rule)
	case !namePattern.MatchString(r.Sandbox) && (!metrics || r.Sandbox != ""):
		return invalid("a sandbox's name %s", rule)
	case r.Timeout < 0 || r.Timeout > maxTimeout:
		return invalid("a timeout is between 0 and %d seconds", maxTimeout)
	case r.Method == RunCode && r.Language == "":
		return invalid("the language is python or nodejs")
	case r.Method == RunCommand && r.Command == "":
		return invalid("a command is needed")
	case len(c.Volumes) > 0:
		return refusal(codeParams, client.CodeForbidden, "volumes are refused, since no caller may name a path on the host; "+
			"make the sandbox with `snapd create --workspace` or `--mount`, and start it under that name")
	case len(c.Ports) > 0:
		return invalid("ports are not supported here; use `snapd expose`")
	case len(c.DependsOn)+len(c.Scripts) > 0 || c.Workdir+c.Shell+c.Exec != "":
		return invalid("depends_on, scripts, workdir, shell and exec are not supported; leave them out")
	}
	for _, variable := range c.Envs {
		if !strings.Contains(variable, "=") {
			return invalid("each of envs is NAME=VALUE")
		}
	}
	return nil
}

// Name returns snapd's name for the sandbox. The protocol's namespace is only a
// part of that, so it leads nowhere but into the caller's own.
func (r *Request) Name() string {
	if r.Namespace == defaultNamespace || r.Sandbox == "" {
		return r.Sandbox
	}
	return r.Namespace + "." + r.Sandbox
}

// Selects reports whether a request for metrics means the sandbox that snapd knows
// by name, and what the protocol calls it.
func (r *Request) Selects(name string) (namespace, sandbox string, ok bool) {
	namespace, sandbox, qualified := strings.Cut(name, ".")
	if !qualified {
		namespace, sandbox = defaultNamespace, name
	} else if namespace == defaultNamespace {
		return "", "", false
	}
	return namespace, sandbox, namePattern.MatchString(sandbox) &&
		(r.Namespace == anyNamespace || r.Namespace == namespace) && (r.Sandbox == "" || r.Sandbox == sandbox)
}

// Exact reports whether the request means just the sandbox Name.
func (r *Request) Exact() bool { return r.Namespace != anyNamespace && r.Sandbox != "" }

// Unnamed reports whether the client has made the sandbox's name up.
func (r *Request) Unnamed() bool {
	return generatedName.MatchString(r.Sandbox) && !chosenName.MatchString(r.Sandbox)
}

// Env returns the variables of a sandbox.
func (c Config) Env() map[string]string {
	env := map[string]string{}
	for _, variable := range c.Envs {
		name, value, _ := strings.Cut(variable, "=")
		env[name] = value
	}
	return env
}

func refusal(code int, kind client.Code, format string, args ...any) *Error {
	return &Error{Code: code, Kind: kind, Message: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) *Error {
	return refusal(codeParams, client.CodeInvalid, format, args...)
}
