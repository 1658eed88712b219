package e2b_test

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/server/api"
	"wsfs/internal/server/e2b"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/testenv/memnet"
)

// These tests call the daemon's real handler through a network in memory. Its sandboxes are fake VMs,
// whose scripts package fakevm describes.

func TestMain(m *testing.M) {
	testenv.PreferMemory()
	testenv.Main(m)
}

var ctx = context.Background()

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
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

// inCluster runs a test in a bubble, where c.Pass takes no time.
func inCluster(t *testing.T, test func(*cluster)) {
	fleet.Run(t, func(f *fleet.Fleet) { test(newCluster(f)) })
}

// bothWays runs a test twice on a new sandbox: through the daemon that holds it, and through another.
func bothWays(t *testing.T, test func(*cluster, *box)) {
	for _, way := range []string{"at the holder", "at another daemon"} {
		t.Run(way, func(t *testing.T) {
			inCluster(t, func(c *cluster) {
				b := c.start("a").create("")
				if way != "at the holder" {
					b = b.via(c.start("b"))
				}
				test(c, b)
			})
		})
	}
}

// The keys of the namespaces "default" and "rivals". Each is also its own name.
const ourKey, rivalKey = "abc123", "def456"

// node is one daemon.
type node struct {
	*fleet.Daemon // of the namespace "default"
	cluster       *cluster
	url           string
	key           string         // that call sends
	rest          *client.Client // of the REST API
}

// start starts a daemon with keys, and with the domain box.test for ports. rules are more settings
// of the namespace "default", as YAML. Templates other than checkpoints are the image that needs no registry.
func (c *cluster) start(host string, rules ...string) *node {
	keys := func(key string) string { return fmt.Sprintf("keys: [{name: %s, file: %q}]", key, c.File(key)) }
	return c.startWith(host, fmt.Sprintf("ports: {domain: 'https://box.test'}\nnamespaces: {default: {%s}, rivals: {%s}}",
		strings.Join(append(rules, keys(ourKey), "images: ['busybox:host']"), ", "), keys(rivalKey)), "default", "rivals")
}

// startWith starts a daemon with a config file, for some of its namespaces.
func (c *cluster) startWith(host, configText string, namespaces ...string) *node {
	c.nodes++
	address := "127.0.0.1:" + strconv.Itoa(c.nodes)
	n := &node{cluster: c, url: "http://" + address, key: ourKey}
	config := c.Policy("image_aliases: {e2bdev/base: 'busybox:host', e2bdev/code-interpreter: 'busybox:host'}\n" + configText)
	cfg := api.Config{
		Namespaces: map[string]api.Namespace{}, Log: slog.New(slog.DiscardHandler),
		Home: "default", Keys: must(config.Keyring("default", "")), Dial: c.network.Dial,
	}
	for _, name := range namespaces {
		d := c.NewDaemon(host)
		if n.Daemon == nil {
			n.Daemon, cfg.Audit = d, d.WithAudit().Options.Audit
		}
		d.Namespace, d.Options.URL, d.Options.Policy, d.Options.Audit = name, n.url, config.Namespace(name), cfg.Audit
		d.Serve()
		cfg.Namespaces[name] = api.Namespace{Manager: d.Manager, Store: d.Store}
	}
	handler, release := api.New(cfg)
	server := &http.Server{Handler: handler, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, 0)}
	listener := c.network.Listen(address)
	go func() { _ = server.Serve(listener) }()
	c.Cleanup(func() {
		c.Check(server.Close())
		release()
	})
	n.rest = must(client.New(n.url, client.Options{APIKey: ourKey, HTTPClient: c.http}))
	return n
}

// open makes a request, such as "GET /path", with only the given headers: names and values in turn.
func (n *node) open(request string, body io.Reader, header ...string) *http.Response {
	method, path, _ := strings.Cut(request, " ")
	r := must(http.NewRequestWithContext(ctx, method, n.url+path, body))
	for ; len(header) > 0; header = header[2:] {
		r.Header.Set(header[0], header[1])
	}
	if host := r.Header.Get("Host"); host != "" {
		r.Host = host
	}
	reply := must(n.cluster.http.Do(r))
	n.cluster.Cleanup(func() { _ = reply.Body.Close() })
	return reply
}

// answer is a reply that was read to its end.
type answer struct {
	cluster *cluster
	status  int
	header  http.Header
	body    string
}

// send is open for a reply that is not a stream.
func (n *node) send(request, body string, header ...string) answer {
	reply := n.open(request, strings.NewReader(body), header...)
	return answer{n.cluster, reply.StatusCode, reply.Header, string(must(io.ReadAll(reply.Body)))}
}

// sendCutShort sends a body whose framing breaks after its first part. header is one name and its value.
func (n *node) sendCutShort(request, part string, header ...string) answer {
	conn := must(n.cluster.network.Dial(ctx, "tcp", strings.TrimPrefix(n.url, "http://")))
	defer conn.Close()
	lines := append([]string{request + " HTTP/1.1", "Host: 127.0.0.1", "Transfer-Encoding: chunked"}, strings.Join(header, ": "))
	go fmt.Fprintf(conn, "%s\r\n\r\n%x\r\n%s\r\nbroken\r\n", strings.TrimSpace(strings.Join(lines, "\r\n")), len(part), part)
	reply := must(http.ReadResponse(bufio.NewReader(conn), nil))
	defer reply.Body.Close()
	return answer{n.cluster, reply.StatusCode, reply.Header, string(must(io.ReadAll(reply.Body)))}
}

// call makes a request to the control plane.
func (n *node) call(request, body string, header ...string) answer {
	return n.send(request, body, append([]string{"X-API-Key", n.key}, header...)...)
}

// want checks the status, and that the body has the parts in their order.
func (a answer) want(status int, parts ...string) answer {
	a.cluster.Helper()
	if a.status != status {
		a.cluster.Fatalf("got the status %d, want %d: %s", a.status, status, a.body)
	}
	a.cluster.Contains(a.body, parts...)
	return a
}

func (a answer) into(value any) {
	a.cluster.Helper()
	a.cluster.Check(json.Unmarshal([]byte(a.body), value))
}

// box is a sandbox as an SDK knows it, and the daemon that it is reached through.
type box struct {
	node         *node
	ID           string `json:"sandboxID"`
	Domain       string `json:"domain"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

// create makes a sandbox of the template "base". fields are more members of the request, and may replace that.
func (n *node) create(fields string) *box {
	n.cluster.Helper()
	b := &box{node: n}
	n.call("POST /v2/sandboxes", "{"+strings.TrimSuffix(`"templateID": "base",`+fields, ",")+"}").want(http.StatusCreated).into(b)
	return b
}

func (b box) via(n *node) *box {
	b.node = n
	return &b
}

// control makes a request to the control plane, in whose path ID stands for the sandbox's.
func (b *box) control(request, body string) answer {
	return b.node.call(strings.Replace(request, "/ID", "/"+b.ID, 1), body)
}

func (b *box) headers(more []string) []string {
	return append([]string{"E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", "49983", "X-Access-Token", b.AccessToken}, more...)
}

// call makes a request to envd or the interpreter.
func (b *box) call(request, body string, header ...string) answer {
	return b.node.send(request, body, b.headers(header)...)
}

// sh runs a script through the REST API, and returns its output.
func (b *box) sh(script string) string {
	b.node.cluster.Helper()
	result := must(b.node.rest.Run(ctx, b.ID, client.Command{Script: script}))
	b.node.cluster.Equal([]any{result.ExitCode, string(result.Stderr)}, []any{0, ""})
	return string(result.Stdout)
}

// framed returns JSON texts as the messages of a stream.
func framed(messages ...string) string {
	var stream []byte
	for _, text := range messages {
		stream = append(binary.BigEndian.AppendUint32(append(stream, 0), uint32(len(text))), text...)
	}
	return string(stream)
}

// stream is the reply to a streaming call.
type stream struct{ io.ReadCloser }

// stream makes a streaming call to envd.
func (b *box) stream(path string, body io.Reader, header ...string) stream {
	b.node.cluster.Helper()
	reply := b.node.open("POST "+path, body, b.headers(append(header, "Content-Type", e2b.ConnectStreamType))...)
	b.node.cluster.Equal([]any{reply.StatusCode, reply.Header.Get("Content-Type")}, []any{http.StatusOK, e2b.ConnectStreamType})
	return stream{reply.Body}
}

// next returns a message's text, after "end " for the last. After that it returns "".
func (s stream) next() string {
	var head [5]byte
	if _, err := io.ReadFull(s, head[:]); errors.Is(err, io.EOF) {
		return ""
	}
	text := make([]byte, binary.BigEndian.Uint32(head[1:]))
	must(io.ReadFull(s, text))
	return map[byte]string{2: "end "}[head[0]] + string(text)
}
