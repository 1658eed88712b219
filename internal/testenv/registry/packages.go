package registry

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/testenv"
)

// Debian returns the reference of an image with Debian's packages, all that they depend on,
// iptables and busybox. Their scripts do not run. apt downloads the packages, once, into the
// user's cache directory.
func Debian(t testing.TB, packages ...string) string {
	t.Helper()
	for _, tool := range []string{"apt-get", "dpkg-deb", "busybox"} {
		testenv.Tool(t, tool)
	}
	files, err := downloadPackages(append([]string{"base-files", "dash", "coreutils", "iptables"}, packages...))
	testenv.Require(t, err)
	config := v1.Config{Env: []string{searchPath + ":/usr/sbin"}}
	ref, err := pushOnce("debian:"+packages[0], config, func() ([]byte, error) { return packagesLayer(files) })()
	if err != nil {
		t.Fatal(err)
	}
	return ref
}

var toInstall = regexp.MustCompile(`(?m)^Inst (\S+)`)

func downloadPackages(packages []string) ([]string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, err
	}
	dir := filepath.Join(cache, "wsfs", "test-packages", strings.Join(packages, "+"))
	if files, _ := filepath.Glob(dir + "/*.deb"); len(files) > 0 {
		return files, nil
	}
	// With no status file, apt lists what an empty system would need.
	plan, err := exec.Command("apt-get", append([]string{"install", "--simulate", "--no-install-recommends",
		"-o", "Dir::State::status=/dev/null", "-o", "Dir::Cache::pkgcache="}, packages...)...).CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("apt-get install --simulate: %w: %s", err, plan)
	}
	download := exec.Command("apt-get", "download")
	for _, match := range toInstall.FindAllSubmatch(plan, -1) {
		download.Args = append(download.Args, string(match[1]))
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return nil, err
	}
	if download.Dir, err = os.MkdirTemp(filepath.Dir(dir), "download-"); err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(download.Dir) }()
	if out, err := download.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("apt-get download: %w: %s", err, out)
	}
	if err := os.Rename(download.Dir, dir); err != nil && !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	return filepath.Glob(dir + "/*.deb")
}

var forReaders = regexp.MustCompile(`^/usr/share/(doc|man|info|locale)/`)

func packagesLayer(files []string) ([]byte, error) {
	l := newLayer()
	l.symlink("/var/run", "/run")
	for _, file := range files {
		content, err := exec.Command("dpkg-deb", "--fsys-tarfile", file).Output()
		for members := tar.NewReader(bytes.NewReader(content)); err == nil; {
			var h *tar.Header
			if h, err = members.Next(); err != nil {
				break
			}
			if h.Name = path.Join("/", h.Name); h.Name == "/" || forReaders.MatchString(h.Name) {
				continue
			}
			if h.Typeflag == tar.TypeLink {
				h.Typeflag, h.Linkname = tar.TypeSymlink, path.Join("/", h.Linkname)
			}
			var data []byte
			data, err = io.ReadAll(members)
			l.add(*h, data)
		}
		if !errors.Is(err, io.EOF) {
			return nil, fmt.Errorf("unpack %s: %w", file, err)
		}
	}
	// The script of iptables would make these.
	for _, program := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			l.symlink("/usr/sbin/"+program+suffix, "xtables-nft-multi")
		}
	}
	return l.finish()
}
