package fakevm

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"

	"wsfs/internal/guest/netmux"
	"wsfs/internal/guest/proto"
)

func (m *Machine) startNetwork(s proto.NetStart) {
	s.Intercept = s.Intercept || m.Network != nil && m.Network.Intercept
	s.Lazy = s.Lazy && (m.Network == nil || m.Network.Lazy)
	m.Network = &s
}

// serveNetwork takes mu. A link has one session at a time.
func (m *Machine) serveNetwork(s *session) {
	err := m.onCPU(func() error {
		err := m.await(forever, func() bool { return !m.networkBusy })
		m.networkBusy = true
		return err
	})
	if err != nil {
		return
	}
	defer m.update(func() { m.networkBusy = false })
	mux := m.link.Begin(s.tag, s.write)
	defer mux.End()
	for {
		if frame, ok := s.next(); !ok || mux.Receive(frame.ID, frame.Payload) != nil {
			return
		}
	}
}

// httpd never ends. serveInbound finds the job by its command.
func (process) httpd() error { return until(never) }

// serveInbound takes mu.
func (m *Machine) serveInbound(c *netmux.Conn, r netmux.Request) {
	server := command{"httpd", strconv.Itoa(int(r.Port))}
	m.mu.Lock()
	listens := slices.ContainsFunc(m.Jobs, func(j *job) bool { return !j.Exiting && len(j.Todo) > 0 && slices.Equal(j.Todo[0], server) })
	m.mu.Unlock()
	if !listens {
		return
	}
	c.Accept()
	if request, err := http.ReadRequest(bufio.NewReader(c)); err == nil {
		_, _ = fmt.Fprintf(c, "HTTP/1.0 200 OK\r\n\r\n%s %s %s", m.Hostname(), request.Method, request.RequestURI)
	}
	_ = c.CloseWrite()
}

func (p process) connectOut() error {
	if p.Network == nil || !p.Network.Intercept {
		return errors.New("network is unreachable")
	}
	p.NeedsNetwork = true
	p.changed.Broadcast()
	var received []byte
	var err error
	ended := p.unlocked(func() {
		var c *netmux.Conn
		if c, err = p.link.Open(p.life, netmux.Request{Service: netmux.Connect, Host: p.arg(0), Port: uint16(p.number(1))}); err == nil {
			defer c.Close()
			received, err = io.ReadAll(c)
		}
	})
	p.job.write(stdout, received)
	return cmp.Or(ended, err)
}
