package snapd_test

import (
	"archive/tar"
	"bytes"
	"cmp"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fsmodel"
	"wsfs/internal/testenv/trees"
	"wsfs/tarutil"
)

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// randomMembers returns a valid archive's members, in which every rule of permissions comes up.
func randomMembers(r *rand.Rand, count int) (members []tar.Header) {
	kinds, dirs, files := map[string]byte{}, []string{"."}, []string{}
	for name := "."; len(members) < count; name = path.Join(oneOf(r, dirs...), oneOf(r, fsmodel.Names[:4]...), oneOf(r, "", "", "", "", "", "a")) {
		h := tar.Header{
			Name: name, Format: tar.FormatPAX, ModTime: time.Unix(r.Int64N(1e9), r.Int64N(1e9)),
			Uid: oneOf(r, 0, 1000, 1000, 1001), Gid: oneOf(r, 0, 1000, 2000, 2001),
			Mode:     oneOf(r, 0o777, 0o777, 0o775, 0o755, 0o1777, 0o2777, 0o2775, 0o3777, 0o750, 0o555, r.Int64N(0o10000)),
			Typeflag: oneOf[byte](r, tar.TypeDir, tar.TypeDir, tar.TypeReg, tar.TypeReg, tar.TypeReg, tar.TypeSymlink, tar.TypeLink, tar.TypeFifo),
		}
		// Some names are mostly directories, so that two trees have some in common.
		if name == "." || path.Base(name) == "a" && r.IntN(5) > 0 {
			h.Typeflag = tar.TypeDir
		}
		parent, old := path.Dir(name), kinds[name]
		if cmp.Or(kinds[parent], tar.TypeDir) != tar.TypeDir || old != 0 && (old == tar.TypeDir) != (h.Typeflag == tar.TypeDir) {
			continue
		}
		switch h.Typeflag {
		case tar.TypeDir:
			dirs = append(dirs, name)
		case tar.TypeReg:
			h.Size, files = oneOf[int64](r, 0, 10, 10, 5000, 140_000), append(files, name)
		case tar.TypeSymlink:
			h.Linkname = oneOf(r, "a", "..", "/etc")
		case tar.TypeLink:
			if len(files) == 0 {
				continue
			}
			h.Linkname = oneOf(r, files...)
		}
		if r.IntN(3) == 0 {
			h.PAXRecords = map[string]string{"SCHILY.xattr." + oneOf(r, "user.a", "user.a", "user.", "trusted.b", "security.c"): fmt.Sprint(r.Int())}
		}
		kinds[parent], kinds[name], members = tar.TypeDir, h.Typeflag, append(members, h)
	}
	return members
}

// addMembers writes members beneath a directory. Each file's data depends on its time.
func addMembers(w *tar.Writer, dir string, members []tar.Header) {
	for _, h := range members {
		if h.Name = path.Join(dir, h.Name); h.Typeflag == tar.TypeLink {
			h.Linkname = path.Join(dir, h.Linkname)
		}
		must(0, w.WriteHeader(&h))
		must(w.Write(bytes.Repeat([]byte{byte(h.ModTime.Unix())}, int(h.Size))))
	}
}

// storedTree returns a workspace as another host finds it in the store.
func (s *shell) storedTree(spec string) trees.Tree {
	s.t.Helper()
	other, dir := newShell(s.t, s.env), s.t.TempDir()
	other.wsfs("mount", spec, dir, "--read-only")
	defer other.wsfs("unmount", dir)
	return must(fsmodel.Scan(dir))
}

func sameTrees(t *testing.T, what string, want, got trees.Tree) {
	t.Helper()
	if lines := trees.Diff(want, got, trees.Root); len(lines) > 0 {
		t.Fatalf("%s differs:\n%s", what, strings.Join(lines, "\n"))
	}
}

// inGuest reports whether a call that moves a mebibyte has sent it through the guest's agent.
func (f guestFiles) inGuest(call func() (tarutil.Summary, error)) bool {
	written := func() int { return must(strconv.Atoi(strings.Fields(f.text("/proc/1/io"))[3])) }
	before := written()
	must(call())
	return written()-before >= 1<<20
}

// TestTreeCopies has two equal trees for each seed. The host copies into and out of the one beneath
// "host". The one beneath "guest" is a mount point, which leaves its copies to the guest.
// WSFS_SEED is the first seed, and WSFS_RUNS the number of seeds.
func TestTreeCopies(t *testing.T) {
	testenv.RequireMount(t)
	t.Parallel()
	shared := newDaemon(t, testenv.Dir(t))
	first := uint64(testenv.Setting(t, "WSFS_SEED", 1))
	last := first + uint64(testenv.Setting(t, "WSFS_RUNS", testenv.Scale(2, 60))) - 1

	var planted bytes.Buffer
	w, flags := tar.NewWriter(&planted), []string{"--workspace", "work"}
	for seed := first; seed <= last; seed++ {
		r := rand.New(rand.NewPCG(seed, 0))
		members, fixed := randomMembers(r, 16), oneOf(r, "a", "b", "a/a", "c/d")
		for _, way := range []string{"host", "guest"} {
			addMembers(w, fmt.Sprint(way, "/", seed), members)
			// A symlink would protect what it leads to, for all seeds.
			if seed%3 == 2 && !slices.ContainsFunc(members, func(h tar.Header) bool { return h.Linkname == ".." && strings.HasPrefix(fixed, h.Name) }) {
				flags = append(flags, "--read-only-path", fmt.Sprint("/workspace/", way, "/", seed, "/", fixed))
			}
		}
	}
	must(0, w.Close())
	shared.run(planted.Bytes(), "snapd", "hydrate", "--workspace", "work", "-")
	shared.create("box", flags...)
	must(shared.api.Files("box", "").Write(t.Context(), "/bin/treecheck", strings.NewReader(guestProgram(t, "treecheck")), client.WriteFileOptions{Mode: new(uint32(0o755))}))
	shared.sh("box", `mkdir -p /etc /tmp; echo app:x:1000:1000::/:/bin/sh >> /etc/passwd; echo team:x:2000:app >> /etc/group
		for d in guest/*; do mount --bind $d $d; done; mkdir way; ln -s /workspace/way /link`)

	shared.step("who copies", testWhoCopies)
	shared.step("the results are the same", func(t *testing.T, d *daemon) {
		// This also fills the guest's caches, which a copy by the host must then correct.
		compareInGuest := func() {
			looks := strings.Split(d.sh("box", "treecheck look /workspace/host/* /workspace/guest/*"), "end\n")
			for i, count := 0, len(looks)/2; i < count; i++ {
				sameLines(t, fmt.Sprint("tree ", i, " of `ls`, as a job sees it"), looks[i], looks[count+i])
			}
		}
		compareInGuest()
		for seed := first; seed <= last; seed++ {
			compareCopies(t, d, seed)
		}
		compareInGuest()

		byWay := map[string]trees.Tree{"host": {}, "guest": {}}
		for name, node := range d.storedTree("work") {
			if way, rest, _ := strings.Cut(name, "/"); byWay[way] != nil {
				node.SameAs = strings.TrimPrefix(node.SameAs, way)
				byWay[way][rest] = node
			}
		}
		sameTrees(t, "what the host has copied", byWay["guest"], byWay["host"])
	})
}

func sameLines(t *testing.T, what, byHost, byGuest string) {
	t.Helper()
	want := strings.Split(byGuest, "\n")
	for i, line := range strings.Split(byHost, "\n") {
		equal(t, what, line, want[min(i, len(want)-1)])
	}
}

func compareCopies(t *testing.T, d *daemon, seed uint64) {
	r := rand.New(rand.NewPCG(seed, 1))
	both := func(what string, call func(f client.Files, dir string) (tarutil.Summary, error)) {
		user := oneOf(r, "root", "app", "app", "app", "1001:2001", "1000:0")
		var results [2]string
		for i, way := range []string{"host", "guest"} {
			dir := fmt.Sprint("/workspace/", way, "/", seed)
			summary, err := call(d.api.Files("box", user), dir)
			results[i] = strings.ReplaceAll(fmt.Sprintf("%+v %s %v", summary, client.CodeOf(err), err), dir, "DIR")
		}
		equal(t, fmt.Sprintf("seed %d: %s as %s", seed, what, user), results[0], results[1])
	}
	for range 2 {
		var archive bytes.Buffer
		w, only, as := tar.NewWriter(&archive), oneOf(r, ".", ".", ".", "a"), oneOf(r, ".", "top")
		addMembers(w, only, randomMembers(r, 12))
		if r.IntN(8) == 0 {
			must(0, w.WriteHeader(&tar.Header{Name: "../outside"}))
		}
		must(0, w.Close())
		both("unpack", func(f client.Files, dir string) (tarutil.Summary, error) {
			return f.Unpack(t.Context(), bytes.NewReader(archive.Bytes()), dir, only)
		})
		both("pack", func(f client.Files, dir string) (tarutil.Summary, error) {
			var packed bytes.Buffer
			summary, err := f.Pack(t.Context(), &packed, dir, as)
			summary.SHA256, summary.ArchiveBytes = describeMembers(&packed), 0
			return summary, err
		})
	}
}

// describeMembers describes an archive without the times that came from a clock.
func describeMembers(archive io.Reader) (text string) {
	for r := tar.NewReader(archive); ; {
		h, err := r.Next()
		if err != nil {
			return text
		}
		if delete(h.PAXRecords, "mtime"); h.ModTime.Unix() > 1e9 {
			h.ModTime = time.Time{}
		}
		text += fmt.Sprintln(h.Name, h.Typeflag, h.Mode, h.Uid, h.Gid, h.ModTime, h.Linkname, h.PAXRecords, crc32.ChecksumIEEE(must(io.ReadAll(r))))
	}
}

func testWhoCopies(t *testing.T, d *daemon) {
	ctx, f := t.Context(), d.files("box", "")
	unpack := func(dir string) func() (tarutil.Summary, error) {
		return func() (tarutil.Summary, error) {
			return f.Unpack(ctx, bytes.NewReader(tarOf(map[string]string{"f": string(randomBytes(1 << 20))})), dir, ".")
		}
	}
	pack := func(dir string) func() (tarutil.Summary, error) {
		return func() (tarutil.Summary, error) { return f.Pack(ctx, io.Discard, dir, ".") }
	}
	equal(t, "in the guest, through a symlink", f.inGuest(unpack("/link")) || f.inGuest(pack("/link")), false)

	must(f.Write(ctx, "/bin/guestcheck", strings.NewReader(guestcheck(t)), client.WriteFileOptions{Mode: new(uint32(0o755))}))
	d.detach("box", "cd way; exec guestcheck mmap-hold mapped unflushed")
	reader := d.detach("box", "cd way; echo old > f; exec < f; touch /tmp/opened; until [ ! -e /tmp/opened ]; do sleep 0.1; done; cat; wc -c < f")
	d.await("box", "[ -e /tmp/holding-mapped -a -e /tmp/opened ]")
	var packed strings.Builder
	must(f.Pack(ctx, &packed, "way", "."))
	equal(t, "a page that was written through mmap", filesOf(packed.String())["mapped"], "unflushed")
	equal(t, "in the guest, over an open file", f.inGuest(unpack("way")), false)
	must(0, f.Remove(ctx, "/tmp/opened"))
	equal(t, "the open file, and the new one's size", d.snapd("attach", "box", reader), "old\n1048576\n")

	watcher := d.detach("box", "exec treecheck watch way")
	d.await("box", "[ -e /tmp/watching ]")
	equal(t, "in the guest, while a job watches", f.inGuest(unpack("way")), false)
	equal(t, "what the job was told", d.snapd("attach", "box", watcher), "f\n")

	d.sh("box", "mount --bind way way")
	equal(t, "in the guest, at a mount point", f.inGuest(unpack("way")) && f.inGuest(pack("way")), true)
	d.sh("box", "umount way; mkdir /fixed; mount --bind way /fixed; mount -o remount,bind,ro /fixed")
	f.refuses(client.CodeReadOnly, func() error {
		_, err := f.Unpack(ctx, bytes.NewReader(tarOf(map[string]string{"f": ""})), "/fixed", "f")
		return err
	}())
}
