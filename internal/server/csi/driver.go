// Package csi serves the Container Storage Interface, by which Kubernetes gives
// pods workspaces.
//
// A volume is a workspace, and its ID the workspace's name. A snapshot's ID is
// WORKSPACE@NAME. The controller service makes and removes both, and keeps a
// record of each in the store. The node service stages a volume by running
// `wsfs mount`, and publishes it to a pod by a bind mount.
package csi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path"
	"sync"
	"time"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"wsfs/internal/storage/volume"
)

// driverName is stored in every PersistentVolume, so it can never change.
const driverName = "csi.wsfs"

// stopLimit bounds each step of a shutdown: the calls under way, then the last sync.
const stopLimit = time.Minute

// ShutdownTime is how long Serve needs once its context has ended. Only a mount
// whose server is stopped can hold it up for longer.
const ShutdownTime = 2*stopLimit + 10*time.Second

// Options configures Serve.
type Options struct {
	Socket  string
	Version string
	// NodeID turns the node service on. It then needs Program, the path of wsfs.
	NodeID, Program string
}

// Serve answers on the socket until ctx ends. It leaves every mount in place.
func Serve(ctx context.Context, s *volume.Store, opts Options) error {
	listener, err := listen(opts.Socket)
	if err != nil {
		return err
	}
	defer listener.Close()
	server := grpc.NewServer(grpc.UnaryInterceptor(report(s.Log())))
	pb.RegisterIdentityServer(server, &identity{version: opts.Version})
	pb.RegisterControllerServer(server, &controller{store: s})

	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if opts.NodeID != "" {
		n := &node{store: s, id: opts.NodeID, program: opts.Program}
		pb.RegisterNodeServer(server, n)
		background.Go(func() { n.watch(ctx, repairEvery, repairLimit) })
		defer n.syncAll()
	}
	background.Go(func() {
		<-ctx.Done()
		defer time.AfterFunc(stopLimit, server.Stop).Stop()
		server.GracefulStop()
	})
	s.Log().Info("listening", "socket", opts.Socket, "driver", driverName, "node", opts.NodeID)
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// listen replaces the socket of a driver that has died, and nothing else.
func listen(socket string) (net.Listener, error) {
	if info, err := os.Lstat(socket); err == nil && info.Mode().Type() == os.ModeSocket {
		if conn, err := net.Dial("unix", socket); err == nil {
			return nil, errors.Join(fmt.Errorf("%s is %w: stop the driver that listens there, or choose another --socket", socket, volume.ErrInUse), conn.Close())
		}
		_ = os.Remove(socket) // if it stays, Listen says so
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return nil, fmt.Errorf("%w: --socket is a new name in a directory that exists, of at most 107 bytes in all", err)
	}
	return listener, nil
}

// report gives errors their codes, and logs them. It never logs a request,
// which may hold secrets.
func report(log *slog.Logger) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		reply, err := handle(ctx, req)
		if err == nil {
			return reply, nil
		}
		st := statusOf(err)
		log.Warn("a call failed", "call", path.Base(info.FullMethod), "code", st.Code().String(), "error", st.Message())
		return nil, st.Err()
	}
}

// claims lets one call at a time work on each thing.
type claims struct{ held sync.Map }

// take refuses a second caller, who tries again: the interface asks for that,
// and no queue builds up behind a call that hangs.
func (c *claims) take(thing string) (release func(), err error) {
	if _, busy := c.held.LoadOrStore(thing, nil); busy {
		return nil, status.Errorf(codes.Aborted, "another call is working on %s: try again", thing)
	}
	return func() { c.held.Delete(thing) }, nil
}
