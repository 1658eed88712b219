// Package csi implements the Container Storage Interface, through which Kubernetes gives workspaces
// to pods.
//
// A volume is a workspace, and its ID is the workspace's name. A snapshot's ID is WORKSPACE@NAME.
// The controller service creates and removes both, and keeps a record of each in the store. The
// node service stages a volume by running `wsfs mount`, and publishes it to a pod with a bind
// mount.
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

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/snapshot"
)

// driverName is stored in every PersistentVolume, so it can never change.
const driverName = "csi.wsfs"

// stopLimit bounds each step of a shutdown: finishing the calls in progress, and then the last
// sync.
const stopLimit = time.Minute

// ShutdownTime is how long Serve needs to return once its context has ended. It takes longer only
// if a mount's server process is stopped.
const ShutdownTime = 2*stopLimit + 10*time.Second

// Options configures Serve.
type Options struct {
	Socket  string
	Version string
	// NodeID turns the node service on. It then needs Program, the path of wsfs.
	NodeID, Program string
	// GCEvery and GCGrace are those of a snapshot.AutoGC. A node gives them to its mounts. A driver
	// that is no node collects by itself, since volumes are also deleted while none is mounted.
	GCEvery, GCGrace time.Duration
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
	gc := snapshot.AutoGC{Every: opts.GCEvery, Grace: opts.GCGrace}
	if opts.NodeID == "" {
		background.Go(func() { gc.Run(ctx, (*fs.Store)(s)) })
	} else {
		n := &node{store: s, id: opts.NodeID, program: opts.Program, gc: gc}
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

// listen listens on a Unix socket. It replaces a stale socket from a driver that died, but no other
// file.
func listen(socket string) (net.Listener, error) {
	if info, err := os.Lstat(socket); err == nil && info.Mode().Type() == os.ModeSocket {
		if conn, err := net.Dial("unix", socket); err == nil {
			return nil, errors.Join(fmt.Errorf("%s is %w: stop the driver that listens there, or choose another --socket", socket, volume.ErrInUse), conn.Close())
		}
		_ = os.Remove(socket) // if this fails, Listen reports it
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return nil, fmt.Errorf("%w: --socket must be a new name in an existing directory, and at most 107 bytes long", err)
	}
	return listener, nil
}

// report converts errors to gRPC statuses, and logs them. It never logs a request, which may
// contain secrets.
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

// tryLocks is a set of named locks, so that only one call at a time works on each volume or path.
type tryLocks struct{ held sync.Map }

// take locks a name, or fails at once if it is locked. The CSI specification asks for that: the
// caller retries, and no queue builds up behind a call that hangs.
func (c *tryLocks) take(name string) (release func(), err error) {
	if _, busy := c.held.LoadOrStore(name, nil); busy {
		return nil, status.Errorf(codes.Aborted, "another call is working on %s: try again", name)
	}
	return func() { c.held.Delete(name) }, nil
}
