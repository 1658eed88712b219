package api

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"wsfs/client"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/model"
)

func (n *node) ssh(user string) *ssh.Client {
	config := &ssh.ClientConfig{User: user, HostKeyCallback: ssh.InsecureIgnoreHostKey()}
	conn, channels, requests, err := ssh.NewClientConn(must(n.ConnectSSH(ctx, "box")), "box", config)
	n.cluster.Check(err)
	n.cluster.Cleanup(func() { _ = conn.Close() })
	return ssh.NewClient(conn, channels, requests)
}

// sshStatus returns the exit status that a session's error stands for.
func sshStatus(err error) int {
	if exit, ok := errors.AsType[*ssh.ExitError](err); ok {
		return exit.ExitStatus()
	}
	return must(0, err)
}

// sshRun returns stdout, stderr and the status, separated by bars.
func sshRun(session *ssh.Session, script string) string {
	var stdout, stderr bytes.Buffer
	session.Stdout, session.Stderr = &stdout, &stderr
	status := sshStatus(session.Run(script))
	return fmt.Sprintf("%s|%s|%d", &stdout, &stderr, status)
}

// fetch asks a fake guest's httpd for a page.
func fetch(conn net.Conn) string {
	defer conn.Close()
	must(io.WriteString(conn, "GET /page HTTP/1.0\r\n\r\n"))
	return strings.TrimPrefix(string(must(io.ReadAll(conn))), "HTTP/1.0 200 OK\r\n\r\n")
}

func (n *node) lastJob() client.Job {
	jobs := must(n.Jobs(ctx, "box"))
	return jobs[len(jobs)-1]
}

func useTunnels(c *cluster, n *node) {
	server := must(n.Detach(ctx, "box", client.Command{Script: "httpd 80"}))
	c.Equal(fetch(must(n.Connect(ctx, "box", 80))), "box GET /page")
	conn := n.ssh(client.SSHDefaultUser)
	c.Equal(fetch(must(conn.Dial("tcp", "localhost:80"))), "box GET /page")
	c.Equal(sshRun(must(conn.NewSession()), "echo hello"), "hello\n||0")
	c.Check(n.Signal(ctx, "box", server.ID, 9))
	must(n.Wait(ctx, "box", server.ID))
}

func TestSSHSessionsAreJobs(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		must(a.Create(ctx, client.Spec{Name: "box", User: "7:8", Env: map[string]string{"A": "sandbox"}, Labels: labels}))
		conn := a.ssh(client.SSHDefaultUser)
		session := must(conn.NewSession())
		c.Check(session.Setenv("B", "session"))
		c.Equal([]bool{session.Setenv("C=", "") != nil, session.Setenv("C", strings.Repeat("x", 70_000)) != nil}, []bool{true, true})
		c.Equal(sshRun(session, "echo $A $B hunter2; id; warn oh; sleep 1000; exit 3"), "sandbox session hunter2\n7:8\n|oh\n|3")
		entry := a.wantAudited("ssh-exec", "ok", labels)
		c.Equal([]string{entry.Target, entry.Job, entry.Actor, entry.Sandbox}, []string{"echo", a.lastJob().ID, "anonymous", "box"})
		c.Equal(sshRun(must(a.ssh("1:2").NewSession()), "id"), "1:2\n||0")
		c.Contains(sshRun(must(a.ssh("stranger").NewSession()), "id"), "|snapd: ", "stranger", "|255")
		a.wantAudited("ssh-exec", "failed invalid_argument", labels)
		c.Contains(sshRun(must(conn.NewSession()), "echo \xff"), "must be UTF-8")

		// More than any buffer holds, beside a session that nobody reads.
		stalled := must(conn.NewSession())
		flood := must(stalled.StdoutPipe())
		c.Check(stalled.Start("flood 5000000"))
		c.Pass(time.Hour)
		c.Equal(a.lastJob().Done, false)
		session = must(conn.NewSession())
		input := strings.Repeat("0123456789", 400_000)
		session.Stdin = strings.NewReader(input)
		c.Equal(sshRun(session, "cat") == input+"||0", true)
		c.Equal(must(io.Copy(io.Discard, flood)), int64(5_000_000))

		session = must(conn.NewSession())
		c.Check(session.RequestPty("vt220", 5, 6, nil))
		keys, screen := must(session.StdinPipe()), must(session.StdoutPipe())
		c.Check(session.Start("size; read key; size; echo $TERM; sleep 1000"))
		c.Pass(0)
		c.Check(session.WindowChange(7, 8))
		c.Pass(0)
		must(io.WriteString(keys, "\n"))
		c.Pass(time.Second)
		c.Check(session.Signal(ssh.SIGTERM))
		c.Equal([]any{string(must(io.ReadAll(screen))), sshStatus(session.Wait())}, []any{"5 6\r\n7 8\r\nvt220\r\n", 143})

		// A fake guest lacks SFTP, as the released agent does.
		session = must(conn.NewSession())
		complaint := must(session.StderrPipe())
		c.Check(session.RequestSubsystem("sftp"))
		c.Contains(string(must(io.ReadAll(complaint))), "stop and start the sandbox")

		c.Check(must(conn.NewSession()).Start("sleep 1000"))
		c.Pass(0)
		c.Check(conn.Close())
		c.Pass(time.Second)
		c.Equal(a.lastJob().ExitCode, 129)
	})
}

func TestSessionsLeaveNoOutputAndPushOutNoJob(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		a.sh("echo kept")
		conn := a.ssh("")
		download := func(then string) *ssh.Session {
			session := must(conn.NewSession())
			stdout := must(session.StdoutPipe())
			session.Stdin = strings.NewReader("private")
			c.Check(session.Start("cat; " + then))
			must(io.ReadFull(stdout, make([]byte, len("private"))))
			return session
		}
		for range proto.MaxJobs {
			c.Check(download(":").Wait())
		}
		download("sleep 1000")
		for _, state := range []string{"running", "paused"} {
			if state == "paused" {
				must(a.Pause(ctx, "box"))
			}
			var log string
			c.Check(a.daemon.Jobs("box").Logs(ctx, model.LogOptions{}, func(e model.Event) error {
				log += string(e.Data) + strings.Repeat("?", int(e.Dropped))
				return nil
			}))
			c.Equal(log, "kept\n")
			for _, job := range must(a.Jobs(ctx, "box"))[proto.MaxJobs-2:] {
				if job.Done || state == "running" {
					out := must(a.daemon.Jobs("box").ReadOutput(ctx, job.ID, [2]int64{}, 0))
					c.Equal([]any{string(out.Stdout), out.Dropped, out.End}, []any{"", int64(7), job.Done})
				}
			}
		}
	})
}

func TestAWithdrawnKeyOpensNoChannelAndItsTokensEnd(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startPreviewing("a", c.keyFor("stays", false))
		a.serveWeb()
		withdrawn, kept := a.expose(client.PortSpec{}), must(a.withKey("stays").Expose(ctx, "box", 80, client.PortSpec{}))
		conn := a.ssh("")
		c.Equal(sshRun(must(conn.NewSession()), ":"), "||0")

		config := c.Policy(withDomain + "namespaces: {default: {keys: [" + c.keyFor("stays", false) + "]}}")
		keys := must(config.Keyring("default", ""))
		a.daemon.SetPolicy(config.Namespace("default"))
		a.door.SetAccess(keys, map[string]Namespace{"default": a.door.servers()["default"].Namespace})
		c.wantStatus(http.StatusUnauthorized, withdrawn, a)
		c.wantPage(kept, a)
		c.Contains(errorOf(conn.NewSession()).Error(), "no longer valid")
		c.Equal(conn.Wait() != nil, true)
		a.wantAudited("ssh-refused", "denied unauthorized", labels)
	})
}

func TestTunnelsWakeASandboxAndKeepItAwake(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		must(a.Create(ctx, client.Spec{Name: "box"}))
		must(a.Detach(ctx, "box", client.Command{Script: "httpd 80"}))
		must(a.Pause(ctx, "box"))
		conn := a.ssh("")
		c.Equal(must(a.Sandbox(ctx, "box")).State, client.Running)
		session, cut := must(conn.NewSession()), must(a.Connect(ctx, "box", 80))
		defer cut.Close()
		ended := async(func() error { return errors.New(sshRun(session, "sleep 1000")) })
		c.Pass(0)
		must(a.Pause(ctx, "box"))
		c.Contains(ended().Error(), "is paused", "|255")
		c.Equal(errorOf(io.ReadAll(cut)) != nil, true)
		c.Equal(fetch(must(conn.Dial("tcp", "127.0.0.1:80"))), "box GET /page")

		must(a.Pause(ctx, "box"))
		c.Equal(fetch(must(b.Connect(ctx, "box", 80))), "box GET /page")
		c.Contains(errorOf(conn.Dial("tcp", "127.0.0.1:80")).Error(), "is running on host")
		c.Equal(conn.Wait() != nil, true)
		must(a.Stop(ctx, "box"))
		c.Contains(errorOf(a.ConnectSSH(ctx, "box")).Error(), "snapd start")
		c.Check(a.Remove(ctx, "box"))

		must(a.Create(ctx, client.Spec{Name: "box", Lifetime: client.Lifetime{AutoResume: "never"}}))
		must(a.Pause(ctx, "box"))
		c.Contains(errorOf(a.ConnectSSH(ctx, "box")).Error(), "snapd resume")
		c.Contains(errorOf(a.Connect(ctx, "box", 80)).Error(), "snapd resume")
		c.Check(a.Remove(ctx, "box"))

		must(a.Create(ctx, client.Spec{Name: "box", Lifetime: client.Lifetime{IdlePauseSeconds: 10}}))
		must(a.Detach(ctx, "box", client.Command{Script: "httpd 80", Service: true}))
		conn = a.ssh("")
		for _, open := range []func() io.Closer{
			func() io.Closer { return must(a.Connect(ctx, "box", 80)) },
			func() io.Closer { return must(conn.Dial("tcp", "localhost:80")) },
			func() io.Closer {
				session := must(conn.NewSession())
				c.Check(session.Start("sleep 1000"))
				return session
			},
		} {
			use := open()
			c.Pass(time.Minute)
			c.Equal(must(a.Sandbox(ctx, "box")).State, client.Running)
			c.Check(use.Close())
			c.Pass(time.Minute)
			c.Equal(must(a.Sandbox(ctx, "box")).State, client.Paused)
		}
	})
}

func TestTunnelsRefuseByName(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		must(a.Pause(ctx, "box"))
		for _, route := range []string{"ssh", "ports/80/connect"} {
			c.want(a.call("GET /v1/sandboxes/box/"+route, "", "Upgrade", "websocket", "Origin", "http://page.test"), 403, "web pages")
			c.want(a.call("GET /v1/sandboxes/box/"+route, ""), 400, "WebSocket")
		}
		c.Equal(must(a.Sandbox(ctx, "box")).State, client.Paused)
		c.Contains(errorOf(a.Connect(ctx, "box", 80)).Error(), "nothing listens on port 80")

		conn := a.ssh("")
		c.Contains(errorOf(conn.Dial("tcp", "elsewhere.test:80")).Error(), "only the sandbox's own ports")
		c.Equal(a.wantAudited("ssh-forward", "denied forbidden", labels).Target, "elsewhere.test:80")
		c.Contains(errorOf(conn.Dial("unix", "/socket")).Error(), "Unix socket is not supported")
		c.Equal(errorOf(conn.Listen("tcp", "127.0.0.1:80")) != nil, true)
		c.Contains(a.wantAudited("ssh-refused", "failed invalid_argument", labels).Reason, "remote forwarding")
		session := must(conn.NewSession())
		for _, request := range []string{"auth-agent-req@openssh.com", "x11-req", "pty-req", "exec", "subsystem", "signal"} {
			c.Equal(must(session.SendRequest(request, true, nil)), false)
		}
		c.Contains(sshRun(session, "echo on"), "on\n|", "agent forwarding (-A) is not supported", "X11 forwarding", "|0")

		must(a.Detach(ctx, "box", client.Command{Script: "httpd 80"}))
		var err error
		for err == nil {
			_, err = conn.Dial("tcp", "localhost:80")
		}
		c.Contains(err.Error(), "96 connections")
		a.sh(":")
		for err = nil; err == nil; {
			_, err = conn.NewSession()
		}
		c.Contains(err.Error(), "512 SSH channels")
	})
}
