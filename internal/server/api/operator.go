package api

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
	"wsfs/internal/base/metrics"
)

// operatorRoutes adds the routes that concern the daemon, and so all namespaces.
func (s *server) operatorRoutes() {
	route(s, "drain", http.MethodPost, "/drain", "Pause this daemon's sandboxes for others to resume, and take no more",
		func(ctx context.Context, _ *struct{}) (client.Drained, error) {
			if err := operatorOnly(ctx); err != nil {
				return client.Drained{}, err
			}
			return s.daemon.drain()
		})
	action(s, operation("undrain", http.MethodDelete, "/drain", "Take sandboxes again"), func(ctx context.Context, _ *struct{}) error {
		if err := operatorOnly(ctx); err != nil {
			return err
		}
		for _, n := range s.daemon.servers() {
			n.Manager.Undrain()
		}
		return nil
	})

	op := operation("metrics", http.MethodGet, "/metrics", "Return the daemon's metrics, for Prometheus")
	text := map[string]*huma.MediaType{"text/plain": {Schema: &huma.Schema{Type: "string"}}}
	op.Responses = map[string]*huma.Response{"200": {Description: "The metrics", Content: text}, "default": s.errorReply()}
	register(s, op, func(ctx context.Context, _ *struct{}) (*huma.StreamResponse, error) {
		return &huma.StreamResponse{Body: func(hctx huma.Context) {
			r, w := humago.Unwrap(hctx)
			s.daemon.metrics().ServeHTTP(w, r)
		}}, operatorOnly(ctx)
	})
}

func (g *frontDoor) addMetrics() (forget func()) {
	var forgets []func()
	for _, series := range []metrics.Series{
		{Name: "snapd_running_sandboxes", Help: "Sandboxes that run on this daemon, in all namespaces.", Read: func() (sum float64) {
			for _, n := range g.servers() {
				sum += float64(n.Manager.Running())
			}
			return sum
		}},
		{Name: "snapd_draining", Help: "1 from a drain until it is undone, and otherwise 0.", Read: func() float64 {
			for _, n := range g.servers() {
				if n.Manager.Draining() {
					return 1
				}
			}
			return 0
		}},
		{Name: "snapd_config_problem", Help: "1 while the config file is not all in force, and otherwise 0.", Read: func() float64 {
			if g.configProblem() != "" {
				return 1
			}
			return 0
		}},
		{Name: "snapd_forwarded_calls_total", Help: "Calls that this daemon had another answer.", Counter: true, Read: func() float64 {
			return float64(g.peers.forwarded.Load())
		}},
	} {
		forgets = append(forgets, metrics.Add(series))
	}
	return func() {
		for _, forget := range forgets {
			forget()
		}
	}
}

func operatorOnly(ctx context.Context) error {
	if callOf(ctx).operator {
		return nil
	}
	return newProblem(client.CodeForbidden, "this concerns all of the daemon's namespaces; use the daemon's own SNAPD_API_KEY, "+
		"or a key that its config file marks with `operator: true`")
}

func (g *frontDoor) drain() (client.Drained, error) {
	servers := g.servers()
	names := slices.Sorted(maps.Keys(servers))
	paused, errs := make([][]string, len(names)), make([]error, len(names))
	var draining sync.WaitGroup
	for i, name := range names {
		draining.Go(func() {
			if paused[i], errs[i] = servers[name].Manager.Drain(); errs[i] != nil {
				errs[i] = fmt.Errorf("in namespace %s: %w", name, errs[i])
			}
		})
	}
	draining.Wait()
	result := client.Drained{Host: g.Health.Host, Paused: []client.DrainedSandbox{}}
	for i, namespace := range names {
		for _, name := range paused[i] {
			result.Paused = append(result.Paused, client.DrainedSandbox{Namespace: namespace, Name: name})
		}
	}
	if err := errors.Join(errs...); err != nil {
		return result, newProblem(client.CodeFailed, "the drain has paused %d sandboxes, but not all; run it again: %v", len(result.Paused), err)
	}
	return result, nil
}
