package snapd_test

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/storage/stash"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
)

// fixtureV2 has what format 2 adds; see the README beside it.
const fixtureV2 = "../../../testdata/v2"

func copyFixtureV2(t *testing.T) *testenv.Env {
	env := testenv.Dir(t)
	must(0, os.CopyFS(env.Config.URL, os.DirFS(fixtureV2+"/store")))
	return env
}

func TestFixtureOfFormat2Workspaces(t *testing.T) {
	s := newShell(t, copyFixtureV2(t))
	head := string(must(os.ReadFile(s.env.Config.URL + "/ns/default/heads/work")))
	contains(t, head, `"format":2`, `"borrowings":`, `"paged":true`)
	s.wsfs("gc", "--grace", "0")
	s.wsfs("fsck", "--data")

	large := []byte(s.wsfs("cat", "work@plain", "large"))
	for _, page := range []int{3, 4, 20} {
		copy(large[page*4096+10:], "changed")
	}
	equal(t, "the first file with the changes", fmt.Sprintf("%x  -\n", sha256.Sum256(large)), string(must(os.ReadFile(fixtureV2+"/large.sha256"))))
	equal(t, "the file with its changed pages", s.wsfs("cat", "work", "large") == string(large), true)
	equal(t, "what has changed", s.wsfs("diff", "work@plain", "work"), "modified  large (content, mtime)\nadded     note\n")
	contains(t, s.wsfs("persist", "work", "-", "--compression", "none"), "user:5:rw-", "group:6:r-x", "whiteout")
}

func TestFixtureOfFormat2Log(t *testing.T) {
	s := newShell(t, testenv.Dir(t))
	must(0, os.CopyFS(s.env.Config.URL, os.DirFS(fixtureV2+"/synced")))
	contains(t, string(must(os.ReadFile(s.env.Config.URL+"/ns/default/heads/synced"))), `"format":2`, `"log_blobs":`, `"log_compressed":true`)
	s.wsfs("gc", "--grace", "0")
	s.wsfs("fsck", "--data")
	var want []byte
	for n := range 10_000 {
		want = fmt.Appendln(want, n+1)
	}
	equal(t, "the file that was synced", s.wsfs("cat", "synced", "numbers") == string(want), true)
}

func TestFixtureOfFormat2Ancestors(t *testing.T) {
	s := newShell(t, testenv.Dir(t))
	must(0, os.CopyFS(s.env.Config.URL, os.DirFS(fixtureV2+"/merged")))
	contains(t, string(must(os.ReadFile(s.env.Config.URL+"/ns/default/heads/into"))), `"format":2`, `"forked":true`, `"partial":true`)
	s.wsfs("gc", "--grace", "0")
	s.wsfs("fsck", "--data")
	s.wsfs("merge", "from", "into")
	equal(t, "the merged files", s.wsfs("cat", "into", "a")+s.wsfs("cat", "into", "b"), "2\n1\n")
}

func copyGatheredFixture(t *testing.T) *shell {
	s := newShell(t, testenv.Dir(t))
	must(0, os.CopyFS(s.env.Config.URL, os.DirFS(fixtureV2+"/gathered")))
	return s
}

func TestFixtureOfFormat2GatheredPacks(t *testing.T) {
	s := copyGatheredFixture(t)
	packs := must(os.ReadDir(s.env.Config.URL + "/ns/default/packs"))
	equal(t, "the objects among the packs", len(packs), 2)
	contains(t, packs[0].Name()+" "+packs[1].Name(), ".gathered", "forwarding")
	s.wsfs("gc", "--grace", "0")
	s.wsfs("fsck", "--data")
	equal(t, "a file of each writer", s.wsfs("cat", "gathered@a3", "a2")+s.wsfs("cat", "gathered", "b10"), "a2\nb10\n")
	equal(t, "what has changed", s.wsfs("diff", "gathered@a10", "gathered@b1"), "added     b1\n")
}

func TestTheReleaseRefusesGatheredPacksAndDeletesNone(t *testing.T) {
	testenv.Long(t)
	testenv.ReleasedWsfs(t) // before any deadline starts
	s := copyGatheredFixture(t)
	before := digestOfTree(s.env.Config.URL + "/ns/default/packs")
	for _, args := range [][]string{{"cat", "gathered", "a1"}, {"fork", "gathered@a1", "fork"}, {"gc", "--grace", "0"}} {
		contains(t, s.released(1, args...), "newer", "upgrade")
	}
	// It can collect again once no head has format 2, and still leaves alone what it does not know.
	s.wsfs("rm", "gathered")
	s.released(0, "gc", "--grace", "0")
	equal(t, "the packs' digest", digestOfTree(s.env.Config.URL+"/ns/default/packs"), before)
}

func TestFixtureOfFormat2Sandboxes(t *testing.T) {
	testenv.Long(t)
	config := newPolicy(t, "ports: {domain: localhost}")
	d := newShell(t, copyFixtureV2(t), "SNAPD_SECRET_KEYS=the-key-of-the-fixture-is-no-secret").serve("--config", config.path("config.yaml"))
	contains(t, d.recordOf("box"), `"own_secrets":`, `"sealed_env":`, `"authority":`, `"wanted":`, `"ttl_from_ns":`, `"indexed":true`)
	secrets := decode[[]client.Secret](d.snapd("secret", "list", "--json"))
	equal(t, "the secrets", fmt.Sprintln(secrets[0].Hosts, secrets[1].Variable, secrets[1].Labels), "[bound.invalid] PLAIN map[purpose:fixture]\n")
	all := decode[[]client.Checkpoint](d.snapd("checkpoint", "list", "--label", "purpose=fixture", "--json"))
	equal(t, "the checkpoints", fmt.Sprintln(len(all), all[0].Kind, all[1].Name, all[1].Kind, all[1].Cold, all[1].Sandbox), "2 replaced saved user true box\n")

	// The image has no program of its own.
	busybox := tarOf(map[string]string{"busybox": string(must(os.ReadFile(must(boot.FindBusybox()))))})
	d.snapd("start", "box")
	d.snapd("create", "undone", "--from", all[0].Name)
	for name, want := range map[string]string{"box": "saved\nsaved\n", "undone": "later\nlater\n"} {
		d.run(busybox, "snapd", "hydrate", name, "-", "--merge")
		equal(t, "what "+name+" sees", d.snapd("exec", name, "--", "/workspace/busybox", "cat", "/etc/motd", "/note", "/workspace/note"), "from the image\n"+want)
	}

	contains(t, d.snapd("exec", "box", "--", "/workspace/busybox", "env"), "PLAIN=plain-value\n", "BOUND=snapd_placeholder_", "VAR=env-value\n")
	box := decode[client.Sandbox](d.snapd("status", "box", "--json"))
	equal(t, "it has had to replace its authority", strings.Contains(fmt.Sprint(box.Notices), "authority"), false)
	equal(t, "what was updated", fmt.Sprintln(box.MemoryMiB, box.DiskBytes>>20, box.Egress, box.TTLSeconds/3600, box.OnTTL, box.AutoResume),
		"320 128 [192.0.2.0/24] 1000 pause never\n")
	contains(t, d.snapd("ports", "box", "--json"), "80-"+box.ID+".localhost", "PORT-"+box.ID+".localhost", "Traffic-Token")

	t.Run("what E2B's calls have stored", func(t *testing.T) {
		made := decode[[]client.Sandbox](d.snapd("list", "--label", "purpose=e2b", "--json"))[0]
		contains(t, d.recordOf(made.Name), `"add_user":"user"`, `"work_dir":"/home/user"`, `"headers":`)
		contains(t, visit(d.url+"/sandboxes/"+made.ID), `{"autoResume":true,"onTimeout":"pause"}`, `[{"name":"volume","path":"/data"}]`, `"rule.invalid"`)
		equal(t, "the volume's file", d.wsfs("cat", "volume", "note"), "in the volume")
		app := decode[struct{ BuildID string }](strings.TrimPrefix(visit(d.url+"/v2/templates/app"), "200 "))
		contains(t, visit(d.url+"/templates/app/builds/"+app.BuildID+"/status"), `"status":"error"`, `"step":"base"`, `"level":"error"`, "No Image")
	})
}

func TestFixtureOfFormat2Upload(t *testing.T) {
	store := must(volume.NewStore(copyFixtureV2(t).Open(t), "store", volume.Config{StateDir: t.TempDir()}))
	defer store.Close()
	archive := must(stash.Open(t.Context(), store, fmt.Sprintf("%x", sha256.Sum256([]byte("app/1")))))
	contains(t, string(must(io.ReadAll(archive))), "etc/motd", "from the image")
}
