package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func largeRow(s *scope) {
	source := s.path("large")
	want := writeNoise(source, s.largeBytes)
	speed := func(s *scope, metric string, f func()) {
		s.settle()
		s.record(metric, bytesPerSecond, float64(s.largeBytes)/timed(f))
	}
	on := func(open opener) func(*scope) {
		return func(s *scope) {
			env := s.newBucket()
			p := open(s, env)
			speed(s, "write", func() {
				s.sh(p.dir, `dd if="$1" of=large bs=1M conv=fsync`, source)
				p.sync()
			})
			p.unmount()
			check(os.RemoveAll(p.cache))
			p = open(s, env)
			speed(s, "read", func() { s.sh(p.dir, "dd if=large of=/dev/null bs=1M") })
			expect("the file's checksum", s.checksumOf(shell(p.dir, "cat large")...), want)
		}
	}
	s.alternate(
		contender{"mc", always, func(s *scope) {
			object := "minio/" + s.newBucket().Bucket + "/large"
			speed(s, "write", func() { s.run("mc", "--quiet", "cp", source, object) })
			speed(s, "read", func() { s.pipe(nil, nil, "mc", "--quiet", "cat", object) })
			expect("the object's checksum", s.checksumOf("mc", "--quiet", "cat", object), want)
		}},
		contender{"wsfs", always, on(onWsfs)},
		contender{"rclone", slowPeer, on(onEagerRclone)},
		contender{"s3fs", slowPeer, on(onS3fs)},
	)
	s.result.notef("The file has %s of random bytes.", inBytes.format(float64(s.largeBytes)))
	against := func(metric, other string, b bound, goal float64) {
		s.result.ratio(metric+" speed against "+other, key{"wsfs", metric}, key{other, metric}, b, goal)
	}
	against("write", "mc", atLeast, 0.7)
	against("read", "mc", atLeast, 0.7)
	for _, other := range []string{"rclone", "s3fs"} {
		against("write", other, over, 1)
		against("read", other, over, 1)
	}
}

// onEagerRclone uploads the file "large" at once, where rclone would by default sit idle for 5 s.
// It then uploads after close has returned, and not from its queue, so sync must ask the bucket.
func onEagerRclone(s *scope, env *testenv.Env) *place {
	p := onRclone("--vfs-write-back", "0s")(s, env)
	p.sync = func() {
		p.await("done uploading", commandLimit, func() bool {
			object, err := env.Client.StatObject(s.ctx, env.Bucket, "files/large", minio.StatObjectOptions{})
			return err == nil && object.Size == s.largeBytes
		})
	}
	return p
}

const smallWrite = 4 << 10

func fsyncRow(s *scope) {
	size := int64(s.fsyncs) * smallWrite
	rates := func(s *scope, writers int, took float64) {
		s.record("each", seconds, took/float64(s.fsyncs))
		s.record("per second", count, float64(writers*s.fsyncs)/took)
	}
	// The PUTs use the client that wsfs uses, so that only the filesystem differs. Like those of a head,
	// each replaces the last on the condition that nobody else has.
	put := func(s *scope) {
		objects := must(objstore.Open(s.ctx, s.newBucket().Config))
		data := must(io.ReadAll(noise(0, size)))
		etag := must(objects.Put(s.ctx, "small", []byte("first"), objstore.Condition{Absent: true}))
		rates(s, 1, timed(func() {
			for i := range s.fsyncs {
				etag = must(objects.Put(s.ctx, "small", data[i*smallWrite:][:smallWrite], objstore.Condition{ETag: etag}))
			}
		}))
		got, _, err := objects.Get(s.ctx, "small", objstore.Range{})
		expect("the object", string(must(got, err)), string(data[size-smallWrite:]))
	}
	write := func(writers int) func(*scope) {
		return func(s *scope) {
			p := onWsfs(s, s.newBucket())
			files, data := make([]*os.File, writers), make([][]byte, writers)
			for i := range writers {
				files[i] = must(os.Create(filepath.Join(p.dir, fmt.Sprint(i))))
				defer files[i].Close()
				data[i] = must(io.ReadAll(noise(byte(i), size)))
			}
			p.sync()
			rates(s, writers, timed(func() {
				var group errgroup.Group
				for i := range writers {
					group.Go(func() error { return appendDurably(files[i], data[i]) })
				}
				check(group.Wait())
			}))
			// The writer is still mounted, so if the store has the bytes, fsync put them there.
			reader := s.mountWsfs(workspace, "--read-only")
			got, want := manifest{}, manifest{}
			for i := range writers {
				name := fmt.Sprint(i)
				got.add(name, must(os.ReadFile(filepath.Join(reader.dir, name))))
				want.add(name, data[i])
			}
			want.expect(got)
		}
	}
	s.alternate(
		contender{"4 KiB PUT", always, put},
		contender{"1 writer", always, write(1)},
		contender{"16 writers", always, write(16)},
	)
	s.result.notef("Each writer appends %d times to a file of its own.", s.fsyncs)
	s.result.ratio("time against one conditional PUT", key{"1 writer", "each"}, key{"4 KiB PUT", "each"}, atMost, 1.2)
	s.result.ratio("rate of 16 writers against one", key{"16 writers", "per second"}, key{"1 writer", "per second"}, atLeast, 8)
}

func appendDurably(file *os.File, data []byte) error {
	for ; len(data) > 0; data = data[smallWrite:] {
		if _, err := file.Write(data[:smallWrite]); err != nil {
			return err
		}
		if err := file.Sync(); err != nil {
			return err
		}
	}
	return nil
}

const (
	residentLimit = 300 << 20
	slowStoreRate = 64 << 20 // bytes a second
)

func boundedRow(s *scope) {
	s.alternate(contender{"wsfs", slow, func(s *scope) {
		env := s.newBucket()
		s.viaProxy(env, testenv.Fault{Latency: addedLatency, BytesPerSecond: slowStoreRate})
		p := s.mountWsfs(workspace, "--cache-size", fmt.Sprint(s.floodCache))
		var want checksum
		peak := p.peakDiskUse(p.cache, func() {
			s.time("time", func() { want = writeNoise(filepath.Join(p.dir, "flood"), s.floodBytes) })
		})
		s.record("peak disk", inBytes, float64(peak))
		s.record("peak resident", inBytes, p.peakResident())
		p.unmount()

		s.use(env)
		s.emptyCache()
		expect("the file's checksum", s.checksumOf("wsfs", "cat", workspace, "flood"), want)
	}})
	s.result.notef("%s go through a cache of %s to a store that takes %s, with 20 ms added.",
		inBytes.format(float64(s.floodBytes)), inBytes.format(float64(s.floodCache)), bytesPerSecond.format(slowStoreRate))
	s.result.ceiling("peak disk use of the state directory", key{"wsfs", "peak disk"}, atMost, float64(s.floodCache))
	s.result.ceiling("peak resident memory", key{"wsfs", "peak resident"}, under, residentLimit)
}
