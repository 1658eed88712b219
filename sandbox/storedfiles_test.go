package sandbox_test

import (
	"archive/tar"
	"bytes"
	"io"
	"strings"
	"testing"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

func TestStoredFilesFollowTheRulesOfTheGuest(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for _, h := range []tar.Header{
			{Name: "./", Mode: 0o755},
			{Name: "dir/sub/", Mode: 0o755},
			{Name: "dir/file", Mode: 0o600},
			{Name: "dir/theirs", Mode: 0o640, Uid: 5, Gid: 6},
			{Name: "closed/", Mode: 0o700, Uid: 5, Gid: 6},
			{Name: "closed/file", Mode: 0o644},
			{Name: "passage/", Mode: 0o711, Uid: 5, Gid: 6},
			{Name: "passage/file", Mode: 0o644},
			{Name: "deep", Linkname: "dir/sub"},
			{Name: "absolute", Linkname: "/workspace/dir/file"},
			{Name: "around", Linkname: "../workspace/dir/file"},
			{Name: "out", Linkname: "/etc"},
			{Name: "into-mount", Linkname: "data/mount/x"},
			{Name: "loop", Linkname: "loop"},
			{Name: "fifo", Mode: 0o644, Typeflag: tar.TypeFifo},
		} {
			if h.Linkname != "" {
				h.Typeflag = tar.TypeSymlink
			}
			f.Check(w.WriteHeader(&h))
		}
		f.Check(w.Close())
		must(snapshot.Hydrate(ctx, a.FS(), "work", &archive, snapshot.HydrateOptions{}))
		create(a, model.Spec{Workspace: "work", User: "nobody", Mounts: []model.Mount{{Source: "s3://bucket/data", Path: "/workspace/data/mount"}}})
		must(a.Pause(ctx, "box"))

		const needsGuest = errcode.WrongState
		for call, want := range map[string]errcode.Code{
			"dir/file": "", "deep/../file": "", "absolute": "", "around": "", "//workspace/./dir//file": "", "passage/file": "",
			"dir/theirs": errcode.Permission, "closed/file": errcode.Permission, "closed/../dir/file": errcode.Permission,
			"dir/theirs as root": "", "dir/theirs as 7:6": "", "dir/file as 7:6": errcode.Permission, "dir/file as 7": needsGuest,
			"missing": errcode.NoFile, "dir/file/": errcode.NotDirectory, "loop": errcode.Invalid, "fifo": errcode.SpecialFile,
			"out/passwd": needsGuest, "out/../dir/file": needsGuest, "/etc/../workspace/dir/file": needsGuest,
			"data/mount/x": needsGuest, "into-mount": needsGuest, "../etc/passwd": needsGuest,
		} {
			name, user, _ := strings.Cut(call, " as ")
			if err := a.Files("box", user).Read(ctx, name, io.Discard, model.FileRange{}); errcode.Of(err) != want {
				f.Errorf("read %s: got %v, want the code %q", call, err, want)
			}
		}

		box := a.Files("box", "")
		link, file := must(box.Stat(ctx, "absolute", model.StatOptions{NoFollow: true})), must(box.Stat(ctx, "absolute", model.StatOptions{}))
		f.Equal([]any{link.Target, link.Path, file.Path, file.UID}, []any{"/workspace/dir/file", "/workspace/absolute", "/workspace/dir/file", uint32(65534)})
		wantError(f, errorOf(box.List(ctx, "passage", "", 10)), errcode.Permission)
		wantError(f, errorOf(box.Pack(ctx, io.Discard, ".", ".")), needsGuest)
		f.Equal(must(box.Pack(ctx, io.Discard, "dir", "dir")).LeftOut.First[0].Path, "dir/theirs")
		archive.Reset()
		must(box.Pack(ctx, &archive, "out", "link"))
		members := tar.NewReader(&archive)
		must(members.Next()) // the root
		f.Equal(must(members.Next()).Linkname, "/etc")

		// A copy for another user does not have the rights of its source's.
		must(a.Fork(ctx, "box", model.Spec{Name: "copy", Cold: true, User: "7", Mounts: []model.Mount{}}))
		wantError(f, a.Files("copy", "").Read(ctx, "dir/file", io.Discard, model.FileRange{}), needsGuest)
	})
}
