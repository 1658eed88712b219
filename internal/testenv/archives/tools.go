package archives

import (
	"bytes"
	"os"
	"os/exec"
	"testing"

	"wsfs/internal/testenv/trees"
)

// Run runs a program in dir and returns its output. A missing program fails the test.
func Run(t testing.TB, dir string, stdin []byte, argv ...string) []byte {
	t.Helper()
	cmd := exec.Command(argv[0], argv[1:]...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stdin, cmd.Stderr = dir, bytes.NewReader(stdin), &stderr
	cmd.Env = append(os.Environ(), "LC_ALL=C.UTF-8", "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1")
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%q: %v\n%s", argv, err, &stderr)
	}
	return out
}

// Compress pipes data through gzip, zstd, xz or bzip2.
func Compress(t testing.TB, program string, data []byte) []byte {
	t.Helper()
	return Run(t, "", data, program, "-c")
}

// Producer is another program's way to archive a directory.
type Producer struct {
	Name string
	// Tree is what to generate for it.
	Tree trees.Options
	// Ignore is where the tree that GNU tar extracts is not a fair reference.
	Ignore trees.Ignore
	script string
}

// Make returns the archive of dir, and leaves dir as it is.
func (p Producer) Make(t testing.TB, dir string) []byte {
	t.Helper()
	return Run(t, dir, nil, "sh", "-ec", p.script, "sh", t.TempDir())
}

// Producers covers every program, tar format, sparse format and compression
// that hydrate takes, with and without "./" and parent directories.
func Producers() []Producer {
	all := trees.Options{Entries: 60}
	dense := trees.Options{Entries: 40, NoHuge: true}
	tame := trees.Options{Entries: 40, NoHuge: true, NoXattrs: true, Tame: true}
	python := func(mode, format string) string {
		return `python3 -c 'import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode="` + mode + `", format=tarfile.` + format + `) as t: t.add(".")'`
	}
	return []Producer{
		{"gnu old sparse", all, 0, "tar -cSf - --format=gnu ."},
		{"gnu oldgnu gzip", all, 0, "tar -czSf - --format=oldgnu ."},
		{"gnu pax sparse 0.0", all, 0, "tar -cSf - --format=pax --sparse-version=0.0 ."},
		{"gnu pax sparse 0.1 xz", trees.Options{Entries: 40, Tame: true}, 0, "tar -cSf - --format=pax --sparse-version=0.1 . | xz -1"},
		{"gnu pax sparse 1.0 zstd", all, 0, "tar -cSf - --zstd --format=pax --xattrs ."},
		{"gnu ustar bzip2", tame, 0, "tar -cjf - --format=ustar ."},
		{"gnu v7", tame, 0, "find . ! -type p -print0 | tar -cf - --format=v7 --no-recursion --null -T -"},
		{"gnu no parents", dense, trees.DirTimes | trees.Root, `find . ! -type d -printf '%P\0' | tar -cf - --null -T -`},
		// GNU tar puts off making a symlink that leaves the root, and then keeps the first.
		{"gnu appended", tame, trees.SymlinkTimes, `tar -cf "$1/a" .; tar -rf "$1/a" --mtime=@5 .; cat "$1/a"`},
		{"bsdtar gzip", trees.Options{Entries: 60, NoXattrs: true, Tame: true}, 0, "bsdtar -czf - ."},
		{"bsdtar pax zstd", trees.Options{Entries: 60, NoXattrs: true, Tame: true}, 0, "bsdtar -cf - --zstd --format=pax ."},
		{"bsdtar bzip2", tame, 0, "bsdtar -cjf - ."},
		{"bsdtar gnutar xz", tame, 0, "bsdtar -cJf - --options xz:compression-level=1 --format=gnutar ."},
		{"busybox", tame, 0, "busybox tar -cf - ."},
		{"python pax gzip", dense, 0, python("w|gz", "PAX_FORMAT")},
		{"python gnu", dense, 0, python("w|", "GNU_FORMAT")},
		{"git archive", trees.Options{Entries: 40, NoHuge: true, NoOwners: true}, trees.Root, `export GIT_DIR="$1/git" GIT_WORK_TREE=.
			git init -q; git add -A; git -c user.name=t -c user.email=t@example.com commit -qm tree; git archive HEAD`},
		{"gnu incremental with a label", tame, 0, `tar -cf - -g "$1/state" -V label .`},
	}
}

// ExtractGNU extracts an archive with GNU tar into a new directory, and returns that.
func ExtractGNU(t testing.TB, archive []byte) string {
	t.Helper()
	file, dir := t.TempDir()+"/archive", trees.TempDir(t)
	// Without -f, zstd objects to the zeros with which bsdtar pads.
	if bytes.HasSuffix(archive, make([]byte, 8)) && bytes.HasPrefix(archive, []byte("\x28\xb5\x2f\xfd")) {
		archive = Run(t, "", archive, "zstd", "-dcf")
	}
	if err := os.WriteFile(file, archive, 0o600); err != nil {
		t.Fatal(err)
	}
	Run(t, dir, nil, "tar", "-xpf", file, "--numeric-owner", "--xattrs", "--xattrs-include=*", "--delay-directory-restore")
	return dir
}

// ExtractPython extracts an archive with Python's tarfile into a new directory,
// and returns that. Compare it with PythonIgnores.
func ExtractPython(t testing.TB, archive []byte) string {
	t.Helper()
	if bytes.HasPrefix(archive, []byte("\x28\xb5\x2f\xfd")) {
		archive = Run(t, "", archive, "zstd", "-dc")
	}
	dir := trees.TempDir(t)
	Run(t, dir, archive, "python3", "-c", `import sys, tarfile
with tarfile.open(fileobj=sys.stdin.buffer, mode="r|*", errorlevel=2) as t:
    t.extraction_filter = lambda member, path: member
    t.extractall(".", numeric_owner=True)`)
	return dir
}

// PythonIgnores is what Python's tarfile does not restore exactly.
const PythonIgnores = trees.Xattrs | trees.Subseconds | trees.SymlinkTimes
