package machinefs

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/fuse/holder"
	"wsfs/internal/fuse/ledger"
)

const (
	// maxBackground bounds the reads of pages that the kernel has under way for all VMs together.
	maxBackground = 256

	// holderGap is the time before a holder that has ended is replaced.
	holderGap = time.Second
)

// conn is one mount's connection to the kernel.
type conn struct {
	device     *device.Device
	ledgerFile *os.File
	ledger     *ledger.Ledger // has the kernel's INIT request
	holder     *holder.Link
	ended      chan struct{} // closed when nothing is served any more
}

// newConn takes over a new connection, and gives it a holder.
func (s *Server) newConn(connection int) (_ *conn, err error) {
	c := &conn{ended: make(chan struct{})}
	if c.device, err = device.NewDetached(connection, dispatch.MaxMessage, s.dir); err != nil {
		return nil, err
	}
	if c.ledgerFile, err = device.MemoryFile("wsfs-ledger"); err != nil {
		return nil, errors.Join(err, c.device.Close())
	}
	c.ledger = ledger.Create(c.ledgerFile)
	if c.holder, err = holder.Start(s.program, s.dir, c.files()); err != nil {
		return nil, errors.Join(err, c.closeFiles())
	}
	return c, nil
}

// adoptConn takes over the connection of an earlier daemon from its holder.
func adoptConn(socket string) (*conn, error) {
	link, files, err := holder.Join(socket)
	if err != nil {
		return nil, err
	}
	c := &conn{holder: link, ledgerFile: os.NewFile(uintptr(files[device.DetachedFiles]), "ledger"), ended: make(chan struct{})}
	if c.device, err = device.AdoptDetached([device.DetachedFiles]int(files[:])); err == nil {
		if c.ledger, err = ledger.Open(c.ledgerFile); err != nil {
			err = errors.Join(err, c.device.Close())
		}
	}
	if err != nil {
		link.Close()
		return nil, errors.Join(err, c.ledgerFile.Close())
	}
	return c, nil
}

func (c *conn) files() (files holder.Files) {
	ofDevice := c.device.Files()
	files[copy(files[:], ofDevice[:])] = int(c.ledgerFile.Fd())
	return files
}

func (c *conn) closeFiles() error {
	c.ledger.Close()
	return errors.Join(c.device.Close(), c.ledgerFile.Close())
}

// serve runs until the mount has ended or the Server is closed, and then closes c.
func (s *Server) serve(c *conn) {
	dispatcher := dispatch.New(dispatch.Service{
		Served: served, Killed: device.Killed, Ledger: c.ledger, MaxBackground: maxBackground,
		NewAdapter: func(contextOf dispatch.ContextFunc) fuse.RawFileSystem {
			return &adapter{fuse.NewDefaultRawFileSystem(), s.offers, contextOf, s.leaving, s.log}
		},
		Failed: func(err error) fuse.Status {
			s.log.Error("cannot serve a VM's file", "error", err)
			return fuse.EIO
		},
	})
	dispatcher.Go(func() { s.keepHeld(dispatcher.Context(), c) })
	defer context.AfterFunc(s.leaving, c.device.Stop)()
	err := c.device.Serve(dispatch.MaxMessage, dispatcher.Handle, func(context.Context, bool) error { return nil })
	close(c.ended)
	dispatcher.Close()
	if err = errors.Join(err, c.closeFiles()); err != nil {
		s.log.Error("the serving of VMs' files has failed", "error", err)
	}
	c.holder.Close()
}

// keepHeld replaces a holder that somebody has killed.
func (s *Server) keepHeld(ctx context.Context, c *conn) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.holder.Exited():
		}
		select {
		case <-ctx.Done(): // the holder has ended with its mount
			return
		case <-time.After(holderGap):
		}
		link, err := holder.Start(s.program, s.dir, c.files())
		if err != nil {
			s.log.Error("running VMs would not outlive this daemon", "error", err)
			continue
		}
		s.log.Warn("the process that lets VMs outlive this daemon had ended, and has been replaced")
		c.holder.Close()
		c.holder = link
	}
}
