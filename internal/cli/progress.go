package cli

import (
	"io"
	"os"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"
)

// Progress is a bar on stderr, if that is a terminal. It counts bytes.
type Progress struct {
	bars *mpb.Progress
	bar  *mpb.Bar
	// Telling the bar is slow, so it hears only every so often.
	told time.Time
	done int64
}

// NewProgress starts a bar. The caller must Close it before printing anything.
func NewProgress(label string) *Progress {
	p := &Progress{}
	if term.IsTerminal(int(os.Stderr.Fd())) {
		p.bars = mpb.New(mpb.WithOutput(os.Stderr), mpb.WithWidth(40))
		p.bar = p.bars.AddBar(0, mpb.PrependDecorators(decor.Name(label+" ")),
			mpb.AppendDecorators(decor.Current(decor.SizeB1024(0), "% .1f  "), decor.AverageSpeed(decor.SizeB1024(0), "% .1f")))
	}
	return p
}

// Set moves the bar. A total that is not known is given as zero or less.
func (p *Progress) Set(done, total int64) {
	if p.done = done; p.bar != nil && time.Since(p.told) > 50*time.Millisecond {
		p.told = time.Now()
		p.bar.SetTotal(max(total, 0), false)
		p.bar.SetCurrent(done)
	}
}

// Close removes the bar.
func (p *Progress) Close() {
	if p.bar != nil {
		p.bar.Abort(true)
		p.bars.Wait()
	}
}

// Reader moves the bar as r, which has total bytes, is read.
func (p *Progress) Reader(r io.Reader, total int64) io.Reader { return &metered{p, total, r.Read} }

// Writer moves the bar as w is written to.
func (p *Progress) Writer(w io.Writer) io.Writer { return &metered{p, 0, w.Write} }

type metered struct {
	progress *Progress
	total    int64
	move     func([]byte) (int, error)
}

func (m *metered) Write(b []byte) (int, error) { return m.Read(b) }

func (m *metered) Read(b []byte) (int, error) {
	n, err := m.move(b)
	m.progress.Set(m.progress.done+int64(n), m.total)
	return n, err
}
