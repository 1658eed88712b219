package deploy

import (
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"wsfs/internal/testenv"
	"wsfs/sandbox/vmm"
)

const unitFile = "wsfs-snapd.service"

// object has the parts of a manifest that our programs must agree with.
type object struct {
	Kind     string
	Metadata struct{ Name string }
	Spec     struct {
		Template struct{ Spec pod }
		Scopes   struct {
			Match []struct{ Values []string } `yaml:"matchExpressions"`
		} `yaml:"scopeSelector"`
	}
}

type pod struct {
	Priority   string `yaml:"priorityClassName"`
	Containers []container
	Volumes    []struct {
		Name     string
		HostPath struct{ Path string } `yaml:"hostPath"`
	}
}

type container struct {
	Image         string
	Command, Args []string
	Env           []struct{ Name, Value string }
	Ports         []struct {
		Name   string
		Number string `yaml:"containerPort"`
	}
	Startup   probe `yaml:"startupProbe"`
	Readiness probe `yaml:"readinessProbe"`
	Liveness  probe `yaml:"livenessProbe"`
	Lifecycle struct {
		PreStop struct{ Exec struct{ Command []string } } `yaml:"preStop"`
	}
	Mounts []struct {
		Name string
		Path string `yaml:"mountPath"`
	} `yaml:"volumeMounts"`
}

type probe struct {
	Get struct{ Path, Port string } `yaml:"httpGet"`
}

func objects() (all []object) {
	for _, name := range append(must(filepath.Glob("kubernetes/*.yaml")), must(filepath.Glob("kubernetes/*/*.yaml"))...) {
		for documents := yaml.NewDecoder(strings.NewReader(read(name))); ; {
			var o object
			if err := documents.Decode(&o); errors.Is(err, io.EOF) {
				break
			} else if must(0, err); o.Kind != "Kustomization" {
				all = append(all, o)
			}
		}
	}
	return all
}

func matches(pattern, text string) (found []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}

// settings returns each command line that runs one of our programs, and the
// variables that are set for them.
func settings() (commands [][]string, variables []string) {
	for _, o := range objects() {
		for _, c := range o.Spec.Template.Spec.Containers {
			if c.Image != "wsfs" {
				continue
			}
			commands = append(commands, slices.Concat(c.Command, c.Args))
			if stop := c.Lifecycle.PreStop.Exec.Command; stop != nil {
				commands = append(commands, stop)
			}
			for _, v := range c.Env {
				if !strings.Contains(strings.Join(c.Args, " "), "$("+v.Name+")") {
					variables = append(variables, v.Name)
				}
			}
		}
	}
	unit, image := read(unitFile), read("Containerfile")
	for _, line := range slices.Concat(matches(`(?m)^Exec\w+=-?/usr/local/bin/([^$\n]+)`, unit), matches(`(?m)^ +(snapd [^;]+);`, image)) {
		commands = append(commands, strings.Fields(line))
	}
	var command []string
	must(0, json.Unmarshal([]byte(matches(`(?m)^CMD (.*)`, image)[0]), &command))
	return append(commands, command), slices.Concat(variables, matches(`(?m)^ENV (\w+)=`, image), matches(`(?m)^(\w+)=`, read("store.env")),
		slices.DeleteFunc(matches(`(?m)^Environment=(\w+)=`, unit), func(name string) bool { return strings.Contains(unit, "$"+name) }))
}

func TestTheProgramsKnowEverySetting(t *testing.T) {
	commands, variables := settings()
	if len(commands) < 8 || len(variables) < 15 {
		t.Fatalf("found only %q and %q", commands, variables)
	}
	// --help is answered after the command has been found, and its flags parsed.
	try := func(command []string) (string, error) {
		if command[0] == "wsfs-init" {
			command = command[1:]
		}
		out, err := exec.CommandContext(t.Context(), testenv.Binary(t, command[0]), slices.Concat(command[1:], []string{"--help"})...).CombinedOutput()
		return string(out), err
	}
	for _, command := range commands {
		if out, err := try(command); err != nil {
			t.Errorf("%q: %v\n%s", command, err, out)
		}
	}
	for _, wrong := range [][]string{{"snapd", "drian"}, {"snapd", "serve", "--lisen=:1"}, {"wsfs-csi", "--node=a"}} {
		if _, err := try(wrong); err == nil {
			t.Errorf("%q passes", wrong)
		}
	}

	var source strings.Builder
	for _, dir := range []string{"../cmd", "../internal", "../sandbox"} {
		must(0, filepath.WalkDir(dir, func(name string, _ fs.DirEntry, err error) error {
			if strings.HasSuffix(name, ".go") && !strings.HasSuffix(name, "_test.go") && !strings.Contains(name, "/testenv/") {
				source.WriteString(read(name))
			}
			return err
		}))
	}
	readBySDK := []string{"AWS_ENDPOINT_URL", "AWS_REGION"}
	for _, name := range variables {
		if !strings.Contains(source.String(), `"`+name+`"`) && !slices.Contains(readBySDK, name) {
			t.Errorf("no program reads the variable %s", name)
		}
	}
}

func TestJournalsOutliveTheirPods(t *testing.T) {
	onHost := map[string]bool{}
	for _, o := range objects() {
		if o.Kind != "DaemonSet" {
			continue
		}
		p := o.Spec.Template.Spec
		for _, variable := range p.Containers[0].Env {
			for _, mount := range p.Containers[0].Mounts {
				for _, volume := range p.Volumes {
					if variable.Name == "WSFS_STATE_DIR" && variable.Value == mount.Path && mount.Name == volume.Name && volume.HostPath.Path != "" {
						onHost[volume.HostPath.Path] = true
					}
				}
			}
		}
	}
	if len(onHost) != 2 {
		t.Errorf("snapd and the node plugin must each have a state directory on the host; found %v", onHost)
	}
}

func TestAQuotaCoversEachPriorityClass(t *testing.T) {
	var covered []string
	for _, o := range objects() {
		for _, match := range o.Spec.Scopes.Match {
			covered = append(covered, match.Values...)
		}
	}
	for _, o := range objects() {
		class := o.Spec.Template.Spec.Priority
		if o.Kind == "DaemonSet" && class != "system-node-critical" {
			t.Errorf("the kubelet may evict %s, whose class is %q", o.Metadata.Name, class)
		}
		if strings.HasPrefix(class, "system-") && !slices.Contains(covered, class) {
			t.Errorf("no quota covers %s, the class of %s", class, o.Metadata.Name)
		}
	}
}

// TestConformance runs this baseline on both drivers.
func TestTheCPUModelSuitsBothDrivers(t *testing.T) {
	if got := matches(`--cpu-model=(\S+)`, read("kubernetes/snapd.yaml")); !slices.Equal(got, []string{vmm.BaselineV2}) {
		t.Errorf("snapd's pods have the CPU model %q", got)
	}
}
