package e2b

import (
	"bytes"
	"encoding/json"
	"errors"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/server/repl"
	"wsfs/sandbox"
)

// cellKeepalive keeps the SDKs and proxies from giving up on a cell that is silent, or waits for its turn.
const cellKeepalive = 20 * time.Second

// resultFields are the SDKs' names for media types. Any other goes into "extra".
var resultFields = map[string]string{
	"text/plain": "text", "text/html": "html", "text/markdown": "markdown", "text/latex": "latex",
	"image/svg+xml": "svg", "image/png": "png", "image/jpeg": "jpeg", "application/pdf": "pdf",
	"application/json": "json", "application/javascript": "javascript", "e2b/data": "data", "e2b/chart": "chart",
}

type cellLine map[string]any

// streamCell replies with the events of execute, which must end with the call's context.
func (c *call) streamCell(execute func(emit func(repl.Event)) error) error {
	events, ended := make(chan repl.Event), make(chan error)
	go func() { ended <- execute(func(e repl.Event) { events <- e }) }()
	keepalive := time.NewTicker(cellKeepalive)
	defer keepalive.Stop()
	for {
		select {
		case e := <-events:
			c.sendCellLine(cellLineOf(e))
		case <-keepalive.C:
			c.sendCellLine(cellLine{"type": "keepalive"})
		case err := <-ended:
			return c.endCell(err)
		}
	}
}

func (c *call) endCell(err error) error {
	switch code := errcode.Of(err); {
	case err == nil:
	case code == errcode.WrongState || errors.Is(err, sandbox.ErrRemoved):
		c.sendCellLine(cellLine{"type": "keepalive"}) // the SDKs tell of a sandbox's end only if a stream breaks
		return err
	case c.w.begun && (code == errcode.CannotRun || code == errcode.Busy || code == errcode.NotFound):
		// It is too late for a status, and a broken stream would hide the cause.
		c.sendCellLine(cellLineOf(repl.Event{Error: &repl.Exception{Name: "NotRun", Value: err.Error()}}))
	default:
		return err
	}
	c.sendCellLine(cellLine{"type": "end_of_execution"})
	return nil
}

func (c *call) sendCellLine(line cellLine) {
	text, _ := json.Marshal(line) // its raw parts have been parsed
	// Python's SDK ends a line at U+0085 too, which is the one such character that Marshal leaves.
	text = bytes.ReplaceAll(bytes.ToValidUTF8(text, []byte("\ufffd")), []byte("\u0085"), []byte(`\u0085`))
	_ = c.w.writeEvent("application/x-ndjson", append(text, '\n')) // a failure ends the call's context
}

func cellLineOf(e repl.Event) cellLine {
	switch {
	case e.Stdout != "":
		return cellLine{"type": "stdout", "text": e.Stdout, "timestamp": time.Now().UnixNano()}
	case e.Stderr != "":
		return cellLine{"type": "stderr", "text": e.Stderr, "timestamp": time.Now().UnixNano()}
	case e.Error != nil:
		return cellLine{"type": "error", "name": e.Error.Name, "value": e.Error.Value, "traceback": e.Error.Traceback}
	case e.Result != nil:
		return resultLineOf(e.Result)
	}
	return cellLine{"type": "number_of_executions", "execution_count": e.Count}
}

func resultLineOf(result *repl.Display) cellLine {
	extra := map[string]json.RawMessage{}
	line := cellLine{"type": "result", "is_main_result": result.Last, "extra": extra}
	for kind, form := range result.Forms {
		if field, known := resultFields[kind]; known {
			line[field] = form
		} else {
			extra[kind] = form
		}
	}
	// E2B gives a string without its quotes.
	var text string
	if json.Unmarshal(result.Forms["text/plain"], &text) == nil && len(text) >= 2 {
		if first := text[0]; first == text[len(text)-1] && (first == '\'' || first == '"') {
			line["text"] = text[1 : len(text)-1]
		}
	}
	return line
}
