package snapd_test

import (
	"strings"
	"sync"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// seedSecret is given to the sandbox whose boot makes the shared template. The
// template must not contain it.
const seedSecret = "very-private"

// seed holds the objects of the template that most tests' sandboxes start from.
var seed struct {
	sync.Mutex
	objects map[string][]byte
}

// plantTemplate copies the shared template into the test's store, so that the test's
// first sandbox needs no boot. The first call in the process makes that template.
func (s *shell) plantTemplate() {
	seed.Lock()
	if seed.objects == nil {
		defer seed.Unlock()
		seed.objects = s.makeTemplate()
	} else {
		seed.Unlock()
	}
	ctx, objects := s.t.Context(), s.env.Open(s.t)
	if len(must(objects.List(ctx, "ns/default/heads/_template."))) > 0 {
		return
	}
	// The packs go first, because the heads refer to them.
	for _, heads := range []bool{false, true} {
		for key, data := range seed.objects {
			if strings.Contains(key, "/heads/") == heads {
				must(objects.Put(ctx, key, data, objstore.Condition{}))
			}
		}
	}
}

func (s *shell) makeTemplate() map[string][]byte {
	maker := newDaemon(s.t, testenv.Dir(s.t))
	maker.snapd("run", "--memory", "256", "--env", "TOKEN="+seedSecret, "-c", "echo $TOKEN | tee /root/token token")
	ctx, objects, made := s.t.Context(), maker.env.Open(s.t), map[string][]byte{}
	for _, prefix := range []string{"ns/default/packs/", "ns/default/heads/_template.", "ns/default/heads/_image.", "ns/default/heads/_modules."} {
		for _, info := range must(objects.List(ctx, prefix)) {
			data, _, err := objects.Get(ctx, info.Key, objstore.Range{})
			made[info.Key] = must(data, err)
		}
	}
	return made
}
