package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
)

type unit int

const (
	count unit = iota
	seconds
	inBytes
	inKiB // bytes, too few to show as MiB
	bytesPerSecond
	percent
	times
)

// scale returns the divisor and the suffix with which to show a value.
func (u unit) scale(value float64) (float64, string) {
	switch u {
	case seconds:
		if value < 1 {
			return 1e-3, " ms"
		}
		return 1, " s"
	case inBytes:
		return 1 << 20, " MiB"
	case inKiB:
		return 1 << 10, " KiB"
	case bytesPerSecond:
		return 1 << 20, " MiB/s"
	case percent:
		return 1, "%"
	case times:
		return 1, " ×"
	}
	return 1, ""
}

func (u unit) format(value float64) string {
	divisor, suffix := u.scale(value)
	return digits(value/divisor) + suffix
}

// digits rounds to three significant digits, or to a whole number if that has more.
func digits(value float64) string {
	if value >= 100 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}

// A series holds one value for each run.
type series struct {
	unit   unit
	values []float64
}

func (s series) median() float64 {
	sorted, n := slices.Sorted(slices.Values(s.values)), len(s.values)
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}

// String gives the median, and with several runs their range.
func (s series) String() string {
	text := s.unit.format(s.median())
	if len(s.values) == 1 {
		return text
	}
	divisor, _ := s.unit.scale(s.median())
	return fmt.Sprintf("%s (%s–%s)", text, digits(slices.Min(s.values)/divisor), digits(slices.Max(s.values)/divisor))
}

type bound string

const (
	atMost  bound = "at most"
	under   bound = "under"
	atLeast bound = "at least"
	over    bound = "over"
)

// A target compares a figure with its goal.
type target struct {
	label    string
	measured bool   // false if a contender was left out
	basis    string // the series behind the figure
	unit     unit
	figure   float64
	bound    bound
	goal     float64
}

func (t target) met() bool {
	if !t.measured || math.IsInf(t.figure, 0) {
		return false
	}
	switch t.bound {
	case atMost:
		return t.figure <= t.goal
	case under:
		return t.figure < t.goal
	case atLeast:
		return t.figure >= t.goal
	}
	return t.figure > t.goal
}

func (t target) verdict() string {
	switch {
	case !t.measured:
		return "not run"
	case t.met():
		return "met"
	}
	return "MISSED"
}

// margin is the factor by which the figure is better than its goal, so it is
// below 1 for a loss.
func (t target) margin() float64 {
	if t.bound == atMost || t.bound == under {
		return t.goal / t.figure
	}
	return t.figure / t.goal
}

func (t target) wanted() string { return string(t.bound) + " " + t.unit.format(t.goal) }

type key struct{ who, metric string }

// A result is all that one row measured.
type result struct {
	name, title string
	failed      bool
	series      map[key]series
	contenders  []string // in the order of their first values, as are the metrics
	metrics     []string
	targets     []target
	notes       []string
}

func (r *result) add(k key, u unit, value float64) {
	if r.series == nil {
		r.series = map[key]series{}
	}
	r.series[k] = series{u, append(r.series[k].values, value)}
	if !slices.Contains(r.contenders, k.who) {
		r.contenders = append(r.contenders, k.who)
	}
	if !slices.Contains(r.metrics, k.metric) {
		r.metrics = append(r.metrics, k.metric)
	}
}

func (r *result) notef(format string, args ...any) {
	r.notes = append(r.notes, fmt.Sprintf(format, args...))
}

// ratio sets a target for one median divided by another.
func (r *result) ratio(label string, dividend, divisor key, b bound, goal float64) {
	t := target{label: label, unit: times, bound: b, goal: goal}
	if x, y := r.series[dividend], r.series[divisor]; x.values != nil && y.values != nil {
		t.measured, t.figure = true, x.median()/y.median()
		t.basis = fmt.Sprintf("%s %v ÷ %s %v", dividend.who, x, divisor.who, y)
	}
	r.targets = append(r.targets, t)
}

// limit sets a target for a median.
func (r *result) limit(label string, k key, b bound, goal float64) {
	r.absolute(label, k, b, goal, series.median)
}

// ceiling sets a target for the largest value, for a budget that must be met on every run.
func (r *result) ceiling(label string, k key, b bound, goal float64) {
	r.absolute(label, k, b, goal, func(s series) float64 { return slices.Max(s.values) })
}

func (r *result) absolute(label string, k key, b bound, goal float64, figure func(series) float64) {
	s := r.series[k]
	t := target{label: label, unit: s.unit, bound: b, goal: goal}
	if s.values != nil {
		t.measured, t.figure, t.basis = true, figure(s), fmt.Sprint(k.who, " ", s)
	}
	r.targets = append(r.targets, t)
}
