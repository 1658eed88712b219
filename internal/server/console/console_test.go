package console

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func ask(method, path, etag string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequest(method, path, nil)
	r.Header.Set("If-None-Match", etag)
	Serve(w, r)
	return w
}

func TestEachPathIsAFileOrThePage(t *testing.T) {
	for path, want := range map[string]struct{ name, kind string }{
		"/console/console.js":         {"console.js", "text/javascript"},
		"/console/console.css":        {"console.css", "text/css"},
		"/console/icon.svg":           {"icon.svg", "image/svg+xml"},
		"/console/":                   {page, "text/html"},
		"/console/index.html":         {page, "text/html"},
		"/console/sandboxes/icon.svg": {page, "text/html"},
		"/console/../console.go":      {page, "text/html"},
	} {
		content, err := dist.ReadFile("dist/" + want.name)
		got := ask(http.MethodGet, path, `"stale"`)
		if err != nil || !Has(path) || got.Code != http.StatusOK || got.Body.String() != string(content) {
			t.Errorf("%s got %d, and not %s: %v", path, got.Code, want.name, err)
		}
		for name, start := range map[string]string{
			"Content-Type": want.kind, "Content-Security-Policy": "default-src 'none'; script-src 'self';", "X-Content-Type-Options": "nosniff",
			"Referrer-Policy": "no-referrer", "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Resource-Policy": "same-origin",
		} {
			if value := got.Header().Get(name); !strings.HasPrefix(value, start) {
				t.Errorf("%s has the %s %q", path, name, value)
			}
		}
		if again := ask(http.MethodGet, path, got.Header().Get("ETag")); again.Code != http.StatusNotModified {
			t.Errorf("%s with its ETag got %d", path, again.Code)
		}
	}
}

func TestOnlyReadsBeneathTheRootGetAFile(t *testing.T) {
	if got := ask(http.MethodGet, "/console", ""); got.Code != http.StatusFound || got.Header().Get("Location") != "/console/" {
		t.Errorf("/console got %d and %v", got.Code, got.Header())
	}
	if got := ask(http.MethodPost, "/console/", ""); got.Code != http.StatusMethodNotAllowed {
		t.Errorf("a POST got %d", got.Code)
	}
	if Has("/consoles") {
		t.Error("/consoles is the console's")
	}
}

func TestEveryBuiltFileIsServed(t *testing.T) {
	if entries, err := dist.ReadDir("dist"); err != nil || len(entries) != len(files()) {
		t.Errorf("only %d of %v have a content type: %v", len(files()), entries, err)
	}
}
