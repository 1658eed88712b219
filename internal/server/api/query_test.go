package api

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"
)

func TestNoQueryParameterIsDropped(t *testing.T) {
	mux := http.NewServeMux()
	api := humago.New(mux, huma.Config{OpenAPI: huma.DefaultConfig("", "").OpenAPI, Formats: huma.DefaultFormats, DefaultFormat: "application/json"})
	api.UseMiddleware(checkQuery)
	huma.Get(api, "/", func(_ context.Context, in *struct {
		Labels []string `query:"label,explode"`
	}) (*reply[[]string], error) {
		return &reply[[]string]{in.Labels}, nil
	})
	for query, want := range map[string]string{
		"label=a;b&label=c,d":              `["a;b","c,d"]`,
		"label=&label=a&label=b":           `["a","","b"]`,
		"label=100%":                       "invalid_argument",
		strings.Repeat("label=a&", 10_001): "fewer than 10,000",
	} {
		got := httptest.NewRecorder()
		mux.ServeHTTP(got, httptest.NewRequest(http.MethodGet, "/?"+query, nil))
		if !strings.Contains(got.Body.String(), want) {
			t.Errorf("%.40s: got %.200s, want %s", query, got.Body, want)
		}
	}
}
