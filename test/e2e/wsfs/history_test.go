package wsfs_test

import (
	"os"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/internal/testenv/trees"
	"wsfs/snapshot"
)

func TestSnapshotForkRestoreRemove(t *testing.T) {
	eachHolder(t, func(t *testing.T, env *testenv.Env, h *hosts.Host, m *hosts.Mount) {
		other := hosts.New(t, env)
		expect(t, "snapshot", h.Run("snapshot", "ws", "one", "--label", "run=7", "--label", "note=a=b, é"), "ws@one\n")
		fails(t, h, 1, "already_exists", "snapshot", "ws", "one")
		fails(t, h, 2, "invalid_argument", "snapshot", "ws", "two", "--label", "k=\xff")
		if m != nil {
			h.Shell(m.Dir, "printf after > old; printf x > later")
		} else {
			h.Run("hydrate", "ws", tarOf(t, "old", "after", "later", "x"))
		}
		h.Run("fork", "ws", "now")
		h.Run("fork", "ws@one", "then")
		fails(t, h, 1, "already_exists", "fork", "ws", "then")
		expect(t, "fork", other.Run("cat", "now", "old")+" "+other.Run("cat", "then", "/old"), "after before")

		var restored struct{ Kept string }
		h.JSON(&restored, "restore", "ws@one")
		expect(t, "restored", names(other, "ws")+" "+other.Run("cat", "ws", "old"), "old before")
		expect(t, "kept", names(other, "ws@"+restored.Kept), "later old")
		list := history(other, "ws")
		expect(t, "label", list[0].Name+" "+list[0].Kind+" "+list[0].Labels["note"], "one user a=b, é")
		expect(t, "last", list[len(list)-1].Name+" "+list[len(list)-1].Kind, restored.Kept+" replaced")
		expectIn(t, h.Run("log", "ws"), "one ", "run=7")

		frozen := other.Mount("ws@" + restored.Kept)
		expect(t, "mounted snapshot", content(t, frozen.Path("old")), "after")
		expectIn(t, other.Shell(frozen.Dir, "! LC_ALL=C touch new 2>&1"), "Read-only")

		h.Run("rm", "ws@one")
		for _, command := range []string{"rm", "restore", "ls"} {
			fails(t, h, 1, "not_found", command, "ws@one")
		}
		expect(t, "snapshots", len(history(h, "ws")), len(list)-1)
		if m != nil {
			fails(t, h, 1, "workspace_busy", "rm", "ws")
			m.Unmount()
		}
		h.Run("rm", "ws")
		fails(t, h, 1, "not_found", "log", "ws")
		h.Run("hydrate", "ws", tarOf(t, "again", ""))
		expect(t, "snapshots of the same name made anew", len(history(h, "ws")), 0)
		expect(t, "fork of a removed workspace", other.Run("cat", "then", "old"), "before")
		h.Run("fsck", "--data")
	})
}

func TestWorkspaceHeldByAnotherHost(t *testing.T) {
	env := testenv.MinIO(t)
	holder, h := hosts.New(t, env), hosts.New(t, env)
	m := holder.Mount("ws")
	holder.Shell(m.Dir, "printf one > f; printf same > g; wsfs snapshot ws one; printf two > f; printf same > g; sync f")
	expect(t, "last commit", h.Run("cat", "ws", "f"), "two")
	expectIn(t, h.Shell(".", "wsfs fork ws copy 2>&1"), "is held by process", "only what that has stored")
	expect(t, "a fork of a snapshot", h.Shell(".", "wsfs fork ws@one old 2>&1"), "forked old from ws@one\n")
	expect(t, "diff with its fork", h.Run("diff", "ws", "copy"), "")
	expect(t, "diff", h.Run("diff", "ws@one", "copy"), "modified  f (content, mtime)\nmodified  g (mtime)\n")
	expect(t, "persist", h.Shell(".", "wsfs persist ws - | tar --zstd -xOf - ./f"), "two")
	for _, args := range [][]string{{"snapshot", "ws", "two"}, {"restore", "ws@one"}, {"rm", "ws@one"}, {"rm", "ws"}, {"hydrate", "ws", tarOf(t, "x", "")}} {
		if f := fails(t, h, 1, "workspace_busy", args...); f.Holder == nil || f.Holder.PID != m.PID {
			t.Errorf("%q names the holder %v, want process %d", args, f.Holder, m.PID)
		}
	}
	holder.Shell(m.Dir, "echo more >> f; sync f")
	expect(t, "snapshots", len(history(h, "ws")), 1)
}

func TestConcurrentCommandsQueue(t *testing.T) {
	eachHolder(t, func(t *testing.T, _ *testenv.Env, h *hosts.Host, _ *hosts.Mount) {
		h.Shell(".", `for i in 1 2 3 4 5 6; do wsfs snapshot ws s$i & pids+=($!); done; for pid in "${pids[@]}"; do wait $pid; done`)
		expect(t, "snapshots", len(history(h, "ws")), 6)
	})
}

func TestRestoreOnAMountIsExact(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	m := h.Mount("ws")
	trees.Generate(t, m.Dir, 1, trees.Options{})
	first := trees.Scan(t, m.Dir)
	h.Run("snapshot", "ws", "first")
	h.Shell(m.Dir, `chmod -R u+w .; find . -type f -size -100 -exec truncate -s 77 {} +; find . -type l -delete
		mkdir moved; find . -mindepth 1 -maxdepth 1 -type d ! -name moved -exec mv -t moved {} +; rm huge; mkdir huge`)
	second := trees.Scan(t, m.Dir)
	h.Run("snapshot", "ws", "second")
	for range 2 {
		h.Run("restore", "ws@first")
		first.Check(t, m.Dir, 0)
		h.Run("restore", "ws@second")
		second.Check(t, m.Dir, 0)
	}
	h.Run("fsck", "--data")
}

func TestDiffNamesEachKindOfChange(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	m := h.Mount("ws")
	h.Shell(m.Dir, `umask 022; mkdir -p dir/sub gone; for f in edit mode move kind same dir/sub/f gone/f; do echo $f > $f; done
		wsfs snapshot ws one
		echo more >> edit; chmod 600 mode; mv move moved; mv dir tree; rm -r gone kind; ln -s x kind; mkdir new; touch new/f`)
	expect(t, "diff", h.Run("diff", "ws@one", "ws"), `modified  edit (content, mtime)
removed   gone/
removed   gone/f
modified  kind (type)
modified  mode (mode)
renamed   move -> moved
added     new/
added     new/f
renamed   dir -> tree/
`)
	h.Shell(".", "wsfs persist ws - | wsfs hydrate unrelated -")
	expect(t, "diff with a copy that shares no history", h.Run("diff", "ws", "unrelated", "--json"), "[]\n")
}

func TestLsAndCat(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	m := h.Mount("ws")
	big := noise(1, 2<<20+5)
	check(t, os.WriteFile(m.Path("big"), []byte(big), 0o600))
	h.Shell(m.Dir, "mkdir empty; ln -s big link; touch nothing; truncate -s 200000 hole")
	expect(t, "big file", h.Run("cat", "ws", "./empty/../big") == big, true)
	expect(t, "hole", h.Run("cat", "ws", "hole") == strings.Repeat("\x00", 200000), true)
	expect(t, "empty file", h.Run("cat", "ws", "nothing"), "")
	expect(t, "empty directory", h.Run("ls", "ws", "empty/", "--json"), "[]\n")
	expectIn(t, h.Run("ls", "ws"), "link -> big")
	var files []snapshot.File
	if h.JSON(&files, "ls", "ws", "big"); len(files) != 1 || files[0].Size != int64(len(big)) || files[0].Mode != 0o600 {
		t.Errorf("ls of a file: %+v", files)
	}
	fails(t, h, 1, "not_found", "cat", "ws", "missing")
	fails(t, h, 1, "not_found", "ls", "ws", "link/x")
	fails(t, h, 2, "invalid_argument", "cat", "ws", "empty")
	expectIn(t, fails(t, h, 2, "invalid_argument", "cat", "ws", "link").Message, `"big"`)
}
