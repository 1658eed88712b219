package e2b_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
)

func TestForksHaveTheRulesOfTheirSource(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a", "egress: [api.test]", "public_ports: true", "caps: {sandboxes: 3}")
		source := a.create(`"envVars": {"A": "b"}, "network": {"allowPublicTraffic": false, "allowOut": ["api.test"],
			"rules": {"api.test": [{"transform": {"headers": {"X-Key": "hush"}}}]}}`).via(c.start("b"))
		source.sh("write note kept")
		var results, again []struct {
			Sandbox *box
			Error   struct{ Code int }
		}
		fork := func() answer {
			return source.node.call("POST /sandboxes/"+source.ID+"/fork", `{"count": 3, "timeout": 60}`, "Idempotency-Key", "k").want(http.StatusCreated)
		}
		fork().into(&results)
		fork().into(&again)
		c.Equal(again, results)
		c.Equal([]any{len(results), results[2].Sandbox == nil, results[2].Error.Code}, []any{3, true, http.StatusForbidden})
		for _, result := range results[:2] {
			b := result.Sandbox.via(a)
			c.Equal([]any{b.sh("cat note; echo $A"), b.left()}, []any{"kept\nb\n", time.Minute})
			b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"allowOut":["api.test"],"denyOut":["0.0.0.0/0"],"rules":{"api.test":[{}]},"allowPublicTraffic":false`)
			b.visit("80").want(http.StatusForbidden)
		}
		source.call("GET /health", "").want(http.StatusNoContent)
		source.control("POST /sandboxes/ID/fork", "").want(http.StatusForbidden, "caps.sandboxes")
		source.control("POST /sandboxes/ID/fork", `{"count": 21}`).want(http.StatusBadRequest, "count")
	})
}

func TestASnapshotStartsWithNothingRepeated(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		source := a.create(`"envVars": {"A": "a", "B": "b"}, "cpuCount": 2, "network": {"rules": {"api.test": [{}]}}`).via(c.start("b"))
		source.sh("write note kept")
		var last struct{ SnapshotID string }
		for _, body := range []string{"", `{"memory": false}`, `{"name": "mine"}`} {
			c.Pass(time.Second)
			source.control("POST /sandboxes/ID/snapshots", body).want(http.StatusCreated, `"names":[`).into(&last)
			b := a.create(`"templateID": "` + last.SnapshotID + `", "envVars": {"B": "new"}`)
			c.Equal(b.sh("cat note; echo $A $B; id"), "kept\na new\n1000:1000\n")
			b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"cpuCount":2`, `"denyOut":["0.0.0.0/0"],"allowPublicTraffic"`)
		}
		for query, want := range map[string]int{"": 3, "sandboxID=" + source.ID: 3, "sandboxID=0123456789abcdef": 0, "name=mine": 1, "name=none": 0, "limit=1": 1} {
			var found []struct{ SnapshotID string }
			a.call("GET /snapshots?"+query, "").want(http.StatusOK).into(&found)
			c.Equal([]any{query, len(found), want == 0 || found[0] == last}, []any{query, want, true})
		}
	})
}

func TestASnapshotTakesThePlaceOfOneWithItsName(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		source := a.create("")
		for _, name := range []string{"mine", "mine:v2", "mine:default"} {
			c.Pass(time.Second)
			source.sh("write note " + name)
			source.control("POST /sandboxes/ID/snapshots", `{"name": "`+name+`"}`).want(http.StatusCreated)
		}
		c.Equal(a.create(`"templateID": "mine"`).sh("cat note")+a.create(`"templateID": "mine:v2"`).sh("cat note"), "mine:default\nmine:v2\n")
		c.Equal(a.call("GET /snapshots?name=mine", "").body, `[{"snapshotID":"mine","names":["mine"]},{"snapshotID":"mine:v2","names":["mine:v2"]}]`+"\n")
		a.call("POST /sandboxes", `{"templateID": "mine", "cpuCount": 2}`).want(http.StatusBadRequest, "cpus")
		source.control("POST /sandboxes/ID/snapshots", `{"name": "a/b"}`).want(http.StatusBadRequest, "name")

		c.Pass(3 * time.Minute)
		c.Equal(len(must(a.Checkpoints().List(ctx, "e2b-snapshot"))), 2)
		a.call("DELETE /templates/mine", "").want(http.StatusNoContent)
		a.call("GET /snapshots", "").want(http.StatusOK, "[]")
	})
}

func TestASnapshotThatFailsStaysOnlyIfItsTemplateHasIt(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		source := a.create("")
		a.Objects.After(func(_ context.Context, call testenv.Call) error {
			if call.Op == testenv.OpPut && strings.Contains(call.Key, "e2b/templates/") {
				return fleet.ErrInjected
			}
			return nil
		})
		source.control("POST /sandboxes/ID/snapshots", `{"name": "recorded"}`).want(http.StatusInternalServerError)
		a.Fail("", "e2b/templates/")
		source.control("POST /sandboxes/ID/snapshots", `{"name": "lost"}`).want(http.StatusInternalServerError)
		c.Pass(90 * time.Second)
		a.Heal()
		c.Pass(time.Minute)
		c.Equal(a.call("GET /snapshots", "").body, `[{"snapshotID":"recorded","names":["recorded"]}]`+"\n")
		c.Equal(a.usersCheckpoints(), 1)
		a.call("GET /v2/templates/recorded", "").want(http.StatusOK, `"diskSizeMB":10240`)
	})
}
