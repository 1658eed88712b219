package snapd_test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// objects returns the names under a prefix of the test's bucket.
func objects(t *testing.T, env *testenv.Env, prefix string) string {
	var keys []string
	for o := range env.Client.ListObjectsIter(t.Context(), env.Bucket, minio.ListObjectsOptions{Prefix: prefix + "/", Recursive: true}) {
		keys = append(keys, must(o.Key, o.Err))
	}
	return strings.Join(keys, " ")
}

func object(t *testing.T, env *testenv.Env, key string) string {
	t.Helper()
	body := must(env.Client.GetObject(t.Context(), env.Bucket, key, minio.GetObjectOptions{}))
	defer body.Close()
	content, err := io.ReadAll(body)
	if err != nil {
		t.Fatalf("get %s: %v", key, err)
	}
	return string(content)
}

func putObject(t *testing.T, env *testenv.Env, key, content string) {
	must(env.Client.PutObject(t.Context(), env.Bucket, key, strings.NewReader(content), int64(len(content)), minio.PutObjectOptions{}))
}

// mcCat and mcPipe are object and putObject by MinIO's own command, which is slow to start.
func mcCat(t *testing.T, env *testenv.Env, key string) string {
	return string(env.MC(t, nil, "cat", "minio/"+env.Bucket+"/"+key))
}

func mcPipe(t *testing.T, env *testenv.Env, key, content string) {
	env.MC(t, []byte(content), "pipe", "minio/"+env.Bucket+"/"+key)
}

// threeWriters keeps a file open in each mount. A shell would duplicate and close
// a descriptor for each line, and so publish it; tee does not.
const threeWriters = `
{ i=0; until [ -e /tmp/stop ]; do i=$((i+1)); echo $i; done; echo $i >/tmp/last; } | tee count a/count a/b/count >/dev/null
cat /tmp/last`

func TestThreeMountsThroughManyPauses(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	daemons := []*daemon{newDaemon(t, env), newDaemon(t, env)}
	d := daemons[0]
	d.create("box", "--workspace", "work", "--mount", env.URL("inner")+":/workspace/a/b", "--mount", env.URL("outer")+":/workspace/a")
	job := d.detach("box", threeWriters)
	for i := range testenv.Scale(2, 20) {
		d.sh("box", `size() { stat -c %s a/b/count 2>/dev/null || :; }; was=$(size); while [ "$(size)" = "$was" ]; do sleep 0.05; done`)
		d.snapd("pause", "box")
		if i%10 == 0 {
			d.nothingRemains()
			equal(t, "published by a pause", objects(t, env, "inner")+objects(t, env, "outer"), "")
		}
		d = daemons[(i+1)%2]
		d.snapd("resume", "box")
	}
	d.sh("box", "touch /tmp/stop")
	var want strings.Builder
	for i := range must(strconv.Atoi(strings.TrimSpace(d.snapd("attach", "box", job)))) {
		fmt.Fprintln(&want, i+1)
	}
	equal(t, "the outer object", mcCat(t, env, "outer/count"), want.String())
	equal(t, "the inner object", mcCat(t, env, "inner/count"), want.String())
	equal(t, "the outer objects", objects(t, env, "outer"), "outer/count")
	archived := filesOf(d.snapd("persist", "box", "-", "--compression", "none"))
	equal(t, "the workspace's file", archived["count"], want.String())
	equal(t, "files in the archive", len(archived), 1)
}

func TestBucketsInAGuest(t *testing.T) {
	t.Parallel()
	env, other := testenv.S3(t), testenv.S3(t).Proxy(t)
	profiles := filepath.Join(t.TempDir(), "credentials")
	keys := env.Config.Keys
	must(0, os.WriteFile(profiles, []byte("[second]\naws_access_key_id = "+keys.AccessKey+"\naws_secret_access_key = "+keys.SecretKey+
		"\n[wrong]\naws_access_key_id = nobody\naws_secret_access_key = nothing-at-all\n"), 0o600))
	shared := newShell(t, env, "AWS_SHARED_CREDENTIALS_FILE="+profiles).serve()
	mcPipe(t, env, "data/note", "from mc\n")
	putObject(t, env, "fixed/note", "fixed\n")
	putObject(t, other.Env, "far/note", "far\n")
	shared.create("box", "--workspace", "work", "--mount", env.URL("data")+":/workspace/in/data", "--mount", env.URL("fixed")+":/mnt/fixed:ro",
		"--mount", other.Env.URL("far")+":/mnt/fixed/far:profile=second,endpoint="+other.Env.Config.Endpoint)
	run := shared.subtest

	run("an object from mc is edited", func(t *testing.T, d *daemon) {
		d.sh("box", "sed -i s/mc/the-guest/ in/data/note; echo more >> in/data/note")
		equal(t, "what mc reads", mcCat(t, env, "data/note"), "from the-guest\nmore\n")
	})

	run("a redirection is one upload, and attributes are stored", func(t *testing.T, d *daemon) {
		other.ResetCounts()
		d.sh("box", "for i in 1 2 3; do /bin/echo $i; done >/mnt/fixed/far/lines")
		equal(t, "uploads", other.Count("PUT", "far/lines"), 1)
		equal(t, "the object", object(t, other.Env, "far/lines"), "1\n2\n3\n")
		d.sh("box", "chmod 750 /mnt/fixed/far/lines")
		info := must(other.Env.Client.StatObject(t.Context(), other.Env.Bucket, "far/lines", minio.StatObjectOptions{}))
		equal(t, "its mode", info.UserMetadata["Mode"], "0100750")
	})

	run("an open file shows what another writer adds", func(t *testing.T, d *daemon) {
		job := d.detach("box", "cd /mnt/fixed/far; { cat; : >/tmp/read; until [ $(stat -c %s lines) = 8 ]; do cat lines >/dev/null; done; cat; } <lines")
		d.await("box", "[ -e /tmp/read ]")
		putObject(t, other.Env, "far/lines", "1\n2\n3\n4\n")
		equal(t, "what it read", d.snapd("attach", "box", job), "1\n2\n3\n4\n")
	})

	run("read-only, and another endpoint beneath it", func(t *testing.T, d *daemon) {
		before := other.Count("", "far/note")
		equal(t, "both notes", d.sh("box", "cat /mnt/fixed/note /mnt/fixed/far/note"), "fixed\nfar\n")
		equal(t, "went to the other endpoint", other.Count("", "far/note") > before, true)
		// The guest's root can lift its kernel's refusal, but not the host's.
		contains(t, d.fails(1, "exec", "box", "--", "sh", "-c", "mount -o remount,rw /mnt/fixed; touch /mnt/fixed/new"), "Read-only")
		equal(t, "objects", objects(t, env, "fixed"), "fixed/note")
	})

	// This job's directory is in the mount, whose own directory then goes away.
	waiter := shared.detach("box", "cd in/data; until [ -e /tmp/go ]; do sleep 0.1; done; pwd -P; cat note")
	run("hydrate keeps the mount, and writes nothing into it", func(t *testing.T, d *daemon) {
		d.run(tarOf(map[string]string{"plain": "1"}), "snapd", "hydrate", "box", "-")
		d.sh("box", "echo first > in/data/after")
		d.run(tarOf(map[string]string{"in/data/note": "from the archive"}), "snapd", "hydrate", "box", "-")
		equal(t, "objects", objects(t, env, "data"), "data/after data/note")
		equal(t, "the note", d.sh("box", "cat in/data/note"), "from the-guest\nmore\n")
	})

	run("changes made during a pause are seen", func(t *testing.T, d *daemon) {
		d.snapd("pause", "box")
		putObject(t, env, "data/note", "while paused\n")
		d.run(tarOf(map[string]string{"in": "a file in the way"}), "wsfs", "hydrate", "work", "-")
		contains(t, d.fails(1, "resume", "box"), "stays paused", "/workspace/in/data", "needs a directory")
		d.run(tarOf(map[string]string{"plain": "2"}), "wsfs", "hydrate", "work", "-")
		d.snapd("resume", "box")
		equal(t, "the workspace's file", d.sh("box", "cat plain; touch /tmp/go"), "2")
		equal(t, "what the waiting job saw", d.snapd("attach", "box", waiter), "/workspace/in/data\nwhile paused\n")
	})

	run("a fork shares a writable mount only when told to", func(t *testing.T, d *daemon) {
		contains(t, d.fails(2, "fork", "box", "copy"), "--share-mounts")
		d.snapd("fork", "box", "copy", "--share-mounts")
		d.sh("copy", "echo shared > in/data/by-copy")
		equal(t, "the copy's object", object(t, env, "data/by-copy"), "shared\n")
		d.snapd("rm", "copy")
	})

	run("an upload that would overwrite a change is reported", func(t *testing.T, d *daemon) {
		d.detach("box", "{ echo ours; until [ -e /tmp/close ]; do sleep 0.1; done; } | tee in/data/contested")
		d.await("box", "[ -s in/data/contested ]")
		putObject(t, env, "data/contested", "theirs")
		d.sh("box", "touch /tmp/close")
		testenv.Eventually(t, "it is reported", func() bool { return strings.Contains(d.snapd("status", "box"), "contested") })
		contains(t, d.snapd("status", "box"), "problem", "/mnt/fixed, read-only")
		equal(t, "the object", object(t, env, "data/contested"), "theirs")
	})

	run("a bucket as the workspace", func(t *testing.T, d *daemon) {
		d.snapd("rm", "box")
		d.create("direct", "--workspace", env.URL("data"))
		d.sh("direct", "cp note copied")
		d.snapd("pause", "direct")
		d.snapd("resume", "direct")
		equal(t, "in the guest", d.sh("direct", "cat copied"), "while paused\n")
		equal(t, "in the bucket", object(t, env, "data/copied"), "while paused\n")
		contains(t, d.fails(2, "persist", "direct", "-"), "bucket mount", "wsfs import")
		d.snapd("rm", "direct")
	})

	run("a mount beneath a read-only snapshot", func(t *testing.T, d *daemon) {
		d.wsfs("snapshot", "work", "v1")
		equal(t, "output", d.snapd("run", "--memory", "256", "--workspace", "work@v1", "--read-only",
			"--mount", env.URL("fixed")+":/workspace/new/dir:ro", "--", "cat", "plain", "new/dir/note"), "2fixed\n")
	})

	run("bad mounts are refused", func(t *testing.T, d *daemon) {
		data := env.URL("data")
		for mount, want := range map[string]string{
			env.Config.URL + "/ns:/mnt:ro":                         "the store",
			"s3://" + env.Bucket + ":/mnt:ro":                      "the store",
			"s3://no-such-bucket/x:/mnt":                           "no-such-bucket",
			data + ":/proc/x":                                      "/proc",
			data + ":/mnt/..":                                      "choose another",
			data + ":/mnt:profile=wrong":                           "/mnt",
			data + ":/mnt:endpoint=" + other.Env.Config.Endpoint:   "needs a profile",
			data + ":/mnt:profile=second,endpoint=http://a:b@host": "without keys",
		} {
			o := d.try(nil, "snapd", "create", "bad", "--mount", mount)
			equal(t, mount+" is refused", o.status != 0, true)
			contains(t, o.stderr, want)
		}
		contains(t, d.fails(2, "create", "bad", "--workspace", "w", "--mount", data+":/workspace"), "two things")
		for _, mount := range []string{"/host/dir:/mnt", data, data + ":mnt", data + ":/mnt:rx"} {
			contains(t, d.fails(2, "create", "bad", "--mount", mount), "--mount")
		}
		equal(t, "left behind", d.state("bad"), client.State(""))
	})
}
