package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

const processService = "POST /process.Process/"

// killWait is how long the reply to a SIGKILL waits for the process to be gone.
const killWait = 2 * time.Second

var processRoutes = []route{
	{pattern: processService + "Start", action: "exec", scope: guest, style: connectStream, serve: startProcess},
	{pattern: processService + "Connect", action: "follow-job", scope: guest, style: connectStream, serve: connectToProcess},
	{pattern: processService + "List", action: "list-jobs", scope: guest, style: connectUnary, serve: listProcesses},
	{pattern: processService + "SendSignal", action: "signal-job", scope: guest, style: connectUnary, serve: signalProcess},
	{pattern: processService + "Update", action: "resize-job", scope: guest, style: connectUnary, serve: resizeProcess},
	{pattern: processService + "SendInput", action: "write-stdin", scope: guest, style: connectUnary, body: upload, serve: sendInput},
	{pattern: processService + "StreamInput", action: "write-stdin", scope: guest, style: connectStream, body: slowUpload, serve: streamInput},
	{pattern: processService + "CloseStdin", action: "close-stdin", scope: guest, style: connectUnary, serve: closeStdin},
}

// object is a message of a reply.
type object = map[string]any

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

// program is for the audit log. Of a shell that is given a script, it is the script's first word.
func (p processConfig) program() string {
	if n := len(p.Args); n >= 2 && slices.Contains([]string{"bash", "sh", "dash", "zsh"}, path.Base(p.Cmd)) {
		isOption := func(arg string) bool { return strings.HasPrefix(arg, "-") }
		if slices.IndexFunc(p.Args, func(arg string) bool { return !isOption(arg) }) == n-1 && slices.Contains([]string{"-c", "-lc"}, p.Args[n-2]) {
			return cmp.Or(audit.Program(strings.TrimSpace(p.Args[n-1])), p.Cmd)
		}
	}
	return audit.Program(p.Cmd)
}

type terminal struct {
	Size struct {
		Cols int `json:"cols"`
		Rows int `json:"rows"`
	} `json:"size"`
}

func (t *terminal) size() *model.TerminalSize {
	if t == nil {
		return nil
	}
	return &model.TerminalSize{Rows: t.Size.Rows, Cols: t.Size.Cols}
}

// selection is the part of a request that names a process.
type selection struct {
	Process struct {
		PID *int    `json:"pid"`
		Tag *string `json:"tag"`
	} `json:"process"`
}

func (c *call) jobs() sandbox.Jobs { return c.manager.Jobs(c.box.Name) }

// selected returns the process that a request names. Of several with one tag, that is the newest.
func (c *call) selected(s selection) (none model.Process, _ error) {
	pid, tag := s.Process.PID, s.Process.Tag
	if (pid == nil) == (tag == nil) {
		return none, errcode.Errorf(errcode.Invalid, "a process is named by either its pid or its tag")
	}
	p, found, err := c.jobs().FindProcess(c.ctx, func(itsPID int, itsTag string) bool {
		return pid != nil && itsPID == *pid || tag != nil && itsTag == *tag && itsTag != ""
	})
	if err != nil || found {
		c.entry.Job = p.ID
		return p, err
	} else if pid != nil {
		return none, errcode.Errorf(errcode.NotFound, "no command with the pid %d is running", *pid)
	}
	return none, errcode.Errorf(errcode.NotFound, "no command with the tag %.100q is running", *tag)
}

func startProcess(c *call) error {
	var in struct {
		Process processConfig `json:"process"`
		PTY     *terminal     `json:"pty"`
		Tag     string        `json:"tag"`
		Stdin   *bool         `json:"stdin"`
	}
	if err := c.readRequest(&in); err != nil {
		return err
	} else if in.Process.Cmd == "" {
		return errcode.Errorf(errcode.Invalid, "cmd is missing")
	}
	c.entry.Target = in.Process.program()
	user, badUser := c.user()
	timeout, badTimeout := c.connectTimeout()
	note, err := json.Marshal(in.Process)
	if err := cmp.Or(badUser, badTimeout, err); err != nil {
		return err
	}
	cmd := model.Command{
		Argv: append([]string{in.Process.Cmd}, in.Process.Args...), Env: in.Process.Envs, Dir: in.Process.Cwd, User: user,
		Timeout: cmp.Or(timeout, model.NoTimeout), Stdin: in.Stdin == nil || *in.Stdin, Terminal: in.PTY.size(),
	}
	return c.streamProcess(true, func(emit func(model.Event) error) (int, error) {
		return c.jobs().Spawn(c.ctx, cmd, model.SpawnOptions{Tag: in.Tag, Note: note}, emit)
	})
}

func connectToProcess(c *call) error {
	var in selection
	if err := c.readRequest(&in); err != nil {
		return err
	}
	p, err := c.selected(in)
	if err != nil {
		return err
	}
	return c.untilTimeout(func(ctx context.Context) error {
		return c.streamProcess(false, func(emit func(model.Event) error) (int, error) { return c.jobs().Join(ctx, p.ID, emit) })
	})
}

// streamProcess replies with the events of follow. If the call started the process, they share one time-out.
func (c *call) streamProcess(started bool, follow func(emit func(model.Event) error) (signal int, _ error)) error {
	event := func(kind string, fields object) object { return object{"event": object{kind: fields}} }
	return c.keepAlive(event("keepalive", object{}), func(send func(any) error) error {
		var job *model.Job
		signal, err := follow(func(e model.Event) error {
			first := job == nil
			switch job = cmp.Or(e.Job, job); {
			case first:
				c.entry.Job = job.ID
				return send(event("start", object{"pid": job.PID}))
			case len(e.Data) == 0:
				return nil
			case job.Terminal:
				e.Stream = "pty"
			}
			return send(event("data", object{e.Stream: e.Data}))
		})
		switch {
		case err != nil:
			return err
		case job.Interrupted:
			return errcode.Errorf(errcode.WrongState, "the command has ended with its VM")
		case job.TimedOut && started:
			return fmt.Errorf("the command was killed: %w", errDeadline)
		}
		return send(event("end", endOf(job.ExitCode, signal)))
	})
}

func endOf(exitCode, signal int) object {
	status := fmt.Sprint("exit status ", exitCode)
	if signal != 0 {
		exitCode, status = -1, "signal: "+syscall.Signal(signal).String()
	}
	end := object{"exitCode": exitCode, "exited": signal == 0, "status": status}
	if exitCode != 0 {
		end["error"] = status
	}
	return end
}

func listProcesses(c *call) error {
	type listed struct {
		PID    int           `json:"pid"`
		Tag    string        `json:"tag,omitempty"`
		Config processConfig `json:"config"`
	}
	if err := c.decode(&struct{}{}); err != nil {
		return err
	}
	all, err := c.jobs().Processes(c.ctx)
	if err != nil {
		return err
	}
	list := []listed{}
	for _, p := range all {
		note, runs, err := c.jobs().Note(c.ctx, p.ID)
		if err != nil {
			return err
		}
		var config processConfig
		if json.Unmarshal(note, &config) != nil { // it was started in another way
			config = processConfig{Cmd: p.Command}
		}
		if runs {
			list = append(list, listed{p.PID, p.Tag, config})
		}
	}
	return c.send(http.StatusOK, object{"processes": list})
}

func signalProcess(c *call) error {
	var in struct {
		selection
		Signal json.RawMessage `json:"signal"` // a name or a number
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	signal := map[string]syscall.Signal{
		`"SIGNAL_SIGKILL"`: syscall.SIGKILL, "9": syscall.SIGKILL, `"SIGNAL_SIGTERM"`: syscall.SIGTERM, "15": syscall.SIGTERM,
	}[string(in.Signal)]
	if signal == 0 {
		return errcode.Errorf(errcode.Invalid, "the signal is SIGNAL_SIGKILL or SIGNAL_SIGTERM")
	}
	p, err := c.selected(in.selection)
	if err == nil {
		err = c.jobs().Signal(c.ctx, p.ID, int(signal))
	}
	if err == nil && signal == syscall.SIGKILL {
		_, err = c.jobs().Wait(c.ctx, p.ID, killWait)
	}
	return c.sendEmpty(err)
}

func resizeProcess(c *call) error {
	var in struct {
		selection
		PTY *terminal `json:"pty"`
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	p, err := c.selected(in.selection)
	if err == nil && in.PTY != nil {
		err = c.jobs().Resize(c.ctx, p.ID, *in.PTY.size())
	}
	return c.sendEmpty(err)
}

// sendEmpty ends a unary call that has no result.
func (c *call) sendEmpty(err error) error {
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, object{})
}
