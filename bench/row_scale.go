package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// numbered names the files of a generated workspace, a hundred per directory. The names sort in
// numeric order, and each file contains its own name.
func numbered(i int) string { return fmt.Sprintf("d%03d/d%02d/file%02d", i/10000, i/100%100, i%100) }

// generate hydrates a workspace with the given number of files, and returns its name.
func (s *scope) generate(files int) string {
	progress("%s: making a workspace of %d files", s.result.name, files)
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		archive := newTarball(w)
		for i := range files {
			if err := archive.add(numbered(i), []byte(numbered(i))); err != nil {
				w.CloseWithError(err)
				return
			}
		}
		w.CloseWithError(archive.close())
	}()
	name := fmt.Sprint("files-", files)
	s.emptyCache()
	s.pipe(r, nil, "wsfs", "hydrate", name, "-")
	return name
}

func mountRow(s *scope) {
	const mounts = 5
	s.newBucket()
	host := s.emptyCache()
	s.run("wsfs", "list") // sets the new store up, and so probes it
	knownHost := func(*scope) string {
		check(os.RemoveAll(filepath.Join(host, "cache")))
		return host
	}
	of := func(label, name string, files int, stateDir func(*scope) string) contender {
		return contender{label, always, func(s *scope) {
			var total float64
			for i := range mounts {
				file, state := numbered((2*i+1)*files/(2*mounts)), stateDir(s)
				var p *place
				var data []byte
				total += timed(func() {
					p = s.mountWsfsWith(state, name)
					data = must(os.ReadFile(filepath.Join(p.dir, file)))
				})
				expect("the content of "+file, string(data), file)
				p.unmount()
			}
			s.record("time", seconds, total/mounts)
		}}
	}
	small := s.generate(100)
	few, many := of("100 files", small, 100, knownHost), of(fmt.Sprint(s.manyFiles, " files"), s.generate(s.manyFiles), s.manyFiles, knownHost)
	s.alternate(few, many, of("100 files, new host", small, 100, (*scope).emptyCache))
	s.result.notef("A run is the mean of %d mounts, each of which reads another file. A new host probes the store first.", mounts)
	s.result.ratio("time, "+many.name+" against 100", key{many.name, "time"}, key{few.name, "time"}, atMost, 2)
}

func findRow(s *scope) {
	s.newBucket()
	of := func(files int) contender {
		name := s.generate(files)
		return contender{fmt.Sprint(files, " files"), always, func(s *scope) {
			p := s.mountWsfs(name)
			var listing string
			s.time("time", func() { listing = s.sh(p.dir, "find . -type f") })
			s.record("peak resident", inBytes, p.peakResident())
			p.unmount()

			found := slices.Sorted(strings.FieldsSeq(listing))
			expect("the number of files found", len(found), files)
			for i, path := range found {
				expect("a name found", path, "./"+numbered(i))
			}
		}}
	}
	tenth, many := of(s.manyFiles/10), of(s.manyFiles)
	s.alternate(tenth, many)
	s.result.ceiling("peak resident memory, "+many.name, key{many.name, "peak resident"}, under, residentLimit)
	s.result.ratio("time against a tenth of the files", key{many.name, "time"}, key{tenth.name, "time"}, atMost, 12)
}

// idleRow measures a mount that has done some work, and so has caches and garbage.
func idleRow(s *scope) {
	t := s.subset()
	p := onWsfs(s, s.newBucket())
	s.untar(t, p.dir)
	p.sync()
	s.sleep(s.idle / 5)
	s.alternate(contender{"wsfs", always, func(s *scope) {
		before := p.cpuTime()
		took := timed(func() { s.sleep(s.idle) })
		s.record("share of a core", percent, 100*(p.cpuTime()-before).Seconds()/took)
	}})
	t.files.expect(manifestOfDir(p.dir))
	s.result.notef("A run watches the mount for %v, after the subset was unpacked and synced.", s.idle.Round(time.Second))
	s.result.limit("share of a core", key{"wsfs", "share of a core"}, under, 0.5)
}
