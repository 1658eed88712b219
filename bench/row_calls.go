package main

import (
	"fmt"
	"strings"

	"wsfs/client"
)

const (
	copiedFiles = 1000
	smallCalls  = 50
)

func callsRow(s *scope) {
	t, local := s.goSource("tree", min(copiedFiles, s.subsetFiles)), s.mkdir("local")
	s.untar(t, local)
	s.newBucket()
	d := s.serveSnapd()
	s.run(d.program, "create", "box", "--workspace", workspace)
	s.run("wsfs", "snapshot", workspace, "empty")
	copyIn := func() { s.run(d.program, "cp", local+"/src", "box:") }
	copyIn() // lets the emulator translate the agent's code

	// Each run starts from an empty tree, so that it has to upload all the files.
	empty := func(s *scope) { s.run("wsfs", "restore", workspace+"@empty") }
	expectTree := func(s *scope) {
		t.files.expect(s.manifestOfTar(d.program, "persist", "box", "-", "--compression", "none"))
	}
	s.alternate(
		contender{"hydrate", always, func(s *scope) {
			empty(s)
			s.time("in", func() { s.run(d.program, "hydrate", "box", t.archive) })
			expectTree(s)
		}},
		contender{"cp", always, func(s *scope) {
			empty(s)
			s.time("in", copyIn)
			s.time("in again", copyIn)
			expectTree(s)
			back := s.mkdir("back")
			s.time("out", func() { s.run(d.program, "cp", "box:src", back) })
			t.files.expect(manifestOfDir(back))
		}},
		contender{"one call", always, func(s *scope) { timeSmallCalls(s, d.api.Files("box", "")) }},
	)
	s.run(d.program, "rm", "box")
	s.result.notef("A single call goes from the Go client to a file of 100 bytes in the workspace. Its time is the mean of %d.", smallCalls)
	s.result.ratio("cp into a workspace against a hydrate", key{"cp", "in"}, key{"hydrate", "in"}, atMost, 3)
}

func timeSmallCalls(s *scope, files client.Files) {
	text := strings.Repeat("x", 100)
	for _, c := range []struct {
		name string
		call func(name string)
	}{
		{"write", func(name string) { must(files.Write(s.ctx, name, strings.NewReader(text), client.WriteFileOptions{})) }},
		{"stat", func(name string) { expect("the size", must(files.Stat(s.ctx, name, client.StatOptions{})).Size, 100) }},
		{"read", func(name string) {
			var got strings.Builder
			check(files.Read(s.ctx, name, &got, client.FileRange{}))
			expect("the content", got.String(), text)
		}},
		{"remove", func(name string) { check(files.Remove(s.ctx, name)) }},
	} {
		c.call("first") // is not timed, for the emulator's sake
		took := timed(func() {
			for i := range smallCalls {
				c.call(fmt.Sprint("small-", i))
			}
		})
		s.record(c.name, seconds, took/smallCalls)
	}
}
