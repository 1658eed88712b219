package e2b_test

import (
	"net/http"
	"testing"
	"time"

	"wsfs/client"
)

// visit makes a request to the name that get_host returns.
func (b *box) visit(port string, header ...string) answer {
	return b.node.send("GET /page", "", append(header, "Host", port+"-"+b.ID+"."+b.Domain)...)
}

func TestPortsNeedTheTrafficTokenUnlessThePolicyAllowsPublicOnes(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		const header = "E2B-Traffic-Access-Token"
		must(b.node.rest.Detach(ctx, b.ID, client.Command{Script: "httpd 8000"}))
		b.visit("8000", header, b.TrafficToken).want(http.StatusOK, "GET /page")
		for _, token := range []string{"", b.AccessToken, b.node.create("").TrafficToken} {
			b.visit("8000", header, token).want(http.StatusForbidden, `{"code":403,`, header)
		}
		b.visit("8001", header, b.TrafficToken).want(http.StatusBadGateway, `{"code":502,`, "port is not open", b.ID, `"port":8001`)
		b.control("POST /sandboxes/ID/pause", "").want(http.StatusNoContent)
		b.visit("8000", header, b.TrafficToken).want(http.StatusBadGateway, "was not found")
		b.control("DELETE /sandboxes/ID", "").want(http.StatusNoContent)
		b.visit("8000", header, b.TrafficToken).want(http.StatusBadGateway, "was not found")
		b.node.call("POST /sandboxes", `{"templateID": "base", "network": {"allowPublicTraffic": true}}`).want(http.StatusForbidden, "allowPublicTraffic", "public_ports")
	})
}

func TestPublicPorts(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a", "public_ports: true")
		b := a.create(`"timeout": 5, "autoPause": true, "autoResume": {"enabled": true}`)
		must(a.rest.Detach(ctx, b.ID, client.Command{Script: "httpd 8000"}))
		c.Pass(10 * time.Second)
		b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"state":"paused"`, `"allowPublicTraffic":true`)
		b.visit("8000").want(http.StatusOK, "GET /page")
		a.create(`"network": {"allowPublicTraffic": false}`).visit("8000").want(http.StatusForbidden)
		c.startWith("b", "", "default").call("POST /sandboxes", `{"templateID": "base", "network": {"allowPublicTraffic": true}}`).want(http.StatusForbidden, "ports.domain")
	})
}
