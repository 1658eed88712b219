package testenv

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/signer"
)

// Rules are what a server's documents or its tracker say of it, where MinIO is more lenient.
// Under any of them, If-Match fails on a missing key, and an upload without a checksum fails
// as it does with Object Lock.
type Rules struct {
	Region          string // redirect the requests that are signed for another
	Conflicts       bool   // 409 for a conditional PUT beside another, and for each key's first conditional completion
	Cloudflare      bool   // say so, want equal parts, and have no conditions for copying a part
	OneWriteASecond bool   // to a key, and 429 for more
	Decompresses    bool   // an object stored as gzip, unless the request accepts gzip
	BareIfMatch     bool   // 412 for a write whose If-Match has quotes
	IgnoresCRC      bool
	RefusesCRC      bool
}

// The rules of servers that no test can reach.
var (
	AWS  = Rules{Region: "eu-north-1", Conflicts: true}
	R2   = Rules{Cloudflare: true, OneWriteASecond: true, Decompresses: true}
	Ceph = Rules{BareIfMatch: true, IgnoresCRC: true}
)

// Strict is a loopback server that enforces Rules, and keeps its objects on MinIO.
type Strict struct {
	Env *Env // the same bucket, under the rules

	rules     Rules
	behind    *Env
	transport *http.Transport

	mu      sync.Mutex // guards the fields below and those of the keys
	keys    map[string]*strictKey
	parts   map[string]map[int]int64 // sizes, by upload and number
	refused map[string]int           // by code
}

type strictKey struct {
	writing    int
	written    time.Time
	conflicted bool // a completion has had its 409
}

// Strict returns a server that holds the requests to the bucket to rules until the test ends.
func (e *Env) Strict(t testing.TB, rules Rules) *Strict {
	t.Helper()
	e.requireS3(t)
	under := *e
	s := &Strict{
		Env: &under, rules: rules, behind: e, transport: &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true},
		keys: map[string]*strictKey{}, parts: map[string]map[int]int64{}, refused: map[string]int{},
	}
	server := httptest.NewServer(http.HandlerFunc(s.serve))
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
		s.transport.CloseIdleConnections()
	})
	under.Config.Endpoint = server.URL
	return s
}

// Refused returns how many requests the rules have answered with an error code.
func (s *Strict) Refused(code string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refused[code]
}

// strictRequest is a request, sorted by what it does.
type strictRequest struct {
	*http.Request
	key, upload                     string
	part                            int
	puts, copies, completes, writes bool // writes is for all that change the object at key
	conditional                     bool
}

func sortRequest(r *http.Request) strictRequest {
	query := r.URL.Query()
	q := strictRequest{Request: r, upload: query.Get("uploadId"), copies: r.Header.Get("X-Amz-Copy-Source") != ""}
	_, q.key, _ = strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	q.part, _ = strconv.Atoi(query.Get("partNumber")) // 0 for none
	q.puts = r.Method == http.MethodPut && q.key != "" && (len(query) == 0 || q.part > 0) && !q.copies
	q.completes = r.Method == http.MethodPost && q.upload != ""
	q.writes = q.completes || q.key != "" && len(query) == 0 && (r.Method == http.MethodPut || r.Method == http.MethodDelete)
	q.conditional = q.writes && r.Header.Get("If-Match")+r.Header.Get("If-None-Match") != ""
	return q
}

type strictRefusal struct {
	status        int
	code, message string
}

func (s *Strict) serve(w http.ResponseWriter, r *http.Request) {
	q := sortRequest(r)
	if s.rules.Cloudflare {
		w.Header().Set("Server", "cloudflare")
	}
	refusal, succeeded := s.checkForm(q), false
	if refusal == nil && q.writes {
		if refusal = s.beginWrite(q); refusal == nil {
			defer func() { s.endWrite(q.key, succeeded) }()
			refusal = s.checkWrite(q)
		}
	}
	if refusal != nil {
		s.refuse(w, q, refusal)
		return
	}
	resp, err := s.transport.RoundTrip(s.outgoing(q))
	if err != nil {
		drop()
	}
	defer resp.Body.Close()
	if succeeded = resp.StatusCode < http.StatusMultipleChoices; succeeded && q.part > 0 && r.Method == http.MethodPut {
		s.notePart(q)
	}
	for _, name := range []string{"Connection", "Server", "X-Amz-Bucket-Region"} {
		resp.Header.Del(name)
	}
	maps.Copy(w.Header(), resp.Header)
	if s.rules.Decompresses && resp.Header.Get("Content-Encoding") == "gzip" && r.Header.Get("Accept-Encoding") != "gzip" {
		s.decompress(w, q)
		return
	}
	w.WriteHeader(resp.StatusCode)
	if _, err := io.Copy(w, resp.Body); err != nil {
		drop()
	}
}

func (s *Strict) refuse(w http.ResponseWriter, q strictRequest, r *strictRefusal) {
	s.mu.Lock()
	s.refused[r.code]++
	s.mu.Unlock()
	_, _ = io.Copy(io.Discard, q.Body) // or the client might see a reset instead
	if r.status == http.StatusMovedPermanently {
		w.Header().Set("X-Amz-Bucket-Region", s.rules.Region)
	}
	w.WriteHeader(r.status)
	fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%s</Message></Error>", r.code, r.message)
}

// checkForm applies the rules that need nothing but the request.
func (s *Strict) checkForm(q strictRequest) *strictRefusal {
	crc := q.Header.Get("X-Amz-Checksum-Crc32") != ""
	switch signature := q.Header.Get("Authorization"); {
	case s.rules.Region != "" && signature != "" && !strings.Contains(signature, "/"+s.rules.Region+"/s3/"):
		return &strictRefusal{http.StatusMovedPermanently, "PermanentRedirect", "the bucket is in another region"}
	case q.puts && !crc && q.Header.Get("Content-Md5") == "":
		return &strictRefusal{http.StatusBadRequest, "InvalidRequest", "Object Lock needs a digest"}
	case s.rules.RefusesCRC && (crc || q.Header.Get("X-Amz-Checksum-Algorithm") != ""):
		return &strictRefusal{http.StatusNotImplemented, "NotImplemented", "no x-amz-checksum header is known"}
	case s.rules.Cloudflare && q.part > 0 && q.Header.Get("X-Amz-Copy-Source-If-Match") != "":
		return &strictRefusal{http.StatusNotImplemented, "NotImplemented", "a part is copied without conditions"}
	case s.rules.BareIfMatch && q.writes && strings.Contains(q.Header.Get("If-Match"), `"`):
		return &strictRefusal{http.StatusPreconditionFailed, "PreconditionFailed", "no ETag has quotes"}
	}
	return nil
}

// beginWrite must be followed by endWrite, unless it refuses.
func (s *Strict) beginWrite(q strictRequest) *strictRefusal {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keys[q.key] == nil {
		s.keys[q.key] = &strictKey{}
	}
	k := s.keys[q.key]
	switch {
	case s.rules.OneWriteASecond && (k.writing > 0 || time.Since(k.written) < time.Second):
		return &strictRefusal{http.StatusTooManyRequests, "TooManyRequests", "one write a second to a key"}
	case s.rules.Conflicts && q.puts && q.conditional && k.writing > 0:
		return &strictRefusal{http.StatusConflict, "ConditionalRequestConflict", "another write is under way"}
	}
	k.writing++
	return nil
}

func (s *Strict) endWrite(key string, succeeded bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	k := s.keys[key]
	if k.writing--; succeeded {
		k.written = time.Now()
	}
}

// checkWrite applies the rules that depend on the object, or on the parts of its upload.
func (s *Strict) checkWrite(q strictRequest) *strictRefusal {
	if q.Header.Get("If-Match") != "" && q.Method != http.MethodDelete {
		_, err := s.behind.Client.StatObject(q.Context(), s.behind.Bucket, q.key, minio.StatObjectOptions{})
		if minio.ToErrorResponse(err).Code == minio.NoSuchKey {
			return &strictRefusal{http.StatusNotFound, minio.NoSuchKey, "there is nothing to match"}
		}
	}
	if !q.completes {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	k, sizes := s.keys[q.key], s.parts[q.upload]
	if s.rules.Conflicts && q.conditional && (!k.conflicted || sizes == nil) {
		k.conflicted = true
		delete(s.parts, q.upload) // so that it can never be completed
		return &strictRefusal{http.StatusConflict, "ConditionalRequestConflict", "begin the upload anew"}
	}
	numbers := slices.Sorted(maps.Keys(sizes))
	for i, number := range numbers {
		if first := sizes[numbers[0]]; s.rules.Cloudflare && (sizes[number] > first || sizes[number] < first && i < len(numbers)-1) {
			return &strictRefusal{http.StatusBadRequest, "InvalidPart", "all parts but the last must have one size, and the last no greater"}
		}
	}
	return nil
}

func (s *Strict) notePart(q strictRequest) {
	size := q.ContentLength
	var first, last int64
	if _, err := fmt.Sscanf(q.Header.Get("X-Amz-Copy-Source-Range"), "bytes=%d-%d", &first, &last); err == nil {
		size = last - first + 1
	} else if q.copies {
		_, key, _ := strings.Cut(strings.TrimPrefix(q.Header.Get("X-Amz-Copy-Source"), "/"), "/")
		source, _ := s.behind.Client.StatObject(q.Context(), s.behind.Bucket, key, minio.StatObjectOptions{}) // it has just been copied
		size = source.Size
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.parts[q.upload] == nil {
		s.parts[q.upload] = map[int]int64{}
	}
	s.parts[q.upload][q.part] = size
}

// outgoing keeps the request's own signature for MinIO to check, unless it drops a header.
func (s *Strict) outgoing(q strictRequest) *http.Request {
	out, cfg := q.Clone(q.Context()), s.behind.Config
	out.RequestURI, out.URL.Scheme, out.URL.Host = "", "http", strings.TrimPrefix(cfg.Endpoint, "http://")
	out.Close = q.conditional // see Proxy.outgoing
	if !s.rules.IgnoresCRC || q.Header.Get("X-Amz-Checksum-Crc32")+q.Header.Get("X-Amz-Checksum-Algorithm") == "" {
		return out
	}
	for _, name := range []string{"X-Amz-Checksum-Crc32", "X-Amz-Checksum-Algorithm", "Authorization", "Content-Length"} {
		out.Header.Del(name)
	}
	return signer.SignV4(*out, cfg.Keys.AccessKey, cfg.Keys.SecretKey, "", cfg.Region)
}

// decompress sends the whole of what an object unpacks to, with no length and a weak ETag.
func (s *Strict) decompress(w http.ResponseWriter, q strictRequest) {
	object, _, _, err := minio.Core{Client: s.behind.Client}.GetObject(q.Context(), s.behind.Bucket, q.key, minio.GetObjectOptions{})
	if err != nil {
		drop()
	}
	defer object.Close()
	var plain bytes.Buffer
	if r, err := gzip.NewReader(object); err != nil {
		drop()
	} else if _, err := plain.ReadFrom(r); err != nil {
		drop()
	}
	for _, name := range []string{"Content-Encoding", "Content-Length", "Content-Range"} {
		w.Header().Del(name)
	}
	w.Header().Set("ETag", "W/"+w.Header().Get("ETag"))
	_ = http.NewResponseController(w).Flush() // or net/http would add the length
	_, _ = plain.WriteTo(w)                   // the client may have gone
}
