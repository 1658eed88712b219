package snapd_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

func TestTheConsolesLinkSignsInOnce(t *testing.T) {
	// This xdg-open notes what it is given.
	bin := t.TempDir()
	opened := filepath.Join(bin, "opened")
	script := fmt.Sprintf("#!/bin/sh\necho \"$1 key=$SNAPD_API_KEY\" >> '%s'\n", opened)
	must(0, os.WriteFile(filepath.Join(bin, "xdg-open"), []byte(script), 0o700))
	d := newShell(t, testenv.Dir(t), "SNAPD_API_KEY=open-sesame", "PATH="+bin+":"+os.Getenv("PATH")).serve()

	page, code, _ := strings.Cut(strings.TrimSpace(d.snapd("console", "--print")), "#code=")
	equal(t, "the page", page, d.url+"/console/")
	status, text := d.request("GET", "/console/", "")
	equal(t, "the page's status", status, http.StatusOK)
	contains(t, text, "console.js")

	body := fmt.Sprintf(`{"code": %q}`, code)
	_, text = d.request("POST", "/v1/session", body, "Origin", d.url)
	contains(t, text, `"proof":"`, `"name":"SNAPD_API_KEY"`)
	d.refuses("401 unauthorized", "POST", "/v1/session", body, "Origin", d.url)

	link := decode[client.ConsoleLink](d.snapd("console", "--json"))
	var noted []byte
	testenv.Eventually(t, "the browser to start", func() bool {
		noted, _ = os.ReadFile(opened)
		return strings.HasSuffix(string(noted), "\n")
	})
	equal(t, "what the browser got", string(noted), link.URL+" key=\n")
}
