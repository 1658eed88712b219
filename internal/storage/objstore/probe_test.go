package objstore_test

import (
	"log/slog"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

func TestOpenRefusesServerThatChecksAndWritesLater(t *testing.T) {
	t.Parallel()
	p := testenv.S3(t).Proxy(t)
	for _, header := range []string{"If-None-Match", "If-Match"} {
		p.Set(testenv.Fault{CheckEarly: header, Latency: 50 * time.Millisecond})
		wantRefusal(t, p.Env.Config, objstore.ErrNoConditions, "conditional writes")
		wantEmptyBucket(t, p.Env)
	}
}

func TestEachHostProbesEachEndpointOnce(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	open := func(through *testenv.Env, stateDir string) *volume.Store {
		s, err := volume.OpenStore(t.Context(), volume.Config{Store: through.Config, StateDir: stateDir, Log: slog.New(slog.DiscardHandler)})
		must(t, err)
		t.Cleanup(s.Close)
		return s
	}
	write := func(s *volume.Store) error {
		w, err := s.Open(t.Context(), "w", volume.Options{Create: true})
		if err != nil {
			return err
		}
		return w.Close(t.Context())
	}
	read := func(s *volume.Store) {
		r, err := s.Read(t.Context(), volume.Spec{Workspace: "w"})
		must(t, err)
		r.Close()
	}
	wantProbe := func(p *testenv.Proxy, want bool) {
		t.Helper()
		if got := p.Count("", "probe") > 0; got != want {
			t.Errorf("probed: %v, want %v", got, want)
		}
		p.ResetCounts()
	}
	good, other, first, second := env.Proxy(t), env.Proxy(t), t.TempDir(), t.TempDir()
	open(good.Env, first)
	wantProbe(good, true)
	must(t, write(open(good.Env, first)))
	wantProbe(good, false)

	other.Set(testenv.Fault{CheckEarly: "If-Match", Latency: 50 * time.Millisecond})
	for range 2 {
		s := open(other.Env, first)
		wantErr(t, write(s), objstore.ErrNoConditions)
		read(s) // data can still be taken out
	}

	good.Set(testenv.Fault{Method: "PUT", Status: 403}, testenv.Fault{Method: "DELETE", Status: 403})
	s := open(good.Env, second)
	read(s)
	wantProbe(good, false)
	wantErr(t, write(s), objstore.ErrDenied)

	good.Set()
	good.ResetCounts()
	must(t, write(s))
	wantProbe(good, true)
	must(t, write(open(good.Env, second)))
	wantProbe(good, false)

	s = open(good.Env, t.TempDir())
	s.PrepareToWrite(t.Context())
	wantProbe(good, true)
	must(t, write(s))
	wantProbe(good, false)
	wantKeys(t, s.Objects(), "", "ns/default/heads/w", objstore.MarkerKey)
}
