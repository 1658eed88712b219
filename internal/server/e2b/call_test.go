package e2b_test

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/server/e2b"
)

func TestStreamsMayStallBothWays(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		must(b.node.rest.Update(ctx, b.ID, client.Update{TTLSeconds: new(0.0)}))
		body, send := io.Pipe()
		go func() {
			_, _ = io.WriteString(send, framed(`"echo one"`))
			time.Sleep(10 * time.Minute)
			_, _ = io.WriteString(send, framed(`"sleep 600"`, `"echo two"`))
			_ = send.Close()
		}()
		s := b.stream("/test/stream", body)
		c.Equal([]string{s.next(), s.next(), s.next(), s.next()}, []string{`"one"`, `"two"`, "end {}", ""})
	})
}

func TestAStreamEndsWithItsError(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		c.Contains(b.stream("/test/stream", strings.NewReader(framed("1"))).next(), `end {"error":{"code":"invalid_argument"`)
		for _, e := range b.node.Audited("e2b-test") {
			c.Equal([]string{e.Actor, e.Sandbox, e.Outcome}, []string{ourKey, b.ID, "failed"})
		}

		s := b.stream("/test/stream", strings.NewReader(framed(`"echo one; sleep 100"`)))
		c.Equal(s.next(), `"one"`)
		b.control("DELETE /sandboxes/ID", "").want(http.StatusNoContent)
		c.Contains(s.next(), `end {"error":{"code":"unavailable"`, "has ended", "was killed or reached its end of life")
		b.call("POST /test/stream", "").want(http.StatusBadGateway, `{"code":502,`, "was not found")
		b.call("POST /test/unary", "").want(http.StatusBadGateway, `{"code":502,`, "was not found")
	})
}

func TestOnlyWhatHadNoEffectMayBeRepeated(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		must(a.Drain())
		c.Equal(a.call("POST /sandboxes", `{"templateID": "base"}`).want(http.StatusServiceUnavailable).header.Get("Should-Retry"), "")
		c.Equal(a.call("POST /sandboxes", `{}`).header.Get("Should-Retry"), "false")
	})
}

func TestPages(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		page := func(query, want string) (next string) {
			c.Helper()
			return a.call("GET /test/page?limit=2&"+query, "").want(http.StatusOK, want).header.Get("X-Next-Token")
		}
		c.Equal(page("items=dac&nextToken="+page("items=dbca", `["a","b"]`), `["c","d"]`), "")
		c.Equal(page("down&items=abc&nextToken="+page("down&items=abc", `["c","b"]`), `["a"]`), "")
		page("items=", "[]")
		a.call("GET /test/page?limit=0", "").want(http.StatusBadRequest, "limit")
		a.call("GET /test/page?nextToken=!", "").want(http.StatusBadRequest, "nextToken")
	})
}

func FuzzReadMessage(f *testing.F) {
	for _, seed := range []string{"", framed(`{"A":1}`, `{"B":1}`), "\x00\x00", "\x01\x00\x00\x00\x02{}", "\x00\xff\xff\xff\xff", "\x00\x00\x00\x00\x09{}"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		stream := strings.NewReader(text)
		for {
			left := stream.Len()
			if err := e2b.ReadMessage(stream, new(struct{ A int })); errors.Is(err, io.EOF) != (left == 0) {
				t.Fatalf("with %d bytes left, got %v", left, err)
			} else if left > 0 && err != nil && errcode.Of(err) != errcode.Invalid {
				t.Fatal(err)
			} else if err != nil {
				return
			}
		}
	})
}
