package api

import (
	"fmt"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
)

// startTenants starts a daemon for the namespaces red and blue. The keys are "red", "blue", and
// "admin", which is an operator's in red.
func (c *cluster) startTenants(host, redRules string) *node {
	return c.startWith(host, fmt.Sprintf("namespaces: {red: {keys: [%s, %s], %s}, blue: {keys: [%s]}}",
		c.keyFor("red", false), c.keyFor("admin", true), redRules, c.keyFor("blue", false)), "red blue")
}

func TestWithoutKeysOnlyLocalProgramsAreServed(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		c.want(a.call("GET /v1/sandboxes", "", "Host", "localhost:1"), 200)
		c.want(a.call("GET /v1/sandboxes", "", "Host", "[::1]"), 200)
		c.want(a.call("GET /v1/sandboxes", "", "Host", "rebound.test"), 403, "only as localhost")
		c.want(a.call("GET /v1/sandboxes", "", "Origin", "null"), 403, "web pages")
		c.want(a.call("GET /v1/sandboxes", "", "Sec-Fetch-Site", "cross-site"), 403, "web pages")
		a.wantAudited("GET /v1/sandboxes", "denied forbidden", nil)
	})
}

func TestAKeyLeadsOnlyIntoItsNamespace(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "")
		red, blue, admin := a.withKey("red"), a.withKey("blue"), a.withKey("admin")
		for _, key := range []string{"", "wrong"} {
			c.wantError(errorOf(a.withKey(key).Health(ctx)), 401, client.CodeUnauthorized)
		}
		for _, request := range []string{"GET /openapi.json", "POST /api/v1/rpc", "GET /a2a/v1/sandboxes"} {
			c.want(a.call(request, "", "Authorization", "Basic red"), 401)
			c.Equal(a.wantAudited(request, "denied unauthorized", nil).Actor, "anonymous")
		}
		for _, request := range []string{"GET /healthz", "GET /readyz", "GET /api/v1/health"} {
			c.want(a.call(request, ""), 200)
		}

		must(red.Create(ctx, client.Spec{Name: "box", Workspace: "work"}))
		c.wantError(errorOf(blue.Sandbox(ctx, "box")), 404, client.CodeNotFound)
		c.Equal([]int{len(must(blue.Sandboxes(ctx))), len(must(blue.Workspaces(ctx))), len(must(admin.Sandboxes(ctx)))}, []int{0, 0, 1})
		must(blue.Create(ctx, client.Spec{Name: "box", Workspace: "work"}))
		entry := a.wantAudited("create-sandbox", "ok", nil)
		c.Equal([]string{entry.Actor, entry.Namespace, entry.Sandbox, entry.Workspace}, []string{"blue", "blue", "box", "work"})

		const url = "s3://bucket/any.tar"
		for _, err := range []error{
			errorOf(red.PersistTo(ctx, client.OfSandbox("box"), url, client.PersistOptions{})),
			errorOf(red.HydrateFrom(ctx, client.OfSandbox("box"), url, client.HydrateOptions{})),
			errorOf(red.Export(ctx, "work", url, client.TransferOptions{})),
		} {
			c.wantError(err, 403, client.CodeForbidden, "namespaces.red.buckets")
		}

		c.wantError(errorOf(red.Drain(ctx)), 403, client.CodeForbidden, "operator")
		c.wantError(red.Undrain(ctx), 403, client.CodeForbidden, "operator")
		c.want(a.call("GET /v1/metrics", "", "Authorization", "Bearer red"), 403, "operator")
		a.daemon.Host.Refuse(fakevm.Save, fleet.ErrInjected)
		c.wantError(errorOf(admin.Drain(ctx)), 500, client.CodeFailed, "has paused 1 sandboxes, but not all", "in namespace red")
		a.daemon.Heal()
		c.Equal(must(admin.Drain(ctx)).Paused, []client.DrainedSandbox{{Namespace: "red", Name: "box"}})
	})
}

func TestAuditEntriesHaveTheLabelsInEveryState(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		a.wantAudited("create-sandbox", "ok", labels)
		a.sh(":")
		a.wantAudited("exec", "ok", labels)
		must(a.Pause(ctx, "box"))
		a.wantAudited("pause-sandbox", "ok", labels)
		c.wantError(errorOf(a.Run(ctx, "box", client.Command{Script: ":"})), 409, client.CodeWrongState)
		a.wantAudited("exec", "failed wrong_state", labels)
		must(a.Stats(ctx, "box"))
		a.wantAudited("get-stats", "ok", labels)
		a.persisted(client.OfSandbox("box"))
		a.wantAudited("download-sandbox", "ok", labels)
		c.Check(a.Remove(ctx, "box"))
		a.wantAudited("remove-sandbox", "ok", labels)
		c.wantError(errorOf(a.Sandbox(ctx, "box")), 404, client.CodeNotFound)
		a.wantAudited("get-sandbox", "failed not_found", nil)
		c.Equal(len(a.daemon.Audited("")), 9)
		c.Equal(a.daemon.Audited("job-end")[0].Job, a.daemon.Audited("exec")[0].Job)
	})
}

func TestAuditEntriesComeAtOnceAndHoldNoSecrets(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create()
		stream := async(func() error {
			return errorOf(a.Exec(ctx, "box", client.Command{Argv: []string{"sleep", "9", "hunter2"}}, client.Streams{}))
		})
		c.Pass(0)
		c.Equal(a.wantAudited("exec-stream", "ok", labels).Target, "sleep")
		c.Check(stream())

		withKeys := "user:hunter2@" + c.Bucket.Address()
		must(a.Run(ctx, "box", client.Command{Script: "echo hunter2", Env: map[string]string{"KEY": "hunter2"}}))
		c.wantError(errorOf(a.Create(ctx, client.Spec{Name: "new", Workspace: "s3://" + withKeys})), 400, client.CodeInvalid)
		c.wantError(errorOf(a.PullImage(ctx, withKeys+"/app")), 400, client.CodeInvalid)
		c.wantError(errorOf(a.Import(ctx, "work", "s3://"+withKeys, client.TransferOptions{})), 400, client.CodeInvalid)
		if all := fmt.Sprint(a.daemon.Audited("")); strings.Contains(all, "hunter2") {
			c.Fatal(all)
		}
	})
}
