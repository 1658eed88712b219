package tarutil

import (
	"bytes"
	"io"
	"os"
	"strings"
	"testing"

	"wsfs/internal/base/acl"
	"wsfs/internal/testenv"
	ar "wsfs/internal/testenv/archives"
	"wsfs/internal/testenv/trees"
)

func TestACLsPassToAndFromOtherTars(t *testing.T) {
	testenv.Tool(t, "setfacl")
	src := tree(t, `mkdir d plain; : >f; mkfifo p; setfacl -m u:daemon:rw,u:54321:r,g:daemon:-,g::- f p d; setfacl -dm g:54321:rwx d
		setfacl -dm u::rwx plain; : >d/inherits; ln f link`)
	for _, command := range []string{"tar -c --acls .", "tar -c --acls --xattrs --xattrs-include=* .", "bsdtar -cf - --acls ."} {
		dir, summary := hydrate(t, ar.Run(t, src, nil, strings.Fields(command)...), ReadOptions{LocalNames: true})
		trees.Equal(t, src, dir, trees.Times)
		wantEqual(t, "what changed from "+command, paths(summary.Changed), "")
	}
	archive, _ := persist(t, src, WriteOptions{Compression: Plain})
	for _, command := range []string{"tar -xp --acls", "tar -xp --xattrs --xattrs-include=* --delay-directory-restore", "bsdtar -xpf - --acls"} {
		dir := trees.TempDir(t)
		ar.Run(t, dir, archive, strings.Fields(command)...)
		trees.Equal(t, src, dir, trees.Times)
	}
}

func TestTheResultSaysWhatAnACLLost(t *testing.T) {
	const text, access = "SCHILY.acl.access", paxXattr + acl.Access
	valid, _ := acl.ParseText("u::rwx,u:5:rw,g::-,m::rwx,o::rwx", nil)
	bobs := ar.Member{Name: "f", Raw: map[int]string{fieldUser.start: "bob", fieldUID.start: "0000007"}}
	for _, c := range []struct {
		records, member ar.Member
		want, note      string
	}{
		{ar.PAX(text, "u::rw,u:bob:r,u:root:r,g::-,m::r,o::-"), bobs, "user::rw-,user:7:r--,group::---,mask::r--,other::---", `the entry for "root"`},
		{ar.PAX(access, valid.Encode(), text, "x"), bobs, "user::rw-,user:5:rw-,group::---,mask::r--,other::r--", ""},
		{ar.PAX(text, "u::rw,u:5:r,m::r"), bobs, "", "lacks the entry"},
		{ar.PAX(access, "junk"), bobs, "", "not in the form"},
		{ar.PAX("SCHILY.acl.default", valid.String()), bobs, "", "a file cannot have one"},
		{ar.PAX(access, valid.Encode()), ar.Symlink("f", "x"), "", "a symlink cannot have one"},
		{ar.PAX(paxNFSv4ACL, "owner@:rw::allow"), bobs, "", "NFSv4"},
	} {
		r, err := NewReader(t.Context(), bytes.NewReader(ar.Tar(c.records, c.member)), ReadOptions{})
		must(t, err)
		e, err := r.Next()
		must(t, err)
		r.Close()
		got, _ := acl.Parse(e.Xattrs[acl.Access])
		wantEqual(t, "the ACL", got.String(), c.want)
		notes := r.Summary().Changed.First
		if len(e.Xattrs) != min(len(got), 1) || len(notes) != min(len(c.note), 1) || c.note != "" && !strings.Contains(notes[0].Reason, c.note) {
			t.Errorf("%q gives %q, with the notes %q", c.records.Data, e.Xattrs, notes)
		}
	}
}

func TestAWriterDropsWhatIsNoACL(t *testing.T) {
	w, err := NewWriter(io.Discard, WriteOptions{})
	must(t, err)
	e := fileEntry("f", 0)
	e.Xattrs = map[string]string{acl.Access: "junk"}
	must(t, w.Add(e, Content{}))
	summary, err := w.Close()
	must(t, err)
	wantEqual(t, "changed", paths(summary.Changed), "f")
	wantEqual(t, "the caller's attributes", len(e.Xattrs), 1)
}

func TestWhiteouts(t *testing.T) {
	testenv.RequireRoot(t)
	src := tree(t, "mknod -m 0 gone c 0 0; ln gone link")
	archive, summary := persist(t, src, WriteOptions{Compression: Plain})
	wantEqual(t, "counts", [2]int64{summary.Whiteouts, summary.HardLinks}, [2]int64{1, 1})
	trees.Equal(t, src, ar.ExtractGNU(t, archive), 0)
	for _, archive := range [][]byte{archive, ar.Run(t, src, nil, "tar", "-c", ".")} {
		dir, _ := hydrate(t, archive, ReadOptions{})
		trees.Equal(t, src, dir, trees.Subseconds|trees.HardLinks)
		wantEqual(t, "the device", sh(t, dir, "stat -c %t:%T gone"), "0:0\n")
	}
	for _, opts := range []WriteOptions{{Portable: true}, {NoWhiteouts: true}} {
		_, summary = persist(t, src, opts)
		wantEqual(t, "left out", paths(summary.LeftOut), "gone link")
	}
	dir := t.TempDir()
	summary, err := Unpack(t.Context(), bytes.NewReader(archive), dir, ".")
	must(t, err)
	left, _ := os.ReadDir(dir)
	wantEqual(t, "left out of a copy", paths(summary.LeftOut), "gone link")
	wantEqual(t, "files of a copy", len(left), 0)
}
