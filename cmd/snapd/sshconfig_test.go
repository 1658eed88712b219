package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/testenv"
)

func TestSSHGivesTheProxyItsWordsUnchanged(t *testing.T) {
	ssh := testenv.Tool(t, "ssh")
	dir := t.TempDir()
	program, file := filepath.Join(dir, `it's 100% "a" $x \ #\`), filepath.Join(dir, "config")
	const url = "http://127.0.0.1:1/a%20b;$(c)"
	config, err := sshConfig(program, url, "lab.snapd")
	if err != nil || os.WriteFile(file, []byte(config), 0o600) != nil || os.WriteFile(program, []byte("#!/bin/sh\nprintf '[%s]' \"$@\" >&2\n"), 0o700) != nil {
		t.Fatal("cannot set up: ", err)
	}
	out, _ := exec.Command(ssh, "-F", file, "My.Box*.lab.snapd").CombinedOutput() // it fails, since the proxy ends
	if want := "[ssh][--url][" + url + "][--proxy][lab.snapd][--][My.Box*.lab.snapd]"; !strings.Contains(string(out), want) {
		t.Errorf("got %s, want %s", out, want)
	}
	// -G only prints the settings. Newer versions refuse such a name by themselves.
	if out, _ := exec.Command(ssh, "-F", file, "-G", "a'b.lab.snapd").Output(); strings.Contains(string(out), "--proxy") {
		t.Errorf("a name with a quote would reach the shell: %s", out)
	}
	for _, bad := range [][3]string{{"a\nb", url, "snapd"}, {"a", url, "*"}, {"a", url, ""}} {
		if _, err := sshConfig(bad[0], bad[1], bad[2]); err == nil {
			t.Errorf("%q is accepted", bad)
		}
	}
}

func FuzzParseForward(f *testing.F) {
	for text, valid := range map[string]bool{"80": true, "8080:80": true, "0:80": true, "0": false, "80:": false, ":80": false, "host:1:2": false, "65536:1": false} {
		if _, _, err := parseForward(text); (err == nil) != valid {
			f.Errorf("%q gives the error %v", text, err)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		local, port, err := parseForward(text)
		if err != nil {
			return
		}
		if again, portAgain, err := parseForward(fmt.Sprint(local, ":", port)); err != nil || again != local || portAgain != port {
			t.Errorf("%q gives %d and %d", text, local, port)
		}
	})
}
