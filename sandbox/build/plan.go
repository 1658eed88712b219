package build

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

const (
	// cacheVersion goes into the name of each step. Raise it when a step's result changes.
	cacheVersion = 1

	// maxVariableBytes bounds the variables together, since each ENV can double them.
	maxVariableBytes = 64 << 10
	// maxExpandedBytes bounds what a word, and an instruction, may become.
	maxExpandedBytes = 16 << 20

	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	root        = "0:0"
	platform    = "linux/" + runtime.GOARCH
)

// plan is all that a build has to do.
type plan struct {
	steps []step
	notes []Event

	config     model.ImageConfig // of the result
	configured string            // names the checkpoint of the last step's files, with config
	dir        string            // the last WORKDIR
	fresh      bool              // what comes next is made again, although it may be kept
}

// step is an instruction that changes files.
type step struct {
	instruction
	action
	checkpoint string // the name of its result
	fresh      bool   // it runs, although its result may be kept
}

// action is what a step does. It has all that the result depends on, besides the steps before.
type action struct {
	User    string
	NewUser bool // the step before had another
	Dir     string

	// A step with neither only makes Dir.
	Run  *runAction
	Copy *copyAction
}

type runAction struct {
	Argv   []string
	Env    map[string]string
	Script string // is written to scriptPath first
	User   string `json:",omitempty"` // replaces the step's
}

// scriptPath is on no disk, so no checkpoint has it.
const scriptPath = "/dev/shm/snapd-build-script"

var isStepName = regexp.MustCompile(`^step-[0-9a-f]{32}$`).MatchString

func stepName(dependsOn ...any) string {
	hash := sha256.New()
	_ = json.NewEncoder(hash).Encode(dependsOn) // all are plain values
	return fmt.Sprintf("step-%.16x", hash.Sum(nil))
}

// planner follows the instructions without running them.
type planner struct {
	plan
	spec  Spec
	file  dockerfile
	lexer *shell.Lex

	globals, args, env map[string]string
	declared           map[string]bool // by any ARG
	overridden         []string        // the variables that --env and --secret set
	shell              []string
	last               string // the name of the last step
}

// newPlanner reads the instructions up to FROM, and returns the image that it names.
func newPlanner(spec Spec, file dockerfile) (p *planner, image string, err error) {
	p = &planner{spec: spec, file: file, lexer: shell.NewLex(file.escape), declared: map[string]bool{}, shell: []string{"/bin/sh", "-c"}}
	p.args, p.env, p.fresh = map[string]string{}, map[string]string{}, spec.NoCache
	if spec.Recipe != nil {
		return p, spec.Image, nil
	}
	for _, machine := range []string{"BUILD", "TARGET"} {
		p.args[machine+"PLATFORM"], p.args[machine+"OS"], p.args[machine+"ARCH"] = platform, "linux", runtime.GOARCH
	}
	for _, in := range file.globals {
		if err := p.follow(in, nil); err != nil {
			return nil, "", in.at(err)
		}
	}
	if image, err = p.image(file.from); err != nil {
		return nil, "", file.from.at(err)
	}
	p.globals, p.args = p.args, map[string]string{}
	return p, image, nil
}

func (p *planner) image(from instruction) (string, error) {
	words, err := p.expand(from.args[0], from.flags["platform"])
	switch {
	case err != nil:
		return "", err
	case words[0] == "" || words[0] == "scratch":
		return "", invalid("it needs an image, such as busybox:host")
	case words[1] != "" && words[1] != platform:
		return "", invalid("sandboxes here are %s, not %.40q", platform, words[1])
	}
	return words[0], nil
}

// finish follows the instructions after FROM.
func (p *planner) finish(base sandbox.Preview, files *contextFiles) (plan, error) {
	s := base.Sandbox
	// The egress counts because some commands, such as apt-get update, succeed without the network.
	p.last = stepName(cacheVersion, base.ImageID, s.Image, s.DiskBytes, s.WorkspaceMode, p.spec.WorkspacePath, s.Mounts,
		settings(p.spec.Env), slices.Sorted(slices.Values(s.Secrets)), slices.Sorted(slices.Values(s.Egress)))
	p.overridden = slices.Concat(s.EnvNames, base.SecretVariables)
	p.config, p.dir = base.Config, path.Join("/", base.Config.WorkDir)
	if recipe := p.spec.Recipe; recipe != nil {
		p.config.User, p.dir = cmp.Or(recipe.User, p.config.User), base.WorkDir
		p.config.WorkDir, p.last = p.dir, stepName(p.last, p.config.User, p.spec.AddUser)
	} else if p.spec.AddUser != "" {
		p.last = stepName(p.last, p.spec.AddUser)
	}
	p.env["PATH"] = defaultPath
	for _, setting := range base.Config.Env {
		if name, value, ok := strings.Cut(setting, "="); ok && name != "" {
			p.env[name] = value
		}
	}
	for _, in := range p.file.body {
		if err := p.follow(in, files); err != nil {
			return plan{}, in.at(err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(p.spec.Args)) {
		if !p.declared[name] {
			p.notes = append(p.notes, Event{Note: fmt.Sprintf("--build-arg %.100q is ignored: no ARG has that name", name)})
		}
	}
	p.config.User, p.config.Env = cmp.Or(p.spec.User, p.config.User), settings(p.env)
	p.configured = stepName(p.last, p.config)
	return p.plan, nil
}

func settings(variables map[string]string) (list []string) {
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		list = append(list, name+"="+variables[name])
	}
	return list
}

func (p *planner) follow(in instruction, files *contextFiles) error {
	if in.given != nil {
		return p.followGiven(in, files)
	}
	switch in.name {
	case "ARG":
		return p.declare(in.args)
	case "ENV":
		return p.setEnv(in.args)
	case "SHELL":
		p.shell = in.args
	case "USER":
		words, err := p.expand(in.args[0])
		if err != nil {
			return err
		}
		p.config.User = words[0]
	case "WORKDIR":
		words, err := p.expand(in.args[0])
		if err != nil {
			return err
		}
		p.setDir(in, words[0])
	case "RUN":
		p.add(in, action{Run: p.run(in)})
	case "COPY":
		c, err := p.copy(in, files)
		if err != nil {
			return err
		}
		p.add(in, action{Copy: c})
	default:
		p.notes = append(p.notes, Event{Line: in.line, Note: in.name + " is ignored: " + ignored[in.name]})
	}
	return nil
}

func (p *planner) setDir(in instruction, dir string) {
	p.dir = p.absolute(dir)
	p.config.WorkDir = p.dir
	p.add(in, action{})
}

func (p *planner) add(in instruction, a action) {
	a.User, a.Dir = cmp.Or(p.config.User, "0"), p.dir
	a.NewUser = in.given == nil && (len(p.steps) == 0 || p.steps[len(p.steps)-1].User != a.User)
	p.last = stepName(p.last, a)
	p.steps = append(p.steps, step{in, a, p.last, p.fresh})
}

func (p *planner) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(p.dir, name)
}

// variables returns what words are expanded with. ENV outranks ARG.
func (p *planner) variables() map[string]string {
	all := maps.Clone(p.args)
	maps.Copy(all, p.env)
	return all
}

// expand removes the quotes of words, and replaces their variables.
func (p *planner) expand(words ...string) (expanded []string, err error) {
	variables, total := p.variables(), 0
	env := shell.EnvsFromSlice(settings(variables))
	for _, word := range words {
		size := 0
		for name, value := range variables {
			if strings.Contains(word, name) {
				size = max(size, len(value))
			}
		}
		if longest(word, size) > maxExpandedBytes {
			return nil, invalid("a word has too many variables; split it over several instructions")
		}
		if word, _, err = p.lexer.ProcessWord(word, env); err != nil {
			return nil, invalid("%.300v", err)
		} else if len(word) > maxVariableBytes {
			return nil, invalid("a word has more than %d bytes", maxVariableBytes)
		}
		if total += len(word); total > maxExpandedBytes {
			return nil, invalid("its words have more than %d bytes", maxExpandedBytes)
		}
		expanded = append(expanded, word)
	}
	return expanded, nil
}

var replacesAll = regexp.MustCompile(`\$\{[^}:/]*//`)

// longest bounds the expansion of a word, whose variables have at most size bytes each. The form
// ${NAME//A/B} can repeat B for each byte of a variable.
func longest(word string, size int) float64 {
	repeats := math.Pow(float64(size+1), float64(len(replacesAll.FindAllStringIndex(word, -1))))
	return float64(len(word)+strings.Count(word, "$")*size) * repeats
}

func (p *planner) declare(args []string) error {
	for _, arg := range args {
		name, fallback, hasFallback := strings.Cut(arg, "=")
		value, known := p.spec.Args[name]
		if !known && hasFallback {
			words, err := p.expand(fallback)
			if err != nil {
				return err
			}
			value, known = words[0], true
		} else if !known {
			value, known = p.globals[name]
		}
		if p.declared[name] = true; known {
			if err := p.set(p.args, name, value); err != nil {
				return err
			}
		}
	}
	return nil
}

// setEnv expands all values before it sets any.
func (p *planner) setEnv(args []string) error {
	words, err := p.expand(args...)
	for variable := range slices.Chunk(words, 3) {
		err = cmp.Or(err, p.set(p.env, variable[0], variable[1]))
	}
	return err
}

func (p *planner) set(variables map[string]string, name, value string) error {
	if name == "" || strings.Contains(name, "=") || strings.Contains(value, "\x00") {
		return invalid("a variable needs a name without '=', and holds no NUL")
	}
	if variables[name] = value; len(strings.Join(settings(p.variables()), "")) > maxVariableBytes {
		return invalid("the variables may have %d bytes together", maxVariableBytes)
	}
	return nil
}

func (p *planner) run(in instruction) *runAction {
	r := &runAction{Argv: in.args, Env: p.variables()}
	for _, name := range p.overridden {
		delete(r.Env, name)
	}
	if in.isJSON {
		return r
	}
	script := in.args[0]
	if len(in.heredocs) == 1 && parser.MustParseHeredoc(script) != nil && len(strings.Fields(script)) == 1 {
		if script = in.heredocs[0].Content; in.heredocs[0].Chomp {
			script = parser.ChompHeredocContent(script)
		}
		if first, _, _ := strings.Cut(script, "\n"); strings.HasPrefix(first, "#!") {
			r.Argv, r.Script = append(strings.Fields(first[2:]), scriptPath), script
			return r
		}
	} else {
		for _, doc := range in.heredocs {
			script += "\n" + doc.Content + doc.Name
		}
	}
	r.Argv = append(slices.Clone(p.shell), script)
	return r
}

func (p *planner) copy(in instruction, files *contextFiles) (*copyAction, error) {
	words, err := p.expand(append([]string{in.flags["chown"], in.flags["chmod"]}, in.args...)...)
	if err != nil {
		return nil, err
	}
	c, err := p.newCopy(words[len(words)-1], words[0], words[1])
	if err != nil {
		return nil, err
	}
	if err := c.choose(files, words[2:len(words)-1]); err != nil {
		return nil, err
	}
	if c.sources == 0 {
		p.notes = append(p.notes, Event{Line: in.line, Note: "COPY matches no file"})
	}
	return c, nil
}

func (p *planner) newCopy(to, owner, mode string) (*copyAction, error) {
	c := &copyAction{To: p.absolute(to), Owner: owner, IntoDir: strings.HasSuffix(to, "/") || path.Base(to) == "."}
	if _, err := strconv.ParseUint(owner, 10, 32); err == nil {
		c.Owner += ":" + owner
	}
	if mode != "" {
		bits, err := strconv.ParseUint(mode, 8, 32)
		if err != nil || bits&^0o1777 != 0 {
			return nil, invalid("--chmod takes an octal mode without set-ID bits, such as 755; RUN chmod can set any other")
		}
		c.Mode = new(uint32(bits))
	}
	return c, nil
}
