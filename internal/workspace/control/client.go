package control

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"wsfs/internal/base/mountpoint"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

const (
	socketSuffix = ".sock"
	// greetingTimeout is how long a holder that is stopped can keep a caller waiting.
	greetingTimeout = 10 * time.Second
	// localWait is how long a command queues behind another on the same workspace,
	// or waits for a holder that is starting or ending.
	localWait = 30 * time.Second
	// cancelWait is how long a caller that gives up waits to hear the outcome.
	cancelWait = 2 * time.Second
)

// Client is a connection to a Server, good for one Request.
type Client struct {
	Status Status
	socket string
	conn   *net.UnixConn
	in     *bufio.Reader
}

// Dial connects to the Server at a socket.
func Dial(ctx context.Context, socket string) (*Client, error) {
	c := &Client{socket: socket}
	ctx, cancel := context.WithTimeout(ctx, greetingTimeout)
	defer cancel()
	silent := fmt.Errorf("the process that holds the workspace does not answer on %s, and may be stopped", socket)
	err := c.connect()
	for p := newPatience(); errors.Is(err, syscall.EAGAIN); err = c.connect() { // its backlog is full
		if err := p.wait(ctx, silent); err != nil {
			return nil, err
		}
	}
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", socket, err)
	}
	c.in = bufio.NewReader(c.conn)
	stop := context.AfterFunc(ctx, c.Close)
	var hello greeting
	if err = readLine(c.in, &hello); !stop() {
		err = fmt.Errorf("%w: %w", silent, ctx.Err())
	} else if err == nil && hello.Version > protocolVersion {
		err = fmt.Errorf("the process that holds the workspace was %w: upgrade this one", volume.ErrVersion)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	c.Status = hello.Status
	return c, nil
}

func (c *Client) connect() error {
	return inDir(c.socket, func(short string) (err error) {
		c.conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: short})
		return err
	})
}

// Close ends the connection.
func (c *Client) Close() { _ = c.conn.Close() }

// Do sends a Request, with a body for OpHydrate, and closes the Client.
func (c *Client) Do(ctx context.Context, req Request, body io.Reader) (Reply, error) {
	defer c.Close()
	if c.Status.Mountpoint != "" && !c.Status.ReadOnly {
		err := Flush(ctx, c.Status.Mountpoint, func(ctx context.Context) error {
			if c.Status.Bucket != "" {
				return nil // its pages go to the local disk, and never wait for the bucket
			}
			second, err := Dial(ctx, c.socket)
			if err == nil {
				_, err = second.exchange(ctx, Request{Op: OpCommit}, nil)
			}
			return err
		})
		if err != nil && !req.Force {
			return Reply{}, err
		}
	}
	return c.exchange(ctx, req, body)
}

// Flush is mountpoint.Flush that ends when commit fails, which it does once the
// store has been away for too long.
func Flush(ctx context.Context, dir string, commit func(context.Context) error) error {
	return mountpoint.Flush(ctx, dir, func(ctx context.Context) error {
		// Without the lease the pages are refused, so they do not wait.
		if err := commit(ctx); !errors.Is(err, volume.ErrLeaseLost) {
			return err
		}
		return nil
	})
}

func (c *Client) exchange(ctx context.Context, req Request, body io.Reader) (Reply, error) {
	defer c.Close()
	defer context.AfterFunc(ctx, c.giveUp)()
	err := json.NewEncoder(c.conn).Encode(req)
	failedSource := make(chan error, 1)
	if err == nil && body != nil {
		go c.send(body, failedSource)
	}
	var reply Reply
	if err == nil {
		err = readLine(c.in, &reply)
	}
	if err == nil && reply.Error == nil {
		if req.whileHeld != nil {
			req.whileHeld()
		}
		return reply, nil
	}
	select {
	case err := <-failedSource:
		return reply, err
	default:
	}
	switch {
	case ctx.Err() != nil:
		return reply, context.Cause(ctx)
	case reply.Error != nil:
		return reply, reply.Error
	}
	return reply, fmt.Errorf("%w: the process that held it ended during the command: %w", volume.ErrClosed, err)
}

// giveUp makes the holder cancel the Request. Its reply still tells whether that
// came too late.
func (c *Client) giveUp() {
	// If these fail, the connection has ended already.
	_ = c.conn.CloseWrite()
	_ = c.conn.SetReadDeadline(time.Now().Add(cancelWait))
}

// Stat asks a workspace's local holder, or else the store. A holder that cannot be
// reached is the Status's LastError.
func Stat(ctx context.Context, s *volume.Store, name string) (Status, error) {
	c, unreached := dialWriter(ctx, s, name)
	if c != nil {
		c.Close()
		return c.Status, nil
	}
	if err := s.Replay(ctx, name); err != nil {
		return Status{}, err
	}
	h, err := s.LiveHead(ctx, name)
	if err != nil {
		return Status{}, err
	}
	st := newStatus(s, name, h.Root.Usage)
	if st.LastCommit = h.Committed; h.Lease != nil {
		st.Holder, st.LeaseExpires = &h.Lease.Holder, h.Lease.Expires
	}
	if unreached != nil {
		st.LastError, st.LastErrorAt = unreached.Error(), time.Now()
	}
	return st, nil
}

// Settle makes the store's copy of a workspace include every change that was
// acknowledged on this host. Call it before reading the workspace from there.
func Settle(ctx context.Context, s *volume.Store, name string) error {
	return WhileSettled(ctx, s, name, func() error { return nil })
}

// WhileSettled is Settle that then runs take, which should be brief. A guest
// that has the workspace stands still meanwhile, so take sees one point in time
// even of what is written through mmap.
func WhileSettled(ctx context.Context, s *volume.Store, name string, take func() error) error {
	for {
		c, err := findWriterOrStore(ctx, s, name)
		if err != nil {
			return err
		} else if c == nil {
			return take()
		}
		var taken error
		_, err = c.Do(ctx, Request{Op: OpCommit, Hold: true, whileHeld: func() { taken = take() }}, nil)
		if !errors.Is(err, volume.ErrClosed) {
			return cmp.Or(err, taken)
		}
	}
}

// Read opens what spec names for reading, settled.
func Read(ctx context.Context, s *volume.Store, spec volume.Spec) (r *volume.Reader, err error) {
	if spec.Snapshot != "" {
		return s.Read(ctx, spec)
	}
	err = WhileSettled(ctx, s, spec.Workspace, func() (err error) {
		r, err = s.Read(ctx, spec)
		return err
	})
	return r, err
}

// Call runs a Request on a workspace, in its local holder if it has one.
// OpHydrate makes the workspace if there is none.
func Call(ctx context.Context, s *volume.Store, name string, req Request, body io.Reader) (Reply, error) {
	keepsTree := slices.Contains([]Op{OpSync, OpCommit, OpSnapshot, OpRemoveSnapshot, OpPrune}, req.Op)
	for p := newPatience(); ; {
		c, err := findWriter(ctx, s, name)
		if err != nil {
			return Reply{}, err
		} else if c != nil {
			return c.Do(ctx, req, body)
		}
		fs, err := vfs.Open(ctx, s, name, vfs.Options{
			Options: volume.Options{Create: req.Op == OpHydrate, KeepsTree: keepsTree, Purpose: string(req.Op)}, Quota: s.Config().Quota,
		})
		if err == nil {
			return runAndClose(ctx, fs, req, body)
		}
		if !volume.BusyLocally(err) {
			return Reply{}, err
		} else if err := p.wait(ctx, err); err != nil {
			return Reply{}, err
		}
	}
}

func runAndClose(ctx context.Context, fs *vfs.FS, req Request, body io.Reader) (Reply, error) {
	created := fs.Writer().Created()
	req.fresh = created
	reply, err := run(ctx, fs, req, body)
	reply.Created = created
	// An interrupted command still gives the lease back.
	ctx = context.WithoutCancel(ctx)
	if err != nil && created {
		return Reply{}, errors.Join(err, fs.Writer().Delete(ctx))
	}
	return reply, errors.Join(err, fs.Close(ctx))
}
