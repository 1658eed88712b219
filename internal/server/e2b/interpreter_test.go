package e2b_test

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"
)

// The language of these interpreters is that of package fakevm. Package repl tests the real ones.

func cellIn(context, code string) string {
	return string(must(json.Marshal(map[string]any{"code": code, "context_id": context, "language": nil, "env_vars": nil})))
}

func (b *box) runCell(context, code string) answer {
	return b.call("POST /execute", cellIn(context, code))
}

// startCell returns the reply to a cell that has printed its first line.
func (b *box) startCell(context, code string) io.ReadCloser {
	reply := b.node.open("POST /execute", strings.NewReader(cellIn(context, "echo begun; "+code)), b.headers(nil)...)
	b.node.cluster.Contains(must(bufio.NewReader(reply.Body).ReadString('\n')), `"begun\n"`)
	return reply.Body
}

// callContexts sends only the token that the SDKs do.
func (b *box) callContexts(request, body string) answer {
	return b.node.send(request, body, "E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", "49999", "E2B-Traffic-Access-Token", b.TrafficToken)
}

func (b *box) newContext(body string) string {
	var created struct{ ID string }
	b.callContexts("POST /contexts", body).want(http.StatusOK).into(&created)
	return created.ID
}

func TestACellsEvents(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		b.runCell("", `event {"count":3}; event {"error":{"name":"E","value":"v"}}; pwd; id; sleep 30; warn no; sleep 1; `+
			`event {"result":{"last":true,"forms":{"text/plain":"'a'","image/png":"AA==","a/b":[1]}}}`).want(http.StatusOK,
			`{"execution_count":3,"type":"number_of_executions"}`+"\n", `/home/user\n`, `0:0\n`, `"type":"stdout"}`, `{"type":"keepalive"}`,
			`"text":"no\n"`, `"type":"stderr"}`, `{"extra":{"a/b":[1]},"is_main_result":true,"png":"AA==","text":"a","type":"result"}`,
			`{"name":"E","traceback":"","type":"error","value":"v"}`+"\n"+`{"type":"end_of_execution"}`+"\n")

		// More than the guest's buffer holds.
		c.Equal(strings.Count(b.runCell("", "flood 3000000").body, "x")/100, 30000)
		b.runCell("", `echo {"type":"result"}`).want(http.StatusOK, `{"text":"{\"type\":\"result\"}\n"`)
	})
}

func TestContextsKeepTheirOwnStateThroughAPauseAndAnotherDaemon(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b := c.start("a").create(`"autoResume": {"enabled": true}`)
		b.sh("mkdir a+b")
		id := b.newContext(`{"language": "TS", "cwd": "a+b"}`)
		b.runCell(id, "set x own")
		b.runCell("", "set x default")
		must(b.node.Pause(ctx, b.ID))

		b = b.via(c.start("b"))
		b.callContexts("GET /contexts", "").want(http.StatusOK, `[{"id":"default-python","language":"python","cwd":"/home/user"},`,
			`"javascript"`, `{"id":"`+id+`","language":"typescript","cwd":"/home/user/a+b"}]`)
		b.runCell(id, "echo $x; pwd").want(http.StatusOK, `own\n`, `/home/user/a+b\n`)
		b.call("POST /execute", `{"code": "echo $x", "language": "python"}`).want(http.StatusOK, `default\n`)
		b.call("POST /execute", `{"code": "echo [$x]", "language": "js"}`).want(http.StatusOK, `[]\n`)
	})
}

func TestRestartAndRemovalDoNotWaitForACell(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		id := b.newContext("{}")
		cell := b.startCell(id, "set x 1; sleep 9999")
		b.callContexts("POST /contexts/"+id+"/restart", "").want(http.StatusOK)
		c.Contains(string(must(io.ReadAll(cell))), "InterpreterEnded")
		b.runCell(id, "echo [$x]").want(http.StatusOK, `{"text":"[]\n"`)

		cell = b.startCell(id, "sleep 9999")
		b.callContexts("DELETE /contexts/"+id, "").want(http.StatusOK)
		c.Contains(string(must(io.ReadAll(cell))), "InterpreterEnded")
		c.Equal(strings.Contains(b.callContexts("GET /contexts", "").body, id), false)
		b.runCell(id, "").want(http.StatusNotFound, "there is no context")
		b.callContexts("DELETE /contexts/"+id, "").want(http.StatusNotFound)
		b.callContexts("POST /contexts/"+id+"/restart", "").want(http.StatusNotFound)
	})
}

func TestHangingUpInterruptsACellAndADeadInterpreterIsReplaced(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		id, start := b.newContext(""), time.Now()
		c.Check(b.startCell(id, "set x 1; sleep 9999; set x 2").Close())
		b.runCell(id, "echo $x").want(http.StatusOK, `{"text":"1\n"`)
		c.Equal(time.Since(start) < time.Second, true)

		b.runCell(id, "oom").want(http.StatusOK, `"name":"InterpreterEnded"`, "ran out of memory")
		b.runCell(id, "echo [$x]").want(http.StatusOK, "has lost its state", "status 137", `[]\n`)
		c.Equal(strings.Contains(b.runCell(id, "").body, "lost"), false)
	})
}

func TestACellsStreamBreaksWhenItsSandboxIsKilled(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		printed := b.startCell("", "sleep 9999")
		time.AfterFunc(time.Second, func() { b.control("DELETE /sandboxes/ID", "") })
		silent := b.node.open("POST /execute", strings.NewReader(`{"code": "sleep 9999", "language": "js"}`), b.headers(nil)...)
		for _, cell := range []io.Reader{printed, silent.Body} {
			_, err := io.ReadAll(cell)
			c.Equal(err, io.ErrUnexpectedEOF)
		}
		c.Pass(time.Second)
	})
}

func TestWhatTheInterpreterRefuses(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b := c.start("a").create("")
		b.callContexts("POST /execute", cellIn("", "pwd")).want(http.StatusUnauthorized)
		b.call("POST /execute", `{"language": "cobol"}`).want(http.StatusBadRequest, "cobol", "python, javascript")
		b.call("POST /execute", `{"language": "r", "context_id": "a"}`).want(http.StatusBadRequest, "not both")
		b.call("POST /execute", `{"env_vars": {"A=B": ""}}`).want(http.StatusBadRequest, "A=B")
		b.callContexts("POST /contexts", `{"cwd": "`+strings.Repeat("d", 200)+`"}`).want(http.StatusBadRequest, "at most 190 bytes")
		c.Contains(b.call("POST /execute", `{"language": "java"}`).body, "java ended", "does the image have it?")
		c.Contains(b.callContexts("POST /contexts", `{"language": "r"}`).body, "R ended", "does the image have it?")
		c.Equal(strings.Contains(b.callContexts("GET /contexts", "").body, `"r"`), false)
	})
}
