package objstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/minio/minio-go/v7"
)

const (
	// maxPurgeRound bounds the versions that a purge has in memory.
	maxPurgeRound = 50_000
	maxDeleteList = 1000 // S3's limit for one request

	nullVersion = "null"
)

// Ownership says what a purge may assume of a key.
type Ownership int

// The kinds of Ownership.
const (
	Foreign   Ownership = iota // its versions stay
	Rewritten                  // ours, and may be written again at any time
	Final                      // ours, and never written again once it is deleted
)

// Purged is the result of Purge.
type Purged struct {
	Count int64 // of versions and delete markers
	Bytes int64
	// Err says why some have stayed.
	Err error
}

// oldVersion is a version or a delete marker that may be removed. Its key is the bucket's.
type oldVersion struct {
	key, id string
	size    int64
}

// Purge removes the old versions and the delete markers of our objects under prefix. Others may write
// meanwhile. What a Get returns never changes by it, even if it is cut short: a current version is
// never removed, and a current marker only once a listing shows nothing beneath it.
func (v *Versions) Purge(ctx context.Context, prefix string, owner func(key string) Ownership, dryRun bool) (result Purged) {
	if v.State == VersioningOff {
		return result
	}
	for uncovered := false; ; {
		found, full, err := v.removable(ctx, prefix, owner)
		if err != nil {
			result.Err = withoutRight(err, "s3:ListBucketVersions")
			return result
		}
		before := result.Count
		for batch := range slices.Chunk(found, maxDeleteList) {
			if !dryRun {
				batch, err = v.remove(ctx, batch)
				result.Err = cmp.Or(result.Err, err)
			}
			for _, version := range batch {
				result.Count++
				result.Bytes += version.size
			}
		}
		// One more round takes the markers that this one has left alone. Writers make new old
		// versions all the time, so it is no use to go on until there are none.
		if dryRun || result.Count == before || !full && uncovered {
			return result
		}
		uncovered = !full
	}
}

// removable lists what can go now. It is full if it has stopped at maxPurgeRound.
func (v *Versions) removable(ctx context.Context, prefix string, owner func(string) Ownership) (found []oldVersion, full bool, err error) {
	var (
		current minio.ObjectInfo // of the key that is being listed
		alone   bool             // nothing has been seen beneath it
	)
	add := func(version minio.ObjectInfo) {
		kind := owner(strings.TrimPrefix(version.Key, v.s3.prefix))
		mayBecomeCurrent := version.VersionID == nullVersion && v.reusesNull && (kind != Final || !current.IsDeleteMarker)
		// A delete without an ID would hit the current version.
		if kind != Foreign && version.VersionID != "" && !mayBecomeCurrent {
			found = append(found, oldVersion{version.Key, version.VersionID, version.Size})
		}
	}
	endKey := func() {
		if alone && current.IsDeleteMarker {
			add(current)
		}
	}
	err = v.walk(ctx, prefix, func() { found, current, alone = nil, minio.ObjectInfo{}, false }, func(version minio.ObjectInfo) error {
		if version.Key != current.Key {
			endKey()
			current, alone = version, version.IsLatest
		} else if alone = false; current.IsLatest && !version.IsLatest && version.VersionID != current.VersionID {
			add(version)
		}
		if full = len(found) >= maxPurgeRound; full {
			return errEnough
		}
		return nil
	})
	if !full {
		endKey()
	}
	return found, full, err
}

// remove returns the versions that the server has confirmed to be gone. It never asks to bypass a retention.
func (v *Versions) remove(ctx context.Context, batch []oldVersion) (removed []oldVersion, _ error) {
	objects, sizes := make([]minio.ObjectInfo, len(batch)), map[oldVersion]int64{}
	for i, version := range batch {
		objects[i] = minio.ObjectInfo{Key: version.key, VersionID: version.id}
		sizes[oldVersion{key: version.key, id: version.id}] = version.size
	}
	var refusal error
	err := v.s3.ask(ctx, func() error {
		results, err := v.s3.client.RemoveObjectsWithIter(ctx, v.s3.bucket, slices.Values(objects), minio.RemoveObjectsOptions{})
		if err != nil {
			return err
		}
		for r := range results {
			version := oldVersion{key: r.ObjectName, id: cmp.Or(r.ObjectVersionID, r.DeleteMarkerVersionID, nullVersion)}
			if reply, ok := errors.AsType[minio.ErrorResponse](r.Err); ok && reply.StatusCode == 0 { // about this version alone
				refusal = fmt.Errorf("the server answered %s; Object Lock may protect them, or the keys lack s3:DeleteObjectVersion", reply.Code)
			} else if r.Err != nil {
				return r.Err
			} else if size, asked := sizes[version]; asked {
				delete(sizes, version)
				removed = append(removed, oldVersion{version.key, version.id, size})
			}
		}
		return ctx.Err()
	})
	return removed, cmp.Or(withoutRight(err, "s3:DeleteObjectVersion"), refusal)
}

// PurgeProbes is Purge for the tests of conditional writes at the top of the store.
func (v *Versions) PurgeProbes(ctx context.Context, dryRun bool) Purged {
	return v.Purge(ctx, probePrefix, func(key string) Ownership {
		if strings.Contains(key, "/") {
			return Foreign
		}
		return Final
	}, dryRun)
}

// IsProbe reports whether a key, without its folders, is that of a test of conditional writes.
func IsProbe(name string) bool { return strings.HasPrefix(name, probePrefix) }
