package oci

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
)

func TestNames(t *testing.T) {
	for text, want := range map[string]string{
		"python": "python:latest", "docker.io/library/python:3": "python:3", "index.docker.io/me/app": "me/app:latest",
		"docker.io/a.example/app": "index.docker.io/a.example/app:latest", "localhost:5000/app:1": "localhost:5000/app:1",
	} {
		if got := must(ParseName(text)).String(); got != want {
			t.Errorf("%s is %s, want %s", text, got, want)
		}
	}
	for _, text := range []string{"", "Python", "a b", "https://a.example/app", "a.example/x/../app", "me:secret@a.example/app"} {
		_, err := ParseName(text)
		if refused(t, err, errcode.Invalid, "not valid"); err != nil && strings.Contains(err.Error(), "secret") {
			t.Error(err)
		}
	}
}

func denyAll(host string, _ netip.Addr) error {
	return errcode.New(errcode.Forbidden, host+" is not public")
}

// TestAddresses connects to nothing.
func TestAddresses(t *testing.T) {
	g := newCheckedTransport("registry.example", denyAll)
	for _, c := range []struct {
		url, addr string
		allowed   bool
	}{
		{"https://registry.example", "10.0.0.1", true},
		{"https://registry.example:443", "127.0.0.1", true},
		{"http://registry.example", "::ffff:127.0.0.1", true},
		{"http://registry.example", "192.0.2.1", false},
		{"https://registry.example", "169.254.0.1", false},
		{"https://registry.example:8443", "10.0.0.1", false},
		{"https://other.example", "10.0.0.1", false},
	} {
		if err := g.allow(must(url.Parse(c.url)), netip.MustParseAddr(c.addr)); (err == nil) != c.allowed {
			t.Errorf("%s at %s: %v", c.url, c.addr, err)
		}
	}
}

func pull(t *testing.T, ref string, check AddressCheck) (disk, error) {
	for _, name := range []string{"HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "REGISTRY_AUTH_FILE"} {
		t.Setenv(name, t.TempDir())
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	path := filepath.Join(t.TempDir(), "disk")
	image, err := Pull(ctx, must(ParseName(ref)), check)
	if err == nil {
		_, err = image.Build(ctx, path)
	}
	return disk(path), err
}

func TestPlatforms(t *testing.T) {
	server := registry.Start(nil)
	defer server.Close()
	entry := func(arch string) mutate.IndexAddendum {
		return mutate.IndexAddendum{
			Add:        must(registry.Image(v1.Config{}, layer(file("arch", arch)))),
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch}},
		}
	}
	both := must(server.Push("app:both", mutate.AppendManifests(empty.Index, entry("arm64"), entry("amd64"))))
	must(pull(t, both, denyAll)).says(t, "cat /arch", "amd64")
	_, err := pull(t, must(server.Push("app:arm", mutate.AppendManifests(empty.Index, entry("arm64")))), denyAll)
	refused(t, err, errcode.Invalid, "not for linux/amd64")
}

func TestTestImagesAreSound(t *testing.T) {
	testenv.Long(t) // only the long tests run this image
	must(pull(t, registry.PythonUser(t), denyAll)).check(t)
}

func TestReferrals(t *testing.T) {
	content := layer(file("x", "data"))
	var visits atomic.Int32
	other := registry.Start(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		visits.Add(1)
		_, _ = w.Write(content)
	})
	defer other.Close()
	blob := static.NewLayer(content, types.OCIUncompressedLayer)
	server := registry.Start(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		isLayer := strings.HasSuffix(r.URL.Path, must(blob.Digest()).String())
		switch repo := strings.Split(r.URL.Path, "/")[2]; {
		case repo == "redirect" && isLayer:
			http.Redirect(w, r, other.URL+"/?signature=secret", http.StatusTemporaryRedirect)
		case repo == "foreign" && isLayer:
			http.NotFound(w, r)
		case repo == "altered" && isLayer:
			_, _ = w.Write(layer(file("x", "evil")))
		case repo == "chatty":
			http.Error(w, "secret", http.StatusTeapot)
		default:
			next.ServeHTTP(w, r)
		}
	})
	defer server.Close()
	realm := registry.Start(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		// By name, since the library itself refuses a private address.
		w.Header().Set("WWW-Authenticate", fmt.Sprintf("Bearer realm=%q", strings.Replace(other.URL, "127.0.0.1", "localhost", 1)))
		w.WriteHeader(http.StatusUnauthorized)
	})
	defer realm.Close()
	image := must(registry.Image(v1.Config{}, content))
	foreign := must(mutate.Append(must(registry.Image(v1.Config{})), mutate.Addendum{Layer: blob, URLs: []string{other.URL}}))
	redirected := must(server.Push("redirect:1", image))
	for ref, want := range map[string]string{
		redirected:                              "is not public",
		realm.Host() + "/app":                   "is not public",
		must(server.Push("foreign:1", foreign)): "does not have it",
		must(server.Push("altered:1", image)):   "damaged",
		server.Host() + "/chatty":               "answered 418",
	} {
		_, err := pull(t, ref, denyAll)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") || visits.Load() > 0 {
			t.Errorf("%s: got %v after %d visits, want %q", ref, err, visits.Load(), want)
		}
	}
	must(pull(t, redirected, func(string, netip.Addr) error { return nil })).says(t, "cat /x", "data")
}
