package agent

import "testing"

func TestOnlyAKernelThatIgnoresFreePagesGivesALayout(t *testing.T) {
	const note, logged = "0x0000000001a2b000 1024\n", "<6>mem auto-init: stack:all(zero), heap alloc:on, heap free:"
	for name, c := range map[string]struct {
		note, log, cmdline string
		want               uint64
	}{
		"ordinary":            {note, logged + "off\n", "quiet", 0x1a2b000},
		"clears free pages":   {note, logged + "on\n", "quiet", 0},
		"does not say":        {note, "", "quiet", 0},
		"poisons free pages":  {note, logged + "off\n", "quiet page_poison=1", 0},
		"poisons, with a -":   {note, logged + "off\n", "page-poison=on", 0},
		"without crash dumps": {"", logged + "off\n", "quiet", 0},
	} {
		if got := layoutOf(c.note, c.log, c.cmdline).Address; got != c.want {
			t.Errorf("%s: got %#x, want %#x", name, got, c.want)
		}
	}
}
