package tunnel

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// drainLimit is how long what a caller has sent may wait for its reader, once the caller has gone.
const drainLimit = 2 * time.Minute

// Stream is a connection whose two directions end separately. If it also has a Context, that ends when
// its peer has closed it.
type Stream interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Join copies both ways between a caller and the service that it has reached, until both directions or
// ctx have ended. It then closes both. If one breaks off, the other is reset, so that a stream that was
// cut short does not pass for a whole one.
func Join(ctx context.Context, caller, service Stream) {
	ctx, cut := context.WithCancel(ctx)
	defer cut()
	resetDone := make(chan struct{})
	keep := context.AfterFunc(ctx, func() {
		defer close(resetDone)
		reset(service)
		reset(caller)
	})
	copying, copied := context.WithCancel(context.Background())
	var watchers, copiers sync.WaitGroup
	for _, ends := range [][2]Stream{{caller, service}, {service, caller}} {
		from, to := ends[0], ends[1]
		copiers.Go(func() {
			switch err := pass(to, from); {
			case errors.Is(err, errNoReader): // what it has sent still goes the other way
			case err != nil:
				cut()
			default:
				watchers.Go(func() {
					if awaitGone(copying, from) {
						_ = to.Close() // it has all the data, and nobody is left to hear from it
					}
				})
			}
		})
	}
	watchers.Go(func() {
		if awaitGone(copying, caller) {
			defer time.AfterFunc(drainLimit, cut).Stop()
			<-copying.Done()
		}
	})
	copiers.Wait()
	copied()
	watchers.Wait()
	if keep() {
		_, _ = service.Close(), caller.Close()
	} else {
		<-resetDone
	}
}

var errNoReader = errors.New("the other end takes no more")

// pass copies a stream with its end. A failure to write is errNoReader.
func pass(to, from Stream) error {
	for buf := make([]byte, pieceSize); ; {
		n, err := from.Read(buf)
		if n > 0 {
			if _, err := to.Write(buf[:n]); err != nil {
				return errNoReader
			}
		}
		if errors.Is(err, io.EOF) && to.CloseWrite() != nil {
			return errNoReader
		} else if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// awaitGone reports whether a stream's peer closes it before ctx ends.
func awaitGone(ctx context.Context, s Stream) bool {
	watched, ok := s.(interface{ Context() context.Context })
	if !ok {
		return false
	}
	select {
	case <-watched.Context().Done():
		return true
	case <-ctx.Done():
		return false
	}
}

func reset(s Stream) {
	switch s := s.(type) {
	case *Conn:
		s.Reset()
		return
	case *net.TCPConn:
		_ = s.SetLinger(0)
	}
	_ = s.Close()
}
