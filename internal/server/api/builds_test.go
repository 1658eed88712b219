package api

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/tarutil"
)

func buildSpec(name, dockerfile string) client.BuildSpec {
	return client.BuildSpec{Spec: client.Spec{Name: name, Labels: labels}, Dockerfile: dockerfile}
}

// useBuilds is the part of TestEveryRoute for this route.
func useBuilds(c *cluster, n *node) {
	var log string
	spec := buildSpec("built", "FROM busybox:host\nEXPOSE 80\nCOPY note /\nRUN cat /note")
	made := must(n.Build(ctx, spec, c.Tar(files{"note": "copied\n"}), func(e client.BuildEvent) { log += e.Note + e.Step + string(e.Data) }))
	c.Contains(log, "EXPOSE is ignored", "FROM busybox:host", "COPY note /", "RUN cat /note", "copied\n")
	c.Equal([]any{made.Name, made.Labels}, []any{"built", labels})
}

func TestABuildIsAuditedAndKeepsToThePolicy(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "images: ['busybox:host']")
		red := a.withKey("red")
		c.wantError(errorOf(red.Build(ctx, buildSpec("out", "FROM other"), nil, nil)), 403, client.CodeForbidden, "namespaces.red.images")
		a.wantAudited("build", "denied forbidden", labels)
		reaching := buildSpec("out", "FROM busybox:host")
		reaching.Egress = []string{"elsewhere.test"}
		c.wantError(errorOf(red.Build(ctx, reaching, nil, nil)), 403, client.CodeForbidden, "namespaces.red.egress")

		failing := buildSpec("out", "FROM busybox:host\nRUN echo private")
		failing.Start = "echo private"
		c.wantError(errorOf(red.Build(ctx, failing, nil, nil)), 422, client.CodeCannotRun, "--start", "private")
		step := a.daemon.Audited("build-step")[0]
		c.Equal([]any{step.Actor, step.Target, step.Sandbox != ""}, []any{"red", "out line 2", true})
		a.wantAudited("build-end", "failed cannot_run", labels)
		c.Equal(strings.Contains(fmt.Sprint(a.daemon.Audited("")), "private"), false)
	})
}

func TestABuildsRequestIsChecked(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		const spec = `{"name": "out", "dockerfile": "FROM busybox:host"}`
		c.want(a.call("POST /v1/builds", ""), 400, "one line of JSON")
		c.want(a.call("POST /v1/builds", `{"docker_file": ""}`), 400, "docker_file")
		c.want(a.call("POST /v1/builds", spec+"\nno archive"), 422, string(client.CodeUnsafeTar))
		c.want(a.call("POST /v1/builds", spec), 200, `"checkpoint":{"name":"out"`)
		c.want(a.call("POST /v1/builds", spec), 409, "--replace")
	})
}

func TestABuildEndsWhenItsCallerHangsUp(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		brief, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		c.Equal(errorOf(a.Build(brief, buildSpec("out", "FROM busybox:host\nRUN sleep 9999"), c.Tar(files{"a": ""}), nil)), context.DeadlineExceeded)
		c.Pass(time.Second)
		c.Equal(len(must(a.Sandboxes(ctx))), 0)
	})
}

func TestBuildDirSendsNothingThatIsIgnored(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, dir := c.start("a"), c.TempDir()
		for name, text := range (files{
			"Dockerfile": "FROM busybox:host\nCOPY . /all\nRUN ls /all; ls /all/logs", ".dockerignore": "\ufeff*.pem\r\nlogs\r\n!**/keep\r\n.*\r\nother*",
			"key.pem": "private", "logs/old": "private", "logs/keep": "", ".git/config": "private",
			"other": "FROM busybox:host\nCOPY key.pem /", "other.dockerignore": "",
		}) {
			c.Check(os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
			c.Check(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
		}
		var sent strings.Builder
		a.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
			r.Body = io.NopCloser(io.TeeReader(r.Body, &sent))
			daemon.ServeHTTP(w, r)
		})
		var output string
		must(a.BuildDir(ctx, buildSpec("out", ""), dir, "", func(e client.BuildEvent) { output += string(e.Data) }))
		c.Equal(strings.Fields(output), []string{"Dockerfile", "logs", "keep"})
		_, archive, _ := strings.Cut(sent.String(), "\n")
		c.Equal(must(tarutil.Validate(ctx, strings.NewReader(archive), tarutil.ReadOptions{})).Files, int64(2))

		c.Check(errorOf(a.BuildDir(ctx, buildSpec("other", ""), dir, filepath.Join(dir, "other"), nil)))
	})
}
