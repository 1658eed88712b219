package sandbox_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

func TestAMountHasItsOwnRegionOrNoKeys(t *testing.T) {
	var signatures sync.Map // by bucket
	public := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		signatures.Store(strings.Trim(r.URL.Path, "/"), r.Header.Get("Authorization"))
		w.WriteHeader(http.StatusForbidden)
	}))
	public.Config.SetKeepAlivesEnabled(false) // see fleet.Bucket
	public.Start()
	defer public.Close()
	t.Setenv("AWS_CONFIG_FILE", "testdata/aws-config")

	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		for _, m := range []model.Mount{{Source: "s3://open", Anonymous: true}, {Source: "s3://far", Profile: "far", Region: "sa-east-1"}} {
			m.Path, m.Endpoint = "/data", public.URL
			wantError(f, errorOf(tryCreate(a, model.Spec{Mounts: []model.Mount{m}})), errcode.StoreDenied)
		}
		open, _ := signatures.Load("open")
		far, _ := signatures.Load("far")
		f.Equal(open, any(""))
		f.Equal(strings.Contains(far.(string), "=far-key/") && strings.Contains(far.(string), "/sa-east-1/"), true)
	})
}
