package agent

import (
	"os"
	"path/filepath"
	"testing"
)

func TestAnAddedUserTakesNobodysIDs(t *testing.T) {
	for _, c := range []struct{ passwd, group, wantPasswd, wantGroup string }{
		{"", "", "user:*:1000:1000::/home/user:/bin/sh\n", "user:x:1000:\n"},
		{"node:x:1000:1001::/:", "a:x:1002:", "\nuser:*:1003:1003::/home/user:/bin/sh\n", "\nuser:x:1003:\n"},
		{"", "user:x:50:\n", "user:*:1000:50::/home/user:/bin/sh\n", ""},
		{"user:x:7:7::/:\n", "", "", ""},
	} {
		root := t.TempDir()
		passwd, group := filepath.Join(root, "etc/passwd"), filepath.Join(root, "etc/group")
		for _, err := range []error{
			os.Mkdir(root+"/etc", 0o755), os.WriteFile(passwd, []byte(c.passwd), 0o644), os.WriteFile(group, []byte(c.group), 0o644),
			os.MkdirAll(root+"/home/user", 0o755), // only root could give it away
			addUser(root, "user"), addUser(root, "user"),
		} {
			if err != nil {
				t.Fatal(err)
			}
		}
		if users, groups := readTable(passwd), readTable(group); users != c.passwd+c.wantPasswd || groups != c.group+c.wantGroup {
			t.Errorf("%q and %q became %q and %q", c.passwd, c.group, users, groups)
		}
		if rule := readTable(root + "/etc/sudoers.d/snapd-user"); (rule == "") != (c.wantPasswd == "") {
			t.Errorf("with %q, the rule for sudo is %q", c.passwd, rule)
		}
	}
}
