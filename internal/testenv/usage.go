package testenv

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
)

// Usage has the sizes of objects, by the folder of their namespace that they are in.
type Usage map[string][]int64

// Add counts an object.
func (u Usage) Add(key string, size int64) {
	_, path, _ := strings.Cut(key, "ns/default/")
	folder, _, _ := strings.Cut(path, "/")
	u[folder] = append(u[folder], size)
}

// Bytes returns the total.
func (u Usage) Bytes() (total int64) {
	for _, sizes := range u {
		for _, size := range sizes {
			total += size
		}
	}
	return total
}

func (u Usage) String() string {
	text := fmt.Sprintf("%d bytes", u.Bytes())
	for _, folder := range slices.Sorted(maps.Keys(u)) {
		text += fmt.Sprintf("; %s/ %d in %d", folder, Usage{"": u[folder]}.Bytes(), len(u[folder]))
	}
	return text
}

// Usage lists the whole bucket with the server's own client. With versions, it counts those too.
func (e *Env) Usage(t testing.TB, versions bool) Usage {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	u := Usage{}
	for object := range e.Client.ListObjects(ctx, e.Bucket, minio.ListObjectsOptions{Recursive: true, WithVersions: versions}) {
		if object.Err != nil {
			t.Fatal(object.Err)
		}
		u.Add(object.Key, object.Size)
	}
	return u
}
