package oci

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"wsfs/internal/base/errcode"

	"github.com/klauspost/compress/zstd"
)

func TestWhiteouts(t *testing.T) {
	d := build(t,
		layer(file("a/gone", ""), file("a/stays", ""), file("a/tree/deep/x", ""), file("a/device", ""),
			file("opaque/old", ""), file("opaque/sub/old", ""), file("again/old", ""),
			file("was-dir/x", ""), file("was-file", ""), file("back", "1")),
		layer(file("a/.wh.gone", ""), file("a/.wh.tree", ""), file("a/.wh.never", ""), file("nowhere/.wh.x", ""), special(tar.TypeChar, "a/device", ""),
			file("a/own", ""), file("a/.wh.own", ""), file("a/.wh..", ""), file("a/.wh...", ""),
			file("opaque/sub/early", ""), file("opaque/.wh..wh..opq", ""), file("opaque/late", ""),
			file(".wh.again", ""), file("again/new", ""),
			file("was-dir", "now a file"), file("was-dir/.wh.x", ""), file("was-file/x", ""), file(".wh.back", "")),
		layer(file("back", "3"), dir("a")),
	)
	d.lists(t, "/", "a again back dev etc lost+found opaque proc sys tmp was-dir was-file")
	d.lists(t, "/a", "own stays")
	d.lists(t, "/opaque", "late sub")
	d.lists(t, "/opaque/sub", "early")
	d.lists(t, "/again", "new")
	d.lists(t, "/was-file", "x")
	d.says(t, "cat /was-dir", "now a file")
	d.says(t, "cat /back", "3")
}

func TestMetadata(t *testing.T) {
	long := strings.Repeat("n", maxComponent)
	const acl = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\x07\x00\x00\x00"
	layers := [][]byte{
		layer(
			file("su", "program").with(func(h *tar.Header) {
				h.Mode, h.Uid, h.Gid, h.ModTime, h.Format = 0o6755, 100_000, 7, time.Unix(0x5f000000, 1), tar.FormatPAX
			}).xattr("security.capability", "caps").xattr("user.large", strings.Repeat("v", 3000)),
			dir("shared").with(func(h *tar.Header) { h.Mode, h.Uid = 0o1770, 5 }).xattr("trusted.overlay.opaque", "y").xattr("com.apple.x", "y"),
			file("acl", "").xattr("system.posix_acl_access", acl),
			special(tar.TypeFifo, "fifo", ""),
			special(tar.TypeBlock, "block", "").with(func(h *tar.Header) { h.Devmajor, h.Devminor = 259, 70_000 }),
			dir("usr/lib"), symlink("lib", "/usr/lib"), symlink("far", "/"+long), hardlink("far2", "far"),
			file("usr/lib/one", "first"), file("names/"+long, ""), file("names/\xff\\é", ""),
		),
		layer(file("shared/x", ""), file("lib/through", ""), hardlink("lib/two", "lib/one"), hardlink("three", "/usr/lib/one")),
		layer(file("usr/lib/one", "second")),
	}
	d := build(t, layers...)
	d.says(t, "stat /su", "Mode: 06755", "User: 100000 Group: 7", "mtime: 0x5f000000:00000004", `security.capability (4) = "caps"`, "user.large (3000)")
	d.says(t, "stat /shared", "Mode: 01770", "User: 5 ")
	if got := d.ask("ea_list /shared"); got != "" {
		t.Errorf("attributes that should be gone: %s", got)
	}
	d.says(t, "ea_get -r -x /acl system.posix_acl_access", "01 00 00 00 01 00 06 00 02 00 04 00 07 00 00 00")
	d.says(t, "stat /fifo", "Type: FIFO")
	d.says(t, "stat /block", "Type: block special", "259:70000")
	d.says(t, "stat /lib", `"/usr/lib"`)
	d.says(t, "stat /far2", "Type: symlink", "Links: 2", "Size: 256")
	d.lists(t, "/usr/lib", "one through two")
	d.says(t, "stat /three", "Links: 2")
	d.says(t, "cat /usr/lib/two", "first")
	d.says(t, "cat /usr/lib/one", "second")
	d.lists(t, "/names", long+" \xff\\é")
	if again := build(t, layers...); !bytes.Equal(must(os.ReadFile(string(d))), must(os.ReadFile(string(again)))) {
		t.Error("two builds differ")
	}
}

func TestWhatBootNeeds(t *testing.T) {
	d := build(t)
	d.says(t, "stat /tmp", "Mode: 01777")
	d.says(t, "cat /etc/hosts", "127.0.0.1 localhost")

	build(t, layer(file("tmp/x", ""))).says(t, "stat /tmp", "Mode: 01777")

	d = build(t, layer(file("proc", ""), symlink("dev", "/tmp"), symlink("tmp", "tmp"), file("lost+found", ""),
		file("other", "10.0.0.1 db # not localhost\n"), symlink("etc/hosts", "../other")))
	for _, name := range []string{"proc", "dev", "tmp"} {
		d.says(t, "stat /"+name, "Type: directory")
	}
	d.says(t, "cat /etc/hosts", "127.0.0.1 localhost", "10.0.0.1 db")
}

func TestNamesStayInTheImage(t *testing.T) {
	outside := t.TempDir()
	victim := filepath.Join(outside, "victim")
	must(0, os.WriteFile(victim, []byte("host"), 0o600))
	up := strings.Repeat("../", 20)
	d := build(t,
		layer(file(victim, "image"), file(up+outside+"/dots", ""), symlink("abs", outside), symlink("rel", up+outside),
			file("abs/one", ""), file("rel/two", ""), hardlink("copy", up+victim)),
		layer(file("abs/.wh.victim", "")),
	)
	d.lists(t, outside, "dots one two")
	d.says(t, "cat /copy", "image")
	if len(must(os.ReadDir(outside))) != 1 || string(must(os.ReadFile(victim))) != "host" {
		t.Error("the host's directory has changed")
	}
	if beside := must(os.ReadDir(filepath.Dir(string(d)))); len(beside) != 1 {
		t.Errorf("the build left %v", beside)
	}
}

func headerOnly(size int64) []byte {
	var archive bytes.Buffer
	must(0, tar.NewWriter(&archive).WriteHeader(&tar.Header{Name: "large", Size: size}))
	return archive.Bytes()
}

func TestBadLayers(t *testing.T) {
	for want, bad := range map[string][]byte{
		"not a file in the image":     layer(hardlink("x", "/etc/passwd")),
		`hard link to "d"`:            layer(dir("d"), hardlink("x", "d")),
		"loop of symbolic links":      layer(symlink("a", "b"), symlink("b", "a"), file("a/x", "")),
		"is not a directory":          layer(file("a", ""), file("a/x", "")),
		"root must be":                layer(symlink(".", "/etc")),
		"each part of it 255":         layer(file(strings.Repeat("n", 256), "")),
		"may have at most 4095 bytes": layer(file(strings.Repeat("d/", 2048)+"x", "")),
		"fit in 4 KiB":                layer(file("x", "").xattr("user.x", strings.Repeat("v", 5000))),
		"is not an ACL":               layer(file("x", "").xattr("system.posix_acl_access", "x")),
		"owner":                       layer(file("x", "").with(func(h *tar.Header) { h.Uid = 1 << 32 })),
		"unknown type":                layer(special('Z', "x", "")),
		"larger than 32 GiB":          headerOnly(1 << 40),
		"cut short":                   headerOnly(1 << 20),
		"damaged":                     bytes.Repeat([]byte("not a tar"), 100),
	} {
		_, err := buildArchive(t, saved(bad))
		refused(t, err, errcode.Invalid, want)
	}
}

func TestAlteredArchives(t *testing.T) {
	good := saved(layer(file("x", "original")))
	for want, bad := range map[string][]byte{
		"layer 1: a blob should have the digest": bytes.Replace(good, []byte("original"), []byte("replaced"), 1),
		"was altered":                            bytes.Replace(good, []byte("amd64"), []byte("arm64"), 1),
		"cut short":                              good[:700],
		"holds no image":                         layer(file("x", "")),
		"the archive lacks":                      layer(file("manifest.json", `[{"Config": "../../etc/passwd"}]`)),
		"not for linux/amd64":                    layer(file("manifest.json", `[{"Config": "c"}]`), file("c", `{"os": "linux", "architecture": "arm64"}`)),
		"a digest for each": layer(file("manifest.json", `[{"Config": "c", "Layers": ["c"]}]`),
			file("c", `{"os": "linux", "architecture": "amd64"}`)),
	} {
		_, err := buildArchive(t, bad)
		refused(t, err, errcode.Invalid, want)
	}
}

func TestBomb(t *testing.T) {
	frame := must(zstd.NewWriter(nil)).EncodeAll(make([]byte, 8<<20), nil)
	_, err := buildArchive(t, bytes.Repeat(frame, 1000))
	refused(t, err, errcode.Invalid, "decompression bomb")
}

func newTestTree(t *testing.T) *tree {
	data := must(newDataFile(t.TempDir()))
	t.Cleanup(data.close)
	return newTree(data, &budget{ctx: t.Context()})
}

func TestMemberLimit(t *testing.T) {
	merged := newTestTree(t)
	merged.members = maxMembers - 2
	refused(t, merged.apply(bytes.NewReader(layer(file("implied/too/x", "")))), errcode.Invalid, "1000000 members")
}

// checkMerged requires a stream that names each file once, beneath directories
// that it has named, and returns the first thing wrong.
func checkMerged(stream io.Reader) error {
	kinds := map[string]byte{}
	for members := tar.NewReader(stream); ; {
		h, err := members.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		name := path.Clean(h.Name)
		target := kinds[path.Clean(h.Linkname)]
		if name != "." && (h.Name != "./"+name || !filepath.IsLocal(name) || kinds[path.Dir(name)] != tar.TypeDir) ||
			kinds[name] != 0 || h.Typeflag == tar.TypeLink && (target == 0 || target == tar.TypeDir) {
			return fmt.Errorf("bad member %+v", h)
		}
		kinds[name] = h.Typeflag
	}
}

func mergeAndCheck(t *testing.T, layers ...[]byte) {
	merged := newTestTree(t)
	merged.budget.plain = freeBytes - 1<<20 // keeps sparse members small
	merged.contents.size = merged.budget.plain
	must(merged.contents.file.Seek(merged.contents.size, io.SeekStart))
	var err error
	for _, l := range layers {
		if err == nil {
			err = merged.apply(bytes.NewReader(l))
		}
	}
	if err == nil {
		err = merged.complete("/work")
	}
	if errcode.Of(err) == errcode.Invalid {
		return
	}
	var stream bytes.Buffer
	if err = errors.Join(err, merged.writeTar(&stream), checkMerged(&stream)); err != nil {
		t.Fatal(err)
	}
}

func FuzzLayerBytes(f *testing.F) {
	f.Add(layer(file("a/b", "x").xattr("user.x", "y"), symlink("l", "a")), layer(file("l/.wh.b", ""), hardlink("h", "l")))
	f.Fuzz(func(t *testing.T, lower, upper []byte) { mergeAndCheck(t, lower, upper) })
}

// FuzzMerge reads lines of TYPE NAME TARGET, with an empty one between layers,
// since few changes to a tar header keep its checksum.
func FuzzMerge(f *testing.F) {
	f.Add("5 a\n0 a/b\n2 l /a/../a\n1 h l/b\n\n0 l/.wh.b\n0 a/.wh..wh..opq\n2 etc ../l\n\n6 a\n0 ../.wh.l")
	f.Fuzz(func(t *testing.T, script string) {
		var layers [][]byte
		for text := range strings.SplitSeq(script, "\n\n") {
			var archive bytes.Buffer
			w := tar.NewWriter(&archive)
			for line := range strings.Lines(text) {
				f := append(strings.Fields(line), "0", "x", "y")
				_ = w.WriteHeader(&tar.Header{Typeflag: f[0][0], Name: f[1], Linkname: f[2]}) // it refuses some
			}
			layers = append(layers, archive.Bytes())
		}
		mergeAndCheck(t, layers...)
	})
}

func FuzzArchiveIndex(f *testing.F) {
	f.Add(true, `[{"Config": "c", "RepoTags": ["a:b"], "Layers": []}]`, `{"os": "linux", "architecture": "amd64"}`)
	f.Add(false, `{"manifests": [{"digest": "sha256:`+strings.Repeat("0", 64)+`"}]}`, "")
	f.Fuzz(func(t *testing.T, docker bool, index, config string) {
		name := map[bool]string{true: "manifest.json", false: "index.json"}[docker]
		if _, err := buildArchive(t, layer(file(name, index), file("c", config))); err != nil && errcode.Of(err) != errcode.Invalid {
			t.Fatal(err)
		}
	})
}
