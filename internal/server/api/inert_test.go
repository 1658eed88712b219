package api

import (
	"maps"
	"mime"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"
	"unicode"

	"wsfs/client"
)

func TestTheConsoleNeedsNoKeyButHasItsOwnOrigin(t *testing.T) {
	inCluster(t, func(c *cluster) {
		open, keyed := c.start("a"), c.startPreviewing("b")
		c.want(open.call("GET /console/", "", "Sec-Fetch-Site", "cross-site"), http.StatusOK, "console.js")
		c.want(open.call("GET /console/", "", "Host", "rebound.test"), http.StatusForbidden, "only as localhost")
		got, reply := keyed.fetch("GET /console/sandboxes/box", "", "Host", "fleet.test")
		c.want(got, http.StatusOK, "console.js")
		c.Contains(reply.Header.Get("Content-Security-Policy"), "script-src 'self'")

		keyed.serveWeb()
		port := keyed.expose(client.PortSpec{Public: true})
		c.want(keyed.call("GET /console/", "", "Host", port.Host), http.StatusOK, "box GET /console/")
		c.want(keyed.call("GET /console/", "", "Host", strings.Replace(port.Host, "80-", "49983-", 1)), http.StatusGone)
		c.want(keyed.call("POST /v1/session", "", "Host", port.Host), http.StatusOK, "box POST /v1/session")
	})
}

func TestAStrangerGetsTheConsolesFilesWholeAndInTime(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "")
		w, r := &timedRecorder{ResponseRecorder: httptest.NewRecorder()}, httptest.NewRequest(http.MethodGet, "/console/console.js", nil)
		r.Header.Set("Range", "bytes=0-0,2-2")
		a.door.ServeHTTP(w, r)
		c.Equal([]any{w.Code, time.Until(w.deadline)}, []any{http.StatusOK, stallLimit})
	})
}

func TestNoReplyRendersAsAPage(t *testing.T) {
	inCluster(t, func(c *cluster) {
		holder, other := c.start("a"), c.start("b")
		holder.create()
		for name, content := range map[string]string{"<b>.html": "<script>alert(1)</script>", "empty": ""} {
			must(holder.Files("box", "").Write(ctx, name, strings.NewReader(content), client.WriteFileOptions{}))
		}
		must(holder.Snapshot(ctx, "work", "s", nil))
		check := func(n *node) {
			page := url.QueryEscape("<b>.html")
			for path, name := range map[string]string{
				"sandboxes/box/files?path=/workspace/" + page: "<b>.html",
				"workspaces/work@s/content?path=" + page:      "<b>.html",
				"workspaces/work/content?path=empty":          "empty",
				"sandboxes/box/files/tree?path=/workspace/":   "workspace.tar",
				"sandboxes/box/files/tree?path=.":             "box.tar",
				"sandboxes/box/archive":                       "box.tar.zst",
				"sandboxes/box/archive?portable=true":         "box.tar",
				"workspaces/work@s/archive?compression=gzip":  "work@s.tar.gz",

				"sandboxes/box/files?path=absent": "", "workspaces/work/diff?to=work@s&patch=true": "", "sandboxes/box/console": "", "sandboxes/box/logs": "",
			} {
				_, reply := n.fetch("GET /v1/"+path, "")
				h := reply.Header
				c.Equal([]any{path, h["X-Content-Type-Options"], h["Content-Security-Policy"]}, []any{path, []string{"nosniff"}, []string{"sandbox; default-src 'none'"}})
				kind, parameters, _ := mime.ParseMediaType(h.Get(dispositionHeader))
				c.Equal([]any{path, kind == "attachment", parameters["filename"]}, []any{path, name != "", name})
			}
		}
		check(holder)
		check(other)

		// The last release sent none of these headers.
		holder.intercept(func(w http.ResponseWriter, r *http.Request, daemon http.Handler) {
			reply := &timedRecorder{ResponseRecorder: httptest.NewRecorder()}
			daemon.ServeHTTP(reply, r)
			maps.Copy(w.Header(), reply.Header())
			maps.DeleteFunc(w.Header(), func(name string, _ []string) bool { return inertHeaders[name] != "" || name == dispositionHeader })
			w.WriteHeader(reply.Code)
			_, _ = w.Write(reply.Body.Bytes())
		})
		check(other)
	})
}

// timedRecorder is a recorder that notes its deadline.
type timedRecorder struct {
	*httptest.ResponseRecorder
	deadline time.Time
}

func (w *timedRecorder) SetWriteDeadline(t time.Time) error {
	w.deadline = t
	return nil
}

func FuzzADownloadsNameIsPlainText(f *testing.F) {
	for _, name := range []string{"a b", "a\r\nSet-Cookie: x", `"; filename="b`, `..\b`, "é\xff\u202egpj.exe", "a" + strings.Repeat("é", maxFileName)} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		header := attachment(name, ".tar")
		kind, parameters, err := mime.ParseMediaType(header)
		saved := parameters["filename"]
		if err != nil || kind != "attachment" || len(parameters) != 1 || !strings.HasSuffix(saved, ".tar") || len(saved) > 255 ||
			strings.ContainsAny(saved, "\"\\/\r\n\u202e") || strings.ContainsFunc(header, func(r rune) bool { return r < ' ' || r >= unicode.MaxASCII }) {
			t.Errorf("%q gives %q: %v", name, header, err)
		}
	})
}
