package cli

import (
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"
)

// Progress is a progress bar on stderr, shown only if that is a terminal. It counts bytes, and may
// be updated from any goroutine, even after Close.
type Progress struct {
	done, total atomic.Int64
	close       func()
}

// NewProgress starts a bar. The caller must Close it before printing anything.
func NewProgress(label string) *Progress {
	p := &Progress{close: func() {}}
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return p
	}
	bars := mpb.New(mpb.WithOutput(os.Stderr), mpb.WithWidth(40))
	bar := bars.AddBar(0, mpb.PrependDecorators(decor.Name(label)),
		mpb.AppendDecorators(decor.Current(decor.SizeB1024(0), "% .1f  "), decor.AverageSpeed(decor.SizeB1024(0), "% .1f")))
	stop := make(chan struct{})
	p.close = sync.OnceFunc(func() {
		close(stop)
		bars.Wait()
	})
	// Updating the bar is slow, so this goroutine does it rather than the one doing the work.
	go func() {
		for tick := time.Tick(50 * time.Millisecond); ; {
			select {
			case <-tick:
				bar.SetTotal(p.total.Load(), false)
				bar.SetCurrent(p.done.Load())
			case <-stop:
				bar.Abort(true)
				return
			}
		}
	}()
	return p
}

// Set moves the bar. A total that is not known is given as zero or less.
func (p *Progress) Set(done, total int64) {
	p.done.Store(done)
	p.total.Store(max(total, 0))
}

// Close removes the bar.
func (p *Progress) Close() { p.close() }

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
	m.progress.Set(m.progress.done.Load()+int64(n), m.total)
	return n, err
}
