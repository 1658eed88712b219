package e2b_test

import (
	"net/http"
	"strings"
	"testing"
	"time"
)

func (b *box) watch(request string, header ...string) stream {
	return b.stream(filesystem+"WatchDir", strings.NewReader(framed(request)), header...)
}

func TestAStreamedWatchEndsWithItsCall(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		b := a.create("").via(c.start("b"))
		s := b.watch(`{"path": "~", "recursive": true, "includeEntry": true}`, "Keepalive-Ping-Interval", "50", "Connect-Timeout-Ms", "60000")
		c.Equal(s.next(), `{"start":{}}`)
		b.put("a/one", "1").want(http.StatusOK)
		c.Contains(s.next(), `{"filesystem":{"entry":{"name":"one"`, `"path":"/home/user/a/one"`, `"name":"a/one","type":"EVENT_TYPE_WRITE"}}`)
		c.Contains(s.events(), `{"keepalive":{}}end {"error":{"code":"deadline_exceeded"`)

		s = b.watch(`{"path": "a", "allowNetworkMounts": true}`)
		s.next()
		c.Equal(a.Host.Machine(b.ID).Watches(), 1)
		c.Check(s.Close())
		c.Pass(time.Second)
		c.Equal(a.Host.Machine(b.ID).Watches(), 0)

		c.Contains(b.watch(`{"path": "nothing"}`).next(), `"not_found"`)
		c.Contains(b.watch(`{"path": "a/one"}`).next(), `"invalid_argument"`, "not a directory")
	})
}

func TestOnlyAPolledWatchOutlastsAPause(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b, other := c.start("a").create(""), c.start("b")
		named := b.call("POST "+filesystem+"CreateWatcher", `{"path": "/tmp"}`).want(http.StatusOK, "watcherId").body
		s := b.watch(`{"path": "/tmp"}`)
		s.next()
		b.sh("write /tmp/before x")
		must(b.node.rest.Pause(ctx, b.ID))
		c.Contains(s.events(), `"before"`, `"unavailable"`)
		must(other.rest.Resume(ctx, b.ID))
		c.Equal(other.Host.Machine(b.ID).Watches(), 1)

		b.sh("write /tmp/after x")
		b.call("POST "+filesystem+"GetWatcherEvents", named).
			want(http.StatusOK, `{"events":[{"name":"before","type":"EVENT_TYPE_WRITE"},{"name":"after","type":"EVENT_TYPE_WRITE"}]}`)
		b.call("POST "+filesystem+"GetWatcherEvents", named).want(http.StatusOK, `{"events":[]}`)
		b.call("POST "+filesystem+"RemoveWatcher", named).want(http.StatusOK)
		b.call("POST "+filesystem+"GetWatcherEvents", named).want(http.StatusNotFound, "not_found")
	})
}
