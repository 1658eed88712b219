package agent

import (
	"fmt"
	"testing"
)

const (
	somePasswd = "root:x:0:0:root:/root:/bin/sh\nbroken\napp:x:1000:100::/home/app:/bin/sh\r\n"
	someGroup  = "users:x:100:\nvideo:x:44:other,app\n"
)

func TestUsersAreResolvedAsDockerDoes(t *testing.T) {
	for spec, want := range map[string]string{
		"": "0 0 [] /root", "app": "1000 100 [44] /home/app", "1000": "1000 100 [44] /home/app", "7": "7 0 [] /",
		"app:video": "1000 44 [] /home/app", "7:8": "7 8 [] /", "nobody": "refused", "app:none": "refused", "4294967295": "refused",
	} {
		a, err := resolveUser(spec, somePasswd, someGroup)
		got := fmt.Sprint(a.Uid, a.Gid, a.Groups, " ", a.home)
		if err != nil {
			got = "refused"
		}
		if got != want {
			t.Errorf("%q: got %q, want %q", spec, got, want)
		}
	}
}

func TestAUsersShell(t *testing.T) {
	for field, want := range map[string]string{
		":/bin/bash": "/bin/bash", ":": "/bin/sh", "": "/bin/sh", ":/usr/sbin/nologin": "/bin/sh", ":/bin/false": "/bin/sh",
	} {
		if a, err := resolveUser("app", "app:x:1:1::/"+field, ""); err != nil || a.shell != want {
			t.Errorf("%q: got %q and %v, want %q", field, a.shell, err, want)
		}
	}
}

func FuzzResolveUser(f *testing.F) {
	f.Add("app:video", somePasswd, someGroup)
	f.Fuzz(func(t *testing.T, spec, passwd, group string) {
		if a, err := resolveUser(spec, passwd, group); err == nil && (a.Uid == 1<<32-1 || spec == "" && a.Uid != 0) {
			t.Fatalf("%q became %+v", spec, a)
		}
	})
}
