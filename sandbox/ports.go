package sandbox

import "context"

// exposure is a guest's port on the host, as a record has it.
type exposure struct{}

type portTable struct{}

// openPorts listens again where the last daemon on this state directory did.
func (m *Manager) openPorts(context.Context) {}

// closePorts follows the pauses of a shutdown.
func (m *Manager) closePorts() {}

// dropPorts ends the exposures of a sandbox that is being removed.
func (m *Manager) dropPorts(record) {}
