package mount_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// workspaceTrip takes files through a mount, a snapshot and an archive to another host.
func workspaceTrip(t *testing.T, env *testenv.Env, archive string) {
	h, other, data := hosts.New(t, env), hosts.New(t, env), noise(1, 9<<20)
	m := h.Mount("first", "--lease", "3s")
	writeFile(t, m.Path("large"), data)
	h.Shell(m.Dir, `for i in 1 2 3; do echo $i >>log; sync log; done`)
	h.Run("snapshot", "first", "saved")
	m.Unmount()
	other.Run("persist", "first@saved", archive)
	other.Run("hydrate", "second", archive)
	other.Run("rm", "first")
	for _, command := range []string{"gc", "du", "fsck"} {
		other.Run(command)
	}
	if h.Run("cat", "second", "large") != string(data) || h.Run("cat", "second", "log") != "1\n2\n3\n" {
		t.Error("the files came back with other bytes")
	}
}

// bucketTrip uploads in parts, appends, renames and deletes beneath the prefix "data".
func bucketTrip(t *testing.T, env *testenv.Env) {
	h, data := hosts.New(t, env), noise(2, 17<<20)
	m := h.Mount(env.URL("data"))
	writeFile(t, m.Path("large"), data)
	h.Shell(m.Dir, `echo more >>large; mv large moved; mkdir dir; echo 1 >dir/f; echo 2 >dir/f; echo 3 >gone; rm gone`)
	m.Unmount()
	m = h.Mount(env.URL("data"), "--read-only")
	wantFile(t, m.Path("moved"), append(data, "more\n"...))
	if got := h.Shell(m.Dir, `ls; cat dir/f`); got != "dir\nmoved\n2\n" {
		t.Errorf("the mount has %q", got)
	}
}

func TestRoundTripUnderTheRulesOfOtherServers(t *testing.T) {
	t.Parallel()
	var wg sync.WaitGroup // they mostly wait
	for name, rules := range map[string]testenv.Rules{"aws": testenv.AWS, "r2": testenv.R2, "ceph": testenv.Ceph} {
		wg.Go(func() {
			t.Run(name, func(t *testing.T) {
				testenv.RequireMount(t)
				env := testenv.S3(t).Strict(t, rules).Env
				if name != "r2" || testenv.IsLong() { // each write of a head or a probe takes a second there
					workspaceTrip(t, env, env.URL("first.tar"))
				}
				bucketTrip(t, env)
				if name == "ceph" {
					wantText(t, hosts.New(t, env).Run("doctor"), "server lacks", "If-Match with quotes")
				}
			})
		})
	}
	wg.Wait()
}

func TestThePoliciesInTheManualSuffice(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	root, err := testenv.Root()
	must(t, err)
	page, err := os.ReadFile(filepath.Join(root, "docs", "stores.md"))
	must(t, err)
	policies := regexp.MustCompile("(?s)```json(.*?)```").FindAllStringSubmatch(strings.ReplaceAll(string(page), "my-bucket", env.Bucket), -1)
	if len(policies) != 2 {
		t.Fatalf("the page has %d policies", len(policies))
	}
	store, objects := env.Under(t, []byte(policies[0][1])), env.Under(t, []byte(policies[1][1]))
	must(t, env.Client.EnableVersioning(t.Context(), env.Bucket))

	workspaceTrip(t, store, filepath.Join(t.TempDir(), "first.tar"))
	_, err = minio.Core{Client: env.Client}.NewMultipartUpload(t.Context(), env.Bucket, "store/unfinished", minio.PutObjectOptions{})
	must(t, err)
	h := hosts.New(t, store)
	for _, args := range [][]string{{"doctor"}, {"du"}, {"gc", "--purge-versions"}} {
		if r := h.Try(args...); r.Code != 0 || regexp.MustCompile("denied|s3:[A-Z]").MatchString(r.String()) {
			t.Errorf("%q: %s", args, r)
		}
	}
	wantText(t, h.Try("persist", "second", env.URL("data/a.tar")).Stderr, "denied")

	bucketTrip(t, objects)
	_, err = env.Client.PutObject(t.Context(), env.Bucket, "data/tagged", strings.NewReader("1"), 1, minio.PutObjectOptions{UserTags: map[string]string{"a": "b"}})
	must(t, err)
	h = hosts.New(t, objects)
	h.Shell(h.Mount(env.URL("data")).Dir, `echo 2 >tagged; mv tagged renamed`)
	wantText(t, h.Try("list").Stderr, "denied")
}

func TestAPublicBucketInAnotherRegion(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	env.MC(t, []byte("for all"), "pipe", "minio/"+env.Bucket+"/public/f")
	strict := env.Strict(t, testenv.AWS)
	h := hosts.New(t, strict.Env)
	wantFile(t, h.Mount(env.URL("public"), "--region", testenv.AWS.Region).Path("f"), []byte("for all"))
	if n := strict.Refused("PermanentRedirect"); n > 0 {
		t.Errorf("%d requests were for another region", n)
	}

	h.Vars = append(h.Vars, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=")
	wantText(t, h.Try("mount", env.URL("public"), t.TempDir(), "--anonymous").Stderr, "mount it with keys")
	env.MC(t, nil, "anonymous", "set", "download", "minio/"+env.Bucket)
	wantFile(t, h.Mount(env.URL("public"), "--anonymous", "--read-only").Path("f"), []byte("for all"))
	wantText(t, h.Try("mount", "work", t.TempDir(), "--anonymous").Stderr, "only for a bucket")
}

func TestABackgroundMountAndItsSuccessorRenewTheirLogin(t *testing.T) {
	s := &site{t: t, env: testenv.S3(t)}
	s.Host = s.elsewhere()
	first := s.env.Allowing(t, "s3:*").Config.Keys
	logins := testenv.NewLogins(t, first)
	logins.Give(first, time.Second)
	t.Chdir(logins.Home)
	s.Vars = append(append(s.Vars, logins.Vars()...), "AWS_WEB_IDENTITY_TOKEN_FILE=token", "AWS_ROLE_ARN=arn:aws:iam::123456789012:role/r")
	m := s.Mount(workspace)
	write := func(text string) {
		writeFile(t, m.Path("file"), []byte(text))
		must(t, fsync(m.Path("file")))
		s.wantStored("file", []byte(text))
	}
	logins.Give(s.env.Config.Keys, time.Second)
	s.env.MC(t, nil, "admin", "user", "svcacct", "rm", "minio", first.AccessKey)
	write("with new keys")
	s.killServer(m)
	write("by a new server")
}

func TestAHelperGetsNeitherTheArchiveNorTheLog(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	h, logins, keys := hosts.New(t, env), testenv.NewLogins(t, objstore.Keys{}), env.Config.Keys
	h.Vars = append(h.Vars, logins.Vars()...)
	writeFile(t, filepath.Join(logins.Home, "keys"), fmt.Appendf(nil, `{"Version": 1, "AccessKeyId": %q, "SecretAccessKey": %q}`, keys.AccessKey, keys.SecretKey))
	writeFile(t, filepath.Join(logins.Home, "config"), []byte("[default]\ncredential_process = cat >/dev/null; tee /dev/stderr <$HOME/keys\n"))
	got := h.Shell(logins.Home, `tar c token | wsfs hydrate work - 2>&1; wsfs cat work token 2>&1`)
	if !strings.HasSuffix(got, testenv.LoginToken) || strings.Contains(got, keys.SecretKey) {
		t.Errorf("got %q", got)
	}
}
