package registry

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	debianPython = "/usr/bin/python3"

	passwd = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"
	group  = "root:x:0:\nnogroup:x:65534:\n"

	gnuPrograms = "bash sh cat chmod chown cp cut date dd dirname basename env head id ln ls mkdir mktemp mv readlink realpath " +
		"rm rmdir sha256sum sleep sort stat tail tee timeout touch tr wc base64 tar find xargs grep sed"
)

var pythonLayer = sync.OnceValues(func() ([]byte, error) {
	l := newLayer()
	for program := range strings.FieldsSeq(gnuPrograms + " python3 curl git") {
		l.copy("/usr/bin/" + program)
	}
	python, err := filepath.EvalSymlinks(debianPython)
	l.fail(err)
	l.copyTree("/usr/lib/"+path.Base(python), "test", "tests", "idlelib", "tkinter", "turtledemo", "lib2to3", "pydoc_data",
		"config-*", "*.opt-?.pyc", "_tkinter*", "_test*", "sitecustomize*", "EXTERNALLY-MANAGED")
	l.copyTree("/usr/share/python-wheels")
	l.copyTree("/usr/share/git-core/templates", "*.sample")
	for _, helper := range []string{"git-remote-http", "git-remote-https"} {
		l.copy("/usr/lib/git-core/" + helper)
	}
	l.symlink("/usr/lib/git-core/git", "/usr/bin/git")
	for _, builtin := range []string{"git-upload-pack", "git-receive-pack"} {
		l.symlink("/usr/bin/"+builtin, "git")
	}
	l.symlink("/usr/bin/python", "python3")
	return l.finish()
})

// pipLayer lies on top of pythonLayer. It takes seconds to make, and few tests need it.
func pipLayer() ([]byte, error) {
	l := &layer{has: map[string]bool{}}
	if python, err := filepath.EvalSymlinks(debianPython); !l.fail(err) {
		l.addPip("/usr/local/lib/" + path.Base(python) + "/dist-packages")
	}
	if l.err != nil {
		return nil, l.err
	}
	return l.close()
}

// addPip unpacks and compiles the wheel that venv installs.
func (l *layer) addPip(site string) {
	dir, err := os.MkdirTemp("", "wsfs-pip-")
	if l.fail(err) {
		return
	}
	defer func() { _ = os.RemoveAll(dir) }()
	const script = `import compileall, glob, py_compile, sys, zipfile
zipfile.ZipFile(glob.glob("/usr/share/python-wheels/pip-*.whl")[0]).extractall(sys.argv[1])
compileall.compile_dir(sys.argv[1], ddir=sys.argv[2], quiet=2, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)`
	if out, err := exec.Command(debianPython, "-Ic", script, dir, site).CombinedOutput(); err != nil {
		l.fail(fmt.Errorf("unpack pip, which the package python3-venv brings: %w: %s", err, out))
		return
	}
	l.copyDirTo(dir, site)
	l.file("/usr/local/bin/pip", 0o755, "#!/bin/sh\nexec python3 -m pip \"$@\"\n")
}

// copyDirTo adds the files beneath dir, as if they were beneath to.
func (l *layer) copyDirTo(dir, to string) {
	l.fail(fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(filepath.Join(dir, name))
		l.file(to+"/"+name, 0o644, string(data))
		return err
	}))
}

func userLayer() ([]byte, error) {
	l := &layer{has: map[string]bool{}}
	l.file("/etc/passwd", 0o644, passwd+"app:x:1000:1000:app:/home/app:/bin/sh\n")
	l.file("/etc/group", 0o644, group+"app:x:1000:\n")
	l.add(tar.Header{Name: "/home/app", Typeflag: tar.TypeDir, Mode: 0o755, Uid: 1000, Gid: 1000}, nil)
	return l.close()
}

func nodeLayer() ([]byte, error) {
	l := newLayer()
	node, err := exec.LookPath("node")
	if !l.fail(err) {
		l.copy(node)
		l.symlink("/usr/bin/node", node)
	}
	// Debian's own build keeps some of its built-in modules in files.
	for _, module := range []string{"acorn", "acorn-walk", "cjs-module-lexer", "minimatch", "undici"} {
		if _, err := os.Stat("/usr/share/nodejs/" + module); err == nil {
			l.copyTree("/usr/share/nodejs/" + module)
		}
	}
	return l.finish()
}

// Busybox returns a layer with busybox and its applets, and accounts for root and nobody.
func Busybox() ([]byte, error) { return newLayer().finish() }

// layer collects host files, under their own paths, in a tar archive. The first
// member of a name stays.
type layer struct {
	archive  bytes.Buffer
	tar      *tar.Writer
	has      map[string]bool
	programs []string // those that may need libraries
	err      error
}

// newLayer starts a root with a merged /usr.
func newLayer() *layer {
	l := &layer{has: map[string]bool{}}
	for _, dir := range []string{"bin", "sbin", "lib", "lib64"} {
		l.add(tar.Header{Name: "/usr/" + dir, Typeflag: tar.TypeDir, Mode: 0o755}, nil)
		l.symlink("/"+dir, "usr/"+dir)
	}
	l.add(tar.Header{Name: "/root", Typeflag: tar.TypeDir, Mode: 0o700}, nil)
	l.file("/etc/passwd", 0o644, passwd)
	l.file("/etc/group", 0o644, group)
	return l
}

func (l *layer) fail(err error) bool {
	l.err = errors.Join(l.err, err)
	return err != nil
}

var merged = regexp.MustCompile(`^/(bin|sbin|lib|lib64)/`)

func (l *layer) add(h tar.Header, data []byte) {
	if h.Name = merged.ReplaceAllString(h.Name, "/usr/$1/")[1:]; l.has[h.Name] {
		return
	}
	if l.tar == nil {
		l.tar = tar.NewWriter(&l.archive)
	}
	l.has[h.Name], h.Size = true, int64(len(data))
	if !l.fail(l.tar.WriteHeader(&h)) {
		_, err := l.tar.Write(data)
		l.fail(err)
	}
}

func (l *layer) file(name string, mode int64, text string) {
	l.add(tar.Header{Name: name, Mode: mode}, []byte(text))
}

func (l *layer) symlink(name, target string) {
	l.add(tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}, nil)
}

// copy adds a file or, for a link, what it leads to as well.
func (l *layer) copy(name string) {
	actual, err := filepath.EvalSymlinks(name)
	if l.fail(err) {
		return
	}
	info, err := os.Stat(actual)
	if l.fail(err) || info.IsDir() {
		return
	}
	data, err := os.ReadFile(actual)
	l.fail(err)
	// A compiled Python file counts only while its source keeps its second.
	l.add(tar.Header{Name: actual, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second)}, data)
	l.symlink(name, actual)
	if bytes.HasPrefix(data, []byte("\x7fELF")) {
		l.programs = append(l.programs, actual)
	}
}

func (l *layer) copyTree(root string, skip ...string) {
	l.fail(filepath.WalkDir(root+"/", func(name string, entry fs.DirEntry, err error) error {
		skipped := err == nil && slices.ContainsFunc(skip, func(pattern string) bool {
			matches, _ := path.Match(pattern, entry.Name())
			return matches
		})
		switch {
		case skipped && entry.IsDir():
			return fs.SkipDir
		case err == nil && !skipped:
			l.copy(name)
		}
		return err
	}))
}

var library = regexp.MustCompile(`(/\S+) \(0x`)

// finish adds the programs' libraries, and busybox for every command that is missing.
func (l *layer) finish() ([]byte, error) {
	busybox, err := exec.LookPath("busybox")
	if err != nil {
		return nil, err
	}
	l.copy(busybox)
	applets, err := exec.Command(busybox, "--list").Output()
	l.fail(err)
	for applet := range strings.FieldsSeq(string(applets)) {
		l.symlink("/usr/bin/"+applet, busybox)
	}
	return l.closeWithLibraries()
}

func (l *layer) closeWithLibraries() ([]byte, error) {
	listing, _ := exec.Command("ldd", l.programs...).Output() // it fails for a static program, and goes on
	seen := map[string]bool{}
	for _, match := range library.FindAllStringSubmatch(string(listing), -1) {
		if !seen[match[1]] {
			seen[match[1]] = true
			l.copy(filepath.Clean(match[1]))
		}
	}
	return l.close()
}

func (l *layer) close() ([]byte, error) {
	l.fail(l.tar.Close())
	return l.archive.Bytes(), l.err
}
