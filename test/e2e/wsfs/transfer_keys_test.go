package wsfs_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/snapshot"
)

// serveKeys is a read-only bucket "far" whose objects hold their own keys. It has
// the keys that AWS allows and MinIO does not, and fails its second listing.
func serveKeys(t *testing.T, keys []string) (h *hosts.Host, args []string) {
	var listings atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		if key := strings.TrimPrefix(r.URL.Path, "/far/"); !query.Has("list-type") {
			w.Header().Set("ETag", `"e"`)
			http.ServeContent(w, r, "", time.Unix(1e9, 0), strings.NewReader(key))
			return
		} else if listings.Add(1) == 2 {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		after, _ := url.QueryUnescape(query.Get("continuation-token"))
		from, _ := slices.BinarySearch(keys, max(max(after, query.Get("start-after"))+"\x00", query.Get("prefix")))
		fmt.Fprint(w, "<ListBucketResult><EncodingType>url</EncodingType>")
		for i, key := range keys[from:] {
			if !strings.HasPrefix(key, query.Get("prefix")) {
				break
			} else if i == 1000 {
				fmt.Fprintf(w, "<IsTruncated>true</IsTruncated><NextContinuationToken>%s</NextContinuationToken>", url.QueryEscape(keys[from+i-1]))
				break
			}
			fmt.Fprintf(w, `<Contents><Key>%s</Key><ETag>"e"</ETag><Size>%d</Size></Contents>`, url.QueryEscape(key), len(key))
		}
		fmt.Fprint(w, "</ListBucketResult>")
	}))
	t.Cleanup(server.Close)
	h = hosts.New(t, testenv.Dir(t))
	h.Vars = append(h.Vars, "AWS_ACCESS_KEY_ID=any", "AWS_SECRET_ACCESS_KEY=any")
	return h, []string{"import", "ws", "s3://far", "--objects-endpoint", server.URL}
}

func TestAnImportNamesKeysThatCannotBePaths(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("n", 256)
	keys := []string{"../up", "/rooted", "a", "a//b", "a/b", "dot/./x", "full/", "line\nbreak", long, "nul\x00", "wide", "wide/x"}
	// More keys lie between "wide" and "wide/x" than a listing looks ahead.
	for i := range 1500 {
		keys = append(keys, fmt.Sprintf("wide-%04d", i))
	}
	slices.Sort(keys)
	h, args := serveKeys(t, keys)
	for _, want := range []string{"1503 0", "0 1503"} {
		var result snapshot.Transferred
		h.JSON(&result, args...)
		expect(t, "copied and unchanged", fmt.Sprint(result.Copied.Count, result.Unchanged), want)
		expect(t, "result", outline(snapshot.Transferred{LeftOut: result.LeftOut}), "left out ../up,/rooted,a,a//b,dot/./x,full/,"+long+",nul\x00,wide")
	}
	for _, key := range []string{"a/b", "line\nbreak", "wide-1499", "wide/x"} {
		expect(t, "content", h.Run("cat", "ws", key), key)
	}
	expectIn(t, h.Run(args...), `"nul\x00": has a NUL byte`, "a: is also the directory of other keys")

	h, args = serveKeys(t, []string{"b", "a"})
	expectIn(t, fails(t, h, 1, "failed", args...).Message, "does not list keys in order")
}

// These names sort in one way as entries of a directory, and in another as keys.
func TestRandomTreesSurviveExportAndImport(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	from, to := f.Mount("ws"), f.Mount("copy")
	random, names := rand.New(rand.NewPCG(1, 2)), []string{"a", "a b", "a-", "a-!", "a.", "a0", "a_", "aé"}
	for round := range 4 {
		for range 40 {
			path := from.Dir
			for range 1 + random.IntN(3) {
				if info, err := os.Stat(path); err == nil && !info.IsDir() {
					check(t, os.Remove(path))
				}
				check(t, os.MkdirAll(path, 0o755))
				path += "/" + names[random.IntN(len(names))]
			}
			check(t, os.RemoveAll(path))
			if kind := random.IntN(4); kind == 0 {
				check(t, os.Mkdir(path, 0o755))
			} else if kind > 1 {
				check(t, os.WriteFile(path, fmt.Append(nil, round, path), 0o644))
			}
		}
		f.Run(f.args("export", "--delete")...)
		f.does("", "export", "--delete")
		f.asked("")
		f.Run("import", "copy", f.env.URL("data"), "--delete")
		f.Shell(from.Dir, "diff -r . "+to.Dir)
	}
	f.Run("fsck")
}
