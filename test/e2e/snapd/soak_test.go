package snapd_test

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
)

// soak is one sandbox that runs testdata/patterns, and two daemons that pass it around.
type soak struct {
	t         *testing.T
	proxy     *testenv.Proxy
	here, far *daemon
	name      string
	checks    int // how many the job has made, as its memory should remember

	checkpoint       string // the last one of this sandbox
	checksAtLastSave int
}

var collecting = []string{"--gc-every", "5s", "--gc-grace", "0s"}

const askPatterns = `touch /dev/shm/ask; until [ -e /dev/shm/answer ]; do sleep 0.2; done; cat /dev/shm/answer; rm /dev/shm/answer`

func (s *soak) check(after string) {
	s.t.Helper()
	s.checks++
	equal(s.t, "the job's check after "+after, s.here.sh(s.name, askPatterns), fmt.Sprintln(s.checks))
}

// moveAndForget pauses the sandbox, and makes the other daemon the one that is used next. That one
// starts afresh, with nothing in any cache.
func (s *soak) moveAndForget() {
	s.here.snapd("pause", s.name)
	s.far.signal(syscall.SIGKILL)
	must(0, os.RemoveAll(filepath.Join(s.far.stateDir, "cache")))
	s.here, s.far = s.far.serve(collecting...), s.here
}

func (s *soak) takeCheckpoint(round int) {
	earlier := s.checkpoint
	s.checkpoint, s.checksAtLastSave = fmt.Sprint("round-", round), s.checks
	s.here.snapd("checkpoint", "create", s.name, s.checkpoint)
	if earlier != "" {
		s.far.snapd("checkpoint", "rm", earlier)
	}
}

var soakSteps = []struct {
	name string
	run  func(s *soak, round int)
}{
	{"a pause", func(s *soak, _ int) {
		s.moveAndForget()
		s.here.snapd("resume", s.name)
	}},
	{"a checkpoint", (*soak).takeCheckpoint},
	{"a rollback", func(s *soak, _ int) {
		s.here.snapd("rollback", s.name, s.checkpoint)
		s.checks = s.checksAtLastSave
	}},
	{"a fork", func(s *soak, round int) {
		source := s.name
		s.name = fmt.Sprint("fork-", round)
		s.here.snapd("fork", source, s.name)
		s.here.snapd("rm", source)
		s.takeCheckpoint(round)
	}},
	{"a kill of the daemon", func(s *soak, _ int) {
		s.here = s.here.restart(collecting...)
	}},
	{"an outage", func(s *soak, _ int) {
		s.moveAndForget()
		s.here.snapd("resume", s.name)
		// Most of its memory is still only in the store, and the check needs all of it.
		s.proxy.Set(testenv.Fault{Down: true})
		time.AfterFunc(12*time.Second, func() { s.proxy.Set() })
	}},
}

func TestEveryByteOfAMachineSurvives(t *testing.T) {
	testenv.Long(t)
	seed := uint64(1)
	if given := os.Getenv("WSFS_SEED"); given != "" {
		seed = must(strconv.ParseUint(given, 10, 64))
	}
	proxy := testenv.S3(t).Proxy(t)
	s := &soak{t: t, proxy: proxy, name: "box", here: newDaemon(t, proxy.Env, collecting...), far: newDaemon(t, proxy.Env, collecting...)}
	program := guestProgram(t, "patterns")
	image := must(registry.Image(v1.Config{}, must(registry.Busybox()), tarOf(map[string]string{"patterns": program})))
	s.here.run(dockerSave("soak.invalid/patterns:1", image), "snapd", "image", "load", "-")
	s.here.snapd("create", "box", "--image", "soak.invalid/patterns:1", "--memory", "1536")
	s.here.detach("box", "exec /patterns 1024 64")
	s.check("its start")
	s.takeCheckpoint(0)

	// Each kind of step comes once for sure, and the rest are drawn.
	dice := rand.New(rand.NewPCG(seed, 0))
	steps := dice.Perm(len(soakSteps))
	for len(steps) < 20 {
		steps = append(steps, dice.IntN(len(soakSteps)-1))
	}
	dice.Shuffle(len(steps), func(i, j int) { steps[i], steps[j] = steps[j], steps[i] })
	for round, i := range steps {
		began := time.Now()
		soakSteps[i].run(s, round+1)
		s.check(soakSteps[i].name)
		t.Log(soakSteps[i].name, "and a check took", time.Since(began).Round(time.Second))
	}

	// A sandbox's own head keeps all that it has yet to read.
	s.takeCheckpoint(len(steps) + 1)
	s.moveAndForget()
	s.far.snapd("rm", s.name)
	s.name = "last"
	s.here.snapd("create", s.name, "--from", s.checkpoint)
	s.here.signal(syscall.SIGKILL)
	must(0, os.RemoveAll(filepath.Join(s.here.stateDir, "cache")))
	s.far = s.far.restart()
	s.far.snapd("image", "rm", "soak.invalid/patterns:1")
	for _, c := range must(s.far.api.Checkpoints(t.Context(), client.CheckpointFilter{})) {
		s.far.snapd("checkpoint", "rm", c.Name)
	}
	testenv.Eventually(t, "the dead daemon's collector has lost its lease", func() bool { return s.far.try(nil, "wsfs", "gc", "--grace", "0").status == 0 })
	s.here = s.here.serve()
	s.check("a collection while its daemon was down")
	equal(t, "a file of its image", s.here.sh(s.name, "echo 3 > /proc/sys/vm/drop_caches; sha256sum < /patterns"), fmt.Sprintf("%x  -\n", sha256.Sum256([]byte(program))))
}
