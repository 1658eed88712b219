package main

import (
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
)

// randomRow syncs between its rounds of writes, so that a fast machine cannot fit them all into one commit.
func randomRow(s *scope) {
	const rounds = 2
	size := s.largeBytes / 2
	writes := int(size / 32 / smallWrite) // in each round
	s.alternate(contender{"wsfs", slow, func(s *scope) {
		p := onWsfs(s, s.newBucket())
		writeNoise(filepath.Join(p.dir, "large"), size)
		file := must(os.OpenFile(filepath.Join(p.dir, "large"), os.O_WRONLY, 0))
		defer file.Close()
		places, source, page := rand.New(rand.NewPCG(1, 1)), noise(1, size), make([]byte, smallWrite)
		var took float64
		uploaded := s.uploadedBy(p, func() {
			took = timed(func() {
				for range rounds {
					for range writes {
						must(io.ReadFull(source, page))
						must(file.WriteAt(page, places.Int64N(size/smallWrite)*smallWrite))
					}
					check(file.Sync())
				}
			})
		})
		s.record("written", inBytes, float64(rounds*writes*smallWrite))
		s.record("uploaded", inBytes, uploaded)
		s.record("writes a second", count, float64(rounds*writes)/took)

		want := s.checksumOf(shell(p.dir, "cat large")...) // from the kernel's cache of the writes
		s.emptyCache()
		expect("the file's checksum", s.checksumOf("wsfs", "cat", workspace, "large"), want)
	}})
	s.result.notef("A file of %s takes %d rounds of %d writes and an fsync. No data compresses.", inBytes.format(float64(size)), rounds, writes)
	s.result.ratio("bytes uploaded against bytes written", key{"wsfs", "uploaded"}, key{"wsfs", "written"}, atMost, 2)
}
