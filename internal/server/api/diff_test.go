package api

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"wsfs/client"
)

// changesFrom counts the changes that a client gets from a handler.
func changesFrom(handler http.HandlerFunc) (count int, err error) {
	daemon := httptest.NewServer(handler)
	defer daemon.Close()
	for change, err := range must(client.New(daemon.URL, client.Options{})).Changes(ctx, "a", "b") {
		if err != nil {
			return count, err
		} else if change.Path != fmt.Sprint(count) {
			return count, fmt.Errorf("change %d is %+v", count, change)
		}
		count++
	}
	return count, nil
}

func TestAnArrayThatFailsIsNeverWhole(t *testing.T) {
	const many = arrayBuffer / 10
	for _, c := range []struct {
		count int
		fails bool
	}{{0, false}, {many, false}, {1, true}, {many, true}} {
		mux := http.NewServeMux()
		s := &server{api: humago.New(mux, huma.DefaultConfig("", "")), log: slog.New(slog.DiscardHandler)}
		arrayStream(s, operation("diff", http.MethodGet, "/workspaces/a/diff", ""), func(_ context.Context, _ *struct{}, send func(client.Change) error) (err error) {
			for i := 0; i < c.count && err == nil; i++ {
				err = send(client.Change{Path: fmt.Sprint(i)})
			}
			if c.fails {
				return newProblem(client.CodeBusy, "the cause")
			}
			return err
		})
		count, err := changesFrom(func(w http.ResponseWriter, r *http.Request) {
			mux.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callKey{}, &call{})))
		})
		switch {
		case !c.fails && err == nil && count == c.count:
		case c.fails && c.count == 1 && count == 0 && strings.Contains(fmt.Sprint(err), "the cause"):
		case c.fails && c.count == many && count > 0 && errors.Is(err, io.ErrUnexpectedEOF):
		default:
			t.Errorf("%+v: got %d changes, and then %v", c, count, err)
		}
	}
}

// A gateway may end a reply in good order, although the daemon has broken its connection.
func TestTheClientNoticesAnArrayThatIsCutShort(t *testing.T) {
	const whole = "[{\"path\":\"0\"}\n,{\"path\":\"1\"}\n]"
	for size := range len(whole) + 1 {
		count, err := changesFrom(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, whole[:size]) })
		if (err == nil) != (size == len(whole)) || err == nil && count != 2 {
			t.Errorf("%q gives %d changes and %v", whole[:size], count, err)
		}
	}
}
