package snapd_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// fakeDaemon returns a shell whose commands call handler.
func fakeDaemon(t *testing.T, handler http.HandlerFunc) *shell {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return newShell(t, testenv.Dir(t), "SNAPD_URL="+server.URL)
}

func TestSizesAndTimesInFlags(t *testing.T) {
	specs := make(chan client.Spec, 1)
	s := fakeDaemon(t, func(w http.ResponseWriter, r *http.Request) {
		var spec client.Spec
		must(0, json.NewDecoder(r.Body).Decode(&spec))
		specs <- spec
		must(0, json.NewEncoder(w).Encode(client.Sandbox{}))
	})
	s.snapd("create", "box", "--memory", "2G", "--ttl", "7d", "--idle-pause", "90 min", "--expire-paused", "2w", "-e", "A=1")
	spec := <-specs
	equal(t, "memory", spec.MemoryMiB, 2048)
	equal(t, "times", spec.Lifetime, client.Lifetime{TTLSeconds: 7 * 86400, IdlePauseSeconds: 5400, ExpirePausedSeconds: 14 * 86400})
	equal(t, "the variable", spec.Env["A"], "1")
	s.snapd("create", "box", "--memory", "512")
	equal(t, "a bare number", (<-specs).MemoryMiB, 512)

	contains(t, s.fails(2, "create", "box", "--ttl", "3600"), "--ttl", "with its unit")
	for _, flag := range []string{"--memory", "--disk", "--cpus"} {
		contains(t, s.fails(2, "create", "box", flag, "0"), flag, "cannot be 0")
	}
	contains(t, s.fails(2, "serve", "--listen", "127.0.0.1:0", "--cache-size", "0"), "cannot be 0")
	s.snapd("serve", "--workspace-quota", "0", "--lease", "1min", "--guest-timeout", "1min", "--snapshot-every", "1d",
		"--snapshot-keep-for", "30d", "--gc-every", "1w", "--gc-grace", "2d", "--help")
	for _, command := range []string{"exec", "run", "wait", "health"} {
		s.snapd(command, "--timeout", "1d", "--help")
	}
	s.snapd("expose", "--ttl", "7d", "--help")
}

func TestStatusShowsEverySetting(t *testing.T) {
	box := client.Sandbox{
		Name: "box", ID: "the-id", State: client.Running, Host: "the-host", Image: "the-image", User: "the-user",
		Workspace: "work@v1", ReadOnly: true, WorkspaceMode: client.Bridge, WorkspacePath: "/srv/work", ReadOnlyPaths: []string{".git"},
		Mounts: []client.Mount{{Source: "s3://data/in", Path: "/mnt/in", ReadOnly: true, Endpoint: "http://s3.test", Profile: "lab"}},
		Egress: []string{"a.test"}, Secrets: []string{"TOKEN"}, EnvNames: []string{"LANG"}, Labels: map[string]string{"b": "2", "a": "1"},
		MemoryMiB: 1536, CPUs: 3, DiskBytes: 20 << 30, Cold: true, RanSeconds: 61,
		Lifetime: client.Lifetime{IdlePauseSeconds: 300, TTLSeconds: 7 * 86400, ExpirePausedSeconds: 5400},
		Problems: []string{"a problem"}, Notices: []string{"a notice"},
	}
	s := fakeDaemon(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/sandboxes" {
			must(0, json.NewEncoder(w).Encode([]client.Sandbox{box}))
		} else {
			must(0, json.NewEncoder(w).Encode(box))
		}
	})
	contains(t, oneLine(s.snapd("status", "box")), "id the-id", "host the-host", "image the-image", "user the-user",
		"workspace work@v1 at /srv/work, bridge, read-only", "read-only .git", "mount s3://data/in at /mnt/in, read-only, endpoint http://s3.test, profile lab",
		"egress a.test", "secrets TOKEN", "env LANG", "label a=1 label b=2", "memory 1536M", "cpus 3", "disk 20G", "cold yes",
		"idle-pause 5m", "ttl 7d", "expire-paused 1h30m", "running time 1m1s", "problem a problem", "notice a notice")
	equal(t, "ls", s.snapd("ls"), s.snapd("list"))
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }
