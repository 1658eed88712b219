package mcp

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"

	"wsfs/client"
)

// advised is an error in the terms of these tools, which says what to do next.
type advised string

func (a advised) Error() string { return string(a) }

func advise(format string, args ...any) error { return advised(fmt.Sprintf(format, args...)) }

// explain returns the cause of an error, and what a model can do about it.
func (c Caller) explain(err error) string {
	if own, ok := errors.AsType[advised](err); ok {
		return string(own)
	}
	return cause(err) + "\n" + c.advice(client.CodeOf(err))
}

// cause returns the text of an error, without advice that names a command or flag.
func cause(err error) string {
	switch client.CodeOf(err) {
	case "", client.CodeNoFile, client.CodeIsDirectory, client.CodeNotDirectory, client.CodeSpecialFile, client.CodePermission, client.CodeReadOnly:
		return err.Error() // it has none of that, and may have a path that looks like it
	}
	return withoutCommands(err.Error())
}

var (
	flagsAsArguments = strings.NewReplacer(" --exclude", " the argument exclude", " --path ", " the argument paths ", " --base", " the argument base")
	forCommandLine   = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile("`(snapd|wsfs) |(^| )--[a-z]") })
	quotation        = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?s)"(\\.|[^"\\])*"`) })
)

// withoutCommands drops the clauses of a message, after the first, that name a command or a flag. It keeps
// a cause that follows one, and leaves alone all that is quoted, which is a user's text.
func withoutCommands(message string) string {
	var quoted []string // stand-ins and their texts, in turn
	message = quotation().ReplaceAllStringFunc(message, func(text string) string {
		quoted = append(quoted, fmt.Sprintf(`"%d"`, len(quoted)), text)
		return quoted[len(quoted)-2]
	})
	clauses := strings.Split(strings.ReplaceAll(flagsAsArguments.Replace(message), ": `", "; `"), "; ")
	message = clauses[0]
	for _, clause := range clauses[1:] {
		if advice, reason, hasReason := strings.Cut(clause, ": "); !forCommandLine().MatchString(advice) {
			message += "; " + clause
		} else if hasReason {
			message += ": " + reason
		}
	}
	return strings.NewReplacer(quoted...).Replace(message)
}

func (c Caller) advice(code client.Code) string {
	switch code {
	case client.CodeInvalid:
		return "Correct the arguments, and call the tool again."
	case client.CodeNotFound:
		if c.confined() {
			return "Call list to see the jobs and snapshots that exist. If the sandbox itself is gone, tell the user."
		}
		return "Call list to see the sandboxes that exist, or with a sandbox for its jobs and snapshots. create makes a new sandbox."
	case client.CodeExists:
		return "Give another name, or go on with the one that exists."
	case client.CodeUnauthorized:
		return "Ask the user to correct the API key in this MCP server's settings."
	case client.CodeForbidden:
		return "The operator does not allow this, so do not try it again. Do without it, or ask the user."
	case client.CodeBusy, client.CodeUnavailable:
		return "Try again in a few seconds. If it keeps failing, tell the user."
	case client.CodeWrongState:
		return "Try again, which wakes a paused sandbox. If that fails too, call list to see its state, and tell the user."
	case client.CodeLimit:
		return "Ask for less, or give up what you have made and no longer need, and try again. Otherwise tell the user."
	case client.CodeNoCommand, client.CodeCannotRun:
		return "Check with read that the directory exists, and that the image has /bin/sh."
	case client.CodeNoFile, client.CodeNotDirectory:
		return "Call read on the parent directory to see what it has. write makes a new file."
	case client.CodeIsDirectory:
		return "Give the path of a file. read lists a directory."
	case client.CodeSpecialFile:
		return "Use run for pipes, sockets and devices."
	case client.CodePermission, client.CodeReadOnly:
		return "Use another path, such as one in the workspace. run with `ls -ld PATH` shows an owner and a mode."
	case client.CodeNoSpace:
		return "Remove files with run, and try again."
	}
	return "It may have taken effect all the same, so check with list or read before you try again. If it keeps failing, tell the user."
}
