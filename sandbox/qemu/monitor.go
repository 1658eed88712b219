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

// monitor is a connection that speaks QMP.
type monitor struct {
	conn *net.UnixConn
	dec  *json.Decoder

	events int // that were passed over on the way to an answer
}

// command runs do on a connection of its own, which ends with ctx. A command
// that was given up can thus never be taken for the answer to the next.
func (m *machine) command(ctx context.Context, do func(*monitor) error) error {
	return m.commandOn(ctx, monitorSocket, do)
}

func (m *machine) commandOn(ctx context.Context, socket string, do func(*monitor) error) error {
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
	q := &monitor{conn: unixConn, dec: json.NewDecoder(conn)}
	if err = q.run("qmp_capabilities", nil, nil); err == nil {
		err = do(q)
	}
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("QEMU did not answer: %w", context.Cause(ctx))
	}
	return err
}

func (q *monitor) run(command string, args object, result any) error {
	return q.exchange(command, args, nil, result)
}

// awaitEvent returns when QEMU next reports an event.
func (q *monitor) awaitEvent() error { return q.dec.Decode(&struct{}{}) }

// sendFile gives QEMU a descriptor under a name.
func (q *monitor) sendFile(name string, file *os.File) error {
	return q.exchange("getfd", object{"fdname": name}, syscall.UnixRights(int(file.Fd())), nil)
}

func (q *monitor) exchange(command string, args object, rights []byte, result any) error {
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
