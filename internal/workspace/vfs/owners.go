package vfs

import (
	"context"

	"wsfs/internal/base/acl"
)

// OwnerMap swaps two users and two groups, so it is its own inverse, and no two
// owners ever become one. The zero value changes nothing.
type OwnerMap struct{ Stored, Shown Owner }

// Swap turns a stored owner into the one to show, and the other way round.
func (m *OwnerMap) Swap(o Owner) Owner {
	return Owner{UID: swap(o.UID, m.Stored.UID, m.Shown.UID), GID: swap(o.GID, m.Stored.GID, m.Shown.GID)}
}

// SwapACL is Swap for the users and groups that an ACL names.
func (m *OwnerMap) SwapACL(list acl.ACL) acl.ACL {
	return list.Map(
		func(uid uint32) uint32 { return swap(uid, m.Stored.UID, m.Shown.UID) },
		func(gid uint32) uint32 { return swap(gid, m.Stored.GID, m.Shown.GID) })
}

// SwapXattr is SwapACL for an extended attribute, which may be of any kind.
func (m *OwnerMap) SwapXattr(x Xattr) Xattr {
	if acl.IsName(x.Name) {
		if list, err := acl.Parse(x.Value); err == nil {
			x.Value = m.SwapACL(list).Encode()
		}
	}
	return x
}

func swap(id, a, b uint32) uint32 {
	switch id {
	case a:
		return b
	case b:
		return a
	}
	return id
}

// MapOwner returns the map that makes the root appear to belong to shown.
func (f *FS) MapOwner(ctx context.Context, shown Owner) (OwnerMap, error) {
	root, err := f.Stat(ctx, RootIno)
	return OwnerMap{root.Owner, shown}, err
}

// Showing returns the tree, only for reading, with its owners swapped.
func (f *FS) Showing(owners OwnerMap) *FS { return &FS{vol: f.vol, sweeps: f.sweeps, owners: owners} }

// StoreOwners gives every file the owner that a map shows for it, in ACLs too. Unlike chown, it takes
// no privilege away. Nothing else may change the tree meanwhile, and a failure leaves it half changed.
func (f *FS) StoreOwners(ctx context.Context, owners OwnerMap) error {
	root, err := f.Stat(ctx, RootIno)
	if err != nil || owners.Stored == owners.Shown {
		return err
	}
	linked := map[uint64]bool{} // the files with several names that are done
	var visit func(Inode) error
	visit = func(n Inode) error {
		if linked[n.Ino] {
			return nil
		} else if err := f.swapOwner(ctx, n.Ino, owners); err != nil {
			return err
		} else if n.IsDir() {
			return f.Each(ctx, n.Ino, func(child Listed) error { return visit(child.Inode) })
		} else if n.Nlink > 1 {
			linked[n.Ino] = true
		}
		return nil
	}
	return visit(root)
}

func (f *FS) swapOwner(ctx context.Context, ino uint64, owners OwnerMap) error {
	return f.update(ctx, func(t *txn) error {
		n, err := t.inode(ino)
		if err != nil {
			return err
		}
		n.Owner = owners.Swap(n.Owner)
		for _, x := range t.xattrs(n) {
			if swapped := owners.SwapXattr(x); swapped != x {
				t.removeXattr(n, x.Name)
				t.addXattr(n, swapped)
			}
		}
		return nil
	})
}
