package testenv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"wsfs/internal/storage/objstore"
)

// Memory is an objstore.Store in memory. It starts empty, without a marker.
type Memory struct {
	mu      sync.Mutex // guards the fields below
	objects map[string]object
	puts    int
}

type object struct {
	data []byte // never changed, so clones share it
	info objstore.Info
}

// NewMemory returns an empty store.
func NewMemory() *Memory { return &Memory{objects: map[string]object{}} }

// Clone returns an independent copy: the store as a crash would leave it now.
func (m *Memory) Clone() *Memory {
	m.mu.Lock()
	defer m.mu.Unlock()
	return &Memory{objects: maps.Clone(m.objects), puts: m.puts}
}

func (m *Memory) Get(ctx context.Context, key string, r objstore.Range) ([]byte, objstore.Info, error) {
	if err := errors.Join(ctx.Err(), objstore.CheckKey(key)); err != nil {
		return nil, objstore.Info{}, err
	}
	m.mu.Lock()
	o, ok := m.objects[key]
	m.mu.Unlock()
	if !ok {
		return nil, objstore.Info{}, fmt.Errorf("get %q: %w", key, objstore.ErrNotFound)
	}
	start, end := r.Bounds(o.info.Size)
	return bytes.Clone(o.data[start:end]), o.info, nil
}

func (m *Memory) Put(ctx context.Context, key string, data []byte, c objstore.Condition) (string, error) {
	if err := errors.Join(ctx.Err(), objstore.CheckKey(key)); err != nil {
		return "", err
	}
	data = bytes.Clone(data)
	m.mu.Lock()
	defer m.mu.Unlock()
	if !c.Holds(m.objects[key].info.ETag) {
		return "", fmt.Errorf("put %q: %w", key, objstore.ErrConflict)
	}
	m.puts++
	etag := strconv.Itoa(m.puts)
	m.objects[key] = object{data, objstore.Info{Key: key, Size: int64(len(data)), ETag: etag, Modified: time.Now()}}
	return etag, nil
}

func (m *Memory) List(ctx context.Context, prefix string) ([]objstore.Info, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	var infos []objstore.Info
	for key, o := range m.objects {
		if strings.HasPrefix(key, prefix) {
			infos = append(infos, o.info)
		}
	}
	slices.SortFunc(infos, func(a, b objstore.Info) int { return strings.Compare(a.Key, b.Key) })
	return infos, nil
}

func (m *Memory) Delete(ctx context.Context, key string) error {
	if err := errors.Join(ctx.Err(), objstore.CheckKey(key)); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.objects, key)
	return nil
}
