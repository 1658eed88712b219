package wsfs_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/hosts"
	"wsfs/tarutil"
)

func TestDoubtfulArchivesTakeAFlag(t *testing.T) {
	eachHolder(t, func(t *testing.T, _ *testenv.Env, h *hosts.Host, _ *hosts.Mount) {
		whole := archives.Tar(archives.PAX("uid", "4294967295"), archives.Symlink("s", "f"), archives.HardLink("h", "s"))
		cut := tempFile(t, whole[:len(whole)-1024])
		expectIn(t, fails(t, h, 1, tarutil.ErrorCode, "hydrate", "ws", cut).Reason, "--allow-unterminated")
		expectIn(t, h.Run("hydrate", "ws", cut, "--allow-unterminated"), "members may be missing")
		h.Run("hydrate", "ws", cut, "--allow-unterminated", "--merge")

		zeros, rootOnly := tempFile(t, make([]byte, 10240)), tempFile(t, append(archives.Tar(archives.Dir("./")), make([]byte, 512)...))
		for _, args := range [][]string{{"hydrate", "ws", zeros}, {"hydrate", "ws", rootOnly}, {"hydrate", "new", zeros}, {"validate", zeros}} {
			expectIn(t, fails(t, h, 1, tarutil.ErrorCode, args...).Reason, "--allow-empty")
		}
		h.Run("hydrate", "ws", zeros, "--merge")
		expect(t, "names", names(h, "ws"), "h s")
		h.Run("hydrate", "ws", zeros, "--allow-empty")
		expect(t, "names", names(h, "ws"), "")
		h.Run("hydrate", "ws", rootOnly)

		ours := tempFile(t, []byte(h.Run("persist", "ws", "-")))
		h.Run("hydrate", "ws", tarOf(t, "f", ""))
		h.Run("hydrate", "ws", ours)
		expect(t, "names after our own empty archive", names(h, "ws"), "")
	})
}

func TestAKilledHydrateOfADirectoryIsNotArchived(t *testing.T) {
	h, dir := hosts.New(t, testenv.Dir(t)), t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "old"), nil, 0o644))
	expectIn(t, fails(t, h, 1, tarutil.ErrorCode, "hydrate", "--dir", dir, tempFile(t, make([]byte, 10240))).Reason, "--allow-empty")

	cmd := h.Command("hydrate", "--dir", dir, "-")
	stdin, err := cmd.StdinPipe()
	check(t, err)
	check(t, cmd.Start())
	// The write returns once more has been taken than the buffers on the way hold.
	_, err = stdin.Write(archives.Member{Name: "new", Data: strings.Repeat("x", 8<<20), Size: 1 << 30}.Append(nil))
	check(t, cmd.Process.Kill())
	check(t, err)
	expectIn(t, cmd.Wait().Error(), "killed")

	var s tarutil.Summary
	h.JSON(&s, "persist", "--dir", dir, filepath.Join(dir, "out.tar"))
	expect(t, "members, and patterns that matched nothing", [2]int64{s.Members, s.Unmatched.Count}, [2]int64{2, 0})
	expectIn(t, s.LeftOut.First[0].Path, ".wsfs-hydrate-")
}

func TestExcludeFrom(t *testing.T) {
	h := hosts.New(t, testenv.Dir(t))
	h.Run("hydrate", "ws", tarOf(t, "a.log", "", "keep.log", "", "src", ""))
	out, file := filepath.Join(t.TempDir(), "out.tar"), tempFile(t, []byte("\ufeff*.log\r\nnode_module/\r\n"))
	expectIn(t, h.Run("persist", "ws", out, "--exclude-from", file, "--exclude", "!keep.log"), "unmatched: node_module/: the pattern matched nothing")
	h.Run("hydrate", "ws", out)
	expect(t, "names", names(h, "ws"), "keep.log src")
	expectIn(t, fails(t, h, 2, "invalid_argument", "persist", "ws", out, "--exclude-from", tempFile(t, []byte("a\n./b\n"))).Message, "line 2")
	fails(t, h, 2, "invalid_argument", "persist", "ws", out, "--exclude-from", file+".absent")
}

func TestMistypedPlacesAreNotCreated(t *testing.T) {
	h, home := hosts.New(t, testenv.Dir(t)), t.TempDir()
	h.Vars = append(h.Vars, "HOME="+home)
	check(t, os.WriteFile(home+"/ignore", []byte("*.log\n"), 0o644))
	archive := tarOf(t, "a.log", "", "b", "")
	h.Run("hydrate", "--dir", "~/tree", archive)
	h.Run("persist", "--dir", "~/tree", "~/out.tar", "--exclude-from=~/ignore")
	expectIn(t, h.Run("validate", "~/out.tar"), "1 file")
	for name, cause := range map[string]string{home + "/out.tar ": "ends with a space", "s3:/bucket/key": "s3://BUCKET/KEY", home + "/out.tar\r": "carriage return"} {
		expectIn(t, fails(t, h, 2, "invalid_argument", "persist", "--dir", home+"/tree", name).Message, cause)
		expectIn(t, fails(t, h, 2, "invalid_argument", "hydrate", "--dir", name, archive).Message, cause)
	}
	expect(t, "names", h.Shell(home, "ls"), "ignore\nout.tar\ntree\n")
}
