// Package registry gives tests OCI images, made of this machine's Debian files,
// and registries on loopback to pull them from.
package registry

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"wsfs/internal/testenv"
)

// Server is a registry in memory. The caller must Close it.
type Server struct {
	*httptest.Server
	inner http.Handler
}

// Start runs a registry. If front is set, it gets every request but those of
// Push, and may pass it on to next.
func Start(front func(w http.ResponseWriter, r *http.Request, next http.Handler)) *Server {
	s := &Server{inner: registry.New(registry.Logger(log.New(io.Discard, "", 0)))}
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if front == nil {
			s.inner.ServeHTTP(w, r)
		} else {
			front(w, r, s.inner)
		}
	}))
	return s
}

// Host returns the registry's part of a reference.
func (s *Server) Host() string { return s.Listener.Addr().String() }

// Push stores an image or an index as REPOSITORY:TAG, and returns its reference.
func (s *Server) Push(tag string, image remote.Taggable) (string, error) {
	back := httptest.NewServer(s.inner)
	defer back.Close()
	ref, err := name.ParseReference(back.Listener.Addr().String() + "/" + tag)
	if err != nil {
		return "", err
	}
	return s.Host() + "/" + tag, remote.Push(ref, image)
}

// Image returns an image for linux/amd64 whose layers are plain tar archives.
func Image(config v1.Config, layers ...[]byte) (v1.Image, error) {
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.ConfigFile(base, &v1.ConfigFile{OS: "linux", Architecture: "amd64", Config: config, RootFS: v1.RootFS{Type: "layers"}})
	for _, layer := range layers {
		if err == nil {
			image, err = mutate.AppendLayers(image, static.NewLayer(layer, types.OCIUncompressedLayer))
		}
	}
	return image, err
}

// shared serves the ready-made images until the process ends.
var shared = sync.OnceValue(func() *Server { return Start(nil) })

func pushOnce(tag string, config v1.Config, layers ...func() ([]byte, error)) func() (string, error) {
	return sync.OnceValues(func() (_ string, err error) {
		archives := make([][]byte, len(layers))
		for i, layer := range layers {
			if archives[i], err = layer(); err != nil {
				return "", fmt.Errorf("build the image %s: %w", tag, err)
			}
		}
		image, err := Image(config, archives...)
		if err != nil {
			return "", err
		}
		return shared().Push(tag, image)
	})
}

const searchPath = "PATH=/usr/local/bin:/usr/bin:/bin"

// Images has, by name, what pushes each ready-made image and returns its reference.
var Images = map[string]func() (string, error){
	"python":     pushOnce("python:test", v1.Config{Env: []string{searchPath, "LANG=C.UTF-8"}}, pythonLayer),
	"python_pip": pushOnce("python:pip", v1.Config{Env: []string{searchPath, "LANG=C.UTF-8"}}, pythonLayer, pipLayer),
	"python_user": pushOnce("python:user", v1.Config{
		Env: []string{searchPath, "LANG=C.UTF-8", "GREETING=hello from the image"}, User: "app", WorkingDir: "/home/app",
	}, pythonLayer, userLayer),
	"node": pushOnce("node:test", v1.Config{Env: []string{searchPath}}, nodeLayer),
	// Neither has the user that E2B's programs expect. Node comes first, or its busybox would hide GNU's tools.
	"e2b":      pushOnce("e2b:test", v1.Config{Env: []string{searchPath, "LANG=C.UTF-8"}}, pythonLayer, e2bLayer),
	"e2b_node": pushOnce("e2b:node", v1.Config{Env: []string{searchPath, "LANG=C.UTF-8"}}, nodeLayer, pythonLayer, e2bLayer),
	"e2b_code": pushOnce("e2b:code", v1.Config{Env: []string{searchPath, "LANG=C.UTF-8"}}, nodeLayer, pythonLayer, e2bLayer, notebookLayer),
}

func reference(t testing.TB, image string, tools ...string) string {
	t.Helper()
	for _, tool := range append(tools, "busybox", "ldd") {
		testenv.Tool(t, tool)
	}
	ref, err := Images[image]()
	if err != nil {
		t.Fatal(err)
	}
	return ref
}

// Python returns the reference of an image with python, venv and pip, bash, GNU
// coreutils, tar, find, grep and sed, curl and git, and busybox for the rest.
func Python(t testing.TB) string {
	t.Helper()
	return reference(t, "python_pip", debianPython, "curl", "git")
}

// PythonUser is Python without pip, and with USER app (1000:1000), WORKDIR /home/app
// and ENV GREETING="hello from the image".
func PythonUser(t testing.TB) string {
	t.Helper()
	return reference(t, "python_user", debianPython, "curl", "git")
}
