// Package lru is a least-recently-used cache whose bound is a total cost, such
// as bytes, rather than a number of entries.
package lru

import "sync"

type item[K comparable, V any] struct {
	key        K
	value      V
	cost       int64
	prev, next *item[K, V]
}

// Cache is safe for concurrent use.
type Cache[K comparable, V any] struct {
	budget  int64
	dropped func(V)

	mu    sync.Mutex // guards the fields below
	cost  int64
	items map[K]*item[K, V]
	ring  item[K, V] // ring.next is the most recently used
}

// New returns a cache whose total cost is at most budget. If dropped is not nil, it is called under
// the cache's lock with every value that is removed.
func New[K comparable, V any](budget int64, dropped func(V)) *Cache[K, V] {
	c := &Cache[K, V]{budget: budget, dropped: dropped, items: map[K]*item[K, V]{}}
	c.ring.prev, c.ring.next = &c.ring, &c.ring
	return c
}

// Get returns the value of key and marks it as used.
func (c *Cache[K, V]) Get(key K) (value V, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	it, ok := c.items[key]
	if !ok {
		return value, false
	}
	it.unlink()
	c.pushFront(it)
	return it.value, true
}

// Add sets the value of key, and drops old entries until the cache is within its budget.
func (c *Cache[K, V]) Add(key K, value V, cost int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if old, ok := c.items[key]; ok {
		c.drop(old)
	}
	it := &item[K, V]{key: key, value: value, cost: cost}
	c.items[key] = it
	c.cost += cost
	c.pushFront(it)
	for c.cost > c.budget {
		c.drop(c.ring.prev)
	}
}

// Remove drops key if it is there.
func (c *Cache[K, V]) Remove(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if it, ok := c.items[key]; ok {
		c.drop(it)
	}
}

// Clear drops everything.
func (c *Cache[K, V]) Clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.items) > 0 {
		c.drop(c.ring.prev)
	}
}

func (c *Cache[K, V]) pushFront(it *item[K, V]) {
	it.prev, it.next = &c.ring, c.ring.next
	it.prev.next, it.next.prev = it, it
}

func (it *item[K, V]) unlink() {
	it.prev.next, it.next.prev = it.next, it.prev
}

func (c *Cache[K, V]) drop(it *item[K, V]) {
	it.unlink()
	delete(c.items, it.key)
	c.cost -= it.cost
	if c.dropped != nil {
		c.dropped(it.value)
	}
}
