package main

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"wsfs/client"
)

func TestOnlyTheFlagsThatAreGivenAreSent(t *testing.T) {
	for line, want := range map[string]string{
		"create new --from ready": `POST /v1/sandboxes {"name":"new","from":"ready"}`,
		"create new --share-mounts --local-disk --checkpoint-every 5m --recover": `POST /v1/sandboxes ` +
			`{"name":"new","share_mounts":true,"local_disk":true,"checkpoint_every_seconds":300,"recover":true}`,
		"fork box new": `POST /v1/sandboxes/box/fork {"name":"new"}`,
		"fork box new --mount= --egress= --secret=":    `POST /v1/sandboxes/box/fork {"name":"new","mounts":[],"egress":[],"secrets":[]}`,
		"fork box new --cold --cpus 2 -e A=1 --ttl 1m": `POST /v1/sandboxes/box/fork {"name":"new","cpus":2,"env":{"A":"1"},"cold":true,"ttl_seconds":60}`,
		"run --from ready true":                        `,"from":"ready","local_disk":true}`,

		"checkpoint create box ready --cold --label a=b": `POST /v1/sandboxes/box/checkpoints {"name":"ready","cold":true,"labels":{"a":"b"}}`,
		"checkpoint list --label a --sandbox box":        `GET /v1/checkpoints?label=a&sandbox=box `,
		"checkpoint show ready":                          `GET /v1/checkpoints/ready `,
		"checkpoint rm a b":                              "DELETE /v1/checkpoints/a \nDELETE /v1/checkpoints/b ",
		"rollback box ready --cold":                      `POST /v1/sandboxes/box/rollback {"checkpoint":"ready","cold":true}`,
	} {
		daemon := stub{status: http.StatusConflict, reply: `{"code":"busy","message":"refused"}`}
		_, err := daemon.run(t, strings.Fields(line)...)
		if got := strings.Join(daemon.requests, "\n"); err == nil || !strings.HasSuffix(got, want) {
			t.Errorf("%s: sent %s, and got the error %v; want %s", line, got, err, want)
		}
	}
}

func TestFlagsThatWouldDoNothingAreRefused(t *testing.T) {
	for line, want := range map[string]string{
		"run --recover true":             "unknown flag",
		"run --checkpoint-every 1m true": "unknown flag",
		"run --local-disk true":          "unknown flag",
		"fork box new --from ready":      "unknown flag",
		"fork box new --ttl 0":           "cannot turn --ttl off",
		"fork box new --recover=false":   "cannot turn --recover off",
		"create new --from=":             "--from needs a name",
		"checkpoint list --sandbox=":     "--sandbox needs a name",
	} {
		if _, err := runOnStub(t, http.StatusOK, "{}", strings.Fields(line)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}

func TestWhatIsPrintedOfCheckpoints(t *testing.T) {
	const box = `{"name":"box","state":"running","from":"base","last_checkpoint":"ready","checkpoint_every_seconds":300,"recover":true,"notices":["kept as old"]}`
	for _, c := range []struct {
		line, reply string
		want        []string
	}{
		{"status box", box, []string{"from base", "checkpoint-every 5m", "recover yes", "last checkpoint ready"}},
		{"rollback box ready", box, []string{"box is running notice: kept as old"}},
		{"checkpoint show ready", `{"kind":"user","env_names":["A","B"],"secrets":["KEY"]}`, []string{"kind user start warm", "secrets KEY env A B"}},
	} {
		out, err := runOnStub(t, http.StatusOK, c.reply, strings.Fields(c.line)...)
		for _, want := range c.want {
			if err != nil || !strings.Contains(strings.Join(strings.Fields(out), " "), want) {
				t.Errorf("%s: got %q and the error %v, want %q", c.line, out, err, want)
			}
		}
	}
}

func TestTheTableOfCheckpoints(t *testing.T) {
	now := time.Now()
	var out strings.Builder
	printCheckpoints(&out, []client.Checkpoint{
		{Name: "a", Kind: client.KindUser, Sandbox: "box", Image: "app", Created: now.Add(-100 * time.Second)},
		{Name: "b", Kind: client.KindReplaced, Cold: true, Sandbox: "box", Created: now.Add(time.Hour)},
		{Name: "c", Kind: client.KindTemplate, Image: "app", Created: now.Add(-77 * time.Hour)},
		{Name: "d", Problem: "it is\ndamaged"},
	}, now)
	const want = `NAME KIND START SOURCE AGE PROBLEM
a user warm box 1m40s -
b replaced cold box 0s -
c template warm app 3d -
d - - - - "it is\ndamaged"
`
	if got := strings.ReplaceAll(out.String(), "\t", " "); got != want {
		t.Errorf("got\n%s", got)
	}
}
