package snapd_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"wsfs/client"
	"wsfs/internal/testenv"
)

type toolArgs = map[string]any

// mcpHost is the official MCP client.
type mcpHost struct {
	*sdk.ClientSession
	t *testing.T
}

func connectMCP(t *testing.T, transport sdk.Transport, protocol string) mcpHost {
	session := must(sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, &sdk.ClientSessionOptions{ProtocolVersion: protocol}))
	t.Cleanup(func() { _ = session.Close() })
	equal(t, "the protocol", session.InitializeResult().ProtocolVersion, protocol)
	return mcpHost{session, t}
}

// use returns the structured result of a tool, whose text must have the parts.
func (h mcpHost) use(tool string, in toolArgs, parts ...string) toolArgs {
	h.t.Helper()
	ctx, cancel := context.WithTimeout(h.t.Context(), 2*patience)
	defer cancel()
	result := must(h.CallTool(ctx, &sdk.CallToolParams{Name: tool, Arguments: in}))
	text := result.Content[0].(*sdk.TextContent).Text
	if result.IsError {
		h.t.Fatalf("%s %v: %s", tool, in, text)
	}
	contains(h.t, text, parts...)
	return result.StructuredContent.(toolArgs)
}

func (h mcpHost) sh(script string) string {
	h.t.Helper()
	out, _ := h.use("run", toolArgs{"command": script, "timeout_seconds": patience.Seconds()}, `"exit_code":0`)["stdout"].(string)
	return out
}

type bearer string

func (key bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+string(key))
	return http.DefaultTransport.RoundTrip(r)
}

func TestMCP(t *testing.T) {
	t.Parallel()
	const key = "the-key-of-an-mcp-host"
	d := newShell(t, testenv.S3(t), "SNAPD_API_KEY="+key).serve().as(key)
	d.plantTemplate()
	contains(t, d.fails(2, "mcp", "--sandbox", ""), "--sandbox")
	equal(t, "stdout after a failure", d.try([]byte("no JSON\n"), "snapd", "mcp", "--json").stdout, "")
	equal(t, "stdout with no request", d.snapd("mcp"), "")

	remote := connectMCP(t, &sdk.StreamableClientTransport{Endpoint: d.url + "/mcp", HTTPClient: &http.Client{Transport: bearer(key)}}, "2026-07-28")
	remote.use("create", toolArgs{"name": "box", "memory_mib": 256}, "running")
	remote.use("write", toolArgs{"sandbox": "box", "path": "site/index.html", "content": "\uFEFFone\r\ntwo\r\n"})

	local := connectMCP(t, &sdk.CommandTransport{Command: d.command("snapd", "mcp", "--sandbox", "box"), TerminateDuration: patience}, "2025-06-18")
	local.sh("chown 12:34 site/index.html; chmod 750 site/index.html")
	local.use("edit", toolArgs{"path": "site/index.html", "old_text": "one\ntwo", "new_text": "one\nand\ntwo"})
	const page = "\uFEFFone\r\nand\r\ntwo\r\n"
	equal(t, "the edited file", local.sh("stat -c '%a %u:%g' site/index.html; cat site/index.html"), "750 12:34\n"+page)
	contains(t, local.sh("rm -r site; seq 20000"), "1\n2\n", "bytes left out]", "\n20000\n")
	local.use("diff", toolArgs{"job": "last"}, "-and\r\n")
	local.use("undo", toolArgs{"before_job": "last"}, `"path":"site/index.html","change":"added"`)

	server := local.use("run", toolArgs{"command": "httpd -f -p 8000 -h site", "server": true})["job"]
	url := local.use("expose", toolArgs{"port": 8000})["url"].(string)
	testenv.Eventually(t, "the page is served", func() bool { return visit(url) == "200 "+strings.TrimSpace(page) })
	local.use("pause", nil, "paused")
	remote.use("read", toolArgs{"sandbox": "box", "path": "site/index.html", "first_line": 2, "max_lines": 1}, "---\nand\r\n")
	remote.use("job", toolArgs{"sandbox": "box", "job": server}, "running")
	remote.use("job", toolArgs{"sandbox": "box", "job": server, "kill": true})

	running := func() bool {
		return slices.ContainsFunc(must(d.api.Jobs(t.Context(), "box")), func(j client.Job) bool { return !j.Done && j.ID != server })
	}
	for h, in := range map[mcpHost]toolArgs{local: {}, remote: {"sandbox": "box"}} {
		in["command"], in["timeout_seconds"] = "sleep 3000", 3000
		call, cancel := context.WithCancel(t.Context())
		go func() { _, _ = h.CallTool(call, &sdk.CallToolParams{Name: "run", Arguments: in}) }()
		testenv.Eventually(t, "the job runs", running)
		cancel()
		testenv.Eventually(t, "the job has ended with its call", func() bool { return !running() })
	}
	equal(t, "the end of snapd mcp", fmt.Sprint(local.Close()), "<nil>")
	remote.use("remove", toolArgs{"sandbox": "box"})
}
