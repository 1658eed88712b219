package snapshot_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/fs"
	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

// usageOf returns a store's usage, and its categories by name.
func usageOf(t *testing.T, s *fs.Store) (snapshot.StoreUsage, map[string]int64) {
	t.Helper()
	u, err := snapshot.Usage(t.Context(), s, snapshot.UsageOptions{})
	noError(t, err)
	categories := map[string]int64{}
	for _, c := range u.Categories {
		if categories[c.Name] = c.Bytes; c.Bytes < 0 {
			t.Errorf("%s has %d bytes", c.Name, c.Bytes)
		}
	}
	return u, categories
}

func listedBytes(t *testing.T, objects objstore.Store, prefix string) (total int64) {
	listed, err := objects.List(t.Context(), prefix)
	noError(t, err)
	for _, o := range listed {
		total += o.Size
	}
	return total
}

// blobsOf walks a tree in the plain way.
func blobsOf(t *testing.T, s *volume.Store, root pack.Ref, isTable bool) map[pack.Ref]bool {
	blobs := map[pack.Ref]bool{}
	noError(t, btree.Walk(t.Context(), s.Nodes(), root, func(ref pack.Ref) bool { blobs[ref] = true; return true }, func(key, value string) error {
		if _, chunk, _ := vfs.ChunkOf(key, value); !isTable {
			for ref := range chunk.Blobs {
				blobs[ref] = true
			}
		}
		return nil
	}))
	return blobs
}

func TestUsageAgreesWithAWalkOfEachTree(t *testing.T) {
	for seed := range uint64(testenv.Scale(2, 20)) {
		ctx, objects, rng := t.Context(), testenv.NewMemory(), rand.New(rand.NewPCG(seed, 0))
		s := hostOn(t, objects)
		store, specs := (*volume.Store)(s), []string{"w"}
		var members []archives.Member
		for n := range 150 {
			members = append(members, archives.File(fmt.Sprint(n), fmt.Sprint("text", n%100)))
		}
		hydrateMembers(t, s, "w", false, members...)
		for step := range 25 {
			spec := specs[rng.IntN(len(specs))]
			workspace, _, _ := strings.Cut(spec, "@")
			// A step fails if it picks what has been removed.
			switch name := fmt.Sprint("n", step); rng.IntN(6) {
			case 0:
				_, specs = snapshot.Fork(ctx, s, spec, name), append(specs, name)
			case 1:
				_, _ = snapshot.Create(ctx, s, workspace, name, nil)
				specs = append(specs, workspace+"@"+name)
			case 2:
				if spec != "w" {
					_ = snapshot.Remove(ctx, s, spec)
				}
			default:
				hydrateMembers(t, s, workspace, true, randomFile(fmt.Sprint(rng.IntN(150)), 1+rng.IntN(5000)))
			}
		}

		users := map[pack.Ref][]string{} // each is WORKSPACE@SNAPSHOT, or has something else after the @
		heads, err := store.Heads(ctx, nil)
		noError(t, err)
		for _, h := range heads {
			all, err := store.Snapshots(ctx, h.Snapshots)
			noError(t, err)
			for _, entry := range append(all, volume.Snapshot{Root: h.Root, Ancestors: h.Ancestors}, volume.Snapshot{Name: "/", Root: volume.Root{Ref: h.Snapshots}}) {
				for ref := range blobsOf(t, store, entry.Root.Ref, entry.Name == "/") {
					users[ref] = append(users[ref], h.Name+"@"+entry.Name)
				}
				for _, tree := range volume.TreesOf(entry.Ancestors) {
					for ref := range blobsOf(t, store, tree, false) {
						users[ref] = append(users[ref], h.Name+"@ ancestors")
					}
				}
			}
		}
		sizes := func(isOurs func(user string) bool) (sums [3]int64) {
			for ref, all := range users {
				if !slices.ContainsFunc(all, isOurs) {
					continue
				}
				if sums[0] += ref.Footprint(); slices.ContainsFunc(all, func(user string) bool { return !isOurs(user) }) {
					sums[2] += ref.Footprint()
				}
			}
			return [3]int64{sums[0], sums[0] - sums[2], sums[2]}
		}
		u, _ := usageOf(t, s)
		for _, o := range u.Owners {
			_, head, err := objects.Get(ctx, store.Key("heads/"+o.Name), objstore.Range{})
			noError(t, err)
			if want := sizes(func(user string) bool { return strings.HasPrefix(user, o.Name+"@") }); want != [3]int64{o.Bytes - head.Size, o.ExclusiveBytes - head.Size, o.SharedBytes} {
				t.Errorf("seed %d: %+v, want %v and a head of %d", seed, o, want, head.Size)
			}
			for _, p := range o.Parts {
				if p.Kind == "ancestors" {
					p.Snapshot = " ancestors"
				}
				if want := sizes(func(user string) bool { return user == o.Name+"@"+p.Snapshot }); want != [3]int64{p.Bytes, p.ExclusiveBytes, p.SharedBytes} {
					t.Errorf("seed %d: %s has %+v, want %v", seed, o.Name, p, want)
				}
			}
		}
		if total := listedBytes(t, objects, ""); u.TotalBytes != total || len(u.Notes) > 0 || len(u.Owners) == 0 {
			t.Errorf("seed %d: the store has %d bytes: %+v", seed, total, u)
		}
	}
}

func TestUsageAgreesWithTheBucket(t *testing.T) {
	env, ctx := versioned(t), t.Context()
	s := newHost(t, env)
	hydrateMembers(t, s, "w", false, randomFile("f", 3000))
	noError(t, snapshot.Fork(ctx, s, "w", "fork"))
	makeGarbage(t, s)
	for key, text := range map[string]string{"notes": "1", "ns/default/packs/notes": "22", "ns/other/heads/w": "4444"} {
		putObject(t, env, key, text)
	}
	core := minio.Core{Client: env.Client}
	for _, key := range []string{"store/upload", "elsewhere"} {
		id, err := core.NewMultipartUpload(ctx, env.Bucket, key, minio.PutObjectOptions{})
		noError(t, err)
		_, err = core.PutObjectPart(ctx, env.Bucket, key, id, 1, strings.NewReader("12345"), 5, minio.PutObjectPartOptions{})
		noError(t, err)
	}

	reading := env.Allowing(t, "s3:GetObject", "s3:ListBucket", "s3:GetBucketVersioning", "s3:ListBucketVersions", "s3:ListBucketMultipartUploads", "s3:ListMultipartUploadParts")
	u, got := usageOf(t, newHost(t, reading))
	_, total := listVersions(t, env)
	if u.TotalBytes != total+5 || got["foreign"] != 3 || got["other_namespaces"] != 4 || got["unfinished_uploads"] != 5 || got["shared"] < 3000 ||
		got["old_versions"] != total-listedBytes(t, env.Open(t), "") || u.Versioning != "enabled" || u.LifecycleRule == "" || len(u.Notes) != 1 {
		t.Errorf("the bucket has %d bytes, and an upload of 5: %+v", total, u)
	}
	before := listedBytes(t, env.Open(t), "ns/default/packs/")
	collect(t, s, snapshot.GCOptions{})
	if freed := before - listedBytes(t, env.Open(t), "ns/default/packs/"); freed != u.CollectableBytes || freed < garbageBytes {
		t.Errorf("gc has freed %d bytes, not %d", freed, u.CollectableBytes)
	}

	u, _ = usageOf(t, newHost(t, env.Allowing(t, "s3:GetObject", "s3:ListBucket")))
	if notes := strings.Join(u.Notes, "\n"); len(u.Owners) != 2 || !strings.Contains(notes, "s3:ListBucketMultipartUploads") {
		t.Errorf("with fewer rights: %+v", u)
	}
}

func TestUsageReadsEachPackOnceAndNoTombstone(t *testing.T) {
	const depth = 30
	ctx, objects := t.Context(), objstore.Count(testenv.NewMemory())
	editHistory(t, objects, 100, depth)
	s := hostOn(t, objects)
	for n := range 100 {
		noError(t, snapshot.Fork(ctx, s, "w", fmt.Sprint("fork", n)))
		noError(t, (*volume.Store)(s).Drop(ctx, fmt.Sprint("fork", n)))
	}
	before := objects.Stats()
	usageOf(t, hostOn(t, objects))
	if cost := objects.Stats().Sub(before); cost.Requests() > depth+25 || cost.Puts+cost.Deletes > 0 {
		t.Errorf("it cost %+v", cost)
	}
}

func TestUsageAndCheckFollowRepacking(t *testing.T) {
	const depth = 30
	objects := objstore.Count(testenv.NewMemory())
	editHistory(t, objects, 100, depth)
	_, before := usageOf(t, hostOn(t, objects))
	if r := collect(t, hostOn(t, objects), snapshot.GCOptions{Grace: snapshot.DefaultGrace}); r.Repacked < depth {
		t.Fatalf("%+v", r)
	}
	for _, when := range []string{"beside the old packs", "without them"} {
		u, got := usageOf(t, hostOn(t, objects))
		total := listedBytes(t, objects, "")
		if u.TotalBytes != total || len(u.Notes) > 0 || got["foreign"] > 0 || (got["workspaces"]-before["workspaces"])/100 != 0 { // the head has changed
			t.Errorf("%s, with %d bytes: %+v; before: %v", when, total, u, before)
		}
		expectSound(t, hostOn(t, objects))
		if r := collect(t, hostOn(t, objects), snapshot.GCOptions{}); r.FreedBytes != u.CollectableBytes {
			t.Errorf("%s, gc has freed %d bytes, not %d", when, r.FreedBytes, u.CollectableBytes)
		}
	}
}

func TestUsageOfReadersDamageAndLimitedKeys(t *testing.T) {
	ctx, objects := t.Context(), testenv.WithHooks(testenv.NewMemory())
	s := hostOn(t, objects)
	hydrateMembers(t, s, "w", false, randomFile("f", 3000))
	r, err := (*volume.Store)(s).Read(ctx, volume.Spec{Workspace: "w"})
	noError(t, err)
	defer r.Close()
	if _, got := usageOf(t, s); got["workspaces"] < 3000 || got["shared"]+got["readers"] > 0 {
		t.Errorf("with a reader: %v", got)
	}
	noError(t, snapshot.Remove(ctx, s, "w"))
	if u, got := usageOf(t, s); got["readers"] < 3000 || u.CollectableBytes >= 3000 {
		t.Errorf("with only a reader: %+v", u)
	}

	hydrateMembers(t, s, "w", false, randomFile("f", 3000))
	h, err := (*volume.Store)(s).LiveHead(ctx, "w")
	noError(t, err)
	noError(t, (*volume.Store)(s).Packs().Delete(ctx, h.Root.Ref.Pack))
	objects.Before(func(_ context.Context, c testenv.Call) error {
		if c.Op == testenv.OpList && c.Key == "" {
			return objstore.ErrDenied
		}
		return nil
	})
	u, _ := usageOf(t, hostOn(t, objects))
	if notes := strings.Join(u.Notes, "\n"); !strings.Contains(notes, "wsfs fsck") || !strings.Contains(notes, "only this namespace") {
		t.Errorf("%+v", u)
	}
}
