package main

import "testing"

func TestSeries(t *testing.T) {
	for want, s := range map[string]series{
		"7":                    {count, []float64{7}},
		"2 s (0.5–30)":         {seconds, []float64{30, 0.5, 2}},
		"250 ms (100–1500)":    {seconds, []float64{0.3, 1.5, 0.1, 0.2}},
		"2048 MiB (1024–3072)": {inBytes, []float64{1 << 30, 3 << 30}},
	} {
		if got := s.String(); got != want {
			t.Errorf("%v is shown as %q, want %q", s.values, got, want)
		}
	}
}

func TestVerdicts(t *testing.T) {
	var r result
	fast, slow, zero, absent := key{"fast", "t"}, key{"slow", "t"}, key{"zero", "t"}, key{"absent", "t"}
	for _, value := range []float64{2, 1, 50} {
		r.add(fast, seconds, value)
	}
	r.add(slow, seconds, 6)
	r.add(zero, seconds, 0)

	// Each label is the verdict that is due.
	r.ratio("met", slow, fast, atMost, 3)
	r.ratio("met", slow, fast, atLeast, 3)
	r.ratio("met", slow, fast, over, 2)
	r.ratio("MISSED", slow, fast, under, 3)
	r.ratio("MISSED", slow, fast, over, 3)
	r.ratio("MISSED", slow, fast, atMost, 2.999)
	r.ratio("MISSED", slow, fast, atLeast, 20)
	r.ratio("MISSED", slow, zero, atLeast, 20)
	r.ratio("MISSED", zero, zero, atMost, 1)
	r.ratio("not run", fast, absent, atMost, 3)
	r.limit("met", fast, under, 10)
	r.limit("not run", absent, under, 10)
	r.ceiling("MISSED", fast, under, 10)
	for i, target := range r.targets {
		if got := target.verdict(); got != target.label {
			t.Errorf("target %d, %v for %s: got %s, want %s", i, target.figure, target.wanted(), got, target.label)
		}
	}
}

func TestMargin(t *testing.T) {
	for b, want := range map[bound]float64{atMost: 4, under: 4, atLeast: 0.25, over: 0.25} {
		if got := (target{figure: 2, bound: b, goal: 8}).margin(); got != want {
			t.Errorf("2 for a goal of %s 8 has the margin %v, want %v", b, got, want)
		}
	}
}
