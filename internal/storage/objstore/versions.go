package objstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"slices"
	"strings"

	"github.com/minio/minio-go/v7"
)

// On a versioned bucket a Put or a Delete frees nothing: what it replaces becomes an old version.
// Nothing here needs those, but the operator may keep them as a backup.

// The states of versioning.
const (
	VersioningOff       = "" // also for a directory, and for a server that has no versions
	VersioningEnabled   = "enabled"
	VersioningSuspended = "suspended"
	VersioningUnknown   = "unknown" // the server does not tell these keys
)

// Versions is what the bucket of a store does about old versions.
type Versions struct {
	State string

	s3 *s3Store
	// reusesNull is set unless a write is known to make a new version. Otherwise it may replace the
	// version with the ID "null", which is then the current one.
	reusesNull bool
}

// FindVersions asks for the state of versioning, which usually takes one request. If the keys may not
// ask, it looks at the object sample instead, which should have been written lately.
func FindVersions(ctx context.Context, s Store, sample string) *Versions {
	s3, ok := backendOf(s).(*s3Store)
	if !ok {
		return &Versions{}
	}
	v := &Versions{s3: s3, reusesNull: true}
	var config minio.BucketVersioningConfiguration
	var status int
	err := s3.ask(ctx, func() (err error) {
		config, err = s3.client.GetBucketVersioning(ctx, s3.bucket)
		status = statusOf(err)
		return err
	})
	switch {
	case config.Enabled():
		v.State, v.reusesNull = VersioningEnabled, len(config.ExcludedPrefixes) > 0
	case config.Suspended():
		v.State = VersioningSuspended
	case err != nil && status != http.StatusNotImplemented && status != http.StatusMethodNotAllowed:
		v.State = VersioningUnknown
		if object, _ := s3.client.StatObject(ctx, s3.bucket, s3.prefix+sample, minio.StatObjectOptions{}); object.VersionID != "" {
			v.State = VersioningEnabled
		}
	}
	return v
}

// backendOf returns the bucket or directory behind a Handle, and any other Store as it is.
func backendOf(s Store) Store {
	if h, ok := s.(*Handle); ok {
		return h.counter.next
	}
	return s
}

// ask makes a request that a caller can do without, and so retries it only briefly.
func (s *s3Store) ask(ctx context.Context, request func() error) error {
	return Backoff{For: briefRetry}.Do(ctx, func() error { return s.client.Explain(ctx, s.bucket, request()) })
}

// Kept reports whether the bucket is known to be versioned, or to have been.
func (v *Versions) Kept() bool { return v.State == VersioningEnabled || v.State == VersioningSuspended }

// errEnough ends a listing early.
var errEnough = errors.New("enough was listed")

// walk visits the versions and delete markers under prefix, by key and the latest first. It calls
// begin before each try.
func (v *Versions) walk(ctx context.Context, prefix string, begin func(), visit func(minio.ObjectInfo) error) error {
	opts := minio.ListObjectsOptions{Prefix: v.s3.prefix + prefix, Recursive: true, WithVersions: true}
	return v.s3.ask(ctx, func() error {
		begin()
		for version := range inKeyOrder(v.s3.client.ListObjectsIter(ctx, v.s3.bucket, opts)) {
			if version.Err != nil {
				return version.Err
			}
			if visit(version) != nil {
				break
			}
		}
		return ctx.Err() // the iterator ends silently when it is cancelled
	})
}

// inKeyOrder sorts a listing of versions by key, with the latest version of each first. A server may
// send all the delete markers of a page apart from its versions, and a marker must not seem to be alone.
func inKeyOrder(listing iter.Seq[minio.ObjectInfo]) iter.Seq[minio.ObjectInfo] {
	const page = 1000 // so no entry is further than this from its place
	age := func(version *minio.ObjectInfo) int {
		if version.IsLatest {
			return 0
		}
		return 1
	}
	return func(yield func(minio.ObjectInfo) bool) {
		var held []*minio.ObjectInfo
		yieldAllBut := func(keep int) bool {
			slices.SortStableFunc(held, func(a, b *minio.ObjectInfo) int { return cmp.Or(strings.Compare(a.Key, b.Key), age(a)-age(b)) })
			for ; len(held) > keep; held = held[1:] {
				if !yield(*held[0]) {
					return false
				}
			}
			return true
		}
		for version := range listing {
			if version.Err != nil {
				yield(version)
				return
			}
			if held = append(held, &version); len(held) == 2*page && !yieldAllBut(page) {
				return
			}
		}
		yieldAllBut(0)
	}
}

// OldVersions is a count of what a bucket keeps beside its current objects.
type OldVersions struct {
	Count int64 // of versions and delete markers
	Bytes int64
	// CurrentBytes is the size of the current objects in the same listing.
	CurrentBytes int64
	// More is set if the count stopped at its limit.
	More bool
	// Err says why there is no count.
	Err error
}

// Count lists the versions under prefix, up to limit of them unless that is zero.
func (v *Versions) Count(ctx context.Context, prefix string, limit int64) (old OldVersions) {
	if v.State == VersioningOff {
		return old
	}
	err := v.walk(ctx, prefix, func() { old = OldVersions{} }, func(version minio.ObjectInfo) error {
		switch {
		case version.IsLatest && !version.IsDeleteMarker:
			old.CurrentBytes += version.Size
		case limit > 0 && old.Count == limit:
			old.More = true
			return errEnough
		default:
			old.Count++
			old.Bytes += version.Size
		}
		return nil
	})
	if err != nil {
		return OldVersions{Err: withoutRight(err, "s3:ListBucketVersions")}
	}
	return old
}

// withoutRight names the permission that a denied request needs.
func withoutRight(err error, permission string) error {
	if errors.Is(err, ErrDenied) {
		return fmt.Errorf("%w: the keys need %s", ErrDenied, permission)
	}
	return err
}

// rulePrefix is all that a lifecycle rule should cover: the namespaces, and nothing beside them.
func (v *Versions) rulePrefix() string { return v.s3.prefix + "ns/" }

// Rule returns a lifecycle configuration that lets the store's old versions go after a day, in the
// JSON that AWS's command and MinIO's mc take.
func (v *Versions) Rule() string {
	return fmt.Sprintf(`{"Rules":[{"ID":"wsfs-old-versions","Status":"Enabled","Filter":{"Prefix":%s},`+
		`"NoncurrentVersionExpiration":{"NoncurrentDays":1},"Expiration":{"ExpiredObjectDeleteMarker":true}}]}`, jsonString(v.rulePrefix()))
}

// ExpiryDays returns after how many days a lifecycle rule removes the store's old versions. It
// returns zero if there is no such rule, or the keys may not read it.
func (v *Versions) ExpiryDays(ctx context.Context) int {
	config, err := v.s3.client.GetBucketLifecycle(ctx, v.s3.bucket)
	if err != nil {
		return 0
	}
	for _, rule := range config.Rules {
		filter, days := rule.RuleFilter, int(rule.NoncurrentVersionExpiration.NoncurrentDays)
		onlyPrefix := filter.And.IsEmpty() && filter.Tag.IsEmpty() && filter.ObjectSizeGreaterThan == 0 && filter.ObjectSizeLessThan == 0
		if rule.Status == "Enabled" && days > 0 && onlyPrefix && strings.HasPrefix(v.rulePrefix(), rule.Prefix+filter.Prefix) {
			return days
		}
	}
	return 0
}
