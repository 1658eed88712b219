// Package volume makes a workspace durable. It keeps a workspace as an ordered map whose
// keys it does not interpret. It manages the head, the lease, the journal's records,
// commits and the snapshot table.
//
// Writer.Update puts a change in the journal and in a layer in memory. The Writer's four
// goroutines take it from there:
//
//   - commitLoop freezes that layer, merges it into the stored tree, and uploads the packs.
//   - publishLoop PUTs the head, which is the only moment at which the store's view of a
//     workspace changes. The head names the tree, and carries a short log of the records
//     that came after it. So an fsync of a small change needs no commit, only this PUT.
//   - logLoop moves that log to blobs when it gets long, so that later heads need not repeat it.
//   - quietLoop asks for such a PUT once the changes stop coming.
package volume

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/base/lru"
	"wsfs/internal/storage/btree"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// Defaults and bounds of the local resources.
const (
	DefaultNamespace = "default"
	DefaultCacheSize = 10 << 30
	MinCacheSize     = 16 << 20

	maxJournal  = 2 << 30
	nodeMemory  = 40 << 20
	chunkMemory = 16 << 20
	// scanNodeMemory is nodeMemory for a Store from ForScan.
	scanNodeMemory = 12 << 20
)

// Config says which store to use and which of this host's resources.
type Config struct {
	Store     objstore.Config // an empty URL means DefaultStore
	Namespace string          // empty means DefaultNamespace
	StateDir  string          // empty means DefaultStateDir
	// CacheSize bounds the local disk: half of it, up to 2 GiB, for a workspace's
	// journal and the rest for the cache. Zero means DefaultCacheSize.
	CacheSize int64
	// Quota bounds the file data that a command can bring a workspace to. Zero is none.
	Quota int64
	Log   *slog.Logger // nil means slog.Default
}

// DefaultStore returns the directory that is the store when none is named.
func DefaultStore() string {
	return filepath.Join(xdg("XDG_DATA_HOME", ".local/share"), "wsfs", "store")
}

// DefaultStateDir returns the state directory when none is named.
func DefaultStateDir() string {
	return filepath.Join(xdg("XDG_STATE_HOME", ".local/state"), "wsfs")
}

func xdg(variable, fallback string) string {
	if dir := os.Getenv(variable); filepath.IsAbs(dir) {
		return dir
	}
	home, _ := os.UserHomeDir()
	return filepath.Join(home, fallback)
}

// Resolve fills in the defaults, makes paths absolute and checks the result.
func (c Config) Resolve() (Config, error) {
	c.Store.URL = cmp.Or(c.Store.URL, DefaultStore())
	c.Namespace = cmp.Or(c.Namespace, DefaultNamespace)
	c.CacheSize = cmp.Or(c.CacheSize, DefaultCacheSize)
	c.Log = cmp.Or(c.Log, slog.Default())
	if err := CheckName("namespace", c.Namespace); err != nil {
		return c, err
	}
	if c.CacheSize < MinCacheSize {
		return c, fmt.Errorf("%w: a cache size of %d bytes is too small: give at least 16M", ErrInvalid, c.CacheSize)
	}
	var err error
	if c.Store.URL, err = objstore.ResolveURL(c.Store.URL); err != nil {
		return c, fmt.Errorf("%w: the store's location %w", ErrInvalid, err)
	}
	if c.StateDir, err = objstore.ResolveDir(cmp.Or(c.StateDir, DefaultStateDir())); err != nil {
		return c, fmt.Errorf("%w: the state directory %w", ErrInvalid, err)
	}
	return c, nil
}

// Store is one namespace of a store, with this host's caches. It is safe for
// concurrent use.
type Store struct {
	cfg     Config
	id      string
	objects objstore.Store
	packs   *pack.Packs
	nodes   *btree.Nodes
	chunks  *lru.Cache[pack.Hash, []byte] // plain chunks that were read in part
	servers *sync.Map
	// endedWatch has the ETag of the last tombstone that was found in the place of a watch.
	endedWatch *atomic.Value
}

// OpenStore opens the store that cfg names, and makes it if there is none.
func OpenStore(ctx context.Context, cfg Config) (*Store, error) {
	cfg, err := cfg.Resolve()
	if err != nil {
		return nil, err
	}
	objects, err := objstore.Open(ctx, cfg.Store)
	if err != nil {
		return nil, err
	}
	s, err := NewStore(objects, objects.ID(), cfg)
	if err != nil {
		return nil, err
	}
	// Within the namespace, since keys may be limited to that.
	objects.ProbeOnce(filepath.Join(cfg.StateDir, "probed"), s.Key(""))
	return s, nil
}

// PrepareToWrite does now what this host's first write to the store would otherwise wait for.
func (s *Store) PrepareToWrite(ctx context.Context) {
	if objects, ok := s.objects.(*objstore.Handle); ok {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		objects.ProbeNow(ctx)
	}
}

// NewStore is OpenStore for objects that are open already. The id keeps their
// local state apart from that of other stores.
func NewStore(objects objstore.Store, id string, cfg Config) (*Store, error) {
	cfg, err := cfg.Resolve()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(cfg.StateDir, 0o700); err != nil {
		return nil, fmt.Errorf("make the state directory: %w (choose another with --state-dir)", err)
	}
	s := Store{cfg: cfg, id: id, objects: objects, servers: new(sync.Map), endedWatch: new(atomic.Value)}
	return s.withCaches(cfg.CacheSize - s.journalBudget()), nil
}

func (s Store) withCaches(diskBytes int64) *Store {
	s.packs = pack.Open(s.objects, s.Key("packs/"), filepath.Join(s.cfg.StateDir, "cache"), diskBytes)
	s.nodes = btree.NewNodes(s.packs, nodeMemory)
	s.chunks = lru.New[pack.Hash, []byte](chunkMemory, nil)
	return &s
}

// Uncached returns a Store that ignores everything this host has cached. The caller must
// Close it.
func (s *Store) Uncached() *Store { return s.withCaches(0) }

// WithQuota returns a Store whose Config.Quota is at most quota, unless that is zero. It shares all
// else with s, and needs no Close of its own.
func (s *Store) WithQuota(quota int64) *Store {
	own := *s
	if quota > 0 {
		own.cfg.Quota = min(quota, cmp.Or(s.cfg.Quota, quota))
	}
	return &own
}

// ForScan returns a Store for one pass through much of a tree. It has small caches in memory of its
// own, since what it reads would fill those of s, and is seldom needed again. The caller must call
// done instead of Close.
func (s *Store) ForScan() (scan *Store, done func()) {
	own := *s
	own.packs, done = s.packs.ForScan()
	own.nodes = btree.NewNodes(own.packs, scanNodeMemory)
	return &own, done
}

// Close frees the caches. Close every Writer and Reader first.
func (s *Store) Close() { s.packs.Close() }

// Config returns the settings in use, with defaults filled in.
func (s *Store) Config() Config { return s.cfg }

// ID returns the store's random identifier.
func (s *Store) ID() string { return s.id }

// Log returns the logger for errors that have no caller to return to.
func (s *Store) Log() *slog.Logger { return s.cfg.Log }

// Objects returns the whole object store. Form keys for it with Key.
func (s *Store) Objects() objstore.Store { return s.objects }

// Key returns the object key of path within the namespace.
func (s *Store) Key(path string) string { return "ns/" + s.cfg.Namespace + "/" + path }

// Packs returns the namespace's packs.
func (s *Store) Packs() *pack.Packs { return s.packs }

// Nodes returns the source of tree nodes.
func (s *Store) Nodes() *btree.Nodes { return s.nodes }

// Servers returns package control's table of the workspaces that are held through this
// Store, by name. It lives here so that each Store has a table of its own.
func (s *Store) Servers() *sync.Map { return s.servers }

// Requests returns the counts of requests made so far, if they are kept.
func (s *Store) Requests() objstore.Stats {
	if counted, ok := s.objects.(interface{ Stats() objstore.Stats }); ok {
		return counted.Stats()
	}
	return objstore.Stats{}
}

func (s *Store) journalBudget() int64 { return min(s.cfg.CacheSize/2, maxJournal) }

// localDir returns the directory with the journals of a workspace.
func (s *Store) localDir(name string) string {
	return filepath.Join(s.cfg.StateDir, "workspaces", s.id, s.cfg.Namespace, name)
}
