package snapd_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
)

func TestStoreFlagsWinOverTheirVariables(t *testing.T) {
	unused, stateDir, env := t.TempDir(), t.TempDir(), testenv.MinIO(t)
	elsewhere := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Error("a request went to the address in a variable:", r.URL)
		http.Error(w, "", http.StatusForbidden)
	}))
	defer elsewhere.Close()
	s := newShell(t, env, "WSFS_STORE="+unused, "WSFS_STATE_DIR="+unused, "WSFS_NAMESPACE=unused",
		"AWS_ENDPOINT_URL="+elsewhere.URL, "AWS_ENDPOINT_URL_S3=")
	flags := []string{"--store", env.Config.URL, "--state-dir", stateDir, "--namespace", "lab", "--endpoint", env.Config.Endpoint}

	s.run(tarOf(map[string]string{"f": "from wsfs"}), "wsfs", append([]string{"hydrate", "one", "-"}, flags...)...)
	d := s.serve(flags...)
	d.vars = append(d.vars, "SNAPD_URL="+elsewhere.URL)
	equal(t, "what the daemon reads", filesOf(d.snapd("persist", "--url", d.url, "--workspace", "one", "-", "--compression", "none"))["f"], "from wsfs")
	equal(t, "heads in the namespace", len(must(env.Open(t).List(t.Context(), "ns/lab/heads/one"))), 1)
	equal(t, "the state directory's namespaces", len(must(filepath.Glob(stateDir+"/workspaces/*/lab"))), 1)
	equal(t, "files where the variables point", len(must(os.ReadDir(unused))), 0)
}

func TestAWSProfileAndRegion(t *testing.T) {
	env, credentials := testenv.S3(t), filepath.Join(t.TempDir(), "credentials")
	must(0, os.WriteFile(credentials, fmt.Appendf(nil, "[lab]\naws_access_key_id = %s\naws_secret_access_key = %s\n",
		env.Config.Keys.AccessKey, env.Config.Keys.SecretKey), 0o600))
	s := newShell(t, env, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_SHARED_CREDENTIALS_FILE="+credentials, "AWS_ENDPOINT_URL_S3=")
	contains(t, s.try(nil, "wsfs", "list").stderr, "no S3 keys", "AWS_PROFILE")
	s.vars = append(s.vars, "AWS_PROFILE=lab")
	equal(t, "workspaces", s.wsfs("list", "--json"), "[]\n")

	// MinIO takes any region, so only the signature shows it.
	signatures := make(chan string, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case signatures <- r.Header.Get("Authorization"):
		default:
		}
		w.WriteHeader(http.StatusForbidden)
	}))
	defer server.Close()
	s.vars = append(s.vars, "AWS_REGION=eu-north-1")
	contains(t, s.try(nil, "wsfs", "list", "--endpoint", server.URL).stderr, "denied")
	contains(t, <-signatures, "/eu-north-1/s3/")
}

// No test listens on the default port or calls it, since a real daemon may be there.
func TestTheDaemonAndItsClientShareADefaultAddress(t *testing.T) {
	s := newShell(t, testenv.Dir(t))
	equal(t, "the client's", client.DefaultURL, "http://127.0.0.1:5555")
	contains(t, s.snapd("serve", "--help"), `(default "127.0.0.1:5555")`)
}

func TestAFlagForTheGuestGetsAHint(t *testing.T) {
	s := newShell(t, testenv.Dir(t))
	contains(t, s.fails(2, "exec", "box", "ls", "-l"), "-l", "put -- before")
}

func TestSetupAndTheShapeOfAMachine(t *testing.T) {
	t.Parallel()
	testenv.RequireVM(t)
	installed := must(boot.LoadKernel(must(boot.DefaultDir())))
	guestDir := t.TempDir()
	s := newShell(t, testenv.Dir(t), "SNAPD_GUEST_DIR="+guestDir)
	contains(t, s.fails(2, "setup", "--modules", guestDir), "--kernel")
	contains(t, s.fails(1, "setup", "--kernel", os.DevNull), "neither")
	first := s.snapd("setup", "--kernel", installed.Path(), "--modules", filepath.Dir(installed.Path()))
	contains(t, first, installed.Release, guestDir)
	equal(t, "a second setup", s.try(nil, "snapd", "setup"), outcome{stdout: first})

	if !testenv.IsLong() {
		return // TestSettingsChangeInPlace also boots a machine of another shape
	}
	// A new guest directory has not tried KVM, which takes 10 s where it hangs.
	d := s.serve("--driver", "qemu", "--accel", "tcg")
	figures := strings.Fields(d.snapd("run", "--cold", "--cpus", "2", "--memory", "320", "--disk", "128M", "-c", "--",
		`nproc; awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo; df -m / | awk 'END { print $2 }'`))
	equal(t, "CPUs", figures[0], "2")
	if memory, disk := must(strconv.Atoi(figures[1])), must(strconv.Atoi(figures[2])); memory <= 256 || memory > 320 || disk <= 96 || disk > 128 {
		t.Errorf("the guest has %d MiB of memory and %d MiB of disk, want a little under 320 and 128", memory, disk)
	}
}
