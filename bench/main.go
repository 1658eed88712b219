// Command bench measures wsfs beside the local disk, rclone, s3fs, a tar
// pipeline and restic, all on one MinIO that it starts on loopback.
//
//	make bench ARGS='-row everyday,large -skip-peers'
//
// A missed target is only reported. Wrong data, a failed command or a time-out makes it exit with
// 1. Scratch files go in $TMPDIR, whose filesystem is what the report calls "the local disk".
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/testenv"
)

type row struct {
	name, title string
	run         func(*scope)
}

var rows = []row{
	{"everyday", "Everyday workload on the Go source tree, final sync included", everydayRow},
	{"untar", "Untar until it is in the bucket", untarRow},
	{"latency", "Everyday workload with 20 ms added to every store request", latencyRow},
	{"guest", "Untar, grep, git commit and remove in a Debian guest", guestRow},
	{"calls", "snapd cp of a tree, and single file calls", callsRow},
	{"bridge", "Snapshot of a bridged workspace after one edit", bridgeRow},
	{"build", "go build of this repository, warm", buildRow},
	{"status", "git status, warm", statusRow},
	{"cold", "Mount and read the whole tree, empty cache, 20 ms added", coldRow},
	{"aged", "The same after many small commits, before and after gc", agedRow},
	{"large", "One large file written and fsynced, then read with an empty cache", largeRow},
	{"fsync", "A 4 KiB write and fsync", fsyncRow},
	{"random", "Random 4 KiB writes into a large file", randomRow},
	{"sqlite", "SQLite commits in WAL mode", sqliteRow},
	{"pgbench", "pgbench with --fsync local", pgbenchRow},
	{"mount", "Mount and read one file, empty cache", mountRow},
	{"find", "find over many files, empty cache", findRow},
	{"snapshot", "Snapshot after one edit", snapshotRow},
	{"diff", "A diff of many files, by command and by API", diffRow},
	{"fsck", "fsck of a long history, 20 ms added", fsckRow},
	{"persist", "Persist to the bucket, warm cache", persistRow},
	{"hydrate", "Hydrate from the bucket, durable on return", hydrateRow},
	{"idle", "An idle mount", idleRow},
	{"bounded", "Writing through a small cache to a slow store", boundedRow},
	{"bucket-read", "One large object read through a bucket mount", bucketReadRow},
	{"bucket-list", "One large directory listed through a bucket mount", bucketListRow},
	{"pause", "Boot, pause, resume and create a sandbox", pauseRow},
	{"resume", "Resume on a host with an empty cache, 20 ms added", resumeRow},
	{"checkpoint", "A second checkpoint of a guest with much memory in use, 20 ms added", checkpointRow},
	{"pause-size", "What a pause uploads", pauseSizeRow},
	{"sharing", "Many sandboxes from one checkpoint", sharingRow},
	{"fleet", "Many mounted workspaces and paused sandboxes on one daemon", fleetRow},
}

// scale has every size that -quick shrinks.
type scale struct {
	treeFiles, subsetFiles int // at least this many; 0 is all
	largeBytes             int64
	fsyncs                 int // for each writer
	manyFiles, bucketKeys  int
	idle                   time.Duration
	floodBytes, floodCache int64
	packages               string // what go build builds
	mounted, pausedRecords int
	fleetIdle              time.Duration
	guestMiB, usedMiB      int
	readMiB, copies        int
	guestFiles             int
}

var (
	fullScale  = scale{0, 3000, 2 << 30, 200, 1_000_000, 100_000, 10 * time.Second, 4 << 30, 256 << 20, "./cmd/...", 200, 10_000, time.Minute, 1536, 1024, 300, 20, 1475}
	quickScale = scale{60, 30, 16 << 20, 5, 2000, 2500, time.Second, 96 << 20, 64 << 20, "./cmd/snapd-guest", 3, 50, time.Second, 256, 32, 16, 2, 90}
)

// bench is what all rows share.
type bench struct {
	scale
	runs             int
	quick, skipPeers bool
	repo             string
	server           *testenv.Server
}

func main() {
	b := &bench{scale: fullScale}
	names := flag.String("row", "", "run only these `rows`, separated by commas")
	list := flag.Bool("list", false, "list the rows")
	binary := flag.String("wsfs", "", "measure the wsfs at this `path` (default: build one)")
	out := flag.String("out", "", "also write results.md and results.svg into this `directory`")
	flag.IntVar(&b.runs, "runs", 3, "runs of each contender; a slow peer that would need over a minute for them gets one")
	flag.BoolVar(&b.skipPeers, "skip-peers", false, "leave out rclone, s3fs and restic")
	flag.BoolVar(&b.quick, "quick", false, "use a tiny scale, which only shows that the rows work")
	flag.Parse()

	chosen, err := choose(*names)
	if err == nil && (b.runs < 1 || flag.NArg() > 0) {
		err = errors.New("-runs must be at least 1, and only flags are accepted")
	}
	if err != nil {
		progress("%v", err)
		os.Exit(2)
	}
	if *list {
		for _, r := range rows {
			fmt.Printf("%-11s %s\n", r.name, r.title)
		}
		return
	}
	if b.quick {
		b.scale = quickScale
	}

	// SIGPIPE is caught so that a closed pager cannot leave mounts behind.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	err = (&scope{bench: b, ctx: ctx}).try(func(s *scope) {
		s.prepare(*binary)
		s.runRows(chosen, *out)
	})
	stop()
	if err != nil {
		progress("%v", err)
		os.Exit(1)
	}
}

func progress(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "bench: "+format+"\n", args...)
}

func choose(names string) ([]row, error) {
	if names == "" {
		return rows, nil
	}
	var chosen []row
	for name := range strings.SplitSeq(names, ",") {
		i := slices.IndexFunc(rows, func(r row) bool { return r.name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no row %q; -list shows them", name)
		}
		chosen = append(chosen, rows[i])
	}
	return chosen, nil
}

// prepare starts MinIO, and gives child processes an environment without the user's settings, keys
// or proxies.
func (s *scope) prepare(wsfs string) {
	s.onExit(testenv.Cleanup)
	s.repo = must(testenv.Root())
	if wsfs == "" {
		progress("building wsfs")
		wsfs = must(testenv.Build("wsfs"))
	}
	must(os.Stat(wsfs))
	bin := s.mkdir("bin")
	check(os.Symlink(must(filepath.Abs(wsfs)), filepath.Join(bin, "wsfs")))
	// .tools/bin comes early because a system's mc may be Midnight Commander.
	path := strings.Join([]string{bin, filepath.Join(s.repo, ".tools", "bin"), os.Getenv("PATH")}, ":")
	check(os.Setenv("PATH", path))

	s.setenv("PATH="+path, "HOME="+s.mkdir("home"), "TMPDIR="+s.mkdir("tmp"), "LC_ALL=C",
		"AWS_EC2_METADATA_DISABLED=true", "MC_UPDATE=off", "RCLONE_CONFIG="+os.DevNull)
	s.setenv(gitSettings...)
	s.server = must(testenv.StartMinIO())
	s.onExit(s.server.Close)
}

// runRows runs every row even if one fails, and then fails at the end.
func (s *scope) runRows(chosen []row, out string) {
	began := time.Now()
	rep := report{setting: s.describeSetting(), quick: s.quick}
	fmt.Print(rep.heading())
	var failed []string
	for _, r := range chosen {
		res := &result{name: r.name, title: r.title}
		s.result = res
		if err := s.try(r.run); err != nil {
			check(context.Cause(s.ctx))
			progress("%s FAILED: %v", r.name, err)
			failed = append(failed, r.name)
			res = &result{name: r.name, title: r.title, failed: true}
		}
		rep.results = append(rep.results, res)
		fmt.Print(res.markdown())
	}
	fmt.Print(rep.summary())
	progress("took %v", time.Since(began).Round(time.Second))
	if out != "" {
		check(os.MkdirAll(out, 0o755))
		check(os.WriteFile(filepath.Join(out, "results.md"), []byte(rep.markdown("results.svg")), 0o644))
		check(os.WriteFile(filepath.Join(out, "results.svg"), []byte(rep.chart()), 0o644))
	}
	if len(failed) > 0 {
		failf("rows that failed: %s", strings.Join(failed, ", "))
	}
}
