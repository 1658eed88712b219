package snapd_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/wire"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/vmimage/boot"
	"wsfs/snapshot"
)

// fixtureV1 is what the first release stored; see its README.
const fixtureV1 = "../../../testdata/v1"

// digestOfTree covers the names and bytes of a directory's files, but for those
// beneath the names to skip.
func digestOfTree(dir string, skip ...string) string {
	hash, files := sha256.New(), os.DirFS(dir)
	must(0, fs.WalkDir(files, ".", func(path string, entry fs.DirEntry, err error) error {
		for _, name := range skip {
			if strings.HasPrefix(path, name) {
				return err
			}
		}
		if err == nil && !entry.IsDir() {
			fmt.Fprintf(hash, "%s %x\n", path, sha256.Sum256(must(fs.ReadFile(files, path))))
		}
		return err
	}))
	return fmt.Sprintf("%.16x", hash.Sum(nil))
}

func TestFixtureIsNeverRegenerated(t *testing.T) {
	equal(t, "the digest of "+fixtureV1, digestOfTree(fixtureV1, "make.sh"), "4be0fe6bd897c5a815bfc8340f6acda2")
}

// copyFixture returns a copy of the store, and a host that has the dead writers'
// journals.
func copyFixture(t *testing.T) (*testenv.Env, *hosts.Host) {
	env := testenv.Dir(t)
	h := hosts.New(t, env)
	must(0, os.CopyFS(env.Config.URL, os.DirFS(fixtureV1+"/store")))
	must(0, os.CopyFS(h.StateDir, os.DirFS(fixtureV1+"/state")))
	return env, h
}

func TestFixtureWorkspaces(t *testing.T) {
	testenv.RequireMount(t)
	testenv.Tool(t, "getfattr")
	env, h := copyFixture(t)
	// It has no journals, so it sees only what the store has.
	stranger := hosts.New(t, env)
	stranger.Run("fsck", "--data")
	equal(t, "a file in a head's log", stranger.Run("cat", "crashed", "synced"), "synced\n")
	contains(t, stranger.Try("cat", "crashed", "journaled").Stderr, "not found")
	contains(t, stranger.Try("ls", "deleted").Stderr, "not found")

	var kinds []string
	for _, workspace := range []string{"work", "fork", "replaced"} {
		for _, s := range decode[[]snapshot.Info](stranger.Run("log", workspace, "--json")) {
			kinds = append(kinds, fmt.Sprint(workspace, " ", s.Kind, " ", s.Labels))
			if s.Kind == "replaced" {
				equal(t, "what the restore replaced", stranger.Run("cat", "work@"+s.Name, "hello"), "replaced\n")
			}
		}
	}
	equal(t, "snapshots", strings.Join(kinds, ", "), "work user map[purpose:fixture], work replaced map[], replaced takeover map[]")
	equal(t, "the fork's change", stranger.Run("diff", "work", "fork"), "added     only-here\n")

	archive := fixtureV1 + "/first.tar.zst"
	stranger.Run("hydrate", "unpacked", archive, "--sha256", fmt.Sprintf("%x", sha256.Sum256(must(os.ReadFile(archive)))))
	equal(t, "what the archive lacks", stranger.Run("diff", "work@first", "unpacked"), "removed   socket\n")

	// The dead writer's lease has run out, unless this host's clock says otherwise.
	m := h.Mount("crashed", "--take-over")
	equal(t, "the replayed journal", h.Shell(m.Dir, "cat synced journaled"), "synced\njournaled\n")
	m.Unmount()
	list := h.Run("list")
	recovery := regexp.MustCompile(`replaced-recovered-\w+`).FindString(list)
	contains(t, list, "fork of work", "recovery of replaced")
	equal(t, "the replaced writer's files", stranger.Run("cat", recovery, "synced")+stranger.Run("cat", recovery, "journaled"), "synced\njournaled\n")
	equal(t, "what its successor lacks and has", stranger.Run("diff", recovery, "replaced"), "removed   journaled\nadded     successor\n")

	// This release writes to it, and its collector spares all that is in use.
	h.Run("restore", "work@first")
	equal(t, "the restored tree", h.Run("diff", "work@first", "work"), "")
	history := decode[[]snapshot.Info](h.Run("log", "work", "--json"))
	h.Run("gc", "--grace", "0")
	h.Run("fsck", "--data")
	for spec, expected := range map[string]string{"work@first": "work@first", "work@" + history[2].Name: "work", "fork": "fork"} {
		m := hosts.New(t, env).Mount(spec, "--read-only", "--owner", "0:0")
		got := h.Shell(m.Dir, string(must(os.ReadFile("../../../testdata/describe.sh"))))
		if want := string(must(os.ReadFile(fixtureV1 + "/expected/" + expected + ".txt"))); got != want {
			t.Errorf("%s is not as in expected/%s.txt:\n%s", spec, expected, got)
		}
		m.Unmount()
	}
}

func TestFixtureSandbox(t *testing.T) {
	testenv.Long(t)
	env, _ := copyFixture(t)
	d := newDaemon(t, env)
	contains(t, d.snapd("image", "list"), "fixture.invalid/tiny:1")
	list := decode[[]client.Sandbox](d.snapd("list", "--label", "purpose=fixture", "--json"))
	equal(t, "sandboxes", len(list), 1)
	box := list[0]
	equal(t, "the record", fmt.Sprintln(box.Name, box.State, box.Image, box.MemoryMiB, box.DiskBytes>>20, box.User, box.ReadOnlyPaths, box.TTLSeconds),
		"box stopped fixture.invalid/tiny:1 256 64 app [locked] 86400\n")

	// The image has no program of its own.
	d.run(tarOf(map[string]string{"busybox": string(must(os.ReadFile(must(boot.FindBusybox()))))}), "snapd", "hydrate", "box", "-", "--merge")
	d.snapd("start", "box")
	equal(t, "what the guest sees", d.snapd("exec", "box", "--", "/workspace/busybox", "sh", "-ec",
		`./busybox cat /etc/motd /note note; echo $FROM_IMAGE $FROM_RECORD $USER; echo >locked || echo refused`),
		"from the image\non the root disk\nin the private workspace\n1 2 app\nrefused\n")
	d.snapd("rm", "box")
}

func TestFixtureInNewerFormatsIsRefused(t *testing.T) {
	const ns = "ns/default/"
	// patch changes each file that matches, within the store or the state directory.
	patch := func(dir, pattern string, change func([]byte) []byte) {
		for _, path := range must(filepath.Glob(filepath.Join(dir, pattern))) {
			must(0, os.WriteFile(path, change(must(os.ReadFile(path))), 0o600))
		}
	}
	replacing := func(pattern, with string) func([]byte) []byte {
		return func(data []byte) []byte { return regexp.MustCompile(pattern).ReplaceAllLiteral(data, []byte(with)) }
	}
	formatTwo := replacing(`"format":1`, `"format":2`)
	formatThree := replacing(`"format":1`, `"format":3`) // for what has a format 2
	inStore := func(pattern string, change func([]byte) []byte) func(*shell) {
		return func(s *shell) { patch(s.env.Config.URL, pattern, change) }
	}
	inHead := func(change func([]byte) []byte) func(*shell) {
		return inStore(ns+"heads/work", func(head []byte) []byte {
			head = change(head[:len(head)-4])
			return binary.BigEndian.AppendUint32(head, wire.Checksum(0, head))
		})
	}
	// withNode makes a member of the head refer to a new node with one entry.
	withNode := func(member string, version byte, key, value string) func(*shell) {
		return func(s *shell) {
			node := wire.AppendBytes(wire.AppendBytes([]byte{version, 0, 1}, key), value)
			w := s.openStore().Packs().NewWriter(s.t.Context(), func() pack.ID { return pack.ID{Epoch: 1} }, func() {})
			defer w.Close()
			ref := must(w.Add(pack.Sum(node), node))
			must(0, w.Flush())
			inHead(replacing(`"`+member+`":"[^"]*"`, fmt.Sprintf(`%q:%q`, member, must(ref.MarshalText()))))(s)
		}
	}

	for name, c := range map[string]struct {
		upgrade func(*shell)
		args    string
	}{
		"store":     {inStore(objstore.MarkerKey, replacing(`"version":1`, `"version":2`)), "list"},
		"head":      {inHead(formatThree), "rm work"},
		"feature":   {inHead(replacing(`"format":1`, `"format":1,"requires":["encryption"]`)), "snapshot work new"},
		"node":      {withNode("ref", 2, "key", "value"), "ls work"},
		"snapshot":  {withNode("snapshots", 1, "first", `{"format":2}`), "log work"},
		"pack":      {inStore(ns+"packs/*", replacing("\x01wsfspak$", "\x02wsfspak")), "fsck work"},
		"condemned": {inStore(ns+"gc/condemned", formatTwo), "gc --grace 0"},
		"pin": {func(s *shell) {
			must(s.env.Open(s.t).Put(s.t.Context(), ns+"pins/0000000000000001", []byte(`{"format":3}`), objstore.Condition{}))
		}, "gc --grace 0"},
	} {
		t.Run(name, func(t *testing.T) {
			env, _ := copyFixture(t)
			s := newShell(t, env)
			c.upgrade(s)
			const collectorsLease = ns + "heads/_gc.lease"
			before := digestOfTree(env.Config.URL, collectorsLease)
			o := s.try(nil, "wsfs", strings.Fields(c.args)...)
			equal(t, "the exit status", o.status, 1)
			contains(t, o.stderr, "newer", "upgrade")
			equal(t, "the store's digest", digestOfTree(env.Config.URL, collectorsLease), before)
		})
	}

	t.Run("journal", func(t *testing.T) {
		_, h := copyFixture(t)
		patch(h.StateDir, "workspaces/*/*/*/*/*.log", func(segment []byte) []byte {
			return bytes.Replace(segment, []byte("wsfsjnl\x01"), []byte("wsfsjnl\x02"), 1)
		})
		before := digestOfTree(h.StateDir + "/workspaces")
		r := h.Try("snapshot", "replaced", "new")
		equal(t, "the exit status", r.Code, 1)
		contains(t, r.Stderr, "newer", "upgrade")
		equal(t, "the journals' digest", digestOfTree(h.StateDir+"/workspaces"), before)
	})

	t.Run("sandbox", func(t *testing.T) {
		env, _ := copyFixture(t)
		d := newDaemon(t, env)
		d.editSaved("box", "vm.json", `"format":1`, `"format":3`)
		refused := func(args ...string) {
			t.Helper()
			contains(t, d.try(nil, "snapd", append(args, "--json")...).stdout, string(client.CodeIncompatible), "has format", "upgrade")
		}
		refused("start", "box")
		equal(t, "the state", d.state("box"), client.Stopped)
		patch(env.Config.URL, ns+"images/*", formatTwo)
		patch(env.Config.URL, ns+"sandboxes/box", replacing(`"format":\d`, `"format":3`))
		const events = ns + "events/" // those of the start may still be on their way
		before := digestOfTree(env.Config.URL, events)
		refused("image", "rm", "fixture.invalid/tiny:1")
		refused("rm", "box")
		equal(t, "the store's digest", digestOfTree(env.Config.URL, events), before)
	})
}
