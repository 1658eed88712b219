package api

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// These tests are about what a program may do that shows sandboxes, and asks again and again.

func TestLookingNeitherWakesASandboxNorKeepsItAwake(t *testing.T) {
	for _, mode := range []client.WorkspaceMode{client.FUSE, client.Bridge} {
		inCluster(t, func(c *cluster) {
			a, b := c.start("a"), c.start("b")
			lifetime := client.Lifetime{IdlePauseSeconds: 8, AutoResume: client.ResumeAlways}
			must(a.Create(ctx, client.Spec{Name: "box", WorkspaceMode: mode, TrackJobs: true, Lifetime: lifetime}))
			job := must(a.Run(ctx, "box", client.Command{Script: "write a 1; echo done"})).ID
			service := must(a.Detach(ctx, "box", client.Command{Script: "echo up; sleep 1000", Service: true})).ID
			const box = "sandboxes/box"
			for range 10 { // which takes twice the idle time
				for _, path := range []string{
					"sandboxes", box, box + "/stats", box + "/jobs", box + "/ports", box + "/logs", box + "/logs?job=" + service,
					box + "/snapshots", box + "/diff", box + "/diff?job=" + job, box + "/diff?job=" + service, box + "/history/files",
					box + "/history/content?path=a", box + "/history/files?at=after-job:" + job, "checkpoints", "events?sandbox=box",
				} {
					c.want(b.call("GET /v1/"+path, ""), http.StatusOK)
				}
				c.Pass(1700 * time.Millisecond)
			}
			var states []client.State
			c.Check(a.Events(ctx, client.EventOptions{}, func(e client.SandboxEvent) error {
				if e.Type == client.EventState {
					states = append(states, e.State)
				}
				return nil
			}))
			c.Equal(states, []client.State{client.Starting, client.Running, client.Paused})
		})
	}
}

func TestFollowingAServiceKeepsItsSandboxAwakeUntilAPause(t *testing.T) {
	for name, follow := range map[string]func(n *node, job string) error{
		"terminal": func(n *node, job string) error {
			return errorOf(n.AttachTerminal(ctx, "box", job, client.Streams{Stdout: io.Discard}, nil))
		},
		"logs": func(n *node, _ string) error {
			return n.Logs(ctx, "box", client.LogOptions{Follow: true}, func(client.Event) error { return nil })
		},
	} {
		t.Run(name, func(t *testing.T) {
			inCluster(t, func(c *cluster) {
				n := c.start("a")
				must(n.Create(ctx, client.Spec{Name: "box", Lifetime: client.Lifetime{IdlePauseSeconds: 4}}))
				job := must(n.Detach(ctx, "box", client.Command{Script: "echo up; sleep 1000", Service: true, Terminal: &client.TerminalSize{}}))
				wait := async(func() error { return follow(n, job.ID) })
				c.Pass(12 * time.Second)
				c.Equal(must(n.Sandbox(ctx, "box")).State, client.Running)
				must(n.Pause(ctx, "box"))
				c.wantError(wait(), http.StatusConflict, client.CodeWrongState, "paused")
				c.Equal(must(n.Sandbox(ctx, "box")).State, client.Paused)
			})
		})
	}
}

func TestListingAgainReadsNoRecord(t *testing.T) {
	inCluster(t, func(c *cluster) {
		n, count := c.start("a"), testenv.Scale(100, 10_000)
		n.create()
		must(n.Pause(ctx, "box"))
		prefix := n.daemon.Store.Key("sandboxes/")
		paused, _, err := c.Objects.Get(ctx, prefix+"box", objstore.Range{})
		c.Check(err)
		for i := range count - 1 {
			name := fmt.Sprint("copy", i)
			must(c.Objects.Put(ctx, prefix+name, bytes.Replace(paused, []byte(`"box"`), []byte(`"`+name+`"`), 1), objstore.Condition{}))
		}
		var gets, lists atomic.Int64
		n.daemon.Objects.Before(func(_ context.Context, call testenv.Call) error {
			if strings.HasPrefix(call.Key, prefix) {
				map[testenv.Op]*atomic.Int64{testenv.OpGet: &gets, testenv.OpList: &lists}[call.Op].Add(1)
			}
			return nil
		})
		for _, reads := range []int{count, 0} {
			c.Equal(len(must(n.Sandboxes(ctx))), count)
			c.Equal([]int64{lists.Swap(0), gets.Swap(0)}, []int64{1, int64(reads)})
		}
	})
}
