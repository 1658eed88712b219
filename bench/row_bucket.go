package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/testenv"
)

// onBucket mounts the same prefix as onRclone.
func onBucket(s *scope, env *testenv.Env) *place { return s.mountWsfs(env.URL("files")) }

func bucketReadRow(s *scope) {
	env, source := s.newBucket(), s.path("large")
	want := writeNoise(source, s.largeBytes)
	s.run("mc", "--quiet", "cp", source, "minio/"+env.Bucket+"/files/large")
	on := func(open opener) func(*scope) {
		return func(s *scope) {
			p := open(s, env)
			s.record("read", bytesPerSecond, float64(s.largeBytes)/timed(func() { s.sh(p.dir, "dd if=large of=/dev/null bs=1M") }))
			s.record("peak resident", inBytes, p.peakResident())
			expect("the file's checksum", s.checksumOf(shell(p.dir, "cat large")...), want)
			p.unmount()
		}
	}
	s.alternate(
		contender{"wsfs", always, on(onBucket)},
		contender{"rclone", peer, on(onRclone("--vfs-cache-mode", "off"))},
		contender{"rclone, caching", slowPeer, on(onRclone())},
	)
	s.result.notef("The object has %s of random bytes. Each run has a new mount. rclone runs without its disk cache, which is its default, and with it.",
		inBytes.format(float64(s.largeBytes)))
	for _, other := range []string{"rclone", "rclone, caching"} {
		s.result.ratio("read speed against "+other, key{"wsfs", "read"}, key{other, "read"}, atLeast, 1)
	}
}

func listedName(i int) string { return fmt.Sprintf("object-%07d", i) }

// populate creates objects by having MinIO unpack an archive, which avoids a request for each. item
// adds the objects for each number below n.
func (s *scope) populate(env *testenv.Env, n int, item func(i int, add func(key string, data []byte))) {
	const batch = 5000
	progress("%s: making %d items in the bucket", s.result.name, n)
	for first := 0; first < n; first += batch {
		var data strings.Builder
		archive := newTarball(&data)
		for i := first; i < min(first+batch, n); i++ {
			item(i, func(key string, data []byte) { check(archive.add(key, data)) })
		}
		check(archive.close())
		must(env.Client.PutObject(s.ctx, env.Bucket, "batch.tar", strings.NewReader(data.String()), int64(data.Len()), minio.PutObjectOptions{
			UserMetadata: map[string]string{"Snowball-Auto-Extract": "true"}, DisableMultipart: true, DisableContentSha256: true,
		}))
	}
}

func bucketListRow(s *scope) {
	env := s.newBucket()
	s.populate(env, s.bucketKeys, func(i int, add func(string, []byte)) { add("files/"+listedName(i), []byte("x")) })
	list := func(s *scope, metric, script, before string) (resident float64) {
		p := onBucket(s, env)
		defer p.unmount()
		var listing string
		s.time(metric, func() { listing = s.sh(p.dir, script) })
		found := slices.Sorted(strings.FieldsSeq(listing))
		expect("the number of files found", len(found), s.bucketKeys)
		for i, line := range found {
			expect("a file found", line, before+listedName(i))
		}
		return p.peakResident()
	}
	s.alternate(contender{"wsfs", slow, func(s *scope) {
		s.record("peak resident", inBytes, max(
			list(s, "names", `find . -type f -printf '%f\n'`, ""),
			list(s, "ls -l", `LC_ALL=C ls -ln | awk 'NR > 1 { print $5 ":" $NF }'`, "1:"),
			list(s, "find with sizes", `find . -type f -printf '%s:%f\n'`, "1:")))
	}})
	s.result.notef("Each lists one directory of %d objects on a new mount. MinIO puts their metadata into the listing; "+
		"on other servers sizes and modes take a request for each file.", s.bucketKeys)
	s.result.ceiling("peak resident memory", key{"wsfs", "peak resident"}, under, residentLimit)
}
