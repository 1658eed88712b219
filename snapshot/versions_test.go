package snapshot_test

import (
	"crypto/rand"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/snapshot"
)

const garbageBytes = 256 << 10

var purge = snapshot.GCOptions{PurgeVersions: true}

func randomFile(name string, size int) archives.Member {
	data := make([]byte, size)
	_, _ = rand.Read(data) // never fails
	return archives.File(name, string(data))
}

func versioned(t *testing.T) *testenv.Env {
	env := testenv.S3(t)
	noError(t, env.Client.EnableVersioning(t.Context(), env.Bucket))
	return env
}

func makeGarbage(t *testing.T, s *fs.Store) {
	hydrateMembers(t, s, "gone", false, randomFile("f", garbageBytes))
	noError(t, snapshot.Remove(t.Context(), s, "gone"))
}

func collect(t *testing.T, s *fs.Store, opts snapshot.GCOptions) snapshot.Collected {
	t.Helper()
	result, err := snapshot.GC(t.Context(), s, opts)
	noError(t, err)
	return result
}

// listVersions returns how many versions and markers each key has, and the size of them all.
func listVersions(t *testing.T, env *testenv.Env) (counts map[string]int, total int64) {
	counts = map[string]int{}
	for o := range env.Client.ListObjectsIter(t.Context(), env.Bucket, minio.ListObjectsOptions{Prefix: "store/", Recursive: true, WithVersions: true}) {
		noError(t, o.Err)
		counts[strings.TrimPrefix(o.Key, "store/")]++
		total += o.Size
	}
	return counts, total
}

func putObject(t *testing.T, env *testenv.Env, key, text string) {
	_, err := env.Client.PutObject(t.Context(), env.Bucket, "store/"+key, strings.NewReader(text), int64(len(text)), minio.PutObjectOptions{})
	noError(t, err)
}

func TestOnlyAPurgeFreesAVersionedBucket(t *testing.T) {
	env := versioned(t)
	s := newHost(t, env)
	hydrateMembers(t, s, "kept", false, randomFile("f", 1000))
	makeGarbage(t, s)
	foreign := []string{"notes", "wsfs-probe-notes/a", "ns/default/notes", "ns/default/packs/notes", "ns/default2/heads/w"}
	for _, key := range foreign {
		putObject(t, env, key, "first")
		putObject(t, env, key, "second")
	}

	r := collect(t, s, snapshot.GCOptions{})
	if r.Deleted == 0 || r.FreedBytes != 0 || r.VersionBytes < garbageBytes || r.Versioning != "enabled" || !strings.Contains(r.VersionsNote, "--purge-versions") {
		t.Fatalf("a plain gc: %+v", r)
	}
	env.MC(t, []byte(r.LifecycleRule), "ilm", "rule", "import", "minio/"+env.Bucket)
	checks := objstore.Diagnose(t.Context(), env.Config)
	if !slices.ContainsFunc(checks, func(c objstore.Check) bool {
		return c.OK && c.Hint == "" && strings.HasSuffix(c.Detail, "KiB; a lifecycle rule removes them after 1 day")
	}) {
		t.Errorf("with the rule, the doctor says %+v", checks)
	}

	counts, before := listVersions(t, env)
	r = collect(t, s, snapshot.GCOptions{PurgeVersions: true, DryRun: true})
	if now, _ := listVersions(t, env); !maps.Equal(now, counts) || r.FreedBytes < garbageBytes || r.PurgedVersions == 0 {
		t.Errorf("a dry run: %+v", r)
	}
	r = collect(t, s, purge)
	counts, after := listVersions(t, env)
	if off := r.FreedBytes - (before - after); before-after < garbageBytes || off < 0 || off > 2000 { // the collector's lease is written outside its counts
		t.Errorf("the bucket has lost %d bytes: %+v", before-after, r)
	}
	for _, key := range foreign {
		if counts[key] != 2 {
			t.Errorf("%s, which is not ours, has %d versions", key, counts[key])
		}
		delete(counts, key)
	}
	current := map[string]bool{}
	listed, err := env.Open(t).List(t.Context(), "")
	noError(t, err)
	for _, o := range listed {
		current[o.Key] = true
	}
	for key, count := range counts {
		if !strings.HasSuffix(key, "_gc.lease") && (count != 1 || !current[key]) {
			t.Errorf("%s has %d versions", key, count)
		}
	}
	expectSound(t, s)
}

func TestPurgeLeavesALockedVersionDeleted(t *testing.T) {
	env := *testenv.S3(t)
	ctx := t.Context()
	env.Bucket += "-locked"
	env.Config.URL = env.URL("store")
	noError(t, env.Client.MakeBucket(ctx, env.Bucket, minio.MakeBucketOptions{ObjectLocking: true}))
	s := newHost(t, &env)
	makeGarbage(t, s)
	packs, err := env.Open(t).List(ctx, "ns/default/packs/")
	noError(t, err)
	noError(t, env.Client.PutObjectRetention(ctx, env.Bucket, "store/"+packs[0].Key,
		minio.PutObjectRetentionOptions{Mode: new(minio.Governance), RetainUntilDate: new(time.Now().Add(time.Hour))}))

	r := collect(t, s, purge)
	counts, _ := listVersions(t, &env)
	left, err := env.Open(t).List(ctx, "ns/default/packs/")
	if !strings.Contains(r.VersionsNote, "Object Lock") || r.FreedBytes >= garbageBytes || r.PurgedVersions == 0 || counts[packs[0].Key] != 2 || len(left) > 0 || err != nil {
		t.Errorf("%+v; versions %v; current packs %v, %v", r, counts, left, err)
	}
}

func TestPurgeWhileVersioningIsSuspended(t *testing.T) {
	env := testenv.S3(t)
	s, ctx := newHost(t, env), t.Context()
	makeGarbage(t, s)
	putObject(t, env, "ns/default/images/a", "before versioning")
	noError(t, env.Client.EnableVersioning(ctx, env.Bucket))
	putObject(t, env, "ns/default/images/a", "current")
	collect(t, s, snapshot.GCOptions{})
	noError(t, env.Client.SuspendVersioning(ctx, env.Bucket))

	makeGarbage(t, s)
	if r := collect(t, s, snapshot.GCOptions{}); r.Versioning != "suspended" || r.FreedBytes/garbageBytes != 1 || r.VersionBytes/garbageBytes != 1 {
		t.Errorf("a plain gc: %+v", r)
	}
	r := collect(t, s, purge)
	// A write would make the version "null" current again, so the purge must leave that.
	if counts, total := listVersions(t, env); total > 10_000 || counts["ns/default/images/a"] != 2 {
		t.Errorf("%+v leaves %d bytes in %v", r, total, counts)
	}
}

func TestGCWithoutAccessToVersions(t *testing.T) {
	env := versioned(t)
	proxy := env.Proxy(t)
	s := newHost(t, proxy.Env)
	refusing := func(status int, paths ...string) snapshot.Collected {
		t.Helper()
		var faults []testenv.Fault
		for _, path := range paths {
			faults = append(faults, testenv.Fault{Path: path, Status: status})
		}
		proxy.Set(faults...)
		makeGarbage(t, s)
		return collect(t, s, purge)
	}
	if r := refusing(http.StatusForbidden, "versioning=", "versions=", "lifecycle="); r.FreedBytes != 0 || r.LifecycleRule == "" || !strings.Contains(r.VersionsNote, "s3:ListBucketVersions") {
		t.Errorf("keys that may not ask: %+v", r)
	}
	if r := refusing(http.StatusForbidden, "delete="); r.FreedBytes != 0 || !strings.Contains(r.VersionsNote, "s3:DeleteObjectVersion") {
		t.Errorf("keys that may not purge: %+v", r)
	}
	if r := refusing(http.StatusNotImplemented, "versioning=", "versions="); r.FreedBytes < garbageBytes || r.Versioning != "" || r.VersionsNote != "" {
		t.Errorf("a server without versions: %+v", r)
	}
	s = newHost(t, testenv.Dir(t))
	if r := refusing(0); r.FreedBytes < garbageBytes || r.VersionsNote != "" {
		t.Errorf("a directory: %+v", r)
	}
}
