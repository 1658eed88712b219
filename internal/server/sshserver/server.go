// Package sshserver speaks SSH for sandboxes, on connections that the API has authenticated. A session
// becomes a job, and a forwarded port a connection into the guest. So a guest needs no server and no key,
// and nothing here opens a file or a socket of the host.
//
// Only channels use a sandbox. A connection without any does not keep it awake, and outlasts a pause.
package sshserver

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sync/semaphore"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/tunnel"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

const (
	// maxChannels bounds the channels of all of a Server's connections. Each may buffer 2 MiB.
	maxChannels = 512

	handshakeLimit = time.Minute

	// version begins as it does because OpenSSH reports a closed stdout only to such a server.
	version = "SSH-2.0-OpenSSH-compatible snapd"
)

// Server serves the sandboxes of one namespace.
type Server struct {
	manager  *sandbox.Manager
	channels *semaphore.Weighted
	hostKey  func() (ssh.Signer, error)
}

// New returns a server. Its host key is made at first use and proves nothing, but the protocol needs one.
func New(m *sandbox.Manager) *Server {
	return &Server{manager: m, channels: semaphore.NewWeighted(maxChannels), hostKey: sync.OnceValues(func() (ssh.Signer, error) {
		_, key, err := ed25519.GenerateKey(nil)
		if err != nil {
			return nil, err
		}
		return ssh.NewSignerFromKey(key)
	})}
}

// Caller is who is at the other end of a connection.
type Caller struct {
	Sandbox string
	// Check is called for each channel, and fails if the caller has since lost its access.
	Check func() error
	// Audit is told of each session and forwarded connection, and of each refusal.
	Audit func(Use)
}

// Use is one thing that a caller has asked for.
type Use struct {
	Action string
	Target string
	Script string // a session's command, which may hold secrets
	Job    string
	Err    error
}

// connection is one caller's.
type connection struct {
	*Server
	Caller
	ssh *ssh.ServerConn
}

// Serve returns once conn and all its channels have ended. It closes conn.
func (s *Server) Serve(ctx context.Context, conn net.Conn, caller Caller) error {
	defer conn.Close()
	key, err := s.hostKey()
	if err != nil {
		return err
	}
	config := &ssh.ServerConfig{NoClientAuth: true, ServerVersion: version}
	config.AddHostKey(key)
	limit := time.AfterFunc(handshakeLimit, func() { _ = conn.Close() })
	server, channels, requests, err := ssh.NewServerConn(conn, config)
	limit.Stop()
	if err != nil {
		return errcode.Errorf(errcode.Invalid, "the SSH handshake failed: %v", err)
	}
	c := &connection{Server: s, Caller: caller, ssh: server}
	var serving sync.WaitGroup
	defer serving.Wait()
	serving.Go(func() {
		for r := range requests {
			if feature := unsupported[r.Type]; feature != "" {
				_ = c.refuse(feature) // the protocol has no place for the reason
			}
			_ = r.Reply(false, nil) // which also answers a keep-alive
		}
	})
	for offer := range channels {
		if err := c.Check(); err != nil {
			c.Audit(Use{Action: "ssh-refused", Err: err})
			reject(offer, err)
			_ = server.Close()
		} else if !s.channels.TryAcquire(1) {
			err := errcode.Errorf(errcode.Limit, "the daemon has %d SSH channels open; close some", maxChannels)
			c.Audit(Use{Action: "ssh-refused", Err: err})
			reject(offer, err)
		} else {
			serving.Go(func() {
				defer s.channels.Release(1)
				c.serveChannel(ctx, offer)
			})
		}
	}
	return nil
}

// unsupported has the names that users know, by the type of a request or a channel.
var unsupported = map[string]string{
	"tcpip-forward":                   "remote forwarding (-R)",
	"streamlocal-forward@openssh.com": "remote forwarding (-R)",
	"direct-streamlocal@openssh.com":  "forwarding to a Unix socket",
	"tun@openssh.com":                 "tunnel forwarding (-w)",
	"auth-agent-req@openssh.com":      "agent forwarding (-A)",
	"x11-req":                         "X11 forwarding (-X)",
}

// refuse audits the request for a feature, and returns the error for it.
func (c *connection) refuse(feature string) error {
	err := errcode.Errorf(errcode.Invalid, "%s is not supported", feature)
	c.Audit(Use{Action: "ssh-refused", Err: err})
	return err
}

func reject(offer ssh.NewChannel, err error) {
	reason := ssh.ConnectionFailed
	switch errcode.Of(err) {
	case errcode.Invalid, errcode.Forbidden, errcode.Unauthorized:
		reason = ssh.Prohibited
	case errcode.Limit:
		reason = ssh.ResourceShortage
	}
	_ = offer.Reject(reason, err.Error()) // the caller may have gone
}

func (c *connection) serveChannel(ctx context.Context, offer ssh.NewChannel) {
	var err error
	switch kind := offer.ChannelType(); {
	case kind == "session":
		err = c.serveSession(ctx, offer)
	case kind == "direct-tcpip":
		err = c.forward(ctx, offer)
	case unsupported[kind] != "":
		reject(offer, c.refuse(unsupported[kind]))
	default:
		reject(offer, c.refuse(fmt.Sprintf("the channel type %.64q", kind)))
	}
	// A connection cannot follow its sandbox to another daemon, but the caller's next one will.
	if _, elsewhere := errors.AsType[*model.HeldElsewhereError](err); elsewhere || errors.Is(err, sandbox.ErrDraining) {
		_ = c.ssh.Close()
	}
}

// user returns the user that jobs run as, which is empty for the sandbox's own.
func (c *connection) user() string {
	if user := c.ssh.User(); user != client.SSHDefaultUser {
		return user
	}
	return ""
}

// forward serves a channel of -L, -D or -W.
func (c *connection) forward(ctx context.Context, offer ssh.NewChannel) error {
	var to struct {
		Host       string
		Port       uint32
		OriginHost string
		OriginPort uint32
	}
	var guest sandbox.Conn
	var err error
	if ssh.Unmarshal(offer.ExtraData(), &to) != nil {
		err = errcode.Errorf(errcode.Invalid, "the request to forward a port is malformed")
	} else if !c.isGuest(to.Host) {
		err = errcode.Errorf(errcode.Forbidden, "only the sandbox's own ports are forwarded; give localhost, not %.100q", to.Host)
	} else {
		guest, err = c.manager.Ports(c.Sandbox).Connect(ctx, int(to.Port))
	}
	c.Audit(Use{Action: "ssh-forward", Target: net.JoinHostPort(to.Host, strconv.Itoa(int(to.Port))), Err: err})
	if err != nil {
		reject(offer, err)
		return err
	}
	channel, requests, err := offer.Accept()
	if err != nil {
		return guest.Close()
	}
	open, closed := context.WithCancel(context.Background())
	go func() { // ends with the channel or its connection
		defer closed()
		ssh.DiscardRequests(requests)
	}()
	tunnel.Join(ctx, watchedChannel{channel, open}, guest)
	<-open.Done() // until then the channel has its buffer
	return nil
}

// isGuest reports whether a host, as the guest would understand it, is the guest itself.
func (c *connection) isGuest(host string) bool {
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.Unmap() == netip.AddrFrom4([4]byte{127, 0, 0, 1}) || ip == netip.IPv6Loopback() || ip.IsUnspecified()
	}
	return strings.EqualFold(host, "localhost") || strings.EqualFold(host, c.Sandbox)
}

// watchedChannel tells tunnel.Join when the caller has closed it.
type watchedChannel struct {
	ssh.Channel
	open context.Context
}

func (c watchedChannel) Context() context.Context { return c.open }
