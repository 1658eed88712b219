package snapd_test

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/sse"

	"wsfs/internal/testenv"
)

// noise returns bytes that no compression alters.
func noise(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

// allEncrypted returns the keys in a bucket, each of which must report that encryption.
func allEncrypted(t *testing.T, env *testenv.Env, want string) (keys string) {
	t.Helper()
	for object := range env.Client.ListObjectsIter(t.Context(), env.Bucket, minio.ListObjectsOptions{Recursive: true}) {
		info := must(env.Client.StatObject(t.Context(), env.Bucket, object.Key, minio.StatObjectOptions{}))
		equal(t, object.Key, info.Metadata.Get("X-Amz-Server-Side-Encryption"), want)
		keys += object.Key + "\n"
	}
	return keys
}

func TestServerSideEncryption(t *testing.T) {
	t.Parallel()
	file := noise(64 << 10)
	writeOnMount := func(s *shell, source string) {
		dir := filepath.Join(s.t.TempDir(), "mount")
		s.wsfs("mount", source, dir)
		s.t.Cleanup(func() { s.try(nil, "wsfs", "unmount", "--force", dir) })
		must(0, os.WriteFile(filepath.Join(dir, "file"), file, 0o644))
		s.wsfs("unmount", dir)
	}

	t.Run("without it", func(t *testing.T) {
		env := testenv.KMS(t)
		writeOnMount(newShell(t, env), "work")
		equal(t, "the file is on the server's disk", testenv.OnDisk(t, env, file[1000:1064]), true)
	})

	t.Run("by the bucket's default", func(t *testing.T) {
		env := testenv.KMS(t)
		must(0, env.Client.SetBucketEncryption(t.Context(), env.Bucket, sse.NewConfigurationSSES3()))
		s := newShell(t, env)
		writeOnMount(s, "work")
		contains(t, allEncrypted(t, env, "AES256"), "/heads/work", "/packs/")
		equal(t, "the file is on the server's disk", testenv.OnDisk(t, env, file[1000:1064]), false)
		equal(t, "the file", newShell(t, env).wsfs("cat", "work", "file"), string(file))
	})

	t.Run("refused", func(t *testing.T) {
		s := newShell(t, testenv.S3(t))
		s.wsfs("list") // so that the store exists
		for _, args := range [][]string{{"doctor"}, {"mount", "work", t.TempDir()}} {
			o := s.try(nil, "wsfs", append(args, "--sse", "s3")...)
			equal(t, "the status", o.status, 1)
			contains(t, o.stdout+o.stderr, "server-side encryption does not work", "--sse")
		}
		equal(t, "the status after a typing error", s.try(nil, "wsfs", "list", "--sse", "ksm").status, 2)
	})

	t.Run("by our setting", func(t *testing.T) {
		env := testenv.KMS(t)
		env.Config.SSE = "kms:" + testenv.KMSKey
		s := newShell(t, env)
		contains(t, s.wsfs("doctor"), "which the server confirms")
		writeOnMount(s, "work")
		writeOnMount(s, env.URL("mounted"))
		s.run(tarOf(map[string]string{"parts": string(noise(9 << 20))}), "wsfs", "hydrate", "work", "-", "--merge")
		s.wsfs("persist", "work", env.URL("work.tar.zst"))
		s.wsfs("export", "work", env.URL("export"))
		s.run(tarOf(map[string]string{"parts": "small"}), "wsfs", "hydrate", "work", "-", "--merge")
		s.wsfs("export", "work", env.URL("export")) // by the ETags that the first one noted
		equal(t, "the export", object(t, env, "export/parts"), "small")

		d, secret, memory := s.serve(), rand.Text(), noise(64<<10)
		d.create("box", "--workspace", "work", "--env", "TOKEN="+secret, "--mount", env.URL("out")+":/mnt/out")
		d.run(memory, "snapd", "exec", "box", "-i", "--", "sh", "-ec",
			"mkdir /ram; mount -t tmpfs ram /ram; cat >/ram/held; cd /mnt/out; echo 1 >first; echo 2 >>first; mv first second")
		d.snapd("pause", "box")
		contains(t, allEncrypted(t, env, "aws:kms"), "wsfs.json", "/heads/work", "/packs/", "/sandboxes/box", "work.tar.zst", "export/file", "mounted/file", "out/second")
		for what, text := range map[string][]byte{"the file": file[1000:1064], "the guest's memory": memory[1000:1064], "the secret": []byte(secret)} {
			equal(t, what+" is on the server's disk", testenv.OnDisk(t, env, text), false)
		}
		d.snapd("resume", "box")
		equal(t, "after the resume", d.sh("box", "echo $TOKEN; cat /mnt/out/second /ram/held file"),
			strings.Join([]string{secret, "1", "2", string(memory) + string(file)}, "\n"))
	})
}
