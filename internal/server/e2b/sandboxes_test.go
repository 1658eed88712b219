package e2b_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/testenv"
	"wsfs/sandbox/model"
)

func TestCreateGetAndKill(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, other := c.start("a"), c.start("b")
		b := a.create(`"timeout": 60, "metadata": {"team": "red"}, "envVars": {"A": "b"}, "cpuCount": 2, "memoryMB": 256`).via(other)
		c.Equal([]string{b.Domain, b.sh("echo $A; pwd; id")}, []string{"box.test", "b\n/home/user\n1000:1000\n"})
		c.Equal(must(a.Get(ctx, b.ID)).ID, b.ID)

		c.Pass(10 * time.Second)
		var info struct{ StartedAt, EndAt time.Time }
		b.control("GET /sandboxes/ID", "").want(http.StatusOK, b.ID, `"templateID":"base"`, `"state":"running"`, `"cpuCount":2,"memoryMB":256`,
			`{"team":"red"}`, `"pausedRetentionSeconds":null,"expiresAt":null`, b.AccessToken).into(&info)
		c.Equal(info.EndAt.Sub(info.StartedAt).Round(time.Second), time.Minute)

		b.call("GET /health", "").want(http.StatusNoContent)
		b.control("DELETE /sandboxes/ID", "").want(http.StatusNoContent)
		b.control("DELETE /sandboxes/ID", "").want(http.StatusNotFound, `{"code":404,`)
		b.control("GET /sandboxes/ID", "").want(http.StatusNotFound)
		c.Equal(b.call("GET /health", "").want(http.StatusBadGateway, `{"code":502,`, "was not found").header.Get("Should-Retry"), "false")

		for _, action := range []string{"e2b-create-sandbox", "e2b-get-sandbox", "e2b-kill-sandbox"} {
			e := a.Audited(action)[0]
			c.Equal([]any{e.Actor, e.Sandbox, e.Labels["team"], e.Outcome}, []any{ourKey, b.ID, "red", "ok"})
		}
	})
}

func TestCreateRefusesWhatItCannotHonour(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a", "caps: {cpus: 1}")
		for body, want := range map[string]string{
			`{}`: "templateID", `{"templateID": "base", "iam": {"a": 1}}`: `field \"iam\"`, `{"timeout": "1"}`: "timeout",
			`{"templateID": "base", "timeout": -1}`: "timeout", `{"timeout": 99999999999}`: "timeout", `{`: "JSON", `{} {}`: "JSON",
		} {
			a.call("POST /sandboxes", body).want(http.StatusBadRequest, `{"code":400,`, want)
		}
		a.call("POST /sandboxes", `{"templateID": "base", "cpuCount": 2}`).want(http.StatusForbidden, "caps.cpus")
		a.call("POST /sandboxes", `{"templateID": "other"}`).want(http.StatusForbidden, "images")
		a.call("POST /sandboxes/x/dance", "").want(http.StatusNotImplemented, "/sandboxes/x/dance")
		c.Equal(len(must(a.List(ctx))), 0)
	})
}

func TestTheInternetIsWhatThePolicyGives(t *testing.T) {
	inCluster(t, func(c *cluster) {
		egress := func(n *node, fields string) []string {
			return append([]string{}, must(n.Get(ctx, n.create(fields).ID)).Egress...)
		}
		withDefault := c.start("a", "egress: [a.test]", "defaults: {egress: [b.test]}")
		c.Equal(egress(withDefault, `"allow_internet_access": true`), []string{"b.test"})
		c.Equal(egress(withDefault, `"allow_internet_access": false`), []string{})
		c.Equal(egress(c.start("b", "egress: [a.test]"), ""), []string{"a.test"})
		c.Equal(egress(c.start("c"), ""), []string{})
		c.Equal(egress(c.startWith("d", "", "default"), ""), []string{"*:*"})
	})
}

func TestACheckpointIsATemplate(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		source := a.create(`"templateID": "code-interpreter-v1"`)
		source.sh("write note kept")
		must(a.Checkpoints().Create(ctx, source.ID, model.CheckpointSpec{Name: "warm"}))
		b := a.create(`"templateID": "warm"`)
		c.Equal(b.sh("cat /home/user/note; id"), "kept\n1000:1000\n")
		b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"templateID":"warm"`)
		fork := must(a.Fork(ctx, b.ID, model.Spec{NameByID: true}))
		c.Equal(fork.Name, fork.ID)

		must(a.Create(ctx, model.Spec{Name: "ours"}))
		must(a.Checkpoints().Create(ctx, "ours", model.CheckpointSpec{Name: "cold", Cold: true}))
		c.Equal(a.create(`"templateID": "cold"`).sh("pwd; id"), "/workspace\n1000:1000\n")
	})
}

func TestAnImageCalledBaseComesBeforeTheAlias(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startWith("a", "", "default")
		for tag, name := range map[string]string{"base:latest": "", "other:1": "base"} {
			must(a.Images().Load(ctx, c.ImageArchive(tag, v1.Config{Env: []string{"FROM=" + tag}}), name))
			c.Equal(a.create("").sh("echo $FROM"), tag+"\n")
			c.Check(a.Images().Remove(ctx, "base"))
			c.Equal(a.create("").sh("echo $FROM"), "\n")
		}
	})
}

func TestOnlyAutoResumeWakesASandbox(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, other := c.start("a"), c.start("b")
		ends, sleeps := a.create(`"timeout": 5`), a.create(`"timeout": 5, "autoPause": true`)
		wakes := a.create(`"timeout": 5, "autoPause": true, "autoResume": {"enabled": true}`).via(other)
		c.Pass(time.Minute)
		ends.control("GET /sandboxes/ID", "").want(http.StatusNotFound)
		sleeps.call("GET /health", "").want(http.StatusBadGateway, "was not found")
		sleeps.control("GET /sandboxes/ID", "").want(http.StatusOK, `"state":"paused"`, `{"autoResume":false,"onTimeout":"pause"}`)
		wakes.call("GET /health", "").want(http.StatusNoContent)
		c.Equal(must(a.Get(ctx, wakes.ID)).Host, "b")
	})
}

func TestASandboxThatMovesDuringItsCreationIsMadeOnce(t *testing.T) {
	for _, config := range []string{"", "namespaces: {default: {images: ['busybox:host'], keys: [{name: us, sha256: '%x'}]}}"} {
		inCluster(t, func(c *cluster) {
			if config != "" {
				config = fmt.Sprintf(config, sha256.Sum256([]byte(ourKey)))
			}
			a, other := c.startWith("a", config, "default"), c.startWith("b", config, "default")
			var moved atomic.Bool
			a.Objects.Before(func(_ context.Context, call testenv.Call) error {
				if _, name, isRecord := strings.Cut(call.Key, "/sandboxes/"); isRecord && call.Op == testenv.OpGet && a.Running() == 1 && !moved.Swap(true) {
					must(a.Pause(ctx, name))
					must(other.Resume(ctx, name))
				}
				return nil
			})
			b := a.create("")
			all := must(a.List(ctx))
			c.Equal([]any{len(all), all[0].ID, all[0].Host}, []any{1, b.ID, "b"})
		})
	}
}
