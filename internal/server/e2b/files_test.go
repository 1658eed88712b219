package e2b_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"wsfs/internal/server/e2b"
)

const filesystem = "/filesystem.Filesystem/"

// put uploads one file. query follows "path=".
func (b *box) put(query, content string, header ...string) answer {
	return b.call("POST /files?path="+query, content, append(header, "Content-Type", "application/octet-stream")...)
}

// form returns a multipart body, given the names and contents of its files in turn.
func form(files ...string) string {
	text := "--edge\r\nContent-Disposition: form-data; name=\"submit\"\r\n\r\nyes\r\n"
	for ; len(files) > 0; files = files[2:] {
		text += "--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"" + files[0] + "\"\r\n\r\n" + files[1] + "\r\n"
	}
	return text + "--edge--\r\n"
}

var formType = []string{"Content-Type", "multipart/form-data; boundary=edge"}

func zipped(text string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	must(io.WriteString(w, text))
	must(0, w.Close())
	return out.String()
}

func TestUploads(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		b.put("a/one", "1", "X-Metadata-By", "me").want(http.StatusOK, `[{"name":"one","type":"file","path":"/home/user/a/one","metadata":{"by":"me"}}]`)
		b.put("~/two&username=root", zipped("2"), "Content-Encoding", "gzip").want(http.StatusOK, `"path":"/root/two"}]`)
		b.call("POST /files", form("b/c/three", "3", "/tmp/four", "4"), formType...).want(http.StatusOK, `"/home/user/b/c/three"`, `"/tmp/four"`)
		b.call("POST /files?path=five", form("other", "5", "more", "6"), formType...).want(http.StatusBadRequest, "one file")
		c.Equal(b.sh("cat a/one /root/two b/c/three /tmp/four five"), "12345")

		whole := form("a/one", "never")
		b.call("POST /files", whole[:len(whole)-14], formType...).want(http.StatusBadRequest, "cut short")
		b.put("a/one", zipped("never")[:25], "Content-Encoding", "gzip").want(http.StatusBadRequest, "cut short")
		b.put("a/one", "never", "Content-Encoding", "br").want(http.StatusBadRequest, `\"br\"`)
		b.put("a/one", "never", "X-Metadata-A", strings.Repeat("x", 4096)).want(http.StatusBadRequest, "metadata")
		b.put("a/one", "never", "X-Metadata-A", "é").want(http.StatusBadRequest, "ASCII")
		b.put("a/one&username=stranger", "never").want(http.StatusUnauthorized, "stranger")
		b.call("POST /files?path=a/one", "never").want(http.StatusBadRequest, "Content-Type")
		b.call("POST /files", form(), formType...).want(http.StatusBadRequest, "no part")
		b.put("a", "never").want(http.StatusBadRequest, "directory")
		b.put("", "never").want(http.StatusBadRequest, "path")
		c.Equal(b.sh("cat a/one; fill /full"), "1")
		b.put("/tmp/more", "data").want(http.StatusInsufficientStorage)
	})
}

func TestASignedURLWritesOnlyItsPath(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		b.node.send("POST /files?"+b.signedQuery("signed", "write", "root", time.Minute), form("/tmp/other", "text"), formType...).
			want(http.StatusOK, `"path":"/root/signed"`)
		b.node.send("GET /files?"+b.signedQuery("signed", "read", "root", time.Minute), "", asUser("user")...).want(http.StatusOK, "text")
		b.call("GET /files?path=/tmp/other", "").want(http.StatusNotFound)
	})
}

func TestDownloads(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		b.put("page.html", "0123456789").want(http.StatusOK)
		b.put("empty", "").want(http.StatusOK)
		get := func(name string, header ...string) answer {
			return b.call("GET /files?path="+name, "", append([]string{"Accept-Encoding", "gzip;q=0"}, header...)...)
		}
		whole := get("page.html").want(http.StatusOK)
		c.Equal([]string{whole.body, whole.header.Get("Content-Security-Policy")}, []string{"0123456789", "sandbox"})
		c.Contains(whole.header.Get("Content-Type"), "text/html")
		packed := get("page.html", "Accept-Encoding", "br, gzip").want(http.StatusOK)
		c.Equal(string(must(io.ReadAll(must(gzip.NewReader(strings.NewReader(packed.body)))))), whole.body)
		c.Equal(get("empty", "Accept-Encoding", "gzip").want(http.StatusOK).header.Get("Content-Length"), "0")

		for asked, want := range map[string]string{"2-4": "234 bytes 2-4/10", "8-": "89 bytes 8-9/10", "-3": "789 bytes 7-9/10", "9-99": "9 bytes 9-9/10"} {
			part := get("page.html", "Range", "bytes="+asked, "Accept-Encoding", "gzip").want(http.StatusPartialContent)
			c.Equal(part.body+" "+part.header.Get("Content-Range"), want)
		}
		get("page.html", "Range", "bytes=0-1,4-5").want(http.StatusOK, whole.body)
		get("page.html", "Range", "bytes=0-1", "If-Range", `"old"`).want(http.StatusOK, whole.body)
		get("page.html", "Range", "bytes=10-").want(http.StatusRequestedRangeNotSatisfiable)
		get("nothing", "Accept-Encoding", "gzip").want(http.StatusNotFound, `{"code":404,`)
		get("/tmp").want(http.StatusBadRequest, "directory")
		b.call("HEAD /files?path=nothing", "").want(http.StatusNotFound)
	})
}

func TestADownloadIsNoPageScriptOrStyleOfTheConsolesOrigin(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		const bytes = "application/octet-stream"
		for name, kind := range map[string]string{"a.js": bytes, "a.MJS": bytes, "a.css": bytes, "a": bytes, "a.svg": "image/svg+xml", "a.png": "image/png"} {
			b.put(name, "content").want(http.StatusOK)
			h := b.call("GET /files?path="+name, "").want(http.StatusOK).header
			c.Equal([]string{h.Get("Content-Type"), h.Get("Content-Disposition"), h.Get("X-Content-Type-Options")},
				[]string{kind, "attachment; filename=" + name, "nosniff"})
		}
	})
}

func FuzzParseRange(f *testing.F) {
	for _, seed := range []string{"bytes=0-", "bytes=-0", "bytes=5-2", "bytes=3-9223372036854775807", "bytes=99-100", "bytes=-99", "bytes=-"} {
		f.Add(seed, uint32(10))
	}
	f.Fuzz(func(t *testing.T, header string, size uint32) {
		if part, _ := e2b.ParseRange(header, int64(size)); part.Offset < 0 || part.Length < 0 || part.Length > 0 && part.Offset+part.Length > int64(size) {
			t.Fatalf("got %+v", part)
		}
	})
}

func TestFileCalls(t *testing.T) {
	bothWays(t, func(c *cluster, b *box) {
		call := func(method, request string, header ...string) answer {
			return b.call("POST "+filesystem+method, request, header...)
		}
		call("MakeDir", `{"path": "a/b"}`).want(http.StatusOK, `"name":"b","type":"FILE_TYPE_DIRECTORY","path":"/home/user/a/b"`, `"mode":493,"permissions":"drwxr-xr-x"`)
		call("MakeDir", `{"path": "a/b"}`).want(http.StatusConflict, "already_exists")
		call("ListDir", `{"path": "a/b"}`).want(http.StatusOK, `{"entries":[]}`)
		b.put("one", "text", "X-Metadata-By", "me").want(http.StatusOK)
		call("Move", `{"source": "one", "destination": "a/c/two"}`).want(http.StatusOK, `"path":"/home/user/a/c/two","size":"4"`, `"metadata":{"by":"me"}`)
		call("Move", `{"source": "a/c/two"}`).want(http.StatusBadRequest, "path")
		call("Stat", `{"path": "one"}`).want(http.StatusNotFound, `"not_found"`)
		call("Stat", `{}`, asUser("root")...).want(http.StatusOK, `"path":"/root"`)
		call("Stat", `{}`, asUser("stranger")...).want(http.StatusUnauthorized, `"unauthenticated"`)

		for depth, want := range map[string]string{"0": "b c ", "2": "b c two "} {
			var listing struct{ Entries []struct{ Name string } }
			call("ListDir", `{"path": "a", "depth": `+depth+`}`).want(http.StatusOK).into(&listing)
			got := ""
			for _, e := range listing.Entries {
				got += e.Name + " "
			}
			c.Equal(got, want)
		}
		call("ListDir", `{"path": "a/c/two"}`).want(http.StatusBadRequest, "not a directory")
		call("Remove", `{}`).want(http.StatusBadRequest, "path")
		call("Remove", `{"path": "a"}`).want(http.StatusOK)
		call("Remove", `{"path": "a"}`).want(http.StatusOK)
		call("ListDir", `{"path": "a"}`).want(http.StatusNotFound)
	})
}

func TestFileCallsAreAuditedWithTheirPaths(t *testing.T) {
	inCluster(t, func(c *cluster) {
		b := c.start("a").create("")
		b.call("POST /files", form("one", "1", "two", "2"), formType...).want(http.StatusOK)
		b.call("POST "+filesystem+"Move", `{"source": "one", "destination": "three"}`).want(http.StatusOK)
		b.call("GET /files?path=two", "").want(http.StatusOK)
		for action, want := range map[string]string{"upload-file": "/home/user/one and 1 more", "move-file": "one -> three", "download-file": "two"} {
			c.Equal(b.node.Audited("e2b-" + action)[0].Target, want)
		}
	})
}
