package bucketfs

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/xml"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// oddBucket serves keys that MinIO refuses to hold, all with the same content.
// It accepts writes and forgets them.
type oddBucket struct {
	keys     []string
	config   objstore.Config
	requests atomic.Int64
	escaped  atomic.Value // a path that left the prefix "p"
}

func newOddBucket(t testing.TB, names ...string) *oddBucket {
	b := &oddBucket{}
	for _, name := range names {
		b.keys = append(b.keys, "p/"+name)
	}
	slices.Sort(b.keys)
	server := httptest.NewServer(b)
	t.Cleanup(server.Close)
	b.config = objstore.Config{URL: "s3://bucket/p", Endpoint: server.URL, Region: "us-east-1", Keys: objstore.Keys{AccessKey: "a", SecretKey: "s"}, RetryFor: -1}
	return b
}

func (b *oddBucket) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	b.requests.Add(1)
	key, q := strings.TrimPrefix(r.URL.Path, "/bucket/"), r.URL.Query()
	if touched := key + q.Get("prefix"); !strings.HasPrefix(path.Clean(touched+"x"), "p/") || !strings.HasPrefix(path.Clean(touched)+"/", "p/") {
		b.escaped.Store(touched)
	}
	_, _ = io.Copy(io.Discard, r.Body)
	w.Header().Set("ETag", `"e"`)
	switch _, exists := slices.BinarySearch(b.keys, key); {
	case q.Has("list-type"):
		limit, _ := strconv.Atoi(q.Get("max-keys"))
		b.list(w, q.Get("prefix"), q.Get("delimiter") != "", max(q.Get("start-after"), strings.ReplaceAll(q.Get("continuation-token"), "/*", "/\xff")), limit)
	case r.Method == http.MethodPut:
	case r.Method == http.MethodDelete:
		w.WriteHeader(http.StatusNoContent)
	case r.Method == http.MethodPost:
		w.WriteHeader(http.StatusForbidden)
	case exists:
		http.ServeContent(w, r, "", time.Unix(1e9, 0), strings.NewReader("text"))
	default:
		w.WriteHeader(http.StatusNotFound)
	}
}

func (b *oddBucket) list(w io.Writer, prefix string, delimited bool, after string, limit int) {
	type item struct {
		Key, Prefix, ETag string
		LastModified      time.Time
		Size              int
	}
	var result struct {
		XMLName                  xml.Name `xml:"ListBucketResult"`
		Contents, CommonPrefixes []item
		IsTruncated              bool
		NextContinuationToken    string
	}
	for from := max(prefix, after+"\x00"); ; limit-- {
		i, _ := slices.BinarySearch(b.keys, from)
		if i == len(b.keys) || !strings.HasPrefix(b.keys[i], prefix) {
			break
		} else if result.IsTruncated = limit == 0; result.IsTruncated {
			break
		}
		key := b.keys[i]
		if name, _, deeper := strings.Cut(key[len(prefix):], "/"); deeper && delimited {
			result.CommonPrefixes = append(result.CommonPrefixes, item{Prefix: prefix + name + "/"})
			from, result.NextContinuationToken = prefix+name+"/\xff", prefix+name+"/*"
		} else {
			result.Contents = append(result.Contents, item{Key: key, ETag: `"e"`, Size: len("text"), LastModified: time.Unix(1e9, 0)})
			from, result.NextContinuationToken = key+"\x00", key
		}
	}
	_ = xml.NewEncoder(w).Encode(result)
}

const (
	opLookup, opForget, opSetAttr, opMkdir, opUnlink, opRmdir, opRename = 1, 2, 4, 9, 10, 11, 12
	opOpen, opRead, opWrite, opRelease, opFlush, opInit                 = 14, 15, 16, 18, 25, 26
	opOpenDir, opReadDir, opCreate, opReadDirPlus                       = 27, 28, 35, 44
	opReadlink, opSymlink                                               = 5, 6
	opGetAttr, opMknod, opFsync, opReleaseDir                           = 3, 8, 20, 29
)

var order = binary.NativeEndian

// kernel sends requests of its own making, as a guest can.
type kernel struct {
	*Conn
	t testing.TB
	// through, if set, stands in for Handle and Drain.
	through func(request []byte, reply func([]byte))
}

func options(t testing.TB, cfg objstore.Config) Options {
	return Options{Config: cfg, Dir: t.TempDir(), SpoolLimit: 1 << 20, Refresh: time.Hour, Log: slog.New(slog.DiscardHandler)}
}

func newKernel(t testing.TB, opts Options) *kernel {
	c, err := New(t.Context(), opts)
	check(t, err)
	t.Cleanup(c.Close)
	k := &kernel{Conn: c, t: t}
	k.must(opInit, 0, words(7, 38, 1<<17, 0))
	return k
}

func words(values ...uint32) (b []byte) {
	for _, v := range values {
		b = order.AppendUint32(b, v)
	}
	return b
}

func text(name string) []byte { return []byte(name + "\x00") }

// transfer is the fixed part of READ, WRITE and READDIR.
func transfer(handle, offset, size uint32) []byte {
	return words(handle, 0, offset, 0, size, 0, 0, 0, 0, 0)
}

func request(opcode, node uint32, body ...[]byte) []byte {
	b := slices.Concat(words(0, opcode, 7, 0, node, 0, 0, 0, 0, 0), slices.Concat(body...))
	order.PutUint32(b, uint32(len(b)))
	return b
}

func (k *kernel) drain() {
	k.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	check(k.t, k.Drain(ctx))
}

// send returns the body of the reply, which must be the only one and well-formed.
func (k *kernel) send(opcode, node uint32, body ...[]byte) ([]byte, syscall.Errno) {
	k.t.Helper()
	replies := make(chan []byte, 2)
	if collect := func(reply []byte) { replies <- bytes.Clone(reply) }; k.through != nil {
		k.through(request(opcode, node, body...), collect)
	} else {
		k.Handle(request(opcode, node, body...), collect)
		k.drain()
	}
	if len(replies) == 0 && slices.Contains([]uint32{opForget, 36, 42}, opcode) {
		return nil, 0
	} else if len(replies) != 1 {
		k.t.Fatalf("opcode %d got %d replies", opcode, len(replies))
	}
	reply := <-replies
	if int(order.Uint32(reply)) != len(reply) || order.Uint64(reply[8:]) != 7 {
		k.t.Fatalf("opcode %d got the reply %x", opcode, reply)
	}
	return reply[16:], syscall.Errno(-int32(order.Uint32(reply[4:])))
}

func (k *kernel) must(opcode, node uint32, body ...[]byte) []byte {
	k.t.Helper()
	reply, errno := k.send(opcode, node, body...)
	if errno != 0 {
		k.t.Fatalf("opcode %d: %v", opcode, errno)
	}
	return reply
}

func (k *kernel) refused(want syscall.Errno, what string, opcode, node uint32, body ...[]byte) {
	k.t.Helper()
	_, errno := k.send(opcode, node, body...)
	expect(k.t, what, errno, want)
}

func (k *kernel) find(dir uint32, name string) uint32 {
	k.t.Helper()
	return order.Uint32(k.must(opLookup, dir, text(name)))
}

func (k *kernel) openDir(dir uint32) uint32 { return order.Uint32(k.must(opOpenDir, dir, words(0, 0))) }

func (k *kernel) createFile(dir uint32, name string) (node, handle uint32) {
	k.t.Helper()
	reply := k.must(opCreate, dir, words(syscall.O_RDWR, 0o644, 0, 0), text(name))
	return order.Uint32(reply), order.Uint32(reply[128:])
}

// list returns the names of one reply to READDIRPLUS, and the offset after each.
func (k *kernel) list(dir, handle, offset uint32) (names []string, offsets []uint32) {
	k.t.Helper()
	for reply := k.must(opReadDirPlus, dir, transfer(handle, offset, 32<<10)); len(reply) > 0; {
		e := reply[128:]
		length := order.Uint32(e[16:])
		names, offsets = append(names, string(e[24:][:length])), append(offsets, order.Uint32(e[8:]))
		reply = e[24+(length+7)&^7:]
	}
	return names, offsets
}

// listAll takes only part of each reply, as a kernel does whose caller's buffer is full.
func (k *kernel) listAll(dir, handle, offset uint32) (all []string) {
	k.t.Helper()
	for {
		names, offsets := k.list(dir, handle, offset)
		if len(names) == 0 {
			return all
		}
		taken := max(len(names)-3, 1)
		all, offset = append(all, names[:taken]...), offsets[taken-1]
	}
}
