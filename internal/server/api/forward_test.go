package api

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
)

// TestEveryRoute has a call of each kind forwarded. These tests are about what can go wrong.

func isGreeting(r *http.Request) bool { return r.URL.Path == livePath }

// beforeNextCall runs do between the next greeting that a daemon answers and the call itself.
func (n *node) beforeNextCall(do func()) {
	var once sync.Once
	n.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
		if !isGreeting(r) {
			once.Do(do)
		}
		daemon.ServeHTTP(w, r)
	})
}

func move(from, to *node) {
	must(from.daemon.Pause(ctx, "box"))
	must(to.daemon.Resume(ctx, "box"))
}

// appendCalls each add the line "once" to the file "log" in box. job runs relay.
var appendCalls = map[string]func(n *node, job string) error{
	"exec": func(n *node, _ string) error { return errorOf(n.Run(ctx, "box", appendOnce)) },
	"exec with a stream": func(n *node, _ string) error {
		return errorOf(n.Exec(ctx, "box", appendOnce, client.Streams{}))
	},
	"detach": func(n *node, _ string) error { return errorOf(n.Detach(ctx, "box", appendOnce)) },
	"stdin":  func(n *node, job string) error { return n.WriteStdin(ctx, "box", job, onceLine(), false) },
	"terminal": func(n *node, job string) error {
		return errorOf(n.AttachTerminal(ctx, "box", job, client.Streams{Stdin: onceLine()}, nil))
	},
	"file": func(n *node, _ string) error {
		return errorOf(n.Files("box", "").Write(ctx, "log", onceLine(), client.WriteFileOptions{}))
	},
	"tree": func(n *node, _ string) error {
		return errorOf(n.Files("box", "").Unpack(ctx, n.cluster.Tar(files{"log": "once\n"}), ".", ""))
	},
	"hydrate": func(n *node, _ string) error {
		return errorOf(n.Hydrate(ctx, client.OfSandbox("box"), n.cluster.Tar(files{"log": "once\n"}), client.HydrateOptions{}))
	},
	"hydrate of its workspace": func(n *node, _ string) error {
		return errorOf(n.Hydrate(ctx, client.OfWorkspace("work"), n.cluster.Tar(files{"log": "once\n"}), client.HydrateOptions{}))
	},
	"A2A": func(n *node, _ string) error {
		return n.call("POST /a2a/v1/sandboxes/box/exec", `{"script": "append log once"}`).err()
	},
	"microsandbox command": func(n *node, _ string) error {
		return n.rpc("command.run", `"sandbox": "box", "command": "append", "args": ["log", "once"]`).err()
	},
	"microsandbox code": func(n *node, _ string) error {
		return n.rpc("repl.run", `"sandbox": "box", "language": "python", "code": "append log once"`).err()
	},
}

var (
	appendOnce = client.Command{Script: "append log once"}
	relay      = client.Command{Script: "read line; append log $line", Terminal: &client.TerminalSize{}}
)

func onceLine() io.Reader { return strings.NewReader("once\n") }

func (a answer) err() error {
	if a.status != http.StatusOK {
		return fmt.Errorf("status %d: %s", a.status, a.body)
	}
	return nil
}

func TestACallFollowsItsSandboxAndRunsOnce(t *testing.T) {
	for name, trouble := range map[string]func(a, b, third *node){
		"it moves to a third daemon": func(a, _, third *node) { a.beforeNextCall(func() { move(a, third) }) },
		"it moves to the caller's":   func(a, b, _ *node) { a.beforeNextCall(func() { move(a, b) }) },
		"it moves twice": func(a, _, third *node) {
			a.beforeNextCall(func() { move(a, third) })
			third.beforeNextCall(func() { move(third, a) })
		},
		"its holder is drained": func(a, _, _ *node) { a.beforeNextCall(func() { must(a.daemon.Drain()) }) },
	} {
		t.Run(name, func(t *testing.T) {
			inCluster(t, func(c *cluster) {
				a, b, third := c.start("a"), c.start("b"), c.start("third")
				a.create()
				for kind, call := range appendCalls {
					a.sh("write log before; rm log")
					job := must(a.Detach(ctx, "box", relay))
					trouble(a, b, third)
					if err := call(b, job.ID); err != nil {
						c.Fatalf("%s: %v", kind, err)
					}
					c.Pass(0)
					c.Equal([]string{kind, b.sh("cat log")}, []string{kind, "once\n"})

					must(b.Pause(ctx, "box"))
					a.daemon.Undrain()
					must(a.Resume(ctx, "box"))
				}
			})
		})
	}
}

func TestACallWhoseReplyIsLostIsNotRepeated(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		a.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
			if isGreeting(r) || r.Header.Get(daemonHeader) == "" {
				daemon.ServeHTTP(w, r)
				return
			}
			daemon.ServeHTTP(mutedWriter{httptest.NewRecorder(), w}, r)
			panic(http.ErrAbortHandler)
		})
		for kind, call := range appendCalls {
			if kind == "terminal" { // which gets no keys before it has a reply
				continue
			}
			a.sh("write log before; rm log")
			c.Contains(fmt.Sprint(kind, call(b, must(a.Detach(ctx, "box", relay)).ID)), "broke off, and may have taken effect")
			c.Pass(0)
			c.Equal([]string{kind, a.sh("cat log")}, []string{kind, "once\n"})
		}
	})
}

// mutedWriter drops a reply, but keeps the deadlines of its connection within reach.
type mutedWriter struct {
	*httptest.ResponseRecorder
	real http.ResponseWriter
}

func (w mutedWriter) Unwrap() http.ResponseWriter { return w.real }

func TestACallThatADrainCutsOffIsNotRepeated(t *testing.T) {
	const script = "append log once; sleep 5"
	for kind, call := range map[string]func(*node) error{
		"exec": func(n *node) error { return errorOf(n.Run(ctx, "box", client.Command{Script: script})) },
		"stream": func(n *node) error {
			return errorOf(n.Exec(ctx, "box", client.Command{Script: script}, client.Streams{}))
		},
		"A2A": func(n *node) error {
			return n.call("POST /a2a/v1/sandboxes/box/exec", `{"script": "`+script+`"}`).err()
		},
		"code": func(n *node) error {
			return n.rpc("repl.run", `"sandbox": "box", "language": "python", "code": "`+script+`"`).err()
		},
	} {
		t.Run(kind, func(t *testing.T) {
			inCluster(t, func(c *cluster) {
				a, b := c.start("a"), c.start("b")
				a.create()
				// The drain begins once the guest has the script, and before the daemon's next
				// call to it. For code, that call then finds the sandbox moving.
				begins := proto.OpRead
				if kind == "code" {
					begins = proto.OpWrite
				}
				var once sync.Once
				a.daemon.Host.SetHook(func(op string, _ *fakevm.Machine) error {
					switch proto.Op(op) {
					case begins:
						once.Do(func() {
							go func() { must(a.daemon.Drain()) }()
							time.Sleep(time.Second)
						})
					case proto.OpFreeze:
						time.Sleep(2 * time.Second)
					}
					return nil
				})
				if call(b) == nil {
					c.Error("the call succeeded")
				}
				c.Equal(b.sh("sleep 20; cat log"), "once\n")
			})
		})
	}
}

// slowSocket is the reply to a WebSocket's peer, which takes long to accept the word "slow".
type slowSocket struct{ http.ResponseWriter }

func (w slowSocket) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		buffers.Writer.Reset(slowWriter{conn})
	}
	return conn, buffers, err
}

type slowWriter struct{ io.Writer }

func (w slowWriter) Write(b []byte) (int, error) {
	if bytes.Contains(b, []byte("slow")) {
		time.Sleep(10 * time.Second)
	}
	return w.Writer.Write(b)
}

func TestAnOpenTerminalIsNotForwardedWhenAKeyFindsItsSandboxGone(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		job := must(a.Detach(ctx, "box", client.Command{Script: "echo $WORD; cat", Env: map[string]string{"WORD": "slow"}, Terminal: &client.TerminalSize{}}))
		a.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) { daemon.ServeHTTP(slowSocket{w}, r) })
		keys, typist := io.Pipe()
		defer typist.Close()
		attached := async(func() error { return errorOf(b.AttachTerminal(ctx, "box", job.ID, client.Streams{Stdin: keys}, nil)) })
		c.Pass(time.Second)
		must(a.daemon.Drain())
		must(io.WriteString(typist, "key"))
		c.wantError(attached(), 503, client.CodeUnavailable, "drained")
	})
}

func TestOnlyTheHolderAuditsAForwardedCall(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b, third := c.start("a"), c.start("b"), c.start("third")
		a.create()
		a.beforeNextCall(func() { move(a, third) })
		b.sh(":")
		c.wantError(errorOf(b.Run(ctx, "box", client.Command{Argv: []string{"missing"}})), 422, client.CodeNoCommand)
		c.Equal([]int{len(a.daemon.Audited("exec")), len(b.daemon.Audited("exec")), len(third.daemon.Audited("exec"))}, []int{0, 0, 2})
		c.Contains(third.wantAudited("exec", "failed command_not_found", labels).Remote, " via ")
		c.Equal(b.door.peers.forwarded.Load(), int64(2))
	})
}

func TestAForwardedStreamIsNotBufferedOrTimed(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		input, typist := io.Pipe()
		screen, output := io.Pipe()
		exec := async(func() error {
			return errorOf(b.Exec(ctx, "box", client.Command{Script: "cat", TimeoutSeconds: -1}, client.Streams{Stdin: input, Stdout: output}))
		})
		for _, key := range []string{"a", "b"} {
			must(io.WriteString(typist, key))
			c.Equal(string(must(io.ReadAll(io.LimitReader(screen, 1)))), key)
			c.Pass(stallLimit + time.Second)
		}
		c.Check(typist.Close())
		c.Check(exec())

		// An upload that stalls ends, and so does the holder's part of a call whose caller has gone.
		if got := must(b.send(ctx, "PUT /v1/sandboxes/box/files?path=file", stalledBody(c))); got.status < 400 {
			c.Fatalf("a stalled upload got %+v", got)
		}
		brief, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, err := b.Run(brief, "box", client.Command{Script: "cat; write released 1", Stdin: true})
		c.Equal(errors.Is(err, context.DeadlineExceeded), true)
		c.Pass(time.Second)
		c.Equal(a.sh("ls"), "released\n")
	})
}

func TestRacingResumesGiveOneVMAndOneAnswer(t *testing.T) {
	inCluster(t, func(c *cluster) {
		nodes := []*node{c.start("a"), c.start("b"), c.start("third")}
		nodes[0].create()
		for _, n := range nodes {
			// All have read the record before any writes it.
			n.daemon.Objects.Before(func(_ context.Context, call testenv.Call) error {
				if bytes.Contains(call.Data, []byte(`"state":"resuming"`)) {
					time.Sleep(time.Millisecond)
				}
				return nil
			})
		}
		for _, resume := range []func(*node) (client.Sandbox, error){
			func(n *node) (client.Sandbox, error) { return n.Resume(ctx, "box") },
			func(n *node) (client.Sandbox, error) { return n.ResumeCold(ctx, "box") },
			func(n *node) (client.Sandbox, error) { // its commands resume a sandbox
				if err := appendCalls["A2A"](n, ""); err != nil {
					return client.Sandbox{}, err
				}
				return n.Sandbox(ctx, "box")
			},
		} {
			must(nodes[1].Pause(ctx, "box"))
			answers := make([]client.Sandbox, len(nodes))
			var waits []func() error
			for i, n := range nodes {
				waits = append(waits, async(func() (err error) {
					answers[i], err = resume(n)
					return err
				}))
			}
			for _, wait := range waits {
				c.Check(wait())
			}
			for i, n := range nodes {
				c.Equal([]any{answers[i].State, answers[i].Host}, []any{client.Running, answers[0].Host})
				c.Equal(len(n.daemon.Host.Machines()) == 1, n.daemon.Host.Name == answers[0].Host)
			}
		}
		c.Equal(nodes[0].sh("cat log"), "once\nonce\nonce\n")
	})
}

func TestADrainedDaemonForwardsButBringsNothingUp(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		must(a.Drain(ctx))
		c.wantError(errorOf(a.Run(ctx, "box", appendOnce)), 503, client.CodeUnavailable, "drained")
		c.Equal(must(b.Resume(ctx, "box")).Host, "b")
		c.Equal(a.sh("ls; echo forwarded"), "forwarded\n")
		must(a.Stop(ctx, "box"))
		c.wantError(errorOf(a.Start(ctx, "box")), 503, client.CodeUnavailable, "drained")

		// A holder that is drained and then shuts down hands a call back.
		must(b.Start(ctx, "box"))
		c.Check(a.Undrain(ctx))
		b.beforeNextCall(func() {
			must(b.daemon.Drain())
			must(0, b.daemon.ShutDown(ctx))
		})
		c.Equal(must(a.Resume(ctx, "box")).Host, "a")
	})
}

func TestADrainedHolderThatKeepsItsSandboxAnswersForIt(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		a.daemon.Host.Refuse(fakevm.Save, fleet.ErrInjected)
		c.wantError(errorOf(a.Drain(ctx)), 500, client.CodeFailed)
		c.Equal(b.sh("echo served"), "served\n")
		c.wantError(errorOf(b.ForkSandbox(ctx, "box", client.ForkSpec{Name: "copy"})), 503, client.CodeUnavailable, "drained")
	})
}

func TestAHolderThatCannotBeReached(t *testing.T) {
	for cause, cutOff := range map[string]func(*node){
		"connection refused": func(a *node) { must(0, a.server.Close()) },
		"no answer within": func(a *node) {
			a.intercept(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) { <-r.Context().Done() })
		},
		"something else now answers": func(a *node) {
			a.intercept(func(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
				if !isGreeting(r) || r.Header.Get("Authorization") != "" {
					a.cluster.Errorf("a stranger was sent %s %v", r.URL, r.Header)
				}
			})
		},
	} {
		t.Run(cause, func(t *testing.T) {
			inCluster(t, func(c *cluster) {
				a, b := c.start("a"), c.start("b")
				b.Client = b.withKey("secret")
				a.create()
				must(a.Files("box", "").Write(ctx, "file", onceLine(), client.WriteFileOptions{}))
				must(a.Snapshot(ctx, "work", "v1", nil))
				cutOff(a)
				c.wantError(errorOf(b.Run(ctx, "box", appendOnce)), 503, client.CodeUnavailable, `on host "a"`, cause, "its lease ends at")
				b.wantAudited("exec", "failed unavailable", labels)

				// The store answers what it can.
				c.Equal(must(b.Sandbox(ctx, "box")).Host, "a")
				c.Equal(len(must(b.Ports(ctx, "box"))), 0)
				c.Equal(b.persisted(client.OfWorkspace("work@v1")), files{"file": "once\n"})
				// A copy of the live workspace could miss what only the holder has.
				c.wantError(errorOf(b.Persist(ctx, client.OfWorkspace("work"), io.Discard, client.PersistOptions{})), 503, client.CodeUnavailable, cause)
				c.wantError(b.Fork(ctx, "work", "copy"), 503, client.CodeUnavailable, cause)
				c.want(b.rpc("metrics.get", `"sandbox": "box"`), 200, `"running":true`, `"cpu_usage":null`)

				a.daemon.LosePower()
				c.wantError(errorOf(b.Start(ctx, "box")), 503, client.CodeUnavailable)
				c.Pass(volume.DefaultLease)
				c.Equal(must(b.Sandbox(ctx, "box")).State, client.Lost)
				c.Equal(must(b.Start(ctx, "box")).Host, "b")
				c.Equal(b.sh("ls"), "file\n")
			})
		})
	}
}

func TestAHolderThatLetsGoAndLeavesIsNoFailure(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		a.intercept(func(http.ResponseWriter, *http.Request, http.Handler) {
			must(0, a.daemon.ShutDown(ctx))
			panic(http.ErrAbortHandler)
		})
		c.Equal(must(b.Resume(ctx, "box")).Host, "b")
	})
}

func TestAHolderWithNoAddressIsNamed(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.startWith("a", "version: 1", "default", func(d *fleet.Daemon) { d.Options.URL = "" }), c.start("b")
		a.create()
		c.wantError(errorOf(b.Run(ctx, "box", appendOnce)), 409, client.CodeBusy, `on host "a"`, "advertises no address", "--advertise")
	})
}

func TestACallDoesNotFollowForEver(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b, third := c.start("a"), c.start("b"), c.start("third")
		a.create()
		var moves atomic.Int32
		for from, to := range map[*node]*node{a: third, third: a} {
			from.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
				if !isGreeting(r) && moves.Add(1) <= maxMoves {
					move(from, to)
				}
				daemon.ServeHTTP(w, r)
			})
		}
		c.wantError(errorOf(b.Run(ctx, "box", appendOnce)), 409, client.CodeBusy, "changing hands")
		c.Equal(b.sh("ls"), "")
	})
}

func TestAWorkspacesCallsGoToTheDaemonOfItsSandbox(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		// Only its holder can get at what a bridge has not persisted.
		must(a.Create(ctx, client.Spec{Name: "box", Workspace: "work", WorkspaceMode: "bridge"}))
		a.sh("write file 1")
		must(b.Snapshot(ctx, "work", "s", nil))
		a.sh("write file 2")
		c.Equal(b.persisted(client.OfWorkspace("work")), files{"file": "2\n"})
		must(b.Restore(ctx, "work", "s"))
		c.Equal(a.sh("cat file"), "1\n")
		c.Check(b.RemoveWorkspace(ctx, "work@s"))
		c.Equal(len(b.daemon.Audited("")), 0)

		must(a.Stop(ctx, "box"))
		must(b.Snapshot(ctx, "work", "here", nil))
		c.Equal(b.wantAudited("take-snapshot", "ok", nil).Workspace, "work")
	})
}

func TestAForwardedCallNeedsTheSameKeyAtTheHolder(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "")
		b := c.startWith("b", fmt.Sprintf("namespaces: {red: {keys: [%s, %s, %s]}}", c.keyFor("red", false), c.keyFor("blue", false), c.keyFor("new", false)), "red")
		for _, key := range []string{"red", "blue"} {
			must(a.withKey(key).Create(ctx, client.Spec{Name: "box"}))
		}
		must(b.withKey("red").Run(ctx, "box", appendOnce))
		c.wantError(errorOf(b.withKey("new").Run(ctx, "box", appendOnce)), 401, client.CodeUnauthorized)
		c.wantError(errorOf(b.withKey("blue").Run(ctx, "box", appendOnce)), 403, client.CodeForbidden, "leads to another namespace")
		c.Equal([]int{len(must(a.withKey("red").Jobs(ctx, "box"))), len(must(a.withKey("blue").Jobs(ctx, "box")))}, []int{1, 0})
	})
}
