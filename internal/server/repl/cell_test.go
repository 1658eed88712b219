package repl

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/sandbox/model"
)

const testMark = "\x1eevent 7 "

// transcript feeds stdout to a cellReader, and notes its events.
type transcript struct {
	reader         cellReader
	stdout, stderr []string
	results        int
}

func newTranscript() *transcript {
	t := &transcript{}
	t.reader = cellReader{mark: []byte(testMark), emit: func(e Event) {
		switch {
		case e.Stdout != "":
			t.stdout = append(t.stdout, e.Stdout)
		case e.Stderr != "":
			t.stderr = append(t.stderr, e.Stderr)
		case e.Result != nil:
			t.results++
		}
	}}
	return t
}

func (t *transcript) add(text string, last bool) {
	t.reader.take(0, &capture{kept: []byte(text), begun: true, ended: last})
}

func framed(event string) string {
	var lines strings.Builder
	for piece := range slices.Chunk([]byte(event), 4000) {
		lines.WriteString(testMark + string(piece) + "\n")
	}
	return lines.String() + testMark + "\n"
}

func FuzzCellReader(f *testing.F) {
	f.Add("no newline", uint8(0))
	f.Add("\x1eevent 8 {\"result\":{}}\n\x1eevent 8 \n\x1eevent ", uint8(5))
	f.Add(testMark+"{", uint8(1))
	f.Fuzz(func(t *testing.T, text string, size uint8) {
		c := newTranscript()
		stream := text + testMark + `{"result"` + "\n" + text + framed(":{}}") + text
		for piece := range slices.Chunk([]byte(stream), int(size)+1) {
			c.add(string(piece), false)
		}
		c.add("", true)
		if got := strings.Join(c.stdout, ""); !strings.Contains(text, testMark) && (got != text+text+text || c.results != 1) {
			t.Fatalf("got %q and %d results", got, c.results)
		}
	})
}

func TestTextWaitsBrieflyForTheEndOfItsLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newTranscript()
		for _, piece := range []string{"a", "b\nc", "\xc3", "wait", "\xa9\x1eev", "wait", "en", "wait", "ing\n"} {
			if piece == "wait" {
				time.Sleep(c.reader.patience(time.Hour))
				piece = ""
			}
			c.add(piece, false)
		}
		if want := []string{"ab\n", "c", "é", "\x1eevening\n"}; !slices.Equal(c.stdout, want) || c.reader.patience(time.Hour) != time.Hour {
			t.Errorf("got %q, want %q", c.stdout, want)
		}
	})
}

func TestWhatIsTooLargeIsLeftOutWithANote(t *testing.T) {
	c := newTranscript()
	c.reader.results = maxResults - 30
	small := framed(`{"result":{}}`)
	c.add(framed(strings.Repeat(" ", maxEvent)+`{"result":{}}`)+framed("{")+strings.Repeat(small, 4), false)
	c.add(strings.Repeat("x", maxCellOutput+1), false)
	c.add("more"+framed(`{"error":{"name":"E"}}`), true)
	want := "snapd: a result or error of over 8 MiB was left out\nsnapd: a result that came incomplete was left out\n" +
		"snapd: results past 64 MiB were left out\nsnapd: the output was cut at 8 MiB\n"
	if got := strings.Join(c.stderr, ""); got != want || c.results != 2 || len(strings.Join(c.stdout, "")) != maxCellOutput || c.reader.failure.Name != "E" {
		t.Errorf("got %d results, and the notes %q", c.results, got)
	}
}

func FuzzContextSignature(f *testing.F) {
	f.Add("/a b;$(c)/é%2F+")
	f.Fuzz(func(t *testing.T, dir string) {
		contextOf(model.Job{Command: shell + contextSignature + dir, Service: true})
		signature := Context{ID: "id", Language: Node, Dir: dir}.signature()
		c := contextOf(model.Job{Command: strings.Join(Node.argv(signature), " "), Service: true})
		if c.ID != "id" || c.Dir != dir || strings.ContainsAny(signature[:len(signature)-1], "$`'\"\\;&|<>()#\n") {
			t.Fatalf("%q gives %q in %q", signature, c.ID, c.Dir)
		}
	})
}
