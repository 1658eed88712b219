package e2b_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"wsfs/client"
)

const process = "/process.Process/"

// bash returns the request that the SDKs make for a script. fields are more of its members.
func bash(script, fields string) io.Reader {
	return strings.NewReader(framed(fmt.Sprintf(`{"process": {"cmd": "/bin/bash", "args": ["-l", "-c", %q], "envs": {"A": "b"}} %s}`, script, fields)))
}

// started reads the first event, and returns the member of a request that names its process.
func (s stream) started() string {
	var first struct {
		Event struct{ Start struct{ PID int } }
	}
	if text := s.next(); json.Unmarshal([]byte(text), &first) != nil || first.Event.Start.PID == 0 {
		panic("the stream begins with " + text)
	}
	return fmt.Sprintf(`"process": {"pid": %d}`, first.Event.Start.PID)
}

// events returns the rest of a process's stream, with its output as STREAM:TEXT.
func (s stream) events() string {
	var all strings.Builder
	for text := s.next(); text != ""; text = s.next() {
		var message struct {
			Event struct{ Data map[string][]byte }
		}
		_ = json.Unmarshal([]byte(text), &message) // the last is not JSON
		for name, data := range message.Event.Data {
			text = name + ":" + string(data)
		}
		all.WriteString(text)
	}
	return all.String()
}

func (b *box) run(request io.Reader, header ...string) string {
	s := b.stream(process+"Start", request, header...)
	s.started()
	return s.events()
}

func (b *box) join(named string, header ...string) stream {
	return b.stream(process+"Connect", strings.NewReader(framed("{"+named+"}")), header...)
}

func input(kind, text string) string {
	return fmt.Sprintf(`"input": {%q: %q}`, kind, base64.StdEncoding.EncodeToString([]byte(text)))
}

func asUser(name string) []string {
	return []string{"Authorization", "Basic " + base64.StdEncoding.EncodeToString([]byte(name+":"))}
}

func TestACommandHasItsOutputStatusUserAndDirectory(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		c.Equal(b.run(bash("echo $A; sleep 1; warn no; exit 137", "")),
			"stdout:b\nstderr:no\n"+`{"event":{"end":{"error":"exit status 137","exitCode":137,"exited":true,"status":"exit status 137"}}}end {}`)
		c.Contains(b.run(bash("mkdir sub; id; pwd", "")), "1000:1000\n", "/home/user\n", `{"exitCode":0,"exited":true,`)
		c.Contains(b.run(bash("id; pwd", ""), asUser("root")...), "0:0\n", "/root\n")
		for dir, want := range map[string]string{"sub": "/home/user/sub", "~/sub": "/home/user/sub", "/tmp": "/tmp"} {
			c.Contains(b.run(strings.NewReader(framed(`{"process": {"cmd": "pwd", "cwd": "`+dir+`"}}`))), "stdout:"+want+"\n")
		}

		c.Contains(b.stream(process+"Start", bash("id", ""), asUser("stranger")...).next(), `"unauthenticated"`, "stranger")
		c.Contains(b.stream(process+"Start", bash("id", ""), "Connect-Timeout-Ms", "soon").next(), `"invalid_argument"`, "Connect-Timeout-Ms")
		for _, request := range []string{"", framed("{}"), framed(`{"process": {"cmd": "nothing"}}`), framed(`{"process": {"cmd": "id", "cwd": "no"}}`)} {
			c.Contains(b.stream(process+"Start", strings.NewReader(request)).next(), `"invalid_argument"`)
		}
	})
}

func TestOnlyTheProgramOfACommandIsAudited(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b := c.start("a").create("")
		b.run(bash(" echo secret", ""))
		b.run(bash("KEY=secret id", ""))
		b.run(strings.NewReader(framed(`{"process": {"cmd": "sh", "args": ["script", "-c", "secret"]}}`)))
		var programs []string
		for _, e := range b.node.Audited("e2b-exec") {
			programs = append(programs, e.Target)
			c.Equal([]any{e.Sandbox, len(e.Job)}, []any{b.ID, 8})
		}
		c.Equal(programs, []string{"echo", "KEY", "sh"})
	})
}

func TestATimeOutKillsAndADisconnectDoesNot(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		c.Contains(b.run(bash("sleep 10", ""), "Connect-Timeout-Ms", "2000"), `end {"error":{"code":"deadline_exceeded"`)

		s := b.stream(process+"Start", bash("sleep 100", ""), "Connect-Timeout-Ms", "60000")
		named := s.started()
		c.Check(s.Close())
		c.Contains(b.join(named, "Connect-Timeout-Ms", "30000").events(), `"start"`, `"deadline_exceeded"`)
		c.Contains(b.join(named).events(), `"exitCode":-1,"exited":false,"status":"signal: killed"`, "end {}")
		c.Contains(b.join(named).next(), `"not_found"`)
		b.call("POST "+process+"List", "{}").want(http.StatusOK, `{"processes":[]}`)
	})
}

func TestSilenceIsFilledWithKeepAlives(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		const ping = `{"event":{"keepalive":{}}}`
		got := b.run(bash("sleep 40; echo one; sleep 120; echo two", ""), "Keepalive-Ping-Interval", "50")
		c.Contains(got, "stdout:one\n"+ping+ping+"stdout:two\n")
		c.Equal(strings.Count(got, ping), 2)
	})
}

func TestAProcessIsFoundAgainAfterAPauseOnAnotherHost(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b := c.start("a").create("")
		s := b.stream(process+"Start", bash("echo before; cat", `, "tag": "mine"`))
		named := s.started()
		s.next()
		must(b.node.rest.Pause(ctx, b.ID))
		c.Contains(s.events(), `"unavailable"`)
		must(c.start("b").rest.Resume(ctx, b.ID))

		b.call("POST "+process+"List", "{}").want(http.StatusOK, `"tag":"mine","config":{"cmd":"/bin/bash","args":["-l","-c","echo before; cat"],"envs":{"A":"b"}}`)
		s = b.join(`"process": {"tag": "mine"}`)
		c.Equal(s.started(), named)
		b.call("POST "+process+"SendInput", "{"+named+","+input("stdin", "after\n")+"}").want(http.StatusOK)
		b.call("POST "+process+"CloseStdin", "{"+named+"}").want(http.StatusOK)
		c.Equal(s.events(), "stdout:after\n"+`{"event":{"end":{"exitCode":0,"exited":true,"status":"exit status 0"}}}end {}`)
	})
}

func TestNoReaderLosesOutputAndNoneThatHasGoneHoldsItUp(t *testing.T) {
	inCluster(t, func(c *cluster) {
		const size = 3 << 19
		b := c.start("a").create("")
		first := b.stream(process+"Start", bash(fmt.Sprint("read go; flood ", size), ""))
		named := first.started()
		slow, gone := b.join(named), b.join(named)
		slow.started()
		gone.started()
		b.call("POST "+process+"SendInput", "{"+named+","+input("stdin", "\n")+"}").want(http.StatusOK)
		fast := make(chan string)
		go func() { fast <- first.events() }()
		c.Pass(time.Minute)
		c.Check(gone.Close())
		for _, got := range []string{slow.events(), <-fast} {
			output, _, _ := strings.Cut(got, "{")
			c.Equal(strings.Count(output, "x"), size)
		}
	})
}

func TestInputSignalsAndTerminals(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		call := func(method, members string) answer { return b.call("POST "+process+method, "{"+members+"}") }
		s := b.stream(process+"Start", bash("read line; echo $line; size; sleep 100", `, "pty": {"size": {"cols": 80, "rows": 24}}`))
		named := s.started()
		call("Update", named+`, "pty": {"size": {"cols": 100, "rows": 30}}`).want(http.StatusOK)
		call("SendInput", named+","+input("stdin", "x")).want(http.StatusBadRequest, "pty")
		call("CloseStdin", named).want(http.StatusBadRequest, "Ctrl-D")
		typed := framed(`{"start": {`+named+`}}`, `{"data": {`+input("pty", "he")+`}}`, `{"keepalive": {}}`, `{"data": {`+input("pty", "llo\n")+`}}`)
		c.Equal(b.stream(process+"StreamInput", strings.NewReader(typed)).events(), "{}end {}")
		c.Pass(time.Second)
		call("SendSignal", named+`, "signal": "SIGNAL_SIGHUP"`).want(http.StatusBadRequest, "SIGNAL_SIGKILL")
		call("SendSignal", named+`, "signal": "SIGNAL_SIGTERM"`).want(http.StatusOK)
		c.Contains(s.events(), "pty:hello\r\n", "30 100\r\n", "signal: terminated")

		named = b.stream(process+"Start", bash("trap; sleep 100", `, "stdin": false`)).started()
		call("SendInput", named+","+input("stdin", "x")).want(http.StatusBadRequest, "closed")
		call("SendSignal", named+`, "signal": "SIGNAL_SIGKILL"`).want(http.StatusOK)
		call("SendSignal", named+`, "signal": 9`).want(http.StatusNotFound)
		call("SendSignal", `"signal": 9`).want(http.StatusBadRequest, "pid")

		// The refusal does not wait for the end of the input.
		body, send := io.Pipe()
		defer send.Close()
		go func() { _, _ = io.WriteString(send, framed(`{"start": {`+named+`}}`)) }()
		c.Contains(b.stream(process+"StreamInput", body).next(), `"not_found"`)
	})
}

func TestOtherJobsAreListedUnlessTheyAreServices(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b := c.start("a").create("")
		must(b.node.rest.Detach(ctx, b.ID, client.Command{Argv: []string{"sleep", "99"}, Service: true}))
		job := must(b.node.rest.Detach(ctx, b.ID, client.Command{Argv: []string{"sleep", "100"}}))
		b.call("POST "+process+"List", "{}").want(http.StatusOK, fmt.Sprintf(`[{"pid":%d,"config":{"cmd":"sleep 100"}}]`, job.PID))
	})
}

func TestATagNamesTheNewestProcessThatRuns(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b := c.start("a").create("")
		const tagged = `"process": {"tag": "mine"}`
		start := func() string { return b.stream(process+"Start", bash("sleep 100", `, "tag": "mine"`)).started() }
		older, newer := start(), start()
		for _, want := range []string{newer, older} {
			c.Equal(b.join(tagged).started(), want)
			b.call("POST "+process+"SendSignal", "{"+tagged+`, "signal": 9}`).want(http.StatusOK)
		}
		c.Contains(b.join(tagged).next(), `"not_found"`)
	})
}
