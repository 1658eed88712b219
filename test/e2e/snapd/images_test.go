package snapd_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"wsfs/client"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
	"wsfs/internal/vmimage/kmod"
	"wsfs/sandbox/vmm"
)

// imageShell has Docker's files, and credential helpers, in a directory of its own.
func imageShell(t *testing.T, env *testenv.Env) (s *shell, docker string) {
	docker = t.TempDir()
	must(0, os.WriteFile(docker+"/config.json", []byte("{}"), 0o600))
	return newShell(t, env, "DOCKER_CONFIG="+docker, "PATH="+docker+":"+os.Getenv("PATH")), docker
}

func imageConfig(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "snapd.yaml")
	must(0, os.WriteFile(path, []byte("version: 1\n"+text), 0o600))
	return path
}

type layerMember struct {
	tar.Header
	data string
}

func imageLayer(members ...layerMember) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, m := range members {
		m.Size = int64(len(m.data))
		must(0, w.WriteHeader(&m.Header))
		must(w.Write([]byte(m.data)))
	}
	must(0, w.Close())
	return archive.Bytes()
}

func smallImage(text string) v1.Image {
	return must(registry.Image(v1.Config{}, imageLayer(layerMember{tar.Header{Name: "file"}, text})))
}

func imageID(image v1.Image) string { return must(image.ConfigName()).String() }

func (s *shell) imageNames() string {
	var names []string
	for _, image := range decode[[]client.Image](s.snapd("image", "list", "--json")) {
		names = append(names, image.Name)
	}
	return strings.Join(names, " ")
}

// imageDisks counts the image workspaces in the store.
func (s *shell) imageDisks() (n int) {
	for _, head := range must(s.openStore().Heads(s.t.Context(), nil)) {
		if strings.HasPrefix(head.Name, "_image.") && head.State == volume.Live {
			n++
		}
	}
	return n
}

func TestImagePull(t *testing.T) {
	t.Parallel()
	server := registry.Start(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if user, password, _ := r.BasicAuth(); user == "me" && password == "right-secret" {
			next.ServeHTTP(w, r)
		} else {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			http.Error(w, "not with "+password, http.StatusUnauthorized)
		}
	})
	defer server.Close()
	first, second := smallImage("first"), smallImage("second")
	ref := must(server.Push("app:1", first))
	s, docker := imageShell(t, testenv.Dir(t))
	d := s.serve("--config", imageConfig(t, "image_aliases: {app: \""+ref+"\"}\n"))
	configure := func(format string, args ...any) {
		must(0, os.WriteFile(docker+"/config.json", fmt.Appendf(nil, format, args...), 0o600))
	}
	login := func(password string) {
		configure(`{"auths": {%q: {"auth": %q}}}`, server.Host(), base64.StdEncoding.EncodeToString([]byte("me:"+password)))
	}
	refuses := func(want string, args ...string) {
		t.Helper()
		message := d.fails(1, args...)
		contains(t, message, want)
		equal(t, "a password in "+message, strings.Contains(message, "secret"), false)
	}
	pull := func(name string) client.Image { return decode[client.Image](d.snapd("image", "pull", "--json", name)) }

	refuses("denies access", "image", "pull", ref)
	login("wrong-secret")
	refuses("denies access", "create", "box", "--image", ref)
	equal(t, "the sandbox", d.state("box"), "")
	configure(`{"auths": {%q: {"auth": "no-base64-secret"}}}`, server.Host())
	refuses("cannot read", "image", "pull", ref)
	login("right-secret")
	equal(t, "the digest", pull(ref).Digest, imageID(first))
	refuses("does not have it", "image", "pull", server.Host()+"/app:2")

	helper := "#!/bin/sh\necho '{\"Username\": \"me\", \"Secret\": \"right-secret\"}'\n"
	must(0, os.WriteFile(docker+"/docker-credential-test", []byte(helper), 0o700))
	configure(`{"credHelpers": {%q: "test"}}`, server.Host())
	must(server.Push("app:1", second))
	equal(t, "the digest after a refresh by alias", pull("app").Digest, imageID(second))
	pinned := server.Host() + "/app@" + must(second.Digest()).String()
	equal(t, "the digest of a pinned name", pull(pinned).Digest, imageID(second))
	equal(t, "names", d.imageNames(), ref+" "+pinned)
	equal(t, "disks", d.imageDisks(), 1)

	d.snapd("image", "rm", "app")
	equal(t, "disks while a name is left", d.imageDisks(), 1)
	d.snapd("image", "rm", pinned)
	equal(t, "disks", d.imageDisks(), 0)
	equal(t, "local copies", len(must(os.ReadDir(d.stateDir+"/images"))), 0)
	refuses("there is no image", "image", "rm", "app")
	server.Close()
	refuses("cannot be reached", "image", "pull", "app")
}

func dockerSave(tag string, image v1.Image) []byte {
	var archive bytes.Buffer
	must(0, tarball.Write(must(name.ParseReference(tag)), image, &archive))
	return archive.Bytes()
}

func TestImageLoad(t *testing.T) {
	t.Parallel()
	d, work, image := newDaemon(t, testenv.Dir(t)), t.TempDir(), smallImage("loaded")
	loads := func(stdin []byte, want string, args ...string) {
		t.Helper()
		got := decode[[]client.Image](d.run(stdin, "snapd", append([]string{"image", "load", "--json"}, args...)...))
		equal(t, "what was loaded", fmt.Sprint(len(got), got[0].Name, got[0].Digest), fmt.Sprint(1, want, imageID(image)))
		d.snapd("image", "rm", want) // so that the next is built anew
	}
	saved := dockerSave("saved:1", image)
	must(0, os.WriteFile(work+"/saved.tar", saved, 0o600))
	loads(nil, "saved:1", work+"/saved.tar")
	var packed bytes.Buffer
	z := gzip.NewWriter(&packed)
	must(z.Write(saved))
	must(0, z.Close())
	loads(packed.Bytes(), "renamed:latest", "-", "--name", "renamed")

	named := layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": "layout:1"})
	must(0, must(layout.Write(work+"/named", empty.Index)).AppendImage(image, named))
	loads(nil, "layout:1", work+"/named")
	must(0, must(layout.Write(work+"/bare", empty.Index)).AppendImage(image))
	bare := must(exec.Command("tar", "-C", work+"/bare", "-c", ".").Output())
	loads(bare, "bare:2", "-", "--name", "bare:2")

	refuses := func(stdin []byte, want string, args ...string) {
		t.Helper()
		o := d.try(stdin, "snapd", append([]string{"image", "load"}, args...)...)
		equal(t, "the status after "+o.stderr, o.status, 2)
		contains(t, o.stderr, want)
	}
	refuses(bare, "give one with --name", "-")
	contains(t, d.fails(1, "image", "load", work), "not an OCI layout")
	refuses(saved[:600], "cut short", "-")
	refuses(saved, "cannot be pulled, loaded or removed", "-", "--name", "busybox:host")
	refuses(saved, "only a registry can vouch", "-", "--name", "x@"+imageID(image))
	stray := imageLayer(layerMember{Header: tar.Header{Name: "x", Typeflag: tar.TypeLink, Linkname: work + "/saved.tar"}})
	refuses(dockerSave("stray", must(registry.Image(v1.Config{}, stray))), "not a file in the image", "-")
	equal(t, "names", d.imageNames(), "")
	equal(t, "disks", d.imageDisks(), 0)
	equal(t, "scratch directories", len(must(filepath.Glob(d.stateDir+"/vms/*/*/image-*"))), 0)
}

func TestImagePolicy(t *testing.T) {
	t.Parallel()
	server := registry.Start(nil)
	defer server.Close()
	allowed, other := must(server.Push("good:1", smallImage("good"))), must(server.Push("other:1", smallImage("other")))
	s, _ := imageShell(t, testenv.Dir(t))
	d := s.serve("--config", imageConfig(t, "namespaces:\n  default:\n    images: [\""+server.Host()+"/good:*\"]\n"))
	d.snapd("image", "pull", allowed)
	contains(t, d.fails(1, "image", "pull", other), "namespaces.default.images")
	contains(t, d.try(dockerSave(allowed, smallImage("fake")), "snapd", "image", "load", "-").stderr, "namespaces.default.load_images")
	equal(t, "names", d.imageNames(), allowed)
}

// oddImage has one program, and no /bin, /etc, /tmp, /proc or /dev.
func oddImage(t *testing.T, outside string) v1.Image {
	busybox := string(must(os.ReadFile(testenv.Tool(t, "busybox"))))
	const netRaw = "\x01\x00\x00\x02" + "\x00\x20\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	link := func(kind byte, name, target string) layerMember {
		return layerMember{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target}}
	}
	return must(registry.Image(v1.Config{User: "1000:50", WorkingDir: "/workspace/app", Env: []string{"COLOUR=blue", "PATH=/opt"}},
		imageLayer(
			layerMember{tar.Header{Name: "opt/busybox", Mode: 0o755}, busybox},
			layerMember{tar.Header{Name: "opt/busybox-raw", Mode: 0o755, PAXRecords: map[string]string{"SCHILY.xattr.security.capability": netRaw}}, busybox},
			layerMember{tar.Header{Name: "data/owned", Mode: 0o4640, Uid: 1000, Gid: 7, ModTime: time.Unix(1e9, 0)}, "mine"},
			layerMember{Header: tar.Header{Name: "data/gone"}},
			layerMember{Header: tar.Header{Name: "data/sub/old"}},
			link(tar.TypeSymlink, "out", outside),
		),
		imageLayer(
			layerMember{Header: tar.Header{Name: "data/.wh.gone"}},
			layerMember{Header: tar.Header{Name: "data/sub/.wh..wh..opq"}},
			link(tar.TypeLink, "data/sub/hard", "data/owned"),
			link(tar.TypeSymlink, "data/soft", "sub/hard"),
			layerMember{Header: tar.Header{Name: "out/through"}},
			layerMember{Header: tar.Header{Name: "../../../../../../../../.." + outside + "/dots"}},
		),
	))
}

func TestImageInSandboxes(t *testing.T) {
	t.Parallel()
	var manifests, blobs atomic.Int32
	server := registry.Start(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.Contains(r.URL.Path, "/manifests/") {
			manifests.Add(1)
		} else if strings.Contains(r.URL.Path, "/blobs/") {
			blobs.Add(1)
		}
		next.ServeHTTP(w, r)
	})
	defer server.Close()
	// TMPDIR may be in /dev, which a guest covers.
	env, outside := testenv.S3(t), must(os.MkdirTemp("/tmp", "outside"))
	t.Cleanup(func() { must(0, os.RemoveAll(outside)) })
	odd := oddImage(t, outside)
	ref, sameDigest := must(server.Push("odd:1", odd)), must(server.Push("odd:2", odd))
	first, _ := imageShell(t, env)
	second, _ := imageShell(t, env)
	// Only hosts that use whole files keep a copy of an image's disk for their VMs.
	a, b := first.serve("--whole-files", "--config", imageConfig(t, "image_aliases: {odd: \""+ref+"\"}\n")), second.serve()
	create := func(d *daemon, name, image string) error {
		_, err := d.api.Create(t.Context(), client.Spec{Name: name, Image: image, MemoryMiB: 256})
		return err
	}
	run := func(d *daemon, name, script string) string {
		t.Helper()
		return d.snapd("exec", name, "--", "busybox", "sh", "-ec", script)
	}

	var group sync.WaitGroup
	errs := make([]error, 3)
	group.Go(func() { errs[0] = create(a, "one", "odd") })
	group.Go(func() { errs[1] = create(a, "two", ref) })
	group.Go(func() { _, errs[2] = b.api.PullImage(t.Context(), sameDigest) })
	group.Wait()
	equal(t, "errors", fmt.Sprint(errs), "[<nil> <nil> <nil>]")
	equal(t, "requests for the two names' manifests", manifests.Load(), 2)
	equal(t, "requests for the configuration and the two layers", blobs.Load(), 3)
	server.Close()

	equal(t, "settings", run(a, "one", `echo $COLOUR $PWD $(busybox id -u) $(busybox id -g)`), "blue /workspace/app 1000 50\n")
	equal(t, "a missing WORKDIR is made for the user", run(a, "one", `: > file; echo $USER`), "1000\n")
	equal(t, "files", run(a, "one", `cd /data; echo * sub/* $(busybox cat soft); busybox stat -c '%a %u:%g %h %Y' owned`),
		"owned soft sub sub/hard mine\n4640 1000:7 2 1000000000\n")
	contains(t, run(a, "one", `/opt/busybox-raw grep CapEff /proc/self/status`), "0000000000002000")
	contains(t, run(a, "one", `echo kept > /tmp/note; busybox cat /etc/hosts`), "127.0.0.1 localhost")
	equal(t, "what aimed outside", run(a, "one", `cd /out; echo *`), "dots through\n")
	equal(t, "files outside", len(must(os.ReadDir(outside))), 0)

	sharesDisk := func(d *daemon, vms int) {
		t.Helper()
		copies, links := d.cachedImages(), must(filepath.Glob(d.stateDir+"/vms/*/*/*/"+vmm.ImageFile))
		equal(t, "local copies and VMs", fmt.Sprint(len(copies), len(links)), fmt.Sprint(1, vms))
		for _, link := range links {
			equal(t, link+" is the local copy", os.SameFile(must(os.Stat(link)), must(os.Stat(copies[0]))), true)
		}
	}
	sharesDisk(a, 2)

	// A pause that read the disk would store this mark.
	cached := a.cachedImages()[0]
	original := string(must(os.ReadFile(cached)))
	disk := must(os.OpenFile(cached, os.O_WRONLY, 0))
	must(disk.WriteString("mark"))
	must(0, disk.Close())
	a.snapd("pause", "one")
	a.snapd("stop", "two")
	a.nothingRemains()
	id := must(a.api.Sandbox(t.Context(), "one")).ID
	equal(t, "the stored disk is the original", a.storedFile("_vm."+id, vmm.ImageFile) == original, true)

	if !testenv.IsLong() {
		return // package sandbox checks on fake VMs that a sandbox outlives its image
	}
	must(0, create(b, "three", ref))
	b.snapd("image", "rm", ref)
	b.snapd("image", "rm", sameDigest)
	equal(t, "disks", b.imageDisks(), 0)
	b.snapd("rm", "two")
	b.snapd("rm", "three")
	for range 2 {
		b.wsfs("gc", "--grace", "0s")
	}
	third, _ := imageShell(t, env)
	c := third.serve("--whole-files")
	c.snapd("resume", "one")
	c.snapd("fork", "one", "copy")
	equal(t, "after the resume", run(c, "copy", `echo $COLOUR $(busybox cat /tmp/note)`), "blue kept\n")
	sharesDisk(c, 2)
	equal(t, "the fetched disk is the original", string(must(os.ReadFile(c.cachedImages()[0]))) == original, true)
}

// cachedImages returns the files in the disk cache, apart from a kernel's modules.
func (s *shell) cachedImages() []string {
	return slices.DeleteFunc(must(filepath.Glob(s.stateDir+"/images/*")), func(path string) bool {
		disk := must(os.Open(path))
		defer disk.Close()
		_, err := kmod.ID(disk)
		return err == nil
	})
}
