package registry

import (
	"archive/tar"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/testenv"
)

var pushRsync = pushOnce("rsync:test", v1.Config{Env: []string{searchPath}, User: "app"}, func() ([]byte, error) {
	l := newLayer()
	l.copy("/usr/bin/rsync")
	return l.finish()
}, func() ([]byte, error) {
	l := &layer{has: map[string]bool{}}
	l.file("/etc/passwd", 0o644, passwd+"app:x:1000:1000:app:/home/app:/bin/ash\n")
	l.add(tar.Header{Name: "/home/app", Typeflag: tar.TypeDir, Mode: 0o755, Uid: 1000, Gid: 1000}, nil)
	return l.close()
})

// Rsync returns the reference of an image with busybox and rsync. Its USER is app, whose shell is /bin/ash.
func Rsync(t testing.TB) string {
	t.Helper()
	for _, tool := range []string{"rsync", "busybox", "ldd"} {
		testenv.Tool(t, tool)
	}
	ref, err := pushRsync()
	if err != nil {
		t.Fatal(err)
	}
	return ref
}
