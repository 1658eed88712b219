package mount_test

import (
	"os"
	"strings"
	"testing"

	"wsfs/internal/testenv"
)

func TestDoctorExplainsTheStore(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	wantText(t, s.Run("doctor"), "fuse", "conditional writes")
	for _, c := range []struct {
		name, setting, flag string
		fault               testenv.Fault
		want                string
	}{
		{name: "wrong secret", setting: "AWS_SECRET_ACCESS_KEY=wrong", want: "check the access key"},
		{name: "wrong key", setting: "AWS_ACCESS_KEY_ID=wrong", want: "check the access key"},
		{name: "missing bucket", flag: "--store=s3://missing/store", want: "no such bucket"},
		{name: "wrong scheme", flag: "--endpoint=" + strings.Replace(s.env.Config.Endpoint, "http:", "https:", 1), want: "use the endpoint " + s.env.Config.Endpoint},
		{name: "no conditions", fault: testenv.Fault{IgnoreConditions: true}, want: "does not enforce conditional writes"},
		{name: "state directory", flag: "--state-dir=" + os.DevNull + "/state", want: "choose another with --state-dir"},
	} {
		s.proxy.Set(c.fault)
		for _, args := range [][]string{{"doctor"}, {"mount", workspace, t.TempDir()}} {
			cmd := s.Command(append(args, strings.Fields(c.flag)...)...)
			cmd.Env = append(cmd.Env, strings.Fields(c.setting)...)
			if r := s.Finish(cmd); r.Code != 1 || !strings.Contains(r.String(), c.want) {
				t.Errorf("%s: %s should say %q: %s", c.name, args[0], c.want, r)
			}
		}
	}
}

func TestDoctorExplainsTheDevice(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	out := isolated(t, s.Host, t.TempDir(), `
		wsfs doctor || echo "doctor: $?"
		wsfs mount work mnt 2>&1 || echo "mount: $?"
		mknod -m 600 /dev/fuse c 10 229
		as 65534 'wsfs doctor' || true`)
	wantText(t, out, "doctor: 1", "mount: 1", "wsfs: /dev/fuse is missing", "modprobe fuse", "chmod 666 /dev/fuse")
	if list := s.Run("list"); strings.Contains(list, workspace) {
		t.Errorf("a mount that could not work made a workspace:\n%s", list)
	}
}
