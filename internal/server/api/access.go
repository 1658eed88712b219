package api

import (
	"net/http"

	"wsfs/sandbox/policy"
)

// Handler serves the whole API.
type Handler interface {
	http.Handler

	// SetAccess replaces Config.Keys and Config.Namespaces for the calls that begin from now on. A
	// namespace that stays must have the same Manager. Only one goroutine may call it.
	SetAccess(keys policy.Keyring, namespaces map[string]Namespace)
	// Ready returns why callers had better ask another daemon.
	Ready() error
}

// access is who may call, and what they reach. It is replaced, and never changed.
type access struct {
	keys    policy.Keyring
	servers map[string]*server
}

// keyToKeep returns the key that a session or a code is to stand for. A daemon without keys ignores what it is sent.
func (a *access) keyToKeep(sent string) string {
	if len(a.keys) == 0 {
		return ""
	}
	return sent
}

// servers returns those of the namespaces that are served now.
func (g *frontDoor) servers() map[string]*server { return g.access.Load().servers }

func (g *frontDoor) SetAccess(keys policy.Keyring, namespaces map[string]Namespace) {
	next := &access{keys: keys, servers: map[string]*server{}}
	for name, n := range namespaces {
		if next.servers[name] = g.servers()[name]; next.servers[name] == nil {
			next.servers[name] = newServer(n, g)
		}
	}
	before := g.access.Swap(next)
	g.sessions.withdraw(func(key string) bool {
		was, _ := g.callerWith(key, before.keys)
		is, known := g.callerWith(key, keys)
		return !known || is.Namespace != was.Namespace
	})
}
