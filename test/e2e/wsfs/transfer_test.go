package wsfs_test

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

// ferry moves between the workspace "ws" and the prefix "data". Only the requests
// for those objects pass its proxy.
type ferry struct {
	*hosts.Host
	t        *testing.T
	env      *testenv.Env
	proxy    *testenv.Proxy
	endpoint string

	mu    sync.Mutex
	hooks map[string]func()
}

func newFerry(t *testing.T) *ferry {
	env := testenv.S3(t)
	f := &ferry{Host: hosts.New(t, env), t: t, env: env, proxy: env.Proxy(t), hooks: map[string]func(){}}
	target, err := url.Parse(f.proxy.Env.Config.Endpoint)
	check(t, err)
	forward := &httputil.ReverseProxy{
		Transport:    &http.Transport{DisableKeepAlives: true, DisableCompression: true},
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
		Rewrite:      func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = target.Scheme, target.Host },
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request := r.Method + " " + strings.TrimPrefix(r.RequestURI, "/"+env.Bucket+"/data/") + " " + r.Header.Get("Range")
		f.mu.Lock()
		for start, hook := range f.hooks {
			if strings.HasPrefix(request, start) {
				delete(f.hooks, start)
				hook()
				break
			}
		}
		f.mu.Unlock()
		forward.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	f.endpoint = server.URL
	return f
}

// before runs hook once, ahead of the request that starts as "METHOD KEY RANGE" does.
func (f *ferry) before(request string, hook func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.hooks[request] = hook
}

func (f *ferry) args(verb string, flags ...string) []string {
	return append([]string{verb, "ws", f.env.URL("data"), "--objects-endpoint", f.endpoint}, flags...)
}

func outline(r snapshot.Transferred) string {
	var parts []string
	add := func(label string, report tarutil.Report) {
		var paths []string
		for _, n := range report.First {
			paths = append(paths, n.Path)
		}
		if report.Count > 0 {
			parts = append(parts, label+" "+strings.Join(paths, ","))
		}
	}
	add("copied", r.Copied)
	add("removed", r.Removed)
	add("newer", r.Newer)
	add("overwritten", r.Overwritten)
	add("conflicts", r.Conflicts)
	add("left out", r.LeftOut)
	add("changed", r.Changed)
	return strings.Join(parts, "; ")
}

// does runs a transfer, whose result must be as outline puts it.
func (f *ferry) does(want, verb string, flags ...string) (result snapshot.Transferred) {
	f.t.Helper()
	f.proxy.ResetCounts()
	r := f.Try(append(f.args(verb, flags...), "--json")...)
	err := json.Unmarshal([]byte(r.Stdout), &result)
	if got := outline(result); err != nil || got != want || r.Code != int(min(result.Conflicts.Count, 1)) {
		f.t.Fatalf("%s %q:\n got %q\nwant %q\n%s", verb, flags, got, want, r)
	}
	return result
}

// asked checks the requests for objects since the last transfer began.
func (f *ferry) asked(want string) {
	f.t.Helper()
	var got []string
	for _, method := range []string{"HEAD", "GET", "PUT", "POST", "DELETE"} {
		if n := f.proxy.Count(method, "/data/"); n > 0 {
			got = append(got, fmt.Sprint(n, " ", method))
		}
	}
	expect(f.t, "requests", strings.Join(got, ", "), want)
}

// put writes objects, given as key and content in turn.
func (f *ferry) put(pairs ...string) {
	for pair := range slices.Chunk(pairs, 2) {
		upload(f.t, f.env, "data/"+pair[0], []byte(pair[1]))
	}
}

func (f *ferry) drop(key string) {
	check(f.t, f.env.Client.RemoveObject(f.t.Context(), f.env.Bucket, "data/"+key, minio.RemoveObjectOptions{}))
}

func (f *ferry) get(key string) string {
	f.t.Helper()
	object, err := f.env.Client.GetObject(f.t.Context(), f.env.Bucket, "data/"+key, minio.GetObjectOptions{})
	check(f.t, err)
	defer object.Close()
	data, err := io.ReadAll(object)
	check(f.t, err)
	return string(data)
}

func (f *ferry) keys() string {
	sizes, _ := objects(f.t, f.env, "data/")
	return strings.ReplaceAll(strings.Join(slices.Sorted(maps.Keys(sizes)), " "), "data/", "")
}

func TestATransferCopiesOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	f.env.MC(t, []byte("by mc"), "pipe", "minio/"+f.env.Bucket+"/data/a/b")
	f.put("a-b/c", "1", "a.txt", "22", "a0", "", "empty/", "", "odd +%?#é", "333", "zeros", strings.Repeat("\x00", 300<<10))
	const all = "copied a-b/c,a.txt,a/b,a0,empty/,odd +%?#é,zeros"
	f.does(all, "import", "--dry-run")
	f.asked("")
	fails(t, f.Host, 1, "not_found", "ls", "ws")
	first := f.does(all, "import")
	f.asked("6 GET")
	expect(t, "created, with nothing to keep", first.Created && first.Kept == "", true)
	for _, verb := range []string{"import", "export"} {
		expect(t, "unchanged", f.does("", verb, "--delete").Unchanged, 6)
		f.asked("")
	}
	expect(t, "snapshots", len(history(f.Host, "ws")), 0)

	m := f.Mount("ws")
	f.Run("snapshot", "ws", "imported")
	expect(t, "the tree", f.Shell(m.Dir, `cat a/b odd*; ls -d empty; cmp zeros <(head -c 307200 /dev/zero)`), "by mc333empty\n")
	f.Shell(m.Dir, `cp -p a.txt was; printf 44 >a.txt; touch -r was a.txt; rm was; touch a0; chmod 755 a/b; echo '<p>' >new.html`)
	expectIn(t, f.Run(f.args("export", "--dry-run")...), "to copy: a.txt: has changed", "to copy: new.html: is new", "changed nothing")
	f.does("copied a.txt,new.html", "export")
	f.asked("1 HEAD, 2 PUT")
	expect(t, "mc reads", string(f.env.MC(t, nil, "cat", "minio/"+f.env.Bucket+"/data/a.txt")), "44")
	expectIn(t, string(f.env.MC(t, nil, "stat", "minio/"+f.env.Bucket+"/data/new.html")), "text/html")

	// The mount's kernel has the old content cached.
	ino := inode(t, m.Path("a/b"))
	f.put("a/b", "BY MC")
	kept := f.does("copied a/b", "import").Kept
	f.asked("1 GET")
	expect(t, "content and mode", f.Shell(m.Dir, `cat a/b; stat -c ' %a' a/b`), "BY MC 755\n")
	expect(t, "inode", inode(t, m.Path("a/b")), ino)
	expect(t, "kept", f.Run("cat", "ws@"+kept, "a/b"), "by mc")

	// A part shares the record of the whole, on any host.
	f.Shell(m.Dir, `printf again >a/b; wsfs sync .`)
	other := hosts.New(t, f.env)
	expectIn(t, other.Run("export", "ws", f.env.URL("data/a"), "--path", "/a/", "--objects-endpoint", f.endpoint), "1 copied")
	f.does("", "export")
	f.asked("")

	// Without the record, contents are compared once.
	records, _ := objects(t, f.env, "store/ns/default/transfers/")
	expect(t, "records", len(records), 1)
	for _, verb := range []string{"import", "export"} {
		for key := range records {
			upload(t, f.env, key, []byte("damaged"))
		}
		expect(t, "kept", f.does("", verb).Kept, "")
		f.asked("7 GET")
		f.does("", verb)
		f.asked("")
	}
	f.Run("export", "ws@imported", f.env.URL("old"))
	expect(t, "the snapshot's export", string(f.env.MC(t, nil, "cat", "minio/"+f.env.Bucket+"/old/a.txt")), "22")
	for key := range records {
		upload(t, f.env, key, []byte("wsfsxfr\x02"))
	}
	fails(t, f.Host, 1, "newer_format", f.args("import")...)
	f.Run("fsck")
}

func TestChangesOnBothSidesLoseNothing(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	f.put("both", "0", "gone", "0", "ours", "0", "theirs", "0", "touched", "0")
	f.does("copied both,gone,ours,theirs,touched", "import")
	m := f.Mount("ws")
	f.Shell(m.Dir, `printf w | tee both ours touched unrelated; rm gone`)
	f.put("both", "b", "theirs", "b", "stray", "b", "unrelated", "b")
	// A multipart upload gives the same bytes another ETag.
	_, err := f.env.Client.PutObject(t.Context(), f.env.Bucket, "data/touched", strings.NewReader("0"), -1, minio.PutObjectOptions{PartSize: 5 << 20})
	check(t, err)

	f.does("copied ours,touched; removed gone; newer theirs; conflicts both,stray,unrelated", "export", "--delete")
	expect(t, "their objects", f.get("both")+f.get("theirs")+f.get("stray")+f.get("unrelated"), "bbbb")
	expectIn(t, f.Try(f.args("export")...).String(), "exit 1", "conflict: both: was changed on both sides", "--force")

	f.Shell(m.Dir, `printf again >ours; mkdir -p d/e links; echo >d/e/f; ln -s x links/l`)
	kept := f.does("copied both,stray,theirs,unrelated; removed d/e/f,d/e/,d/; newer ours; overwritten both,d/e/f,unrelated", "import", "--delete").Kept
	expect(t, "the tree", f.Shell(m.Dir, `cat both ours; echo * links/*`), "bagainboth links ours stray theirs touched unrelated links/l\n")
	expect(t, "kept", f.Run("cat", "ws@"+kept, "both"), "w")
	f.does("copied ours; overwritten ours", "import", "--force")

	f.put("both", "b2", "stray2", "b")
	f.does("copied both; removed stray2; overwritten both,stray2; left out links/l", "export", "--force", "--delete")
	expect(t, "forced", f.get("both"), "b")

	// A program writes after the import has looked.
	f.put("theirs", "b3")
	f.before("GET theirs", func() { check(t, os.WriteFile(m.Path("theirs"), []byte("late"), 0o644)) })
	kept = f.does("copied theirs; overwritten theirs", "import").Kept
	expect(t, "now and before", content(t, m.Path("theirs"))+f.Run("cat", "ws@"+kept, "theirs"), "b3late")
}

func TestFilesAndDirectoriesChangePlaces(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	f.put("d/x", "1", "f", "2")
	f.does("copied d/x,f", "import")
	m := f.Mount("ws")
	f.Shell(m.Dir, `rm -r d f; echo >d; mkdir f; echo >f/y`)
	f.does("conflicts d,f/y", "export")
	f.does("conflicts d/x,f", "import")
	f.Run("snapshot", "ws", "swapped")
	f.does("copied d,f/y; removed d/x,f", "export", "--delete")
	expect(t, "keys", f.keys(), "d f/y")
	f.drop("d")
	f.drop("f/y")
	f.put("d/x", "1", "f", "2")
	f.does("copied d/x,f; removed d,f/y,f/; overwritten d/x,f", "import", "--delete")
	expect(t, "the tree", f.Shell(m.Dir, `cat d/x f`), "12")
	f.Run("fsck")
}

func TestAnExportNamesWhatObjectsCannotHold(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	m := f.Mount("ws")
	long := strings.Repeat(strings.Repeat("n", 250)+"/", 4) + strings.Repeat("n", 20)
	check(t, os.MkdirAll(m.Path(filepath.Dir(long)), 0o755))
	f.Shell(m.Dir, `mkdir empty; mkfifo fifo; printf 1 >hard; ln hard hard2; ln -s hard link; echo >$'\xff'; echo >' ..'; echo >`+long)
	f.does("copied empty/,hard,hard2; left out  ..,fifo,link,"+long+",\xff; changed hard,hard2", "export")
	expect(t, "keys", f.keys(), "empty/ hard hard2")
	expectIn(t, f.Run(f.args("export")...), "link: is a symbolic link", `"\xff": has a name that is not UTF-8`, "more than 1024 bytes", "0 copied")

	f.put("hard", "2")
	f.does("copied hard", "import")
	expect(t, "the two names", f.Shell(m.Dir, `cat hard hard2; rmdir empty`), "21")
	f.Run(f.args("export", "--delete")...)
	expect(t, "keys", f.keys(), "hard hard2")
}

func TestOthersWriteDuringATransfer(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	const size = 9 << 20 // three ranges down, two parts up
	f.put("big", noise(1, size), "deleted", "0", "doomed", "0", "small", "0", "vanishes", "0")
	var churn func()
	seed := byte(10)
	churn = func() {
		seed++
		f.put("big", noise(seed, size))
		f.hooks["GET big bytes=8388608"] = churn
	}
	f.before("GET big bytes=8388608", churn)
	expectIn(t, fails(t, f.Host, 1, "failed", f.args("import")...).Message, "changed while it was being read", "nothing is imported")
	fails(t, f.Host, 1, "not_found", "ls", "ws")

	f.before("GET big bytes=8388608", func() { f.put("big", noise(2, size)) })
	f.before("GET vanishes", func() { f.drop("vanishes") })
	f.does("copied big,deleted,doomed,small; left out vanishes", "import")
	m := f.Mount("ws")
	expect(t, "one version", content(t, m.Path("big")) == noise(2, size), true)

	f.Shell(m.Dir, `echo w | tee -a big deleted small new zz; rm doomed`)
	f.before("POST big?uploadId", func() { f.put("big", "theirs") })
	f.before("HEAD deleted", func() { f.drop("deleted") })
	f.before("HEAD doomed", func() { f.put("doomed", "theirs") })
	f.before("PUT new", func() { f.put("new", "theirs") })
	f.before("PUT small", func() { f.put("small", "theirs") })
	f.before("GET /", func() { check(t, os.WriteFile(m.Path("zz"), []byte("too late"), 0o644)) })
	f.does("copied zz; conflicts big,deleted,doomed,new,small", "export", "--delete", "--force")
	expect(t, "objects", f.get("big")+f.get("doomed")+f.get("new")+f.get("small")+f.get("zz"), strings.Repeat("theirs", 4)+"w\n")
	for unfinished := range f.env.Client.ListIncompleteUploads(t.Context(), f.env.Bucket, "data/big", true) {
		t.Errorf("an upload is left: %v", unfinished)
	}
}

func TestATransferOutlivesFaultsOrChangesNothing(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	big := noise(3, 9<<20)
	f.put("big", big, "one", "1", "two", "2")
	denied := testenv.Fault{Method: "GET", Path: "/data/two", Status: 403}
	f.proxy.Set(denied)
	fails(t, f.Host, 1, "failed", f.args("import")...)
	fails(t, f.Host, 1, "not_found", "ls", "ws")

	m := f.Mount("ws")
	expectIn(t, fails(t, f.Host, 1, "failed", f.args("import")...).Message, "data/two", "access denied")
	expect(t, "files and snapshots", fmt.Sprint(names(f.Host, "ws"), len(history(f.Host, "ws"))), "0")
	f.proxy.Set(
		testenv.Fault{Path: "list-type", Status: 503, Times: 2},
		testenv.Fault{Path: "/data/big", CutReply: true, Times: 3},
		testenv.Fault{Path: "/data/one", Down: true, Times: 2},
	)
	f.does("copied big,one,two", "import")
	expect(t, "big", content(t, m.Path("big")) == big, true)

	f.Shell(m.Dir, `echo w | tee -a big one new; rm two`)
	f.proxy.Set(
		testenv.Fault{Method: "PUT", Path: "partNumber=2", Status: 500, Times: 1},
		testenv.Fault{Method: "POST", Path: "uploadId", LoseReply: true, Times: 1},
		testenv.Fault{Method: "PUT", Path: "/data/one", LoseReply: true, Times: 1},
		testenv.Fault{Method: "PUT", Path: "/data/new", Status: 403, Times: 1}, // as MinIO may beside a delete
		testenv.Fault{Method: "PUT", Path: "/data/new", LoseReply: true, Times: 1},
		testenv.Fault{Method: "DELETE", LoseReply: true, Times: 1},
	)
	f.does("copied big,new,one; removed two", "export", "--delete")
	expect(t, "big", f.get("big") == big+"w\n", true)
	f.does("", "export")
	f.asked("")

	small := f.Mount("small", "--quota", "1M")
	expectIn(t, fails(t, f.Host, 1, "no_space", "import", "small", f.env.URL("data")).Message, "--quota")
	expect(t, "files", f.Shell(small.Dir, "ls"), "")
}

func TestATransferKeepsAwayFromTheStore(t *testing.T) {
	t.Parallel()
	f := newFerry(t)
	f.put("file", "1")
	upload(t, f.env, "zebra", []byte("2"))
	f.does("copied file", "import")
	for _, args := range [][]string{
		{"import", "ws", f.env.URL("store")}, {"export", "ws", f.env.URL("store/ns/")}, {"export", "ws", f.env.URL("")},
		{"import", "ws", f.env.URL(""), "--delete"}, {"export", "ws", f.env.URL(""), "--objects-endpoint", f.endpoint},
	} {
		expectIn(t, fails(t, f.Host, 2, "invalid_argument", args...).Message, "overlap the store")
	}
	for _, args := range [][]string{
		{"import", "ws", "/a/dir"}, {"import", f.env.URL("data"), "ws"}, {"import", "ws@s", f.env.URL("data")},
		f.args("import", "--path", "../up"), f.args("export", "--path", "file"),
	} {
		fails(t, f.Host, 2, "invalid_argument", args...)
	}
	fails(t, f.Host, 1, "not_found", "import", "ws", f.env.URL("typo"), "--delete")
	fails(t, f.Host, 1, "not_found", f.args("export", "--path", "typo", "--delete")...)

	f.proxy.ResetCounts()
	f.Run("import", "all", f.env.URL(""), "--objects-endpoint", f.endpoint, "--path", "in/here")
	expect(t, "imported", f.Run("cat", "all", "in/here/data/file")+f.Run("cat", "all", "in/here/zebra"), "12")
	fails(t, f.Host, 1, "not_found", "ls", "all", "in/here/store")
	expect(t, "reads of the store", f.proxy.Count("", "/store/ns"), 0)
}

func TestTheHolderNeedsNoKeysForTheObjects(t *testing.T) {
	t.Parallel()
	remote := testenv.S3(t)
	upload(t, remote, "file", []byte("far"))
	h := hosts.New(t, testenv.Dir(t))
	m := h.Mount("ws")
	keys := remote.Config.Keys
	h.Vars = append(h.Vars, "AWS_SHARED_CREDENTIALS_FILE="+tempFile(t,
		fmt.Appendf(nil, "[far]\naws_access_key_id = %s\naws_secret_access_key = %s\n", keys.AccessKey, keys.SecretKey)))
	args := []string{"import", "ws", remote.URL(""), "--objects-endpoint", remote.Config.Endpoint}
	expectIn(t, h.Try(args...).Stderr, "no S3 keys")
	h.Run(append(args, "--objects-profile", "far")...)
	expect(t, "content", content(t, m.Path("file")), "far")
}
