package api

import (
	"bytes"
	"io"
	"net/http"

	"wsfs/client"
	"wsfs/internal/server/mcp"
	"wsfs/internal/storage/volume"
)

// mcpRoutes serves the Model Context Protocol. Its tools come back through the front door with the
// caller's key, so each of their steps is checked, audited and forwarded as any call is.
func (s *server) mcpRoutes() {
	tools := mcp.NewHandler()
	serve := func(w http.ResponseWriter, r *http.Request) {
		caller, entry := mcp.Caller{Sandbox: r.PathValue("name")}, entryOf(r.Context())
		entry.Action, entry.Sandbox = "mcp", caller.Sandbox
		body, err := readBody(w, r)
		if err == nil && r.URL.RawQuery != "" { // whoever wrote it may believe that it confines the tools
			err = newProblem(client.CodeInvalid, "this route takes no query; /mcp/NAME confines the tools to one sandbox")
		} else if err == nil && caller.Sandbox != "" {
			err = volume.CheckName("sandbox", caller.Sandbox)
		}
		if err == nil {
			caller.Client, err = client.New("http://snapd", client.Options{HTTPClient: &http.Client{Transport: reentry{s.daemon, r}}})
		}
		if err != nil {
			s.translate(entry.Action, err).write(w)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		tools.Serve(w, r, caller)
	}
	s.mux.HandleFunc("/mcp", serve)
	s.mux.HandleFunc("/mcp/{name}", serve)
}
