package wsfs_test

import (
	"io"
	"strings"
	"testing"

	"github.com/creack/pty"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/snapshot"
)

func TestPatchesAndTheLogOfAPath(t *testing.T) {
	h := hosts.New(t, testenv.Dir(t))
	h.Run("hydrate", "ws", tarOf(t, "src/a", "one\n", "pic", "\x00", "same", ""))
	h.Run("snapshot", "ws", "one")
	h.Run("hydrate", "ws", tarOf(t, "src/a", "caf\xe9\r\n", "pic", "\x001", "same", "", "x.log", "3\n"))
	h.Run("snapshot", "ws", "two")

	const apply = "wsfs persist ws@one - | tar --zstd -x; wsfs diff ws@one ws --patch --exclude '*.log' 2>warning | git apply --whitespace=nowarn; cat src/a; ls; cat warning"
	expectIn(t, h.Shell(t.TempDir(), apply), "caf\xe9\r\npic\nsame\nsrc\nwarning\n", "leaves out 1 change")
	expect(t, "stat", h.Run("diff", "ws@one", "ws", "--stat", "--path", "./src/", "--path", "pic"),
		"+0      -0      modified  pic (binary)\n+1      -1      modified  src/a\n2 files changed, 1 line added, 1 removed\n")
	var changes []snapshot.Change
	h.JSON(&changes, "diff", "ws@one", "ws", "--patch", "--path", "/src/a")
	if len(changes) != 1 || changes[0].Additions != 1 || changes[0].PatchBase64 == "" || !strings.Contains(changes[0].Patch, "\n-one\n") {
		t.Errorf("the changes are %+v", changes)
	}
	fails(t, h, 1, "not_found", "diff", "ws@one", "ws", "--path", "scr")
	fails(t, h, 2, "invalid_argument", "diff", "ws@one", "ws", "--path", "../src")

	for path, want := range map[string]string{"same": "one", "x.log": "two"} {
		var list []snapshot.Info
		if h.JSON(&list, "log", "ws", "--path", path); len(list) != 1 || list[0].Name != want {
			t.Errorf("%s changed in %+v", path, list)
		}
	}

	for noColour, want := range map[string]string{"": "\x1b[32m+caf\\xe9\\r\x1b[m\r\n", "1": "\n+caf\\xe9\\r\r\n"} {
		screen, terminal, err := pty.Open()
		check(t, err)
		h.Shell(".", "TERM=xterm NO_COLOR="+noColour+" wsfs diff ws@one ws -p >"+terminal.Name())
		check(t, terminal.Close())
		shown, _ := io.ReadAll(screen) // it ends with EIO
		check(t, screen.Close())
		expectIn(t, string(shown), want)
	}
}
