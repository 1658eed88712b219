package control

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/ops"
)

const (
	// greetingTimeout is how long a holder that is stopped can keep a caller waiting.
	greetingTimeout = 10 * time.Second
	// cancelWait is how long a caller that gives up waits to hear the outcome.
	cancelWait = 2 * time.Second
)

// Client is a connection to a Server's socket. It carries one operation, which closes it.
type Client struct {
	Status        Status // as it was when the Client connected
	importVersion int
	socket        string
	conn          *net.UnixConn
	in            *bufio.Reader
}

// Dial connects to the Server at a socket.
func Dial(ctx context.Context, socket string) (*Client, error) {
	c := &Client{socket: socket}
	ctx, cancel := context.WithTimeout(ctx, greetingTimeout)
	defer cancel()
	silent := fmt.Errorf("the process that holds the workspace does not answer on %s, and may be stopped", socket)
	err := c.connect()
	for retry := newRetrier(); errors.Is(err, syscall.EAGAIN); { // its backlog is full
		if err := retry.wait(ctx, silent); err != nil {
			return nil, err
		}
		err = c.connect()
	}
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", socket, err)
	}
	c.in = bufio.NewReader(c.conn)
	stop := context.AfterFunc(ctx, c.Close)
	var hello greeting
	err = readLine(c.in, &hello)
	if !stop() {
		err = fmt.Errorf("%w: %w", silent, ctx.Err())
	} else if err == nil && hello.Version > protocolVersion {
		err = fmt.Errorf("the process that holds the workspace was %w: upgrade this one", volume.ErrVersion)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	c.Status, c.importVersion = hello.Status, hello.ImportVersion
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

// Sync returns once everything written to the mount is in the store or the bucket.
func (c *Client) Sync(ctx context.Context) error {
	_, err := c.do(ctx, request{Op: OpSync}, nil)
	return err
}

// Unmount has the Server call its Hooks.Unmount.
func (c *Client) Unmount(ctx context.Context, force bool) error {
	_, err := c.do(ctx, request{Op: OpUnmount, Force: force}, nil)
	return err
}

// commitThen is Server.commitThen across the socket.
func (c *Client) commitThen(ctx context.Context, fn func()) error {
	defer c.Close()
	if err := c.flush(ctx); err != nil {
		return err
	}
	if _, err := c.exchange(ctx, request{Op: OpCommit, StayFrozen: true}, nil); err != nil {
		return err
	}
	fn()
	return nil
}

func (c *Client) snapshot(ctx context.Context, name string, labels map[string]string) (volume.Snapshot, error) {
	r, err := c.do(ctx, request{Op: OpSnapshot, Snapshot: name, Labels: labels}, nil)
	r.Entry.Name = r.Snapshot
	return r.Entry, err
}

func (c *Client) removeSnapshot(ctx context.Context, name string) error {
	_, err := c.do(ctx, request{Op: OpRemoveSnapshot, Snapshot: name}, nil)
	return err
}

func (c *Client) prune(ctx context.Context, rule ops.Retention) (removed []string, err error) {
	r, err := c.do(ctx, request{Op: OpPrune, Retention: rule}, nil)
	return r.Removed, err
}

func (c *Client) restore(ctx context.Context, snapshot string) (kept string, err error) {
	r, err := c.do(ctx, request{Op: OpRestore, Snapshot: snapshot}, nil)
	return r.Snapshot, err
}

func (c *Client) hydrate(ctx context.Context, src io.Reader, opts ops.HydrateOptions) (ops.Hydrated, error) {
	r, err := c.do(ctx, request{Op: OpHydrate, Hydrate: opts}, copyArchive(src))
	return ops.Hydrated{Summary: r.Summary, Kept: r.Snapshot}, err
}

func (c *Client) importFrom(ctx context.Context, src ops.ImportSource) (ops.Imported, error) {
	if c.importVersion != importVersion {
		c.Close()
		return ops.Imported{}, fmt.Errorf("%w: workspace %s is held by process %d, which is of another release and cannot take this import: "+
			"remount the workspace, or restart snapd if a sandbox has it", volume.ErrInvalid, c.Status.Workspace, c.Status.PID)
	}
	sourceCtx, stopSource := context.WithCancel(ctx)
	defer stopSource()
	r, err := c.do(ctx, request{Op: OpImport}, encodeImport(sourceCtx, src))
	return ops.Imported{Kept: r.Snapshot, Overwritten: r.Overwritten}, err
}

// do flushes the holder's mount, runs a request, and closes the Client.
func (c *Client) do(ctx context.Context, req request, body bodyWriter) (reply, error) {
	defer c.Close()
	if err := c.flush(ctx); err != nil && !req.Force {
		return reply{}, err
	}
	return c.exchange(ctx, req, body)
}

// flush is Flush for the holder's mount, if it has a writable one.
func (c *Client) flush(ctx context.Context) error {
	if c.Status.Mountpoint == "" || c.Status.ReadOnly {
		return nil
	}
	return Flush(ctx, c.Status.Mountpoint, func(ctx context.Context) error {
		if c.Status.Bucket != "" {
			return nil // its pages go to the local disk, and never wait for the bucket
		}
		second, err := Dial(ctx, c.socket)
		if err != nil {
			return err
		}
		defer second.Close()
		_, err = second.exchange(ctx, request{Op: OpCommit}, nil)
		return err
	})
}

// exchange sends a request with its body, which may be nil, and reads the reply.
func (c *Client) exchange(ctx context.Context, req request, body bodyWriter) (reply, error) {
	defer context.AfterFunc(ctx, c.giveUp)()
	err := json.NewEncoder(c.conn).Encode(req)
	sourceFailed := make(chan error, 1)
	if err == nil && body != nil {
		go c.sendBody(body, sourceFailed)
	}
	var r reply
	if err == nil {
		err = readLine(c.in, &r)
	}
	if err == nil && r.Error == nil {
		return r, nil
	}
	select {
	case err := <-sourceFailed:
		return r, err
	default:
	}
	switch {
	case ctx.Err() != nil:
		return r, context.Cause(ctx)
	case r.Error != nil:
		return r, r.Error
	}
	return r, fmt.Errorf("%w: the process that held it ended during the command: %w", volume.ErrClosed, err)
}

// giveUp makes the holder cancel the request. Its reply still tells whether that
// came too late.
func (c *Client) giveUp() {
	// If these fail, the connection has ended already.
	_ = c.conn.CloseWrite()
	_ = c.conn.SetReadDeadline(time.Now().Add(cancelWait))
}
