package sandbox_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv/fakevm"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

// withBox runs a test on a daemon that has the sandbox box.
func withBox(t *testing.T, test func(*fleet.Fleet, *fleet.Daemon)) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.Start("a")
		create(a, model.Spec{Workspace: "work"})
		test(f, a)
	})
}

func TestACommandGetsItsSettingsAndGivesItsResult(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		sh(a, "mkdir sub")
		r := must(execute(a.Jobs("box"), model.Command{
			Script: "pwd; id; echo $X; cat; warn oops; exit 3",
			Dir:    "sub", User: "7:8", Env: map[string]string{"X": "x"}, Input: []byte("input"),
		}))
		f.Equal([]any{r.stdout, r.stderr, r.ExitCode, r.Done}, []any{"/workspace/sub\n7:8\nx\ninput", "oops\n", 3, true})
		f.Equal(must(a.Jobs("box").List(ctx))[1], r.Job)
	})
}

func TestBadCommandsAreRefused(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		for message, cmd := range map[string]model.Command{
			"either argv or a script": {},
			"no NUL":                  {Argv: []string{"echo", "\x00"}},
			"keep stdin open":         {Script: ":", Input: make([]byte, proto.MaxInput+1)},
			"takes no input":          {Script: ":", Input: []byte("x"), Terminal: &model.TerminalSize{}},
			"rows and columns":        {Script: ":", Terminal: &model.TerminalSize{Rows: -1}},
			"at most a year":          {Script: ":", Timeout: -time.Hour},
			"needs a name":            {Script: ":", Env: map[string]string{"": ""}},
			"pass more on stdin":      {Script: strings.Repeat(":", proto.MaxCommand)},
			"has no user":             {Script: ":", User: "stranger"},
		} {
			wantError(f, errorOf(execute(a.Jobs("box"), cmd)), errcode.Invalid, message)
		}
		wantError(f, errorOf(execute(a.Jobs("box"), model.Command{Argv: []string{"missing"}})), errcode.NoCommand)
		wantError(f, errorOf(execute(a.Jobs("box"), model.Command{Script: ":", Dir: "/missing"})), errcode.CannotRun)
		wantError(f, errorOf(a.Jobs("box").Wait(ctx, "missing", 0)), errcode.NotFound)
		f.Equal(len(must(a.Jobs("box").List(ctx))), 0)
	})
}

func TestTimeOutsAndSignalsEndJobs(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		jobs := a.Jobs("box")
		unlimited := detach(f, a, "sleep 1000")
		for given, want := range map[time.Duration]time.Duration{0: 5 * time.Minute, time.Second: time.Second} {
			began := time.Now()
			r := must(execute(jobs, model.Command{Script: "sleep 1000", Timeout: given}))
			f.Equal([]any{r.TimedOut, r.ExitCode, time.Since(began)}, []any{true, 137, want})
		}
		f.Equal(must(jobs.Wait(ctx, unlimited.ID, time.Second)).Done, false)
		f.Check(jobs.Signal(ctx, unlimited.ID, int(syscall.SIGTERM)))
		f.Equal(must(jobs.Wait(ctx, unlimited.ID, time.Second)).ExitCode, 143)
		wantError(f, jobs.WriteStdin(ctx, unlimited.ID, strings.NewReader("x"), false), errcode.StdinClosed)
	})
}

func TestExecLosesNoOutputButADetachedJobKeepsItsTail(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		const size, flood = proto.OutputBuffer + 200_000, "flood 1248576"
		received := 0
		f.Check(a.Jobs("box").Exec(ctx, model.Command{Script: flood}, func(e model.Event) error {
			time.Sleep(time.Second)
			received += len(e.Data)
			return nil
		}))
		f.Equal(received, size)

		job := detach(f, a, flood+"; warn end")
		out := must(a.Jobs("box").ReadOutput(ctx, job.ID, [2]int64{}, 0))
		f.Equal([]any{len(out.Stdout), string(out.Stderr), out.Dropped, out.StdoutOffset, out.End},
			[]any{proto.OutputBuffer, "end\n", int64(200_000), int64(size), true})
	})
}

func TestAJobGoesOnWhenItsCallerHangsUp(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		brief, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		var first, rest result
		err := a.Jobs("box").Exec(brief, model.Command{Script: "echo one; cat; echo two", Stdin: true}, first.add)
		f.Equal(errors.Is(err, context.DeadlineExceeded), true)
		f.Check(a.Jobs("box").Attach(ctx, first.ID, [2]int64{int64(len(first.stdout))}, rest.add))
		f.Equal([]string{first.stdout, rest.stdout}, []string{"one\n", "two\n"})
	})
}

func TestNoCallRunsTwiceWhenStreamsBreak(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		first := make(chan struct{}, 1)
		a.Host.SetHook(func(op string, m *fakevm.Machine) error {
			if op != string(proto.OpStart) && op != string(proto.OpWrite) {
				return nil
			}
			select {
			case first <- struct{}{}:
				m.BreakStreams() // the call runs, and its reply is lost
			case <-first:
			}
			return nil
		})
		job := detach(f, a, "append file once; cat")
		f.Check(a.Jobs("box").WriteStdin(ctx, job.ID, iotest.DataErrReader(strings.NewReader("input")), true))
		var r result
		f.Check(a.Jobs("box").Attach(ctx, job.ID, [2]int64{}, r.add))
		f.Equal(r.stdout, "input")
		f.Equal(a.Workspace("work"), files{"file": "once\n"})
	})
}

func TestAReaderOutlastsAForkThatTakesLong(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := f.NewDaemon("a")
		a.Options.GuestTimeout = time.Second
		create(a.Serve(), model.Spec{})
		var r result
		exec := async(func() error { return a.Jobs("box").Exec(ctx, model.Command{Script: "sleep 2; echo done"}, r.add) })
		f.Pass(time.Second)
		a.SetStoreDelay(vmHeadKey, 10*time.Second)
		must(a.Fork(ctx, "box", model.Spec{Name: "copy"}))
		f.Check(exec())
		f.Equal(r.stdout, "done\n")
	})
}

func TestOnlyAJobWithATerminalHasASize(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		jobs := a.Jobs("box")
		job := must(jobs.Detach(ctx, model.Command{Script: "size; read key; size; warn $TERM", Terminal: &model.TerminalSize{}}))
		f.Pass(0)
		f.Check(jobs.Resize(ctx, job.ID, model.TerminalSize{Rows: 50, Cols: 132}))
		f.Check(jobs.WriteStdin(ctx, job.ID, strings.NewReader("\n"), false))
		var r result
		f.Check(jobs.AttachTerminal(ctx, job.ID, 0, r.add))
		f.Equal(r.stdout, "24 80\r\n50 132\r\nxterm-256color\r\n")

		plain := detach(f, a, "cat")
		wantError(f, jobs.Resize(ctx, plain.ID, model.TerminalSize{}), errcode.Invalid, "no terminal")
		wantError(f, jobs.AttachTerminal(ctx, plain.ID, 0, r.add), errcode.Invalid, "no terminal")
	})
}

func TestLogs(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		var dropped int64
		logs := func(opts model.LogOptions) (text string) {
			f.Check(a.Jobs("box").Logs(ctx, opts, func(e model.Event) error {
				text, dropped = text+string(e.Data), dropped+e.DroppedJobs
				return nil
			}))
			return text
		}
		sh(a, "warn 3; echo 1; echo 2")
		job := detach(f, a, "echo 4; echo 5; sleep 5; echo 6")
		f.Equal(logs(model.LogOptions{}), "1\n2\n3\n4\n5\n")
		for lines, want := range []string{"", "5\n", "4\n5\n", "3\n4\n5\n", "2\n3\n4\n5\n"} {
			f.Equal(logs(model.LogOptions{Tail: &lines}), want)
		}
		f.Equal(logs(model.LogOptions{Job: job.ID, Tail: new(1), Follow: true}), "5\n6\n")

		for range proto.MaxJobs {
			must(a.Jobs("box").Detach(ctx, model.Command{Script: "cat", Dir: "/", Stdin: true}))
		}
		wantError(f, errorOf(a.Jobs("box").Detach(ctx, model.Command{Script: ":"})), errcode.Limit)
		f.Equal(logs(model.LogOptions{}), "")
		f.Equal(dropped, int64(2))
	})
}

func TestStatsAndHealth(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		detach(f, a, "write /file 1234; write file 12; cat")
		stats := must(a.Stats(ctx, "box"))
		f.Equal([]int64{stats.Tasks, stats.DiskBytes, stats.MemoryLimitBytes}, []int64{1, 5, 512 << 20})
		f.Equal(stats.WorkspaceBytes > 0, true)
		wantError(f, errorOf(f.Start("b").Stats(ctx, "box")), errcode.Busy)

		problem := func() string { return must(a.CheckHealth(ctx, "box", time.Second)).Problem }
		f.Equal(problem(), "")
		a.Host.Refuse(string(proto.OpCheck), fleet.ErrInjected)
		f.Equal(problem(), "mounts: injected")
		a.Host.Machine("box").Hang()
		f.Contains(problem(), "agent: ", "did not answer in time")
		f.Contains(errorOf(a.Jobs("box").List(ctx)).Error(), "did not answer in time")
	})
}

func TestFileCalls(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		box := a.Files("box", "")
		info := must(box.Write(ctx, "dir/b", strings.NewReader("0123456789"), model.WriteFileOptions{Mode: new(uint32(0o600))}))
		f.Equal([]any{info.Path, info.Type, info.Size, info.Mode}, []any{"/workspace/dir/b", model.TypeFile, int64(10), uint32(0o600)})
		f.Equal(must(box.Stat(ctx, "dir/b", model.StatOptions{})), info)
		f.Equal(f.Start("b").Workspace("work"), files{"dir/b": "0123456789"}) // a write returns once it is stored
		var part bytes.Buffer
		f.Check(box.Read(ctx, "dir/b", &part, model.FileRange{Offset: 2, Length: 3}))
		f.Equal(part.String(), "234")

		f.Check(box.Mkdir(ctx, "dir/c/d", model.MkdirOptions{Parents: true}))
		must(box.Unpack(ctx, f.Tar(files{"a": "1"}), "dir", "."))
		first := must(box.List(ctx, "dir", "", 2))
		second := must(box.List(ctx, "dir", first.Next, 2))
		f.Equal([]string{first.Entries[0].Name, first.Entries[1].Name, second.Entries[0].Path, second.Next}, []string{"a", "b", "/workspace/dir/c", ""})
		var archive bytes.Buffer
		must(box.Pack(ctx, &archive, "dir", "top"))
		f.Equal(f.Untar(&archive), files{"top/a": "1", "top/b": "0123456789"})

		broken := io.MultiReader(strings.NewReader("part"), iotest.ErrReader(fleet.ErrInjected))
		f.Equal(errors.Is(errorOf(box.Write(ctx, "dir/a", broken, model.WriteFileOptions{})), fleet.ErrInjected), true)
		f.Equal(sh(a, "cat dir/a"), "1")

		wantError(f, box.Read(ctx, "missing", io.Discard, model.FileRange{}), errcode.NoFile)
		wantError(f, box.Read(ctx, "dir", io.Discard, model.FileRange{}), errcode.IsDirectory)
		wantError(f, box.Mkdir(ctx, "dir", model.MkdirOptions{}), errcode.FileExists)
		wantError(f, box.Remove(ctx, "dir", false), errcode.NotEmpty)
		wantError(f, errorOf(box.List(ctx, "dir/a", "", 1)), errcode.NotDirectory)
		for _, err := range []error{
			box.Remove(ctx, "", false),
			box.Read(ctx, "dir/a", io.Discard, model.FileRange{Offset: -1}),
			box.Mkdir(ctx, "x", model.MkdirOptions{Mode: new(uint32(0o10000))}),
			errorOf(box.List(ctx, "dir", "*", 1)),
			a.Files("box", strings.Repeat("u", 257)).Remove(ctx, "x", false),
		} {
			wantError(f, err, errcode.Invalid)
		}
		f.Check(box.Remove(ctx, "dir", true))
		f.Equal(must(box.Stat(ctx, "dir", model.StatOptions{MissingOK: true})).Type, model.TypeMissing)
	})
}

func TestAPauseEndsAnUploadAndLeavesNoFile(t *testing.T) {
	withBox(t, func(f *fleet.Fleet, a *fleet.Daemon) {
		src, feed := io.Pipe()
		write := async(func() error { return errorOf(a.Files("box", "").Write(ctx, "file", src, model.WriteFileOptions{})) })
		must(feed.Write([]byte("part")))
		must(a.Pause(ctx, "box"))
		f.Check(feed.Close())
		wantError(f, write(), errcode.WrongState, "is paused")
		must(a.Resume(ctx, "box"))
		f.Equal(sh(a, "ls"), "")
	})
}
