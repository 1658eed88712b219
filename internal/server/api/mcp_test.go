package api

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"wsfs/client"
	"wsfs/internal/server/mcp"
)

type args = map[string]any

// mcpHost is the official client, as a host of a model would use it.
type mcpHost struct {
	*sdk.ClientSession
	c        *cluster
	progress atomic.Int32
}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func (c *cluster) connectMCP(transport sdk.Transport, protocol string) *mcpHost {
	h := &mcpHost{c: c}
	opts := &sdk.ClientOptions{ProgressNotificationHandler: func(context.Context, *sdk.ProgressNotificationClientRequest) { h.progress.Add(1) }}
	h.ClientSession = must(sdk.NewClient(&sdk.Implementation{Name: "test"}, opts).Connect(ctx, transport, &sdk.ClientSessionOptions{ProtocolVersion: protocol}))
	c.Cleanup(func() { _ = h.Close() })
	return h
}

// balanced sends each request to the next of some daemons.
func (c *cluster) balanced(path, key string, nodes ...*node) sdk.Transport {
	var turn atomic.Int32
	return &sdk.StreamableClientTransport{Endpoint: nodes[0].url + path, HTTPClient: &http.Client{Transport: transportFunc(func(r *http.Request) (*http.Response, error) {
		r = r.Clone(r.Context())
		r.URL.Host = strings.TrimPrefix(nodes[int(turn.Add(1))%len(nodes)].url, "http://")
		r.Header.Set("Authorization", "Bearer "+key)
		return c.http.Transport.RoundTrip(r)
	})}}
}

func (n *node) mcpHost(path string) *mcpHost {
	return n.cluster.connectMCP(n.cluster.balanced(path, "", n), "")
}

func (h *mcpHost) try(tool string, in args) (*sdk.CallToolResult, string) {
	result := must(h.CallTool(ctx, &sdk.CallToolParams{Name: tool, Arguments: in}))
	return result, result.Content[0].(*sdk.TextContent).Text
}

// ok returns the structured result of a call, whose text must have the parts.
func (h *mcpHost) ok(tool string, in args, parts ...string) args {
	h.c.Helper()
	result, text := h.try(tool, in)
	if result.IsError {
		h.c.Fatalf("%s %v: %s", tool, in, text)
	}
	h.c.Contains(text, parts...)
	return result.StructuredContent.(args)
}

var commandOrFlag = regexp.MustCompile("`snapd | --[a-z]")

func (h *mcpHost) fails(tool string, in args, parts ...string) {
	h.c.Helper()
	result, text := h.try(tool, in)
	if !result.IsError || commandOrFlag.MatchString(text) {
		h.c.Fatalf("%s %v: want an error in terms of the tools, got %s", tool, in, text)
	}
	h.c.Contains(text, parts...)
}

// inBox returns the arguments for the sandbox "box", from names and values in turn.
func inBox(pairs ...any) args {
	in := args{"sandbox": "box"}
	for ; len(pairs) > 0; pairs = pairs[2:] {
		in[pairs[0].(string)] = pairs[1]
	}
	return in
}

// tools returns each tool's name with its annotations, and the names of all their arguments.
func (h *mcpHost) tools() (tools, arguments []string) {
	for _, tool := range must(h.ListTools(ctx, nil)).Tools {
		name, a := tool.Name, tool.Annotations
		for i, set := range []bool{a.ReadOnlyHint, *a.DestructiveHint, a.IdempotentHint, *a.OpenWorldHint} {
			if set {
				name += " " + []string{"reads", "destroys", "repeats", "open"}[i]
			}
		}
		properties, _ := tool.InputSchema.(args)["properties"].(args)
		tools, arguments = append(tools, name), slices.AppendSeq(arguments, maps.Keys(properties))
	}
	return tools, arguments
}

func TestMCPRunsCommands(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		h := a.mcpHost("/mcp")
		tools, _ := h.tools()
		c.Equal(tools, []string{
			"create open", "diff reads repeats", "edit destroys", "expose repeats open", "fork", "job destroys repeats", "list reads repeats",
			"merge destroys repeats", "pause repeats", "read reads repeats", "remove destroys repeats", "run destroys open",
			"snapshot repeats", "undo destroys", "write destroys repeats",
		})
		h.fails("run", inBox("command", "ls"), "no sandbox", "Call list")
		h.ok("create", args{"name": "box", "env": args{"A": "hush"}}, `"state":"running"`)
		h.fails("create", args{"name": "box"}, "exists", "another name")
		h.fails("run", inBox("script", "ls"), "script", "its schema")
		h.fails("run", inBox("command", "ls", "timeout_seconds", 3601), "background=true")

		got := h.ok("run", inBox("command", "cat; warn $B; exit 3", "stdin", "<in>", "env", args{"B": "b"}), "--- stdout ---\n<in>\n--- stderr ---\nb\n")
		c.Equal([]any{got["exit_code"], got["stdout"], got["stderr"]}, []any{json.Number("3"), "<in>", "b\n"})
		got = h.ok("run", inBox("command", "echo first; flood 3000000; echo last"), "redirect", "---\nfirst\n", " bytes left out]", "last\n")
		c.Equal([]any{got["omitted_bytes"], len(got["stdout"].(string)) < 17<<10}, []any{json.Number(fmt.Sprint(3000011 - 16<<10)), true})

		slow := &sdk.CallToolParams{Name: "run", Arguments: inBox("command", "echo begun; sleep 51")}
		slow.SetProgressToken("token")
		c.Contains(must(h.CallTool(ctx, slow)).Content[0].(*sdk.TextContent).Text, "timed_out", "background=true", "begun")
		c.Equal(h.progress.Load() >= 4, true)

		job := h.ok("run", inBox("command", "echo one; sleep 100; echo two; sleep 1000", "background", true), "running", "Call job")["job"]
		got = h.ok("job", inBox("job", job, "wait_seconds", 10), "running", "one\n")
		c.Equal(h.ok("job", inBox("job", job, "wait_seconds", 100, "stdout_offset", got["stdout_offset"]))["stdout"], "two\n")
		h.ok("job", inBox("job", job, "kill", true), `"exit_code":137`, "one\ntwo\n")
		h.fails("job", inBox("job", "none"), "Call list")
		_, listed := h.try("list", inBox())
		c.Contains(listed, "timed_out", job.(string), `"snapshot":"created"`)
		c.Equal(strings.Contains(listed, "hush"), false)

		h.ok("remove", inBox())
		h.ok("list", nil, `"sandboxes":[]`)
	})
}

func TestMCPEndsTheJobOfACancelledCall(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		stdio := func(ctx context.Context) sdk.Transport {
			in, toServer := io.Pipe()
			fromServer, out := io.Pipe()
			wait := async(func() error {
				defer out.Close()
				return mcp.Serve(ctx, mcp.Caller{Client: b.Client}, in, out)
			})
			c.Cleanup(func() { c.Check(wait()) })
			return &sdk.IOTransport{Reader: fromServer, Writer: toServer}
		}
		cancelled := func(h *mcpHost, call context.Context, cancel func()) {
			wait := async(func() error {
				return errorOf(h.CallTool(call, &sdk.CallToolParams{Name: "run", Arguments: inBox("command", "sleep 40")}))
			})
			c.Pass(time.Second)
			cancel()
			_ = wait() // the job tells what came of it
			c.Pass(time.Second)
			jobs := must(a.Jobs(ctx, "box"))
			c.Equal(jobs[len(jobs)-1].ExitCode, 137)
		}
		for _, protocol := range []string{"2026-07-28", "2025-06-18"} {
			for _, transport := range []sdk.Transport{c.balanced("/mcp", "", b), stdio(ctx)} {
				call, cancel := context.WithCancel(ctx)
				cancelled(c.connectMCP(transport, protocol), call, cancel)
			}
		}
		program, terminate := context.WithCancel(ctx)
		cancelled(c.connectMCP(stdio(program), ""), ctx, terminate)
		c.Equal(len(must(a.Jobs(ctx, "box"))), 5)
	})
}

func TestMCPReadsAndEditsFiles(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		h := c.connectMCP(c.balanced("/mcp", "", a, b), "")
		var lines strings.Builder
		for i := range 20_000 {
			fmt.Fprintf(&lines, "line %d.\r\n", i+1)
		}
		h.ok("write", inBox("path", "src/long", "content", lines.String()), `"path":"/workspace/src/long"`)
		h.ok("read", inBox("path", "src/long"), `"next_line":2823`, "---\nline 1.\r\n")
		for range 2 { // through each daemon
			c.Equal(h.ok("read", inBox("path", "src/long", "first_line", 9000, "max_lines", 2))["text"], "line 9000.\r\nline 9001.\r\n")
		}
		h.fails("read", inBox("path", "src/long", "first_line", 20_001), "only 20000 lines")
		h.fails("read", inBox("path", "src/none"), "parent directory")
		h.fails("write", inBox("path", "~/a", "content", ""), "expands ~")

		h.ok("write", inBox("path", "short", "content", "1\r\n2\r\n"))
		var overtaken atomic.Bool
		a.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
			if r.Method == http.MethodPut && !overtaken.Swap(true) {
				a.mcpHost("/mcp").try("edit", inBox("path", "short", "old_text", "1\n", "new_text", "x\n"))
			}
			daemon.ServeHTTP(w, r)
		})
		b.mcpHost("/mcp").ok("edit", inBox("path", "short", "old_text", "2\n", "new_text", "x\n"), `"line":2`)
		c.Equal(a.readFile("short"), "x\r\nx\r\n")
		h.fails("edit", inBox("path", "short", "old_text", "x", "new_text", "y"), "more than once")

		png := "\x89PNG\r\n\x1a\n\x00" + strings.Repeat("p", 40_000)
		for name, content := range map[string]string{"a.png": png, "huge.png": png + strings.Repeat("p", 3<<20), "odd\nname": "\x00\x01"} {
			must(a.Files("box", "").Write(ctx, name, strings.NewReader(content), client.WriteFileOptions{}))
		}
		result, _ := h.try("read", inBox("path", "a.png"))
		image := result.Content[1].(*sdk.ImageContent)
		c.Equal([]any{image.MIMEType, string(image.Data) == png}, []any{"image/png", true})
		h.ok("read", inBox("path", "huge.png"), "is not shown")
		h.ok("read", inBox("path", "odd\nname"), `"kind":"binary"`)
		h.fails("edit", inBox("path", "a.png", "old_text", "PNG", "new_text", ""), "only text")
		h.ok("read", inBox("path", ".", "first_line", 3), "--- directory ---\n\"odd\\nname\" (2 bytes)\nshort (6 bytes)\nsrc/\n")
	})
}

func TestOneOfSeveralConditionalWritesSucceeds(t *testing.T) {
	inCluster(t, func(c *cluster) {
		nodes := []*node{c.start("a"), c.start("b")}
		nodes[0].create()
		nodes[0].sh("write file old")
		unchanged := client.WriteFileOptions{IfSHA256: fmt.Sprintf("%x", sha256.Sum256([]byte("old\n")))}
		var waits []func() error
		for i := range 8 {
			waits = append(waits, async(func() error {
				return errorOf(nodes[i%2].Files("box", "").Write(ctx, "file", strings.NewReader(fmt.Sprint(i)), unchanged))
			}))
		}
		var written string
		for i, wait := range waits {
			if err := wait(); err != nil {
				c.wantError(err, 409, client.CodeBusy, "has changed")
			} else {
				written += fmt.Sprint(i)
			}
		}
		c.Equal(nodes[0].readFile("file"), written)
	})
}

func TestMCPUndoesAndMerges(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		h := a.mcpHost("/mcp")
		h.ok("create", args{"name": "box"})
		h.fails("undo", inBox(), `before_job="last"`)
		h.fails("undo", inBox("before_job", "last"), "No recent command")
		h.ok("run", inBox("command", "write a one"), "changed_files")
		h.ok("snapshot", inBox("name", "good"))
		h.ok("run", inBox("command", "write a two; write b new"))
		h.ok("run", inBox("command", "ls"))
		h.ok("diff", inBox(), "+two\n", "+new\n")
		h.ok("diff", inBox("job", "last", "paths", []string{"a"}), `"files":[{"path":"a","change":"modified","additions":1,"deletions":1}]`, "-one\n+two\n")
		kept := h.ok("undo", inBox("before_job", "last"), `"path":"b","change":"removed"`, "call undo with snapshot=")["kept"]
		h.ok("diff", inBox("snapshot", "good"), `"files":[]`)
		h.ok("undo", inBox("snapshot", kept))
		h.ok("undo", inBox("snapshot", "good", "paths", []string{"b"}))
		c.Equal(a.sh("ls; cat a"), "a\ntwo\n")
		h.fails("undo", inBox("snapshot", "none"), "Call list")

		h.ok("fork", inBox("name", "trial"))
		h.ok("run", args{"sandbox": "trial", "command": "write a theirs; write c more"})
		h.ok("run", inBox("command", "write a ours"))
		h.ok("diff", inBox("other_sandbox", "trial"), "-ours\n+theirs\n")
		h.fails("merge", args{"from": "trial", "into": "box"}, `"path":"a","change":"conflict"`, "prefer=")
		h.ok("merge", args{"from": "trial", "into": "box", "prefer": "from", "dry_run": true}, `"merged":false`, "without dry_run")
		kept = h.ok("merge", args{"from": "trial", "into": "box", "prefer": "from"}, `"path":"c","change":"added"`, "To undo this")["kept"]
		c.Equal(a.sh("cat a c"), "theirs\nmore\n")
		h.ok("undo", inBox("snapshot", kept))
		c.Equal(a.sh("ls; cat a"), "a\nours\n")

		many := files{}
		for i := range 201 {
			many[fmt.Sprint("file", i)] = strings.Repeat("line\n", 50)
		}
		must(a.Files("box", "").Unpack(ctx, c.Tar(many), ".", ""))
		got := h.ok("diff", inBox(), "more_files", "patch_cut", "This is not all")
		c.Equal([]any{len(got["files"].([]any)), len(got["patch"].(string)) <= 32<<10}, []any{200, true})
	})
}

func TestMCPSandboxesPauseAndWake(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		h := a.mcpHost("/mcp")
		h.ok("create", args{"name": "box"})
		job := h.ok("run", inBox("command", "write a kept; httpd 80", "server", true))["job"]
		h.ok("fork", inBox("name", "copy"))
		h.ok("pause", args{"sandbox": "copy"}, `"state":"paused"`)
		for _, box := range must(a.Sandboxes(ctx, "made-by=mcp")) {
			c.Equal([]any{box.IdlePauseSeconds, box.TTLSeconds, box.OnTTL}, []any{600.0, 4 * 3600.0, client.TTLPause})
		}
		c.Pass(16 * time.Minute)
		c.Equal(must(a.Sandbox(ctx, "box")).State, client.Paused)
		h.ok("read", inBox("path", "a"), "kept")
		h.ok("job", inBox("job", job), "running")

		// This one does not wake by itself, nor track its jobs.
		must(a.Create(ctx, client.Spec{Name: "plain"}))
		echo := args{"sandbox": "plain", "command": "echo awake"}
		h.ok("pause", args{"sandbox": "plain"})
		h.ok("run", echo, "awake")
		h.fails("undo", args{"sandbox": "plain", "before_job": "last"}, "Give a snapshot")
		must(a.Update(ctx, "plain", client.Update{AutoResume: client.ResumeNever}))
		h.fails("pause", args{"sandbox": "plain"}, "no tool could wake it")
		must(a.Stop(ctx, "plain"))
		h.fails("run", echo, "is stopped", "only the user")

		a.daemon.LosePower()
		h = c.start("b").mcpHost("/mcp")
		c.Pass(5 * time.Minute)
		h.fails("run", inBox("command", "cat a"), "booted again")
		h.ok("run", inBox("command", "cat a"), "kept")
	})
}

func TestMCPKeepsToKeysAndPolicy(t *testing.T) {
	inCluster(t, func(c *cluster) {
		config := fmt.Sprintf("ports: {domain: localhost}\nnamespaces:\n  red: {keys: [%s], images: ['**'], egress: [a.test], public_ports: true, caps: {lifetime: 1h}}\n  blue: {keys: [%s]}",
			c.keyFor("red", false), c.keyFor("blue", false))
		a, b := c.startWith("a", config, "red blue"), c.startWith("b", config, "red blue")
		c.want(a.call("POST /mcp", "{}"), 401)
		c.want(c.start("open").call("POST /mcp", "{}", "Origin", "https://page.test"), 403, "web pages")

		c.connectMCP(c.balanced("/mcp", "red", a), "").ok("create", args{"name": "box"})
		api := a.withKey("red")
		box := must(api.Sandbox(ctx, "box"))
		c.Equal([]any{box.TTLSeconds, box.OnTTL}, []any{3600.0, client.TTLPause})
		red := c.connectMCP(c.balanced("/mcp", "red", b), "2025-06-18")
		red.ok("run", inBox("command", "hostname"), "box")
		entry := a.wantAudited("exec-stream", "ok", map[string]string{"made-by": "mcp"})
		c.Equal([]any{entry.Actor, entry.Sandbox, strings.Contains(entry.Remote, " via ")}, []any{"red", "box", true})
		c.Equal(b.wantAudited("mcp", "ok", nil).Actor, "red")
		red.fails("create", args{"name": "no", "egress": []string{"b.test"}}, "namespaces.red.egress", "ask the user")
		b.wantAudited("create-sandbox", "denied forbidden", map[string]string{"made-by": "mcp"})
		c.connectMCP(c.balanced("/mcp", "blue", b), "").fails("run", inBox("command", "ls"), "no sandbox")

		red.ok("expose", inBox("port", 80), "http://80-", client.PortTokenParameter, "expires")
		public := must(api.Expose(ctx, "box", 81, client.PortSpec{Public: true}))
		c.Equal(red.ok("expose", inBox("port", 81)), args{"url": public.URL})

		api = b.withKey("red") // each daemon has made its own key for secrets
		must(api.SetSecret(ctx, "BARE", client.SecretSpec{Value: "hush-hush"}))
		must(api.SetSecret(ctx, "BOUND", client.SecretSpec{Value: "hush-hush", Hosts: []string{"a.test"}}))
		red.fails("create", args{"name": "no", "secrets": []string{"BARE"}}, "bound to hosts")
		red.ok("create", args{"name": "bound", "secrets": []string{"BOUND"}})
		printed := red.ok("run", args{"sandbox": "bound", "command": "echo $BOUND"})["stdout"].(string)
		c.Equal([]bool{len(printed) > 1, strings.Contains(printed, "hush")}, []bool{true, false})
	})
}

func TestMCPConfinesToOneSandbox(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		must(a.Create(ctx, client.Spec{Name: "other", Workspace: "theirs"}))
		must(a.History("other").Snapshot(ctx, "s", nil))
		theirJob := must(a.Run(ctx, "other", client.Command{Script: "write a 1"})).ID
		before := len(a.daemon.Audited(""))

		h := a.mcpHost("/mcp/box")
		tools, arguments := h.tools()
		slices.Sort(arguments)
		// An argument that is added here must not name a sandbox, a workspace or a checkpoint.
		c.Equal(strings.Join(slices.Compact(arguments), " "), "background before_job command content dir env exclude first_line job kill max_lines "+
			"name new_text old_text path paths port server snapshot stderr_offset stdin stdout_offset timeout_seconds wait_seconds")
		c.Equal(len(tools), 11)
		for _, tool := range []string{"create", "fork", "merge", "remove"} {
			c.Contains(errorOf(h.CallTool(ctx, &sdk.CallToolParams{Name: tool, Arguments: inBox()})).Error(), "unknown tool")
		}
		h.ok("run", args{"command": "hostname"}, "box")
		c.Equal(strings.Contains(string(must(json.Marshal(h.ok("list", nil, `"name":"box"`)))), "other"), false)
		for _, name := range []string{"sandbox", "Sandbox", "other_sandbox"} {
			h.fails("diff", args{name: "other"}, name, "its schema")
			h.fails("list", args{name: "other"}, name, "its schema")
		}
		for _, snapshot := range []string{"other@s", "theirs@s", "../other", "s"} {
			h.fails("diff", args{"snapshot": snapshot})
			h.fails("undo", args{"snapshot": snapshot})
		}
		h.fails("job", args{"job": theirJob}, "If the sandbox itself is gone")
		h.fails("job", args{"job": "../../other/jobs/" + theirJob})
		for _, entry := range a.daemon.Audited("")[before:] {
			if entry.Actor != "daemon" && entry.Sandbox != "box" {
				t.Errorf("a call left the sandbox: %+v", entry)
			}
		}

		c.want(a.call("POST /mcp?sandbox=box", "{}"), 400, "/mcp/NAME")
		c.want(a.call("POST /mcp/", "{}"), 404)
		c.want(a.call("POST /mcp/box@s", "{}"), 400, "a name is")
		c.want(a.call("GET /mcp", ""), 405)
	})
}
