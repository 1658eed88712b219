package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"sync/atomic"

	"wsfs/tarutil"
)

// source remembers a read error, which the HTTP transport would otherwise report as a failure of
// the daemon.
type source struct {
	io.Reader
	failure atomic.Pointer[error]
}

func (s *source) Read(b []byte) (int, error) {
	n, err := s.Reader.Read(b)
	if err != nil && !errors.Is(err, io.EOF) {
		s.failure.Store(&err)
	}
	return n, err
}

func upload[T any](ctx context.Context, c *Client, path string, src io.Reader) (T, error) {
	body := &source{Reader: src}
	result, err := call[T](ctx, c, http.MethodPut, path, body)
	if failure := body.failure.Load(); err != nil && failure != nil {
		err = *failure
	}
	return result, err
}

// ArchiveEnd is the part that follows an archive in a multipart reply.
type ArchiveEnd struct {
	Summary tarutil.Summary `json:"summary,omitzero"`
	Error   *Error          `json:"error,omitempty"`
}

// download reads a multipart reply: the data, which it copies to dst, and then an ArchiveEnd.
func (c *Client) download(ctx context.Context, path string, dst io.Writer) (tarutil.Summary, error) {
	var end ArchiveEnd
	reply, err := c.send(ctx, http.MethodGet, path, nil)
	if err != nil {
		return end.Summary, err
	}
	defer reply.Body.Close()
	_, params, _ := mime.ParseMediaType(reply.Header.Get("Content-Type")) // a missing boundary makes the next step fail
	parts := multipart.NewReader(reply.Body, params["boundary"])
	part, err := parts.NextRawPart()
	if err == nil {
		_, err = io.Copy(dst, part)
	}
	if err == nil {
		part, err = parts.NextRawPart()
	}
	if err == nil {
		err = json.NewDecoder(part).Decode(&end)
	}
	if err != nil {
		return end.Summary, fmt.Errorf("the download was cut short: %w", err)
	} else if end.Error != nil {
		return end.Summary, end.Error
	}
	return end.Summary, nil
}

// readArray gets a JSON array, and calls fn for each item as it arrives, while fn returns true.
func readArray[T any](ctx context.Context, c *Client, path string, fn func(T) bool) error {
	reply, err := c.send(ctx, http.MethodGet, path, nil)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	items := json.NewDecoder(reply.Body)
	expect := func(want json.Delim) error {
		token, err := items.Token()
		if err == nil && token != want {
			return errors.New("it is not a list")
		}
		return err
	}
	for err = expect('['); err == nil && items.More(); {
		var item T
		if err = items.Decode(&item); err == nil && !fn(item) {
			return nil
		}
	}
	if err == nil {
		err = expect(']')
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return fmt.Errorf("read snapd's reply: %w", err)
	}
	return nil
}
