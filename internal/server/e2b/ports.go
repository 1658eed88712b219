package e2b

import (
	"net/http"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

// newNetwork is a part of newSandbox. It lacks maskRequestHost and httpsPorts, which are thus refused.
type newNetwork struct {
	egressRules
	AllowPublicTraffic   *bool `json:"allowPublicTraffic"`
	ExposeLocalhostPorts *bool `json:"exposeLocalhostPorts"`
}

// wantsPublicPorts reports whether a sandbox's ports are to need no token. As with E2B that is
// the default, but only where the policy allows it.
func (c *call) wantsPublicPorts(in newNetwork) (bool, error) {
	forbidden := c.manager.Policy().MayPublishPorts()
	if c.domain() == noDomain {
		forbidden = errcode.Errorf(errcode.Forbidden, "ports have no names here; the operator gives them some with ports.domain")
	}
	switch {
	case isOff(in.ExposeLocalhostPorts):
		return false, errcode.Errorf(errcode.Invalid, "snapd does not support exposeLocalhostPorts: false")
	case in.AllowPublicTraffic == nil:
		return forbidden == nil, nil
	case *in.AllowPublicTraffic && forbidden != nil:
		return false, errcode.Errorf(errcode.Forbidden, "allowPublicTraffic cannot be true: %v", forbidden)
	}
	return *in.AllowPublicTraffic, nil
}

// exposePorts makes the names of get_host work, if the daemon has a domain. It fails if another daemon holds the sandbox.
func (c *call) exposePorts(box model.Sandbox, public bool) error {
	if c.domain() == noDomain {
		return c.manager.Locate(c.ctx, box.Name)
	}
	_, err := c.manager.Ports(box.Name).SignedWith(c.key.TokenKey).ExposeAll(c.ctx,
		model.PortSpec{Public: public, TokenHeader: trafficTokenHeader, TokenPurpose: forTraffic})
	return err
}

// PortRefuser gives the refusal of a request to a port the form of E2B's proxy, if the sandbox or the request is E2B's.
func PortRefuser(r *http.Request, id string, port int) model.PortRefuser {
	return func(w http.ResponseWriter, why model.PortRefusal) bool {
		if why.TokenPurpose != forTraffic && r.Header.Get(trafficTokenHeader) == "" {
			return false
		}
		failure := plainError{why.Status, why.Message}
		switch {
		case why.Status == http.StatusUnauthorized:
			failure = plainError{http.StatusForbidden, "The sandbox's ports need its traffic access token in the header " + trafficTokenHeader}
		case why.Status == http.StatusGone || why.NotRunning:
			failure = plainError{http.StatusBadGateway, "The sandbox was not found"}
		case why.Status == http.StatusBadGateway:
			failure.Message = "The sandbox is running but port is not open"
		}
		sendJSON(w, failure.Code, struct {
			plainError
			SandboxID string `json:"sandboxId"`
			Port      int    `json:"port"`
		}{failure, id, port})
		return true
	}
}
