package registry

import (
	"archive/tar"
	"os"
	"os/exec"
	"path/filepath"
)

// e2bLayer lies on top of pythonLayer, and adds what E2B's templates rely on: sudo, procps and ss.
// As in Node's images, another user has the UID 1000.
func e2bLayer() ([]byte, error) {
	l := &layer{has: map[string]bool{}}
	l.file("/etc/passwd", 0o644, passwd+"node:x:1000:1000::/home/node:/bin/bash\n")
	l.file("/etc/group", 0o644, group+"node:x:1000:\n")
	l.add(tar.Header{Name: "/home/user/.bashrc", Mode: 0o644, Uid: 1001, Gid: 1001}, []byte("# from the image\n")) // the IDs that `user` gets
	for _, name := range []string{"ps", "pgrep", "pkill", "free", "ss", "stty", "tput", "whoami"} {
		if program, err := exec.LookPath(name); !l.fail(err) {
			l.copy(program)
		}
	}
	l.copy("/lib/terminfo/x/xterm-256color")
	l.copy("/usr/lib/git-core/git-daemon")

	const sudo = "/usr/bin/sudo"
	data, err := os.ReadFile(sudo)
	l.fail(err)
	l.add(tar.Header{Name: sudo, Mode: 0o4755}, data)
	l.copy(sudo) // for its libraries
	for _, pattern := range []string{"/usr/lib*/sudo/sudoers.so", "/lib/*/security/pam_permit.so"} {
		plugins, _ := filepath.Glob(pattern) // the pattern is valid
		for _, plugin := range plugins {
			l.copy(plugin)
		}
	}
	l.file("/etc/sudoers", 0o440, "root ALL=(ALL:ALL) ALL\n@includedir /etc/sudoers.d\n")
	l.file("/etc/pam.d/other", 0o644, "auth required pam_permit.so\naccount required pam_permit.so\nsession required pam_permit.so\n")
	return l.closeWithLibraries()
}
