package objstore_test

import (
	"fmt"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestAListingThatEndsEarlyReadsNoFurther(t *testing.T) {
	t.Parallel()
	p := testenv.S3(t).Proxy(t)
	s := p.Env.Open(t)
	for i := range 105 { // more than a short page
		put(t, s, fmt.Sprintf("due/%03d", i), "")
	}
	for _, c := range []struct{ keys, requests int }{{0, 1}, {3, 1}, {103, 2}} {
		p.ResetCounts()
		found, err := s.List(objstore.Before(t.Context(), fmt.Sprintf("due/%03d", c.keys)), "due/")
		if must(t, err); len(found) != c.keys || p.Count("", "") != c.requests {
			t.Errorf("got %d keys in %d requests, want %+v", len(found), p.Count("", ""), c)
		}
	}
}
