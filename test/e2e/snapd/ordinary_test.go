package snapd_test

import (
	"archive/tar"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
)

func ordinaryImage(t *testing.T) v1.Image {
	file := func(name, text string) layerMember { return layerMember{tar.Header{Name: name, Mode: 0o755}, text} }
	link := func(kind byte, name, target string) layerMember {
		return layerMember{Header: tar.Header{Name: name, Typeflag: kind, Linkname: target}}
	}
	noted := file("srv/dir/file", "old")
	noted.PAXRecords = map[string]string{"SCHILY.xattr.user.note": "kept"}
	return must(registry.Image(v1.Config{}, must(registry.Busybox()), imageLayer(
		file("usr/bin/guestcheck", guestcheck(t)),
		noted, file("srv/one", "old"), link(tar.TypeLink, "srv/two", "srv/one"), link(tar.TypeLink, "srv/unseen", "srv/one"),
		file("srv/"+strings.Repeat("deep/", 60)+"end/file", "deep"),
		file("etc/hosts", "10.0.0.1 db\n"), file("etc/hostname", "builder\n"),
		layerMember{Header: tar.Header{Name: "run/db", Typeflag: tar.TypeDir, Mode: 0o2775, Uid: 7, Gid: 8}}, file("run/db/pid", "1"),
		link(tar.TypeSymlink, "var/run", "../run"), link(tar.TypeSymlink, "var/lock", "/run/lock"),
	)))
}

func TestAnOrdinaryMachine(t *testing.T) {
	t.Parallel()
	server := registry.Start(nil)
	defer server.Close()
	s, _ := imageShell(t, testenv.Dir(t))
	d := s.serve()
	d.snapd("create", "box", "--memory", "256", "--cold", "--image", must(server.Push("ordinary:1", ordinaryImage(t))))

	equal(t, "limits", d.sh("box", "ulimit -Sn; ulimit -Hn; cat /proc/sys/fs/inotify/max_user_watches"), "65536\n1048576\n1048576\n")
	d.snapd("exec", "box", "--user", "nobody", "--", "guestcheck", "many-files")
	equal(t, "another root, as any user", d.snapd("exec", "box", "--user", "nobody", "--", "unshare", "-rm", "sh", "-ec",
		"mount -t tmpfs new /tmp; cd /tmp; mkdir old; pivot_root . old; echo /*"), "/old\n")

	equal(t, "a walk by any user", d.snapd("exec", "box", "--user", "nobody", "--", "find", "/var/lib", "-name", "storage"), "/var/lib/containers/storage\n")
	equal(t, "what /run hides", d.sh("box", "unshare -m sh -ec 'mount --bind / /srv; cat /srv/run/db/pid'"), "1")

	d.sh("box", "cd /srv; guestcheck image-files; echo 10.0.0.2 mine >> /etc/hosts")
	const identities = "stat -c '%n %i %h' /srv/one /srv/three /srv/unseen /tmp/moved/file; stat -c %i /tmp/moved /srv /usr"
	before := d.sh("box", identities)
	check := func(name string) {
		t.Helper()
		equal(t, "names", d.sh(name, `echo $SHELL; cat /etc/hostname; hostname -i; awk '{ print $2 }' /etc/hosts`),
			"/bin/sh\n"+name+"\n127.0.0.1\nlocalhost\nlocalhost\ndb\n"+name+"\nmine\n")
		equal(t, "/run", d.sh(name, "stat -c '%n %a %u:%g' $(find /run | sort); mkdir /run/made; : > /var/run/db/pid"),
			"/run 755 0:0\n/run/db 2775 7:8\n/run/lock 1777 0:0\n")
		equal(t, "the image's files", d.sh(name, "cat /srv/unseen /tmp/moved/file /tmp/end/file"), "newnewdeep")
		equal(t, "their inodes", d.sh(name, identities), before)
	}
	check("box")
	if testenv.IsLong() { // it takes a second boot
		d.snapd("checkpoint", "create", "box", "disk", "--cold")
		d.snapd("create", "a-copy", "--from", "disk")
		check("a-copy")
	}
}
