package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
)

type object = map[string]any

// qmpConn is a connection that speaks QMP, QEMU's control protocol.
type qmpConn struct {
	conn *net.UnixConn
	dec  *json.Decoder

	events int // the number of events skipped while waiting for replies
}

// command runs do on a new connection, which is closed when ctx ends. A late reply to an abandoned
// command can therefore never be read as the reply to the next.
func (m *machine) command(ctx context.Context, do func(*qmpConn) error) error {
	return m.commandOn(ctx, commandSocket, do)
}

func (m *machine) commandOn(ctx context.Context, socket string, do func(*qmpConn) error) error {
	conn, err := m.DialSocket(ctx, socket)
	if err != nil {
		return fmt.Errorf("connect to QEMU: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return errors.New("QEMU's monitor is not a Unix socket")
	}
	q := &qmpConn{conn: unixConn, dec: json.NewDecoder(conn)}
	if err = q.run("qmp_capabilities", nil, nil); err == nil {
		err = do(q)
	}
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("QEMU did not answer: %w", context.Cause(ctx))
	}
	return err
}

func (q *qmpConn) run(command string, args object, result any) error {
	return q.exchange(command, args, nil, result)
}

// awaitEvent returns when QEMU next reports an event.
func (q *qmpConn) awaitEvent() error { return q.dec.Decode(&struct{}{}) }

// sendFile passes a file descriptor to QEMU, under a name.
func (q *qmpConn) sendFile(name string, file *os.File) error {
	return q.exchange("getfd", object{"fdname": name}, syscall.UnixRights(int(file.Fd())), nil)
}

func (q *qmpConn) exchange(command string, args object, rights []byte, result any) error {
	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments object `json:"arguments,omitempty"`
	}{command, args})
	if err != nil {
		return err
	}
	if _, _, err := q.conn.WriteMsgUnix(request, rights, nil); err != nil {
		return fmt.Errorf("QEMU %s: %w", command, err)
	}
	for {
		var reply struct {
			Return json.RawMessage
			Error  *struct{ Desc string }
		}
		switch err := q.dec.Decode(&reply); {
		case err != nil:
			return fmt.Errorf("QEMU %s: %w", command, err)
		case reply.Error != nil:
			return fmt.Errorf("QEMU %s: %s", command, reply.Error.Desc)
		case reply.Return == nil: // the greeting, or an event
			q.events++
		case result == nil:
			return nil
		default:
			return json.Unmarshal(reply.Return, result)
		}
	}
}
