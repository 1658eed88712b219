package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

func sqliteRow(s *scope) {
	const schema = "PRAGMA journal_mode=WAL; CREATE TABLE notes (id INTEGER PRIMARY KEY, name TEXT, body BLOB); CREATE INDEX names ON notes (name);"
	const insert = "INSERT INTO notes (name, body) VALUES (hex(randomblob(8)), randomblob(200));\n"
	commits := 5 * s.fsyncs
	script := s.path("inserts.sql")
	check(os.WriteFile(script, []byte("PRAGMA synchronous=FULL;\n"+strings.Repeat(insert, commits)), 0o600))
	s.alternate(contender{"wsfs", always, func(s *scope) {
		p := onWsfs(s, s.newBucket())
		s.sh(p.dir, `sqlite3 db "$1"`, schema)
		var took float64
		uploaded := s.uploadedBy(p, func() {
			took = timed(func() { s.sh(p.dir, `sqlite3 -bail db <"$1"`, script) })
		})
		s.record("upload for a commit", inKiB, uploaded/float64(commits))
		s.record("commits a second", count, float64(commits)/took)

		s.emptyCache()
		got := s.sh(s.dir, `wsfs cat "$1" db >copy; sqlite3 copy 'PRAGMA integrity_check; SELECT count(*) FROM notes'`, workspace)
		expect("the stored database", got, fmt.Sprintf("ok\n%d\n", commits))
	}})
	s.result.notef("Each of %d commits adds 200 random bytes to a table with one index, and is synced.", commits)
	s.result.limit("bytes uploaded for a commit", key{"wsfs", "upload for a commit"}, atMost, 24<<10)
}

// postgres is a directory with PostgreSQL's programs.
type postgres string

func findPostgres() postgres {
	initdb, err := exec.LookPath("initdb")
	if debian, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb"); err != nil && len(debian) > 0 {
		initdb, err = debian[0], nil
	}
	return postgres(filepath.Dir(must(filepath.EvalSymlinks(must(initdb, err)))))
}

// command returns the command line of a program. PostgreSQL refuses to be root, so root gets another
// ID in a user namespace, where it still owns its files.
func (pg postgres) command(program string, args ...string) []string {
	line := append([]string{filepath.Join(string(pg), program)}, args...)
	if os.Geteuid() != 0 {
		return line
	}
	return slices.Concat([]string{"unshare", "--map-user=65534", "--map-group=65534"}, line)
}

// serve runs work beside a server of the cluster in dir, which listens only on a socket of its own.
func (pg postgres) serve(s *scope, dir string, work func()) {
	sockets := s.mkdir("pg")
	s.setenv("PGHOST="+sockets, "PGUSER=bench", "PGDATABASE=postgres")
	server := s.start(pg.command("postgres", "-D", dir, "-k", sockets, "-c", "listen_addresses=")...)
	server.await("ready", startLimit, func() bool { return s.command(s.ctx, pg.command("pg_isready")).Run() == nil })
	work()
	check(syscall.Kill(server.pid, syscall.SIGINT))
	check(server.wait())
}

var pgbenchResult = regexp.MustCompile(`(?s)actually processed: (\d+).*tps = ([\d.]+)`)

func pgbenchRow(s *scope) {
	pg, cluster := findPostgres(), s.path("cluster")
	size := max(1, s.largeBytes/(200<<20)) // pgbench's scale factor
	s.run(pg.command("initdb", "--no-sync", "--username=bench", cluster)...)
	pg.serve(s, cluster, func() { s.run(pg.command("pgbench", "--initialize", fmt.Sprint("--scale=", size))...) })

	loads := []struct{ metric, clients string }{{"1 client", "1"}, {"4 clients", "4"}}
	on := func(open func(*scope) *place) func(*scope) {
		return func(s *scope) {
			p := open(s)
			s.sh(p.dir, `cp -a "$1" cluster`, cluster)
			p.sync()
			s.settle()
			pg.serve(s, filepath.Join(p.dir, "cluster"), func() {
				transactions := 0
				for _, load := range loads {
					out := s.run(pg.command("pgbench", "--no-vacuum", "--client="+load.clients, fmt.Sprint("--time=", max(1, int(s.idle.Seconds())/2)))...)
					found := pgbenchResult.FindStringSubmatch(out)
					if found == nil {
						failf("pgbench has printed no result:\n%s", out)
					}
					transactions += must(strconv.Atoi(found[1]))
					s.record(load.metric, count, must(strconv.ParseFloat(found[2], 64)))
				}
				const audit = "SELECT count(*), sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts) FROM pgbench_history"
				expect("the audit of the accounts", s.run(pg.command("psql", "-Atc", audit)...), fmt.Sprintf("%d|t\n", transactions))
			})
		}
	}
	s.alternate(
		contender{"disk", always, on(func(s *scope) *place { return onDisk(s, nil) })},
		contender{"wsfs", always, on(func(s *scope) *place {
			s.newBucket()
			return s.mountWsfs(workspace, "--fsync", "local")
		})},
	)
	s.result.notef("Transactions a second at scale %d, on %s.", size, strings.TrimSpace(s.run(pg.command("postgres", "--version")...)))
	for _, load := range loads {
		s.result.ratio("rate against the disk, "+load.metric, key{"wsfs", load.metric}, key{"disk", load.metric}, atLeast, 0.6)
	}
}
