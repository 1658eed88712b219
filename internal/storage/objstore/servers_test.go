package objstore_test

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// together runs subtests all at once, since they mostly wait.
func together[T any](t *testing.T, cases map[string]T, test func(*testing.T, T)) {
	var wg sync.WaitGroup
	for name, c := range cases {
		wg.Go(func() { t.Run(name, func(t *testing.T) { test(t, c) }) })
	}
	wg.Wait()
}

func TestSuiteOnOtherServers(t *testing.T) {
	t.Parallel()
	under := func(rules testenv.Rules) func(*testing.T) objstore.Store {
		return func(t *testing.T) objstore.Store {
			env := testenv.S3(t)
			env.Open(t) // the probe has a test of its own
			return env.Strict(t, rules).Env.Open(t)
		}
	}
	servers := map[string]func(*testing.T) objstore.Store{"aws": under(testenv.AWS), "r2": under(testenv.R2), "ceph": under(testenv.Ceph)}
	if testenv.IsLong() { // make test has a round trip on it
		servers["seaweedfs"] = func(t *testing.T) objstore.Store { return testenv.SeaweedFS(t).Open(t) }
	}
	together(t, servers, func(t *testing.T, open func(*testing.T) objstore.Store) {
		cases := maps.Clone(suite)
		if strings.HasSuffix(t.Name(), "r2") && !testenv.IsLong() {
			delete(cases, "one winner") // its 13 writes take as many seconds
		} else if strings.HasSuffix(t.Name(), "seaweedfs") {
			delete(cases, "emptied directory") // that keeps its name for a while, which no key of a store needs
		}
		together(t, cases, func(t *testing.T, test func(*testing.T, objstore.Store)) { test(t, open(t)) })
	})
}

func TestDiagnoseNamesWhatAServerLacks(t *testing.T) {
	t.Parallel()
	type server struct {
		rules testenv.Rules
		want  string
	}
	// MinIO is behind them all, and has no conditional deletes.
	together(t, map[string]server{
		"aws":     {testenv.AWS, "region eu-north-1"},
		"r2":      {testenv.R2, "; quick writes to one key; parts of unequal size"},
		"ceph":    {testenv.Ceph, "; If-Match with quotes; CRC-32 checksums"},
		"old crc": {testenv.Rules{RefusesCRC: true}, "; CRC-32 checksums"},
	}, func(t *testing.T, c server) {
		env := testenv.S3(t)
		strict := env.Strict(t, c.rules)
		var found string
		for _, check := range objstore.Diagnose(t.Context(), strict.Env.Config) {
			if lack, _, _ := strings.Cut(check.Detail, ":"); !check.OK {
				t.Errorf("got %+v", check)
			} else if check.Name == "server lacks" && lack != "conditional deletes" {
				found += "; " + lack
			} else if _, region, _ := strings.Cut(check.Detail, "answers, "); region != "region us-east-1" {
				found += region
			}
		}
		if found != c.want || strict.Refused("TooManyRequests") > 80 {
			t.Errorf("found %q, want %q; %d requests came too early", found, c.want, strict.Refused("TooManyRequests"))
		}
		wantEmptyBucket(t, env)
	})
}

func TestOneWriteASecondCostsOneRefusalEach(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	env.Open(t)
	strict := env.Strict(t, testenv.R2)
	s, start := strict.Env.Open(t), time.Now()
	for i := range 3 {
		put(t, s, "head", fmt.Sprint(i))
	}
	if n := strict.Refused("TooManyRequests"); n > 2 || time.Since(start) < 2*time.Second {
		t.Errorf("%d refusals in %v", n, time.Since(start))
	}
}

func TestAConflictKeepsTheQuotes(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	put(t, p.Env.Open(t), "k", "theirs")
	s := p.Env.Open(t)
	p.ResetCounts()
	_, err := s.Put(t.Context(), "k", []byte("late"), objstore.Condition{ETag: "stale"})
	if wantErr(t, err, objstore.ErrConflict); p.Count("PUT", "") != 1 {
		t.Errorf("sent %d writes", p.Count("PUT", ""))
	}
}

func TestDamageOnTheWayIsCaught(t *testing.T) {
	for name, rules := range map[string]testenv.Rules{"crc": {}, "md5": testenv.Ceph} {
		env := testenv.S3(t).Strict(t, rules).Env
		target, err := url.Parse(env.Config.Endpoint)
		must(t, err)
		var damaged atomic.Bool
		link := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(p *httputil.ProxyRequest) {
			r := p.Out
			r.URL.Scheme, r.URL.Host = target.Scheme, target.Host
			if r.Method == http.MethodPut && strings.HasSuffix(r.URL.Path, "/k") && !damaged.Swap(true) {
				r.Body = io.NopCloser(strings.NewReader("evil"))
			}
		}})
		defer link.Close()
		env.Config.Endpoint = link.URL
		s := env.Open(t)
		if put(t, s, "k", "good"); get(t, s, "k") != "good" || !damaged.Load() {
			t.Errorf("%s: the object has %q", name, get(t, s, "k"))
		}
	}
}

func TestAWriteThatIsDeniedOnceIsRepeated(t *testing.T) {
	p := testenv.S3(t).Proxy(t)
	s := p.Env.Open(t)
	p.Set(testenv.Fault{Method: "PUT", Status: 403, Times: 1})
	put(t, s, "k", "text")
	p.Set(testenv.Fault{Method: "PUT", Status: 403})
	_, err := s.Put(t.Context(), "k", nil, objstore.Condition{})
	wantErr(t, err, objstore.ErrDenied)
}
