package lru

import (
	"slices"
	"testing"
)

func TestDropsLeastRecentlyUsedByCost(t *testing.T) {
	var dropped []string
	c := New[string](10, func(v string) { dropped = append(dropped, v) })
	c.Add("a", "A", 4)
	c.Add("b", "B", 4)
	c.Get("a")
	c.Add("c", "C", 4)
	c.Add("a", "A2", 1)
	if v, ok := c.Get("a"); !ok || v != "A2" {
		t.Errorf("a is %q, %v", v, ok)
	}
	c.Add("huge", "H", 11)
	if want := []string{"B", "A", "C", "A2", "H"}; !slices.Equal(dropped, want) {
		t.Errorf("dropped %q, want %q", dropped, want)
	}
}
