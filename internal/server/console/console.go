// Package console serves the web console, whose built files are in dist. They are the same for
// everyone and hold no data: the page signs in and calls the API, as package api describes.
package console

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"net/http"
	"path"
	"strconv"
	"strings"
	"sync"
)

const (
	root = "/console"
	page = "index.html"

	// contentPolicy lets the page run only its own script, reach only its own daemon, and turn no text into markup.
	contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; " +
		"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)

//go:embed dist
var dist embed.FS

// contentTypes does not depend on the host's tables, as package mime does.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8",
	".js":   "text/javascript; charset=utf-8",
	".css":  "text/css; charset=utf-8",
	".svg":  "image/svg+xml",
	".txt":  "text/plain; charset=utf-8",
}

type file struct {
	content    []byte
	kind, etag string
}

// files returns those of dist, by name.
var files = sync.OnceValue(func() map[string]file {
	all := map[string]file{}
	entries, _ := dist.ReadDir("dist") // the compiler has found it
	for _, entry := range entries {
		content, err := dist.ReadFile("dist/" + entry.Name())
		if kind := contentTypes[path.Ext(entry.Name())]; err == nil && kind != "" {
			all[entry.Name()] = file{content, kind, fmt.Sprintf(`"%.16x"`, sha256.Sum256(content))}
		}
	}
	return all
})

// Has reports whether a URL's path is the console's.
func Has(urlPath string) bool { return urlPath == root || strings.HasPrefix(urlPath, root+"/") }

// Serve answers a request for such a path. One that names no file is a view, and gets the page.
func Serve(w http.ResponseWriter, r *http.Request) {
	h := w.Header()
	h.Set("Content-Security-Policy", contentPolicy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("Cross-Origin-Opener-Policy", "same-origin")
	h.Set("Cross-Origin-Resource-Policy", "same-origin")
	h.Set("Cache-Control", "no-cache") // an upgrade changes the files, but not their names
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		h.Set("Allow", "GET, HEAD")
		http.Error(w, "the console's files can only be read", http.StatusMethodNotAllowed)
		return
	}
	name, beneath := strings.CutPrefix(r.URL.Path, root+"/")
	if !beneath {
		http.Redirect(w, r, root+"/", http.StatusFound)
		return
	}
	f, found := files()[name]
	if !found {
		f = files()[page]
	}
	h.Set("ETag", f.etag)
	if strings.Contains(r.Header.Get("If-None-Match"), f.etag) {
		w.WriteHeader(http.StatusNotModified)
		return
	}
	// Not http.ServeContent, from which anyone could ask for a file in tens of thousands of ranges.
	h.Set("Content-Type", f.kind)
	h.Set("Content-Length", strconv.Itoa(len(f.content)))
	_, _ = w.Write(f.content) // the caller may have gone
}
