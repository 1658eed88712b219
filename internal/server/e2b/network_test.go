package e2b_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"wsfs/internal/storage/objstore"
)

func TestNetworkRulesBecomeAnEgressList(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startWith("a", "", "default")
		b := a.create(`"allow_internet_access": true, "network": {"denyOut": ["0.0.0.0/0"], "exposeLocalhostPorts": true}`)
		egress := func() string { return strings.Join(must(a.Get(ctx, b.ID)).Egress, " ") }
		c.Equal(egress(), "")
		for body, want := range map[string]string{
			`{}`: "*:*", `{"denyOut": [], "dnsServers": []}`: "*:*", `{"allowOut": []}`: "", `{"allow_internet_access": false}`: "",
			`{"allowOut": ["A.test", "*.b.test", "192.0.2.0/24"]}`:                       "a.test *.b.test 192.0.2.0/24:*",
			`{"allowOut": ["192.0.2.1"], "denyOut": ["192.0.2.1", "0.0.0.0/0"]}`:         "192.0.2.1:*",
			`{"allowOut": ["a.test"], "allow_internet_access": false}`:                   "a.test",
			`{"allowOut": ["0.0.0.0/0"], "denyOut": ["0.0.0.0/0"]}`:                      "*:*",
			`{"denyOut": ["192.0.2.1", "2001:db8::/32"]}`:                                "*:* !192.0.2.1/32 !2001:db8::/32",
			`{"allowOut": ["192.0.2.64/26"], "denyOut": ["192.0.2.0/24", "192.0.2.65"]}`: "*:* 192.0.2.64/26:* !192.0.2.128/25 !192.0.2.0/26",
		} {
			b.control("PUT /sandboxes/ID/network", body).want(http.StatusNoContent)
			c.Equal([]string{body, egress()}, []string{body, want})
		}
		b.control("PUT /sandboxes/ID/network", `{"denyOut": ["192.0.2.1"]}`).want(http.StatusNoContent)
		b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"network":{"denyOut":["192.0.2.1/32"],`)

		closed := c.start("b", "egress: ['a.test:443', 192.0.2.1]")
		c.Equal(must(closed.Get(ctx, closed.create(`"network": {"allowOut": ["a.test", "192.0.2.1"]}`).ID)).Egress, []string{"a.test:443", "192.0.2.1"})
		closed.call("POST /sandboxes", `{"templateID": "base", "network": {"allowOut": ["b.test"]}}`).want(http.StatusForbidden, "b.test")
	})
}

func TestNetworkRulesThatCannotBeKeptAreRefusedByName(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		header := func(name, value string) string {
			return `"rules": {"a.test": [{"transform": {"headers": {"` + name + `": "` + value + `"}}}]}`
		}
		for fields, want := range map[string]string{
			`"denyOut": ["a.test"]`: "denyOut", `"allowOut": ["*"]`: "allowOut", `"allowOut": ["a.test:22"]`: "allowOut", `"allowOut": ["!192.0.2.1"]`: "allowOut",
			`"allowOut": ["a.test"], "denyOut": ["192.0.2.1"]`: "0.0.0.0/0", `"dnsServers": ["192.0.2.1"]`: "dnsServers",
			`"egressProxy": {"address": "a.test:1"}`: "egressProxy", `"maskRequestHost": "a"`: "maskRequestHost", `"httpsPorts": [1]`: "httpsPorts",
			`"exposeLocalhostPorts": false`: "exposeLocalhostPorts", `"rules": {"*": []}`: "host", `"rules": {"a.test": [{"drop": true}]}`: "drop",
			`"rules": {"a.test": [], "A.test": []}`: "two", header("host", "hush"): "Host", header("a b", "hush"): "name", header("A", `hush\n`): "one line",
			header("A", "hush ${e2b.identity.tokens.aws}"): "iam", header("A", "${e2b.secrets.hush"): "placeholder",
		} {
			reply := a.call("POST /sandboxes", `{"templateID": "base", "network": {`+fields+"}}").want(http.StatusBadRequest, want)
			c.Equal(strings.Contains(reply.body, "hush"), false)
		}
		for _, name := range []string{"none", "NONE"} {
			a.call("POST /sandboxes", `{"templateID": "base", "network": {`+header("A", "${e2b.secrets."+name+"}")+"}}").want(http.StatusForbidden, "no secret", name)
		}
		c.Equal(len(must(a.List(ctx))), 0)
	})
}

func TestTheValuesOfHeadersStayHidden(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.call("POST /secrets", `{"name": "Key", "value": "hush-1"}`).want(http.StatusCreated)
		b := a.create("")
		c.Equal(b.sh("echo $SSL_CERT_FILE"), "\n")
		b.control("PUT /sandboxes/ID/network", `{"rules": {"a.test": [{"transform": {"headers": {"A": "hush-2 ${e2b.secrets.Key}"}}}]}}`).want(http.StatusNoContent)
		c.Contains(b.sh("echo $SSL_CERT_FILE"), "bundle")
		record, _, err := c.Objects.Get(ctx, a.Store.Key("sandboxes/"+b.ID), objstore.Range{})
		seen := fmt.Sprint(string(must(record, err)), b.control("GET /sandboxes/ID", "").want(http.StatusOK, "a.test").body, a.Audited("e2b-update-network"), a.Audited("e2b-create-secret"))
		c.Equal(strings.Contains(seen, "hush-"), false)
		b.control("PUT /sandboxes/ID/network", `{}`).want(http.StatusNoContent)
		c.Equal(len(must(a.Get(ctx, b.ID)).HeaderHosts), 0)
	})
}

func TestSecrets(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		var made struct{ SecretID string }
		a.call("POST /secrets", `{"name": "My-Key", "value": "one", "metadata": {"a": "b"}}`).
			want(http.StatusCreated, `"name":"my-key","currentVersion":1,"metadata":{"a":"b"}`, "${e2b.secrets.my-key}").into(&made)
		a.call("POST /secrets", `{"name": "my-key", "value": "two"}`).want(http.StatusConflict)
		a.call("POST /secrets", `{"name": "2nd", "value": "two"}`).want(http.StatusCreated, `"metadata":{}`)
		a.call("POST /secrets", `{"name": "x", "value": "two", "randomizedPlaceholder": true}`).want(http.StatusBadRequest, "randomizedPlaceholder")
		a.call("POST /secrets", `{"name": "sec_x", "value": "two"}`).want(http.StatusBadRequest, "sec_")
		a.call("POST /secrets/"+made.SecretID, `{"value": "two"}`).want(http.StatusOK, `"currentVersion":2,"metadata":{"a":"b"}`)
		a.call("GET /secrets/MY-KEY?includePlaceholder=false", "").want(http.StatusOK, made.SecretID, `"randomizedPlaceholder":false}`)
		c.Equal(must(a.Secrets().Get(ctx, "my-key")).Variable, "MY_KEY")
		next := a.call("GET /secrets?limit=1", "").want(http.StatusOK, "2nd").header.Get("X-Next-Token")
		a.call("GET /secrets?nextToken="+next, "").want(http.StatusOK, `[{"secretID":"`+made.SecretID)
		a.send("GET /secrets/my-key", "", "X-API-Key", rivalKey).want(http.StatusNotFound)
		a.call("DELETE /secrets/my-key", "").want(http.StatusNoContent)
		a.call("DELETE /secrets/"+made.SecretID, "").want(http.StatusNotFound)
		a.call("POST /secrets/my-key", `{"value": "two"}`).want(http.StatusNotFound)
	})
}
