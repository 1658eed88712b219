package microsandbox

import (
	"encoding/json"
	"strings"

	"wsfs/client"
)

// The error codes of JSON-RPC.
const (
	codeParse   = -32700
	codeRequest = -32600
	codeMethod  = -32601
	codeParams  = -32602

	// CodeServer is for whatever fails after a request was understood.
	CodeServer = -32000
)

// maxLines keeps output that is all newlines from growing thirtyfold in a reply.
const maxLines = 10_000

// Reply has a result or an error. Clients take even a null error for one.
type Reply struct {
	Version string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id"`
	Result  any             `json:"result,omitempty"`
	Error   *Error          `json:"error,omitempty"`
}

// Error is why a call failed.
type Error struct {
	Code    int         `json:"code"`
	Message string      `json:"message"`
	Kind    client.Code `json:"data"`
}

// Line is a line of output, without its newline.
type Line struct {
	Stream string `json:"stream"`
	Text   string `json:"text"`
}

// Lines splits output, and adds the daemon's notes to stderr. The last line of a
// stream that has very many holds all the rest, which clients join to the same text.
func Lines(stdout, stderr []byte, notes ...string) []Line {
	lines := []Line{}
	add := func(stream string, output []byte) {
		if len(output) > 0 {
			for _, text := range strings.SplitN(strings.TrimSuffix(string(output), "\n"), "\n", maxLines) {
				lines = append(lines, Line{stream, text})
			}
		}
	}
	add("stdout", stdout)
	add("stderr", stderr)
	for _, note := range notes {
		add("stderr", []byte(note))
	}
	return lines
}

// Execution is the result of RunCode.
type Execution struct {
	Status   string `json:"status"`
	Language string `json:"language"`
	Output   []Line `json:"output"`
}

// CommandExecution is the result of RunCommand.
type CommandExecution struct {
	Command  string   `json:"command"`
	Args     []string `json:"args"`
	ExitCode int      `json:"exit_code"`
	Success  bool     `json:"success"`
	Output   []Line   `json:"output"`
}

// Metrics is what one sandbox uses. Figures that are not known are null.
type Metrics struct {
	Namespace  string   `json:"namespace"`
	Name       string   `json:"name"`
	Running    bool     `json:"running"`
	CPUPercent *float64 `json:"cpu_usage"`
	MemoryMiB  *int64   `json:"memory_usage"`
	DiskBytes  *int64   `json:"disk_usage"`
}
