package snapd_test

import (
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

func TestACLsAndOverlaysInAGuest(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"fuse", "bridge"} {
		t.Run(mode, func(t *testing.T) {
			if mode == "bridge" {
				testenv.Long(t)
			}
			d := newDaemon(t, testenv.S3(t))
			d.create("box", "--workspace", "work", "--workspace-mode", mode)
			program := strings.NewReader(guestProgram(t, "treecheck"))
			must(d.api.Files("box", "").Write(t.Context(), "/bin/treecheck", program, client.WriteFileOptions{Mode: new(uint32(0o755))}))
			d.sh("box", `set -e; mkdir -m 777 rights /dev/shm/rights; treecheck rights 1 150 /dev/shm/rights /workspace/rights
				mkdir lower upper work /dev/shm/merged; for f in edited gone old; do echo 1 >lower/$f; done
				mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work /dev/shm/merged
				cd /dev/shm/merged; echo 2 >>edited; rm gone; mv old new`)
			d.wsfs("snapshot", "work", "first")
			equal(t, "the overlay", d.sh("box", "cd /dev/shm/merged; echo 3 >>edited; echo * $(cat edited)"), "edited new 1 2 3\n")
			d.wsfs("snapshot", "work", "second")
			want := d.scanInGuest("/workspace")
			sameTrees(t, "the stored workspace", want, d.storedTree("work@second"))

			d.sh("box", "umount /dev/shm/merged; rm -r rights upper")
			d.wsfs("restore", "work@second")
			sameTrees(t, "the restored workspace", want, d.scanInGuest("/workspace"))
		})
	}
}
