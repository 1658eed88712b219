package build

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"wsfs/internal/base/buildfile"
	"wsfs/internal/base/errcode"
)

// maxInstructions bounds a Dockerfile, and so the checkpoints that one build makes.
const maxInstructions = 1000

// instruction is one instruction of a Dockerfile. Its variables are not expanded.
type instruction struct {
	line     int
	text     string // as it is written
	name     string // in upper case
	flags    map[string]string
	args     []string // for ENV, three for each variable: name, value and separator
	isJSON   bool
	heredocs []parser.Heredoc

	// One of a Recipe has these, besides its line and text.
	given   *Step
	archive string // the directory of the context that has its files
}

// at adds the instruction's place to an error.
func (in instruction) at(err error) error {
	if in.given != nil {
		return &StepError{in.line, err}
	}
	return fmt.Errorf("Dockerfile, line %d: %s: %w", in.line, in.name, err) //nolint:staticcheck // it is a file's name
}

func invalid(format string, args ...any) error {
	return errcode.Errorf(errcode.Invalid, format, args...)
}

// supported has the instructions that a build carries out, with their flags.
var supported = map[string][]string{
	"FROM": {"platform"}, "RUN": nil, "COPY": {"chown", "chmod", "link"},
	"ENV": nil, "ARG": nil, "USER": nil, "WORKDIR": nil, "SHELL": nil,
}

// ignored has the instructions that mean nothing for a sandbox, with the reasons.
var ignored = map[string]string{
	"CMD":         "--start keeps a command running",
	"ENTRYPOINT":  "--start keeps a command running",
	"HEALTHCHECK": "--ready waits for a server",
	"EXPOSE":      "ports are exposed for each sandbox",
	"LABEL":       "--label labels the checkpoint",
	"MAINTAINER":  "--label labels the checkpoint",
	"STOPSIGNAL":  "a sandbox has no main process",
	"VOLUME":      "a sandbox keeps its whole disk",
}

// refused has the other instructions of Docker's, with what to do in their place.
var refused = map[string]string{
	"ADD":     "use COPY for files, and RUN to download or unpack",
	"ONBUILD": "a checkpoint cannot be the base of another build",
}

const oneStage = "a build has only one stage; build this file with Docker, and add the result with `snapd image load`"

// refusedFlags says what to do in place of the flags that are common in Dockerfiles.
var refusedFlags = map[string]string{
	"from":    oneStage,
	"mount":   "leave out a cache, COPY the files of a bind mount, and give a secret with --secret",
	"network": "--egress says what the steps may reach",
}

// dockerfile is a Dockerfile with one stage, and only instructions that are supported or ignored.
type dockerfile struct {
	escape  rune
	globals []instruction // each ARG before FROM
	from    instruction
	body    []instruction
}

func parse(text string) (file dockerfile, err error) {
	if text, err = buildfile.Text("Dockerfile", strings.NewReader(text)); err != nil {
		return file, err
	}
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil && strings.Contains(err.Error(), "unterminated heredoc") {
		err = fmt.Errorf("%w; its last line must be the closing word alone, without spaces", err)
	}
	if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 && len(located.Locations[0]) > 0 {
		return file, invalid("Dockerfile, line %d: %.300v", max(1, located.Locations[0][0].Start.Line), err)
	} else if err != nil {
		return file, invalid("Dockerfile: %.300v", err)
	} else if len(parsed.AST.Children) > maxInstructions {
		return file, invalid("a Dockerfile may have %d instructions", maxInstructions)
	}
	file.escape = parsed.EscapeToken
	for _, node := range parsed.AST.Children {
		in, err := instructionOf(node)
		if err == nil {
			err = file.add(in)
		}
		if err != nil {
			return file, in.at(err)
		}
	}
	if file.from.name == "" {
		return file, invalid("the Dockerfile has no FROM")
	}
	return file, nil
}

func (f *dockerfile) add(in instruction) error {
	switch begun := f.from.name != ""; {
	case in.name == "FROM" && begun:
		return invalid(oneStage)
	case in.name == "FROM":
		f.from = in
	case begun:
		f.body = append(f.body, in)
	case in.name == "ARG":
		f.globals = append(f.globals, in)
	default:
		return invalid("only ARG may come before FROM")
	}
	return nil
}

func instructionOf(node *parser.Node) (instruction, error) {
	in := instruction{
		line: node.StartLine, text: strings.TrimSpace(node.Original), name: strings.ToUpper(node.Value),
		flags: map[string]string{}, isJSON: node.Attributes["json"], heredocs: node.Heredocs,
	}
	for arg := node.Next; arg != nil; arg = arg.Next {
		in.args = append(in.args, arg.Value)
	}
	flags, isSupported := supported[in.name]
	switch {
	case ignored[in.name] != "":
		return in, nil
	case refused[in.name] != "":
		return in, invalid("this instruction is not supported; %s", refused[in.name])
	case !isSupported:
		in.name = fmt.Sprintf("%+.40q", node.Value)
		return in, invalid("there is no such instruction")
	}
	for _, flag := range node.Flags {
		name, value, _ := strings.Cut(strings.TrimPrefix(flag, "--"), "=")
		if !slices.Contains(flags, name) {
			return in, invalid("the flag %.40q is not supported; %s", "--"+name, cmp.Or(refusedFlags[name], "leave it out"))
		}
		in.flags[name] = value
	}
	return in, in.checkArgs()
}

func (in instruction) checkArgs() error {
	switch n := len(in.args); {
	case n == 0:
		return invalid("it needs an argument")
	case in.name == "FROM" && n != 1 && (n != 3 || !strings.EqualFold(in.args[1], "AS")):
		return invalid("write FROM IMAGE, or FROM IMAGE AS NAME")
	case in.name == "COPY" && n < 2:
		return invalid("it needs a source and a destination")
	case in.name == "COPY" && len(in.heredocs) > 0:
		return invalid("a here-document is supported only in RUN; write RUN cat <<EOF >FILE")
	case in.name == "SHELL" && !in.isJSON:
		return invalid(`write it as a list, such as ["/bin/bash", "-c"]`)
	}
	return nil
}
