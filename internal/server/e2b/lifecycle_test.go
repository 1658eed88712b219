package e2b_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"wsfs/sandbox/model"
)

// left returns the time until a sandbox's end, to the second.
func (b *box) left() time.Duration {
	var info struct{ EndAt time.Time }
	b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"state":"running"`).into(&info)
	return time.Until(info.EndAt).Round(10 * time.Second)
}

func TestTimeoutsPausesAndConnects(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		b.control("POST /v2/sandboxes/ID/connect", `{"timeout": 10, "cpuCount": 2}`).want(http.StatusOK, b.AccessToken, b.TrafficToken)
		c.Equal(b.left(), 5*time.Minute)
		b.control("POST /sandboxes/ID/connect", `{"timeout": 600}`).want(http.StatusOK)
		c.Equal(b.left(), 10*time.Minute)
		b.control("POST /sandboxes/ID/timeout", `{"timeout": 100}`).want(http.StatusNoContent)
		c.Equal(b.left(), 100*time.Second)
		b.control("POST /sandboxes/ID/timeout", `{}`).want(http.StatusBadRequest, "timeout")

		b.control("POST /sandboxes/ID/pause", `{"requireHealthyGuest": true}`).want(http.StatusNoContent)
		b.control("POST /sandboxes/ID/pause", `{"memory": false}`).want(http.StatusConflict)
		b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"state":"paused"`, `"pauseMode":"full"`)
		b.control("POST /sandboxes/ID/timeout", `{"timeout": 1}`).want(http.StatusNotFound, "paused")
		b.control("POST /v2/sandboxes/ID/connect", `{"cpuCount": 2}`).want(http.StatusBadRequest, "cpuCount")
		b.control("POST /v2/sandboxes/ID/connect", `{"timeout": 30}`).want(http.StatusCreated, b.AccessToken)
		c.Equal(b.left(), 30*time.Second)

		b.control("POST /sandboxes/ID/pause", "").want(http.StatusNoContent)
		b.control("POST /v2/sandboxes/ID/connect", `{"memory": false, "cpuCount": 2}`).want(http.StatusCreated)
		b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"cpuCount":2`)
		b.sh("write note kept")
		b.control("POST /sandboxes/ID/pause", `{"memory": false}`).want(http.StatusNoContent)
		b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"state":"paused"`, `"pauseMode":"filesystem"`)
		b.control("POST /v2/sandboxes/ID/connect", "").want(http.StatusCreated)
		c.Equal(b.sh("cat note"), "kept\n")

		b.control("POST /sandboxes/ID/timeout", `{"timeout": 0}`).want(http.StatusNoContent)
		c.Pass(5 * time.Second)
		b.control("POST /v2/sandboxes/ID/connect", "").want(http.StatusNotFound)
	})
}

func TestConnectKeepsToTheCapAndRemovesNothing(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b := c.start("a", "caps: {lifetime: 2m}").create("")
		c.Pass(30 * time.Second)
		b.control("POST /v2/sandboxes/ID/connect", "").want(http.StatusOK)
		b.control("POST /sandboxes/ID/connect", `{"timeout": 300}`).want(http.StatusOK)
		b.control("POST /v2/sandboxes/ID/connect", `{"timeout": 100}`).want(http.StatusForbidden, "caps.lifetime")

		other := c.start("b")
		for name, ttl := range map[string]time.Duration{"lasting": 0, "long": 10 * time.Hour} {
			ours := must(other.Create(ctx, model.Spec{Name: name, Lifetime: model.Lifetime{TTL: ttl}}))
			must(other.Pause(ctx, name))
			other.call("POST /v2/sandboxes/"+ours.ID+"/connect", "").want(http.StatusCreated)
			c.Equal(must(other.Get(ctx, name)).TTL, ttl)
		}
	})
}

func TestWhatFollowsATimeout(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		wakes := a.create(`"timeout": 3, "autoPause": true, "autoResume": {"enabled": true}`)
		stops := a.create(`"timeout": 3, "autoPause": true, "autoPauseMemory": false, "pausedRetentionSeconds": 60`)
		stopped, kept := a.create(""), a.create(`"pausedRetentionSeconds": 60`)
		stopped.control("PUT /sandboxes/ID/paused-retention", `{"pausedRetentionSeconds": 60}`).want(http.StatusNoContent)
		stopped.control("POST /sandboxes/ID/pause", `{"memory": false}`).want(http.StatusNoContent)
		kept.control("POST /sandboxes/ID/pause", "").want(http.StatusNoContent)
		kept.control("PUT /sandboxes/ID/paused-retention", `{"pausedRetentionSeconds": null}`).want(http.StatusNoContent)
		c.Pass(10 * time.Second)
		stops.control("GET /sandboxes/ID", "").want(http.StatusOK, `"pausedRetentionSeconds":60,"expiresAt":"2`, `"pauseMode":"filesystem"`)
		wakes.call("GET /health", "").want(http.StatusNoContent)
		c.Equal(wakes.left(), 5*time.Minute)

		c.Pass(3 * time.Minute)
		stops.control("GET /sandboxes/ID", "").want(http.StatusNotFound)
		stopped.control("GET /sandboxes/ID", "").want(http.StatusNotFound)
		kept.control("GET /sandboxes/ID", "").want(http.StatusOK, `"expiresAt":null`)

		for fields, want := range map[string]string{
			`"autoPause": true, "autoPauseMemory": false, "autoResume": {"enabled": true}`: "autoPauseMemory",
			`"pausedRetentionSeconds": 0`: "pausedRetentionSeconds", `"pausedRetentionSeconds": 9999999999999`: "pausedRetentionSeconds",
		} {
			a.call("POST /v2/sandboxes", `{"templateID": "base", `+fields+"}").want(http.StatusBadRequest, want)
		}
	})
}

func TestAnIdempotencyKeyMakesOneSandbox(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, other := c.start("a"), c.start("b")
		create := func(n *node, key, body string) *box {
			b := &box{node: n}
			n.call("POST /v2/sandboxes", body, "Idempotency-Key", key).want(http.StatusCreated).into(b)
			return b
		}
		const body = `{"templateID": "base", "timeout": 60}`
		a.SetStoreDelay("sandboxes/", 100*time.Millisecond)
		made := make(chan *box)
		go func() { made <- create(a, "k", body) }()
		for len(must(other.List(ctx))) == 0 {
			c.Pass(10 * time.Millisecond)
		}
		first := create(other, "k", `{"timeout": 60, "templateID": "base"}`)
		c.Equal(must(other.Get(ctx, first.ID)).State, model.Running)
		c.Equal([]string{(<-made).ID, create(a, "k", body).ID}, []string{first.ID, first.ID})
		a.SetStoreDelay("", 0)

		create(a, "other", body)
		create(a, "k", strings.Replace(body, "60", "61", 1))
		c.Equal(len(must(a.List(ctx))), 3)
		first.control("DELETE /sandboxes/ID", "").want(http.StatusNoContent)
		second := create(a, "k", body)
		c.Equal([]bool{second.ID == first.ID, second.ID == create(other, "k", body).ID}, []bool{false, true})
	})
}

func TestMetrics(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		read := func(query string) (all []struct{ TimestampUnix, MemTotal int64 }) {
			b.control("GET /sandboxes/ID/metrics"+query, "").want(http.StatusOK, "[").into(&all)
			return all
		}
		c.Equal([]any{len(read("")), read("")[0].MemTotal}, []any{1, int64(512 << 20)})
		c.Pass(62 * time.Second)
		all := read("")
		c.Equal(len(all), 12)
		c.Equal(read(fmt.Sprintf("?start=%d&end=%d", all[2].TimestampUnix, all[4].TimestampUnix)), all[2:5])
		b.control("GET /sandboxes/ID/metrics?start=now", "").want(http.StatusBadRequest, "start")
		b.control("POST /sandboxes/ID/pause", "").want(http.StatusNoContent)
		c.Equal(len(read("")), 0)
	})
}
