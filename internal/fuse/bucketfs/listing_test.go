package bucketfs

import (
	"archive/tar"
	"bytes"
	"fmt"
	"path"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// putWith is put for an object with one item of metadata.
func (p outsider) putWith(name, content, item, value string) {
	opts := minio.PutObjectOptions{UserMetadata: map[string]string{item: value}}
	_, err := p.env.Client.PutObject(p.t.Context(), p.env.Bucket, "store/"+name, strings.NewReader(content), int64(len(content)), opts)
	check(p.t, err)
}

// types returns NAME:TYPE for the entries of a small directory, as a program sees them that
// looks none up.
func (k *kernel) types(dir uint32) string {
	var all []string
	for e := k.must(opReadDir, dir, transfer(k.openDir(dir), 0, 32<<10)); len(e) > 0; {
		length := order.Uint32(e[16:])
		kind := map[uint32]string{syscall.DT_REG: "f", syscall.DT_DIR: "d", syscall.DT_LNK: "l"}[order.Uint32(e[20:])]
		all, e = append(all, string(e[24:][:length])+":"+kind), e[24+(length+7)&^7:]
	}
	return strings.Join(all[dots:], " ")
}

// mode looks a name up, and lets the kernel forget it.
func (k *kernel) mode(dir uint32, name string) string {
	k.t.Helper()
	reply := k.must(opLookup, dir, text(name))
	k.must(opForget, order.Uint32(reply), words(1, 0))
	return fmt.Sprintf("%o", order.Uint32(reply[100:]))
}

// age lets all that the mount has learnt expire.
func (k *kernel) age() {
	k.update(func() {
		for _, n := range k.nodes.byID {
			n.checked = time.Time{}
		}
		k.lister.recent = nil
	})
}

func TestMinIOListsAttributes(t *testing.T) {
	proxy := testenv.S3(t).Proxy(t)
	o, k := outsider{t, proxy.Env}, newKernel(t, options(t, proxy.Env.Config))
	o.put("empty", "")
	o.putWith("link", "run", "mode", "41471")
	o.putWith("marker", "", "mode", "16832")
	o.putWith("run", "text", "mode", "0100750")
	expect(t, "the types", k.types(1), "empty:f link:l marker: run:f")
	proxy.ResetCounts()
	expect(t, "the modes", k.mode(1, "empty")+" "+k.mode(1, "link")+" "+k.mode(1, "run"), "100644 120777 100750")
	expect(t, "requests", proxy.Count("", ""), 0)
	expect(t, "an old marker", k.mode(1, "marker"), "40700")

	// No listing from before a change made here undoes it.
	k.types(1)
	run := k.find(1, "run")
	k.must(opSetAttr, run, setAttr(fuse.FATTR_MODE, 0, 0o600))
	k.must(opForget, run, words(1, 0))
	expect(t, "the mode after a chmod", k.mode(1, "run"), "100600")

	o.put("dir/sub/a", "1")
	o.put("dir/sub/b", "2")
	sub := k.find(k.find(1, "dir"), "sub")
	k.types(sub)
	k.must(opRename, 1, words(1, 0), text("dir"), text("moved"))
	k.find(sub, "a")
	k.find(sub, "b")
	k.must(opRename, sub, words(sub, 0), text("a"), text("b"))

	o.putWith("odd", "text", "a+b", "no XML tag has that name")
	expect(t, "a listing that MinIO garbles", strings.Contains(k.types(1), "odd:f"), true)
}

func TestAListingMakesNoNodesPastTheBound(t *testing.T) {
	env := testenv.S3(t)
	o, k := outsider{t, env}, newKernel(t, options(t, env.Config))
	for _, name := range []string{"a", "b", "c"} {
		o.put(name, "text")
	}
	k.update(func() {
		for len(k.nodes.byID) < pruneAbove-1 {
			k.nodes.byID[k.nodes.newID()] = k.nodes.root
		}
	})
	names, _ := k.list(1, k.openDir(1), 0)
	expect(t, "the listing", strings.Join(names, " "), ". .. a b c")
	k.update(func() { expect(t, "nodes", len(k.nodes.byID), pruneAbove) })
}

func TestLateLookupsInALargeDirectoryCostARequestForEachPage(t *testing.T) {
	testenv.Long(t)
	proxy := testenv.S3(t).Proxy(t)
	var names []string
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	bucket, prefix, _ := objstore.ParseS3URL(proxy.Env.Config.URL)
	for i := range 3 * pageSize {
		names = append(names, fmt.Sprintf("%04d", i))
		check(t, w.WriteHeader(&tar.Header{Name: path.Join(prefix, names[i]), ModTime: time.Unix(1e9, 0), Size: 1}))
		_, err := w.Write([]byte("x"))
		check(t, err)
	}
	check(t, w.Close())
	_, err := proxy.Env.Client.PutObject(t.Context(), bucket, "all.tar", &archive, int64(archive.Len()), minio.PutObjectOptions{
		UserMetadata: map[string]string{"Snowball-Auto-Extract": "true"}, DisableMultipart: true, DisableContentSha256: true,
	})
	check(t, err)
	k := newKernel(t, options(t, proxy.Env.Config))
	k.listAll(1, k.openDir(1), 0)
	k.age()
	for i, name := range names {
		if i == pageSize/2 {
			proxy.ResetCounts() // by now, lookups have asked for their first page
		}
		k.find(1, name)
	}
	if got := proxy.Count("", ""); got >= refreshAfter {
		t.Errorf("%d requests for the later pages", got)
	}
}

func TestALongListingOnOtherServers(t *testing.T) {
	const count = 200
	var names []string
	for i := range count {
		names = append(names, fmt.Sprintf("%03d", i))
	}
	b := newOddBucket(t, names...)
	k := newKernel(t, options(t, b.config))
	requestsOf := func(work func()) int64 {
		before := b.requests.Load()
		work()
		return b.requests.Load() - before
	}
	list := func() { k.listAll(1, k.openDir(1), 0) }
	statAll := func() {
		for _, name := range names {
			k.find(1, name)
		}
	}
	expect(t, "requests for the names", requestsOf(list), 1)
	for _, name := range names[:lookAheadAfter] {
		k.find(1, name)
	}
	testenv.Eventually(t, "lookups ahead of the kernel", func() bool { return b.requests.Load() == 1+3*lookAheadAfter })
	statAll()
	expect(t, "requests for ls -l", b.requests.Load(), 1+count)
	k.age()
	expect(t, "requests for another ls -l", requestsOf(func() { list(); statAll() }), 1)

	// The program looks at the files when their page is long gone.
	k = newKernel(t, options(t, b.config))
	list()
	k.age()
	if got := requestsOf(statAll); got > count+3*refreshAfter {
		t.Errorf("%d requests for %d files", got, count)
	}
}
