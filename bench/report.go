package main

import (
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"unicode/utf8"

	"github.com/moby/sys/mountinfo"
)

const quickWarning = "QUICK RUN at a tiny scale: these figures and verdicts mean nothing."

type report struct {
	setting string
	quick   bool
	results []*result
}

var versionPattern = regexp.MustCompile(`(RELEASE|DEVELOPMENT)\.[\w.-]+|\d+(\.\d+)+`)

// describeSetting names the hardware, and the versions of the tools it finds.
func (s *scope) describeSetting() string {
	filesystem := "an unknown filesystem"
	longest := 0
	for _, m := range must(mountinfo.GetMounts(mountinfo.ParentsFilter(s.dir))) {
		if len(m.Mountpoint) >= longest {
			filesystem, longest = m.FSType, len(m.Mountpoint)
		}
	}
	tools := []string{runtime.Version()}
	for _, command := range []string{
		"minio --version", "mc --version", "rclone version", "s3fs --version",
		"restic version", "git --version", "tar --version", "zstd --version",
	} {
		name, _, _ := strings.Cut(command, " ")
		if version := versionPattern.FindString(s.sh(s.dir, command+" || true")); version != "" {
			tools = append(tools, name+" "+version)
		}
	}
	wsfs, _, _ := strings.Cut(s.run("wsfs", "--version"), "\n")
	return fmt.Sprintf("%d cores of %s, %.0f GiB of memory, Linux %s, %s, MinIO on loopback. %s; %s.",
		runtime.NumCPU(), procField("/proc/cpuinfo", "model name"), procBytes("/proc/meminfo", "MemTotal")/(1<<30),
		strings.TrimSpace(s.run("uname", "-r")), filesystem, wsfs, strings.Join(tools, ", "))
}

func (r report) warning() string {
	if r.quick {
		return "**" + quickWarning + "**\n\n"
	}
	return ""
}

func (r report) heading() string {
	return "# Benchmark\n\n" + r.warning() + r.setting + "\n\n" +
		"Values are medians, with the range of the runs in brackets. A ratio is one of medians.\n" +
		"A peak is judged by its worst run.\n\n"
}

func (r report) summary() string {
	lines := [][]string{{"Row", "Measure", "Result", "Target", "Verdict", "From"}}
	for _, res := range r.results {
		if res.failed {
			lines = append(lines, []string{res.name, "", "", "", "FAILED", ""})
		}
		for _, t := range res.targets {
			lines = append(lines, append(append([]string{res.name}, t.cells()...), t.basis))
		}
	}
	return "## Targets\n\n" + r.warning() + table(lines)
}

func (r report) markdown(chart string) string {
	text := r.heading() + r.summary() + "![Each result against its target](" + chart + ")\n\n"
	for _, res := range r.results {
		text += res.markdown()
	}
	return strings.TrimSuffix(text, "\n")
}

func (t target) cells() []string {
	figure := ""
	if t.measured {
		figure = t.unit.format(t.figure)
	}
	return []string{t.label, figure, t.wanted(), t.verdict()}
}

func (r *result) markdown() string {
	text := "## " + r.name + ": " + r.title + "\n\n"
	if r.failed {
		return text + "FAILED\n\n"
	}
	values := [][]string{append([]string{""}, r.contenders...)}
	runs := make([]string, len(r.contenders))
	for _, metric := range r.metrics {
		line := []string{metric}
		for i, who := range r.contenders {
			cell := ""
			if s, ok := r.series[key{who, metric}]; ok {
				cell, runs[i] = s.String(), fmt.Sprint(len(s.values))
			}
			line = append(line, cell)
		}
		values = append(values, line)
	}
	text += table(append(values, append([]string{"runs"}, runs...)))

	targets := [][]string{{"Measure", "Result", "Target", "Verdict"}}
	for _, t := range r.targets {
		targets = append(targets, t.cells())
	}
	if len(r.targets) > 0 {
		text += table(targets)
	}
	if len(r.notes) > 0 {
		text += strings.Join(r.notes, "\n") + "\n\n"
	}
	return text
}

// table formats a Markdown table that also lines up in a terminal. The first line is the header.
func table(lines [][]string) string {
	widths := make([]int, len(lines[0]))
	for _, line := range lines {
		for i, cell := range line {
			widths[i] = max(widths[i], 3, utf8.RuneCountInString(cell))
		}
	}
	var b strings.Builder
	for n, line := range lines {
		for i, cell := range line {
			fmt.Fprintf(&b, "| %-*s ", widths[i], cell)
		}
		b.WriteString("|\n")
		if n == 0 {
			for _, width := range widths {
				fmt.Fprintf(&b, "| %s ", strings.Repeat("-", width))
			}
			b.WriteString("|\n")
		}
	}
	return b.String() + "\n"
}
