package sandbox

// SetAroundStage has around run each stage of the VMs that come up from now on.
func (m *Manager) SetAroundStage(around func(stage string, run func() error) error) {
	m.aroundStage = around
}

// AtExit returns a function that frees what the end of the process would, of the VMs that run
// now. Leave, and a Close that fails, rely on that end.
func (m *Manager) AtExit() func() {
	vms := m.registry.all()
	return func() {
		for _, v := range vms {
			_ = v.end(m.tasks.ctx, errShutdown) // a dead daemon can store nothing
			v.claim.End()
		}
	}
}
