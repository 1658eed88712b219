package api

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/sandbox/model"
)

// useStreams is a part of TestEveryRoute.
func useStreams(c *cluster, n *node) {
	var last client.EventType
	c.Check(n.Events(ctx, client.EventOptions{}, func(e client.SandboxEvent) error { last = e.Type; return nil }))
	c.Equal(last, client.EventPosition)
	c.Equal(n.Watch(ctx, "box", client.WatchOptions{}, func(client.FileChange) error { return io.EOF }), io.EOF)
}

// lines has what a stream has delivered.
type lines chan string

func (c *cluster) wantLines(got lines, within time.Duration, want string) {
	c.Helper()
	c.Pass(within)
	var all []string
	for len(got) > 0 {
		all = append(all, <-got)
	}
	c.Equal(strings.Join(all, "; "), want)
}

func (n *node) watch() (_ lines, wait func() error) {
	got := make(lines, 100)
	wait = async(func() error {
		return n.Watch(n.cluster.Context(), "box", client.WatchOptions{}, func(change client.FileChange) error {
			if change.Type != client.EventPosition {
				got <- string(change.Type) + " " + change.Path
			}
			return nil
		})
	})
	n.cluster.Pass(0)
	return got, wait
}

func TestAWatchFollowsItsSandboxAmongDaemons(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b, front := c.start("a"), c.start("b"), c.start("front")
		a.create()
		got, wait := front.watch()
		const prompt = 600 * time.Millisecond
		c.Check(errorOf(a.Files("box", "").Write(ctx, "odd\xff", strings.NewReader("1"), client.WriteFileOptions{})))
		c.wantLines(got, prompt, "create odd\xff")

		must(a.Pause(ctx, "box"))
		must(b.Resume(ctx, "box"))
		c.Pass(5 * time.Second)
		b.sh("write moved 1")
		c.wantLines(got, prompt, "create moved")

		// Without the holder it is only slower.
		c.Check(b.server.Close())
		must(b.daemon.Jobs("box").Detach(ctx, fromCommand(client.Command{Script: "rm moved"})))
		c.wantLines(got, 5*time.Second, "remove moved")
		must(b.daemon.Delete(ctx, "box", model.DeleteOptions{}))
		c.Equal(client.CodeOf(wait()), client.CodeNotFound)
	})
}

func TestClientsReconnectWithoutAGapOrARepeat(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		b.create()
		gateway := c.start("gateway")
		gateway.intercept(func(w http.ResponseWriter, r *http.Request, _ http.Handler) { a.ServeHTTP(w, r) })
		changes, _ := gateway.watch()
		states := make(lines, 100)
		async(func() error {
			return gateway.Events(c.Context(), client.EventOptions{Sandbox: "box", Follow: true}, func(e client.SandboxEvent) error {
				if e.Type == client.EventState {
					states <- string(e.State)
				}
				return nil
			})
		})
		b.sh("write first 1")
		c.wantLines(changes, 2*time.Second, "create first")

		gateway.intercept(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(http.StatusBadGateway) })
		c.Check(a.daemon.ShutDown(ctx))
		b.sh("write second 1")
		must(b.Pause(ctx, "box"))
		c.Pass(time.Minute)
		gateway.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) { daemon.ServeHTTP(w, r) })
		c.wantLines(changes, 6*time.Second, "create second")
		c.wantLines(states, 0, "starting; running; paused")
	})
}

func TestStreamsDoNotHoldUpAShutdown(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		b.create()
		for _, path := range []string{"/v1/events?follow=true", "/v1/sandboxes/box/watch"} {
			reply := must(c.http.Get(a.url + path)) // and nobody reads it
			defer reply.Body.Close()
		}
		c.Pass(time.Minute)
		c.Check(a.daemon.ShutDown(ctx))
		limited, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		c.Check(a.server.Shutdown(limited))
	})
}

func TestSnapshotsAndRestoresAreEventsOnceByEitherName(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, b := c.start("a"), c.start("b")
		a.create()
		for _, call := range [][2]string{
			{"workspaces/work/snapshots", `{"name": "one"}`}, {"workspaces/work/restore", `{"snapshot": "one"}`},
			{"sandboxes/box/snapshots", `{"name": "two"}`}, {"sandboxes/box/snapshots", `{"name": "two"}`},
			{"sandboxes/box/pause", ""}, {"sandboxes/box/restore", `{"snapshot": "created"}`},
		} {
			b.call("POST /v1/"+call[0], call[1])
			c.Pass(2 * time.Second)
		}
		got := make(lines, 100)
		c.Check(b.Events(ctx, client.EventOptions{Sandbox: "box"}, func(e client.SandboxEvent) error {
			if e.Target != "" {
				got <- string(e.Type) + " " + e.Target
			}
			return nil
		}))
		c.wantLines(got, 0, "snapshot one; restore one; snapshot two; restore created")
	})
}

func TestAMergeIsAnEventAndItsChangesAreWatched(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		c.want(a.call("POST /v1/workspaces/work/fork", `{"name": "try"}`), http.StatusNoContent)
		must(a.Create(ctx, client.Spec{Name: "other", Workspace: "try"}))
		must(a.Run(ctx, "other", client.Command{Script: "write fix 1"}))
		changes, _ := a.watch()
		for range 2 { // the second brings nothing
			c.want(a.call("POST /v1/workspaces/work/merge", `{"from": "try"}`), http.StatusOK)
		}
		c.wantLines(changes, 0, "create fix")
		events := a.call("GET /v1/events?sandbox=box", "").body
		c.Contains(events, `"type":"merge"`, `"target":"try"`)
		c.Equal(strings.Count(events, `"merge"`), 1)
	})
}

func TestADeniedCallIsAnEventOfItsNamespaceOnly(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startWith("a", "namespaces: {default: {keys: ["+c.keyFor("red", false)+"]}, other: {keys: ["+c.keyFor("blue", false)+"]}}", "default other")
		c.want(a.call("POST /v1/drain", "", "Authorization", "Bearer red"), http.StatusForbidden)
		c.want(a.call("GET /v1/events", "", "Authorization", "Bearer red"), http.StatusOK, `"type":"denied"`, `"actor":"red","action":"drain"`, `"position"`)
		c.Equal(strings.Count(a.call("GET /v1/events", "", "Authorization", "Bearer blue").body, "\n"), 1)
		c.wantError(a.withKey("red").Events(ctx, client.EventOptions{Cursor: "x", Follow: true}, nil), http.StatusBadRequest, client.CodeInvalid, "not a cursor")
	})
}
