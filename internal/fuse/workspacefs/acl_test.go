package workspacefs

import (
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/acl"
	"wsfs/internal/base/fusemsg"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

func (k *kernel) setACL(ino uint64, name, text string) {
	list, err := acl.ParseText(text, nil)
	k.check(errors.Join(err, k.fs.SetACL(k.t.Context(), ino, name, list, false)))
}

func (k *kernel) wantACL(path, want string) {
	k.t.Helper()
	n, err := k.fs.Resolve(k.t.Context(), path)
	k.check(err)
	if got, err := k.fs.ACL(k.t.Context(), n.Ino, acl.Access); err != nil || got.String() != want {
		k.t.Errorf("%s has the ACL %q, want %q: %v", path, got, want, err)
	}
}

func TestACopyObeysAndInheritsACLs(t *testing.T) {
	owner, opts := vfs.Owner{UID: 1000, GID: 1000}, quiet
	opts.Owner = &owner
	k := newKernelWith(t, volume.Options{Create: true}, opts)
	stored := k.owners.Load().Stored
	_, err := k.fs.SetAttr(t.Context(), 3, vfs.SetUID|vfs.SetGID, vfs.Inode{Owner: vfs.Owner{UID: 9, GID: 9}})
	k.check(err)
	list := acl.ACL{{Tag: acl.Owner}, {Tag: acl.User, ID: stored.UID, Perm: 4}, {Tag: acl.OwningGroup}, {Tag: acl.Group, ID: 6, Perm: 4}, {Tag: acl.Mask, Perm: 4}, {Tag: acl.Other}}
	k.check(k.fs.SetACL(t.Context(), 3, acl.Access, list, false))
	for i, user := range []User{{Owner: owner}, {Owner: vfs.Owner{UID: 5, GID: 5}, Groups: []uint32{6}}, {Owner: vfs.Owner{UID: 5, GID: 9}}} {
		if summary, err := k.Pack(t.Context(), user, 2, io.Discard, "."); err != nil || (summary.Files == 1) != (i < 2) {
			t.Errorf("%+v got %+v and %v", user, summary, err)
		}
	}

	k.setACL(vfs.RootIno, acl.Default, "u::rwx,u:5:rwx,g::-,m::rwx,o::-")
	_, err = k.unpack(k.archive(1, "plain"))
	k.check(err)
	k.wantACL("dir/plain", "")
	k.setACL(2, acl.Default, "u::rwx,u:6:rwx,g::-,m::rwx,o::-")
	_, err = k.unpack(k.archive(1, "new/file"))
	k.check(err)
	k.wantACL("dir/new", "user::rwx,user:6:rwx,group::---,mask::rwx,other::---")
	k.wantACL("dir/new/file", "user::rw-,user:6:rwx,group::---,mask::r--,other::r--")
}

func TestAKernelThatWasNotAskedForACLsGoesOn(t *testing.T) {
	for _, version := range []byte{savedWithoutACLs, savedVersion} {
		m := newMortal(t)
		m.setACL(2, acl.Default, "u::rwx,u:6:rwx,g::-,m::rwx,o::-")
		m.check(m.fs.Sync(t.Context()))
		if version == savedWithoutACLs {
			m.ledger.Set(spaceConn, keyHasACLs, 0)
		}
		m.check(m.die(nothing))
		saved := m.Save()
		if saved[0] != version {
			t.Errorf("it saved version %d, want %d", saved[0], version)
		}
		m.Close()
		m.check(m.fs.Writer().Commit(t.Context()))
		root, release := m.fs.Writer().Pin()
		resumed, err := Resume(t.Context(), m.fs, saved, root, quiet)
		release()
		m.check(err)
		t.Cleanup(resumed.Close)
		k := &kernel{Conn: resumed, t: t, last: m.last}

		want, mode, mask := fuse.OK, uint32(0o666), "rw-"
		if version == savedWithoutACLs {
			want, mode, mask = fuse.ENOTSUP, 0o644, "r--" // such a kernel applies the umask itself
		}
		if got := k.send(uint32(fusemsg.GetXattr), 2, words(0, 0), []byte(acl.Default+"\x00")); got != want {
			t.Errorf("version %d: getxattr gives %v, want %v", version, got, want)
		}
		k.send(uint32(fusemsg.Mknod), 2, words(syscall.S_IFREG|mode, 0, 0o022, 0), []byte("new\x00"))
		k.wantACL("dir/new", "user::rw-,user:6:rwx,group::---,mask::"+mask+",other::---")
		m.log.Lock()
		if warned := strings.Contains(m.log.text.String(), "does not enforce"); warned != (version == savedWithoutACLs) {
			t.Errorf("version %d: the log has %q", version, m.log.text.String())
		}
		m.log.Unlock()
	}
}

// The last release stored an archive's attributes unchecked, and left them alone in a chmod.
func TestACLsThatWereStoredUncheckedGrantNothing(t *testing.T) {
	k := newKernel(t)
	stale, _ := acl.ParseText("u::rwx,u:6:rwx,g::-,m::rwx,o::rwx", nil)
	k.check(k.fs.SetXattr(t.Context(), 3, acl.Access, stale.Encode(), 0))
	k.wantACL("dir/file", "user::rw-,user:6:rwx,group::---,mask::r--,other::r--")
	k.check(k.fs.SetXattr(t.Context(), 3, acl.Access, "junk", 0))
	if got := k.send(uint32(fusemsg.GetXattr), 3, words(0, 0), []byte(acl.Access+"\x00")); got != fuse.ENODATA {
		t.Errorf("getxattr gives %v", got)
	}
}
