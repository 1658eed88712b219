package build_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/build"
	"wsfs/sandbox/model"
)

const dockerfile = `FROM busybox:host
ARG WORD=default
WORKDIR /app
RUN write made $WORD; echo making
COPY a.txt /workspace/renamed
COPY sub ./
ENV GREETING=hello
USER nobody
`

type site struct {
	*fleet.Fleet
	daemon  *fleet.Daemon
	builder *build.Builder
	files   fleet.Files
}

func newSite(f *fleet.Fleet, host string) *site {
	d := f.Start(host)
	return &site{f, d, build.New(d.Manager, f.TempDir()), fleet.Files{"a.txt": "one\n", "sub/b.txt": "two\n"}}
}

func spec(name, dockerfile string) build.Spec {
	return build.Spec{Spec: model.Spec{Name: name}, Dockerfile: dockerfile}
}

// build returns the lines of the steps that ran, and their output.
func (s *site) build(spec build.Spec) (ran []int, output string, err error) {
	_, err = s.builder.Build(s.Context(), spec, s.Tar(s.files), func(e build.Event) error {
		if output += string(e.Data); e.Sandbox != "" {
			ran = append(ran, e.Line)
		}
		return nil
	})
	return ran, output, err
}

func (s *site) mustRun(spec build.Spec, lines ...int) {
	s.Helper()
	ran, _, err := s.build(spec)
	s.Check(err)
	s.Equal(ran, lines)
}

// try runs a script in a new sandbox.
func (s *site) try(spec model.Spec, script string) (output string) {
	s.Helper()
	spec.Name = "try"
	_, err := s.daemon.Create(s.Context(), spec)
	s.Check(err)
	s.Check(s.daemon.Jobs("try").Exec(s.Context(), model.Command{Script: script}, func(e model.Event) error {
		output += string(e.Data)
		return nil
	}))
	_, err = s.daemon.Delete(s.Context(), "try", model.DeleteOptions{})
	s.Check(err)
	return output
}

func (s *site) nothingRemains(name string) {
	s.Helper()
	all, err := s.daemon.List(s.Context())
	s.Check(err)
	s.Equal(len(all), 0)
	_, err = s.daemon.Checkpoints().Get(s.Context(), name)
	s.Equal(errcode.Of(err), errcode.NotFound)
}

func TestABuildReusesItsSteps(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		s, other := newSite(f, "a"), newSite(f, "b")
		first := spec("first", dockerfile)
		first.MemoryMiB = 256
		ran, output, err := s.build(first)
		f.Check(err)
		f.Equal(fmt.Sprint(ran, " ", output), "[3 4 5 6] making\n")
		const look = "cat made b.txt /workspace/renamed; echo $GREETING $WORD; pwd; id"
		f.Equal(strings.Fields(s.try(model.Spec{From: "first"}, look)), []string{"default", "two", "one", "hello", "/app", "65534:65534"})

		other.mustRun(spec("second", dockerfile))
		second, err := other.daemon.Checkpoints().Get(f.Context(), "second")
		f.Check(err)
		f.Equal([]any{second.MemoryMiB, second.Cold, second.Kind, len(second.Labels)}, []any{512, false, model.KindUser, 0})

		_, _, err = s.build(spec("first", dockerfile))
		f.Equal(errcode.Of(err), errcode.Exists)
		again := spec("first", dockerfile)
		again.Replace, s.files["sub/b.txt"] = true, "three\n"
		s.mustRun(again, 6)
		f.Equal(s.try(model.Spec{From: "first"}, "cat made b.txt /workspace/renamed"), "default\nthree\none\n")
		again.Args = map[string]string{"WORD": "given"}
		s.mustRun(again, 4, 5, 6)
		again.NoCache, again.Cold = true, true
		s.mustRun(again, 3, 4, 5, 6)
		f.Equal(s.try(model.Spec{From: "first", MemoryMiB: 1024}, "cat made"), "given\n")
		s.nothingRemains("none")
	})
}

func TestOnlyAStartedServerTiesTheResultToItsVariables(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		s := newSite(f, "a")
		plain := spec("plain", "FROM busybox:host\nENV TOKEN=none\nRUN write /seen $TOKEN")
		plain.Env = map[string]string{"TOKEN": "private"}
		s.mustRun(plain, 3)
		f.Equal(s.try(model.Spec{From: "plain"}, "cat /seen; echo $TOKEN"), "private\nnone\n")

		served := plain
		served.Name, served.Start, served.Ready = "served", "sleep 3; write /up $TOKEN; loop; sleep 1; append /beats x", "cat /up"
		s.mustRun(served, 0, 0)
		_, err := s.daemon.Create(f.Context(), model.Spec{Name: "bare", From: "served"})
		f.Contains(fmt.Sprint(err), "--env TOKEN")
		f.Contains(s.try(model.Spec{From: "served", Env: plain.Env}, "cat /up; sleep 3; cat /beats"), "private\nx\nx\n")

		all, err := s.daemon.Checkpoints().List(f.Context())
		f.Check(err)
		f.Equal(strings.Contains(fmt.Sprintf("%+v", all), "private"), false)
	})
}

func TestSecretsOutrankENVAndStayOutOfTheResult(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		s := newSite(f, "a")
		secret := spec("out", "FROM busybox:host\nENV TOKEN=none KEY=none plain=kept\nRUN echo $TOKEN $plain $KEY $SSL_CERT_FILE")
		for _, own := range []model.SecretSpec{{Name: "plain", Variable: "TOKEN"}, {Name: "bound", Variable: "KEY", Hosts: []string{"a.test"}}} {
			own.Value, secret.Secrets = own.Name+"-value", append(secret.Secrets, own.Name)
			_, err := s.daemon.Secrets().Set(f.Context(), own)
			f.Check(err)
		}
		_, output, err := s.build(secret)
		f.Check(err)
		f.Contains(output, "plain-value kept snapd_placeholder_", "bundle")
		f.Equal(s.try(model.Spec{From: "out"}, "echo $TOKEN $KEY$SSL_CERT_FILE"), "none none\n")
	})
}

func TestAFailedBuildSaysWhyAndLeavesOnlySteps(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		s := newSite(f, "a")
		const good = "FROM busybox:host\nRUN echo fine\n"
		for want, change := range map[string]func(*build.Spec){
			"line 3: RUN: the command ended with exit status 7": func(s *build.Spec) { s.Dockerfile += "RUN exit 7" },
			`no user "ghost"`:                         func(s *build.Spec) { s.Dockerfile += "USER ghost" },
			`exit status 3, after printing "no port"`: func(s *build.Spec) { s.Start, s.Ready = "warn no port; exit 3", "exit 1" },
			"must keep running":                       func(s *build.Spec) { s.Start = "exit 0" },
			"did not succeed within 2s":               func(s *build.Spec) { s.Start, s.Ready, s.ReadyTimeout = "sleep 99", "sleep 99", 2*time.Second },
			"time to live":                            func(s *build.Spec) { s.Dockerfile, s.TTL = good+"RUN sleep 999", 5*time.Second },
			"private workspace":                       func(s *build.Spec) { s.Workspace = "mine" },
			"--share-mounts":                          func(s *build.Spec) { s.Mounts = []model.Mount{{Source: "s3://b/p", Path: "/m"}} },
			"leave out --image":                       func(s *build.Spec) { s.Image = "other" },
			"only --ttl":                              func(s *build.Spec) { s.IdlePause = time.Minute },
			"leave out --start or --cold":             func(s *build.Spec) { s.Start, s.Cold = "sleep 9", true },
		} {
			failing := spec("out", good)
			change(&failing)
			_, _, err := s.build(failing)
			f.Contains(fmt.Sprint(err), want)
			s.nothingRemains("out")
		}
		s.mustRun(spec("out", good))

		broken := spec("out", good+"RUN exit 1")
		broken.Replace = true
		_, _, err := s.build(broken)
		f.Equal(errcode.Of(err), errcode.CannotRun)
		f.Equal(s.try(model.Spec{From: "out"}, "echo kept"), "kept\n")
	})
}

func TestABuildLeavesNoSandboxBehind(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		s := newSite(f, "a")
		ctx, hangUp := context.WithTimeout(f.Context(), time.Minute)
		defer hangUp()
		_, err := s.builder.Build(ctx, spec("out", "FROM busybox:host\nRUN sleep 999"), nil, func(build.Event) error { return nil })
		f.Equal(errors.Is(err, context.DeadlineExceeded), true)
		s.nothingRemains("out")

		dead := f.Start("dead")
		_, err = dead.Create(f.Context(), model.Spec{Name: "build-aaaaaaaaaaaa", Image: fleet.Image, Labels: map[string]string{build.Label: "x"}})
		f.Check(err)
		dead.LosePower()
		f.Pass(5 * time.Minute)
		s.mustRun(spec("next", "FROM busybox:host"))
		s.nothingRemains("out")
	})
}

func TestBuildsAtOnceAllSucceed(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := newSite(f, "a"), newSite(f, "b")
		a.daemon.SetStoreDelay("checkpoints/", 30*time.Millisecond)
		b.daemon.SetStoreDelay("checkpoints/", 20*time.Millisecond)
		for round, noCache := range []bool{false, true} {
			var builds sync.WaitGroup
			failures := make([]error, 4)
			for i, s := range []*site{a, a, b, b} {
				each := spec(fmt.Sprintf("out%d-%d", round, i), dockerfile)
				each.NoCache = noCache && i > 0
				builds.Go(func() { _, _, failures[i] = s.build(each) })
			}
			builds.Wait()
			f.Check(errors.Join(failures...))
			for i := range failures {
				f.Equal(a.try(model.Spec{From: fmt.Sprintf("out%d-%d", round, i)}, "cat made b.txt"), "default\ntwo\n")
			}
		}
		all, err := a.daemon.Checkpoints().List(f.Context())
		f.Check(err)
		f.Equal(len(slices.DeleteFunc(all, func(c model.Checkpoint) bool { return c.Kind != model.KindStep })), 5)
	})
}
