package vfs

import (
	"testing"

	"wsfs/internal/base/acl"
)

func TestEditsInheritAndKeepACLs(t *testing.T) {
	ctx, sh := t.Context(), newShell(t)
	sh.run("mkdir d; write linked 1; ln linked other", false)
	list := must(acl.ParseText("u::rwx,u:5:rwx,g::-,m::rwx,o::-", nil))
	must(0, sh.SetACL(ctx, must(sh.Resolve(ctx, "d")).Ino, acl.Default, list, false))
	must(0, sh.SetACL(ctx, must(sh.Resolve(ctx, "linked")).Ino, acl.Access, list, false))
	b := must(sh.NewBuilder(ctx))
	defer b.Close()
	var edits []Edit
	for _, at := range []string{"d/new/file", "linked", "plain/file"} {
		edits = append(edits, Edit{Kind: PutFile, Path: at, Staged: must(b.Stage(at, 0, Time{}))})
	}
	must(0, b.Apply(nil, func(yield func(Edit, error) bool) {
		for i := 0; i < len(edits) && yield(edits[i], nil); i++ {
		}
	}, func(string) {}))
	for at, perm := range map[string]uint32{"d/new": 0o770, "d/new/file": 0o660, "linked": 0o770, "plain": 0o755, "plain/file": 0o644} {
		n := must(sh.Resolve(ctx, at))
		if got := must(sh.ACL(ctx, n.Ino, acl.Access)); n.Mode&permBits != perm || (got != nil) != (perm&7 == 0) {
			t.Errorf("%s has the mode %o and the ACL %q", at, n.Mode, got)
		}
	}
}

func TestStoredOwnersAreSwappedOnceAndKeepPrivileges(t *testing.T) {
	ctx, sh := t.Context(), newShell(t)
	sh.run("mkdir d; write d/linked 1; ln d/linked other", false)
	ino, owners := must(sh.Resolve(ctx, "other")).Ino, must(sh.MapOwner(ctx, Owner{UID: 7777, GID: 8888}))
	must(0, sh.SetACL(ctx, ino, acl.Access, must(acl.ParseText("u::rwx,u:7777:r,g::-,m::r,o::-", nil)), false))
	must(sh.SetAttr(ctx, ino, SetPerm|SetUID|SetGID, Inode{Mode: 0o4740, Owner: owners.Stored}))
	must(0, sh.SetXattr(ctx, ino, "security.capability", "kept", 0))
	want := owners.SwapACL(must(sh.ACL(ctx, ino, acl.Access))).Encode()

	must(0, sh.StoreOwners(ctx, owners))
	n, list := must(sh.Stat(ctx, ino)), must(sh.ACL(ctx, ino, acl.Access))
	if n.Owner != owners.Shown || must(sh.Stat(ctx, RootIno)).Owner != owners.Shown || n.Mode&permBits != 0o4740 || list.Encode() != want {
		t.Errorf("got %+v with the ACL %q", n, list)
	}
	must(sh.GetXattr(ctx, ino, "security.capability"))
}
