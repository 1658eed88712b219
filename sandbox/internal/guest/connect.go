package guest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"

	"wsfs/internal/guest/link"
	"wsfs/sandbox/vmm"
)

// AwaitAgent waits until a VM answers, and otherwise says what its console shows.
func AwaitAgent(ctx context.Context, machine vmm.Machine, agent *link.Client) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-machine.Exited():
			cancel(errors.New("the VM ended"))
		case <-ctx.Done():
		}
	}()
	err := agent.Ready(ctx)
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("%w%s", context.Cause(ctx), consoleExcerpt(machine))
	}
	return err
}

// consoleExcerpt returns the telling part of a VM's console, to append to a message.
func consoleExcerpt(machine vmm.Machine) string {
	const limit = 400
	text := machine.Console()
	telling := text[max(0, len(text)-limit):]
	// A panic ends in pages of registers, so show its first line. A failure of the agent
	// causes a panic, and says more.
	for _, cause := range []string{"Kernel panic", "snapd-guest:"} {
		if at := strings.LastIndex(text, cause); at >= 0 {
			telling, _, _ = strings.Cut(text[at:], "\n")
		}
	}
	if telling = strings.TrimSpace(link.Printable(telling, limit)); telling == "" {
		return ""
	}
	return " (console: " + telling + ")"
}

// Dialer connects to one of a VM's streams.
func Dialer(machine vmm.Machine, stream int) link.DialFunc {
	return func(ctx context.Context) (net.Conn, error) { return machine.Dial(ctx, stream) }
}
