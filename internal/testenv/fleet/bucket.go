package fleet

import (
	"bytes"
	"crypto/md5"
	"encoding/xml"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
)

// Bucket is s3://bucket, on a loopback server that has just enough of S3 for small objects.
//
// It runs outside the bubble, and closes each connection after one request. A bubble's clock
// therefore stands still only while a request is under way.
type Bucket struct {
	// RefuseWrites makes it deny every PUT.
	RefuseWrites atomic.Bool

	server *httptest.Server

	mu      sync.Mutex // guards objects
	objects map[string]object
}

type object struct {
	data     []byte
	metadata http.Header
}

func (o object) etag() string { return fmt.Sprintf(`"%x"`, md5.Sum(o.data)) }

var modified = time.Unix(1e9, 0).UTC()

func startBucket(t *testing.T) *Bucket {
	b := &Bucket{objects: map[string]object{}}
	b.server = httptest.NewUnstartedServer(http.HandlerFunc(b.serve))
	b.server.Config.SetKeepAlivesEnabled(false)
	// A request that is cancelled while it dials leaves a connection that nobody uses. Its reader
	// would stop the bubble's clock for good.
	b.server.Config.ReadHeaderTimeout = 2 * time.Second
	b.server.Start()
	t.Cleanup(b.server.Close)
	return b
}

// storeConfig is the settings of a store that lies in the bucket, as far as a daemon can tell.
func (b *Bucket) storeConfig() objstore.Config {
	keys := objstore.Keys{AccessKey: "access", SecretKey: "secret"}
	return objstore.Config{URL: "s3://bucket/store", Endpoint: b.server.URL, Region: "us-east-1", Keys: keys}
}

// Address returns the server's host and port.
func (b *Bucket) Address() string { return b.server.Listener.Addr().String() }

// Put writes an object.
func (b *Bucket) Put(key, text string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.objects[key] = object{data: []byte(text)}
}

// Objects returns the content of each object whose key has a prefix.
func (b *Bucket) Objects(prefix string) map[string]string {
	b.mu.Lock()
	defer b.mu.Unlock()
	found := map[string]string{}
	for key, o := range b.objects {
		if strings.HasPrefix(key, prefix) {
			found[key] = string(o.data)
		}
	}
	return found
}

func (b *Bucket) serve(w http.ResponseWriter, r *http.Request) {
	refuse := func(status int, code string) {
		w.WriteHeader(status)
		_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
	}
	body := io.Reader(r.Body)
	if strings.HasPrefix(r.Header.Get("X-Amz-Content-Sha256"), "STREAMING") {
		body = httputil.NewChunkedReader(body)
	}
	data, err := io.ReadAll(body)
	bucket, key, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")

	b.mu.Lock()
	defer b.mu.Unlock()
	old, exists := b.objects[key]
	match := r.Header.Get("If-Match")
	switch {
	case err != nil:
		refuse(http.StatusBadRequest, "IncompleteBody")
	case bucket != "bucket":
		refuse(http.StatusNotFound, "NoSuchBucket")
	case key == "":
		b.list(w, r.URL.Query())
	case r.Method == http.MethodPost || r.Header.Get("X-Amz-Copy-Source") != "":
		refuse(http.StatusNotImplemented, "NotImplemented")
	case r.Method == http.MethodPut && b.RefuseWrites.Load():
		refuse(http.StatusForbidden, "AccessDenied")
	case exists && (r.Header.Get("If-None-Match") == "*" || match != "" && match != old.etag()):
		refuse(http.StatusPreconditionFailed, "PreconditionFailed")
	case r.Method == http.MethodPut && (exists || match == ""):
		maps.DeleteFunc(r.Header, func(name string, _ []string) bool { return !strings.HasPrefix(name, "X-Amz-Meta-") })
		b.objects[key] = object{data, r.Header}
		w.Header().Set("ETag", b.objects[key].etag())
	case r.Method == http.MethodDelete:
		delete(b.objects, key)
		w.WriteHeader(http.StatusNoContent)
	case !exists:
		refuse(http.StatusNotFound, "NoSuchKey")
	default:
		maps.Copy(w.Header(), old.metadata)
		w.Header().Set("ETag", old.etag())
		http.ServeContent(w, r, "", modified, bytes.NewReader(old.data))
	}
}

// list answers with one page, whatever its length. It needs mu.
func (b *Bucket) list(w io.Writer, query url.Values) {
	type item struct {
		Key, Prefix, ETag string
		Size              int
		LastModified      time.Time
	}
	var result struct {
		XMLName                  xml.Name `xml:"ListBucketResult"`
		Contents, CommonPrefixes []item
	}
	prefix := query.Get("prefix")
	for _, key := range slices.Sorted(maps.Keys(b.objects)) {
		rest, beneath := strings.CutPrefix(key, prefix)
		name, _, deeper := strings.Cut(rest, "/")
		switch {
		case !beneath || key <= query.Get("start-after"):
		case deeper && query.Get("delimiter") != "":
			result.CommonPrefixes = slices.Compact(append(result.CommonPrefixes, item{Prefix: prefix + name + "/"}))
		default:
			o := b.objects[key]
			result.Contents = append(result.Contents, item{Key: key, ETag: o.etag(), Size: len(o.data), LastModified: modified})
		}
	}
	_ = xml.NewEncoder(w).Encode(result) // the caller may have gone
}
