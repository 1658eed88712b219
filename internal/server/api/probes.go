package api

import (
	"fmt"
	"net/http"
)

const livePath, readyPath = "/healthz", "/readyz"

// Probes serves /healthz and /readyz to anyone. The errors of ready are shown, so
// they must name nothing.
func Probes(ready func() error) http.Handler {
	answer := func(check func() error) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			if err := check(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
				return
			}
			fmt.Fprintln(w, "ok")
		}
	}
	mux := http.NewServeMux()
	mux.Handle("GET "+livePath, answer(func() error { return nil }))
	mux.Handle("GET "+readyPath, answer(ready))
	return mux
}

func (g *frontDoor) Ready() error {
	for _, n := range g.servers() {
		if err := n.Manager.Ready(); err != nil {
			return err
		}
	}
	return nil
}
