package api

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"wsfs/client"
)

func useSecrets(c *cluster, n *node) {
	set := must(n.SetSecret(ctx, "token", client.SecretSpec{Value: "hush", Variable: "TOKEN", Hosts: []string{"a.test"}, Labels: labels, IfAbsent: true}))
	set.Notices = nil
	c.Equal([]any{must(n.Secret(ctx, "token")), must(n.Secrets(ctx))}, []any{set, []client.Secret{set}})
	c.Equal(must(n.SetSecret(ctx, "token", client.SecretSpec{Value: "kept"})).Hosts, []string{"a.test"})
	cleared := must(n.SetSecret(ctx, "token", client.SecretSpec{Value: "bare", Hosts: []string{}, Labels: map[string]string{}, IfExists: true}))
	c.Equal([]any{len(cleared.Hosts), len(cleared.Labels), cleared.Variable, cleared.Version}, []any{0, 0, "TOKEN", int64(3)})
	c.Equal(must(n.RemoveSecret(ctx, "token")), client.RemovedSecret{Removed: "token"})
	c.want(n.call("GET /v1/secrets", ""), http.StatusOK, "[]")
}

func TestNoRefusalOfASecretQuotesIt(t *testing.T) {
	inCluster(t, func(c *cluster) {
		n := c.start("a")
		for _, call := range [][2]string{
			{"TOKEN=hush", `{"value":"hush"}`}, {"T", `{"value":"hush\u0000"}`}, {"T", `{"value":["hush"]}`}, {"T", `{"value":"hush"`},
			{"T", `{"value":"hush","typo":"hush"}`}, {"T", `{"value":"hush\n","hosts":["a.test"]}`}, {"T", `{"value":"v","variable":"A=hush"}`},
			{"T", `{"value":"v","hosts":["https://me:hush@a.test"]}`}, {"T", `{"value":"` + strings.Repeat("hush", 9000) + `"}`},
		} {
			reply := n.call("PUT /v1/secrets/"+call[0], call[1])
			c.want(reply, http.StatusBadRequest)
			c.Equal(strings.Contains(reply.body, "hush"), false)
		}
		c.Contains(errorOf(n.SetSecret(ctx, "T", client.SecretSpec{Value: "\xff"})).Error(), "UTF-8")
		must(n.SetSecret(ctx, "T", client.SecretSpec{Value: "hush"}))
		entries := n.daemon.Audited("set-secret")
		c.Equal([]any{entries[len(entries)-1].Target, strings.Contains(fmt.Sprint(entries), "hush")}, []any{"T", false})
	})
}
