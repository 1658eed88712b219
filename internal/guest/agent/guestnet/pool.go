package guestnet

import (
	"net/netip"
)

// pool assigns an address to each key. When it is full, it reuses the oldest address that is not in
// use.
type pool[K comparable] struct {
	first  netip.Addr
	slots  []poolSlot[K]
	index  map[K]int
	oldest int
}

type poolSlot[K comparable] struct {
	key   K
	users int
}

func newPool[K comparable](first netip.Addr) pool[K] {
	return pool[K]{first: first, index: map[K]int{}}
}

// add returns the slot of key, assigning one if needed. Fewer than poolSize slots may be in use.
func (p *pool[K]) add(key K) int {
	i, ok := p.index[key]
	if ok {
		return i
	}
	i = len(p.slots)
	if i < poolSize {
		p.slots = append(p.slots, poolSlot[K]{})
	} else {
		for i = p.oldest; p.slots[i].users > 0; {
			i = (i + 1) % poolSize
		}
		p.oldest = (i + 1) % poolSize
		delete(p.index, p.slots[i].key)
	}
	p.slots[i].key, p.index[key] = key, i
	return i
}

func (p *pool[K]) addr(slot int, ipv6 bool) netip.Addr {
	return inFamily(netip.AddrFrom4([4]byte(be.AppendUint32(nil, be.Uint32(p.first.AsSlice())+uint32(slot)))), ipv6)
}

func (p *pool[K]) keyAt(addr netip.Addr) (key K, ok bool) {
	bytes := addr.As16()
	slot := be.Uint32(bytes[12:]) - be.Uint32(p.first.AsSlice())
	if addr.Is6() && !ipv6Prefix.Contains(addr) || slot >= uint32(len(p.slots)) {
		return key, false
	}
	return p.slots[slot].key, true
}
