package main

import (
	"strings"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// pauseRow also times the first job after each start, since reporting a VM as ready early gains
// nothing if it answers late.
func pauseRow(s *scope) {
	s.alternate(contender{"snapd", always, func(s *scope) {
		env := s.newBucket()
		snapd := s.serveSnapd().program
		untilUsable := func(metric string, args ...string) {
			s.settle()
			s.time(metric, func() { s.run(append([]string{snapd}, args...)...) })
			s.time(metric+", first exec", func() {
				expect("the guest's name", strings.TrimSpace(s.run(snapd, "exec", args[1], "--", "hostname")), args[1])
			})
		}
		pause := func(which, name string) {
			before := s.storedBytes(env)
			s.settle()
			s.time(which+" pause", func() { s.run(snapd, "pause", name) })
			s.record(which+" pause uploads", inBytes, s.storedBytes(env)-before)
		}
		untilUsable("cold boot", "create", "cold", "--cold")
		s.run(snapd, "exec", "cold", "--", "sh", "-c", "echo kept >/dev/shm/note")
		pause("first", "cold")
		untilUsable("resume", "resume", "cold")
		expect("the note", s.run(snapd, "exec", "cold", "--", "cat", "/dev/shm/note"), "kept\n")
		pause("second", "cold")

		untilUsable("boot that keeps a template", "create", "first")
		s.run(snapd, "rm", "first")
		untilUsable("create from the template", "create", "second")
		pause("from a template, first", "second")
	}})
	s.result.notef("A guest of 512 MiB.")
	of := func(metric string) key { return key{"snapd", metric} }
	s.result.ratio("upload of a second pause against the first", of("second pause uploads"), of("first pause uploads"), atMost, 0.2)
	s.result.ratio("resume against a cold boot", of("resume"), of("cold boot"), atMost, 0.2)
	s.result.ratio("create from a template against a cold boot", of("create from the template"), of("cold boot"), atMost, 0.2)
}

func (s *scope) storedBytes(env *testenv.Env) (total float64) {
	for _, info := range must(must(objstore.Open(s.ctx, env.Config)).List(s.ctx, "ns/")) {
		total += float64(info.Size)
	}
	return total
}
