package record

import (
	"slices"

	"wsfs/sandbox/model"
)

// Exposure is a guest's port that daemons serve, or all its ports. It exists for as long as the record has it.
type Exposure struct {
	ID          string `json:"id"`   // new each time that the port is opened, which ends older tokens
	Port        int    `json:"port"` // or model.AllPorts
	Public      bool   `json:"public,omitempty"`
	TokenHeader string `json:"token_header,omitempty"`
	// TokenPurpose is as in model.PortSpec.
	TokenPurpose string `json:"token_purpose,omitempty"`

	// These are set if one daemon listens for it on a port of its own.
	Daemon   string `json:"daemon,omitempty"` // the ID of its state directory
	Host     string `json:"host,omitempty"`
	HostPort int    `json:"host_port,omitempty"`
	TLS      bool   `json:"tls,omitempty"`
}

// ExposuresOf returns what is to be served for a port: first its own exposure, and then that of all ports.
func (r *Record) ExposuresOf(port int) (found []Exposure) {
	if r.State == model.Removing {
		return nil
	}
	for _, wanted := range []int{port, model.AllPorts} {
		if i := slices.IndexFunc(r.Ports, func(e Exposure) bool { return e.Port == wanted }); i >= 0 {
			found = append(found, r.Ports[i])
		}
	}
	return found
}

// Exposes reports whether the exposure with this ID is to be served.
func (r *Record) Exposes(id string) bool {
	return r.State != model.Removing && slices.ContainsFunc(r.Ports, func(e Exposure) bool { return e.ID == id })
}
