package sandbox_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

// Exposed ports are real sockets, so this test runs outside a bubble.

func fetch(url string) (status int, body string, _ error) {
	request := must(http.NewRequestWithContext(ctx, http.MethodGet, url, nil))
	request.Close = true
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	return reply.StatusCode, string(text), err
}

func TestAnExposedPortFollowsItsSandbox(t *testing.T) {
	f := fleet.New(t)
	want := func(url string, status int, part string) {
		t.Helper()
		got, body, err := fetch(url)
		f.Check(err)
		f.Equal(got, status)
		f.Contains(body, part)
	}
	a := f.NewDaemon("a").WithAudit().Serve()
	create(a, model.Spec{})
	must(a.Jobs("box").Detach(ctx, model.Command{Script: "httpd 8080"}))
	for _, spec := range []model.PortSpec{{Public: true, TTL: time.Hour}, {TTL: time.Millisecond}} {
		wantError(f, errorOf(a.Ports("box").Expose(ctx, 8080, spec)), errcode.Invalid)
	}
	wantError(f, errorOf(a.Ports("box").Expose(ctx, 0, model.PortSpec{})), errcode.Invalid)

	port := must(a.Ports("box").Expose(ctx, 8080, model.PortSpec{}))
	bare, _, _ := strings.Cut(port.URL, "?")
	want(port.URL, http.StatusOK, "box GET /")
	want(bare, http.StatusUnauthorized, "")
	f.Equal(a.Audited("port-request")[0].Outcome, "denied")
	f.Equal(must(a.Ports("box").List(ctx))[0].URL, bare)
	want(must(a.Ports("box").Expose(ctx, 9090, model.PortSpec{})).URL, http.StatusBadGateway, "")

	// The next daemon listens at the same address, and a request resumes the sandbox.
	f.Check(a.ShutDown(ctx))
	a = a.Successor().Serve()
	want(port.URL, http.StatusOK, "box GET /")
	wantAudited(f, a, "wake")
	f.Equal(must(a.Ports("box").Expose(ctx, 8080, model.PortSpec{Public: true})).URL, bare)
	want(bare+"page", http.StatusOK, "box GET /page")

	must(a.Stop(ctx, "box"))
	want(bare, http.StatusServiceUnavailable, "")
	f.Check(a.Ports("box").Unexpose(ctx, 8080))
	f.Equal(len(must(a.Ports("box").List(ctx))), 1)
	testenv.Eventually(t, "the port to close", func() bool {
		_, _, err := fetch(bare)
		return err != nil
	})
}

func TestAPortNeedNotWakeItsSandbox(t *testing.T) {
	f := fleet.New(t)
	a := f.Start("a")
	create(a, model.Spec{Lifetime: model.Lifetime{AutoResume: model.ResumeNever}})
	must(a.Jobs("box").Detach(ctx, model.Command{Script: "httpd 8080"}))
	url := must(a.Ports("box").Expose(ctx, 8080, model.PortSpec{})).URL
	must(a.Pause(ctx, "box"))
	for _, want := range []int{http.StatusServiceUnavailable, http.StatusOK} {
		status, _, err := fetch(url)
		f.Equal([]any{status, err}, []any{want, nil})
		update(a, model.Update{AutoResume: model.ResumeDefault})
	}
}
