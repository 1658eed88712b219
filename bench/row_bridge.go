package main

import "fmt"

func bridgeRow(s *scope) {
	const snapshots = 10
	s.newBucket()
	sizes := []int{s.manyFiles / 1000, s.manyFiles / 10}
	workspaces := []string{s.generate(sizes[0]), s.generate(sizes[1])}
	d := s.serveSnapd()
	edits := 0
	of := func(name string, files int) contender {
		progress("%s: bringing %d files into a guest", s.result.name, files)
		s.run(d.program, "create", name, "--workspace", name, "--workspace-mode", "bridge")
		s.run("wsfs", "snapshot", name, "first")
		return contender{fmt.Sprint(files, " files"), always, func(s *scope) {
			var total float64
			for i := range snapshots {
				edits++
				file, edit := numbered((2*i+1)*files/(2*snapshots)), fmt.Sprint("edit-", edits)
				must(d.sh(s, name, "echo "+edit+" >"+file))
				total += timed(func() { s.run("wsfs", "snapshot", name, edit) })
				expect("the content of "+file, s.run("wsfs", "cat", name+"@"+edit, file), edit+"\n")
			}
			s.record("time", seconds, total/snapshots)
		}}
	}
	few, many := of(workspaces[0], sizes[0]), of(workspaces[1], sizes[1])
	s.alternate(few, many)
	for _, name := range workspaces {
		s.run(d.program, "rm", name)
	}
	s.result.notef("A run is the mean of %d snapshots, each after a job has rewritten another file. Guests of the default size, on %s %s with the accelerator %s.",
		snapshots, d.health.Driver, d.health.Version, d.health.Accelerator)
	s.result.ratio("time, "+many.name+" against "+few.name, key{many.name, "time"}, key{few.name, "time"}, atMost, 1.5)
}
