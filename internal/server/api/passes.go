package api

import (
	"crypto/rand"
	"crypto/sha256"
	"maps"
	"sync"
	"time"
)

// passes are random texts that each stand for a value, for a while, and only in this process. They
// are found by their hashes, so that the time of a look-up reveals nothing.
type passes[T any] struct {
	life   time.Duration
	perKey int // the most that one key holds; a further pass ends that key's soonest to expire

	mu   sync.Mutex // guards held and its entries
	held map[digest]*pass[T]
}

type digest = [sha256.Size]byte

func digestOf(text string) digest { return sha256.Sum256([]byte(text)) }

type pass[T any] struct {
	key     string // the API key that it was issued to
	value   T
	expires time.Time
}

func newPasses[T any](life time.Duration, perKey int) *passes[T] {
	return &passes[T]{life: life, perKey: perKey, held: map[digest]*pass[T]{}}
}

// issue returns a new pass.
func (p *passes[T]) issue(key string, value T) (text string, expires time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now, count := time.Now(), 0
	var next digest
	for id, each := range p.held {
		if !now.Before(each.expires) {
			delete(p.held, id)
		} else if each.key == key {
			if count++; count == 1 || each.expires.Before(p.held[next].expires) {
				next = id
			}
		}
	}
	if count >= p.perKey {
		delete(p.held, next)
	}
	text, expires = rand.Text(), now.Add(p.life)
	p.held[digestOf(text)] = &pass[T]{key, value, expires}
	return text, expires
}

// find returns the value of a pass that has not expired.
func (p *passes[T]) find(text string) (T, bool) { return p.use(text, func(digest) {}) }

// take is find, and ends the pass.
func (p *passes[T]) take(text string) (T, bool) {
	return p.use(text, func(id digest) { delete(p.held, id) })
}

// renew begins the life of a pass again, unless it has expired.
func (p *passes[T]) renew(text string) {
	p.use(text, func(id digest) { p.held[id].expires = time.Now().Add(p.life) })
}

func (p *passes[T]) use(text string, ifFound func(digest)) (value T, found bool) {
	id := digestOf(text)
	p.mu.Lock()
	defer p.mu.Unlock()
	held := p.held[id]
	if held == nil || !time.Now().Before(held.expires) {
		return value, false
	}
	ifFound(id)
	return held.value, true
}

// withdraw ends the passes of the keys for which gone reports true.
func (p *passes[T]) withdraw(gone func(key string) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.held, func(_ digest, each *pass[T]) bool { return gone(each.key) })
}
