package main

import (
	"net/http"
	"strings"
	"testing"
)

func TestWhatTheHistoryCommandsAskFor(t *testing.T) {
	const box = " /v1/sandboxes/box/"
	for line, want := range map[string]string{
		"diff box":                 "GET" + box + "diff? ",
		"diff box@s other@t -p":    "GET" + box + "diff?from=s&patch=true&to=other%40t ",
		"log box --path a":         "GET" + box + "snapshots?path=a ",
		"restore box@s":            "POST" + box + `restore {"snapshot":"s"}`,
		"restore box@s --path a":   "POST" + box + `restore {"snapshot":"s","paths":["a"]}`,
		"merge fork box --dry-run": "POST" + box + `merge {"from":"fork","dry_run":true}`,
		"rm box@s":                 "DELETE" + box + "snapshots/s ",
		// What an empty variable leaves must not mean something else.
		"diff box@": "", "restore box": "", "restore box@": "", "rm box@": "",
	} {
		daemon := stub{status: http.StatusConflict, reply: `{"code":"busy","message":"refused"}`}
		_, err := daemon.run(t, strings.Fields(line)...)
		if got := strings.Join(daemon.requests, "\n"); err == nil || got != want {
			t.Errorf("%s: sent %q, and got the error %v; want %q", line, got, err, want)
		}
	}
}

func TestARestoreOfSomePathsListsThem(t *testing.T) {
	daemon := stub{status: http.StatusOK, reply: `{"kept":"k","changes":{"kept":"k","removed":{"count":1,"first":[{"path":"a\u001b"}]}}}`}
	out, err := daemon.run(t, "restore", "box", "--before-job", "j", "--path", "a")
	if want := "removed  \"a\\x1b\"\nto undo this, restore box@k\n"; err != nil || out != want || !strings.HasSuffix(daemon.requests[0], `{"before_job":"j","paths":["a"]}`) {
		t.Errorf("sent %q, and got %q, %v", daemon.requests, out, err)
	}
}
