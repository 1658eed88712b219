package api

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"wsfs/client"
	"wsfs/internal/base/audit"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/testenv/memnet"
)

// These tests call the real handler through a network in memory. Its sandboxes are fake VMs,
// whose scripts package fakevm describes.

func TestMain(m *testing.M) {
	testenv.PreferMemory()
	testenv.Main(m)
}

var ctx = context.Background()

type files = fleet.Files

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errorOf[T any](_ T, err error) error { return err }

// async starts a call, and returns the function that waits for it.
func async(call func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return func() error { return <-done }
}

// cluster is a fleet whose daemons serve the API.
type cluster struct {
	*fleet.Fleet
	network memnet.Network
	http    *http.Client
	nodes   int
}

func newCluster(f *fleet.Fleet) *cluster {
	c := &cluster{Fleet: f}
	c.http = &http.Client{Transport: &http.Transport{DialContext: c.network.Dial}}
	f.Cleanup(c.http.CloseIdleConnections)
	return c
}

func inCluster(t *testing.T, test func(*cluster)) {
	fleet.Run(t, func(f *fleet.Fleet) { test(newCluster(f)) })
}

// node is one daemon, and a client of it that has no key.
type node struct {
	*client.Client
	cluster *cluster
	url     string
	daemon  *fleet.Daemon // of the first namespace
	door    *frontDoor
	server  *http.Server

	interceptor atomic.Pointer[interceptor]
}

// interceptor stands between the network and a daemon.
type interceptor func(w http.ResponseWriter, r *http.Request, daemon http.Handler)

func (n *node) intercept(i interceptor) { n.interceptor.Store(&i) }

func (n *node) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if i := n.interceptor.Load(); i != nil {
		(*i)(w, r, n.door)
		return
	}
	n.door.ServeHTTP(w, r)
}

// start starts a daemon with no restrictions.
func (c *cluster) start(host string) *node { return c.startWith(host, "version: 1", "default") }

// startWith starts a daemon with a config file, for some of its namespaces. Each edit may change
// a namespace's daemon before that is started.
func (c *cluster) startWith(host, configText, namespaces string, edits ...func(*fleet.Daemon)) *node {
	c.nodes++
	address := "127.0.0.1:" + strconv.Itoa(c.nodes)
	n, config := &node{cluster: c, url: "http://" + address}, c.Policy(configText)
	cfg := Config{
		Namespaces: map[string]Namespace{}, Health: client.Health{Host: host}, Log: slog.New(slog.DiscardHandler),
		Home: "default", Keys: must(config.Keyring("default", "")), Dial: c.network.Dial,
	}
	for name := range strings.FieldsSeq(namespaces) {
		d := c.NewDaemon(host)
		if n.daemon == nil {
			n.daemon, cfg.Audit = d, d.WithAudit().Options.Audit
		}
		d.Namespace, d.Options.URL, d.Options.Policy, d.Options.Audit = name, n.url, config.Namespace(name), cfg.Audit
		for _, edit := range edits {
			edit(d)
		}
		d.Serve()
		cfg.Namespaces[name] = Namespace{Manager: d.Manager, Store: d.Store}
	}
	handler, release := New(cfg)
	n.door = handler.(*frontDoor)
	n.server = &http.Server{Handler: n, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, 0)}
	listener := c.network.Listen(address)
	go func() { _ = n.server.Serve(listener) }()
	c.Cleanup(func() {
		c.Check(n.server.Close())
		release()
	})
	n.Client = n.withKey("")
	return n
}

// keyFor returns the YAML of a key whose name and value are the same.
func (c *cluster) keyFor(name string, operator bool) string {
	return fmt.Sprintf("{name: %s, file: %q, operator: %t}", name, c.File(name), operator)
}

func (n *node) withKey(key string) *client.Client {
	return must(client.New(n.url, client.Options{APIKey: key, HTTPClient: n.cluster.http}))
}

// create makes the sandbox "box", on the workspace "work".
func (n *node) create() client.Sandbox {
	return must(n.Create(ctx, client.Spec{Name: "box", Workspace: "work", Labels: labels}))
}

var labels = map[string]string{"team": "red"}

// sh returns the output of a script in box, which must succeed.
func (n *node) sh(script string) string {
	n.cluster.Helper()
	result, err := n.Run(ctx, "box", client.Command{Script: script})
	n.cluster.Check(err)
	n.cluster.Equal([]any{result.ExitCode, string(result.Stderr)}, []any{0, ""})
	return string(result.Stdout)
}

// answer is a reply that was read to its end.
type answer struct {
	status int
	body   string
}

// send makes a request, such as "GET /path". header is names and values in turn.
func (n *node) send(ctx context.Context, request string, body io.Reader, header ...string) (answer, error) {
	method, path, _ := strings.Cut(request, " ")
	r := must(http.NewRequestWithContext(ctx, method, n.url+path, body))
	r.Header.Set("Content-Type", "application/json")
	for ; len(header) > 0; header = header[2:] {
		r.Header.Set(header[0], header[1])
	}
	if host := r.Header.Get("Host"); host != "" {
		r.Host = host
	}
	reply, err := n.cluster.http.Do(r)
	if err != nil {
		return answer{}, err
	}
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	return answer{reply.StatusCode, string(text)}, err
}

func (n *node) call(request, body string, header ...string) answer {
	return must(n.send(ctx, request, strings.NewReader(body), header...))
}

func (c *cluster) want(got answer, status int, parts ...string) {
	c.Helper()
	if got.status != status {
		c.Fatalf("got the status %d, want %d: %s", got.status, status, got.body)
	}
	c.Contains(got.body, parts...)
}

func (c *cluster) wantError(err error, status int, code client.Code, parts ...string) {
	c.Helper()
	failure, ok := errors.AsType[*client.Error](err)
	if !ok || failure.Status != status || failure.Code != code {
		c.Fatalf("got %#v, want %d and %s", err, status, code)
	}
	c.Contains(failure.Message, parts...)
}

// read returns what a download writes.
func read(download func(io.Writer) error) *bytes.Buffer {
	var data bytes.Buffer
	must(0, download(&data))
	return &data
}

func (n *node) readFile(path string) string {
	return read(func(w io.Writer) error { return n.Files("box", "").Read(ctx, path, w, client.FileRange{}) }).String()
}

func (n *node) persisted(tree client.Tree) files {
	return n.cluster.Untar(read(func(w io.Writer) error {
		return errorOf(n.Persist(ctx, tree, w, client.PersistOptions{Compression: "none"}))
	}))
}

// wantAudited checks the outcome, with its code, and the labels of the newest entry for an action.
func (n *node) wantAudited(action, outcome string, labels map[string]string) audit.Entry {
	n.cluster.Helper()
	entries := n.daemon.Audited(action)
	if len(entries) == 0 {
		n.cluster.Fatalf("%s was not audited", action)
	}
	e := entries[len(entries)-1]
	n.cluster.Equal([]any{action, strings.TrimSpace(e.Outcome + " " + e.Code), e.Labels}, []any{action, outcome, labels})
	return e
}
