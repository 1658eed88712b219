package tracker

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
)

func TestAnOverlaysUpperLayerIsMirrored(t *testing.T) {
	t.Parallel()
	b, merged := newBridge(t, newDisk(t)), t.TempDir()
	sh(t, b.path, "mkdir lower upper work; for f in edited gone old; do echo 1 >lower/$f; done")
	must(0, unix.Mount("overlay", merged, "overlay", 0, "lowerdir="+b.path+"/lower,upperdir="+b.path+"/upper,workdir="+b.path+"/work"))
	t.Cleanup(func() { _ = unix.Unmount(merged, unix.MNT_DETACH) })
	sh(t, merged, "echo 2 >>edited; rm gone; mv old new")
	b.persist(nil)
	b.wantSame()
	layered := b.tree()
	for _, thenUnmount := range []bool{false, true} {
		sh(t, merged, "echo more >>edited")
		if thenUnmount {
			must(0, unix.Unmount(merged, unix.MNT_DETACH))
		}
		b.watcher.take() // an older kernel reports nothing
		b.persist(nil)
		b.wantSame()
	}
	sh(t, b.path, "rm upper/gone; mknod upper/another c 0 0")
	b.persist(nil)
	b.restore(layered, true)
	sh(t, b.path, "test -c upper/gone; test ! -e upper/another")
	b.wantSame()
}

func TestOnlyAnOverlayInTheTreeMakesEveryFileCountAsOpen(t *testing.T) {
	t.Parallel()
	disk := newDisk(t)
	b, elsewhere := newBridge(t, disk), must(os.MkdirTemp(disk, "layers"))
	sh(t, b.path, "mkdir upper; : >upper/file")
	b.persist(nil)

	sh(t, elsewhere, "mkdir -p container/work/work")
	sh(t, b.path, ": >work")
	if b.persist(nil); len(b.mappable) != 0 {
		t.Errorf("%d files count as open for a container's overlay", len(b.mappable))
	}

	// This is all that shows of an overlay which was mounted only between two passes.
	sh(t, b.path, "mkdir -p new/work; rm -r new")
	if b.persist(nil); len(b.mappable) != 2 {
		t.Errorf("%d files count as open, want both", len(b.mappable))
	}
}

func TestACLsAreMirroredWithTheirOwnersSwapped(t *testing.T) {
	t.Parallel()
	testenv.Tool(t, "setfacl")
	b := newBridge(t, newDisk(t))
	sh(t, b.path, "mkdir d; : >d/plain; setfacl -m u:0:r,u:1:w,g:2:x d; setfacl -dm u:1:rw d; : >d/inherits")
	b.persist(nil)
	b.wantSame()
	first := b.tree()
	const want = "user::rwx,user:1:r--,user:0:-w-,group::r-x,group:0:--x,mask::rwx,other::r-x"
	if got := must(b.fs.ACL(b.ctx, must(b.fs.Resolve(b.ctx, "d")).Ino, "system.posix_acl_access")); got.String() != want {
		t.Errorf("the workspace has %s", got)
	}
	sh(t, b.path, "setfacl -b d d/inherits; rm d/plain")
	b.persist(nil)
	b.restore(first, true)
	b.wantSame()
}
