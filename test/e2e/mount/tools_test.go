package mount_test

import (
	"os"
	"path/filepath"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/trees"
)

// TestTools runs everyday programs on a mount, and again on another host. $OUTSIDE
// is a directory of the local disk.
func TestTools(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ tool, first, again, want string }{
		{"git", `
			git init -q "$OUTSIDE/origin"
			(cd "$OUTSIDE/origin"
			for i in 1 2 3 4 5; do
				mkdir d$i; for j in {1..40}; do seq $((i * j * 20)) >d$i/$j; done
				ln -sf d$i link; git add .; git commit -qm $i
			done)
			git clone -q --no-local "$OUTSIDE/origin" clone
			cd clone; git mv d1 moved; git commit -qm moved; git gc -q --prune=now; git fsck --strict`,
			`cd clone; git fsck --strict; git status --porcelain; git checkout -q HEAD~3; git rev-list --count HEAD`, "3\n"},
		{"python3", `
			(cd "$OUTSIDE"; mkdir greet-1.dist-info
			echo 'def main(): print("hello")' >greet.py
			printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1\n' >greet-1.dist-info/METADATA
			printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >greet-1.dist-info/WHEEL
			printf '[console_scripts]\ngreet = greet:main\n' >greet-1.dist-info/entry_points.txt
			: >greet-1.dist-info/RECORD
			python3 -m zipfile -c greet-1-py3-none-any.whl greet.py greet-1.dist-info)
			python3 -m venv venv
			venv/bin/pip --isolated install -q --no-index --no-cache-dir --disable-pip-version-check "$OUTSIDE"/*.whl`,
			`venv/bin/greet`, "hello\n"},
		{"npm", `
			mkdir "$OUTSIDE/package"
			echo '{"name": "greet", "version": "1.0.0", "bin": {"greet": "main.js"}}' >"$OUTSIDE/package/package.json"
			printf '#!/usr/bin/env node\nconsole.log("hello")\n' >"$OUTSIDE/package/main.js"
			tar -C "$OUTSIDE" -czf "$OUTSIDE/greet.tgz" package
			echo '{"name": "app"}' >package.json
			npm install --offline --no-audit --no-fund --no-update-notifier --cache .npm "$OUTSIDE/greet.tgz"`,
			`node_modules/.bin/greet`, "hello\n"},
		{"go", `
			mkdir tmp; echo 'module greet' >go.mod
			echo 'package main; func main() { println("hello") }' >main.go
			GOTMPDIR=$PWD/tmp go build -buildvcs=false; ./greet 2>&1`,
			`./greet 2>&1; sed -i s/hello/again/ main.go; GOTMPDIR=$PWD/tmp go build -buildvcs=false; ./greet 2>&1`, "hello\nagain\n"},
		{"sqlite3", `
			sqlite3 db 'PRAGMA journal_mode=WAL; CREATE TABLE rows(writer, data); CREATE TABLE total(n); INSERT INTO total VALUES (0)'
			work() {
				for i in {1..100}; do
					echo "BEGIN IMMEDIATE; INSERT INTO rows VALUES ($1, randomblob(3000)); UPDATE total SET n = n + 1; COMMIT;"
				done | sqlite3 -bail -cmd '.timeout 200000' db
			}
			work 1 & one=$!; work 2 & wait $!; wait $one`,
			`sqlite3 db 'PRAGMA journal_mode; PRAGMA integrity_check; SELECT n, (SELECT count(*) FROM rows) FROM total'`, "wal\nok\n200|200\n"},
	} {
		t.Run(c.tool, func(t *testing.T) {
			if c.tool != "git" && c.tool != "sqlite3" {
				testenv.Long(t)
			}
			t.Parallel()
			testenv.Tool(t, c.tool)
			s := newSite(t)
			s.Vars = append(s.Vars, "OUTSIDE="+t.TempDir(), "GOPROXY=off", "GOFLAGS=", "GOWORK=off",
				"GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_CONFIG_NOSYSTEM=1", "EMAIL=test@example.com", "GIT_AUTHOR_NAME=test", "GIT_COMMITTER_NAME=test")
			m := s.Mount(workspace)
			s.Shell(m.Dir, c.first)
			m = s.moveIntact(m)
			if got := s.Shell(m.Dir, c.again); got != c.want {
				t.Errorf("after a remount it printed %q, want %q", got, c.want)
			}
		})
	}
}

func TestRsyncCopiesEverything(t *testing.T) {
	t.Parallel()
	testenv.Tool(t, "rsync")
	s := newSite(t)
	source := trees.TempDir(t)
	trees.Generate(t, source, 1, trees.Options{NoHuge: true, Tame: true})
	m := s.Mount(workspace)
	s.Vars = append(s.Vars, "SOURCE="+source+string(filepath.Separator))
	const rsync = `rsync -aHX --modify-window=-1 --itemize-changes "$SOURCE" copy`
	s.Shell(m.Dir, rsync)
	m = s.move(m)
	trees.Equal(t, source, m.Path("copy"), 0)
	if changes := s.Shell(m.Dir, rsync+" --checksum"); changes != "" {
		t.Errorf("a second rsync found work:\n%s", changes)
	}
}
