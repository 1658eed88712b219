package api

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"wsfs/client"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
)

func TestEachFailureHasItsStatusAndCode(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		must(a.Create(ctx, client.Spec{Name: "paused", Workspace: "s3://bucket/data", ReadOnly: true}))
		readOnly := a.Files("paused", "").Mkdir(ctx, "dir", client.MkdirOptions{})
		must(a.Pause(ctx, "paused"))
		job := must(a.Run(ctx, "box", client.Command{Script: "mkdir dir; write dir/file 1; fill /ballast"}))
		box, work := a.Files("box", ""), client.OfWorkspace("work")
		write := func(path string) error {
			return errorOf(box.Write(ctx, path, strings.NewReader("x"), client.WriteFileOptions{}))
		}
		for _, want := range []struct {
			status int
			code   client.Code
			err    error
		}{
			{400, client.CodeInvalid, errorOf(a.Sandbox(ctx, "a b"))},
			{400, client.CodeInvalid, a.Signal(ctx, "box", job.ID, 99)},
			{400, client.CodeInvalid, errorOf(a.PersistTo(ctx, work, "/tmp/host.tar", client.PersistOptions{}))},
			{400, client.CodeInvalid, errorOf(a.PersistTo(ctx, work, "s3://bucket/archive.zip", client.PersistOptions{}))},
			{400, client.CodeInvalid, errorOf(a.AttachTerminal(ctx, "box", job.ID, client.Streams{}, nil))},
			{403, client.CodeForbidden, errorOf(a.PersistTo(ctx, work, "s3://bucket/store/x.tar", client.PersistOptions{}))},
			{403, client.CodeForbidden, errorOf(a.Import(ctx, "work", "s3://bucket/store", client.TransferOptions{}))},
			{404, client.CodeNotFound, errorOf(a.Sandbox(ctx, "missing"))},
			{404, client.CodeNotFound, errorOf(a.Attach(ctx, "box", "missing", client.Streams{}))},
			{404, client.CodeNotFound, errorOf(a.Persist(ctx, client.OfWorkspace("missing"), io.Discard, client.PersistOptions{}))},
			{404, client.CodeNotFound, errorOf(a.HydrateFrom(ctx, work, "s3://bucket/missing.tar", client.HydrateOptions{}))},
			{404, client.CodeNoFile, box.Read(ctx, "missing", io.Discard, client.FileRange{})},
			{409, client.CodeExists, errorOf(a.Create(ctx, client.Spec{Name: "box"}))},
			{409, client.CodeBusy, errorOf(a.Create(ctx, client.Spec{Name: "rival", Workspace: "work"}))},
			{409, client.CodeBusy, a.RemoveWorkspace(ctx, "work")},
			{409, client.CodeWrongState, errorOf(a.Run(ctx, "paused", client.Command{Script: ":"}))},
			{409, client.CodeStdinClosed, a.WriteStdin(ctx, "box", job.ID, strings.NewReader("x"), false)},
			{409, client.CodeFileExists, box.Mkdir(ctx, "dir", client.MkdirOptions{})},
			{409, client.CodeIsDirectory, write("dir")},
			{409, client.CodeNotDirectory, write("dir/file/x")},
			{409, client.CodeNotEmpty, box.Remove(ctx, "dir")},
			{422, client.CodeNoCommand, errorOf(a.Run(ctx, "box", client.Command{Argv: []string{"missing"}}))},
			{422, client.CodeCannotRun, errorOf(a.Run(ctx, "box", client.Command{Script: ":", Dir: "/missing"}))},
			{422, client.CodeReadOnly, readOnly},
			{507, client.CodeNoSpace, write("/file")},
		} {
			c.wantError(want.err, want.status, want.code)
		}

		_, err := a.Hydrate(ctx, work, c.Tar(files{"../out": ""}), client.HydrateOptions{})
		c.wantError(err, 422, client.CodeUnsafeTar)
		bad, _ := errors.AsType[*client.Error](err)
		c.Equal(bad.Member, "../out")

		// A guest chooses only among the codes of its own protocol.
		for agentCode, want := range map[string]client.Code{
			proto.CodeTooManyJobs: client.CodeLimit, proto.CodeUnknownOp: client.CodeIncompatible, string(client.CodeUnauthorized): client.CodeFailed,
		} {
			a.daemon.Host.Refuse(string(proto.OpList), proto.Errorf(agentCode, "refused"))
			c.wantError(errorOf(a.Jobs(ctx, "box")), statuses[want], want, "refused")
		}
		a.daemon.Objects.Before(func(context.Context, testenv.Call) error { return objstore.ErrUnavailable })
		c.wantError(errorOf(a.Sandboxes(ctx)), 503, client.CodeUnavailable)
	})
}

func TestBadRequestsAreRefusedWithoutQuotingThem(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		c.want(a.call("GET /v2/anything", ""), 404, "not_found", "/openapi.json")
		c.want(a.call("GET /v1/sandboxes?colour=red", ""), 400, "invalid_argument", "colour")
		c.want(a.call("POST /v1/sandboxes", "{"), 400, "invalid_argument")
		c.want(a.call("GET /v1/sandboxes/box/jobs/any/terminal", ""), 400, "this route is a WebSocket")
		got := a.call("POST /v1/sandboxes/box/exec", `{"script": ":", "env": "hunter2"}`)
		c.want(got, 400, "invalid_argument", "body.env")
		c.Equal(strings.Contains(got.body, "hunter2"), false)
	})
}

// stalledBody sends one byte, and then nothing until the test ends.
func stalledBody(c *cluster) io.Reader {
	rest, never := io.Pipe()
	c.Cleanup(func() { _ = never.Close() })
	return io.MultiReader(strings.NewReader("{"), rest)
}

func TestBodiesAreBoundedInSizeAndTime(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		for _, request := range []string{"POST /v1/sandboxes/box/exec", "POST /a2a/v1/run_shell", "POST /api/v1/rpc"} {
			c.want(a.call(request, strings.Repeat(" ", maxBody+1)), 413, "1 MiB")
			c.want(must(a.send(ctx, request, stalledBody(c))), 408, "must arrive within")
		}
		began := time.Now()
		c.want(must(a.send(ctx, "PUT /v1/sandboxes/box/files?path=file", stalledBody(c))), 400, "cut short")
		c.Equal(time.Since(began) >= stallLimit, true)
		c.Equal(a.sh("ls"), "")
	})
}

func TestAStreamThatFailsHalfwaySaysSo(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		terminal := must(a.Detach(ctx, "box", client.Command{Script: "cat", Terminal: &client.TerminalSize{}}))
		sleep := client.Command{Script: "sleep 100"}
		waits := []func() error{
			async(func() error { return errorOf(a.Exec(ctx, "box", sleep, client.Streams{})) }),
			async(func() error { return errorOf(a.AttachTerminal(ctx, "box", terminal.ID, client.Streams{}, nil)) }),
		}
		run := async(func() error { return errorOf(a.Run(ctx, "box", sleep)) })
		c.Pass(90 * time.Second) // through several pings
		must(a.Pause(ctx, "box"))
		for _, wait := range waits {
			c.wantError(wait(), 409, client.CodeWrongState, "is paused")
		}
		c.wantError(run(), 409, client.CodeWrongState, "job ", "is paused")

		must(a.Resume(ctx, "box"))
		must(a.Files("box", "").Write(ctx, "/large", strings.NewReader(strings.Repeat("x", 3*proto.PipeChunk*proto.PipeWindow/2)), client.WriteFileOptions{}))
		for name, download := range map[string]func() error{
			"injected":       func() error { return a.Files("box", "").Read(ctx, "/large", io.Discard, client.FileRange{}) },
			"unexpected EOF": func() error { return errorOf(a.send(ctx, "GET /v1/sandboxes/box/files?path=/large", nil)) },
		} {
			began := time.Now()
			a.daemon.Host.SetHook(func(op string, _ *fakevm.Machine) error {
				if op != string(proto.OpPipeRead) {
					return nil
				}
				// The first window of chunks arrives after a second, and the next fails.
				time.Sleep(time.Second)
				if time.Since(began) > time.Second {
					return fleet.ErrInjected
				}
				return nil
			})
			c.Contains(download().Error(), name)
		}
	})
}

func TestATerminalTakesControlMessages(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		converse := func(messages ...string) (heard string) {
			job := must(a.Detach(ctx, "box", client.Command{Script: "read key; size; cat", Terminal: &client.TerminalSize{}}))
			conn, _, err := websocket.Dial(ctx, a.url+"/v1/sandboxes/box/jobs/"+job.ID+"/terminal", &websocket.DialOptions{HTTPClient: c.http}) //nolint:bodyclose // Dial does
			c.Check(err)
			for _, message := range messages {
				kind := websocket.MessageBinary
				if message[0] == '{' {
					kind = websocket.MessageText
				}
				c.Check(conn.Write(ctx, kind, []byte(message)))
				c.Pass(0)
			}
			for {
				_, data, err := conn.Read(ctx)
				if err != nil {
					c.Equal(websocket.CloseStatus(err), websocket.StatusNormalClosure)
					return heard
				}
				heard += string(data)
			}
		}
		c.Contains(converse(`{"resize": {"rows": 3, "cols": 4}}`, "\n", `{"signal": 2}`), "3 4\r\n", `"exit_code":130`)
		c.Contains(converse(`{"signal": 99}`), `"error"`, "send keys as binary messages")
	})
}
