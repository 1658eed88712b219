package e2b

import (
	"bytes"
	"errors"
	"io"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

type processInput struct {
	Stdin []byte `json:"stdin"`
	PTY   []byte `json:"pty"`
}

func (c *call) writeInput(p model.Process, in processInput) error {
	data, other := in.Stdin, in.PTY
	if p.Terminal {
		data, other = other, data
	}
	if other != nil {
		return errcode.Errorf(errcode.Invalid, "a terminal takes its input as pty, and any other command as stdin")
	}
	return c.jobs().WriteStdin(c.ctx, p.ID, bytes.NewReader(data), false)
}

func sendInput(c *call) error {
	var in struct {
		selection
		Input processInput `json:"input"`
	}
	text, err := io.ReadAll(io.LimitReader(sentBody{c.upload}, maxMessage+1))
	if err != nil {
		return err
	} else if len(text) > maxMessage {
		return errcode.Errorf(errcode.Invalid, "a message has at most %d MiB; send the input in parts", maxMessage>>20)
	} else if err := decode(text, &in); err != nil {
		return err
	}
	p, err := c.selected(in.selection)
	if err == nil {
		err = c.writeInput(p, in.Input)
	}
	return c.sendEmpty(err)
}

func streamInput(c *call) error {
	if err := c.copyInput(); err != nil {
		c.w.Header().Set("Connection", "close") // so that the reply does not wait for the rest of the request
		return err
	}
	return c.sendMessage(object{})
}

func (c *call) copyInput() error {
	for p := (model.Process{}); ; {
		var in struct {
			Start *selection `json:"start"`
			Data  *struct {
				Input processInput `json:"input"`
			} `json:"data"`
			Keepalive struct{} `json:"keepalive"`
		}
		err := readMessage(c.upload, &in)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
		case in.Data != nil && (p.ID == "" || in.Start != nil):
			err = errcode.Errorf(errcode.Invalid, "a message with start comes before those with data")
		case in.Data != nil:
			err = c.writeInput(p, in.Data.Input)
		case in.Start != nil:
			p, err = c.selected(*in.Start)
		}
		if err != nil {
			return err
		}
	}
}

func closeStdin(c *call) error {
	var in selection
	if err := c.decode(&in); err != nil {
		return err
	}
	p, err := c.selected(in)
	if err != nil {
		return err
	} else if p.Terminal {
		return errcode.Errorf(errcode.Invalid, "a terminal's input cannot be closed; send it Ctrl-D")
	}
	return c.sendEmpty(c.jobs().WriteStdin(c.ctx, p.ID, bytes.NewReader(nil), true))
}
