package fakevm

import (
	"encoding/json"
	"slices"
)

// An interpreter puts each run in front of its own command, between two marks. The last
// command of its job is therefore always the interpreter's.

// markCommand prints its argument on both streams. No script can name it.
const markCommand = " mark"

// eventMark is the variable that has the mark of a cell's events.
const eventMark = " event"

var interpreter = command{"python3"}

func (p process) interpret() error {
	line, ok, err := p.job.readLine()
	if err != nil || !ok {
		return err
	}
	p.job.Todo = []command{interpreter}
	var run struct{ Begin, End, Event, Code string }
	if json.Unmarshal([]byte(line), &run) == nil {
		p.job.Vars[eventMark] = run.Event
		p.job.prepend(append(parseScript(run.Code), command{markCommand, run.End})...)
		p.args = []string{run.Begin}
		return p.mark()
	}
	return nil // the line is empty, or its sender was cut off
}

func (p process) mark() error {
	p.job.write(stderr, []byte(p.arg(0)))
	p.job.write(stdout, []byte(p.arg(0)))
	return nil
}

func (p process) event() error {
	return p.printf("%s%s%[1]s\n", p.job.Vars[eventMark], p.line(0))
}

func (j *job) isInterpreter() bool {
	return len(j.Todo) > 0 && slices.Equal(j.Todo[len(j.Todo)-1], interpreter)
}

// abortRun skips to the end of an interpreter's run, and reports whether there was one.
func (j *job) abortRun() bool {
	end := slices.IndexFunc(j.Todo, func(c command) bool { return c[0] == markCommand })
	if end >= 0 {
		j.Todo, j.WakeAt = j.Todo[end:], 0
	}
	return end >= 0
}
