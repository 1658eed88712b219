package e2b_test

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"testing"
	"time"
)

func TestKeys(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		get := "GET /sandboxes/" + a.create("").ID
		for key, status := range map[string]int{ourKey: 200, "e2b_" + ourKey: 200, rivalKey: 404, "": 401, "e2b_": 401, "wrong": 401} {
			a.send(get, "", "X-API-Key", key).want(status)
		}
		a.send("POST /sandboxes", "").want(http.StatusUnauthorized, `{"code":401,`, "E2B_API_KEY")
		e := a.Audited("e2b-create-sandbox")[1]
		c.Equal([]string{e.Actor, e.Outcome}, []string{"anonymous", "denied"})
	})
}

func TestWithoutKeysOnlyWebPagesAreRefused(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, other := c.startWith("a", "", "default"), c.startWith("b", "", "default")
		b := a.create("")
		c.Equal(b.Domain, "no-ports-domain.invalid")
		b.via(other).call("GET /health", "").want(http.StatusNoContent)
		for _, header := range [][]string{{"Origin", "https://page.test"}, {"Host", "page.test"}} {
			a.call("POST /sandboxes", `{"templateID": "base"}`, header...).want(http.StatusForbidden, `{"code":403,`)
			a.send("GET /health", "", append(header, "E2b-Sandbox-Id", b.ID)...).want(http.StatusForbidden)
		}
	})
}

func TestARequestFindsItsGuest(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		const id, token, traffic = "E2b-Sandbox-Id", "X-Access-Token", "E2B-Traffic-Access-Token"
		n, neighbour := b.node, b.node.create("")
		host := func(port string) string { return port + "-" + b.ID + ".box.test" }
		for _, each := range []struct {
			status int
			header []string
		}{
			{204, []string{token, b.AccessToken}},
			{204, []string{token, b.AccessToken, id, b.ID}},
			{204, []string{token, b.AccessToken, "Host", host("49983")}},
			{204, []string{token, b.AccessToken, "Host", host("49999")}},
			{403, []string{token, b.AccessToken, "Host", host("8080")}},
			{502, []string{token, b.AccessToken, "E2b-Sandbox-Port", "8080"}},
			{401, nil},
			{401, []string{id, b.ID}},
			{401, []string{id, b.ID, token, neighbour.AccessToken}},
			{401, []string{token, b.ID + neighbour.AccessToken[len(b.ID):]}},
			{401, []string{token, b.TrafficToken}},
			{401, []string{id, b.ID, traffic, b.TrafficToken}},
			{502, []string{id, b.ID, "X-API-Key", rivalKey}},
		} {
			if got := n.send("GET /health", "", each.header...); got.status != each.status {
				c.Errorf("with %q, got %d, want %d: %s", each.header, got.status, each.status, got.body)
			}
		}
		n.send("POST /test/unary", "", id, b.ID, traffic, b.TrafficToken).want(http.StatusNotFound, `{"code":"not_found","message":"no such file"}`)
		n.send("GET /sandboxes/"+b.ID, "", token, b.AccessToken).want(http.StatusUnauthorized)
		n.call("GET /sandboxes/"+b.ID, "", "Host", host("49983")).want(http.StatusForbidden, "traffic access token")
	})
}

// signedQuery returns what an SDK puts into the URL of a file.
func (b *box) signedQuery(path, operation, user string, life time.Duration) string {
	expires := time.Now().Add(life).Unix()
	sum := sha256.Sum256(fmt.Appendf(nil, "%s:%s:%s:%s:%d", path, operation, user, b.AccessToken, expires))
	return url.Values{
		"path": {path}, "username": {user}, "signature_expiration": {fmt.Sprint(expires)},
		"signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])},
	}.Encode()
}

func TestASignedURLFindsItsGuest(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		n, read, write := b.node, b.signedQuery("a", "read", "", time.Minute), b.signedQuery("a", "write", "root", time.Minute)
		got := n.send("GET /test/signed?"+read, "").want(http.StatusOK, b.ID)
		c.Equal(got.header.Get("Content-Security-Policy"), "sandbox")
		n.send("POST /test/signed?"+write, "data").want(http.StatusOK, b.ID+" data")
		n.send("GET /test/signed?"+read, "", "Host", "49983-"+b.ID+".box.test").want(http.StatusOK, b.ID)
		later := n.create("")
		n.send("GET /test/signed?"+later.signedQuery("a", "read", "", time.Minute), "").want(http.StatusOK, later.ID)

		for _, request := range []string{
			"POST /test/signed?" + read, "GET /test/signed?path=b&" + read, "GET /test/signed?username=root&" + read, "GET /health?" + read,
		} {
			n.send(request, "").want(http.StatusUnauthorized)
		}
		n.send("GET /test/signed?"+read, "", "E2b-Sandbox-Id", later.ID).want(http.StatusUnauthorized)
		c.Pass(2 * time.Minute)
		n.send("GET /test/signed?"+read, "").want(http.StatusUnauthorized, `{"code":401,"message":"signature is already expired"}`)
	})
}

func TestATokenStandsForItsKeyAndSubject(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, other := c.start("a"), c.start("b")
		var token string
		a.call("POST /test/things/one", "", "X-API-Key", rivalKey).into(&token)
		other.send("GET /test/things/one?token="+token, "").want(http.StatusNoContent)
		other.send("GET /test/things/two?token="+token, "").want(http.StatusUnauthorized)
		e := other.Audited("e2b-test")[0]
		c.Equal([]string{e.Actor, e.Namespace}, []string{rivalKey, "rivals"})
	})
}
