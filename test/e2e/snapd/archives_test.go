package snapd_test

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/tarutil"
)

func TestArchiveOptionsReachTheDaemon(t *testing.T) {
	d, dir := newDaemon(t, testenv.Dir(t)), t.TempDir()
	file := func(name string, data []byte) string {
		must(0, os.WriteFile(filepath.Join(dir, name), data, 0o644))
		return filepath.Join(dir, name)
	}
	whole := tarOf(map[string]string{"a.log": "", "a;b": "", "keep.log": "", ".wsfs-part-0123456789abcdef": ""})
	cut, zeros := file("cut", whole[:len(whole)-1024]), file("zeros", make([]byte, 10240))
	contains(t, d.fails(1, "hydrate", "--workspace", "w", cut), "--allow-unterminated")
	d.snapd("hydrate", "--workspace", "w", cut, "--allow-unterminated")
	contains(t, d.fails(1, "hydrate", "--workspace", "w", zeros), "--allow-empty")

	many := file("many", []byte(strings.Repeat("x\n", 11_000)))
	contains(t, d.fails(2, "persist", "--workspace", "w", dir+"/out.tar", "--exclude-from", many), "fewer than 10,000")
	patterns := file("patterns", []byte("*.log\r\ntypo\r\n"))
	s := decode[tarutil.Summary](d.snapd("persist", "--json", "--workspace", "w", dir+"/out.tar", "--exclude-from", patterns, "--keep-unfinished"))
	equal(t, "files, excluded and unmatched", fmt.Sprint(s.Files, s.Excluded.Count, s.Unmatched.Count), "2 2 1")

	const download = "/v1/workspaces/w/archive?compression=none&exclude=!keep.log&exclude=a;b&exclude_from="
	_, archive := d.request("GET", download+url.QueryEscape("\xff\xfe*\x00.\x00l\x00o\x00g\x00"), "")
	equal(t, "files", fmt.Sprint(filesOf(archive)), "map[keep.log:]")
	contains(t, d.refuses("400 invalid_argument", "GET", download+"./build", ""), "line 1")

	d.snapd("hydrate", "--workspace", "w", zeros, "--allow-empty")
	equal(t, "files left", len(must(d.api.ReadDir(t.Context(), "w", "/"))), 0)
}
