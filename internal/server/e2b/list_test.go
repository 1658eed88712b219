package e2b_test

import (
	"net/http"
	"net/url"
	"testing"
	"time"
)

func TestListingSandboxes(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		first := a.create(`"metadata": {"a=b &+": "c%d e", "team": "red"}`)
		c.Pass(time.Minute)
		between := time.Now().Format(time.RFC3339)
		second := a.create(`"metadata": {"team": "red"}, "templateID": "code-interpreter-v1"`)
		c.Pass(time.Second)
		third := a.create("")
		second.control("POST /sandboxes/ID/pause", "").want(http.StatusNoContent)

		other := c.start("b")
		want := func(query string, boxes ...*box) (next string) {
			var got []box
			reply := other.call("GET /v2/sandboxes?"+query, "").want(http.StatusOK, "[")
			reply.into(&got)
			c.Equal([]any{query, len(got)}, []any{query, len(boxes)})
			for i, b := range got {
				c.Equal([]string{query, b.ID, b.AccessToken}, []string{query, boxes[i].ID, ""})
			}
			return reply.header.Get("X-Next-Token")
		}
		want("", third, second, first)
		want("order=asc&state=running,paused", first, second, third)
		want("state=paused", second)
		want("state=running&template=base&startedAfter="+url.QueryEscape(between), third)
		want("template=none")
		want("metadata="+url.QueryEscape("a%253Db%2520%2526%252B=c%2525d%2520e&team=red"), first)
		next := want("metadata=team%3Dred&limit=1", second)
		c.Equal(want("metadata=team%3Dred&limit=1&nextToken="+next, first), "")

		for query, part := range map[string]string{"state=gone": "state", "order=up": "order", "startedAfter=1": "startedAfter", "metadata=%25": "metadata", "owner=me": "owner"} {
			a.call("GET /v2/sandboxes?"+query, "").want(http.StatusBadRequest, part)
		}
		a.send("GET /v2/sandboxes", "", "X-API-Key", rivalKey).want(http.StatusOK, "[]")
	})
}
